"""Which rows say the same thing, and so belong on one side of a split."""

import numpy as np
from numpy.typing import NDArray

from ..store.reader import Collection
from .retrieval.heads import Rows


def codes(values: NDArray) -> Rows:
    """Equal values get equal numbers, from 0 in order of first appearance."""
    seen: dict[object, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values.tolist()], np.int64)


def linked(*columns: NDArray) -> Rows:
    """(row,) group numbers: rows that share a value in any of the columns are one group. Empty cells link nothing."""
    from scipy.sparse import coo_array, csgraph

    size = len(columns[0])
    rows, firsts = [], []
    for column in columns:
        rows.append(filled := np.flatnonzero(column != ""))
        numbers = codes(column[filled])
        firsts.append(filled[np.unique(numbers, return_index=True)[1]][numbers])
    ends = np.concatenate(rows), np.concatenate(firsts)
    graph = coo_array((np.ones(len(ends[0])), ends), (size, size))
    return codes(csgraph.connected_components(graph, directed=False)[1])


def kin_columns(collection: Collection) -> list[NDArray]:
    """Each has one value for a sentence's words, for an image's texts, or for a sentence's translations."""
    names = {"words": ["text_id"], "texts": ["image_id"]}.get(collection.name, [])
    names += ["pair"] * ({"pair", "language"} <= set(collection.columns))
    return [collection.column(name) for name in names]
