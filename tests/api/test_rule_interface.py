"""What a user's update rule and multiplier rule can see of a batch."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import CUSTOM_ENV_RUN, TINY_RUN, read_metrics, run_expecting_success
from gymnasium.spaces import Box
from known_envs import make_linear_env

import cpid
from cpid.core.components import unpack_state
from cpid.runs.run_directory import RunDirectory
from cpid.safe_rl.updates.ppo import Ppo

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("network", [None, "lstm"])
def test_update_rule_gets_the_rollout_by_time_and_env(network):
    updates = []

    class RecordingRule(Ppo):
        supports_sequences = True

        def improve(self, update):
            updates.append((update.rollout, next(update.minibatches())))
            super().improve(update)

    overrides = *TINY_RUN, "env.max_episode_steps=7", "algo.gae_lambda=0", "algo.minibatch_size=20"
    cpid.train(make_linear_env, update=RecordingRule, network=network, overrides=overrides, discount=0.5)
    rollout, samples = updates[-1]
    boundary, applied_actions = rollout.episode_boundary, rollout.actions[..., 0].clip(-1, 1)
    assert boundary.shape == rollout.rewards.shape and boundary.shape[1] == 4
    assert boundary.any() and rollout.is_valid.all() and not rollout.terminated.any()
    torch.testing.assert_close(rollout.rewards, applied_actions)
    torch.testing.assert_close(rollout.costs[..., 0], (applied_actions + 1) / 2)
    # The observation counts the episode's steps, so it rises even into a final observation.
    assert (rollout.next_observations > rollout.observations)[..., 0].all()
    is_inner = ~boundary[:-1]
    assert torch.equal(rollout.next_observations[:-1][is_inner], rollout.observations[1:][is_inner])
    expected = torch.dstack([rollout.rewards, rollout.costs])[:-1] + 0.5 * rollout.values[1:]
    torch.testing.assert_close(rollout.returns[:-1][is_inner], expected[is_inner])
    assert len(samples.indices) < boundary.numel()
    assert torch.equal(rollout.actions.flatten(0, 1)[samples.indices], samples.actions)


def test_update_rule_can_evaluate_the_critics():
    errors = []

    class CriticRule(Ppo):
        def improve(self, update):
            values = torch.stack([critic(update.samples.observations) for critic in update.critics], dim=1)
            errors.append(values.detach() - update.rollout.values.flatten(0, 1))
            super().improve(update)

    cpid.train(make_linear_env, update=CriticRule, overrides=TINY_RUN)
    # Their level has moved by the batch's mean error.
    assert errors[-1].std(0).max() < 1e-4


def test_multiplier_rule_gets_each_finished_episodes_cost():
    episode_costs, recorded = [], []

    class RecordingEnv(gymnasium.Wrapper):
        def reset(self, **options):
            self.total = 0.0
            return super().reset(**options)

        def step(self, action):
            *_, terminated, _, info = transition = super().step(action)
            self.total += info["cost"]
            episode_costs.extend([self.total] * terminated)
            return transition

    class RecordingRule:
        def __init__(self, cost_limit):
            pass

        def observe_episodes(self, costs):
            recorded.extend(costs)

        def update(self, cost, steps):
            assert recorded
            return 0.0

    cpid.train(lambda: RecordingEnv(make_linear_env()), multiplier=RecordingRule, overrides=TINY_RUN)
    assert len(recorded) > 15
    np.testing.assert_allclose(recorded, episode_costs[: len(recorded)])


def test_state_multiplier_example_resumes(monkeypatch, skip_run_plot):
    monkeypatch.syspath_prepend(ROOT)
    settings = *CUSTOM_ENV_RUN, "algo=ppo", "update._target_=examples.state_multiplier.StateMultiplier"
    run_expecting_success(*settings, "hydra.run.dir=run")
    run_expecting_success("resume=run", "total_steps=400")
    state = unpack_state(RunDirectory(Path("run")).read_checkpoint()["trainer"]["algorithm"]["update_rule"])
    assert state["optimizer"]["state"][0]["step"] == len(read_metrics("run")) == 5


@pytest.mark.slow
def test_state_multiplier_example_meets_the_limit_in_each_state():
    """A limit of 0.3 on the mean alone would spend it all in state 1, where cost buys twice the reward."""

    class TwoStateEnv(gymnasium.Env):
        observation_space = action_space = Box(-1.0, 1.0, (1,), np.float64)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.state = float(self.np_random.integers(2))
            return np.array([self.state]), {}

        def step(self, action):
            effort = (action[0] + 1) / 2
            return np.zeros(1), (1 + self.state) * np.log(0.1 + effort), True, False, {"cost": effort}

    rule = runpy.run_path(ROOT / "examples/state_multiplier.py")["StateMultiplier"]
    overrides = "algo.batch_size=128", "total_steps=60000", "algo.eval_episodes=10", "algo.learning_rate=0.0005"
    policy = cpid.train(TwoStateEnv, "ppo", update=rule, cost_limit=0.3, overrides=overrides).policy
    for state in (0.0, 1.0):
        assert (policy(np.full((2000, 1), state)).mean() + 1) / 2 == pytest.approx(0.3, abs=0.07)
