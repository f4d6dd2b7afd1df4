"""A probe worker's job: fit one layer's probes and their controls, and keep each as it is finished."""

import re
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...store.artefacts import Artefacts
from ...store.objects import ABSENT
from ...store.reader import Store
from ..algebra import array, tensor
from ..checkpoints import remembered
from . import saved
from .examples import Examples
from .linear import Features, Fit, fit_linear, loss, target_scale, wanted
from .mlp import fit_mlp
from .scores import credits


@dataclass(frozen=True)
class Plan:
    label: str
    examples: Examples
    controls: dict[str, Examples]
    """The same rows under other labels."""
    pooling: str
    probes: list[str]
    seed: int
    digest: str
    """Of all that determines the fits, but for the layer and the probe."""
    out: str
    """The URL that results are saved under."""
    keep: bool = True
    """Whether to save the weights."""

    def name(self, probe: str, layer: int) -> str:
        return f"{re.sub(r'[^A-Za-z0-9]+', '_', self.label)[:40]}-{probe}-L{layer}@{self.digest}"


@dataclass(frozen=True)
class Outcome:
    layer: int
    probe: str
    predicted: list[Any]
    """For the held-out rows; likewise `controls`."""
    controls: dict[str, list[Any]]
    train_score: float
    validation_score: float
    validation_loss: float
    l2: float | None
    margin: float | None
    margin_p10: float | None


def predictions(outputs: Tensor, examples: Examples) -> NDArray[Any]:
    if examples.classes:
        return array(outputs.argmax(1))
    centre, spread = target_scale(examples)
    return array(outputs[:, 0]).astype(np.float64) * spread + centre


def probe_layer(store: Store, plan: Plan, layer: int) -> list[Outcome]:
    examples, artefacts = plan.examples, Artefacts(plan.out)

    @cache
    def features() -> Features:
        return Features(tensor(store[examples.on].read(layer, plan.pooling, rows=examples.rows)), examples.fitted)

    outcomes = []
    for probe in plan.probes:
        name = plan.name(probe, layer)
        lost = plan.keep and artefacts.objects.tag(artefacts.key(saved.KIND, saved.file_of(name))) == ABSENT
        compute = partial(lambda probe: _fit_and_score(features(), plan, probe, layer, artefacts), probe)
        outcomes.append(remembered(artefacts, name, Outcome, compute, redo=lost))
    return outcomes


def _fit_and_score(features: Features, plan: Plan, probe: str, layer: int, artefacts: Artefacts) -> Outcome:
    def fitted(task: Examples) -> Fit:
        return fit_linear(features, task) if probe == "linear" else fit_mlp(features.states, task, plan.seed)

    examples, fit = plan.examples, fitted(plan.examples)
    outputs, targets = fit.outputs(features.states), wanted(examples)
    predicted, test = predictions(outputs, examples), examples.test
    if plan.keep:
        saved.save_probe(
            artefacts, plan.name(probe, layer), array(features.mean), _on_raw_states(fit, features, examples)
        )
    margins: list[Any] = [None, None]
    if fixed := fit.for_margin:
        distances = _margins(fixed.maps[0][0], fixed.outputs(features.states[test]), targets[test])
        margins = np.quantile(array(distances), [0.5, 0.1]).tolist()
    train, validation = (
        float(credits(predicted[part], examples.targets[part]).mean()) for part in (examples.fit, examples.validation)
    )
    controls = {
        name: predictions(fitted(task).outputs(features.states[test]), task).tolist()
        for name, task in plan.controls.items()
    }
    held = loss(outputs[examples.validation], targets[examples.validation])
    return Outcome(layer, probe, predicted[test].tolist(), controls, train, validation, held, fit.l2, *margins)


def _margins(weight: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    """(row,): the distance to the nearest boundary of the true class, in standard deviations; negative if wrong."""
    lengths = torch.cdist(weight, weight, compute_mode="donot_use_mm_for_euclid_dist")[targets]
    distances = torch.where(lengths > 0, (logits.gather(1, targets[:, None]) - logits) / lengths, 0)
    return distances.scatter_(1, targets[:, None], torch.inf).amin(1)


def _on_raw_states(fit: Fit, features: Features, examples: Examples) -> list[tuple[Any, Any]]:
    """The maps with both standardisations folded in. A number's offset needs float64, as a year or a date shows."""
    maps = [(array(weight), array(bias)) for weight, bias in fit.maps]
    maps[0] = (maps[0][0] * array(features.gain), maps[0][1])
    if not examples.classes:
        centre, spread = target_scale(examples)
        maps[-1] = (maps[-1][0].astype(np.float64) * spread, maps[-1][1].astype(np.float64) * spread + centre)
    return maps
