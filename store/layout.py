"""The Zarr v3 hierarchy that stock readers see: object keys and metadata documents."""

import json
import math
from dataclasses import asdict
from typing import Any

from .manifest import POOLINGS, Group, Kind, Manifest

COLUMN_ROWS = 65_536
ROOT = "zarr.json"
LAYER_NOTE = "0 is the embeddings, L the output of block L, and the last layer follows the final norm"
FILLS: dict[Kind, Any] = {"string": "", "int64": 0, "float64": "NaN", "bool": False}

_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_CRC = {"name": "crc32c"}
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}
_GZIP = {"name": "gzip", "configuration": {"level": 1}}


def shard_key(group: str, pooling: str, layer: int, block: int) -> str:
    return f"{group}/{pooling}/c/{layer}/{block}/0"


def chunk_key(group: str, column: str, chunk: int) -> str:
    return f"{group}/{column}/c/{chunk}"


def _array(shape: list[int], chunks: list[int], kind: str, fill: Any, codecs: list[Any], axes: list[str]) -> dict:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": kind,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": codecs,
        "dimension_names": axes,
        "attributes": {},
    }


def states_array(layers: int, rows: int, width: int, shard_rows: int) -> dict[str, Any]:
    blosc = {"cname": "lz4", "clevel": 5, "shuffle": "bitshuffle", "typesize": 4, "blocksize": 0}
    sharding = {
        "chunk_shape": [1, math.gcd(shard_rows, 8 if width >= 2048 else 16), width],
        "codecs": [_BYTES, {"name": "blosc", "configuration": blosc}, _CRC],
        "index_codecs": [_BYTES, _CRC],
        "index_location": "end",
    }
    codecs = [{"name": "sharding_indexed", "configuration": sharding}]
    return _array([layers, rows, width], [1, shard_rows, width], "float32", "NaN", codecs, ["layer", "row", "dim"])


def vector_array(length: int, chunk: int, kind: Kind, axis: str = "row") -> dict[str, Any]:
    serializer = {"name": "vlen-utf8", "configuration": {}} if kind == "string" else _BYTES
    # A column of integers is rewritten as floats when it must be. Read as the other type, its chunks must fail.
    codecs = [serializer, _GZIP if kind == "float64" else _ZSTD, _CRC]
    return _array([length], [chunk], kind, FILLS[kind], codecs, [axis])


def _group(attributes: dict[str, Any], members: dict[str, Any] | None = None) -> dict[str, Any]:
    document: dict[str, Any] = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
    if members is not None:
        document["consolidated_metadata"] = {"kind": "inline", "must_understand": False, "metadata": members}
    return document


def _arrays(name: str, group: Group, layers: int, width: int) -> dict[str, Any]:
    arrays = {pooling: states_array(layers, group.rows, width, group.shard_rows) for pooling in POOLINGS[name]}
    arrays |= {axis: vector_array(layers, layers, "int64", "layer") for axis in ("layer", "rows_done")}
    arrays["layer"]["attributes"] = {"description": LAYER_NOTE}
    kinds: dict[str, Kind] = {column: spec.kind for column, spec in group.columns.items()}
    kinds["status"] = "string"
    return arrays | {column: vector_array(group.rows, COLUMN_ROWS, kind) for column, kind in kinds.items()}


def documents(manifest: Manifest) -> dict[str, bytes]:
    """Every `zarr.json` by key. The root is last, as it must be written."""
    nodes: dict[str, Any] = {}
    for name, group in manifest.groups.items():
        nodes[name] = _group({"coordinates": " ".join(["rows_done", "status", *group.columns])})
        arrays = _arrays(name, group, manifest.recipe.depth + 1, manifest.recipe.width)
        nodes |= {f"{name}/{array}": document for array, document in arrays.items()}
    attributes = {
        "format_version": manifest.format_version,
        "commit": manifest.commit,
        "recipe": asdict(manifest.recipe),
        "libraries": manifest.libraries,
    }
    keyed = {f"{path}/{ROOT}": node for path, node in nodes.items()} | {ROOT: _group(attributes, nodes)}
    return {key: json.dumps(node).encode() for key, node in keyed.items()}
