"""Labels, and the columns that go with them: from the store, or from a file joined by id."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...extractor.inputs import Options, tables
from ...extractor.inputs.assembly import IDS, IMAGES
from ...extractor.inputs.files import Place
from ...extractor.inputs.parquet import read_parquet
from ...store.columns import as_text
from ...store.errors import InputError, NotFoundError
from ...store.reader import Store
from ..arguments import Url

Texts = NDArray[np.object_]
"""(row,) strings; "" is an empty cell."""
Labels = Url | Mapping[str, Any]

PARENTS = {"words": ("texts", "text_id"), "texts": ("images", "image_id")}
_LENGTH_OF = {"texts": "text", "words": "word"}
_INTERNAL = ("content_hash", "error", "source_stamp", "thumbnail")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NO_NUMBER = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "inf", "-inf"}


def is_number(text: str) -> bool:
    """Whether it is written as a number is, or marks a missing one. 007 is a name."""
    return bool(_NUMBER.fullmatch(text)) or text.casefold() in _NO_NUMBER


def as_numbers(texts: Texts) -> NDArray[np.float64] | None:
    """NaN for NA and the like. None unless every other cell is a number."""
    distinct = set(texts.tolist())
    if not all(map(is_number, distinct)) or not any(map(_NUMBER.fullmatch, distinct)):
        return None
    values = {text: float(text) if _NUMBER.fullmatch(text) else math.nan for text in distinct}
    return np.array([values[text] for text in texts])


def _texts(cells: Any) -> Texts:
    return np.array([as_text(cell).strip() for cell in cells], object)


def _find(name: str, names: Any) -> str | None:
    return tables.Columns("", {known: [] for known in names}, []).find([name, f"input_{name}"])


@dataclass(frozen=True)
class LabelFile:
    table: tables.Columns
    ids: Texts

    def column(self, name: str) -> Texts | None:
        if (found := self.table.find([name])) is None:
            return None
        texts = _texts(self.table.values[found])
        if self.table.decimal == ",":
            pointed = np.array([text.replace(",", ".") for text in texts], object)
            return texts if as_numbers(pointed) is None else pointed
        return texts


def read_labels(labels: Labels, label: str, id_column: str | None, encoding: str) -> LabelFile:
    """A CSV, TSV, JSON, JSON Lines or Parquet file with a column of ids, or a mapping from id to label."""
    if isinstance(labels, str | os.PathLike):
        table = _read_table(Place(labels), [label, *([id_column] if id_column else IDS + IMAGES)], encoding)
    else:
        table = tables.Columns("The labels", {"id": list(labels), label: list(labels.values())}, [0] * len(labels))
    ids = table.find([id_column] if id_column else IDS + IMAGES)
    if ids is None or table.find([label]) is None:
        missing = f"column {label!r}" if ids else f"column {id_column or 'id'!r} (--id-column names another)"
        raise InputError(f"{table.name} has no {missing}; it has {', '.join(table.values) or 'none'}.")
    return LabelFile(table, _texts(table.values[ids]))


def _read_table(place: Place, known: list[str], encoding: str) -> tables.Columns:
    if place.suffix in (".parquet", ".pq"):
        return read_parquet(place, Options())[0]
    text = place.text(encoding)
    if text.lstrip().startswith("{"):
        return tables.read_json_lines(place, encoding)
    if place.suffix == ".json" or re.match(r"\s*\[\s*\{", text):
        records = place.parse_json(text)
        return tables.from_records(place, enumerate(records if isinstance(records, list) else [records], 1), "entry")
    if tables.find_header(text, known) is None:
        raise InputError(f"{place.name} needs a header that names {known[1]!r} and {known[0]!r}, not {text[:80]!r}.")
    return tables.read_delimited(place, text, known)


class Cells:
    """The columns of one collection's rows: the file's, its own, its sentence's or image's, and derived ones."""

    def __init__(self, store: Store, on: str, file: LabelFile | None = None) -> None:
        self.store, self.collection, self.file = store, store[on], file
        self.joined = self._rows_of(on, file.ids) if file else np.zeros(0, np.int64)
        """The row of each of the file's lines, or -1."""

    def __getitem__(self, name: str) -> Texts:
        if (found := self.find(name)) is None:
            known = [*(self.file.table.values if self.file else []), *self.collection.columns]
            listed = ", ".join(column for column in dict.fromkeys(known) if column not in _INTERNAL)
            raise NotFoundError(f"{self.collection.name} has no column {name!r}; it has {listed}.")
        return found

    def find(self, name: str) -> Texts | None:
        if self.file and (cells := self.file.column(name)) is not None:
            return self._join(self.file, name, cells)
        if (cells := self.own(name)) is not None:
            return cells
        parent, link = PARENTS.get(self.collection.name, ("", ""))
        if parent in self.store and (cells := Cells(self.store, parent).find(name)) is not None:
            return np.append(cells, "")[self._rows_of(parent, self.collection.column(link))]
        return None

    def own(self, name: str) -> Texts | None:
        """`length` counts characters, and `feats.Number` is one key of a column such as `Number=Sing|Person=3`."""
        collection = self.collection
        if found := _find(name, collection.columns):
            return _texts(collection.column(found).tolist())
        if name.casefold() == "length" and collection.name in _LENGTH_OF:
            return _texts(map(len, collection.column(_LENGTH_OF[collection.name])))
        column, _, key = name.partition(".")
        if key and (found := _find(column, collection.columns)):
            pattern = re.compile(rf"(?:^|\|){re.escape(key)}=([^|]*)", re.IGNORECASE)
            return _texts(match[1] if (match := pattern.search(str(cell))) else "" for cell in collection.column(found))
        return None

    def _rows_of(self, on: str, ids: Texts) -> NDArray[np.int64]:
        rows = dict(zip(self.store[on].ids.tolist(), range(len(self.store[on]))))
        return np.array([rows.get(id_, -1) for id_ in ids], np.int64)

    def _join(self, file: LabelFile, name: str, cells: Texts) -> Texts:
        values = np.full(len(self.collection), "", object)
        filled = np.flatnonzero((self.joined >= 0) & (cells != ""))
        values[self.joined[filled]] = cells[filled]
        if len(clashes := filled[values[self.joined[filled]] != cells[filled]]):
            at = clashes[0]
            raise InputError(
                f"{file.table.name}, line {file.table.lines[at]}: the id {file.ids[at]!r} has {name} {cells[at]!r} "
                f"here, and {values[self.joined[at]]!r} further down."
            )
        return values


def locate_label(store: Store, label: str, on: str | None, file: LabelFile | None) -> Cells:
    """Unless told: the collection that most of the file's ids are in, or else the first that has the column."""
    names = [on] if on else [name for name in ("images", "texts", "words") if name in store]
    if not (candidates := [Cells(store, name, file) for name in names]):
        raise NotFoundError(f"{store.name} holds no rows.")
    if file is None:
        return next((cells for cells in candidates if cells.own(label) is not None), candidates[-1])
    matched = [int((cells.joined >= 0).sum()) for cells in candidates]
    best = candidates[int(np.argmax(matched))]
    if not max(matched):
        raise InputError(
            f"No id in {file.table.name} is among the store's {' or '.join(names)}: it has {file.ids[:2].tolist()}, "
            f"and the store has ids such as {best.collection.ids[:2].tolist()}."
        )
    if matched.count(max(matched)) > 1:
        raise InputError(f"The ids in {file.table.name} fit more than one of {', '.join(names)}: choose with --on.")
    return best
