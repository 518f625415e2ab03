"""Charts as PDF and PNG files, drawn without pyplot so that a notebook's state is left alone."""

import io
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from grpo_jax import terminal
from grpo_jax.records import files
from grpo_jax.study.charts import AXES, Chart, style

FORMATS = ("png", "pdf")
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels are users' text
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.grid.axis": "y",
    "axes.xmargin": 0.02,
    "grid.color": "#e8e8e8",
    "xtick.color": "#888888",
    "ytick.color": "#888888",
    "xtick.labelcolor": "#333333",
    "ytick.labelcolor": "#333333",
    "legend.frameon": False,
}
# In inches. A fixed layout takes half the time of Matplotlib's constrained one.
_PANEL, _LEFT, _RIGHT, _ABOVE, _BELOW, _LEGEND_ROW = (3.9, 3.0), 0.65, 0.2, 0.35, 0.55, 0.2
_LETTER = 0.075


def write_figure(stem: Path, charts: list[Chart], labels: list[str], axis: str) -> None:
    """Writes the charts as panels of one figure, above a legend of the variants' labels."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure = draw(charts, labels, axis)
        for suffix in FORMATS:
            content = io.BytesIO()
            undated = {"CreationDate": None} if suffix == "pdf" else None
            figure.savefig(content, format=suffix, dpi=150, metadata=undated)
            files.write_whole(stem.with_suffix(f".{suffix}"), content.getvalue())


def draw(charts: list[Chart], labels: list[str], axis: str) -> Figure:
    columns = 2 if len(charts) == 4 else min(len(charts), 3)
    rows = -(-len(charts) // columns)
    shown = sorted({series.variant for chart in charts for series in chart.series})
    names = [_plain(labels[variant], 80) for variant in shown]
    entry = 0.65 + _LETTER * max(map(len, names))
    width = max(columns * _PANEL[0], entry)
    across = min(len(names), int(width // entry))
    banded = any(np.isfinite(series.error).any() for chart in charts for series in chart.series)
    legend = 0.1 + _LEGEND_ROW * (-(-len(names) // across) + banded)
    height, pitch = rows * _PANEL[1] + legend, width / columns

    figure = Figure(figsize=(width, height))
    for index, chart in enumerate(charts):
        row, column = divmod(index, columns)
        left, bottom = column * pitch + _LEFT, height - (row + 1) * _PANEL[1] + _BELOW
        size = (pitch - _LEFT - _RIGHT) / width, (_PANEL[1] - _ABOVE - _BELOW) / height
        _panel(figure.add_axes((left / width, bottom / height, *size)), chart, axis)
    handles = [Line2D([], [], **_line(variant)) for variant in shown]
    anchor = (0.5, banded * _LEGEND_ROW / height)
    figure.legend(handles, names, loc="lower center", bbox_to_anchor=anchor, ncols=across)
    if banded:
        note = "Means over seeds, ± one standard error"
        figure.text(0.5, 0.1 / height, note, ha="center", color="#666666", fontsize=8)
    return figure


def _panel(axes: Axes, chart: Chart, axis: str) -> None:
    for series in chart.series:
        x, line = series.x["x" if chart.axis else axis], _line(series.variant)
        low, high = series.mean - series.error, series.mean + series.error
        axes.fill_between(x, low, high, color=line["color"], alpha=0.13, linewidth=0)
        axes.plot(x, series.mean, marker="o" if len(x) <= 12 else "", markersize=3.5, **line)
    axes.set_title(_plain(chart.title, 45))
    axes.set_xlabel(chart.axis or AXES[axis][1])
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:.4g}")
    if chart.axis:
        axes.set_xticks(range(len(chart.ticks)), chart.ticks, fontsize=8)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=axis != "time"))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "rollouts" else "{x:g}")


def _line(variant: int) -> dict[str, Any]:
    colour, dashes = style(variant)
    return {"color": colour, "linestyle": (0, dashes) if dashes else "-", "linewidth": 1.6}


def _plain(text: str, most: int) -> str:
    text = " ".join(terminal.inert(text).split())
    return text if len(text) <= most else text[: most - 1] + "…"
