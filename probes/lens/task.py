"""The word-span task: which lists are given, and what is asked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...store.errors import InputError
from ..arguments import choose
from .limits import MAX_POOL
from .words import checked_text, checked_words, occurrences

POOL = {
    "violin": "musical instrument",
    "glacier": "ice",
    "fern": "plant",
    "submarine": "vehicle",
    "whale": "animal",
    "lantern": "light source",
}
INSTRUCTION = "Here are {count} things: {items}. Hold them in mind, as I will ask about one later. Reply only READY."
QUESTION = "Which of those things is a kind of {property}? Answer with that one word."
_SIX = ((4, 5, 3, 0, 1, 2), (2, 3, 5, 4, 0, 1))
"""Orders 1 and 2 of the published experiment."""


@dataclass(frozen=True)
class Trial:
    k: int
    order: int
    listed: list[str]
    controls: list[str]
    asked: str
    instruction: str
    list_span: tuple[int, int]
    """The list's characters in `instruction`."""
    question: str


def plan_trials(
    words: Mapping[str, str] | None,
    ks: Sequence[int] | None,
    orders: Sequence[int] | None,
    instruction: str | None,
    question: str | None,
) -> list[Trial]:
    """Order 0 asks for the last word, order 1 for the first and order 2 for the middle one."""
    words = POOL if words is None else words
    pool = checked_words("--word", list(words), MAX_POOL)
    properties = {word: checked_text(f"The property of {word!r}", p).strip() for word, p in zip(pool, words.values())}
    if len(pool) < 2 or len({text.casefold() for text in properties.values()}) < len(pool):
        raise InputError("Give at least two words, each with a property that no other has.")
    instruction = checked_text("--instruction", INSTRUCTION if instruction is None else instruction).strip()
    question = checked_text("--question", QUESTION if question is None else question).strip()
    if instruction.count("{items}") != 1 or "{property}" not in question:
        raise InputError("--instruction must hold {items} once, and --question must hold {property}.")
    for word in pool:
        wording = (
            f"{_filled(instruction, items='', count='')}\n{_filled(question, property=properties[word], count='')}"
        )
        if occurrences(word, wording):
            raise InputError(f"The wording or its own property mentions {word!r}, which would give that word away.")
    trials = []
    for k in choose("k", range(2, min(len(pool), 6) + 1) if ks is None else ks, range(1, len(pool) + 1)):
        before, after = (_filled(part, count=str(k)) for part in instruction.split("{items}"))
        for order in choose("order", orders, range(3)):
            ordered = _ordered(pool, order)
            items, asked = ", ".join(ordered[:k]), ordered[(k - 1, 0, k // 2)[order]]
            listing = before + items + after, (len(before), len(before + items))
            asking = _filled(question, property=properties[asked], count=str(k))
            trials.append(Trial(k, order, ordered[:k], ordered[k:], asked, *listing, asking))
    return trials


def _filled(wording: str, **values: str) -> str:
    """Other braces are text."""
    return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), wording)


def _ordered(pool: list[str], order: int) -> list[str]:
    if order and len(pool) == 6:
        return [pool[at] for at in _SIX[order - 1]]
    return (pool, pool[::-1], pool[len(pool) // 2 :] + pool[: len(pool) // 2])[order]
