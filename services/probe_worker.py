"""Run one claimed job: `python -m layertap.services.probe_worker STORE JOB WORKER`.

With RAY_ADDRESS set, the analysis spreads its layers over that cluster.
"""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from .. import probes
from ..store.errors import LayertapError, StorageError
from ..store.reader import Store, open_store
from .jobs import BEAT_SECONDS, Job, Jobs

_NICENESS = 10


def _analyse(store: Store, job: Job, **given: Any) -> dict[str, Any]:
    if job.analysis == "index":
        return {"result": asdict(probes.build_index(store, **given, **job.options))}
    if job.analysis == "compare":
        return {"report": probes.compare([store, *job.options["stores"]], **given).name}
    return {"report": getattr(probes, job.analysis)(store, **given, **job.options).name}


class _LostError(LayertapError):
    pass


def execute(
    store: Store, id_: str, worker: str, on_lost: Callable[[], object], lend: Callable[[Store], Any] | None = None
) -> None:
    """Run a claimed job and record how it ended. `lend` gives the model to a job that needs it.

    If the job is cancelled or given to another, `on_lost` is called, and the analysis stops at its next step.
    """
    jobs, counts, over = Jobs(store.artefacts), {"done": 0, "total": 0}, threading.Event()

    def beat() -> None:
        while not over.is_set():
            with suppress(StorageError):
                if (job := jobs.change_own(id_, worker, **counts)).ended or job.worker != worker:
                    over.set()
                    on_lost()
            over.wait(BEAT_SECONDS)

    def progress(done: int, total: int) -> None:
        if over.is_set():
            raise _LostError
        counts.update(done=done, total=total)

    threading.Thread(target=beat, daemon=True).start()
    try:
        ending = _analyse(store, jobs.get(id_), progress=progress, **({"backbone": lend(store)} if lend else {}))
        ending["state"] = "done"
    except LayertapError as error:
        ending = {"state": "failed", "error": str(error)}
    except Exception as error:
        traceback.print_exc()
        ending = {"state": "failed", "error": f"{type(error).__name__}: {error}"}
    try:
        jobs.change_own(id_, worker, **counts, **ending)
    finally:
        over.set()


def run(url: str, id_: str, worker: str) -> None:
    os.nice(_NICENESS)
    execute(open_store(url), id_, worker, lambda: os._exit(0))  # whatever it saves is written atomically


if __name__ == "__main__":
    run(*sys.argv[1:])
