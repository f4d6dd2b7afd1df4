"""Stages as Ray actors: one placement group for each replica."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ..store.errors import PlanError
from . import remote
from .engine import Setup
from .plan import Hardware, Plan
from .replica import Replica
from .worker import CONCURRENT_CALLS, Worker

_SURVEY_SECONDS = 2.0


@ray.remote(max_concurrency=CONCURRENT_CALLS)
class StageActor(Worker):
    def __init__(self, settings: dict[str, str]) -> None:
        super().__init__()
        remote.adopt(settings)


class RayLink:
    def __init__(self, actor: Any) -> None:
        self.actor = actor

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        return remote.as_future(getattr(self.actor, method).remote(*arguments))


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
        self.links = [
            RayLink(
                StageActor.options(  # type: ignore[attr-defined]
                    num_cpus=self._bundle["CPU"],
                    num_gpus=self._bundle.get("GPU", 0),
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                ).remote(remote.environment())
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
    if not (nodes := remote.worker_nodes()):
        raise PlanError("The Ray cluster has no node with CPUs to run a stage on.")
    if not (with_gpus := [node for node in nodes if node["Resources"].get("GPU")]):
        memory, cores = (min(node["Resources"][name] for node in nodes) for name in ("memory", "CPU"))
        return Hardware("cpu", len(nodes), memory, max(1, int(cores)))
    pinned = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in with_gpus]
    memory = min(ray.get([_gpu_memory.options(scheduling_strategy=node).remote() for node in pinned]))
    resources = [node["Resources"] for node in with_gpus]
    cores = min(node["CPU"] / node["GPU"] for node in resources)
    return Hardware("cuda", int(sum(node["GPU"] for node in resources)), memory, max(1, int(cores)))


@contextmanager
def watching(plan: Plan, most: int | None) -> Iterator[Callable[[], int]]:
    """How many replicas to keep, up to `most`. It grows as nodes join; a lost node's replica waits for the next."""
    room, stop = plan.replicas, threading.Event()

    def watch() -> None:
        nonlocal room
        seen: set[str] = set()
        while room != most and not stop.wait(_SURVEY_SECONDS):
            with suppress(PlanError, ray.exceptions.RayError):
                if (nodes := {node["NodeID"] for node in remote.worker_nodes()}) - seen:
                    fitting = plan.replicas_on(survey())
                    room, seen = max(room, min(fitting, most or fitting)), nodes

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: room
    finally:
        stop.set()
