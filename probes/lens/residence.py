"""Which words of a list are held in the tail: the rest of the turn that listed them."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from ...extractor.transcripts import Transcript
from ...store.errors import InputError
from ..reports.report import Row
from .cells import Cells
from .limits import HELD_RANK
from .words import occurrences

MEANING = (
    "A rank says how near a word is to the top when one state is read as a next-token prediction. It does not show "
    "that the model uses the word, and a weak rank does not mean forgotten: the text is still in view, and attention "
    "can fetch from it at any time."
)


@dataclass(frozen=True)
class Residence:
    tail: tuple[int, int]
    """Its first and last positions."""
    held: int
    """List words at rank 8 or better anywhere in the tail, at any layer."""
    readable: int
    """List words that have a single-token form, and so a rank."""
    co_presence: int
    """The most list words at rank 8 or better in one (position, layer) cell."""
    co_presence_any_layer: int
    """The same at one position, each word taking its best layer."""
    false_positives: int
    """Control words, which are not in the list, that count as held."""
    controls: int
    words: list[Row]


def listing_turn(transcript: Transcript) -> tuple[int, str]:
    """Where the first user turn starts, and its content; or else the whole text."""
    users = ((start, turn.content) for start, turn in zip(transcript.starts, transcript.turns) if turn.role == "user")
    return next(users, (0, transcript.text))


def end_of_list(content: str, listed: Sequence[str]) -> int:
    """The character after the latest of the words' first mentions."""
    if absent := [word for word in listed if not occurrences(word, content)]:
        raise InputError(f"{absent[0]!r} is to be held, but the text or the first user turn does not list it.")
    return max(occurrences(word, content)[0][1] for word in listed)


def tail_of(transcript: Transcript, list_end: int, special: Container[int]) -> range:
    """From after `list_end`, a character of the listing turn, through the token that closes that turn."""
    start, content = listing_turn(transcript)
    first, stop = (transcript.position_after(start + end) for end in (list_end, len(content)))
    if stop < len(transcript.tokens) and transcript.tokens[stop] in special:
        stop += 1
    if first >= stop:
        raise InputError("Nothing follows the list, so there is no tail to read: add some words after it.")
    return range(first, stop)


def residence(cells: Cells, tail: range, listed: Sequence[str], controls: Sequence[str]) -> Residence:
    """`cells` must cover the tail."""
    first = cells.positions.index(tail.start)
    ranks = {word: ranks[:, first : first + len(tail)] for word, ranks in cells.words.items()}
    rows = []
    for place, word in [*enumerate(listed, 1), *((None, word) for word in controls)]:
        best: Row = dict.fromkeys(("rank", "layer", "position", "held"))
        if word in ranks:
            layer, at = np.unravel_index(ranks[word].argmin(), ranks[word].shape)
            rank = int(ranks[word][layer, at])
            best = {"rank": rank, "layer": cells.layers[layer], "position": tail[at], "held": rank <= HELD_RANK}
        rows.append({"word": word, "listed": place is not None, "list_position": place, **best})
    present = np.array([ranks[word] <= HELD_RANK for word in listed if word in ranks], bool)
    present = present.reshape(-1, len(cells.layers), len(tail))
    outside = [row["held"] for row in rows if not row["listed"] and row["held"] is not None]
    return Residence(
        tail=(tail[0], tail[-1]),
        held=int(present.any((1, 2)).sum()),
        readable=len(present),
        co_presence=int(present.sum(0).max()),
        co_presence_any_layer=int(present.any(1).sum(0).max()),
        false_positives=sum(outside),
        controls=len(outside),
        words=rows,
    )
