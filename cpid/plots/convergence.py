"""Error against iterations, backups or samples, for planning and for TD learning."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cpid.plots import style
from cpid.plots.curves import Panel, plot_curve_grid
from cpid.plots.grouping import SeedGroup
from cpid.plots.labels import format_key
from cpid.plots.loading import GAIN_KEYS, Run, is_problem_key
from cpid.plots.options import PlotOptions


def generate_planning_plots(
    groups: Sequence[SeedGroup], runs: Sequence[Run], options: PlotOptions
) -> Iterator[style.Plot]:
    """Yield the error of planning `runs`, or their residual if any has no error, and the adapted gains."""
    metric = "error" if all(run.metrics["error"].notna().any() for run in runs if len(run.metrics)) else "residual"
    # These two methods take a variable number of backups per iteration, so their iterations are not comparable.
    use_backups = any(run.config.get("gains") == "auto" or run.config["algo"] == "policy_iteration" for run in runs)
    panel = Panel(metric, f"{metric.capitalize()} (sup norm)", log_scale=True, geometric_mean=True)
    return _generate_plots(groups, "backups" if use_backups else "iteration", panel, options)


def generate_sampled_plots(groups: Sequence[SeedGroup], options: PlotOptions) -> Iterator[style.Plot]:
    """Yield the relative error of TD learning or Q-learning, and the adapted gains."""
    # Each method has its own tuned step sizes, which would make the legend too long. The table lists them.
    abbreviated_groups = [_abbreviate_label(group) for group in groups]
    methods = {(group.config["algo"], group.config.get("gains"), group.runs[0].problem_id) for group in groups}
    if len(methods) == len({group.format_label() for group in abbreviated_groups}) == len(groups):
        groups = abbreviated_groups
    return _generate_plots(groups, "steps", Panel("relative_error", "Relative error", log_scale=True), options)


def _abbreviate_label(group: SeedGroup) -> SeedGroup:
    """Return `group` with a label that has only its `label` or its algo and gain rule, and the problem's settings."""
    keys = ("label",) if "label" in group.config else ("algo", "gains")
    problem_values = {key: value for key, value in group.label_values.items() if is_problem_key(key)}
    return replace(group, label_values={key: group.config[key] for key in keys if key in group.config} | problem_values)


def _generate_plots(
    groups: Sequence[SeedGroup], x_metric: str, error_panel: Panel, options: PlotOptions
) -> Iterator[style.Plot]:
    options = replace(options, smoothing_window=1)  # It applies to training curves only.
    yield plot_curve_grid(error_panel.metric, groups, x_metric, [error_panel], options, use_facets=False)
    if any(group.config.get("gains") == "adaptive" for group in groups):
        panels = [Panel(gain, format_key(gain, mathtext=True)) for gain in GAIN_KEYS]
        yield plot_curve_grid("gains", groups, x_metric, panels, options, use_facets=False)
