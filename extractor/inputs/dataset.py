"""What every reader gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...store.errors import InputError
from ...store.manifest import POOLINGS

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
    """Parallel lists. `contents` is texts, words' sentences, or images: first their names, then their URLs."""

    ids: list[str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    owners: list[str] = field(default_factory=list)
    """The id of a text's image, or of a word's sentence."""
    columns: dict[str, list[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)

    def add(self, id_: str, content: str, owner: str = "", **cells: Any) -> None:
        self.ids.append(id_)
        self.contents.append(content)
        self.owners.append(owner)
        for name, value in cells.items():
            self.columns.setdefault(name, []).append(value)

    def take(self, positions: Sequence[int]) -> Rows:
        def pick(values: list[Any]) -> list[Any]:
            return [values[position] for position in positions]

        columns = {name: pick(values) for name, values in self.columns.items()}
        return Rows(pick(self.ids), pick(self.contents), pick(self.owners), columns)

    def distinct(self, places: Sequence[str]) -> Rows:
        """Without repeats. `places` names each row for the error if one id has two contents."""
        first: dict[str, int] = {}
        for position, id_ in enumerate(self.ids):
            earlier = first.setdefault(id_, position)
            if (self.contents[earlier], self.owners[earlier]) != (self.contents[position], self.owners[position]):
                raise InputError(
                    f"{places[position]}: the id {id_!r} is already used, for other content, at {places[earlier]}."
                )
        return self if len(first) == len(self) else self.take(list(first.values()))


@dataclass
class Dataset:
    images: Rows = field(default_factory=Rows)
    texts: Rows = field(default_factory=Rows)
    words: Rows = field(default_factory=Rows)
    notes: list[str] = field(default_factory=list)
    limited: bool = False
    """Whether the reader has applied the limit in a unit of its own, such as a sentence with its translations."""

    @property
    def groups(self) -> dict[str, Rows]:
        return {name: rows for name in POOLINGS if (rows := getattr(self, name))}

    def without(self, *groups: str) -> Dataset:
        emptied: dict[str, Any] = {group: Rows() for group in groups}
        return replace(self, **emptied)


def join(datasets: Sequence[Dataset], names: Sequence[str]) -> Dataset:
    """The rows of several files, which `names` names, in their order."""
    whole = Dataset(notes=[note for dataset in datasets for note in dataset.notes])
    for group in POOLINGS:
        parts, rows = [getattr(dataset, group) for dataset in datasets], Rows()
        rows.columns = {name: [] for part in parts for name in part.columns}
        places: list[str] = []
        for part, name in zip(parts, names):
            rows.ids += part.ids
            rows.contents += part.contents
            rows.owners += part.owners
            places += [name] * len(part)
            for column, values in rows.columns.items():
                values += part.columns.get(column) or [None] * len(part)
        try:
            setattr(whole, group, rows.distinct(places) if len(datasets) > 1 else rows)
        except InputError as error:
            raise InputError(f"{error} --id-prefix '{{folder}}/{{file}}/' keeps the files' ids apart.") from None
    return whole
