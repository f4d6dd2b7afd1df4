"""One Jacobian for each prompt: in this process, or on Ray actors that each hold the model."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...extractor.backbone import Backbone
from ...extractor.cluster import ray_session
from ...extractor.jacobians import Jacobians
from ...store.errors import LayertapError, ModelError, PlanError
from ...store.recipe import Recipe

Prompt = tuple[str, Sequence[int]]
Results = Generator[tuple[str, np.ndarray]]


@dataclass
class Fitter:
    recipe: Recipe
    layers: list[int]
    skip: int

    @cached_property
    def _jacobians(self) -> Jacobians:
        return Jacobians(Backbone.of(self.recipe), self.layers)

    def fit(self, prompt: Prompt) -> tuple[str, np.ndarray]:
        """The prompt's hash, and its (layer, dim, dim) Jacobians."""
        matrices = self._jacobians(prompt[1], self.skip)
        if not matrices.isfinite().all():
            raise ModelError(f"The gradients of {self.recipe.model} are not finite in {self.recipe.dtype}.")
        return prompt[0], matrices.numpy()


class _Worker:
    def fit(self, fitter: Fitter, prompt: Prompt) -> tuple[str, np.ndarray] | LayertapError:
        try:
            return vars(self).setdefault("fitter", fitter).fit(prompt)
        except LayertapError as error:
            return error  # raised, it would reach the user wrapped in Ray's traceback


def in_process(fitter: Fitter, prompts: Sequence[Prompt]) -> Results:
    yield from map(fitter.fit, prompts)


def on_ray(fitter: Fitter, prompts: Sequence[Prompt], workers: int | None, gpus: int) -> Results:
    """In the order of finishing. A worker that dies is restarted, and its prompt run again."""
    import ray

    from ...extractor.actors import survey

    with ray_session():
        hardware = survey()
        on_gpus = hardware.kind == "cuda"
        room = hardware.count // gpus if on_gpus else hardware.count * hardware.cores
        workers = workers or (room if on_gpus else hardware.count)
        if not 1 <= workers <= room or (on_gpus and all(n["Resources"].get("GPU", 0) < gpus for n in ray.nodes())):
            unit = f"{gpus} GPUs on one node" if on_gpus else "a core"
            raise PlanError(f"The cluster ({hardware}) cannot give {max(workers, 1)} workers {unit} each.")
        cores = 0 if on_gpus else hardware.cores // -(-workers // hardware.count)
        kind = ray.remote(_Worker).options(
            num_cpus=cores, num_gpus=gpus if on_gpus else 0, max_restarts=2, max_task_retries=2
        )
        actors = [kind.remote() for _ in range(min(workers, len(prompts)))]
        try:
            for result in ray.util.ActorPool(actors).map_unordered(lambda a, p: a.fit.remote(fitter, p), prompts):
                if isinstance(result, LayertapError):
                    raise result
                yield result
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise PlanError("A worker kept dying, perhaps for lack of memory. Run again to resume.") from error
        finally:
            for actor in actors:
                ray.kill(actor)
