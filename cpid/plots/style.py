"""Matplotlib settings, colors and layout helpers that all figures share."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from cpid.plots.labels import get_display_width

# The Okabe–Ito palette, which is distinguishable under the common color vision deficiencies.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
LIMIT_LINE_STYLE: dict[str, Any] = {"color": "0.25", "linestyle": (0, (4, 2)), "linewidth": 0.9}
DPI = 200

_CHARACTER_INCHES = 0.062
_TITLE_CHARACTER_INCHES = 0.09
"""Includes a character's fraction of the panel's tick labels."""
_LEGEND_HANDLE_INCHES = 0.5
_RC_PARAMS: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8,
    "figure.titlesize": 9,
    "font.size": 8,
    "mathtext.default": "regular",
    "grid.color": "0.92",
    "legend.frameon": False,
    "lines.linewidth": 1.1,
    "pdf.fonttype": 42,  # Journals reject the default Type 3 fonts.
    "savefig.dpi": DPI,
}


class FigureWidths(NamedTuple):
    """A journal's column and page widths, in inches. Font sizes do not depend on them."""

    column: float = 3.25
    page: float = 6.75


@dataclass
class Plot:
    """A figure, the stem of its file names, and the data that it shows."""

    name: str
    figure: Figure
    data: pd.DataFrame


_WIDTHS = ContextVar[FigureWidths]("widths")
get_widths = _WIDTHS.get


@contextmanager
def use_paper_style(*widths: float) -> Iterator[None]:
    """Apply the rcParams and `FigureWidths(*widths)`. Figures must be drawn and saved inside this context."""
    with mpl.rc_context(_RC_PARAMS), _WIDTHS.set(FigureWidths(*widths)):
        yield


def create_figure(height: float, full_width: bool = True) -> Figure:
    """Return a headless figure that is `height` inches high, and a page or else a column wide."""
    return Figure((get_widths().page if full_width else get_widths().column, height), layout="constrained")


def save_figure(figure: Figure, paths: Sequence[Path]) -> None:
    """Compute the layout of `figure` once, and write it to each of `paths` in the format of its extension."""
    FigureCanvasAgg(figure)  # It caches the renderer that measures text.
    figure.set_dpi(DPI)
    if layout_engine := figure.get_layout_engine():
        layout_engine.execute(figure)
    # `savefig` draws twice if there is any engine, including the placeholder that "none" installs.
    with mpl.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
    for path in paths:
        figure.savefig(path)


@contextmanager
def freeze_data_limits(axes: Axes) -> Iterator[None]:
    """Exclude the artists drawn in this context from autoscaling. Intervals over few seeds can be very wide."""
    limits = axes.dataLim.frozen()
    yield
    axes.dataLim.set(limits)


def get_colors(color_count: int) -> list[Any]:
    """Return `color_count` colors: from the palette, or from viridis if the palette has too few."""
    if color_count <= len(COLORS):
        return list(COLORS[:color_count])
    return [mpl.colormaps["viridis"](0.9 * index / (color_count - 1)) for index in range(color_count)]


def _estimate_inches(label: str) -> float:
    return _CHARACTER_INCHES * get_display_width(re.sub(r"\\\w+|[$_{}]", "", label))


def wrap_label(label: str, inches: float) -> str:
    """Break `label` after commas, so that its lines are at most about `inches` wide."""
    first_entry, *entries = label.split(", ")
    lines = [first_entry]
    for entry in entries:
        if _estimate_inches(f"{lines[-1]}, {entry}") > inches:
            lines[-1:] = [f"{lines[-1]},", entry]
        else:
            lines[-1] += f", {entry}"
    return "\n".join(lines)


def wrap_title(title: str, inches: float) -> str:
    """Break the title of a panel that is `inches` wide, before a capital letter or a space where possible."""
    length = int(inches / _TITLE_CHARACTER_INCHES * len(title) / get_display_width(title))
    return "\n".join(map(str.strip, re.findall(rf".{{1,{length}}}(?=[A-Z ]|$)|.{{{length}}}", title)))


def add_legend_below(figure: Figure, handles: Sequence[Any], title: str | None = None) -> None:
    """Add a legend of `handles` below the axes, and increase the figure's height by that of the legend."""
    labels = [wrap_label(handle.get_label(), figure.get_figwidth() - _LEGEND_HANDLE_INCHES) for handle in handles]
    lines = [line for label in labels for line in label.split("\n")]
    entry_inches = _LEGEND_HANDLE_INCHES + max(map(_estimate_inches, lines))
    column_count = min(max(int(figure.get_figwidth() / entry_inches), 1), len(handles))
    row_count = math.ceil(len(handles) / column_count)
    title_lines = (title or "").splitlines()
    figure.set_figheight(
        figure.get_figheight() + 0.17 * (row_count + len(lines) - len(labels) + len(title_lines)) + 0.1
    )
    figure.legend(
        handles,
        labels,
        loc="outside lower center",
        ncols=math.ceil(len(handles) / row_count),
        columnspacing=1.2,
        title=title or None,
        title_fontsize=7,
    ).get_title().set_multialignment("center")
