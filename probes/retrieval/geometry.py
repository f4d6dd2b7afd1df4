"""How many directions a set of vectors really uses."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...store.reader import Store
from ..algebra import add_gram, array, device, tensor, unit
from ..reports.report import Row
from .heads import Rows


def _shares(gram: Tensor) -> NDArray[np.float64]:
    variances = array(torch.linalg.eigvalsh(gram)).astype(float)[::-1].clip(min=0)
    return variances / max(variances.sum(), 1e-30)


def _mean_cosine(total: Tensor, squares: float, count: int) -> float:
    """Between distinct rows, from their sum and the sum of their squared norms."""
    return (float(total.double().square().sum()) - squares) / (count * (count - 1))


def measures(shares: NDArray[np.float64]) -> Row:
    """Of a variance spectrum that sums to 1; all 0 if nothing varies."""
    varies = bool(shares.any())
    needed = {f"dims_{part}": int(np.searchsorted(shares.cumsum(), part / 100) + 1) * varies for part in (50, 90, 99)}
    return {"participation_ratio": float(1 / np.square(shares).sum()) if varies else 0.0} | needed


class Spread:
    """The variance spectrum and mean cosine of unit vectors, gathered a chunk at a time."""

    def __init__(self, dims: int) -> None:
        self._gram, self._total = torch.zeros(dims, dims, device=device()), torch.zeros(dims, device=device())
        self._count = 0

    def add(self, vectors: Tensor) -> None:
        add_gram(self._gram, vectors.T)
        self._total += vectors.sum(0)
        self._count += len(vectors)

    def shares(self) -> NDArray[np.float64]:
        """(component,), largest first."""
        return _shares(torch.addr(self._gram, self._total, self._total, alpha=-1 / self._count))[: self._count - 1]

    def anisotropy(self) -> float:
        return _mean_cosine(self._total, float(self._gram.trace()), self._count)


def layer_geometry(store: Store, samples: dict[str, Rows], layer: int) -> list[Row]:
    """For each side and pooling, on the sampled rows: the raw states' anisotropy and the centred states' spread."""
    return [
        {"layer": layer, "states": f"{side}/{pooling}", "n": len(rows)}
        | _describe(tensor(store[side].read(layer, pooling, rows=rows)))
        for side, rows in samples.items()
        for pooling in store[side].poolings
    ]


def _describe(states: Tensor) -> Row:
    def anisotropy(vectors: Tensor) -> float:
        return _mean_cosine(vectors.sum(0), float(vectors.square().sum()), len(vectors))

    vectors = unit(states - states.double().mean(0).float())
    spread = vectors - vectors.mean(0)
    spread = spread if len(spread) < spread.shape[1] else spread.T
    shares = _shares(add_gram(spread.new_zeros(len(spread), len(spread)), spread))
    return {"anisotropy": anisotropy(unit(states)), "centred_anisotropy": anisotropy(vectors)} | measures(shares)
