"""Results on stdout, as JSON or for people; progress and errors on stderr."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, NoReturn, TypeVar

import typer

T = TypeVar("T")
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
StoreUrl = Annotated[str, typer.Argument(metavar="STORE", help="A folder, or an s3:// or http(s):// URL.")]


def show(result: T, as_json: bool, describe: Callable[[T], None]) -> None:
    """Print a dataclass as JSON, or through `describe`."""
    if as_json:
        import msgspec

        print(msgspec.json.encode(result).decode())
    else:
        describe(result)


def plain(value: Any) -> str:
    """Users' text must not reach a terminal as control codes."""
    text = f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)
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


def spans(numbers: Sequence[int]) -> str:
    """[0, 1, 2, 5] as "0-2,5"."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends))


def fail(error: Exception, *, as_json: bool) -> NoReturn:
    print(f"Error: {plain(error)}", file=sys.stderr)
    if as_json:
        show({"error": str(error), "kind": type(error).__name__}, True, print)
    sys.exit(1)


class Bars(AbstractContextManager["Bars"]):
    """A progress line for each kind of row, with its rate and time left. The next starts when the last ends."""

    def __init__(self) -> None:
        self._bars: dict[str, Any] = {}

    def __call__(self, name: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if name not in self._bars and all(bar.n == bar.total for bar in self._bars.values()):
            unit = " rows" if name in ("images", "texts") else " steps"
            layout = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left"
            self._bars[name] = tqdm(desc=name, total=total, unit=unit, smoothing=0, bar_format=layout, mininterval=0)
        if (bar := self._bars.get(name)) is not None and done > bar.n:
            bar.update(done - bar.n)
            if done == total:
                bar.close()

    def __exit__(self, *_: object) -> None:
        for bar in self._bars.values():
            bar.close()
