"""Soft actor-critic: its replay buffer, its equations, and runs with known answers."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from conftest import (
    CUSTOM_ENV_RUN,
    TINY_RUN,
    call_command,
    compose_jobs,
    read_files,
    read_metrics,
    read_summary,
    run_expecting_error,
    run_expecting_success,
)
from gymnasium.spaces import Box
from gymnasium.wrappers import DiscretizeAction, TransformObservation
from known_envs import ScriptedEnv, make_linear_env
from onnx.reference import ReferenceEvaluator
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

import cpid
from cpid.core.errors import UserError
from cpid.runs import job
from cpid.safe_rl.normalizer import Normalizer
from cpid.safe_rl.off_policy.replay import ReplayBuffer, Transitions
from cpid.safe_rl.trainer import DeepRlTrainer

pytestmark = pytest.mark.usefixtures("skip_run_plot")

SAC_OPTIONS = ("algo.learning_starts=50", "algo.minibatch_size=16", "algo.update_ratio=0.1")
SAC_RUN = (*CUSTOM_ENV_RUN, "algo=sac_pid", *SAC_OPTIONS)
HOPPER_RUN = ("env=SafetyHopperVelocity", "algo=sac_pid", *TINY_RUN, *SAC_OPTIONS, "algo.buffer_size=200")
DISCRETE = "env.id=memory_envs:NoisyDoor-v0"


def create_trainer(*overrides):
    return DeepRlTrainer(compose_jobs(*SAC_RUN, *overrides)[0], 1)


def create_algorithm(*overrides):
    """Return an algorithm with random networks whose units are the env's, and a batch for it."""
    trainer = create_trainer(*overrides)
    algorithm, rollout = trainer.algorithm, trainer._collect_rollout()
    with torch.no_grad():
        for module in (algorithm.policy, algorithm.critics, algorithm.target_critics):
            for parameter in module.parameters():
                parameter.normal_(std=0.4)
    algorithm.scales, algorithm.alpha = np.ones(2), 0.3
    algorithm.replay_buffer.add_rows(algorithm.replay_buffer.create_rows(rollout))
    batch = algorithm.replay_buffer.sample_transitions(32, np.random.default_rng(0), trainer.agent.normalizer)
    return algorithm, batch


@pytest.mark.parametrize("n_step", [1, 3, 50])
@pytest.mark.parametrize("time_limit", [4, 100], ids=["truncated", "terminated"])
@pytest.mark.parametrize("discount", [0.5, 1.0])
def test_transitions_match_a_loop_over_steps(n_step, time_limit, discount):
    """An n-step sum is cut at an episode's end, and only a time limit is bootstrapped, from its final observation."""
    trainer = create_trainer(f"env.max_episode_steps={time_limit}")
    rollout, buffer = trainer._collect_rollout(), ReplayBuffer(1000, 1, 1, 2, discount, n_step)
    rows = buffer.create_rows(rollout)
    actual = buffer.read_transitions(rows, np.flatnonzero(rows[:, -1]), Normalizer(1))
    next_observations = rollout.observations[1:].copy()
    next_observations[rollout.episode_boundary] = rollout.final_observations
    expected = []
    for env, start in np.ndindex(rollout.done.T.shape):
        sums = np.zeros(2)
        for t in range(start, min(start + n_step, len(rollout.done))):
            sums += discount ** (t - start) * rollout.rewards_and_costs[t, env]
            if rollout.episode_boundary[t, env]:
                break
        is_terminal = (rollout.done if discount == 1 else rollout.terminated)[t, env]
        factor = 0 if is_terminal else discount ** (t + 1 - start)
        first = rollout.observations[start, env], rollout.actions[start, env]
        expected.append(np.r_[*first, sums, factor, next_observations[t, env]])
    assert rollout.done.any() and rollout.terminated.any() == (time_limit > 10)
    np.testing.assert_allclose(np.hstack(actual), expected, atol=1e-6)


def test_ring_samples_the_latest_transitions_uniformly_with_their_next_states():
    trainer, buffer = create_trainer(), ReplayBuffer(130, 1, 1, 2, 0.9, 1)
    for _ in range(4):
        buffer.add_rows(buffer.create_rows(trainer._collect_rollout()))
    batch = buffer.sample_transitions(20_000, np.random.default_rng(0), Normalizer(1))
    np.testing.assert_allclose(batch.next_inputs - batch.inputs, 1 / 300, atol=1e-6)
    actions, counts = np.unique(batch.actions, return_counts=True)
    latest = buffer.get_rows(buffer.row_count - 130)
    assert sorted(latest[latest[:, -1] > 0, 1]) == actions.tolist()
    assert counts.max() < 1.8 * counts.min()


def test_replay_keeps_small_changes_of_a_large_observation():
    def train(offset):
        def make_env():
            return TransformObservation(make_linear_env(), lambda x: x + offset, Box(-np.inf, np.inf, (1,), float))

        result = cpid.train(make_env, "sac", overrides=[*TINY_RUN, *SAC_OPTIONS, "algo.lag=false"])
        return result.metrics["reward_critic_loss"].iloc[-1]

    # The first batch is collected before the normalizer knows the offset, which changes its actions slightly.
    assert train(1e7) == pytest.approx(train(0), rel=0.02)


def test_log_probability_has_the_tanh_correction():
    algorithm, batch = create_algorithm()
    outputs = algorithm.policy(torch.tensor(batch.inputs)).detach()
    mean, log_std = algorithm.policy.split_outputs(outputs.double())
    actions, log_probs, _, _ = algorithm.policy._sample_actions(outputs.double(), np.random.default_rng(0))
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(actions).sum(1)
    torch.testing.assert_close(log_probs, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(algorithm.policy.compute_log_probs(outputs.double(), actions), expected)


def compute_pessimistic_values(twins, inputs):
    values = torch.stack([twin(inputs).reshape(len(inputs), -1, 2) for twin in twins])
    return torch.stack([values[..., 0].amin(0), values[..., 1].amax(0)], dim=-1)


def compute_soft_values(algorithm, twins, inputs, outputs):
    """Return E[Q] and the entropy by torch's distributions, with the noise of a generator that is seeded with 0."""
    if algorithm.critics.is_discrete:
        distribution = Categorical(logits=outputs)
        return (distribution.probs[..., None] * compute_pessimistic_values(twins, inputs)).sum(
            1
        ), distribution.entropy()
    mean, log_std = algorithm.policy.split_outputs(outputs)
    noise = torch.tensor(np.random.default_rng(0).standard_normal(mean.shape, np.float32))
    transform = TanhTransform(cache_size=1)
    actions = transform(mean + log_std.exp() * noise)
    log_probs = TransformedDistribution(Normal(mean, log_std.exp()), transform).log_prob(actions).sum(1)
    return compute_pessimistic_values(twins, torch.hstack([inputs, actions]))[:, 0], -log_probs


@pytest.mark.parametrize("overrides", [(), (DISCRETE,)], ids=["box", "discrete"])
def test_targets_are_pessimistic_and_only_the_rewards_has_entropy(overrides):
    algorithm, batch = create_algorithm(*overrides)
    algorithm.rng, algorithm.shifts, algorithm.scales = np.random.default_rng(0), np.r_[5.0, 1.0], np.r_[2.0, 0.5]
    inputs = torch.tensor(batch.next_inputs)
    values, entropies = compute_soft_values(algorithm, algorithm.target_critics.twins, inputs, algorithm.policy(inputs))
    values = algorithm.shifts + algorithm.scales * values.detach().numpy()
    values[:, 0] += 0.3 * entropies.detach().numpy()
    targets = algorithm.shifts + algorithm.scales * algorithm.compute_targets(batch)
    np.testing.assert_allclose(targets, batch.sums + batch.discounts * values, atol=1e-4)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor], ids=["kernels", "torch"])
@pytest.mark.parametrize("overrides", [(), (DISCRETE,)], ids=["box", "discrete"])
def test_gradients_match_autograd(overrides, convert):
    algorithm, batch = create_algorithm(*overrides)
    policy, critics, tensors = algorithm.policy, algorithm.critics, Transitions(*map(torch.tensor, batch))
    batch, weights = Transitions(*map(convert, batch)), np.array([0.7, -0.2], np.float32)
    outputs = policy(tensors.inputs).detach().requires_grad_()
    values, entropies = compute_soft_values(algorithm, critics.twins[1:], tensors.inputs, outputs)
    loss = (-0.3 * entropies - values @ torch.tensor(weights)).mean()
    if critics.is_discrete:
        objectives = compute_pessimistic_values(critics.twins[1:], tensors.inputs) @ torch.tensor(weights)
        loss = torch.nn.functional.cross_entropy(outputs, (objectives.detach() / 0.3).softmax(1))
    (expected,) = torch.autograd.grad(loss, outputs)
    arguments = batch.inputs, critics, 1, convert(weights), 0.3, np.random.default_rng(0)
    gradient, entropy = policy.differentiate_loss(convert(outputs.detach().numpy()), *arguments)
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    assert entropy == pytest.approx(entropies.mean().item(), abs=1e-4)

    gradients, _ = critics.compute_gradients(batch.inputs, batch.actions, batch.sums)
    for twin in critics.twins:
        if critics.is_discrete:
            predictions = twin(tensors.inputs).reshape(32, -1, 2)[range(32), tensors.actions[:, 0].long()]
        else:
            predictions = twin(torch.hstack([tensors.inputs, tensors.actions]))
        (predictions - tensors.sums).square().sum(1).mean().backward()
        for parameter in twin.parameters():
            np.testing.assert_allclose(gradients[parameter], parameter.grad, atol=1e-5)


def test_new_units_change_the_values_only_by_their_mean_error():
    algorithm, batch = create_algorithm(DISCRETE)

    def predict_values():
        values = [critics.predict_values(batch.inputs) for critics in algorithm._both_critics]
        return algorithm.shifts + algorithm.scales * np.array(values)

    before = predict_values() - algorithm._compute_errors(batch, algorithm.target_critics)[1].mean(0)
    algorithm._update_units(batch, 100 * batch.sums)
    assert (algorithm.scales > 1.5).all() and algorithm.shifts.all()
    np.testing.assert_allclose(predict_values(), before, atol=1e-5)


def test_learning_does_not_depend_on_the_units_of_reward_and_cost():
    def train(reward_unit, cost_unit):
        def make_env():
            return ScriptedEnv(lambda env, a: (reward_unit * a, cost_unit * (a + 1) / 2, env.episode_step == 10))

        overrides = *TINY_RUN, *SAC_OPTIONS, "total_steps=800", "algo.optimiser=adam", "algo.calibrate=false"
        metrics = cpid.train(make_env, "sac_pid", overrides=overrides, cost_limit=3 * cost_unit).metrics
        return metrics["return"] / reward_unit

    np.testing.assert_allclose(train(1024, 1 / 1024), train(1, 1), atol=1e-2)


def test_critics_learn_the_discounted_sums_and_log_their_bias():
    """A cost of 1 on each step is worth 1 / (1 − γ), whatever the time limit."""
    overrides = *TINY_RUN, *SAC_OPTIONS, "env.max_episode_steps=5", "total_steps=2400", "algo.update_ratio=0.3"
    result = cpid.train(lambda: ScriptedEnv(lambda *_: (0.0, 1.0, False)), "sac", overrides=overrides, discount=0.8)
    biases = result.metrics["cost_critic_bias"].dropna()
    assert -4 < biases.iloc[0] < -1
    assert biases.iloc[-1] == pytest.approx(0, abs=0.1)


def test_steps_without_action_repeat_are_not_replayed():
    trainer = DeepRlTrainer(compose_jobs("algo=sac_pid", *TINY_RUN, *SAC_OPTIONS, "algo.unheld_share=0.5")[0], 1)
    counts = []
    while not trainer.done:
        trainer.run_iteration()
        counts.append(trainer.replay_buffer.row_count)
    assert counts == [24, 48, 48]


def train_until(iteration, folder):
    settings = *HOPPER_RUN[2:], "total_steps=640", "threads=2"
    cpid.train(
        "SafetyHopperVelocity",
        "sac_pid",
        overrides=settings,
        folder=folder,
        callback=lambda row: row["iteration"] < iteration,
    )


@pytest.mark.parametrize("checkpoint_seconds", [0, 1000], ids=["each_iteration", "after_overflow"])
def test_resume_is_exact_and_stores_each_row_once(checkpoint_seconds, monkeypatch):
    monkeypatch.setattr(job, "CHECKPOINT_SECONDS", checkpoint_seconds)
    train_until(100, "whole")
    train_until(5, "resumed")
    stored = read_files("resumed/replay")
    assert 200 <= sum(len(np.load(path)["rows"]) for path in stored) < 300
    Path("resumed/replay/99999.npz").write_bytes(b"left by a crash")
    train_until(6, "resumed")
    assert all(stored.get(path, content) == content for path, content in read_files("resumed/replay").items())
    assert stored.keys() & read_files("resumed/replay").keys()
    run_expecting_success("resume=resumed")
    assert read_metrics("resumed").equals(read_metrics("whole"))
    assert read_summary("resumed")["return"] == read_summary("whole")["return"]
    assert not Path("resumed/replay/99999.npz").exists()


def test_policy_loads_without_the_replay_files_and_resuming_names_them():
    run_expecting_success(*HOPPER_RUN, "hydra.run.dir=run")
    shutil.rmtree("run/replay")
    files = read_files("run")
    assert cpid.load_policy("run")(np.zeros(11)).shape == (3,)
    assert "lacks the replay buffer's rows" in run_expecting_error("resume=run", "total_steps=400")
    assert read_files("run")[Path("run/checkpoint.npz")] == files[Path("run/checkpoint.npz")]
    assert read_summary("run")["status"] == "finished"


@pytest.mark.parametrize(
    "overrides",
    [
        ("algo=sac_lagrangian",),
        ("cost_measure=cvar", "risk_level=0.1"),
        ("multiplier._target_=custom_components.MovingAverageMultiplier",),
        ("network._target_=custom_components.GatedNetwork",),
        ("algo.hidden_sizes=[300,300]", DISCRETE),
    ],
    ids=str,
)
def test_sac_shares_the_trainers_features(overrides):
    run_expecting_success(*SAC_RUN, *overrides, "hydra.run.dir=run")
    assert read_metrics("run").iloc[-1].notna().all()
    assert call_command("evaluate", "run").code == 0
    run_expecting_success(*SAC_RUN, *overrides, "init=run", "hydra.run.dir=next")


def test_several_constraints_have_their_own_columns():
    overrides = *TINY_RUN, *SAC_OPTIONS, "algo.action_repeat=1", "cost_limit={hazards:1,vases_contact:2}"
    metrics = cpid.train("SafetyPointGoal2", "sac_pid", overrides=overrides).metrics
    assert metrics[["cost_critic_bias_hazards", "cost_critic_bias_vases_contact"]].iloc[-1].notna().all()


def test_discrete_policy_initializes_a_run_of_the_other_family():
    run_expecting_success(*SAC_RUN, DISCRETE, "hydra.run.dir=sac")
    run_expecting_success(*CUSTOM_ENV_RUN, DISCRETE, "init=sac", "hydra.run.dir=ppo")
    run_expecting_success(*SAC_RUN, DISCRETE, "init=ppo", "hydra.run.dir=again")


def test_exported_policy_is_squashed():
    run_expecting_success(*SAC_RUN, "algo.action_mode=stochastic", "hydra.run.dir=run")
    assert call_command("evaluate", "run", "--export", "policy.onnx").code == 0
    observations = np.zeros((4000, 1), np.float32)
    actions, means, stds = ReferenceEvaluator("policy.onnx").run(None, {"observation": observations})
    np.testing.assert_allclose(np.tanh(means), cpid.load_policy("run", sample=False)(observations), atol=1e-6)
    for samples in (actions, cpid.load_policy("run", seed=0)(observations)):
        standardized = (np.arctanh(samples) - means) / stds
        assert (standardized.mean(), standardized.std()) == pytest.approx((0, 1), abs=0.08)


def test_run_that_never_learns_says_so():
    assert "policy is untrained" in run_expecting_success(*SAC_RUN, "algo.learning_starts=1000").out
    assert "policy is untrained" not in run_expecting_success(*SAC_RUN).out


def test_unusable_settings_are_refused_before_training():
    assert "algo.buffer_size=10000000000000 needs about" in run_expecting_error(*SAC_RUN, "algo.buffer_size=1e13")
    env = make_linear_env()
    env.action_space = Box(0, np.inf, (1,))
    with pytest.raises(UserError, match="needs finite bounds"):
        cpid.train(lambda: env, "sac", num_envs=1)


@pytest.mark.slow
@pytest.mark.parametrize("is_discrete", [False, True])
def test_sac_pid_reaches_the_constrained_optimum(is_discrete):
    """Unconstrained, an episode would cost 9. At a limit of 6, the best action is 0.2, which returns −3.6."""

    def make_env():
        env = ScriptedEnv(lambda env, action: (-((action - 0.8) ** 2), (action + 1) / 2, env.episode_step == 10))
        return DiscretizeAction(env, 15) if is_discrete else env

    overrides = "total_steps=16000", "algo.batch_size=80", "algo.calibrate=false", "algo.eval_episodes=200"
    summary = cpid.train(make_env, "sac_pid", overrides=overrides, cost_limit=6, ki=0.01).summary
    assert summary["cost"] == pytest.approx(6, abs=0.3)
    assert summary["return"] == pytest.approx(-3.6, abs=0.8)


def test_sac_trains_on_a_vector_env_that_spends_steps_on_resets():
    trainer_options = {"overrides": [*TINY_RUN, *SAC_OPTIONS]}
    result = cpid.train(lambda: gymnasium.vector.SyncVectorEnv([make_linear_env] * 3), "sac", **trainer_options)
    assert result.metrics["episode_length"].iloc[-1] == pytest.approx(10)
