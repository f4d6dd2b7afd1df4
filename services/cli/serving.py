"""The search, index and serve commands."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from ... import probes
from .output import Bars, Json, StoreUrl, show, table
from .retrieval import HeadName, Layer, Out, Pooling

if TYPE_CHECKING:
    from ...probes.nearest.index import IndexInfo
    from ...probes.nearest.searcher import SearchResult

app = typer.Typer()


def _describe_search(found: SearchResult) -> None:
    print(f"The nearest of {found.searched:,} {found.gallery}, by {found.head}")
    table(found.results)
    if not found.exact:
        newer = f"; {found.unindexed:,} newer rows were searched exactly" if found.unindexed else ""
        print(f"Through an index with a measured recall@10 of {found.recall:.3f}{newer}. --exact does without it.")
    if found.skipped:
        print(f"Not searched: {found.skipped:,} rows that failed or are not yet extracted.")
    if found.void:
        print("This head is void: it did not beat the cosine probe.")


@app.command()
def search(
    store: StoreUrl,
    text: Annotated[str | None, typer.Option(help="A new text.")] = None,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="A new photo.")] = None,
    id: Annotated[str | None, typer.Option(help="A stored image's or text's id.")] = None,
    vector: Annotated[str | None, typer.Option(metavar="FILE", help="Raw states, as .npy or numbers in text.")] = None,
    k: Annotated[int, typer.Option("-k", help="How many results.")] = 10,
    source: Annotated[
        str | None, typer.Option("--from", metavar="images|texts", help="Where --id or --vector is from.")
    ] = None,
    gallery: Annotated[str | None, typer.Option("--in", metavar="images|texts", help="By default the other.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Only such rows; also >= and <=. Repeatable.")
    ] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Do not use the index.")] = False,
    head: HeadName = None,
    layer: Layer = None,
    pooling: Pooling = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Find the nearest images or texts, through the default head or a named one."""
    from ...probes.nearest.filters import parse_conditions

    found = probes.search(
        store, id=id, text=text, image=image, vector=vector, source=source, gallery=gallery, head=head, layer=layer,
        pooling=pooling, k=k, where=parse_conditions(where or []), exact=exact, out=out,
    )  # fmt: skip
    show(found, as_json, _describe_search)


@app.command()
def serve(
    url: Annotated[str, typer.Argument(metavar="URL", help="A store, or a folder or prefix that holds several.")],
    host: Annotated[str, typer.Option(help="Any address but loopback needs LAYERTAP_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 8000,
    load_model: Annotated[bool, typer.Option("--load-model", help="Encode and search new texts and photos.")] = False,
    model_layers: Annotated[int | None, typer.Option(min=0, help="Load the model only up to this layer.")] = None,
    stages: Annotated[int | None, typer.Option(min=1, help="Run the model as this many Ray stages.")] = None,
    lookup_cache_gb: Annotated[float, typer.Option(min=0, help="Memory for recently read rows.")] = 0.5,
    search_cache_gb: Annotated[float, typer.Option(min=0, help="Memory for galleries and their indexes.")] = 6.0,
    job_workers: Annotated[int, typer.Option(min=0, help="Jobs that this replica runs at once.")] = 1,
    log_requests: Annotated[bool, typer.Option(help="A JSON line on stderr for each request.")] = True,
    as_json: Json = False,
) -> None:
    """Serve lookups, search, jobs and the web page over HTTP."""
    from .. import api

    def announce(address: str) -> None:
        show({"url": address}, as_json, lambda _: print(f"Serving {url} at {address} (API: {address}/docs)"))
        print(end="", flush=True)

    settings = api.Settings(
        load_model, model_layers, stages, lookup_cache_gb, search_cache_gb, job_workers, log_requests
    )
    api.serve(url, host, port, settings, on_start=announce)


@app.command()
def index(
    store: StoreUrl,
    collection: Annotated[str | None, typer.Option("--in", metavar="images|texts", help="By default images.")] = None,
    head: HeadName = None,
    layer: Layer = None,
    pooling: Pooling = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Build or rebuild the index that speeds up large searches."""

    def describe(built: IndexInfo) -> None:
        print(f"Indexed {built.indexed:,} {built.collection} for {built.head} in {built.seconds:.1f} s")
        for source, recall in built.recall.items():
            effort = f"visiting {built.probes[source]} of {built.lists} lists for {built.candidates[source]} candidates"
            print(f"Queries from {source}: recall@10 {recall:.4f}, {effort}")

    with Bars() as bars:
        built = probes.build_index(
            store, collection=collection, head=head, layer=layer, pooling=pooling, out=out,
            progress=partial(bars, "index"),
        )  # fmt: skip
    show(built, as_json, describe)
