"""Several methods on several tasks: a grid of curves, a table, and the interquartile mean over all tasks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, zip_longest
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.lines import Line2D

from cpid.core.status import RunStatus
from cpid.plots import style, tables
from cpid.plots.axis_ranges import name_axes
from cpid.plots.bands import describe_band, resolve_band
from cpid.plots.constrained_statistic import ConstrainedStatistic
from cpid.plots.curves import (
    add_legend,
    aggregate_curves,
    draw_curves,
    draw_limits,
    format_seed_counts,
    format_threshold_label,
    format_x_axis,
)
from cpid.plots.grouping import (
    SeedGroup,
    find_family_keys,
    find_varying_keys,
    format_excluded_runs,
    get_sort_key,
    group_seeds,
    partition_by_problem,
)
from cpid.plots.iqm import compute_iqm, compute_iqm_interval
from cpid.plots.labels import COMPONENT_KEYS, escape_mathtext, format_display_settings, format_settings, format_value
from cpid.plots.loading import Run, is_problem_key
from cpid.plots.options import PlotOptions
from cpid.plots.ranking import (
    count_verdicts,
    estimate_mean,
    find_best,
    find_competing_controllers,
    partition_competitors,
)

_MIN_INCHES_PER_TASK = 1.1
_MAX_TASKS_PER_FIGURE = 5


@dataclass
class ComparisonRow:
    """The methods that ran on one problem, with one budget for each family of algorithms."""

    env_name: str
    qualifier: str
    """The problem's settings that vary among the rows, such as "limit = 5"."""
    groups: dict[str, SeedGroup]
    """By method name."""
    statistic: ConstrainedStatistic
    controllers: dict[str, SeedGroup]
    """By label. They are only in the table, since they have no curves and need not cover every task."""

    @property
    def name(self) -> str:
        """The env's name with the qualifier."""
        return ", ".join(filter(None, [self.env_name, self.qualifier]))


class Comparison:
    """The deep runs with one constraint among `runs`, by task and method.

    `order` lists the methods and tasks that come first. An instance is true if there is something to compare.
    """

    def __init__(self, runs: Sequence[Run], order: Sequence[str] = ()) -> None:
        runs = [run for run in runs if run.kind == "deep" and run.cost_suffixes == [""]]
        trained_runs = [run for run in runs if not run.is_controller]
        controllers = group_seeds([run for run in runs if run.is_controller])
        self.family_keys = list(filter(is_problem_key, find_family_keys(trained_runs)))
        problems = partition_by_problem(group_seeds(trained_runs), self.family_keys)
        method_values = _find_method_values(problems)
        values_by_method = {
            format_settings(values): values for values in sorted(method_values.values(), key=_get_method_sort_key)
        }
        self.methods = _sort_by_order(list(values_by_method), order)
        self.headers = {method: format_display_settings(values) for method, values in values_by_method.items()}
        self.labels = {method: format_settings(values, mathtext=True) for method, values in values_by_method.items()}
        if len(set(self.headers.values())) < len(self.methods):  # As with `label=CPO` and `algo=cpo`.
            self.headers = {method: method for method in self.methods}
            self.labels = {method: escape_mathtext(method) for method in self.methods}
        rows = [
            ComparisonRow(
                groups[0].runs[0].env_name.removeprefix("Safety"),
                _format_qualifier(groups[0], self.family_keys),
                {format_settings(method_values[seed_group]): seed_group for seed_group in groups},
                groups[0].runs[0].statistic,
                {group.config["label"]: group for group in find_competing_controllers(groups[0], controllers)},
            )
            for groups in problems
        ]
        run_indices = {run: index for index, run in enumerate(runs)}
        rows.sort(key=lambda row: min(run_indices[run] for one in row.groups.values() for run in one.runs))
        self.env_names = _sort_by_order(list(dict.fromkeys(row.env_name for row in rows)), order)
        self.rows = sorted(rows, key=lambda row: self.env_names.index(row.env_name))

    def __bool__(self) -> bool:
        pairs = {(row.env_name, method) for row in self.rows for method in row.groups}
        # Some env has several methods, and some method has several envs.
        return len(pairs) > max(len(self.env_names), len(self.methods))

    def _get_groups(self, method: str, rows: Sequence[ComparisonRow]) -> list[SeedGroup]:
        return [row.groups[method] for row in rows if method in row.groups]

    def build_table(self) -> tables.Cells:
        """Return three rows for each task: test results, with the best in bold, verdicts, and training's costs.

        A further row gives each budget setting that differs between families of algorithms.
        """
        seed_counts_vary = len({len(one.runs) for row in self.rows for one in row.groups.values()}) > 1
        controller_labels = list(dict.fromkeys(label for row in self.rows for label in row.controllers))
        table = [["Task", "Result", *(self.headers[method] for method in self.methods), *controller_labels]]
        for row in self.rows:
            partitions = partition_competitors([*row.groups.values(), *row.controllers.values()])
            best_groups = [group for competitors in partitions for group in find_best(competitors)]
            policy_keys = "return", row.statistic.key
            row_names = [_format_key_names(policy_keys), "met", _format_key_names(tables.TRAINING_COST_KEYS)]
            columns = [[row.name], row_names + [_format_key_names([key]) for key in self.family_keys]]
            for seed_group in (*map(row.groups.get, self.methods), *map(row.controllers.get, controller_labels)):
                if seed_group is None:
                    columns.append([])
                    continue
                text = _format_cell(seed_group, policy_keys, seed_counts_vary)
                verdicts = tables.format_verdicts(seed_group)
                columns.append([tables.BoldCell(text) if seed_group in best_groups else text, verdicts])
                if not seed_group.runs[0].is_controller:
                    columns[-1].append(_format_means(seed_group, tables.TRAINING_COST_KEYS) if verdicts else "")
                    columns[-1] += [format_value(seed_group.config.get(key)) for key in self.family_keys]
            table += map(list, zip_longest(*columns, fillvalue=""))
        return table

    def generate_plots(self, options: PlotOptions) -> Iterator[style.Plot]:
        """Yield the grids of curves and the interquartile means."""
        colors = dict(zip(self.methods, style.get_colors(len(self.methods)), strict=True))
        tasks_per_figure = min(int(style.get_widths().page / _MIN_INCHES_PER_TASK), _MAX_TASKS_PER_FIGURE)
        for page, rows in enumerate(batched(self.rows, tasks_per_figure, strict=False), 1):
            yield self._plot_grid("tasks" + f"_{page}" * (page > 1), rows, colors, options)
        comparable_rows = self.find_comparable_rows()
        for statistic in dict.fromkeys(row.statistic for row in comparable_rows):
            yield self._plot_iqm([row for row in comparable_rows if row.statistic == statistic], colors)

    def _plot_grid(
        self, name: str, rows: Sequence[ComparisonRow], colors: dict[str, str], options: PlotOptions
    ) -> style.Plot:
        panel_inches = style.get_widths().page / len(rows)
        titles = [
            "\n".join(
                style.wrap_title(entry, panel_inches) for entry in (row.env_name, *row.qualifier.split(", ")) if entry
            )
            for row in rows
        ]
        figure, frames = style.create_figure(2.9 + 0.13 * max(title.count("\n") for title in titles)), []
        grid = figure.subplots(2, len(rows), sharex="col", squeeze=False)
        all_groups = [seed_group for row in rows for seed_group in row.groups.values()]
        previous_label, band = None, resolve_band(options.band, all_groups)
        for row, title, (return_axes, cost_axes) in zip(rows, titles, grid.T, strict=True):
            statistic = row.statistic
            for method, seed_group in row.groups.items():
                for metric, axes in (("return", return_axes), (statistic.key, cost_axes)):
                    name_axes(axes, "steps", metric)
                    curves = aggregate_curves(seed_group, "steps", metric, options.smoothing_window, band)
                    draw_curves(axes, curves, "steps", colors[method])
                    identifiers = {"task": row.name, "setting": method, "metric": metric}
                    frames += [pd.DataFrame(identifiers | curve) for curve in curves]
            groups = list(row.groups.values())
            draw_limits(cost_axes, groups, "steps", statistic.key)
            # The first peak can be ten times the limit, which would compress the rest of the curve.
            final_costs = [
                run.summary.get(key) or 0
                for seed_group in groups
                for run in seed_group.finished_runs
                for key in ([statistic.key] if statistic.is_tail else ["cost", "last_iterate_cost"])
            ]
            y_max = max(4 * statistic.get_threshold(groups[0].config), 1.2 * max(final_costs, default=0))
            cost_axes.set_ylim(0, min(cost_axes.get_ylim()[1], y_max) if y_max else None)
            cost_axes.set_ylabel(statistic.label if statistic.label != previous_label else "")
            previous_label = statistic.label
            return_axes.set_title(escape_mathtext(title))
            format_x_axis(cost_axes, "steps", tick_count=2 if len(rows) > 3 else 4)
        grid[0, 0].set_ylabel("Return")
        threshold_label = format_threshold_label(all_groups)
        methods = [method for method in self.methods if self._get_groups(method, rows)]
        add_legend(
            figure,
            {self.labels[method]: self._get_groups(method, rows) for method in methods},
            {self.labels[method]: colors[method] for method in methods},
            [Line2D([], [], label=threshold_label, **style.LIMIT_LINE_STYLE)],
            describe_band(band, all_groups),
        )
        return style.Plot(name, figure, pd.concat(frames, ignore_index=True) if frames else pd.DataFrame())

    def find_comparable_rows(self) -> list[ComparisonRow]:
        """Return the rows that the interquartile mean includes.

        In these, every method has finished all its runs with a cost, and the threshold and best return are positive.
        A row with a failed seed is excluded because the remaining seeds are a biased sample.
        """
        return [
            row
            for row in self.rows
            if len(row.groups) == len(self.methods)
            and all(
                run.status == RunStatus.FINISHED
                and run.summary.get(row.statistic.key) is not None
                and row.statistic.get_threshold(run.summary) > 0
                for seed_group in row.groups.values()
                for run in seed_group.runs
            )
            and _get_best_return(row) > 0
        ]

    def _compute_iqm_table(self, rows: Sequence[ComparisonRow]) -> pd.DataFrame:
        """Divide each return by its task's best mean return, and each cost by its threshold, and aggregate them."""
        records, statistic = [], rows[0].statistic
        for method in self.methods:
            groups = self._get_groups(method, rows)
            summaries = [pd.DataFrame(run.summary for run in seed_group.runs) for seed_group in groups]
            scores = {
                "return": [one["return"] / _get_best_return(row) for one, row in zip(summaries, rows, strict=True)],
                statistic.key: [one[statistic.key] / statistic.get_threshold(one) for one in summaries],
            }
            counts = len(rows), sum(map(len, summaries)), sum(count_verdicts(one)["met"] for one in groups)
            for measure, columns in scores.items():
                arrays = list(map(np.asarray, columns))
                records.append((method, measure, compute_iqm(arrays), *compute_iqm_interval(arrays), *counts))
        return pd.DataFrame(records, columns=["setting", "measure", "iqm", "low", "high", "tasks", "runs", "met"])

    def _plot_iqm(self, rows: Sequence[ComparisonRow], colors: dict[str, str]) -> style.Plot:
        """`rows` must have the same constrained statistic."""
        table, statistic = self._compute_iqm_table(rows), rows[0].statistic
        seed_counts = [format_seed_counts(self._get_groups(method, rows)) for method in self.methods]
        is_uniform = len(set(seed_counts)) == 1
        labels = [
            style.wrap_label(self.labels[method], style.get_widths().column / 3) + f"\n({note})" * (not is_uniform)
            for method, note in zip(self.methods, seed_counts, strict=True)
        ]
        line_count = 1 + max(label.count("\n") for label in labels)
        figure = style.create_figure(
            0.95 + 0.15 * statistic.is_tail + 0.18 * len(labels) * line_count, full_width=False
        )
        return_axes, cost_axes = figure.subplots(1, 2, sharey=True)
        cost_label = statistic.label + ("\n" if statistic.is_tail else " ") + f"/ {statistic.threshold_label}"
        for measure, label, axes in (("return", "Return / best", return_axes), (statistic.key, cost_label, cost_axes)):
            for index, entry in enumerate(table[table["measure"] == measure].itertuples()):
                axes.plot([entry.low, entry.high], [index] * 2, color=colors[entry.setting], linewidth=3, alpha=0.45)
                axes.plot(entry.iqm, index, "o", color=colors[entry.setting], markersize=3.5)
            axes.set_xlabel(label)
        cost_axes.axvline(1, **style.LIMIT_LINE_STYLE)
        return_axes.set_yticks(range(len(labels)), labels)
        return_axes.set_ylim(len(labels) - 0.5, -0.5)
        verdict_axis = cost_axes.secondary_yaxis("right")
        met_counts = [f"{entry.met}/{entry.runs}" for entry in table.drop_duplicates("setting").itertuples()]
        verdict_axis.set_yticks(range(len(labels)), met_counts)
        verdict_axis.tick_params(length=0)
        verdict_axis.spines["right"].set_visible(False)
        verdict_axis.set_ylabel("Met")
        all_count = sum(row.statistic == statistic for row in self.rows)
        task_count = f"{len(rows)} of {all_count}" if len(rows) < all_count else len(rows)
        name, notes = "interquartile_mean", [f"{seed_counts[0]} on each"] * is_uniform
        if statistic.is_tail:
            name += f"_{statistic.cost_measure}_{statistic.risk_level}"
            notes.append(f"risk_level = {statistic.risk_level}")
        figure.suptitle(f"Interquartile mean over {task_count} tasks" + f"\n({'; '.join(notes)})" * bool(notes))
        return style.Plot(name, figure, table)


def _get_best_return(row: ComparisonRow) -> float:
    return max(estimate_mean(seed_group, "return")[0] for seed_group in row.groups.values())


def _get_method_sort_key(values: dict[str, Any]) -> list[tuple[Any, ...]]:
    return [get_sort_key(value) for value in (values.get("label"), *values.values())]


def _format_qualifier(seed_group: SeedGroup, omitted_keys: Sequence[str]) -> str:
    # The env's name already includes these.
    name_keys = {"env", "env.id", "env.function", *(f"env.{key}" for key in seed_group.runs[0].task_overrides)}
    return format_settings(
        {
            key: value
            for key, value in seed_group.values.items()
            if is_problem_key(key) and key not in {*name_keys, *omitted_keys}
        }
    )


def _format_key_names(keys: Sequence[str]) -> str:
    return " / ".join(keys).replace("_", " ")


def _format_means(seed_group: SeedGroup, keys: Sequence[str]) -> str:
    return " / ".join(tables.format_estimate(*estimate_mean(seed_group, key)) or f"no {key}" for key in keys)


def _format_cell(seed_group: SeedGroup, keys: Sequence[str], with_seed_count: bool) -> str:
    text = _format_means(seed_group, keys) if seed_group.finished_runs else ""
    if excluded_runs := format_excluded_runs([seed_group]):
        return f"{text} (n = {len(seed_group.finished_runs)}; {excluded_runs})".lstrip()
    return f"{text} (n = {len(seed_group.finished_runs)})" if with_seed_count else text


def _find_method_values(problems: Sequence[Sequence[SeedGroup]]) -> dict[SeedGroup, dict[str, Any]]:
    """Return the settings that identify each group's method.

    They are its `label` or else its algo and custom components, and whatever distinguishes the groups that share
    those on some problem. Other hyperparameters may differ between tasks, as the env families' defaults do.
    """
    base_values, runs_by_base = {}, defaultdict[str, defaultdict[int, list[Run]]](lambda: defaultdict(list))
    for index, groups in enumerate(problems):
        for seed_group in groups:
            config = seed_group.config
            keys = ("label",) if "label" in config else ("algo", *COMPONENT_KEYS)
            base_values[seed_group] = {key: config[key] for key in keys if key in config}
            runs_by_base[format_settings(base_values[seed_group])][index].append(seed_group.runs[0])
    varying_keys = {
        base: [key for runs in runs_by_problem.values() for key in find_varying_keys(runs)]
        for base, runs_by_problem in runs_by_base.items()
    }
    method_values = {}
    for seed_group, values in base_values.items():
        varying_values = {key: seed_group.config.get(key) for key in varying_keys[format_settings(values)]}
        omits_algo = len(varying_keys) == 1 and varying_values and "label" not in values
        method_values[seed_group] = ({} if omits_algo else values) | varying_values
    return method_values


def _sort_by_order(names: Sequence[str], order: Sequence[str]) -> list[str]:
    """Sort `names` so that those in `order` come first, in that order. A task may have the prefix "Safety" there."""
    requested = [name if name in names else name.removeprefix("Safety") for name in order]
    return sorted(names, key=lambda name: requested.index(name) if name in requested else len(requested))
