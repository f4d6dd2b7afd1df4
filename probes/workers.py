"""Run one function over many layers: as Ray tasks on a cluster, and in this process otherwise."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from ..extractor.cluster import cluster_given, ray_session
from ..store.errors import LayertapError, MismatchError, PlanError
from ..store.objects import Folder
from ..store.reader import Store, open_store
from .arguments import Progress

MAX_TASK_CPUS = 4
# A remote layer of up to this many numbers spends its time waiting for requests, so several are run at once.
_SMALL_LAYER = 2**21
_SMALL_LAYERS_AT_ONCE = 4


class Steps:
    """Counts finished steps for a progress callback."""

    def __init__(self, progress: Progress | None, total: int) -> None:
        self._progress, self._total, self._done = progress, total, 0
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        if self._progress:
            self._progress(self._done, self._total)


def run_tasks[T](
    task: Callable[[Store, Any, Any], T], store: Store, plan: Any, items: Sequence, steps: Steps
) -> list[T]:
    """`task(store, plan, item)` for each item, in order. The rest are cancelled when one fails or `steps` raises."""
    results = {}
    with closing((_on_ray if cluster_given() else _in_process)(task, store, plan, items)) as finished:  # type: ignore[type-var]
        for position, result in finished:
            results[position] = result
            steps.advance()
    return [results[position] for position in range(len(items))]


def _in_process[T](task: Callable[..., T], store: Store, plan: Any, items: Sequence) -> Iterator[tuple[int, T]]:
    largest = max((len(rows) * rows.width for rows in store.collections.values()), default=0)
    if isinstance(store.objects, Folder) or largest > _SMALL_LAYER:
        yield from enumerate(task(store, plan, item) for item in items)
        return
    pool = ThreadPoolExecutor(_SMALL_LAYERS_AT_ONCE)
    try:
        yield from enumerate(pool.map(partial(task, store, plan), items))
    finally:
        pool.shutdown(cancel_futures=True)


def _on_worker[T](task: Callable[..., T], url: str, uid: str, plan: Any, item: Any) -> T | LayertapError:
    """Committed rows never move or change, so a newer snapshot of the same store serves as well as the driver's."""
    try:
        store = open_store(url)
        if store.manifest.uid != uid:
            raise MismatchError(f"A worker sees another store at {url}: on a cluster, use S3 or a shared folder.")
        return task(store, plan, item)
    except LayertapError as error:
        return error  # raised, it would reach the user wrapped in Ray's traceback


def _on_ray[T](task: Callable[..., T], store: Store, plan: Any, items: Sequence) -> Iterator[tuple[int, T]]:
    import ray

    with ray_session():
        cpus = max((node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]), default=0)
        remote = ray.remote(_on_worker).options(
            num_cpus=max(1, min(MAX_TASK_CPUS, cpus // 2)), num_gpus=int(ray.available_resources().get("GPU", 0) >= 1)
        )
        shared = ray.put(plan)
        pending = {
            remote.remote(task, store.url, store.manifest.uid, shared, item): position
            for position, item in enumerate(items)
        }
        try:
            while pending:
                (ready,), _ = ray.wait(list(pending))
                if isinstance(result := ray.get(ready), LayertapError):
                    raise result
                yield pending.pop(ready), result
        except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
            raise PlanError("A probe worker kept dying, perhaps for lack of memory. Run again to resume.") from error
        finally:
            for unfinished in pending:
                ray.cancel(unfinished)
