"""What keeps training stable where costs are rare: batch growth, β, the integral's cap and the KL limit."""

import numpy as np
import pytest
import torch
from conftest import CUSTOM_ENV_RUN, TINY_RUN, compose_jobs
from known_envs import ScriptedEnv
from torch.distributions import kl_divergence

import cpid
from cpid.control.pid import PIDMultiplier
from cpid.safe_rl.trainer import DeepRlTrainer


def create_trainer(*overrides):
    return DeepRlTrainer(compose_jobs(*overrides)[0], 1)


def create_rare_cost_trainer(*overrides):
    rare_cost = "env=Gym", "env.id=known_envs:rare_cost-v0", *TINY_RUN, "total_steps=1e6", "algo.calibrate=false"
    return create_trainer(*rare_cost, *overrides)


@pytest.mark.parametrize(
    ("overrides", "batch_size"),
    [
        (["cost_limit=0.02"], 8 / 0.02),
        (["cost_limit=0.02", "algo.min_cost_events=0"], 80),
        (["cost_limit=0.02", "total_steps=2e4"], 2e4 / 100),
        (["cost_limit=0.001", "env.kwargs.probability=0.5"], 80),
        (["cost_limit=0.5"], 80),
    ],
    ids=["rare", "off", "short_run", "frequent_costs", "slack_limit"],
)
def test_batch_grows_to_hold_enough_cost_events(overrides, batch_size):
    trainer = create_rare_cost_trainer(*overrides)
    steps = [trainer.run_iteration()[0]["steps"] for _ in range(16)]
    assert np.median(np.diff(steps)[-7:]) == pytest.approx(batch_size, rel=0.03)


def test_grown_batch_shortens_only_the_cost_trace():
    trainer = create_trainer(*CUSTOM_ENV_RUN)
    rollout = trainer._collect_rollout()
    plain, grown = (trainer.algorithm.evaluate_critics(rollout, None, growth).advantages.T for growth in (1, 4))
    trainer.algorithm.config = trainer.algorithm.config.model_copy(update={"gae_lambda": 0.95**4})
    short = trainer.algorithm.evaluate_critics(rollout).advantages.T
    np.testing.assert_allclose(grown, np.stack([plain[0], short[1]]), atol=1e-6)


def test_beta_does_not_grow_through_a_spell_without_costs():
    step_count = 0

    def step_with_early_costs(env, action):
        nonlocal step_count
        step_count += 1
        return action, float(step_count < 400 and action > 0), env.episode_step == 10

    overrides = (
        *TINY_RUN,
        "total_steps=8000",
        "cost_limit=3",
        "algo.min_cost_events=0",
        "algo.critic_learning_rate=0.02",
    )
    metrics = cpid.train(lambda: ScriptedEnv(step_with_early_costs), overrides=overrides).metrics
    assert metrics["beta_raw"].max() > 10 * metrics["beta"].iloc[4]
    assert metrics["beta"].max() < 3 * metrics["beta"].iloc[4]


@pytest.mark.parametrize(("limit", "cost", "integral"), [(2, 100, 2), (2, 3, 1), (0, 100, 100)])
def test_integral_takes_a_capped_error_and_p_the_whole(limit, cost, integral):
    pid = PIDMultiplier(1, 1, 0, limit, max_integral_error=1)
    assert pid.update(cost) == cost - limit + integral


@pytest.mark.parametrize("algo", ["pid_lagrangian", "p3o", "focops"])
def test_max_kl_shortens_a_large_update(algo):
    def measure_update(max_kl):
        trainer = create_trainer(
            *CUSTOM_ENV_RUN, f"algo={algo}", "algo.learning_rate=0.3", "algo.policy_passes=1", f"algo.max_kl={max_kl}"
        )
        old_policy, inputs = trainer.algorithm.policy.frozen(), torch.arange(10)[:, None] / 300
        row = trainer.run_iteration()[0]
        kl = kl_divergence(old_policy.distribution(inputs), trainer.algorithm.policy.distribution(inputs))
        return kl.mean().item(), row["kl"]

    assert measure_update("null")[0] > 0.02
    kl, logged_kl = measure_update(0.01)
    assert 0.001 < kl <= 0.0101
    assert logged_kl == pytest.approx(kl, rel=0.01)
