"""Users' words and messages: checking them, and finding words in a text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...store.errors import InputError
from .limits import MAX_TURNS, MAX_WORD_CHARACTERS, MAX_WORDS

# Scripts that put spaces between words. In the others a word may have letters on both sides.
_LETTER = "[0-9A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f]"
_ROLES = ("system", "user", "assistant")


def occurrences(word: str, text: str, *, whole: bool = True) -> list[tuple[int, int]]:
    """In any letter case. Unless `whole`, the word may run on, as in a plural."""
    pattern = f"(?<!{_LETTER}){re.escape(word)}" + (f"(?!{_LETTER})" if whole else "")
    return [match.span() for match in re.finditer(pattern, text, re.IGNORECASE)]


def checked_text(what: str, text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{what} must be a text that is not empty.")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{what} is not valid Unicode.")
    return text


def checked_words(what: str, words: Sequence[str], limit: int = MAX_WORDS) -> list[str]:
    if isinstance(words, str) or len(words) > limit:
        raise InputError(f"{what} takes a list of at most {limit} words.")
    words = [checked_text(f"Each word of {what}", word).strip() for word in words]
    if any(len(word) > MAX_WORD_CHARACTERS for word in words):
        raise InputError(f"A word of {what} is longer than {MAX_WORD_CHARACTERS} characters.")
    folded = [word.casefold() for word in words]
    if repeated := [word for at, word in enumerate(words) if folded[at] in folded[:at]]:
        raise InputError(f"{repeated[0]!r} is given twice in {what}.")
    return words


def checked_messages(messages: Any) -> list[tuple[str, str]]:
    """(role, content) pairs. A plain string is a user's turn."""
    if not isinstance(messages, list | tuple) or not 1 <= len(messages) <= MAX_TURNS:
        raise InputError(f"A conversation is a list of 1 to {MAX_TURNS} messages.")
    pairs = []
    for number, message in enumerate(messages, 1):
        message = {"role": "user", "content": message} if isinstance(message, str) else message
        if not isinstance(message, Mapping) or (role := str(message.get("role")).lower()) not in _ROLES:
            raise InputError(f"Message {number} needs a role ({', '.join(_ROLES)}) and a content.")
        pairs.append((role, checked_text(f"The content of message {number}", message.get("content"))))
    if all(role != "user" for role, _ in pairs):
        raise InputError("A conversation needs a user's turn.")
    return pairs
