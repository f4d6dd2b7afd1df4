"""A whole model through its own padded forward, for architectures that the fast path does not know."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..store.errors import ModelError
from .architecture import Architecture
from .packing import Batch
from .pooling import Pooled, upload


class PlainStage:
    def __init__(self, model: Any, architecture: Architecture) -> None:
        self.model = model.get_encoder() if architecture.config.is_encoder_decoder else model
        self.architecture, self.device, self.dtype = architecture, model.device, model.dtype

    @torch.no_grad()
    def run(self, batch: Batch, layers: Collection[int], *, hand_on: bool = False) -> tuple[Pooled, None]:
        """Each row of `batch` holds one sequence, from its start: padding on the right leaves positions unchanged."""
        pooled = Pooled(batch, self.device)
        if not batch.images:
            mask = (np.arange(batch.tokens.shape[1]) <= batch.positions.max(1)[:, None]).astype(np.int64)
            states = self.hidden_states({"input_ids": batch.tokens, "attention_mask": mask})
            for layer in layers:
                pooled.add(layer, states[layer])
            return pooled, None
        # How processors batch images differs by model, so each goes alone.
        means = []
        for tokens, length, arrays in zip(batch.tokens, map(len, batch.paths), batch.pictures):
            states = self.hidden_states(arrays | ({"input_ids": tokens[None, :length]} if length else {}))
            slots = np.flatnonzero(tokens[:length] == self.architecture.image_token).tolist() if length else slice(None)
            means.append({layer: states[layer][0, slots].float().mean(0) for layer in layers})
        for layer in layers:
            pooled.take(layer, torch.stack([mean[layer] for mean in means]))
        return pooled, None

    def hidden_states(self, arrays: dict[str, np.ndarray]) -> tuple[Tensor, ...]:
        inputs = {name: upload(array, self.device) for name, array in arrays.items()}
        inputs = {name: value.to(self.dtype) if value.is_floating_point() else value for name, value in inputs.items()}
        no_cache = {"use_cache": False} if hasattr(self.architecture.text, "use_cache") else {}
        states = getattr(self.model(**inputs, output_hidden_states=True, **no_cache), "hidden_states", None) or ()
        depth, width = self.architecture.depth, self.architecture.width
        if len(states) != depth + 1 or any(state.ndim != 3 or state.shape[2] != width for state in states):
            raise ModelError(f"A {self.architecture.name} model does not give {depth + 1} states of width {width}.")
        return states
