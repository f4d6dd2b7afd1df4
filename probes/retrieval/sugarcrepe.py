"""SugarCrepe: does a layer tell a caption from its hard negative, and does it need the photo to do so?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...store.artefacts import Artefacts
from ...store.errors import InputError
from ...store.reader import Store, open_store
from ...store.recipe import fingerprint
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose
from ..checkpoints import remembered
from ..reports.report import Chart, Origin, Report, Row
from ..reports.shelf import save_report
from ..workers import Steps, run_tasks
from . import methods, wording
from .evaluation import Trial
from .exposure import Photos
from .findings import claim, preferences
from .fitting import FITTED, LayerProbes, Outcome, Plan
from .heads import POOLINGS, Tower, layer_inputs
from .pairs import left_out, split_store
from .triples import MACRO, Margins, Triples, find_triples

METHOD = (
    "A triple is a hit when the photo's cosine with the caption is greater than with the negative; a tie misses. macro "
    "is the plain mean of the splits. The cosine arm centres on the distinct photos and on the distinct texts of both "
    "kinds. Fitted arms train on another store, less the benchmark's photos (by content, id or file name), and are "
    "gated on that store's validation rows. A saved head is scored without its hub term, which ignores the photo. The "
    "mismatched arm shows each triple another of the photos; image_gain is accuracy less that. Intervals are 95% "
    "bootstraps over photos."
)
CHARTS = [
    Chart(title, "layer", y, ["probe"], "pooling", "summary", levels=levels)
    for title, y, levels in (
        ("Macro accuracy, with 95% intervals", "accuracy", ["chance", "blind"]),
        ("What the right photo adds: accuracy less the mismatched-image arm's", "image_gain", []),
        ("Accuracy on bag-identical pairs", "accuracy_identical", ["chance"]),
    )
] + [Chart("Accuracy by split", "layer", "accuracy", ["probe", "pooling"], "split", levels=["chance", "blind"])]


@dataclass(frozen=True)
class Job:
    triples: Triples
    poolings: list[str]
    train: str | None = None
    plan: Plan | None = None


@dataclass(frozen=True)
class Arm:
    layer: int | None
    probe: str
    pooling: str | None
    margins: Margins
    outcome: Outcome | None = None
    """On the training store's validation rows."""
    void: bool = False


def sugarcrepe(
    store: StoreLike,
    *,
    train: StoreLike | None = None,
    head: str | None = None,
    layers: Sequence[int] | None = None,
    probes: Sequence[str] | None = None,
    poolings: Sequence[str] | None = None,
    seed: int = 0,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Accuracy per split and layer: of cosine, of `probes` fitted on the store `train`, and of a saved `head`.

    With `head`, triples on photos that it trained on are excluded from every arm, and counted.
    """
    store, trainer = as_store(store), None if train is None else as_store(train)
    if trainer is None and set(probes or ()) - {"cosine"}:
        raise InputError("Fitted probes need a store to train on: give --train STORE.")
    shared = [layer for layer in store.layers if trainer is None or layer in trainer.layers]
    if not shared:
        raise InputError("The benchmark's store and the training store have no layer in common.")
    layers, artefacts = choose("layer", layers, shared), artefacts_of(store, out)
    trial = None if head is None else Trial.of(store, head, out, by_name=True)
    triples, omitted = find_triples(store, layers + (trial.head.layers if trial else []), trial.seen if trial else None)
    job, counts = Job(triples, choose("pooling", poolings, POOLINGS)), {"triples": len(triples)}
    if trainer is not None:
        store.recipe.require(trainer.recipe, trainer.name)
        split, dropped = split_store(trainer, layers, seed=seed, skip=_benchmark_photos(trainer, store), test=False)
        fitted = [probe for probe in choose("probe", probes, ("cosine", *FITTED)) if probe != "cosine"]
        job = replace(job, train=trainer.url, plan=Plan(split, fitted, job.poolings, seed, artefacts.objects.url))
        counts |= {"train_images": len(split.train), "validation_images": len(split.validation)}
        omitted |= {f"train_{cause}": count for cause, count in dropped.items()}
    arms = [arm for layer in run_tasks(_score_layer, store, job, layers, Steps(progress, len(layers))) for arm in layer]
    arms, shown = _gate(arms)
    if trial:
        info = trial.head.info
        margins = triples.margins(trial.head.towers, triples.sources(store, info.inputs))
        arms.append(Arm(None, info.name, None, margins, void=info.void))
        shown.append(arms[-1])
    report = _report(triples, arms, shown, tuned=trainer is not None)
    report.findings += left_out(omitted)
    report.origins, report.counts = [Origin.of(s) for s in (store, trainer) if s is not None], counts | omitted
    report.settings = {"layers": layers, "poolings": job.poolings, "train": job.train, "head": head, "seed": seed}
    report.method += [methods.PROBES[probe] for probe in job.plan.probes] + [methods.GATE] if job.plan else []
    return save_report(report, artefacts)


def _benchmark_photos(trainer: Store, store: Store) -> np.ndarray | None:
    """(row,) of the training store. A photo that the benchmark names counts even if its file was missing."""
    if "images" not in trainer:
        return None
    texts = store["texts"]
    named = set(texts.column("image_id")[np.isin(texts.column("role").astype(str), ["caption", "negative"])])
    held = Photos.of(store["images"], np.flatnonzero([id_ in named for id_ in store["images"].ids]))
    absent = sorted(named - {""} - set(held.ids))
    benchmark = Photos(held.ids + absent, held.hashes + [""] * len(absent), held.files + absent)
    return Photos.of(trainer["images"]).among(benchmark, by_name=True)


def _score_layer(store: Store, job: Job, layer: int) -> list[Arm]:
    triples, plan = job.triples, job.plan
    probes = LayerProbes(open_store(job.train), plan, layer) if job.train and plan else None
    digest = fingerprint([store.version, triples.places.tolist(), [rows.tolist() for rows in triples.rows.values()]])
    arms = []

    def score(probe: str, pooling: str) -> Arm:
        sources = triples.sources(store, layer_inputs(layer, pooling))
        fit = probes.fit(probe, pooling) if probes else None
        if fit is None or probe == "cosine":
            towers = {side: Tower(source.inputs, source.mean(source.rows)) for side, source in sources.items()}
        else:
            towers = fit.towers
        outcome = Outcome(probes.draft(probe, pooling), fit.validation, {}) if probes and fit else None
        return Arm(layer, probe, pooling, triples.margins(towers, sources), outcome)

    for pooling in job.poolings:
        if probes is None:
            arms.append(score("cosine", pooling))
            continue
        for probe in ["cosine", *probes.plan.probes]:
            name = f"sugarcrepe-{probes.draft(probe, pooling).id}-{digest[:12]}"
            arms.append(remembered(Artefacts(probes.plan.out), name, Arm, partial(score, probe, pooling)))
    return arms


def _gate(arms: list[Arm]) -> tuple[list[Arm], list[Arm]]:
    """The arms with their verdicts; and, given a training store, each probe's at the layer that it prefers there."""
    preferred = preferences([arm.outcome for arm in arms if arm.outcome])
    void = {outcome.head.name for p in preferred if p.fault for outcome in p.outcomes}
    arms = [replace(arm, void=arm.outcome is not None and arm.outcome.head.name in void) for arm in arms]
    return arms, [arm for arm in arms if any(arm.outcome is p.best for p in preferred)]


def _report(triples: Triples, arms: list[Arm], shown: list[Arm], *, tuned: bool) -> Report:
    rows: list[Row] = []
    summary: list[Row] = []
    for arm in arms:
        key: Row = {"layer": arm.layer, "probe": arm.probe, "pooling": arm.pooling}
        rows += (table := [key | row | {"void": arm.void} for row in triples.table(arm.margins)])
        summary.append(table[-1] | {str(row["split"]): row["accuracy"] for row in table})
    if not tuned:
        peaks = {arm.pooling: arm for _, arm in sorted(zip(summary, arms), key=lambda both: both[0][MACRO])}
        shown = [peaks[pooling] for pooling in POOLINGS if pooling in peaks] + shown
    findings = [
        f"{len(triples):,} triples on {len(triples.rows['images']):,} photos; {triples.identical.sum():,} are "
        f"bag-identical. Without any image, bigram counts score macro {triples.mean(triples.blind)}."
    ]
    claims = []
    for arm in shown:
        sentence, found = _verdict(triples, arm, tuned)
        findings.append(sentence)
        claims += found
    splits = np.unique(triples.splits).tolist()
    return Report(
        kind="sugarcrepe",
        rows=rows,
        findings=findings,
        columns=["layer", "probe", "pooling", "void", MACRO, "mismatched", "blind", *splits, "accuracy_identical"],
        shown="summary",
        method=[METHOD, wording.METHOD],
        tables={"summary": summary, "claims": claims},
        charts=CHARTS,
    )


def _verdict(triples: Triples, arm: Arm, tuned: bool) -> tuple[str, list[Row]]:
    matched, mismatched = arm.margins.hits()
    gain, lead = triples.mean(matched - mismatched), triples.mean(matched - triples.blind)
    label = f"{arm.probe} ({arm.pooling})" if arm.pooling else arm.probe
    why = "its best on the training store's validation rows" if tuned else "its highest here, so an optimistic figure"
    sentence = f"{label}{'' if arm.layer is None else f' at layer {arm.layer}, {why}'}: macro {triples.mean(matched)}; "
    sentence += f"{gain:+} against a mismatched photo, {lead:+} against the image-blind arm."
    if triples.identical.any():
        sentence += f" On bag-identical pairs: {triples.mean(matched, triples.identical)}."
    if arm.void:
        return f"{sentence} It is void: it failed the control gate.", []
    return sentence, [
        claim(f"SugarCrepe: {label} does better with the right photo", gain),
        claim(f"SugarCrepe: {label} beats the image-blind arm", lead),
    ]
