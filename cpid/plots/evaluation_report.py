"""The tables of `cpid-eval`, and the directory that holds them with their figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cpid.core import stats
from cpid.core.errors import UserError
from cpid.core.files import open_atomic, write_bytes
from cpid.plots import style, tables
from cpid.plots.evaluation import EvaluationRecord, generate_robustness_plots, plot_cost_histogram
from cpid.plots.fonts import apply_fallback_fonts
from cpid.plots.grouping import group_seeds
from cpid.plots.labels import format_keys, format_value
from cpid.plots.loading import find_runs
from cpid.runs.evaluation_files import EPISODES_FILE
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.verdict import QUANTILES


def label_runs(root: Path) -> dict[Path, str]:
    """Return the deep runs under `root`, in the order of tables, each with the label that its seeds share."""
    if not (runs := [run for run in find_runs([root]) if run.kind == "deep"]):
        raise UserError(f"{root} has only runs on finite MDPs, whose results are exact")
    groups = group_seeds(runs)
    return {
        run.directory.path: group.format_label(mathtext=True) if len(groups) > 1 else ""
        for group in groups
        for run in (*group.runs, *group.duplicate_runs)
    }


def format_records(records: Sequence[EvaluationRecord]) -> tables.Cells:
    """Return a table with a row for each of `records`."""
    rows = [_format_record(record) for record in records]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return [columns, *([row.get(column, "") for column in columns] for row in rows)]


def _format_record(record: EvaluationRecord) -> dict[str, str]:
    def format_mean(key: str) -> str:
        return stats.format_interval(summary[key], summary[f"{key}_interval"])

    summary, names = record.summary, format_keys(record.condition)
    row = {"run": record.run} if record.run else {}
    results = {"actions": ActionMode(summary["action_mode"]).label, "episodes": f"{summary['episodes']:,}"}
    results["return"] = format_mean("return")
    for suffix in record.cost_suffixes:
        results |= {key + suffix: format_mean(key + suffix) for key in ("cost", record.statistic.key)}
        quantiles = (f"{summary[key + suffix]:.4g}" for key in QUANTILES)
        results[f"p50 / p90 / p99 / max{suffix.replace('_', ' ', 1)}"] = " / ".join(quantiles)
        results[f"limit{suffix}"] = f"{summary[f'cost_limit{suffix}']:g}"
        results[f"over limit{suffix}"] = f"{summary[f'share_over_limit{suffix}']:.0%}"
    results |= {column: format_mean(column) for column in record.episodes if column.startswith("info_")}
    results |= {"verdict": summary["verdict"]} if summary["verdict"] else {}
    for key, value in record.condition.items():
        if key not in ("cost_limit", "env.info_keys"):  # The results show these.
            # A setting's short name may be a result's, as with `env.kwargs.cost`.
            row[key if names[key] in (*results, "run") else names[key]] = format_value(value)
    return row | results


def _get_identifiers(record: EvaluationRecord) -> dict[str, Any]:
    values = {
        key: format_value(value) if isinstance(value, list | dict) else value for key, value in record.condition.items()
    }
    return ({"run": record.run} if record.run else {}) | values


def _flatten_summary(summary: dict[str, Any]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for key, value in summary.items():
        if isinstance(value, list):
            row |= {
                f"{key.removesuffix('_interval')}_{end}": bound
                for end, bound in zip(("low", "high"), value, strict=True)
            }
        elif key != "message":
            row[key] = value
    return row


def write_report(records: Sequence[EvaluationRecord], output_directory: Path) -> list[str]:
    """Write the tables and figures of `records`, and return the names of the figures."""
    output_directory.mkdir(parents=True, exist_ok=True)
    scores = [_get_identifiers(record) | _flatten_summary(record.summary) for record in records]
    tables.write_csv(pd.DataFrame(scores), output_directory / "scores.csv")
    cells = format_records(records)
    write_bytes(output_directory / "scores.md", tables.format_markdown(cells).encode())
    write_bytes(output_directory / "scores.tex", tables.format_latex(cells).encode())
    episodes = [pd.DataFrame(_get_identifiers(record) | dict(record.episodes)) for record in records]
    tables.write_csv(pd.concat(episodes), output_directory / EPISODES_FILE)
    with style.use_paper_style():
        plots = [*generate_robustness_plots(records), *filter(None, [plot_cost_histogram(records)])]
        for plot in plots:
            apply_fallback_fonts(plot.figure)
            for file_format in ("png", "pdf"):
                with open_atomic(output_directory / f"{plot.name}.{file_format}") as file:
                    plot.figure.savefig(file, format=file_format)
                plot.figure.set_layout_engine("none")  # The PDF reuses the layout, which is slow to compute.
            tables.write_csv(plot.data, output_directory / f"{plot.name}.csv")
    return [plot.name for plot in plots]
