"""Every label identifies its runs."""

from pathlib import Path

import pytest
from conftest import run_expecting_success
from fake_runs import get_legend_labels, read_output, run_plot, write_run

import cpid


def load_labels():
    return list(cpid.load("runs").drop_duplicates("run")["setting"])


def test_legend_names_every_algo():
    for index, (algo, limit) in enumerate([("cpo", 5), ("pid_lagrangian", 5), ("pid_lagrangian", 9), ("trpo_pid", 9)]):
        write_run(str(index), base=(f"algo={algo}",), cost_limit=limit)
    assert get_legend_labels(run_plot()["return_against_excess"]) == [
        "CPO, limit = 5",
        "TRPO-PID, limit = 9",
        "PID-Lagrangian, limit = 5",
        "PID-Lagrangian, limit = 9",
    ]


@pytest.mark.parametrize(
    ("settings_by_run", "expected"),
    [
        ([{"label": "A", "cost_limit": 5}, {"label": "B", "cost_limit": 9}], ["A, limit = 5", "B, limit = 9"]),
        ([{"label": "A", "kp": 0}, {"kp": 1}], ["A", "pid_lagrangian, K_P = 1"]),
        (
            [{"update": {"_target_": "rules.Custom"}, "cost_limit": 5}, {"cost_limit": 9}],
            ["Custom, limit = 5", "pid_lagrangian, limit = 9"],
        ),
        (
            [{"kp": 0, "algo": {"max_lambda": 6}}, {"kp": 1}],
            ["K_P = 0, max_lambda = 6", "K_P = 1, max_lambda = null"],
        ),
        (
            [{key: {"_target_": "C", "size": size} for key in ("update", "network")} for size in (1, 2)],
            ["update.size = 1, network.size = 1", "update.size = 2, network.size = 2"],
        ),
        (
            [{"label": "PID-Lagrangian"}, {}],
            [f"PID-Lagrangian, run = {Path('runs/0')}", f"pid_lagrangian, run = {Path('runs/1')}"],
        ),
    ],
)
def test_label_shows_what_distinguishes_a_run(settings_by_run, expected):
    for index, settings in enumerate(settings_by_run):
        write_run(str(index), **settings)
    assert load_labels() == expected


def test_label_omits_defaults_of_algo_and_env():
    for algo in ("cpo", "pid_lagrangian"):
        for env in ("SafetyCarGoal1", "SafetyAntVelocity"):
            write_run(algo + env, base=(f"algo={algo}", f"env={env}"))
    assert set(cpid.load("runs").query("env == 'SafetyCarGoal1'")["setting"]) == {
        "cpo, SafetyCarGoal1",
        "pid_lagrangian, SafetyCarGoal1",
    }


def test_initial_lambda_includes_head_start():
    for index, (initial_lambda, head_start) in enumerate([(0, 1), (1, 0), (0, 0), (1, 1)]):
        write_run(str(index), seed=index, algo={"initial_lambda": initial_lambda, "head_start": head_start})
    assert load_labels() == [f"initial_lambda = {value}" for value in (1, 1, 0, 2)]
    assert cpid.load("runs").drop_duplicates("run")["algo.initial_lambda"].tolist() == [1, 1, 0, 2]
    run_plot()
    results = read_output("results")
    assert results[["algo.initial_lambda", "seeds"]].to_numpy().tolist() == [[0, 1], [1, 2], [2, 1]]
    assert "algo.head_start" not in results


def test_initial_lambda_of_a_custom_rule_includes_head_start():
    for value in (0, 2):
        write_run(str(value), multiplier={"_target_": "Rule", "initial_lambda": value}, algo={"head_start": 1})
    assert load_labels() == ["initial_lambda = 1", "initial_lambda = 3"]


def test_initial_lambda_is_shown_if_it_differs_between_algos():
    for algo, head_start in (("cup", 0.2), ("focops", 1)):
        write_run(algo, base=(f"algo={algo}",), algo={"head_start": head_start})
    assert load_labels() == ["cup, initial_lambda = 0.2", "focops, initial_lambda = 1"]


def test_td_legend_shows_different_problems(run_sweeps_in_process):
    for algo, discount in (("td", 0.9), ("pid_td", 0.99)):
        arguments = f"algo={algo}", f"discount={discount}", "env=ChainWalk", "algo.runs=2", "total_steps=100"
        run_expecting_success(*arguments, f"hydra.run.dir=runs/{algo}")
    assert get_legend_labels(run_plot()["relative_error"]) == ["TD, γ = 0.9", "PID TD, fixed, γ = 0.99"]


def test_grid_panel_titles_omit_the_gain_on_the_axis(run_sweeps_in_process):
    for gain in ("kp", "ki"):
        grid = f"algo.grid={{{gain}:[0.1,0.9,2]}}"
        run_expecting_success("algo=pid_vi", "env=ChainWalk", grid, "max_iterations=4", f"hydra.run.dir=runs/{gain}")
    assert [axes.get_title() for axes in run_plot()["one_gain"].axes] == ["", ""]


def test_long_labels_stay_inside_the_figure():
    for index in (1, 2):
        write_run(str(index), label=f"_method {index}", cost_limit=index, total_steps=index * 10**6, discount=index / 3)
    figure = run_plot()["return_against_excess"]
    figure.draw_without_rendering()
    assert get_legend_labels(figure)[0] == "_method 1, γ = 0.333333333333, total_steps = 1000000, limit = 1"
    assert figure.bbox.containsx(figure.legends[0].get_window_extent().x0)
