"""The depth profile: every probe at every layer, with its controls."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...store.reader import Store
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose
from ..reports.report import Chart, Origin, Report, Row
from ..reports.shelf import save_report
from ..workers import Steps, run_tasks
from . import catalogue, methods
from .exposure import save_exposure
from .findings import Preference, disagreement_sentences, disagreements, preferences, profile_claims
from .fitting import LAYER_PROBES, Outcome, Plan, profile_layer
from .fused import fuse, fused_inputs
from .heads import POOLINGS
from .pairs import Split, left_out, split_store
from .statistics import hits, summarise

PROBES = (*LAYER_PROBES, "fused")
COLUMNS = ["layer", "probe", "pooling", "void", "r1", "r1_low", "r1_high", "r5", "r10", "median", "t2i_r1"]
COLUMNS += ["five_r1", "five_t2i_r1", "shuffled_r1", "ties", "validation_mrr"]
_BY_PROBE = Chart("", "layer", "r1", ["probe"], "pooling")
CHARTS = [
    replace(_BY_PROBE, title="Image to caption: held-out R@1, with 95% intervals", levels=["chance_r1", "shuffled_r1"]),
    replace(_BY_PROBE, title="Caption to image: held-out R@1", y="t2i_r1", levels=["chance_r1"]),
    replace(_BY_PROBE, title="Image to caption: median rank", y="median", levels=["chance_median"], log="y"),
]


def profile(
    store: StoreLike,
    *,
    holdout: int | None = None,
    validation: int | None = None,
    layers: Sequence[int] | None = None,
    probes: Sequence[str] | None = None,
    poolings: Sequence[str] | None = None,
    captions: str = "all",
    seed: int = 0,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Fit and score the probes at each layer and text pooling, save their heads, and make the best the default.

    `holdout` and `validation` count images: by default a quarter of all and a fifth of the rest, 1,000 at most.
    `cosine` always runs, as the control, and `fused` brings `cca`. `captions` ("all" or "first") is what those two
    train on. Finished heads are kept, so calling again resumes. `out` takes all that would be saved in the store.
    """
    store = as_store(store)
    layers = choose("layer", layers, store.layers)
    wanted = {"cosine", *choose("probe", probes, PROBES)}
    probes = [probe for probe in PROBES if probe in wanted or (probe == "cca" and "fused" in wanted)]
    artefacts = artefacts_of(store, out)
    split, omitted = split_store(store, layers, holdout=holdout, validation=validation, seed=seed)
    plan = Plan(
        split=split,
        probes=[probe for probe in probes if probe in LAYER_PROBES],
        poolings=choose("pooling", poolings, POOLINGS),
        seed=seed,
        captions=choose("choice of captions", [captions], ("all", "first"))[0],
        out=artefacts.objects.url,
    )
    save_exposure(artefacts, store, split)
    steps = Steps(progress, len(layers) + ("fused" in probes))
    outcomes = [outcome for layer in run_tasks(profile_layer, store, plan, layers, steps) for outcome in layer]
    if "fused" in probes:
        outcomes += run_tasks(fuse, store, plan, [fused_inputs(outcomes)], steps)
    preferred = preferences(outcomes)
    void = {outcome.head.name for preference in preferred if preference.fault for outcome in preference.outcomes}
    heads = [replace(o.head, void=o.head.name in void, store_version=store.version) for o in outcomes]
    report = _report(store, split, preferred, omitted)
    report.rows = [_row(outcome, split, outcome.head.name in void) for outcome in outcomes]
    report.columns = [name for name in COLUMNS if name in report.rows[0]]
    report.method += [methods.PROBES[probe] for probe in probes]
    report.settings = {"layers": layers, "probes": probes, "poolings": plan.poolings, "captions": captions}
    report.settings |= {"seed": seed, "split": split.digest}
    report.default_head = catalogue.publish(artefacts, heads)
    report.findings.append(f"The default head is {report.default_head}, the best on validation rows.")
    return save_report(report, artefacts)


def _row(outcome: Outcome, split: Split, void: bool) -> Row:
    head = outcome.head
    return (
        {"layer": head.layer, "probe": head.probe, "pooling": head.pooling}
        | summarise(outcome.test, split.test.owners)
        | {"validation_mrr": outcome.validation.mrr, "validation_r1": float(hits(outcome.validation.ranks).mean())}
        | {"void": void, "head": head.name, "head_id": head.id}
        | head.settings
    )


def _report(store: Store, split: Split, preferred: list[Preference], omitted: dict[str, int]) -> Report:
    hashes = store["texts"].column("content_hash")
    known = set(hashes[split.train.texts])
    repeated = sum(value in known for value in hashes[split.test.texts])
    shared = int((np.unique(hashes[split.test.first_captions().texts], return_counts=True)[1] - 1).sum())
    compared = disagreements(preferred)
    findings = [
        f"{len(split.test):,} images are held out (chance R@1 {1 / len(split.test):.3f}); {len(split.train):,} train "
        f"the heads, {len(split.validation):,} of them as validation rows. R@1 is image to first caption, "
        "with a 95% interval.",
        *(preference.sentence() for preference in preferred),
        *disagreement_sentences(compared),
        *left_out(omitted),
    ]
    if shared:
        findings.append(f"Held-out first captions that repeat another's: {shared:,}. Their ties count as misses.")
    if repeated:
        findings.append(f"Held-out captions that a training photo also has, word for word: {repeated:,}.")
    return Report(
        kind="profile",
        rows=[],
        findings=findings,
        columns=COLUMNS,
        method=[methods.SPLIT, methods.RANKS, methods.INTERVALS, methods.GATE],
        origins=[Origin.of(store)],
        counts=split.counts() | omitted | {"holdout_captions_also_in_training": repeated},
        tables={
            "preferences": [preference.row() for preference in preferred],
            "disagreements": compared,
            "claims": profile_claims(preferred, compared),
        },
        charts=CHARTS,
    )
