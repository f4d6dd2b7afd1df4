"""The demo command."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from .extraction import describe_extraction, resumable
from .output import Json, plain, show

if TYPE_CHECKING:
    from ..demo import Demo

app = typer.Typer()


def _describe(result: Demo) -> None:
    describe_extraction(result.extraction)
    for finding in result.profile.findings:
        print(plain(f"- {finding}"))
    store = shlex.quote(result.extraction.store)
    print(f"""
These scenes are easy, so most layers tie. Real photos set them apart.
Report: {result.profile.html}

Try next (in a checkout, after `source .venv/bin/activate`):
  layertap info {store}
  layertap search {store} --text "a red circle"
  layertap serve {store} --load-model
  layertap extract YOUR_PHOTOS --model {result.extraction.recipe.model} --store mine.zarr""")


@app.command()
def demo(
    folder: Annotated[str, typer.Option(help="Where to put the scenes and the store.")] = "layertap-demo",
    model: Annotated[str | None, typer.Option(help="Default: SmolVLM-256M, a download of 0.5 GB.")] = None,
    as_json: Json = False,
) -> None:
    """Draw captioned scenes, extract them and profile them."""
    from ..demo import MODEL, demo

    with resumable() as progress:
        result = demo(folder, model=model or MODEL, progress=progress)
    show(result, as_json, _describe)
