"""How well states come back as words: the anchors, the curve over K, and the controls, on unseen texts or photos."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ...extractor.prefixed import Prefixed
from ...store.errors import InputError
from ...store.shards import States
from .. import checkpoints
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, choose, within
from ..reports.report import Origin, Report, Row
from ..reports.shelf import save_report
from ..retrieval.centres import Centres
from ..retrieval.heads import SIDES, Rows
from ..retrieval.statistics import estimate
from . import findings
from .corpus import FEWEST_ROWS, MAX_POOL, MAX_SAMPLES, MAX_TOKENS, POOL_ROWS, SAMPLES, TOKENS, Corpus, Pool, best_of
from .findings import Scores
from .prefixes import Prefix, list_prefixes, load_prefix
from .queries import require_centre
from .runtime import Local
from .speaker import Speaker, entropy_findings, entropy_rows, shifted

if TYPE_CHECKING:
    from ...extractor import Backbone

REPORT = "verbalizer"
MAX_QUERIES = 1000
_STEP_SAMPLES = 256
_EXAMPLES = 20


@dataclass
class _Trial:
    """One query a group, in a random order, and a pool that shares no group and no text with them."""

    corpus: Corpus
    on: str
    rows: Rows
    """Each query's own text, which for a photo is its first caption."""
    vectors: States
    pool: Pool
    scores: Scores = field(default_factory=dict)
    chosen: dict[str, list[str]] = field(default_factory=dict)
    """By method, the text that it gives for each query."""
    agreement: dict[str, NDArray] = field(default_factory=dict)
    """By method, its text's score with the own text's state."""

    def __post_init__(self) -> None:
        self.texts: list[str] = self.corpus.texts[self.rows].tolist()
        self.stored = self.corpus.read(self.rows)


def evaluate(
    store: StoreLike,
    *,
    prefix: Prefix | Url | None = None,
    on: str = "texts",
    layer: int | None = None,
    pooling: str | None = None,
    queries: int = 100,
    pool: int = POOL_ROWS,
    k: int = SAMPLES,
    max_tokens: int = TOKENS,
    seed: int = 0,
    out: Url | None = None,
    backbone: Backbone | None = None,
    progress: Progress = lambda done, total: None,
) -> Report:
    """Rows of `method`, `k` and `score`, for up to `queries` texts (or captioned `images`) new to the prefix.

    `prefix` is as for `verbalize`. If none is given and the store has none for that layer, only retrieval is scored.
    """
    store = as_store(store)
    within("queries", queries, 2, MAX_QUERIES), within("pool", pool, FEWEST_ROWS, MAX_POOL)
    within("k", k, 1, MAX_SAMPLES), within("max_tokens", max_tokens, 1, MAX_TOKENS)
    if prefix is None:
        saved = list_prefixes(store, out=out)
        prefix = next((p.name for p in saved if layer in (None, p.layer) and pooling in (None, p.pooling)), None)
    soft = None if prefix is None else load_prefix(store, prefix, layer, pooling, out)
    corpus = Corpus(store, soft.info.layer, soft.info.pooling) if soft else Corpus(store, layer, pooling)
    trial = _draw(corpus, choose("collection", [on], SIDES)[0], soft, queries, pool, within("seed", seed, 0))

    artefacts = artefacts_of(store, out)
    artefacts.objects.require_writable(artefacts.key(checkpoints.KIND, REPORT))

    def run(loaded: Backbone) -> tuple[list[Row], list[str]]:
        _retrieve(trial, Prefixed(loaded), k)
        if soft is None:
            return [], ["There is no prefix for this layer, so nothing was generated: see `layertap verbalizer train`."]
        speaker = Speaker(loaded, soft, max_tokens)
        _generate(trial, speaker, k, np.random.default_rng([seed, 1]), progress)
        drafts = trial.chosen[findings.NEAREST]
        entropies = speaker.cross_entropies(trial.vectors, drafts, trial.texts, shifted(trial.vectors, drafts))
        said = entropy_findings(entropies, "the queries' own texts" if on == "texts" else "the photos' captions")
        unknown = "This prefix was trained elsewhere, so it may have seen these texts."
        return entropy_rows(entropies), said + [unknown] * soft.info.published

    with closing(Local(backbone, set())) as local:
        entropies, said = local.with_model(store, run)
    settings = {"prefix": soft and soft.info.name, "on": on, "k": k, "max_tokens": max_tokens, "seed": seed}
    return save_report(_report(trial, settings, entropies, said), artefacts)


def _draw(corpus: Corpus, on: str, prefix: Prefix | None, queries: int, size: int, seed: int) -> _Trial:
    store, rows = corpus.store, corpus.unseen(prefix.seen) if prefix else corpus.rows
    owners = corpus.collection.column("image_id")
    if on == "images":
        images = require_centre(store, on, None, corpus.layer)[on]
        ready = set(images.ids[images.done(corpus.layer)].tolist())
        rows = rows[np.array([owner in ready for owner in owners[rows]], bool)]
    half = len(np.unique(corpus.groups[corpus.rows])) // 2
    rows = corpus.one_a_group(rows, np.random.default_rng(seed))[: min(queries, half)]
    if len(rows) < 2 or len(others := corpus.apart_from(rows)) < FEWEST_ROWS:
        raise InputError(
            f"{store.name} has too few {'texts' if on == 'texts' else 'captioned images'} for this: it takes 2 that "
            f"the prefix was not trained on, and {FEWEST_ROWS} other texts."
        )
    pool = Pool(corpus, others, size, seed)
    if on == "texts":
        return _Trial(corpus, on, rows, corpus.read(rows), pool)
    states = images.read(corpus.layer, ids=owners[rows].tolist())
    return _Trial(corpus, on, rows, pool.as_texts(states, Centres().mean(store, on, corpus.layer, "mean")), pool)


def _sizes(k: int) -> list[int]:
    return sorted({k, *(2**power for power in range(k.bit_length()))})


def _retrieve(trial: _Trial, model: Prefixed, k: int) -> None:
    corpus, scorer, scores = trial.corpus, trial.pool.scorer, trial.pool.scores(trial.vectors)
    replayed, best = model.encode(trial.texts, corpus.layer, corpus.pooling), scores.argmax(axis=1)
    trial.scores[findings.REPLAY, None] = scorer.paired(replayed, trial.stored)
    if trial.on == "images":
        trial.scores[findings.CAPTION, None] = scorer.paired(trial.stored, trial.vectors)
    trial.scores[findings.NEAREST, None] = scores.max(axis=1)
    trial.scores[findings.RANDOM, None] = scores.mean(axis=1)
    trial.scores |= {(findings.RANDOM_TEXTS, size): best_of(scores, size) for size in _sizes(k)}
    trial.chosen[findings.NEAREST] = trial.pool.texts[best].tolist()
    with_own = trial.pool.scores(trial.stored)
    trial.agreement = {findings.RANDOM: with_own.mean(axis=1), findings.NEAREST: with_own[np.arange(len(best)), best]}


def _generate(trial: _Trial, speaker: Speaker, k: int, rng: np.random.Generator, progress: Progress) -> None:
    """The shuffled control scores the samples for the next query's vector. A draft stays the query's own."""
    scorer, count, drafts = trial.pool.scorer, len(trial.rows), trial.chosen[findings.NEAREST]
    texts: list[list[str]] = []
    progress(0, count)
    own, shuffled, with_own, with_others = np.empty((4, count, 1 + k))

    def sample(queries: Rows, drafted: Rows) -> tuple[list[list[str]], list[States]]:
        said = speaker.say(trial.vectors[queries], [drafts[query] for query in drafted], k, rng)
        return said, np.split(speaker.encode([text for sayings in said for text in sayings], scorer.mean), len(said))

    for part in np.array_split(np.arange(count), -(-count // max(1, _STEP_SAMPLES // (1 + k)))):
        said, states = sample(part, part)
        texts += said
        for query, its, control in zip(part, states, sample(part, part - 1)[1] if speaker.info.drafts else states):
            mine, previous = (np.stack([trial.vectors[at], trial.stored[at]]) for at in (query, query - 1))
            own[query], with_own[query] = scorer.across(mine, its)
            shuffled[query - 1], with_others[query - 1] = scorer.across(previous, control)
        progress(int(part[-1]) + 1, count)
    seeded = np.maximum(own[:, 1:], trial.scores[findings.NEAREST, None][:, None])
    curves = {findings.SHUFFLED: shuffled[:, 1:], findings.GENERATED: own[:, 1:], findings.SEEDED: seeded}
    trial.scores[findings.GREEDY, None] = own[:, 0]
    trial.scores |= {(name, size): best_of(scores, size) for name, scores in curves.items() for size in _sizes(k)}
    best, wrong = (1 + scores[:, 1:].argmax(axis=1) for scores in (own, shuffled))
    trial.chosen[findings.GREEDY] = [sayings[0] for sayings in texts]
    trial.chosen[findings.GENERATED] = [sayings[place] for sayings, place in zip(texts, best)]
    trial.agreement[findings.SHUFFLED] = with_others[np.arange(count), wrong]
    trial.agreement[findings.GENERATED] = with_own[np.arange(count), best]


def _report(trial: _Trial, settings: Row, entropies: list[Row], said: list[str]) -> Report:
    corpus = trial.corpus
    ids = corpus.collection.column("id" if trial.on == "texts" else "image_id")[trial.rows]
    columns = {"id": ids, "own text": trial.texts} | trial.chosen
    tables = {"cross-entropy": entropies}
    if trial.on == "images":
        agreement = trial.agreement.items()
        tables["agreement with the caption"] = [
            {"method": name} | estimate(v).columns("score") for name, v in agreement
        ]
        said = [*said, findings.agreement(trial.agreement)]
    tables["examples"] = [dict(zip(columns, row)) for row in zip(*columns.values())][:_EXAMPLES]
    return Report(
        kind=REPORT,
        rows=[{"layer": corpus.layer, "pooling": corpus.pooling} | row for row in findings.rows(trial.scores)],
        findings=findings.about(trial.scores, settings["k"], trial.on, len(trial.pool.rows)) + said,
        columns=["method", "k", "score", "score_low", "score_high"],
        method=findings.METHOD,
        origins=[Origin.of(corpus.store)],
        settings={"layer": corpus.layer, "pooling": corpus.pooling} | settings,
        counts={"queries": len(trial.rows), "pool": len(trial.pool.rows)},
        tables=tables,
        charts=findings.CHARTS,
    )
