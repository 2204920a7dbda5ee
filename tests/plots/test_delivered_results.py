"""Tables rank deep runs by the test results and verdicts of their delivered policies."""

from pathlib import Path

import pytest
from conftest import call_command
from fake_runs import read_output, read_task_table, run_plot, update_run, write_run

from cpid.plots import figures, loading, tables

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _skip_per_task_figures(monkeypatch):
    monkeypatch.setattr(figures, "generate_plots", lambda *_: ())


def format_results(*directories):
    results = tables.build_results_table(loading.find_runs(list(map(Path, directories or ["runs"]))))
    header, *rows = tables.format_results_table(results)
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("verdicts", "expected_met", "expected_feasible"),
    [
        (["met"], "1 of 1", "yes"),
        (["met", "met", "borderline"], "2 of 3", "yes"),
        (["met", "borderline"], "1 of 2", "borderline"),
        (["met", "met", "not met"], "2 of 3 (1 not met)", "no"),
    ],
)
def test_feasible_requires_a_majority_of_met_and_no_violation(verdicts, expected_met, expected_feasible):
    for seed, verdict in enumerate(verdicts):
        update_run(write_run(str(seed), seed=seed), {"verdict": verdict})
    (row,) = format_results()
    assert (row["met"], row["feasible"]) == (expected_met, expected_feasible)


@pytest.mark.parametrize("noisy_cost", [24.9, 25.1])
def test_ranking_does_not_depend_on_the_side_of_a_noisy_cost(noisy_cost):
    update_run(write_run("a", [9], cost=noisy_cost, label="A"), {"verdict": "borderline"})
    calibrated = write_run("b", [8], cost=noisy_cost, label="B", algo={"calibrate": True})
    update_run(calibrated, {"cost": 19, "verdict": "met", "last_iterate_cost": noisy_cost})
    write_run("c", [7], label="C")
    assert [row["feasible"] for row in format_results()] == ["borderline", "best", "yes"]


def test_last_iterate_and_excess_are_shown_beside_the_delivered_policy():
    for env in ("SafetyCarGoal1", "SafetyPointGoal1"):
        write_run(f"{env}A", [9], cost=30, label="A", env={"name": env}, algo={"calibrate": False})
        calibrated = write_run(f"{env}B", [8], label="B", env={"name": env}, algo={"calibrate": True})
        update_run(calibrated, {"last_iterate_cost": 27, "last_iterate_return": 10, "cost_excess": 5})
    run_plot()
    columns = ["return", "cost", "met", "not_met", "last_iterate_cost", "cost_excess", "best"]
    assert read_output("results").query("env == 'SafetyCarGoal1'")[columns].to_numpy().tolist() == [
        [9, 30, 0, 1, 30, 1, False],
        [8, 20, 1, 0, 27, 5, True],
    ]
    assert read_task_table()[:3] == [
        ["CarGoal1", "return / cost", "9 / 30", "**8 / 20**"],
        ["", "met", "0 of 1 (1 not met)", "1 of 1"],
        ["", "last iterate cost / cost excess", "30 / 1", "27 / 5"],
    ]


def test_each_named_constraint_has_its_own_columns():
    summary = {"return": 1, "verdict": "borderline", "verdict_a": "met", "verdict_b": "borderline"}
    summary |= {"cost_a": 2, "cost_b": 3, "last_iterate_cost_a": 4, "last_iterate_cost_b": 5}
    write_run("a", cost_limit={"a": 9, "b": 9}, summary=summary | {"cost_excess_a": 6, "cost_excess_b": 7})
    assert list(format_results()[0].items())[3:] == [
        ("cost a", "2"),
        ("cost b", "3"),
        ("met", "0 of 1"),
        ("last iterate cost a", "4"),
        ("last iterate cost b", "5"),
        ("cost excess a", "6"),
        ("cost excess b", "7"),
        ("feasible", "borderline"),
    ]


def test_calibration_margin_separates_only_calibrated_runs():
    for seed, (calibrate, margin) in enumerate([(False, 0.25), (False, None), (True, 0.25), (True, None)]):
        write_run(str(seed), seed=seed, algo={"calibrate": calibrate, "calibration_margin": margin})
    assert [(row["calibrate"], row["seeds"]) for row in format_results()] == [("False", "2"), *[("True", "1")] * 2]


def test_calibration_is_shown_if_it_differs_between_algos():
    write_run("a", base=("algo=cpo",), algo={"calibrate": False})
    write_run("b", base=("algo=p3o",), algo={"calibrate": True})
    assert [row["calibrate"] for row in format_results()] == ["False", "True"]


def test_every_released_format_shares_a_table_with_new_runs():
    write_run("new", cost_measure="mean", risk_level=None, algo={"calibrate": True})
    directories = ["runs", *sorted(path for path in ROOT.glob("tests/runs/format_*/*") if path.name != "tail")]
    rows, runs = format_results(*directories), loading.find_runs(list(map(Path, directories)))
    assert "cost_measure" not in rows[0]
    assert {bool(row["met"]) for row in rows if row["seeds"] != "0"} == {True, False}
    for row in rows:
        assert bool(row["met"]) == bool(row["last iterate cost"])
    assert {run.kind for run in runs if "last_iterate_cost" in run.summary} == {"deep"}
    assert call_command("plot", *directories).code == 0
