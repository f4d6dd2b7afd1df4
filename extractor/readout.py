"""A backbone's states at every position, and its way from a state to logits."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from .backbone import Backbone
from .linears import product, suits_onednn

_SLICE = 8192
"""Rows of the head that are made float32 at a time."""


@torch.no_grad()
def states_of(backbone: Backbone, tokens: Sequence[int], layers: Collection[int]) -> dict[int, Tensor]:
    """(position, dim) by layer, from one forward pass that makes no logits."""
    states: dict[int, Tensor] = {}

    def keep(layer: int, values: Tensor) -> None:
        states[layer] = values[0].clone()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(backbone.editing(layer, partial(keep, layer)))
        backbone.decoder(input_ids=torch.tensor([tokens], device=backbone.device), use_cache=False)
    return states


class Readout:
    """In float32 whatever the model's dtype: in bfloat16 so many logits tie that ranks come out too good."""

    def __init__(self, backbone: Backbone) -> None:
        self._norm, self._head = backbone.norm, backbone.model.get_output_embeddings()
        self._norm_weights = {name: weight.float() for name, weight in self._norm.named_parameters()}
        self._after_head = backbone.after_head
        self._product = product if suits_onednn(self._head.weight) else nn.functional.linear
        self.vocabulary, self.device = len(self._head.weight), self._head.weight.device

    def norm(self, states: Tensor) -> Tensor:
        return torch.func.functional_call(self._norm, self._norm_weights, states.float()).to(self.device)

    def logits(self, normed: Tensor) -> Tensor:
        """(cell, dim) to (cell, vocabulary)."""
        logits = normed.new_empty(len(normed), self.vocabulary)
        for part, weights in zip(logits.split(_SLICE, 1), self._head.weight.split(_SLICE)):
            part.copy_(self._product(normed, weights.float()))
        if self._head.bias is not None:
            logits += self._head.bias
        return self._after_head(logits)
