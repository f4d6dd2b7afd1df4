"""A store's texts with their states, and the score that compares states. Needs no torch."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...store.errors import InputError
from ...store.reader import Store
from ...store.shards import States
from ..arguments import choose
from ..kinship import kin_columns, linked
from ..retrieval.heads import POOLINGS, Rows, Tower

Hashes = NDArray[np.uint64]
FEWEST_ROWS = 8
"""A mean of fewer rows is mostly those rows themselves."""
POOL_ROWS, MAX_POOL = 2000, 20_000
TOKENS, MAX_TOKENS = 64, 512
"""Of a text that is trained on or generated: the default cap, and the highest."""
SAMPLES, MAX_SAMPLES = 32, 256
_PUBLISHED_DEPTH = 47 / 60


def hashes(texts: Iterable[str]) -> Hashes:
    """Equal for texts that differ only in letter case, spacing or a final full stop."""
    same = (" ".join(text.casefold().split()).rstrip(". ").encode(errors="replace") for text in texts)
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in same), np.uint64)


def best_of(scores: NDArray, k: int) -> NDArray[np.float64]:
    """The exact mean, over all ways to take `k` of the last axis's scores, of the best one taken."""
    size = scores.shape[-1]
    k, better = min(k, size), np.arange(size)
    missed = np.cumprod(np.maximum(size - better - k, 0) / (size - better))  # none of the best so many is taken
    return -np.sort(-scores.astype(np.float64)) @ -np.diff(missed, prepend=1.0)


class Corpus:
    """The texts that have states at one layer. By default that is the stored one nearest to 78% of the depth."""

    def __init__(self, store: Store, layer: int | None, pooling: str | None) -> None:
        self.store, self.collection = store, store["texts"]
        if layer is None:
            layer = min(store.layers, key=lambda other: abs(other - _PUBLISHED_DEPTH * store.recipe.depth), default=0)
        (self.layer,) = choose("layer", [layer], store.layers)
        (self.pooling,) = choose("pooling", [pooling or "last"], POOLINGS)
        self.texts = self.collection.column("text")
        self.rows: Rows = np.flatnonzero(self.collection.done(layer) & (self.texts != ""))
        if len(self.rows) < FEWEST_ROWS:
            raise InputError(
                f"{store.name} has {len(self.rows)} texts with both words and states at layer {layer}, "
                f"and the verbalizer needs {FEWEST_ROWS}."
            )

    @cached_property
    def hashes(self) -> Hashes:
        return hashes(self.texts)

    @cached_property
    def groups(self) -> Rows:
        """(row,): the captions of one image share a number, and so do the translations of one sentence."""
        return linked(*kin_columns(self.collection))

    def read(self, rows: Rows) -> States:
        return self.collection.read(self.layer, self.pooling, rows=rows)

    def unseen(self, seen: Hashes) -> Rows:
        """The rows of the groups in which no text is among `seen`."""
        return self.rows[~np.isin(self.groups[self.rows], self.groups[np.isin(self.hashes, seen)])]

    def apart_from(self, rows: Rows) -> Rows:
        """The rows of the groups that share no text with the groups of `rows`."""
        return self.unseen(self.hashes[np.isin(self.groups, self.groups[rows])])

    def one_a_group(self, rows: Rows, rng: np.random.Generator) -> Rows:
        """Each group's first row, in a random order, without equal texts."""
        for keys in (self.groups, self.hashes):
            rows = np.sort(rows[np.unique(keys[rows], return_index=True)[1]])
        return rng.permutation(rows)


class Scorer:
    """Centred fve: (1 + cos(a - mean, b - mean)) / 2, where 1 is the same direction and 0.5 is unrelated."""

    def __init__(self, mean: States) -> None:
        self.mean, self.unit = mean, Tower([], mean).embed

    @staticmethod
    def of_cosine(cosines: NDArray | Sequence[float]) -> NDArray[np.float32]:
        return (1 + np.clip(cosines, -1, 1, dtype=np.float32)) / 2

    def across(self, queries: States, states: States) -> NDArray[np.float32]:
        """(query, row)."""
        return self.of_cosine(self.unit(queries) @ self.unit(states).T)

    def paired(self, first: States, second: States) -> NDArray[np.float32]:
        """(row,)."""
        return self.of_cosine(np.einsum("ij,ij->i", self.unit(first), self.unit(second)))


class Pool:
    """Up to `size` of `rows`, drawn at random and held in memory. They are centred on their own mean by default."""

    def __init__(self, corpus: Corpus, rows: Rows, size: int, seed: int, mean: States | None = None) -> None:
        self.rows = np.sort(np.random.default_rng(seed).permutation(rows)[:size])
        self.texts, states = corpus.texts[self.rows], corpus.read(self.rows)
        self.scorer = Scorer(states.mean(axis=0, dtype=np.float64).astype(np.float32) if mean is None else mean)
        self.spread = float(np.median(np.linalg.norm(states - self.scorer.mean, axis=1)))
        self.hashes, self._vectors = hashes(self.texts), self.scorer.unit(states)

    def scores(self, queries: States) -> NDArray[np.float32]:
        """(query, row)."""
        return self.scorer.of_cosine(self.scorer.unit(queries) @ self._vectors.T)

    def drafts(self, corpus: Corpus, rows: Rows, queries: States) -> list[str]:
        """For each of `rows`, the nearest text that is neither of its group nor equal to it."""
        own = (corpus.groups[rows, None] == corpus.groups[self.rows]) | (corpus.hashes[rows, None] == self.hashes)
        return self.texts[np.where(own, -1, self.scores(queries)).argmax(axis=1)].tolist()

    def as_texts(self, states: States, mean: States) -> States:
        """Another modality's states less its `mean`, put at a typical text's distance from the texts' mean."""
        return self.scorer.mean + self.spread * Scorer(mean).unit(states)
