"""Recently read rows. Committed rows never change, so nothing here goes stale."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cachetools import LRUCache

from ...probes.retrieval.heads import Inputs, Rows
from ...store.reader import Store
from ...store.shards import States
from .metrics import Metrics

_ENTRY_BYTES = 400


class RowCache:
    def __init__(self, budget: int, metrics: Metrics) -> None:
        self._rows: LRUCache[tuple[object, int], bytes] = LRUCache(budget, lambda row: len(row) + _ENTRY_BYTES)
        self._lock = threading.Lock()
        self._hits, self._misses = (metrics.rows.labels(source) for source in ("cache", "store"))

    def read(self, store: Store, name: str, layer: int, pooling: str, rows: Rows) -> States:
        """As `Collection.read`, but read-only."""
        collection, plane = store[name], (store.manifest.uid, name, layer, pooling)
        wanted = collection.select(layer, pooling, rows, None).tolist()
        with self._lock:
            found = {row: self._rows.get((plane, row)) for row in wanted}
        if missing := [row for row, data in found.items() if data is None]:
            fresh = dict(zip(missing, map(np.ndarray.tobytes, collection.read(layer, pooling, rows=missing))))
            found |= fresh
            if collection.width * 4 + _ENTRY_BYTES <= self._rows.maxsize:
                with self._lock:
                    self._rows.update({(plane, row): data for row, data in fresh.items()})
        self._hits.inc(len(found) - len(missing))
        self._misses.inc(len(missing))
        return np.frombuffer(b"".join([found[row] or b"" for row in wanted]), np.float32).reshape(-1, collection.width)

    def planes(self, store: Store, name: str, inputs: Inputs, rows: Rows) -> list[States]:
        """`read` at each (layer, pooling), fetched together."""
        if len(inputs) == 1:
            return [self.read(store, name, layer, pooling, rows) for layer, pooling in inputs]
        with ThreadPoolExecutor(store[name].layers_at_once(len(rows))) as pool:
            return list(pool.map(lambda plane: self.read(store, name, plane[0], plane[1], rows), inputs))

    def joined(self, store: Store, name: str, inputs: Inputs, rows: Rows) -> States:
        """The rows' states as a head takes them."""
        return np.concatenate(self.planes(store, name, inputs, rows), axis=1)
