"""A report as one HTML file that loads nothing."""

from base64 import b64encode
from importlib.resources import files
from typing import Any

import jinja2

from ...store.layout import LAYER_NOTE
from .plots import draw
from .report import Report, Row


def render(report: Report) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"cell": _cell, "columns": _columns}
    images = [(chart.title, draw(chart, report.table(chart.table))) for chart in report.charts]
    plots = [(title, b64encode(svg).decode()) for title, svg in images if svg]
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(report=report, plots=plots, layer_note=LAYER_NOTE)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}"
    return ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))
