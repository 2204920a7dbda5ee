"""The estimate that drives λ, against closed forms."""

import math
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from conftest import TINY_RUN, read_metrics, read_summary, run_expecting_success

from cpid.envs.batched import BatchedEnv
from cpid.safe_rl.agent import Agent
from cpid.safe_rl.collector import Collector
from cpid.safe_rl.cost_estimator import EpisodeCostEstimator
from cpid.safe_rl.networks import Mlp
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.trainer import DeepRlTrainer

LENGTH = 20
COSTS = {
    "even": lambda episode_steps, is_terminal: np.ones(len(episode_steps)),
    "late": lambda episode_steps, is_terminal: 1.0 * (episode_steps > LENGTH / 2),
    "last step": lambda episode_steps, is_terminal: 1.0 * is_terminal,
}


class RandomTerminationEnv(BatchedEnv):
    """An episode ends with probability `hazard` at each step, and always at step `LENGTH`."""

    def __init__(self, num_envs, time_limit, hazard, cost):
        box = gymnasium.spaces.Box(-1.0, 1.0, (1,), np.float64)
        super().__init__(num_envs, box, box, (), time_limit, "Disabled")
        self.hazard, self.cost, self.step_counts, self.rng = (
            hazard,
            cost,
            np.zeros(num_envs, int),
            np.random.default_rng(0),
        )

    def _seed_env(self, env_index, seed):
        pass

    def _reset_envs(self, env_indices):
        self.step_counts[env_indices] = 0

    def _step_envs(self, env_indices, actions):
        self.step_counts += 1
        self.terminated[:] = (self.rng.random(self.num_envs) < self.hazard) | (self.step_counts == LENGTH)
        self.rewards[:], self.costs[:, 0] = 1.0, self.cost(self.step_counts, self.terminated)


def collect_estimates(env, rollout_length, steps):
    policy = create_policy(lambda *sizes: Mlp(*sizes, ()), 1, env.single_action_space, 0.0)
    agent, collector = Agent(Normalizer(1), policy, None), Collector(env, ["cost"], np.random.default_rng(0))
    trainer = SimpleNamespace(control=SimpleNamespace(estimator=EpisodeCostEstimator(2)), collector=collector)
    estimates = []
    for _ in range(math.ceil(steps / rollout_length)):
        estimates.append(trainer.control.estimator.update(collector.collect(agent, rollout_length)))
        DeepRlTrainer._stagger_episodes(trainer, estimates[-1], 1)
    return estimates


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize(("time_limit", "hazard"), [(LENGTH, 0), (100_000, 0), (0, 0), (LENGTH, 0.05), (0, 0.05)])
@pytest.mark.parametrize(("num_envs", "rollout_length"), [(1, 7), (3, 64), (100, 3), (10_000, 1)])
def test_estimate_matches_closed_form(num_envs, rollout_length, time_limit, hazard, cost):
    steps = max(3000 // num_envs if hazard else 0, 4 * LENGTH)
    estimates = collect_estimates(
        RandomTerminationEnv(num_envs, time_limit, hazard, COSTS[cost]), rollout_length, steps
    )
    survival = (1 - hazard) ** np.arange(LENGTH)
    expected_cost = {"even": survival.sum(), "late": survival[LENGTH // 2 :].sum(), "last step": 1.0}[cost]

    first = next(index for index, estimate in enumerate(estimates) if estimate)
    assert first * rollout_length <= 2 * LENGTH
    totals = np.array([estimate.totals for estimate in estimates[first:]])
    if hazard:
        # An episode's return and cost have a standard deviation under 7.
        error = 3 * 7 / math.sqrt(num_envs * steps / LENGTH)
        assert totals.mean(axis=0) == pytest.approx([survival.sum(), expected_cost], abs=error)
        assert totals.max() <= LENGTH + 1
    else:
        assert totals == pytest.approx(np.tile([LENGTH, expected_cost], (len(totals), 1)))


def test_estimate_uses_only_latest_batches():
    env = RandomTerminationEnv(
        1000,
        LENGTH,
        0,
        lambda episode_steps, is_terminal: np.full(len(episode_steps), step_costs.pop() if step_costs else 2.0),
    )
    step_costs = [1.0] * 3 * LENGTH
    assert [estimate.totals[1] for estimate in collect_estimates(env, 2, 3 * LENGTH + 2)[-2:]] == pytest.approx(
        [20, 40]
    )


def test_loose_time_limit_does_not_bias_estimate(skip_run_plot):
    env = "env=Gym", "env.id=known_envs:long_linear-v0", "env.max_episode_steps=100000"
    run_expecting_success(
        *env,
        *TINY_RUN,
        "algo.batch_size=512",
        "total_steps=6000",
        "cost_limit=20",
        "algo.initial_lambda=0.5",
        "hydra.run.dir=run",
    )
    rows = read_metrics("run")
    assert rows["cost"][:2].isna().all() and (rows["lambda"][:2] == 0.5).all()
    assert rows["cost"][2:].between(15, 35).all()
    assert "unconstrained" not in read_summary("run")["message"]


def test_summary_reports_missing_estimate():
    assert (
        "trained unconstrained" in run_expecting_success("env=Gym", "env.id=known_envs:long_linear-v0", *TINY_RUN).out
    )
    message = run_expecting_success(*TINY_RUN, "env=SafetyPointGoal1").out
    assert "λ stayed at 1;" in message and "unconstrained" not in message
