"""Layer-by-position heat maps of a span report. They hover by CSS alone, as a report's page runs no script."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.resources import files

import jinja2

from ...extractor.transcripts import Transcript
from ...store.artefacts import Artefacts
from ..reports.page import render
from ..reports.report import Report
from ..reports.shelf import KIND, save_report
from .cells import Cells
from .limits import HELD_RANK
from .results import Spell
from .task import Trial

_BEFORE = "<h2>Results</h2>"
_SHADES = (1, HELD_RANK, 30, 100, 1000, math.inf)


@dataclass(frozen=True)
class HeatMap:
    """One trial, from its list to the token before its answer. Grids are over (layer, position)."""

    k: int
    order: int
    listed: list[str]
    layers: list[int]
    positions: list[int]
    tokens: list[str]
    tail: tuple[int, int]
    top: list[list[str]]
    ranks: dict[str, list[list[int]]]
    """Of the list's words and the controls."""

    @classmethod
    def of(cls, trial: Trial, cells: Cells, tail: range, transcript: Transcript, spell: Spell) -> HeatMap:
        tokens = [spell(transcript.tokens[position]) for position in cells.positions]
        top = [[spell(token) for token in row] for row in cells.top_ids[..., 0].tolist()]
        ranks = {word: cells.words[word].tolist() for word in trial.listed + trial.controls if word in cells.words}
        return cls(
            trial.k, trial.order, trial.listed, cells.layers, cells.positions, tokens, (tail[0], tail[-1]), top, ranks
        )

    def row(self, index: int) -> Iterator[tuple[int, str]]:
        """A layer's cells: the shade of the best list word, and the text to show on hover."""
        for at, (position, token) in enumerate(zip(self.positions, self.tokens)):
            ranks = {word: grid[index][at] for word, grid in self.ranks.items()}
            best = min((rank for word, rank in ranks.items() if word in self.listed), default=math.inf)
            listed, controls = (
                ", ".join(f"{word} {rank}" for word, rank in ranks.items() if (word in self.listed) == side)
                for side in (True, False)
            )
            where = f"Layer {self.layers[index]}, position {position} “{token}”, top “{self.top[index][at]}”"
            shade = next(shade for shade, limit in enumerate(_SHADES) if best <= limit)
            yield shade, f"{where}: {listed}" + (f". Controls: {controls}" if controls else "")


@dataclass(kw_only=True)
class SpanReport(Report):
    maps: list[HeatMap] = field(default_factory=list)


def save_with_maps(report: SpanReport, artefacts: Artefacts) -> SpanReport:
    """A saved copy of the report, whose page has the heat maps."""
    report = replace(report)
    save_report(report, artefacts)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(files(__package__).joinpath("heatmaps.html").read_text("utf-8"))
    before, heading, after = render(report).partition(_BEFORE)
    maps = template.render(trials=zip(report.rows, report.maps), shades=_SHADES[:-1])
    artefacts.save(KIND, f"{report.name}.html", (before + maps + heading + after).encode())
    return report
