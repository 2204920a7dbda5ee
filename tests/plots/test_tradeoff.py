"""The figure `return_against_cost`."""

import numpy as np
import pytest
from conftest import TINY_RUN, compose_jobs, run_expecting_success
from fake_runs import build_plots, get_legend_labels, get_legend_title, update_run, write_controller, write_run

import cpid
from cpid.plots import constrained
from cpid.plots.options import Band

NAME = "return_against_cost"
INTERVAL_COLUMNS = ["return_low", "return_high", "cost_low", "cost_high"]


@pytest.fixture(autouse=True)
def _skip_training_curves(monkeypatch):
    monkeypatch.setattr(constrained, "generate_plots", lambda *_: ())


def write_point(limit, final_return=2.0, cost=None, seed=0, algo="pid_lagrangian", name="", **settings):
    """Write a run whose training log, at a return of -99, differs from its test results."""
    cost = 0.8 * limit if cost is None else cost
    settings |= {"cost_limit": limit, "seed": seed}
    directory = write_run(f"{name}{algo}_{limit}_{seed}", [-99], cost=cost, base=(f"algo={algo}",), **settings)
    intervals = {"return_interval": [final_return - 0.5, final_return + 0.5], "cost_interval": [cost - 0.25, cost + 1]}
    is_finished = settings.get("status", "finished") == "finished"
    return update_run(directory, {"return": final_return} | intervals) if is_finished else directory


def get_curves(plot):
    lines = plot.figure.axes[0].lines
    return [line.get_xydata().tolist() for line in lines if line.get_linestyle() == "-"]


def get_markers(plot):
    """Return each marker's shape, and whether it is filled, by its position."""
    return {
        tuple(line.get_xydata()[0]): (line.get_marker(), line.get_markerfacecolor() != "white")
        for line in plot.figure.axes[0].lines
        if line.get_linestyle() == "None"
    }


def test_each_method_has_a_curve_of_test_results_in_order_of_the_limit():
    for limit, final_return, cost in ((25, 9, 7), (5, 3, 6), (10, 6, 8)):
        write_point(limit, final_return, cost)
        write_point(limit, final_return - 1, algo="cpo")
    plot = build_plots()[NAME]
    assert get_curves(plot) == [[[4, 2], [8, 5], [20, 8]], [[6, 3], [8, 6], [7, 9]]]
    assert [get_markers(plot)[point] for point in ((4, 2), (6, 3), (8, 6))] == [("o", True), ("o", False), ("s", True)]
    key = plot.figure.axes[0].get_legend()
    assert [text.get_text() for text in key.get_texts()] == ["Limit", "5", "10", "25"]
    assert [handle.get_marker() for handle in key.legend_handles[1:3]] == ["o", "s"]
    assert get_legend_labels(plot.figure) == ["CPO", "PID-Lagrangian", "not feasible"]


def test_single_seed_has_the_intervals_of_its_own_episodes():
    write_point(5, 3), write_point(10, 6)
    plot = build_plots()[NAME]
    assert plot.data[INTERVAL_COLUMNS].to_numpy().tolist() == [[2.5, 3.5, 3.75, 5], [5.5, 6.5, 7.75, 9]]
    bars = [collection.get_segments()[0].tolist() for collection in plot.figure.axes[0].collections]
    assert bars == [[[3.75, 3], [5, 3]], [[4, 2.5], [4, 3.5]]]
    assert get_legend_title(plot.figure) == "n = 1 for each method and limit\nbars: 95% interval over episodes"
    assert build_plots(band=Band.NONE)[NAME].data[INTERVAL_COLUMNS].isna().all(axis=None)


@pytest.mark.parametrize(("offsets", "half_width"), [((-1, 1), 1), ((-1, 0, 1), 4.302653 / 3**0.5)])
def test_several_seeds_have_intervals_over_seeds(offsets, half_width):
    for seed, offset in enumerate(offsets):
        write_point(5, 3 + offset, 4 + offset, seed), write_point(10, seed=seed)
    expected = [3 - half_width, 3 + half_width, 4 - half_width, 4 + half_width]
    assert build_plots()[NAME].data.loc[0, INTERVAL_COLUMNS].tolist() == pytest.approx(expected)


def test_figure_requires_several_limits_and_a_finished_run():
    write_point(5, status="running"), write_point(10, status="failed")
    assert not build_plots()
    write_point(5, algo="cpo", env={"name": "SafetyCarGoal1"}), write_point(5, env={"name": "SafetyCarGoal1"}, name="b")
    assert not build_plots()


def test_unfinished_runs_are_counted_and_not_plotted():
    write_point(5, 3), write_point(10, status="failed"), write_point(25, 9)
    update_run(write_point(25, seed=1, status="running"), {"return": 100, "cost": 1})
    plot = build_plots()[NAME]
    assert get_curves(plot) == [[[4, 3], [20, 9]]]
    assert get_legend_labels(plot.figure) == ["PID-Lagrangian (n = 0–1; 1 failed, 1 running)"]
    assert plot.data[["cost_limit", "seeds"]].to_numpy().tolist() == [[5, 1], [10, 0], [25, 1]]


def test_unconstrained_method_is_one_point_with_each_seed_once():
    for limit in (5, 10):
        write_point(limit)
        write_point(limit, 10, 50, seed=0, algo="ppo")
        write_point(limit, 20, 60, seed=1, algo="ppo", status="failed" if limit == 10 else "finished")
    plot = build_plots()[NAME]
    (point,) = plot.data.query("setting == 'ppo'").to_dict("records")
    assert (point["seeds"], point["return"], point["cost"], np.isnan(point["cost_limit"])) == (2, 15, 55, True)
    assert get_markers(plot)[55, 15] == ("X", True)


def test_each_env_has_its_own_figure_and_controller():
    for env in ("SafetyCarGoal1", "SafetyPointGoal1"):
        write_point(5, name=env, env={"name": env}), write_point(10, name=env, env={"name": env})
    write_controller("controller", 1, 12, env={"name": "SafetyCarGoal1"})
    plots = build_plots()
    assert {name: get_legend_labels(plot.figure) for name, plot in plots.items()} == {
        f"SafetyCarGoal1_{NAME}": ["PID-Lagrangian", "Base stock"],
        f"SafetyPointGoal1_{NAME}": ["PID-Lagrangian"],
    }
    plot = plots[f"SafetyCarGoal1_{NAME}"]
    assert get_markers(plot)[12, 1] == ("*", True)
    assert plot.data.query("setting == 'Base stock'")[INTERVAL_COLUMNS].to_numpy().tolist() == [[0, 2, 11, 14]]


def test_controller_alone_or_beside_one_limit_gets_the_figure():
    write_controller("controller", cost_limit=None, summary={"verdict": None})
    assert get_legend_labels(build_plots()[NAME].figure) == ["Base stock"]
    write_point(25)
    assert get_legend_labels(build_plots()[NAME].figure) == ["PID-Lagrangian", "Base stock"]


def test_controller_with_several_limits_has_a_curve():
    write_controller("a", 1, 4, cost_limit=5), write_controller("b", 3, 9, cost_limit=10)
    assert get_curves(build_plots()[NAME]) == [[[4, 1], [9, 3]]]


def test_each_tail_measure_has_its_own_figure():
    for limit in (5, 10):
        cvar_run = write_point(limit, cost=1, name="cvar", cost_measure="cvar", risk_level=0.1)
        update_run(cvar_run, {"cost_cvar": limit - 1, "cost_cvar_interval": [0, limit]})
        chance_run = write_point(limit, cost=limit / 5, name="chance", cost_measure="chance", risk_level=0.05)
        update_run(chance_run, {"violation_probability": 0.04})
    write_controller("controller")
    plots = build_plots()
    cvar_plot, chance_plot = plots.pop(f"{NAME}_cvar_0.1"), plots.pop(f"{NAME}_chance_0.05")
    assert not plots
    assert get_curves(cvar_plot) == [[[4, 2], [9, 2]]]
    assert cvar_plot.data["cost_cvar_high"].tolist() == [5, 10]
    assert get_legend_labels(cvar_plot.figure) == ["PID-Lagrangian", "Base stock (not evaluated on this cost)"]
    assert get_curves(chance_plot) == [[[1, 2], [2, 2]]]
    assert chance_plot.figure.axes[0].get_xlabel() == "Mean cost, with P(cost > limit) ≤ 0.05"
    assert get_markers(chance_plot)[10, 1] == ("*", True)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ([(1, 7), (2, 7)], {"a": [[1, 2]]}),
        ([(1, 7), (2, 8)], {"a": [[1, 2]], "b": [[7, 8]]}),
        ([(1, 7), (2, 7), (1, 8), (2, 8)], {"a": [[1, 2], [1, 2]], "b": [[7, 8], [7, 8]]}),
    ],
)
def test_each_swept_constraint_has_a_figure_whose_curves_hold_the_others_constant(limits, expected):
    for a, b in limits:
        summary = {"return": 1, "verdict": "met", "cost_a": a, "cost_b": b}
        write_run(f"{a}{b}", cost_limit={"a": a, "b": b}, summary=summary)
    costs = {name: [[x for x, _ in curve] for curve in get_curves(plot)] for name, plot in build_plots().items()}
    assert costs == {f"{NAME}_{name}": curves for name, curves in expected.items()}


def test_many_limits_are_printed_beside_their_points():
    for limit in range(1, 10):
        write_point(limit)
    assert [text.get_text() for text in build_plots()[NAME].figure.axes[0].texts] == list("123456789")


def test_inactive_limit_does_not_stretch_the_cost_axis():
    write_point(5), write_point(1000, cost=10)
    assert build_plots()[NAME].figure.axes[0].get_xlim()[1] < 15


def test_finite_mdp_shows_the_linear_programs_optimum():
    for limit in (5, 10):
        summary = {"return": limit, "cost": limit, "cost_limit": limit, "optimal_return": limit + 1}
        write_run(str(limit), base=("algo=pid_lagrangian", "env=Garnet"), cost_limit=limit, summary=summary)
    figure = build_plots()[NAME].figure
    assert figure.axes[0].get_xlabel() == "Discounted cost"
    (optimum,) = (line for line in figure.axes[0].lines if line.get_label() == "optimum")
    assert optimum.get_xydata().tolist() == [[5, 6], [10, 11]]


@pytest.mark.slow
def test_experiment_plots_each_runs_summary(run_sweeps_in_process):
    jobs = compose_jobs("experiment=tradeoff")
    assert {(job.cost_limit, job.seed) for job in jobs} == {(d, s) for d in (1, 5, 10, 25, 50) for s in (50, 51, 52)}
    overrides = *TINY_RUN, "seed=0", "env=Gym", "env.id=known_envs:linear-v0", "algo=pid_lagrangian,sac_pid"
    run_expecting_success("experiment=tradeoff", *overrides, "hydra.sweep.dir=runs")
    columns = ["cost_limit", "return", "cost", *INTERVAL_COLUMNS]
    expected, plot = cpid.load_results("runs").sort_values(["algo", "cost_limit"]), build_plots()[NAME]
    assert (
        plot.data.sort_values(["setting", "cost_limit"])[columns].to_numpy().tolist()
        == expected[columns].to_numpy().tolist()
    )
    assert (
        set(get_legend_labels(plot.figure)) - {"not feasible"}
        == set(expected["method"])
        == {"PID-Lagrangian", "SAC-PID"}
    )
