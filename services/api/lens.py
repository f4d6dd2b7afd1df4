"""The lens's routes. A request names a lens among its store's own, never by a path."""

import threading
from asyncio import to_thread
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cachetools import LRUCache, cached
from fastapi import APIRouter, Request, Response
from pydantic import Field

from ...probes import lens as lenses
from ...probes.lens import limits
from ...probes.lens.files import Lens, LensFile
from ...store.errors import ReadOnlyError
from ...store.reader import Store
from .replies import json_reply
from .schemas import CollectionName, Id, Layers, Pooling, Strict, Text, examples
from .service import StoreName, service_of

if TYPE_CHECKING:
    from ...extractor import Backbone

router = APIRouter(prefix="/v1/stores/{store}", tags=["lens"])
Word = Annotated[str, Field(min_length=1, max_length=limits.MAX_WORD_CHARACTERS)]
Words = Annotated[list[Word], Field(max_length=limits.MAX_WORDS)]
Position = Annotated[int, Field(ge=-limits.TOKENS, lt=limits.TOKENS)]
Wording = Annotated[str, Field(min_length=1, max_length=1000)]


class Message(Strict):
    role: Literal["system", "user", "assistant"]
    content: Text


class _Through(Strict):
    lens: str | None = Field(None, max_length=200, description="A name from …/lenses; by default the logit lens.")
    layers: Layers | None = None
    max_new: int = Field(limits.NEW_TOKENS, ge=1, le=limits.MAX_NEW_TOKENS)


class ReadRequest(_Through):
    model_config = examples({"text": "The capital of France is", "track": ["Paris"]})
    text: Text | None = None
    conversation: Annotated[list[Message | Text], Field(min_length=1, max_length=limits.MAX_TURNS)] | None = Field(
        None, description="A plain string is a user's turn. Missing assistant turns are generated."
    )
    ids: Annotated[list[Id], Field(min_length=1, max_length=limits.TOKENS)] | None = None
    collection: CollectionName | None = None
    pooling: Pooling | None = None
    positions: Annotated[list[Position], Field(min_length=1, max_length=limits.TOKENS)] | None = None
    film: Position | None = Field(None, description="Also every position from this one.")
    top: int = Field(limits.TOP, ge=1, le=limits.MAX_TOP)
    track: Words = Field([], description="Give these words' ranks at those positions.")
    scan: Words = Field([], description="Find these words' best cells anywhere.")
    hold: Words = Field([], description="A list in the text or first turn: measure residence and co-presence.")
    controls: Words = Field([], description="Words outside that list, to count false positives.")


class SpanRequest(_Through):
    model_config = examples({"ks": [4], "orders": [0]})
    ks: Annotated[list[int], Field(min_length=1, max_length=limits.MAX_POOL)] | None = None
    orders: Annotated[list[int], Field(min_length=1, max_length=3)] | None = None
    words: Annotated[dict[Word, Word], Field(max_length=limits.MAX_POOL)] | None = Field(
        None, description="Each word of the pool, with the property that asks for it."
    )
    instruction: Wording | None = Field(None, description="The first turn, with {items} and perhaps {count}.")
    question: Wording | None = Field(None, description="The second turn, with {property}.")


def _version(store: Store, name: str) -> tuple[str, str]:
    file = LensFile.named(store, name)
    return file.url, file.objects.tag(file.key)


@cached(LRUCache(2), key=_version, lock=threading.Lock())
def _saved(store: Store, name: str) -> Lens:
    return lenses.load_lens(name, store=store)


def _options(store: Store, asked: _Through) -> dict[str, Any]:
    return asked.model_dump() | {"store": store, "lens": None if asked.lens is None else _saved(store, asked.lens)}


@router.get("/lenses", response_model=dict[str, list[str]])
async def saved_lenses(request: Request, store: StoreName) -> Response:
    """The Jacobian lenses that `layertap lens fit --store` or `layertap lens add` put in this store."""
    return json_reply({"lenses": await to_thread(lenses.list_lenses, await service_of(request).latest(store))})


@router.post("/lens/read", response_model=dict[str, Any])
async def read_in_words(request: Request, store: StoreName, asked: ReadRequest) -> Response:
    """Each layer's top tokens for a `text`, a `conversation` or stored `ids`. Needs `--load-model`."""
    service = service_of(request)
    found = await service.latest(store)

    def work(backbone: Backbone) -> Response:
        return json_reply(lenses.read(backbone, **_options(found, asked)))

    return await to_thread(service.backbones.run, found, work)


@router.post("/lens/span", response_model=dict[str, Any])
async def word_span(request: Request, store: StoreName, asked: SpanRequest) -> Response:
    """The word-span experiment's report, which is also saved if the caller and the store allow writing."""
    service = service_of(request)
    found = await service.latest(store)

    def work(backbone: Backbone) -> Response:
        report = lenses.span(backbone, save=False, **_options(found, asked))
        if request.scope.get("may_write", True):
            with suppress(ReadOnlyError):
                report = lenses.save_with_maps(report, found.artefacts)
        return json_reply(report)

    return await to_thread(service.backbones.run, found, work)
