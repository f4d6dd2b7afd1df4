"""How far a head's ranks hold up as the pool grows, and how many dimensions it really uses."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor

from ...store.reader import Store
from ..algebra import inner_arrays, tensor
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose, within
from ..reports.report import Chart, Origin, Report, Row
from ..reports.shelf import save_report
from ..workers import Steps, run_tasks
from .evaluation import Trial
from .findings import claim
from .geometry import Spread, layer_geometry, measures
from .heads import SIDES, Head, Rows, chunks, done_at
from .pairs import DEFAULT_POOL, MAX_POOL, MIN_ROWS, Pairs, first_alike, left_out
from .ranking import rank
from .statistics import CUTS, estimate

GEOMETRY_ROWS = 2000
METHOD = [
    "Each query is the first caption of a photo that the head has not trained on. It is ranked once against all "
    "distinct photos, ties against it; photos that the head trained on serve as distractors. Its rank in a pool of N, "
    "the true photo and N - 1 random others, then follows a hypergeometric law, so the figures are exact averages over "
    "all such pools. Rank cannot go below 1, so relative_median is (median - 1) / (N - 1), which is 0.5 by chance. "
    "Intervals are 95% bootstraps over queries.",
    "The variance spectrum p is that of the gallery's unit vectors about their mean, and the participation ratio is "
    "1 / sum(p^2). Anisotropy is the mean cosine between distinct rows. The geometry table gives it for each layer's "
    "raw states, and then centres and normalises them for its other figures, on at most 2,000 rows.",
]
CHARTS = [
    Chart("Caption to image: R@1 by pool size", "pool", "r1", [], levels=["chance_r1"], log="x"),
    Chart("Median rank by pool size", "pool", "median", [], levels=["chance_median"], log="xy"),
    Chart("The gallery's variance in its leading components", "component", "cumulative", [], table="spectrum", log="x"),
    Chart("Anisotropy of the raw states", "layer", "anisotropy", ["states"], table="geometry"),
    Chart("Participation ratio of the centred states", "layer", "participation_ratio", ["states"], table="geometry"),
]
COLUMNS = ["pool", "r1", "r1_low", "r1_high", "r5", "r10", "median", "relative_median", "chance_r1"]


def capacity(
    store: StoreLike,
    *,
    head: str | None = None,
    layer: int | None = None,
    pooling: str | None = None,
    sizes: Sequence[int] | None = None,
    queries: int = DEFAULT_POOL,
    layers: Sequence[int] | None = None,
    seed: int = 0,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Ranks of up to `queries` captions in pools of `sizes` images, and the gallery's spread, through one head.

    `head`, `layer` and `pooling` name it as for `load_head`. `layers` are those of the geometry table.
    """
    store = as_store(store)
    layers = choose("layer", layers, store.layers)
    trial = Trial.of(store, head, out, layer=layer, pooling=pooling)
    pool, omitted = trial.pool(store, within("queries", queries, MIN_ROWS, MAX_POOL), seed)
    others = _distractors(store, trial.head, pool)
    total, info = len(pool) + len(others), trial.head.info
    if sizes is None:
        sizes = [size for power in range(1, 9) for size in (10**power, 3 * 10**power) if size < total] + [total]
    sizes = sorted({within("A pool size", size, 2, total) for size in sizes or [0]})
    parts = list(chunks(others, len(trial.head.tower("images").mean)))
    steps = Steps(progress, len(parts) + len(layers))
    ranks, spread = _rank_everywhere(store, trial.head, pool, parts, steps)
    shares = spread.shares()
    gallery = {"dims": trial.head.tower("images").dims, "anisotropy": spread.anisotropy()} | measures(shares)
    rows = [{"head": info.name} | in_pool(ranks, total, size) | gallery for size in sizes]
    geometry = run_tasks(layer_geometry, store, _samples(store, layers, seed), layers, steps)
    report = _report(rows, shares, [row for table in geometry for row in table])
    report.findings += trial.warnings() + left_out(omitted)
    report.origins, report.settings = [Origin.of(store)], {"head": info.name, "head_id": info.id, "seed": seed}
    report.counts = {"queries": len(pool), "gallery": total, "trained_distractors": int(trial.seen[others].sum())}
    report.counts |= omitted
    return save_report(report, artefacts_of(store, out))


def _distractors(store: Store, head: Head, pool: Pairs) -> Rows:
    """The distinct images outside the pool."""
    rows = np.concatenate([pool.images, np.setdiff1d(np.flatnonzero(head.ready(store["images"])), pool.images)])
    return rows[first_alike(store["images"].column("content_hash")[rows]) == np.arange(len(rows))][len(pool) :]


def _samples(store: Store, layers: list[int], seed: int) -> dict[str, Rows]:
    ready = {side: np.flatnonzero(done_at(store[side], layers)) for side in SIDES}
    drawn = {side: np.random.default_rng(seed).permutation(rows)[:GEOMETRY_ROWS] for side, rows in ready.items()}
    return {side: rows for side, rows in drawn.items() if len(rows) > 1}


def _rank_everywhere(store: Store, head: Head, pool: Pairs, parts: list[Rows], steps: Steps) -> tuple[Rows, Spread]:
    """Each query's rank among the pool's images and all of `parts`, one part in memory at a time."""
    tower, keys = head.tower("images"), np.arange(len(pool))
    captions = head.read(store["texts"], pool.first_captions().texts)
    queries, spread = tensor(head.tower("texts").embed(captions, inner_arrays)), Spread(tower.dims)

    def embed(rows: Rows) -> tuple[Tensor, Tensor]:
        vectors = tower.embed(head.read(store["images"], rows), inner_arrays)
        hubness = tower.hubness(vectors, inner_arrays) if head.info.hub else np.zeros(len(rows), np.float32)
        spread.add(tensor(vectors))
        return tensor(vectors), tensor(head.info.hub * hubness)

    own, own_penalty = embed(pool.images)
    base = np.array(rank(queries, own, keys, keys, own_penalty).ranks)
    ranks = base.copy()
    for part in parts:
        vectors, penalty = embed(part)
        gallery, penalties = torch.cat([own, vectors]), torch.cat([own_penalty, penalty])
        ranks += rank(queries, gallery, keys, np.arange(len(gallery)), penalties).ranks - base
        steps.advance()
    return ranks, spread


def in_pool(ranks: Rows, total: int, size: int) -> Row:
    """From ranks among `total` items, the exact expectations in random pools of `size` that hold the right one."""
    distinct, places = np.unique(ranks, return_inverse=True)

    def at_most(cut: int) -> np.ndarray:
        """SciPy takes 0.1 ms a value, so it is spared those that Hoeffding's bound puts within e^-40 of 0 or 1."""
        room = cut - 1 - (distinct - 1) * (size - 1) / (total - 1)
        chances, open_ = (room >= 0).astype(float), room**2 <= 20 * np.minimum(distinct, size) + 1
        chances[open_] = hypergeom.cdf(cut - 1, total - 1, distinct[open_] - 1, size - 1)
        return chances[places]

    median = bisect_left(range(size), True, lo=1, key=lambda cut: at_most(cut).mean() >= 0.5 - 1e-12)
    row: Row = {"pool": size}
    for cut in CUTS:
        row |= estimate(at_most(cut)).columns(f"r{cut}")
    row |= {"median": median, "relative_median": (median - 1) / (size - 1)}
    return row | {"chance_r1": 1 / size, "chance_median": (size + 1) / 2}


def _report(rows: list[Row], shares: np.ndarray, geometry: list[Row]) -> Report:
    small, large = rows[0], rows[-1]
    findings = [
        f"Through {large['head']}, R@1 is {small['r1']:.3f} among {small['pool']:,} photos and {large['r1']:.3f} "
        f"among {large['pool']:,}, where the median rank is {large['median']:,} "
        f"({large['relative_median']:.4f} of the pool; chance is 0.5).",
        f"The gallery's participation ratio is {large['participation_ratio']:.1f} of {large['dims']:,} dimensions; "
        f"{large['dims_99']:,} hold 99% of its variance. Its anisotropy is {large['anisotropy']:.3f}.",
    ]
    if len(shares) < large["dims"]:
        findings.append(f"The gallery is too small to fill the dimensions: it can span only {len(shares):,}.")
    ratio = f"{large['participation_ratio']:.1f} of {large['dims']:,} through {large['head']}"
    claims = [claim("The gallery uses under a quarter of its dimensions", _narrow(large, len(shares)), ratio)]
    if geometry:
        raw, centred = (np.median([row[name] for row in geometry]) for name in ("anisotropy", "centred_anisotropy"))
        findings.append(f"Raw states have a median anisotropy of {raw:.3f} over layers; centred, {centred:.3f}.")
        claims.append(claim("Raw states are anisotropic (mean cosine over 0.5)", bool(raw > 0.5), f"{raw:.3f}"))
    spectrum = [
        {"component": place + 1, "share": share, "cumulative": total}
        for place, (share, total) in enumerate(zip(shares.tolist(), shares.cumsum().tolist()))
    ]
    return Report(
        kind="capacity",
        rows=rows,
        findings=findings,
        columns=COLUMNS,
        method=METHOD,
        tables={"geometry": geometry, "spectrum": spectrum, "claims": claims},
        charts=CHARTS,
    )


def _narrow(row: Row, span: int) -> bool:
    """A gallery with fewer rows than dimensions is judged by what it could span."""
    return row["participation_ratio"] < min(row["dims"], span) / 4
