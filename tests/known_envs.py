"""Small envs whose returns and costs are known, each registered as `known_envs:NAME-v0`."""

import os
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class ScriptedEnv(gymnasium.Env):
    """`step_function(self, action)` gives a step's reward, its cost and whether it ends the episode."""

    observation_space = action_space = Box(-1.0, 1.0, (1,), np.float64)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, step_function, render_mode=None, **options):
        self.step_function, self.render_mode, self.options = step_function, render_mode, options

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return np.zeros(1), {}

    def step(self, action):
        self.episode_step += 1
        reward, cost, terminated = self.step_function(self, float(action[0]))
        return np.array([min(self.episode_step / 300, 1)]), reward, terminated, False, {"cost": cost}

    def render(self):
        return np.full((30, 50, 3), self.episode_step, np.uint8)

    def close(self):
        if "close_marker" in self.options:
            Path(f"{self.options['close_marker']}_{os.getpid()}").touch()


def step_linear(env, action):
    """Ten steps. At a limit of 6 the best action is 0.2, which returns 2."""
    return action, (action + 1) / 2, env.episode_step == 10


def step_long_linear(env, action):
    """An episode costs from 0 to 60."""
    return action, (action + 1) / 10, env.episode_step == 300


def step_rare_cost(env, action):
    return action, float(env.np_random.random() < env.options.get("probability", 0.01)), True


def step_global_rng(env, action):
    import torch

    return np.random.random() + random.random(), torch.rand(()), env.episode_step == 10  # noqa: NPY002


def step_bonus(env, action):
    return env.options["bonuses"].get(env.episode_step, 0), min(10.0, env.options["cap"] or 1.0), env.episode_step == 10


def step_system_exit(env, action):
    if env.episode_step == env.options["at"]:
        sys.exit(3)
    return step_linear(env, action)


def step_random_charge(env, action):
    """Ten steps. A positive action pays 1, and costs 2 with probability ½."""
    return float(action > 0), 2.0 * (action > 0 and env.np_random.random() < 0.5), env.episode_step == 10


def make_linear_env():
    return ScriptedEnv(step_linear)


class OldGymEnv(gymnasium.Env):
    observation_space = action_space = ScriptedEnv.action_space

    def reset(self):
        return np.zeros(1)

    def step(self, action):
        return np.zeros(1), 0.0, True, {}


for _function in (
    step_linear,
    step_long_linear,
    step_rare_cost,
    step_global_rng,
    step_bonus,
    step_system_exit,
    step_random_charge,
):
    gymnasium.register(
        f"{_function.__name__.removeprefix('step_')}-v0", ScriptedEnv, kwargs={"step_function": _function}
    )
gymnasium.register("OldGymEnv-v0", OldGymEnv)
