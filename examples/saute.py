"""Sauté RL (Sootla et al. 2022) keeps each episode's cost within a budget d, with an unconstrained algorithm.

The policy observes the remaining budget, z ← z − c / d from z = 1, and a step that ends with z < 0 gets `unsafe_reward`
in place of its reward. cpid's limits are on undiscounted costs, so the paper's safety discount is 1.

cpid-run algo=ppo env=Gym env.id=examples.saute:Saute-v0 env.kwargs.env_id=cpid/SafetyPointGoal1-v0 \
    env.kwargs.budget=25 cost_limit=25 'env.info_keys=[true_reward]'
"""

import gymnasium
import numpy as np
from gymnasium import spaces


class Saute(gymnasium.Wrapper):
    """`unsafe_reward` must be low enough that no later reward makes up for exceeding the budget."""

    def __init__(self, env, budget, unsafe_reward=-1.0):
        if budget <= 0:
            raise ValueError(f"budget must be positive, got {budget}")
        super().__init__(env)
        self.budget, self.unsafe_reward = budget, unsafe_reward
        self.observation_space = spaces.Tuple([env.observation_space, spaces.Box(-1.0, np.inf, (1,), np.float64)])

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed, options=options)
        self.accumulated_cost = 0.0
        return self._append_budget(observation), info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.accumulated_cost += info["cost"]
        shaped_reward = reward if self.accumulated_cost <= self.budget else self.unsafe_reward
        return self._append_budget(observation), shaped_reward, terminated, truncated, info | {"true_reward": reward}

    def _append_budget(self, observation):
        # Early episodes overspend many times over, which would dominate the scale of the normalized input.
        return observation, np.array([max(1 - self.accumulated_cost / self.budget, -1.0)])


def make_saute_env(env_id, budget, unsafe_reward=-1.0, **kwargs):
    return Saute(gymnasium.make(env_id, **kwargs), budget, unsafe_reward)


gymnasium.register("Saute-v0", make_saute_env)
