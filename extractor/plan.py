"""Cut a model into stages and replicas that fit the hardware, from its config alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import joblib
import psutil
import torch
from torch import nn

from ..store.errors import InputError, PlanError
from ..store.recipe import Recipe
from .architecture import Architecture
from .engine import Setup
from .loading import TORCH_DTYPES, Span, skeleton

GB = 1e9
_USABLE = 0.92
_RUNTIME_BYTES = 1 * GB
_TEXT_TOKENS = 12
_CPU_FLOPS_PER_CORE = 5e10
_WORTH_COMPILING = 5e16


@dataclass(frozen=True)
class Hardware:
    """GPUs, or else CPU nodes. Where they differ, the figures are the smallest one's."""

    kind: str
    count: int
    memory: float
    cores: int
    """CPU cores per device."""

    @staticmethod
    def here() -> Hardware:
        cores = joblib.cpu_count(only_physical_cores=not torch.cuda.device_count())  # it heeds container limits
        if count := torch.cuda.device_count():
            memory = min(torch.cuda.get_device_properties(index).total_memory for index in range(count))
            return Hardware("cuda", count, memory, max(1, cores // count))
        return Hardware("cpu", 1, psutil.virtual_memory().total, cores)

    @property
    def default_dtype(self) -> str:
        return "bfloat16" if self.kind == "cuda" else "float32"

    def __str__(self) -> str:
        return f"{self.count} x {'GPU' if self.kind == 'cuda' else 'CPU node'} of {self.memory / GB:.0f} GB"


@dataclass(frozen=True)
class StagePlan:
    span: Span
    weights: float
    memory: float
    """Bytes: the weights, the largest batch and the runtime."""
    work: float
    """This stage's share of the matrix products."""


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    stages: list[StagePlan]
    replicas: int
    per_device: int
    """How many stages share a GPU, or a CPU node."""
    batch_tokens: int
    compiled: bool
    shard_rows: dict[str, int]

    @property
    def takes_turns(self) -> bool:
        """A replica's stages on one CPU node share its cores: the vision tower alone can be 90% of the work."""
        return self.hardware.kind == "cpu" and self.per_device >= len(self.stages)

    @property
    def threads(self) -> int:
        return max(
            1, self.hardware.cores // (self.per_device // len(self.stages) if self.takes_turns else self.per_device)
        )

    def replicas_on(self, hardware: Hardware) -> int:
        """How many replicas fit on that hardware, cut and shared as here."""
        needed = max(stage.memory for stage in self.stages) * self.per_device
        fits = hardware.kind == self.hardware.kind and needed <= hardware.memory * _USABLE
        return fits * hardware.count * self.per_device // len(self.stages)

    def setups(self, recipe: Recipe, groups: frozenset[str]) -> list[Setup]:
        kind = self.hardware.kind
        return [
            Setup(recipe, s.span, groups, kind, self.threads, self.batch_tokens, self.compiled) for s in self.stages
        ]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _image_tokens(architecture: Architecture) -> tuple[int, int]:
    """About how many slots and patches an image has."""
    config = architecture.config
    vision = getattr(config, "vision_config", None) or config
    if architecture.gemma4:
        slots = getattr(config, "vision_soft_tokens_per_image", 280)
        return slots, slots * getattr(vision, "pooling_kernel_size", 3) ** 2
    edge, patch = getattr(vision, "image_size", 448), getattr(vision, "patch_size", 14)
    patches = (edge // patch) ** 2 if isinstance(edge, int) and isinstance(patch, int) else 1024
    return getattr(config, "mm_tokens_per_image", patches // getattr(config, "scale_factor", 1) ** 2), patches


class _Costs:
    """Parameters and work of each block, and of what comes before the first."""

    def __init__(self, architecture: Architecture, deepest: int, rows: Mapping[str, int]) -> None:
        images = "images" in rows
        model: Any = skeleton(architecture, Span(0, deepest), images)
        slots, patches = _image_tokens(architecture) if images else (0, 0)
        if architecture.fast:
            self.blocks = [_size(block) for block in model.get_submodule(architecture.family.decoder).layers[:deepest]]
            tower = _size(getattr(model, architecture.family.vision[0])) if images else 0
        else:
            self.blocks, tower = [_size(model)], 0
        self.front = _size(model) - sum(self.blocks)
        self.row_flops = {"texts": 2 * sum(self.blocks) * _TEXT_TOKENS, "words": 3 * sum(self.blocks)}
        self.row_flops["images"] = 2 * (sum(self.blocks) * slots + tower * patches)
        self.flops = sum(self.row_flops[group] * count for group, count in rows.items())
        self.tower_share = 2 * tower * patches * rows.get("images", 0) / max(self.flops, 1)

    def stage(self, start: int, stop: int, value_bytes: int, working: float) -> StagePlan:
        blocks = sum(self.blocks[start:stop])
        weights = (blocks + (0 if start else self.front)) * value_bytes
        work = (1 - self.tower_share) * blocks / max(sum(self.blocks), 1) + (0 if start else self.tower_share)
        return StagePlan(Span(start, stop), weights, weights + working, work)


def _cut(costs: _Costs, count: int, value_bytes: int, working: float, capacity: float) -> Sequence[StagePlan] | None:
    """The cut into `count` stages, each within `capacity`, whose busiest stage has the least work."""
    total = len(costs.blocks)

    @cache
    def best(start: int, left: int) -> tuple[StagePlan, ...] | None:
        options = []
        for stop in range(start + 1, total - left + 2) if left > 1 else [total]:
            head = costs.stage(start, stop, value_bytes, working)
            if head.memory <= capacity and (rest := best(stop, left - 1) if left > 1 else ()) is not None:
                options.append((head, *rest))
        return min(options, key=lambda cut: sorted((stage.work for stage in cut), reverse=True), default=None)

    return best(0, count)


def make_plan(
    architecture: Architecture,
    hardware: Hardware,
    dtype: str,
    deepest: int,
    rows: Mapping[str, int],
    stages: int | None = None,
    replicas: int | None = None,
) -> Plan:
    """The fewest stages that fit, balanced by work, and as many replicas as the rest of the hardware holds."""
    most = max(deepest, 1) if architecture.fast else 1
    if stages is not None and not 1 <= stages <= most:
        reason = f"each needs one of the {deepest} blocks up to the deepest layer"
        reason = reason if architecture.fast else f"{architecture.name} models take the plain path, which is not cut"
        raise InputError(f"--stages must be from 1 to {most}: {reason}.")
    if replicas is not None and replicas < 1:
        raise InputError("--replicas must be at least 1.")
    gpu, costs = hardware.kind == "cuda", _Costs(architecture, deepest, rows)
    value_bytes, width = TORCH_DTYPES[dtype].itemsize, architecture.width
    batch_tokens = (12_288 if width >= 2048 else 32_768) if gpu else 1024
    # A block's temporaries, or the self-check's float32 copy of one block, whichever is larger.
    working = _RUNTIME_BYTES + max(batch_tokens * width * 24 * value_bytes, 4 * max(costs.blocks, default=0))
    for count in [stages] if stages else range(1, min(most, hardware.count) + 1):
        spread = max(1, hardware.count // count)
        for copies in [replicas] if replicas else [spread] if gpu else [hardware.count, spread]:
            per_device = -(-count * copies // hardware.count)
            if not gpu and per_device > count:
                per_device += -per_device % count  # a node holds whole replicas
            if cut := _cut(costs, count, value_bytes, working, hardware.memory * _USABLE / per_device):
                if not architecture.fast:
                    cut = [StagePlan(Span(0, architecture.depth), cut[0].weights, cut[0].memory, 1.0)]
                compiled = gpu and (dtype == "fp8" or costs.flops > _WORTH_COMPILING or sum(rows.values()) > 200_000)
                shard_rows = {group: 1024 if gpu else _cpu_rows(costs.row_flops[group], hardware) for group in rows}
                return Plan(hardware, list(cut), copies, per_device, batch_tokens, compiled, shard_rows)
    whole = costs.stage(0, len(costs.blocks), value_bytes, working)
    asked = f" as {replicas or 1} replica(s) of {stages or 'any number of'} stage(s)" if stages or replicas else ""
    raise PlanError(
        f"{hardware} cannot hold the model{asked}: it has {whole.weights / GB:.1f} GB of weights, and each stage "
        f"needs {working / GB:.1f} GB to work in. Add devices, or stop at a shallower layer with --layers."
    )


def _cpu_rows(row_flops: float, hardware: Hardware) -> int:
    """A power of two that takes a minute or less, within 16 and 1,024."""
    rows = int(60 * _CPU_FLOPS_PER_CORE * hardware.cores / max(row_flops, 1))
    return min(1024, max(16, 1 << max(rows, 1).bit_length() - 1))
