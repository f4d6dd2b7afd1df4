"""The version of everything that probes save, and reading it back."""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from ..store.errors import InputError

T = TypeVar("T")
FORMAT_VERSION = 1


@dataclass
class _Header:
    format_version: int


def decode(data: bytes | str, kind: type[T], what: str) -> T:
    """A saved JSON document. `what` names it in errors."""
    try:
        if (version := msgspec.json.decode(data, type=_Header).format_version) > FORMAT_VERSION:
            raise InputError(f"{what} has format {version}; upgrade layertap to read it.")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise InputError(f"{what} is damaged ({error}). Delete it and run its analysis again.") from None
