"""The learner and the saved policy under action masks and MultiDiscrete actions, and without a discount."""

import gymnasium
import numpy as np
import pytest
import torch
from conftest import TINY_RUN, call_command
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from known_envs import ScriptedEnv
from onnx.reference import ReferenceEvaluator
from torch import nn

import cpid
from cpid.core.errors import UserError
from cpid.safe_rl.policy import create_policy
from cpid.safe_rl.registry import ALGORITHMS
from cpid.safe_rl.updates.ppo import Ppo

pytestmark = pytest.mark.usefixtures("skip_run_plot")


class MaskedEnv(gymnasium.Env):
    """One random option of each choice is excluded, and taking it is an error. Higher options pay more."""

    observation_space = Box(0, 1, (1,), np.float64)

    def __init__(self, action_space):
        self.action_space = action_space
        self.sizes = [int(action_space.n)] if isinstance(action_space, Discrete) else action_space.nvec.tolist()

    def create_info(self):
        self.excluded = self.np_random.integers(self.sizes)
        masks = [np.arange(size) != index for size, index in zip(self.sizes, self.excluded, strict=True)]
        return {"cost": 0.1, "action_mask": np.concatenate(masks)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return np.zeros(1), self.create_info()

    def step(self, action):
        assert self.action_space.contains(action)
        assert (action - self.action_space.start != self.excluded).all()
        self.episode_step += 1
        return np.zeros(1), float(np.sum(action)), False, self.episode_step == 5, self.create_info()


SPACES = Discrete(3, start=2), MultiDiscrete([2, 4], start=[1, -1])


@pytest.mark.parametrize(
    ("algo", "space", "extra"),
    [
        *((algo, SPACES[0], ()) for algo in ALGORITHMS),
        *((algo, SPACES[1], ()) for algo in ("pid_lagrangian", "trpo_pid", "focops")),
        ("pid_lagrangian", SPACES[1], ("network=lstm",)),
        ("sac_pid", SPACES[0], ("cost_measure=cvar", "risk_level=0.1")),
    ],
    ids=str,
)
def test_no_algorithm_takes_an_excluded_action(algo, space, extra):
    extra += ("algo.learning_starts=10",) * algo.startswith("sac")
    metrics = cpid.train(lambda: MaskedEnv(space), algo, overrides=TINY_RUN + extra).metrics
    max_entropy = np.log(np.array(MaskedEnv(space).sizes) - 1).sum()
    assert metrics["entropy"].between(0, max_entropy + 1e-5).all()


@pytest.mark.parametrize(("algo", "space"), [("ppo", SPACES[0]), ("ppo", SPACES[1]), ("sac", SPACES[0])], ids=str)
def test_policy_learns_the_best_allowed_action(algo, space):
    options = "algo.learning_rate=0.03", "algo.critic_learning_rate=0.03", "discount=0.5"
    policy = cpid.train(lambda: MaskedEnv(space), algo, overrides=(*TINY_RUN, "total_steps=1600", *options)).policy
    env = MaskedEnv(space)
    for seed in range(10):
        observation, info = env.reset(seed=seed)
        best = np.array(env.sizes) - 1
        expected = space.start + best - (env.excluded == best)
        assert (policy(observation, action_mask=info["action_mask"]) == expected).all()
    with pytest.raises(UserError, match="action_mask=info"):
        policy(observation)


@pytest.mark.parametrize("mode", ["deterministic", "stochastic"])
@pytest.mark.parametrize("space", SPACES, ids=str)
def test_exported_policy_follows_the_mask(space, mode):
    cpid.train(lambda: MaskedEnv(space), overrides=TINY_RUN, folder="run")
    assert call_command("evaluate", "run", "--export", "policy.onnx", "--action-mode", mode).code == 0
    env = MaskedEnv(space)
    masks = np.array([env.reset(seed=seed)[1]["action_mask"] for seed in range(50)])
    inputs = {"observation": np.zeros((50, 1), np.float32), "action_mask": masks.astype(np.float32)}
    actions, *probabilities = ReferenceEvaluator("policy.onnx").run(None, inputs)
    columns = (actions - space.start).reshape(50, -1) + np.cumsum([0, *env.sizes[:-1]])
    assert np.take_along_axis(masks, columns, 1).all()
    if probabilities:
        assert ((probabilities[0] > 0) == masks).all()
        np.testing.assert_allclose(probabilities[0].sum(1), len(env.sizes), rtol=1e-6)
    else:
        assert (actions == cpid.load_policy("run", sample=False)(inputs["observation"], action_mask=masks)).all()


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_exported_lstm_matches_the_loaded_one(space):
    cpid.train(lambda: MaskedEnv(space), network="lstm", overrides=TINY_RUN, folder="run")
    assert call_command("evaluate", "run", "--export", "policy.onnx", "--action-mode", "deterministic").code == 0
    env, model, policy = MaskedEnv(space), ReferenceEvaluator("policy.onnx"), cpid.load_policy("run", sample=False)
    inputs = {"observation": np.zeros((1, 1), np.float32), "state": policy._agent.create_states(1)}
    for seed in range(4):
        inputs["action_mask"] = env.reset(seed=seed)[1]["action_mask"][None].astype(np.float32)
        action, inputs["state"] = model.run(None, inputs)
        assert (action == policy(inputs["observation"], action_mask=inputs["action_mask"])).all()
        np.testing.assert_allclose(inputs["state"], policy._states, atol=1e-5)
    assert inputs["state"][0, 64:].sum() == len(env.sizes)


def test_multi_discrete_policy_is_a_product_of_categoricals():
    policy, rng = create_policy(nn.Linear, 1, MultiDiscrete([2, 3]), 0.0), np.random.default_rng(0)
    logits = np.tile(np.log([0.2, 0.8, 0.1, 0.3, 0.6], dtype=np.float32) + 3, (20_000, 1))
    actions = policy.select_actions(logits, rng)
    expected = np.outer([0.2, 0.8], [0.1, 0.3, 0.6])
    np.testing.assert_allclose(np.bincount(actions @ [3, 1]) / len(actions), expected.ravel(), atol=0.01)
    np.testing.assert_allclose(np.exp(policy.compute_log_probs(logits, actions)), expected[*actions.T], rtol=1e-5)
    outputs, weights = torch.tensor(logits[:9], requires_grad=True), rng.standard_normal(9, np.float32)
    policy.compute_log_probs(outputs, torch.tensor(actions[:9])).backward(torch.tensor(weights))
    gradient, _ = policy.backpropagate_log_probs(logits[:9], actions[:9], weights)
    np.testing.assert_allclose(gradient, outputs.grad, atol=1e-6)


def test_sac_refuses_multi_discrete_actions():
    with pytest.raises(UserError, match="SAC needs Box or Discrete actions"):
        cpid.train(lambda: MaskedEnv(SPACES[1]), "sac", overrides=TINY_RUN)


def test_undiscounted_returns_end_at_the_time_limit():
    rollouts = []

    class RecordingRule(Ppo):
        def improve(self, update):
            rollouts.append(update.rollout)
            super().improve(update)

    overrides = *TINY_RUN, "env.max_episode_steps=4", "algo.gae_lambda=1", "algo.calibrate=false"
    cpid.train(lambda: ScriptedEnv(lambda *_: (1.0, 0.0, False)), update=RecordingRule, overrides=overrides, discount=1)
    start = int(rollouts[-1].episode_boundary[:, 0].nonzero()[0]) + 1
    assert rollouts[-1].returns[start : start + 4, 0, 0].tolist() == pytest.approx([4, 3, 2, 1])


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithm_trains_without_a_discount(algo):
    overrides = *TINY_RUN, "env.id=known_envs:linear-v0", *("algo.learning_starts=10",) * algo.startswith("sac")
    assert cpid.train("Gym", algo, overrides=overrides, discount=1, cost_limit=1).metrics.iloc[-1].notna().all()
