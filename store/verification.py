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
from .lease import is_held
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
    behind: bool
    """A job is running or was cut off, and stock readers still see an earlier commit. Nothing is lost."""


def verify(url: str | os.PathLike[str]) -> Verification:
    """Read and check every object that reads depend on, and leave the list of faults for the next extraction."""
    store = open_store(url)
    behind = _behind(store)
    checks = [*_checks(store), *([] if behind else _derived_checks(store))]
    with ThreadPoolExecutor(min([32, *(group.at_once for group in store.collections.values())])) as pool:
        faults = [fault for fault in pool.map(_attempt, checks) if fault]
    keys = [fault["object"] for fault in faults]
    if keys != reported_damage(store.objects):
        with suppress(StorageError):  # a read-only store can be checked, though not repaired from here
            store.objects.put(_REPORT, json.dumps(keys).encode())
    return Verification(store.url, not faults, len(checks), faults, behind)


def reported_damage(objects: Objects) -> list[str]:
    return json.loads(objects.get(_REPORT) or b"[]")


def _attempt(check: Callable[[], object]) -> dict[str, str] | None:
    try:
        check()
    except DamagedError as error:
        return {"object": error.key, "problem": error.problem}
    return None


def _behind(store: Store) -> bool:
    """The root is written last of all that follows a commit, and says which one it follows."""
    if (root := store.objects.get(layout.ROOT)) is None:
        return is_held(store.objects)
    with suppress(ValueError, KeyError, TypeError):
        return json.loads(root)["attributes"]["commit"] < store.manifest.commit
    return False


def _derived_checks(store: Store) -> Iterator[Callable[[], object]]:
    objects, layers = store.objects, store.recipe.depth + 1
    yield partial(_check_manifest, objects)
    for key, expected in layout.documents(store.manifest).items():
        yield partial(_check_document, store, key, expected)
    for name, collection in store.collections.items():
        for column in ("layer", "rows_done"):
            yield partial(columns.read_chunk, objects, layout.chunk_key(name, column, 0), "int64", layers)
        for chunk in columns.chunks(len(collection)):
            yield partial(columns.read_chunk, objects, layout.chunk_key(name, "status", chunk), "string")


def _checks(store: Store) -> Iterator[Callable[[], object]]:
    objects = store.objects
    for name, collection in store.collections.items():
        for column, spec in store.manifest.groups[name].columns.items():
            for chunk in columns.chunks(len(collection)):
                yield partial(columns.read_chunk, objects, layout.chunk_key(name, column, chunk), spec.kind)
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
