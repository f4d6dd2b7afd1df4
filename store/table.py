"""A writer's copy of one group's row columns, and the cells changed since the last commit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import columns
from .layout import COLUMN_ROWS, chunk_key
from .manifest import Cells, Kind


class Table:
    def __init__(self, group: str) -> None:
        self.group = group
        self.own = columns.COMMON | columns.OWN[group]
        self.kinds: dict[str, Kind] = dict(self.own)
        self.values = {name: columns.cast([], kind) for name, kind in self.own.items()}
        self.changes: list[Cells] = []
        self.stale: set[tuple[str, int]] = set()
        """(column, chunk) for each object that is behind this copy."""

    def __len__(self) -> int:
        return len(self.values["id"])

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.values[column]

    def find(self, ids: Sequence[str]) -> NDArray[np.int64]:
        """Each id's row, or -1."""
        index = dict(zip(self["id"].tolist(), range(len(self))))
        return np.array([index.get(id_, -1) for id_ in ids], np.int64)

    def upsert(self, ids: Sequence[str], cells: dict[str, Sequence[Any]]) -> NDArray[np.int64]:
        """Append the ids that are new, set the given columns for all of them, and return their rows."""
        rows, start = self.find(ids), len(self)
        new = np.flatnonzero(rows < 0)
        rows[new] = np.arange(start, start + len(new))
        if len(new):
            for name, kind in self.kinds.items():
                self.values[name] = np.concatenate([self[name], _blank(kind, len(new))])
                self._touch(name, rows[new])
            self.set("id", rows[new], [ids[position] for position in new.tolist()])
            for name in self.kinds.keys() - self.own.keys() - cells.keys():
                self.set(name, rows[new], [None] * len(new))
        for name, values in cells.items():
            self.set(name, rows, values)
        return rows

    def set(self, column: str, rows: NDArray[np.int64], values: Sequence[Any]) -> None:
        """Change cells. An input's column takes a wider type when its old one cannot hold them."""
        if column not in self.own and self.kinds.get(column) not in ("string", columns.narrowest(values)):
            merged = np.array(self[column].tolist() if column in self.kinds else [None] * len(self), object)
            merged[rows] = np.fromiter(values, object, len(values))
            if (kind := columns.narrowest(merged.tolist())) != self.kinds.get(column):
                self.kinds[column], self.values[column] = kind, columns.cast(merged.tolist(), kind)
                return self._record(column, np.arange(len(self)))
        old, new = self[column][rows], columns.cast(values, self.kinds[column])
        changed = (old != new) & ((old == old) | (new == new))  # NaN to NaN is no change
        self.values[column][rows[changed]] = new[changed]
        self._record(column, rows[changed])

    def replay(self, column: str, log: Iterator[Cells], rows: int) -> None:
        """Rebuild a column from the cells of every commit."""
        kind = self.kinds[column]
        values = np.array(_blank(kind, rows).tolist(), object)
        for cells in log:
            if (cells.group, cells.column) == (self.group, column):
                values[cells.rows] = cells.values
        self.values[column] = columns.cast(values.tolist(), kind)
        self._touch(column, np.arange(rows))

    def stale_chunks(self) -> Iterator[tuple[str, bytes]]:
        for column, chunk in sorted(self.stale):
            values = self[column][chunk * COLUMN_ROWS : (chunk + 1) * COLUMN_ROWS]
            yield chunk_key(self.group, column, chunk), columns.encode_chunk(values, self.kinds[column])

    def _record(self, column: str, rows: NDArray[np.int64]) -> None:
        if len(rows):
            self.changes.append(Cells(self.group, column, rows.tolist(), self[column][rows].tolist()))
            self._touch(column, rows)

    def _touch(self, column: str, rows: NDArray[np.int64]) -> None:
        self.stale |= {(column, chunk) for chunk in np.unique(rows // COLUMN_ROWS).tolist()}


def _blank(kind: Kind, count: int) -> NDArray[Any]:
    if kind == "string":
        return np.full(count, "", object)
    return np.full(count, np.nan if kind == "float64" else 0, kind)
