"""Recurrent policies: the LSTM, sequences, the carried state, and the saved policy."""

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
    read_metrics,
    run_expecting_error,
    run_expecting_success,
)
from memory_envs import CueEnv
from onnx.reference import ReferenceEvaluator
from torch import nn

import cpid
from cpid.core.errors import UserError
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.episodes import Candidate, run_episodes
from cpid.safe_rl.lstm import Lstm
from cpid.safe_rl.registry import ALGORITHMS
from cpid.safe_rl.sequences import SequenceLayout, select_inputs, unroll_steps
from cpid.safe_rl.trainer import DeepRlTrainer

pytestmark = pytest.mark.usefixtures("skip_run_plot")

LSTM_RUN = (*CUSTOM_ENV_RUN, "network=lstm")
GRU_RUN = (*(text for text in CUSTOM_ENV_RUN if "hidden" not in text), "network._target_=custom_components.GruNetwork")


def create_inputs(seed, length=9, count=5):
    torch.manual_seed(seed)
    network = Lstm(3, 2, [7], "relu", 6)
    return network, 3 * torch.randn(length, count, 3), torch.randn(count, 12), torch.rand(length, count) < 0.25


def create_trainer(*overrides):
    """Its policy's outputs depend strongly on the state, and its episodes span batches."""
    settings = compose_jobs(*LSTM_RUN, "algo.batch_size=28", "algo.sequence_length=3", "algo.lag=false", *overrides)
    trainer = DeepRlTrainer(settings[0], 1)
    with torch.no_grad():
        trainer.algorithm.policy.net.scale_outputs(100)
        trainer.algorithm.policy.net.gate_bias.add_(1)
    trainer._sync_agent()
    return trainer


def test_lstm_matches_torch():
    network, inputs, states, _ = create_inputs(0)
    reference, order = nn.LSTM(7, 6), np.arange(24).reshape(4, 6)[[0, 1, 3, 2]].ravel()
    weights = network.input_weight[order], network.recurrent_weight[order], network.gate_bias[order], torch.zeros(24)
    reference.load_state_dict(dict(zip(reference.state_dict(), weights, strict=True)))
    features = network.encoder(inputs.flatten(0, 1)).relu().unflatten(0, (9, 5))
    hidden, final_state = reference(features, states[None].chunk(2, dim=2))
    outputs, all_states = network.unroll(inputs, states, torch.zeros(9, 5, dtype=torch.bool))
    expected = torch.cat([features, hidden], dim=2) @ network.output_weight.T
    torch.testing.assert_close(outputs, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(all_states[-1], torch.cat(final_state, dim=2)[0], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_kernels_match_stepping_with_autograd_across_resets(seed):
    network, inputs, states, starts = create_inputs(seed)
    weights = torch.randn(9, 5, 2)

    def differentiate(outputs):
        parameters = list(network.parameters())
        first = torch.autograd.grad((weights * outputs).sum(), parameters, retain_graph=True)
        again = torch.autograd.grad((weights * outputs).sum(), network.recurrent_weight, create_graph=True)[0]
        second = torch.autograd.grad(again.square().sum(), network.input_weight)
        return [tensor.detach().double().clone() for tensor in (outputs, *first, *second)]

    actual = differentiate(network.unroll(inputs, states, starts)[0])
    expected = differentiate(unroll_steps(network.double(), inputs.double(), states.double(), starts)[0])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_episode_start_erases_the_state():
    network, inputs, states, starts = create_inputs(0)
    starts[:], starts[4] = False, True
    expected, _ = network.unroll(inputs[4:], torch.zeros_like(states), starts[4:] & False)
    torch.testing.assert_close(network.unroll(inputs, states, starts)[0][4:], expected)


@pytest.mark.parametrize("max_length", [1, 2, 4, 9, 50])
def test_sequences_give_the_whole_rollouts_outputs(max_length):
    network, inputs, initial_states, starts = create_inputs(max_length)
    is_valid = np.random.default_rng(0).random((9, 5)) < 0.8
    expected, states = network.unroll(inputs, initial_states, starts)
    layout = SequenceLayout(starts, is_valid, max_length)
    assert sorted(layout.sample_indices) == np.flatnonzero(is_valid).tolist()
    sequences, rows = select_inputs(layout.split_inputs(inputs, initial_states, states), torch.tensor([4, 0, 2]))
    assert len(sequences.inputs) <= max_length
    torch.testing.assert_close(sequences.compute_outputs(network), expected.flatten(0, 1)[layout.sample_indices][rows])


def test_replaying_a_rollout_gives_ratios_of_one():
    trainer = create_trainer()
    for _ in range(3):
        rollout = trainer._collect_rollout()
        layout = trainer.algorithm._create_layout(rollout)
        outputs = trainer.algorithm.policy(trainer.algorithm._split_sequences(rollout, layout))
        actions = torch.tensor(rollout.actions).flatten(0, 1)[layout.sample_indices]
        log_probs = trainer.algorithm.policy.compute_log_probs(outputs, actions).detach()
        np.testing.assert_allclose(log_probs, rollout.log_probs[layout.sample_indices], atol=1e-4)
    assert rollout.initial_states.any() and rollout.episode_boundary.any()


@pytest.mark.parametrize("env_id", ["known_envs:linear-v0", "memory_envs:NoisyDoor-v0"])
def test_networks_see_the_episodes_previous_action(env_id):
    rollout = create_trainer(f"env.id={env_id}", "algo.batch_size=80")._collect_rollout()
    encoded = rollout.actions.clip(-1, 1) if rollout.actions.ndim == 3 else np.eye(3)[rollout.actions]
    size, boundary = encoded.shape[-1], rollout.episode_boundary
    np.testing.assert_allclose(rollout.inputs[1:-1, :, -size:], (encoded * ~boundary[..., None])[:-1])
    np.testing.assert_allclose(rollout.final_inputs[:, -size:], encoded[boundary])


def test_states_are_carried_between_batches():
    def collect(action_counts):
        trainer = create_trainer("env.max_episode_steps=8")
        results = []
        for critic in trainer.algorithm.critics.critics:
            critic.scale += 1
        for count in action_counts:
            rollout = trainer.collector.collect(trainer.agent, count)
            estimates = trainer.algorithm.evaluate_critics(rollout, trainer.algorithm._create_layout(rollout))
            results.append(np.dstack([rollout.actions, estimates.values]))
        return np.concatenate(results)

    np.testing.assert_allclose(collect([3, 4, 7]), collect([14]), atol=1e-5)


def test_time_limit_is_bootstrapped_from_the_mean_value():
    trainer = create_trainer("env.max_episode_steps=3", "num_envs=1", "algo.gae_lambda=0", "discount=0.5")
    trainer.algorithm.critics.critics[0].scale += 1
    rollout = trainer.collector.collect(trainer.agent, 5)
    estimates = trainer.algorithm.evaluate_critics(rollout, trainer.algorithm._create_layout(rollout))
    expected = rollout.rewards_and_costs[2, 0, 0] + 0.5 * estimates.values[..., 0].mean() - estimates.values[2, 0, 0]
    assert estimates.advantages[2, 0, 0] == pytest.approx(expected, abs=1e-5)


def test_evaluation_starts_each_episode_from_the_initial_state():
    trainer = create_trainer()
    candidate = Candidate(trainer.agent, ActionMode.DETERMINISTIC)
    returns = run_episodes(candidate, trainer.env, [""], 12, np.random.default_rng(0)).returns
    assert returns[0] != 0
    np.testing.assert_allclose(returns, returns[0], rtol=1e-5)


@pytest.mark.parametrize("algo", [name for name, spec in ALGORITHMS.items() if spec.family == "on_policy"])
def test_every_update_rule_trains_an_lstm(algo):
    result = cpid.train("Gym", algo, overrides=[*LSTM_RUN[1:], "algo.sequence_length=7", "algo.lstm_size=5"])
    assert (result.metrics["kl"] > 0).all()
    assert result.policy.is_recurrent


def test_lstm_trains_on_a_vector_env_that_spends_steps_on_resets():
    result = cpid.train(lambda: gymnasium.vector.SyncVectorEnv([CueEnv] * 3), network="lstm", overrides=TINY_RUN)
    assert (result.metrics["kl"] > 0).all()


def test_lstm_resumes_exactly():
    settings = *TINY_RUN, "network=lstm", "env.max_episode_steps=50", "total_steps=400", "threads=2"
    run_expecting_success(*settings, "hydra.run.dir=whole")
    cpid.train("SafetyPointGoal1", overrides=settings, folder="resumed", callback=lambda row: row["iteration"] < 2)
    run_expecting_success("resume=resumed")
    assert read_metrics("resumed").equals(read_metrics("whole"))


@pytest.mark.parametrize("settings", [LSTM_RUN, GRU_RUN], ids=["lstm", "user"])
def test_saved_policy_and_onnx_carry_the_state(settings):
    trained = cpid.train("Gym", overrides=[*settings[1:], "algo.action_mode=deterministic"], folder="run").policy
    assert call_command("evaluate", "run", "--export", "policy.onnx").code == 0
    policy, model = cpid.load_policy("run"), ReferenceEvaluator("policy.onnx")
    observations = np.full((4, 3, 1), 0.02, np.float32)
    for _ in range(2):
        policy.reset()
        trained.reset()
        state, actions = policy._agent.create_states(3), []
        for observation in observations:
            action, state = model.run(["action", "next_state"], {"observation": observation, "state": state})
            np.testing.assert_allclose([policy(observation), trained(observation)], [action] * 2, atol=1e-6)
            actions.append(action[0, 0])
        assert len(set(actions)) == 4
    policy.reset(np.array([True, False, False]))
    assert (abs(policy(observations[0])[:, 0] - actions[0]) < 1e-6).tolist() == [True, False, False]
    with pytest.raises(UserError, match=r"call policy\.reset"):
        policy(observations[0, 0])


def test_init_takes_the_lstm_and_a_saved_run_can_drop_it():
    run_expecting_success(*LSTM_RUN, "hydra.run.dir=run")
    assert compose_jobs(*CUSTOM_ENV_RUN, f"init={Path('run').resolve()}")[0].algo.lstm_size == 32
    assert "lstm_size: null" in run_expecting_success("-cd", "run", "-cn", "config", "network=null", "--show").out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*LSTM_RUN, "update._target_=examples.kl_penalty.KlPenalty"], "KlPenalty cannot train a recurrent"),
        ([*LSTM_RUN, "algo=sac_pid"], "algo=sac_pid cannot train network=lstm"),
        ([*GRU_RUN, "algo=sac"], "algo=sac cannot train a recurrent network"),
        ([*LSTM_RUN, "algo.hidden_sizes=[]"], "needs a layer before the LSTM"),
        ([*GRU_RUN, "network.returns_state=false"], "and (batch, 6)"),
    ],
)
def test_unsupported_combination_is_refused_by_name(settings, message, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    assert message in run_expecting_error(*settings)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("Cue", 1.0), ("ResetLeak", 0.5)])
def test_lstm_reaches_the_known_return(name, expected):
    overrides = f"env.id=memory_envs:{name}-v0", "total_steps=3e4", "algo.eval_episodes=2000"
    assert cpid.train("Gym", "ppo", network="lstm", overrides=overrides).summary["return"] == pytest.approx(
        expected, abs=0.04
    )
