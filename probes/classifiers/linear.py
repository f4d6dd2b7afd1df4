"""L2 linear probes. One eigendecomposition of a layer's states serves every strength and every control."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..algebra import add_gram, inner, spectrum, tensor
from .examples import Examples

LOGISTIC_L2 = (10.0, 1.0, 0.1, 0.01, 1e-3, 1e-4)
"""The objective is the mean loss plus l2 / 2 times the weights' squared norm: scikit-learn's C is 1 / (l2 * rows)."""
RIDGE_L2 = (1e3, 1e2, *LOGISTIC_L2, 1e-5)
MARGIN_L2 = 0.01
"""The margin grows with the strength, so layers are compared at this one."""
MAX_ITERATIONS = 200
TOLERANCE = 1e-4
"""A fit ends when its next step promises less than this share of the objective."""
ROUGH_TOLERANCE = 1e-2
HOPELESS = 1.1
"""A rough fit whose validation loss is this many times the best so far is not finished."""
_HISTORY = 12
_HALVINGS = 20
_ROUNDING = 1e-6
_BLOCK = 8192


@dataclass(frozen=True)
class Fit:
    """Affine maps of standardised states, as (weight, bias), with a ReLU between them."""

    maps: list[tuple[Tensor, Tensor]]
    l2: float | None = None
    for_margin: Fit | None = None

    def outputs(self, states: Tensor) -> Tensor:
        """(row, class) logits, or (row, 1) standardised numbers."""
        for depth, (weight, bias) in enumerate(self.maps):
            states = inner(states.relu_() if depth else states, weight).add_(bias)
        return states


def wanted(examples: Examples) -> Tensor:
    """(row,): the classes, or the numbers standardised on the training rows."""
    if examples.classes:
        return tensor(examples.targets)
    centre, spread = target_scale(examples)
    return tensor(((examples.targets - centre) / spread).astype(np.float32))


def target_scale(examples: Examples) -> tuple[float, float]:
    known = examples.targets[examples.fit]
    return (0.0, 1.0) if examples.classes else (float(known.mean()), float(known.std()) or 1.0)


def loss(outputs: Tensor, targets: Tensor) -> float:
    if targets.is_floating_point():
        return float(functional.mse_loss(outputs[:, 0], targets))
    return float(functional.cross_entropy(outputs, targets))


class Features:
    """A layer's states, standardised in place by the training rows, and those rows along their principal axes."""

    def __init__(self, states: Tensor, fitted: int) -> None:
        blocks = states[:fitted].split(_BLOCK)
        self.mean = (torch.stack([block.sum(0, dtype=torch.float64) for block in blocks]).sum(0) / fitted).float()
        states -= self.mean
        spread = (torch.stack([block.square().sum(0) for block in blocks]).sum(0) / fitted).sqrt()
        self.gain = torch.where(spread > _ROUNDING * self.mean.abs(), 1 / spread, 0)
        """1 / the standard deviation; 0 for a constant dimension."""
        self.states = states.mul_(self.gain)
        self.variances, self.axes = self._principal(states[:fitted])
        self.components = torch.cat([inner(self.axes, states[:fitted]), states.new_ones(1, fitted)])
        """(axis + 1, row). The last is all ones, for the bias."""

    @staticmethod
    def _principal(rows: Tensor) -> tuple[Tensor, Tensor]:
        """With fewer rows than dimensions, through the smaller matrix of the rows' products."""
        count, width = rows.shape
        total = rows.new_zeros(min(count, width), min(count, width))
        for block in [rows] if count < width else [block.T for block in rows.split(_BLOCK)]:
            add_gram(total, block)
        values, vectors = spectrum(total)
        kept = max(1, int((values > values[0] * _ROUNDING / 10).sum()))
        axes = functional.normalize(inner(vectors[:kept], rows.T), dim=1) if count < width else vectors[:kept]
        return (values[:kept] / count).clamp(min=_ROUNDING**2), axes

    def fit(self, weights: Tensor, l2: float) -> Fit:
        return Fit([(weights[:, :-1] @ self.axes, weights[:, -1].clone())], l2)


def fit_linear(features: Features, examples: Examples) -> Fit:
    """The strength with the least validation loss; the stronger of equals."""
    targets, held = wanted(examples), features.states[examples.validation]
    tried: list[tuple[float, Fit]] = []

    def validated(fit: Fit) -> float:
        return loss(fit.outputs(held), targets[examples.validation])

    def hopeless(fit: Fit) -> bool:
        return bool(tried) and fit.l2 != MARGIN_L2 and validated(fit) > HOPELESS * min(value for value, _ in tried)

    if examples.classes:
        path = logistic_path(features, targets[examples.fit], len(examples.classes), hopeless)
    else:
        path = ridge_path(features, targets[examples.fit])
    for fit in path:
        tried.append((validated(fit), fit))
    best = min(tried, key=lambda trial: trial[0])[1]
    return replace(best, for_margin=next(fit for _, fit in tried if fit.l2 == MARGIN_L2)) if examples.classes else best


def ridge_path(features: Features, targets: Tensor) -> Iterator[Fit]:
    covariances = features.components @ targets / len(targets)
    for l2 in RIDGE_L2:
        yield features.fit((covariances / functional.pad(features.variances + l2, (0, 1), value=1))[None], l2)


def logistic_path(features: Features, targets: Tensor, classes: int, hopeless: Callable[[Fit], bool]) -> Iterator[Fit]:
    """Multinomial fits, each started from the last. Along principal axes the Hessian is close to its diagonal."""
    components, count = features.components, len(targets)
    labels, minus_one = targets[None], components.new_full((1, count), -1)
    weights = components.new_zeros(classes, len(components))
    weights[:, -1] = (torch.bincount(targets, minlength=classes).clamp(min=1) / count).log()
    penalised, curvature = functional.pad(torch.ones_like(features.variances), (0, 1)), weights[:, :1]

    def data_term(at: Tensor) -> tuple[float, Tensor]:
        nonlocal curvature
        logs = inner(at, components.T).log_softmax(0)
        value = -float(logs.gather(0, labels).mean())
        chances = logs.clamp_(min=-40).exp_()  # or denormal numbers slow the next product a hundredfold
        curvature = (chances.sum(1) - torch.linalg.vector_norm(chances, dim=1).square())[:, None] / count
        return value, inner(chances.scatter_add_(0, labels, minus_one), components) / count

    spreads, known = functional.pad(features.variances, (0, 1), value=1), data_term(weights)
    for l2 in LOGISTIC_L2:
        diagonal = curvature.clamp(min=l2 / 100) * spreads + l2 * penalised
        rough = True
        for at, term, left in _descend(data_term, l2 * penalised, weights, known, 1 / diagonal):
            weights, known = at, term
            if left < TOLERANCE or (rough and left < ROUGH_TOLERANCE and hopeless(features.fit(weights, l2))):
                break
            rough &= left >= ROUGH_TOLERANCE
        yield features.fit(weights, l2)


Term = tuple[float, Tensor]
"""A value and its gradient."""


def _descend(
    data_term: Callable[[Tensor], Term], penalty: Tensor, at: Tensor, known: Term, preconditioner: Tensor
) -> Iterator[tuple[Tensor, Term, float]]:
    """L-BFGS on the data term plus the penalty. Each point, its data term, and what share the next step promises."""

    def whole(term: Term, point: Tensor) -> Term:
        pull = penalty * point
        return term[0] + float((pull * point).sum()) / 2, term[1] + pull

    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)
    value, gradient = whole(known, at)
    for _ in range(MAX_ITERATIONS):
        step = _direction(gradient.ravel(), history, preconditioner.ravel()).view_as(at)
        promise = -float((step * gradient).sum())
        yield at, known, promise / value
        for _ in range(_HALVINGS):
            new_value, new_gradient = whole(term := data_term(at + step), at + step)
            if new_value <= value - 1e-4 * promise:
                break
            step, promise = step / 2, promise / 2
        else:
            break
        change = (new_gradient - gradient).ravel()
        if (product := step.ravel() @ change) > 0:
            history.append((step.ravel(), change, product))
        at, known, value, gradient = at + step, term, new_value, new_gradient


def _direction(gradient: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], preconditioner: Tensor) -> Tensor:
    direction, shares = -gradient, []
    for step, change, product in reversed(history):
        shares.append(step @ direction / product)
        direction.addcmul_(change, shares[-1], value=-1)
    direction *= preconditioner
    if history:
        _, change, product = history[-1]
        direction *= product / (change @ (change * preconditioner))
    for (step, change, product), share in zip(history, reversed(shares)):
        direction.addcmul_(step, share - change @ direction / product)
    return direction
