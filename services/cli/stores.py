"""Commands that need no model: info, verify and import."""

from typing import TYPE_CHECKING, Annotated

import typer

from ... import store as stores
from ...store.layers import spans
from .output import Json, StoreUrl, plain, show, table

if TYPE_CHECKING:
    from ...store.summary import StoreInfo
    from ...store.verification import Verification

app = typer.Typer()
SHOWN_FAILURES = 20


def describe_rows(summary: StoreInfo) -> None:
    print(f"Layers {spans(summary.layers)} ({summary.layer_numbering})")
    counts = ("rows", "ok", "failed", "pending", "truncated")
    table([{"": name} | {c: getattr(group, c) for c in counts} for name, group in summary.collections.items()])
    for failure in summary.failures[:SHOWN_FAILURES]:
        print(plain(f"Failed: {failure['id']} ({failure['collection']}): {failure['error']}"))
    if (more := sum(group.failed for group in summary.collections.values()) - SHOWN_FAILURES) > 0:
        print(f"... and {more} more: see --json, or the store's `error` column.")


def _describe(summary: StoreInfo) -> None:
    recipe = summary.recipe
    print(f"Store  {summary.store} (format {summary.format_version})")
    print(f"Model  {recipe.model}" + (f" at {recipe.revision}" if recipe.revision else ""))
    print(f"       width {recipe.width}, {recipe.dtype}", end="")
    print(f", up to {recipe.max_tokens} tokens a text, weights {recipe.weights}" if recipe.weights else "")
    if recipe.prompt is not None:
        print(f"Prompt {recipe.prompt!r}")
    for name, group in summary.collections.items():
        print(f"{name.capitalize():6} {' and '.join(group.poolings)}; columns {', '.join(group.columns)}")
    describe_rows(summary)


@app.command()
def info(store: StoreUrl, as_json: Json = False) -> None:
    """Show a store's recipe, layers, rows and failures."""
    show(stores.info(store), as_json, _describe)


@app.command()
def verify(store: StoreUrl, as_json: Json = False) -> None:
    """Name missing or damaged objects, for a rerun to repair."""

    def describe(result: Verification) -> None:
        for fault in result.rows:
            print(f"{fault['problem']}: {fault['object']}")
        remedy = "Run the command that made the store again to repair them."
        print(
            f"{result.checked} objects checked: " + ("all whole." if result.ok else f"{len(result.rows)} bad. {remedy}")
        )
        if result.behind:
            print("A job is running or was cut off: stock Zarr readers lag by a commit until it has run again.")

    result = stores.verify(store)
    show(result, as_json, describe)
    raise typer.Exit(0 if result.ok else 1)


@app.command("import")
def import_(
    states: Annotated[str, typer.Argument(metavar="STATES.npz", help="Keys: layer, images/id, images/mean, ...")],
    store: Annotated[str, typer.Option(help="A folder or an s3:// URL.")],
    model: Annotated[
        str | None, typer.Option(help="Vouch that the states equal this model's under the default recipe.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="With --model: the dtype that it ran in.")] = "float32",
    shard_rows: Annotated[int, typer.Option(help="Rows per shard of a new store.")] = 1024,
    as_json: Json = False,
) -> None:
    """Bring states made elsewhere into a store."""
    from ... import extractor

    recipe = extractor.model_recipe(model, dtype=dtype) if model else None
    show(stores.import_states(states, store, recipe=recipe, shard_rows=shard_rows), as_json, _describe)
