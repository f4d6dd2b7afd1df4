"""One state to sentences, by retrieval or by the best of K samples, beside what tells a score's worth."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ...store.errors import InputError
from ...store.shards import States
from ..arguments import StoreLike, Url, as_store, choose, within
from ..reports.report import Row
from ..retrieval.search import _contents, _states
from .corpus import MAX_SAMPLES, MAX_TOKENS, SAMPLES, TOKENS, Corpus, best_of, hashes
from .prefixes import Prefix, load_prefix
from .queries import Space, Target, require_centre, source_of
from .runtime import Local, Runtime

if TYPE_CHECKING:
    from ...extractor import Backbone
    from .speaker import Speaker

MODES = ("retrieve", "generate", "seeded")
MAX_TOP = 100
REPLAY_WARNING = 0.98
Encode = Callable[[str], States]


@dataclass(kw_only=True)
class Verbalization:
    """Every score is a centred fve with the query: 1 is the same direction, and 0.5 is unrelated."""

    rows: list[Row]
    """Best first: `rank`, `score`, `text`, `origin`, a stored text's `id` and `image_id`, and the three anchors."""
    anchors: dict[str, float]
    """`replay`: a stored text against its own stored state; `nearest` stored text; mean of `random` stored texts."""
    reencoded: bool
    """Whether the model encoded the replayed text anew. If not, replay is 1 by construction."""
    controls: dict[str, float]
    """`random_best_of_k`; and with a prefix `best_of_k`, `shuffled_best_of_k`, `greedy` and a text's `nats_…`."""
    notes: list[str]
    mode: str
    source: str
    layer: int
    pooling: str
    k: int
    gold: str | None = None
    """The query's own text."""
    centre: str | None = None
    prefix: str | None = None
    samples: dict[str, str] = field(default_factory=dict)
    """The `greedy` text, the best one for a `shuffled` vector, and the `draft`."""


def verbalize(
    store: StoreLike,
    *,
    id: str | None = None,
    text: str | None = None,
    image: bytes | Url | None = None,
    vector: Sequence[float] | States | Url | None = None,
    source: str | None = None,
    centre: StoreLike | None = None,
    mode: str | None = None,
    prefix: Prefix | Url | None = None,
    layer: int | None = None,
    pooling: str | None = None,
    k: int = SAMPLES,
    top: int = 5,
    max_tokens: int = TOKENS,
    replay: bool = False,
    seed: int = 0,
    out: Url | None = None,
    backbone: Backbone | None = None,
    runtime: Runtime | None = None,
) -> Verbalization:
    """The `top` sentences for a stored id, a new text, a new photo (its bytes or path), or raw states from `source`.

    `mode` is `retrieve` (the store's texts; the default without a `prefix`), `generate` (the best of `k` samples) or
    `seeded` (both compete). `prefix` is a name, `STORE:NAME` or a file; by default the newest. A photo is centred on
    the image mean of `centre`, by default this store. Retrieval for an id or a vector loads no model, unless `replay`
    asks for that anchor to be measured. Pass a `backbone` to load it only once for many calls.
    """
    store, given = as_store(store), {"id": id, "text": text, "image": image, "vector": vector}
    source, mode = source_of(store, given, source), _mode(mode, prefix)
    for name, value, most in (("k", k, MAX_SAMPLES), ("top", top, MAX_TOP), ("max_tokens", max_tokens, MAX_TOKENS)):
        within(name, value, 1, most)
    if text is not None and not (text := text.strip()):
        raise InputError("The text is empty.")
    soft = None if mode == "retrieve" else load_prefix(store, prefix, layer, pooling, out)
    corpus = Corpus(store, soft.info.layer, soft.info.pooling) if soft else Corpus(store, layer, pooling)
    means = require_centre(store, source, None if centre is None else as_store(centre), corpus.layer)
    rng, given["text"] = np.random.default_rng(within("seed", seed, 0)), text
    with closing(Local(backbone, {"texts", "texts" if image is None else "images"})) as local:
        models: Runtime = runtime or local
        space = Space(corpus, models.searcher)
        if image is not None:
            given["vector"] = models.encode(store, "images", _contents(image), corpus.layer, "mean")
        elif vector is not None:
            given["vector"] = _states(vector)

        def run(encode: Encode, speaker: Speaker | None = None) -> Verbalization:
            target = space.target(given, source, means, encode)
            measured = bool(replay or speaker or text is not None or image is not None)
            result = _retrieved(space, target, encode if measured else None, id, top, k, mode=mode, source=source)
            if speaker and soft:
                _generate(result, space, target, speaker, rng)
                result.notes += _generation_notes(result, soft)
            result.rows = [{"rank": rank} | row | result.anchors for rank, row in enumerate(result.rows[:top], 1)]
            result.centre = means.name
            return result

        def generate(loaded: Backbone) -> Verbalization:
            from .speaker import Speaker

            assert soft
            speaker = Speaker(loaded, soft, max_tokens)
            return run(lambda words: speaker.encode([words], space.scorer.mean), speaker)

        if soft:
            return models.with_model(store, generate)
        return run(lambda words: models.encode(store, "texts", words, corpus.layer, corpus.pooling))


def _mode(mode: str | None, prefix: Any) -> str:
    if mode == "retrieve" and prefix is not None:
        raise InputError("Retrieval uses no prefix: leave it out, or choose the mode generate or seeded.")
    return choose("mode", [mode or ("retrieve" if prefix is None else "generate")], MODES)[0]


def _retrieved(
    space: Space, target: Target, encode: Encode | None, id: str | None, top: int, k: int, **about: Any
) -> Verbalization:
    """The text replayed is the query's own if that is stored, and otherwise the nearest."""
    corpus, nearest = space.corpus, space.nearest(target, top)
    replayed = corpus.collection.locate([id if id is not None and target.gold else nearest[0]["id"]])
    stored, chance = corpus.read(replayed), space.sample.scores(target.vector)[0, space.others(target)]
    replay = float(space.scorer.paired(encode(corpus.texts[replayed[0]]) if encode else stored, stored)[0])
    notes = []
    if encode is None:
        notes.append("No model ran, so replay compares a stored state with itself. --replay re-encodes its text.")
    elif replay < REPLAY_WARNING:
        notes.append(f"Replay is only {replay:.3f}: the model here does not reproduce the store's states.")
    if about["source"] != "texts":
        notes.append(f"No text has the state of one of the {about['source']}, so expect scores far below replay.")
    return Verbalization(
        rows=[{"score": row["score"], "text": row["text"], "origin": "retrieved"} | row for row in nearest],
        anchors={"replay": replay, "nearest": nearest[0]["score"], "random": float(chance.mean())},
        reencoded=encode is not None,
        controls={"random_best_of_k": float(best_of(chance, k))},
        notes=notes,
        layer=corpus.layer,
        pooling=corpus.pooling,
        k=k,
        gold=target.gold,
        **about,
    )


def _generate(result: Verbalization, space: Space, target: Target, speaker: Speaker, rng: np.random.Generator) -> None:
    """Add samples for the target, and as their control those for a random other text's vector."""
    row = space.sample.rows[rng.choice(space.others(target), 1)]
    other = Target(space.corpus.read(row), space.corpus.texts[row[0]], stored=True)
    drafts = ["", ""]
    if speaker.info.drafts:  # never the gold text itself, as in training
        drafts = [space.nearest(Target(one.vector, one.gold, stored=True), 1)[0]["text"] for one in (target, other)]
        result.samples["draft"] = drafts[0]
    own, wrong = speaker.say(np.concatenate([target.vector, other.vector]), [drafts[0]] * 2, result.k, rng)
    scores = space.scorer.across(target.vector, speaker.encode([*own, *wrong[1:]], space.scorer.mean))[0].tolist()
    greedy, sampled, shuffled = scores[0], scores[1 : len(own)], scores[len(own) :]
    result.prefix = speaker.info.name
    result.controls |= {"best_of_k": max(sampled), "shuffled_best_of_k": max(shuffled), "greedy": greedy}
    result.samples |= {"greedy": own[0], "shuffled": wrong[1 + int(np.argmax(shuffled))]}
    if target.gold:
        entropies = speaker.cross_entropies(target.vector, drafts[:1], [target.gold], (other.vector, drafts[1:]))
        result.controls |= {f"nats_{name}": nats.value for name, nats in entropies.items() if name != "gain"}
    rows = {
        text: {"score": score, "text": text, "origin": "sampled", "id": None, "image_id": None}
        for text, score in zip(own[1:], sampled)
        if text
    }
    rows |= {row["text"]: row for row in result.rows if result.mode == "seeded"}
    result.rows = sorted(rows.values(), key=lambda row: -row["score"])


def _generation_notes(result: Verbalization, prefix: Prefix) -> list[str]:
    controls, notes = result.controls, []
    rivals = {
        "samples for another text's vector": controls["shuffled_best_of_k"],
        "random stored texts": controls["random_best_of_k"],
    }
    if better := [name for name, score in rivals.items() if score >= controls["best_of_k"]]:
        notes.append(f"The best sample does not beat the best of {result.k} {' or of as many '.join(better)}.")
    if result.gold and hashes([result.gold])[0] in prefix.seen:
        notes.append("The prefix was trained on this very text. `layertap verbalizer eval` scores unseen ones.")
    return notes
