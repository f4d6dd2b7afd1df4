"""A model and a lens, which turn (layer, position) cells into ranks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from ...extractor.backbone import Backbone
from ...extractor.readout import Readout
from ...store.errors import InputError, ModelError
from ...store.reader import Store
from ..arguments import Url, choose
from .files import Lens, list_lenses, load_lens
from .limits import MAX_LOGITS, USABLE_PROMPTS

_COMPARED = 2**21
"""Logits in one comparison. Counting widens each to an integer."""
LOGIT = "logit"


@dataclass(frozen=True)
class Cells:
    """Arrays over (layer, position, …). A rank is 1 + the number of greater logits."""

    layers: list[int]
    positions: list[int]
    top_ids: np.ndarray
    top_logits: np.ndarray
    words: dict[str, np.ndarray]
    """Each word's rank: the best of its forms'."""


class Viewer:
    def __init__(self, backbone: Backbone, lens: Lens | None) -> None:
        self.backbone, self.lens, self.depth = backbone, lens, backbone.recipe.depth
        self.name = LOGIT if lens is None else lens.name or "jacobian"
        self._readout = Readout(backbone)
        if lens:
            lens.require(backbone.recipe)

    @classmethod
    def of(
        cls,
        model: Backbone | Url | None,
        store: Store | None,
        lens: Lens | Url | None,
        revision: str | None,
        dtype: str | None,
    ) -> Viewer:
        """A lens given as a string is one of the store's, if it has that name, and otherwise a file."""
        if (model is None) == (store is None) and not isinstance(model, Backbone):
            raise InputError("Give either --model, or --store to use that store's model.")
        if (revision or dtype) and (store is not None or isinstance(model, Backbone)):
            raise InputError("--revision and --dtype go with a model's name; a store fixes both.")
        if lens is not None and not isinstance(lens, Lens):
            is_name = store is not None and (lens in list_lenses(store) or not set("./") & set(os.fspath(lens)))
            lens = load_lens(lens, store=store if is_name else None)
        if isinstance(model, Backbone):
            if store is not None:
                store.recipe.require(model.recipe)
            return cls(model, lens)
        if store is not None:
            return cls(Backbone.of(store.recipe), lens)
        return cls(Backbone.named(os.fspath(model or ""), revision=revision, dtype=dtype), lens)

    def layers(self, wanted: Sequence[int] | None, available: Sequence[int] | None = None) -> list[int]:
        """Those of `available` that the lens covers. The last layer needs no lens."""
        covered = range(self.depth + 1) if self.lens is None else {*self.lens.matrices, self.depth}
        if not (layers := sorted(set(covered).intersection(covered if available is None else available))):
            raise InputError(f"The lens {self.name} covers none of the store's layers.")
        return choose("layer", wanted, layers)

    def cautions(self) -> list[str]:
        if self.lens is None:
            return []
        source, cautions = self.lens.source, []
        if source.recipe is None:
            cautions.append(f"The lens {self.name} names no model: only its width and depth could be checked.")
        if source.prompts < USABLE_PROMPTS:
            cautions.append(f"The lens {self.name} is a mean over few prompts ({source.prompts}), so it is noisy.")
        return cautions

    @torch.no_grad()
    def view(
        self,
        states: Mapping[int, Tensor],
        layers: Sequence[int],
        positions: Sequence[int],
        top: int = 1,
        forms: Mapping[str, Sequence[int]] | None = None,
    ) -> Cells:
        """`states` is (position, dim) by layer. Words without forms are left out."""
        forms = {word: ids for word, ids in (forms or {}).items() if ids}
        at_once, parts = max(1, MAX_LOGITS // self._readout.vocabulary), []
        together = max(1, at_once // len(positions))
        for group in batched(layers, together):
            normed = torch.cat([self._normed(layer, states[layer][list(positions)]) for layer in group])
            parts += [self._ranked(cells, top, list(forms.values())) for cells in normed.split(at_once)]
        shape = len(layers), len(positions)
        ids, logits, ranks = (np.concatenate(part).reshape(*shape, part[0].shape[1]) for part in zip(*parts))
        return Cells(list(layers), list(positions), ids, logits, dict(zip(forms, np.moveaxis(ranks, 2, 0))))

    def _normed(self, layer: int, states: Tensor) -> Tensor:
        """The last layer has been through the norm already."""
        states = states.to(self._readout.device, torch.float32)
        if layer < self.depth:
            states = self._readout.norm(states @ self.lens.matrices[layer].to(states).T if self.lens else states)
        if not states.isfinite().all():
            raise ModelError(f"The states of layer {layer} are not finite, so they have no ranks.")
        return states

    def _ranked(self, normed: Tensor, top: int, forms: list[Sequence[int]]) -> list[np.ndarray]:
        logits = self._readout.logits(normed)
        best = logits.topk(min(top, logits.shape[1]))
        ranks = logits.new_empty(len(logits), len(forms), dtype=torch.int32)
        rows = max(1, _COMPARED // logits.shape[1])
        for word, ids in enumerate(forms):
            own = logits[:, ids].amax(1, keepdim=True)
            for tile, bar, rank in zip(logits.split(rows), own.split(rows), ranks.split(rows)):
                rank[:, word] = 1 + (tile > bar).sum(1, dtype=torch.int32)
        return [part.cpu().numpy() for part in (best.indices, best.values, ranks)]
