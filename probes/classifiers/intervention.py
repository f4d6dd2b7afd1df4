"""Does the model use it? A probe's directions, erased or pushed along in the real forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from ... import extractor
from ...store.errors import InputError, ModelError
from ...store.reader import Store
from ..algebra import array, tensor
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose, within
from ..kinship import codes
from ..reports.report import Origin, Report, Row
from ..reports.shelf import save_report
from ..workers import Steps
from . import edits, effects
from .edits import Edit
from .effects import Effects
from .examples import Examples
from .linear import Features
from .saved import Probe, ProbeInfo, list_probes, open_probes, resolve_probe
from .scores import Evidence, credits

if TYPE_CHECKING:
    from ...extractor import Backbone
    from ...extractor.packing import Item

MAX_ROWS = 100_000
MAX_DRAWS = 999
MAX_STRENGTH = 100


@dataclass(frozen=True)
class _Asked:
    method: str
    toward: str | None
    strength: float | None
    tokens: list[str] | None
    prompt: str | None
    at: str | None
    draws: int
    seed: int


def intervene(
    store: StoreLike,
    label: str | None = None,
    *,
    layers: Sequence[int] | Literal["all"] | None = None,
    on: str | None = None,
    probe: str = "linear",
    method: str = "leace",
    toward: str | None = None,
    strength: float | None = None,
    tokens: Sequence[str] | None = None,
    prompt: str | None = None,
    at: str | None = None,
    limit: int = 100,
    draws: int = effects.DRAWS,
    seed: int = 0,
    backbone: Backbone | None = None,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Edit up to `limit` of a saved linear probe's held-out rows, one layer at a time, and measure the next token.

    By default at the probe's best layer. `method` is "leace", "project", or "push", which goes `strength` (2)
    standard deviations `toward` a class. `tokens` is two words, for their logit difference. `prompt` follows each
    row unedited. For words, `at` is "word" or "end": where the text stops. `backbone` is the store's model, if loaded.
    """
    store = as_store(store)
    artefacts, listed = artefacts_of(store, out), list_probes(store, out=out)
    probes = open_probes(artefacts, _chosen(store, listed, label, probe, layers, on))
    asked = _Asked(method, toward, strength, None if tokens is None else list(tokens), prompt, at, draws, seed)
    asked = _checked(asked, probes)
    run = probes[0].run
    rows, targets, groups = map(np.array, (run.rows, run.targets, run.groups))
    examples = Examples(run.on, rows, targets, run.classes, groups, run.fitted, run.validated)
    held = np.arange(len(rows))[examples.test]
    held = np.random.default_rng(seed).permutation(held)[: within("The limit", limit, 10, MAX_ROWS)]
    arms = [_arms(store, found, examples, asked) for found in probes]
    backbone = backbone or extractor.Backbone.of(store.recipe)
    store.recipe.require(backbone.recipe)
    trial = _Trial(backbone, store, examples, held, run.pooling, asked)
    report = _report(trial, probes, arms, Steps(progress, len(probes) * len(held) * (draws + 2)))
    report.origins = [Origin.of(store)]
    report.settings |= {"label": run.label, "on": run.on, "pooling": run.pooling} | asdict(asked) | report.settings
    return save_report(report, artefacts)


def _chosen(
    store: Store,
    listed: list[ProbeInfo],
    label: str | None,
    probe: str,
    layers: Sequence[int] | Literal["all"] | None,
    on: str | None,
) -> list[ProbeInfo]:
    """The layers' probes, all of one run."""
    best = resolve_probe(store, listed, label, probe, None, on)
    if layers is None:
        return [best]
    siblings = {info.layer: info for info in listed if (info.run, info.probe) == (best.run, best.probe)}
    return [siblings[layer] for layer in choose("probed layer", None if layers == "all" else layers, sorted(siblings))]


def _checked(asked: _Asked, probes: list[Probe]) -> _Asked:
    """With the defaults filled in."""
    run, method = probes[0].run, choose("method", [asked.method], edits.METHODS)[0]
    toward, strength, at = asked.toward, asked.strength, asked.at
    if probes[0].info.probe != "linear":
        raise InputError("Only a linear probe has directions to intervene on.")
    if asked.tokens is not None and (len({*asked.tokens} - {""}) != 2 or len(asked.tokens) != 2):
        raise InputError("Name two different tokens, such as --tokens is,are.")
    if method == "push":
        if not 0 < abs(strength := 2.0 if strength is None else strength) <= MAX_STRENGTH:
            raise InputError(f"The strength must be from -{MAX_STRENGTH} to {MAX_STRENGTH}, and not 0.")
        if (toward is None) == bool(run.classes):
            raise InputError(
                "A push needs --toward CLASS for classes. For numbers, the strength's sign says which way."
            )
        if toward is not None:
            choose("class", [toward], run.classes)
    elif (toward, strength) != (None, None):
        raise InputError("--toward and --strength go with --method push.")
    if run.on == "words":
        (at,) = choose("place", [at or ("end" if asked.prompt else "word")], ("word", "end"))
    elif at not in (None, "end"):
        raise InputError("--at word is for probes on words.")
    draws, seed = within("The number of draws", asked.draws, 1, MAX_DRAWS), within("The seed", asked.seed, 0)
    return _Asked(method, toward, strength, asked.tokens, asked.prompt, at or "end", draws, seed)


def _arms(store: Store, probe: Probe, examples: Examples, asked: _Asked) -> list[Edit]:
    """The probe's edit, then the random ones."""
    states = store[examples.on].read(probe.info.layer, probe.run.pooling, rows=examples.rows[examples.fit])
    features, generator = Features(tensor(states), examples.fitted), torch.Generator().manual_seed(asked.seed)
    if asked.method == "leace":
        edit = edits.leace(features, examples)
    elif asked.strength is None:
        edit = edits.project(probe, features)
    else:
        edit = edits.push(probe, features, examples.classes.index(asked.toward) if asked.toward else 0, asked.strength)
    return [edit, *(edits.random_like(edit, features, asked.method == "leace", generator) for _ in range(asked.draws))]


class _Trial:
    """The chosen held-out rows, ready to run under any edit."""

    def __init__(
        self, backbone: Backbone, store: Store, examples: Examples, held: np.ndarray, pooling: str, asked: _Asked
    ) -> None:
        from ...extractor import interventions

        def items(places: np.ndarray) -> Iterator[Item]:
            rows, whole = examples.rows[places].tolist(), asked.at == "end"
            return interventions.stored_items(backbone, store, examples.on, rows, pooling, asked.prompt, whole)

        if examples.on != "images":  # similar lengths share a batch
            held = held[np.argsort([len(item.ids) for item in items(held)], kind="stable")]
        self.examples, self.asked, self.truth, self.groups = (
            examples,
            asked,
            examples.targets[held],
            examples.groups[held],
        )
        first = next(items(held[:1]))
        self.tokens = [interventions.single_token(backbone, word, first) for word in asked.tokens or []]
        with backbone.lock:
            self.token_texts = [backbone.tokenizer.decode([token]) for token in self.tokens]
        self.passes = lambda: (interventions.Passes(backbone, batch) for batch in interventions.batches(items(held)))

    def measure(self, layer: int, arms: list[Edit], steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """(2, arm, row) KL and logit difference, and (2, row, dim) pooled states before and after the probe's edit."""
        measured, pooled = [], []
        for passes in self.passes():
            values: list[Tensor] = []
            states: list[Tensor] = []
            for arm in chain([None], arms):
                logits, mean = passes.run(layer, arm)
                if arm is None:
                    before = logits.double().log_softmax(1)
                values.append(self._compare(before, logits.double().log_softmax(1)))
                states += [mean] * (len(states) < 2)
                steps.advance(len(logits))
            measured.append(array(torch.stack(values, 1)))
            pooled.append(array(torch.stack(states)))
        if not np.isfinite(result := np.concatenate(measured, 2)).all():
            raise ModelError(f"The model's output overflowed under the edit at layer {layer}: use a smaller one.")
        return result, np.concatenate(pooled, 1)

    def _compare(self, before: Tensor, after: Tensor) -> Tensor:
        first, second = self.tokens or (0, 0)
        return torch.stack([(before.exp() * (before - after)).sum(1).clamp(min=0), after[:, first] - after[:, second]])


def _report(trial: _Trial, probes: list[Probe], arms: list[list[Edit]], steps: Steps) -> Report:
    rows: list[Row] = []
    by_class: list[Row] = []
    asked, classes, evidence = trial.asked, trial.examples.classes, Evidence(codes(trial.groups), len(probes))
    measured = [trial.measure(probe.info.layer, own, steps) for probe, own in zip(probes, arms)]
    tried = [Effects(kl, difference if trial.tokens else None, evidence) for (kl, difference), _ in measured]
    for probe, own, found, (_, pooled) in zip(probes, arms, tried, measured):
        row = {"layer": (layer := probe.info.layer), "method": asked.method} | found.row(probe.info.informative, tried)
        for name, outputs in zip(("probe_score", "probe_score_after"), map(probe.outputs, pooled)):
            row[name] = float(credits(outputs.argmax(1) if classes else outputs[:, 0], trial.truth).mean())
        size = float(np.linalg.norm(pooled[1] - pooled[0], axis=1).mean())
        rows.append(row | {"rank": len(own[0].write), "size": size, "probe": probe.info.name})
        by_class += [
            {"layer": layer, "class": classes[at]} | found.among(trial.truth == at)
            for at in (np.unique(trial.truth) if classes else [])
        ]
    how = {"leace": "Erased by LEACE", "project": "Erased by projection"}.get(
        asked.method, f"Pushed by {asked.strength} standard deviations" + f" toward {asked.toward!r}" * bool(classes)
    )
    opening = (
        f"{how}: {probes[0].run.label!r} in {len(trial.truth):,} held-out {trial.examples.on}, beside {asked.draws} "
    )
    opening += "random edits of the same rank and size. " + (
        "The logit difference is {!r} less {!r}.".format(*trial.token_texts)
        if trial.tokens
        else "KL shows that the output depends on these directions, not how: name two --tokens to see that."
    )
    return Report(
        kind="intervene",
        rows=rows,
        findings=[opening, *map(effects.sentence, rows)],
        columns=[name for name in effects.COLUMNS if name in rows[0]],
        method=[effects.METHODS[asked.method], *effects.METHOD],
        settings={"layers": [row["layer"] for row in rows]},
        counts={"rows": len(trial.truth), "groups": len(np.unique(trial.groups))},
        tables={"classes": by_class},
        charts=effects.CHARTS,
    )
