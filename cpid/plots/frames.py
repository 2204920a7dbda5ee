"""`cpid.load` and `cpid.load_results`: run directories as DataFrames."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cpid.plots.grouping import find_varying_keys, group_seeds
from cpid.plots.loading import GAIN_KEYS, Run, find_runs

_OMITTED_SUMMARY_KEYS = ("format", "versions", "env")


def load(*directories: str | Path) -> pd.DataFrame:
    """Return the metrics of every run under `directories`, with one row for each logged row.

    The other columns are `run` (its directory), `status`, `method` (its name in tables and figures), `setting` (its
    configuration), `seed`, `algo`, `env`, the gains and every setting that varies. `algo.initial_lambda` is the first
    λ, so it includes `algo.head_start`. A metric takes precedence over a setting of the same name. A run without
    metrics gets one row, with blank metrics.
    """
    runs, frames = find_runs([Path(directory).expanduser() for directory in directories]), []
    for run, columns in zip(runs, _describe_runs(runs), strict=True):
        metrics = run.metrics if len(run.metrics) else pd.DataFrame(index=[0])
        frames.append(pd.DataFrame(columns | {name: metrics[name] for name in metrics}, index=metrics.index))
    return pd.concat(frames, ignore_index=True)


def load_results(*directories: str | Path) -> pd.DataFrame:
    """Return one row for each run and each evaluated controller under `directories`, finished or not.

    The columns are those that `cpid.load` adds to the metrics, followed by the entries of `summary.json`, which take
    precedence. An interval such as `return_interval` becomes `return_low` and `return_high`.
    """
    runs = find_runs([Path(directory).expanduser() for directory in directories], with_controllers=True)
    descriptions = _describe_runs(runs)
    table = pd.DataFrame(one | _flatten_summary(run.summary) for run, one in zip(runs, descriptions, strict=True))
    setting_columns = list(dict.fromkeys(key for description in descriptions for key in description))
    return table[[*setting_columns, *table.columns.drop(setting_columns)]]


def _describe_runs(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return the columns that identify each of `runs`."""
    names: dict[Run, dict[str, str]] = {}
    for group in group_seeds(runs):
        group_names = {"method": group.format_method(), "setting": group.format_label()}
        names |= dict.fromkeys((*group.runs, *group.duplicate_runs), group_names)
    keys = ("seed", "label", "algo", "env", *GAIN_KEYS, *find_varying_keys(runs))
    return [
        {"run": str(run.directory.path), "status": run.status, **names[run]}
        | {key: run.config[key] for key in keys if key in run.config}
        for run in runs
    ]


def _flatten_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    columns = {}
    for key, value in summary.items():
        if key in _OMITTED_SUMMARY_KEYS:
            continue
        if key.endswith("_interval") and isinstance(value, list | None):
            name = key.removesuffix("_interval")
            columns[f"{name}_low"], columns[f"{name}_high"] = value or (None, None)
        elif isinstance(value, dict):
            columns |= {f"{key}.{name}": entry for name, entry in value.items()}
        else:
            columns[key] = value
    return columns
