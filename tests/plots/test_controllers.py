"""Evaluated controllers in tables, and `cpid.load_results`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from conftest import call_command, run_expecting_error
from fake_runs import read_output, read_task_table, run_plot, update_run, write_controller, write_run

import cpid
from cpid.plots import figures, loading, tables
from cpid.plots.comparison import Comparison

GYM_ENV = {"name": "Gym", "id": "Env-v0", "kwargs": {}}


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    monkeypatch.setattr(figures, "generate_plots", lambda *_: ())
    monkeypatch.setattr(Comparison, "generate_plots", lambda *_: ())


def format_results():
    runs = loading.find_runs([Path("runs")], with_controllers=True)
    return tables.format_results_table(tables.build_results_table(runs))


def test_controller_has_a_row_and_adds_no_settings_columns():
    for seed in (0, 1):
        write_run(str(seed), [2], seed=seed)
    write_controller("controller", 1, 10)
    assert format_results() == [
        ["method", "seeds", "return", "cost", "met", "last iterate cost", "cost excess", "feasible"],
        ["PID-Lagrangian", "2", "2 ± 0", "20 ± 0", "2 of 2", "20 ± 0", "1 ± 0", "best"],
        ["Base stock", "1", "1", "10", "1 of 1", "", "", "yes"],
    ]


@pytest.mark.parametrize(
    ("entries", "expected_column"),
    [
        ({}, None),
        ({"cost_limit": 5}, "limit"),
        ({"env": GYM_ENV | {"kwargs": {"demand": 12}}}, "demand"),
        ({"env": GYM_ENV | {"cost_key": "crash"}}, "cost_key"),
        ({"cost_measure": "cvar", "risk_level": 0.1}, "cost_measure"),
    ],
)
def test_controller_competes_only_on_the_same_env_and_limit(entries, expected_column):
    write_run("a", [2], env=GYM_ENV | {"cost_key": "cost", "info_keys": ["stock"]})
    write_controller("controller", 9, **{"env": GYM_ENV} | entries)
    header, *rows = format_results()
    assert [row[-1] for row in rows] == ["yes", "yes" if expected_column else "best"]
    assert header[1] == (expected_column or "seeds")


def test_controller_does_not_compete_with_a_run_whose_limit_changes():
    write_run("a", algo={"limit_changes": [[100, 5]]}), write_controller("controller", 9)
    assert [row[-1] for row in format_results()[1:]] == ["yes", "yes"]


def test_controller_without_a_label_is_named_after_its_directory():
    write_controller("heuristic", label=None)
    assert format_results()[1][0] == "heuristic"


def test_controller_is_not_pooled_with_a_run_of_the_same_label():
    write_run("a", label="Base stock", seed=1), write_controller("controller")
    assert [row[1] for row in format_results()[1:]] == ["1", "1"]


def test_controller_may_be_a_further_argument():
    write_run("a")
    shutil.move(write_controller("controller").parent, "elsewhere")
    run_plot("elsewhere", "--out", "runs/figures")
    assert read_output("results")["method"].tolist() == ["PID-Lagrangian", "Base stock"]


def test_task_table_has_a_column_for_each_matching_controller():
    for env in ("SafetyCarGoal1", "SafetyPointGoal1"):
        for label in "AB":
            write_run(env + label, label=label, env={"name": env})
    write_controller("car", 9, env={"name": "SafetyCarGoal1"})
    write_controller("other", label="Other limit", env={"name": "SafetyCarGoal1"}, cost_limit=3)
    output = call_command("plot", "runs").out
    assert [row[2:] for row in read_task_table()[::3]] == [
        ["2 / 20", "2 / 20", "**9 / 10**"],
        ["**2 / 20**", "**2 / 20**", ""],
    ]
    assert "see results.md: Other limit." in output
    assert "excludes" not in output


@pytest.mark.parametrize(
    ("content", "expected"), [("{", "is damaged"), ('{"format": 5}', "is damaged"), ('{"format": 999}', "upgrade cpid")]
)
def test_unreadable_controller_file_is_named(content, expected):
    (path := write_controller("controller")).write_text(content)
    error = run_expecting_error("runs", command="plot")
    assert str(path) in error
    assert expected in error


def test_load_results_has_one_row_for_each_run_and_controller():
    summary = {"return_interval": [1, 3], "cost_interval": None, "versions": {"cpid": "1"}, "info_stock": 7}
    update_run(write_run("a", [5, 2], kp=0.1, seed=3), summary)
    write_run("b", status="failed", kp=1)
    write_controller("c", 4)
    table = cpid.load_results("runs")
    expected = {
        "run": [str(Path("runs", name)) for name in "abc"],
        "status": ["finished", "failed", "finished"],
        "method": ["PID-Lagrangian", "PID-Lagrangian", "Base stock"],
        "seed": [3, 0, 0],
        "kp": [0.1, 1, None],
        "return": [2, None, 4],
        "return_high": [3, None, 5],
        "cost_low": [None, None, 9],
        "info_stock": [7, None, None],
        "verdict": ["met", None, "met"],
    }
    pd.testing.assert_frame_equal(table[list(expected)], pd.DataFrame(expected))
    assert table.filter(regex="versions|format|total_steps").columns.empty
    assert cpid.load("runs")["run"].nunique() == 2


def test_load_results_does_not_read_metrics():
    (write_run("a").path / "metrics.csv").write_bytes(b"\xff\n")
    assert cpid.load_results("runs")["return"].tolist() == [2]
