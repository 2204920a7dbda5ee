"""The baselines' update rules, against known answers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import SHORT_RUN, TINY_RUN, read_metrics, run_expecting_error, run_expecting_success
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import DiscretizeAction, TransformObservation
from known_envs import ScriptedEnv
from scipy.optimize import minimize

import cpid
from cpid.safe_rl.networks import Mlp
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.updates.cpo import solve_step_coefficients
from cpid.safe_rl.updates.interface import Samples
from cpid.safe_rl.updates.trust_region import TrustRegion

BASELINES = ["trpo_lagrangian", "trpo_pid", "cpo", "focops", "cup", "p3o"]


def test_cpo_step_matches_numerical_solver():
    rng, cases = np.random.default_rng(0), set()
    for _ in range(60):
        (g, b), root, excess = rng.normal(size=(2, 4)), rng.normal(size=(4, 4)), 0.3 * rng.normal()
        fisher = root @ root.T + np.eye(4)
        reward_direction, cost_direction = np.linalg.solve(fisher, np.c_[g, b]).T
        reward_scale, cost_scale = solve_step_coefficients(
            g @ reward_direction, g @ cost_direction, b @ cost_direction, excess, 0.02
        )

        region = {"type": "ineq", "fun": lambda x, fisher=fisher: 0.02 - x @ fisher @ x / 2}
        limit = {"type": "ineq", "fun": lambda x, b=b, excess=excess: -excess - b @ x}
        min_cost_step = minimize(b.__matmul__, np.zeros(4), constraints=region, tol=1e-12).x
        feasible = excess + b @ min_cost_step <= 0
        best = (
            minimize((-g).__matmul__, min_cost_step, constraints=[region, limit], tol=1e-12).x
            if feasible
            else min_cost_step
        )
        assert reward_scale * reward_direction + cost_scale * cost_direction == pytest.approx(best, abs=1e-4)
        cases.add((excess > 0, feasible, cost_scale != 0))
    assert len(cases) == 5


def test_cpo_handles_zero_and_parallel_gradients():
    assert solve_step_coefficients(4, 0, 0, 1, 0.02) == (0.1, 0)
    assert solve_step_coefficients(0, 0, 0, -1, 0.02) == (0, 0)
    assert solve_step_coefficients(4, 2, 1, -0.05, 0.02) == (0, 0.05)


@pytest.mark.parametrize("space", [Box(-1.0, 1.0, (2,)), Discrete(3)], ids=str)
def test_fisher_product_matches_explicit_matrix(space):
    torch.manual_seed(0)
    policy = create_policy(lambda *sizes: Mlp(*sizes, [3], "tanh"), 2, space, -0.5).double()
    observations = torch.randn(5, 2).double()
    update = SimpleNamespace(policy=policy, samples=Samples(observations, None, torch.zeros(5), None))
    update.optimizer = SimpleNamespace(rng=np.random.default_rng(0))
    region = TrustRegion(update, 0.01, 50, 0.1, 100)

    def compute_jacobian(values):
        return torch.stack([region.compute_gradient(value) for value in values.flatten()])

    # F is the mean over states of E[∇log π ∇log πᵀ], which is known for both kinds of distribution.
    if isinstance(space, Discrete):
        log_values = policy(observations).log_softmax(1)
        fisher = compute_jacobian(log_values).T @ (log_values.exp().reshape(-1, 1) * compute_jacobian(log_values)) / 5
    else:
        means, log_values = compute_jacobian(policy(observations)) * np.exp(0.5), compute_jacobian(policy.log_std)
        fisher = means.T @ means / 5 + 2 * log_values.T @ log_values
    fisher, vector = fisher.detach() + 0.1 * torch.eye(len(fisher)), torch.randn(len(fisher)).double()
    assert region.multiply_by_fisher(vector).numpy() == pytest.approx((fisher @ vector).numpy())
    assert region.solve_natural_gradient(vector).numpy() == pytest.approx(
        torch.linalg.solve(fisher, vector).numpy(), abs=1e-4
    )


def make_quadratic_env(discrete):
    """Unconstrained, an episode would cost 9. At a limit of 6, the best mean action is 0.2."""
    env = ScriptedEnv(lambda env, action: (-((action - 0.8) ** 2), (action + 1) / 2, env.episode_step == 10))
    env = TransformObservation(env, np.zeros_like, None)
    return DiscretizeAction(env, 5) if discrete else env


@pytest.mark.slow
@pytest.mark.parametrize("discrete", [False, True], ids=["Box", "Discrete"])
@pytest.mark.parametrize("algo", BASELINES)
def test_baseline_converges_to_toy_optimum(algo, discrete):
    overrides = [*TINY_RUN, "algo.batch_size=200", "total_steps=12000", "algo.gae_lambda=0", "discount=0"]
    overrides += ["algo.calibrate=false", *["algo.learning_rate=0.005"] * (algo in ("focops", "cup", "p3o"))]
    if algo not in ("cpo", "p3o"):
        # Integral control alone circles the optimum, so it starts within reach and takes small steps.
        overrides += [
            "ki=0.01",
            "algo.initial_lambda=2",
            "algo.kl_limit=0.01",
            "algo.advantages=raw",
            "algo.balance=false",
        ]
    rows = cpid.train(lambda: make_quadratic_env(discrete), algo, overrides=overrides, cost_limit=6).metrics
    assert rows["cost"][-20:].mean() == pytest.approx(6, abs=0.5)
    assert rows["return"][-20:].mean() > rows["return"][0] + 2.5
    if algo.startswith("trpo") and not discrete:
        assert rows["lambda"].iloc[-1] == pytest.approx(2.4, abs=0.2)


@pytest.mark.parametrize(
    "algo", [pytest.param(algo, marks=[pytest.mark.slow] * (algo not in ("cpo", "cup"))) for algo in BASELINES]
)
def test_baseline_resumes_exactly_under_action_repeat(algo, skip_run_plot):
    overrides = [
        *SHORT_RUN,
        "env.max_episode_steps=30",
        "algo.action_repeat=4",
        "algo.unheld_share=0.4",
        "total_steps=2048",
    ]
    uninterrupted = cpid.train("SafetyPointGoal2", algo, overrides=overrides, cost_limit=0).metrics.drop(
        columns="seconds"
    )
    cpid.train(
        "SafetyPointGoal2",
        algo,
        overrides=overrides,
        cost_limit=0,
        callback=lambda row: row["iteration"] < 2,
        folder="run",
    )
    run_expecting_success("resume=run")
    assert read_metrics("run").equals(uninterrupted)
    assert (uninterrupted["kl"] > 0).all()


def test_trust_region_bounds_kl_without_lag():
    rows = cpid.train(
        lambda: make_quadratic_env(False), "trpo_pid", overrides=[*TINY_RUN, "algo.batch_size=1000", "total_steps=3000"]
    ).metrics
    assert (rows["kl"] / rows["step_size"]).between(0.4, 1.2).all()
    assert rows["return"][1] > rows["return"][0] + 0.5


def test_unsupported_baseline_setting_is_rejected():
    assert "algo=cpo takes only one constraint" in run_expecting_error(
        "algo=cpo", "env=SafetyPointGoal2", "cost_limit={hazards:1,vases_contact:1}"
    )
    assert "does not apply to algo=cpo" in run_expecting_error("algo=cpo", "algo.learning_rate=1")
    assert "try algo=trpo_pid" in run_expecting_error("algo=trpo_lagrangian", "kp=1")
