"""Choose the reader, then apply what all formats share: the limit, the id prefix and the images' whereabouts."""

import os
import re
from dataclasses import replace
from pathlib import PurePosixPath

from ...store.errors import InputError
from ...store.manifest import POOLINGS
from .. import sources
from . import assembly, folders, sugarcrepe, tables
from .coco import read_coco
from .conllu import read_conllu
from .dataset import Dataset, Options
from .files import Place
from .parquet import read_parquet
from .webdataset import read_shard

FORMATS = ("csv", "json", "jsonl", "parquet", "tar", "conllu", "lines")
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".tab": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_BY_SUFFIX |= {".parquet": "parquet", ".pq": "parquet", ".conllu": "conllu", ".tar": "tar", ".tgz": "tar"}
_UNREAD = (".xlsx", ".xls", ".ods", ".npz", ".zip", ".pdf", ".docx")
_SAMPLED_IMAGES = 64
_UNDECODED = re.compile("[\udc80-\udcff]")
MAX_PARTS = 1_000_000


def find_parts(url: str | os.PathLike[str]) -> list[str]:
    """An input's files: those of a pattern or of a range such as {000..099}, a folder's shards, or just itself."""
    place = Place(url)
    if numbered := re.fullmatch(r"(.*)\{(\d{1,9})\.\.(\d{1,9})\}(.*)", place.url):
        before, first, last, after = numbered.groups()
        if not 0 <= int(last) - int(first) < MAX_PARTS:
            raise InputError(f"{place} must count upwards, over at most {MAX_PARTS:,} files.")
        return [f"{before}{number:0{len(first)}}{after}" for number in range(int(first), int(last) + 1)]
    if (found := place.matches()) != [place.url] or not place.is_folder():
        return found
    names = place.files()
    if any(map(folders.is_image, names)):
        return found
    # A folder of WebDataset shards often has a Parquet file of metadata beside each.
    shards = ([place.child(name) for name in names if name.lower().endswith(end)] for end in (".tar", ".parquet"))
    return next(filter(None, shards), found)


def read_input(url: str | os.PathLike[str], options: Options | None = None, *, may_be_empty: bool = False) -> Dataset:
    """The rows of a file or folder. Raises `InputError`, naming the line, if it is malformed."""
    options, place = options or Options(), Place(url)
    if options.only not in (None, *POOLINGS):
        raise InputError("--only must be images, texts or words.")
    if options.limit is not None and options.limit < 1:
        raise InputError("--limit must be at least 1.")
    dataset = _read_folder(place, options) if place.is_folder() else _read_file(place, options)
    if options.limit and not dataset.limited:
        _limit(dataset, options.limit)
    if options.only:
        dataset = dataset.without(*POOLINGS.keys() - {options.only})
    if not dataset.groups and not may_be_empty:
        raise InputError(f"{place} has no {options.only or 'rows'}.")
    for id_ in filter(_UNDECODED.search, dataset.images.ids or dataset.texts.ids):
        raise InputError(f"{place}: the name {id_!a} is not UTF-8. Rename that file.")
    if prefix := options.id_prefix.replace("{file}", place.name).replace("{folder}", place.parent.name):
        for rows in dataset.groups.values():
            rows.ids = [prefix + id_ for id_ in rows.ids]
            rows.owners = [id_ and prefix + id_ for id_ in rows.owners]
    return dataset


def _read_folder(place: Place, options: Options) -> Dataset:
    names = place.files()
    if sugarcrepe.split_files(names):
        return sugarcrepe.read_sugarcrepe(place, options.encoding)
    if any(map(folders.is_image, names)):
        return folders.read_images(place, names, options)
    if folders.aligned_files(names):
        return folders.read_translations(place, names, options)
    hint = f" To read a file in it, such as {names[0]}, name that file." if names else ""
    raise InputError(f"{place} holds no images, shards, SugarCrepe files or line-aligned translations.{hint}")


def _read_file(place: Place, options: Options) -> Dataset:
    kind = {"tsv": "csv", "coco": "json"}.get(options.format or "", options.format) or _BY_SUFFIX.get(place.suffix)
    if kind not in (None, *FORMATS) or (kind is None and place.suffix in _UNREAD):
        raise InputError(f"Cannot read {place.name} as {kind or place.suffix}: the formats are {', '.join(FORMATS)}.")
    if kind is None and folders.is_image(place.name):
        return folders.read_images(place.parent, [place.name], options)
    if kind == "conllu":
        return read_conllu(place, options)
    if kind == "json":
        return _read_json(place, options)
    if kind == "jsonl":
        return assembly.assemble(tables.read_json_lines(place, options.encoding), options)
    if kind == "parquet":
        table, embedded = read_parquet(place, options)
        return assembly.assemble(table, replace(options, image_column=embedded or options.image_column))
    if kind == "tar":
        return assembly.assemble(read_shard(place, options.encoding), options)
    text, known = place.text(options.encoding), assembly.known_names(options)
    named = options.text_column or options.image_column or options.languages
    # Flickr8k's captions.txt is a table: a .txt file is one if its header names two known columns.
    if kind == "csv" or (kind is None and (named or tables.find_header(text, known, least=2))):
        return assembly.assemble(tables.read_delimited(place, text, known), options)
    dataset = Dataset()
    for number, line in enumerate(place.lines(options.encoding), 1):
        if line.strip():
            dataset.texts.add(f"{place.name}:{number}", line.strip())
    return dataset


def _read_json(place: Place, options: Options) -> Dataset:
    if sugarcrepe.split_files([place.name]):
        return sugarcrepe.read_sugarcrepe(place, options.encoding)
    text = place.text(options.encoding)
    first, _, rest = text.strip().partition("\n")
    if first.rstrip().endswith("}") and rest.lstrip().startswith("{"):  # JSON Lines are often saved as .json
        return assembly.assemble(tables.read_json_lines(place, options.encoding), options)
    document = place.parse_json(text)
    if isinstance(document, dict) and document.keys() & {"images", "annotations"}:
        return read_coco(place, document)
    records = document if isinstance(document, list) else [document]
    return assembly.assemble(tables.from_records(place, enumerate(records, 1), "entry"), options)


def _limit(dataset: Dataset, limit: int) -> None:
    """The first images with all their captions; without images, the first texts."""
    texts = dataset.texts
    if not dataset.images:
        dataset.texts = texts.take(range(min(limit, len(texts))))
        return
    dataset.images = dataset.images.take(range(min(limit, len(dataset.images))))
    kept = set(dataset.images.ids)
    dataset.texts = texts.take([position for position, id_ in enumerate(texts.owners) if id_ in kept])


def locate_images(dataset: Dataset, url: str | os.PathLike[str], folder: str | os.PathLike[str] | None) -> None:
    """Turn image names into URLs: from `folder`, else the input's own, its `images`, or COCO's `../val2017`."""
    if not (names := [name for name in dataset.images.contents if name]):
        return
    place = Place(url)
    beside = place if place.is_folder() else place.parent
    release = PurePosixPath(place.name).stem.rpartition("_")[2]
    usual = [beside.url, *map(beside.child, ("images", "Images", release)), beside.parent.child(release)]
    candidates = [Place(folder)] if folder else [Place(candidate) for candidate in usual]
    # A few first, then many: a folder may hold only some of a benchmark's photos.
    for sample in (names[:1], names[:: max(1, len(names) // _SAMPLED_IMAGES)], names[: 64 * _SAMPLED_IMAGES]):
        for base in candidates:
            if any(stamp is not None for stamp in sources.stamps([base.child(name) for name in sample])):
                dataset.images.contents = [name and base.child(name) for name in dataset.images.contents]
                return
    raise InputError(
        f"The images of {place.name} were not found: there is no {candidates[0].child(names[0])}. "
        "Name their folder with --images, or leave them out with --only texts."
    )
