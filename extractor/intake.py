"""An input of many files enters the store in waves, so that work starts while most of them are still unread."""

import json
import os
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from itertools import batched, takewhile

import numpy as np
from numpy.typing import NDArray

from ..store.errors import InputError
from ..store.objects import PRIVATE
from ..store.recipe import fingerprint
from ..store.writer import Writer
from . import archives, sources
from .inputs import Dataset, Options, join, locate_images, read_input
from .registration import register

_KNOWN = f"{PRIVATE}/inputs.json"
_FILES_AHEAD = 256


def read_part(url: str | os.PathLike[str], options: Options, unreadable: Sequence[str]) -> Dataset:
    """One file's rows, less the groups that the model cannot read, with their images located."""
    dataset = read_input(url, options, may_be_empty=True).without(*unreadable)
    locate_images(dataset, url, options.images)
    return dataset


class Intake:
    """Files are registered in their order. One that the store has already, unchanged, is not read again."""

    def __init__(
        self, writer: Writer, parts: list[str], pool: Executor, read: Callable[[str], Dataset], sizes: Mapping[str, int]
    ) -> None:
        """`read` runs in the `pool`. `sizes` has the rows per block of each group that the first file has."""
        self._writer, self._parts, self._pool, self._read, self._sizes = writer, parts, pool, read, sizes
        self._known: dict[str, str] = {}
        self._marks: dict[str, str] = {}
        self._unread: deque[str] = deque()
        self._reading: deque[tuple[str, Future[Dataset]]] = deque()
        self._wave = 1
        self.notes: Counter[str] = Counter()

    @property
    def finished(self) -> bool:
        return not self._unread and not self._reading

    def begin(self, first: Dataset, options: Options) -> dict[str, NDArray[np.int64]]:
        """Stage the first file's rows, and those of files that have changed. Returns the first one's places."""
        places = self._register(first, strict=False)
        if len(self._parts) > 1:
            self._known = json.loads(self._writer.objects.get(_KNOWN) or b"{}")
            for url, stamp in zip(self._parts[1:], sources.stamps(self._parts[1:])):
                self._marks[url] = fingerprint([stamp, vars(options)]) if stamp else ""
            stale = [url for url, mark in self._marks.items() if not mark or self._known.get(url) != mark]
            # Their rows may be waiting for work, which must not start from what the files held before.
            changed = [url for url in stale if url in self._known]
            self._unread.extend([*changed, *(url for url in stale if url not in self._known)])
            for files in batched(changed, _FILES_AHEAD):
                self._read_ahead()
                self._take(len(files), strict=False)
            self._read_ahead()
        return places

    def advance(self) -> bool:
        """Commit the next wave if it has been read. Waves double, since each costs time in proportion to the store."""
        count = len(list(takewhile(lambda entry: entry[1].done(), self._reading)))
        if not count or count < min(self._wave, len(self._reading)):
            return False
        self._take(count, strict=True)
        self._writer.commit()
        self._writer.fence.put(_KNOWN, json.dumps(self._known).encode())
        self._wave = min(2 * self._wave, _FILES_AHEAD // 2)
        self._read_ahead()
        return True

    def _read_ahead(self) -> None:
        while self._unread and len(self._reading) < _FILES_AHEAD:
            url = self._unread.popleft()
            self._reading.append((url, self._pool.submit(self._read, url)))

    def _take(self, count: int, *, strict: bool) -> None:
        urls, futures = zip(*(self._reading.popleft() for _ in range(count)))
        datasets = [future.result() for future in futures]
        for url, dataset in zip(urls, datasets):
            for group in dataset.groups.keys() - self._sizes.keys():
                raise InputError(f"{url} has {group}, which {self._parts[0]} lacks. Extract them one after the other.")
        self._register(join(datasets, urls), strict=strict)
        for url, dataset in zip(urls, datasets):
            # Images that are files of their own can change while the file that names them does not.
            whole = all(archives.member(image) for image in dataset.images.contents if image)
            self._known[url] = self._marks[url] if whole else ""

    def _register(self, dataset: Dataset, *, strict: bool) -> dict[str, NDArray[np.int64]]:
        self.notes.update(dataset.notes)
        siblings = frozenset(self._parts) if strict else None
        return {
            name: register(self._writer, name, rows, self._sizes[name], self._pool, siblings)
            for name, rows in dataset.groups.items()
        }
