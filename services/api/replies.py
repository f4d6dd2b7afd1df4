"""JSON requests; JSON, .npy and Arrow replies."""

import codecs
import io
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

import numpy as np
import orjson
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute

from ...store.shards import States
from .problems import LimitError
from .settings import MAX_VALUES

JSON, NPY, ARROW = "application/json", "application/x-npy", "application/vnd.apache.arrow.stream"
_ACCEPTED = {JSON: JSON, NPY: NPY, ARROW: ARROW, "*/*": JSON, "application/*": JSON, "application/octet-stream": NPY}
VECTOR_TYPES: dict[int | str, dict[str, Any]] = {
    200: {"content": {kind: {"schema": {"type": "string", "format": "binary"}} for kind in (NPY, ARROW)}},
    406: {"description": f"`Accept` names none of {JSON}, {NPY} and {ARROW}."},
}


class _QuickRequest(Request):
    async def json(self) -> Any:
        return orjson.loads((await self.body()).removeprefix(codecs.BOM_UTF8))


class QuickRoute(APIRoute):
    """Reads bodies with orjson: the standard parser is several times slower on a vector."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def quickly(request: Request) -> Response:
            return await handle(_QuickRequest(request.scope, request.receive))

        return quickly


def json_reply(value: Any, status: int = 200) -> Response:
    """Dataclasses and NumPy arrays go straight to bytes. NaN becomes null."""
    return Response(
        orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS), status, media_type=JSON
    )


def require_size(*shape: int) -> None:
    if (values := int(np.prod(shape, dtype=float))) > MAX_VALUES:
        raise LimitError(f"That is {values:,} numbers; the limit is {MAX_VALUES:,}. Ask in parts, or read …/zarr.")


def chosen_type(request: Request) -> str:
    offers = []
    for position, entry in enumerate((request.headers.get("accept") or JSON).lower().split(",")):
        kind, *parameters = map(str.strip, entry.split(";"))
        weight = next((part[2:] for part in parameters if part.startswith("q=")), "1").rstrip("0").rstrip(".") or "0"
        if kind in _ACCEPTED and weight != "0":
            offers.append((weight, "*" not in kind, -position, _ACCEPTED[kind]))
    if not offers:
        raise HTTPException(406, f"Accept one of {JSON}, {NPY} or {ARROW}.")
    return max(offers)[-1]


def vector_reply(
    kind: str, ids: Sequence[str], layer: int | list[int] | None, vectors: States, **more: Any
) -> Response:
    """`vectors` is (row, dim), or (layer, row, dim) when `layer` is a list."""
    if kind == JSON:
        reply = json_reply({"ids": ids, "layer": layer, **more, "vectors": np.ascontiguousarray(vectors)})
    elif kind == NPY:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": vectors.shape})
        reply = Response(b"".join([header.getvalue(), np.ascontiguousarray(vectors).data]), media_type=NPY)
    else:
        reply = Response(_arrow(ids, layer if isinstance(layer, list) else [layer], vectors), media_type=ARROW)
    reply.headers["Vary"] = "Accept"
    return reply


def _arrow(ids: Sequence[str], layers: Sequence[int | None], vectors: States) -> memoryview:
    import pyarrow

    table = pyarrow.table(
        {
            "id": pyarrow.array(list(ids) * len(layers), pyarrow.string()),
            "layer": pyarrow.array([layer for layer in layers for _ in ids], pyarrow.int32()),
            "vector": pyarrow.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[-1]),
        }
    )
    sink = io.BytesIO()
    with pyarrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getbuffer()
