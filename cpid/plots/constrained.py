"""The figures of the PID-Lagrangian paper."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
from matplotlib.lines import Line2D

from cpid.plots import style
from cpid.plots.axis_ranges import name_axes
from cpid.plots.bands import describe_band, estimate_result, resolve_band
from cpid.plots.constrained_statistic import STATISTIC_KEYS, STATISTIC_LABELS
from cpid.plots.curves import (
    Panel,
    add_legend,
    aggregate_curves,
    assign_colors,
    draw_curves,
    draw_error_bars,
    draw_optimum,
    format_seed_counts,
    format_x_axis,
    plot_curve_grid,
)
from cpid.plots.grouping import SeedGroup
from cpid.plots.labels import escape_mathtext, format_settings
from cpid.plots.options import Band, PlotOptions
from cpid.plots.ranking import estimate_mean

_MAX_CONTROL_TRACES = 4
_MARKERS = "os^DvP"
_AXIS_LABELS = {"cost_excess": "Cost excess", "return": "Final return", "ki": "$K_I$"}
# Each metric's row of axes, legend label and color.
_CONTROL_METRICS = {
    "u": (0, "u", "black"),
    "p_term": (1, "P term", style.COLORS[0]),
    "i_term": (1, "I term", style.COLORS[1]),
    "d_term": (1, "D term", style.COLORS[2]),
}


def generate_plots(groups: Sequence[SeedGroup], options: PlotOptions) -> Iterator[style.Plot]:
    """Yield each figure for which `groups` have the data."""
    is_tabular = groups[0].runs[0].kind == "constrained"
    x_metric = "iteration" if is_tabular else "steps"
    suffixes = list(dict.fromkeys(suffix for group in groups for suffix in group.runs[0].cost_suffixes))
    reward_scale_varies = any("algo.reward_scale" in group.values for group in groups)
    measures = {"mean", *(group.runs[0].statistic.cost_measure for group in groups)}
    panels = [Panel("return", "Return")]
    for suffix in suffixes:
        cost_name = escape_mathtext(suffix.replace("_", " "))
        panels += [
            Panel(key + suffix, STATISTIC_LABELS[measure] + cost_name)
            for measure, key in STATISTIC_KEYS.items()
            if measure in measures
        ]
        panels.append(Panel(f"lambda{suffix}", f"λ{cost_name}", log_scale=reward_scale_varies))
    yield plot_curve_grid("curves", groups, x_metric, panels, options)
    info_keys = dict.fromkeys(
        key
        for group in groups
        for run in group.runs
        for key in run.metrics
        if key.startswith("info_") and run.metrics[key].notna().any()
    )
    if info_panels := [Panel(key, escape_mathtext(key.removeprefix("info_"))) for key in info_keys]:
        yield plot_curve_grid("info", groups, x_metric, info_panels, options)
    if len(groups) <= _MAX_CONTROL_TRACES and suffixes == [""]:
        yield _plot_control_trace(groups, x_metric, options)
    if is_tabular and len(groups) <= len(style.COLORS):
        yield _plot_phase_portrait(groups)
    groups_with_excess = [group for group in groups if any("cost_excess" in run.summary for run in group.finished_runs)]
    if len(groups_with_excess) > 1:
        yield _plot_final_results("return_against_excess", groups_with_excess, "cost_excess", "return", options.band)
    groups_with_ki = [group for group in groups_with_excess if group.values.get("ki")]
    if len({group.values["ki"] for group in groups_with_ki}) > 1:
        yield _plot_final_results("excess_against_ki", groups_with_ki, "ki", "cost_excess", options.band)


def _plot_control_trace(groups: Sequence[SeedGroup], x_metric: str, options: PlotOptions) -> style.Plot:
    figure, frames = style.create_figure(3.2, full_width=len(groups) > 1), []
    grid = figure.subplots(2, len(groups), sharex=True, sharey="row", squeeze=False)
    band = resolve_band(options.band, groups)
    for group, column in zip(groups, grid.T, strict=True):
        for axes, name in zip(column, ("u", "terms"), strict=True):
            name_axes(axes, x_metric, name)
        for metric, (row_index, _, color) in _CONTROL_METRICS.items():
            curves = aggregate_curves(group, x_metric, metric, options.smoothing_window, band)
            draw_curves(column[row_index], curves, x_metric, color)
            frames += [pd.DataFrame({"setting": group.format_label(), "metric": metric} | curve) for curve in curves]
        title = style.wrap_label(group.format_label(mathtext=True), (figure.get_figwidth() - 0.8) / len(groups))
        column[0].set_title(f"{title}\n({format_seed_counts([group])})")
        format_x_axis(column[1], x_metric)
    grid[0, 0].set_ylabel("u = λ / (1 + λ)")
    grid[1, 0].set_ylabel("Terms of λ")
    handles = [Line2D([], [], color=color, label=label) for _, label, color in _CONTROL_METRICS.values()]
    style.add_legend_below(figure, handles, describe_band(band, groups))
    return style.Plot("control", figure, pd.concat(frames, ignore_index=True))


def _plot_phase_portrait(groups: Sequence[SeedGroup]) -> style.Plot:
    """Plot cost against λ, and both against the iteration, for each group's first seed."""
    groups = [replace(group, runs=group.runs[:1], duplicate_runs=[]) for group in groups if len(group.runs[0].metrics)]
    figure, (groups_by_label, colors) = style.create_figure(2.7), assign_colors(groups)
    panels, frames = figure.subplot_mosaic([["phase", "cost"], ["phase", "lambda"]], width_ratios=[2, 3]), []
    for label, (group,) in groups_by_label.items():
        rows = group.runs[0].metrics[["iteration", "cost", "lambda", "cost_limit"]]
        panels["phase"].plot(rows["lambda"], rows["cost"], color=colors[label], linewidth=0.8)
        for metric in ("cost", "lambda"):
            panels[metric].plot(rows["iteration"], rows[metric], color=colors[label])
        frames.append(rows.assign(setting=group.format_label()))
    runs = [group.runs[0] for group in groups]
    for limit in {run.metrics["cost_limit"].iloc[-1] for run in runs}:
        panels["cost"].axhline(limit, **style.LIMIT_LINE_STYLE)
    draw_optimum(panels["lambda"], runs, "lambda")
    optimum_style: dict[str, Any] = {"marker": "*", "color": "black", "markersize": 7, "linestyle": ""}
    for optimum in {
        (run.summary["optimal_lambda"], run.summary["cost_limit"]) for run in runs if run.summary.get("optimal_lambda")
    }:
        panels["phase"].plot(*optimum, **optimum_style)
    name_axes(panels["phase"], "lambda", "cost")
    for metric in ("cost", "lambda"):
        name_axes(panels[metric], "iteration", metric)
    panels["phase"].set(xlabel="λ", ylabel="Discounted cost")
    panels["cost"].set(ylabel="Cost")
    panels["cost"].tick_params(which="both", labelbottom=False)
    panels["lambda"].set(xlabel="Iteration", ylabel="λ")
    add_legend(figure, groups_by_label, colors, [Line2D([], [], label="optimum", **optimum_style)])
    return style.Plot("phase_portrait", figure, pd.concat(frames, ignore_index=True))


def _tabulate_final_results(groups: Sequence[SeedGroup], band: Band) -> pd.DataFrame:
    rows = []
    for group in groups:
        row = {"setting": group.format_label(), "ki": group.config.get("ki"), "seeds": len(group.finished_runs)}
        for key in ("return", "cost_excess"):
            row |= estimate_result(group, key, band) | {f"{key}_ci95": estimate_mean(group, key)[1]}
        rows.append(row | {"band": band.value})
    return pd.DataFrame(rows)


def _plot_final_results(name: str, groups: Sequence[SeedGroup], x: str, y: str, band: Band) -> style.Plot:
    """Plot each group as a point (`x`, `y`) with error bars, and connect the groups that differ only in K_I."""
    ki_values = sorted({group.values["ki"] for group in groups if "ki" in group.values})
    # If K_I is not an axis, the marker encodes it.
    markers = dict(zip(ki_values, _MARKERS, strict=False)) if x != "ki" and len(ki_values) <= len(_MARKERS) else {}
    groups_by_label, colors = assign_colors(groups, omitted_keys=["ki"] if markers or x == "ki" else [])
    figure, frames = style.create_figure(2.3, full_width=False), []
    axes = figure.subplots()
    axes.margins(0.15)
    name_axes(axes, x, y)
    band = resolve_band(band, groups)
    for label, connected_groups in groups_by_label.items():
        results, color = _tabulate_final_results(connected_groups, band).sort_values("ki"), colors[label]
        axes.plot(results[x], results[y], color=color)
        for ki, points in results.groupby("ki", dropna=False):
            axes.plot(points[x], points[y], markers.get(ki, "o"), color=color, markersize=4)
        # Only the return has an interval within a run, so bars on a single seed would show one axis as exact.
        draw_error_bars(axes, results[results["seeds"] > 1], x, y, color, band)
        frames.append(results)
    data = pd.concat(frames, ignore_index=True)
    excess_spans_decade = 0 < 10 * data["cost_excess"].min() < data["cost_excess"].max()
    axes.set(xlabel=_AXIS_LABELS[x], ylabel=_AXIS_LABELS[y])
    axes.set_xscale("log" if x == "ki" or excess_spans_decade else "linear")
    axes.set_yscale("log" if x == "ki" and excess_spans_decade else "linear")
    marker_style: dict[str, Any] = {"color": "0.4", "markersize": 4, "linestyle": ""}
    handles = [
        Line2D([], [], marker=marker, label=format_settings({"ki": ki}, mathtext=True), **marker_style)
        for ki, marker in markers.items()
    ]
    add_legend(figure, groups_by_label, colors, handles, describe_band(band, groups, "bars"))
    return style.Plot(name, figure, data)
