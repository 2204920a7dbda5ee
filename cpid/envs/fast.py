"""Base class of the fast engine's navigation and velocity envs: threading, pickling and rendering."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode

from cpid.envs.batched import BatchedEnv
from cpid.envs.catalog import NavigationTask, VelocityTask
lazy from cpid.envs.drawing import draw_scene
lazy from cpid.envs.scene import build_scene

_PICKLED_ATTRIBUTES = (
    *("observations", "rewards", "costs", "terminated", "truncated", "divergence_count", "_is_seeded"),
    *("action_space", "single_action_space", "_np_random", "_np_random_seed", "spec", "render_mode", "metadata"),
    *("info_keys", "info_columns"),
)


class FastEnv(BatchedEnv):
    """A subclass is constructed from (task, num_envs, threads, autoreset_mode), and implements `_step_chunk`."""

    min_chunk_size = 8
    """The fewest envs per thread. Waking a thread takes about as long as stepping this many."""

    def __init__(
        self,
        task: NavigationTask | VelocityTask,
        num_envs: int,
        threads: int,
        autoreset_mode: AutoresetMode | str,
        spaces: tuple[Box, Box],
        step_seconds: float,
    ) -> None:
        super().__init__(num_envs, *spaces, task.cost_names, task.max_episode_steps, autoreset_mode)
        self.metadata |= {"render_modes": ["rgb_array"], "render_fps": round(1 / step_seconds)}
        self.threads, self.step_seconds = threads, step_seconds
        self._constructor_arguments = task, num_envs, threads, autoreset_mode
        self._executor = ThreadPoolExecutor(max(threads - 1, 1))

    def _step_chunk(self, env_indices: np.ndarray, actions: np.ndarray) -> int:
        """Step the envs in `env_indices`, modifying no others, and return how many diverged."""
        raise NotImplementedError

    def _truncate_diverged(self, env_indices: np.ndarray, diverged_indices: np.ndarray) -> np.ndarray:
        """Truncate the episodes of `diverged_indices` at their last valid observation, and return the other
        `env_indices`.
        """
        self.rewards[diverged_indices] = self.costs[diverged_indices] = 0.0
        self.truncated[diverged_indices] = True
        return np.setdiff1d(env_indices, diverged_indices)

    def _step_envs(self, env_indices: np.ndarray, actions: np.ndarray) -> None:
        chunk_count = min(self.threads, len(env_indices) // self.min_chunk_size)
        if chunk_count <= 1:
            self.divergence_count += self._step_chunk(env_indices, actions)
            return
        first_chunk, *other_chunks = np.array_split(env_indices, chunk_count)
        futures = [self._executor.submit(self._step_chunk, chunk, actions) for chunk in other_chunks]
        self.divergence_count += self._step_chunk(first_chunk, actions) + sum(future.result() for future in futures)

    def render(self) -> tuple[np.ndarray, ...] | None:
        """Return an RGB array shaped (400, 400, 3) for each env, or None unless `render_mode="rgb_array"`."""
        if self.render_mode is None:
            return None
        scenes = [build_scene(self, env_index) for env_index in range(self.num_envs)]
        return tuple(
            np.array(draw_scene(scene, [(scene.robot_position, cost > 0)], ""))
            for scene, cost in zip(scenes, self.costs[:, 0], strict=True)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # The simulator holds raw addresses, so a copy is constructed anew and then loads the state.
        return (
            type(self),
            self._constructor_arguments,
            (self.state_dict(), {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}),
        )

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self.load_state_dict(state[0])
        for name, value in state[1].items():
            setattr(self, name, value.copy() if isinstance(value, np.ndarray) else value)

    def close_extras(self, **kwargs: Any) -> None:
        self._executor.shutdown()
