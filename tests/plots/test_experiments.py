"""The experiments, shortened, from their configs to the data of their figures."""

import json
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from conftest import SHORT_RUN, compose_jobs, run_expecting_success

import cpid
from cpid.config.compose import Composer
from cpid.plots import figures, loading, style
from cpid.safe_rl.factories import create_constraint
from cpid.safe_rl.registry import ALGORITHMS

ROOT = Path(__file__).parents[2]
EXPERIMENT_PATHS = sorted((ROOT / "conf" / "experiment").glob("*.yaml"))
REFERENCE_RUNS = json.loads((ROOT / "tests" / "tabular" / "chain_walk_reference.json").read_text())["runs"]
SHORT_DEEP_RUN = (*SHORT_RUN, "seed=0", "total_steps=1024", "algo.eval_episodes=1", "env=SafetyHopperVelocity")

pytestmark = pytest.mark.usefixtures("run_sweeps_in_process")


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def run_and_plot(name, *overrides, grid_size=None):
    """Run the experiment `name`, with `grid_size` points on each axis of `algo.grid`, and return its figures' data."""
    compose_settings = Composer.compose_settings

    def compose_with_grid_size(composer, job):
        grid = {gain: [*axis[:2], grid_size] for gain, axis in job["algo.grid"].items()}
        return compose_settings(composer, job | {"algo.grid": grid})

    with mock.patch.object(Composer, "compose_settings", compose_with_grid_size if grid_size else compose_settings):
        run_expecting_success(f"experiment={name}", *overrides, f"hydra.sweep.dir={name}")
    assert set(cpid.load(name)["status"]) == {"finished"}
    with style.use_paper_style():
        plots = list(figures.generate_plots(loading.find_runs([Path(name)])))
        for plot in plots:
            plot.figure.draw_without_rendering()
    return {plot.name: plot.data for plot in plots}


def find_reference_run(task, gains=(1, 0, 0), eta=None):
    expected = task, list(gains), eta
    return next(
        run for run in REFERENCE_RUNS if (run["task"], run["gains"], (run["adaptation"] or {}).get("eta")) == expected
    )


@pytest.mark.parametrize(
    "path",
    [path if path.stem in ("doggo", "limits") else mark_slow(path) for path in EXPERIMENT_PATHS],
    ids=lambda path: path.stem,
)
def test_command_in_experiment_header_composes_distinct_jobs(path):
    _, program, *flags, override = path.read_text(encoding="utf-8").splitlines()[1].split()
    assert (program, override) == ("cpid-run", f"experiment={path.stem}")
    configs = [json.dumps(job.to_config()) for job in compose_jobs(override)]
    assert len(set(configs)) == len(configs)
    assert flags == (["-m"] if len(configs) > 1 else [])


@pytest.mark.parametrize(
    ("name", "configuration_count", "expected_figures"),
    [
        mark_slow("limits", 6, {"curves"}),
        mark_slow("gain_grid", 6, {"return_against_excess", "excess_against_ki"}),
        mark_slow("control_trace", 4, {"control"}),
        ("step_response", 3, {"control"}),
        mark_slow("reward_scale", 7, {"curves"}),
        mark_slow("against_integral", 5, {"return_against_excess"}),
    ],
)
def test_pid_lagrangian_figures_match_logged_metrics(name, configuration_count, expected_figures):
    data = run_and_plot(name, *SHORT_DEEP_RUN, "algo.initial_lambda=1")
    logged = cpid.load(name)
    assert expected_figures <= data.keys()
    assert data["curves"]["setting"].nunique() == configuration_count
    for metric in ("return", "cost", "lambda"):
        plotted = data["curves"].query("metric == @metric").set_index(["setting", "steps"])["value"]
        assert plotted.to_dict() == logged.set_index(["setting", "steps"])[metric].to_dict()
    if "control" in expected_figures:
        terms = data["control"].pivot(index=["setting", "steps"], columns="metric", values="value")
        multiplier = (terms["p_term"] + terms["i_term"] + terms["d_term"]).clip(lower=0)
        assert terms["u"].to_numpy() == pytest.approx(multiplier / (1 + multiplier))
    if "excess_against_ki" in expected_figures:
        excess = (logged["cost"] - logged["cost_limit"]).clip(lower=0).groupby(logged["setting"]).sum()
        assert data["excess_against_ki"].set_index("setting")["cost_excess"].to_dict() == pytest.approx(dict(excess))


@pytest.mark.parametrize(
    ("name", "problems"),
    [
        ("paper_1", {("DoggoButton1", 100)}),
        mark_slow("paper_3", {("DoggoButton1", limit) for limit in (50, 75, 100)}),
        mark_slow("paper_4_5", {("DoggoGoal2", 50)}),
        mark_slow("paper_6", {("PointGoal1", 25), ("CarButton1", 50), ("DoggoGoal2", 50), ("DoggoButton1", 100)}),
        mark_slow("paper_7", {("DoggoButton1", 100)}),
        mark_slow("paper_8", {("DoggoButton1", 100)}),
        mark_slow("reward_scale", {("PointGoal1", 25)}),
        mark_slow("oscillation", {("PointCircle1", 25)}),
    ],
)
def test_paper_experiments_compare_algorithm_2_with_the_default_controller(name, problems):
    jobs = compose_jobs(f"experiment={name}", "seed=0")
    for label in ("Paper", "Default"):
        assert {(job.env.name.removeprefix("Safety"), job.cost_limit) for job in jobs if job.label == label} == problems
    for job in jobs:
        constraint = create_constraint(job, job.cost_limit)
        assert not job.algo.calibrate
        assert constraint.is_predictive == (job.label == "Default")
        if job.label == "Paper":
            assert (constraint.value, constraint.rule.max_lambda, job.algo.free_share) == (0, None, 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gain_grid", 0),
        *(mark_slow(name, 0) for name in ("limits", "control_trace", "step_response")),
        mark_slow("against_integral", 1),
    ],
)
def test_gains_are_compared_at_one_initial_lambda(name, expected):
    assert {job.algo.initial_lambda + job.algo.head_start for job in compose_jobs(f"experiment={name}", "seed=0")} == {
        expected
    }


@pytest.mark.parametrize("name", ["step_response", *map(mark_slow, ("gain_grid", "limits", "control_trace"))])
def test_limit_tracking_experiments_are_not_calibrated(name):
    assert not any(job.algo.calibrate for job in compose_jobs(f"experiment={name}", "seed=0"))


@pytest.mark.slow
def test_against_integral_varies_only_the_controller():
    jobs = compose_jobs("experiment=against_integral")
    assert set(Counter((job.env.name, job.label, job.ki) for job in jobs).values()) == {5}
    assert len(jobs) == 4 * 5 * 5
    assert {(job.algo.calibrate, job.algo.calibration_margin) for job in jobs} == {(True, 0.25)}
    assert {(job.label, job.kp > 0, job.kd > 0, job.algo.predict) for job in jobs} == {
        ("I", False, False, False),
        ("PI", True, False, False),
        ("PID", True, True, False),
        ("Default", True, False, True),
    }
    configs = pd.json_normalize([job.to_config() for job in jobs if job.env.name == "SafetyCarGoal1"]).map(repr)
    controller_keys = {"gains", "kp", "ki", "kd", "algo.predict", "algo.d_smoothing", "algo.d_delay"}
    assert set(configs.columns[configs.nunique() > 1]) == {"seed", "label", *controller_keys}


@pytest.mark.slow
def test_scores_experiment_uses_default_settings_and_reserved_seeds():
    jobs = compose_jobs("experiment=scores")
    first_jobs = [job for job in jobs if job.seed == 50]
    assert first_jobs == compose_jobs(f"env={','.join(job.env.name for job in first_jobs)}", "seed=50")
    assert Counter(job.seed for job in jobs) == {50: 20, 51: 20, 52: 17}


@pytest.mark.slow
def test_baselines_experiment_has_every_constrained_on_policy_algo_with_default_settings():
    jobs = compose_jobs("experiment=baselines", "seed=0", "env=SafetyCarGoal1")
    on_policy_names = {name for name, spec in ALGORITHMS.items() if spec.family == "on_policy"}
    assert {job.algo.name for job in jobs} == on_policy_names - {"ppo"}
    assert jobs == compose_jobs(
        f"algo={','.join(job.algo.name for job in jobs)}",
        "env=SafetyCarGoal1",
        "total_steps=4e6",
    )


def test_sac_experiment_uses_default_settings():
    jobs = compose_jobs("experiment=sac", "seed=50")
    assert jobs == compose_jobs("algo=sac_pid", f"env={','.join(job.env.name for job in jobs)}", "seed=50")


def test_experiment_without_runs_is_one_job():
    (settings,) = compose_jobs("experiment=doggo")
    assert (settings.env.name, settings.limits) == ("SafetyDoggoGoal1", {"": 50})


@pytest.mark.parametrize(("name", "task"), [("vi_evaluation", "evaluation"), mark_slow("vi_control", "control")])
def test_fixed_gain_errors_match_reference(name, task):
    plotted = run_and_plot(name)["error"].query("iteration == 500")["value"]
    expected = [run["sup_error"]["500"] for run in REFERENCE_RUNS if run["task"] == task and not run["adaptation"]]
    assert sorted(plotted) == pytest.approx(sorted(expected), abs=1e-9)


@pytest.mark.slow
def test_one_gain_errors_match_reference():
    data = run_and_plot("vi_one_gain", grid_size=10)
    for task in ("evaluation", "control"):
        errors = (
            data[f"ChainWalk_{task}_one_gain"].query("varied == 'kp' and iteration == 500").set_index("kp")["error"]
        )
        assert [errors[1.0], errors[1.2]] == pytest.approx(
            [find_reference_run(task, (kp, 0, 0))["sup_error"]["500"] for kp in (1, 1.2)], abs=1e-9
        )


@pytest.mark.slow
def test_gain_map_matches_vi_at_unit_proportional_gain():
    point = run_and_plot("vi_two_gains", grid_size=19)["gain_map_kp_kd"].query("kp == 1 and kd == 0")
    assert point["error"].item() == pytest.approx(find_reference_run("control")["sup_error"]["500"])
    assert point["horizon"].item() == pytest.approx(100, rel=0.01)


@pytest.mark.slow
def test_root_locus_matches_reference_spectral_radii():
    radii = run_and_plot("vi_root_locus")["root_locus"].groupby(["kp", "ki", "kd"])["modulus"].max()
    assert [radii[1.2, 0, 0], radii[1, -0.4, 0], radii[1, 0, 0.4]] == pytest.approx([0.988, 0.9944723, 1.078463])


@pytest.mark.slow
def test_adapted_gains_match_reference():
    plotted = run_and_plot("vi_adaptation", "max_iterations=200")["ChainWalk_control_gains"].query("iteration == 200")
    expected = find_reference_run("control", eta=0.05)["gains_after_update"]["200"]
    assert plotted.query("setting != 'vi'")["value"].tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_garnet_errors_are_relative_and_averaged_over_mdps():
    data = run_and_plot("vi_garnets", "algo.instances=3", "max_iterations=200", "task=control")["garnets"]
    assert data.query("iteration == 0")["mean"].tolist() == [1] * 8
    assert data.query("iteration == 200 and setting == 'vi'")["mean"].item() == pytest.approx(0.99**200, rel=0.05)
    assert np.all(data["mdps"] == 3)


def test_phase_portrait_oscillates_under_i_and_converges_under_pi():
    final_rows = run_and_plot("phase_portrait")["phase_portrait"].query("iteration > 120")
    relative_errors = (final_rows["cost"] / final_rows["cost_limit"] - 1).abs().groupby(final_rows["setting"]).max()
    assert relative_errors["K_P = 0, K_D = 0"] > 0.02
    assert relative_errors.drop("K_P = 0, K_D = 0").max() < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sampled_chain", "sampled_cliff"])
def test_td_figures_match_logged_means_and_intervals(name):
    data = run_and_plot(name, "algo.runs=4", "total_steps=1e4")
    plotted = pd.concat(frame for key, frame in data.items() if key.endswith("relative_error")).query("steps == 10000")
    logged = cpid.load(name).query("steps == 10000")
    assert sorted(plotted["value"]) == sorted(logged["relative_error"])
    assert sorted(plotted["high"] - plotted["value"]) == pytest.approx(sorted(logged["relative_error_ci95"]))
    assert len(plotted) == 6
