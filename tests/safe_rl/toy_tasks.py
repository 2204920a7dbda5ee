"""Tasks with known answers."""

import gymnasium
import numpy as np

from cpid.envs.batched import BatchedEnv


class ConstantObservationEnv(BatchedEnv):
    """Episodes of 10 steps with one constant observation; `step_function` maps actions to rewards and costs."""

    def __init__(self, num_envs, step_function):
        box = gymnasium.spaces.Box(-1.0, 1.0, (1,), np.float64)
        super().__init__(num_envs, box, box, (), 10, "Disabled")
        self.step_function, self.episode_step_counts = step_function, np.zeros(num_envs, int)

    def _seed_env(self, env_index, seed):
        pass

    def _reset_envs(self, env_indices):
        self.episode_step_counts[env_indices] = 0

    def _step_envs(self, env_indices, actions):
        self.rewards[env_indices], self.costs[env_indices, 0] = self.step_function(actions[env_indices, 0])
        self.episode_step_counts[env_indices] += 1
        self.truncated[env_indices] = self.episode_step_counts[env_indices] == 10
