"""The main job: an input's states into a store."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from ..store import manifest
from ..store.errors import InputError, PlanError
from ..store.layers import parse_layers
from ..store.objects import connect
from ..store.recipe import Recipe
from ..store.summary import StoreInfo, info
from ..store.writer import open_writer
from .cluster import cluster_given, ray_session
from .inputs import Dataset, Options, find_parts, join, locate_images, read_input
from .intake import Intake, read_part

if TYPE_CHECKING:
    from .architecture import Architecture
    from .dispatch import Progress
    from .plan import Hardware, Plan
    from .selfcheck import BlockError

_LIBRARIES = ("layertap", "torch", "transformers", "pillow", "tensorstore")
_BYTES_PER_VALUE = {"float32": 3.6, "bfloat16": 2.0, "fp8": 2.0}
_THUMBNAIL_BYTES = 5000
_READERS = 4
_MANY_FILES = 16


@dataclass(frozen=True)
class Settings(Options):
    """The keywords of `extract`: the command's options. A recipe's part that is left out is the store's."""

    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    image_options: Mapping[str, Any] = field(default_factory=dict)
    random_weights: bool = False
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
    self_check: Sequence[BlockError]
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

    def __init__(self, source: str | os.PathLike[str], store: Any, settings: Settings, stack: ExitStack) -> None:
        self.settings, self.parts = settings, find_parts(source)
        self.pool = _pool(self.parts, stack)
        self.options = Options(**{option.name: getattr(settings, option.name) for option in fields(Options)})
        self.dataset = self._read_first()
        """The first file's rows."""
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
        kept = self.stored.layers if self.stored else []
        asked = settings.layers if settings.layers is not None else kept or "all"
        self.layers = sorted({*kept, *parse_layers(asked, self.architecture.depth)})

    def _read_first(self) -> Dataset:
        """Some writers leave empty files among their parts."""
        while True:
            read = partial(read_input, may_be_empty=len(self.parts) > 1)
            if (dataset := self.pool.submit(read, self.parts[0], self.options).result()).groups:
                return dataset
            del self.parts[0]

    def _keep_readable(self) -> None:
        reads = {"images": self.architecture.reads_images}
        unreadable = [name for name in manifest.POOLINGS if not reads.get(name, self.architecture.reads_texts)]
        self.read = partial(read_part, options=self.options, unreadable=unreadable)
        for name in self.dataset.groups.keys() & unreadable:
            if len(self.dataset.groups) == 1:
                raise InputError(f"The input has only {name}, which {self.model} does not read.")
            self.dataset = self.dataset.without(name)
            self.dataset.notes.append(f"The input's {name} were left out: {self.model} does not read {name}.")

    def gather_limit(self) -> None:
        """With a limit, the few files that reach it are read at once, as one."""
        if limit := self.settings.limit:
            datasets, rest = [self.dataset], iter(self.parts[1:])
            while (limit := limit - len(datasets[-1].images or datasets[-1].texts)) > 0 and (url := next(rest, None)):
                read = partial(self.read, options=replace(self.options, limit=limit))
                datasets.append(self.pool.submit(read, url).result())
            self.dataset, self.parts = join(datasets, self.parts), self.parts[:1]

    @property
    def rows(self) -> dict[str, int]:
        """By group, if all files are like the first."""
        return {name: len(rows) * len(self.parts) for name, rows in self.dataset.groups.items()}

    def plan(self, hardware: Hardware, rows: Mapping[str, int], deepest: int) -> Plan:
        from .plan import make_plan

        self.dtype = self.dtype or hardware.default_dtype
        settings = self.settings
        # A rerun may need fewer blocks than the command that it repeats has stages.
        deepest = max(deepest, min(settings.stages or 0, self.layers[-1]))
        plan = partial(make_plan, self.architecture, hardware, self.dtype, deepest, rows, settings.stages)
        with suppress(*[PlanError] if cluster_given() else []):  # the other replicas' nodes may yet join
            return plan(settings.replicas)
        return plan()

    def recipe(self) -> Recipe:
        from . import checkpoint

        given = self.settings
        parts: dict[str, Any] = {"revision": given.revision, "prompt": given.prompt, "max_tokens": given.max_tokens}
        parts |= {"dtype": self.dtype, "image": given.image_options}
        if given.model or given.random_weights:  # a model that is named is the trained one, whatever the store's is
            parts["random_weights"] = given.random_weights
        if self.stored:
            return checkpoint.inherit(self.stored.recipe, self.model, **parts)
        return checkpoint.model_recipe(self.model, **parts)


def _pool(parts: list[str], stack: ExitStack) -> Executor:
    """Where input files are read: on a cluster's workers, unless the input is on this machine's disk."""
    if cluster_given():
        stack.enter_context(ray_session())
    if cluster_given() and "://" in parts[0]:
        from .remote import RayPool

        pool: Executor = RayPool()
    elif len(parts) > _MANY_FILES:
        from joblib.externals import loky

        # Reader threads would hold the interpreter's lock, which a stage in this process needs for every operation.
        pool = loky.ProcessPoolExecutor(min(_READERS, -(-loky.cpu_count() // 2)), timeout=10)
        stack.callback(pool.shutdown, kill_workers=True)  # type: ignore[call-arg]
        return pool
    else:
        pool = ThreadPoolExecutor(_READERS)
    stack.callback(pool.shutdown, wait=False, cancel_futures=True)
    return pool


def _hardware() -> Hardware:
    from .plan import Hardware

    if not cluster_given():
        return Hardware.here()
    from .actors import survey

    return survey()


def extract(
    source: str | os.PathLike[str], store: str | os.PathLike[str], *, progress: Progress | None = None, **options: Any
) -> Extraction:
    """Compute whatever the store lacks: the input's new rows, rows that failed or were cut off, and new layers.

    `options` are the fields of `Settings`. Failed rows are listed in the result; they do not raise.
    """
    settings = Settings(**options)
    with ExitStack() as stack:
        job = _Job(source, store, settings, stack)
        locate_images(job.dataset, job.parts[0], settings.images)
        job.gather_limit()
        from .dispatch import Dispatcher
        from .work import Backlog

        hardware, rows = _hardware(), job.rows
        plan, recipe = job.plan(hardware, rows, job.layers[-1]), job.recipe()
        writer = stack.enter_context(open_writer(store, recipe))
        if settings.shard_rows is not None:
            writer.require_shard_rows(settings.shard_rows)
        sizes = dict.fromkeys(rows, settings.shard_rows) if settings.shard_rows is not None else plan.shard_rows
        intake = Intake(writer, job.parts, job.pool, job.read, sizes)
        places, job.dataset = intake.begin(job.dataset, job.options), Dataset()  # the writer has it all now
        writer.add_layers(job.layers)
        writer.note_libraries({name: version(name) for name in _LIBRARIES})
        narrowed = len(job.parts) == 1 and (settings.limit or settings.only)
        backlog = Backlog(writer, places if narrowed else None, settings.only)
        run = Dispatcher(writer, settings.thumbnails, progress)
        run.add(backlog.take(final=intake.finished))

        def feed() -> bool:
            if run.began and intake.advance():
                run.add(backlog.take(final=intake.finished))
            return not intake.finished

        if not intake.finished:
            plan = job.plan(hardware, rows := backlog.unfinished() | rows, job.layers[-1])
        elif run.queue:
            plan = job.plan(hardware, rows := run.totals, max(max(block.layers) for block in run.queue))
            plan = replace(plan, replicas=min(plan.replicas, len(run.queue)))
        if run.queue or not intake.finished:
            run.run(*_replicas(plan, recipe, frozenset(rows), settings.replicas, stack), feed)
        writer.commit()
        seconds = time.monotonic() - run.began if run.began else 0.0
    return Extraction(
        **vars(info(store)), computed=dict(run.computed), seconds=seconds, stages=len(plan.stages),
        replicas=run.replicas, restarts=run.restarts, self_check=run.self_check,
        notes=[*intake.notes, *(f"Repaired {key}." for key in writer.repaired)],
    )  # fmt: skip


def _replicas(
    plan: Plan, recipe: Recipe, groups: frozenset[str], most: int | None, stack: ExitStack
) -> tuple[Callable[[], Any], Callable[[], int]]:
    """How to build one, and how many to keep. One stage of one replica runs here, unless there is a cluster."""
    setups, cluster = plan.setups(recipe, groups), cluster_given()
    if len(setups) == plan.replicas == 1 and not cluster:
        from .replica import LocalReplica

        return lambda: LocalReplica(setups), lambda: 1
    stack.enter_context(ray_session())
    from .actors import RayReplica, watching

    return lambda: RayReplica(plan, setups), stack.enter_context(watching(plan, most if cluster else plan.replicas))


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
    with ExitStack() as stack:
        job = _Job(source, store, settings, stack)
        from .plan import GB, Hardware

        hardware = Hardware("cuda", gpus, gpu_memory * GB, 8) if gpus and gpu_memory else _hardware()
    counts = job.rows
    if len(job.parts) > 1:
        first = len(job.dataset.images or job.dataset.texts or job.dataset.words) * len(job.parts)
        counts = {name: count * min(first, settings.limit or first) // first for name, count in counts.items()}
        job.dataset.notes.append(f"Rows are estimated from the first of {len(job.parts):,} files.")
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
