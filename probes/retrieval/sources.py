"""States for fitting: held in memory while they are small, and streamed from the store once they are not."""

from collections.abc import Iterator

import numpy as np

from ...store.reader import Collection, Store
from ...store.shards import States
from ..algebra import inner_arrays
from .heads import SIDES, Inputs, Rows, Tower, chunks, mean_of, read_joined
from .pairs import Pairs

HELD_BYTES = 2**28


class Source:
    """One side's joined states. Only rows among `rows` may be read."""

    standardised = False

    def __init__(self, collection: Collection, inputs: Inputs, rows: Rows) -> None:
        self.collection, self.inputs, self.rows = collection, inputs, np.unique(rows)
        self.width = collection.width * len(inputs)
        small = len(self.rows) * self.width * 4 <= HELD_BYTES
        self._held = read_joined(collection, inputs, self.rows) if small else None

    def read(self, rows: Rows) -> States:
        """(row, dim): a new array."""
        if self._held is None:
            return read_joined(self.collection, self.inputs, rows)
        return self._held[np.searchsorted(self.rows, rows)]

    def stream(self, rows: Rows) -> Iterator[States]:
        """The rows in chunks, in the store's order, so that each shard is fetched about once."""
        return map(self.read, chunks(np.sort(rows), self.width))

    def mean(self, rows: Rows) -> States:
        return mean_of(self.stream(rows))

    def embed(self, tower: Tower, rows: Rows) -> States:
        """(row, dims) unit vectors, in the order of `rows`."""
        vectors = np.empty((len(rows), tower.dims), np.float32)
        for places in chunks(np.argsort(rows, kind="stable"), self.width):
            vectors[places] = tower.embed(self.read(rows[places]), inner_arrays)
        return vectors


Sources = dict[str, Source]
Towers = dict[str, Tower]


def open_source(store: Store, side: str, inputs: Inputs, *parts: Pairs) -> Source:
    return Source(store[side], inputs, np.concatenate([pairs.rows(side) for pairs in parts]))


def open_sources(store: Store, inputs: dict[str, Inputs], *parts: Pairs) -> Sources:
    return {side: open_source(store, side, inputs[side], *parts) for side in SIDES}


def centred(sources: Sources, pool: Pairs) -> Towers:
    """The cosine probe: each side less its mean over the pool's images and first captions."""
    first = pool.first_captions()
    return {side: Tower(source.inputs, source.mean(first.rows(side))) for side, source in sources.items()}
