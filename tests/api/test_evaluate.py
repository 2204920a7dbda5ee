"""`cpid.evaluate` on runs and on callables."""

import json
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from conftest import CUSTOM_ENV_RUN, SHORT_RUN, TINY_RUN, call_command, read_summary, run_expecting_success
from gymnasium import spaces
from known_envs import ScriptedEnv, make_linear_env
from masked_envs import VECTORIZERS, CounterEnv
from PIL import Image

import cpid
from cpid.runs.run_directory import RunDirectory
from cpid.safe_rl.config import ActionMode

pytestmark = pytest.mark.usefixtures("skip_run_plot")
LINEAR_ENV = ["env=Gym", "env.id=known_envs:linear-v0"]
COUNTER_RUN = (*TINY_RUN, "env=Gym", "env.id=masked_envs:Counter-v0", "env.info_keys=[half]")
FAST_RUN = (*SHORT_RUN, "total_steps=512", "env.max_episode_steps=30", "env.hazards=20")
RUNS = {
    "custom": (*CUSTOM_ENV_RUN, "seed=3"),
    "planned_size": (*CUSTOM_ENV_RUN, "algo.eval_episodes=null", "algo.calibrate=false"),
    "mean_action": (*CUSTOM_ENV_RUN, "algo.action_mode=deterministic"),
    "tail": (*CUSTOM_ENV_RUN, "cost_measure=cvar", "risk_level=0.5"),
    "masked_lstm": (*COUNTER_RUN, "network=lstm"),
    "sac": (*CUSTOM_ENV_RUN, "algo=sac_pid"),
    "fast": (*FAST_RUN, "cost_limit={hazards:1,vases_contact:1}", "env=SafetyPointGoal2"),
}


@pytest.mark.parametrize("name", RUNS)
def test_run_equals_command_and_own_summary(name):
    run_expecting_success(*RUNS[name], "hydra.run.dir=run")
    result = cpid.evaluate("run")
    assert call_command("evaluate", "run").code == 0
    scores = json.loads(Path("run/evaluation.json").read_bytes())[ActionMode(result.summary["action_mode"]).label]
    # The command spends further steps on the other action mode.
    assert result.summary | {"evaluation_steps": 0} == scores | {"evaluation_steps": 0}
    saved_episodes = pd.read_csv("run/evaluations/default/episodes.csv")
    pd.testing.assert_frame_equal(result.episodes, saved_episodes, check_exact=True)
    own_summary = read_summary("run")
    keys = result.summary.keys() - {"message", "evaluation_steps"}
    assert {key: result.summary[key] for key in keys} == {key: own_summary[key] for key in keys}
    for column in result.episodes.columns.drop("length"):
        assert result.episodes[column].mean() == pytest.approx(result.summary[column])


def claim_high_training_cost(directory="run"):
    """Make the checkpoint say that training ended far over any limit."""
    run_directory = RunDirectory(Path(directory))
    checkpoint = run_directory.read_checkpoint()
    checkpoint["trainer"]["limits"][0][1]["recent_estimates"] = [[500.0, 1000.0]]
    run_directory.write_checkpoint(checkpoint)


@pytest.mark.parametrize("mode", ["stochastic", "deterministic"])
def test_training_estimates_veto_only_under_trained_conditions(mode):
    run_expecting_success(*CUSTOM_ENV_RUN, "cost_limit=30", f"algo.action_mode={mode}", "hydra.run.dir=run")
    claim_high_training_cost()

    def get_verdict(*overrides):
        return cpid.evaluate("run", episodes=200, overrides=overrides).summary["verdict"]

    assert get_verdict() == get_verdict("env.info_keys=[cost]") == get_verdict("cost_limit=40") == "borderline"
    assert get_verdict("env.kwargs.demand=1") == get_verdict("cost_measure=chance", "risk_level=0.5") == "met"


def test_run_from_function_needs_env_and_keeps_its_settings():
    trained = cpid.train(make_linear_env, overrides=[*TINY_RUN, "env.max_episode_steps=4"], folder="run")
    with pytest.raises(ValueError, match=r"cpid.evaluate\(DIR, env=FUNCTION\)"):
        cpid.evaluate("run")
    assert cpid.evaluate("run", make_linear_env).summary["return"] == trained.summary["return"]
    assert (cpid.evaluate("run", overrides=LINEAR_ENV).episodes["length"] == 10).all()
    with pytest.raises(ValueError, match=r"policy has .* Box\(1,\) actions, but .* Discrete\(3\)"):
        cpid.evaluate("run", CounterEnv)


def test_constant_controller_has_known_score_and_verdict():
    result = cpid.evaluate(lambda observation: 0.2, make_linear_env, cost_limit=7, episodes=400)
    assert list(result.episodes) == ["return", "cost", "length"]
    np.testing.assert_allclose(result.episodes, [[2, 6, 10]] * 400)
    assert (result.summary["verdict"], result.summary["action_mode"]) == ("met", None)
    clipped = cpid.evaluate(lambda observation: [5.0], overrides=LINEAR_ENV, cost_limit=7, episodes=50).summary
    assert (clipped["return"], clipped["cost"], clipped["verdict"]) == (10, 10, "not met")


def test_clear_verdict_takes_fewest_test_episodes(monkeypatch):
    """Eight episodes measure the length, and then validation and the test each have the base count."""
    monkeypatch.setattr("cpid.safe_rl.evaluation._RARE_COST_STEP_BUDGET", 1000)

    def make_env():
        return ScriptedEnv(lambda env, _: (0, env.np_random.uniform(7, 13), True))

    summary = cpid.evaluate(lambda _: 0, make_env, cost_limit=11).summary
    assert (summary["episodes"], summary["verdict"], summary["evaluation_steps"]) == (1000, "met", 2008)


def test_quantiles_are_order_statistics():
    costs = iter(range(100, 0, -1))
    summary = cpid.evaluate(lambda _: 0, lambda: ScriptedEnv(lambda *_: (0, next(costs), True)), episodes=100).summary
    assert [summary[f"{name}_cost"] for name in ("p50", "p90", "p99", "max")] == [50, 90, 99, 100]


@pytest.mark.parametrize("kind", [None, *VECTORIZERS])
def test_controller_with_closure_state_sees_one_episode_at_a_time(kind):
    episodes = []

    def act(observation, action_mask):
        episodes[-1].append(observation[0])
        return action_mask.argmax() - 1

    act.reset = lambda: episodes.append([])
    result = cpid.evaluate(act, partial(VECTORIZERS[kind], CounterEnv) if kind else CounterEnv, episodes=25)
    assert all((np.diff(counters) == 1).all() for counters in episodes)
    assert result.episodes["length"].tolist() == result.episodes["cost"].tolist() == list(map(len, episodes))
    assert result.episodes["return"].tolist() == [sum(counters) + len(counters) for counters in episodes]


def test_controller_visits_every_sub_env_of_vector_env():
    def make_env():
        functions = [partial(ScriptedEnv, lambda *_, index=index: (index, 0, True)) for index in range(3)]
        return gymnasium.vector.SyncVectorEnv(functions)

    assert cpid.evaluate(lambda _: 0, make_env, episodes=6).episodes["return"].tolist() == [0, 1, 2] * 2


def test_controller_on_builtin_task_is_reset_for_each_episode():
    class Counter:
        def __init__(self):
            self.step_counts = []

        def reset(self):
            self.step_counts.append(0)

        def __call__(self, observation):
            assert observation.shape == (60,)
            self.step_counts[-1] += 1
            return [1, 0]

    controller = Counter()
    cpid.evaluate(controller, "SafetyPointGoal1", episodes=3, overrides="env.max_episode_steps=7")
    assert controller.step_counts == [7, 7, 7]


def test_controller_gets_observations_in_env_space():
    space = spaces.Dict(cell=spaces.Discrete(4, start=2), count=spaces.Box(0, 9, (2,), np.int32))
    observation = {"cell": 5, "count": np.array([3, 4], np.int32)}
    seen = []

    def make_env():
        return gymnasium.wrappers.TransformObservation(make_linear_env(), lambda _: observation, space)

    cpid.evaluate(lambda value: seen.append(value) or 0.0, make_env, episodes=1)
    assert space.contains(seen[0]) and seen[0]["count"].dtype == np.int32
    np.testing.assert_equal(seen[0], observation)


def test_loaded_policy_gets_step_costs_and_equals_its_run():
    overrides = "cost_measure=cvar", "risk_level=0.5", "algo.action_mode=deterministic"
    run_expecting_success(*CUSTOM_ENV_RUN, *overrides, "hydra.run.dir=run")
    result = cpid.evaluate(cpid.load_policy("run"), make_linear_env, episodes=3)
    np.testing.assert_allclose(result.episodes, cpid.evaluate("run", episodes=3).episodes, atol=1e-5)


def test_seed_determines_episodes():
    evaluate = partial(cpid.evaluate, lambda _: 1, overrides=["env=Gym", "env.id=known_envs:random_charge-v0"])
    default, first, second = (evaluate(episodes=20, seed=seed).episodes for seed in (None, 0, 1))
    assert default.equals(first) and not first.equals(second)


def test_controller_stands_in_table_of_runs():
    run_expecting_success(*CUSTOM_ENV_RUN, "hydra.run.dir=outputs/run")
    options = {"overrides": LINEAR_ENV, "cost_limit": 3, "episodes": 100, "seed": 5}
    result = cpid.evaluate(lambda _: -0.8, label="Slow", folder="outputs/slow", **options)
    content = json.loads(Path("outputs/slow/controller.json").read_bytes())
    assert content == {
        "format": read_summary("outputs/run")["format"],
        "label": "Slow",
        "env": RunDirectory(Path("outputs/run")).read_config()["env"],
        **{"cost_limit": 3, "cost_measure": "mean", "risk_level": None, "seed": 5, "summary": result.summary},
    }
    np.testing.assert_allclose(pd.read_csv("outputs/slow/episodes.csv"), result.episodes)
    assert cpid.load_results("outputs").set_index("method").loc["Slow", "return"] == pytest.approx(-8)
    result.save_histogram("figures/histogram.png")
    with Image.open("figures/histogram.png") as image:
        assert image.format == "PNG"
    with pytest.raises(ValueError, match="already holds results"):
        cpid.evaluate(lambda _: 0, folder="outputs/run", **options)


@pytest.mark.parametrize(
    ("policy", "env", "options", "message"),
    [
        (lambda _: 0, None, {}, "needs env"),
        (3, make_linear_env, {}, "policy must be"),
        (lambda _: 0, make_linear_env(), {}, "env must be"),
        (lambda _: 0, "ChainWalk", {}, "finite MDP"),
        (lambda _: 0, make_linear_env, {"episodes": 0}, "episodes must be an integer"),
        (lambda _: 0, make_linear_env, {"seed": 0.5}, "seed must be an integer"),
        (lambda _: 0, make_linear_env, {"label": "x"}, "add folder"),
        (lambda _: 0, make_linear_env, {"overrides": ["kp=1"]}, "but not kp"),
        (lambda _: 0, make_linear_env, {"overrides": ["cost_limit=1,2"]}, "one value for each setting"),
        (lambda _: 0, make_linear_env, {"overrides": ["cost_limit=1"], "cost_limit": 2}, "both"),
        (lambda _: [0, 0], make_linear_env, {}, "must return a finite action"),
        (lambda _: None, make_linear_env, {}, "must return a finite action"),
        (lambda _: 2, CounterEnv, {}, r"must return an action in Discrete\(3"),
        (lambda _: 0.5, CounterEnv, {}, r"must return an action in Discrete\(3"),
        (lambda _: 0, CounterEnv, {}, "excludes"),
    ],
)
def test_invalid_argument_is_rejected(policy, env, options, message):
    with pytest.raises(ValueError, match=message):
        cpid.evaluate(policy, env, **options)
