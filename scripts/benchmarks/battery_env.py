"""An env whose step takes a few microseconds, so that training on it measures the library: `battery_env:Battery-v0`."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box

CAPACITY, MEAN_LOAD = 30.0, 5.0


class BatteryEnv(gymnasium.Env):
    """The action buys charge at a random price. The reward is minus the bill, and the cost is the unserved load."""

    observation_space, action_space = Box(0, np.inf, (2,), np.float64), Box(0, 3 * MEAN_LOAD, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.charge, self.price = CAPACITY / 2, 1.0
        return np.array([self.charge, self.price]), {}

    def step(self, action):
        purchase = action[0]
        bill, balance = self.price * purchase, self.charge + purchase - self.np_random.exponential(MEAN_LOAD)
        self.charge, self.price = min(max(balance, 0.0), CAPACITY), 0.5 + self.np_random.random()
        return np.array([self.charge, self.price]), -bill, False, False, {"cost": max(-balance, 0.0)}


gymnasium.register("Battery-v0", BatteryEnv, max_episode_steps=48)
