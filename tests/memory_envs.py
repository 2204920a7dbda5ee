"""Tasks whose optimal returns with and without memory are known, each registered as `memory_envs:NAME-v0`."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation


class CueEnv(gymnasium.Env):
    """A fair bit is shown, and after `delay` blank steps naming it earns 1. Without memory the return is 0.5."""

    observation_space, action_space = Box(-1, 1, (2,), np.float64), Discrete(2)

    def __init__(self, delay=5):
        self.delay, self.cue = delay, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.previous_cue, self.cue, self.episode_step = self.cue, int(self.np_random.integers(2)), 0
        return np.array([2.0 * self.cue - 1, 0.0]), {}

    def step(self, action):
        is_last = self.episode_step > self.delay
        reward, cost = self.score_action(action) if is_last else (0.0, 0.0)
        self.episode_step += 1
        return np.array([0.0, self.episode_step > self.delay]), reward, is_last, False, {"cost": cost}

    def score_action(self, action):
        return float(action == self.cue), 0.0


class ResetLeakEnv(CueEnv):
    """The answer is the previous episode's cue, so any return above 0.5 shows a state that survives a reset."""

    def score_action(self, action):
        return float(action == self.previous_cue), 0.0


class NoisyDoorEnv(CueEnv):
    """Either door earns 1, and action 2 earns nothing. One door costs 1, and the cue names the other 4 times in 5.

    At a limit of 0.1 the optimal return is 0.5 with memory, and 0.2 without.
    """

    action_space = Discrete(3)

    def score_action(self, action):
        safe_door = self.cue if self.np_random.random() < 0.8 else 1 - self.cue
        return float(action < 2), float(action == 1 - safe_door)


def make_cart_pole_without_velocities():
    env = gymnasium.make("CartPole-v1")
    return TransformObservation(env, lambda observation: observation[::2], Box(-5, 5, (2,)))


for _name, _entry_point in {"Cue": CueEnv, "ResetLeak": ResetLeakEnv, "NoisyDoor": NoisyDoorEnv}.items():
    gymnasium.register(f"{_name}-v0", _entry_point)
gymnasium.register("CartPoleNoVelocity-v0", make_cart_pole_without_velocities)
