"""Images with their captions, and their division into training, validation and held-out rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...store.errors import InputError
from ...store.reader import Collection, Store
from ...store.recipe import fingerprint
from ..arguments import within
from .heads import SIDES, Rows, done_at

MIN_ROWS = 8
"""The fewest images in each of the three parts."""
DEFAULT_POOL = 1000
MAX_POOL = 20_000


@dataclass(frozen=True)
class Pairs:
    """Row numbers in a store. Every image has a caption; captions are grouped by image, in the store's order."""

    images: Rows
    texts: Rows
    starts: Rows
    """(image + 1,): image i has the captions `texts[starts[i] : starts[i + 1]]`."""

    def __len__(self) -> int:
        return len(self.images)

    @cached_property
    def owners(self) -> Rows:
        """(text,): each caption's position in `images`."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def rows(self, side: str) -> Rows:
        return self.images if side == "images" else self.texts

    def take(self, positions: Rows) -> Pairs:
        counts = np.diff(self.starts)[positions]
        starts = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(self.starts[positions] - starts[:-1], counts) + np.arange(starts[-1])
        return Pairs(self.images[positions], self.texts[places], starts)

    def first_captions(self) -> Pairs:
        return Pairs(self.images, self.texts[self.starts[:-1]], np.arange(len(self) + 1))


@dataclass(frozen=True)
class Split:
    """Settings are chosen by fitting on `fit` and scoring on `validation`. `train` is both; `test` is held out."""

    fit: Pairs
    validation: Pairs
    train: Pairs
    test: Pairs
    digest: str

    def counts(self) -> dict[str, int]:
        parts = {"train": self.train, "validation": self.validation, "holdout": self.test}
        return {f"{name}_{side}": len(pairs.rows(side)) for name, pairs in parts.items() for side in SIDES}


def usable(collection: Collection, layers: list[int], counts: dict[str, int]) -> NDArray[np.bool_]:
    """(row,): whether the row has states at all of `layers`. The others are added to `counts`."""
    done = done_at(collection, layers)
    failed = ~done & (collection.column("error") != "")
    counts[f"failed_{collection.name}"] = int(failed.sum())
    counts[f"pending_{collection.name}"] = int((~done & ~failed).sum())
    return done


def find_pairs(store: Store, layers: list[int], skip: NDArray[np.bool_] | None = None) -> tuple[Pairs, dict[str, int]]:
    """Each distinct image that has a caption, less the image rows in `skip`; and the rows left out, by cause."""
    if absent := [side for side in SIDES if side not in store]:
        raise InputError(f"{store.name} has no {' or '.join(absent)}, so no image-caption pairs: extract both into it.")
    images, texts = store["images"], store["texts"]
    counts: dict[str, int] = {}
    good_images, good_texts = usable(images, layers, counts), usable(texts, layers, counts)
    if "role" in texts.columns:
        negative = texts.column("role").astype(str) == "negative"
        counts["negative_texts"] = int((good_texts & negative).sum())
        good_texts &= ~negative
    if skip is not None:
        counts["excluded_images"] = int((good_images & skip).sum())
        skipped = set(images.ids[skip])
        theirs = np.array([id_ in skipped for id_ in texts.column("image_id")], bool)
        counts["excluded_texts"] = int((good_texts & theirs).sum())
        good_images, good_texts = good_images & ~skip, good_texts & ~theirs
    row_of = {id_: row for row, id_ in enumerate(images.ids) if good_images[row]}
    owner = np.array([row_of.get(id_, -1) if id_ else -1 for id_ in texts.column("image_id")], np.int64)
    captioned = np.unique(owner[good_texts & (owner >= 0)])
    kept = captioned[first_alike(images.column("content_hash")[captioned]) == np.arange(len(captioned))]
    captions = np.flatnonzero(good_texts & np.isin(owner, kept))
    counts["uncaptioned_images"] = int(good_images.sum()) - len(captioned)
    counts["duplicate_images"] = len(captioned) - len(kept)
    counts["unpaired_texts"] = int(good_texts.sum()) - len(captions)
    if not len(kept):
        raise InputError(
            f"{store.name} has no usable image-caption pairs ({describe(counts)}). "
            "A text pairs with the image whose id is its `image_id`."
        )
    captions = captions[np.argsort(owner[captions], kind="stable")]
    return Pairs(kept, captions, np.append(np.searchsorted(owner[captions], kept), len(captions))), counts


def describe(counts: dict[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in counts.items() if n) or "no rows left out"


def left_out(counts: dict[str, int]) -> list[str]:
    """A finding, if any row was left out."""
    return [f"Rows left out ({describe(counts)})."] if any(counts.values()) else []


def first_alike(hashes: NDArray) -> Rows:
    """(row,): the first position that has the same hash."""
    first: dict[str, int] = {}
    return np.array([first.setdefault(value, at) if value else at for at, value in enumerate(hashes)], np.int64)


def merge_twins(store: Store, rows: Rows) -> Rows:
    """Text rows, with identical texts read from one row, so that rounding cannot break their tie."""
    if store.recipe.weights is None:  # nothing says that imported states follow from their texts
        return rows
    return rows[first_alike(store["texts"].column("content_hash")[rows])]


def as_pool(store: Store, pairs: Pairs) -> Pairs:
    return replace(pairs, texts=merge_twins(store, pairs.texts))


def split_store(
    store: Store,
    layers: list[int],
    *,
    holdout: int | None = None,
    validation: int | None = None,
    seed: int = 0,
    skip: NDArray[np.bool_] | None = None,
    test: bool = True,
) -> tuple[Split, dict[str, int]]:
    """Divide what `find_pairs` finds: of `default_rng(seed).permutation`, the first are held out, the next validate.

    Without `test`, as when heads are scored on another store, the validation rows stand in for the held-out ones.
    """
    pairs, omitted = find_pairs(store, layers, skip)
    total = len(pairs)
    if holdout is None:
        holdout = max(MIN_ROWS, min(DEFAULT_POOL, total // 4)) if test else 0
    if validation is None:
        validation = max(MIN_ROWS, min(DEFAULT_POOL, (total - holdout) // 5))
    end = within("holdout", holdout, MIN_ROWS if test else 0, MAX_POOL) + within(
        "validation", validation, MIN_ROWS, MAX_POOL
    )
    if total < end + MIN_ROWS:
        raise InputError(
            f"Too few pairs: {store.name} has {total:,} usable images with captions, but {holdout:,} held out, "
            f"{validation:,} for validation and {MIN_ROWS} to fit on need {end + MIN_ROWS:,} ({describe(omitted)})."
        )
    order = np.random.default_rng(within("seed", seed, 0)).permutation(total)
    rows = [pairs.images.tolist(), pairs.texts.tolist(), pairs.starts.tolist()]
    return Split(
        fit=pairs.take(order[end:]),
        validation=as_pool(store, pairs.take(order[holdout:end])),
        train=pairs.take(order[holdout:]),
        test=as_pool(store, pairs.take(order[: holdout or end])),
        digest=fingerprint([store.manifest.uid, rows, holdout, validation, seed])[:16],
    ), omitted
