"""The results table, and its rendering as CSV, plain text, Markdown and LaTeX."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from cpid.core import spreadsheets
from cpid.core.files import open_atomic
from cpid.plots.constrained_statistic import STATISTIC_KEYS
from cpid.plots.grouping import SeedGroup, find_varying_keys, format_excluded_runs, group_seeds
from cpid.plots.labels import METHOD_KEYS, format_keys, get_display_width
from cpid.plots.loading import Run
from cpid.plots.ranking import count_verdicts, estimate_mean, find_best, is_feasible, partition_competitors

TRAINING_COST_KEYS = ("last_iterate_cost", "cost_excess")
"""Summary keys that describe training. Tables show them beside the delivered policy's results, and rank by neither."""
_SOLVER_KEYS = ("gap", "backups", "error", "relative_error")
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
    | {"γ": r"$\gamma$", "η": r"$\eta$", "ε": r"$\varepsilon$", "λ": r"$\lambda$", "ν": r"$\nu$", "β": r"$\beta$"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
)

type Cells = list[list[str]]
"""The header, followed by the rows."""


class BoldCell(str):
    """A cell that Markdown and LaTeX render in bold."""


def build_results_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Return a row for each configuration among `runs`.

    The columns are `method` unless only other settings vary, the settings that vary, `seeds`, each result with its
    `_ci95`, the verdict counts `met` and `not_met` if any run has a verdict, `feasible`, `best` and `other_runs`.
    """
    keys = ["label"] * any("label" in run.config for run in runs) + ["env"] * any(run.task_overrides for run in runs)
    keys = list(dict.fromkeys([*keys, *find_varying_keys(runs)])) or ["algo"]
    suffixes = sorted({suffix for run in runs for suffix in run.cost_suffixes})
    cost_keys = [key + suffix for key in STATISTIC_KEYS.values() for suffix in suffixes]
    policy_keys = _select_reported_keys(runs, ["return", *cost_keys, *_list_info_keys(runs)])
    training_keys = _select_reported_keys(
        runs, [*(key + suffix for key in TRAINING_COST_KEYS for suffix in suffixes), *_SOLVER_KEYS]
    )
    groups, rows = group_seeds(runs), []
    has_verdicts = any(map(count_verdicts, groups))
    best_groups = {best for competitors in partition_competitors(groups) for best in find_best(competitors)[:1]}
    for seed_group in groups:
        row: dict[str, Any] = {} if set(keys).isdisjoint(METHOD_KEYS) else {"method": seed_group.format_method()}
        row |= {key: seed_group.config.get(key) for key in keys}
        row |= {"seeds": len(seed_group.finished_runs)} | _estimate_means(seed_group, policy_keys)
        if has_verdicts:
            verdicts = count_verdicts(seed_group)
            row |= {key: verdicts[key.replace("_", " ")] if verdicts else None for key in ("met", "not_met")}
        row |= _estimate_means(seed_group, training_keys)
        row |= {"feasible": is_feasible(seed_group), "best": seed_group in best_groups}
        rows.append(row | {"other_runs": format_excluded_runs([seed_group])})
    return pd.DataFrame(rows).astype({"met": "Int64", "not_met": "Int64"} if has_verdicts else {})


def _list_info_keys(runs: Sequence[Run]) -> list[str]:
    """Return the summary keys that hold the means of `env.info_keys`, and not their intervals."""
    entries = (entry for run in runs for entry in run.summary.items())
    return sorted({key for key, value in entries if key.startswith("info_") and isinstance(value, int | float)})


def _select_reported_keys(runs: Sequence[Run], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if any(run.summary.get(key) is not None for run in runs)]


def _estimate_means(seed_group: SeedGroup, keys: Sequence[str]) -> dict[str, float]:
    columns = {}
    for key in keys:
        columns[key], columns[f"{key}_ci95"] = estimate_mean(seed_group, key)
    return columns


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` atomically to `path`, escaping text that a spreadsheet would evaluate as a formula."""
    text_columns = table.select_dtypes(exclude=["number", "bool"])
    escaped = table.assign(**{name: text_columns[name].map(spreadsheets.escape_formula) for name in text_columns})
    with open_atomic(path) as file:
        escaped.to_csv(file, index=False, lineterminator="\n")


def format_results_table(table: pd.DataFrame) -> Cells:
    """Format the results `table` for display, with each mean and its interval in one cell."""
    keys = list(table.columns[: table.columns.get_loc("seeds") + 1])
    # `method` replaces the settings that it is made of, unless it is ambiguous, as with `label=CPO` and `algo=cpo`.
    method_keys = [key for key in keys if key in METHOD_KEYS]
    if method_keys and table["method"].nunique() == len(table[["method", *method_keys]].drop_duplicates()):
        keys = [key for key in keys if key not in method_keys]
    columns = [[header, *map(_format_cell, table[key])] for key, header in format_keys(keys).items()]
    for key in table:
        if f"{key}_ci95" in table:
            columns.append(
                [key.replace("_", " "), *map(format_estimate, table[key], table[f"{key}_ci95"], strict=True)]
            )
        elif key == "met":
            counts = table[["met", "not_met", "seeds"]].itertuples(index=False)
            columns.append([key, *(format_verdict_counts(*row_counts) for row_counts in counts)])
    columns.append(["feasible", *map(_format_feasibility, table.to_dict("records"))])
    if (table["other_runs"] != "").any():
        columns.append(["other runs", *table["other_runs"]])
    return [list(row) for row in zip(*columns, strict=True)]


def _format_feasibility(row: dict[Any, Any]) -> str:
    if not row["seeds"]:
        return ""
    if row["feasible"]:
        return "best" if row["best"] else "yes"
    if row["best"]:
        return "no (least error)"
    return "borderline" if row.get("not_met") == 0 else "no"


def format_verdict_counts(met_count: int, not_met_count: int, seed_count: int) -> str:
    """Return text such as "3 of 5 (1 not met)", where the remaining seed is borderline, or "" for missing counts."""
    if pd.isna(met_count):
        return ""
    return f"{met_count} of {seed_count}" + f" ({not_met_count} not met)" * bool(not_met_count)


def format_verdicts(seed_group: SeedGroup) -> str:
    """Return `format_verdict_counts` of the finished runs of `seed_group`, or "" if they have no verdict."""
    verdicts, seed_count = count_verdicts(seed_group), len(seed_group.finished_runs)
    return format_verdict_counts(verdicts["met"], verdicts["not met"], seed_count) if verdicts else ""


def _format_cell(value: Any) -> str:
    return "" if pd.isna(value) else f"{value:.12g}" if isinstance(value, float) else " ".join(str(value).split())


def format_estimate(mean: float, half_width: float) -> str:
    """Return "mean ± half_width", omitting whatever is NaN."""

    def format_number(value: float, digit_count: int) -> str:
        return f"{value:,.0f}" if 10**digit_count <= abs(value) < 1e9 else f"{value:.{digit_count}g}"

    if math.isnan(mean):
        return ""
    return format_number(mean, 4) + ("" if math.isnan(half_width) else f" ± {format_number(half_width, 2)}")


def format_text(table: Cells) -> str:
    """Return `table` as left-aligned plain text."""
    widths = [max(map(get_display_width, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        "  ".join(
            cell + " " * (width - get_display_width(cell)) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in table
    )


def _escape_cells(table: Cells, escape: Callable[[str], str], bold_template: str) -> Cells:
    return [
        [(bold_template if isinstance(cell, BoldCell) else "%s") % escape(" ".join(cell.split())) for cell in row]
        for row in table
    ]


def format_markdown(table: Cells) -> str:
    """Return `table` as Markdown, with its text escaped."""
    header, *rows = _escape_cells(table, partial(re.sub, r"[\\`*_|<>\[\]$&~]", r"\\\g<0>"), "**%s**")
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def format_latex(table: Cells) -> str:
    """Return `table` as a LaTeX tabular, with its text escaped. It requires the booktabs package."""
    header, *rows = _escape_cells(table, lambda cell: cell.translate(_LATEX_ESCAPES), r"\textbf{%s}")
    header = [re.sub(r"^K\\_([PID])$", r"$K_\1$", cell) for cell in header]
    header_line, *row_lines = [" & ".join(row) + r" \\" for row in (header, *rows)]
    lines = [r"\toprule", header_line, r"\midrule", *row_lines, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{'l' * len(header)}}}", *lines, r"\end{tabular}", ""])
