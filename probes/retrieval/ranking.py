"""The rank of the right answer, with ties against the query, from one block of scores at a time."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...store.errors import InputError
from ..algebra import array, inner, inner_arrays, tensor
from .heads import SIDES, Rows
from .pairs import Pairs
from .sources import Sources, Towers

TIE = 1e-6
"""Scores this close are equal: a matrix product may round two equal rows differently."""
BLOCK_SCORES = 2**22


@dataclass(frozen=True)
class Ranks:
    ranks: list[int]
    ties: int
    """Queries for which a wrong item scored the same as the right one."""


def rank(queries: Tensor, gallery: Tensor, wanted: Rows, keys: Rows, penalty: Tensor | None = None) -> Ranks:
    """1 + the number of wrong items that score at least as high as the query's best right one.

    Item j is right for query i when `keys[j] == wanted[i]`. `penalty` (item,) is taken off the items' scores.
    """
    size = max(1, BLOCK_SCORES // len(gallery))
    ranks, ties, item_keys = [], 0, tensor(keys)
    for block, block_keys in zip(queries.split(size), tensor(wanted).split(size)):
        scores = inner(block, gallery)
        if penalty is not None:
            scores -= penalty
        if not scores.sum().isfinite():
            raise InputError("Some scores are NaN or infinite, so they cannot be ranked.")
        right = block_keys[:, None] == item_keys
        best = scores.where(right, -torch.inf).amax(1, keepdim=True)
        margins = scores.sub_(best).masked_fill_(right, -torch.inf)
        ranks.append(1 + (margins >= -TIE).sum(1, dtype=torch.int32))
        ties += int((margins.abs_().amin(1) <= TIE).sum())
    return Ranks(array(torch.cat(ranks)).tolist(), ties)


def derangement(size: int, seed: int = 0) -> Rows:
    """A random permutation that leaves nothing in place."""
    cycle = np.random.default_rng([seed, size]).permutation(size)
    moved = np.empty(size, np.int64)
    moved[cycle] = np.roll(cycle, 1)
    return moved


@dataclass(frozen=True)
class Validation:
    mrr: float
    """Mean reciprocal rank over both directions, with all captions: what every choice is made by."""
    ranks: list[int]
    """Of each image's first caption."""


@dataclass(frozen=True)
class Embedded:
    """A pool's unit vectors by side, and each item's hub penalty."""

    pool: Pairs
    vectors: dict[str, Tensor]
    penalties: dict[str, Tensor] | None = None

    @classmethod
    def through(cls, towers: Towers, sources: Sources, pool: Pairs, hub: float = 0.0) -> Embedded:
        vectors = {side: sources[side].embed(towers[side], pool.rows(side)) for side in SIDES}
        penalties = {side: tensor(hub * towers[side].hubness(vectors[side], inner_arrays)) for side in SIDES if hub}
        return cls(pool, {side: tensor(vectors[side]) for side in SIDES}, penalties or None)

    def ranks(self, queries: str, *, all_captions: bool = False, shuffled: bool = False) -> Ranks:
        """With `shuffled`, each query is given another image's answer."""
        gallery = SIDES[1 - SIDES.index(queries)]
        everything = np.arange(len(self.pool))
        keys = {"images": everything, "texts": self.pool.owners if all_captions else everything}
        first = slice(None) if all_captions else tensor(self.pool.starts[:-1])
        kept: dict[str, slice | Tensor] = {"images": slice(None), "texts": first}
        return rank(
            self.vectors[queries][kept[queries]],
            self.vectors[gallery][kept[gallery]],
            derangement(len(self.pool))[keys[queries]] if shuffled else keys[queries],
            keys[gallery],
            self.penalties[gallery][kept[gallery]] if self.penalties else None,
        )

    def mrr(self) -> float:
        both: list[NDArray] = [np.array(self.ranks(side, all_captions=True).ranks) for side in SIDES]
        return float(np.mean([np.mean(1 / ranks) for ranks in both]))

    def validation(self) -> Validation:
        return Validation(self.mrr(), self.ranks("images").ranks)

    def protocols(self) -> dict[str, Ranks]:
        """By the prefix of their columns in a report."""
        ranks = {"": self.ranks("images"), "t2i_": self.ranks("texts")}
        if len(self.pool.texts) > len(self.pool):
            ranks["five_"] = self.ranks("images", all_captions=True)
            ranks["five_t2i_"] = self.ranks("texts", all_captions=True)
        return ranks | {"shuffled_": self.ranks("images", shuffled=True)}
