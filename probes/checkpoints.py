"""Finished pieces of an analysis, kept so that an interrupted run resumes."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from ..store.artefacts import Artefacts
from .formats import FORMAT_VERSION, decode

KIND = "fits"


@dataclass
class _Checkpoint[T]:
    result: T
    format_version: int = FORMAT_VERSION


def remembered[T](artefacts: Artefacts, name: str, kind: type[T], compute: Callable[[], T], *, redo: bool = False) -> T:
    """What an earlier run saved under `name`, which must cover all that determines it; or else compute and save it."""
    file = f"{name}.json"
    if not redo and (data := artefacts.find(KIND, file)) is not None:
        return decode(data, _Checkpoint[kind], artefacts.url(KIND, file)).result  # type: ignore[valid-type]
    result = compute()
    artefacts.save(KIND, file, msgspec.json.encode(_Checkpoint(result)))
    return result
