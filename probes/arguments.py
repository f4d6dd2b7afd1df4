"""The arguments that all analyses share, and their checks."""

import os
from collections.abc import Callable, Sequence

from ..store.artefacts import Artefacts
from ..store.errors import InputError
from ..store.reader import Store, open_store

Url = str | os.PathLike[str]
StoreLike = Store | Url
Progress = Callable[[int, int], None]
"""Called with (done, total). An exception raised from it ends the run."""


def as_store(store: StoreLike) -> Store:
    return store if isinstance(store, Store) else open_store(store)


def artefacts_of(store: Store, out: Url | None) -> Artefacts:
    return store.artefacts if out is None else Artefacts(out)


def choose[T](what: str, wanted: Sequence[T] | None, available: Sequence[T]) -> list[T]:
    """The wanted ones, in the order of `available`; None means all."""
    if wanted is None:
        return list(available)
    unknown = [item for item in wanted if item not in available]
    if unknown or not wanted:
        problem = f"There is no {what} {unknown[0]!r} here" if unknown else f"No {what} was given"
        raise InputError(f"{problem}: choose from {', '.join(map(str, available))}.")
    return [item for item in available if item in wanted]


def within(what: str, value: int, low: int, high: int = 2**32 - 1) -> int:
    if not low <= value <= high:
        raise InputError(f"{what} must be from {low:,} to {high:,}, not {value:,}.")
    return value
