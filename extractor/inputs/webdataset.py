"""A WebDataset shard: a tar file in which the files of one sample share their name up to its first dot."""

import re
import tarfile
from collections.abc import Iterator
from typing import Any

from ...store.errors import InputError
from .. import sources
from ..archives import Member
from . import tables
from .files import Place
from .folders import is_image

_NAME = re.compile(r"(?:\./)?((?:.*/)?[^./]+)\.([^/]+)")
_MAX_SIDECAR_BYTES = 2**24


def read_shard(place: Place, encoding: str) -> tables.Columns:
    """`id` is a sample's key, `image` its first image, `text` its .txt and `cls` its .cls. Its .json gives the rest."""
    if place.name.lower().endswith("gz"):
        raise InputError(f"{place.name} is compressed, so its images cannot be read singly. Unpack it to a .tar.")
    stamp = sources.archive_stamp(place.url)
    samples: dict[str, dict[str, Any]] = {}
    described: dict[str, dict[str, Any]] = {}
    for key, suffix, entry, data in _entries(place):
        sample = samples.setdefault(key, {"id": key})
        if data is None:
            if suffix in sample.setdefault("suffixes", set()):
                raise InputError(f"{place.name} holds {entry.name} twice.")
            sample["suffixes"].add(suffix)
            sample.setdefault("image", Member(place.url, "tar", stamp, entry.offset_data, entry.size).url)
            continue
        inner = Place(f"{place.url}#{entry.name.replace('/', '#')}")
        text = inner.decode(data, encoding).strip()
        if suffix == "json":
            document = inner.parse_json(text)
            described[key] = document if isinstance(document, dict) else {"json": document}
        else:
            sample["text" if suffix == "txt" else suffix] = int(text) if suffix == "cls" and text.isdecimal() else text
    for key, sample in samples.items():
        sample.pop("suffixes", None)
        for name, value in described.get(key, {}).items():
            sample[f"json_{name}" if name in ("id", "image", "image_id") or name in sample else name] = value
    return tables.from_records(place, enumerate(samples.values(), 1), "sample")


def _entries(place: Place) -> Iterator[tuple[str, str, tarfile.TarInfo, bytes | None]]:
    """The images, without their bytes, and the sidecars with theirs."""
    with place.open(limit=None) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for entry in archive:
            if not entry.isfile() or "__MACOSX/" in entry.name or not (name := _NAME.fullmatch(entry.name)):
                continue
            if is_image(entry.name):
                yield name[1], name[2].lower(), entry, None
            elif name[2].lower() in ("txt", "json", "cls"):
                if entry.size > _MAX_SIDECAR_BYTES:
                    raise InputError(f"{entry.name} in {place.name} is larger than {_MAX_SIDECAR_BYTES >> 20} MiB.")
                yield name[1], name[2].lower(), entry, archive.extractfile(entry).read()  # type: ignore[union-attr]
        # tarfile takes a cut or damaged header for the end, where a whole file has a block of zeros.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise InputError(f"{place.name} is cut short or damaged at byte {archive.offset:,}.")
