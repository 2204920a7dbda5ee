from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import run_expecting_error, run_expecting_success
from scipy.optimize import linprog
from slow_cases import mark_slow

import cpid
from cpid.runs.run_directory import RunDirectory
from cpid.tabular.mdp import examples
from cpid.tabular.planning.constrained_optimum import solve_constrained_mdp

pytestmark = pytest.mark.usefixtures("skip_run_plot")


def run_constrained(*arguments, run_directory="run"):
    run_expecting_success(*arguments, f"hydra.run.dir={run_directory}")
    return RunDirectory(Path(run_directory))


def write_bandit_mdp(reward=1, cost=1):
    """One state, with (reward, cost) of (3, 2) or (1, 0). At γ = 0.9 and limit 5: probability 1/4, J = 15, λ* = 1."""
    rows = f"here,gamble,here,1,{3 * reward},{2 * cost}\nhere,rest,here,1,{reward},0\n"
    Path("bandit.csv").write_text("state,action,next_state,probability,reward,cost\n" + rows)
    return "env=MdpFile", "env.path=bandit.csv", "discount=0.9", f"cost_limit={5 * cost}", "max_iterations=300"


@pytest.mark.parametrize(("reward", "cost"), [(0.01, 100), *mark_slow((1, 1), (100, 0.01))])
def test_known_optimum_at_any_scale(reward, cost):
    run_directory = run_constrained(*write_bandit_mdp(reward, cost))
    summary, policy = run_directory.read_summary(), pd.read_csv(run_directory.path / "policy.csv")
    assert [summary["optimal_return"], summary["optimal_lambda"]] == pytest.approx([15 * reward, reward / cost])
    assert [summary["return"], summary["lambda"], summary["cost"]] == pytest.approx(
        [15 * reward, reward / cost, 5 * cost], rel=1e-4
    )
    assert policy[["probability", "optimal_probability"]].to_numpy() == pytest.approx(
        np.array([[0.25] * 2, [0.75] * 2]), abs=1e-4
    )


def test_integral_control_oscillates():
    integral = run_constrained(*write_bandit_mdp(), "algo=lagrangian", run_directory="plain")
    pid = run_constrained(*write_bandit_mdp())
    assert integral.read_metrics()["cost"][-100:].std() > 0.1
    assert pid.read_summary()["cost_excess"] < integral.read_summary()["cost_excess"] / 5


@pytest.mark.parametrize("env", ["ChainWalk", *mark_slow("Garnet", "CliffWalk", "Grid")])
def test_last_iterate_is_optimal_under_default_limit(env):
    summary = run_constrained(f"env={env}").read_summary()
    assert summary["optimal_lambda"] > 1e-3
    assert [summary["return"], summary["cost"]] == pytest.approx(
        [summary["optimal_return"], summary["cost_limit"]], rel=1e-3
    )


@pytest.mark.slow
def test_convergence_at_long_horizon():
    summary = run_constrained("env=CliffWalk", "discount=0.999").read_summary()
    assert summary["verdict"] == "met"
    assert [summary["return"], summary["lambda"]] == pytest.approx(
        [summary["optimal_return"], summary["optimal_lambda"]], rel=1e-3
    )


def test_inactive_constraint_gives_unconstrained_optimum():
    mdp = examples.make_garnet()
    values = cpid.solve(mdp.transitions, mdp.rewards.reshape(50, 4), 0.99).values
    summary = run_constrained(
        "env=Garnet", "cost_limit=100", "env.start={3:1,7:3}", "max_iterations=300"
    ).read_summary()
    assert (summary["lambda"], summary["optimal_lambda"]) == (0, 0)
    assert [summary["return"], summary["optimal_return"]] == pytest.approx(
        [(values[3] + 3 * values[7]) / 4] * 2, rel=1e-5
    )


def test_infeasible_limit_and_missing_costs_are_rejected():
    mdp = examples.make_garnet()
    min_cost = -cpid.solve(mdp.transitions, -mdp.costs.reshape(50, 4), 0.99).values.mean()
    message = run_expecting_error("env=Garnet", "cost_limit=1")
    assert float(message.partition("the smallest achievable cost is ")[2]) == pytest.approx(min_cost)
    Path("free.csv").write_text("state,action,next_state,probability,reward\n0,0,0,1,1\n")
    assert "cost column" in run_expecting_error("env=MdpFile", "env.path=free.csv")


def test_resumed_run_matches_uninterrupted_run():
    uninterrupted = run_constrained("env=CliffWalk", "max_iterations=60", run_directory="whole")
    resumed = run_constrained("env=CliffWalk", "max_iterations=25")
    run_expecting_success("resume=run", "max_iterations=60")
    assert resumed.read_metrics().drop(columns="seconds").equals(uninterrupted.read_metrics().drop(columns="seconds"))


@pytest.mark.parametrize("seed", range(6))
def test_optimum_matches_linear_program(seed):
    mdp, limit = examples.make_garnet(15, seed=seed), 3.0 + seed / 4
    flow_matrix = np.eye(15)[mdp.pair_states].T - 0.9 * mdp.transitions.toarray().T
    program = linprog(-mdp.rewards, [mdp.costs], [limit], flow_matrix, mdp.start_distribution)
    optimum = solve_constrained_mdp(mdp, 0.9, limit)
    assert optimum[:2] == pytest.approx([-program.fun, -program.ineqlin.marginals[0]])
    state_occupancy = np.linalg.solve(
        np.eye(15) - 0.9 * mdp.apply_stochastic_policy(optimum.policy).transitions.toarray().T, mdp.start_distribution
    )
    occupancy = state_occupancy[mdp.pair_states] * optimum.policy
    assert occupancy @ mdp.rewards == pytest.approx(optimum.total_return)
    assert occupancy @ mdp.costs <= limit + 1e-9


def test_optimum_at_long_horizon_and_minimum_cost():
    summary = run_constrained(
        "env=ChainWalk", "discount=0.9999", "max_iterations=5", "cost_limit=0.111091979"
    ).read_summary()
    # Weak duality: no policy within the limit earns more than the best one for r − λ* c, plus λ* d.
    mdp, multiplier = examples.make_chain_walk(), summary["optimal_lambda"]
    lagrangian_solution = cpid.solve(
        mdp.transitions, (mdp.rewards - multiplier * mdp.costs).reshape(50, 2), 0.9999, tolerance=0
    )
    assert summary["optimal_return"] == pytest.approx(
        lagrangian_solution.values.mean() + multiplier * 0.111091979, abs=1e-4
    )
