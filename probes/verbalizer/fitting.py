"""The optimiser's loop, which can stop after any step and go on later to the very same result."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

from ...store.artefacts import Artefacts
from ...store.errors import ModelError
from ..arguments import Progress
from ..checkpoints import KIND
from ..formats import FORMAT_VERSION, arrays_of, pack, record_of
from ..reports.report import Row
from ..retrieval.heads import Rows
from .prefixes import SUFFIX
from .speaker import Speaker

WARM_UP_STEPS = 100
CLIP = 1.0
SAVE_SECONDS = 60.0
_CURVE_POINTS = 40
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Schedule:
    rows: int
    epochs: int
    batch: int
    lr: float
    seed: int

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(self.rows / self.batch)

    def batches(self) -> Iterator[Rows]:
        for epoch in range(self.epochs):
            order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
            yield from (order[start : start + self.batch] for start in range(0, self.rows, self.batch))

    def rate(self, step: int) -> float:
        """A run of under 200 steps warms up for half of them."""
        warm = min(WARM_UP_STEPS, self.steps // 2)
        if step < warm:
            return self.lr * (step + 1) / warm
        return self.lr * (1 + math.cos(math.pi * (step - warm) / (self.steps - warm))) / 2


@dataclass
class _Done:
    losses: list[float] = field(default_factory=list)
    format_version: int = FORMAT_VERSION


class Fit:
    """Trains the speaker's own tensors. Its checkpoint bears the prefix's name, which covers all that decides it."""

    def __init__(self, speaker: Speaker, schedule: Schedule, artefacts: Artefacts) -> None:
        self._schedule, self._artefacts, self._file = schedule, artefacts, speaker.info.name + SUFFIX
        self._tensors = {"projection": speaker.projection, "embeddings": speaker.embeddings}
        parameters = [tensor.requires_grad_() for tensor in self._tensors.values()]
        self._optimiser = torch.optim.AdamW(parameters, schedule.lr, weight_decay=0.0, fused=True)
        self._done = _Done()
        if (data := artefacts.find(KIND, self._file)) is not None:
            self._restore(data, artefacts.url(KIND, self._file))
        self.resumed_at = len(self._done.losses)

    def run(self, loss_of: Callable[[Rows], torch.Tensor], progress: Progress) -> None:
        """Saves after the first step, so that a read-only place is found at once; then each minute, and on a stop."""
        saved = -math.inf
        for step, places in islice(enumerate(self._schedule.batches()), self.resumed_at, None):
            with torch.enable_grad():
                loss = loss_of(places)
                loss.backward()
            if not torch.nn.utils.clip_grad_norm_(self._tensors.values(), CLIP).isfinite():
                raise ModelError(f"Step {step + 1} gave a gradient of NaN or infinity. Try a lower --lr.")
            self._optimiser.param_groups[0]["lr"] = self._schedule.rate(step)
            self._optimiser.step()
            self._optimiser.zero_grad()
            self._done.losses.append(loss.item())
            try:
                progress(step + 1, self._schedule.steps)
            except BaseException:
                self._save()
                raise
            if time.monotonic() > saved + SAVE_SECONDS:
                self._save()
                saved = time.monotonic()

    def curve(self) -> list[Row]:
        """The training loss, averaged over stretches of steps."""
        losses = np.array(self._done.losses)
        stretches = np.array_split(np.arange(len(losses)), min(_CURVE_POINTS, len(losses)))
        return [{"step": int(steps[-1]) + 1, "loss": float(losses[steps].mean())} for steps in stretches]

    def forget(self) -> None:
        self._artefacts.objects.delete(self._artefacts.key(KIND, self._file))

    def _save(self) -> None:
        tensors = dict(self._tensors)
        for name, tensor in self._tensors.items():
            tensors |= {f"{name}.{moment}": self._optimiser.state[tensor][moment] for moment in _MOMENTS}
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
        self._artefacts.save(KIND, self._file, pack(arrays, self._done))

    def _restore(self, data: bytes, what: str) -> None:
        self._done, arrays = record_of(data, _Done, what), arrays_of(data, what)
        for name, tensor in self._tensors.items():
            tensor.detach().copy_(torch.tensor(arrays[name]))
            moments = {moment: torch.tensor(arrays[f"{name}.{moment}"], device=tensor.device) for moment in _MOMENTS}
            self._optimiser.state[tensor] = moments
