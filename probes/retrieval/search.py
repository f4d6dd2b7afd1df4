"""One search, from Python or the command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...store.errors import InputError
from ...store.reader import Store
from ...store.shards import States
from ..arguments import StoreLike, Url, as_store
from ..nearest.filters import Where
from ..nearest.searcher import Query, Searcher, SearchResult, join_encoded
from .catalogue import load_head
from .heads import Head


def search(
    store: StoreLike,
    *,
    id: str | None = None,
    text: str | None = None,
    image: bytes | Url | None = None,
    vector: Sequence[float] | States | None = None,
    source: str | None = None,
    gallery: str | None = None,
    head: str | None = None,
    layer: int | None = None,
    pooling: str | None = None,
    k: int = 10,
    where: Where | None = None,
    exact: bool = False,
    out: Url | None = None,
) -> SearchResult:
    """The `k` nearest rows to a stored id, a new text, a new photo (its bytes, or a file's path) or raw states.

    `source` is the query's collection, where that is not implied. `gallery` is by default the other one, if the
    store has it. A stored row is never its own neighbour. For `head`, `layer` and `pooling`, see `load_head`.
    A large gallery's index is used if it has one, unless `exact` or `where` is given.
    """
    store, given = as_store(store), {"id": id, "text": text, "image": image, "vector": vector}
    query = Query.of(store, given, source, gallery, k=k, where=where or {}, exact=exact)
    chosen = load_head(store, head, layer=layer, pooling=pooling, out=out)
    if id is not None:
        states = chosen.read(store[query.source], store[query.source].locate([id]))
    elif vector is not None:
        states = np.array([vector], np.float32)
    else:
        states = _encode(store, chosen, query.source, text if text is not None else _photo(image))
    return Searcher(out=out).search(store, chosen, query, states)


def _encode(store: Store, head: Head, side: str, content: Any) -> States:
    from ...extractor import Encoder

    tower = head.tower(side)
    encoder = Encoder(store.recipe, tower.layers, groups=[side])
    try:
        return join_encoded(getattr(encoder, side)([content]), tower.layers, tower.inputs)
    finally:
        encoder.close()


def _photo(image: Any) -> bytes:
    try:
        return image if isinstance(image, bytes) else Path(image).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {image}: {error.strerror}.") from None
