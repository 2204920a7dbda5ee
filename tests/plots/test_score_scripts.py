"""The benchmark scripts that tabulate deep runs."""

import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
from fake_runs import update_run, write_run

SCORES_WITHOUT_VERDICTS = """\
task,seed,engine,return,return_ci95,cost,cost_ci95,episodes,swing,training_minutes
CarGoal1,0,fast,33.00,1.00,27.00,2.00,1000,5.00,3.00
PointGoal1,0,fast,99.00,1.00,99.00,2.00,1000,4.00,1.00
PointGoal1,0,official,99.00,1.00,99.00,2.00,100,4.00,1.00
"""


@pytest.fixture(autouse=True)
def _add_scripts_to_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts" / "benchmarks")
    monkeypatch.setattr(import_module("scores"), "SCORES_PATH", Path("scores.csv"))
    Path("scores.csv").write_text(SCORES_WITHOUT_VERDICTS)


def run_script(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, "runs", *arguments])
        import_module(name).main()


def write_calibrated_runs():
    """Each has four logged costs of mean 28, so its smoothed excess over the limit of 25 is 4 × 3."""
    for seed, verdict, action_mode in ((50, "met", "deterministic"), (51, "borderline", "stochastic")):
        summary = {"verdict": verdict, "action_mode": action_mode, "last_iterate_cost": 27, "episodes": 100}
        summary |= {"return_interval": [1, 3], "cost_interval": [19, 22], "seconds": 120}
        update_run(write_run(str(seed), [2] * 4, seed=seed), summary, {"cost": [20, 36] * 2})


def test_scores_replace_the_rows_without_a_verdict_of_the_same_task(capsys):
    write_calibrated_runs()
    for _ in range(2):  # The second call reads what the first wrote.
        run_script("scores", "--no-training")
        car_row, point_row = (line.split(" | ")[1:7] for line in capsys.readouterr().out.splitlines()[2:])
        assert car_row == ["33.00", "27.00", "? of 1", "", "", ""]
        assert point_row == ["2.00 ± 0.00", "20.00 ± 0.00", "1 of 2", "1 of 2", "27.00 ± 0.00", "12.00 ± 0.00"]
    columns = ["task", "seed", "verdict", "action_mode", "last_iterate_cost", "smoothed_excess"]
    assert pd.read_csv("scores.csv")[columns].astype(object).fillna("").to_numpy().tolist() == [
        ["CarGoal1", 0, "", "", "", ""],
        ["PointGoal1", 50, "met", "deterministic", 27, 12],
        ["PointGoal1", 51, "borderline", "stochastic", 27, 12],
    ]


def test_scores_reject_a_tail_measure(capsys):
    write_run("a", cost_measure="cvar", risk_level=0.1)
    with pytest.raises(SystemExit):
        run_script("scores", "--no-training")
    assert "cost_measure=cvar; expected mean" in capsys.readouterr().err
    assert Path("scores.csv").read_text() == SCORES_WITHOUT_VERDICTS


def test_compare_gains_prints_test_results_and_then_training(capsys):
    write_calibrated_runs()
    run_script("compare_gains")
    assert capsys.readouterr().out.split(" | ")[1:7] == [
        "return 2.00 ± 0.00",
        "cost 20.00 ± 0.00",
        "met 1 of 2",
        "last iterate cost 27.00 ± 0.00",
        "late cost 28.00 ± 0.00",
        "excess 12.00 ± 0.00",
    ]


def test_compare_gains_measures_the_constrained_statistic(capsys):
    directory = write_run("a", [2] * 4, cost_measure="chance", risk_level=0.1)
    update_run(directory, {"violation_probability": 0.05}, {"violation_probability": [0.2, 0.4] * 2})
    run_script("compare_gains")
    assert {"violation probability 0.0500", "excess 0.800"} <= set(capsys.readouterr().out.split(" | "))
