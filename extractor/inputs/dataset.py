"""What every reader gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...store.errors import InputError

MAX_COLUMNS = 512


@dataclass(frozen=True)
class Options:
    """How to read an input. Everything left out is found from the file."""

    format: str | None = None
    images: str | None = None
    only: str | None = None
    id_column: str | None = None
    image_column: str | None = None
    text_column: str | None = None
    languages: Sequence[str] = ()
    id_prefix: str = ""
    encoding: str = "utf-8-sig"
    limit: int | None = None


@dataclass
class Rows:
    """Parallel lists. `contents` is texts, or images: a reader gives their names, and `locate_images` their URLs."""

    ids: list[str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    image_ids: list[str] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, id_: str, content: str, image_id: str = "", **cells: Any) -> None:
        self.ids.append(id_)
        self.contents.append(content)
        self.image_ids.append(image_id)
        for name, value in cells.items():
            self.columns.setdefault(name, []).append(value)

    def take(self, positions: Sequence[int]) -> "Rows":
        def pick(values: list[Any]) -> list[Any]:
            return [values[position] for position in positions]

        columns = {name: pick(values) for name, values in self.columns.items()}
        return Rows(pick(self.ids), pick(self.contents), pick(self.image_ids), columns)

    def distinct(self, places: Sequence[str]) -> "Rows":
        """Without repeats. `places` names each row for the error if one id has two contents."""
        first: dict[str, int] = {}
        for position, id_ in enumerate(self.ids):
            earlier = first.setdefault(id_, position)
            if (self.contents[earlier], self.image_ids[earlier]) != (self.contents[position], self.image_ids[position]):
                raise InputError(
                    f"{places[position]}: the id {id_!r} is already used, for other content, at {places[earlier]}."
                )
        return self if len(first) == len(self) else self.take(list(first.values()))


@dataclass
class Dataset:
    images: Rows = field(default_factory=Rows)
    texts: Rows = field(default_factory=Rows)
    notes: list[str] = field(default_factory=list)
    limited: bool = False
    """Whether the reader has applied the limit in a unit of its own, such as a sentence with its translations."""

    @property
    def groups(self) -> dict[str, Rows]:
        return {name: rows for name, rows in (("images", self.images), ("texts", self.texts)) if rows}

    def without(self, group: str) -> "Dataset":
        return replace(self, images=Rows()) if group == "images" else replace(self, texts=Rows())
