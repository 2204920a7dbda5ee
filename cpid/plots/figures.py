"""Selects the figures that apply to a set of runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from cpid.core.files import format_directory_name
from cpid.plots import constrained, convergence, studies, style, tradeoff
from cpid.plots.grouping import group_seeds
from cpid.plots.labels import escape_mathtext
from cpid.plots.loading import Run
from cpid.plots.options import PlotOptions


def generate_plots(runs: Sequence[Run], options: PlotOptions | None = None) -> Iterator[style.Plot]:
    """Yield the plots of `runs`, which may include controllers. The caller applies `options` to their axes.

    Runs share a figure only if they have the same kind, env and task. Call this inside `style.use_paper_style`.
    """
    partitions = defaultdict[tuple[str, ...], list[Run]](list)
    for run in runs:
        partitions[run.kind, run.env_name, run.config.get("task", "")].append(run)
    name_counts = Counter[str]()
    for (kind, *env_and_task), partition in partitions.items():
        names = list(filter(None, env_and_task))
        for plot in _generate_partition_plots(kind, partition, options or PlotOptions()):
            if len(partitions) > 1 or partition[0].task_overrides:
                plot.figure.suptitle(escape_mathtext(", ".join(names)))
            plot.name = format_directory_name([*names, plot.name] if len(partitions) > 1 else [plot.name])
            name_counts[plot.name] += 1
            plot.name += f"_{name_counts[plot.name]}" * (name_counts[plot.name] > 1)
            yield plot


def _generate_partition_plots(kind: str, runs: Sequence[Run], options: PlotOptions) -> Iterator[style.Plot]:
    # Controllers have no training curves, so they must not affect the labels of those.
    trained_runs = [run for run in runs if not run.is_controller]
    groups = group_seeds(trained_runs)
    if any(len(run.metrics) for run in trained_runs):
        if kind == "study":
            yield from studies.generate_plots(groups)
        elif kind == "sampled":
            yield from convergence.generate_sampled_plots(groups, options)
        elif kind == "planning":
            yield from convergence.generate_planning_plots(groups, trained_runs, options)
        else:
            yield from constrained.generate_plots(groups, options)
    if runs[0].is_constrained:
        yield from tradeoff.generate_plots(
            groups if len(trained_runs) == len(runs) else group_seeds(runs), options.band
        )
