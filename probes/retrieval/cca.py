"""Regularised canonical correlation, from streamed covariances, or from Gram matrices when rows are fewer than dims."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..algebra import add_gram, array, device, inner, spectrum, tensor, unit
from .heads import MAX_DIMS, SIDES, Rows, Tower, chunks
from .pairs import Pairs
from .ranking import Embedded, Validation
from .sources import Source, Sources, Towers

RIDGES = (0.3, 1.0, 3.0, 10.0)
POWERS = (0.5, 1.0, 2.0)
EXACT_RANK = 2048
"""Past this rank, only the leading components are computed, by subspace iteration."""
_OVERSAMPLING = 128
_ITERATIONS = 2
_ROUNDING = 1e-6


class Standardised(ABC):
    """One side's states, standardised on `rows`, and the coordinates in which a solver gives its directions."""

    def __init__(self, source: Source, rows: Rows) -> None:
        self.source, self.rows = source, rows
        self.mean, self.scale = self._moments()

    def _moments(self) -> tuple[Tensor, Tensor]:
        """The mean and one over the standard deviation, which is 0 for a constant dimension."""
        mean = tensor(self.source.mean(self.rows))
        if self.source.standardised:
            return mean, torch.ones_like(mean)
        squares = sum(tensor(part).sub_(mean).square_().sum(0).double() for part in self.source.stream(self.rows))
        deviation = (torch.as_tensor(squares) / len(self.rows)).sqrt().float()
        return mean, torch.where(deviation > _ROUNDING * mean.abs(), 1 / deviation, 0)

    def standardised(self, rows: Rows) -> Tensor:
        return tensor(self.source.read(rows)).sub_(self.mean).mul_(self.scale)

    @abstractmethod
    def coordinates(self, rows: Rows) -> Tensor:
        """(row, axis), for any rows."""

    @abstractmethod
    def weights(self, directions: Tensor) -> Tensor:
        """Directions (component, axis) as weights (component, dim) on centred states."""


class Axes(Standardised):
    """The principal axes of one side's standardised states. Along them, whitening for any ridge is a scaling."""

    def __init__(self, source: Source, rows: Rows) -> None:
        super().__init__(source, rows)
        self._sample = self.standardised(rows) if len(rows) < source.width else None
        size = min(len(rows), source.width)
        gram = torch.zeros(size, size, device=device())
        if self._sample is not None:
            add_gram(gram, self._sample)
        else:
            for part in chunks(np.sort(rows), source.width):
                add_gram(gram, self.standardised(part).T)
        variances, vectors = spectrum(gram.div_(len(rows)))
        rank = max(1, int((variances > _ROUNDING * variances[0]).sum()))
        self.variances, self._vectors = variances[:rank], vectors[:rank]
        self._lengths = (len(rows) * self.variances).sqrt().clamp(min=_ROUNDING)

    def coordinates(self, rows: Rows) -> Tensor:
        parts = (self.standardised(part) for part in chunks(rows, self.source.width))
        if self._sample is None:
            return torch.cat([inner(part, self._vectors) for part in parts])
        return torch.cat([inner(inner(part, self._sample), self._vectors) for part in parts]).div_(self._lengths)

    def features(self, positions: Rows) -> Tensor:
        """Of the fitted rows at `positions`: whichever of states and coordinates costs no product. See `onto_axes`."""
        if self._sample is None:
            return self.standardised(self.rows[positions])
        return self._vectors.T[tensor(positions)].mul_(self._lengths)

    def onto_axes(self, features: Tensor) -> Tensor:
        return inner(features, self._vectors) if self._sample is None else features

    def weights(self, directions: Tensor) -> Tensor:
        if self._sample is None:
            return inner(directions, self._vectors.T) * self.scale
        return inner(inner(directions / self._lengths, self._vectors.T), self._sample.T) * self.scale


@dataclass(frozen=True)
class Components:
    correlations: Tensor
    directions: dict[str, Tensor]
    """(component, axis) by side, the whitening included."""


@dataclass(frozen=True)
class Choice:
    ridge: float
    power: float
    validation: Validation


class Cca:
    """`axes` must be those of the pairs' own rows. Every image weighs the same, however many captions it has."""

    def __init__(self, axes: dict[str, Axes], pairs: Pairs) -> None:
        self._principal = axes
        self.axes: dict[str, Standardised] = dict(axes)
        images, texts = axes["images"], axes["texts"]
        by_position = Pairs(np.arange(len(pairs)), np.arange(len(pairs.texts)), pairs.starts)
        width = max(images.source.width, texts.source.width * -(-len(pairs.texts) // len(pairs)))
        cross = None
        for positions in chunks(np.argsort(pairs.images), width):
            part = by_position.take(positions)
            captions = texts.features(part.texts)
            if len(part.texts) > len(part):
                captions = torch.segment_reduce(captions, "mean", offsets=tensor(part.starts))
            product = inner(images.features(part.images).T, captions.T)
            cross = product if cross is None else cross.add_(product)
        assert cross is not None
        self._cross = texts.onto_axes(images.onto_axes(cross.T).T).div_(len(pairs)).contiguous()

    @classmethod
    def on(cls, sources: Sources, pairs: Pairs) -> Cca:
        return cls({side: Axes(sources[side], pairs.rows(side)) for side in SIDES}, pairs)

    def components(self, ridge: float) -> Components:
        left, right = ((self._principal[side].variances + ridge).rsqrt() for side in SIDES)
        image_vectors, correlations, text_vectors = _leading_svd((self._cross * right).mul_(left[:, None]))
        return Components(correlations, {"images": image_vectors * left, "texts": text_vectors * right})

    def candidates(self, pool: Pairs) -> Iterator[tuple[float, float, Embedded]]:
        coordinates = {side: self.axes[side].coordinates(pool.rows(side)) for side in SIDES}
        for ridge in RIDGES:
            components = self.components(ridge)
            variates = {side: inner(coordinates[side], components.directions[side]) for side in SIDES}
            for power in POWERS:
                scale = components.correlations**power
                yield ridge, power, Embedded(pool, {side: unit(variates[side] * scale) for side in SIDES})

    def search(self, validation: Pairs) -> Choice:
        ridge, power, embedded = max(self.candidates(validation), key=lambda candidate: candidate[2].mrr())
        return Choice(ridge, power, embedded.validation())

    def towers(self, ridge: float, power: float) -> Towers:
        components = self.components(ridge)
        scale = components.correlations[:, None] ** power
        return {
            side: Tower(axes.source.inputs, array(axes.mean), array(axes.weights(components.directions[side] * scale)))
            for side, axes in self.axes.items()
        }


def leading_subspace(apply: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """Orthonormal rows that nearly span the `MAX_DIMS` leading eigenvectors of a map of rows of `size` values."""
    basis = torch.randn(MAX_DIMS + _OVERSAMPLING, size, generator=torch.Generator().manual_seed(0)).to(device())
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(apply(basis).T).Q.T
    return basis


def leading_roots(square: Tensor) -> tuple[Tensor, Tensor]:
    """The roots of at most `MAX_DIMS` leading eigenvalues, and their vectors as rows."""
    values, vectors = spectrum(square)
    rank = min(MAX_DIMS, max(1, int((values > _ROUNDING * values[0]).sum())))
    return values[:rank].sqrt(), vectors[:rank]


def _leading_svd(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At most `MAX_DIMS` singular values, and their left and right vectors as rows."""
    if len(matrix) > matrix.shape[1]:
        right, values, left = _leading_svd(matrix.T.contiguous())
        return left, values, right
    basis, reduced = None, matrix
    if len(matrix) > EXACT_RANK:
        basis = leading_subspace(lambda rows: inner(inner(rows, matrix.T), matrix), len(matrix))
        reduced = inner(basis, matrix.T)
    values, left = leading_roots(inner(reduced, reduced))
    right = inner(left, reduced.T).div_(values.clamp(min=1e-12)[:, None])
    return left if basis is None else inner(left, basis.T), values, right
