"""Put an input's rows into a store, refusing any known id whose content has changed."""

from concurrent.futures import Executor
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store import columns
from ..store.errors import MismatchError
from ..store.recipe import content_hash
from ..store.table import Table
from ..store.writer import Writer
from . import archives, sources
from .inputs import Rows

_HASHED_AT_ONCE = 256


def register(
    writer: Writer, group: str, rows: Rows, shard_rows: int, pool: Executor, siblings: frozenset[str] | None = None
) -> NDArray[np.int64]:
    """Stage the rows, and return their places in the store.

    A row that has no states yet takes new content, unless it came from another of the `siblings`, this input's files.
    """
    table = writer.table(group, shard_rows)
    places = table.find(rows.ids)
    fixed = np.append(writer.started(group), False)[places]
    if siblings is not None and group == "images":
        for position in np.flatnonzero((places >= 0) & ~fixed):
            old, new = table["source"][places[position]], rows.contents[position]
            if _from_sibling(old, new, siblings):
                _refuse(table, places[[position]], [new], "source")
    started = np.flatnonzero(fixed if siblings is None or group == "images" else places >= 0)
    cells: dict[str, Any]
    if group == "images":
        kept = _confirm_images(table, places[started], [rows.contents[position] for position in started], pool)
        cells = {"source": np.array(rows.contents, object)}
        cells["source"][started] = kept
    else:
        cells = {"text": rows.contents, "image_id" if group == "texts" else "text_id": rows.owners}
        contents = rows.contents
        if group == "words":
            cells |= {name: rows.columns.pop(name) for name in ("word", "start", "end")}
            contents = [f"{start}:{end}:{text}" for text, start, end in zip(contents, cells["start"], cells["end"])]
        for name, values in cells.items():
            given = np.array(values, object)[started]
            changed = table[name][places[started]] != given
            _refuse(table, places[started][changed], [f"{name} {value!r}" for value in given[changed]], name)
        cells["content_hash"] = [content_hash(content.encode()) for content in contents]
    names = columns.escape(group, rows.columns)
    return table.upsert(rows.ids, cells | {names[name]: values for name, values in rows.columns.items()})


def _from_sibling(old: str, new: str, siblings: frozenset[str]) -> bool:
    before, now = archives.member(old), archives.member(new)
    if before and now:
        return before.file != now.file and before.file in siblings
    return bool(old) and old != new


def _confirm_images(table: Table, places: NDArray[np.int64], urls: list[str], pool: Executor) -> NDArray[Any]:
    """The source to keep for each image that has states. Only files whose stamp has changed are read.

    An imported row takes no source: nothing shows that its states came from that file.
    """
    kept = table["source"][places]
    stamps = sources.stamps(urls)
    doubtful = [
        position
        for position, (stamp, old) in enumerate(zip(stamps, table["source_stamp"][places]))
        if stamp is not None
        and (not stamp or stamp != old or urls[position] != kept[position])
        and not table["content_hash"][places[position]].startswith(columns.IMPORTED)
    ]
    batches = batched(doubtful, _HASHED_AT_ONCE)
    found = pool.map(sources.hashes, [[urls[position] for position in batch] for batch in batches])
    hashes = np.array([digest for batch in found for digest in batch], object)
    changed = np.array(doubtful, np.int64)[hashes != table["content_hash"][places[doubtful]]]
    _refuse(
        table, places[changed], [f"the different bytes of {urls[position]}" for position in changed], "content_hash"
    )
    moved = [position for position in doubtful if urls[position] != kept[position]]
    kept[moved] = [urls[position] for position in moved]
    table.set("source_stamp", places[moved], [stamps[position] for position in moved])
    return kept


def _refuse(table: Table, places: NDArray[np.int64], given: list[str], column: str) -> None:
    if len(places):
        more = f" ({len(places) - 1} more ids differ too)" if len(places) > 1 else ""
        raise MismatchError(
            f"The id {table['id'][places[0]]!r} is already in {table.group} with {column} "
            f"{str(table[column][places[0]])[:200]!r}, but this input gives it {given[0][:300]}{more}. "
            "Give new rows new ids (--id-prefix, where {file} stands for the file's name), or use another store."
        )
