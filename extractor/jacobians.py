"""The mean Jacobian of the last block's output with respect to each layer, for one prompt."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from .backbone import Backbone
from .engine import _keep_freed_memory
from .gradients import ATTENTION, accelerate
from .linears import suits_onednn
from .transcripts import cache_of

_PASS_TOKENS = {"cpu": 3072, "cuda": 8192}


class Jacobians:
    """Takes the backbone for its own: the model's modules are changed in place.

    A prompt goes forward once. Each backward pass then shares those activations between many rows of the Jacobian.
    """

    def __init__(self, backbone: Backbone, layers: Sequence[int]) -> None:
        self.backbone, self.layers = backbone, list(layers)
        _keep_freed_memory()
        known = backbone.architecture.fast
        if onednn := suits_onednn(backbone.model.get_output_embeddings().weight):
            accelerate(backbone.blocks, known=known)
        # The gradients of torch's fused attention kernels have no batching rule.
        backbone.decoder.set_attn_implementation(ATTENTION if onednn and known else "eager")

    def __call__(self, tokens: Sequence[int], skip: int) -> Tensor:
        """(layer, dim out, dim in) float32, on the CPU.

        With V the positions from `skip` to the last but one: the mean over p in V of the sum over q in V of
        d last[q] / d layer[p], where `last` is the last block's output before the final norm.
        """
        total, shifts = self._forward(tokens, skip)
        width, positions = len(total), len(tokens) - 1 - skip
        backward = torch.func.vmap(partial(torch.autograd.grad, total, shifts, retain_graph=True))
        cores = torch.get_num_threads()
        threads = cores if total.is_cpu else 1
        passes = threads * math.ceil(width * positions / _PASS_TOKENS[total.device.type] / threads)
        directions = torch.eye(width).to(total).tensor_split(min(passes, width))
        # A pass on each core is faster than all cores on each pass, most of whose steps are small.
        try:
            with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                rows = list(pool.map(lambda some: torch.stack(backward(some)).cpu(), directions))
        finally:
            torch.set_num_threads(cores)
        return torch.cat(rows, 1).div_(positions)

    def _forward(self, tokens: Sequence[int], skip: int) -> tuple[Tensor, list[Tensor]]:
        """The sum of `last` over V, and for each layer a zero that was added to it throughout V.

        Attention is causal, so no gradient in V passes through a position outside it: those stay out of the graph.
        """
        backbone = self.backbone
        ids = torch.tensor([tokens[:-1]], device=backbone.device)
        with torch.no_grad():
            cache = cache_of(backbone.decoder(input_ids=ids[:, :skip], use_cache=True)) if skip else {}
        zero = torch.zeros(backbone.recipe.width, dtype=torch.float32, device=backbone.device)
        shifts = [zero.clone().requires_grad_() for _ in self.layers]
        last: list[Tensor] = []
        with ExitStack() as hooks, torch.enable_grad():
            for layer, shift in zip(self.layers, shifts):
                hooks.enter_context(backbone.editing(layer, partial(_shifted, shift)))
            hooks.enter_context(backbone.norm.register_forward_pre_hook(lambda _, given: last.append(given[0])))
            backbone.decoder(input_ids=ids[:, skip:], use_cache=bool(skip), **cache)
            return last[0][0].sum(0), shifts


def _shifted(shift: Tensor, states: Tensor) -> Tensor:
    return states + shift.to(states)
