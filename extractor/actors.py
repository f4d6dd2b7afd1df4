"""Stages as Ray actors: one placement group for each replica."""

import math
import os
from concurrent.futures import Future
from typing import Any

import ray
import torch
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..store.errors import PlanError
from .engine import Setup
from .plan import Hardware, Plan
from .replica import Replica, ReplicaLostError
from .worker import CONCURRENT_CALLS, Worker

# Sent as an actor's argument, not in a runtime environment, which Ray's dashboard and logs would show.
_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION", "HF_TOKEN")


@ray.remote(max_concurrency=CONCURRENT_CALLS)
class StageActor(Worker):
    def __init__(self, environment: dict[str, str]) -> None:
        """The driver's storage and hub settings replace the node's, so that both mean the same bucket."""
        super().__init__()
        for name in _KEYS if _KEYS[0] in environment else ():
            os.environ.pop(name, None)
        os.environ.update(environment)


class RayLink:
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """The future raises the worker's own exception, or `ReplicaLostError`."""
        result: Future[Any] = Future()

        def settle(remote: Future[Any]) -> None:
            error = remote.exception()
            if isinstance(error, RayTaskError):
                error = error.cause
            if isinstance(error, RayActorError | ObjectLostError | ray.exceptions.OutOfMemoryError):
                error = ReplicaLostError(str(error))
            elif isinstance(error, ray.exceptions.RayError):
                error = PlanError(f"Ray cannot run a stage: {error}")
            result.set_exception(error) if error else result.set_result(remote.result())

        getattr(self.actor, method).remote(*arguments).future().add_done_callback(settle)
        return result


class RayReplica(Replica):
    links: list[RayLink]

    def __init__(self, plan: Plan, setups: list[Setup]) -> None:
        super().__init__(setups, overlap=not plan.takes_turns)
        cores = plan.hardware.cores / plan.per_device
        self._bundle = {"CPU": _share(cores)}
        if plan.hardware.kind == "cuda":
            self._bundle = {"CPU": _share(min(cores, 1)), "GPU": _share(1 / plan.per_device)}
        strategy = "STRICT_PACK" if plan.takes_turns else "PACK"
        self._group = ray.util.placement_group([self._bundle] * len(setups), strategy=strategy)
        environment = {name: os.environ[name] for name in (*_KEYS, *_SETTINGS) if name in os.environ}
        self.links = [
            RayLink(
                StageActor.options(  # type: ignore[attr-defined]
                    num_cpus=self._bundle["CPU"],
                    num_gpus=self._bundle.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                ).remote(environment)
            )
            for index in range(len(setups))
        ]

    def close(self) -> None:
        for link in self.links:
            ray.kill(link.actor)
        ray.util.remove_placement_group(self._group)


def _share(amount: float) -> float:
    """Ray takes whole numbers, or fractions of one."""
    return math.floor(amount) or math.floor(amount * 1000) / 1000


@ray.remote(num_cpus=0)
def _gpu_memory() -> int:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it asks for no GPU, so that it need not wait for a free one
    return min(torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))


def survey() -> Hardware:
    """The attached cluster's GPUs, or else its CPU nodes."""
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    if not nodes:
        raise PlanError("The Ray cluster has no node with CPUs to run a stage on.")
    if not (with_gpus := [node for node in nodes if node["Resources"].get("GPU")]):
        memory, cores = (min(node["Resources"][name] for node in nodes) for name in ("memory", "CPU"))
        return Hardware("cpu", len(nodes), memory, max(1, int(cores)))
    pinned = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in with_gpus]
    memory = min(ray.get([_gpu_memory.options(scheduling_strategy=node).remote() for node in pinned]))
    resources = [node["Resources"] for node in with_gpus]
    cores = min(node["CPU"] / node["GPU"] for node in resources)
    return Hardware("cuda", int(sum(node["GPU"] for node in resources)), memory, max(1, int(cores)))
