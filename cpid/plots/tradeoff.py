"""`return_against_cost`: the delivered policies of a sweep over `cost_limit`, with a curve for each method."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from cpid.core.status import RunStatus
from cpid.plots import style
from cpid.plots.axis_ranges import name_axes
from cpid.plots.bands import describe_band, estimate_result, resolve_band
from cpid.plots.constrained_statistic import ConstrainedStatistic
from cpid.plots.curves import draw_error_bars, format_seed_counts
from cpid.plots.grouping import SeedGroup, format_excluded_runs
from cpid.plots.labels import escape_mathtext
from cpid.plots.options import Band
from cpid.plots.ranking import estimate_mean, is_feasible

_LIMIT_KEYS = ("cost_limit", "cost_measure", "risk_level")
_LIMIT_MARKERS = "os^DvPp<"
_CONTROLLER_STYLE: dict[str, Any] = {"marker": "*", "markersize": 8, "linestyle": ""}
_UNCONSTRAINED_STYLE: dict[str, Any] = {"marker": "X", "markersize": 6, "linestyle": ""}
_OPTIMUM_STYLE: dict[str, Any] = {"marker": "_", "markersize": 9, "linestyle": "", "color": "black"}
_LIMIT_STYLE: dict[str, Any] = style.LIMIT_LINE_STYLE | {"color": "0.6", "linewidth": 0.5, "zorder": 1}
_KEY_STYLE: dict[str, Any] = {"color": "0.4", "markersize": 4, "linestyle": ""}


@dataclass(frozen=True)
class _Constraint:
    """The constraint on one figure's x axis."""

    statistic: ConstrainedStatistic
    suffix: str

    @property
    def is_chance(self) -> bool:
        return self.statistic.cost_measure == "chance"

    @property
    def key(self) -> str:
        """Under `chance`, every limit leads to about the same probability, so the axis shows the mean cost."""
        return ("cost" if self.is_chance else self.statistic.key) + self.suffix

    def is_reported_by(self, group: SeedGroup) -> bool:
        """Return whether the results of `group` are comparable on this axis. Every measure reports the mean cost."""
        run = group.runs[0]
        return self.suffix in run.cost_suffixes and (
            run.statistic == self.statistic or self.key == f"cost{self.suffix}"
        )


def generate_plots(groups: Sequence[SeedGroup], band: Band) -> Iterator[style.Plot]:
    """Yield a figure for each constraint whose limit varies among `groups`, or for all if they include a controller."""
    has_controller = any(group.runs[0].is_controller for group in groups)
    trained_groups = [group for group in groups if group.runs[0].depends_on_limit]
    constraints = dict.fromkeys(
        _Constraint(group.runs[0].statistic, suffix)
        for group in trained_groups or groups
        for suffix in group.runs[0].cost_suffixes
    )
    for constraint in constraints:
        swept_groups = [
            group
            for group in trained_groups
            if group.runs[0].statistic == constraint.statistic and constraint.is_reported_by(group)
        ]
        if not has_controller and len({_get_configured_limits(group)[constraint.suffix] for group in swept_groups}) < 2:
            continue
        name, statistic = f"return_against_cost{constraint.suffix}", constraint.statistic
        if statistic.is_tail and len({other.statistic for other in constraints}) > 1:
            name += f"_{statistic.cost_measure}_{statistic.risk_level}"
        shown_groups = [group for group in groups if group in swept_groups or not group.runs[0].depends_on_limit]
        if any(not math.isnan(estimate_mean(group, constraint.key)[0]) for group in shown_groups):
            yield _plot_tradeoff(name, shown_groups, constraint, band)


def _get_configured_limits(group: SeedGroup) -> dict[str, float | None]:
    """Return the setting `cost_limit` by each constraint's suffix."""
    limit = group.config.get("cost_limit")
    return {f"_{name}": value for name, value in json.loads(limit).items()} if isinstance(limit, str) else {"": limit}


def _get_limit(group: SeedGroup, suffix: str) -> float:
    """Return the limit that the verdicts are about, which `algo.limit_changes` or a finite MDP's default may set."""
    final_limit = estimate_mean(group, f"cost_limit{suffix}")[0]
    if math.isnan(final_limit) and (configured_limit := _get_configured_limits(group)[suffix]) is not None:
        return configured_limit
    # Rounding undoes the error of averaging equal limits, which would make them distinct between groups.
    return float(f"{final_limit:.12g}")


def _pool_limits(groups: Sequence[SeedGroup]) -> SeedGroup:
    """Merge the groups of an unconstrained method. Its runs with one seed train alike, so only one of them counts."""
    runs = sorted((run for group in groups for run in group.runs), key=lambda run: run.status == RunStatus.FINISHED)
    return replace(groups[0], runs=list({run.config["seed"]: run for run in runs}.values()))


def _group_by_method(groups: Sequence[SeedGroup], constraint: _Constraint) -> dict[str, list[SeedGroup]]:
    """Return each legend label's groups. A method that cannot be shown on `constraint` has none."""
    methods = defaultdict[str, list[SeedGroup]](list)
    for group in sorted(groups, key=lambda group: not group.runs[0].depends_on_limit):
        methods[group.format_label(_LIMIT_KEYS, mathtext=True)].append(group)
    for label, method_groups in methods.items():
        matching_groups = [group for group in method_groups if group.runs[0].statistic == constraint.statistic]
        methods[label] = shown = list(filter(constraint.is_reported_by, matching_groups or method_groups))
        if shown and not shown[0].runs[0].depends_on_limit and not shown[0].runs[0].is_controller:
            methods[label] = [_pool_limits(shown)]
    return methods


def _get_reference_style(groups: Sequence[SeedGroup]) -> dict[str, Any]:
    """Return the marker of a method that is one point whatever the limit, or {} for a method that has a curve."""
    run = groups[0].runs[0]
    if run.depends_on_limit or len(groups) > 1:
        return {}
    return _CONTROLLER_STYLE if run.is_controller else _UNCONSTRAINED_STYLE


def _tabulate_points(groups: Sequence[SeedGroup], constraint: _Constraint, band: Band) -> pd.DataFrame:
    """Return a row for each of a method's `groups`, by increasing limit. Rows with equal `curve` are connected."""
    has_limit, rows = not _get_reference_style(groups), []
    for group in groups:
        other_limits = {key: value for key, value in _get_configured_limits(group).items() if key != constraint.suffix}
        rows.append(
            {"setting": group.format_label(_LIMIT_KEYS), "curve": str(other_limits)}
            | {"cost_limit": _get_limit(group, constraint.suffix) if has_limit else math.nan}
            | {"seeds": len(group.finished_runs)}
            | estimate_result(group, "return", band)
            | estimate_result(group, constraint.key, band)
            | {"feasible": is_feasible(group) if has_limit else None, "other_runs": format_excluded_runs([group])}
        )
    points = pd.DataFrame(rows).sort_values("cost_limit", kind="stable")
    # In a grid over several limits, a curve holds the others constant. Limits that change together form one curve.
    return points.assign(curve=0 if points["cost_limit"].is_unique else points["curve"].factorize()[0])


def _plot_tradeoff(name: str, groups: Sequence[SeedGroup], constraint: _Constraint, band: Band) -> style.Plot:
    methods = _group_by_method(groups, constraint)
    groups = [group for method_groups in methods.values() for group in method_groups]
    band = resolve_band(band, groups)
    points_by_label = {label: _tabulate_points(methods[label], constraint, band) for label in methods if methods[label]}
    data = pd.concat(points_by_label.values(), ignore_index=True).assign(band=band.value)
    limits = sorted(data["cost_limit"].dropna().unique())
    markers = dict(zip(limits, _LIMIT_MARKERS, strict=False)) if len(limits) <= len(_LIMIT_MARKERS) else {}
    figure, handles = style.create_figure(2.7, full_width=False), []
    axes = figure.subplots()
    axes.margins(0.08)
    notes, common_note = _format_seed_notes(methods)
    for (label, method_groups), color in zip(methods.items(), style.get_colors(len(methods)), strict=True):
        line_style: dict[str, Any] = {"linestyle": ""}
        if method_groups:
            points = points_by_label[label].dropna(subset=constraint.key)
            draw_error_bars(axes, points, constraint.key, "return", color, band)
            if line_style := _get_reference_style(method_groups):
                axes.plot(points[constraint.key], points["return"], color=color, zorder=3, **line_style)
            else:
                _draw_curve(axes, points, constraint.key, color, markers)
        handles.append(Line2D([], [], color=color, label=label + notes.get(label, ""), **line_style))
    if data.dropna(subset=constraint.key)["feasible"].eq(False).any():
        handles.append(Line2D([], [], marker="o", markerfacecolor="white", label="not feasible", **_KEY_STYLE))
    if not constraint.is_chance:
        handles += _draw_optima(axes, groups)
        _draw_limits(axes, limits, markers, data[constraint.key].max())
    _add_limit_key(axes, markers)
    _label_axes(axes, constraint, is_discounted=groups[0].runs[0].kind == "constrained")
    style.add_legend_below(figure, handles, "\n".join([*common_note, *_describe_error_bars(band, groups)]))
    return style.Plot(name, figure, data)


def _format_seed_notes(methods: dict[str, list[SeedGroup]]) -> tuple[dict[str, str], list[str]]:
    """Return the suffix of each legend label that needs one, and the legend's title line if seed counts are equal."""
    notes = {label: format_seed_counts(groups) for label, groups in methods.items() if groups}
    # A controller that was evaluated once has no seeds to count.
    notes = {
        label: note for label, note in notes.items() if note != "n = 1" or not methods[label][0].runs[0].is_controller
    }
    common_note = []
    is_complete = not any(format_excluded_runs(methods[label], with_missing=False) for label in notes)
    if is_complete and len({len(group.runs) for label in notes for group in methods[label]}) == 1:
        common_note, notes = [f"{notes.popitem()[1]} for each method and limit"], {}
    notes |= {label: "not evaluated on this cost" for label, groups in methods.items() if not groups}
    return {label: f" ({note})" for label, note in notes.items()}, common_note


def _draw_curve(axes: Axes, points: pd.DataFrame, key: str, color: Any, markers: dict[float, str]) -> None:
    """Connect `points`. The marker's shape gives each one's limit, or else a number does."""
    for _, curve in points.groupby("curve"):
        axes.plot(curve[key], curve["return"], color=color)
    for x, y, limit, feasible in points[[key, "return", "cost_limit", "feasible"]].itertuples(index=False):
        face_color = color if feasible else "white"
        axes.plot(x, y, markers.get(limit, "o"), color=color, markerfacecolor=face_color, markersize=4, zorder=3)
        if not markers and not math.isnan(limit):
            axes.annotate(f"{limit:.4g}", (x, y), xytext=(3, -7), textcoords="offset points", fontsize=5, color=color)


def _draw_limits(axes: Axes, limits: Sequence[float], markers: dict[float, str], max_cost: float) -> None:
    """Draw a vertical line at each limit, with its marker on top. One far above every cost would compress the data."""
    for limit in limits if markers else ():
        if limit <= 2 * max_cost:
            axes.axvline(limit, ymax=0.98, marker=markers[limit], markevery=[1], markersize=3, **_LIMIT_STYLE)


def _add_limit_key(axes: Axes, markers: dict[float, str]) -> None:
    if markers:
        handles = [Line2D([], [], linestyle="", label="Limit")]
        handles += [Line2D([], [], marker=markers[limit], label=f"{limit:.4g}", **_KEY_STYLE) for limit in markers]
        spacing = {"handlelength": 0.7, "handletextpad": 0.3, "columnspacing": 0.8, "borderaxespad": 0.1}
        column_count = len(handles) if sum(len(f"{limit:.4g}") + 2 for limit in markers) <= 33 else 5
        axes.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=column_count, **spacing)


def _draw_optima(axes: Axes, groups: Sequence[SeedGroup]) -> list[Line2D]:
    """Draw the linear program's optimal return at each limit of a finite MDP, and return its legend entry."""
    optima = {
        (_get_limit(group, ""), estimate_mean(group, "optimal_return")[0])
        for group in groups
        if any("optimal_return" in run.summary for run in group.finished_runs)
    }
    return axes.plot(*zip(*sorted(optima), strict=True), label="optimum", **_OPTIMUM_STYLE) if optima else []


def _label_axes(axes: Axes, constraint: _Constraint, is_discounted: bool) -> None:
    statistic, cost = constraint.statistic, escape_mathtext(f"cost{constraint.suffix}".replace("_", " ", 1))
    if constraint.is_chance:
        x_label = f"Mean {cost}, with P({cost} > limit) ≤ {statistic.risk_level:g}"
    elif statistic.is_tail:
        x_label = f"CVaR of {cost} (worst {100 * (statistic.risk_level or 0):g}%)"
    else:
        x_label = f"{'Discounted' if is_discounted else 'Mean'} {cost}"
    axes.set(xlabel=x_label, ylabel="Discounted return" if is_discounted else "Return")
    axes.grid(False, axis="x")  # Its lines would be confused with the limits.
    name_axes(axes, constraint.key, "return")


def _describe_error_bars(band: Band, groups: Sequence[SeedGroup]) -> list[str]:
    """Return lines for the legend's title. A finite MDP's results are exact, so one seed has no bars there."""
    seed_note = describe_band(band, groups, "bars")
    notes = [seed_note + " over seeds" * (band != Band.RANGE)] if seed_note else []
    if band != Band.NONE and any(len(group.finished_runs) == 1 and group.runs[0].kind == "deep" for group in groups):
        notes.append(f"{'one evaluation' if notes else 'bars'}: 95% interval over episodes")
    return notes
