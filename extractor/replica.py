"""One whole pipeline of stages."""

from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any

from .engine import Setup
from .selfcheck import BlockError
from .worker import Link, LocalLink, Outcome, Task


class Replica:
    links: Sequence[Link]

    def __init__(self, setups: list[Setup], overlap: bool, model: Any = None) -> None:
        self.setups, self._overlap, self._model = setups, overlap, model

    def start(self) -> list[BlockError]:
        """Load every stage at once, and run the self-check."""
        loads = [
            link.call("load", setup, following, self._overlap, self._model)
            for link, setup, following in zip(self.links, self.setups, [*self.links[1:], None])
        ]
        for load in wait(loads, return_when=FIRST_EXCEPTION).done:
            load.result()
        return self.links[0].call("check").result()

    def submit(self, task: Task) -> Future[Outcome]:
        return self.links[0].call("run", task)

    def close(self) -> None:
        raise NotImplementedError


class LocalReplica(Replica):
    """In this process. Given a `model`, its stages use that model's tensors instead of loading them."""

    links: list[LocalLink]

    def __init__(self, setups: list[Setup], model: Any = None) -> None:
        super().__init__(setups, setups[0].device != "cpu", model)
        self.links = [LocalLink() for _ in setups]

    def close(self) -> None:
        for link in self.links:
            link.close()
