"""Check every committed object of a store."""

import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from . import columns, layout, manifest, thumbnails
from .errors import DamagedError, StorageError
from .objects import PRIVATE, Objects
from .reader import Store, open_store

_REPORT = f"{PRIVATE}/damage.json"


@dataclass(frozen=True)
class Verification:
    store: str
    ok: bool
    checked: int
    rows: list[dict[str, str]]
    """`object` and `problem` ("missing" or "damaged") of each fault."""


def verify(url: str | os.PathLike[str]) -> Verification:
    """Read and check every object that reads depend on, and leave the list of faults for the next extraction."""
    store = open_store(url)
    checks = list(_checks(store))
    with ThreadPoolExecutor(8) as pool:
        faults = [fault for fault in pool.map(_attempt, checks) if fault]
    keys = [fault["object"] for fault in faults]
    if keys != reported_damage(store.objects):
        with suppress(StorageError):  # a read-only store can be checked, though not repaired from here
            store.objects.put(_REPORT, json.dumps(keys).encode())
    return Verification(store.url, not faults, len(checks), faults)


def reported_damage(objects: Objects) -> list[str]:
    return json.loads(objects.get(_REPORT) or b"[]")


def _attempt(check: Callable[[], object]) -> dict[str, str] | None:
    try:
        check()
    except DamagedError as error:
        return {"object": error.key, "problem": error.problem}
    return None


def _checks(store: Store) -> Iterator[Callable[[], object]]:
    objects, layers = store.objects, store.recipe.depth + 1
    yield partial(_check_manifest, objects)
    for key, expected in layout.documents(store.manifest).items():
        yield partial(_check_document, store, key, expected)
    for name, collection in store.collections.items():
        for column in ("layer", "rows_done"):
            yield partial(columns.read_chunk, objects, layout.chunk_key(name, column, 0), "int64", layers)
        specs = store.manifest.groups[name].columns
        for column in collection.columns:
            kind = specs[column].kind if column in specs else "string"
            for chunk in columns.chunks(len(collection)):
                yield partial(columns.read_chunk, objects, layout.chunk_key(name, column, chunk), kind)
        for block in collection.blocks():
            for layer in [layer for layer, shard in block.shards.items() if shard]:
                for pooling in collection.poolings:
                    yield partial(block.read, objects, pooling, layer)
    if "images" in store:
        with suppress(DamagedError):  # the column's own check reports it
            for key in sorted({thumbnails.pack_key(cell) for cell in store["images"].column("thumbnail") if cell}):
                yield partial(thumbnails.check_pack, objects, key)


def _check_manifest(objects: Objects) -> None:
    if manifest.fetch(objects, manifest.MANIFEST) is None:
        raise DamagedError(manifest.MANIFEST, "missing")


def _check_document(store: Store, key: str, expected: bytes) -> None:
    found = store.objects.get(key)
    if found != expected and store.refresh().manifest.commit == store.manifest.commit:
        raise DamagedError(key, "missing" if found is None else "damaged")
