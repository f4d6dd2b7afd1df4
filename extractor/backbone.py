"""A whole model with its output head, for work that reads or changes the forward pass."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import transformers
from torch import Tensor, nn

from ..store.errors import InputError, ModelError
from ..store.recipe import RANDOM_WEIGHTS, Recipe
from . import checkpoint, loading
from .frontend import Frontend
from .plan import Hardware

_FINAL_NORMS = ("norm", "ln_f", "final_layer_norm", "final_layernorm")


class Backbone:
    """Frozen, and spread over this machine's GPUs by accelerate. Hold `lock` to share it between threads."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.lock = recipe, threading.RLock()
        folder = checkpoint.locate(recipe.model, recipe.revision)
        self.architecture = architecture = checkpoint.read_architecture(str(folder))
        config, hardware = architecture.config, Hardware.here()
        heads = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if architecture.reads_images:
            heads = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if type(config) not in heads or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            raise ModelError(f"This needs a model that predicts the next token, which {recipe.model} does not.")
        if recipe.weights == RANDOM_WEIGHTS:
            raise ModelError("This reads the model's output, which means nothing with random weights.")
        if recipe.dtype == "fp8":
            raise ModelError("This runs the model's own forward pass, which has no fp8: use a bfloat16 store.")
        devices = "auto" if hardware.kind == "cuda" else {"": "cpu"}
        self.model = loading.from_checkpoint(heads[type(config)], folder, recipe, devices)
        if hardware.kind == "cuda" and not all(weight.is_cuda for weight in self.model.parameters()):
            raise ModelError(f"{recipe.model} does not fit in the free memory of this machine's GPUs.")
        self.frontend = Frontend(folder, architecture, recipe)
        self.tokenizer = self.frontend.tokenizer
        base = self.model.base_model
        self.decoder = base.get_submodule(architecture.family.decoder) if architecture.fast else base.get_decoder()
        stacks = [m for m in self.decoder.children() if isinstance(m, nn.ModuleList) and len(m) == recipe.depth]
        norms = [norm for name in _FINAL_NORMS if (norm := getattr(self.decoder, name, None)) is not None]
        if not stacks or not norms:
            raise ModelError(f"Cannot find the blocks and the final norm of a {architecture.name} model.")
        self.blocks, self.norm = stacks[0], norms[0]
        self.device, self.dtype = self.model.get_input_embeddings().weight.device, self.model.dtype

    @classmethod
    def named(cls, model: str, *, revision: str | None = None, dtype: str | None = None) -> Backbone:
        """A hub model or a folder, in this machine's default dtype unless given."""
        return cls(checkpoint.model_recipe(model, revision=revision, dtype=dtype or Hardware.here().default_dtype))

    @classmethod
    def of(cls, stored: Recipe) -> Backbone:
        """A store's model. Raises `MismatchError` if its files have changed."""
        return cls(checkpoint.inherit(stored))

    def logits(self, normed: Tensor) -> Tensor:
        """(..., dim) states that have been through the final norm, to logits as the model computes them, as float32."""
        head = self.model.get_output_embeddings()
        return self.after_head(head(normed.to(head.weight)).float())

    def after_head(self, logits: Tensor) -> Tensor:
        """Cohere's and Granite's scale, and Gemma's soft cap. Overwrites `logits`."""
        text = self.architecture.text
        if (scale := (getattr(text, "logit_scale", 1) or 1) / getattr(text, "logits_scaling", 1)) != 1:
            logits.mul_(scale)
        cap = getattr(text, "final_logit_softcapping", None)
        return logits.div_(cap).tanh_() * cap if cap else logits

    @contextmanager
    def editing(self, layer: int, edit: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        """Inside, `edit` sees that layer's (row, token, dim) states in each forward pass, and may replace them."""
        if not 0 <= layer <= self.recipe.depth:
            raise InputError(f"Layers run from 0 to {self.recipe.depth}.")

        def before(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
            return None if (edited := edit(arguments[0])) is None else (edited, *arguments[1:])

        if layer < self.recipe.depth:
            handle = self.blocks[layer].register_forward_pre_hook(before)
        else:
            handle = self.norm.register_forward_hook(lambda _module, _arguments, output: edit(output))
        with handle:
            yield
