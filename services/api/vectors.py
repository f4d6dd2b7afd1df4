"""Features, search and encoding."""

from asyncio import to_thread
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request, Response

from ...probes.nearest import searcher
from ...probes.retrieval.heads import HeadInfo
from ...store.errors import InputError
from ...store.reader import Store
from ...store.shards import States
from .models import photo
from .registry import View
from .replies import VECTOR_TYPES, QuickRoute, chosen_type, json_reply, require_size, vector_reply
from .schemas import CollectionName, EncodeRequest, FeatureRequest, HeadName, Id, Layer, Pooling, SearchRequest, Vectors
from .service import Service, StoreName, service_of
from .settings import MAX_IDS

router = APIRouter(tags=["vectors"], route_class=QuickRoute)
_FEATURES = "/v1/stores/{store}/{collection}/features"


def _head_name(name: str | None) -> str | None:
    return None if name == "default" else name


@router.get(_FEATURES, response_model=Vectors, responses=VECTOR_TYPES)
async def features(
    request: Request,
    store: StoreName,
    collection: CollectionName,
    id: Annotated[list[Id], Query(min_length=1, max_length=MAX_IDS, examples=[["red-circle-on-black.png"]])],
    layer: Annotated[list[Layer], Query(max_length=1025, description="Repeat for several; by default all.")] = [],  # noqa: B006
    pooling: Pooling | None = None,
    head: HeadName | None = None,
) -> Response:
    """Stored states by id, raw or through a head; as JSON, .npy or Arrow, by `Accept`."""
    asked = FeatureRequest(ids=id, layer=layer[0] if len(layer) == 1 else layer or None, pooling=pooling, head=head)
    return await many_features(request, store, collection, asked)


@router.post(_FEATURES, response_model=Vectors, responses=VECTOR_TYPES)
async def many_features(
    request: Request, store: StoreName, collection: CollectionName, asked: FeatureRequest
) -> Response:
    """The same, for lists of ids too long for a URL."""
    service, kind = service_of(request), chosen_type(request)

    def raw(found: Store) -> Response:
        layer, pooling = found.layers if asked.layer is None else asked.layer, asked.pooling or "mean"
        layers = layer if isinstance(layer, list) else [layer]
        require_size(len(layers), len(asked.ids), found.recipe.width)
        rows = found[collection].locate(asked.ids)
        planes = service.rows.planes(found, collection, [(number, pooling) for number in layers], rows)
        return vector_reply(kind, asked.ids, layer, np.stack(planes) if layers is layer else planes[0], pooling=pooling)

    def embedded(found: Store, info: HeadInfo) -> Response:
        head = service.searcher.open(found, info)
        tower = head.tower(collection)
        require_size(len(asked.ids), len(tower.mean))
        states = service.rows.joined(found, collection, tower.inputs, found[collection].locate(asked.ids))
        vectors = head.embed_gallery(collection, states)
        return vector_reply(kind, asked.ids, info.layer, vectors, pooling=info.pooling, head=info.name)

    async def answer(view: View) -> Response:
        if asked.head is None:
            return await to_thread(raw, view.store)
        if isinstance(asked.layer, list):
            raise InputError("A head embeds one layer, or its own choice of layers: give one layer or none.")
        return await to_thread(
            embedded, view.store, await view.head(_head_name(asked.head), asked.layer, asked.pooling)
        )

    return await service.recent(store, answer)


@router.post("/v1/stores/{store}/search", response_model=searcher.SearchResult)
async def search(request: Request, store: StoreName, asked: SearchRequest) -> Response:
    """The nearest images or texts to a stored id, a vector, or (with `--load-model`) a new text or photo."""
    service = service_of(request)
    given = {"id": asked.id, "text": asked.text, "image": asked.image, "vector": asked.vector}
    options = asked.model_dump(include={"k", "where", "exact"})

    def query_of(found: Store) -> searcher.Query:
        return searcher.Query.of(found, given, asked.source, asked.gallery, **options)

    def stored(found: Store, info: HeadInfo, id_: str) -> tuple[searcher.Query, States]:
        source = (query := query_of(found)).source
        return query, service.rows.joined(found, source, info.inputs[source], found[source].locate([id_]))

    def rank(found: Store, info: HeadInfo, query: searcher.Query, states: States) -> Response:
        return json_reply(service.searcher.search(found, service.searcher.open(found, info), query, states))

    async def answer(view: View) -> Response:
        found, info = view.store, await view.head(_head_name(asked.head), asked.layer, asked.pooling)
        if asked.id is not None:
            query, states = await to_thread(stored, found, info, asked.id)
        elif asked.vector is not None:
            with np.errstate(over="ignore"):
                query, states = query_of(found), np.array([asked.vector], np.float32)
        else:
            inputs = info.inputs[(query := query_of(found)).source]
            layers = sorted({layer for layer, _ in inputs})
            encoded = await _encode(service, found, query.source, [asked.text or asked.image], layers)
            states = searcher.join_encoded(encoded, layers, inputs)
        # Threads that pass the interpreter's lock back and forth take longer than such a search does.
        if service.searcher.is_instant(found, info, query):
            return rank(found, info, query, states)
        return await to_thread(rank, found, info, query, states)

    return await service.recent(store, answer)


@router.post("/v1/stores/{store}/encode", response_model=Vectors, responses=VECTOR_TYPES)
async def encode(request: Request, store: StoreName, asked: EncodeRequest) -> Response:
    """States of new texts or photos under the store's recipe. Needs `--load-model`. Nothing is stored."""
    service, kind = service_of(request), chosen_type(request)
    found = (await service.registry.view(store)).store
    given = asked.model_dump(include={"texts", "images", "text", "image"}, exclude_none=True)
    if len(given) != 1:
        raise InputError("Give exactly one of texts, images, text and image.")
    ((name, contents),) = given.items()
    side, contents = (name, contents) if isinstance(contents, list) else (f"{name}s", [contents])
    if side == "images" and asked.pooling != "mean":
        raise InputError("Images have only the pooling mean.")
    layer = found.layers if asked.layer is None else asked.layer
    require_size(np.size(layer), len(contents), found.recipe.width)
    states = (await _encode(service, found, side, contents, np.ravel(layer).tolist()))[asked.pooling]
    ids = [str(number) for number in range(len(contents))]
    vectors = states if isinstance(layer, list) else states[0]
    return await to_thread(vector_reply, kind, ids, layer, vectors, pooling=asked.pooling)


async def _encode(
    service: Service, store: Store, side: str, contents: list[Any], layers: list[int]
) -> dict[str, States]:
    service.models.require()
    if side == "images":
        contents = await to_thread(lambda: [photo(content) for content in contents])
    return await service.models.of(store).encode(side, contents, layers)
