"""The in-process replication of a user's env, against Gymnasium's `SyncVectorEnv` of the same instances."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from cpid.core.errors import UserError
from cpid.envs.custom import CustomEnvSpec
from cpid.envs.vector_adapters import make_custom_vector_env

ENV_COUNT = 3
ACTION_SPACES = [
    spaces.Discrete(3, start=-1),
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(-1, 1, (2,), np.float32),
    spaces.Box(-1, 1, (2, 3), np.float64),
]
NUMBER_TYPES = [float, int, bool, np.float32, np.float16, np.int64, np.bool_, np.atleast_1d]


class RandomTypesEnv(gymnasium.Env):
    """Returns numbers of random types, sometimes omits its cost, and shares one observation buffer among instances."""

    observation_space = spaces.Box(-np.inf, np.inf, (2, 2), np.float32)
    shared_observation = np.zeros((2, 2))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=(2, 2)), {}

    def step(self, action):
        assert type(action) is (int if isinstance(self.action_space, spaces.Discrete) else np.ndarray)
        assert self.action_space.contains(action)
        rng = self.np_random
        self.shared_observation[:] = rng.normal(size=(2, 2)) + np.sum(action)
        reward, cost = (NUMBER_TYPES[rng.integers(len(NUMBER_TYPES))](rng.uniform(0, 3)) for _ in range(2))
        return self.shared_observation, reward, rng.random() < 0.1, False, {"cost": cost} if rng.random() < 0.7 else {}


@pytest.mark.parametrize("action_space", ACTION_SPACES, ids=str)
def test_in_process_env_matches_sync_vector_env(action_space):
    env_spec = CustomEnvSpec("env", function=partial(RandomTypesEnv, action_space), time_limit=7, cost_names=[""])
    env = make_custom_vector_env(env_spec, ENV_COUNT, False, [0])
    reference = SyncVectorEnv(
        [partial(env_spec.make_wrapped_env, [0])] * ENV_COUNT, autoreset_mode=AutoresetMode.DISABLED
    )
    np.testing.assert_array_equal(env.reset(seed=0)[0], reference.reset(seed=0)[0])
    reference.action_space.seed(0)
    for _ in range(60):
        actions = reference.action_space.sample()
        *outputs, info = env.step(actions)
        *expected_outputs, expected_info = reference.step(actions)
        np.testing.assert_equal(outputs, expected_outputs)
        np.testing.assert_array_equal(info["cost"], np.ravel(expected_info.get("costs", np.zeros(ENV_COUNT))))
        if (done := outputs[2] | outputs[3]).any():
            np.testing.assert_array_equal(*(each.reset(options={"reset_mask": done})[0] for each in (env, reference)))


def test_observation_of_wrong_size_is_not_broadcast():
    def make_env():
        env = RandomTypesEnv(ACTION_SPACES[0])
        return gymnasium.wrappers.TransformObservation(env, np.sum, env.observation_space)

    env = make_custom_vector_env(CustomEnvSpec("env", function=make_env), ENV_COUNT, False, [0])
    with pytest.raises(UserError, match="observation of size 1, but its observation_space has size 4"):
        env.reset(seed=0)
