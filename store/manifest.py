"""What is committed: a numbered log of markers, and the manifest that they fold into."""

import gzip
import zlib
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from .errors import DamagedError, InputError
from .objects import PRIVATE, Objects
from .recipe import Recipe

FORMAT_VERSION = 1
MANIFEST = f"{PRIVATE}/manifest.json.gz"
MARKERS = f"{PRIVATE}/commits"
POOLINGS = {"images": ("mean",), "texts": ("mean", "last"), "words": ("mean",)}

Kind = Literal["string", "int64", "float64", "bool"]


class Shard(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One layer of one block holds the block's first `rows` rows, less `missing`."""

    rows: int
    missing: tuple[int, ...]
    checksums: tuple[int, ...]
    """CRC-32C of the held rows' values, per pooling. Unlike an object's, it survives an append that never commits."""

    def held(self, size: int) -> NDArray[np.bool_]:
        mask = np.arange(size) < self.rows
        mask[list(self.missing)] = False
        return mask


class Column(msgspec.Struct, array_like=True, frozen=True):
    kind: Kind
    changed: int
    """The last commit that changed a cell."""


class Group(msgspec.Struct):
    shard_rows: int
    rows: int = 0
    columns: dict[str, Column] = {}
    shards: dict[int, dict[int, Shard | None]] = {}
    """By block, then layer. None withdraws a damaged shard."""

    def shard(self, block: int, layer: int) -> Shard | None:
        return self.shards.get(block, {}).get(layer)

    def done(self, layers: list[int]) -> NDArray[np.bool_]:
        """(row,): whether the row is committed at every one of `layers`."""
        mask = np.zeros((-(-self.rows // self.shard_rows), self.shard_rows), bool)
        for block, by_layer in self.shards.items():
            shards = [by_layer.get(layer) for layer in layers]
            if shards and all(shards):
                distinct = {(shard.rows, shard.missing): shard for shard in shards if shard}
                mask[block] = np.all([shard.held(self.shard_rows) for shard in distinct.values()], axis=0)
        return mask.ravel()[: self.rows]

    def rows_done(self, depth: int) -> NDArray[np.int64]:
        """(layer,): how many rows are committed."""
        counts = [0] * (depth + 1)
        for by_layer in self.shards.values():
            for layer, shard in by_layer.items():
                counts[layer] += shard.rows - len(shard.missing) if shard else 0
        return np.array(counts, np.int64)


class Cells(msgspec.Struct):
    group: str
    column: str
    rows: list[int]
    values: list[Any]


class Manifest(msgspec.Struct):
    """The store as of one commit. As a marker it has only the shards that changed, and the cells that did."""

    format_version: int
    uid: str
    recipe: Recipe
    commit: int = 0
    version: int = 0
    """The last commit that changed rows or states."""
    layers: list[int] = []
    libraries: list[dict[str, str]] = []
    groups: dict[str, Group] = {}
    cells: list[Cells] = []

    def after(self, marker: Manifest) -> Manifest:
        groups = {}
        for name, group in marker.groups.items():
            shards = dict(self.groups[name].shards) if name in self.groups else {}
            for block, by_layer in group.shards.items():
                shards[block] = shards.get(block, {}) | by_layer
            groups[name] = msgspec.structs.replace(group, shards=shards)
        return msgspec.structs.replace(marker, groups=groups, cells=[])


class _Header(msgspec.Struct):
    format_version: int


def marker_key(commit: int) -> str:
    return f"{MARKERS}/{commit:09d}.json.gz"


def encode(manifest: Manifest) -> bytes:
    return gzip.compress(msgspec.json.encode(manifest), compresslevel=1, mtime=0)


def fetch(objects: Objects, key: str) -> Manifest | None:
    if (data := objects.get(key)) is None:
        return None
    try:
        text = gzip.decompress(data)
        if (version := msgspec.json.decode(text, type=_Header).format_version) > FORMAT_VERSION:
            raise InputError(f"{objects.url} has store format {version}; upgrade layertap to open it.")
        return msgspec.json.decode(text, type=Manifest)
    except OSError, EOFError, zlib.error, msgspec.DecodeError:
        raise DamagedError(key, "damaged") from None


def load(objects: Objects) -> Manifest | None:
    """The newest commit, found without listing. Without a readable manifest, the whole log is replayed."""
    try:
        manifest = fetch(objects, MANIFEST)
    except DamagedError:
        manifest = None
    while marker := fetch(objects, marker_key(manifest.commit + 1 if manifest else 1)):
        manifest = (manifest or msgspec.structs.replace(marker, groups={})).after(marker)
    return manifest
