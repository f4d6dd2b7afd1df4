"""The states of one block of rows: encoding, checking and writing its shards."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import BitRound
from numpy.typing import NDArray

from .errors import DamagedError, InputError
from .layout import shard_key, states_array
from .lease import Fence
from .manifest import POOLINGS, Shard
from .objects import Objects

States = NDArray[np.float32]
KEPT_BITS = 10
"""Mantissa bits kept of a reduced-precision model's states: bfloat16 itself has 7."""
_OBJECT = "c/0/0/0"
_BYTES_IN_FLIGHT = 2**27


def checksum(states: States) -> int:
    return google_crc32c.value(states.tobytes())


def open_array(spec: dict[str, Any]) -> Any:
    """A Zarr array whose metadata is in `spec`, so that nothing is fetched yet."""
    import tensorstore  # its import takes over half a second, which `info` should not pay

    return tensorstore.open(spec | {"driver": "zarr3"}, open=True, assume_metadata=True).result()


def at_once(rows: int, width: int) -> int:
    """How many shards of that size to move together: small ones wait on latency, and large ones fill memory."""
    return min(32, max(4, _BYTES_IN_FLIGHT // (4 * rows * width)))


@dataclass(frozen=True)
class Block:
    """A run of `size` rows, and what is committed of it by layer. Each of its shards has one writer."""

    group: str
    index: int
    size: int
    width: int
    shards: Mapping[int, Shard | None]

    def held(self, layer: int) -> NDArray[np.bool_]:
        shard = self.shards.get(layer)
        return shard.held(self.size) if shard else np.zeros(self.size, bool)

    def read(self, objects: Objects, pooling: str, layer: int) -> States:
        """(size, dim), checked against the commit. Rows that it does not hold are NaN."""
        shard = self.shards.get(layer)
        if shard is None:
            return np.full((self.size, self.width), np.nan, np.float32)
        key = shard_key(self.group, pooling, layer, self.index)
        if (data := objects.get(key)) is None:
            raise DamagedError(key, "missing")
        array = self._scratch()
        array.kvstore.write(_OBJECT, data).result()
        try:
            states = array[0].read().result()
        except ValueError:
            raise DamagedError(key, "damaged") from None
        held = shard.held(self.size)
        if checksum(states if held.all() else states[held]) != shard.checksums[POOLINGS[self.group].index(pooling)]:
            raise DamagedError(key, "damaged")
        states[~held] = np.nan
        return states

    def write(
        self,
        fence: Fence,
        parts: Sequence[tuple[NDArray[np.int64], Mapping[int, States]]],
        *,
        rounded: bool,
    ) -> dict[int, Shard]:
        """Add rows to the shards, and return the records that would commit them. Committed rows never change.

        Each part is the rows' offsets in the block, and their states by layer as (pooling, row, dim).
        """
        layers = sorted({layer for _, states in parts for layer in states})
        fence.check()
        with ThreadPoolExecutor(at_once(self.size, self.width)) as pool:
            records = pool.map(lambda layer: self._write_layer(fence, layer, parts, rounded), layers)
            return {layer: record for layer, record in zip(layers, records) if record}

    def _write_layer(
        self, fence: Fence, layer: int, parts: Sequence[tuple[NDArray[np.int64], Mapping[int, States]]], rounded: bool
    ) -> Shard | None:
        old = self.held(layer)
        held = old.copy()
        for offsets, _ in parts:
            held[offsets] = True
        if (held == old).all():
            return None
        checksums = []
        for position, pooling in enumerate(POOLINGS[self.group]):
            states = self.read(fence.objects, pooling, layer)
            for offsets, by_layer in parts:
                new = ~old[offsets]
                values = by_layer[layer][position][new]
                if not np.isfinite(values).all():
                    raise InputError(f"{self.group}/{pooling} has NaN or infinite values at layer {layer}.")
                states[offsets[new]] = BitRound(KEPT_BITS).encode(values).view(np.float32) if rounded else values
            array = self._scratch()
            array[0].write(states).result()
            key = shard_key(self.group, pooling, layer, self.index)
            fence.put(key, array.kvstore.read(_OBJECT).result().value, new=not old.any())
            checksums.append(checksum(states if held.all() else states[held]))
        rows = int(np.flatnonzero(held)[-1]) + 1
        return Shard(rows, tuple(np.flatnonzero(~held[:rows]).tolist()), tuple(checksums))

    def _scratch(self) -> Any:
        """An in-memory array of exactly one shard, used as its codec."""
        return open_array({"kvstore": "memory://", "metadata": states_array(1, self.size, self.width, self.size)})
