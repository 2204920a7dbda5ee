"""Tables and figures under `cost_measure=cvar` and `cost_measure=chance`."""

from pathlib import Path

import numpy as np
import pytest
from fake_runs import get_legend_labels, read_output, read_task_table, run_plot, update_run, write_run

import cpid
from cpid.plots import figures, loading, run_figure, tables

KEYS = {"cvar": "cost_cvar", "chance": "violation_probability"}


def write_tail_run(name, cost_measure, value, verdict="met", risk_level=0.1, final_return=2, **settings):
    """Write a run whose mean cost of 5 is far within the limit of 25, and whose constrained statistic is `value`."""
    measure, key = {"cost_measure": cost_measure, "risk_level": risk_level}, KEYS[cost_measure]
    directory = write_run(name, [1, 1, final_return], cost=5.0, **measure, **settings)
    summary = measure | {key: value, f"{key}_interval": [0, value], "verdict": verdict}
    return update_run(directory, summary, {key: [np.nan, value, value], "cost_target": 4.0})


def draw_run_figure(directory, monkeypatch):
    """Return the final value of each line, by its panel's y label and its own label."""
    drawn = []
    monkeypatch.setattr(run_figure, "apply_fallback_fonts", drawn.append)
    run_figure.write_run_figure(directory, Path("curves.png"))
    return {
        axes.get_ylabel(): [(line.get_label().partition("_child")[0], line.get_ydata()[-1]) for line in axes.lines]
        for axes in drawn[0].axes
    }


def get_thresholds(axes):
    return [line.get_ydata()[-1] for line in axes.lines if line.get_drawstyle() == "steps-post"]


@pytest.mark.parametrize(("cost_measure", "values"), [("cvar", [40, 20]), ("chance", [0.2, 0.05])])
def test_results_show_and_rank_by_the_constrained_statistic(cost_measure, values):
    write_tail_run("a", cost_measure, values[0], "not met", final_return=9, label="A")
    write_tail_run("b", cost_measure, values[1], label="B")
    results = tables.build_results_table(loading.find_runs([Path("runs")]))
    assert results[["cost", KEYS[cost_measure], "met", "best"]].to_numpy().tolist() == [
        [5, values[0], 0, False],
        [5, values[1], 1, True],
    ]


def test_measures_and_risk_levels_are_neither_pooled_nor_ranked_together():
    write_run("a", seed=0, cost_measure="mean", risk_level=None)
    write_tail_run("b", "cvar", 20, seed=1)
    write_tail_run("c", "cvar", 20, seed=2, risk_level=0.2)
    write_tail_run("d", "chance", 0.05, seed=3)
    figure = run_plot()["curves"]
    assert read_output("results")[["seeds", "feasible", "best"]].to_numpy().tolist() == [[1, True, False]] * 4
    assert list(cpid.load("runs")["setting"].unique()) == [
        "cost_measure = mean",
        "cost_measure = cvar, risk_level = 0.1",
        "cost_measure = cvar, risk_level = 0.2",
        "cost_measure = chance, risk_level = 0.1",
    ]
    assert {axes.get_ylabel(): get_thresholds(axes) for axes in figure.axes} == {
        "Return": [],
        "Cost": [25],
        "Cost CVaR": [25],
        "P(cost > limit)": [0.1],
        "λ": [],
    }
    assert read_output("curves").query("metric == 'violation_probability'")["value"].tolist() == [0.05] * 2


def test_mean_cost_has_no_limit_under_a_tail_measure():
    write_tail_run("a", "chance", 0.05)
    figure = run_plot()["curves"]
    assert list(map(get_thresholds, figure.axes)) == [[], [], [0.1], []]
    assert get_legend_labels(figure)[-1] == "risk level"


def test_comparison_keeps_each_statistic_apart(monkeypatch):
    monkeypatch.setattr(figures, "generate_plots", lambda *_: ())
    for task in ("CarGoal1", "PointGoal1"):
        for label in "AB":
            settings = {"label": label, "env": {"name": f"Safety{task}"}}
            write_run(f"0{task}{label}", **settings)
            write_tail_run(f"1{task}{label}", "cvar", 15, **settings)
            write_tail_run(f"2{task}{label}", "chance", 0.02, risk_level=0.05, **settings)
    grid = run_plot()["tasks"]
    assert [row[:3] for row in read_task_table()[:9:3]] == [
        ["CarGoal1, cost_measure = mean", "return / cost", "**2 / 20**"],
        ["CarGoal1, cost_measure = cvar, risk_level = 0.1", "return / cost cvar", "**2 / 15**"],
        ["CarGoal1, cost_measure = chance, risk_level = 0.05", "return / violation probability", "**2 / 0.02**"],
    ]
    assert [(axes.get_ylabel(), axes.lines[0].get_ydata()[-1], *get_thresholds(axes)) for axes in grid.axes[5:8]] == [
        ("Cost", 20, 25),
        ("Cost CVaR", 15, 25),
        ("P(cost > limit)", 0.02, 0.05),
    ]
    for suffix, expected in (("", 20 / 25), ("_cvar_0.1", 15 / 25), ("_chance_0.05", 0.02 / 0.05)):
        means = read_output(f"interquartile_mean{suffix}").query("measure != 'return'")
        assert means[["iqm", "tasks"]].to_numpy() == pytest.approx(np.array([[expected, 2]] * 2))


@pytest.mark.parametrize(
    ("cost_measure", "y_label", "value", "threshold"),
    [("cvar", "Cost CVaR", 20, ("limit", 25)), ("chance", "P(cost > limit)", 0.05, ("risk level", 0.1))],
)
def test_run_figure_draws_the_statistic_against_its_threshold(monkeypatch, cost_measure, y_label, value, threshold):
    lines = draw_run_figure(write_tail_run("a", cost_measure, value), monkeypatch)
    assert lines[y_label] == [("", value), threshold]
    assert lines["Mean cost"] == [("", 5), ("target", 4)]


@pytest.mark.parametrize(("targets", "expected"), [([18, 27], [("target", 27)]), ([np.nan, 25], [])])
def test_run_figure_draws_a_target_that_differs_from_the_limit(monkeypatch, targets, expected):
    directory = update_run(write_run("a"), metrics={"cost_target": targets})
    assert draw_run_figure(directory, monkeypatch)["Cost"] == [("", 20), ("limit", 25), *expected]


def test_statistic_and_target_are_neither_constraints_nor_multiplier_terms(monkeypatch):
    settings = {"cost_limit": {"a": 10, "b": 30}, "multiplier": {"_target_": "Rule"}}
    summary = {"return": 1, "verdict": "met", "cost_a": 1, "cost_b": 2, "cost_cvar_a": 8, "cost_cvar_b": 24}
    directory = write_run("a", summary=summary, cost_measure="cvar", risk_level=0.1, **settings)
    for name, limit in settings["cost_limit"].items():
        columns = {"cost": 1, "cost_cvar": 0.8 * limit, "cost_target": 2, "cost_limit": limit, "lambda": 1, "trend": 3}
        update_run(directory, metrics={f"{key}_{name}": value for key, value in (columns | {"u": 0.5}).items()})
    lines = draw_run_figure(directory, monkeypatch)
    assert lines["Cost CVaR"] == [("a", 8), ("", 10), ("b", 24), ("limit", 30)]
    assert lines["Terms of λ"] == [("trend a", 3), ("trend b", 3)]
    y_labels = [axes.get_ylabel() for axes in run_plot()["curves"].axes]
    assert y_labels == ["Return", "Cost a", "Cost CVaR a", "λ a", "Cost b", "Cost CVaR b", "λ b"]
    assert read_output("results")[["cost_cvar_a", "cost_cvar_b"]].to_numpy().tolist() == [[8, 24]]
