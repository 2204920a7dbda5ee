"""Means and verdicts over seeds, feasibility, and the best configuration on each problem."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from cpid.core import stats
from cpid.core.status import RunStatus
from cpid.plots.grouping import SeedGroup, partition_by_problem
from cpid.plots.loading import ControllerRun


def estimate_mean(group: SeedGroup, key: str) -> tuple[float, float]:
    """Return the mean of the summary's `key` over finished seeds, and the half-width of its 95% interval.

    The mean is NaN without a sample, and the half-width is NaN with fewer than two.
    """
    samples = [run.summary[key] for run in group.finished_runs if run.summary.get(key) is not None]
    if not samples:
        return math.nan, math.nan
    mean, interval = stats.compute_mean_interval(np.array(samples))
    return mean, interval[1] - mean if interval else math.nan


def count_verdicts(group: SeedGroup) -> Counter[str]:
    """Count the verdicts of the finished deep runs. With several constraints, a run's verdict is the worst one."""
    verdicts = (run.summary.get("verdict") for run in group.finished_runs if run.kind == "deep")
    return Counter(filter(None, verdicts))


def is_feasible(group: SeedGroup) -> bool:
    """Return whether the finished seeds meet every cost limit, converged (planning) or did not diverge (TD)."""
    first_run = group.runs[0]
    if not group.finished_runs:
        return False
    if first_run.kind == "deep":
        # A mean cost near the limit falls on either side by chance, and so does one borderline seed among many.
        verdicts = count_verdicts(group)
        return 2 * verdicts["met"] > len(group.finished_runs) and not verdicts["not met"]
    if first_run.is_constrained:
        return all(_meets_limit(group, suffix) for suffix in first_run.cost_suffixes)
    if any(run.status == RunStatus.DIVERGED for run in group.runs):
        return False
    return first_run.kind == "sampled" or all(run.summary.get("converged") for run in group.finished_runs)


def _meets_limit(group: SeedGroup, suffix: str) -> bool:
    """Compare a finite MDP's exact cost with the limit, separately for each limit if it depends on the seed."""
    violations_by_limit = defaultdict[float, list[float]](list)
    for run in group.finished_runs:
        if (cost := run.summary.get(f"cost{suffix}")) is None:
            return False
        limit = run.summary[f"cost_limit{suffix}"]
        violations_by_limit[limit].append(cost - limit - run.summary.get("cost_slack", 0))
    return all(sum(violations) <= 0 for violations in violations_by_limit.values())


def _compute_score(group: SeedGroup) -> float:
    """Return a score where higher is better, or NaN if the group cannot be ranked."""
    first_run = group.runs[0]
    if not group.is_complete:
        return math.nan
    # With a fixed number of samples or iterations, convergence is not the objective.
    if first_run.kind == "sampled" or group.config.get("tolerance") == 0:
        return -estimate_mean(group, "error")[0]
    if not is_feasible(group):
        return math.nan
    return estimate_mean(group, "return")[0] if first_run.is_constrained else -estimate_mean(group, "backups")[0]


def partition_competitors(groups: Sequence[SeedGroup]) -> list[list[SeedGroup]]:
    """Split `groups` into the lists that `find_best` may rank. A controller is in the list of every budget."""
    controllers = [group for group in groups if group.runs[0].is_controller]
    partitions = defaultdict[tuple[int, frozenset[float]], list[SeedGroup]](list)
    for index, problem_groups in enumerate(partition_by_problem(group for group in groups if group not in controllers)):
        for group in problem_groups:
            # Equal `max_iterations` is not an equal budget if one method takes more backups per iteration.
            fixed_budget_runs = group.finished_runs if group.config.get("tolerance") == 0 else []
            # A study does not record its backups, but they depend only on whether it adapts the gains.
            budgets = (run.summary.get("backups", run.config.get("gains") == "adaptive") for run in fixed_budget_runs)
            partitions[index, frozenset(budgets)].append(group)
    competitors = [
        [*partition, *find_competing_controllers(partition[0], controllers)] for partition in partitions.values()
    ]
    matched_groups = {group for partition in competitors for group in partition}
    return competitors + partition_by_problem(group for group in controllers if group not in matched_groups)


def find_competing_controllers(group: SeedGroup, candidates: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Return the controllers among `candidates` that were tested on the env and under the limit of `group`."""
    return [
        candidate
        for candidate in candidates
        if isinstance(controller := candidate.runs[0], ControllerRun) and controller.competes_with(group.runs[0])
    ]


def find_best(groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    """Return the groups with the highest score. They must share a problem and a budget; one alone is not ranked."""
    scores = {group: score for group in groups if not math.isnan(score := _compute_score(group))}
    best_score = max(scores.values(), default=None)
    return [group for group, score in scores.items() if score == best_score and len(groups) > 1]
