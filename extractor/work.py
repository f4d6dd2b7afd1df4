"""Blocks of rows that lack states: finding them, and recording what became of them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store import columns, thumbnails
from ..store.lease import Fence
from ..store.shards import Block
from ..store.writer import Writer
from .engine import Inputs
from .worker import Outcome, Parts, Task

_CONTENT = {"images": "source", "texts": "text", "words": "text"}


@dataclass(frozen=True)
class BlockSink:
    block: Block
    fence: Fence
    rounded: bool

    def states(self, parts: Parts) -> dict[int, Any]:
        return self.block.write(self.fence, parts, rounded=self.rounded)

    def thumbnails(self, images: list[bytes]) -> list[str]:
        return thumbnails.write_pack(self.fence.objects, images)


@dataclass(frozen=True)
class Work:
    group: str
    index: int
    offsets: NDArray[np.int64]
    layers: frozenset[int]
    """Those that any of the rows lacks."""


class Backlog:
    """Gives each block that lacks states once, while rows may still be added."""

    def __init__(self, writer: Writer, among: Mapping[str, NDArray[np.int64]] | None, only: str | None) -> None:
        """Only rows `among` the given ones, and only those of one group, if these are set."""
        self._writer, self._among, self._only = writer, among, only
        self._given: Counter[str] = Counter()

    def unfinished(self) -> dict[str, int]:
        """How many rows lack states, in each group that has any such, whether given or held back."""
        writer = self._writer
        counts = {group: int((~writer.done(group, writer.layers)).sum()) for group in writer.tables}
        return {group: count for group, count in counts.items() if count and self._only in (None, group)}

    def take(self, *, final: bool) -> list[Work]:
        """Until the `final` call, a block that is not full is held back: two tasks must never write one shard."""
        work: list[Work] = []
        for group, table in self._writer.tables.items():
            if self._only in (None, group) and (self._among is None or group in self._among):
                size = self._writer.block(group, 0).size
                rows = np.arange(self._given[group], len(table) if final else len(table) // size * size)
                self._given[group] += len(rows)
                rows = rows[~self._writer.done(group, self._writer.layers)[rows]]
                work += _blocks(self._writer, group, np.intersect1d(rows, self._among[group]) if self._among else rows)
        return work


def _blocks(writer: Writer, group: str, rows: NDArray[np.int64]) -> Iterator[Work]:
    """Rows with nothing to compute are marked failed."""
    table, size = writer.tables[group], writer.block(group, 0).size
    empty = table[_CONTENT[group]][rows] == ""
    blank = [row for row in rows[empty] if not table["content_hash"][row].startswith(columns.IMPORTED)]
    reason = "no image is named" if group == "images" else "the text is empty"
    table.set("error", np.array(blank, np.int64), [table["error"][row] or reason for row in blank])
    rows = rows[~empty]
    for members in np.split(rows, np.flatnonzero(np.diff(rows // size)) + 1) if len(rows) else []:
        block, offsets = writer.block(group, int(members[0]) // size), members % size
        lacking = frozenset(layer for layer in writer.layers if not block.held(layer)[offsets].all())
        yield Work(group, block.index, offsets, lacking)


def make_task(writer: Writer, work: Work, keep_thumbnails: bool) -> Task:
    table, block = writer.tables[work.group], writer.block(work.group, work.index)
    first = block.index * block.size
    rows = first + work.offsets
    values = table[_CONTENT[work.group]][rows].tolist()
    if work.group == "words":
        values = list(zip(values, table["start"][rows].tolist(), table["end"][rows].tolist()))
    contents = dict(zip(work.offsets.tolist(), values))
    started = np.any([block.held(layer) for layer in writer.layers], axis=0)
    hashes = {offset: table["content_hash"][first + offset] for offset in contents if started[offset]}
    inputs = Inputs(work.group, contents, hashes, keep_thumbnails)
    return Task(inputs, work.layers, BlockSink(block, writer.fence, rounded=writer.recipe.dtype != "float32"))


def record(writer: Writer, work: Work, outcome: Outcome) -> None:
    """Stage a finished block for the next commit."""
    table, block, notes = writer.tables[work.group], writer.block(work.group, work.index), outcome.notes
    cells: dict[str, dict[int, Any]] = {"error": dict.fromkeys(work.offsets.tolist(), "") | notes.errors}
    if work.group == "images":
        cells |= {"content_hash": notes.hashes, "source_stamp": notes.stamps, "thumbnail": outcome.thumbnails}
    elif work.group == "texts":
        cells["truncated"] = dict.fromkeys(notes.truncated, True)
    for column, values in cells.items():
        table.set(column, np.array(list(values), np.int64) + block.index * block.size, list(values.values()))
    writer.stage(block, outcome.by_layer)
