"""One search, from Python or the command line."""

import io
import os
import re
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
    vector: Sequence[float] | States | Url | None = None,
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

    `vector` is the head's `inputs`, joined in their order: numbers, or the path of a .npy or text file of them.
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
        states = _states(vector)
    else:
        states = _encode(store, chosen, query.source, text if text is not None else _contents(image))
    return Searcher(out=out).search(store, chosen, query, states)


def _encode(store: Store, head: Head, side: str, content: Any) -> States:
    from ...extractor import Encoder

    tower = head.tower(side)
    encoder = Encoder(store.recipe, tower.layers, groups=[side])
    try:
        return join_encoded(getattr(encoder, side)([content]), tower.layers, tower.inputs)
    finally:
        encoder.close()


def _states(vector: Any) -> States:
    """(1, dim)."""
    try:
        if isinstance(vector, str | os.PathLike):
            if (data := _contents(vector)).startswith(np.lib.format.MAGIC_PREFIX):
                vector = np.load(io.BytesIO(data))
            else:
                vector = re.findall(r"[^\s,;\[\]]+", data.decode("utf-8-sig"))
        states = np.array(vector, np.float32)
    except (ValueError, TypeError) as error:
        raise InputError(f"A vector is a list of numbers, or a .npy or text file of them: {error}") from None
    if not states.ndim or states.size != states.shape[-1]:
        raise InputError(f"Give one vector, not an array of {states.shape}.")
    return states.reshape(1, -1)


def _contents(file: Any) -> bytes:
    try:
        return file if isinstance(file, bytes) else Path(file).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
