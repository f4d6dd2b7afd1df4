"""A saved probe on other rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...store.errors import InputError
from ..arguments import StoreLike, Url, as_store
from ..reports.report import Row
from ..retrieval.heads import chunks
from .saved import Probe, ProbeInfo, load_probe


@dataclass(frozen=True)
class Predictions:
    probe: ProbeInfo
    rows: list[Row]
    """`id`, `prediction`, for classes `probability`, and `seen`: whether its content trained or tuned the probe."""
    skipped: int
    """Rows that failed or are not yet extracted."""


def predict(
    store: StoreLike,
    label: str | None = None,
    *,
    probe: str = "linear",
    layer: int | None = None,
    on: str | None = None,
    ids: Sequence[str] | None = None,
    source: StoreLike | None = None,
    out: Url | None = None,
) -> Predictions:
    """Score the given rows, or all, with a probe as `load_probe` finds it: in `source`, if that is another store."""
    store = as_store(store)
    source = store if source is None else as_store(source)
    found = load_probe(source, label, probe=probe, layer=layer, on=on, out=out)
    run, info = found.run, found.info
    store.recipe.require(run.recipe, source.name)
    if isinstance(ids, str):
        raise InputError("Give a list of ids.")
    collection = store[run.on]
    rows = np.flatnonzero(collection.done(info.layer)) if ids is None else collection.locate(ids)
    seen = set(source[run.on].column("content_hash")[run.rows[: run.fitted + run.validated]])
    records = []
    for part in chunks(rows, store.recipe.width):
        said = _records(found, collection.read(info.layer, run.pooling, rows=part))
        for id_, record, content in zip(collection.ids[part], said, collection.column("content_hash")[part]):
            records.append({"id": id_} | record | {"seen": content in seen})
    return Predictions(info, records, len(collection) - len(rows) if ids is None else 0)


def _records(probe: Probe, states: np.ndarray) -> list[Row]:
    outputs = probe.outputs(states)
    if not (classes := probe.run.classes):
        return [{"prediction": value} for value in outputs[:, 0].tolist()]
    chances = 1 / np.exp(outputs - outputs.max(1, keepdims=True)).sum(1)
    return [{"prediction": classes[at], "probability": p} for at, p in zip(outputs.argmax(1), chances.tolist())]
