"""Results on stdout, as JSON or for people; progress and errors on stderr."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, NoReturn

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
StoreUrl = Annotated[str, typer.Argument(metavar="STORE", help="A folder, or an s3:// or http(s):// URL.")]


def show[T](result: T, as_json: bool, describe: Callable[[T], None]) -> None:
    """Print a dataclass as JSON, or through `describe`."""
    if as_json:
        import msgspec

        print(msgspec.json.encode(result).decode())
    else:
        describe(result)


def plain(value: Any) -> str:
    """Users' text must not reach a terminal as control codes."""
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}"
    text = "" if value is None else str(value)
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)


def table(rows: Sequence[Mapping[str, Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    names = list(dict.fromkeys(name for row in rows for name in row))
    grid = Table(*(Column(Text(plain(name)), overflow="fold") for name in names), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(plain(row.get(name))) for name in names))
    Console(width=None if sys.stdout.isatty() else 240).print(grid)


def fail(error: Exception, *, as_json: bool) -> NoReturn:
    print(f"Error: {plain(error)}", file=sys.stderr)
    if as_json:
        show({"error": str(error), "kind": type(error).__name__}, True, print)
    sys.exit(1)


class Bars(AbstractContextManager["Bars"]):
    """A progress line for the kind of row that last moved, with its rate and time left. Totals may grow."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._done: dict[str, int] = {}

    def __call__(self, name: str, done: int, total: int) -> None:
        from tqdm import tqdm

        before = self._done.get(name, 0)
        if self._bar is None or self._bar.desc != name:
            if done <= before and (self._bar is not None or done >= total):
                return
            self.__exit__()
            unit = " rows" if name in ("images", "texts", "words") else " steps"
            layout = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left"
            before = done  # these took an unknown time, so they give no rate
            self._bar = tqdm(
                desc=name, initial=before, total=total, unit=unit, smoothing=0, bar_format=layout, mininterval=0
            )
        self._bar.total, self._done[name] = total, max(done, before)
        if done > before:
            self._bar.update(done - before)
        if done >= total:
            self.__exit__()

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
