"""A store's SugarCrepe triples, and their accuracy by split beside the control arms."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...store.errors import InputError
from ...store.reader import Store
from ..reports.report import Row
from .heads import Inputs, Rows
from .pairs import describe, first_alike, merge_twins, usable
from .ranking import TIE, derangement
from .sources import Source, Sources, Towers
from .statistics import Estimate, estimate
from .wording import bag_identical, blind_hits, same_ending

MACRO = "macro"
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Margins:
    """By triple: the caption's cosine less the negative's, with the right photo and with another."""

    matched: list[float]
    mismatched: list[float]

    def hits(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return (np.array(self.matched) > TIE).astype(float), (np.array(self.mismatched) > TIE).astype(float)


@dataclass(frozen=True)
class Triples:
    rows: dict[str, Rows]
    """The distinct images and texts."""
    places: Rows
    """(triple, 3): the positions among `rows` of its image, caption and negative."""
    splits: NDArray[np.str_]
    identical: Mask
    same_ending: Mask
    blind: Mask

    def __len__(self) -> int:
        return len(self.places)

    def sources(self, store: Store, inputs: dict[str, Inputs]) -> Sources:
        return {side: Source(store[side], inputs[side], rows) for side, rows in self.rows.items()}

    def margins(self, towers: Towers, sources: Sources) -> Margins:
        images, texts = (sources[side].embed(towers[side], self.rows[side]) for side in ("images", "texts"))
        photo, caption, negative = self.places.T
        difference = texts[caption] - texts[negative]
        matched, mismatched = (
            np.einsum("ij,ij->i", images[shown], difference) for shown in (photo, derangement(len(images))[photo])
        )
        return Margins(matched.tolist(), mismatched.tolist())

    def mean(self, values: NDArray, among: Mask | None = None) -> Estimate:
        """The plain mean of the splits' means. A photo's triples are resampled together."""
        among = np.ones(len(self), bool) if among is None else among
        _, split, sizes = np.unique(self.splits[among], return_inverse=True, return_counts=True)
        return estimate(values[among], self.places[among, 0], 1 / sizes[split])

    def table(self, margins: Margins) -> list[Row]:
        """A row for each split, then one for the macro average."""
        matched, mismatched = margins.hits()
        subsets = {"identical": self.identical, "distinct": ~self.identical, "same_ending": self.same_ending}
        rows = []
        for split in [*np.unique(self.splits).tolist(), MACRO]:
            among = (self.splits == split) | (split == MACRO)
            row = {"split": split, "n": int(among.sum())} | self.mean(matched, among).columns("accuracy")
            row |= {"mismatched": self._macro(mismatched, among), "blind": self._macro(self.blind, among)}
            row |= self.mean(matched - mismatched, among).columns("image_gain")
            for name, subset in subsets.items():
                row |= {
                    f"n_{name}": int((among & subset).sum()),
                    f"accuracy_{name}": self._macro(matched, among & subset),
                }
            rows.append(row | {"ties": int((np.abs(margins.matched)[among] <= TIE).sum()), "chance": 0.5})
        return rows

    def _macro(self, values: NDArray, among: Mask) -> float | None:
        means = [values[among & (self.splits == split)].mean() for split in np.unique(self.splits[among])]
        return float(np.mean(means)) if means else None


def find_triples(store: Store, layers: list[int], seen: Mask | None = None) -> tuple[Triples, dict[str, int]]:
    """The triples that have all their states, less those on photos in `seen`; and the rest, by cause."""
    images, texts = store["images"], store["texts"]
    counts: dict[str, int] = {}
    good_images, good_texts = usable(images, layers, counts), usable(texts, layers, counts)
    captions, negatives = _text_pairs(store).T
    row_of = {id_: row for row, id_ in enumerate(images.ids) if good_images[row]}
    photos = np.array([row_of.get(id_, -1) for id_ in texts.column("image_id")[captions]], np.int64)
    whole = (photos >= 0) & good_texts[captions] & good_texts[negatives]
    kept = whole if seen is None else whole & ~seen[photos]
    counts |= {"incomplete_triples": int((~whole).sum()), "excluded_triples": int((whole & ~kept).sum())}
    photos = photos[kept][first_alike(images.column("content_hash")[photos[kept]])]
    image_rows, image_places = np.unique(photos, return_inverse=True)
    if len(image_rows) < 2:
        raise InputError(f"{store.name} has usable triples on fewer than two photos ({describe(counts)}).")
    both = merge_twins(store, np.concatenate([captions[kept], negatives[kept]]))
    text_rows, text_places = np.unique(both, return_inverse=True)
    wording = list(zip(texts.column("text")[captions], texts.column("text")[negatives]))
    return Triples(
        rows={"images": image_rows, "texts": text_rows},
        places=np.column_stack([image_places, *text_places.reshape(2, -1)]),
        splits=texts.column("split")[captions[kept]].astype(str),
        identical=bag_identical(wording)[kept],
        same_ending=same_ending(wording)[kept],
        blind=blind_hits(wording)[kept],
    ), counts


def _text_pairs(store: Store) -> Rows:
    """(triple, 2): the rows of its caption and negative."""
    texts = store["texts"]
    roles: dict[tuple, dict[str, int]] = defaultdict(dict)
    if {"split", "pair", "role"} <= set(texts.columns):
        for row, (split, pair, role) in enumerate(zip(*map(texts.column, ("split", "pair", "role")))):
            roles[split, pair][role] = row
    found = [(rows["caption"], rows["negative"]) for rows in roles.values() if {"caption", "negative"} <= rows.keys()]
    if not found:
        raise InputError(
            f"{store.name} holds no SugarCrepe triples: extract a SugarCrepe folder into it, "
            "or give its texts the columns split, pair and role (caption or negative)."
        )
    return np.array(found, np.int64)
