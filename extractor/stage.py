"""A run of blocks on one device: the fast path."""

import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import attention
from .architecture import SLIDING, Architecture
from .blocks import FlatVisionBlock, Runner, run_compiled, run_eager
from .linears import replace_linears
from .loading import Span
from .packing import Batch
from .pooling import Pooled, upload

_TOWER_IMAGES = {"cuda": 16, "cpu": 1}
"""Images in the tower at once. On a CPU, more would spill out of its cache."""


@dataclass
class Flow:
    """A batch between two blocks, flattened to (1, token, ...)."""

    hidden: Tensor
    per_layer: Tensor | None
    """Small Gemma 4 models: an extra input for each block from this stage's first on, (block, 1, token, dim)."""
    shared_kv: dict[str, tuple[Tensor, Tensor]]
    by_kind: dict[str, dict[str, Any]]
    """The mask and rotary tables for each kind of block."""


class Stage:
    def __init__(self, model: Any, architecture: Architecture, span: Span, pixel_scale: float = 1 / 255) -> None:
        self.model, self.architecture, self.span, self.pixel_scale = model, architecture, span, pixel_scale
        self.decoder = model.get_submodule(architecture.family.decoder)
        weight = next(self.decoder.parameters())
        self.device, self.dtype = weight.device, weight.dtype
        self.run_block: Runner = run_eager
        self._typed_rotary = "layer_type" in inspect.signature(self.decoder.rotary_emb.forward).parameters
        attention.install(model)

    def accelerate(self, *, fp8: bool, compiled: bool) -> None:
        """Swap in the fast matrix products, and compile the blocks if asked."""
        self.run_block = run_compiled if compiled else run_eager
        swap = partial(replace_linears, fp8=fp8, packed=not compiled)
        for block in self.decoder.layers:
            swap(block)
        vision = self.architecture.family.vision
        if vision and (tower := getattr(self.model, vision[0])) is not None:
            blocks = tower.encoder.layers
            for index, block in enumerate(blocks):
                swap(block)
                blocks[index] = FlatVisionBlock(block, self.run_block)

    @torch.no_grad()
    def run(self, batch: Batch, layers: Collection[int], *, hand_on: bool) -> tuple[Pooled, Batch | None]:
        """The pooled states of those of `layers` that this stage gives, and the batch for the next stage."""
        pooled, flow = Pooled(batch, self.device), self.enter(batch)
        pooled.add(self.span.start, flow.hidden, keep=self.span.start == 0 and 0 in layers)
        for index in range(self.span.start, self.span.stop if hand_on else min(self.span.stop, max(layers))):
            flow.hidden = self.run_block(self.decoder.layers[index], flow.hidden, self.arguments(index, flow))
            if index + 1 in layers:
                last = index + 1 == self.architecture.depth
                pooled.add(index + 1, self.decoder.norm(flow.hidden) if last else flow.hidden)
        return pooled, self.leave(batch, flow) if hand_on else None

    def enter(self, batch: Batch, features: Tensor | None = None) -> Flow:
        """`features` are the tower's output for the batch's pictures, if the caller has it already."""
        tokens, positions, sees = (upload(array, self.device) for array in (batch.tokens, batch.positions, batch.sees))
        slots = (
            (tokens == self.architecture.image_token) if batch.images else torch.zeros_like(tokens, dtype=torch.bool)
        )
        if self.span.start:
            carry = tree_map_only(np.ndarray, lambda array: upload(array, self.device).view(self.dtype), batch.carry)
            flow = Flow(**carry, by_kind={})
        else:
            flow = self._embed(batch, tokens, slots, features)
        flat_positions = positions.view(1, -1)
        for kind in set(self.architecture.kinds[self.span.start : self.span.stop]):
            rotary = self.decoder.rotary_emb(flow.hidden, flat_positions, *([kind] if self._typed_rotary else []))
            flow.by_kind[kind] = {
                "attention_mask": self._mask(kind, sees, positions, slots),
                "position_embeddings": rotary,
            }
        return flow

    def arguments(self, index: int, flow: Flow) -> dict[str, Any]:
        arguments = dict(flow.by_kind[self.architecture.kinds[index]])
        if self.architecture.gemma4:
            # Every Gemma 4 keeps its last blocks' keys and values, even if no later block would use them.
            arguments["shared_kv_states"] = flow.shared_kv if self.architecture.text.num_kv_shared_layers else {}
            arguments["per_layer_input"] = None if flow.per_layer is None else flow.per_layer[index - self.span.start]
        return arguments

    def leave(self, batch: Batch, flow: Flow) -> Batch:
        """NumPy has no bfloat16, so tensors travel as integers of the same size."""
        per_layer = None if flow.per_layer is None else flow.per_layer[self.span.stop - self.span.start :]
        carry = {"hidden": flow.hidden, "per_layer": per_layer, "shared_kv": flow.shared_kv}
        integers = torch.int32 if self.dtype == torch.float32 else torch.int16
        carry = tree_map_only(Tensor, lambda tensor: tensor.contiguous().view(integers).cpu().numpy(), carry)
        return replace(batch, pictures=[], carry=carry)

    def image_features(self, arrays: dict[str, np.ndarray]) -> Tensor:
        """(slot, dim) for images of one shape."""
        inputs = {name: upload(array, self.device) for name, array in arrays.items()}
        if inputs["pixel_values"].dtype == torch.uint8:
            inputs["pixel_values"] = inputs["pixel_values"].float() * self.pixel_scale
        features = self.model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat([part.flatten(0, -2) for part in features])

    def _embed(self, batch: Batch, tokens: Tensor, slots: Tensor, features: Tensor | None) -> Flow:
        # A slot's id may lie outside the vocabulary. Gemma 4 looks up its per-layer inputs as padding.
        tokens = tokens.masked_fill(slots, self.architecture.text.pad_token_id if self.architecture.gemma4 else 0)
        hidden = self.decoder.embed_tokens(tokens.view(1, -1))
        if batch.pictures and features is None:
            groups = _like_shapes(batch.pictures, _TOWER_IMAGES[self.device.type])
            features = torch.cat([self.image_features(arrays) for arrays in groups])
        if features is not None:
            hidden[0, upload(batch.bags, self.device)] = features.to(self.dtype)
        per_layer = None
        if getattr(self.decoder, "hidden_size_per_layer_input", 0):
            looked_up = self.decoder.get_per_layer_inputs(tokens.view(1, -1), None)
            per_layer = self.decoder.project_per_layer_inputs(hidden, looked_up).movedim(2, 0).contiguous()
        return Flow(hidden, per_layer, {}, {})

    def _mask(self, kind: str, sees: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        if kind in self.architecture.image_attention:
            image = (~slots).cumsum(1)  # constant along each unbroken run of slots
            sees = sees | (slots[:, :, None] & slots[:, None] & (image[:, :, None] == image[:, None]))
        if kind == SLIDING and (window := self.architecture.window) and window < sees.shape[1]:
            sees = sees & (positions[:, :, None] - window < positions[:, None])
        return torch.zeros_like(sees, dtype=self.dtype).masked_fill_(~sees, -torch.inf).flatten(0, 1).detach()


def _like_shapes(pictures: list[dict[str, np.ndarray]], most: int) -> Iterator[dict[str, np.ndarray]]:
    for _, run in groupby(pictures, key=lambda arrays: arrays["pixel_values"].shape):
        same = list(run)
        count = -(-len(same) // -(-len(same) // most))
        for part in batched(same, count):
            yield {name: np.concatenate([arrays[name] for arrays in part]) for name in same[0]}
