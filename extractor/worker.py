"""A stage in a pipeline. The same class runs in this process and as a Ray actor."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from ..store.errors import PlanError
from .engine import Engine, Inputs, Notes, Setup
from .packing import Batch
from .pooling import Pooled
from .selfcheck import BlockError, Trial

Parts = list[tuple[NDArray[np.int64], dict[int, NDArray[np.float32]]]]
"""Per batch: its inputs' numbers, and their states by layer as (pooling, item, dim)."""

CONCURRENT_CALLS = 8
_READY_BATCHES = 2


class Link(Protocol):
    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Start a method of a `Worker`."""


class Sink(Protocol):
    """Where a task's states go. Each stage calls it, on its own machine, with its own layers."""

    def states(self, parts: Parts) -> dict[int, Any]: ...

    def thumbnails(self, images: list[bytes]) -> list[str]: ...


@dataclass(frozen=True)
class Task:
    inputs: Inputs
    layers: frozenset[int]
    sink: Sink


@dataclass(frozen=True)
class Outcome:
    by_layer: dict[int, Any]
    """What the sink returned, over all stages."""
    notes: Notes
    thumbnails: dict[int, str]
    tokens: int


@dataclass
class _Progress:
    parts: Parts = field(default_factory=list)
    arriving: deque[Pooled] = field(default_factory=deque)
    onward: deque[Future[Any]] = field(default_factory=deque)

    def drain(self, keep: int) -> None:
        """Wait until at most `keep` batches are still on the device, or with the next stage."""
        while len(self.onward) > keep:
            self.onward.popleft().result()
        while len(self.arriving) > keep:
            pooled = self.arriving.popleft()
            self.parts.append((pooled.numbers, pooled.wait()))


class Worker:
    def __init__(self) -> None:
        self._next: Link | None = None
        self._tasks: dict[str, _Progress] = {}
        self._turn, self._receiving = threading.Lock(), threading.Lock()
        self._stopped = False
        self._too_many: dict[bool, int] = {}
        """For images and for texts, the fewest tokens that have run out of memory."""
        # One thread does all of torch's work: each further one would bring its own pool of OpenMP threads.
        self._device = ThreadPoolExecutor(1)

    def load(self, setup: Setup, following: Link | None, overlap: bool, model: Any = None) -> None:
        """Stages that share cores take turns (no `overlap`), so that each can use all of them."""
        self._next, self._in_flight = following, 2 if overlap else 0
        self.engine: Engine = self._compute(lambda: Engine(setup, model))
        if setup.device.startswith("cuda") and self.engine.stage.device.index is not None:
            self._compute(lambda: torch.cuda.set_device(self.engine.stage.device))

    def check(self, trials: list[Trial] | None = None) -> list[BlockError]:
        errors, onward = self._compute(lambda: self.engine.check(trials))
        return errors + (self._next.call("check", onward).result() if self._next else [])

    def run(self, task: Task) -> Outcome:
        """First stage only. While one task computes, the next decodes and the last is written."""
        key, notes, tokens = uuid.uuid4().hex, Notes(), 0
        with ThreadPoolExecutor(1) as preparer:
            batches = self._prepare(preparer, lambda: self.engine.batches(task.inputs, notes))
            with self._turn:
                for batch in batches:
                    tokens += batch.computed
                    self.push(key, batch, task.layers)
        cells = task.sink.thumbnails(list(notes.thumbnails.values())) if notes.thumbnails else []
        thumbnails, notes.thumbnails = dict(zip(notes.thumbnails, cells)), {}
        return Outcome(self.close(key, task.sink), notes, thumbnails, tokens)

    def push(self, key: str, batch: Batch, layers: frozenset[int]) -> None:
        if self._stopped:
            raise InterruptedError
        hand_on = self._next is not None and max(layers) > self.engine.setup.span.stop
        with self._receiving:
            progress, waiting = self._tasks.setdefault(key, _Progress()), [batch]
            while waiting:
                if (result := self._compute(partial(self._attempt, batch := waiting.pop(), layers, hand_on))) is None:
                    half = len(batch.tokens) // 2
                    waiting += [batch.rows(half, len(batch.tokens)), batch.rows(0, half)]
                    continue
                pooled, onward = result
                progress.arriving.append(pooled)
                if self._next and onward:
                    progress.onward.append(self._next.call("push", key, onward, layers))
                progress.drain(self._in_flight)

    def _attempt(self, batch: Batch, layers: frozenset[int], hand_on: bool) -> tuple[Pooled, Batch | None] | None:
        """None if the batch is too big for the device's memory."""
        if len(batch.tokens) > 1 and batch.tokens.size >= self._too_many.get(batch.images, np.inf):
            return None
        try:
            return self.engine.stage.run(batch, layers, hand_on=hand_on)
        except RuntimeError as error:
            # The CPU's allocator raises a plain RuntimeError.
            if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
                raise
            if len(batch.tokens) == 1:
                raise PlanError(
                    f"One row of {batch.tokens.size} tokens does not fit in a stage's memory. Use more --stages, or "
                    f"free the device. {error}"
                ) from None
            self._too_many[batch.images] = batch.tokens.size
            return None

    def close(self, key: str, sink: Sink) -> dict[int, Any]:
        """Give the task's states to the sink, here and on every later stage."""
        if (progress := self._tasks.pop(key, None)) is None:
            return {}
        progress.drain(0)
        later = self._next.call("close", key, sink) if self._next else None
        return sink.states(progress.parts) | (later.result() if later else {})

    def stop(self) -> None:
        self._stopped = True

    def _prepare(self, thread: ThreadPoolExecutor, make: Callable[[], Iterator[Batch]]) -> Iterator[Batch]:
        """Ahead of a GPU, but by turns with a CPU, whose threads would stall at every barrier."""
        if self.engine.setup.device != "cpu":
            return _prefetch(thread, make)
        source = cache(make)
        return iter(lambda: self._compute(lambda: next(source(), None)), None)

    def _compute(self, work: Callable[[], Any]) -> Any:
        return self._device.submit(work).result()


def _prefetch(thread: ThreadPoolExecutor, make: Callable[[], Iterator[Batch]]) -> Iterator[Batch]:
    """Start preparing at once, and stay a few batches ahead."""
    source = thread.submit(make)

    def request() -> Future[Batch | None]:
        return thread.submit(lambda: next(source.result(), None))

    ready = deque(request() for _ in range(_READY_BATCHES))

    def batches() -> Iterator[Batch]:
        while batch := ready.popleft().result():
            ready.append(request())
            yield batch

    return batches()


class LocalLink:
    def __init__(self) -> None:
        self.worker = Worker()
        self._pool = ThreadPoolExecutor(CONCURRENT_CALLS)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return self._pool.submit(getattr(self.worker, method), *arguments)

    def close(self) -> None:
        self.worker.stop()
        self._pool.shutdown(cancel_futures=True)
