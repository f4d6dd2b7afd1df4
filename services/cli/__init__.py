"""The `layertap` command. Each command is one call of a public function, imported only when it runs."""

import sys

import typer

from ...store.errors import LayertapError
from . import classifiers, demo, extraction, lens, retrieval, serving, stores, verbalizer
from .output import fail

app = typer.Typer(
    help="Every layer's pooled states of a frozen model, in a Zarr store.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (demo, extraction, stores, retrieval, classifiers, lens, verbalizer, serving):
    app.add_typer(commands.app)


def main() -> None:
    try:
        app()
    except LayertapError as error:
        fail(error, as_json="--json" in sys.argv)
