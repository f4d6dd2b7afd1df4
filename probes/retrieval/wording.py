"""What SugarCrepe's texts give away without any image or model."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ...store.artefacts import Artefacts
from ...store.errors import InputError
from ..arguments import Progress, Url
from ..reports.report import Report, Row
from ..reports.shelf import save_report
from ..workers import Steps

METHOD = (
    "Words are the runs of a-z, 0-9 and the apostrophe in the lower-cased text. A pair is bag-identical when its two "
    "texts have the same words equally often: a model that is blind to word order scores chance on it. The "
    "image-blind arm prefers the text with the higher mean log(count + 1) of its word bigrams, the text's start and "
    "end included. Bigrams are counted over the benchmark's distinct true captions, the pair's own left out."
)
_EQUAL = 1e-9
Texts = Sequence[tuple[str, str]]
"""Each pair's caption and negative."""


def words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[a-z0-9']+", text.lower()))


def bag_identical(texts: Texts) -> NDArray[np.bool_]:
    return np.array([sorted(words(caption)) == sorted(words(negative)) for caption, negative in texts], bool)


def same_ending(texts: Texts) -> NDArray[np.bool_]:
    """Whether both texts end in a full stop, or neither does."""
    return np.array([len({text.rstrip().endswith(".") for text in both}) == 1 for both in texts], bool)


def _bigrams(text: tuple[str, ...]) -> list[tuple[str, str]]:
    return list(pairwise(("", *text, "")))


def blind_hits(texts: Texts) -> NDArray[np.bool_]:
    """Whether bigram counts alone prefer the caption. A tie misses."""
    counts = Counter(bigram for text in {words(caption) for caption, _ in texts} for bigram in _bigrams(text))
    margins = []
    for both in texts:
        caption, negative = (_bigrams(words(text)) for text in both)
        own = Counter(caption)
        scores = [sum(math.log(counts[b] - own[b] + 1) for b in text) / len(text) for text in (caption, negative)]
        margins.append(scores[0] - scores[1])
    return np.array(margins) > _EQUAL


def audit_sugarcrepe(folder: Url, *, out: Url | None = None, progress: Progress | None = None) -> Report:
    """Per split: its pairs, how many are bag-identical, and the image-blind score. Saved only if `out` is given."""
    from ...extractor.inputs.sugarcrepe import read_triples

    steps, triples = Steps(progress, 1), read_triples(folder)
    if not triples:
        raise InputError(f"{folder} holds no SugarCrepe triples.")
    texts = [(triple.caption, triple.negative) for triple in triples]
    identical, ending, blind = bag_identical(texts), same_ending(texts), blind_hits(texts)
    members = defaultdict(list)
    for position, triple in enumerate(triples):
        members[triple.split].append(position)
    rows: list[Row] = [
        {"split": split, "n": len(at), "identical": int(identical[at].sum())}
        | {"different_ending": int((~ending[at]).sum()), "blind": float(blind[at].mean())}
        for split, at in sorted(members.items())
    ]
    findings = [
        f"{identical.sum():,} of {len(triples):,} pairs are bag-identical: only word order tells them apart.",
        f"Without any image, bigram counts reach a macro accuracy of {np.mean([row['blind'] for row in rows]):.3f}.",
        f"In {(~ending).sum():,} pairs only one text ends in a full stop, which alone moves a last-token state.",
    ]
    report = Report(kind="audit", rows=rows, findings=findings, columns=list(rows[0]), method=[METHOD])
    steps.advance()
    return report if out is None else save_report(report, Artefacts(out))
