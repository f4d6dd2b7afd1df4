"""Is this property in the model, where, and how explicitly?"""

from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from ...store.artefacts import Artefacts
from ...store.columns import IMPORTED
from ...store.errors import InputError, MismatchError, NotFoundError
from ...store.reader import Store
from ...store.recipe import fingerprint
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose, within
from ..kinship import codes
from ..reports.report import Origin, Report
from ..reports.shelf import save_report
from ..retrieval.heads import Rows, done_at
from ..workers import Steps, run_tasks
from . import findings, saved
from .confounds import study_confound
from .examples import TASKS, Examples, Selection, Tally, select
from .fitting import Outcome, Plan, probe_layer
from .labels import Labels, locate_label, read_labels
from .scores import Evidence
from .verdicts import Judge

MAX_VALUES = 2**30
"""Rows times (width + classes): a worker holds about three times this many float32 values."""


def probe(
    store: StoreLike,
    label: str,
    *,
    labels: Labels | None = None,
    id_column: str | None = None,
    encoding: str = "utf-8-sig",
    on: str | None = None,
    pooling: str = "mean",
    task: str | None = None,
    layers: Sequence[int] | None = None,
    probes: Sequence[str] | None = None,
    group: str | None = None,
    split: str | None = None,
    holdout: float | None = None,
    limit: int | None = None,
    confound: str | None = None,
    control: StoreLike | None = None,
    seed: int = 0,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Fit a linear probe and an MLP at each layer, beside their controls; judge each layer; save the probes.

    `label`, `group`, `split` and `confound` name columns, of the store or of `labels`: a file joined by id, or a
    mapping from id to label. `task` is "classes" or "numbers". `holdout` is the share of groups to hold out, by
    default a fifth. `control` is a store of the same rows from random weights. Layer 0 and the linear probe always
    run. Finished fits are kept, so calling again resumes.
    """
    store = as_store(store)
    layers = sorted({*choose("layer", layers, store.layers), *store.layers[: 0 in store.layers]})
    asked = _selection(label, task, group, split, holdout, limit, seed)
    cells = locate_label(store, label, on, None if labels is None else read_labels(labels, label, id_column, encoding))
    choose("pooling", [pooling], cells.collection.poolings)
    examples, tally = select(cells, done_at(cells.collection, layers), asked)
    if len(examples.rows) > (most := MAX_VALUES // (store.recipe.width + len(examples.classes))):
        raise InputError(f"A probe of this width takes {most:,} rows, not {len(examples.rows):,}: give --limit.")
    types = codes(cells["word"][examples.rows]) if examples.on == "words" else None
    if types is not None and (unseen := 1 - np.isin(types[examples.test], types[examples.fit]).mean()) > 0.5:
        tally.notes.append(
            f"{unseen:.0%} of the held-out words are new to the probe. No probe can learn the control task for those, "
            "so a high selectivity means little here."
        )
    kinds = list(dict.fromkeys(["linear", *choose("probe", probes, saved.PROBES)]))
    artefacts = artefacts_of(store, out)
    studied = study_confound(confound, cells[confound][examples.rows], examples) if confound else None
    control = None if control is None else as_store(control)
    matched = _same_rows(store, control, examples, layers) if control else None
    plan = _plan(store, artefacts, asked, examples, pooling, kinds, types)
    steps = Steps(progress, len(layers) * (2 if control else 1))
    outcomes, untrained = _sweep(store, plan, layers, steps), []
    if control and matched:
        digest = fingerprint([plan.digest, control.manifest.uid])[:12]
        untrained = _sweep(
            control, replace(plan, examples=matched, controls={}, digest=digest, keep=False), layers, steps
        )
    evidence = Evidence(codes(examples.groups[examples.test]), len(outcomes))
    report = _report(Judge(plan, evidence, outcomes, untrained, studied, types), tally)
    report.origins = [Origin.of(store)]
    report.settings = asdict(asked) | {"on": examples.on, "pooling": pooling, "layers": layers} | report.settings
    report.settings |= {"confound": confound, "control": control.url if control else None}
    return save_report(report, artefacts)


def _selection(
    label: str,
    task: str | None,
    group: str | None,
    split: str | None,
    holdout: float | None,
    limit: int | None,
    seed: int,
) -> Selection:
    if holdout is not None and (split or not 0.05 <= holdout <= 0.9):
        raise InputError("--holdout is a share from 0.05 to 0.9, and does not go with --split.")
    return Selection(
        label=label,
        task=None if task is None else choose("task", [task], TASKS)[0],
        group=group,
        split=split,
        holdout=holdout or 0.2,
        limit=None if limit is None else within("The limit", limit, 1),
        seed=within("The seed", seed, 0),
    )


def _plan(
    store: Store,
    artefacts: Artefacts,
    asked: Selection,
    examples: Examples,
    pooling: str,
    kinds: list[str],
    types: Rows | None,
) -> Plan:
    lists = [values.tolist() for values in (examples.rows, examples.targets, examples.groups)]
    sizes = examples.fitted, examples.validated
    run = saved.Run(store.recipe, asked.label, examples.on, pooling, examples.classes, *lists, *sizes)  # type: ignore[call-arg]
    digest = fingerprint([store.manifest.uid, asked.seed, vars(run) | {"recipe": store.recipe.digest}])[:12]
    saved.save_run(artefacts, digest, run)
    controls = {"shuffled": examples.shuffled(asked.seed)}
    if types is not None:
        controls["control_task"] = examples.by_type(types, asked.seed)
    return Plan(asked.label, examples, controls, pooling, kinds, asked.seed, digest, artefacts.objects.url)


def _sweep(store: Store, plan: Plan, layers: list[int], steps: Steps) -> list[Outcome]:
    return [outcome for layer in run_tasks(probe_layer, store, plan, layers, steps) for outcome in layer]


def _same_rows(store: Store, control: Store, examples: Examples, layers: list[int]) -> Examples:
    """The examples as rows of the control store, which must differ from the store in its weights alone."""
    ours, theirs = store.recipe.weights, control.recipe.weights
    if control.manifest.uid == store.manifest.uid or (ours and not (theirs or "").startswith("random")):
        raise InputError(f"{control.name} is no control: make one with `layertap extract --random-weights`.")
    store.recipe.require(replace(control.recipe, weights=ours), control.name)
    own, other = store[examples.on], control[examples.on]
    try:
        rows = other.locate(own.ids[examples.rows].tolist())
        for layer in layers:
            other.select(layer, "mean", rows, None)
    except NotFoundError as error:
        raise InputError(f"The control {control.name} needs the same rows and layers. {error}") from None
    for row, mine, its in zip(rows, own.column("content_hash")[examples.rows], other.column("content_hash")[rows]):
        if mine != its and not mine.startswith(IMPORTED) and not its.startswith(IMPORTED):
            raise MismatchError(f"{other.ids[row]!r} has other content in the control {control.name}.")
    return replace(examples, rows=rows)


def _report(judge: Judge, tally: Tally) -> Report:
    plan, examples, rows = judge.plan, judge.plan.examples, judge.rows()
    best = findings.best(rows, "linear")
    (predicted,) = [np.array(o.predicted) for o in judge.outcomes if (o.layer, o.probe) == (best["layer"], "linear")]
    tables = {"classes": [], "strata": judge.confound.table(predicted, judge.truth) if judge.confound else []}
    for number, name in enumerate(examples.classes):
        hits = predicted[judge.truth == number] == number
        counts = {"train": int((examples.targets[examples.fit] == number).sum()), "held_out": len(hits)}
        tables["classes"].append({"class": name} | counts | {"recall": float(hits.mean()) if len(hits) else None})
    sizes = {"train": examples.fitted, "validation": examples.validated, "held_out": len(judge.truth)}
    return Report(
        kind="probe",
        rows=rows,
        findings=findings.findings(plan, rows) + tally.notes,
        columns=[name for name in findings.COLUMNS if rows[0].get(name) is not None],
        method=findings.method(rows),
        settings={"task": TASKS[not examples.classes], "probes": plan.probes, "best_layer": best["layer"]},
        counts=sizes | {"held_out_groups": int(judge.evidence.groups.max()) + 1} | tally.counts,
        tables={name: [{"layer": best["layer"]} | row for row in table] for name, table in tables.items()},
        charts=findings.charts(examples),
    )
