"""CSV, TSV, JSON records and Parquet, each read into named columns."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from ...store.errors import InputError
from .dataset import MAX_COLUMNS
from .files import Place

_DELIMITERS = ",\t;|"
_PREAMBLE_LINES = 30
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)

csv.field_size_limit(2**28)


@dataclass
class Columns:
    name: str
    values: dict[str, list[Any]]
    lines: list[int]
    """Where each row starts in the file."""
    decimal: str | None = None
    """Set when every cell is text, as in a CSV file: the decimal mark that its numbers may use."""

    def find(self, names: Iterable[str]) -> str | None:
        """The first of `names` that is a column, in any letter case."""
        folded = {fold(column): column for column in reversed(self.values)}
        return next(
            (name if name in self.values else folded[fold(name)] for name in names if fold(name) in folded), None
        )

    def typed(self, column: str) -> list[Any]:
        """Text cells become numbers only if all of them are, written as numbers are: 007 stays text."""
        if self.decimal is None:
            return self.values[column]
        cells = [cell.strip() for cell in self.values[column]]
        distinct = {cell: cell.replace(self.decimal, ".") for cell in set(cells) - {""}}
        for pattern, kind in ((_INTEGER, int), (_NUMBER, float)):
            if distinct and all(map(pattern.fullmatch, distinct.values())):
                return [kind(distinct[cell]) if cell else None for cell in cells]
        return [cell or None for cell in cells]


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def find_header(text: str, known: Collection[str], preferred: str = ",", least: int = 1) -> tuple[int, str, int] | None:
    """The line, delimiter and width of the first row that names a known column. A title may stand above it."""
    wanted, found = {fold(name) for name in known}, []
    for number, line in enumerate(islice(io.StringIO(text[: 2**20], newline=""), _PREAMBLE_LINES)):
        for delimiter in preferred + _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != "\t"), [])
            if (named := len(wanted & set(map(fold, cells)))) >= least:
                found.append((named, number, delimiter, sum(map(bool, cells))))
    if not found:
        return None
    # A title can hold a known word, such as "Captions". The header below it then names more, and has another width.
    first = max(found, key=lambda candidate: (-candidate[1], candidate[0], candidate[3]))
    others = [candidate for candidate in found if candidate[3] != first[3]]
    return max([first, *others], key=lambda candidate: (candidate[0], candidate[3] > 1, -candidate[1]))[1:]


def read_delimited(place: Place, text: str, known: Collection[str]) -> Columns:
    header = find_header(text, known, "\t" if place.suffix in (".tsv", ".tab") else ",")
    if header is None:
        raise InputError(
            f"{place.name}, line 1: no header names any of the columns {', '.join(known)}. Add a header, or name "
            f"the columns (--text-column, --image-column, --languages). The file starts: {text[:80]!r}"
        )
    start, delimiter, width = header
    parse = partial(_parse, place, text, start, delimiter)
    if delimiter != "\t":
        return parse(csv.QUOTE_MINIMAL)
    # Most TSV writers never quote. Then a stray quote is an error, or else joins lines that are each a whole row.
    try:
        quoted = parse(csv.QUOTE_MINIMAL)
    except _QuoteError:
        return parse(csv.QUOTE_NONE)
    if width > 1 and any("\n" in cell for cells in quoted.values.values() for cell in cells):
        with suppress(InputError):
            return parse(csv.QUOTE_NONE)
    return quoted


class _QuoteError(InputError):
    pass


def _parse(place: Place, text: str, start: int, delimiter: str, quoting: Any) -> Columns:
    source = islice(io.StringIO(text, newline=None), start, None)
    reader = csv.reader(source, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=delimiter != "\t")
    line, lines = start + 1, []
    try:
        names = [name.strip() for name in next(reader)]
        check_names(place, [name for name in names if name], line)
        needed = max(position for position, name in enumerate(names) if name) + 1
        cells: list[list[str]] = [[] for _ in names]
        line = start + reader.line_num + 1
        for row in reader:
            if "".join(row).strip():
                if len(row) < needed or "".join(row[len(names) :]).strip():
                    raise InputError(
                        f"{place.name}, line {line}: {len(row)} fields, but the header has {needed}. "
                        f"A field that holds {delimiter!r} must be in double quotes."
                    )
                lines.append(line)
                for column, cell in zip(cells, row + [""] * (len(names) - len(row))):
                    column.append(cell)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise _QuoteError(
            f"{place.name}, line {line}: a double quote is not closed or not doubled ({error})."
        ) from None
    values = {
        name or f"column_{position + 1}": column
        for position, (name, column) in enumerate(zip(names, cells))
        if name or any(column)
    }
    return _without_totals(Columns(place.name, values, lines, "," if delimiter == ";" else "."))


def _without_totals(table: Columns) -> Columns:
    """A last row that says "Total" and holds a column's sum could also be data, so the user decides."""
    last = {name: cells[-1] for name, cells in table.values.items() if cells and cells[-1].strip()}
    if last and _TOTAL.fullmatch(next(iter(last.values())).strip()):
        for name in last:
            *above, total = table.typed(name)
            if above and not isinstance(total, str) and math.isclose(sum(filter(None, above)), total, rel_tol=1e-6):
                raise InputError(
                    f"{table.name}, line {table.lines[-1]}: this looks like a row of totals, as {name!r} holds the sum "
                    "of the rows above. Delete the row, or move it up if it is data."
                )
    return table


def check_names(place: Place, names: Collection[str], line: int) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{place.name}, line {line}: more than {MAX_COLUMNS} columns.")
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{place.name}, line {line}: the column {name!r} appears {count} times.")


def from_records(place: Place, records: Iterable[tuple[int, Any]], unit: str = "line") -> Columns:
    values: dict[str, list[Any]] = {}
    lines: list[int] = []
    for line, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{place.name}, {unit} {line}: expected a JSON object, found {str(record)[:40]!r}.")
        if not record.keys() <= values.keys():
            values |= {name: [None] * len(lines) for name in record if name not in values}
            check_names(place, list(values), line)
        for name, column in values.items():
            column.append(record.get(name))
        lines.append(line)
    return Columns(place.name, values, lines)


def read_json_lines(place: Place, encoding: str) -> Columns:
    lines = enumerate(place.lines(encoding), 1)
    return from_records(place, ((number, place.parse_json(line, number)) for number, line in lines if line.strip()))
