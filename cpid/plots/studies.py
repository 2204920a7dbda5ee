"""Figures for jobs that contain many PID-VI runs: gain sweeps, gain maps, root loci and sets of Garnets."""

import json
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, Patch

from cpid.core.run_writer import ROOTS_FILE
from cpid.core.status import RunStatus
from cpid.plots import style
from cpid.plots.axis_ranges import name_axes
from cpid.plots.curves import format_x_axis
from cpid.plots.grouping import SeedGroup, format_excluded_runs
from cpid.plots.labels import format_key, format_settings
from cpid.plots.loading import GAIN_KEYS, VI_GAINS, Run

_ERROR_LABEL = r"$\Vert V_k - V\,\Vert_\infty$"
_PANELS_PER_FIGURE = 3
_VI_MARKER_STYLE: dict[str, Any] = {"linestyle": "", "marker": "o", "color": "white", "markeredgecolor": "black"}


def _get_grid_gains(run: Run) -> list[str]:
    return sorted(json.loads(run.config.get("algo.grid", "{}")), key=GAIN_KEYS.index)


def generate_plots(groups: Sequence[SeedGroup]) -> Iterator[style.Plot]:
    """Yield the figures of `groups`, whose jobs set `algo.grid` or `algo.instances`."""
    if garnet_groups := [group for group in groups if not _get_grid_gains(group.runs[0])]:
        yield _plot_garnets(garnet_groups)
    titles = {run: _format_title(group, run) for group in groups for run in group.runs if len(run.metrics)}
    one_gain_runs = [run for gain in GAIN_KEYS for run in titles if _get_grid_gains(run) == [gain]]
    for page, runs in enumerate(batched(one_gain_runs, _PANELS_PER_FIGURE, strict=False), 1):
        suffix = f"_{page}" * (page > 1)
        yield _plot_one_gain(f"one_gain{suffix}", runs, titles)
        if runs_with_roots := [run for run in runs if (run.directory.path / ROOTS_FILE).exists()]:
            yield _plot_root_locus(f"root_locus{suffix}", runs_with_roots, titles)
    for run, title in titles.items():
        if len(_get_grid_gains(run)) == 2:
            yield _plot_gain_map(title, run)


def _format_title(group: SeedGroup, run: Run) -> str:
    """List what the axes do not show: other varying settings, the seed if there are several, and a bad status."""
    default_gains = [gain for gain, value in VI_GAINS.items() if run.config.get(gain) == value]
    omitted_keys = ["algo", "algo.grid", *default_gains, *_get_grid_gains(run)]
    values = {key: value for key, value in group.label_values.items() if key not in omitted_keys}
    entries = [format_settings(values, mathtext=True), f"seed {run.config['seed']}" * (len(group.runs) > 1)]
    return ", ".join(filter(None, [*entries, run.status * (run.status != RunStatus.FINISHED)]))


def _plot_one_gain(name: str, runs: Sequence[Run], titles: dict[Run, str]) -> style.Plot:
    figure, frames = style.create_figure(2.2, full_width=len(runs) > 1), []
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    iterations = sorted({int(iteration) for run in runs for iteration in run.metrics["iteration"].unique()})
    colors = dict(zip(iterations, style.get_colors(len(iterations)), strict=True))
    for run, axes in zip(runs, panels, strict=True):
        (gain,) = _get_grid_gains(run)
        for iteration, rows in run.metrics.groupby("iteration"):
            axes.semilogy(rows[gain], rows["error"], color=colors[iteration])
        name_axes(axes, gain, "error")
        axes.axvline(VI_GAINS[gain], **style.LIMIT_LINE_STYLE)
        axes.set(xlabel=format_key(gain, mathtext=True), title=titles[run])
        columns = ["iteration", *GAIN_KEYS, "error", "diverged"]
        frames.append(run.metrics[columns].assign(varied=gain, run=run.directory.path.name))
    data = pd.concat(frames, ignore_index=True)
    # Clip the errors of divergent gains, which would compress the rest of the curves.
    value_norm = (runs[0].metrics["error"] / runs[0].metrics["relative_error"]).median()
    panels[0].set_ylim(top=max(100 * value_norm, 10 * data["error"].min()))
    panels[0].set_ylabel(_ERROR_LABEL)
    handles = [Line2D([], [], color=color, label=f"k = {iteration}") for iteration, color in colors.items()]
    style.add_legend_below(figure, [*handles, Line2D([], [], label="VI's gain", **style.LIMIT_LINE_STYLE)])
    return style.Plot(name, figure, data)


def _plot_root_locus(name: str, runs: Sequence[Run], titles: dict[Run, str]) -> style.Plot:
    figure, frames = style.create_figure(4.0, full_width=len(runs) > 1), []
    grid = figure.subplots(2, len(runs), squeeze=False, height_ratios=[3, 2])
    for run, (root_axes, modulus_axes) in zip(runs, grid.T, strict=True):
        (gain,), discount = _get_grid_gains(run), run.config["discount"]
        roots, gain_label = run.directory.read_metrics(ROOTS_FILE), format_key(gain, mathtext=True)
        roots["modulus"] = np.hypot(roots["real"], roots["imaginary"])
        points = root_axes.scatter(roots["real"], roots["imaginary"], s=1, c=roots[gain], linewidths=0, rasterized=True)
        root_axes.add_patch(Circle((0, 0), 1, fill=False, **style.LIMIT_LINE_STYLE))
        root_axes.set(aspect="equal", xlabel="Re s", title=titles[run], xlim=(-1.2, 1.2), ylim=(-1.2, 1.2))
        figure.colorbar(points, ax=root_axes, location="top", label=gain_label, shrink=0.8)
        modulus_axes.plot(roots.groupby(gain)["modulus"].max())
        modulus_axes.axhline(1, **style.LIMIT_LINE_STYLE)
        modulus_axes.axhline(discount, color=style.COLORS[1], linewidth=0.8)
        modulus_axes.set(xlabel=gain_label)
        name_axes(modulus_axes, gain, "modulus")
        modulus_axes.set_ylim(top=min(modulus_axes.get_ylim()[1], 1 + 3 * (1 - discount)))
        frames.append(roots.assign(varied=gain, run=run.directory.path.name))
    grid[0, 0].set_ylabel("Im s")
    grid[1, 0].set_ylabel("Largest |s|")
    handles = [
        Line2D([], [], label="|s| = 1", **style.LIMIT_LINE_STYLE),
        Line2D([], [], color=style.COLORS[1], label="VI's rate γ"),
    ]
    style.add_legend_below(figure, handles)
    return style.Plot(name, figure, pd.concat(frames, ignore_index=True))


def _plot_gain_map(title: str, run: Run) -> style.Plot:
    x_gain, y_gain = _get_grid_gains(run)
    data = run.metrics.query("iteration == iteration.max()")[[x_gain, y_gain, "error", "observed_rate", "diverged"]]
    is_stable = (data["diverged"] == 0) & (data["observed_rate"] < 1)
    data = data.assign(horizon=1 / (1 - data["observed_rate"].where(is_stable)))
    figure = style.create_figure(2.6)
    labels = {
        "error": f"{_ERROR_LABEL} at k = {run.metrics['iteration'].max()}",
        "horizon": "Horizon 1 / (1 − observed rate)",
    }
    for (metric, label), axes in zip(labels.items(), figure.subplots(1, 2, sharey=True), strict=True):
        values = data[metric].where(is_stable & (data[metric] > 0))
        heatmap = values.groupby([data[y_gain], data[x_gain]]).mean().unstack()
        axes.set(facecolor="0.85", xlabel=format_key(x_gain, mathtext=True), title=title)
        axes.grid(False)
        if heatmap.notna().any(axis=None):
            # The horizon is unbounded at the stability boundary.
            norm = LogNorm(vmax=np.nanquantile(heatmap, 0.97))
            mesh = axes.pcolormesh(
                heatmap.columns, heatmap.index, heatmap, norm=norm, shading="nearest", rasterized=True
            )
            figure.colorbar(mesh, ax=axes, label=label, extend="max")
        axes.plot(VI_GAINS[x_gain], VI_GAINS[y_gain], markersize=4, scalex=False, scaley=False, **_VI_MARKER_STYLE)
    figure.axes[0].set_ylabel(format_key(y_gain, mathtext=True))
    handles = [Patch(color="0.85", label="does not converge"), Line2D([], [], label="VI's gains", **_VI_MARKER_STYLE)]
    style.add_legend_below(figure, handles)
    return style.Plot(f"gain_map_{x_gain}_{y_gain}", figure, data)


def _plot_garnets(groups: Sequence[SeedGroup]) -> style.Plot:
    """Plot the mean relative error over the MDPs with its standard error, as the PID-VI paper does."""
    curves, adaptive_errors = [], {}
    for group in groups:
        runs = [run for run in group.runs if len(run.metrics)]
        if not runs:
            continue
        rows = pd.concat(run.metrics.assign(seed=run.config["env.seed"] + run.metrics["case"]) for run in runs)
        errors = rows.groupby(["iteration", "seed"])["relative_error"].first().unstack().dropna(axis=1)
        diverged_count = rows.query("diverged == 1")["seed"].nunique()
        notes = [f"n = {errors.shape[1]}", f"{diverged_count} diverged" * bool(diverged_count)]
        note = "; ".join(filter(None, [*notes, format_excluded_runs([group], with_missing=False)]))
        curves.append((f"{group.format_label(mathtext=True)} ({note})", group.format_label(), errors))
        if group.config.get("gains") == "adaptive":
            adaptive_errors[runs[0]] = errors
    figure, frames = style.create_figure(2.6, full_width=len(curves) > 3), []
    problems = {(run.problem_id, tuple(errors.index), tuple(errors.columns)) for run, errors in adaptive_errors.items()}
    if len(adaptive_errors) > 1 and len(problems) == 1:
        curves.append(("best for each MDP", "best for each MDP", _select_best_errors(list(adaptive_errors.values()))))
    colors = style.get_colors(len(curves))
    if len(curves) > len(style.COLORS):
        colors = ["0.5", *style.get_colors(len(curves) - 1)]
    axes = figure.subplots()
    for (label, name, errors), color in zip(curves, colors, strict=True):
        mean, standard_error = errors.mean(axis=1), errors.sem(axis=1)
        axes.semilogy(mean, color=color, label=label)
        lower_bound = np.maximum(mean - standard_error, mean / 10)
        axes.fill_between(mean.index, lower_bound, mean + standard_error, color=color, alpha=0.18, linewidth=0)
        columns = {"setting": name, "mean": mean, "standard_error": standard_error, "mdps": errors.shape[1]}
        frames.append(pd.DataFrame(columns).reset_index())
    axes.set_ylabel(rf"{_ERROR_LABEL} / $\Vert V\,\Vert_\infty$")
    axes.set_ylim(top=min(axes.get_ylim()[1], 1e7))
    format_x_axis(axes, "iteration")
    name_axes(axes, "iteration", "relative_error")
    style.add_legend_below(figure, list(axes.lines))
    return style.Plot("garnets", figure, pd.concat(frames, ignore_index=True))


def _select_best_errors(errors_by_group: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """For each MDP, select the group with the lowest mean log error. Each frame has shape (iterations, MDPs)."""
    errors = np.array(errors_by_group)
    best_indices = np.log(errors + 1e-300).mean(axis=1).argmin(axis=0)
    return pd.DataFrame(errors[best_indices, :, np.arange(len(best_indices))].T, index=errors_by_group[0].index)
