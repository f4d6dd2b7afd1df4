"""States for new texts and photos, through the same engine and recipe as a store's rows."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store.errors import InputError
from ..store.recipe import Recipe
from . import checkpoint
from .engine import Inputs
from .plan import Hardware, make_plan
from .replica import LocalReplica, Replica
from .worker import Parts, Task

States = dict[str, NDArray[np.float32]]


class Gather:
    """A sink that hands the states back, in the order of their numbers."""

    def states(self, parts: Parts) -> dict[int, Any]:
        order = np.argsort(np.concatenate([numbers for numbers, _ in parts]))
        return {layer: np.concatenate([part[layer] for _, part in parts], axis=1)[:, order] for layer in parts[0][1]}

    def thumbnails(self, images: list[bytes]) -> list[str]:
        return []


class Encoder:
    """Loads the model up to the deepest of `layers` (all by default), over this machine's GPUs if one is too small.

    With `stages` it runs as that many Ray actors instead. Safe to call from several threads.
    """

    def __init__(
        self,
        recipe: Recipe,
        layers: Iterable[int] | None = None,
        *,
        groups: Iterable[str] = ("images", "texts"),
        stages: int | None = None,
    ) -> None:
        self.recipe = checkpoint.inherit(recipe)
        self.layers = sorted(set(range(recipe.depth + 1) if layers is None else layers))
        if not self.layers or self.layers[0] < 0 or self.layers[-1] > recipe.depth:
            raise InputError(f"Layers run from 0 to {recipe.depth}.")
        architecture = checkpoint.read_architecture(recipe.model, recipe.revision)
        readable = {"images": architecture.reads_images, "texts": architecture.reads_texts}
        self.groups = frozenset(group for group in groups if readable[group])
        rows = dict.fromkeys(self.groups, 1)
        with ExitStack() as stack:
            self._replica: Replica
            if stages:
                from . import actors, cluster

                stack.enter_context(cluster.ray_session())
                plan = make_plan(architecture, actors.survey(), recipe.dtype, self.layers[-1], rows, stages, 1)
                self._replica = actors.RayReplica(plan, plan.setups(self.recipe, self.groups))
            else:
                plan = make_plan(architecture, Hardware.here(), recipe.dtype, self.layers[-1], rows, replicas=1)
                setups = plan.setups(self.recipe, self.groups)
                if plan.hardware.kind == "cuda":
                    setups = [replace(setup, device=f"cuda:{index}") for index, setup in enumerate(setups)]
                self._replica = LocalReplica(setups)
            stack.callback(self._replica.close)
            self._replica.start()
            self._cleanup = stack.pop_all()

    def texts(self, texts: Sequence[str], layers: Iterable[int] | None = None) -> States:
        """`mean` and `last`, each (layer, row, dim) float32 with layers ascending. Texts are stripped, as on input."""
        mean, last = self._encode("texts", [text.strip() for text in texts], layers)
        return {"mean": mean, "last": last}

    def images(self, images: Sequence[bytes], layers: Iterable[int] | None = None) -> States:
        """`mean` (layer, row, dim) float32, from the bytes of image files."""
        return {"mean": self._encode("images", [bytes(image) for image in images], layers)[0]}

    def close(self) -> None:
        self._cleanup.close()

    def _encode(self, group: str, contents: Sequence[Any], layers: Iterable[int] | None) -> NDArray[np.float32]:
        wanted = sorted(set(self.layers if layers is None else layers))
        if group not in self.groups:
            raise InputError(f"{self.recipe.model} does not read {group}.")
        if not contents or not wanted or wanted[0] < 0 or wanted[-1] > self.layers[-1]:
            raise InputError(f"Give at least one input, and layers from 0 to {self.layers[-1]}.")
        task = Task(Inputs(group, dict(enumerate(contents))), frozenset(wanted), Gather())
        outcome = self._replica.submit(task).result()
        for number, error in sorted(outcome.notes.errors.items()):
            raise InputError(f"Cannot encode input {number + 1} of {len(contents)}: {error}.")
        return np.stack([outcome.by_layer[layer] for layer in wanted], axis=1)
