"""Search, with what is worth keeping between searches. The command makes one for a query; the service keeps one."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
from cachetools import LRUCache

from ...store.errors import InputError, NotFoundError
from ...store.reader import Collection, Store
from ...store.shards import States
from ..arguments import Url, artefacts_of, choose, within
from ..retrieval.catalogue import open_head
from ..retrieval.centres import Centres
from ..retrieval.heads import SIDES, Head, HeadInfo, Inputs, Rows
from .filters import Where, matching
from .gallery import EXACT_ROWS, MAX_INDEXED_K, Gallery, Scope
from .index import index_name

MAX_K = 1000
INDEX_AFTER_SEARCHES = 20
_UNINDEXED_SHARE = 0.05
_HEAD_BYTES = 2**29
_INSTANT_WEIGHTS = 2**23


@dataclass
class SearchResult:
    head: str
    source: str
    gallery: str
    results: list[dict[str, Any]]
    """`id` and `score`, best first; for texts also `text` and `image_id`."""
    searched: int
    skipped: int
    """Gallery rows that failed or are not yet extracted."""
    void: bool
    """Whether the head failed its control gate."""
    exact: bool
    recall: float | None = None
    """If not exact: the index's measured recall@10 for queries from `source`."""
    unindexed: int = 0
    """If not exact: rows newer than the index, which were all scored."""


@dataclass(frozen=True)
class Query:
    source: str
    gallery: str
    k: int = 10
    id: str | None = None
    """A stored row, which is never its own neighbour."""
    where: Where = field(default_factory=dict)
    exact: bool = False

    @property
    def may_use_index(self) -> bool:
        """An index's measured recall would not apply under a filter, or to a long list of results."""
        return not (self.exact or self.where or self.k > MAX_INDEXED_K)

    @classmethod
    def of(cls, store: Store, given: dict[str, Any], source: str | None, gallery: str | None, **options: Any) -> Query:
        """`given` has the query under `id`, `text`, `image` or `vector`. The gallery is by default the other side."""
        if len(kinds := [kind for kind, value in given.items() if value is not None]) != 1:
            raise InputError(f"Give exactly one query: {', '.join(given)}.")
        within("k", options["k"], 1, MAX_K)
        sides = [side for side in SIDES if side in store]
        if implied := {"text": "texts", "image": "images"}.get(kinds[0]):
            if source not in (None, implied):
                raise InputError(f"A query by {kinds[0]} is from {implied}, not from {source}.")
            source = implied
        elif source is None and kinds == ["id"]:
            source = _side_of(store, sides, given["id"])
        elif source is None:
            if len(others := [side for side in sides if side != gallery] or sides) != 1:
                raise InputError("Say whether the vector is from images or from texts.")
            source = others[0]
        choose("collection", [source], SIDES)
        gallery = gallery or next((side for side in sides if side != source), source)
        return cls(source, store[choose("gallery", [gallery], SIDES)[0]].name, id=given.get("id"), **options)


def _side_of(store: Store, sides: list[str], id: str) -> str:
    if not (having := [side for side in sides if id in store[side]]):
        raise NotFoundError(f"{store.name} has no image or text with the id {id!r}.")
    if len(having) > 1:
        raise InputError(f"Both an image and a text have the id {id!r}: say which with --from images or --from texts.")
    return having[0]


def _head_bytes(head: Head) -> int:
    arrays = [array for tower in head.towers.values() for array in (tower.mean, tower.weight, tower.rivals)]
    return min(_HEAD_BYTES, max(2**20, sum(array.nbytes for array in arrays if array is not None)))


class Searcher:
    """Keeps up to `budget` bytes of galleries, least recently used first out. Safe to share between threads.

    `wants_index` is told when a large gallery that is in use has no index, or has outgrown it.
    """

    def __init__(
        self,
        budget: int = 0,
        out: Url | None = None,
        wants_index: Callable[[Store, HeadInfo, str], None] | None = None,
    ) -> None:
        self._budget, self._out, self._wants_index = budget, out, wants_index
        self._heads: LRUCache[tuple[str, str], Head] = LRUCache(_HEAD_BYTES, _head_bytes)
        self._centres = Centres()
        self._galleries: LRUCache[tuple[str, bool], tuple[Gallery, int]] = LRUCache(max(budget, 1), itemgetter(1))
        self._lock = threading.Lock()
        self._opening = [threading.Lock() for _ in range(16)]

    def open(self, store: Store, info: HeadInfo) -> Head:
        """The head that `resolve_head` named."""
        key = store.manifest.uid, info.id
        with self._lock:
            head = self._heads.get(key)
        if head is None:
            with self._opening[hash(info.layer) % len(self._opening)]:
                with self._lock:
                    head = self._heads.get(key)
                if head is None:
                    head = open_head(store, info, out=self._out, centres=self._centres)
                with self._lock:
                    self._heads[key] = head
        return Head(info, head.towers)

    def is_instant(self, store: Store, info: HeadInfo, query: Query) -> bool:
        """Whether `open` and `search` will read nothing and take about a millisecond, so need no thread."""
        with self._lock:
            head = self._heads.get((store.manifest.uid, info.id))
            gallery, _ = self._galleries.get((index_name(store, info, query.gallery), True), (None, 0))
        if not (head and gallery and query.may_use_index and gallery.is_warm(store[query.gallery], query.source)):
            return False
        return (weight := head.tower(query.source).weight) is None or weight.size <= _INSTANT_WEIGHTS

    def search(self, store: Store, head: Head, query: Query, states: States) -> SearchResult:
        """`states` is (1, dim): the query's, joined as the head takes them."""
        collection, vector = store[query.gallery], head.embed_queries(query.source, states, query.gallery)
        gallery = self._gallery(store, head, collection)
        scope = gallery.scope(head, collection)
        own = collection.locate([query.id])[0] if query.id is not None and query.source == query.gallery else -1
        rows = self._proposed(scope, query, vector)
        result = SearchResult(
            head.info.name, query.source, query.gallery, [], scope.count - int(own >= 0),
            len(collection) - scope.count, head.info.void, exact=rows is None,
        )  # fmt: skip
        if rows is None:
            rows = np.flatnonzero(scope.ready & matching(collection, query.where) if query.where else scope.ready)
            parts = [rows[rows != own]]
            result.searched = len(parts[0])
        else:
            assert scope.index
            parts = [part[part != own] for part in (rows, scope.unindexed)]
            result.recall, result.unindexed = scope.index.info.recall[query.source], len(scope.unindexed)
        scores = np.concatenate([gallery.vectors.scores(head, collection, part, vector[0]) for part in parts])
        result.results = _best(scope, np.concatenate(parts), scores, query.k)
        self._tend(store, head, gallery, scope)
        return result

    @staticmethod
    def _proposed(scope: Scope, query: Query, vector: States) -> Rows | None:
        """The index's candidates, or None for an exact search."""
        if (index := scope.index) is None or not query.may_use_index or query.source not in index.info.probes:
            return None
        rows = np.sort(index.candidates(vector, query.source, query.k)[0])
        rows = rows[(rows >= 0) & (rows < len(scope.ready))]
        return rows if len(rows := rows[scope.ready[rows]]) > query.k else None

    def _gallery(self, store: Store, head: Head, collection: Collection) -> Gallery:
        name, dims = index_name(store, head.info, collection.name), head.tower(collection.name).dims
        size = len(collection) * dims * 17 // 4  # float32, and at most 2 bits for the index
        keep = size <= self._budget
        with self._lock:
            gallery, counted = self._galleries.get(key := (name, keep), (None, 0))
            gallery = gallery or Gallery(head, collection.name, artefacts_of(store, self._out), name, keep)
            if counted != (size := size if keep else min(size // 17, self._budget)):
                self._galleries[key] = gallery, size
        return gallery

    def _tend(self, store: Store, head: Head, gallery: Gallery, scope: Scope) -> None:
        gallery.searches += 1
        if scope.count <= EXACT_ROWS:
            return
        if gallery.searches > 1 and scope.index:
            gallery.prefetch(head, scope)
        outgrown = len(scope.unindexed) > _UNINDEXED_SHARE * scope.count
        if self._wants_index and outgrown and gallery.searches >= INDEX_AFTER_SEARCHES:
            self._wants_index(store, head.info, scope.collection.name)


def _best(scope: Scope, rows: Rows, scores: States, k: int) -> list[dict[str, Any]]:
    """Equal scores keep the store's order."""
    close = np.flatnonzero(scores >= np.partition(scores, -k)[-k]) if len(rows) > k else np.arange(len(rows))
    best = close[np.lexsort((rows[close], -scores[close]))[:k]]
    return [
        {name: values[row] for name, values in scope.columns.items()} | {"score": score}
        for row, score in zip(rows[best].tolist(), scores[best].tolist())
    ]


def join_encoded(encoded: dict[str, States], layers: list[int], inputs: Inputs) -> States:
    """An `Encoder`'s (layer, row, dim) states for `layers`, joined as a head takes them."""
    return np.concatenate([encoded[pooling][layers.index(layer)] for layer, pooling in inputs], axis=1)
