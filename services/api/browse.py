"""What the stores hold."""

from asyncio import to_thread
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse

from ...probes.nearest.filters import matching, parse_conditions
from ...probes.reports import shelf
from ...probes.reports.report import Report
from ...probes.retrieval.catalogue import list_heads
from ...probes.retrieval.heads import HeadInfo
from ...store.reader import Collection
from ...store.summary import StoreInfo, info
from .registry import View
from .replies import json_reply
from .schemas import CollectionName, Id, Page, Stores
from .service import StoreName, service_of
from .settings import MAX_FILTERS, MAX_PAGE

router = APIRouter(tags=["browse"])
_INTERNAL = ("source_stamp", "thumbnail")


@router.get("/v1/stores", response_model=Stores)
async def stores(request: Request) -> Response:
    """The stores being served."""
    service = service_of(request)
    entries = [
        {"name": name, "model": view.store.recipe.model, "layers": view.store.layers}
        | {"rows": {group: len(collection) for group, collection in view.store.collections.items()}}
        for name, view in (await service.registry.views(0)).items()
    ]
    may_write = request.scope.get("may_write", True)
    return json_reply({"stores": entries, "model_loaded": service.settings.load_model, "may_write": may_write})


@router.get("/v1/stores/{store}", response_model=StoreInfo)
async def store_info(request: Request, store: StoreName) -> Response:
    """The recipe, layers, progress and failures: what `layertap info` shows."""
    return json_reply(await to_thread(info, await service_of(request).latest(store)))


@router.get("/v1/stores/{store}/heads", response_model=dict[str, list[HeadInfo]])
async def heads(request: Request, store: StoreName) -> Response:
    """The heads that profiles have saved."""
    return json_reply({"heads": await to_thread(list_heads, await service_of(request).latest(store))})


@router.get("/v1/stores/{store}/reports", response_model=dict[str, list[shelf.ReportInfo]])
async def reports(request: Request, store: StoreName) -> Response:
    """The saved reports, newest first."""
    return json_reply({"reports": await to_thread(shelf.list_reports, await service_of(request).latest(store))})


@router.get("/v1/stores/{store}/reports/{name}", response_model=Report)
async def report(request: Request, store: StoreName, name: str) -> Response:
    """A report by its name, or the newest of a kind, such as `profile`."""
    return json_reply(await to_thread(shelf.load_report, await service_of(request).latest(store), name))


@router.get("/v1/stores/{store}/reports/{name}/html", response_class=HTMLResponse)
async def report_page(request: Request, store: StoreName, name: str) -> Response:
    """The same report as a self-contained page."""
    page = await to_thread(shelf.report_page, await service_of(request).latest(store), name)
    return HTMLResponse(page, headers={"Content-Security-Policy": "sandbox"})


@router.get(
    "/v1/stores/{store}/images/thumbnail", response_class=Response, responses={200: {"content": {"image/jpeg": {}}}}
)
async def thumbnail(request: Request, store: StoreName, id: Id) -> Response:
    """A small JPEG of one image."""

    async def answer(view: View) -> bytes:
        return await to_thread(view.store["images"].thumbnail, id)

    jpeg = await service_of(request).recent(store, answer)
    return Response(jpeg, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=300"})


@router.get("/v1/stores/{store}/{collection}/rows", response_model=Page)
async def rows(
    request: Request,
    store: StoreName,
    collection: CollectionName,
    offset: Annotated[int, Query(ge=0, le=2**53)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100,
    where: Annotated[
        list[str], Query(max_length=MAX_FILTERS, description="Such as `status=failed` or `width>=600`.")
    ] = [],  # noqa: B006
) -> Response:
    """Rows with their columns, in the store's order."""
    found = (await service_of(request).latest(store))[collection]
    return json_reply(await to_thread(_page, found, parse_conditions(where), offset, limit))


def _page(collection: Collection, where: dict[str, Any], offset: int, limit: int) -> dict[str, Any]:
    matches = np.flatnonzero(matching(collection, where))
    shown = matches[offset : offset + limit]
    columns = {name: collection.column(name)[shown].tolist() for name in collection.columns if name not in _INTERNAL}
    records = [dict(zip(("row", *columns), cells)) for cells in zip(shown.tolist(), *columns.values())]
    return {"total": len(matches), "offset": offset, "rows": records}
