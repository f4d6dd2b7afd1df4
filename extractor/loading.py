"""Load only one stage's tensors, through transformers' own loader."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..store.errors import ModelError
from ..store.recipe import RANDOM_WEIGHTS, Recipe
from .architecture import Architecture
from .building import building
from .checkpoint import reading

TORCH_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "fp8": torch.bfloat16}


@dataclass(frozen=True)
class Span:
    """A stage runs blocks `start` to `stop - 1`, which give layers `start + 1` to `stop`. The first also gives 0."""

    start: int
    stop: int

    @property
    def layers(self) -> range:
        return range(self.start + 1 if self.start else 0, self.stop + 1)


class Absent(nn.Module):
    """Stands for a module that another stage holds, so that transformers' forward can still be walked through."""

    def __init__(self, width: int | None = None) -> None:
        super().__init__()
        self.width = width
        self.received: dict[str, Any] = {}

    def forward(self, values: torch.Tensor, *_: Any, **keywords: Any) -> torch.Tensor:
        self.received = keywords
        if self.width is None:
            return values
        # After a lookup, Gemma 4 reads the padding token's row of `weight`.
        self.weight = torch.zeros((), device=values.device).expand(2**31, self.width)
        return torch.zeros(*values.shape[:2], self.width, device=values.device)


def prune(model: Any, architecture: Architecture, span: Span, images: bool) -> None:
    family = architecture.family
    decoder = model.get_submodule(family.decoder)
    for index in range(architecture.depth):
        if not span.start <= index < span.stop:
            decoder.layers[index] = Absent()
    if span.stop < architecture.depth:
        decoder.norm = Absent()
    if span.start:
        for name, module in list(decoder.named_children()):
            if isinstance(module, nn.Embedding | nn.Linear):
                setattr(decoder, name, Absent(module.weight.shape[1 if isinstance(module, nn.Embedding) else 0]))
            elif name == "per_layer_projection_norm":
                setattr(decoder, name, Absent())
    if family.decoder:
        kept = {family.decoder, *(family.vision if images and not span.start else ())}
        for name in [name for name, _ in model.named_children() if name not in kept]:
            setattr(model, name, None)


def _model_class(architecture: Architecture, span: Span, images: bool) -> Any:
    """The base model, without an LM head. On the fast path, a subclass that lacks the other stages' modules."""
    base = transformers.MODEL_MAPPING[type(architecture.config)]
    base = base[0] if isinstance(base, tuple) else base
    if not architecture.fast:
        return base

    def build(self: Any, config: Any) -> None:
        base.__init__(self, config)
        prune(self, architecture, span, images)

    # transformers finds a checkpoint's key renamings by the class's name and module.
    return type(base.__name__, (base,), {"__init__": build, "__module__": base.__module__})


def skeleton(architecture: Architecture, span: Span, images: bool) -> nn.Module:
    """The stage's modules with shapes but no memory."""
    with building(), reading(architecture.name), torch.device("meta"):
        return _model_class(architecture, span, images)(architecture.config)


def load(folder: Path, architecture: Architecture, span: Span, images: bool, recipe: Recipe, device: str) -> Any:
    model_class = _model_class(architecture, span, images)
    if recipe.weights != RANDOM_WEIGHTS:
        return from_checkpoint(model_class, folder, recipe, {"": device})
    with building(), _quiet(), reading(recipe.model), torch.random.fork_rng([]):
        dtype = TORCH_DTYPES[recipe.dtype]
        model = model_class.from_pretrained(None, config=architecture.config, state_dict={}, dtype=dtype)
        _initialise(model.eval().requires_grad_(False), "", model)
    return model.to(device)


def _initialise(module: Any, name: str, owner: Any) -> None:
    """The architecture's own initialisation, seeded by each module's name so that the cut into stages has no say."""
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for child_name, child in module.named_children():
        _initialise(child, f"{name}.{child_name}", owner)
    torch.default_generator.manual_seed(zlib.crc32(name.encode()))
    owner._init_weights(module)


@contextmanager
def _quiet() -> Iterator[None]:
    """Or every other stage's tensor is reported as unexpected."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def from_checkpoint(model_class: Any, folder: Path, recipe: Recipe, device_map: Any) -> Any:
    """Raises `ModelError` if the checkpoint leaves any of the class's tensors unfilled."""
    with building(), _quiet(), reading(str(folder)):
        model, report = model_class.from_pretrained(
            folder,
            dtype=TORCH_DTYPES[recipe.dtype],
            device_map=device_map,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    unfilled = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    # An encoder's pooler comes after the last layer, and many checkpoints leave it out.
    if names := sorted(name for name in unfilled if not name.startswith("pooler.")):
        raise ModelError(
            f"The checkpoint in {folder} lacks {len(names)} of the model's tensors, or has them in another shape: "
            + ", ".join(names[:8])
        )
    return model.eval().requires_grad_(False)
