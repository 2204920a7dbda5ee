import json
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import random_mdps
from conftest import run_expecting_success
from slow_cases import mark_slow

import cpid
from cpid.runs.run_directory import RunDirectory
from cpid.tabular.mdp import examples
from cpid.tabular.mdp.arrays import make_mdp_from_arrays
from cpid.tabular.mdp.policies import apply_policy
from cpid.tabular.planning import analysis, auto_gains, kernels
from cpid.tabular.planning.auto_gains import AutoGainPidVi
from cpid.tabular.planning.gain_rules import compute_reversible_gains
from cpid.tabular.planning.pid_vi import PidVi
from cpid.tabular.planning.termination import run_solver

REFERENCE = json.loads((Path(__file__).parent / "chain_walk_reference.json").read_text())
# The last fixed-gain run and the last adaptive run of each task.
QUICK_RUNS = list({(run["task"], bool(run["adaptation"])): run for run in REFERENCE["runs"]}.values())

pytestmark = pytest.mark.usefixtures("skip_run_plot")


def run_planning(*arguments, run_directory="run"):
    run_expecting_success("algo=pid_vi", *arguments, f"hydra.run.dir={run_directory}")
    return RunDirectory(Path(run_directory))


@pytest.mark.parametrize(
    "reference",
    [*QUICK_RUNS, *mark_slow(*(run for run in REFERENCE["runs"] if run not in QUICK_RUNS))],
    ids=lambda r: f"{r['task']}{r['gains']}{r['adaptation']}",
)
def test_metrics_match_authors_reference(reference):
    adaptation = reference["adaptation"]
    gains = [f"{name}={value}" for name, value in zip(("kp", "ki", "kd"), reference["gains"], strict=True)]
    rule = ["gains=adaptive", f"algo.eta={adaptation['eta']}"] if adaptation else gains
    rows = run_planning(f"task={reference['task']}", "tolerance=0", "max_iterations=2000", *rule).read_metrics()
    assert rows["iteration"].tolist() == list(range(2001))
    for iteration, error in reference["sup_error"].items():
        if not adaptation or int(iteration) <= 500:
            assert rows["error"][int(iteration)] == pytest.approx(error, abs=1e-8 if adaptation else 1e-9, rel=0)
    for iteration, expected in reference.get("gains_after_update", {}).items():
        assert rows.loc[int(iteration), ["kp", "ki", "kd"]].tolist() == pytest.approx(expected, abs=1e-6)


def test_unit_gains_match_vi():
    mdp, expected = examples.make_garnet(seed=3), np.zeros(50)
    transitions, rewards = random_mdps.to_dense_arrays(mdp)
    solver = PidVi(mdp, 0.9, (1, 0, 0))
    for _ in range(30):
        solver.run_iterations(1)
        expected = (rewards + 0.9 * transitions @ expected).max(axis=1)
        assert solver.values == pytest.approx(expected, abs=1e-12)
    assert (
        run_planning("kp=1", run_directory="pid")
        .read_metrics()["error"]
        .equals(run_planning("algo=vi").read_metrics()["error"])
    )


@pytest.mark.parametrize("task", ["evaluation", "control"])
def test_auto_gains_follow_pid_update_with_bounded_backups(task):
    backup_ratios, is_gain_used = [], np.zeros(3, bool)
    for seed in range(400, 430):
        transitions, rewards, discount = random_mdps.make_case(seed, task, sizes=(20, 60))
        problem = transitions, rewards, min(discount, 0.995)
        solution, vi_solution = cpid.solve(*problem, method="pid_vi"), cpid.solve(*problem, method="vi")
        assert solution.converged
        assert solution.backups <= 1.2 * vi_solution.backups + 50
        backup_ratios.append(solution.backups / vi_solution.backups)

        solver, z = AutoGainPidVi(PidVi(make_mdp_from_arrays(transitions, rewards), problem[2])), np.zeros(rewards.size)
        for _ in range(50):
            x, previous = solver.pid_vi.state.x.copy(), solver.pid_vi.state.previous.copy()
            residual = (rewards + problem[2] * transitions @ solver.values).ravel() - x
            (kp, ki, kd), z = solver.run_iterations(1)[0, 3:6], 0.95 * z + 0.05 * residual
            expected = x + kp * residual + ki * z + kd * (x - previous)
            assert abs(solver.pid_vi.state.x - expected).max() < 1e-7
            is_gain_used |= [kp != 1, ki != 0, kd != 0]
    assert np.median(backup_ratios) < 0.5
    assert is_gain_used.all()


def test_backup_count_includes_every_product(monkeypatch):
    products, multiply_vectors = [], kernels.multiply_vectors
    solver = AutoGainPidVi(PidVi(examples.make_chain_walk(), 0.99))
    # The multithreaded path calls the kernel from Python, where it can be counted.
    solver.pid_vi.thread_pool.thread_count = 2
    monkeypatch.setattr(
        kernels,
        "multiply_vectors",
        lambda *arguments: (products.append(len(arguments[1])), multiply_vectors(*arguments)),
    )
    log = run_solver(solver, 200)
    assert log[-1, 0] == sum(products) > 200


def test_residual_envelope_rejects_unstable_gains(monkeypatch):
    monkeypatch.setattr(auto_gains, "_solve_for_gains", lambda *_: (np.array([300.0, 0, -200]), 1.0, 0.0))
    solution = cpid.solve(*random_mdps.to_dense_arrays(examples.make_chain_walk()), 0.9, method="pid_vi")
    residuals = solution.history["residual"]
    assert solution.converged
    assert (residuals <= 10 * 0.9**residuals.index * residuals[0]).all()


def test_format_1_auto_run_resumes_as_policy_iteration():
    shutil.copytree(Path(__file__).parents[1] / "runs" / "format_1" / "sweep" / "gains=auto", "old")
    assert set(cpid.load("old")["algo"]) == {"policy_iteration"}
    run_expecting_success("resume=old", "max_iterations=5")
    assert set(cpid.load("old")["algo"]) == {"policy_iteration"}
    assert RunDirectory(Path("old")).read_summary()["error"] < 1e-12


def test_thread_count_does_not_change_values():
    mdp = examples.make_garnet(40_000)
    solvers = [PidVi(mdp, 0.99, (1, 0.3, 0.1), eta=0.05, threads=threads) for threads in (1, 2)]
    for solver in solvers * 5:
        solver.run_iterations(1)
    assert solvers[1].thread_pool.thread_count == 2
    np.testing.assert_array_equal(solvers[0].values, solvers[1].values)


@pytest.mark.parametrize("reference", REFERENCE["spectral_radii"])
def test_spectral_radii(reference):
    eigenvalues = np.linalg.eigvals(apply_policy(examples.make_chain_walk(), 0)[0].transitions.toarray())
    assert analysis.compute_spectral_radius(eigenvalues, 0.99, reference["gains"]) == pytest.approx(reference["radius"])


def test_reversible_gains_reach_predicted_rate():
    assert compute_reversible_gains(0.99) == pytest.approx([1.752745, 0, 0.752745], abs=1e-6)
    summary = run_planning("task=evaluation", "algo.policy=uniform", "gains=reversible").read_summary()
    assert summary["converged"]
    assert summary["predicted_rate"] == pytest.approx(0.867609, abs=1e-5)
    assert summary["observed_rate"] == pytest.approx(0.867609, abs=0.01)


def test_divergence_stops_run_and_reports_spectral_radius():
    run_directory = run_planning("task=evaluation", "gains=reversible")
    summary = run_directory.read_summary()
    assert (summary["status"], summary["converged"]) == ("diverged", False)
    assert "spectral radius 1.555" in summary["message"]
    assert 10 < len(run_directory.read_metrics()) < 100
    assert not (run_directory.path / "solution.csv").exists()


@pytest.mark.parametrize("rule", ["algo=policy_iteration", "gains=auto", *mark_slow("kp=1")])
@pytest.mark.parametrize(("limit", "reason"), [("max_iterations=1", "max_iterations"), ("tolerance=1e-18", "float64")])
def test_unmet_tolerance_is_not_converged(rule, limit, reason):
    summary = run_planning(rule, limit).read_summary()
    assert not summary["converged"]
    assert reason in summary["message"]
    assert summary["error"] <= summary["error_bound"]


@pytest.mark.parametrize("rule", ["algo=policy_iteration", "gains=auto", "gains=adaptive"])
@pytest.mark.parametrize("task", [*mark_slow("evaluation"), "control"])
def test_resumed_run_matches_uninterrupted_run(rule, task):
    settings = (rule, f"task={task}", "env=Grid", "env.side=25", "tolerance=0")
    uninterrupted = run_planning(*settings, "max_iterations=30", run_directory="whole")
    resumed = run_planning(*settings, "max_iterations=9")
    run_expecting_success("resume=run", "max_iterations=30")
    assert resumed.read_metrics().drop(columns="seconds").equals(uninterrupted.read_metrics().drop(columns="seconds"))
    assert len(uninterrupted.read_metrics()) == 31


@pytest.mark.parametrize(("task", "key"), [("evaluation", "V_pi"), *mark_slow(("control", "V_star"))])
@pytest.mark.parametrize(
    ("name", "env"),
    [("cliff_walk", "env=CliffWalk"), ("chain_walk_td", "env.forward=0.2 env.backward=0.7 env.reward_on_arrival=true")],
)
def test_pid_td_paper_mdps_match_reference_values(name, env, task, key):
    solution = pd.read_csv(run_planning(*env.split(), f"task={task}").path / "solution.csv")
    assert solution["value"].tolist() == pytest.approx(REFERENCE[name][key], abs=1e-6)


def test_terminal_transition_ends_return():
    # Gymnasium's cliff has reward −1 after its goal too, but only the 13 steps to the goal may count.
    solution = pd.read_csv(run_planning("env=Gym", "env.id=CliffWalking-v1").path / "solution.csv")
    assert len(solution) == 48
    assert solution["value"][36] == pytest.approx(-(1 - 0.99**13) / 0.01, abs=1e-6)


def test_outermost_wrapper_table_is_used(monkeypatch):
    def make_scaled_env():
        env = gymnasium.Wrapper(gymnasium.make("FrozenLake-v1"))
        env.P = {
            state: {
                action: [(*outcome[:2], 10 * outcome[2], outcome[3]) for outcome in outcomes]
                for action, outcomes in row.items()
            }
            for state, row in env.unwrapped.P.items()
        }
        return env

    monkeypatch.setitem(
        gymnasium.registry, "Tenfold-v0", gymnasium.envs.registration.EnvSpec("Tenfold-v0", make_scaled_env)
    )
    solution = pd.read_csv(run_planning("env=Gym", "env.id=Tenfold-v0").path / "solution.csv")
    assert solution["value"][0] == pytest.approx(5.42, abs=0.001)


def test_large_mdp_logs_error_only_on_request():
    large_mdp = ("env=Garnet", "env.states=2e4")
    assert run_planning(*large_mdp).read_metrics()["error"].isna().all()
    assert run_planning(*large_mdp, "algo.log_error=true", run_directory="logged").read_summary()["error"] < 1e-6


def test_planning_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cpid.run", "algo=pid_vi"]
    imported = subprocess.run(command, check=True, capture_output=True, text=True).stderr.split()
    assert "numba" in imported
    assert not {"torch", "mujoco"} & set(imported)
