"""Claim queued jobs, and run each in a probe worker: a process of its own, so that queries stay quick.

An intervention needs the model, so only a replica that has one claims it, and runs it on a thread beside that model.
"""

import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from cachetools import TTLCache

from ..probes.retrieval.heads import HeadInfo
from ..store.errors import LayertapError
from ..store.reader import Store
from .jobs import Job, Jobs, died
from .probe_worker import execute

POLL_SECONDS = 3.0
INDEX_PAUSE_SECONDS = 300
_INDEX_JOBS = 4
_NEED_MODEL = ("intervene",)
_LAST_PASS_SECONDS = 10


@dataclass(frozen=True)
class _Running:
    jobs: Jobs
    id: str
    worker: str
    process: subprocess.Popen[bytes]


@dataclass(frozen=True)
class _BesideModel:
    jobs: Jobs
    id: str
    worker: str
    thread: threading.Thread


class Supervisor:
    def __init__(self, stores: Callable[[], list[Store]], workers: int, lend: Callable[[Store], Any] | None) -> None:
        """`lend` gives a store's model, if this replica may load it."""
        self._stores, self._workers, self._lend = stores, workers, lend
        self._beside_model: _BesideModel | None = None
        self._jobs: dict[str, Jobs] = {}
        self._running: list[_Running] = []
        self._indexing: TTLCache[tuple[str, str, str], bool] = TTLCache(1024, INDEX_PAUSE_SECONDS)
        self._lock, self._wake, self._stopping = threading.Lock(), threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def jobs(self, store: Store) -> Jobs:
        return self._jobs.setdefault(store.url, Jobs(store.artefacts))

    def want_index(self, store: Store, head: HeadInfo, collection: str) -> None:
        with self._lock:
            if (key := (store.url, head.name, collection)) in self._indexing:
                return
            self._indexing[key] = True
        with suppress(LayertapError):  # on a read-only store, search stays exact
            self.jobs(store).add("index", {"collection": collection, "head": head.name}, _INDEX_JOBS, once=True)
            self.wake()

    def stop(self) -> None:
        """Running jobs go back to the queue, for another replica or the next start to resume."""
        self._stopping.set()
        self.wake()
        self._thread.join(5)
        for running in self._running:
            running.process.kill()
            running.process.wait()
            with suppress(LayertapError):
                running.jobs.change_own(running.id, running.worker, state="queued", worker=None)
        if own := self._beside_model:
            with suppress(LayertapError):
                own.jobs.change_own(own.id, own.worker, state="queued", worker=None)
            own.thread.join(_LAST_PASS_SECONDS)

    def _loop(self) -> None:
        while True:
            self._wake.wait(POLL_SECONDS)
            self._wake.clear()
            if self._stopping.is_set():
                return
            for running in [running for running in self._running if running.process.poll() is not None]:
                with suppress(LayertapError):  # a job that ended in good order is not changed by this
                    error = died(f"exit status {running.process.returncode}")
                    running.jobs.change_own(running.id, running.worker, state="failed", error=error)
                self._running.remove(running)
            for store in self._stores():
                with suppress(LayertapError):
                    for job in reversed(self.jobs(store).recent() if any(map(self._has_room, (False, True))) else []):
                        if job.state == "queued" and self._has_room(job.analysis in _NEED_MODEL):
                            self._claim(store, job)

    def _has_room(self, needs_model: bool) -> bool:
        if not needs_model:
            return len(self._running) < self._workers
        return self._lend is not None and not (self._beside_model and self._beside_model.thread.is_alive())

    def _claim(self, store: Store, job: Job) -> None:
        jobs, worker = self.jobs(store), f"{socket.gethostname()}-{secrets.token_hex(4)}"

        def take(found: Job) -> Job:
            return replace(found, state="running", worker=worker) if found.state == "queued" else found

        if jobs.change(job.id, take).worker != worker:
            return
        if job.analysis in _NEED_MODEL:
            arguments = [store.refresh(), job.id, worker, self.wake, self._lend]
            thread = threading.Thread(target=execute, args=arguments, daemon=True)
            self._beside_model = _BesideModel(jobs, job.id, worker, thread)
            thread.start()
            return
        command = [sys.executable, "-P", "-m", f"{__package__}.probe_worker", store.url, job.id, worker]
        # Its own session keeps the terminal's Ctrl-C from it, which would look like a death.
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        self._running.append(_Running(jobs, job.id, worker, process))
        threading.Thread(target=self._wake_after, args=[process], daemon=True).start()

    def _wake_after(self, process: subprocess.Popen[bytes]) -> None:
        process.wait()
        self.wake()
