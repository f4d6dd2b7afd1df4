"""A table's columns to image and text rows."""

from collections.abc import Iterator, Sequence
from typing import Any

from ...store.columns import as_text
from ...store.errors import InputError
from .dataset import Dataset, Options, Rows
from .tables import Columns

IDS = ("id",)
IMAGES = ("image", "file_name", "path", "filename", "image_path", "filepath", "image_name", "image_url")
TEXTS = ("text", "caption", "captions", "sentence")


def known_names(options: Options) -> list[str]:
    named = [options.id_column, options.image_column, options.text_column, *options.languages]
    return [name for name in named if name] + [*IDS, *IMAGES, *TEXTS]


def _column(table: Columns, named: str | None, usual: Sequence[str]) -> str | None:
    found = table.find([named] if named else usual)
    if named and found is None:
        raise InputError(f"{table.name} has no column {named!r}; it has {', '.join(table.values)}.")
    return found


def _strings(table: Columns, column: str | None, *, required: bool = False) -> list[str]:
    if column is None:
        return []
    strings = []
    for line, value in zip(table.lines, table.values[column]):
        if isinstance(value, list | dict):
            raise InputError(f"{table.name}, line {line}: {column!r} must be a single value.")
        strings.append(as_text(value).strip())
        if required and not strings[-1]:
            raise InputError(f"{table.name}, line {line}: {column!r} is empty.")
    return strings


def assemble(table: Columns, options: Options) -> Dataset:
    """Texts keep all further columns; images keep those that never vary within one image."""
    if not table.lines:
        return Dataset()
    id_ = _column(table, options.id_column, IDS)
    if options.languages:
        return _translations(table, options, id_)
    named = {options.id_column, options.image_column, options.text_column}
    image = _column(table, options.image_column, [name for name in IMAGES if name not in named])
    text = _column(table, options.text_column, [name for name in TEXTS if name not in named])
    if image is None and text is None:
        raise InputError(
            f"{table.name} has no image or text column among {', '.join(table.values)}. "
            "Name one with --image-column or --text-column, or a column per language with --languages."
        )
    own_image_id = table.find(["image_id"]) if image != table.find(["image_id"]) else None
    others = {name: table.typed(name) for name in table.values if name not in (id_, image, text, own_image_id)}
    ids, names = _strings(table, id_, required=True), _strings(table, image)
    places = _Places(table)
    # An id column is the images' if it tells them apart exactly, and the texts' unless it repeats with its image.
    links = {(id_, name) for id_, name in zip(ids, names) if name}
    ids_name_images = bool(ids and names) and (not text or all(len({*side}) == len(links) for side in zip(*links)))
    image_ids = _strings(table, own_image_id) or (ids if ids_name_images else names)
    dataset = Dataset()
    if image:
        image_ids = [(id_ or name) if name or not text else "" for id_, name in zip(image_ids, names)]
        if not text:
            image_ids = [id_ or f"{table.name}:{line}" for id_, line in zip(image_ids, table.lines)]
        present = [position for position, id_ in enumerate(image_ids) if id_]
        every = Rows(image_ids, names, [""] * len(names), _constant(others, image_ids) if text else others)
        dataset.images = every.take(present).distinct(_Places(table, present))
        if without := len(names) - len(present):
            dataset.notes.append(f"{without} rows of {table.name} name no image, so their texts have no pair.")
    if text:
        if not ids or (ids_name_images and len({*ids}) < len(ids)):
            ids = [f"{table.name}:{line}" for line in table.lines]
        dataset.texts = _texts(table, text, Rows(ids, [], image_ids or [""] * len(ids), others), places)
    return dataset


class _Places(Sequence[str]):
    """Names rows for an error, without making a string for each."""

    def __init__(self, table: Columns, positions: Sequence[int] | None = None) -> None:
        self.table, self.positions = table, range(len(table.lines)) if positions is None else positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        return f"{self.table.name}, line {self.table.lines[self.positions[index]]}"


def _constant(columns: dict[str, list[Any]], image_ids: list[str]) -> dict[str, list[Any]]:
    def constant(values: list[Any]) -> bool:
        first: dict[str, Any] = {}
        pairs = ((first.setdefault(id_, value), value) for id_, value in zip(image_ids, values) if id_)
        return all(one == other or one != one for one, other in pairs)

    return {name: values for name, values in columns.items() if constant(values)}


def _texts(table: Columns, column: str, rows: Rows, places: _Places) -> Rows:
    """A cell may list several captions; each gets its place in the list after a #."""
    cells = table.values[column]
    if not any(isinstance(cell, list) for cell in cells):
        rows.contents = _strings(table, column)
        return rows.distinct(places)

    def captions() -> Iterator[tuple[int, str, Any]]:
        for position, cell in enumerate(cells):
            for number, caption in enumerate((cell or [None]) if isinstance(cell, list) else [cell]):
                yield position, f"{rows.ids[position]}#{number}", caption

    positions, ids, texts = map(list, zip(*captions()))
    rows.contents = rows.ids
    rows = rows.take(positions)
    flat = Columns(table.name, {column: texts}, [table.lines[position] for position in positions])
    rows.ids, rows.contents = ids, _strings(flat, column)
    return rows.distinct(_Places(flat))


def _translations(table: Columns, options: Options, id_: str | None) -> Dataset:
    columns = {language: _column(table, language, ()) for language in options.languages}
    texts = {language: _strings(table, column) for language, column in columns.items()}
    pairs = _strings(table, id_, required=True) or [f"{table.name}:{line}" for line in table.lines]
    others = {name: table.typed(name) for name in table.values if name not in (id_, *columns.values())}
    rows, positions = Rows(), []
    for position, pair in enumerate(pairs[: options.limit]):
        for language in [language for language in texts if texts[language][position]]:
            rows.add(f"{pair}:{language}", texts[language][position], language=language, pair=pair)
            positions.append(position)
    for name, values in others.items():
        rows.columns[f"input_{name}" if name in rows.columns else name] = [values[position] for position in positions]
    return Dataset(texts=rows.distinct(_Places(table, positions)), limited=True)
