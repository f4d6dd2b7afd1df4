"""The SugarCrepe benchmark: a JSON file per split, of photos with a true caption and a hard negative."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from ...store.errors import InputError
from .dataset import Dataset
from .files import Place

SPLITS = ("add_att", "add_obj", "replace_att", "replace_obj", "replace_rel", "swap_att", "swap_obj")
_FIELDS = ("filename", "caption", "negative_caption")


class Triple(NamedTuple):
    split: str
    key: str
    image: str
    caption: str
    negative: str


def split_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().removeprefix("data/") in [f"{split}.json" for split in SPLITS]]


def read_triples(folder: str | os.PathLike[str], encoding: str = "utf-8-sig") -> list[Triple]:
    """Every triple in the folder's split files, or in one such file. Captions are stripped."""
    place = Place(folder)
    files = [Place(place.child(name)) for name in split_files(place.files())] if place.is_folder() else [place]
    if not files:
        raise InputError(f"{place} has none of SugarCrepe's files, such as {SPLITS[0]}.json.")
    triples = []
    for file in files:
        document = file.parse_json(file.text(encoding))
        if not isinstance(document, dict):
            raise InputError(f"{file.name}: expected a JSON object of numbered entries.")
        for key, entry in document.items():
            if not isinstance(entry, dict) or not all(isinstance(entry.get(field), str) for field in _FIELDS):
                raise InputError(f"{file.name}, entry {key}: expected the texts {', '.join(_FIELDS)}.")
            triples.append(Triple(file.name.lower().partition(".")[0], key, *(entry[f].strip() for f in _FIELDS)))
    return triples


def read_sugarcrepe(place: Place, encoding: str) -> Dataset:
    dataset, triples = Dataset(), read_triples(place.url, encoding)
    for image in sorted({triple.image for triple in triples}):
        dataset.images.add(image, image)
    for split, key, image, *texts in triples:
        for role, text in zip(("caption", "negative"), texts):
            dataset.texts.add(f"{split}:{key}:{role}", text, image, split=split, pair=f"{split}:{key}", role=role)
    return dataset
