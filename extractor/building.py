"""While it builds a model, transformers changes torch's default dtype and patches its own classes, for every thread."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_PLACES = 64
_builder = threading.Lock()

not_building = threading.Semaphore(_PLACES)
"""Held around code that follows the default dtype, as image processors do. Many threads can hold it at once."""


@contextmanager
def building() -> Iterator[None]:
    """One at a time: two builds that overlap would restore each other's changes, for the rest of the process."""
    with _builder, ExitStack() as places:
        for _ in range(_PLACES):
            places.enter_context(not_building)
        yield
