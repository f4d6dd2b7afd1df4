"""CoNLL-U: a row of `texts` for each sentence, and a row of `words` for each of its syntactic words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ...store.errors import InputError
from .dataset import Dataset, Options
from .files import Place

_FIELDS = ("index", "word", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_INDEX = re.compile(r"(\d{1,9})(?:([-.])(\d{1,9}))?")


@dataclass
class _Token:
    """What stands in the text. A multi-word token, such as "don't" or "du", has several words."""

    form: str
    spaced: bool
    last: int
    words: list[tuple[int, dict[str, str]]] = field(default_factory=list)


@dataclass
class _Sentence:
    line: int
    comments: dict[str, str] = field(default_factory=dict)
    tokens: list[_Token] = field(default_factory=list)


def _sentences(place: Place, encoding: str) -> Iterator[_Sentence]:
    sentence = _Sentence(1)
    for number, line in enumerate([*place.lines(encoding), ""], 1):
        if not line.strip():
            if sentence.tokens:
                yield sentence
                sentence = _Sentence(number)
            sentence.line = number + 1
        elif line.startswith("#"):
            name, _, value = line[1:].partition("=")
            sentence.comments[name.strip()] = value.strip()
        else:
            cells = [cell.strip() for cell in line.strip().split("\t")]
            if len(cells) != len(_FIELDS) or not (index := _INDEX.fullmatch(cells[0])) or not cells[1]:
                raise InputError(
                    f"{place.name}, line {number}: a CoNLL-U line has a word's number, the word and 8 more fields, "
                    f"separated by tabs. This has {len(cells)} and starts {line[:40]!r}."
                )
            if index[2] == ".":  # an empty node is not in the text
                continue
            if index[2] or not sentence.tokens or sentence.tokens[-1].last < int(index[1]):
                sentence.tokens.append(_Token(cells[1], "SpaceAfter=No" not in cells[9], int(index[3] or 0)))
            if not index[2]:
                sentence.tokens[-1].words.append((number, dict(zip(_FIELDS, cells))))


def _align(sentence: _Sentence) -> tuple[str, list[int]]:
    """The text and where each token starts: the `# text` comment if it spells the tokens, or else their forms."""
    text, starts, cursor = sentence.comments.get("text", ""), [], 0
    for token in sentence.tokens:
        if (start := text.find(token.form, cursor)) < 0 or text[cursor:start].strip():
            sentence.comments["text"] = "".join(token.form + " " * token.spaced for token in sentence.tokens).strip()
            return _align(sentence)
        starts.append(start)
        cursor = start + len(token.form)
    return text, starts


def read_conllu(place: Place, options: Options) -> Dataset:
    """The words of a multi-word token divide its characters if they spell it, and else each take all of them."""
    dataset, sentence_lines, word_lines, document = Dataset(limited=True), [], [], ""
    for sentence in islice(_sentences(place, options.encoding), options.limit):
        text, starts = _align(sentence)
        id_ = sentence.comments.get("sent_id") or f"{place.name}:{sentence.line}"
        document = sentence.comments.get("newdoc id") or (id_ if "newdoc" in sentence.comments else document)
        dataset.texts.add(id_, text, document=document)
        sentence_lines.append(f"{place.name}, line {sentence.line}")
        for token, start in zip(sentence.tokens, starts):
            divided = "".join(cells["word"] for _, cells in token.words) == token.form
            for line, cells in token.words:
                end = start + len(cells["word"] if divided else token.form)
                labels = {name: "" if cells[name] == "_" else cells[name] for name in _FIELDS[2:8]} | {
                    "document": document
                }
                labels["head"] = int(cells["head"]) if cells["head"].isdecimal() else None  # type: ignore[assignment]
                dataset.words.add(
                    f"{id_}:{cells['index']}", text, id_, word=cells["word"], start=start, end=end, **labels
                )
                word_lines.append(f"{place.name}, line {line}")
                start = end if divided else start
    dataset.texts, dataset.words = dataset.texts.distinct(sentence_lines), dataset.words.distinct(word_lines)
    return dataset
