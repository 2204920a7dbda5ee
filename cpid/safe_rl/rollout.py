"""One iteration's experience."""

from typing import Any, NamedTuple

import numpy as np


class Rollout(NamedTuple):
    """Arrays of (time, env, ...). The field names are keys of the checkpoint, so a rename needs a migration."""

    observations: np.ndarray
    """As the env gave them, with one more time step than the other arrays."""
    inputs: np.ndarray
    """What the networks received, with as many time steps as `observations`."""
    actions: np.ndarray
    """Before scaling to the env's bounds."""
    log_probs: np.ndarray
    """Of the actions under the policy that took them, flattened to (time × env,)."""
    rewards_and_costs: np.ndarray
    """The reward, then each cost, on the last axis."""
    accumulated_costs: np.ndarray
    """Each cost's sum over the episode, up to and including the sample, on the last axis."""
    episode_steps: np.ndarray
    """The env steps that preceded each sample in its episode."""
    terminated: np.ndarray
    done: np.ndarray
    """The env terminated or truncated the episode."""
    episode_boundary: np.ndarray
    """The episode is done, or was reset early to stagger the envs."""
    final_inputs: np.ndarray
    """The input that follows each `episode_boundary`, as (boundary, input)."""
    is_autoreset_step: np.ndarray | None
    """Steps that a user's vector env spent on a reset, if there are any."""
    action_repeat: int
    """Each action lasted this many env steps, or until its episode ended."""
    skipped_steps: int
    """The repeats that were not taken because their episode had ended."""
    final_observations: np.ndarray
    """As the env gave them, for each of `final_inputs`."""
    initial_states: np.ndarray
    """The recurrent network's states before the first step, as (env, state)."""
    info_values: np.ndarray
    """The value of each of `env.info_keys`, on the last axis."""

    @property
    def step_count(self) -> int:
        """In env steps."""
        return self.episode_steps.size * self.action_repeat - self.skipped_steps

    def get_terminal_mask(self, discount: float) -> np.ndarray:
        """Return where the next value is 0. Past a time limit it is bootstrapped, which needs a discount below 1."""
        return self.terminated if discount < 1 else self.done

    @property
    def is_valid(self) -> np.ndarray:
        """Marks the samples to learn from."""
        return np.ones_like(self.done) if self.is_autoreset_step is None else ~self.is_autoreset_step

    @property
    def valid_indices(self) -> Any:
        """Indexes the samples to learn from, once time and env are flattened."""
        return slice(None) if self.is_autoreset_step is None else np.flatnonzero(~self.is_autoreset_step)
