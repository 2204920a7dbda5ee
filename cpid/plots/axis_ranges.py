"""Sets the scale and the range of each named axis of a finished figure, and marks the data that falls outside it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle

from cpid.plots.options import AxisRange, PlotOptions

_X, _Y = 0, 1
_TRAINING_AXES = ("steps", "iteration")
_TRANSIENT_FRACTION = 0.1
"""The start of a training curve that does not count toward its typical range."""
_TYPICAL_QUANTILES = (0.01, 0.99)
_MAX_SPAN_RATIO = 8
"""A default range that is more than this many times the typical range is clipped."""
_MAX_SYMLOG_DECADES = 3
# An arrow whose tip is on the edge. Triangles are taken: they identify limits and gains.
_ARROW = MarkerStyle([(0, 0), (-3, -4), (-0.7, -4), (-0.7, -9), (0.7, -9), (0.7, -4), (3, -4), (0, 0)])
_ARROW_DEGREES = {(_X, 0): 90, (_X, 1): -90, (_Y, 0): 180, (_Y, 1): 0}
"""By the axis and its end."""


class _LinePoints(NamedTuple):
    line: Line2D
    points: np.ndarray
    """Finite (x, y) rows."""


def name_axes(axes: Axes, x: str | None, y: str | None) -> None:
    """Record the metric that each axis of `axes` shows, which is its name in `PlotOptions`."""
    axes.xaxis.set_gid(x)
    axes.yaxis.set_gid(y)


def list_axis_names(figure: Figure) -> list[str]:
    """Return the names that `name_axes` has given in `figure`, with repeats."""
    return [name for axes in figure.axes for dimension in (_X, _Y) if (name := _get_name(axes, dimension))]


def apply_axis_options(figure: Figure, options: PlotOptions) -> None:
    """Apply `options` to the named axes of `figure`. Call this once, after all its data has been drawn."""
    panels = [axes for axes in figure.axes if _get_name(axes, _X) or _get_name(axes, _Y)]
    lines = {axes: _list_data_lines(axes) for axes in panels}
    for dimension in (_X, _Y):
        configured_panels: set[Axes] = set()
        for axes in panels:
            if (name := _get_name(axes, dimension)) and axes not in configured_panels:
                sharing = (axes.get_shared_x_axes(), axes.get_shared_y_axes())[dimension]
                configured_panels.update(siblings := sharing.get_siblings(axes))
                shared_lines = [line for sibling in siblings for line in lines.get(sibling, ())]
                _configure_axis(axes, dimension, name, shared_lines, options)
    for axes in panels:
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # The marks must not trigger autoscaling.
    for axes in panels:
        _mark_clipped_data(axes, lines[axes])


def _get_name(axes: Axes, dimension: int) -> str | None:
    return (axes.xaxis, axes.yaxis)[dimension].get_gid()


def _list_data_lines(axes: Axes) -> list[_LinePoints]:
    """Omit the lines of `axhline` and `axvline`, which are not in data coordinates."""
    arrays = {line: np.asarray(line.get_xydata()) for line in axes.lines if line.get_transform() == axes.transData}
    lines = [_LinePoints(line, points[np.isfinite(points).all(axis=1)]) for line, points in arrays.items()]
    return [line for line in lines if len(line.points)]


def _configure_axis(axes: Axes, dimension: int, name: str, lines: Sequence[_LinePoints], options: PlotOptions) -> None:
    if not lines:
        return
    letter, requested_range = "xy"[dimension], options.axis_ranges.get(name)
    is_log = name in options.log_axes or (axes.get_xscale(), axes.get_yscale())[dimension] == "log"
    if requested_range or name in options.log_axes:
        if is_log:
            ends = [end for end in requested_range or () if end is not None]
            _set_log_scale(axes, dimension, np.concatenate([ends, *(points[:, dimension] for _, points in lines)]))
        axes.autoscale(axis="x" if dimension == _X else "y")
        limits = (axes.get_xlim(), axes.get_ylim())[dimension]
        axes.set(**{f"{letter}lim": _resolve_range(requested_range or (None, None), limits)})
    elif dimension == _Y and not is_log and _is_clipped_by_default(axes, name):
        axes.set_ylim(_clip_outliers(lines, axes.get_xlim(), axes.get_ylim()))


def _is_clipped_by_default(axes: Axes, name: str) -> bool:
    """λ and its terms are not: they often decay to 0, so that their transient is all there is to see."""
    return _get_name(axes, _X) in _TRAINING_AXES and name.startswith(("return", "cost", "info_"))


def _set_log_scale(axes: Axes, dimension: int, values: np.ndarray) -> None:
    """Use a symmetric log scale if any of `values` is not positive, since a log scale would drop it."""
    set_scale = (axes.set_xscale, axes.set_yscale)[dimension]
    if values.min() > 0:
        set_scale("log")
    elif len(magnitudes := np.abs(values[values != 0])):
        threshold = max(magnitudes.min(), magnitudes.max() / 10**_MAX_SYMLOG_DECADES)
        set_scale("symlog", linthresh=10 ** math.floor(math.log10(threshold)), subs=range(2, 10))


def _resolve_range(requested_range: AxisRange, limits: tuple[float, float]) -> tuple[float, float]:
    low, high = (limit if end is None else end for end, limit in zip(requested_range, limits, strict=True))
    if low < high:
        return low, high
    # All the data is beyond the one requested end, and the axis must not be inverted.
    return (low, low + (abs(low) or 1)) if requested_range[1] is None else (high - (abs(high) / 2 or 1), high)


def _clip_outliers(
    lines: Sequence[_LinePoints], x_limits: tuple[float, float], y_limits: tuple[float, float]
) -> tuple[float, float]:
    """Return `y_limits`, without the ends that only transients and rare spikes reach if those flatten the rest.

    The typical range includes 0, so an ordinary learning curve that rises from there is never clipped.
    """
    typical_values = [0.0]
    for line, points in lines:
        x, y = points[(x_limits[0] <= points[:, _X]) & (points[:, _X] <= x_limits[1])].T
        if len(x):
            # A dotted line is an unfinished run, whose transient is as long as that of the others.
            final_x = x_limits[1] if line.get_linestyle() == ":" else x[-1]
            if len(settled := y[x > _TRANSIENT_FRACTION * final_x]):
                typical_values += [*np.quantile(settled, _TYPICAL_QUANTILES, method="nearest"), y[-1]]
    low, high = min(typical_values), max(typical_values)
    if not 0 < _MAX_SPAN_RATIO * (span := high - low) < y_limits[1] - y_limits[0]:
        return y_limits
    values = np.concatenate([points[:, _Y] for _, points in lines])
    low, high = max(values.min(), low - span), min(values.max(), high + span)
    margin = 0.05 * (high - low)
    return max(y_limits[0], low - margin), min(y_limits[1], high + margin)


def _mark_clipped_data(axes: Axes, lines: Sequence[_LinePoints]) -> None:
    """Draw an arrow on the edge where each line is furthest outside the view, and print the most extreme value."""
    view = np.array([axes.get_xlim(), axes.get_ylim()])
    for (dimension, side), degrees in _ARROW_DEGREES.items():
        sign, extremes = 2 * side - 1, []
        for line, points in lines:
            if dimension == _Y:  # The other points are marked on the left or right edge.
                points = points[(view[_X, 0] <= points[:, _X]) & (points[:, _X] <= view[_X, 1])]
            if len(outside := points[sign * points[:, dimension] > sign * view[dimension, side]]):
                extremes.append((outside[np.argmax(sign * outside[:, dimension])], line))
        extremes.sort(key=lambda extreme: -sign * extreme[0][dimension])
        # Every curve continues past a shortened time axis, so one mark in the corner covers less of them.
        is_time_axis = dimension == _X and _get_name(axes, _X) in _TRAINING_AXES
        for index, (point, line) in enumerate(extremes[:1] if is_time_axis else extremes):
            position = point.clip(view[:, 0], view[:, 1])
            if is_time_axis:
                position[_Y] = view[_Y, 0]
            if index == 0:
                text = f"{('min', 'max')[side]} {_format_number(point[dimension])}"
                _annotate_edge(axes, text, (position[_X], position[_Y]))
            if index == 0 or line.get_visible():
                marker_style: dict[str, Any] = {"color": line.get_color(), "markersize": 15, "zorder": 5}
                marker_style |= {
                    "marker": _ARROW.rotated(deg=degrees),
                    "markeredgecolor": "white",
                    "markeredgewidth": 0.3,
                }
                axes.plot(*position, clip_on=False, in_layout=False, **marker_style)


def _annotate_edge(axes: Axes, text: str, position: tuple[float, float]) -> None:
    """Print `text` beside `position`, on the side that faces the center of `axes`."""
    is_right, is_top = (axes.transScale + axes.transLimits).transform(position) > 0.5
    axes.annotate(
        text,
        position,
        xytext=(-9 if is_right else 9, -2 if is_top else 3),
        textcoords="offset points",
        horizontalalignment="right" if is_right else "left",
        verticalalignment="top" if is_top else "bottom",
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.8},
        fontsize=6,
        zorder=4,
        annotation_clip=False,
        in_layout=False,
    )


def _format_number(value: float) -> str:
    return (f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.3g}").replace("-", "−")
