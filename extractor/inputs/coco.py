"""COCO captions JSON."""

from typing import Any

from ...store.columns import as_text
from ...store.errors import InputError
from .dataset import Dataset, Rows
from .files import Place
from .tables import from_records


def _section(place: Place, document: dict[str, Any], name: str, content: str, *keys: str) -> Rows:
    """The section's records, sorted by `keys`, the last of which is their id."""
    records = document.get(name, [])
    if not isinstance(records, list):
        raise InputError(f"{place.name}: {name!r} must be a list.")
    table = from_records(place, enumerate(records, 1), f"{name} entry")
    places = [f"{place.name}, {name} entry {number}" for number in table.lines]
    for where, record in zip(places, records):
        for key in (content, *keys):
            if key not in record or (key != content and not isinstance(record[key], str | int | float)):
                raise InputError(f"{where}: {key!r} is missing, so this is not a COCO captions file.")
    ids, contents, image_ids = (
        [as_text(record.get(key)).strip() for record in records] for key in ("id", content, "image_id")
    )
    columns = {column: values for column, values in table.values.items() if column not in (*keys, "caption")}
    rows = Rows(ids, contents, image_ids, columns).distinct(places)

    def order(position: int) -> list[tuple[bool, int, str]]:
        parts = (rows.owners[position], rows.ids[position])
        return [(not part.isdecimal(), len(part) if part.isdecimal() else 0, part) for part in parts]

    return rows.take(sorted(range(len(rows)), key=order))


def read_coco(place: Place, document: dict[str, Any]) -> Dataset:
    """Ordered by image id, then annotation id."""
    images = _section(place, document, "images", "file_name", "id")
    texts = _section(place, document, "annotations", "caption", "image_id", "id")
    dataset, known = Dataset(images, texts), set(images.ids)
    if images and (orphans := sum(image_id not in known for image_id in texts.owners)):
        dataset.notes.append(f"{orphans} captions in {place.name} belong to images that it does not list.")
    return dataset
