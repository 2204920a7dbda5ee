"""Training curves: the mean over seeds with its band for each configuration, in a grid of panels."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from cpid.core.status import RunStatus
from cpid.plots import style
from cpid.plots.axis_ranges import name_axes
from cpid.plots.bands import compute_band, describe_band, resolve_band
from cpid.plots.grouping import SeedGroup, format_excluded_runs, get_sort_key
from cpid.plots.labels import format_settings
from cpid.plots.loading import Run
from cpid.plots.options import Band, PlotOptions

_MAX_LEGEND_ENTRIES = 16
_MAX_COLUMNS = 4
_FACET_KEYS = ("cost_limit", "algo.balance", "kp")

type Curve = dict[str, Any]
"""Columns of a figure's CSV: `line`, the x metric, `value`, `seeds` and, for a mean, `low`, `high` and `band`."""


@dataclass(frozen=True)
class Panel:
    """A row of a grid of curves."""

    metric: str
    y_label: str
    log_scale: bool = False
    geometric_mean: bool = False


def format_seed_counts(groups: Sequence[SeedGroup]) -> str:
    """Return a note such as "n = 3" or "n = 2–3; 1 failed". n counts a group's finished runs, times `algo.runs`."""
    counts = sorted({len(group.finished_runs) * group.config.get("algo.runs", 1) for group in groups})
    count_range = f"n = {counts[0]}" + f"–{counts[-1]}" * (len(counts) > 1)
    return "; ".join(filter(None, [count_range, format_excluded_runs(groups, with_missing=False)]))


def _get_series(run: Run, x_metric: str, metric: str, smoothing_window: int) -> tuple[np.ndarray, np.ndarray]:
    # A run has no estimate until its first episodes end.
    values = run.metrics[metric].to_numpy(float)
    start_index = np.isnan(values).argmin() if len(values) else 0
    values = values[start_index:]
    if smoothing_window > 1:
        values = pd.Series(values).rolling(smoothing_window, center=True, min_periods=1).mean().to_numpy()
    return run.metrics[x_metric].to_numpy()[start_index:], values


def aggregate_curves(
    group: SeedGroup, x_metric: str, metric: str, smoothing_window: int, band: Band, geometric_mean: bool = False
) -> list[Curve]:
    """Return the curves of `metric` against `x_metric`, each run averaged over `smoothing_window` rows.

    The first is the mean of the finished runs over their common range. Unfinished runs, and the parts of finished runs
    beyond that range, follow individually.
    """
    series = {run: _get_series(run, x_metric, metric, smoothing_window) for run in group.runs if metric in run.metrics}
    series = {run: (x, y) for run, (x, y) in series.items() if not np.isnan(y).all()}
    finished_series = [series[run] for run in group.finished_runs if run in series]
    curves, x_max = [], -np.inf
    if finished_series:
        x_min, x_max = max(x[0] for x, _ in finished_series), min(x[-1] for x, _ in finished_series)
        grid = max((x[(x >= x_min) & (x <= x_max)] for x, _ in finished_series), key=len)
        samples = np.array([y if np.array_equal(x, grid) else np.interp(grid, x, y) for x, y in finished_series])
        seed_count = len(samples)
        geometric_mean &= seed_count > 1
        samples = np.log(np.maximum(samples, 1e-300)) if geometric_mean else samples
        estimate = compute_band(samples, band)
        # A job with `algo.runs` logs the interval of its own mean.
        logged_half_width = group.finished_runs[0].metrics.get(f"{metric}_ci95")
        if seed_count == 1 and band == Band.CI and logged_half_width is not None:
            estimate[1:] = estimate[0] + np.outer([-1, 1], logged_half_width.to_numpy(float)[-len(grid) :])
        value, low, high = np.exp(estimate.clip(max=700)) if geometric_mean else estimate
        columns = {"value": value, "low": low, "high": high, "seeds": seed_count, "band": band.value}
        curves.append({"line": "mean", x_metric: grid} | columns)
    for run, (x, y) in series.items():
        if run.status != RunStatus.FINISHED or x[-1] > x_max:
            mask = x >= (x_max if run.status == RunStatus.FINISHED else -np.inf)
            name = f"seed {run.config['seed']} ({run.status})"
            curves.append({"line": name, x_metric: x[mask], "value": y[mask], "seeds": 1})
    return curves


def draw_curves(axes: Axes, curves: Sequence[Curve], x_metric: str, color: Any, log_scale: bool = False) -> None:
    """Draw the result of `aggregate_curves`: the mean solid with its band, and individual runs dotted."""
    for curve in curves:
        x, y = curve[x_metric], np.where(curve["value"] > 0, curve["value"], np.nan) if log_scale else curve["value"]
        if curve["line"] != "mean":
            marker = "" if curve["line"].endswith("(finished)") else "x"
            axes.plot(x, y, color=color, linewidth=0.7, linestyle=":", marker=marker, markevery=[-1], markersize=4)
            continue
        axes.plot(x, y, color=color, marker="." if len(x) < 20 else "")
        if np.isfinite(curve["low"]).any():
            axes.set_ymargin(0.12)
            with style.freeze_data_limits(axes):
                axes.fill_between(x, curve["low"], curve["high"], color=color, alpha=0.15, linewidth=0)
            if curve["band"] == Band.RANGE:  # Its edges are data, which the axis must include or mark as clipped.
                axes.plot(x, np.transpose([curve["low"], curve["high"]]), color=color, visible=False)


def draw_error_bars(axes: Axes, points: pd.DataFrame, x: str, y: str, color: Any, band: Band) -> None:
    """Draw a bar from `KEY_low` to `KEY_high` through each of `points`, for those of `x` and `y` that have them."""
    bar_style: dict[str, Any] = {"color": color, "linewidth": 0.6, "alpha": 0.6}
    with style.freeze_data_limits(axes) if band == Band.CI and (points["seeds"] > 1).any() else nullcontext():
        if f"{x}_low" in points:
            axes.hlines(points[y], points[f"{x}_low"], points[f"{x}_high"], **bar_style)
        axes.vlines(points[x], points[f"{y}_low"], points[f"{y}_high"], **bar_style)


def format_x_axis(axes: Axes, x_metric: str, tick_count: int = 4) -> None:
    """Label the x axis with `x_metric`, and give it at most `tick_count` intervals between integer ticks."""
    axes.set_xlabel(x_metric.capitalize())
    axes.xaxis.set_major_locator(MaxNLocator(tick_count, integer=True, steps=[1, 2, 2.5, 5, 10]))
    if x_metric == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _split_into_facets(groups: Sequence[SeedGroup]) -> tuple[str | None, list[list[SeedGroup]]]:
    """Return a setting with a few values that each have several groups, and the groups for each value."""
    for key in _FACET_KEYS:
        facets = defaultdict[Any, list[SeedGroup]](list)
        for group in groups:
            facets[group.values.get(key)].append(group)
        if None not in facets and 1 < len(facets) <= _MAX_COLUMNS and min(map(len, facets.values())) > 1:
            return key, [facets[value] for value in sorted(facets, key=get_sort_key)]
    return None, [list(groups)]


def add_legend(
    figure: Figure,
    groups_by_label: dict[str, list[SeedGroup]],
    colors: dict[str, Any],
    extra_handles: Sequence[Line2D] = (),
    band_note: str = "",
) -> None:
    """Show each label's color and seed counts in a legend, or in a colorbar if there are too many labels."""
    labels = list(groups_by_label)
    notes = {label: format_seed_counts(groups) for label, groups in groups_by_label.items()}
    is_uniform = len(set(notes.values())) == 1
    title = notes[labels[0]] + " for each" * (len(labels) > 1) if is_uniform else None
    handles = [
        Line2D([], [], color=colors[label], label=label if is_uniform else f"{label} ({notes[label]})")
        for label in labels
    ]
    if len(labels) > _MAX_LEGEND_ENTRIES:
        mappable = mpl.cm.ScalarMappable(
            mpl.colors.Normalize(-0.5, len(labels) - 0.5), mpl.colors.ListedColormap(list(colors.values()))
        )
        ticks = np.linspace(0, len(labels) - 1, 6).round().astype(int).tolist()
        figure.set_figwidth(style.get_widths().page)
        colorbar = figure.colorbar(mappable, ax=figure.axes, aspect=40)
        colorbar.set_ticks(ticks, labels=[labels[tick] for tick in ticks], size=6)
        note = format_seed_counts([group for groups in groups_by_label.values() for group in groups])
        title, handles = None, [Line2D([], [], color="0.4", label=f"{len(labels)} settings ({note})")]
    if any(line.get_linestyle() == ":" for axes in figure.axes for line in axes.lines):
        handles.append(Line2D([], [], color="0.4", linewidth=0.7, linestyle=":", label="one run, not in a mean"))
    separator = "; " if figure.get_figwidth() > style.get_widths().column else "\n"
    style.add_legend_below(figure, [*handles, *extra_handles], separator.join(filter(None, [title, band_note])))


def assign_colors(
    groups: Sequence[SeedGroup], omitted_keys: Sequence[str] = ()
) -> tuple[dict[str, list[SeedGroup]], dict[str, Any]]:
    """Return the groups that share each label once `omitted_keys` are removed, and each label's color."""
    groups_by_label: dict[str, list[SeedGroup]] = {}
    for group in groups:
        groups_by_label.setdefault(group.format_label(omitted_keys, mathtext=True), []).append(group)
    return groups_by_label, dict(zip(groups_by_label, style.get_colors(len(groups_by_label)), strict=True))


def plot_curve_grid(
    name: str,
    groups: Sequence[SeedGroup],
    x_metric: str,
    panels: Sequence[Panel],
    options: PlotOptions,
    use_facets: bool = True,
) -> style.Plot:
    """Plot each of `panels` against `x_metric`. With `use_facets`, the values of one setting may get a column each."""
    facet_key, facets = _split_into_facets(groups) if use_facets else (None, [list(groups)])
    omitted_keys = [facet_key] if facet_key else []
    groups_by_label, colors = assign_colors(groups, omitted_keys)
    if is_vertical := facet_key or len(panels) > 3:
        figure = style.create_figure(1.35 * len(panels) + 0.5)
        grid = figure.subplots(len(panels), len(facets), sharex=True, sharey="row", squeeze=False)
    else:
        figure = style.create_figure(2.2, full_width=len(panels) > 1)
        grid = figure.subplots(1, len(panels), sharex=True, squeeze=False).T
    frames, has_limits, has_optimum, band = [], False, False, resolve_band(options.band, groups)
    for panel, row in zip(panels, grid, strict=True):
        row[0].set(ylabel=panel.y_label, yscale="log" if panel.log_scale else "linear")
        for facet, axes in zip(facets, row, strict=True):
            name_axes(axes, x_metric, panel.metric)
            for group in facet:
                curves = aggregate_curves(
                    group, x_metric, panel.metric, options.smoothing_window, band, panel.geometric_mean
                )
                draw_curves(
                    axes, curves, x_metric, colors[group.format_label(omitted_keys, mathtext=True)], panel.log_scale
                )
                frames += [
                    pd.DataFrame({"setting": group.format_label(), "metric": panel.metric} | curve) for curve in curves
                ]
            has_optimum |= draw_optimum(axes, [run for group in facet for run in group.runs], panel.metric)
            has_limits |= draw_limits(axes, facet, x_metric, panel.metric)
    for axes in grid[-1] if is_vertical else grid.flat:
        format_x_axis(axes, x_metric)
    for facet, axes in zip(facets, grid[0], strict=True):
        axes.set_title(format_settings({key: facet[0].values[key] for key in omitted_keys}, mathtext=True))
    limit_handle = Line2D(
        [], [], label=format_threshold_label(groups) + " and optimum" * has_optimum, **style.LIMIT_LINE_STYLE
    )
    add_legend(figure, groups_by_label, colors, [limit_handle] * has_limits, describe_band(band, groups))
    return style.Plot(name, figure, pd.concat(frames, ignore_index=True))


def draw_optimum(axes: Axes, runs: Sequence[Run], metric: str) -> bool:
    """Draw the linear program's optimal `metric` if `runs` have exactly one, and return whether they do."""
    optima = {run.summary[f"optimal_{metric}"] for run in runs if f"optimal_{metric}" in run.summary}
    if len(optima) == 1:
        axes.axhline(*optima, zorder=3, label="optimum", **style.LIMIT_LINE_STYLE)
    return len(optima) == 1


def format_threshold_label(groups: Sequence[SeedGroup]) -> str:
    """Return the legend's name for the lines of `draw_limits`."""
    return " or ".join(sorted({group.runs[0].statistic.threshold_label for group in groups}))


def draw_limits(axes: Axes, groups: Sequence[SeedGroup], x_metric: str, metric: str) -> bool:
    """Draw each distinct threshold that `groups` put on `metric`, and return whether there is any."""
    lines = [
        (run.metrics[x_metric], thresholds)
        for group in groups
        for run in group.runs
        if (thresholds := run.get_thresholds(metric)) is not None
    ]
    lines.sort(key=lambda line: line[0].iloc[-1])
    longest_by_endpoints = {(y.iloc[0], y.iloc[-1]): (x, y) for x, y in lines}
    for x, y in longest_by_endpoints.values():
        axes.plot(x, y, drawstyle="steps-post", zorder=3, **style.LIMIT_LINE_STYLE)
    return bool(lines)
