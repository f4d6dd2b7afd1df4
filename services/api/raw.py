"""The store's own objects, read-only, for stock Zarr readers."""

import re
from asyncio import to_thread
from collections.abc import Mapping

from fastapi import APIRouter, Request, Response

from ...store.errors import NotFoundError, StorageError
from ...store.objects import ABSENT, Objects
from .problems import problem
from .service import StoreName, service_of

router = APIRouter(tags=["zarr"])
_PATH = "/v1/stores/{store}/zarr/{key:path}"
# No part can start with a dot, so no key leaves the store. Jobs, indexes and the lease are not served.
_KEY = re.compile(
    r"zarr\.json|(images|texts|words|_layertap/(commits|thumbnails|heads|reports))(/[\w-][\w.@+=-]{0,200}){1,5}"
    r"|_layertap/manifest\.json\.gz"
)
_RANGE = re.compile(r"bytes=(\d{1,18})-(\d{0,18})|bytes=-(\d{1,18})", re.ASCII)
_REPLIES = {200: "The object.", 206: "The range.", 304: "Unchanged.", 412: "Changed.", 416: "Past the end."}


def _span(header: str, size: int) -> range | None:
    """None for a header that asks for anything but one valid range, which HTTP says to ignore."""
    if not (match := _RANGE.fullmatch(header)) or (match[2] and int(match[2]) < int(match[1])):
        return None
    if match[3]:
        return range(max(0, size - int(match[3])), size)
    return range(int(match[1]), min(size, int(match[2] or size) + 1))


def _reply(objects: Objects, key: str, asked: Mapping[str, str], body: bool) -> Response:
    for _ in range(5):
        tag, size = objects.stat(key) if _KEY.fullmatch(key) and len(key.encode()) < 255 else (ABSENT, 0)
        if tag == ABSENT:
            raise NotFoundError(f"The store has no object {key!r}.")
        headers = {"ETag": tag, "Accept-Ranges": "bytes", "Cache-Control": "private, no-cache"}
        if asked.get("if-match", "*") != "*" and tag not in asked["if-match"]:
            return problem(412, f"{key} has changed.", "HTTPError")
        if asked.get("if-none-match") == "*" or tag in asked.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        span = _span(asked.get("range", ""), size) if asked.get("if-range", tag) == tag else None
        if span is not None:
            if not span:
                return problem(416, f"{key} has {size} bytes.", "HTTPError", {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
        data = objects.get(key, *((span.start, span.stop) if span else ())) if body else b""
        if not body or objects.tag(key) == tag:  # or an append has replaced it meanwhile
            headers["Content-Length"] = str(len(span) if span else size)
            return Response(data, 206 if span else 200, headers, "application/octet-stream")
    raise StorageError(f"{key} keeps changing.")


@router.head(_PATH, include_in_schema=False)
@router.get(_PATH, response_class=Response, responses={code: {"description": text} for code, text in _REPLIES.items()})
async def zarr_object(request: Request, store: StoreName, key: str) -> Response:
    """One object, with `Range` and `ETag`, so that `xarray.open_zarr("…/zarr", group="images")` works."""
    objects = (await service_of(request).registry.view(store)).store.objects
    return await to_thread(_reply, objects, key, request.headers, request.method == "GET")
