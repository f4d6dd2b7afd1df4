"""A corpus as the prompts of a fit."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...extractor import checkpoint
from ...extractor.frontend import Frontend
from ...store.errors import InputError
from ...store.recipe import Recipe, fingerprint

# Few tokenizers average more, so a joined prompt nearly always fills its tokens.
_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class Prompts:
    tokens: dict[str, Sequence[int]]
    """By hash, so that a repeated text counts once."""
    too_short: int


def choose_prompts(texts: Sequence[str], recipe: Recipe, *, count: int, skip: int, join: bool, seed: int) -> Prompts:
    """A seeded sample, cut to the recipe's token limit. A larger `count` extends a smaller one."""
    folder = checkpoint.locate(recipe.model, recipe.revision)
    frontend = Frontend(folder, checkpoint.read_architecture(str(folder)), recipe)
    order = list(_joined(texts, _CHARACTERS_PER_TOKEN * (recipe.max_tokens or 0)) if join else texts)
    random.Random(seed).shuffle(order)
    tokens, too_short = dict[str, Sequence[int]](), 0
    for text in order:
        if len(ids := frontend.texts([text])[0].ids) < skip + 2:
            too_short += 1
            continue
        tokens[fingerprint(ids)] = ids
        if len(tokens) == count:
            break
    if not tokens:
        raise InputError(
            f"No text has the {skip + 2} tokens that a prompt needs, as its first {skip} and its last are left out. "
            "Use longer texts, or --join to run neighbouring ones together."
        )
    return Prompts(tokens, too_short)


def _joined(texts: Iterable[str], characters: int) -> Iterator[str]:
    passage = ""
    for text in texts:
        if len(passage := f"{passage} {text}".strip()) >= characters:
            yield passage
            passage = ""
    if passage:
        yield passage
