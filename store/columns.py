"""Row columns: their names, types and chunks."""

import math
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.storage import MemoryStore, StorePath

from .errors import DamagedError
from .layout import COLUMN_ROWS, chunk_key, vector_array
from .manifest import Kind
from .objects import Objects

OWN: dict[str, dict[str, Kind]] = {
    "images": {"source": "string", "source_stamp": "string", "thumbnail": "string"},
    "texts": {"text": "string", "image_id": "string", "truncated": "bool"},
    "words": {"text_id": "string", "word": "string", "text": "string", "start": "int64", "end": "int64"},
}
COMMON: dict[str, Kind] = {"id": "string", "content_hash": "string", "error": "string"}
IMPORTED = "imported:"
"""Starts the content hash of a row that came as states, without its content."""

_ARRAYS = {"status", "layer", "row", "dim", "rows_done", "mean", "last"}
_EXACT_INTEGERS = 2**53


def escape(group: str, names: Iterable[str]) -> dict[str, str]:
    """The array name for each of an input's columns: word characters only, `input_` before a reserved name."""
    reserved = _ARRAYS | COMMON.keys() | OWN[group].keys()
    taken: set[str] = set()
    escaped = {}
    for name in names:
        safe = re.sub(r"[^\w-]", "_", name)[:60]
        if not safe or safe.casefold() in reserved or safe.startswith("__"):
            safe = f"input_{safe}"
        while safe.casefold() in taken:
            safe += "_"
        taken.add(safe.casefold())
        escaped[name] = safe
    return escaped


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_INTEGERS:
        return str(int(value))
    return msgspec.json.encode(value, enc_hook=str).decode() if isinstance(value, list | dict) else str(value)


def narrowest(values: Sequence[Any]) -> Kind:
    """The type that holds all of `values` exactly. None is NaN among numbers and "" elsewhere."""
    types = set(map(type, values))
    if types == {bool}:
        return "bool"
    if not types <= {int, float, type(None)}:
        return "string"
    largest = max((abs(value) for value in values if type(value) is int), default=0)
    if types == {int} and largest < 2**63:
        return "int64"
    return "float64" if largest <= _EXACT_INTEGERS else "string"


def cast(values: Sequence[Any], kind: Kind) -> NDArray[Any]:
    """Strings come as an object array."""
    if kind == "string":
        return np.array([as_text(value) for value in values], object)
    return np.array(values, kind)


def _chunk(objects: dict[str, Any], kind: Kind, size: int) -> zarr.Array:
    path = StorePath(MemoryStore(objects))
    return zarr.Array(zarr.AsyncArray(vector_array(size, size, kind), path, {"write_empty_chunks": True}))  # type: ignore[call-overload]


def encode_chunk(values: NDArray[Any], kind: Kind, size: int = COLUMN_ROWS) -> bytes:
    objects: dict[str, Any] = {}
    _chunk(objects, kind, size)[: len(values)] = values
    return objects["c/0"].to_bytes()


def read_chunk(objects: Objects, key: str, kind: Kind, size: int = COLUMN_ROWS) -> NDArray[Any]:
    """All `size` cells. Every chunk is written, so a missing one is damage, not fill."""
    if (data := objects.get(key)) is None:
        raise DamagedError(key, "missing")
    try:
        buffer = zarr.core.buffer.cpu.Buffer.from_bytes(data)
        return np.asarray(_chunk({"c/0": buffer}, kind, size)[:], object if kind == "string" else kind)
    except ValueError, RuntimeError, OSError:
        raise DamagedError(key, "damaged") from None


def chunks(rows: int) -> range:
    return range(-(-rows // COLUMN_ROWS))


def read_column(objects: Objects, group: str, column: str, kind: Kind, rows: int) -> NDArray[Any]:
    with ThreadPoolExecutor(8) as pool:
        parts = list(pool.map(lambda chunk: read_chunk(objects, chunk_key(group, column, chunk), kind), chunks(rows)))
    return np.concatenate([cast([], kind), *parts])[:rows].copy()


def statuses(done: NDArray[np.bool_], errors: NDArray[Any]) -> NDArray[Any]:
    """(row,): "ok" once the row is committed at all of the store's layers, else "failed" or "pending"."""
    return np.array(["pending", "failed", "ok"], object)[np.where(done, 2, errors != "")]
