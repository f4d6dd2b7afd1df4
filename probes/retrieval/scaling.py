"""R@1 and the gaps between layers against the number of training images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...store.artefacts import Artefacts
from ...store.reader import Store
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose, within
from ..checkpoints import remembered
from ..reports.report import Chart, Origin, Report, Row
from ..reports.shelf import list_reports, load_report, save_report
from ..workers import Steps, run_tasks
from . import methods
from .findings import Preference, claim, preferences
from .fitting import FITTED, LayerProbes, Outcome, Plan, profile_layer
from .heads import POOLINGS
from .pairs import MIN_ROWS, Split, left_out, split_store
from .ranking import Embedded, Ranks
from .statistics import Estimate, estimate, hits

SMALLEST = 2 * MIN_ROWS
DEFAULT_POINTS = 5
MAX_SEEDS = 100
METHOD = (
    "For seed s, default_rng(100 + s) draws n of the training images, with their captions. All layers share the "
    "draws and the held-out rows. cca tunes on a fifth of each draw and refits on all of it. r1 is the mean over "
    "seeds, and r1_sd the standard deviation between them; the intervals are over queries. gap is the layer's R@1 "
    "less the same probe's at the reference layer, which by default is cosine's best on validation rows. void marks a "
    "size at which no layer of a probe beats cosine at that best layer, on held-out rows."
)
CHARTS = [
    Chart("Held-out R@1 by training images", "n", "r1", ["layer"], "setting", levels=["cosine_r1"], log="x"),
    Chart("R@1 less the reference layer's", "n", "gap", ["layer"], "setting", log="x"),
]
Runs = dict[tuple[str, str, int, int], list[list[int]]]
"""By probe, pooling, layer and size: each seed's ranks."""


def scaling(
    store: StoreLike,
    *,
    sizes: Sequence[int] | None = None,
    seeds: int = 3,
    layers: Sequence[int] | None = None,
    reference: int | None = None,
    probes: Sequence[str] | None = None,
    poolings: Sequence[str] | None = None,
    holdout: int | None = None,
    seed: int = 0,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Refit `infonce` and `cca` on `seeds` draws of each size; by default all training images, halved four times.

    `layers` are by default those that the newest profile prefers, or five spread over the depth. Gaps are taken from
    the layer `reference`. `seed` is the split's.
    """
    store = as_store(store)
    wanted = _default_layers(store, out) if layers is None else choose("layer", layers, store.layers)
    layers = choose("layer", wanted if reference is None else [*wanted, reference], store.layers)
    split, omitted = split_store(store, layers, holdout=holdout, seed=seed)
    artefacts = artefacts_of(store, out)
    if sizes is None:
        sizes = [len(split.train) >> step for step in range(DEFAULT_POINTS) if len(split.train) >> step >= SMALLEST]
    sizes = sorted({within("A training size", size, SMALLEST, len(split.train)) for size in sizes or [0]})
    plan = Plan(
        split, choose("probe", probes, FITTED), choose("pooling", poolings, POOLINGS), seed, artefacts.objects.url
    )
    items = [(layer, n, s) for n in sizes for layer in layers for s in range(within("seeds", seeds, 1, MAX_SEEDS))]
    steps = Steps(progress, len(layers) + len(items))
    cosines = run_tasks(profile_layer, store, replace(plan, probes=["cosine"]), layers, steps)
    controls = {p.best.head.pooling or "": p for p in preferences([outcome for layer in cosines for outcome in layer])}
    runs: Runs = defaultdict(list)
    for (layer, size, _), results in zip(items, run_tasks(_fit_draw, store, plan, items, steps)):
        for (probe, pooling), result in results.items():
            runs[probe, pooling, layer, size].append(result.ranks)
    report = _report(runs, controls, reference)
    report.findings += left_out(omitted)
    report.method += [methods.PROBES[probe] for probe in plan.probes]
    report.origins, report.counts = [Origin.of(store)], split.counts() | omitted
    report.settings = {"layers": layers, "sizes": sizes, "seeds": seeds, "seed": seed, "split": split.digest}
    return save_report(report, artefacts)


def _default_layers(store: Store, out: Url | None) -> list[int]:
    if list_reports(store, kind="profile", out=out):
        preferred = load_report(store, "profile", out=out).tables["preferences"]
        if len(layers := {row["layer"] for row in preferred} - {None}) > 1:
            return sorted(layers)
    places = np.linspace(0, len(store.layers) - 1, DEFAULT_POINTS).round().astype(int)
    return [store.layers[place] for place in np.unique(places)]


def _fit_draw(store: Store, plan: Plan, item: tuple[int, int, int]) -> dict[tuple[str, str], Ranks]:
    layer, size, seed = item
    whole = plan.split
    drawn = np.random.default_rng(100 + seed).choice(len(whole.train), size, replace=False)
    tuning = max(MIN_ROWS, min(len(whole.validation), size // 5))
    fit, validation, train = (whole.train.take(part) for part in (drawn[tuning:], drawn[:tuning], drawn))
    split = Split(fit, validation, train, whole.test, f"{whole.digest}-{size}-{seed}")
    probes = LayerProbes(store, replace(plan, split=split, seed=seed), layer)

    def score(probe: str, pooling: str) -> Ranks:
        pool = whole.test.first_captions()
        return Embedded.through(probes.towers(probe, pooling), probes.sources(pooling), pool).ranks("images")

    return {
        (probe, pooling): remembered(
            Artefacts(plan.out), f"scaling-{probes.draft(probe, pooling).id}", Ranks, partial(score, probe, pooling)
        )
        for pooling in plan.poolings
        for probe in plan.probes
    }


def _over_seeds(name: str, values: np.ndarray) -> Row:
    """`values` is (seed, query)."""
    deviation = float(values.mean(axis=1).std(ddof=1)) if len(values) > 1 else None
    return estimate(values.mean(axis=0)).columns(name) | {f"{name}_sd": deviation}


def _report(runs: Runs, controls: dict[str, Preference], reference: int | None) -> Report:
    rows, by_seed = [], []
    for probe, pooling, layer, size in sorted(runs):
        control: Outcome = controls[pooling].best
        base = control.head.inputs["texts"][0][0] if reference is None else reference
        key = {"layer": layer, "probe": probe, "pooling": pooling, "n": size}
        ranks, floor = runs[probe, pooling, layer, size], float(hits(control.test[""].ranks).mean())
        peak = max(hits(run).mean() for (p, q, _, n), run in runs.items() if (p, q, n) == (probe, pooling, size))
        rows.append(
            key
            | _over_seeds("r1", hits(ranks))
            | _over_seeds("gap", hits(ranks) - hits(runs[probe, pooling, base, size]))
            | {"reference_layer": base, "median": float(np.median(ranks, axis=1).mean()), "cosine_r1": floor}
            | {"void": bool(peak <= floor), "chance_r1": 1 / len(ranks[0]), "setting": f"{probe}, {pooling}"}
        )
        by_seed += [key | {"seed": seed, "r1": float(hits(run).mean())} for seed, run in enumerate(ranks)]
    findings, claims = [], []
    for setting in dict.fromkeys(row["setting"] for row in rows):
        sentence, found = _trend([row for row in rows if row["setting"] == setting], runs)
        findings.append(sentence)
        claims += found
    return Report(
        kind="scaling",
        rows=rows,
        findings=findings,
        columns=["probe", "pooling", "layer", "n", "r1", "r1_sd", "gap", "gap_low", "gap_high", "cosine_r1", "void"],
        method=[METHOD, methods.RANKS, methods.INTERVALS],
        tables={"runs": by_seed, "claims": claims},
        charts=CHARTS,
    )


def _trend(rows: list[Row], runs: Runs) -> tuple[str, list[Row]]:
    """Of one probe and pooling: its highest layer, and the gap of its highest other than the reference."""
    fewest, most = min(row["n"] for row in rows), max(row["n"] for row in rows)
    ranked = sorted((row for row in rows if row["n"] == most), key=lambda row: -row["r1"])
    top = ranked[0]
    label, base = f"{top['probe']} ({top['pooling']})", top["reference_layer"]

    def scores(layer: int, size: int) -> np.ndarray:
        return hits(runs[top["probe"], top["pooling"], layer, size]).mean(axis=0)

    def growth(layer: int) -> np.ndarray:
        return scores(layer, most) - scores(layer, fewest)

    sentence = f"{label} is highest at layer {top['layer']}: R@1 {top['r1']:.3f} with {most:,} images"
    claims = []
    if fewest < most:
        sentence += f", from {scores(top['layer'], fewest).mean():.3f} with {fewest:,}"
        claims.append(claim(f"{label} improves with more training images", estimate(growth(top["layer"]))))
    if other := next((row for row in ranked if row["layer"] != base), None):
        lead = Estimate(other["gap"], other["gap_low"], other["gap_high"])
        sentence += f". Layer {other['layer']} less layer {base} is then {lead:+}"
        sentence += "" if lead.nonzero else ", within noise"
        if fewest < most:
            change = estimate(growth(other["layer"]) - growth(base))
            sentence += f"; that gap changed with size by {change:+}"
            claims.append(claim(f"{label}: more training images favour another layer over the reference", change))
    return sentence + (". It is void: it does not beat cosine." if top["void"] else "."), claims
