"""Analyses of stored states, and their saved heads and reports."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ... import probes
from ...store.errors import InputError
from ...store.layers import parse_layers
from .output import Bars, Json, StoreUrl, plain, show, table

if TYPE_CHECKING:
    from ...probes.reports.report import Report

app = typer.Typer()
WRAPPED = 30
Out = Annotated[str | None, typer.Option(metavar="URL", help="Keep heads and reports here instead of in the store.")]
Layers = Annotated[str | None, typer.Option(metavar="4,12,20-24", help="By default all of the store's.")]
Poolings = Annotated[str | None, typer.Option(metavar="mean,last", help="Text poolings; by default both.")]
Fitted = Annotated[str | None, typer.Option("--probes", metavar="infonce,cca", help="By default both.")]
Holdout = Annotated[int | None, typer.Option(help="Images to hold out. By default a quarter, at most 1,000.")]
Validation = Annotated[
    int | None, typer.Option(help="Images to tune on. By default a fifth of the rest, at most 1,000.")
]
Seed = Annotated[int, typer.Option(help="Of the split and the fits.")]
HeadName = Annotated[str | None, typer.Option(metavar="[STORE:]NAME", help="A head or a probe; see `layertap heads`.")]
Layer = Annotated[int | None, typer.Option(help="The layer of the probe given as --head, or else of cosine.")]
Pooling = Annotated[str | None, typer.Option(metavar="mean|last", help="Likewise its text pooling.")]


def _names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip() for name in listed.split(",") if name.strip()]


def _layers(listed: str | None) -> list[int] | None:
    return None if listed is None or listed == "all" else parse_layers(listed)


def _sizes(listed: str | None) -> list[int] | None:
    try:
        return None if listed is None else [int(size) for size in listed.split(",")]
    except ValueError:
        raise InputError(f"--sizes: {listed!r} is not a list of numbers such as 250,500.") from None


def _scope(layers: str | None, kinds: str | None, poolings: str | None) -> dict[str, Any]:
    return {"layers": _layers(layers), "probes": _names(kinds), "poolings": _names(poolings)}


def _fitting_columns(rows: list[dict[str, Any]], columns: list[str]) -> list[str]:
    """A terminal would fold numbers that do not fit, so it gets the leading columns. Long texts may wrap."""
    if not sys.stdout.isatty():
        return columns
    widths = (min(WRAPPED, max(len(name), *(len(plain(row.get(name))) for row in rows))) + 3 for name in columns)
    return [name for name, end in zip(columns, accumulate(widths)) if end <= shutil.get_terminal_size().columns]


def describe_report(report: Report) -> None:
    rows = report.table(report.shown)
    columns = _fitting_columns(rows, report.columns)
    table([{name: row.get(name) for name in columns} for row in rows])
    if hidden := report.columns[len(columns) :]:
        print(plain(f"Too wide for this terminal, but in the report and --json: {', '.join(hidden)}\n"))
    for finding in report.findings:
        print(plain(f"- {finding}"))
    if report.out_of_date:
        print("\nOut of date: the store has changed since this report was made.")
    if report.html:
        print(plain(f"\nReport: {report.html}"))


def _analyse(analysis: Callable[..., Report], as_json: bool, *arguments: Any, **options: Any) -> None:
    with Bars() as bars:
        report = analysis(*arguments, **options, progress=partial(bars, analysis.__name__))
    show(report, as_json, describe_report)


@app.command()
def profile(
    store: StoreUrl,
    holdout: Holdout = None,
    validation: Validation = None,
    layers: Layers = None,
    kinds: Annotated[
        str | None, typer.Option("--probes", metavar="cosine,infonce,cca,fused", help="By default all.")
    ] = None,
    poolings: Poolings = None,
    captions: Annotated[str, typer.Option(metavar="all|first", help="What cca and fused train on.")] = "all",
    head: Annotated[
        str | None, typer.Option(metavar="[STORE:]NAME", help="Fit nothing: score this head on photos new to it.")
    ] = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Find which layer carries the meaning, by each probe; save the heads."""
    if head is not None:
        if (validation, layers, kinds, poolings, captions) != (None, None, None, None, "all"):
            raise InputError("--head scores a head as it is, so it goes only with --holdout, --seed and --out.")
        return _analyse(probes.evaluate, as_json, store, head, holdout=holdout, seed=seed, out=out)
    split = {"holdout": holdout, "validation": validation, "seed": seed}
    _analyse(probes.profile, as_json, store, **_scope(layers, kinds, poolings), **split, captions=captions, out=out)


@app.command()
def scaling(
    store: StoreUrl,
    sizes: Annotated[
        str | None, typer.Option(metavar="250,500", help="Training images. By default all, halved four times.")
    ] = None,
    seeds: Annotated[int, typer.Option(help="Draws of each size.")] = 3,
    layers: Annotated[
        str | None, typer.Option(metavar="20,47", help="By default those that the newest profile prefers.")
    ] = None,
    reference: Annotated[
        int | None, typer.Option(help="The layer to take gaps from; by default cosine's best.")
    ] = None,
    kinds: Fitted = None,
    poolings: Poolings = None,
    holdout: Holdout = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Follow R@1 and the gaps between layers as the training set grows."""
    draws = {"sizes": _sizes(sizes), "seeds": seeds, "holdout": holdout, "seed": seed}
    _analyse(probes.scaling, as_json, store, **_scope(layers, kinds, poolings), **draws, reference=reference, out=out)


@app.command()
def sugarcrepe(
    store: Annotated[str | None, typer.Argument(metavar="[STORE]", help="An extracted SugarCrepe folder.")] = None,
    audit: Annotated[
        str | None, typer.Option(metavar="DIR", help="Check the benchmark's texts alone: no store, no model.")
    ] = None,
    train: Annotated[str | None, typer.Option(metavar="STORE", help="Fit probes on this store's pairs.")] = None,
    head: HeadName = None,
    layers: Layers = None,
    kinds: Fitted = None,
    poolings: Poolings = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Tell captions from hard negatives, beside image-blind and mismatched-image arms."""
    if audit is not None and not any((store, train, head, layers, kinds, poolings)):
        return show(probes.audit_sugarcrepe(audit, out=out), as_json, describe_report)
    if store is None or audit is not None:
        raise InputError("Give a store, or else --audit DIR alone.")
    scope = _scope(layers, kinds, poolings)
    _analyse(probes.sugarcrepe, as_json, store, **scope, train=train, head=head, seed=seed, out=out)


@app.command()
def crosslingual(
    store: StoreUrl,
    pairs: Annotated[int | None, typer.Option(help="Pairs a language. By default 400, or the fewest any has.")] = None,
    query_language: Annotated[str | None, typer.Option(help="By default English, or else the commonest.")] = None,
    languages: Annotated[str | None, typer.Option(metavar="fin,ara", help="By default all.")] = None,
    layers: Layers = None,
    poolings: Poolings = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Retrieve sentences' translations, by layer and language."""
    scope = {"languages": _names(languages), "layers": _layers(layers), "poolings": _names(poolings)}
    _analyse(
        probes.crosslingual, as_json, store, **scope, pairs=pairs, query_language=query_language, seed=seed, out=out
    )


@app.command()
def capacity(
    store: StoreUrl,
    head: HeadName = None,
    layer: Layer = None,
    pooling: Pooling = None,
    sizes: Annotated[str | None, typer.Option(metavar="100,1000", help="Pool sizes; by default up to all.")] = None,
    queries: Annotated[int, typer.Option(help="The most captions to rank.")] = 1000,
    layers: Annotated[str | None, typer.Option(metavar="4,12", help="For the geometry table; by default all.")] = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Measure rank against pool size, and how many dimensions are in use."""
    scope = {"sizes": _sizes(sizes), "queries": queries, "layers": _layers(layers), "seed": seed}
    _analyse(probes.capacity, as_json, store, head=head, layer=layer, pooling=pooling, **scope, out=out)


@app.command()
def compare(
    stores: Annotated[list[str], typer.Argument(metavar="STORE...", help="Two or more, each with reports.")],
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Show which findings hold on which backbone."""
    show(probes.compare(stores, out=out), as_json, describe_report)


@app.command()
def heads(store: StoreUrl, out: Out = None, as_json: Json = False) -> None:
    """List a store's heads, the best on validation rows first."""
    listed = sorted(probes.list_heads(store, out=out), key=lambda head: -(head.validation_mrr or 0))
    shown = ("name", "dims", "validation_mrr", "default", "void", "out_of_date")
    _list(listed, shown, as_json, "No heads yet: `layertap profile` fits them.")


@app.command()
def reports(
    store: StoreUrl,
    name: Annotated[str | None, typer.Argument(help="Show this report, or the newest of this kind.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="With NAME: write its page here.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """List a store's reports, newest first, or show one."""
    if name is None:
        if html:
            raise InputError("--html needs a report's name, or a kind such as `profile`.")
        return _list(probes.list_reports(store, out=out), ("name", "out_of_date", "html"), as_json, "No reports yet.")
    if html:
        try:
            Path(html).write_text(probes.report_page(store, name, out=out), "utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {html}: {error.strerror}.") from None
    show(probes.load_report(store, name, out=out), as_json, describe_report)


def _list(items: list[Any], shown: tuple[str, ...], as_json: bool, empty: str) -> None:
    rows = [{name: getattr(item, name) for name in shown} for item in items]
    show({"rows": items}, as_json, lambda _: table(rows) if rows else print(empty))
