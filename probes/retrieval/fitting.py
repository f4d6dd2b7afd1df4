"""A probe worker's job: tune, refit and score the heads of one layer, and keep each as it is finished."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ...store.artefacts import Artefacts
from ...store.objects import ABSENT
from ...store.reader import Store
from ...store.recipe import fingerprint
from ..checkpoints import remembered
from ..formats import FORMAT_VERSION
from . import catalogue
from .cca import Axes, Cca
from .heads import Head, HeadInfo, Inputs, head_name, layer_inputs
from .infonce import fit_infonce
from .kernel import KernelCca
from .pairs import Pairs, Split
from .ranking import Embedded, Ranks, Validation
from .sources import Source, Sources, Towers, centred, open_source

FITTED = ("infonce", "cca")
LAYER_PROBES = ("cosine", *FITTED)


@dataclass(frozen=True)
class Plan:
    split: Split
    probes: list[str]
    poolings: list[str]
    seed: int
    out: str
    """The URL that results are saved under."""
    captions: str = "all"
    """Which captions `cca` and `fused` train on: "all" or "first"."""

    def training(self, pairs: Pairs) -> Pairs:
        return pairs if self.captions == "all" else pairs.first_captions()

    def draft(self, store: Store, name: str, probe: str, inputs: dict[str, Inputs], **known: Any) -> HeadInfo:
        """A head's description before it is fitted."""
        digest = fingerprint([FORMAT_VERSION, self.split.digest, self.captions, inputs])[:12]
        known |= {"split": self.split.digest, "store_version": store.version}
        return HeadInfo(name=name, id=f"{name}@{digest}", probe=probe, recipe=store.recipe, inputs=inputs, **known)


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


class LayerProbes:
    """The probes of one layer. Its poolings share the image side's states and axes."""

    def __init__(self, store: Store, plan: Plan, layer: int) -> None:
        self.store, self.plan, self.layer = store, plan, layer
        self._parts = (plan.split.train, plan.split.validation, plan.split.test)
        self._texts: dict[str, Source] = {}
        self._image_axes: dict[str, Axes] = {}

    @cached_property
    def _images(self) -> Source:
        return open_source(self.store, "images", [(self.layer, "mean")], *self._parts)

    def sources(self, pooling: str) -> Sources:
        if pooling not in self._texts:
            self._texts = {pooling: open_source(self.store, "texts", [(self.layer, pooling)], *self._parts)}
        return {"images": self._images, "texts": self._texts[pooling]}

    def draft(self, probe: str, pooling: str) -> HeadInfo:
        name, inputs = head_name(probe, self.layer, pooling), layer_inputs(self.layer, pooling)
        return self.plan.draft(self.store, name, probe, inputs, layer=self.layer, pooling=pooling)

    def fit(self, probe: str, pooling: str) -> Fit:
        split, sources = self.plan.split, self.sources(pooling)
        if probe == "cca":
            choice = self._cca(pooling, "fit").search(split.validation)
            towers = self._cca(pooling, "train").towers(choice.ridge, choice.power)
            settings = {"ridge": choice.ridge, "power": choice.power, "captions": self.plan.captions}
            return Fit(towers, choice.validation, settings)
        cosine = probe == "cosine"
        trial = centred(sources, split.validation) if cosine else fit_infonce(sources, split.fit, self.plan.seed)
        validation = Embedded.through(trial, sources, split.validation).validation()
        return Fit(self.towers(probe, pooling), validation, {} if cosine else {"captions": "first"})

    def towers(self, probe: str, pooling: str) -> Towers:
        """The final head alone, without the work that only its validation score needs."""
        if probe == "cosine":
            return centred(self.sources(pooling), self.plan.split.test)
        if probe == "infonce":
            return fit_infonce(self.sources(pooling), self.plan.split.train, self.plan.seed)
        return self.fit(probe, pooling).towers

    def _cca(self, pooling: str, part: str) -> Cca:
        pairs = self.plan.training(getattr(self.plan.split, part))
        if KernelCca.suits(self.sources(pooling), pairs):
            return KernelCca(self.sources(pooling), pairs)
        images = self._image_axes.pop(part, None) or Axes(self._images, pairs.images)
        if pooling != self.plan.poolings[-1]:
            self._image_axes[part] = images
        return Cca({"images": images, "texts": Axes(self.sources(pooling)["texts"], pairs.texts)}, pairs)


def profile_layer(store: Store, plan: Plan, layer: int) -> list[Outcome]:
    probes = LayerProbes(store, plan, layer)
    return [
        kept(plan, probes.draft(probe, pooling), partial(probes.fit, probe, pooling), partial(probes.sources, pooling))
        for pooling in plan.poolings
        for probe in plan.probes
    ]


def kept(plan: Plan, draft: HeadInfo, fit: Callable[[], Fit], sources: Callable[[], Sources]) -> Outcome:
    """The outcome that an earlier run saved; or else fit the head, score it on the held-out rows and save both."""
    artefacts, weighted = Artefacts(plan.out), draft.probe != "cosine"

    def compute() -> Outcome:
        result = fit()
        head = Head(draft, result.towers).described(
            dims=result.towers["images"].dims + bool(result.hub),
            hub=result.hub,
            settings=result.settings,
            validation_mrr=result.validation.mrr,
        )
        test = Embedded.through(result.towers, sources(), plan.split.test, result.hub).protocols()
        if weighted:
            catalogue.save_head(artefacts, head)
        return Outcome(head.info, result.validation, test)

    lost = weighted and artefacts.objects.tag(artefacts.key(catalogue.KIND, catalogue.file_of(draft.id))) == ABSENT
    return remembered(artefacts, draft.id, Outcome, compute, redo=lost)
