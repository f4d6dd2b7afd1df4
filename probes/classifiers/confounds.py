"""A named confound: its strata, a probe on it alone, and what a probe knows inside the strata."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..algebra import tensor
from ..kinship import codes
from ..reports.report import Row
from ..retrieval.heads import Rows
from .examples import Examples
from .fitting import predictions
from .labels import Texts, as_numbers
from .linear import Features, fit_linear
from .scores import Values, credits, lookup

MAX_EXACT_STRATA = 32
BINS = 10
LISTED_STRATA = 12


@dataclass(frozen=True)
class Confound:
    name: str
    strata: Rows
    """(held-out row,): positions in `names`."""
    names: list[str]
    alone: NDArray[Any]
    """(held-out row,): the predictions from the confound alone."""

    def within(self, predicted: ArrayLike, truth: NDArray[Any]) -> Values:
        """(row,), whose mean is the score less what it would be with each stratum's predictions shuffled."""
        predicted, strata = np.asarray(predicted), self.strata
        sizes = np.bincount(strata)[strata]
        if truth.dtype.kind == "f":
            ours, theirs = (values - np.bincount(strata, values)[strata] / sizes for values in (predicted, truth))
            return 2 * ours * theirs / truth.var()
        # The product of the one-hot prediction and label, each centred in its stratum.
        cells = codes(np.concatenate([strata * 2**20 + predicted, strata * 2**20 + truth])).reshape(2, -1)
        said, real = (np.bincount(part, minlength=cells.max() + 1) for part in cells)
        by_chance = said[cells[1]] / sizes
        return (predicted == truth) - by_chance - (real[cells[0]] - np.bincount(strata, by_chance)[strata]) / sizes

    def table(self, predicted: ArrayLike, truth: NDArray[Any]) -> list[Row]:
        """The largest strata, each scored by itself."""
        sizes, rows = np.bincount(self.strata), []
        for stratum in sorted(np.argsort(-sizes, kind="stable")[: min(LISTED_STRATA, np.count_nonzero(sizes))]):
            inside = self.strata == stratum
            score, alone = (
                float(credits(np.asarray(p)[inside], truth[inside]).mean()) for p in (predicted, self.alone)
            )
            rows.append({"stratum": self.names[stratum], "rows": int(sizes[stratum]), "score": score, "alone": alone})
        return rows


def study_confound(name: str, cells: Texts, examples: Examples) -> Confound:
    """Each value is a stratum. Many numbers are cut at the training rows' deciles, and fitted piecewise linearly."""
    numbers = as_numbers(cells)
    known = np.zeros(0) if numbers is None else numbers[examples.fit][np.isfinite(numbers[examples.fit])]
    if numbers is None or len(np.unique(known)) <= MAX_EXACT_STRATA:
        names, strata = np.unique(cells, return_inverse=True)
        return Confound(name, strata[examples.test], names.tolist(), lookup(examples, strata))
    edges = np.unique(np.quantile(known, np.linspace(0, 1, BINS + 1)))
    strata = np.where(np.isfinite(numbers), np.searchsorted(edges[1:-1], numbers, "right"), len(edges) - 1)
    ramps = np.nan_to_num(np.clip((numbers[:, None] - edges[:-1]) / np.diff(edges), 0, 1))
    features = Features(tensor(np.hstack([ramps, np.eye(len(edges))[strata]], dtype=np.float32)), examples.fitted)
    alone = predictions(fit_linear(features, examples).outputs(features.states[examples.test]), examples)
    labels = [f"{low:g} to {high:g}" for low, high in zip(edges, edges[1:])]  # noqa: RUF007
    return Confound(name, strata[examples.test], [*labels, ""], alone)
