"""Print each setting's delivered policies, and then how its training tracked the limit, as means with 95% intervals.

    python scripts/benchmarks/compare_gains.py outputs/paper/gain_grid

Under a tail measure, the excess, overshoot and swing are those of the constrained statistic.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from cpid.core import stats
from cpid.plots import grouping, loading, tables

# One iteration's cost has noise of about ±4, and an oscillation takes 50 iterations or more.
WINDOW = 20


def compute_smoothed_error(run: loading.Run) -> pd.Series:
    """Return the logged constrained statistic less its threshold, averaged over `WINDOW` iterations."""
    error = run.metrics[run.statistic.key] - run.statistic.get_threshold(run.metrics)
    return error.rolling(WINDOW, center=True, min_periods=1).mean()


def compute_smoothed_excess(run: loading.Run) -> float:
    return compute_smoothed_error(run).clip(lower=0).sum()


def get_test_results(run: loading.Run) -> dict[str, float]:
    return {key.replace("_", " "): run.summary[key] for key in ("return", "cost", run.statistic.key)}


def compute_training_measures(run: loading.Run) -> dict[str, float]:
    smoothed_error = compute_smoothed_error(run)
    return {
        "last iterate cost": run.summary["last_iterate_cost"],
        "late cost": run.metrics["cost"].tail(WINDOW).mean(),
        "excess": compute_smoothed_excess(run),
        "overshoot": smoothed_error.max(),
        "late overshoot": smoothed_error.tail(len(smoothed_error) // 2).max(),
        "swing": smoothed_error.tail(len(smoothed_error) // 2).std(),
        "late λ": run.metrics["lambda"].tail(WINDOW).mean(),
    }


def format_means(values_by_seed: Iterable[dict[str, float]]) -> list[str]:
    seeds = pd.DataFrame(values_by_seed)
    return [f"{name} {stats.format_interval(*stats.compute_mean_interval(np.array(seeds[name])))}" for name in seeds]


def main() -> None:
    for setting in grouping.group_seeds(loading.find_runs([Path(directory) for directory in sys.argv[1:]])):
        runs = setting.finished_runs
        cells = [
            *format_means(map(get_test_results, runs)),
            f"met {tables.format_verdicts(setting)}",
            *format_means(map(compute_training_measures, runs)),
        ]
        print(f"{setting.format_label()} (n = {len(runs)})", *(cells if runs else []), sep=" | ")


if __name__ == "__main__":
    main()
