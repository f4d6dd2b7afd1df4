"""The labelled rows of one probe, in the order fit, validation, test; and what was left out, and why."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...store.columns import as_text
from ...store.errors import InputError
from ..retrieval.heads import Rows
from . import splits
from .labels import Cells, Texts, as_numbers, is_number
from .splits import FIT, TEST, UNUSED, VALIDATION

TASKS = ("classes", "numbers")
MAX_CLASSES = 1000
MAX_NUMBERED_CLASSES = 20
MAX_NUMBER = 1e30
MIN_CLASS_GROUPS = 5
MIN_GROUPS = 20
MIN_PART_GROUPS = 3


@dataclass(frozen=True)
class Examples:
    on: str
    rows: Rows
    targets: NDArray[Any]
    """(row,): positions in `classes`, or float64 numbers."""
    classes: list[str]
    """Empty for numbers."""
    groups: Rows
    fitted: int
    validated: int

    @property
    def fit(self) -> slice:
        return slice(0, self.fitted)

    @property
    def validation(self) -> slice:
        return slice(self.fitted, self.fitted + self.validated)

    @property
    def test(self) -> slice:
        return slice(self.fitted + self.validated, len(self.rows))

    def shuffled(self, seed: int) -> Examples:
        """Each part's labels in a random order."""
        rng = np.random.default_rng([seed, 1])
        parts = [rng.permutation(self.targets[part]) for part in (self.fit, self.validation, self.test)]
        return replace(self, targets=np.concatenate(parts))

    def by_type(self, types: Rows, seed: int) -> Examples:
        """The control task: each word type has one label, drawn from the training rows' labels."""
        drawn = np.random.default_rng([seed, 2]).choice(self.targets[self.fit], types.max() + 1)
        return replace(self, targets=drawn[types])


@dataclass
class Tally:
    """The rows still in, and how many each cause has taken out."""

    kept: NDArray[np.bool_]
    counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def drop(self, cause: str, rows: NDArray[np.bool_], why: str) -> None:
        self.counts[cause] = count = int((self.kept & rows).sum())
        self.kept &= ~rows
        if count:
            self.notes.append(f"Left out, {why}: {count:,} rows.")

    def refuse(self, problem: str) -> InputError:
        return InputError(" ".join([problem, *self.notes]))


@dataclass(frozen=True, kw_only=True)
class Selection:
    label: str
    task: str | None
    group: str | None
    split: str | None
    holdout: float
    limit: int | None
    seed: int


def select(cells: Cells, ready: NDArray[np.bool_], asked: Selection) -> tuple[Examples, Tally]:
    """`ready` marks the rows that have states."""
    tally = Tally(np.ones(len(ready), bool))
    texts, numbers = _labels(cells, asked, tally)
    tally.drop("without_states", ~ready, "failed or not yet extracted")
    if not tally.kept.any():
        raise tally.refuse(f"No row of {cells.collection.name} has both states and a {asked.label!r}.")
    rng, groups = np.random.default_rng(asked.seed), np.zeros(len(ready), np.int64)
    rows = np.flatnonzero(tally.kept)
    groups[rows] = splits.groups_of(cells.collection, rows, cells[asked.group] if asked.group else None)
    parts = splits.given_parts(cells[asked.split], asked.split) if asked.split else np.full(len(ready), FIT)
    tally.drop("in_no_split", parts == UNUSED, "neither train, dev nor test")
    if asked.limit:
        order = rng.permutation(groups.max() + 1)[groups]
        tally.drop("past_limit", np.cumsum(np.bincount(order, tally.kept))[order] > asked.limit, "past the limit")
    classes, targets = ([], numbers) if numbers is not None else _classes(texts, groups, parts, asked.label, tally)
    rows = np.flatnonzero(tally.kept)
    if (count := len(np.unique(groups[rows]))) < MIN_GROUPS:
        raise tally.refuse(f"A probe needs {MIN_GROUPS} groups of rows, and there are {count} (see --group).")
    for part, share in ((TEST, asked.holdout), (VALIDATION, splits.VALIDATION_SHARE)):
        if part not in parts[rows] and not (part == TEST and asked.split) and len(pool := rows[parts[rows] == FIT]):
            parts[pool[splits.draw(groups[pool], targets[pool], bool(classes), share, rng)]] = part
    rows = rows[np.argsort(parts[rows], kind="stable")]
    sizes = np.bincount(parts[rows], minlength=3).tolist()
    examples = Examples(cells.collection.name, rows, targets[rows], classes, groups[rows], *sizes[:2])
    _check(examples, cells, asked.label, tally)
    return examples, tally


def _labels(cells: Cells, asked: Selection, tally: Tally) -> tuple[Texts, NDArray[np.float64] | None]:
    """Each row's label as a class's name, and if the task is numbers, as a number."""
    texts = cells[asked.label]
    if cells.file:
        strangers = cells.file.ids[cells.joined < 0]
        tally.counts["unmatched_ids"] = len(strangers)
        if len(strangers):
            tally.notes.append(f"Ids in the labels but not in the store: {len(strangers):,}, as {strangers[0]!r}.")
        tally.drop("not_in_labels", ~np.isin(np.arange(len(texts)), cells.joined), "not among the labels")
    numbers, distinct = as_numbers(texts), set(texts.tolist()) - {""}
    if numbers is None:
        odd = sorted(text for text in distinct if not is_number(text))
        if asked.task == "numbers" or (asked.task is None and len(distinct) > max(MAX_NUMBERED_CLASSES, 10 * len(odd))):
            found = repr(odd[0]) if odd else "no number"
            raise InputError(f"{asked.label!r} holds {found}. For numbers, correct that; or give --task classes.")
    else:
        texts = np.array([as_text(number) for number in numbers.tolist()], object)
        values = np.unique(numbers[texts != ""])
        if np.abs(values).max() > MAX_NUMBER:
            raise InputError(f"{asked.label!r} holds a number beyond {MAX_NUMBER:g}.")
        few = len(values) <= 2 or (len(values) <= MAX_NUMBERED_CLASSES and (values == values.round()).all())
        if asked.task == "classes" or (asked.task is None and few):
            numbers = None
    tally.drop("empty_labels", texts == "", "with an empty label")
    return texts, numbers


def _classes(texts: Texts, groups: Rows, parts: Rows, label: str, tally: Tally) -> tuple[list[str], Rows]:
    """With a given split, only training rows decide which classes there are."""
    names, targets = np.unique(texts, return_inverse=True)
    pairs = np.unique(np.stack([targets, groups])[:, tally.kept & (parts == FIT)], axis=1)
    common = np.bincount(pairs[0], minlength=len(names)) >= MIN_CLASS_GROUPS
    rare = names[np.unique(targets[tally.kept & ~common[targets]])].tolist()
    tally.counts["rare_classes"] = len(rare)
    listed = ", ".join(repr(name[:40]) for name in rare[:5]) + ", …" * (len(rare) > 5)
    why = f"in a class too rare to split, with under {MIN_CLASS_GROUPS} groups ({listed})"
    tally.drop("in_rare_classes", ~common[targets], why)
    classes = names[common].tolist()
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise tally.refuse(f"A probe takes 2 to {MAX_CLASSES:,} classes, and {label!r} has {len(classes):,}.")
    if len({name.casefold() for name in classes}) < len(classes):
        tally.notes.append("Some classes differ only in letter case. They are kept apart.")
    return classes, (np.cumsum(common) - 1)[targets]


def _check(examples: Examples, cells: Cells, label: str, tally: Tally) -> None:
    for name, part in (("training", examples.fit), ("validation", examples.validation), ("held-out", examples.test)):
        if len(np.unique(examples.groups[part])) < MIN_PART_GROUPS:
            raise tally.refuse(f"The {name} rows come from fewer than {MIN_PART_GROUPS} groups: use more rows.")
        if name != "validation" and len(np.unique(examples.targets[part])) < 2:
            raise tally.refuse(f"All {name} rows have the same {label!r}.")
    start, hashes = examples.test.start, cells.collection.column("content_hash")[examples.rows]
    known = set(hashes[:start]) - {""}
    leaks = np.isin(examples.groups[start:], examples.groups[:start]) | [value in known for value in hashes[start:]]
    tally.counts["held_out_related_to_training"] = count = int(leaks.sum())
    if count:
        tally.notes.append(
            f"Warning: {count:,} held-out rows share a group or their content with training rows, which can flatter."
        )
