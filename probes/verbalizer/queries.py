"""What is to be put into words: a stored row, a new text, a photo or raw states, as a point among the texts' states."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from ...store.errors import InputError, MismatchError, NotFoundError
from ...store.reader import Store
from ...store.shards import States
from ..arguments import choose
from ..nearest.searcher import MAX_K, Query, Searcher
from ..reports.report import Row
from ..retrieval.catalogue import cosine_info
from ..retrieval.centres import Centres
from .corpus import FEWEST_ROWS, POOL_ROWS, Corpus, Pool, hashes

SOURCES = ("texts", "images", "words")


def source_of(store: Store, given: dict[str, Any], source: str | None) -> str:
    """The collection whose kind of state the query is. A vector is by default a text's."""
    if len(kinds := [kind for kind, value in given.items() if value is not None]) != 1:
        raise InputError(f"Give exactly one of {', '.join(given)}.")
    if source is not None:
        choose("collection", [source], SOURCES)
    if kinds == ["id"]:
        having = [side for side in SOURCES if source in (None, side) and side in store and given["id"] in store[side]]
        if not having:
            raise NotFoundError(f"{store.name} has no id {given['id']!r} among its {source or 'rows'}.")
        if len(having) > 1:
            raise InputError(f"Both {' and '.join(having)} have the id {given['id']!r}: say which with --from.")
        return having[0]
    implied = {"text": "texts", "image": "images"}.get(kinds[0])
    if implied and source not in (None, implied):
        raise InputError(f"A query by {kinds[0]} is from {implied}, not from {source}.")
    return implied or source or "texts"


def require_centre(store: Store, source: str, centre: Store | None, layer: int) -> Store:
    """The store whose mean of `source` the query is centred on."""
    if centre is not None and source == "texts":
        raise InputError("--centre is for photos and words: a text is centred on the mean of the store's texts.")
    centre = centre or store
    try:
        store.recipe.require(centre.recipe, centre.name)
    except MismatchError as error:
        raise MismatchError(f"{centre.name} cannot centre a query of {store.name}. {error}") from None
    count = int(centre[source].done(layer).sum()) if source in centre and layer in centre.layers else 0
    if count < FEWEST_ROWS:
        raise InputError(
            f"A state from {source} must be centred on the mean of at least {FEWEST_ROWS} {source} like it, or "
            f"all get the same sentences. {centre.name} has {count} at layer {layer}: give --centre STORE."
        )
    return centre


@dataclass(frozen=True)
class Target:
    vector: States
    """(1, dim). Less the texts' mean, it points as the query does less the mean of its own kind."""
    gold: str | None
    """The text whose state it is, if that is known."""
    stored: bool


def _sample_key(corpus: Corpus, _: States) -> tuple[object, ...]:
    return corpus.store.url, corpus.store.version, corpus.layer, corpus.pooling


@cached(LRUCache(8), _sample_key, threading.Lock())
def _sample(corpus: Corpus, mean: States) -> Pool:
    return Pool(corpus, corpus.rows, POOL_ROWS, 0, mean)


class Space:
    """All of a corpus for exact search, and a sample of it for what chance would score."""

    def __init__(self, corpus: Corpus, searcher: Searcher) -> None:
        self.corpus, self._searcher = corpus, searcher
        self._head = searcher.open(corpus.store, cosine_info(corpus.store, corpus.layer, corpus.pooling))
        self.sample = _sample(corpus, self._head.tower("texts").mean)
        self.scorer = self.sample.scorer

    def target(self, given: dict[str, Any], source: str, centre: Store, encode: Callable[[str], States]) -> Target:
        """`given` has an `id`, a `text` for `encode`, or a `vector` of (1, dim)."""
        corpus, gold = self.corpus, given["text"]
        if given["id"] is not None:
            collection = corpus.store[source]
            rows = collection.locate([given["id"]])
            states = collection.read(corpus.layer, corpus.pooling if source == "texts" else "mean", rows=rows)
            gold = (corpus.texts[rows[0]] or None) if source == "texts" else None
        else:
            states = given["vector"] if gold is None else encode(gold)
        if states.shape[1] != (width := corpus.collection.width):
            raise InputError(f"A vector of {corpus.store.name} has {width} values, not {states.shape[1]}.")
        if source != "texts":
            states = self.sample.as_texts(states, self._mean(centre, source))
        if not self.scorer.unit(states).any():
            raise InputError(f"The state equals the mean of the {source}, so it points nowhere.")
        return Target(states, gold, stored=given["id"] is not None)

    def nearest(self, target: Target, count: int) -> list[Row]:
        """Different texts, best first. A stored text is not its own neighbour, and nor is a copy of it."""
        found = self._searcher.search(
            self.corpus.store, self._head, Query("texts", "texts", MAX_K, exact=True), target.vector
        )
        taken = set(hashes(["", target.gold if target.stored and target.gold else ""]).tolist())
        rows: list[Row] = []
        for row, key in zip(found.results, hashes(row["text"] for row in found.results).tolist()):
            if key not in taken and len(rows) < count:
                taken.add(key)
                rows.append(row | {"score": float(self.scorer.of_cosine([row["score"]])[0])})
        if not rows:
            raise InputError(f"The {len(found.results):,} nearest texts are all copies of the query, or have no words.")
        return rows

    def others(self, target: Target) -> np.ndarray:
        """The places in the sample of the texts other than the target's own."""
        places = np.flatnonzero(self.sample.hashes != hashes([target.gold or ""])[0])
        return places if len(places) else np.arange(len(self.sample.rows))

    def _mean(self, store: Store, source: str) -> States:
        if source == "words":
            return Centres().mean(store, source, self.corpus.layer, "mean")
        return self._searcher.open(store, cosine_info(store, self.corpus.layer, self.corpus.pooling)).tower(source).mean
