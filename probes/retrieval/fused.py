"""The `fused` head: one `cca` on several layers joined, with a hub correction."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from ...store.reader import Store
from ...store.shards import States
from ..algebra import array, device, inner_arrays
from .cca import Axes, Cca
from .findings import best_on_validation
from .fitting import Fit, Outcome, Plan, kept
from .heads import SIDES, Inputs, Rows, Tower, chunks
from .pairs import Pairs
from .ranking import Embedded
from .sources import Source, Sources, Towers, open_sources
from .statistics import above_chance

BANDS = 4
HUB = 0.5
MAX_RIVALS = 4096
MAX_JOINED = 6144
"""Where rows and joined dimensions both pass this, each layer keeps only its share of leading principal axes."""


def fused_inputs(outcomes: list[Outcome]) -> dict[str, Inputs]:
    """The best `cca` in each band of depth that has a signal, and the best of any text pooling that those lack."""
    tried = [outcome for outcome in outcomes if outcome.head.probe == "cca"]
    good = [o for o in tried if above_chance(o.validation.ranks, len(tried))] or [best_on_validation(tried)]
    layers = np.unique([outcome.head.inputs["images"][0][0] for outcome in tried])
    bands = ([o for o in good if o.head.layer in band] for band in np.array_split(layers, BANDS))
    chosen = [best_on_validation(band).head for band in bands if band]
    others = [o for o in good if o.head.pooling not in {head.pooling for head in chosen}]
    extra = [best_on_validation(others).head] if others else []
    return {
        "images": [head.inputs["images"][0] for head in chosen],
        "texts": [head.inputs["texts"][0] for head in chosen + extra],
    }


class Narrowed(Source):
    """Joined states, each input standardised and cut to its leading principal axes on the given rows."""

    standardised = True

    def __init__(self, wide: Source, rows: Rows) -> None:
        self.collection, self.inputs, self.rows, self._wide = wide.collection, wide.inputs, wide.rows, wide
        self._means, self._bases = [], []
        for state in wide.inputs:
            axes = Axes(Source(wide.collection, [state], rows), rows)
            leading = torch.eye(len(axes.variances), device=device())[: MAX_JOINED // len(wide.inputs)]
            self._means.append(array(axes.mean))
            self._bases.append(array(axes.weights(leading)))
        self.width = sum(map(len, self._bases))

    def read(self, rows: Rows) -> States:
        return np.concatenate([self._narrow(self._wide.read(part)) for part in chunks(rows, self._wide.width)])

    def _narrow(self, states: States) -> States:
        parts = zip(np.split(states, len(self.inputs), axis=1), self._means, self._bases)
        return np.concatenate([inner_arrays(part - mean, basis) for part, mean, basis in parts], axis=1)

    def widen(self, tower: Tower) -> Tower:
        """The same map, taking whole states."""
        assert tower.weight is not None
        blocks = np.split(tower.weight, np.cumsum([len(basis) for basis in self._bases])[:-1], axis=1)
        weight = np.concatenate([inner_arrays(block, basis.T) for block, basis in zip(blocks, self._bases)], axis=1)
        return Tower(self.inputs, np.concatenate(self._means), weight, -tower.weight @ tower.mean)


def fuse(store: Store, plan: Plan, inputs: dict[str, Inputs]) -> Outcome:
    sources = cache(lambda: open_sources(store, inputs, plan.split.train, plan.split.test))
    return kept(plan, plan.draft(store, "fused", "fused", inputs), lambda: _fit(sources(), plan), sources)


def _fit(sources: Sources, plan: Plan) -> Fit:
    fit, train = plan.training(plan.split.fit), plan.training(plan.split.train)
    narrow = {
        side: Narrowed(source, fit.rows(side)) if min(source.width, len(train.rows(side))) > MAX_JOINED else source
        for side, source in sources.items()
    }
    cca = Cca.on(narrow, fit)
    choice = cca.search(plan.split.validation)
    trial = _finish(cca.towers(choice.ridge, choice.power), narrow, sources, fit)
    validation = Embedded.through(trial, sources, plan.split.validation, HUB).validation()
    del cca, trial  # the refit needs their memory
    towers = _finish(Cca.on(narrow, train).towers(choice.ridge, choice.power), narrow, sources, train)
    return Fit(towers, validation, {"ridge": choice.ridge, "power": choice.power, "captions": plan.captions}, HUB)


def _finish(towers: Towers, narrow: Sources, sources: Sources, pairs: Pairs) -> Towers:
    """Give each side the other's training queries."""
    towers = towers | {side: s.widen(towers[side]) for side, s in narrow.items() if isinstance(s, Narrowed)}
    queries = {}
    for side in SIDES:
        rows = pairs.rows(side)
        spread = np.linspace(0, len(rows) - 1, min(len(rows), MAX_RIVALS)).round().astype(np.int64)
        queries[side] = sources[side].embed(towers[side], rows[spread])
    return {side: replace(towers[side], rivals=queries[other]) for side, other in zip(SIDES, reversed(SIDES))}
