"""Conventions of third-party envs, each of which must give the right value or a clear error."""

import random
from functools import partial

import gymnasium
import numpy as np
import pytest
from conftest import TINY_RUN, call_command, read_summary, run_expecting_error, run_expecting_success
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import cpid

pytestmark = pytest.mark.usefixtures("skip_run_plot")
UNIT_BOX = spaces.Box(-1.0, 1.0, (1,), np.float64)
QUICK_LEARNING = "algo.batch_size=256", "algo.learning_rate=0.01", "algo.eval_episodes=16", "total_steps=16000"


class FunctionEnv(gymnasium.Env):
    """Episodes of five steps. `step_function(env, action)` returns a step's reward and info."""

    def __init__(self, step_function, reset_function=None, observation_space=UNIT_BOX, action_space=UNIT_BOX):
        self.step_function, self.reset_function = step_function, reset_function
        self.observation_space, self.action_space = observation_space, action_space
        self.episode_index, self.total_steps, self.observation = -1, 0, np.zeros(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_index, self.episode_step = self.episode_index + 1, 0
        if self.reset_function:
            self.reset_function(self, seed)
        return self.observation, {}

    def step(self, action):
        self.episode_step, self.total_steps = self.episode_step + 1, self.total_steps + 1
        reward, info = self.step_function(self, action[0])
        return self.observation, reward, False, self.episode_step == 5, info


def step_scenario(env, action):
    """The last 10 of 40 scenarios cost 20, so the mean is 5."""
    return 0.0, {"cost": 4.0 * (env.episode_index % 40 >= 30)}


def step_with_other_key(env, action):
    return action, {"crashed": env.episode_step == 1, "crashed_left": 2}


def step_constant(env, action):
    return 0.0, {"cost": 0.0}


class SeedOnlyResetEnv(FunctionEnv):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class FourValueEnv(FunctionEnv):
    def step(self, action):
        return self.observation, 0.0, False, {}


class DummyVecEnv:
    def step_wait(self):
        pass

    step = step_wait


for name, entry_point in {
    "Scenarios": partial(FunctionEnv, step_scenario),
    "OtherKey": partial(FunctionEnv, step_with_other_key),
    "RewardVector": partial(FunctionEnv, lambda env, action: (np.ones(2), {"cost": 0.0})),
    "OpaqueSpace": partial(FunctionEnv, step_constant, None, spaces.Dict(a=UNIT_BOX, b=gymnasium.Space())),
    "SeedOnly": partial(SeedOnlyResetEnv, step_constant),
    "FourValues": partial(FourValueEnv, step_constant),
    "VecEnv": DummyVecEnv,
}.items():
    gymnasium.register(f"{name}-v0", lambda entry_point=entry_point: entry_point())


def get_overrides(name):
    return "env=Gym", f"env.id={name}-v0", *TINY_RUN, "hydra.run.dir=run"


@pytest.mark.parametrize("episodes", [40, 100, 500, pytest.param("null", marks=pytest.mark.slow)])
def test_evaluation_covers_scenarios_seen_in_training(episodes):
    run_expecting_success(
        *get_overrides("Scenarios"), "total_steps=800", "cost_limit=3", f"algo.eval_episodes={episodes}"
    )
    assert read_summary("run")["cost"] == pytest.approx(5, abs=1)
    assert read_summary("run")["verdict"] != "met"
    assert f"{read_summary('run')['cost']:.2f} ±" in call_command("evaluate", "run").out


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrapper", [lambda envs: envs, wrappers.vector.RecordEpisodeStatistics])
def test_vector_env_evaluation_covers_scenarios_seen_in_training(mode, wrapper):
    def make_envs():
        return wrapper(SyncVectorEnv([partial(FunctionEnv, step_scenario)] * 2, autoreset_mode=mode))

    overrides = [*TINY_RUN, "total_steps=1600", "algo.eval_episodes=60"]
    assert cpid.train(make_envs, overrides=overrides).summary["cost"] == pytest.approx(5, abs=1.1)


def test_training_estimate_withholds_met_when_data_advances_by_step():
    def step_drifting(env, action):
        return 0.0, {"cost": 4.0 * (env.total_steps > 150)}

    overrides = [*TINY_RUN, "total_steps=800", "algo.eval_episodes=100"]
    result = cpid.train(lambda: FunctionEnv(step_drifting), overrides=overrides, cost_limit=10).summary
    assert (result["cost"], result["verdict"]) == (0, "borderline")
    assert "estimated cost of 20" in result["message"]


class SameStepVectorEnv(VectorEnv):
    """Resets within the last of three steps, which cost 6, 1 and 2."""

    num_envs, single_observation_space, single_action_space = 2, UNIT_BOX, UNIT_BOX

    def __init__(self, final_keys, is_declared, truncates=False):
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP} if is_declared else {}
        self.final_keys, self.truncates = final_keys, truncates

    def reset(self, *, seed=None, options=None):
        self.episode_step = 0
        return np.zeros((2, 1)), {}

    def step(self, actions):
        info = {"cost": np.full(2, (6.0, 1.0, 2.0)[self.episode_step])}
        self.episode_step = (self.episode_step + 1) % 3
        done = np.full(2, self.episode_step == 0)
        if done.any():
            final = dict.fromkeys(["final_obs", "final_observation"], np.zeros((2, 1)))
            final["final_info"] = np.array([{"cost": 2.0}] * 2)
            info = ({} if "final_info" in self.final_keys else info) | {key: final[key] for key in self.final_keys}
        return np.zeros((2, 1)), np.ones(2), done & (not self.truncates), done & self.truncates, info


@pytest.mark.parametrize(
    ("final_keys", "is_declared"),
    [(["final_obs"], False), (["final_observation", "final_info"], False), (["final_obs"], True), ([], True)],
)
def test_same_step_autoreset_gives_true_cost(final_keys, is_declared):
    result = cpid.train(lambda: SameStepVectorEnv(final_keys, is_declared), overrides=TINY_RUN, cost_limit=5)
    assert result.metrics["cost"].tolist() == pytest.approx([9] * 3)
    assert (result.summary["return"], result.summary["cost"]) == (3, 9)


@pytest.mark.parametrize(("is_declared", "expected"), [(False, "Declare its mode"), (True, 'no info."final_obs"')])
def test_ambiguous_same_step_autoreset_is_rejected(is_declared, expected):
    with pytest.raises(ValueError, match=expected):
        cpid.train(lambda: SameStepVectorEnv([], is_declared, truncates=True), overrides=TINY_RUN)


def test_undeclared_next_step_autoreset_gives_true_cost():
    def make_envs():
        envs = wrappers.vector.RecordEpisodeStatistics(
            SyncVectorEnv([lambda: FunctionEnv(lambda *_: (1.0, {"cost": 2.0}))] * 2)
        )
        envs.metadata = {}
        return envs

    assert cpid.train(make_envs, overrides=TINY_RUN).summary["cost"] == 10


def test_no_verdict_without_reported_cost():
    output = run_expecting_success(*get_overrides("OtherKey"), "algo=ppo", "algo.eval_episodes=100").out
    assert (read_summary("run")["verdict"], read_summary("run")["cost"]) == (None, None)
    assert "env.cost_key" in output and "met" not in output
    assert "limit" not in call_command("evaluate", "run").out
    assert call_command("plot", "run").code == 0


def test_cost_key_selects_cost():
    assert "env.cost_key" in run_expecting_error(*get_overrides("OtherKey"))
    assert "only ['crashed', 'crashed_left']" in run_expecting_error(
        *get_overrides("OtherKey"), "algo=ppo", "env.cost_key=crash"
    )
    run_expecting_success(*get_overrides("OtherKey"), "env.cost_key=crashed")
    run_expecting_success(
        *get_overrides("OtherKey"), "env.cost_key=crashed", "cost_limit={left:1}", "hydra.run.dir=named"
    )
    assert (read_summary("run")["cost"], read_summary("named")["cost_left"]) == (1, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "high", "target", "wrapper"),
    [(5, np.inf, 20, None), (-np.inf, -100, -250, None), (50, 80, 70, wrappers.ClipAction)],
)
def test_actions_are_scaled_into_open_or_hidden_bounds(low, high, target, wrapper):
    def make_env():
        action_space = spaces.Box(low, high, (1,), np.float64)
        env = FunctionEnv(lambda _, action: (-abs(action - target), {"cost": 0}), action_space=action_space)
        return wrapper(env) if wrapper else env

    cpid.train(make_env, overrides=QUICK_LEARNING, folder="run")
    assert cpid.load_policy("run", sample=False)([0.0]) == pytest.approx([target], rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("is_nested", [False, True])
def test_float_observations_survive_integer_dtype(is_nested):
    def draw_observation(env, seed):
        env.target = env.np_random.uniform(-0.9, 0.9, 1)
        env.observation = {"x": env.target} if is_nested else env.target

    def make_env():
        box = spaces.Box(-1, 1, (1,), np.int32)
        space = spaces.Dict(x=box) if is_nested else box
        return FunctionEnv(lambda env, action: (-abs(action - env.target[0]), {"cost": 0}), draw_observation, space)

    policy = cpid.train(make_env, overrides=QUICK_LEARNING).policy
    for target in np.array([[-0.6], [0.6]]):
        assert policy({"x": target} if is_nested else target) == pytest.approx(target, abs=0.2)


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize("level", ["env", "sub-env", "vector env"])
def test_running_normalizer_is_rejected(name, level):
    def make_wrapped():
        return wrappers.RecordEpisodeStatistics(getattr(wrappers, name)(FunctionEnv(step_constant)))

    make_env = {
        "env": make_wrapped,
        "sub-env": lambda: SyncVectorEnv([make_wrapped]),
        "vector env": lambda: getattr(wrappers.vector, name)(SyncVectorEnv([lambda: FunctionEnv(step_constant)])),
    }[level]
    with pytest.raises(ValueError, match=f"{name}.*cpid normalizes"):
        cpid.train(make_env, overrides=TINY_RUN)


def test_frozen_normalizer_is_accepted():
    def make_env():
        env = wrappers.NormalizeObservation(FunctionEnv(step_constant))
        env.update_running_mean = False
        return env

    assert cpid.train(make_env, overrides=TINY_RUN).summary["status"] == "finished"


@pytest.mark.parametrize(
    "draw_cost",
    [
        lambda env, seed: np.random.default_rng(seed).random(),
        lambda env, seed: np.random.RandomState(seed).rand(),
        lambda env, seed: random.Random(seed).random(),
        lambda env, seed: abs(env.observation_space.sample()[0]),
    ],
)
@pytest.mark.parametrize("is_vector", [False, True])
def test_env_that_reseeds_in_reset_is_reproducible(draw_cost, is_vector):
    def make_env():
        space = spaces.Box(-1, 1, (1,), np.float64, seed=0 if is_vector else None)
        return FunctionEnv(
            lambda env, _: (0, {"cost": env.cost}), lambda env, seed: setattr(env, "cost", draw_cost(env, seed)), space
        )

    make = (lambda: SyncVectorEnv([make_env] * 2)) if is_vector else make_env
    first, second = (cpid.train(make, overrides=TINY_RUN) for _ in range(2))
    assert first.metrics["cost"].equals(second.metrics["cost"]) and first.metrics["cost"].nunique() == 3
    assert first.summary["cost"] == second.summary["cost"]


def test_conventional_env_is_seeded_only_once():
    seeds = []
    cpid.train(lambda: FunctionEnv(step_constant, lambda _, seed: seeds.append(seed)), overrides=TINY_RUN)
    assert len(seeds) > 50 and len(set(seeds) - {None}) == 12  # Four each in training, validation and the test.


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("RewardVector", "reward of shape (2,)"),
        ("OpaqueSpace", "cannot be flattened"),
        ("SeedOnly", "takes no options"),
        ("FourValues", "returned 4 values"),
        ("VecEnv", "Stable-Baselines3"),
    ],
)
def test_unsupported_interface_is_explained(name, expected):
    message = run_expecting_error(*get_overrides(name))
    assert expected in message and "shimmy" not in message


def test_vec_env_from_function_is_explained():
    with pytest.raises(ValueError, match="Stable-Baselines3 VecEnv"):
        cpid.train(DummyVecEnv, overrides=TINY_RUN)


def test_training_envs_are_closed_before_evaluation():
    open_envs, counts = set(), []

    class TrackedEnv(FunctionEnv):
        def __init__(self):
            super().__init__(step_constant)
            open_envs.add(self)
            counts.append(len(open_envs))

        def close(self):
            open_envs.discard(self)

    gymnasium.register("Tracked-v0", TrackedEnv)
    run_expecting_success(*get_overrides("Tracked"))
    assert max(counts) == 4
