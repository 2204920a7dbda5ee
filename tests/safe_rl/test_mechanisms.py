"""Each mechanism of the trainer, by a known answer that comes out otherwise without it."""

import numpy as np
import pytest
import torch
from conftest import compose_jobs
from known_envs import ScriptedEnv, step_linear

import cpid
from cpid.safe_rl.trainer import DeepRlTrainer
from cpid.safe_rl.updates.ppo import Ppo

pytestmark = pytest.mark.filterwarnings("ignore:.*Box")
ONE_STEP = "num_envs=50", "algo.batch_size=2000", "algo.eval_episodes=1", "algo.hidden_sizes=[8]"


class RecordingRule(Ppo):
    """Keeps each iteration's update, and shifts the mean action by `shift` in place of learning."""

    def __init__(self, updates, shift=0.0):
        self.updates, self.shift = updates, shift

    def improve(self, update):
        self.updates.append(update)
        with torch.no_grad():
            update.policy.net.biases[-1] += self.shift

    def terms(self):
        return {}


def record_updates(step_function, *overrides, shift=0.0, **settings):
    updates = []
    cpid.train(
        lambda: ScriptedEnv(step_function),
        update=lambda: RecordingRule(updates, shift),
        overrides=[*ONE_STEP, *overrides],
        **settings,
    )
    return updates


def step_one_step_episode(env, action):
    return 100 * action, 3 * action + 5, True


def test_lagged_batch_is_importance_weighted():
    # The critic learns nothing and the first batch sets its level, so every later raw advantage is the extra reward.
    rewards = iter([0.0] * 2000 + [1.0] * 10**5)
    overrides = "algo.advantages=raw", "algo.critic_learning_rate=1e-12", "algo.initial_log_std=0"
    samples = record_updates(lambda *_: (next(rewards), 0.0, True), *overrides, shift=0.2, total_steps=4000)[1].samples
    weighted = (samples.advantages[0] * samples.actions[:, 0]).mean() / samples.advantages[0].mean()
    assert weighted - samples.actions.mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(("clip", "min_kl", "max_kl"), [(0.05, 0, 0.02), (1e6, 0.1, np.inf)])
def test_clipping_bounds_kl(clip, min_kl, max_kl):
    overrides = "algo.policy_passes=150", "algo.minibatch_size=2000", "algo.learning_rate=0.002", f"algo.clip={clip}"
    result = cpid.train(
        lambda: ScriptedEnv(step_one_step_episode),
        "ppo",
        overrides=[*ONE_STEP, *overrides, "algo.max_kl=null"],
        total_steps=2000,
    )
    assert min_kl < result.metrics["kl"][0] < max_kl


@pytest.mark.parametrize(("terminated", "value"), [(False, 2.0), (True, 1.0)])
def test_bootstrap_on_truncation_only(terminated, value):
    """Each episode is one step that pays 1, and ends far from where the next one starts."""
    (settings,) = compose_jobs("algo=ppo", "env=Gym", "env.id=known_envs:linear-v0", *ONE_STEP, "discount=0.5")
    trainer = DeepRlTrainer(settings, 1)
    rollout = trainer.collector.collect(trainer.agent, 3)
    boundary = np.ones_like(rollout.episode_boundary)
    rollout = rollout._replace(
        inputs=np.zeros_like(rollout.inputs),
        rewards_and_costs=np.ones_like(rollout.rewards_and_costs),
        episode_boundary=boundary,
        terminated=boundary & terminated,
        final_inputs=np.full((boundary.size, 1), 2, np.float32),
    )
    trainer.algorithm.critics.critics = [lambda observations: observations[:, 0]] * 2
    estimates = trainer.algorithm.evaluate_critics(rollout)
    assert estimates.values + estimates.advantages == pytest.approx(value)
    trainer.close()


def test_advantage_is_divided_by_one_plus_lambda():
    overrides = "algo.initial_lambda=3", "algo.balance=false"
    (update,) = record_updates(step_one_step_episode, *overrides, kp=0, ki=0, total_steps=2000)
    reward, cost = update.samples.advantages
    assert update.penalised(update.samples).numpy() == pytest.approx((reward / 4 - 3 * cost / 4).numpy(), abs=1e-5)


def test_beta_equalizes_gradient_norms():
    (update,) = record_updates(
        step_one_step_episode, "algo.initial_lambda=1", "algo.advantages=raw", kp=0, ki=0, total_steps=2000
    )
    actions = update.samples.actions[:, 0]
    assert update.balances.item() == pytest.approx(100 / 3, rel=0.1)
    assert (
        abs((update.penalised(update.samples) * actions).mean()) < 0.1 * (update.samples.advantages[0] * actions).mean()
    )


def test_reward_advantage_is_standardized_and_cost_advantage_centered():
    (update,) = record_updates(step_one_step_episode, "algo.initial_log_std=-2", total_steps=2000)
    advantages = update.samples.advantages
    assert advantages.mean(dim=1).tolist() == pytest.approx([0, 0], abs=1e-4)
    assert advantages.std(dim=1).tolist() == pytest.approx([1, 3 * np.exp(-2)], rel=0.06)


def test_observations_are_normalized():
    observations = record_updates(step_linear, total_steps=6000)[-1].samples.observations
    assert (observations.mean().item(), observations.std().item()) == pytest.approx((0, 1), abs=0.25)
