"""Scores as means of a value for each held-out row, so that any two can be compared row by row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from ..reports.report import Row
from ..retrieval.heads import Rows
from ..retrieval.statistics import Estimate
from .examples import Examples

Values = NDArray[np.float64]
FALSE_ALARMS = 0.01
"""How often noise may pass one control, over all the layers and probes of a run."""


def credits(predicted: ArrayLike, truth: NDArray[Any]) -> Values:
    """(row,), whose mean is the accuracy or R². For R², a ratio, each is that row's first-order share of it."""
    if truth.dtype.kind != "f":
        return (np.asarray(predicted) == truth).astype(float)
    errors, deviations = (np.asarray(predicted) - truth) ** 2, (truth - truth.mean()) ** 2
    if not (variance := deviations.mean()):
        return np.zeros(len(truth))
    unexplained = errors.mean() / variance
    return 1 - unexplained - (errors - unexplained * deviations) / variance


def baseline(examples: Examples) -> float:
    """The prediction that ignores the states: the training rows' commonest class, or their mean."""
    known = examples.targets[examples.fit]
    return int(np.bincount(known).argmax()) if examples.classes else float(known.mean())


def lookup(examples: Examples, keys: Rows) -> NDArray[Any]:
    """For each held-out row, the baseline among the training rows that have its key."""
    known, truth, size = keys[examples.fit], examples.targets[examples.fit], keys.max() + 1
    table = np.full(size, baseline(examples))
    if examples.classes:
        pairs, counts = np.unique(np.stack([known, truth]), axis=1, return_counts=True)
        pairs = pairs[:, np.argsort(counts, kind="stable")]
        table[pairs[0]] = pairs[1]
    else:
        counts = np.bincount(known, minlength=size)
        np.divide(np.bincount(known, truth, size), counts, out=table, where=counts > 0)
    return table[keys[examples.test]]


def measures(predicted: NDArray[Any], truth: NDArray[Any]) -> Row:
    if truth.dtype.kind != "f":
        sizes = np.bincount(truth)
        return {
            "balanced_accuracy": float((np.bincount(truth, predicted == truth)[sizes > 0] / sizes[sizes > 0]).mean())
        }
    correlation = float(np.corrcoef(predicted, truth)[0, 1]) if np.ptp(predicted) else 0.0
    mse = float(((predicted - truth) ** 2).mean())
    return {"r2": 1 - mse / float(truth.var()), "mse": mse, "correlation": correlation}


@dataclass(frozen=True)
class Evidence:
    """Uncertainty over rows that come in independent groups (cluster-robust errors, with Student's t)."""

    groups: Rows
    """(row,), numbered from 0 without gaps."""
    tried: int = 1

    def _error(self, values: Values) -> float:
        sums = np.bincount(self.groups, values - values.mean())
        return float(np.sqrt((sums**2).sum() * len(sums) / max(1, len(sums) - 1)) / len(values))

    def _quantile(self, tail: float) -> float:
        return float(stdtrit(max(1, self.groups.max()), 1 - tail))

    def mean(self, values: Values) -> Estimate:
        middle, reach = float(values.mean()), self._quantile(0.025) * self._error(values)
        return Estimate(middle, middle - reach, middle + reach)

    def share(self, hits: Values) -> Estimate:
        """Wilson's interval, at the number of independent rows that would be as certain."""
        share, error = float(hits.mean()), self._error(hits)
        rows = min(len(hits), share * (1 - share) / error**2) if error else self.groups.max() + 1
        pull = self._quantile(0.025) ** 2 / rows
        middle, reach = (share + pull / 2) / (1 + pull), (pull * (share * (1 - share) + pull / 4)) ** 0.5 / (1 + pull)
        return Estimate(share, min(share, float(middle - reach)), max(share, float(middle + reach)))

    def beats(self, ours: Values, theirs: Values) -> bool:
        """Whether the paired lead is beyond noise, even as the best of `tried`."""
        lead = ours - theirs
        if not self.groups.any():
            return False
        return bool(lead.mean() > self._quantile(FALSE_ALARMS / self.tried) * self._error(lead) + 1e-9)
