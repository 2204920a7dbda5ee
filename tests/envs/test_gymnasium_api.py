"""Seeding and specs, as Gymnasium defines them."""

import copy

import gymnasium
import numpy as np
import pytest

from cpid import envs
from cpid.core.errors import UserError

ENV_ID = "cpid/SafetyPointGoal1-v0"


def test_none_in_seed_list_continues_the_random_stream():
    actual, expected = (gymnasium.make_vec(ENV_ID, 3, mode) for mode in ("vector_entry_point", "sync"))
    for seed in (7, [1, None, 3], [None, None, None], [None, 0, None]):
        np.testing.assert_array_equal(actual.reset(seed=seed)[0], expected.reset(seed=seed)[0])


def test_none_in_first_seed_list_draws_a_random_seed():
    first, second = (envs.make_vec("SafetyPointGoal1", 3).reset(seed=[1, None, 3])[0] for _ in range(2))
    assert (first == second).all(axis=1).tolist() == [True, False, True]


@pytest.mark.parametrize("seed", [-1, 1.5, [1, 2], [1, -2, 3], [1, 2.5, 3], "abc"])
def test_invalid_seed_is_rejected(seed):
    with pytest.raises(UserError, match="non-negative integer"):
        envs.make_vec("SafetyPointGoal1", 3).reset(seed=seed)


@pytest.mark.parametrize("seed", [5, np.int64(5), [5, None]])
def test_reset_seeds_np_random(seed):
    vector_env = envs.make_vec("SafetyPointGoal1", 2)
    vector_env.reset(seed=seed)
    vector_env.reset()
    assert vector_env.np_random_seed == copy.deepcopy(vector_env).np_random_seed == 5
    assert vector_env.np_random.random() == np.random.default_rng(5).random()


@pytest.mark.parametrize("rebuild", [gymnasium.make, gymnasium.make_vec])
@pytest.mark.parametrize("time_limit", [7, 1100])
@pytest.mark.parametrize(
    ("make_env", "num_envs"),
    [
        (lambda **options: gymnasium.make(ENV_ID, **options), 1),
        (lambda **options: gymnasium.make_vec(ENV_ID, 2, **options), 2),
        (lambda **options: envs.make("SafetyPointGoal1", **options), 1),
        (lambda **options: envs.make_vec("SafetyPointGoal1", 2, autoreset_mode="Disabled", **options), 2),
    ],
)
def test_spec_rebuilds_env_with_its_overrides_and_time_limit(make_env, num_envs, time_limit, rebuild):
    original = make_env(hazards=3, max_episode_steps=time_limit)
    rebuilt = rebuild(gymnasium.envs.registration.EnvSpec.from_json(original.spec.to_json()))
    assert original.spec.max_episode_steps == rebuilt.spec.max_episode_steps == time_limit
    actual, expected = (env.reset(seed=0)[0] for env in (rebuilt, original))
    assert actual.shape == ((60,) if rebuild is gymnasium.make else (num_envs, 60))
    np.testing.assert_array_equal(np.atleast_2d(actual)[0], np.atleast_2d(expected)[0])
    truncations = [np.any(rebuilt.step(np.zeros(rebuilt.action_space.shape))[3]) for _ in range(time_limit)]
    assert truncations.index(True) == time_limit - 1
