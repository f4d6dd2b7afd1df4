"""`lens span`: how many words of a list show in the states while the model waits for the question."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from ...extractor.backbone import Backbone
from ...extractor.readout import states_of
from ...extractor.transcripts import Transcriber, Turn
from ...store.artefacts import Artefacts
from ..arguments import Progress, StoreLike, Url, artefacts_of, as_store, within
from ..reports.report import Chart, Origin, Row
from ..reports.shelf import KIND as REPORTS
from ..workers import Steps
from . import summary
from .cells import Viewer
from .emergence import answer_positions, emergence
from .files import Lens
from .heatmaps import HeatMap, SpanReport, save_with_maps
from .limits import MAX_NEW_TOKENS, NEW_TOKENS, TOKENS
from .reading import unreadable
from .residence import listing_turn, residence, tail_of
from .task import Trial, plan_trials
from .words import occurrences

_COLUMNS = ["k", "order", "held", "co_presence", "false_positives", "controls", "correct", "asked", "ranks", "reply"]
_CHARTS = [
    Chart("Best rank in the tail, by place in the list", "list_position", "median_rank", [], table="list positions",
          levels=["same_words_when_absent"], log="y"),
    Chart("Words held, by list length", "k", "words", ["measure"], table="list lengths"),
]  # fmt: skip


def span(
    model: Backbone | Url | None = None,
    *,
    store: StoreLike | None = None,
    lens: Lens | Url | None = None,
    layers: Sequence[int] | None = None,
    ks: Sequence[int] | None = None,
    orders: Sequence[int] | None = None,
    words: Mapping[str, str] | None = None,
    instruction: str | None = None,
    question: str | None = None,
    max_new: int = NEW_TOKENS,
    revision: str | None = None,
    dtype: str | None = None,
    out: Url | None = None,
    save: bool = True,
    progress: Progress | None = None,
) -> SpanReport:
    """One trial for each list length in `ks` and each of the three `orders`; `rows` has a record for each.

    `words` maps each word to the property that asks for it. `instruction` holds {items} and may hold {count};
    `question` holds {property}. With `save`, the report goes to `out`, or else into `store` if there is one.
    """
    trials = plan_trials(words, ks, orders, instruction, question)
    within("--max-new", max_new, 1, MAX_NEW_TOKENS)
    store = None if store is None else as_store(store)
    shelf = artefacts_of(store, out) if store else None if out is None else Artefacts(out)
    if save and shelf:
        shelf.objects.require_writable(shelf.key(REPORTS, "span"))
    viewer = Viewer.of(model, store, lens, revision, dtype)
    chosen, steps, records = viewer.layers(layers), Steps(progress, len(trials)), []
    with viewer.backbone.lock:
        transcriber = Transcriber(viewer.backbone, TOKENS)
        forms = {word: transcriber.forms(word) for word in trials[0].listed + trials[0].controls}
        for trial in trials:
            records.append(_run(viewer, transcriber, trial, chosen, forms, max_new))
            steps.advance()
    rows, ranks = [row for row, _, _ in records], [word for _, some, _ in records for word in some]
    recipe = viewer.backbone.recipe
    report = SpanReport(
        kind="span",
        rows=rows,
        columns=_COLUMNS,
        findings=[*summary.findings(recipe.model, viewer.name, rows, ranks), *unreadable(forms), *viewer.cautions()],
        method=summary.METHOD,
        origins=[Origin.of(store)] if store else [],
        settings={"model": recipe.model, "revision": recipe.revision, "dtype": recipe.dtype, "lens": viewer.name}
        | {"layers": chosen, "max_new": max_new},
        counts={"trials": len(rows), "words": len(forms), "words without a rank": len(unreadable(forms))},
        tables=summary.tables(rows, ranks) | {"ranks": ranks},
        charts=_CHARTS if any(word["held"] for word in ranks) else _CHARTS[:1],
        maps=[heat for _, _, heat in records],
    )
    return save_with_maps(report, shelf) if save and shelf else report


def _run(
    viewer: Viewer,
    transcriber: Transcriber,
    trial: Trial,
    layers: list[int],
    forms: Mapping[str, Sequence[int]],
    max_new: int,
) -> tuple[Row, list[Row], HeatMap]:
    """The trial's record, a row for each word of the pool, and the ranks from the list up to the answer."""
    transcript = transcriber.converse([Turn("user", trial.instruction), Turn("user", trial.question)], max_new)
    tail = tail_of(transcript, trial.list_span[1], transcriber.special)
    first, last = (
        transcript.position_at(listing_turn(transcript)[0] + trial.list_span[0]),
        answer_positions(transcript)[-1],
    )
    states = states_of(viewer.backbone, transcript.tokens, {*layers, viewer.depth})
    cells = viewer.view(states, layers, range(first, last + 1), forms=forms)
    found = asdict(residence(cells, tail, trial.listed, trial.controls))
    words, (tail_first, tail_last) = found.pop("words"), found.pop("tail")
    (answer,), _ = emergence(viewer, states, layers, [last], transcriber.spell)
    _, acknowledgement, _, reply = (turn.content for turn in transcript.turns)
    named = [word for word in trial.listed if occurrences(word, reply, whole=False)]
    which = {"k": trial.k, "order": trial.order}
    record = which | found | {
        "asked": trial.asked,
        "correct": trial.asked in named,
        "others_named": len(set(named) - {trial.asked}),
        "ranks": ", ".join(f"{word['word']} {word['rank'] or 'none'}" for word in words if word["listed"]),
        "instruction": trial.instruction,
        "acknowledgement": acknowledgement,
        "question": trial.question,
        "reply": reply,
        "answer_token": answer["token"],
        "answer_layer": answer["first_layer"],
        "tail_first": tail_first,
        "tail_last": tail_last,
    }  # fmt: skip
    return record, [which | word for word in words], HeatMap.of(trial, cells, tail, transcript, transcriber.spell)
