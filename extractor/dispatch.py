"""The driver's loop: hand blocks to replicas, commit what comes back, and replace replicas that die."""

import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..store.errors import PlanError, ReplicaLostError
from ..store.writer import Writer
from .replica import Replica
from .selfcheck import BlockError
from .work import Work, make_task, record

BLOCKS_IN_FLIGHT = 3
"""One being prepared, one computed and one written."""
MAX_LOSSES = 4
_COMMIT_SHARE = 0.2
_STARTING_AT_ONCE = 1024

Progress = Callable[[str, int, int], None]
"""Called with a collection, its rows done in this run, and its rows to do."""


@dataclass
class _Slot:
    replica: Replica
    starting: Future[list[BlockError]] | None
    running: dict[Future[Any], Work] = field(default_factory=dict)


@contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that it cannot land inside a commit."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Dispatcher:
    def __init__(self, writer: Writer, thumbnails: bool, progress: Progress | None) -> None:
        self.writer, self.thumbnails = writer, thumbnails
        self.progress = progress or (lambda *_: None)
        self.queue: deque[Work] = deque()
        self.totals: Counter[str] = Counter()
        self.attempted: Counter[str] = Counter()
        self.computed: Counter[str] = Counter()
        self.self_check: list[BlockError] = []
        self.began: float | None = None
        """When the first replica passed its self-check. Nothing is committed before."""
        self.restarts = self.replicas = 0
        self._slots: list[_Slot] = []
        self._losses = 0
        self._uncommitted, self._rested = False, 0.0

    def add(self, work: Iterable[Work]) -> None:
        for block in work:
            self.queue.append(block)
            self.totals[block.group] += len(block.offsets)

    def run(self, build: Callable[[], Replica], room: Callable[[], int], feed: Callable[[], bool] = bool) -> None:
        """Raises `KeyboardInterrupt` if stopped, after committing the blocks that had finished.

        `room` says how many replicas there is room for now. `feed` may `add` work, and says whether more is to come.
        """
        self._build, self._starter = build, ThreadPoolExecutor(_STARTING_AT_ONCE)
        with _deferred_stop() as stop:
            try:
                while ((coming := feed()) or self.queue or any(s.running for s in self._slots)) and not stop.is_set():
                    blocks = coming + len(self.queue) + sum(len(slot.running) for slot in self._slots)
                    for _ in range(min(room(), blocks) - len(self._slots)):
                        self._add_replica()
                    self._hand_out()
                    if self._uncommitted and time.monotonic() >= self._rested:
                        self._commit()
                    futures = [f for slot in self._slots for f in (slot.starting, *slot.running) if f]
                    wait(futures or [Future()], timeout=0.2, return_when=FIRST_COMPLETED)
                    for slot in list(self._slots):
                        self._collect(slot)
            finally:
                with ExitStack() as cleanup:
                    cleanup.callback(self._starter.shutdown, wait=False)
                    for slot in self._slots:
                        cleanup.callback(slot.replica.close)
                    if self.began is not None:
                        self.writer.commit()
        if stop.is_set():
            raise KeyboardInterrupt

    def _add_replica(self) -> None:
        replica = self._build()
        self._slots.append(_Slot(replica, self._starter.submit(replica.start)))
        self.replicas = max(self.replicas, len(self._slots))

    def _hand_out(self) -> None:
        while self.queue and (ready := [slot for slot in self._slots if slot.starting is None]):
            slot = min(ready, key=lambda slot: len(slot.running))
            # Near the end, leave the last blocks for whichever replica is free first.
            if len(slot.running) >= (BLOCKS_IN_FLIGHT if len(self.queue) >= len(self._slots) else 1):
                return
            work = self.queue.popleft()
            slot.running[slot.replica.submit(make_task(self.writer, work, self.thumbnails))] = work

    def _collect(self, slot: _Slot) -> None:
        try:
            if slot.starting and slot.starting.done():
                self.self_check, slot.starting = slot.starting.result(), None
                if self.began is None:
                    self.began, self._uncommitted = time.monotonic(), True
                    self._report()
            for future in sorted((f for f in slot.running if f.done()), key=lambda f: f.exception() is not None):
                outcome = future.result()
                work = slot.running.pop(future)
                record(self.writer, work, outcome)
                self.attempted[work.group] += len(work.offsets)
                self.computed[work.group] += len(work.offsets) - len(outcome.notes.errors)
                self._losses, self._uncommitted = 0, True
                self._report()
        except ReplicaLostError as error:
            self._replace(slot, error)

    def _commit(self) -> None:
        """Blocks that finish close together share a commit, so that committing takes a bounded share of the time."""
        start = time.monotonic()
        self.writer.commit()
        self._uncommitted, self._rested = False, start + (time.monotonic() - start) / _COMMIT_SHARE

    def _replace(self, slot: _Slot, error: ReplicaLostError) -> None:
        slot.replica.close()
        self._slots.remove(slot)
        self.queue.extendleft(reversed(slot.running.values()))
        self._losses += 1
        if self._losses >= MAX_LOSSES * self.replicas:
            raise PlanError(f"Replicas died {self._losses} times without finishing a block. The last: {error}")
        self.restarts += 1

    def _report(self) -> None:
        for group, total in self.totals.items():
            self.progress(group, self.attempted[group], total)
