"""Saved classifier probes. Fitting and interventions are jobs."""

from asyncio import to_thread
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...probes.classifiers.predict import Predictions, predict
from ...probes.classifiers.saved import ProbeInfo, list_probes
from .replies import json_reply
from .schemas import CollectionName, Id, Layer, Name, Strict, examples
from .service import StoreName, service_of
from .settings import MAX_IDS

router = APIRouter(tags=["classifiers"], prefix="/v1/stores/{store}/probes")


class PredictRequest(Strict):
    model_config = examples({"ids": ["red-circle-on-black.png"], "label": "background"})
    ids: Annotated[list[Id], Field(min_length=1, max_length=MAX_IDS)]
    label: Name | None = Field(None, description="By default the one probed last.")
    probe: Name = Field("linear", description="linear, mlp, or a name from …/probes.")
    layer: Layer | None = Field(None, description="By default the best on validation rows.")
    on: CollectionName | None = None
    source: Name | None = Field(None, alias="from", description="The served store that has the probe, if another.")


@router.get("", response_model=dict[str, list[ProbeInfo]])
async def saved_probes(request: Request, store: StoreName) -> Response:
    """The probes that `probe` jobs have saved, the newest first."""
    return json_reply({"probes": await to_thread(list_probes, await service_of(request).latest(store))})


@router.post("/predict", response_model=Predictions)
async def predictions(request: Request, store: StoreName, asked: PredictRequest) -> Response:
    """Score stored rows with a saved probe."""
    service, options = service_of(request), asked.model_dump()
    options["source"] = asked.source and await service.latest(asked.source)
    return json_reply(await to_thread(partial(predict, await service.latest(store), **options)))
