"""Which photos a head has seen, so that no evaluation queries them."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec
import numpy as np
from numpy.typing import NDArray

from ...store.artefacts import Artefacts
from ...store.columns import IMPORTED
from ...store.reader import Collection, Store
from ..formats import FORMAT_VERSION, decode
from .heads import Rows
from .pairs import Split

KIND = "splits"


@dataclass(frozen=True)
class Photos:
    ids: list[str]
    hashes: list[str]
    files: list[str]
    """File names without their folders; the id where the store has none."""

    @classmethod
    def of(cls, images: Collection, rows: Rows | slice = slice(None)) -> Photos:
        names = images.column("source")[rows]
        if "file_name" in images.columns:
            given = images.column("file_name")[rows].astype(str)
            names = np.where(given != "", given, names)
        ids = images.ids[rows].tolist()
        files = [PurePosixPath(name or id_).name for name, id_ in zip(names, ids)]
        return cls(ids, images.column("content_hash")[rows].tolist(), files)

    def among(self, other: Photos, *, by_name: bool = False) -> NDArray[np.bool_]:
        """(photo,): whether `other` has the same content.

        An imported row's hash says nothing of its photo, so there the same id or file name counts too, as it does
        everywhere with `by_name`.
        """
        hashes, names = set(other.hashes) - {""}, {*other.ids, *other.files}
        vague = {name for *both, hash_ in zip(other.ids, other.files, other.hashes) if _vague(hash_) for name in both}
        return np.array(
            [
                hash_ in hashes or not (names if by_name or _vague(hash_) else vague).isdisjoint((id_, file))
                for id_, hash_, file in zip(self.ids, self.hashes, self.files)
            ],
            bool,
        )


def _vague(content_hash: str) -> bool:
    return content_hash.startswith(IMPORTED)


@dataclass(frozen=True)
class Exposure:
    """The photos of one split. All of a photo's captions go with it."""

    store: str
    training: Photos
    validation: Photos
    test: Photos
    format_version: int = FORMAT_VERSION

    def seen(self, images: Collection, *, by_name: bool = False) -> NDArray[np.bool_]:
        """(row,): whether a head of this split was fitted or tuned on the photo."""
        photos = Photos.of(images)
        return photos.among(self.training, by_name=by_name) | photos.among(self.validation, by_name=by_name)


def save_exposure(artefacts: Artefacts, store: Store, split: Split) -> str:
    parts = (Photos.of(store["images"], pairs.images) for pairs in (split.fit, split.validation, split.test))
    exposure = Exposure(store.url, next(parts), next(parts), next(parts))
    return artefacts.save(KIND, f"{split.digest}.json", msgspec.json.encode(exposure))


def load_exposure(artefacts: Artefacts, split: str) -> Exposure:
    file = f"{split}.json"
    return decode(artefacts.load(KIND, file), Exposure, artefacts.url(KIND, file))
