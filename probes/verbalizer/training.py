"""Train a soft prefix on a store's texts and states, with the model frozen."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from ...extractor.checkpoint import inherit, require_dtype
from ...extractor.prefixed import Prefixed
from ...store.errors import InputError
from ...store.recipe import content_hash, fingerprint
from ...store.shards import States
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, within
from ..reports.report import Chart, Origin, Report
from ..reports.shelf import list_reports, load_report, save_report
from ..retrieval.heads import Rows
from ..retrieval.sources import Source
from .corpus import FEWEST_ROWS, MAX_POOL, MAX_TOKENS, TOKENS, Corpus, Hashes, Pool
from .fitting import CLIP, WARM_UP_STEPS, Fit, Schedule
from .prefixes import KIND, SEPARATOR, SUFFIX, Prefix, PrefixInfo, load_prefix, prefix_name
from .speaker import Speaker, entropy_findings, entropy_rows, shifted

if TYPE_CHECKING:
    from ...extractor import Backbone

REPORT = "verbalizer_training"
SLOTS = 16
LR, DRAFT_LR = 3e-4, 1e-4
VALIDATION_SHARE = 0.05
MAX_VALIDATION = 500
_METHOD = [
    f"The model is frozen. Its input starts with P v, where v is a text's stored state, and {SLOTS} learned "
    "embeddings, without BOS. P starts as the identity and each embedding as that of BOS, unless another prefix is "
    "the start. A draft prefix is followed by the nearest training text of another group, and a separator.",
    f"The loss is the cross-entropy of the text's tokens and its end token. AdamW without decay, gradients clipped to "
    f"{CLIP}, {WARM_UP_STEPS} warm-up steps and then a cosine. The last step is kept, so nothing is chosen on the "
    "validation texts.",
    "Validation holds out 5% of the groups (the captions of an image, the translations of a sentence) and scores the "
    "first text of each. No training text equals a text of those groups. The end token is not scored. Intervals are "
    "95% bootstrap intervals over the texts.",
]


def train(
    store: StoreLike,
    *,
    layer: int | None = None,
    pooling: str | None = None,
    drafts: bool = False,
    start: Prefix | Url | None = None,
    epochs: int = 2,
    batch: int = 4,
    lr: float | None = None,
    limit: int | None = None,
    max_tokens: int = TOKENS,
    dtype: str | None = None,
    seed: int = 0,
    out: Url | None = None,
    backbone: Backbone | None = None,
    progress: Progress = lambda done, total: None,
) -> Report:
    """Save a prefix, named in the report's `settings["prefix"]`. The same call again resumes, or finds it finished.

    `start` is a prefix to go on from, as for `verbalize`; with `drafts` it is by default the newest plain one.
    `limit` caps the training texts. `dtype` is the frozen model's while training, by default the store's.
    """
    store = as_store(store)
    artefacts, lr = artefacts_of(store, out), (DRAFT_LR if drafts else LR) if lr is None else lr
    if not 0 < lr <= 1:
        raise InputError(f"lr must be above 0 and at most 1, not {lr}.")
    within("max_tokens", max_tokens, 1, MAX_TOKENS)
    first = load_prefix(store, start or "plain", layer, pooling, out) if start or drafts else None
    corpus = Corpus(store, first.info.layer, first.info.pooling) if first else Corpus(store, layer, pooling)
    seen = first.seen if first else np.empty(0, np.uint64)
    rows, validation = _split(corpus, seen, limit, within("seed", seed, 0))
    schedule = Schedule(len(rows), within("epochs", epochs, 1, 1000), within("batch", batch, 1, 1024), lr, seed)
    dtype = require_dtype(dtype or (backbone or store).recipe.dtype)
    settings = asdict(schedule) | {"max_tokens": max_tokens, "dtype": dtype, "start": first and first.info.name}
    digest = fingerprint([settings, store.recipe.digest, content_hash("\0".join(corpus.texts[rows]).encode())])
    info = PrefixInfo(
        name=prefix_name(drafts, corpus.layer, corpus.pooling, digest),
        recipe=store.recipe,
        layer=corpus.layer,
        pooling=corpus.pooling,
        separator=SEPARATOR if drafts else None,
        published=bool(first and first.info.published),
        settings=settings,
    )
    if finished := _finished(corpus, info.name, out):
        return finished
    if backbone is None:
        from ...extractor import Backbone

        backbone = Backbone(replace(inherit(store.recipe), dtype=dtype))
    store.recipe.require(replace(backbone.recipe, dtype=store.recipe.dtype))
    with backbone.lock:
        weights = (first.projection, first.embeddings) if first else _untrained(backbone)
        speaker = Speaker(backbone, Prefix(info, *weights, seen), max_tokens)
        fit = Fit(speaker, schedule, artefacts)
        report = _fit(corpus, speaker, fit, rows, validation, progress)
    trained = (tensor.detach().cpu().numpy() for tensor in (speaker.projection, speaker.embeddings))
    Prefix(info, next(trained), next(trained), np.union1d(seen, corpus.hashes[rows])).save(artefacts)
    report = save_report(report, artefacts)
    fit.forget()
    return report


def _untrained(backbone: Backbone) -> tuple[States, States]:
    start = Prefixed(backbone).start.cpu().numpy()
    return np.eye(len(start), dtype=np.float32), np.tile(start, (SLOTS, 1))


def _split(corpus: Corpus, seen: Hashes, limit: int | None, seed: int) -> tuple[Rows, Rows]:
    """The training rows, and one row of each validation group. Texts that were `seen` before never validate."""
    rng = np.random.default_rng(seed)
    wanted = max(FEWEST_ROWS, round(VALIDATION_SHARE * len(np.unique(corpus.groups[corpus.rows]))))
    validation = corpus.one_a_group(corpus.unseen(seen), rng)[:wanted]
    rows = corpus.apart_from(validation)
    if min(len(validation), len(rows)) < FEWEST_ROWS:
        raise InputError(
            f"Training needs {FEWEST_ROWS} texts, and {FEWEST_ROWS} new ones of different images to validate on; "
            f"{corpus.store.name} gives {len(rows)} and {len(validation)}."
        )
    if limit is not None:
        rows = np.sort(rng.permutation(rows)[: within("limit", limit, FEWEST_ROWS)])
    return rows, validation[:MAX_VALIDATION]


def _finished(corpus: Corpus, name: str, out: Url | None) -> Report | None:
    if name + SUFFIX not in artefacts_of(corpus.store, out).names(KIND):
        return None
    reports = (
        load_report(corpus.store, info.name, out=out) for info in list_reports(corpus.store, kind=REPORT, out=out)
    )
    return next((report for report in reports if report.settings["prefix"] == name), None)


def _fit(corpus: Corpus, speaker: Speaker, fit: Fit, rows: Rows, validation: Rows, progress: Progress) -> Report:
    info, source = speaker.info, Source(corpus.collection, [(corpus.layer, corpus.pooling)], rows)
    pool = Pool(corpus, rows, MAX_POOL, info.settings["seed"]) if info.drafts else None

    def examples(chosen: Rows, vectors: States) -> tuple[States, list[str], list[str]]:
        drafts = pool.drafts(corpus, chosen, vectors) if pool else [""] * len(chosen)
        return vectors, drafts, corpus.texts[chosen].tolist()

    fit.run(lambda places: speaker.loss(*examples(rows[places], source.read(rows[places]))), progress)
    vectors, drafts, texts = examples(validation, corpus.read(validation))
    entropies = speaker.cross_entropies(vectors, drafts, texts, shifted(vectors, drafts))
    return Report(
        kind=REPORT,
        rows=[{"prefix": info.name, "layer": info.layer} | row for row in entropy_rows(entropies)],
        findings=[
            f"Saved the prefix {info.name}, trained on {len(rows):,} texts at layer {info.layer}.",
            *entropy_findings(entropies, f"{len(validation)} validation texts"),
        ],
        columns=["input", "nats", "nats_low", "nats_high"],
        method=_METHOD,
        origins=[Origin.of(corpus.store)],
        settings={"prefix": info.name, "layer": info.layer, "pooling": info.pooling} | info.settings,
        counts={"training": len(rows), "validation": len(validation), "resumed_at_step": fit.resumed_at},
        tables={"curve": fit.curve()},
        charts=[Chart("Training loss, in nats a token", "step", "loss", [], table="curve")],
    )
