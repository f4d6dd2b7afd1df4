"""Charts as SVG."""

import io
import threading
import warnings
from collections import defaultdict

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from .report import Chart, Row

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#8c564b", "#222222"]
_DASHES = ["-", "--", "-."]
_REFERENCES = [":", (0, (6, 2, 1, 2)), (0, (2, 4)), (0, (8, 3)), (0, (4, 2, 1, 2, 1, 2)), (0, (1, 5))]
_REFERENCE_COLOURS = ["#666", "#666", "#666", "#a0522d", "#6a3d9a", "#009e73"]
_PANELS_ACROSS = 4
_NAMES = {
    "r1": "R@1",
    "t2i_r1": "R@1",
    "median": "median rank",
    "n": "training images",
    "pool": "pool size",
    "chance_r1": "chance",
    "chance_median": "chance",
    "shuffled_r1": "shuffled pairs",
    "cosine_r1": "cosine's best",
    "blind": "image-blind",
    "layer0": "layer 0",
    "kl": "KL",
    "random_kl": "random, mean",
    "random_kl_max": "random, largest",
    "random_logit_shift": "random, mean",
    "random_logit_shift_max": "random, largest",
    "margin_p10": "tenth percentile",
}
_SETTINGS = threading.Lock()
"""Matplotlib's settings are global."""
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def draw(chart: Chart, rows: list[Row]) -> bytes | None:
    """None if no row has anything to draw."""
    rows = [row for row in rows if row.get(chart.y) is not None and chart.where.items() <= row.items()]
    if not (panels := list(dict.fromkeys(row.get(chart.panel or "") for row in rows if row.get(chart.x) is not None))):
        return None
    labels = list(dict.fromkeys(_label(chart, row) for row in rows))
    across, down = min(len(panels), _PANELS_ACROSS), -(-len(panels) // _PANELS_ACROSS)
    with _SETTINGS, matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, in its own fonts
        figure = Figure(figsize=(7.5 if across == 1 else 11, 3.4 if down == 1 else 2.8 * down), layout="constrained")
        grid = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
        for axes, panel in zip(grid, panels):
            shown = [row for row in rows if row.get(chart.x) is None or row.get(chart.panel or "") == panel]
            _draw_panel(axes, chart, shown, labels)
            axes.set(xlabel=_name(chart.x), title=f"{chart.panel}: {panel}" if chart.panel else "")
        for axes in grid[len(panels) :]:
            axes.remove()
        for axes in grid[::across]:
            axes.set_ylabel(_name(chart.y))
        lines = {str(line.get_label()): line for axes in grid for line in axes.get_lines()}
        figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg")
    return svg.getvalue()


def _name(column: str) -> str:
    return _NAMES.get(column, column.replace("_", " "))


def _label(chart: Chart, row: Row) -> str:
    parts = (f"layer {row[name]}" if name == "layer" else str(row[name]) for name in chart.series)
    return ", ".join(parts) or _name(chart.y)


def _draw_panel(axes: Axes, chart: Chart, rows: list[Row], labels: list[str]) -> None:
    series = defaultdict(list)
    for row in rows:
        series[_label(chart, row)].append(row)
    for label, points in series.items():
        dash, colour = divmod(labels.index(label), len(_COLOURS))
        style: Row = {"color": _COLOURS[colour], "label": label, "linestyle": _DASHES[dash % len(_DASHES)]}
        if points[0].get(chart.x) is None:
            axes.axhline(points[0][chart.y], color=style["color"], label=label, linestyle="--")
            continue
        points.sort(key=lambda row: row[chart.x])
        x = [row[chart.x] for row in points]
        axes.plot(x, [row[chart.y] for row in points], marker="o", markersize=3, **style)
        low, high = ([row.get(f"{chart.y}_{end}") for row in points] for end in ("low", "high"))
        if None not in low:
            axes.fill_between(x, low, high, color=style["color"], alpha=0.13, linewidth=0)  # type: ignore[arg-type]
    for level, dashes, ink in zip(chart.levels, _REFERENCES, _REFERENCE_COLOURS):
        values = defaultdict(list)
        for row in rows:
            if row.get(chart.x) is not None and row.get(level) is not None:
                values[row[chart.x]].append(row[level])
        x = sorted(values)
        if x:
            axes.plot(
                x, [sum(values[at]) / len(values[at]) for at in x], color=ink, linestyle=dashes, label=_name(level)
            )
    _scale(axes, chart, all(isinstance(row.get(chart.x), int | None) for row in rows))


def _scale(axes: Axes, chart: Chart, whole_numbers: bool) -> None:
    if whole_numbers:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    for name in chart.log:
        axes.set(**{f"{name}scale": "log"})
        axis = axes.xaxis if name == "x" else axes.yaxis
        low, high = axis.get_data_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
