"""States to sentences. A prefix or a centre is named among what is served, never by a path."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from ...probes import verbalizer
from ...probes.reports.report import Report
from ...probes.verbalizer.corpus import FEWEST_ROWS, MAX_POOL, MAX_SAMPLES, MAX_TOKENS, POOL_ROWS, SAMPLES, TOKENS
from ...probes.verbalizer.decoding import MAX_TOP, Verbalization
from ...probes.verbalizer.prefixes import PrefixInfo
from ...store.reader import Store
from ...store.shards import States
from .models import photo
from .problems import LimitError
from .registry import View
from .replies import json_reply
from .schemas import CollectionName, Id, Layer, Name, Photo, Pooling, Side, Strict, Text, examples
from .service import Service, StoreName, service_of

if TYPE_CHECKING:
    from ...extractor import Backbone

router = APIRouter(tags=["verbalizer"], prefix="/v1/stores/{store}")
MAX_GENERATED_TOKENS = 2**19
"""Queries x samples x tokens in one evaluation."""
MAX_BATCH_TOKENS = 2048
PrefixName = Annotated[
    str,
    Field(
        # Without a colon or a dot, it is neither another store's nor a file.
        pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$",
        description="A name from …/verbalizer/prefixes, or `plain` or `draft` for the newest of that kind.",
    ),
]


class _Common(Strict):
    layer: Layer | None = Field(None, description="By default the prefix's, or the one nearest 78% of the depth.")
    pooling: Pooling | None = Field(None, description="The texts'. By default the prefix's, or last.")
    max_tokens: int = Field(TOKENS, ge=1, le=MAX_TOKENS)
    seed: int = Field(0, ge=0, lt=2**32)


class VerbalizeRequest(_Common):
    model_config = examples({"id": "red-circle-on-black.png"}, {"text": "a red circle", "mode": "seeded", "k": 8})
    id: Id | None = None
    text: Text | None = None
    image: Photo | None = None
    vector: Annotated[list[float], Field(max_length=2**20)] | None = None
    source: CollectionName | None = Field(None, alias="from", description="What the id or the vector is of.")
    centre: Name | None = Field(None, description="The served store on whose images' mean a photo is centred.")
    mode: Literal["retrieve", "generate", "seeded"] | None = Field(None, description="With a prefix, generate.")
    prefix: PrefixName | None = None
    k: int = Field(SAMPLES, ge=1, le=MAX_SAMPLES, description="Samples to choose the best of.")
    top: int = Field(5, ge=1, le=MAX_TOP, description="Sentences to return.")
    replay: bool = Field(False, description="Run the model even just to measure the replay anchor.")


class TrainRequest(_Common):
    model_config = examples({"epochs": 1, "limit": 1000})
    drafts: bool = False
    start: PrefixName | None = None
    epochs: int = Field(2, ge=1, le=100)
    batch: int = Field(4, ge=1, le=64)
    lr: float | None = Field(None, gt=0, le=1)
    limit: int | None = Field(None, ge=FEWEST_ROWS, le=10**8, description="The most texts to train on.")
    seconds: float = Field(20, ge=0, le=300, description="Pause after so long, and let others use the model.")


class Training(BaseModel):
    done: int
    total: int


class EvaluateRequest(_Common):
    model_config = examples({"queries": 20, "k": 8})
    prefix: PrefixName | None = None
    on: Side = "texts"
    queries: int = Field(100, ge=2, le=1000)
    pool: int = Field(POOL_ROWS, ge=FEWEST_ROWS, le=MAX_POOL)
    k: int = Field(SAMPLES, ge=1, le=MAX_SAMPLES)


class _Paused(Exception):
    """Its arguments are the steps done and their total."""


class _Served:
    """The service's searcher and models, for a thread that is not one of those that the encoder needs."""

    def __init__(self, service: Service) -> None:
        self.searcher, self._service, self._loop = service.searcher, service, asyncio.get_running_loop()

    def encode(self, store: Store, side: str, content: Any, layer: int, pooling: str) -> States:
        async def encoded() -> dict[str, States]:
            return await self._service.models.of(store).encode(side, [content], [layer])

        return asyncio.run_coroutine_threadsafe(encoded(), self._loop).result()[pooling][0]

    def with_model[T](self, store: Store, work: Callable[[Backbone], T]) -> T:
        return self._service.backbones.run(store, work)


async def _saving(request: Request, store: str, work: Callable[[Store, Backbone], Report]) -> Response:
    if not request.scope.get("may_write", True):
        raise HTTPException(403, "The read token cannot train or evaluate: both save into the store.")
    service = service_of(request)
    found = await service.latest(store)
    return json_reply(await run_in_threadpool(service.backbones.run, found, lambda backbone: work(found, backbone)))


@router.post("/verbalize", response_model=Verbalization)
async def verbalize(request: Request, store: StoreName, asked: VerbalizeRequest) -> Response:
    """Sentences for a stored id or a vector; with `--load-model` also for a new text or photo, and by generation."""
    service, options = service_of(request), asked.model_dump()
    if asked.centre is not None:
        options["centre"] = (await service.registry.view(asked.centre)).store
    if asked.image is not None:
        options["image"] = await run_in_threadpool(photo, asked.image)

    async def answer(view: View) -> Response:
        runtime = _Served(service)
        return json_reply(await run_in_threadpool(lambda: verbalizer.verbalize(view.store, **options, runtime=runtime)))

    return await service.recent(store, answer)


@router.get("/verbalizer/prefixes", response_model=dict[str, list[PrefixInfo]])
async def prefixes(request: Request, store: StoreName) -> Response:
    """The store's soft prefixes, newest first."""
    found = await service_of(request).latest(store)
    return json_reply({"prefixes": await run_in_threadpool(verbalizer.list_prefixes, found)})


@router.post("/verbalizer/train", response_model=Report, responses={202: {"model": Training, "description": "Paused."}})
async def train(request: Request, store: StoreName, asked: TrainRequest) -> Response:
    """Train a prefix for `seconds`. On 202, send the same request again to go on. Needs `--load-model`."""
    if asked.batch * asked.max_tokens > MAX_BATCH_TOKENS:
        raise LimitError(f"batch x max_tokens is at most {MAX_BATCH_TOKENS:,} here. Use the command for more.")

    def work(found: Store, backbone: Backbone) -> Report:
        deadline = time.monotonic() + asked.seconds

        def progress(done: int, total: int) -> None:
            if done < total and time.monotonic() >= deadline:
                raise _Paused(done, total)

        return verbalizer.train(found, **asked.model_dump(exclude={"seconds"}), backbone=backbone, progress=progress)

    try:
        return await _saving(request, store, work)
    except _Paused as pause:
        return json_reply(dict(zip(("done", "total"), pause.args)), 202)


@router.post("/verbalizer/eval", response_model=Report)
async def evaluate(request: Request, store: StoreName, asked: EvaluateRequest) -> Response:
    """Score retrieval and generation beside their controls, and save the report. Needs `--load-model`."""
    if (tokens := asked.queries * asked.k * asked.max_tokens) > MAX_GENERATED_TOKENS:
        raise LimitError(
            f"queries x k x max_tokens is {tokens:,}; the limit is {MAX_GENERATED_TOKENS:,}. Use the command for more."
        )
    options = asked.model_dump()
    return await _saving(
        request, store, lambda found, backbone: verbalizer.evaluate(found, **options, backbone=backbone)
    )
