"""Jobs are records in their store, changed by conditional writes, so any replica can serve or run any of them."""

import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import msgspec

from ..probes.formats import FORMAT_VERSION, decode
from ..store.artefacts import Artefacts
from ..store.errors import ConflictError, NotFoundError, ReadOnlyError

KIND = "jobs"
LISTED = 200
BEAT_SECONDS = 1.0
SILENCE_SECONDS = 30.0
_ID = re.compile(r"\d{14}-\d{3}-[0-9a-f]{6}", re.ASCII)


@dataclass(frozen=True)
class Job:
    id: str
    analysis: str
    options: dict[str, Any]
    state: Literal["queued", "running", "done", "failed", "cancelled"] = "queued"
    done: int = 0
    total: int = 0
    report: str | None = None
    result: dict[str, Any] | None = None
    """Of a job that makes no report, such as an index's recall."""
    error: str | None = None
    worker: str | None = None
    updated: float = 0.0
    """Seconds since 1970. A running job's worker renews it every second."""
    format_version: int = FORMAT_VERSION

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


class Jobs:
    def __init__(self, artefacts: Artefacts) -> None:
        self.artefacts = artefacts
        self._ended: dict[str, Job] = {}
        self._adding = threading.Lock()

    def add(self, analysis: str, options: dict[str, Any], limit: int, *, once: bool = False) -> Job | None:
        """None if `limit` jobs have not ended, or with `once`, if one of them is the same."""
        with self._adding:
            active = [job for job in self.recent() if not job.ended]
            if len(active) >= limit or (once and (analysis, options) in [(j.analysis, j.options) for j in active]):
                return None
            now = time.time()
            id_ = f"{time.strftime('%Y%m%d%H%M%S', time.gmtime(now))}-{int(now % 1 * 1000):03d}-{secrets.token_hex(3)}"
            job = Job(id_, analysis, options, updated=now)
            self.artefacts.save(KIND, f"{id_}.json", msgspec.json.encode(job), new=True)
            return job

    def recent(self) -> list[Job]:
        ids = [name.removesuffix(".json") for name in reversed(self.artefacts.names(KIND))]
        jobs = [self._ended.get(id_) or self.get(id_) for id_ in ids[:LISTED] if _ID.fullmatch(id_)]
        self._ended = {job.id: job for job in jobs if job.ended}
        return jobs

    def get(self, id_: str) -> Job:
        """A running job that has gone silent has lost its worker, and is marked so."""

        def if_silent(job: Job) -> Job:
            if job.state != "running" or time.time() - job.updated < SILENCE_SECONDS:
                return job
            return replace(job, state="failed", error=died(f"silent for {SILENCE_SECONDS:.0f} s"))

        if (seen := if_silent(job := self._read(id_))) is not job:
            with suppress(ReadOnlyError):
                return self.change(id_, if_silent)
        return seen

    def cancel(self, id_: str) -> Job:
        return self.change(id_, lambda job: replace(job, state="cancelled"))

    def change(self, id_: str, how: Callable[[Job], Job]) -> Job:
        """The record after `how`. One that has ended never changes."""
        while True:
            tag = self.artefacts.objects.tag(key := self.artefacts.key(KIND, _file(id_)))
            if (job := self._read(id_)).ended or (changed := how(job)) is job:
                return job
            with suppress(ConflictError):
                changed = replace(changed, updated=time.time())
                self.artefacts.objects.put(key, msgspec.json.encode(changed), expect=tag)
                return changed

    def change_own(self, id_: str, worker: str, /, **changes: Any) -> Job:
        """Change the job only if it is still that worker's."""
        return self.change(id_, lambda job: replace(job, **changes) if job.worker == worker else job)

    def _read(self, id_: str) -> Job:
        return decode(self.artefacts.load(KIND, _file(id_)), Job, f"The job {id_}")


def _file(id_: str) -> str:
    if not _ID.fullmatch(id_):
        raise NotFoundError(f"There is no job {id_!r}.")
    return f"{id_}.json"


def died(how: str) -> str:
    return f"Its worker died ({how}). Start the job again to resume from the layers that it finished."
