"""Blocks of rows that lack states: finding them, and recording what became of them."""

from collections.abc import Iterator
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

_CONTENT = {"images": "source", "texts": "text"}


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


def find_work(writer: Writer, group: str, among: NDArray[np.int64] | None) -> Iterator[Work]:
    """The unfinished rows, or those of them `among` some rows. Rows with nothing to compute are marked failed."""
    table, size = writer.tables[group], writer.block(group, 0).size
    rows = np.flatnonzero(~writer.done(group, writer.layers))
    rows = rows if among is None else np.intersect1d(rows, among)
    empty = table[_CONTENT[group]][rows] == ""
    blank = [row for row in rows[empty] if not table["content_hash"][row].startswith(columns.IMPORTED)]
    reason = "the text is empty" if group == "texts" else "no image is named"
    table.set("error", np.array(blank, np.int64), [table["error"][row] or reason for row in blank])
    rows = rows[~empty]
    for members in np.split(rows, np.flatnonzero(np.diff(rows // size)) + 1) if len(rows) else []:
        block, offsets = writer.block(group, int(members[0]) // size), members % size
        lacking = frozenset(layer for layer in writer.layers if not block.held(layer)[offsets].all())
        yield Work(group, block.index, offsets, lacking)


def make_task(writer: Writer, work: Work, keep_thumbnails: bool) -> Task:
    table, block = writer.tables[work.group], writer.block(work.group, work.index)
    first = block.index * block.size
    contents = dict(zip(work.offsets.tolist(), table[_CONTENT[work.group]][first + work.offsets]))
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
    else:
        cells["truncated"] = dict.fromkeys(notes.truncated, True)
    for column, values in cells.items():
        table.set(column, np.array(list(values), np.int64) + block.index * block.size, list(values.values()))
    writer.stage(block, outcome.by_layer)
