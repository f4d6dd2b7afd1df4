"""Changes to a state along a probe's directions, and random ones of the same rank and size."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from ...store.errors import InputError
from ..algebra import tensor
from .examples import Examples
from .linear import Features, wanted
from .saved import Probe

METHODS = ("leace", "project", "push")
SHRINKAGE = 0.01
"""Added to the standardised covariance before whitening. The erasure stays exact, and few rows cannot blow it up."""
_RANK_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Edit:
    """Adds `((states - mean) @ read.T + offset) @ write`. Both are (rank, dim), and `write` is orthonormal."""

    mean: Tensor
    read: Tensor
    write: Tensor
    offset: float = 0.0

    def __call__(self, states: Tensor) -> Tensor:
        mean, read, write = (part.to(states.device) for part in (self.mean, self.read, self.write))
        return ((states - mean) @ read.T + self.offset) @ write


def _span(vectors: Tensor, rank: int) -> Tensor:
    """Orthonormal rows, at most `rank`, that span the rows of `vectors`."""
    _, values, basis = torch.linalg.svd(vectors, full_matrices=False)
    if not (kept := int((values[:rank] > _RANK_TOLERANCE * values[0]).sum())):
        raise InputError("The probe has no direction at this layer: its states do not vary with the label.")
    return basis[:kept]


def _scales(features: Features) -> Tensor:
    return torch.where(features.gain > 0, 1 / features.gain, 0)


def _erasure(features: Features, read: Tensor, write: Tensor) -> Edit:
    """Takes `standardised @ read.T @ write` from the standardised states."""
    basis, mixing = torch.linalg.qr((write * _scales(features)).T)
    return Edit(features.mean, -mixing @ (read * features.gain), basis.T)


def _weights(probe: Probe, features: Features) -> Tensor:
    """On standardised states. On raw ones, they point mostly along dimensions that barely vary."""
    weight = tensor(probe.maps[0][0]).float() * _scales(features)
    return weight - weight.mean(0) if probe.run.classes else weight


def leace(features: Features, examples: Examples) -> Edit:
    """Leaves the training rows' states uncorrelated with the label, with the least change (Belrose et al. 2023)."""
    targets, spreads = wanted(examples)[examples.fit], (features.variances + SHRINKAGE).sqrt()
    columns = functional.one_hot(targets).float() if examples.classes else targets[:, None]
    columns = functional.normalize(columns - columns.mean(0), dim=0)
    basis = _span((features.components[:-1] @ columns).T / spreads, max(1, len(examples.classes) - 1))
    return _erasure(features, (basis / spreads) @ features.axes, (basis * spreads) @ features.axes)


def project(probe: Probe, features: Features) -> Edit:
    """Moves every state to the training mean along the probe's weights, so that this probe sees nothing."""
    basis = _span(_weights(probe, features), max(1, len(probe.run.classes) - 1))
    return _erasure(features, basis, basis)


def push(probe: Probe, features: Features, toward: int, strength: float) -> Edit:
    """Along one class's weights less the mean of all, by `strength` standard deviations of the training states."""
    direction = _weights(probe, features)[toward : toward + 1]
    unit = _span(direction, 1)
    unit = unit * (unit @ direction.T).sign()
    step = unit * _scales(features) * (features.variances.sqrt() * (features.axes @ unit[0])).norm()
    return Edit(features.mean, torch.zeros_like(step), step / step.norm(), strength * float(step.norm()))


def random_like(edit: Edit, features: Features, correlated: bool, generator: torch.Generator) -> Edit:
    """The same amounts along random directions, drawn with the states' covariance or else with just their variances."""
    rank, width = edit.write.shape
    drawn = torch.randn(rank, len(features.axes) if correlated else width, generator=generator).to(edit.write)
    if correlated:
        drawn = (drawn * features.variances.sqrt()) @ features.axes
    basis, triangle = torch.linalg.qr((drawn * _scales(features)).T)
    return replace(edit, write=(basis * torch.where(triangle.diag() < 0, -1, 1)).T)
