"""A soft prefix on its model: how likely it finds a text, and what it says itself."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...extractor.prefixed import GREEDY, Prefixed
from ...store.errors import InputError
from ...store.shards import States
from ..reports.report import Row
from ..retrieval.statistics import Estimate, estimate
from .prefixes import Prefix

if TYPE_CHECKING:
    from ...extractor import Backbone

_SCORED_ROWS, _SCORED_TOKENS = 16, 1024


class Speaker:
    """Texts are cut to `max_tokens`. `drafts` has a text for each vector, which a plain prefix ignores."""

    def __init__(self, backbone: Backbone, prefix: Prefix, max_tokens: int) -> None:
        self.model, self.info, self.max_tokens = Prefixed(backbone), prefix.info, max_tokens
        self.projection, self.embeddings = self._tensor(prefix.projection), self._tensor(prefix.embeddings)
        longest = 1 + len(self.embeddings) + len(self._contexts([""])[0]) + max_tokens * (1 + self.info.drafts)
        if longest > (room := backbone.architecture.positions or longest):
            raise InputError(
                f"With max_tokens {max_tokens} an input can have {longest} positions; the model has {room}."
            )

    def loss(self, vectors: States, drafts: Sequence[str], texts: Sequence[str]) -> Tensor:
        """What training lowers: the mean over the texts' tokens and, for a text that was not cut, its end."""
        targets = [[*ids, self.model.end][: self.max_tokens] for ids in self.model.tokens(texts)]
        return self.model.losses(self._soft(vectors), self._contexts(drafts), targets).sum() / sum(map(len, targets))

    def cross_entropies(
        self, vectors: States, drafts: Sequence[str], texts: Sequence[str], other: tuple[States, Sequence[str]]
    ) -> dict[str, Estimate]:
        """Nats a token of `texts`, by what came before them. `other` is each text's wrong vector, and its draft.

        The end token is not counted: a model without a prefix has no reason to expect it. `gain` is paired.
        """
        inputs = {"own": (vectors, drafts), "shuffled": (other[0], drafts), "none": (None, drafts)}
        if self.info.drafts:
            inputs["shuffled_both"] = other
        targets = [ids[: self.max_tokens] for ids in self.model.tokens(texts)]
        sizes = np.array([len(target) for target in targets], float)
        losses = {name: self._losses(*given, targets) / sizes for name, given in inputs.items()}
        losses["gain"] = losses["shuffled"] - losses["own"]
        return {name: estimate(values, weights=sizes) for name, values in losses.items()}

    def say(self, vectors: States, drafts: Sequence[str], k: int, rng: np.random.Generator) -> list[list[str]]:
        """For each vector, its greedy text and then `k` samples. One that ends at once is empty."""
        draws = rng.random((len(vectors), 1 + k, self.max_tokens), np.float32)
        draws[:, 0] = GREEDY
        texts = self.model.texts(self.model.sample(self._soft(vectors).detach(), self._contexts(drafts), draws))
        return [texts[start : start + 1 + k] for start in range(0, len(texts), 1 + k)]

    def encode(self, texts: Sequence[str], mean: States) -> States:
        """(row, dim), with BOS and without the prefix. An empty text gets `mean`, which scores as unrelated."""
        states = np.tile(mean, (len(texts), 1))
        if said := [row for row, text in enumerate(texts) if text]:
            states[said] = self.model.encode([texts[row] for row in said], self.info.layer, self.info.pooling)
        return states

    def _tensor(self, array: States) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.model.device)

    def _soft(self, vectors: States) -> Tensor:
        projected = self._tensor(vectors) @ self.projection.T
        return torch.cat([projected[:, None], self.embeddings.expand(len(vectors), -1, -1)], dim=1)

    def _contexts(self, drafts: Sequence[str]) -> list[list[int]]:
        if self.info.separator is None:
            return [[] for _ in drafts]
        separator, *tokens = self.model.tokens([self.info.separator, *drafts])
        return [ids[: self.max_tokens] + separator for ids in tokens]

    @torch.no_grad()
    def _losses(self, vectors: States | None, drafts: Sequence[str], targets: list[list[int]]) -> NDArray[np.float64]:
        """Without vectors, the model sees BOS alone."""
        losses = np.empty(len(targets))
        order = np.argsort([len(target) for target in targets])
        most = min(_SCORED_ROWS, _SCORED_TOKENS // max(map(len, targets)))
        for part in np.array_split(order, -(-len(order) // most)):
            rows = part.tolist()
            if vectors is None:
                soft, contexts = self.model.start.expand(len(rows), 1, -1), [list[int]() for _ in rows]
            else:
                soft, contexts = self._soft(vectors[rows]), self._contexts([drafts[row] for row in rows])
            losses[rows] = self.model.losses(soft, contexts, [targets[row] for row in rows]).cpu().numpy()
        return losses


def shifted(vectors: States, drafts: Sequence[str]) -> tuple[States, list[str]]:
    """Each row gets the next row's. The rows are in a random order and of different groups, so none keeps its own."""
    return np.roll(vectors, -1, axis=0), [*drafts[1:], drafts[0]]


_INPUTS = {
    "own": "own vector",
    "shuffled": "shuffled vector",
    "shuffled_both": "shuffled vector and draft",
    "none": "no prefix",
    "gain": "shuffled less own",
}


def entropy_rows(entropies: dict[str, Estimate]) -> list[Row]:
    return [{"input": label} | entropies[name].columns("nats") for name, label in _INPUTS.items() if name in entropies]


def entropy_findings(entropies: dict[str, Estimate], what: str) -> list[str]:
    own, shuffled, none, gain = (entropies[name] for name in ("own", "shuffled", "none", "gain"))
    verdict = "The prefix reads the vector" if gain.low > 0 else "There is no sign that the prefix reads the vector"
    findings = [
        f"Cross-entropy of {what}, in nats a token: {own.value:.3f} with their own vectors, {shuffled.value:.3f} with "
        f"shuffled ones, and {none.value:.3f} without a prefix.",
        f"{verdict}: the right one saves {gain:+} nats a token against a shuffled one. Only that difference is about "
        "the vector; the drop from no prefix also holds the style of the training texts.",
    ]
    if both := entropies.get("shuffled_both"):
        findings.append(f"The shuffled vector keeps the right draft. With the draft shuffled too: {both.value:.3f}.")
    return findings
