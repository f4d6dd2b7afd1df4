"""The main job: an input's states into a store."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from ..store import manifest
from ..store.errors import InputError
from ..store.layers import parse_layers
from ..store.objects import connect
from ..store.recipe import Recipe
from ..store.summary import StoreInfo, info
from ..store.writer import open_writer
from .cluster import cluster_given, ray_session
from .inputs import Dataset, Options, locate_images, read_input
from .registration import register

if TYPE_CHECKING:
    from .architecture import Architecture
    from .dispatch import Progress
    from .plan import Hardware, Plan
    from .selfcheck import BlockError

_LIBRARIES = ("layertap", "torch", "transformers", "pillow", "tensorstore")
_BYTES_PER_VALUE = {"float32": 3.6, "bfloat16": 2.0, "fp8": 2.0}
_THUMBNAIL_BYTES = 5000


@dataclass(frozen=True)
class Settings(Options):
    """The keywords of `extract`: the command's options. A recipe's part that is left out is the store's."""

    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    image_options: Mapping[str, Any] = field(default_factory=dict)
    layers: str | Iterable[int] | None = None
    stages: int | None = None
    replicas: int | None = None
    shard_rows: int | None = None
    thumbnails: bool = True


@dataclass(frozen=True)
class Extraction(StoreInfo):
    computed: dict[str, int]
    """Rows that this run computed, by collection."""
    seconds: float
    """From the end of the self-check."""
    stages: int
    replicas: int
    restarts: int
    self_check: Sequence["BlockError"]
    notes: list[str]


@dataclass(frozen=True)
class DryRun:
    model: str
    dtype: str
    hardware: str
    layers: list[int]
    inputs: dict[str, int]
    stages: int
    replicas: int
    rows: list[dict[str, Any]]
    """Per stage: `first_layer`, `last_layer`, `weights_gb`, `memory_gb` and its share of the `work`."""
    store_bytes: int
    notes: list[str]


class _Job:
    """What the input, the store and the model's config settle between them, before any weights are touched."""

    def __init__(self, source: str | os.PathLike[str], store: Any, settings: Settings, *, dry: bool) -> None:
        self.settings = settings
        self.dataset: Dataset = read_input(source, settings)
        self.stored = manifest.load(connect(store)) if store else None
        recipe = self.stored.recipe if self.stored else None
        if not (model := settings.model or (recipe and recipe.weights and recipe.model)):
            raise InputError("Name a model with --model.")
        self.model = model
        from . import checkpoint  # after the input, so that a malformed one fails at once

        revision = settings.revision or (recipe.revision if recipe and recipe.model == model else None)
        self.architecture: Architecture = checkpoint.read_architecture(model, revision)
        self.dtype = (settings.dtype and checkpoint.require_dtype(settings.dtype)) or (recipe and recipe.dtype)
        self._keep_readable()
        if not dry:
            locate_images(self.dataset, source, settings.images)
        kept = self.stored.layers if self.stored else []
        asked = settings.layers if settings.layers is not None else kept or "all"
        self.layers = sorted({*kept, *parse_layers(asked, self.architecture.depth)})

    def _keep_readable(self) -> None:
        for name, readable in (("images", self.architecture.reads_images), ("texts", self.architecture.reads_texts)):
            if not readable and name in self.dataset.groups:
                if len(self.dataset.groups) == 1:
                    raise InputError(f"The input has only {name}, which {self.model} does not read.")
                self.dataset = self.dataset.without(name)
                self.dataset.notes.append(f"The input's {name} were left out: {self.model} does not read {name}.")

    def plan(self, hardware: "Hardware", rows: Mapping[str, int], deepest: int) -> "Plan":
        from .plan import make_plan

        self.dtype = self.dtype or hardware.default_dtype
        settings = self.settings
        # A rerun may need fewer blocks than the command that it repeats has stages.
        deepest = max(deepest, min(settings.stages or 0, self.layers[-1]))
        return make_plan(self.architecture, hardware, self.dtype, deepest, rows, settings.stages, settings.replicas)

    def recipe(self) -> Recipe:
        from . import checkpoint

        given = self.settings
        parts: dict[str, Any] = {"revision": given.revision, "prompt": given.prompt, "max_tokens": given.max_tokens}
        parts |= {"dtype": self.dtype, "image": given.image_options}
        if self.stored:
            return checkpoint.inherit(self.stored.recipe, self.model, **parts)
        return checkpoint.model_recipe(self.model, **parts)


def _hardware(stack: ExitStack) -> "Hardware":
    from .plan import Hardware

    if not cluster_given():
        return Hardware.here()
    from .actors import survey

    stack.enter_context(ray_session())
    return survey()


def extract(
    source: str | os.PathLike[str], store: str | os.PathLike[str], *, progress: "Progress | None" = None, **options: Any
) -> Extraction:
    """Compute whatever the store lacks: the input's new rows, rows that failed or were cut off, and new layers.

    `options` are the fields of `Settings`. Failed rows are listed in the result; they do not raise.
    """
    settings = Settings(**options)
    job = _Job(source, store, settings, dry=False)
    from .dispatch import Dispatcher
    from .work import find_work

    with ExitStack() as stack:
        hardware, groups = _hardware(stack), job.dataset.groups
        plan = job.plan(hardware, {name: len(rows) for name, rows in groups.items()}, job.layers[-1])
        recipe = job.recipe()
        writer = stack.enter_context(open_writer(store, recipe))
        if settings.shard_rows is not None:
            writer.require_shard_rows(settings.shard_rows)
        sizes = dict.fromkeys(groups, settings.shard_rows) if settings.shard_rows is not None else plan.shard_rows
        places = {name: register(writer, name, rows, sizes[name]) for name, rows in groups.items()}
        notes = job.dataset.notes + [f"Repaired {key}." for key in writer.repaired]
        job.dataset, groups = Dataset(), {}  # the writer has it all now
        writer.add_layers(job.layers)
        writer.note_libraries({name: version(name) for name in _LIBRARIES})
        scope = places if settings.limit or settings.only else dict.fromkeys(writer.tables)
        work = [block for name, among in scope.items() for block in find_work(writer, name, among)]
        run = Dispatcher(writer, work, settings.thumbnails, progress)
        if work:
            plan = job.plan(hardware, run.totals, max(max(block.layers) for block in work))
            plan = replace(plan, replicas=min(plan.replicas, len(work)))
            run.run(_builder(plan, recipe, frozenset(run.totals), stack), plan.replicas)
        writer.commit()
        seconds = time.monotonic() - run.began if run.began else 0.0
    return Extraction(
        **vars(info(store)), computed=dict(run.computed), seconds=seconds, stages=len(plan.stages),
        replicas=plan.replicas, restarts=run.restarts, self_check=run.self_check, notes=notes,
    )  # fmt: skip


def _builder(plan: "Plan", recipe: Recipe, groups: frozenset[str], stack: ExitStack) -> Any:
    """One stage of one replica runs in this process, unless the user has named a cluster."""
    setups = plan.setups(recipe, groups)
    if len(setups) == plan.replicas == 1 and not cluster_given():
        from .replica import LocalReplica

        return lambda: LocalReplica(setups)
    stack.enter_context(ray_session())
    from .actors import RayReplica

    return lambda: RayReplica(plan, setups)


def plan_extraction(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str] | None = None,
    *,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    **options: Any,
) -> DryRun:
    """What `extract` would do, on this hardware or on `gpus` cards of `gpu_memory` GB. Fetches only the config."""
    if (gpus, gpu_memory) != (None, None) and not (gpus and gpu_memory and gpus > 0 and gpu_memory > 0):
        raise InputError("Describe a cluster with both --gpus and --gpu-memory, each above zero.")
    settings = Settings(**options)
    job = _Job(source, store, settings, dry=True)
    from .plan import GB, Hardware

    with ExitStack() as stack:
        hardware = Hardware("cuda", gpus, gpu_memory * GB, 8) if gpus and gpu_memory else _hardware(stack)
    counts = {name: len(rows) for name, rows in job.dataset.groups.items()}
    plan, dtype = job.plan(hardware, counts, job.layers[-1]), str(job.dtype)
    vectors = len(job.layers) * sum(count * len(manifest.POOLINGS[name]) for name, count in counts.items())
    size = vectors * job.architecture.width * _BYTES_PER_VALUE[dtype]
    size += settings.thumbnails * counts.get("images", 0) * _THUMBNAIL_BYTES
    rows = [
        {"stage": index, "first_layer": stage.span.layers[0], "last_layer": stage.span.stop}
        | {"weights_gb": stage.weights / GB, "memory_gb": stage.memory / GB, "work": stage.work}
        for index, stage in enumerate(plan.stages)
    ]
    return DryRun(
        job.model,
        dtype,
        str(hardware),
        job.layers,
        counts,
        len(rows),
        plan.replicas,
        rows,
        int(size),
        job.dataset.notes,
    )
