"""Running episodes, and the evaluation's use of real envs."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from conftest import CUSTOM_ENV_RUN, TINY_RUN, call_command, run_expecting_success
from known_envs import ScriptedEnv

import cpid
from cpid.envs.custom import CustomEnvSpec
from cpid.safe_rl import episodes as episodes_module
from cpid.safe_rl.agent import AgentStep
from cpid.safe_rl.config import ActionMode
from cpid.safe_rl.env_factory import BuiltinEnvFactory, CustomEnvFactory
from cpid.safe_rl.episodes import TEST, VALIDATION, Candidate, EpisodeRunner, EpisodeTimeoutError
from cpid.safe_rl.evaluation import TrainingStatistics, create_evaluator
from cpid.safe_rl.limits import CostLimit

pytestmark = pytest.mark.usefixtures("skip_run_plot")


class ConstantAgent:
    """Its mean action is 0, and its sampled action is 1."""

    def __init__(self, action_size=1):
        self.action_size = action_size

    def create_states(self, num_envs):
        return np.zeros((num_envs, 0))

    def act(self, observations, rng, accumulated_costs, action_masks, states):
        actions = np.full((len(observations), self.action_size), float(rng is not None))
        return AgentStep(actions, actions, observations, actions)


MEAN, SAMPLED = (Candidate(ConstantAgent(), mode) for mode in (ActionMode.DETERMINISTIC, ActionMode.STOCHASTIC))


def create_factory(make_env):
    return CustomEnvFactory(CustomEnvSpec("env", {}, make_env, None, [""], False, "cost"), False)


def create_runner(make_env):
    return closing(EpisodeRunner(create_factory(make_env), [""], 4, 0, 1, 0))


def test_episode_totals_and_step_count():
    steps = []

    def step_geometric(env, action):
        steps.append(action)
        return 2.0, env.episode_step, env.np_random.random() < 0.25

    with create_runner(partial(ScriptedEnv, step_geometric)) as runner:
        episodes = runner.run_batch(SAMPLED, 401, TEST, np.inf)
    lengths = episodes.lengths
    assert len(lengths) == 401 and lengths.mean() == pytest.approx(4, abs=0.5)
    assert (episodes.returns == 2 * lengths).all() and (episodes.costs[""] == lengths * (lengths + 1) / 2).all()
    assert runner.step_count == episodes.step_count == len(steps) > lengths.sum()


@pytest.mark.parametrize("is_seeded_by_constructor", [False, True])
def test_candidates_share_validation_episodes_which_test_does_not_repeat(is_seeded_by_constructor):
    def make_env():
        rng = np.random.default_rng(np.random.randint(2**31)) if is_seeded_by_constructor else None  # noqa: NPY002
        return ScriptedEnv(lambda env, action: (0.0, (rng or env.np_random).random(), True))

    with create_runner(make_env) as runner:
        batches = (SAMPLED, VALIDATION), (MEAN, VALIDATION), (MEAN, TEST)
        sampled, mean, test = (runner.run_batch(policy, 20, stage, np.inf).costs[""] for policy, stage in batches)
    assert sampled.tolist() == mean.tolist()
    assert len({*mean, *test}) == 40


def test_timeout_applies_to_each_episode():
    with create_runner(partial(ScriptedEnv, lambda env, action: (0.0, 0.0, env.episode_step == 5))) as runner:
        assert runner.run_batch(MEAN, 12, TEST, 5).step_count == 60
        with pytest.raises(EpisodeTimeoutError):
            runner.run_batch(MEAN, 12, TEST, 4)
    assert runner.step_count == 60 + 16


def evaluate_constant_agent(factory, steps, episode_length, limit, num_envs=8, action_size=1):
    training = TrainingStatistics({"": CostLimit(limit, 1, [])}, steps, 0, episode_length)
    evaluator = create_evaluator(factory, training, episode_count=None, num_envs=num_envs, threads=1, seed=0)
    with closing(evaluator):
        return evaluator.evaluate_agent(ConstantAgent(action_size), None, is_constrained=True)


def test_mean_action_that_never_ends_episode_is_rejected():
    factory = create_factory(partial(ScriptedEnv, lambda env, action: (0.0, 0.0, action > 0)))
    summary = evaluate_constant_agent(factory, 1000, 1, limit=25)
    assert summary["action_mode"] == "stochastic" and summary["evaluation_steps"] <= 1000


@pytest.mark.parametrize("num_envs", [8, 256])
def test_evaluation_of_variable_length_episodes_stays_within_training_steps(num_envs):
    factory = create_factory(partial(ScriptedEnv, lambda env, action: (0.0, 1.0, env.np_random.random() < 0.1)))
    summary = evaluate_constant_agent(factory, 10_000, 10, limit=10, num_envs=num_envs)
    assert summary["verdict"] == "borderline" and 5000 < summary["evaluation_steps"] <= 10_000


@pytest.mark.parametrize(("steps", "expected"), [(30_000, 30_000), pytest.param(10**7, 10**6, marks=pytest.mark.slow)])
def test_builtin_evaluation_takes_at_most_training_steps_and_one_million(steps, expected):
    # Without hazards the cost is 0, which no number of episodes can show to be within a limit of 0.
    factory = BuiltinEnvFactory("SafetyPointGoal0", {"max_episode_steps": expected // 1000}, "fast", None)
    summary = evaluate_constant_agent(factory, steps, None, limit=0, action_size=2)
    assert (summary["episodes"], summary["evaluation_steps"]) == (800, expected)


def test_builtin_episodes_that_end_early_are_budgeted_at_time_limit():
    factory = BuiltinEnvFactory("SafetyHopperVelocity", {}, "fast", None)
    summary = evaluate_constant_agent(factory, 60_000, None, limit=0, action_size=3)
    assert 50 < summary["episodes"] < 60 and summary["evaluation_steps"] < 30_000


def test_summary_counts_evaluation_steps():
    steps = []

    def step_counted(env, action):
        steps.append(action)
        return 0.0, 1.0, env.episode_step == 10

    overrides = [*TINY_RUN, "algo.eval_episodes=null", "algo.batch_size=1000", "total_steps=2000"]
    summary = cpid.train(
        lambda: gymnasium.Wrapper(ScriptedEnv(step_counted)), overrides=overrides, cost_limit=10
    ).summary
    assert summary["evaluation_steps"] == len(steps) - summary["steps"] == 2000


def test_commands_show_evaluation_progress_and_train_does_not(monkeypatch, capsys):
    monkeypatch.setattr(episodes_module, "_SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr("cpid.runs.progress._SECONDS_BETWEEN_LINES", 0)
    overrides = *CUSTOM_ENV_RUN, "algo.eval_episodes=8", "env.max_episode_steps=10"
    output = run_expecting_success(*overrides, "hydra.run.dir=run").err
    for batch in ("validating sampled", "validating mean", "testing"):
        assert f"episodes 2 of 8, {batch}" in output
    assert "episodes 2 of 8, testing mean actions" in call_command("evaluate", "run").err
    cpid.train("Gym", overrides=overrides[1:])
    assert not capsys.readouterr().err
