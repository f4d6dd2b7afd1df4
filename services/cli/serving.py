"""The serve and index commands."""

from typing import TYPE_CHECKING, Annotated

import typer

from ... import probes
from .output import Bars, Json, StoreUrl, show

if TYPE_CHECKING:
    from ...probes.nearest.index import IndexInfo

app = typer.Typer()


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
    head: Annotated[str | None, typer.Option(help="By default the store's best.")] = None,
    layer: Annotated[int | None, typer.Option(help="Alone, it means the cosine head at this layer.")] = None,
    pooling: Annotated[str | None, typer.Option(help="The texts': mean or last.")] = None,
    out: Annotated[str | None, typer.Option(help="Where heads and indexes are, if not in the store.")] = None,
    as_json: Json = False,
) -> None:
    """Build or rebuild the index that speeds up large searches."""

    def describe(built: "IndexInfo") -> None:
        print(f"Indexed {built.indexed:,} {built.collection} for {built.head} in {built.seconds:.1f} s")
        for source, recall in built.recall.items():
            print(
                f"Queries from {source}: recall@10 {recall:.4f}, visiting {built.probes[source]} of {built.lists} lists"
            )

    with Bars() as bars:
        built = probes.build_index(
            store, collection=collection, head=head, layer=layer, pooling=pooling, out=out,
            progress=lambda done, total: bars("index", done, total),
        )  # fmt: skip
    show(built, as_json, describe)
