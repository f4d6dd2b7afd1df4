"""Ray's calls as ordinary futures, with the driver's storage settings."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..store.errors import PlanError, ReplicaLostError

# Sent as an argument, not in a runtime environment, which Ray's dashboard and logs would show.
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "HF_TOKEN")
_CPUS_PER_READER = 2
_MOST_READERS = 64


def environment() -> dict[str, str]:
    return {name: os.environ[name] for name in (*_KEYS, *_SETTINGS) if name in os.environ}


def adopt(settings: dict[str, str]) -> None:
    """The driver's storage and hub settings replace the node's, so that both mean the same bucket."""
    for name in _KEYS if _KEYS[0] in settings else ():
        os.environ.pop(name, None)
    os.environ.update(settings)


def worker_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]


def as_future(reference: Any) -> Future[Any]:
    """It raises the remote code's own exception, or `ReplicaLostError` if an actor has died."""
    result: Future[Any] = Future()

    def settle(remote: Future[Any]) -> None:
        error = remote.exception()
        if isinstance(error, RayTaskError):
            error = error.cause
        if isinstance(error, RayActorError | ObjectLostError | ray.exceptions.OutOfMemoryError):
            error = ReplicaLostError(str(error))
        elif isinstance(error, ray.exceptions.RayError):
            error = PlanError(f"Ray cannot run the job: {error}")
        result.set_exception(error) if error else result.set_result(remote.result())

    reference.future().add_done_callback(settle)
    return result


@ray.remote(num_cpus=0)  # the stages have reserved the CPUs
def _call(settings: dict[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    adopt(settings)
    return function(*arguments)


class RayPool(ThreadPoolExecutor):
    """Runs functions on the worker nodes in turn."""

    def __init__(self) -> None:
        cpus = sum(node["Resources"]["CPU"] for node in worker_nodes())
        super().__init__(min(_MOST_READERS, max(1, int(cpus) // _CPUS_PER_READER)))
        self._turns = count()

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Future[Any]:  # type: ignore[override]
        def run() -> Any:
            nodes = worker_nodes() or ray.nodes()
            node = NodeAffinitySchedulingStrategy(nodes[next(self._turns) % len(nodes)]["NodeID"], soft=True)
            call = _call.options(scheduling_strategy=node).remote(environment(), function, *arguments)
            return as_future(call).result()

        return super().submit(run)
