"""The version of everything that probes save, and reading it back."""

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ..store.errors import InputError

FORMAT_VERSION = 1


@dataclass
class _Header:
    format_version: int


def decode[T](data: bytes | str, kind: type[T], what: str) -> T:
    """A saved JSON document. `what` names it in errors."""
    try:
        if (version := msgspec.json.decode(data, type=_Header).format_version) > FORMAT_VERSION:
            raise InputError(f"{what} has format {version}; upgrade layertap to read it.")
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise damaged(what, error) from None


def damaged(what: str, cause: Exception) -> InputError:
    return InputError(f"{what} is damaged ({cause}). Delete it and run its analysis again.")


def metadata(record: Any) -> dict[str, str]:
    """How a safetensors file carries its description."""
    return {"layertap": msgspec.json.encode(record).decode()}


def pack(arrays: dict[str, NDArray[Any]], record: Any) -> bytes:
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata(record))


def record_of[T](data: bytes, kind: type[T], what: str) -> T:
    """The description at the start of a safetensors file. The library reads it only from a path."""
    try:
        text = msgspec.json.decode(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["layertap"]
    except msgspec.DecodeError, KeyError, TypeError:
        raise InputError(f"{what} is damaged, or was not saved by layertap.") from None
    return decode(text, kind, what)


def arrays_of(data: bytes, what: str) -> dict[str, NDArray[Any]]:
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:
        raise damaged(what, error) from None
