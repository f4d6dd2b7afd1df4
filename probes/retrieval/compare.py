"""Which findings hold on which backbone, from the stores' saved reports."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from ...store.errors import InputError, NotFoundError
from ...store.reader import Store
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store
from ..reports.report import Chart, Origin, Report, Row
from ..reports.shelf import list_reports, load_report, save_report
from ..workers import Steps

KINDS = ("profile", "scaling", "sugarcrepe", "crosslingual", "capacity")
UNTESTED = "not tested"
METHOD = (
    "Nothing is refitted. Each claim's verdict comes from the newest report of its kind in that store, where it was "
    "computed on held-out rows: yes or no when its paired 95% interval lies on one side of zero, and within noise when "
    "it does not. Depth is the layer's number over the model's last layer's. R@1 compares across stores only on the "
    "same data and at the same gallery size."
)
CHARTS = [
    Chart(
        f"Held-out R@1 by depth: {pooling} pooling",
        "depth",
        "r1",
        ["backbone"],
        "probe",
        "profiles",
        {"pooling": pooling},
    )
    for pooling in ("mean", "last")
]


def compare(stores: Sequence[StoreLike], *, out: Url | None = None, progress: Progress | None = None) -> Report:
    """One row for each claim and store. The report is saved in the first store, or in `out`.

    Reports are looked for in each store and in `out`.
    """
    if isinstance(stores, str) or len(opened := list({s.url: s for s in map(as_store, stores)}.values())) < 2:
        raise InputError("Give at least two different stores to compare.")
    steps, reports = Steps(progress, len(opened)), {}
    for label, store in zip(_labels(opened), opened):
        reports[label] = _newest(store, out)
        steps.advance()
    verdicts: dict[str, dict[str, Row]] = defaultdict(dict)
    for label, own in reports.items():
        for report in own:
            for row in report.tables.get("claims", []):
                verdicts[row["claim"]][label] = row | {"report": report.name, "out_of_date": report.out_of_date}
    rows = [
        {"claim": text, "backbone": label, "store": store.url, "holds": UNTESTED} | by_store.get(label, {})
        for text, by_store in verdicts.items()
        for label, store in zip(reports, opened)
    ]
    grid = [
        {"claim": text} | {label: by_store.get(label, {"holds": UNTESTED})["holds"] for label in reports}
        for text, by_store in verdicts.items()
    ]
    profiles = {label: report for label, own in reports.items() for report in own if report.kind == "profile"}
    preferred = _by_depth(profiles, "preferences")
    report = Report(
        kind="compare",
        rows=rows,
        findings=_findings(grid, list(reports)) + _depths(preferred) + _cautions(reports, profiles),
        columns=["claim", *reports],
        shown="verdicts",
        method=[METHOD],
        origins=[Origin.of(store) for store in opened],
        settings={"reports": [report.name for own in reports.values() for report in own]},
        tables={"verdicts": grid, "preferences": preferred, "profiles": _by_depth(profiles, "rows")},
        charts=CHARTS,
    )
    return save_report(report, artefacts_of(opened[0], out))


def _labels(stores: list[Store]) -> list[str]:
    """The models' names, with the stores' where those are not enough."""
    models = [store.recipe.model.rstrip("/").rsplit("/", 1)[-1] for store in stores]
    for labels in (models, [f"{model} ({store.name})" for model, store in zip(models, stores)]):
        if max(Counter([*labels, "claim"]).values()) == 1:
            return labels
    return [store.url for store in stores]


def _newest(store: Store, out: Url | None) -> list[Report]:
    found = {}
    shelves = {out, None if store.artefacts.listable() else out}
    places = [(info, place) for place in shelves for info in list_reports(store, out=place)]
    for info, place in sorted(places, key=lambda both: both[0].created):
        if info.kind in KINDS and info.origins[0].version.startswith(store.manifest.uid):
            found[info.kind] = info.name, place
    if not found:
        raise NotFoundError(f"{store.name} has no reports to compare: run `layertap profile` on it first.")
    return [load_report(store, found[kind][0], out=found[kind][1]) for kind in KINDS if kind in found]


def _by_depth(profiles: dict[str, Report], table: str) -> list[Row]:
    kept = ("probe", "pooling", "layer", "r1", "r1_low", "r1_high", "signal", "void")
    return [
        {"backbone": label}
        | {name: row[name] for name in kept if name in row}
        | {"depth": None if row["layer"] is None else row["layer"] / max(1, report.origins[0].recipe.depth)}
        for label, report in profiles.items()
        for row in report.table(table)
    ]


def _findings(grid: list[Row], labels: list[str]) -> list[str]:
    findings = []
    for row in grid:
        by_verdict = defaultdict(list)
        for label in labels:
            by_verdict[row[label]].append(label)
        if "yes" in by_verdict and by_verdict.keys() - {"yes", UNTESTED}:
            parts = (f"{verdict} on {', '.join(names)}" for verdict, names in by_verdict.items())
            findings.append(f"{row['claim']}: {'; '.join(parts)}.")
    tested = [{row[label] for label in labels} for row in grid if UNTESTED not in row.values()]
    everywhere, nowhere = sum(verdicts == {"yes"} for verdicts in tested), sum("yes" not in v for v in tested)
    return [
        f"Of {len(tested)} claims tested on every backbone, {everywhere} hold on all, "
        f"{len(tested) - everywhere - nowhere} on some and {nowhere} on none.",
        *findings,
    ]


def _depths(preferred: list[Row]) -> list[str]:
    groups = defaultdict(list)
    for row in preferred:
        if row["depth"] is not None and row["signal"] and not row["void"]:
            groups[f"{row['probe']} ({row['pooling']})"].append(f"{row['depth']:.2f} on {row['backbone']}")
    return [f"{label} prefers depth {', '.join(places)}." for label, places in groups.items()]


def _cautions(reports: dict[str, list[Report]], profiles: dict[str, Report]) -> list[str]:
    cautions = [
        f"The {report.kind} report of {label} is out of date: its store has changed since."
        for label, own in reports.items()
        for report in own
        if report.out_of_date
    ]
    galleries = {label: report.counts["holdout_images"] for label, report in profiles.items()}
    if len(set(galleries.values())) > 1:
        sizes = ", ".join(f"{size:,} on {label}" for label, size in galleries.items())
        cautions.append(f"The galleries differ in size ({sizes}), so their R@1 and gaps are not comparable.")
    return cautions
