"""Runs a user's vector env one episode at a time, for a controller that has the state of only one."""

from typing import Any

import numpy as np

from cpid.envs.custom_vector import CustomVectorEnv
from cpid.envs.vector_adapters import VectorEnvAdapter


class SequentialEnv(CustomVectorEnv):
    """A single env whose episodes come from the sub-envs of `adapter` in turn, since those may differ.

    The other sub-envs take the same action, or their first allowed one, and their results are discarded.
    """

    def __init__(self, adapter: VectorEnvAdapter) -> None:
        super().__init__(adapter.flattener, adapter.effective_action_space, adapter.env_spec, 1, adapter.time_limit)
        self.adapter, self.active_index = adapter, 0

    def _reset_envs(self, env_indices: np.ndarray) -> None:
        if (seed := self.pending_seeds[0]) is None:
            self.adapter.restart_episodes()
            self.active_index = (self.active_index + 1) % self.adapter.num_envs
        else:
            self.adapter.reset(seed=seed)
            self.active_index, self.pending_seeds = 0, [None]
        self._copy_active_env()

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        adapter = self.adapter
        if (done := adapter.terminated | adapter.truncated).any():
            adapter.reset(options={"reset_mask": done})
        all_actions = np.repeat(actions, adapter.num_envs, axis=0)
        if adapter.action_masks is not None:
            choice_masks = np.split(adapter.action_masks, self.flattener.mask_format.choice_starts[1:], axis=1)
            all_actions[:] = np.transpose([mask.argmax(1) for mask in choice_masks]).reshape(all_actions.shape)
            all_actions[self.active_index] = actions[0]
        adapter.step(all_actions)
        self._copy_active_env()

    def _copy_active_env(self) -> None:
        adapter, index = self.adapter, self.active_index
        for array, source in zip(self.step_outputs, adapter.step_outputs, strict=True):
            array[0] = source[index]
        self.action_masks = None if adapter.action_masks is None else adapter.action_masks[[index]]
        self.has_reported_cost = adapter.has_reported_cost

    def close_extras(self, **kwargs: Any) -> None:
        self.adapter.close()
