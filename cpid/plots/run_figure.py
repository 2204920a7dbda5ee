"""Draws `curves.png`, the summary figure of one run."""

from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from cpid.core.files import open_atomic
from cpid.plots import studies, style
from cpid.plots.axis_ranges import apply_axis_options, name_axes
from cpid.plots.curves import draw_optimum, format_x_axis
from cpid.plots.fonts import apply_fallback_fonts
from cpid.plots.grouping import group_seeds
from cpid.plots.labels import LSTM_NAME, escape_mathtext, get_display_name
from cpid.plots.loading import GAIN_KEYS, Run
from cpid.plots.options import PlotOptions
from cpid.runs.run_directory import RunDirectory

_PID_TERM_LABELS = {"p_term": "P", "i_term": "I", "d_term": "D"}
_TARGET_LINE_STYLE: dict[str, Any] = style.LIMIT_LINE_STYLE | {"linestyle": ":", "drawstyle": "steps-post"}


def write_run_figure(run_directory: RunDirectory, path: Path) -> None:
    """Write the summary figure of the run in `run_directory` to `path` as PNG, unless the run has no metrics."""
    run = Run(run_directory)
    if run.metrics.empty:
        return
    with style.use_paper_style():
        if run.kind == "study":
            figure = next(studies.generate_plots(group_seeds([run]))).figure
        else:
            figure = style.create_figure(5.6 if run.statistic.is_tail else 4.2)
            (_draw_constrained if run.is_constrained else _draw_convergence)(figure, run)
        gains = "".join(f", {gain} = {run.config[gain]:g}" for gain in GAIN_KEYS if gain in run.config)
        risk_level = f", risk_level = {run.statistic.risk_level:g}" if run.statistic.is_tail else ""
        algo_name = get_display_name(run.config["algo"]) + f", {LSTM_NAME}" * (run.config.get("network") == LSTM_NAME)
        title = f"{run.config.get('label', algo_name)} on {run.env_name}{gains}{risk_level} ({run.status})"
        figure.suptitle(escape_mathtext(title), wrap=True)
        apply_axis_options(figure, PlotOptions())
        apply_fallback_fonts(figure)
        figure.set_dpi(150)
        with open_atomic(path) as file:
            FigureCanvasAgg(figure).print_png(file)  # `savefig` would draw the figure twice.


def _draw_constrained(figure: Figure, run: Run) -> None:
    metrics, x_metric, statistic = run.metrics, "steps" if run.kind == "deep" else "iteration", run.statistic
    # Each panel is named by its metrics column.
    result_rows = [["return", "return"], ["cost", statistic.key]] if statistic.is_tail else [["return", "cost"]]
    layout: list[Any] = [*result_rows, ["lambda", "terms"]]
    panels = figure.subplot_mosaic(layout, sharex=True)
    x, marker = metrics[x_metric], "o" if len(metrics) == 1 else None
    panels["return"].plot(x, metrics["return"], marker=marker)
    for suffix, color in zip(run.cost_suffixes, style.get_colors(len(run.cost_suffixes)), strict=True):
        cost_name, is_last = suffix.removeprefix("_"), suffix == run.cost_suffixes[-1]
        for key in dict.fromkeys(("cost", statistic.key)):
            panels[key].plot(x, metrics[key + suffix], color=color, marker=marker, label=cost_name)
        thresholds = pd.Series(statistic.get_threshold(metrics, suffix), metrics.index)
        label = statistic.threshold_label * is_last
        panels[statistic.key].plot(x, thresholds, drawstyle="steps-post", label=label, **style.LIMIT_LINE_STYLE)
        # A target that equals the limit would only obscure it. `any` skips the rows without a target.
        targets = metrics.get(f"cost_target{suffix}")
        if targets is not None and (statistic.is_tail or (targets - thresholds).any()):
            panels["cost"].plot(x, targets, label="target" * is_last, **_TARGET_LINE_STYLE)
        panels["lambda"].plot(x, metrics[f"lambda{suffix}"], color=color, marker=marker)
        for term in _list_multiplier_terms(run, suffix):
            label = f"{_PID_TERM_LABELS.get(term, term)} {cost_name}".strip()
            panels["terms"].plot(x, metrics[term + suffix], label=escape_mathtext(label), marker=marker)
    for key in ("return", "lambda"):
        draw_optimum(panels[key], [run], key)
    y_labels = {"return": "Return", "cost": "Cost", "lambda": "λ", "terms": "Terms of λ"}
    if statistic.is_tail:
        y_labels |= {"cost": "Mean cost", statistic.key: statistic.label}
        panels["return"].tick_params(labelbottom=True)  # It spans both columns, so their ticks do not apply to it.
    for key, axes in panels.items():
        axes.set_ylabel(y_labels[key])
        name_axes(axes, x_metric, key)
        _add_legend_above(axes)
    for key in layout[-1]:
        format_x_axis(panels[key], x_metric)


def _list_multiplier_terms(run: Run, suffix: str) -> list[str]:
    """Return the names of the terms that the multiplier rule logs, without the constraint's `suffix`."""
    if "multiplier" not in run.config:
        return [term for term in _PID_TERM_LABELS if term + suffix in run.metrics]
    # A run directory does not record the names of a custom rule's terms. They are the columns between λ and u.
    columns = run.metrics.loc[:, f"lambda{suffix}" : f"u{suffix}"].iloc[:, 1:-1].select_dtypes("number")
    return [column.removesuffix(suffix) for column in columns]


def _draw_convergence(figure: Figure, run: Run) -> None:
    metrics, x_metric = run.metrics, "steps" if run.kind == "sampled" else "backups"
    error_axes, gain_axes = figure.subplots(2, 1, sharex=True, height_ratios=[2, 1])
    x, marker = metrics[x_metric], "." if len(metrics) < 50 else None
    for metric in ("error", "error_bound", "residual"):
        if metric in metrics and (is_positive := metrics[metric] > 0).any():
            error_axes.semilogy(x, metrics[metric].where(is_positive), label=metric.replace("_", " "), marker=marker)
    for gain in GAIN_KEYS:
        if gain in metrics:
            gain_axes.plot(x, metrics[gain], label=gain, marker=marker)
    error_axes.set_ylabel("Sup norm")
    gain_axes.set_ylabel("Gain")
    format_x_axis(gain_axes, x_metric)
    for axes in (error_axes, gain_axes):
        _add_legend_above(axes)


def _add_legend_above(axes: Axes) -> None:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0, borderpad=0.1)
