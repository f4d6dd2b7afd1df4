"""Bring states made elsewhere into a store."""

import os
import zipfile
from collections import Counter
from collections.abc import Mapping
from typing import Any

import fsspec
import numpy as np
from numpy.typing import NDArray

from . import columns, manifest
from .errors import InputError, MismatchError
from .manifest import POOLINGS
from .objects import connect
from .recipe import Recipe, content_hash
from .summary import StoreInfo, info
from .writer import Writer, open_writer

Arrays = Mapping[str, NDArray[Any]]
MAX_DEPTH = 1024
_DERIVED = {"status", "error", "layer", "rows_done", "thumbnail", "source_stamp"}


def import_states(
    states: str | os.PathLike[str] | Arrays,
    store: str | os.PathLike[str],
    *,
    recipe: Recipe | None = None,
    shard_rows: int = 1024,
) -> StoreInfo:
    """Create or add to a store from an .npz file or a mapping of arrays.

    Keys are `layer` (layer,), and per collection `images/id` (row,), `images/mean` (layer, row, dim), and any
    further columns (row,). `texts` takes `mean` and `last`, and pairs through `texts/image_id`. A row that is all NaN
    is marked failed. Give `recipe` only if the states were made exactly as it says.
    """
    arrays = states if isinstance(states, Mapping) else _load(os.fspath(states))
    layers, groups = _split(arrays)
    width = next(iter(groups.values()))["mean"].shape[2]
    if recipe is None:
        existing = manifest.load(connect(store))
        depth = existing.recipe.depth if existing and existing.recipe.weights is None else max(layers)
        recipe = Recipe("imported", depth, width)
    if max(layers) > recipe.depth or width != recipe.width:
        raise MismatchError(
            f"The states have width {width} and go to layer {max(layers)}, "
            f"but the recipe has width {recipe.width} and ends at layer {recipe.depth}."
        )
    with open_writer(store, recipe) as writer:
        writer.add_layers(layers)
        rows = {name: _register(writer, name, group, layers, shard_rows) for name, group in groups.items()}
        for name, group in groups.items():
            _write(writer, name, group, layers, rows[name])
        writer.commit()
    return info(store)


def _load(url: str) -> Arrays:
    try:
        with fsspec.open(url, expand=False) as file, np.load(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{url} is not a readable .npz of numbers and strings: {error}") from error


def _split(arrays: Arrays) -> tuple[list[int], dict[str, dict[str, NDArray[Any]]]]:
    groups: dict[str, dict[str, NDArray[Any]]] = {}
    for key, values in arrays.items():
        name, _, array = key.partition("/")
        if key != "layer" and not (name in POOLINGS and array):
            raise InputError(f"Unknown key {key!r}: use `layer`, and names such as `images/id` and `images/mean`.")
        if key != "layer":
            groups.setdefault(name, {})[array] = np.asarray(values)
    layer = np.asarray(arrays.get("layer", []))
    if layer.ndim != 1 or layer.dtype.kind not in "iu" or not 0 < len(set(layer.tolist())) == len(layer):
        raise InputError("`layer` must list the states' layer numbers, each once.")
    if layer.min() < 0 or layer.max() > MAX_DEPTH:
        raise InputError(f"`layer` must hold numbers from 0 to {MAX_DEPTH}.")
    if not groups:
        raise InputError("There are no states: give keys such as `images/id` and `images/mean`.")
    width = None
    for name, group in groups.items():
        for required in ("id", *POOLINGS[name]):
            if required not in group:
                raise InputError(f"`{name}/{required}` is missing.")
        width = width or (group["mean"].shape or (0,))[-1]
        _check(name, group, (len(layer), group["id"].size, width))
    return layer.tolist(), groups


def _check(name: str, group: dict[str, NDArray[Any]], shape: tuple[int, int, int]) -> None:
    for key, values in group.items():
        if key in POOLINGS[name]:
            if values.shape != shape or values.dtype.kind != "f" or not values.size:
                raise InputError(
                    f"`{name}/{key}` is {values.dtype} {values.shape}; expected floats, (layer, row, dim) = {shape}."
                )
            group[key] = values.astype(np.float32, copy=False)
        elif key not in _DERIVED and values.shape != shape[1:2]:
            raise InputError(f"`{name}/{key}` has shape {values.shape}; a column has one value per row, {shape[1]}.")
        elif values.dtype.kind == "S":
            group[key] = np.char.decode(values, "utf-8")
    group["id"] = group["id"].astype(str)
    id_, count = Counter(group["id"].tolist()).most_common(1)[0]
    if count > 1:
        raise InputError(f"`{name}/id` has {id_!r} {count} times.")


def _absent(name: str, group: Arrays) -> NDArray[np.bool_]:
    """(row,): the rows that are NaN throughout. Any other value that is not finite is an error."""
    planes = [plane for pooling in POOLINGS[name] for plane in group[pooling]]
    broken = ~np.all([np.isfinite(plane).all(axis=1) for plane in planes], axis=0)
    for row in np.flatnonzero(broken):
        if not all(np.isnan(plane[row]).all() for plane in planes):
            raise InputError(f"{str(group['id'][row])!r} in {name} has NaN or infinite values among its states.")
    return broken


def _register(writer: Writer, name: str, group: Arrays, layers: list[int], shard_rows: int) -> NDArray[np.int64]:
    """Stage the rows' columns. Returns each row's place in the store, or -1 if it has no states."""
    table = writer.table(name, shard_rows)
    given = {key: values.tolist() for key, values in group.items() if key not in {"id", *POOLINGS[name], *_DERIVED}}
    escaped = columns.escape(name, given.keys() - table.own.keys())
    known = table.find(group["id"].tolist())
    absent = _absent(name, group)
    _require_same_states(writer, name, group, layers, np.where(absent, -1, known))
    rows = table.upsert(group["id"].tolist(), {escaped.get(key, key): values for key, values in given.items()})
    unhashed = np.flatnonzero((table["content_hash"][rows] == "") & ~absent)
    hashes = [
        content_hash(given["text"][row].encode())
        if "text" in given
        else columns.IMPORTED + content_hash(group["mean"][np.argmax(layers), row].tobytes())
        for row in unhashed
    ]
    table.set("content_hash", rows[unhashed], hashes)
    table.set("error", rows, ["the imported states are NaN" if lost else "" for lost in absent])
    return np.where(absent, -1, rows)


def _by_block(rows: NDArray[np.int64], size: int) -> dict[int, NDArray[np.int64]]:
    positions: dict[int, list[int]] = {}
    for position in np.flatnonzero(rows >= 0).tolist():
        positions.setdefault(int(rows[position]) // size, []).append(position)
    return {index: np.array(members) for index, members in positions.items()}


def _require_same_states(writer: Writer, name: str, group: Arrays, layers: list[int], rows: NDArray[np.int64]) -> None:
    size = writer.block(name, 0).size
    for index, positions in _by_block(rows, size).items():
        block = writer.block(name, index)
        for at, layer in enumerate(layers):
            held = positions[block.held(layer)[rows[positions] % size]]
            for pooling in POOLINGS[name]:
                stored = block.read(writer.objects, pooling, layer)[rows[held] % size]
                if len(differing := held[(stored != group[pooling][at, held]).any(axis=1)]):
                    raise MismatchError(
                        f"{str(group['id'][differing[0]])!r} is already in {name}, with other states at layer {layer}."
                    )


def _write(writer: Writer, name: str, group: Arrays, layers: list[int], rows: NDArray[np.int64]) -> None:
    size = writer.block(name, 0).size
    for index, positions in _by_block(rows, size).items():
        block = writer.block(name, index)
        states = {
            layer: np.stack([group[pooling][at, positions] for pooling in POOLINGS[name]])
            for at, layer in enumerate(layers)
        }
        writer.stage(block, block.write(writer.fence, [(rows[positions] % size, states)], rounded=False))
