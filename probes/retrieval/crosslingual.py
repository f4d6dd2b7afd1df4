"""Whether a sentence lies nearest to its own translation, by layer and language."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...store.errors import InputError
from ...store.reader import Store
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose, within
from ..reports.report import Chart, Origin, Report, Row
from ..reports.shelf import save_report
from ..workers import Steps, run_tasks
from . import methods
from .findings import claim, noise_sentence
from .heads import POOLINGS, SIDES, Rows
from .pairs import MAX_POOL, MIN_ROWS, Pairs, left_out, merge_twins, usable
from .ranking import Embedded, Ranks
from .sources import Source, centred
from .statistics import above_chance, estimate, hits, summarise

DEFAULT_PAIRS = 400
ENGLISH = ("eng", "en", "english")
METHOD = (
    "Each language has its own pool of sentence pairs, all of one size, drawn by the seed. Each side is centred on "
    "its own mean in the pool. Sentences of the query language rank the pool's translations by cosine; reverse_ is "
    "the other direction. A tie, as between identical sentences, counts against the query. shuffled_ gives each query "
    "another pair's translation as its answer. Layers are chosen by mean reciprocal rank on a second, separate pool "
    "where there are pairs left for one."
)
CHARTS = [
    Chart("R@1 over all languages", "layer", "r1", ["pooling"], table="overall", levels=["chance_r1", "shuffled_r1"]),
    Chart("R@1 by language, with 95% intervals", "layer", "r1", ["language"], "pooling", levels=["chance_r1"]),
]


@dataclass(frozen=True)
class Job:
    pools: dict[str, tuple[Pairs, Pairs]]
    """By language: the reported pool, and the one that chooses layers. Their `images` are the query sentences."""
    poolings: list[str]


@dataclass(frozen=True)
class Score:
    ranks: dict[str, Ranks]
    validation_mrr: float


Scores = dict[tuple[int, str], dict[str, Score]]
"""By layer and pooling, then language."""


def crosslingual(
    store: StoreLike,
    *,
    pairs: int | None = None,
    query_language: str | None = None,
    languages: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    poolings: Sequence[str] | None = None,
    seed: int = 0,
    out: Url | None = None,
    progress: Progress | None = None,
) -> Report:
    """Retrieve translations among `pairs` pairs a language: by default 400, or as many as the smallest has.

    Texts with the same `pair` are translations. Queries are in `query_language`: English, or else the commonest.
    """
    store = as_store(store)
    layers, omitted = choose("layer", layers, store.layers), dict[str, int]()
    query_language, found = _translations(store, layers, query_language, omitted)
    needed = MIN_ROWS if pairs is None else within("pairs", pairs, MIN_ROWS, MAX_POOL)
    sizes = {language: len(found[language]) for language in choose("language", languages, sorted(found))}
    if len(short := [name for name, size in sizes.items() if size < needed]) == len(sizes) or (short and languages):
        raise InputError(f"Too few pairs: {short[0]} has {sizes[short[0]]:,} with {query_language}, not {needed:,}.")
    smallest = min(size for size in sizes.values() if size >= needed)
    size = pairs or min(DEFAULT_PAIRS, smallest)
    spare = min(size, smallest - size)
    pools = {
        name: _pools(store, found[name], size, spare, within("seed", seed, 0)) for name in sizes if name not in short
    }
    job = Job(pools, choose("pooling", poolings, POOLINGS))
    results = run_tasks(_score_layer, store, job, layers, Steps(progress, len(layers)))
    report = _report({key: value for result in results for key, value in result.items()}, spare >= MIN_ROWS)
    report.findings.insert(0, f"Queries in {query_language}, among {size:,} translations (chance R@1 {1 / size:.3f}).")
    report.findings += [f"Left out, with under {needed:,} pairs: {', '.join(short)}."] if short else []
    report.findings += left_out(omitted)
    report.origins = [Origin.of(store)]
    report.counts = {"pairs": size, "validation_pairs": spare if spare >= MIN_ROWS else 0} | omitted
    report.settings = {"query_language": query_language, "languages": list(pools), "layers": layers, "seed": seed}
    return save_report(report, artefacts_of(store, out))


def _translations(
    store: Store, layers: list[int], pivot: str | None, counts: dict[str, int]
) -> tuple[str, dict[str, list[tuple[int, int]]]]:
    """The query language; and by other language, the rows of each query and its translation."""
    texts = store["texts"]
    if not {"language", "pair"} <= set(texts.columns):
        raise InputError(f"{store.name} holds no parallel texts: its texts need the columns language and pair.")
    good = usable(texts, layers, counts)
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for row, (pair, language) in enumerate(
        zip(*(texts.column(name).astype(str).tolist() for name in ("pair", "language")))
    ):
        if good[row] and pair and language:
            groups[pair].setdefault(language, row)
    seen = Counter(language for group in groups.values() if len(group) > 1 for language in group)
    if not seen:
        raise InputError(f"{store.name} has no usable pair of texts in two languages.")
    default = next((name for name in seen if name.lower() in ENGLISH), seen.most_common(1)[0][0])
    (pivot,) = choose("language", [pivot or default], sorted(seen))
    found = defaultdict(list)
    for group in groups.values():
        for language in group.keys() - {pivot} if pivot in group else ():
            found[language].append((group[pivot], group[language]))
    counts["unpaired_texts"] = int(good.sum()) - len({row for rows in found.values() for both in rows for row in both})
    return pivot, found


def _pools(store: Store, found: list[tuple[int, int]], size: int, spare: int, seed: int) -> tuple[Pairs, Pairs]:
    drawn = np.array(found)[np.random.default_rng(seed).permutation(len(found))]

    def pool(rows: Rows) -> Pairs:
        return Pairs(merge_twins(store, rows[:, 0]), merge_twins(store, rows[:, 1]), np.arange(len(rows) + 1))

    return pool(drawn[:size]), pool(drawn[size : size + spare] if spare >= MIN_ROWS else drawn[:size])


def _score_layer(store: Store, job: Job, layer: int) -> Scores:
    rows = np.concatenate([pool.rows(side) for both in job.pools.values() for pool in both for side in SIDES])
    scores: Scores = {}
    for pooling in job.poolings:
        sources = dict.fromkeys(SIDES, Source(store["texts"], [(layer, pooling)], rows))
        scores[layer, pooling] = {}
        for language, pools in job.pools.items():
            test, validation = (Embedded.through(centred(sources, pool), sources, pool) for pool in pools)
            ranks = {prefix.replace("t2i", "reverse"): result for prefix, result in test.protocols().items()}
            scores[layer, pooling][language] = Score(ranks, validation.mrr())
    return scores


def _hits(by_language: dict[str, Score], prefix: str = "") -> np.ndarray:
    """(pair,), averaged over languages: with a column per language, they share their query sentences."""
    return np.mean([hits(score.ranks[prefix].ranks) for score in by_language.values()], axis=0)


def _report(scores: Scores, validated: bool) -> Report:
    rows: list[Row] = []
    overall: list[Row] = []
    for (layer, pooling), by_language in scores.items():
        key: Row = {"layer": layer, "probe": "cosine", "pooling": pooling}
        own: list[Row] = [
            key | {"language": language} | summarise(score.ranks) | {"validation_mrr": score.validation_mrr}
            for language, score in by_language.items()
        ]
        rows += own
        means = {
            name: float(np.mean([row[name] for row in own])) for name in ("shuffled_r1", "chance_r1", "validation_mrr")
        }
        each = {f"r1_{row['language']}": row["r1"] for row in own}
        overall.append(key | estimate(_hits(by_language)).columns("r1") | each | means)
    findings, claims = [], []
    for pooling in dict.fromkeys(pooling for _, pooling in scores):
        best = max((row for row in overall if row["pooling"] == pooling), key=lambda row: row["validation_mrr"])
        sentence, found = _verdict(scores, best["layer"], pooling, validated)
        findings.append(sentence)
        claims += found
    return Report(
        kind="crosslingual",
        rows=rows,
        findings=findings,
        columns=[name for name in overall[0] if name not in ("probe", "chance_r1", "validation_mrr")],
        shown="overall",
        method=[METHOD, methods.INTERVALS],
        tables={"overall": overall, "claims": claims},
        charts=CHARTS,
    )


def _verdict(scores: Scores, layer: int, pooling: str, validated: bool) -> tuple[str, list[Row]]:
    best = scores[layer, pooling]
    leads = {at: estimate(_hits(best) - _hits(other)) for (at, kind), other in scores.items() if kind == pooling}
    rivals = [at for at, lead in leads.items() if at != layer and lead.low <= 0]
    flat = [
        name for name, score in best.items() if not above_chance(score.ranks[""].ranks, 1 if validated else len(leads))
    ]
    why = "best on validation pairs" if validated else "best on these same pairs, so an optimistic figure"
    sentence = f"cosine ({pooling}) is {why}, at layer {layer}: R@1 {estimate(_hits(best))} over all languages."
    sentence += noise_sentence(rivals) if len(leads) > 1 else ""
    sentence += f" At chance there: {', '.join(flat)}." if flat else " Every language's mean rank beats chance there."
    evidence = f"{len(best) - len(flat)} of {len(best)} languages at layer {layer}"
    claims = [claim(f"Translations ({pooling}) are found above chance in every language", not flat, evidence)]
    if len(leads) > 1:
        text = f"Translations ({pooling}) are found better before the deepest layer"
        claims.append(claim(text, leads[max(leads)] if layer != max(leads) else False, f"layer {layer}"))
    return sentence, claims
