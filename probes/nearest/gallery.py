"""One collection as one head embeds it: its vectors, kept as they are first needed, and its index."""

import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...store.artefacts import Artefacts
from ...store.errors import LayertapError
from ...store.reader import Collection
from ...store.shards import States
from ..retrieval.heads import Head, Rows, chunks
from .index import Index, find_index

EXACT_ROWS = 20_000
"""A gallery up to this size is always searched exactly."""
MAX_INDEXED_K = 100
_INDEX_CHECK_SECONDS = 2.0
_FEW_ROWS = 1000


class Vectors:
    """Committed rows never change, so what is kept stays right after an append. Without `keep`, rows are streamed.

    A cosine head's mean does move. Its rows are kept centred on the first mean seen, and corrected when scored.
    """

    def __init__(self, head: Head, side: str, keep: bool) -> None:
        self._side, self._keep = side, keep
        self._origin = head.tower(side).mean if head.info.probe == "cosine" else None
        self._dims = head.tower(side).dims + bool(head.info.hub)
        self._kept = (np.empty((0, self._dims), np.float32), np.empty(0, np.float32), np.zeros(0, bool))
        """Vectors, their squared norms, and which rows have been filled."""
        self._writing, self._bulk = threading.Lock(), threading.Lock()

    def scores(self, head: Head, collection: Collection, rows: Rows, query: States) -> States:
        """(row,), exact, for ascending `rows`."""
        if not self._keep or not len(rows):
            parts = chunks(rows, len(head.tower(self._side).mean))
            found = [head.embed_gallery(self._side, head.read(collection, part)) @ query for part in parts]
            return np.concatenate([np.empty(0, np.float32), *found])
        self.fill(head, collection, rows)
        vectors, squares, _ = self._kept
        dense = 4 * len(rows) > rows[-1] - rows[0]  # scanning a range beats gathering from it

        def products(other: States) -> States:
            if dense:
                return (vectors[rows[0] : rows[-1] + 1] @ other)[rows - rows[0]]
            return np.concatenate([np.vecdot(vectors[part], other) for part in chunks(rows, 16 * self._dims)])

        if self._origin is None:
            return products(query)
        drift = head.tower(self._side).mean - self._origin
        lengths = squares[rows] - 2 * products(drift) + drift @ drift if drift.any() else squares[rows]
        return np.divide(products(query) - drift @ query, np.sqrt(np.maximum(lengths, 1e-24)), dtype=np.float32)

    def fill(self, head: Head, collection: Collection, rows: Rows) -> None:
        if not self._keep or not len(missing := self._missing(collection, rows)):
            return
        # Many searches may want the whole gallery at once, and one reading serves them all.
        with self._bulk if len(missing) > _FEW_ROWS else nullcontext():
            for part in chunks(self._missing(collection, missing), len(head.tower(self._side).mean)):
                states = head.read(collection, part)
                found = head.embed_gallery(self._side, states) if self._origin is None else states - self._origin
                with self._writing:
                    vectors, squares, filled = self._kept
                    vectors[part], squares[part] = found, np.einsum("ij,ij->i", found, found)
                    filled[part] = True

    def held(self, collection: Collection) -> int:
        return int(np.count_nonzero(self._kept[2][: len(collection)]))

    def _missing(self, collection: Collection, rows: Rows) -> Rows:
        if len(collection) > len(self._kept[2]):
            with self._writing:
                if len(collection) > len((old := self._kept)[2]):
                    # Pages that are never written take no memory, so the spare room is free.
                    new = tuple(np.zeros((2 * len(collection), *part.shape[1:]), part.dtype) for part in old)
                    for filled in chunks(np.flatnonzero(old[2]), self._dims):
                        for before, after in zip(old, new):
                            after[filled] = before[filled]
                    self._kept = new  # type: ignore[assignment]
        return rows[~self._kept[2][rows]]


@dataclass(frozen=True)
class Scope:
    """The rows of one snapshot that have states, and those of them that one index lacks."""

    collection: Collection
    index: Index | None
    ready: NDArray[np.bool_]
    count: int
    unindexed: Rows
    columns: dict[str, NDArray[Any]]
    """Those that results show."""


class Gallery:
    def __init__(self, head: Head, side: str, artefacts: Artefacts, name: str, keep: bool) -> None:
        self.vectors, self.searches = Vectors(head, side, keep), 0
        self._artefacts, self._name = artefacts, name
        self._index: tuple[Index, Rows] | None = None
        self._checked, self._checking = -np.inf, threading.Lock()
        self._scope: Scope | None = None
        self._scoping, self._fetching = threading.Lock(), threading.Lock()

    def scope(self, head: Head, collection: Collection) -> Scope:
        if len(collection) > EXACT_ROWS and time.monotonic() > self._checked + _INDEX_CHECK_SECONDS:
            if self._checked < 0:
                self._look_for_index()
            elif not self._checking.locked():  # searches go on with the old index meanwhile
                threading.Thread(target=self._look_for_index, daemon=True).start()
        if scope := self._current(collection):
            return scope
        with self._scoping:
            scope = self._scope = self._current(collection) or self._new_scope(head, collection)
        return scope

    def is_warm(self, collection: Collection, source: str) -> bool:
        """Whether an index serves queries from `source`, and all that they need is in memory."""
        if not ((scope := self._current(collection)) and scope.index and source in scope.index.info.probes):
            return False
        return len(scope.unindexed) <= _FEW_ROWS and self.vectors.held(collection) >= scope.count

    def prefetch(self, head: Head, scope: Scope) -> None:
        """An index touches few rows at a time, so fetch the rest in the background, before they are wanted."""

        def fetch() -> None:
            with suppress(LayertapError):  # a search that needs the rows will say what is wrong
                self.vectors.fill(head, scope.collection, np.flatnonzero(scope.ready))

        if self._fetching.acquire(blocking=False):
            threading.Thread(target=fetch, daemon=True).start()

    def _current(self, collection: Collection) -> Scope | None:
        scope, index = self._scope, self._index and self._index[0]
        return scope if scope and scope.collection is collection and scope.index is index else None

    def _new_scope(self, head: Head, collection: Collection) -> Scope:
        index, indexed = self._index or (None, np.empty(0, np.int64))
        lacking = (ready := head.ready(collection)).copy()
        lacking[indexed[indexed < len(ready)]] = False
        shown = ("id", "text", "image_id") if collection.name == "texts" else ("id",)
        columns = {name: collection.column(name) for name in shown}
        return Scope(collection, index, ready, int(ready.sum()), np.flatnonzero(lacking), columns)

    def _look_for_index(self) -> None:
        with self._checking:
            if time.monotonic() <= self._checked + _INDEX_CHECK_SECONDS:
                return
            with suppress(LayertapError):  # replaced meanwhile, or harmed: search goes on as it was
                info = find_index(self._artefacts, self._name)
                if info and (self._index is None or self._index[0].info != info):
                    index = Index.load(self._artefacts, info)
                    self._index = index, index.rows()
            self._checked = time.monotonic()
