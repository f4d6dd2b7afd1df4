"""`lens read`: states as words, for a text, a conversation or stored rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch

from ...extractor.backbone import Backbone
from ...extractor.checkpoint import MAX_TOKENS
from ...extractor.readout import states_of
from ...extractor.transcripts import Transcriber, Transcript, Turn
from ...store.errors import InputError
from ...store.reader import Store
from ..arguments import StoreLike, Url, as_store, within
from ..reports.report import Row
from .cells import Cells, Viewer
from .emergence import answer_positions, emergence
from .files import Lens
from .limits import HELD_RANK, MAX_NEW_TOKENS, MAX_ROWS, MAX_TOP, NEW_TOKENS, TOKENS, TOP
from .residence import MEANING, end_of_list, listing_turn, residence, tail_of
from .results import Reading, scan_rows, top_rows, track_rows
from .words import checked_messages, checked_text, checked_words, occurrences


@dataclass(frozen=True)
class _Asked:
    positions: Sequence[int] | None
    film: int | None
    top: int
    track: list[str]
    scan: list[str]
    hold: list[str]
    controls: list[str]

    def shown(self, count: int, usual: Sequence[int], layers: int) -> list[int]:
        """The positions that get rows."""
        if self.positions is not None and not len(self.positions):
            raise InputError("No position was given.")
        for position in [*(self.positions or ()), self.film or 0]:
            within("A position", position, -count, count - 1)
        filmed = range(count)[self.film :] if self.film is not None else ()
        shown = sorted({*filmed, *(position % count for position in self.positions or ())} or usual)
        if (rows := len(shown) * layers * (self.top + len(self.track))) > MAX_ROWS:
            raise InputError(f"That is {rows:,} rows, and the limit is {MAX_ROWS:,}: ask for fewer layers or tokens.")
        return shown


def read(
    model: Backbone | Url | None = None,
    *,
    text: str | None = None,
    conversation: Sequence[str | Mapping[str, str]] | None = None,
    store: StoreLike | None = None,
    ids: Sequence[str] | None = None,
    collection: str | None = None,
    pooling: str | None = None,
    lens: Lens | Url | None = None,
    layers: Sequence[int] | None = None,
    positions: Sequence[int] | None = None,
    film: int | None = None,
    top: int = TOP,
    track: Sequence[str] = (),
    scan: Sequence[str] = (),
    hold: Sequence[str] = (),
    controls: Sequence[str] = (),
    max_new: int = NEW_TOKENS,
    max_tokens: int = TOKENS,
    revision: str | None = None,
    dtype: str | None = None,
) -> Reading:
    """Read a `text`, a `conversation` or a store's `ids` through the logit lens, or through a Jacobian `lens`.

    `positions` (negative from the end) and every position from `film` get the `top` tokens and the ranks of the
    `track` words; by default the token before each answer does, or a text's last. `scan` words get their best
    cells. `hold` is a list that the text or the first user turn gives, and `controls` are words that it does not.
    """
    if [text, conversation, ids].count(None) != 2:
        raise InputError("Give one of a text, a conversation or stored ids.")
    if (ids is None and (collection or pooling)) or (ids is not None and (store is None or hold)):
        raise InputError("--id needs --store; --collection and --pooling go with --id, and --hold does not.")
    if controls and not hold:
        raise InputError("--controls go with --hold.")
    within("--max-new", max_new, 1, MAX_NEW_TOKENS)
    within("--max-tokens", max_tokens, 2, MAX_TOKENS)
    lists = {"--track": track, "--scan": scan, "--hold": hold, "--controls": controls}
    asked = _Asked(positions, film, within("--top", top, 1, MAX_TOP), *map(checked_words, lists, lists.values()))
    text = None if text is None else checked_text("The text", text)
    turns = [] if conversation is None else [Turn(*pair) for pair in checked_messages(conversation)]
    store = None if store is None else as_store(store)
    place = _place(store, ids, collection, pooling, max_tokens) if store and ids is not None else None
    viewer = Viewer.of(model, store, lens, revision, dtype)
    with viewer.backbone.lock:
        transcriber = Transcriber(viewer.backbone, max_tokens)
        if store and ids and place:
            return _read_stored(viewer, transcriber, store, ids, *place, viewer.layers(layers, store.layers), asked)
        chosen = viewer.layers(layers)
        transcript = transcriber.text(text) if text else transcriber.converse(turns, max_new)
        return _read_transcript(viewer, transcriber, transcript, chosen, asked)


def _place(
    store: Store, ids: Sequence[str], collection: str | None, pooling: str | None, limit: int
) -> tuple[str, str]:
    """The ids' collection, and its pooling nearest to a single token's state."""
    if isinstance(ids, str) or not 1 <= len(ids) <= limit:
        raise InputError(f"Give a list of 1 to {limit:,} ids.")
    holders = [collection] if collection else [name for name in store.collections if ids[0] in store[name]]
    if len(holders) > 1:
        raise InputError(f"{ids[0]!r} is an id in both {' and '.join(holders)}: choose with --collection.")
    rows = store[(holders or list(store.collections) or ["texts"])[0]]
    rows.locate(ids)
    return rows.name, pooling or ("last" if "last" in rows.poolings else "mean")


def _read_stored(
    viewer: Viewer,
    transcriber: Transcriber,
    store: Store,
    ids: Sequence[str],
    collection: str,
    pooling: str,
    layers: list[int],
    asked: _Asked,
) -> Reading:
    shown = asked.shown(len(ids), range(len(ids)), len(layers))
    states = {layer: torch.from_numpy(store[collection].read(layer, pooling, ids=ids)) for layer in layers}
    tokens: list[Row] = [{"position": at, "token_id": None, "token": id_} for at, id_ in enumerate(ids)]
    reading, _ = _reading(viewer, transcriber, states, layers, tokens, None, shown, (), asked)
    for row in (*reading.rows, *reading.track, *reading.scan):
        row["id"] = ids[row["position"]]
    if pooling == "mean":
        reading.findings.append("These states are means over tokens, which the model itself never reads.")
    reading.findings.append(MEANING)
    return reading


def _read_transcript(
    viewer: Viewer, transcriber: Transcriber, transcript: Transcript, layers: list[int], asked: _Asked
) -> Reading:
    answers, tail = answer_positions(transcript), range(0)
    shown = asked.shown(len(transcript.tokens), answers, len(layers))
    if asked.hold:
        _, content = listing_turn(transcript)
        tail = tail_of(transcript, end_of_list(content, asked.hold), transcriber.special)
        if mentioned := [word for word in asked.controls if occurrences(word, content)]:
            raise InputError(f"{mentioned[0]!r} cannot be a control, because the text mentions it.")
    states = states_of(viewer.backbone, transcript.tokens, {*layers, viewer.depth})
    tokens = [
        {"position": at, "token_id": id_, "token": transcriber.spell(id_)} for at, id_ in enumerate(transcript.tokens)
    ]
    reading, cells = _reading(viewer, transcriber, states, layers, tokens, transcript, shown, tail, asked)
    reading.conversation = transcript.turns
    reading.answers, reading.emergence = emergence(viewer, states, layers, answers, transcriber.spell)
    reading.findings += [_emerged(answer, tokens) for answer in reading.answers]
    if asked.hold:
        reading.residence = found = residence(cells, tail, asked.hold, asked.controls)
        control = f"{found.false_positives} of {found.controls} control words count as held too."
        reading.findings.append(
            f"{found.held} of {found.readable} list words reach rank {HELD_RANK} in the tail, and at most "
            f"{found.co_presence} in one cell. "
            + (control if found.controls else "Without --controls, nothing shows how many would by chance.")
        )
    reading.findings.append(MEANING)
    return reading


def _reading(
    viewer: Viewer,
    transcriber: Transcriber,
    states: Mapping[int, torch.Tensor],
    layers: list[int],
    tokens: list[Row],
    transcript: Transcript | None,
    shown: list[int],
    tail: Sequence[int],
    asked: _Asked,
) -> tuple[Reading, Cells]:
    forms = {word: transcriber.forms(word) for word in (*asked.track, *asked.scan, *asked.hold, *asked.controls)}
    needed = range(len(tokens)) if asked.scan else sorted({*shown, *tail})
    cells, spell = viewer.view(states, layers, needed, asked.top, forms), cache(transcriber.spell)
    reading = Reading(
        model=viewer.backbone.recipe.model,
        lens=viewer.name,
        layers=layers,
        positions=shown,
        rows=top_rows(cells, shown, spell),
        tokens=tokens,
        forms={word: [spell(id_) for id_ in ids] for word, ids in forms.items()},
        track=track_rows(cells, shown, asked.track),
        scan=scan_rows(cells, asked.scan, tokens, transcript),
        findings=[*viewer.cautions(), *unreadable(forms)],
    )
    return reading, cells


def unreadable(forms: Mapping[str, Sequence[int]]) -> list[str]:
    return [f"{word!r} has no single-token form, so it has no rank." for word, ids in forms.items() if not ids]


def _emerged(answer: Row, tokens: list[Row]) -> str:
    opening = f"After position {answer['position']} the model's own next token is {answer['token']!r}"
    if (written := tokens[answer["position"] + 1 :]) and written[0]["token_id"] != answer["token_id"]:
        opening += f" (the conversation has {written[0]['token']!r})"
    if answer["first_layer"] is None:
        return f"{opening}, which none of these layers ranks first."
    stays = "" if answer["settled_layer"] is None else f", and stays first from layer {answer['settled_layer']}"
    return f"{opening}. It first ranks 1 at layer {answer['first_layer']}{stays}."
