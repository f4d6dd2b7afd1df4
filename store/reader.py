"""Checked reads of a store as of one commit."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import columns, manifest
from .artefacts import Artefacts
from .errors import DamagedError, InputError, NotFoundError, NotReadyError
from .layers import spans
from .layout import ROOT, states_array
from .manifest import POOLINGS, Manifest
from .objects import Objects, connect
from .shards import Block, States, at_once, open_array
from .thumbnails import read_thumbnail

_SPARSE = 16
# A failed ranged read is retried as a whole-object read, which reports the cause; it need not persist itself.
_IMPATIENT = {"max_retries": 1, "initial_delay": "20ms", "max_delay": "100ms"}


def open_store(url: str | os.PathLike[str] | Objects) -> Store:
    """The store at a path or a file://, s3:// or http(s):// URL, as of its newest commit."""
    objects = connect(url)
    if (latest := manifest.load(objects)) is None:
        if objects.get(ROOT) is not None and objects.get(f"{manifest.PRIVATE}/lease.json") is not None:
            raise DamagedError(manifest.MANIFEST, "missing")
        raise NotFoundError(f"There is no layertap store at {objects.url}.")
    return Store(objects, latest)


class Store:
    """A snapshot, safe to share between threads: `store["images"]` is a `Collection`; `refresh` gives a newer one."""

    def __init__(self, objects: Objects, state: Manifest, previous: Store | None = None) -> None:
        self.objects, self.manifest = objects, state
        self.url, self.recipe, self.layers = objects.url, state.recipe, state.layers
        self.name = self.url.rsplit("/", 1)[-1].removesuffix(".zarr")
        self.version = f"{state.uid}-{state.version}"
        """Changes whenever rows, columns or states do."""
        self.artefacts = Artefacts(objects)
        self._marker_tag: str | None = None
        earlier = previous.collections if previous and previous.manifest.uid == state.uid else {}
        self.collections: dict[str, Collection] = {
            name: Collection(objects, state, name, earlier.get(name)) for name in state.groups
        }

    def __contains__(self, name: str) -> bool:
        return name in self.collections

    def __getitem__(self, name: str) -> Collection:
        if name not in self.collections:
            raise NotFoundError(f"{self.name} has no {name!r}; it holds {', '.join(self.collections) or 'no rows'}.")
        return self.collections[name]

    def refresh(self) -> Store:
        """The newest snapshot: this one, after two small requests, if nothing has been committed since."""
        seen = self.objects.tag(manifest.marker_key(self.manifest.commit))
        unchanged = seen == self._marker_tag
        if unchanged and self.objects.get(manifest.marker_key(self.manifest.commit + 1), 0, 1) is None:
            return self
        if (latest := manifest.load(self.objects)) is None:
            raise NotFoundError(f"There is no longer a store at {self.url}.")
        if (latest.uid, latest.commit) != (self.manifest.uid, self.manifest.commit):
            return Store(self.objects, latest, self)
        self._marker_tag = seen
        return self


class Collection:
    """One group of rows: `images`, `texts` or `words`."""

    def __init__(self, objects: Objects, state: Manifest, name: str, previous: Collection | None) -> None:
        self.name, self.poolings, self.layers = name, POOLINGS[name], state.layers
        self.width = state.recipe.width
        self._objects, self._state, self._group = objects, state, state.groups[name]
        self.shard_rows = self._group.shard_rows
        self.at_once = at_once(self.shard_rows, self.width)
        self.columns = ["status", *self._group.columns]
        self._done: dict[int | None, NDArray[np.bool_]] = {}
        self._arrays: dict[str, Any] = {}
        self._columns: dict[str, NDArray[Any]] = {}
        if previous and len(previous) == len(self):
            self._columns = {
                column: values
                for column, values in previous._columns.copy().items()
                if column != "status" and previous._group.columns[column] == self._group.columns[column]
            }
            if "_index" in previous.__dict__:
                self._index = previous._index

    def __len__(self) -> int:
        return self._group.rows

    def column(self, name: str) -> NDArray[Any]:
        """(row,), read-only. Strings come as an object array."""
        if name not in self._columns:
            if name == "status":
                values = columns.statuses(self.done(), self.column("error"))
            elif name in self._group.columns:
                values = columns.read_column(self._objects, self.name, name, self._group.columns[name].kind, len(self))
            else:
                raise NotFoundError(f"{self.name} has no column {name!r}; it has {', '.join(self.columns)}.")
            values.flags.writeable = False
            self._columns[name] = values
        return self._columns[name]

    @property
    def ids(self) -> NDArray[Any]:
        return self.column("id")

    @cached_property
    def _index(self) -> dict[str, int]:
        return dict(zip(self.ids.tolist(), range(len(self))))

    def __contains__(self, id: str) -> bool:
        return id in self._index

    def locate(self, ids: Sequence[str]) -> NDArray[np.int64]:
        """The rows of `ids`, in their order."""
        try:
            return np.array([self._index[id_] for id_ in ids], np.int64)
        except KeyError as error:
            example = f" Its ids are like {self.ids[0]!r}." if len(self) else ""
            raise NotFoundError(f"{self.name} has no id {error.args[0]!r}.{example}") from None

    def done(self, layer: int | None = None) -> NDArray[np.bool_]:
        """(row,), read-only: whether the row is committed at `layer`, or else at all of the store's layers."""
        if layer not in self._done:
            if layer is not None and layer not in self.layers:
                raise NotFoundError(f"Layer {layer} is not extracted; the store has layers {spans(self.layers)}.")
            self._done[layer] = self._group.done(self.layers if layer is None else [layer])
            self._done[layer].flags.writeable = False
        return self._done[layer]

    def rows_done(self) -> NDArray[np.int64]:
        """(layer,): how many rows are committed."""
        return self._group.rows_done(self._state.recipe.depth)

    def thumbnail(self, id: str) -> bytes:
        """A small JPEG of the image."""
        if not (cell := self.column("thumbnail")[self.locate([id])[0]]):
            raise NotFoundError(f"No thumbnail was kept of {id!r}.")
        return read_thumbnail(self._objects, cell)

    def block(self, index: int) -> Block:
        return Block(self.name, index, self.shard_rows, self.width, self._group.shards.get(index, {}))

    def blocks(self) -> Iterator[Block]:
        return map(self.block, self._group.shards)

    def read(
        self,
        layer: int,
        pooling: str = "mean",
        *,
        rows: ArrayLike | slice | None = None,
        ids: Sequence[str] | None = None,
    ) -> States:
        """(row, dim) float32, always finite: the given rows or ids in their order, or else every row.

        `rows` is row numbers, a slice or a mask such as `done(layer)`. A failed or unfinished row raises
        `NotReadyError`; a lost or damaged object raises `DamagedError`.
        """
        wanted = self.select(layer, pooling, rows, ids)
        states = np.empty((len(wanted), self.width), np.float32)
        blocks = wanted // self.shard_rows
        # Fetching a whole shard beats ranged reads once a good part of it is wanted.
        sparse = np.bincount(blocks)[blocks] * _SPARSE < self.shard_rows
        if sparse.any() and (picked := self._pick(layer, pooling, wanted[sparse])) is not None:
            states[sparse], blocks[sparse] = picked, -1
        order = np.argsort(blocks, kind="stable")
        order = order[blocks[order] >= 0]

        def fill(places: NDArray[np.int64]) -> None:
            whole = self._whole(int(blocks[places[0]]), pooling, layer)
            states[places] = whole[wanted[places] % self.shard_rows]

        if len(order):
            with ThreadPoolExecutor(self.at_once) as pool:
                list(pool.map(fill, np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1)))
        return states

    def read_layers(
        self,
        layers: Sequence[int],
        pooling: str = "mean",
        *,
        rows: ArrayLike | slice | None = None,
        ids: Sequence[str] | None = None,
    ) -> States:
        """(layer, row, dim): `read` at each of `layers`, fetched together."""
        wanted = [self.select(layer, pooling, rows, ids) for layer in layers]
        states = np.empty((len(layers), len(wanted[0]) if layers else 0, self.width), np.float32)

        def fill(at: int) -> None:
            states[at] = self.read(layers[at], pooling, rows=wanted[at])

        with ThreadPoolExecutor(self.layers_at_once(states.shape[1])) as pool:
            list(pool.map(fill, range(len(layers))))
        return states

    def layers_at_once(self, rows: int) -> int:
        """A read of many rows fetches several shards at once by itself."""
        return max(1, at_once(max(1, rows * _SPARSE), self.width) // max(1, rows // self.shard_rows))

    def select(
        self, layer: int, pooling: str, rows: ArrayLike | slice | None, ids: Sequence[str] | None
    ) -> NDArray[np.int64]:
        """The row numbers that `read` would return, after all of its checks."""
        if pooling not in self.poolings:
            raise NotFoundError(f"{self.name} has no pooling {pooling!r}; it has {', '.join(self.poolings)}.")
        if ids is not None and (rows is not None or isinstance(ids, str)):
            raise InputError("Give either rows or a list of ids.")
        if ids is not None:
            wanted = self.locate(ids)
        elif rows is None or isinstance(rows, slice):
            wanted = np.arange(len(self))[rows or slice(None)]
        else:
            wanted = np.ravel(rows)
            if wanted.dtype == bool and len(wanted) == len(self):
                wanted = np.flatnonzero(wanted)
            if len(wanted) and (wanted.dtype.kind not in "iu" or wanted.min() < 0 or wanted.max() >= len(self)):
                raise NotFoundError(f"The rows of {self.name} are numbered from 0 to {len(self) - 1}.")
            wanted = wanted.astype(np.int64)
        if len(absent := wanted[~self.done(layer)[wanted]]):
            error = self.column("error")[absent[0]]
            raise NotReadyError(
                f"{self.ids[absent[0]]!r} in {self.name} "
                + (f"failed: {error}" if error else f"is not yet extracted at layer {layer}")
                + (f" ({len(absent) - 1} more of these rows have no states)." if len(absent) > 1 else ".")
            )
        return wanted

    def _pick(self, layer: int, pooling: str, rows: NDArray[np.int64]) -> States | None:
        """Ranged reads. None if an object is lost, damaged, replaced meanwhile or served without ranges."""
        if pooling not in self._arrays:
            spec = {
                "kvstore": self._objects.kvstore(),
                "path": f"{self.name}/{pooling}/",
                "metadata": states_array(self._state.recipe.depth + 1, len(self), self.width, self.shard_rows),
                "context": {"s3_request_retries": _IMPATIENT, "http_request_retries": _IMPATIENT},
            }
            self._arrays[pooling] = open_array(spec)
        try:
            states = self._arrays[pooling][layer, rows].read().result()
        except ValueError:
            return None
        return None if np.isnan(states[:, 0]).any() else states

    def _whole(self, index: int, pooling: str, layer: int) -> States:
        try:
            return self.block(index).read(self._objects, pooling, layer)
        except DamagedError:
            # A repair since this snapshot gives the shard a new checksum.
            latest = manifest.load(self._objects)
            if latest is None or latest.uid != self._state.uid or latest.commit == self._state.commit:
                raise
            block = Collection(self._objects, latest, self.name, None).block(index)
            if (self.block(index).held(layer) & ~block.held(layer)).any():
                raise
            return block.read(self._objects, pooling, layer)
