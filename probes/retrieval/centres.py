"""The means that the cosine head centres on."""

import threading

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ...store.reader import Store
from ...store.shards import States
from .heads import chunks

_KEPT = 256
_NOTHING = np.zeros(()), np.zeros(0, bool)


class Centres:
    """Each layer's mean over a collection. Asked again after an append, it reads only the new rows."""

    def __init__(self) -> None:
        self._sums: LRUCache[tuple[str, str, int, str], tuple[NDArray[np.float64], NDArray[np.bool_]]] = LRUCache(_KEPT)
        self._lock = threading.Lock()

    def mean(self, store: Store, side: str, layer: int, pooling: str) -> States:
        """(dim,). Some row must have states at `layer`."""
        collection, key = store[side], (store.manifest.uid, side, layer, pooling)
        with self._lock:
            total, counted = self._sums.get(key, _NOTHING)
        counted = np.pad(counted, (0, max(0, len(collection) - len(counted))))
        new = np.flatnonzero(collection.done(layer) & ~counted[: len(collection)])
        for part in chunks(new, collection.width):
            total = total + collection.read(layer, pooling, rows=part).sum(axis=0, dtype=np.float64)
        counted[new] = True
        with self._lock:
            self._sums[key] = total, counted
        return (total / counted.sum()).astype(np.float32)
