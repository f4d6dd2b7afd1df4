"""Probing classifiers, their saved probes, and interventions."""

from typing import TYPE_CHECKING, Annotated

import typer

from ... import probes
from .output import Json, StoreUrl, plain, show, table
from .retrieval import Layers, Out, _analyse, _layers, _list, _names

if TYPE_CHECKING:
    from ...probes.classifiers.predict import Predictions

app = typer.Typer()
SHOWN_PREDICTIONS = 40
On = Annotated[str | None, typer.Option(metavar="images|texts|words", help="By default the first that has the label.")]
Probed = Annotated[str | None, typer.Option(metavar="COLUMN", help="By default the one probed last.")]


@app.command()
def probe(
    store: StoreUrl,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="Classes or numbers. Also `length` and `feats.Number`.")],
    labels: Annotated[str | None, typer.Option(metavar="FILE", help="A table with ids, to take columns from.")] = None,
    id_column: Annotated[str | None, typer.Option(metavar="COLUMN", help="Of --labels; by default `id`.")] = None,
    encoding: Annotated[str, typer.Option(help="Of --labels.")] = "utf-8-sig",
    on: On = None,
    pooling: Annotated[str, typer.Option(metavar="mean|last", help="`last` is for texts.")] = "mean",
    task: Annotated[str | None, typer.Option(metavar="classes|numbers", help="By default as the labels look.")] = None,
    layers: Layers = None,
    kinds: Annotated[str | None, typer.Option("--probes", metavar="linear,mlp", help="By default both.")] = None,
    group: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Rows that share a split. By default a sentence's or image's.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="COLUMN", help="Holds train, test and perhaps dev.")] = None,
    holdout: Annotated[float | None, typer.Option(help="The share to hold out; by default 0.2.")] = None,
    limit: Annotated[int | None, typer.Option(help="Use at most this many rows, drawn by group.")] = None,
    confound: Annotated[str | None, typer.Option(metavar="COLUMN", help="What else could carry the label.")] = None,
    control: Annotated[
        str | None, typer.Option(metavar="STORE", help="The same rows from `extract --random-weights`.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Of the split, the controls and the MLP.")] = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Find whether, where and how explicitly a label is in the states."""
    _analyse(
        probes.probe, as_json, store, label, labels=labels, id_column=id_column, encoding=encoding, on=on,
        pooling=pooling, task=task, layers=_layers(layers), probes=_names(kinds), group=group, split=split,
        holdout=holdout, limit=limit, confound=confound, control=control, seed=seed, out=out,
    )  # fmt: skip


@app.command()
def intervene(
    store: StoreUrl,
    label: Probed = None,
    layers: Annotated[
        str | None,
        typer.Option("--layers", "--layer", metavar="4,12|all", help="Each in turn. By default the probe's best."),
    ] = None,
    on: On = None,
    name: Annotated[str, typer.Option("--probe", metavar="NAME", help="One from `layertap probes`.")] = "linear",
    method: Annotated[str, typer.Option(metavar="leace|project|push", help="Erase, or push.")] = "leace",
    toward: Annotated[str | None, typer.Option(metavar="CLASS", help="Where to push.")] = None,
    strength: Annotated[float | None, typer.Option(help="Of a push, in standard deviations; by default 2.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="is,are", help="Measure their logit difference.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Text to follow each row, such as a question.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="word|end", help="For words: read after the word (default), or its text.")
    ] = None,
    limit: Annotated[int, typer.Option(help="The most held-out rows to run.")] = 100,
    draws: Annotated[int, typer.Option(help="Random edits. Fewer than 19 cannot show use.")] = 19,
    seed: Annotated[int, typer.Option(help="Of the rows and the random edits.")] = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Find whether the model uses what a probe reads, by editing it in the forward pass."""
    _analyse(
        probes.intervene, as_json, store, label, layers="all" if layers == "all" else _layers(layers), on=on,
        probe=name, method=method, toward=toward, strength=strength, tokens=_names(tokens), prompt=prompt, at=at,
        limit=limit, draws=draws, seed=seed, out=out,
    )  # fmt: skip


@app.command("probes")
def saved_probes(store: StoreUrl, out: Out = None, as_json: Json = False) -> None:
    """List a store's saved classifier probes, the newest first."""
    shown = ("name", "on", "pooling", "score", "verdict")
    _list(probes.list_probes(store, out=out), shown, as_json, "No probes yet: `layertap probe` fits them.")


@app.command()
def predict(
    store: StoreUrl,
    label: Probed = None,
    name: Annotated[str, typer.Option("--probe", metavar="linear|mlp|NAME", help="See `layertap probes`.")] = "linear",
    layer: Annotated[int | None, typer.Option(help="By default the best on validation rows.")] = None,
    on: On = None,
    ids: Annotated[list[str] | None, typer.Option("--id", help="May be repeated. By default all rows.")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="STORE", help="The probe's store, if it is another.")
    ] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Score rows with a saved probe."""

    def describe(found: Predictions) -> None:
        print(plain(f"By {found.probe.name} (held-out score {found.probe.score:.3f}; {found.probe.verdict})"))
        table(found.rows[:SHOWN_PREDICTIONS])
        if len(found.rows) > SHOWN_PREDICTIONS:
            print(f"--json prints all {len(found.rows):,} rows.")
        if found.skipped:
            print(f"Not scored: {found.skipped:,} rows that failed or are not yet extracted.")

    found = probes.predict(store, label, probe=name, layer=layer, on=on, ids=ids, source=source, out=out)
    show(found, as_json, describe)
