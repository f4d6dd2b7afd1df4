"""Run one claimed job: `python -m layertap.services.probe_worker STORE JOB WORKER`.

With RAY_ADDRESS set, the analysis spreads its layers over that cluster.
"""

import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from .. import probes
from ..store.errors import LayertapError, StorageError
from ..store.reader import Store, open_store
from .jobs import BEAT_SECONDS, Job, Jobs

_NICENESS = 10


def _analyse(store: Store, job: Job, progress: Any) -> dict[str, Any]:
    if job.analysis == "index":
        return {"result": asdict(probes.build_index(store, progress=progress, **job.options))}
    if job.analysis == "compare":
        return {"report": probes.compare([store, *job.options["stores"]], progress=progress).name}
    return {"report": getattr(probes, job.analysis)(store, progress=progress, **job.options).name}


def run(url: str, id_: str, worker: str) -> None:
    os.nice(_NICENESS)
    store = open_store(url)
    jobs, counts = Jobs(store.artefacts), {"done": 0, "total": 0}

    def beat() -> None:
        while True:
            with suppress(StorageError):
                if (job := jobs.change_own(id_, worker, **counts)).ended or job.worker != worker:
                    os._exit(0)  # cancelled or given up on; whatever it saves is written atomically
            time.sleep(BEAT_SECONDS)

    threading.Thread(target=beat, daemon=True).start()
    try:
        ending = _analyse(store, jobs.get(id_), lambda done, total: counts.update(done=done, total=total))
        ending["state"] = "done"
    except LayertapError as error:
        ending = {"state": "failed", "error": str(error)}
    except Exception as error:
        traceback.print_exc()
        ending = {"state": "failed", "error": f"{type(error).__name__}: {error}"}
    jobs.change_own(id_, worker, **counts, **ending)


if __name__ == "__main__":
    run(*sys.argv[1:])
