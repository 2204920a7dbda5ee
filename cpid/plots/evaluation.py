"""Figures of evaluations: the histogram of the episode cost, and return and cost against a setting."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from cpid.core.errors import UserError
from cpid.core.files import format_directory_name, open_atomic
from cpid.plots import style
from cpid.plots.bands import compute_band
from cpid.plots.constrained_statistic import ConstrainedStatistic
from cpid.plots.fonts import apply_fallback_fonts
from cpid.plots.labels import escape_mathtext, format_key, format_settings, format_value
from cpid.plots.options import Band

_MAX_BIN_COUNT, _MAX_PANEL_COLUMNS, _MAX_TICKED_VALUES = 40, 3, 8
_BAR_DESCRIPTIONS = {
    None: "95% interval over episodes",
    Band.CI: "95% interval over seeds",
    Band.RANGE: "range of seeds",
}


class EvaluationRecord(NamedTuple):
    """One policy's results under one condition."""

    run: str
    method: str
    """The label, for Matplotlib, that the seeds of its configuration share."""
    condition: dict[str, Any]
    """The overrides by dotted key, and `steps` for one of several snapshots."""
    summary: dict[str, Any]
    episodes: pd.DataFrame

    @property
    def cost_suffixes(self) -> list[str]:
        return [column.removeprefix("cost") for column in self.episodes if column.startswith("cost")]

    @property
    def statistic(self) -> ConstrainedStatistic:
        return ConstrainedStatistic(self.summary.get("cost_measure", "mean"), self.summary.get("risk_level"))


def list_varying_keys(records: Sequence[EvaluationRecord]) -> list[str]:
    return [key for key in records[0].condition if len({repr(record.condition[key]) for record in records}) > 1]


def _format_condition(record: EvaluationRecord, keys: Sequence[str]) -> str:
    return format_settings({key: record.condition[key] for key in keys}, mathtext=True)


def _format_cost_label(label: str, suffix: str) -> str:
    return f"{label}: {suffix[1:]}" if suffix else label


def _create_panels(panel_count: int, row_inches: float, is_full_width: bool) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(panel_count / _MAX_PANEL_COLUMNS)
    figure, column_count = (
        style.create_figure(row_inches * row_count, is_full_width),
        math.ceil(panel_count / row_count),
    )
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def plot_cost_histogram(records: Sequence[EvaluationRecord]) -> style.Plot | None:
    """Return a panel for each method and cost, with an outline for each condition, or None if there is no cost.

    The episodes of a method's seeds are pooled.
    """
    keys, panels = list_varying_keys(records), defaultdict[tuple[str, str], dict[str, list[EvaluationRecord]]](dict)
    for record in records:
        for suffix in record.cost_suffixes:
            panels[record.method, suffix].setdefault(_format_condition(record, keys), []).append(record)
    if not panels:
        return None
    labels = list(dict.fromkeys(label for series in panels.values() for label in series))
    colors, tables = dict(zip(labels, style.get_colors(len(labels)), strict=True)), []
    figure, all_axes = _create_panels(len(panels), 2.1 if len(panels) <= _MAX_PANEL_COLUMNS else 1.7, len(panels) > 1)
    for axes, ((method, suffix), series) in zip(all_axes, panels.items(), strict=True):
        costs = {label: np.concatenate([each.episodes[f"cost{suffix}"] for each in series[label]]) for label in series}
        limits = {record.summary[f"cost_limit{suffix}"] for members in series.values() for record in members}
        edges = _choose_bin_edges(np.concatenate(list(costs.values())), limits)
        for label, values in costs.items():
            fractions = np.histogram(values, edges)[0] / len(values)
            axes.stairs(fractions, edges, color=colors[label], linewidth=1.0, zorder=2)
            axes.stairs(fractions, edges, color=colors[label], fill=True, alpha=0.5 / len(costs))
            columns = {"method": method, "condition": label, "cost": f"cost{suffix}"}
            tables.append(pd.DataFrame(columns | {"low": edges[:-1], "high": edges[1:], "fraction": fractions}))
        for limit in limits:
            axes.axvline(limit, **style.LIMIT_LINE_STYLE)
        axes.set(xlabel=_format_cost_label("Episode cost", suffix), ylabel="Episodes")
        axes.set_title(style.wrap_label(method, style.get_widths().page / _MAX_PANEL_COLUMNS))
        axes.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    handles = [Line2D([], [], color=color, label=label) for label, color in colors.items() if label]
    style.add_legend_below(figure, [*handles, Line2D([], [], label="limit", **style.LIMIT_LINE_STYLE)])
    return style.Plot("cost_histogram", figure, pd.concat(tables))


def _choose_bin_edges(costs: np.ndarray, limits: set[float]) -> np.ndarray:
    """Integer costs get bins of a whole number of values each. No bin spans a single limit."""
    low, high, limit = costs.min(), costs.max(), min(limits)
    if (costs % 1 == 0).all():
        low, high, anchor = low - 0.5, high + 0.5, math.floor(limit) + 0.5
        width = math.ceil((high - low) / _MAX_BIN_COUNT)
    else:
        # A cost that equals the limit is within it, so it belongs to the bin on the left.
        anchor, padding = np.nextafter(limit, np.inf), max(high - low, abs(high), limit) / 500
        low, high = low - padding, high + padding
        width = (high - low) / _MAX_BIN_COUNT
    first, last = math.floor((low - anchor) / width), math.ceil((high - anchor) / width)
    return np.unique(np.r_[low, (anchor + width * np.arange(first + 1, last)).clip(low, high), high])


def save_cost_histogram(record: EvaluationRecord, path: Path) -> None:
    with style.use_paper_style():
        if not (plot := plot_cost_histogram([record])):
            raise UserError("the env reported no cost, so there is no histogram")
        apply_fallback_fonts(plot.figure)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path) as file:
            plot.figure.savefig(file, format=path.suffix[1:] or "png")


def generate_robustness_plots(records: Sequence[EvaluationRecord]) -> Iterator[style.Plot]:
    """Yield return and cost against each setting that varies, with a curve for each method and other condition."""
    for key in (keys := list_varying_keys(records)):
        curves = defaultdict[str, dict[str, list[EvaluationRecord]]](dict)
        for record in records:
            label = ", ".join(filter(None, [record.method, _format_condition(record, [k for k in keys if k != key])]))
            curves[label].setdefault(format_value(record.condition[key]), []).append(record)
        yield _plot_against_setting(key, curves, records)


class _Panel(NamedTuple):
    summary_key: str
    label: str
    cost_suffix: str | None = None


def _list_panels(records: Sequence[EvaluationRecord]) -> list[_Panel]:
    panels = [_Panel("return", "Return")]
    for record in records:
        statistic = record.statistic
        panels += [
            _Panel(statistic.key + suffix, _format_cost_label(statistic.label, suffix), suffix)
            for suffix in record.cost_suffixes
        ]
    info_columns = [column for record in records for column in record.episodes if column.startswith("info_")]
    return list(dict.fromkeys([*panels, *(_Panel(column, escape_mathtext(column)) for column in info_columns)]))


def _plot_against_setting(
    key: str, curves: dict[str, dict[str, list[EvaluationRecord]]], records: Sequence[EvaluationRecord]
) -> style.Plot:
    values = {format_value(record.condition[key]): record.condition[key] for record in records}
    is_numeric = all(type(value) in (int, float) and math.isfinite(value) for value in values.values())
    positions = values if is_numeric else {text: index for index, text in enumerate(values)}
    seed_counts = {len(members) for points in curves.values() for members in points.values()}
    band, panels = Band.RANGE if 2 in seed_counts else Band.CI, _list_panels(records)
    rows = [
        {"curve": label, key: values[text], "x": positions[text], "metric": panel.summary_key, **estimate}
        for label, points in curves.items()
        for text, members in points.items()
        for panel in panels
        if (estimate := _estimate_point(members, panel, band))
    ]
    data, colors = pd.DataFrame(rows), dict(zip(curves, style.get_colors(len(curves)), strict=True))
    figure, all_axes = _create_panels(len(panels), 2.2, len(panels) > 1)
    for axes, panel in zip(all_axes, panels, strict=True):
        _draw_curves(axes, data[data["metric"] == panel.summary_key], colors, "-" if is_numeric else "none")
        axes.set(xlabel=format_key(key, mathtext=True), ylabel=panel.label)
        if not is_numeric:
            axes.set_xticks(list(positions.values()), list(map(escape_mathtext, positions)), rotation=20, ha="right")
        elif len(values) <= _MAX_TICKED_VALUES and _are_well_separated(list(values.values())):
            axes.set_xticks(list(values.values()))
    handles = [
        Line2D([], [], color=color, marker="o", markersize=3, label=label) for label, color in colors.items() if label
    ]
    if data["limit"].notna().any():
        handles.append(Line2D([], [], label=records[0].statistic.threshold_label, **style.LIMIT_LINE_STYLE))
    if handles:
        description = _BAR_DESCRIPTIONS[None if seed_counts == {1} else band]
        style.add_legend_below(figure, handles, f"bars: {description}")
    return style.Plot(format_directory_name(["against", key]), figure, data.drop(columns="x"))


def _are_well_separated(values: Sequence[float]) -> bool:
    gaps = np.diff(sorted(values))
    return bool(gaps.min() >= gaps.sum() / _MAX_TICKED_VALUES)


def _estimate_point(records: Sequence[EvaluationRecord], panel: _Panel, band: Band) -> dict[str, Any] | None:
    """Return the mean over seeds with its `band`, or one seed's own interval."""
    key, suffix = panel.summary_key, panel.cost_suffix
    if not (records := [record for record in records if record.summary.get(key) is not None]):
        return None
    mean, low, high = compute_band(np.array([record.summary[key] for record in records]), band)
    if len(records) == 1:
        low, high = records[0].summary[f"{key}_interval"] or (low, high)
    statistic = records[0].statistic
    is_limited = suffix is not None and key == statistic.key + suffix
    limit = statistic.get_threshold(records[0].summary, suffix or "") if is_limited else np.nan
    return {"mean": mean, "low": low, "high": high, "limit": limit, "seeds": len(records)}


def _draw_curves(axes: Axes, data: pd.DataFrame, colors: dict[str, Any], linestyle: str) -> None:
    has_one_limit = data["limit"].nunique() == 1
    if has_one_limit:
        axes.axhline(data["limit"].max(), **style.LIMIT_LINE_STYLE)
    for label, points in data.sort_values("x").groupby("curve", sort=False):
        color = colors[str(label)]
        axes.plot(points["x"], points["mean"], color=color, marker="o", markersize=3, linestyle=linestyle)
        axes.vlines(points["x"], points["low"], points["high"], color=color, linewidth=0.9)
        if not has_one_limit:
            axes.plot(points["x"], points["limit"], **style.LIMIT_LINE_STYLE | {"color": color})
