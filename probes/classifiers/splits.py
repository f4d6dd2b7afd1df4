"""Which rows belong together, and which part each is in."""

import numpy as np
from numpy.typing import NDArray

from ...store.errors import InputError
from ...store.reader import Collection
from ..kinship import codes, kin_columns, linked
from ..retrieval.heads import Rows
from .labels import Texts

FIT, VALIDATION, TEST, UNUSED = range(4)
VALIDATION_SHARE = 0.2
_PARTS = {"train": FIT, "training": FIT, "test": TEST, "testing": TEST, "holdout": TEST, "heldout": TEST}
_PARTS |= dict.fromkeys(("dev", "val", "valid", "validation", "development"), VALIDATION)


def groups_of(collection: Collection, rows: Rows, named: Texts | None) -> Rows:
    """By the `named` column's cells. Without one, or where its cell is empty, kin and copies are one group."""
    natural = linked(*(column[rows] for column in [collection.column("content_hash"), *kin_columns(collection)]))
    if named is None:
        return natural
    unnamed = np.isin(natural, natural[named[rows] == ""])
    return linked(named[rows], np.where(unnamed, natural.astype(str), ""))


def strata_of(groups: Rows, targets: NDArray, classes: bool) -> Rows:
    """(group,): its rarest class, or the decile of its mean."""
    sizes = np.bincount(groups)
    if not classes:
        ranks = np.argsort(np.argsort(np.bincount(groups, targets) / sizes, kind="stable"))
        return ranks * max(1, min(10, len(sizes) // 10)) // len(sizes)
    rarity = np.argsort(np.argsort(np.bincount(targets), kind="stable"))
    rarest = np.full(len(sizes), len(rarity))
    np.minimum.at(rarest, groups, rarity[targets])
    return rarest


def draw(groups: Rows, targets: NDArray, classes: bool, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
    """(row,): whole groups, `share` of each stratum's. A stratum of two or more groups is on both sides."""
    groups = codes(groups)
    strata = strata_of(groups, targets, classes)
    drawn = np.zeros(len(strata), bool)
    for stratum in np.unique(strata):
        members = rng.permutation(np.flatnonzero(strata == stratum))
        drawn[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return drawn[groups]


def given_parts(cells: Texts, name: str) -> Rows:
    """Without test rows, the validation rows are the held-out ones."""
    parts = np.array([_PARTS.get(cell.casefold(), UNUSED) for cell in cells], np.int64)
    if TEST not in parts:
        parts[parts == VALIDATION] = TEST
    if FIT not in parts or TEST not in parts:
        found = ", ".join(map(repr, list(dict.fromkeys(cells))[:6]))
        raise InputError(f"The split column {name!r} must hold `train` and `test` (and may hold `dev`), not {found}.")
    return parts
