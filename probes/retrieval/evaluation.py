"""Scoring a saved head on photos that it has never seen, in its own store or another."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...store.errors import InputError
from ...store.reader import Store
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, within
from ..reports.report import Chart, Origin, Report, Row
from ..reports.shelf import save_report
from ..workers import Steps
from . import methods
from .catalogue import load_head, split_reference
from .exposure import load_exposure
from .heads import Head, layer_inputs
from .pairs import DEFAULT_POOL, MAX_POOL, MIN_ROWS, Pairs, as_pool, find_pairs, left_out
from .ranking import Embedded, Ranks
from .sources import centred, open_sources
from .statistics import CUTS, gap, hits, recall, summarise

COLUMNS = ["head", "r1", "r1_low", "r1_high", "r5", "r10", "median", "t2i_r1", "shuffled_r1", "chance_r1", "ties"]


@dataclass(frozen=True)
class Trial:
    """A head, and which of a store's images it was fitted or tuned on."""

    head: Head
    seen: NDArray[np.bool_]

    @classmethod
    def of(cls, store: Store, reference: str | None, out: Url | None, *, by_name: bool = False, **choice: Any) -> Trial:
        head, images = load_head(store, reference, out=out, **choice), store["images"]
        if head.info.probe == "cosine" or head.info.split is None:
            return cls(head, np.zeros(len(images), bool))
        exposure = load_exposure(artefacts_of(store, split_reference(reference, out)[1]), head.info.split)
        return cls(head, exposure.seen(images, by_name=by_name))

    def pool(self, store: Store, size: int, seed: int) -> tuple[Pairs, dict[str, int]]:
        """At most `size` unseen images with their captions; and the rows left out, by cause."""
        pairs, omitted = find_pairs(store, self.head.layers, self.seen)
        if len(pairs) < MIN_ROWS:
            raise InputError(
                f"Too few pairs: {store.name} has {len(pairs)} that {self.head.info.name} has not trained on "
                f"({omitted['excluded_images']:,} images are excluded); scoring needs {MIN_ROWS}."
            )
        drawn = np.random.default_rng(within("seed", seed, 0)).permutation(len(pairs))[:size]
        return as_pool(store, pairs.take(drawn)), omitted

    def warnings(self) -> list[str]:
        info = self.head.info
        return [f"{info.name} is void: it failed the control gate when it was fitted."] if info.void else []


def evaluate(
    store: StoreLike,
    head: str | None = None,
    *,
    holdout: int | None = None,
    seed: int = 0,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Score `head` (NAME or STORE:NAME) on up to `holdout` images, 1,000 by default, beside cosine at its layers.

    Photos that the head was fitted or tuned on are excluded and counted, whatever their ids are now.
    """
    store = as_store(store)
    trial = Trial.of(store, head, out)
    info = trial.head.info
    size = DEFAULT_POOL if holdout is None else within("holdout", holdout, MIN_ROWS, MAX_POOL)
    pool, omitted = trial.pool(store, size, seed)
    steps = Steps(progress, 1 + len(info.inputs["texts"]))
    own = Embedded.through(trial.head.towers, open_sources(store, info.inputs, pool), pool, info.hub).protocols()
    rows = [_row(info.name, info.probe, info.layer, info.pooling, own, pool)]
    controls = {}
    for layer, pooling in info.inputs["texts"]:
        steps.advance()
        sources = open_sources(store, layer_inputs(layer, pooling), pool)
        name = f"cosine at layer {layer} ({pooling})"
        controls[name] = Embedded.through(centred(sources, pool), sources, pool).protocols()
        rows.append(_row(name, "cosine", layer, pooling, controls[name], pool))
    steps.advance()
    strongest = max(controls, key=lambda name: hits(controls[name][""].ranks).mean())
    findings = [
        f"{info.name} has R@1 {recall(own[''].ranks)} on {len(pool):,} images that it has not trained on "
        f"(chance {1 / len(pool):.3f}); {omitted['excluded_images']:,} that it has trained on are excluded.",
        f"Its lead over the strongest control, {strongest}, is {gap(own[''].ranks, controls[strongest][''].ranks):+}.",
    ]
    curve = [{"head": row["head"], "k": k} | _recall_at(row, k) for row in rows for k in CUTS]
    report = Report(
        kind="evaluation",
        rows=rows,
        findings=findings + trial.warnings() + left_out(omitted),
        columns=COLUMNS,
        method=[methods.EXCLUSION, methods.RANKS, methods.INTERVALS, methods.PROBES["cosine"]],
        origins=[Origin.of(store)],
        settings={"head": head, "head_id": info.id, "seed": seed},
        counts={"holdout_images": len(pool), "holdout_texts": len(pool.texts)} | omitted,
        tables={"recall": curve},
        charts=[Chart("Image to caption: recall at k", "k", "recall", ["head"], table="recall", levels=["chance"])],
    )
    return save_report(report, artefacts_of(store, out))


def _recall_at(row: Row, k: int) -> Row:
    return {f"recall{end}": row[f"r{k}{end}"] for end in ("", "_low", "_high")} | {"chance": min(1, k / row["gallery"])}


def _row(name: str, probe: str, layer: int | None, pooling: str | None, ranks: dict[str, Ranks], pool: Pairs) -> Row:
    return {"head": name, "layer": layer, "probe": probe, "pooling": pooling} | summarise(ranks, pool.owners)
