"""The rollout as an update rule sees it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpid.safe_rl.rollout import Rollout


class Trajectories(NamedTuple):
    """Tensors of (time, env, ...), which are copies. Objective 0 is the reward, and the rest are costs."""

    observations: Tensor
    """Normalized, as the policy takes them."""
    next_observations: Tensor
    """At an episode's end this is its final observation, and not the next episode's first."""
    actions: Tensor
    rewards: Tensor
    costs: Tensor
    """With the constraint as the last axis. Under a tail limit they are the surrogate costs."""
    accumulated_costs: Tensor
    """The env's costs over the episode, up to and including the step."""
    values: Tensor
    """The critics' predictions, with the objective as the last axis."""
    returns: Tensor
    """The critics' targets, which are the values plus the unscaled advantages."""
    terminated: Tensor
    episode_boundary: Tensor
    """The next step belongs to another episode, after a termination, a time limit or an early reset."""
    is_valid: Tensor
    """False for a step that a vector env spent on a reset."""


def create_trajectories(
    rollout: Rollout, values: np.ndarray, advantages: np.ndarray, device: torch.device
) -> Trajectories:
    next_inputs = rollout.inputs[1:].copy()
    next_inputs[rollout.episode_boundary] = rollout.final_inputs
    arrays = (
        *(rollout.inputs[:-1], next_inputs, rollout.actions),
        *(rollout.rewards_and_costs[..., 0], rollout.rewards_and_costs[..., 1:], rollout.accumulated_costs),
        *(values, values + advantages, rollout.terminated, rollout.episode_boundary, rollout.is_valid),
    )
    return Trajectories(
        *(torch.tensor(array, dtype=torch.float32 if array.dtype == float else None, device=device) for array in arrays)
    )
