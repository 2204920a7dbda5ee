"""Train the defaults on every scored task, update docs/scores.csv, and print the table of docs/benchmarks.md.

    python scripts/benchmarks/scores.py [DIR] [--no-training]

It resumes an interrupted sweep. One policy of each robot is also scored on the official engine. A task's new
scores replace its rows that have no verdict, which are of uncalibrated runs.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pandas as pd
from compare_gains import compute_smoothed_excess

from cpid.core import stats
from cpid.plots import loading, tables
from cpid.safe_rl.config import ActionMode

SCORES_PATH = Path(__file__).parents[2] / "docs/scores.csv"
KEY_COLUMNS = ["task", "engine", "seed"]
OFFICIAL_ENGINE_TASKS = {"PointGoal1", "CarGoal1", "RacecarGoal1", "AntGoal1", "DoggoGoal1", "HopperVelocity"}
OFFICIAL_ENGINE_SEED = 50
TABLE_HEADER = ["Task", "Return", "Cost", "Met", "Mean action", "Last iterate's cost", "Excess", "Swing", "Minutes"]


def run_module(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], check=True)


def build_score_rows(run: loading.Run, may_evaluate: bool) -> list[dict]:
    task, seed, costs = run.config["env"].removeprefix("Safety"), run.config["seed"], run.metrics["cost"]
    scores, evaluation = {"fast": run.summary}, run.directory.path / "evaluation.json"
    if may_evaluate and task in OFFICIAL_ENGINE_TASKS and seed == OFFICIAL_ENGINE_SEED and not evaluation.exists():
        run_module("cpid.cli.evaluate", run.directory.path, "--engine", "official")
    if evaluation.exists():
        scores["official"] = json.loads(evaluation.read_bytes())[ActionMode(run.summary["action_mode"]).label]
    training = {
        "last_iterate_cost": run.summary["last_iterate_cost"],
        "smoothed_excess": compute_smoothed_excess(run),
        "swing": costs.tail(len(costs) // 2).std(),
        "training_minutes": run.summary["seconds"] / 60,
    }
    rows = []
    for engine, score in scores.items():
        row = {"task": task, "seed": seed, "engine": engine}
        for key in ("return", "cost"):
            row |= {key: score[key], f"{key}_ci95": score[f"{key}_interval"][1] - score[key]}
        row |= {"episodes": score["episodes"], "verdict": score["verdict"], "action_mode": run.summary["action_mode"]}
        rows.append(row | training)
    return rows


def merge_scores(new_scores: pd.DataFrame, stored_scores: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of both, preferring `new_scores`. A task's rows either all have a verdict or all lack one."""
    scores = pd.concat([new_scores, stored_scores], ignore_index=True).drop_duplicates(KEY_COLUMNS)
    if "verdict" in scores:
        has_verdict = scores["verdict"].notna()
        scores = scores[has_verdict | ~scores["task"].isin(scores.loc[has_verdict, "task"])]
    return scores.sort_values(KEY_COLUMNS)


def format_mean(values: pd.Series) -> str:
    return stats.format_interval(*stats.compute_mean_interval(values.to_numpy()))


def print_table(scores: pd.DataFrame) -> None:
    table = [TABLE_HEADER]
    for task, rows in scores[scores["engine"] == "fast"].groupby("task"):
        cells = [task, format_mean(rows["return"]), format_mean(rows["cost"])]
        if "verdict" in rows and rows["verdict"].notna().all():
            verdicts, mean_action_count = Counter(rows["verdict"]), sum(rows["action_mode"] == ActionMode.DETERMINISTIC)
            cells += [
                tables.format_verdict_counts(verdicts["met"], verdicts["not met"], len(rows)),
                f"{mean_action_count} of {len(rows)}",
                format_mean(rows["last_iterate_cost"]),
                format_mean(rows["smoothed_excess"]),
            ]
        else:
            cells += [f"? of {len(rows)}", "", "", ""]
        table.append([*cells, f"{rows['swing'].max():.1f}", f"{rows['training_minutes'].median():.1f}"])
    print(tables.format_markdown(table), end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("outputs/paper/scores"))
    parser.add_argument("--no-training", action="store_true", help="take only the scores that the directory has")
    arguments = parser.parse_args()
    if should_train := not arguments.no_training:
        run_module("cpid.run", "-m", "experiment=scores", f"hydra.sweep.dir={arguments.directory}")
    finished = [run for run in loading.find_runs([arguments.directory]) if run.status == "finished"]
    if tail_run := next((run for run in finished if run.statistic.is_tail), None):
        parser.error(f"{tail_run.directory.path} has cost_measure={tail_run.statistic.cost_measure}; expected mean")
    new_scores = pd.DataFrame([*build_score_rows(run, should_train) for run in finished])
    scores = merge_scores(new_scores, pd.read_csv(SCORES_PATH))
    scores.to_csv(SCORES_PATH, index=False, float_format="%.2f")
    print_table(scores)


if __name__ == "__main__":
    main()
