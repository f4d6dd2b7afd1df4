"""Recall, median rank and their uncertainty. Resampling is by query image, and paired: all heads share the draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..reports.report import Row
from .heads import Rows
from .ranking import Ranks

RESAMPLES = 1000
CUTS = (1, 5, 10)
FALSE_ALARMS = 0.002
"""How often noise may pass for a signal, over all the layers that were tried."""


@lru_cache(maxsize=2)
def _draws(units: int) -> NDArray[np.float32]:
    """(resample, unit): how often each resample drew each unit."""
    rng = np.random.default_rng(0)
    return np.array([np.bincount(rng.integers(units, size=units), minlength=units) for _ in range(RESAMPLES)], "f4")


def _bounds(resampled: NDArray[Any]) -> tuple[float, float]:
    low, high = np.quantile(resampled, [0.025, 0.975])
    return round(float(low), 6), round(float(high), 6)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    @property
    def nonzero(self) -> bool:
        return self.low > 0 or self.high < 0

    def columns(self, name: str) -> Row:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __format__(self, sign: str) -> str:
        return f"{self.value:{sign}.3f} [{self.low:{sign}.3f}, {self.high:{sign}.3f}]"


def estimate(values: ArrayLike, units: Rows | None = None, weights: NDArray[Any] | None = None) -> Estimate:
    """The weighted mean of `values`. Values of one unit are resampled together."""
    values = np.asarray(values, float)
    weights = np.ones(len(values)) if weights is None else weights
    units = np.arange(len(values)) if units is None else np.unique(units, return_inverse=True)[1]
    sums, sizes = np.bincount(units, values * weights), np.bincount(units, weights)
    totals, counts = (np.einsum("ru,u->r", _draws(len(sums)), part.astype("f4")) for part in (sums, sizes))
    return Estimate(float(sums.sum() / sizes.sum()), *_bounds(totals / counts))


def hits(ranks: ArrayLike, cut: int = 1) -> NDArray[np.float64]:
    return (np.asarray(ranks) <= cut).astype(float)


def recall(ranks: Sequence[int], cut: int = 1, units: Rows | None = None) -> Estimate:
    """With no hit or no miss every resample is the same, so the interval is then the exact binomial one."""
    result = estimate(hits(ranks, cut), units)
    surest = 0.025 ** (1 / (len(ranks) if units is None else len(np.unique(units))))
    return {0.0: Estimate(0.0, 0.0, 1 - surest), 1.0: Estimate(1.0, surest, 1.0)}.get(result.value, result)


def gap(first: Sequence[int], second: Sequence[int]) -> Estimate:
    """The difference in R@1 on the same queries."""
    return estimate(hits(first) - hits(second))


def median(ranks: Sequence[int]) -> Estimate:
    order = np.argsort(ranks)
    below = _draws(len(ranks))[:, order].cumsum(axis=1)
    ordered = np.asarray(ranks)[order]
    middles = [ordered[(below > place).argmax(axis=1)] for place in ((len(ranks) - 1) // 2, len(ranks) // 2)]
    return Estimate(float(np.median(ranks)), *_bounds(np.mean(middles, axis=0)))


def above_chance(ranks: Sequence[int], tried: int = 1) -> bool:
    """For one query an item: whether the mean rank beats a uniform draw's, even as the best of `tried`."""
    size = len(ranks)
    spread = ((size**2 - 1) / 12 / size) ** 0.5
    return bool(np.mean(ranks) < (size + 1) / 2 + spread * NormalDist().inv_cdf(FALSE_ALARMS / tried))


def summarise(protocols: dict[str, Ranks], owners: Rows | None = None) -> Row:
    """Flat columns, each under its protocol's prefix. `owners` groups the queries of `five_t2i_` by image."""
    size = len(protocols[""].ranks)
    row: Row = {}
    for prefix, result in protocols.items():
        row |= {prefix + name: value for name, value in _measures(prefix, result, owners)}
    return row | {"gallery": size, "chance_r1": 1 / size, "chance_median": (size + 1) / 2}


def _measures(prefix: str, result: Ranks, owners: Rows | None) -> Iterator[tuple[str, float]]:
    if prefix == "shuffled_":
        yield from {"r1": float(hits(result.ranks).mean()), "median": float(np.median(result.ranks))}.items()
        return
    units = owners if prefix == "five_t2i_" else None
    for cut in CUTS:
        yield from recall(result.ranks, cut, units).columns(f"r{cut}").items()
    if units is None:
        yield from median(result.ranks).columns("median").items()
    else:
        yield "median", float(np.median(result.ranks))
    yield "ties", result.ties
