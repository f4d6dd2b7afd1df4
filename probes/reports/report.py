"""What every analysis returns."""

from dataclasses import dataclass, field
from typing import Any

from ...store.reader import Store
from ...store.recipe import Recipe
from ..formats import FORMAT_VERSION

Row = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """A store as an analysis saw it."""

    store: str
    version: str
    recipe: Recipe
    rows: dict[str, int]

    @classmethod
    def of(cls, store: Store) -> Origin:
        return cls(store.url, store.version, store.recipe, {name: len(c) for name, c in store.collections.items()})


@dataclass(frozen=True)
class Chart:
    """A line for each value of the `series` columns, in a panel for each value of `panel`.

    Columns `{y}_low` and `{y}_high`, where rows have them, are drawn as a band. A row without an `x` is a level line.
    """

    title: str
    x: str
    y: str
    series: list[str]
    panel: str | None = None
    table: str = "rows"
    where: Row = field(default_factory=dict)
    levels: list[str] = field(default_factory=list)
    """Columns to draw as dotted reference lines, such as chance."""
    log: str = ""
    """The axes with a logarithmic scale: "x", "y" or "xy"."""


@dataclass(kw_only=True)
class Report:
    """`rows` and each of `tables` are lists of flat records. `findings` says in words what they show."""

    kind: str
    rows: list[Row]
    findings: list[str]
    columns: list[str]
    """The columns to show first, of the table that `shown` names."""
    shown: str = "rows"
    method: list[str]
    origins: list[Origin] = field(default_factory=list)
    settings: Row = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    """The rows used, and those left out, by cause."""
    tables: dict[str, list[Row]] = field(default_factory=dict)
    charts: list[Chart] = field(default_factory=list)
    default_head: str | None = None
    name: str = ""
    created: str = ""
    json: str | None = None
    html: str | None = None
    out_of_date: bool = False
    """Set on loading: whether the store's rows or states have changed since."""
    format_version: int = FORMAT_VERSION

    def table(self, name: str) -> list[Row]:
        return self.rows if name == "rows" else self.tables[name]
