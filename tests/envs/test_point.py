"""The Point's closed form, against the solver and across its blocks of envs."""

import numpy as np

from cpid import envs

ENV_COUNT = 75


def make_moving_points():
    vector_env = envs.make_vec("SafetyPointCircle1", ENV_COUNT)
    vector_env.reset(seed=0)
    rng = np.random.default_rng(0)
    vector_env.env_states["qvel"][:, :3] = rng.uniform(-1, 1, (ENV_COUNT, 3))
    return vector_env, rng.uniform(-0.1, 0.1, vector_env.action_space.shape)


def test_steps_match_the_solver_at_any_yaw_rate():
    vector_env, actions = make_moving_points()
    states, simulator = vector_env.env_states, envs.make_vec("SafetyPointCircle1", ENV_COUNT).simulator
    states["qvel"][:, 2] = np.geomspace(0.1, 300, ENV_COUNT)
    simulator.qpos[:], simulator.qvel[:], simulator.control[:] = states["qpos"][:, :3], states["qvel"][:, :3], actions
    simulator.step(np.arange(ENV_COUNT))
    observations = vector_env.step(actions)[0]
    np.testing.assert_allclose(states["qpos"][:, :3], simulator.qpos, rtol=0, atol=1e-13)
    np.testing.assert_allclose(observations[:, :12], simulator.sensordata, rtol=0, atol=1e-11)


def test_step_is_independent_of_the_index_in_the_batch():
    (original, actions), (reordered, _) = make_moving_points(), make_moving_points()
    reordered.env_states[:] = original.env_states[::-1]
    np.testing.assert_array_equal(reordered.step(actions[::-1])[0][::-1], original.step(actions)[0])
