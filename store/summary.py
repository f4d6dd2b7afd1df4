"""What a store holds."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from .layout import LAYER_NOTE
from .reader import Collection, Store, open_store
from .recipe import Recipe

LISTED_FAILURES = 1000


@dataclass(frozen=True)
class CollectionInfo:
    rows: int
    ok: int
    failed: int
    pending: int
    truncated: int
    poolings: list[str]
    columns: list[str]
    shard_rows: int
    rows_done: dict[int, int]
    """By extracted layer."""


@dataclass(frozen=True)
class StoreInfo:
    store: str
    name: str
    version: str
    format_version: int
    recipe: Recipe
    libraries: list[dict[str, str]]
    layers: list[int]
    layer_numbering: str
    collections: dict[str, CollectionInfo]
    failures: list[dict[str, Any]]
    """`collection`, `id` and `error` of the first 1,000 failed rows of each collection."""


def info(store: Store | str | os.PathLike[str]) -> StoreInfo:
    """The recipe, layers, row counts and failures of a store."""
    store = store if isinstance(store, Store) else open_store(store)
    collections, failures = {}, []
    for name, collection in store.collections.items():
        done = collection.done()
        failed = [] if done.all() else np.flatnonzero(collection.column("status") == "failed").tolist()
        collections[name] = _describe(collection, int(done.sum()), len(failed))
        failures += [
            {"collection": name, "id": collection.ids[row], "error": collection.column("error")[row]}
            for row in failed[:LISTED_FAILURES]
        ]
    state = store.manifest
    return StoreInfo(
        store.url, store.name, store.version, state.format_version, state.recipe, state.libraries, state.layers,
        LAYER_NOTE, collections, failures,
    )  # fmt: skip


def _describe(collection: Collection, ok: int, failed: int) -> CollectionInfo:
    coverage = collection.rows_done()
    return CollectionInfo(
        rows=len(collection),
        ok=ok,
        failed=failed,
        pending=len(collection) - ok - failed,
        truncated=int(collection.column("truncated").sum()) if "truncated" in collection.columns else 0,
        poolings=list(collection.poolings),
        columns=collection.columns,
        shard_rows=collection.shard_rows,
        rows_done={layer: int(coverage[layer]) for layer in collection.layers},
    )
