"""A faiss index over one collection as one head embeds it. It only proposes candidates; they are scored exactly."""

import math
import secrets
import time
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...store.artefacts import Artefacts
from ...store.errors import DamagedError, InputError, NotFoundError
from ...store.reader import Store
from ...store.recipe import content_hash
from ...store.shards import States
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose
from ..formats import FORMAT_VERSION, decode
from ..retrieval.catalogue import load_head
from ..retrieval.heads import SIDES, Head, HeadInfo, Rows, chunks

KIND = "indexes"
RECALL_AT = 10
TARGET_RECALL = 0.996
"""On the tuning queries: a margin over the 0.99 that other queries should get."""
MIN_ROWS = 1000
_CANDIDATE_RECALL = 0.998
_CANDIDATES = (50, 2000)
"""The fewest and the most that are scored exactly, for ten results."""
_CODE_GROUPS, _GROUP_DIMS = 256, 4
_CENTRES_PER_PROBE = 8
_QUERIES = 1000
_TRAINING_ROWS_PER_LIST = 40
_PART_BYTES = 2**27


@dataclass(frozen=True)
class IndexInfo:
    head: str
    collection: str
    indexed: int
    lists: int
    probes: dict[str, int]
    """By the query's collection: how many lists a search visits."""
    candidates: dict[str, int]
    """By the query's collection: how many rows it then scores exactly."""
    recall: dict[str, float]
    """By the query's collection: recall@10 against exact search, on stored rows that did not choose those two."""
    seconds: float
    size: int
    files: dict[str, str]
    """The index's parts, in order, with their content hashes."""
    format_version: int = FORMAT_VERSION


def index_name(store: Store, head: HeadInfo, side: str) -> str:
    """A cosine head's id changes with every append, as its means drift, but its index goes on proposing well."""
    return f"{side}.{store.manifest.uid}.{head.name if head.probe == 'cosine' else head.id}"


def find_index(artefacts: Artefacts, name: str) -> IndexInfo | None:
    data = artefacts.find(KIND, f"{name}.json")
    return None if data is None else decode(data, IndexInfo, artefacts.url(KIND, f"{name}.json"))


class Index:
    def __init__(self, info: IndexInfo, index: Any) -> None:
        self.info, self._index = info, index

    @classmethod
    def load(cls, artefacts: Artefacts, info: IndexInfo) -> Index:
        import faiss

        files, unread = iter(info.files.items()), memoryview(b"")

        def read(count: int) -> bytes:
            nonlocal unread
            if not unread:
                file, digest = next(files)
                if content_hash(data := artefacts.load(KIND, file)) != digest:
                    raise DamagedError(artefacts.key(KIND, file), "damaged")
                unread = memoryview(data)
            part, unread = unread[:count], unread[count:]
            return bytes(part)

        return cls(info, faiss.read_index(faiss.PyCallbackIOReader(read)))

    def rows(self) -> Rows:
        """Those that it holds."""
        import faiss

        lists = faiss.extract_index_ivf(self._index).invlists
        sizes = ((number, lists.list_size(number)) for number in range(lists.nlist))
        return np.concatenate([faiss.rev_swig_ptr(lists.get_ids(number), size) for number, size in sizes if size])

    def propose(self, queries: States, probes: int, count: int) -> Rows:
        """(query, count), the likeliest first, with -1 where there are too few."""
        import faiss

        threads = faiss.omp_get_max_threads()  # the calling thread's own setting
        faiss.omp_set_num_threads(min(threads, len(queries)))  # faiss would wake, and wait for, threads with no work
        try:
            return self._index.search(queries, count, params=faiss.SearchParametersIVF(nprobe=probes))[1]
        finally:
            faiss.omp_set_num_threads(threads)

    def candidates(self, queries: States, source: str, k: int) -> Rows:
        """As many as were tuned for queries from `source`, and more for a larger `k`."""
        scale = max(k / RECALL_AT, 1)
        probes, count = self.info.probes[source] * math.sqrt(scale), self.info.candidates[source] * scale
        return self.propose(queries, math.ceil(probes), math.ceil(count))


class _Truth:
    """Sample queries from one collection, and their exact neighbours among the gallery's rows seen so far."""

    def __init__(self, store: Store, head: Head, source: str, gallery: str) -> None:
        ready = np.flatnonzero(head.ready(store[source]))
        rows = np.random.default_rng(0).choice(ready, min(_QUERIES, len(ready)), replace=False)
        self.queries = head.embed_queries(source, head.read(store[source], rows), gallery)
        self._own = rows[:, None] if source == gallery else np.full((len(rows), 1), -1)
        self._scores = np.full((len(rows), RECALL_AT), -np.inf, np.float32)
        self.rows = np.zeros((len(rows), RECALL_AT), np.int64)

    def see(self, rows: Rows, vectors: States) -> None:
        scores = self.queries @ vectors.T
        scores[self._own == rows] = -np.inf
        for query in np.flatnonzero(scores.max(axis=1) > self._scores.min(axis=1)):
            better = np.flatnonzero(scores[query] > self._scores[query].min())
            merged = np.concatenate([self._scores[query], scores[query, better]])
            best = np.argpartition(merged, -RECALL_AT)[-RECALL_AT:]
            self._scores[query], self.rows[query] = merged[best], np.concatenate([self.rows[query], rows[better]])[best]

    def tune(self, index: Index) -> tuple[int, int, float]:
        """The fewest lists and candidates that reach the target on half of the queries; the recall on the others."""
        tuning, others = slice((len(self.queries) + 1) // 2), slice(len(self.queries) // 2, None)

        def recalls(half: slice, probes: int, count: int) -> NDArray[np.float64]:
            """(count,): with only the first so many candidates."""
            found = index.propose(self.queries[half], probes, count)
            return (self.rows[half, :, None] == found[:, None]).mean(axis=(0, 1)).cumsum()

        fewest, most = _CANDIDATES
        probes, lists = 1, index.info.lists
        count = min(most, fewest + int(np.searchsorted(recalls(tuning, lists, most), _CANDIDATE_RECALL)))
        while probes < lists and recalls(tuning, probes, count)[-1] < TARGET_RECALL:
            probes = min(lists, math.ceil(probes * 1.4))
        return probes, count, round(float(recalls(others, probes, count)[-1]), 6)


def _untrained(variances: States, lists: int) -> Any:
    """Inverted lists of 4-bit codes, each for up to four dimensions. The lists' centres are found by such codes too."""
    import faiss

    dims, metric = len(variances), faiss.METRIC_INNER_PRODUCT
    groups = -(-dims // min(_GROUP_DIMS, max(1, dims // _CODE_GROUPS)))
    # A head's variance is mostly in a few dimensions. Dealt out like cards, no two of those share a code.
    order = np.pad(np.argsort(-variances), (0, -dims % groups), constant_values=-1)
    dealt = np.ascontiguousarray(order.reshape(-1, groups).T, np.int32).ravel()
    rough = faiss.IndexPQFastScan(len(dealt), groups, 4, metric)
    rough.pq.cp.min_points_per_centroid = 1  # or few lists print a warning for each group
    centres = faiss.IndexRefineFlat(rough)
    centres.k_factor = _CENTRES_PER_PROBE
    inverted = faiss.IndexIVFPQFastScan(centres, len(dealt), lists, groups, 4, metric)
    inverted.by_residual, inverted.quantizer_trains_alone = True, "\2"  # k-means runs on an exact index of its own
    return faiss.IndexPreTransform(faiss.RemapDimensionsTransform(dims, len(dealt), faiss.swig_ptr(dealt)), inverted)


def _trained(store: Store, head: Head, side: str, rows: Rows, lists: int) -> Any:
    sample = np.sort(np.random.default_rng(0).choice(rows, lists * _TRAINING_ROWS_PER_LIST, replace=False))
    parts = chunks(sample, len(head.tower(side).mean))
    vectors = np.concatenate([head.embed_gallery(side, head.read(store[side], part)) for part in parts])
    (index := _untrained(vectors.var(axis=0), lists)).train(vectors)
    return index


def _save(artefacts: Artefacts, name: str, info: IndexInfo, index: Any) -> IndexInfo:
    """The parts under new names, then the description that points at them; then the last index's parts go."""
    import faiss

    files: dict[str, str] = {}
    buffer, unique, size = bytearray(), secrets.token_hex(4), 0

    def write(data: bytes, least: int = _PART_BYTES) -> int:
        nonlocal size
        buffer.extend(data)
        if len(buffer) >= least:
            files[file := f"{name}.{unique}.{len(files)}.faiss"] = content_hash(part := bytes(buffer))
            artefacts.save(KIND, file, part)
            size += len(part)
            buffer.clear()
        return len(data)

    faiss.write_index(index, faiss.PyCallbackIOWriter(write))
    write(b"", least=1)
    previous, info = find_index(artefacts, name), replace(info, files=files, size=size)
    artefacts.save(KIND, f"{name}.json", msgspec.json.encode(info))
    for file in previous.files if previous else ():
        artefacts.objects.delete(artefacts.key(KIND, file))
    return info


def build_index(
    store: StoreLike,
    *,
    collection: str | None = None,
    head: str | None = None,
    layer: int | None = None,
    pooling: str | None = None,
    out: Url | None = None,
    progress: Progress | None = None,
) -> IndexInfo:
    """Index a collection (the images by default) for one head, measure the recall, and replace any earlier index."""
    began, store = time.monotonic(), as_store(store)
    sides = [side for side in SIDES if side in store]
    if not sides:
        raise NotFoundError(f"{store.name} has neither images nor texts.")
    side = choose("collection", [collection or sides[0]], sides)[0]
    chosen = load_head(store, head, layer=layer, pooling=pooling, out=out)
    rows: NDArray[np.int64] = np.flatnonzero(chosen.ready(store[side]))
    if len(rows) < MIN_ROWS:
        raise InputError(f"{len(rows):,} {side} need no index: exact search is as quick below {MIN_ROWS:,}.")
    sources = [source for source in sides if source in chosen.towers and chosen.ready(store[source]).any()]
    truths = {source: _Truth(store, chosen, source, side) for source in sources}
    lists = min(round(4 * math.sqrt(len(rows))), len(rows) // _TRAINING_ROWS_PER_LIST)
    index = _trained(store, chosen, side, rows, lists)
    parts = list(chunks(rows, max(1024, len(chosen.tower(side).mean))))
    for done, part in enumerate(parts, 1):
        vectors = chosen.embed_gallery(side, chosen.read(store[side], part))
        index.add_with_ids(vectors, part)
        for truth in truths.values():
            truth.see(part, vectors)
        if progress:
            progress(done, len(parts))
    info = IndexInfo(chosen.info.name, side, len(rows), lists, {}, {}, {}, 0, 0, {})
    for source, truth in truths.items():
        info.probes[source], info.candidates[source], info.recall[source] = truth.tune(Index(info, index))
    info = replace(info, seconds=time.monotonic() - began)
    return _save(artefacts_of(store, out), index_name(store, chosen.info, side), info, index)
