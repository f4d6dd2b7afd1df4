"""Before any row is computed, each stage shows that the fast path equals transformers' own, block by block.

Rounding differences grow with depth, so every block gets the same input both ways, and both are judged against
that block in float32.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..store.errors import ModelError
from .frontend import Frontend
from .loading import Absent
from .packing import Batch, image_batches, text_batches
from .plain import PlainStage
from .pooling import upload
from .stage import Stage

_TEXTS = [
    "Rain",
    "A red kite hangs over the beach.",
    "A red kite falls into the sea, and the two children who flew it run down to the water to look for it.",
    "Seven boats",
]
# How many times the plain forward's own error is allowed. FP8 keeps 3 mantissa bits to bfloat16's 7.
_ALLOWANCE = {"float32": 3, "bfloat16": 3, "fp8": 48}
_FLOOR = 3e-4


@dataclass(frozen=True)
class Trial:
    batch: Batch
    pixels: dict[str, np.ndarray] = field(default_factory=dict)
    """An image as the plain forward takes it, padding included."""


@dataclass(frozen=True)
class BlockError:
    """Relative errors against float32 on the same input. Layer 0 is the vision tower."""

    collection: str
    layer: int
    error: float
    plain_error: float


def trials(frontend: Frontend, groups: set[str]) -> list[Trial]:
    found = []
    if groups - {"images"}:
        items = enumerate(frontend.texts(_TEXTS))
        found += [Trial(batch) for batch in text_batches(items, 4096, share=frontend.architecture.fast)]
    if "images" in groups and frontend.architecture.fast:
        patches = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
        picture = Image.fromarray(patches).resize((320, 240))
        item = frontend.image(picture)
        pixels = frontend.pixels(picture) if frontend.architecture.gemma4 else item.arrays
        found += [Trial(batch, pixels) for batch in image_batches([(0, item)], 1)]
    return found


@contextmanager
def _in_float32(*modules: nn.Module) -> Iterator[None]:
    tensors = [t for m in modules for t in (*m.parameters(), *m.buffers()) if t.dtype == torch.bfloat16]
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, original in zip(tensors, originals):
            tensor.data = original


def _error(found: Tensor, exact: Tensor) -> float:
    """The mean over tokens, so that one huge token such as BOS cannot hide the rest."""
    return float(((found.float() - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-20)).mean())


def _own_arguments(stage: Stage, tokens: np.ndarray, images: bool) -> list[dict[str, Any]]:
    """The mask and rotary tables that transformers gives each block for one item alone."""
    inputs = {"input_ids": upload(tokens[None], stage.device)}
    if images and (name := stage.architecture.family.type_ids):
        inputs[name] = (inputs["input_ids"] == stage.architecture.image_token).long()
    blocks, recorders = stage.decoder.layers, [Absent() for _ in stage.decoder.layers]
    stage.decoder.layers = nn.ModuleList(recorders)
    try:
        stage.model(**inputs, use_cache=False)
    finally:
        stage.decoder.layers = blocks
    return [{name: r.received[name] for name in ("attention_mask", "position_embeddings")} for r in recorders]


def _as(dtype: torch.dtype, values: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values)


class _Rehearsal:
    """One trial's inputs to each block and its plain outputs, recorded before the stage is accelerated."""

    def __init__(self, stage: Stage, trial: Trial) -> None:
        self.stage, self.batch = stage, trial.batch
        self.paths = [upload(path, stage.device) for path in self.batch.paths]
        self.inputs: dict[int, tuple[Tensor, dict[str, Any]]] = {}
        self.expected: dict[int, tuple[Tensor, Tensor]] = {}
        if self.batch.pictures:
            self.expected[0] = self._both(
                lambda dtype: stage.image_features(trial.pixels),
                *(getattr(stage.model, name) for name in stage.architecture.family.vision),
            )
        tokens = self.batch.tokens.ravel()
        self.own = [_own_arguments(stage, tokens[path], self.batch.images) for path in self.batch.paths]
        flow = stage.enter(self.batch, self.expected[0][0] if self.batch.pictures else None)
        for index in range(stage.span.start, stage.span.stop):
            block, arguments = stage.decoder.layers[index], stage.arguments(index, flow)
            self.inputs[index] = (flow.hidden, _as(stage.dtype, arguments))
            self.expected[index + 1] = self._both(partial(self._alone, index), block)
            flow.hidden = stage.run_block(block, flow.hidden, arguments)
        self.onward = replace(trial, batch=stage.leave(self.batch, flow), pixels={})

    def errors(self) -> Iterator[BlockError]:
        stage = self.stage
        for layer, (plain, exact) in self.expected.items():
            if layer:
                output = stage.run_block(stage.decoder.layers[layer - 1], *self.inputs[layer - 1])
                found = output[0, torch.cat(self.paths)]
            else:
                found = stage.image_features(self.batch.pictures[0])
            collection = "images" if self.batch.images else "texts"
            yield BlockError(collection, layer, _error(found, exact), _error(plain, exact))

    def _both(self, forward: Any, *modules: nn.Module) -> tuple[Tensor, Tensor]:
        plain = forward(self.stage.dtype)
        if self.stage.dtype == torch.float32:
            return plain, plain
        with _in_float32(*modules):
            return plain, forward(torch.float32)

    def _alone(self, index: int, dtype: torch.dtype) -> Tensor:
        hidden, arguments = self.inputs[index]
        carried = {name: value for name, value in arguments.items() if name not in self.own[0][index]}
        outputs = []
        for path, own in zip(self.paths, self.own):
            mine, rest = tree_map_only(Tensor, partial(torch.index_select, dim=-2, index=path), (hidden, carried))
            outputs.append(self.stage.decoder.layers[index](mine.to(dtype), **_as(dtype, rest | own[index]))[0])
        return torch.cat(outputs)


@torch.no_grad()
def check_fast(stage: Stage, given: list[Trial], dtype: str, compiled: bool) -> tuple[list[BlockError], list[Trial]]:
    """Accelerate the stage and check it. Returns its errors and the trials for the next stage."""
    rehearsals = [_Rehearsal(stage, trial) for trial in given]
    stage.accelerate(fp8=dtype == "fp8", compiled=compiled)
    errors = [error for rehearsal in rehearsals for error in rehearsal.errors()]
    for found in errors:
        _require(found.error, _FLOOR + _ALLOWANCE[dtype] * found.plain_error, found.layer, found.collection)
    return errors, [rehearsal.onward for rehearsal in rehearsals]


@torch.no_grad()
def check_plain(stage: PlainStage, given: list[Trial]) -> list[BlockError]:
    """Padded against alone. These blocks cannot be fed singly, so the whole model is checked in float32."""
    errors = []
    with _in_float32(stage.model):
        for batch in (trial.batch for trial in given):
            alone = [stage.hidden_states({"input_ids": batch.tokens.ravel()[path][None]}) for path in batch.paths]
            ends = batch.bags[batch.bag_starts[len(batch.paths) :]] % batch.tokens.shape[1]
            for layer, padded in stage.run(batch, range(1, stage.architecture.depth + 1))[0].wait().items():
                exact = torch.stack([states[layer][0, end] for states, end in zip(alone, ends)]).cpu()
                errors.append(BlockError("texts", layer, _error(torch.from_numpy(padded[1]), exact), 0.0))
                _require(errors[-1].error, _FLOOR, layer, "texts")
    return errors


def _require(error: float, allowed: float, layer: int, collection: str) -> None:
    if not error <= allowed:
        raise ModelError(
            f"The self-check failed at layer {layer} on {collection}: batched rows differ from rows run alone by "
            f"{error:.2g}, where {allowed:.2g} is allowed. Nothing was computed. Suspect the weights, the device, or "
            "this version of transformers."
        )
