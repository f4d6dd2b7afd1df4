"""Put an input's rows into a store, refusing any known id whose content has changed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..store import columns
from ..store.errors import InputError, MismatchError
from ..store.recipe import content_hash
from ..store.table import Table
from ..store.writer import Writer
from . import sources
from .inputs import Rows


def register(writer: Writer, group: str, rows: Rows, shard_rows: int) -> NDArray[np.int64]:
    """Stage the rows, and return their places in the store. A row that has no states yet takes new content."""
    table = writer.table(group, shard_rows)
    places = table.find(rows.ids)
    started = np.flatnonzero(np.append(writer.started(group), False)[places])
    cells: dict[str, Any]
    if group == "texts":
        hashes = [content_hash(text.encode()) for text in rows.contents]
        cells = {"text": rows.contents, "image_id": rows.image_ids, "content_hash": hashes}
        for name in ("text", "image_id"):
            given = np.array(cells[name], object)[started]
            changed = table[name][places[started]] != given
            _refuse(table, places[started][changed], [f"{name} {value!r}" for value in given[changed]], name)
    else:
        kept = _confirm_images(table, places[started], [rows.contents[position] for position in started])
        cells = {"source": np.array(rows.contents, object)}
        cells["source"][started] = kept
    names = columns.escape(group, rows.columns)
    return table.upsert(rows.ids, cells | {names[name]: values for name, values in rows.columns.items()})


def _confirm_images(table: Table, places: NDArray[np.int64], urls: list[str]) -> NDArray[Any]:
    """The source to keep for each image that has states. Only files whose stamp has changed are read."""
    kept = table["source"][places]
    stamps = sources.stamps(urls)
    doubtful = [
        position
        for position, (stamp, old) in enumerate(zip(stamps, table["source_stamp"][places]))
        if stamp is not None and (not stamp or stamp != old or urls[position] != kept[position])
    ]

    def digest(position: int) -> str:
        with suppress(InputError):
            return content_hash(sources.read(urls[position])[0])
        return "unreadable"

    with ThreadPoolExecutor(8) as pool:
        hashes = np.array(list(pool.map(digest, doubtful)), object)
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
            f"{table[column][places[0]][:200]!r}, but this input gives it {given[0][:300]}{more}. Nothing was changed. "
            "Give new rows new ids (--id-prefix), or use another store."
        )
