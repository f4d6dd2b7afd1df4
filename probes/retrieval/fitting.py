"""A probe worker's job: tune, refit and score the heads of one layer, and keep each as it is finished."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import msgspec

from ...store.artefacts import Artefacts
from ...store.objects import ABSENT
from ...store.reader import Store
from ...store.recipe import fingerprint
from ..arguments import artefacts_of
from ..formats import FORMAT_VERSION, decode
from . import catalogue
from .cca import Axes, Cca, Choice
from .heads import SIDES, Head, HeadInfo, Inputs, head_name, layer_inputs
from .infonce import fit_infonce
from .pairs import Pairs, Split
from .ranking import Embedded, Ranks, Validation
from .sources import Source, Sources, Towers, centred, open_source

KIND = "fits"
LAYER_PROBES = ("cosine", "infonce", "cca")
POOLINGS = ("mean", "last")


@dataclass(frozen=True)
class Plan:
    split: Split
    probes: list[str]
    poolings: list[str]
    seed: int
    captions: str = "all"
    """Which captions `cca` and `fused` train on: "all" or "first"."""
    out: str | None = None

    def training(self, pairs: Pairs) -> Pairs:
        return pairs if self.captions == "all" else pairs.first_captions()

    def head_id(self, name: str, inputs: dict[str, Inputs]) -> str:
        return f"{name}@{fingerprint([FORMAT_VERSION, self.split.digest, self.captions, inputs])[:12]}"


@dataclass(frozen=True)
class Fit:
    """`towers` were fitted on all training rows; `validation` comes from a fit without the validation rows."""

    towers: Towers
    validation: Validation
    settings: dict[str, Any]
    hub: float = 0.0


@dataclass(frozen=True)
class Outcome:
    head: HeadInfo
    validation: Validation
    test: dict[str, Ranks]
    format_version: int = FORMAT_VERSION


class LayerProbes:
    """The probes of one layer. Its poolings share the image side's states and axes."""

    def __init__(self, store: Store, plan: Plan, layer: int, pools: tuple[Pairs, ...] | None = None) -> None:
        self.store, self.plan, self.layer = store, plan, layer
        self._parts = (plan.split.train, *(pools or (plan.split.test,)))
        self._texts: dict[str, Source] = {}
        self._image_axes: dict[str, Axes] = {}

    @cached_property
    def _images(self) -> Source:
        return open_source(self.store, "images", [(self.layer, "mean")], *self._parts)

    def sources(self, pooling: str) -> Sources:
        if pooling not in self._texts:
            self._texts = {pooling: open_source(self.store, "texts", [(self.layer, pooling)], *self._parts)}
        return {"images": self._images, "texts": self._texts[pooling]}

    def fit(self, probe: str, pooling: str) -> Fit:
        split, sources = self.plan.split, self.sources(pooling)
        if probe == "cca":
            choice = self.search(pooling)
            towers = self._cca(pooling, "train").towers(choice.ridge, choice.power)
            settings = {"ridge": choice.ridge, "power": choice.power, "captions": self.plan.captions}
            return Fit(towers, choice.validation, settings)
        trial = centred(sources, split.validation) if probe == "cosine" else self._infonce(pooling, split.fit)
        validation = Embedded.through(trial, sources, split.validation).validation()
        return Fit(self.towers(probe, pooling), validation, {} if probe == "cosine" else {"captions": "first"})

    def towers(self, probe: str, pooling: str) -> Towers:
        """The final head alone, without the work that only its validation score needs."""
        if probe == "cosine":
            return centred(self.sources(pooling), self.plan.split.test)
        return self.fit(probe, pooling).towers if probe == "cca" else self._infonce(pooling, self.plan.split.train)

    def search(self, pooling: str) -> Choice:
        return self._cca(pooling, "fit").search(self.plan.split.validation)

    def _infonce(self, pooling: str, pairs: Pairs) -> Towers:
        return fit_infonce(self.sources(pooling), pairs, self.plan.seed)

    def _cca(self, pooling: str, part: str) -> Cca:
        pairs = self.plan.training(getattr(self.plan.split, part))
        if part not in self._image_axes:
            self._image_axes[part] = Axes(self._images, pairs.images)
        return Cca(
            {"images": self._image_axes[part], "texts": Axes(self.sources(pooling)["texts"], pairs.texts)}, pairs
        )


def profile_layer(store: Store, plan: Plan, layer: int) -> list[Outcome]:
    probes = LayerProbes(store, plan, layer)
    outcomes = []
    for pooling in plan.poolings:
        for probe in plan.probes:
            name, inputs = head_name(probe, layer, pooling), layer_inputs(layer, pooling)
            head = HeadInfo(
                name=name,
                id=plan.head_id(name, inputs),
                probe=probe,
                recipe=store.recipe,
                inputs=inputs,
                dims=0,
                layer=layer,
                pooling=pooling,
            )
            outcomes.append(
                kept(store, plan, head, partial(probes.fit, probe, pooling), partial(probes.sources, pooling))
            )
    return outcomes


def kept(store: Store, plan: Plan, draft: HeadInfo, fit: Callable[[], Fit], sources: Callable[[], Sources]) -> Outcome:
    """The outcome that an earlier run saved; or else fit the head, score it on the held-out rows and save both."""
    artefacts, file = artefacts_of(store, plan.out), f"{draft.id}.json"
    if (data := artefacts.find(KIND, file)) is not None and _has_weights(artefacts, draft):
        return decode(data, Outcome, artefacts.url(KIND, file))
    result = fit()
    tower = result.towers[SIDES[0]]
    head = Head(draft, result.towers).described(
        dims=len(tower.mean if tower.weight is None else tower.weight) + bool(result.hub),
        hub=result.hub,
        settings=result.settings,
        split=plan.split.digest,
        store_version=store.version,
        validation_mrr=result.validation.mrr,
    )
    test = Embedded.through(result.towers, sources(), plan.split.test, result.hub).protocols()
    outcome = Outcome(head.info, result.validation, test)
    if draft.probe != "cosine":
        catalogue.save_head(artefacts, head)
    artefacts.save(KIND, file, msgspec.json.encode(outcome))
    return outcome


def _has_weights(artefacts: Artefacts, head: HeadInfo) -> bool:
    key = artefacts.key(catalogue.KIND, f"{head.id}.safetensors")
    return head.probe == "cosine" or artefacts.objects.tag(key) != ABSENT
