"""Nearest images or texts: resolve the head, make the query vector, rank a gallery."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...store.errors import InputError, NotFoundError
from ...store.reader import Collection, Store
from ...store.shards import States
from ..arguments import StoreLike, Url, as_store, choose, within
from .catalogue import load_head
from .heads import SIDES, Head, Rows, chunks

MAX_K = 1000


@dataclass
class SearchResult:
    head: str
    source: str
    gallery: str
    results: list[dict[str, Any]]
    """`id` and `score`, best first; for texts also `text` and `image_id`."""
    searched: int
    skipped: int
    """Gallery rows that failed or are not yet extracted."""
    void: bool
    """Whether the head failed its control gate."""


def search(
    store: StoreLike,
    *,
    id: str | None = None,
    text: str | None = None,
    image: bytes | Url | None = None,
    source: str | None = None,
    gallery: str | None = None,
    head: str | None = None,
    layer: int | None = None,
    pooling: str | None = None,
    k: int = 10,
    out: Url | None = None,
) -> SearchResult:
    """The `k` nearest rows to a stored id, a new text or a new photo (its bytes, or a file's path).

    `source` is the id's collection, needed only if both have that id. `gallery` is by default the other one, if the
    store has it. A stored row is never its own neighbour. For `head`, `layer` and `pooling`, see `load_head`.
    """
    if sum(query is not None for query in (id, text, image)) != 1:
        raise InputError("Give exactly one query: an id, a text or an image.")
    within("k", k, 1, MAX_K)
    store = as_store(store)
    source = _side_of(store, id, source) if id is not None else "texts" if text is not None else "images"
    gallery = gallery or next((side for side in SIDES if side != source and side in store), source)
    collection = store[choose("gallery", [gallery], SIDES)[0]]
    chosen = load_head(store, head, layer=layer, pooling=pooling, out=out)
    if id is not None:
        states = chosen.read(store[source], store[source].locate([id]))
    else:
        states = encode_query(store, chosen, source, text if text is not None else _photo(image))
    candidates = chosen.ready(collection)
    skipped = int((~candidates).sum())
    if id is not None and source == gallery:
        candidates[collection.locate([id])] = False
    query = chosen.embed_queries(source, states, gallery)[0]
    rows, scores = rank_gallery(chosen, collection, query, np.flatnonzero(candidates), k)
    shown = ("text", "image_id") if gallery == "texts" else ()
    results = [
        {"id": collection.ids[row], "score": score} | {name: collection.column(name)[row] for name in shown}
        for row, score in zip(rows, scores.tolist())
    ]
    return SearchResult(chosen.info.name, source, gallery, results, int(candidates.sum()), skipped, chosen.info.void)


def encode_query(store: Store, head: Head, side: str, content: Any) -> States:
    """(1, dim): a new text's or photo's states, joined as the head takes them. Loads the backbone."""
    from ...extractor import Encoder

    tower = head.tower(side)
    encoder = Encoder(store.recipe, tower.layers, groups=[side])
    try:
        states = encoder.texts([content]) if side == "texts" else encoder.images([content])
    finally:
        encoder.close()
    return np.concatenate([states[pooling][tower.layers.index(layer)] for layer, pooling in tower.inputs], axis=1)


def rank_gallery(head: Head, collection: Collection, query: States, rows: Rows, k: int) -> tuple[Rows, States]:
    """The best `k` of `rows` and their scores, exactly. Equal scores keep the store's order."""
    parts = chunks(rows, len(head.tower(collection.name).mean))
    scores = [head.embed_gallery(collection.name, head.read(collection, part)) @ query for part in parts]
    joined = np.concatenate([np.empty(0, np.float32), *scores])
    best = np.argsort(-joined, kind="stable")[:k]
    return rows[best], joined[best]


def _side_of(store: Store, id: str, source: str | None) -> str:
    if source is not None:
        return choose("collection", [source], SIDES)[0]
    sides = [side for side in SIDES if side in store and id in store[side].ids]
    if not sides:
        raise NotFoundError(f"{store.name} has no image or text with the id {id!r}.")
    if len(sides) > 1:
        raise InputError(f"Both an image and a text have the id {id!r}: say which with --from images or --from texts.")
    return sides[0]


def _photo(image: Any) -> bytes:
    try:
        return image if isinstance(image, bytes) else Path(image).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {image}: {error.strerror}.") from None
