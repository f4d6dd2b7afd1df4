"""States to sentences, and the soft prefix that generates them."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ...probes import verbalizer
from .output import Bars, Json, StoreUrl, plain, show, table
from .retrieval import describe_report

if TYPE_CHECKING:
    from ...probes.verbalizer import Verbalization

app = typer.Typer()
group = typer.Typer(help="Train and test the soft prefix that `verbalize` generates with.", no_args_is_help=True)
app.add_typer(group, name="verbalizer")

_PREFIX = "[STORE:]NAME|FILE"
Out = Annotated[str | None, typer.Option(metavar="URL", help="Keep prefixes and reports here instead of in the store.")]
Prefix = Annotated[
    str | None, typer.Option(metavar=_PREFIX, help="A name, `plain`, `draft`, or a file. By default the newest.")
]
Layer = Annotated[int | None, typer.Option(help="By default the prefix's, or the stored one nearest 78% of the depth.")]
Pooling = Annotated[str | None, typer.Option(metavar="last|mean", help="The texts'. By default the prefix's, or last.")]
Samples = Annotated[int, typer.Option("-k", help="Samples to choose the best of.")]
MaxTokens = Annotated[int, typer.Option(help="The most tokens of a text to generate, train on or score.")]
Seed = Annotated[int, typer.Option(help="Of the split, the order and the samples.")]
_CONTROLS = {
    "best_of_k": "Best of {k} samples",
    "shuffled_best_of_k": "Best of {k} for a shuffled vector",
    "random_best_of_k": "Best of {k} random texts",
    "greedy": "Greedy",
}
_ENTROPIES = {
    "nats_own": "with its vector",
    "nats_shuffled": "with a shuffled one",
    "nats_shuffled_both": "with the draft shuffled too",
    "nats_none": "without a prefix",
}


def _describe(result: Verbalization) -> None:
    def line(text: str) -> None:
        print(" ".join(plain(text).splitlines()))

    controls, centred = result.controls, f", centred on the {result.source} of {result.centre}"
    line(f"Layer {result.layer}, {result.pooling}{centred}" + (f", prefix {result.prefix}" if result.prefix else ""))
    for label, text in (("Text", result.gold), ("Draft", result.samples.get("draft"))):
        if text:
            line(f"{label}: {text}")
    table([{name: row[name] for name in ("score", "text", "origin", "id")} for row in result.rows])
    line("Anchors: " + ", ".join(f"{name} {score:.3f}" for name, score in result.anchors.items()))
    for name in [name for name in _CONTROLS if name in controls]:
        said = result.samples.get(name.partition("_")[0])
        line(f"{_CONTROLS[name].format(k=result.k)}: {controls[name]:.3f}" + (f"  {said}" if said else ""))
    if nats := [f"{controls[name]:.3f} {label}" for name, label in _ENTROPIES.items() if name in controls]:
        line(f"The text's cross-entropy, in nats a token: {', '.join(nats)}")
    for note in result.notes:
        line(f"- {note}")


@app.command()
def verbalize(
    store: StoreUrl,
    text: Annotated[str | None, typer.Option(help="A new text.")] = None,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="A new photo.")] = None,
    id: Annotated[str | None, typer.Option(help="A stored row's id.")] = None,
    vector: Annotated[str | None, typer.Option(metavar="FILE", help="Raw states, as .npy, JSON or text.")] = None,
    source: Annotated[
        str | None, typer.Option("--from", metavar="texts|images|words", help="What --id or --vector is of.")
    ] = None,
    centre: Annotated[
        str | None, typer.Option("--centre", "--center", metavar="STORE", help="Centre a photo on this store's images.")
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option(metavar="retrieve|generate|seeded", help="By default retrieve, or with --prefix generate."),
    ] = None,
    prefix: Prefix = None,
    layer: Layer = None,
    pooling: Pooling = None,
    k: Samples = 32,
    top: Annotated[int, typer.Option(help="Sentences to show.")] = 5,
    max_tokens: MaxTokens = 64,
    replay: Annotated[bool, typer.Option("--replay", help="Load the model even just to measure replay.")] = False,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Put a state into words: the store's nearest texts, or the best of K generated ones."""
    result = verbalizer.verbalize(
        store, id=id, text=text, image=image, vector=vector, source=source, centre=centre, mode=mode, prefix=prefix,
        layer=layer, pooling=pooling, k=k, top=top, max_tokens=max_tokens, replay=replay, seed=seed, out=out,
    )  # fmt: skip
    show(result, as_json, _describe)


@group.command()
def train(
    store: StoreUrl,
    layer: Layer = None,
    pooling: Pooling = None,
    drafts: Annotated[bool, typer.Option("--drafts", help="Show the nearest other text first, as a draft.")] = False,
    start: Annotated[
        str | None, typer.Option(metavar=_PREFIX, help="Go on from this prefix. With --drafts: the newest plain one.")
    ] = None,
    epochs: int = 2,
    batch: Annotated[int, typer.Option(help="Texts a step.")] = 4,
    lr: Annotated[float | None, typer.Option(help="By default 0.0003, or 0.0001 with --drafts.")] = None,
    limit: Annotated[int | None, typer.Option(help="Train on at most this many texts.")] = None,
    max_tokens: MaxTokens = 64,
    dtype: Annotated[
        str | None, typer.Option(metavar="float32|bfloat16", help="The frozen model's. By default the store's.")
    ] = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Train a soft prefix on the store's texts, with the model frozen. Run it again to resume."""
    with Bars() as bars:
        report = verbalizer.train(
            store, layer=layer, pooling=pooling, drafts=drafts, start=start, epochs=epochs, batch=batch, lr=lr,
            limit=limit, max_tokens=max_tokens, dtype=dtype, seed=seed, out=out, progress=partial(bars, "train"),
        )  # fmt: skip
    show(report, as_json, describe_report)


@group.command("eval")
def evaluate(
    store: StoreUrl,
    prefix: Prefix = None,
    on: Annotated[str, typer.Option(metavar="texts|images", help="What the queries are.")] = "texts",
    layer: Layer = None,
    pooling: Pooling = None,
    queries: Annotated[int, typer.Option(help="The most queries; all are new to the prefix.")] = 100,
    pool: Annotated[int, typer.Option(help="The most texts to retrieve from.")] = 2000,
    k: Samples = 32,
    max_tokens: MaxTokens = 64,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Score retrieval and generation beside the anchors and the controls."""
    with Bars() as bars:
        report = verbalizer.evaluate(
            store, prefix=prefix, on=on, layer=layer, pooling=pooling, queries=queries, pool=pool, k=k,
            max_tokens=max_tokens, seed=seed, out=out, progress=partial(bars, "eval"),
        )  # fmt: skip
    show(report, as_json, describe_report)


@group.command("list")
def prefixes(store: StoreUrl, out: Out = None, as_json: Json = False) -> None:
    """List the store's prefixes, newest first."""
    listed = verbalizer.list_prefixes(store, out=out)
    rows = [
        {"name": info.name, "created": info.created[:19], "published": info.published} | info.settings
        for info in listed
    ]
    show({"rows": listed}, as_json, lambda _: table(rows) if rows else print("No prefixes yet: `train` makes one."))


@group.command("import")
def import_prefix(
    store: StoreUrl,
    prefix: Annotated[str, typer.Argument(metavar="FILE|STORE:NAME", help="Ours, or a published .pt checkpoint.")],
    layer: Annotated[int | None, typer.Option(help="For a checkpoint that does not name its layer.")] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Copy a prefix into the store, so that the service can use it."""
    show(verbalizer.import_prefix(store, prefix, layer=layer, out=out), as_json, lambda info: print(plain(info.name)))
