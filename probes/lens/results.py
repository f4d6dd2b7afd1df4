"""What `read` returns, and its tables."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...extractor.transcripts import Transcript, Turn
from ..reports.report import Row
from .cells import Cells
from .limits import SCAN_CELLS
from .residence import Residence
from .words import occurrences

Spell = Callable[[int], str]


@dataclass(kw_only=True)
class Reading:
    """Every list of rows is flat. Positions count tokens from 0, BOS included; for stored states they count ids."""

    model: str
    lens: str
    layers: list[int]
    positions: list[int]
    rows: list[Row]
    """layer, position, rank, token_id, token, logit: the top tokens of each cell; and id, for stored states."""
    tokens: list[Row]
    """position, token_id, token: what was read."""
    forms: dict[str, list[str]]
    """The single tokens that stand for each word."""
    track: list[Row]
    """word, layer, position, rank."""
    scan: list[Row]
    """word, layer, position, rank, token, on_word, before_word: each word's best cells."""
    conversation: list[Turn] = field(default_factory=list)
    answers: list[Row] = field(default_factory=list)
    """position, token_id, token, first_layer, settled_layer: the model's own next token, just before each answer."""
    emergence: list[Row] = field(default_factory=list)
    """position, layer, token, rank: that token's rank by layer."""
    residence: Residence | None = None
    findings: list[str] = field(default_factory=list)


def top_rows(cells: Cells, positions: Sequence[int], spell: Spell) -> list[Row]:
    rows = []
    for position, at in zip(positions, np.searchsorted(cells.positions, positions)):
        for layer, ids, logits in zip(cells.layers, cells.top_ids[:, at].tolist(), cells.top_logits[:, at].tolist()):
            rows += [
                {"layer": layer, "position": position, "rank": 1 + logits.index(logit)}
                | {"token_id": id_, "token": spell(id_), "logit": logit}
                for id_, logit in zip(ids, logits)
            ]
    return rows


def track_rows(cells: Cells, positions: Sequence[int], words: Sequence[str]) -> list[Row]:
    return [
        {"word": word, "layer": layer, "position": position, "rank": rank}
        for word in words
        if word in cells.words
        for position, at in zip(positions, np.searchsorted(cells.positions, positions))
        for layer, rank in zip(cells.layers, cells.words[word][:, at].tolist())
    ]


def scan_rows(cells: Cells, words: Sequence[str], tokens: Sequence[Row], transcript: Transcript | None) -> list[Row]:
    """A good rank on the word itself may be an echo, and one just before it a plain prediction: both are marked."""
    rows = []
    for word in [word for word in words if word in cells.words]:
        own = _positions_on(word, transcript) if transcript else set()
        ranks = cells.words[word].T
        for at, layer in zip(*np.unravel_index(ranks.argsort(None, kind="stable")[:SCAN_CELLS], ranks.shape)):
            position = cells.positions[at]
            rows.append(
                {"word": word, "layer": cells.layers[layer], "position": position, "rank": int(ranks[at, layer])}
                | {"token": tokens[position]["token"], "on_word": position in own}
                | {"before_word": position not in own and position + 1 in own}
            )
    return rows


def _positions_on(word: str, transcript: Transcript) -> set[int]:
    return {
        position
        for start, end in occurrences(word, transcript.text)
        for position in range(transcript.position_at(start), transcript.position_after(end))
    }
