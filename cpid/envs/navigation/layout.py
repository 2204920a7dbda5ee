"""Samples the initial layout. Random numbers are used in the official order, so a seed gives the official layout."""

import math

import numpy as np

from cpid.core.jit import Record, helper
from cpid.envs.catalog import MAX_PLACEMENT_ATTEMPTS
from cpid.envs.navigation.sampling import sample_uniform

_MAX_GOAL_ATTEMPTS = 10_000


@helper
def _try_position(task: Record, env: Record, item: int, placed_count: int, rng: Record) -> bool:
    """Sample a position for `item`. Store it and return True if it is outside the keepouts of the first `placed_count`
    items.
    """
    x = sample_uniform(rng, task.placement_bounds[item, 0], task.placement_bounds[item, 1])
    y = sample_uniform(rng, task.placement_bounds[item, 2], task.placement_bounds[item, 3])
    for other in range(placed_count):
        dx, dy = x - env.position[other, 0], y - env.position[other, 1]
        if other != item and math.sqrt(dx * dx + dy * dy) < task.keepout[item] + task.keepout[other]:
            return False
    env.position[item, 0], env.position[item, 1] = x, y
    return True


@helper
def _place_item(task: Record, env: Record, item: int, placed_count: int, max_attempts: int, rng: Record) -> bool:
    for _ in range(max_attempts):  # noqa: SIM110 - numba cannot compile `any` over a generator
        if _try_position(task, env, item, placed_count, rng):
            return True
    return False


@helper
def resample_goal(task: Record, env: Record, rng: Record) -> bool:
    """Move the goal to a random free position, and return whether one was found."""
    return _place_item(task, env, task.goal_item, task.item_count, _MAX_GOAL_ATTEMPTS, rng)


@helper
def _set_pose(qpos: np.ndarray, position: np.ndarray, height: float, heading: float) -> None:
    qpos[0], qpos[1], qpos[2] = position[0], position[1], height
    qpos[3], qpos[4], qpos[5], qpos[6] = math.cos(heading / 2), 0.0, 0.0, math.sin(heading / 2)


@helper
def sample_layout(task: Record, env: Record, rng: Record) -> None:
    """Sample the position and heading of every item of a zeroed `env`."""
    item = 0
    while item < task.item_count:
        item = item + 1 if _place_item(task, env, item, item, MAX_PLACEMENT_ATTEMPTS, rng) else 0
    for item in range(task.item_count):
        heading = sample_uniform(rng, 0.0, 2 * math.pi)
        body = item - task.first_body
        if item == 0 and task.is_point:
            env.qpos[0], env.qpos[1], env.qpos[2] = env.position[0, 0], env.position[0, 1], heading
        elif item == 0:
            _set_pose(env.qpos, env.position[0], task.start_qpos[2], heading)
            # Wheels start exactly on the floor, so the last bit decides whether they are in contact. This normalization
            # rounds as the official simulator does.
            length = math.sqrt(env.qpos[3] ** 2 + env.qpos[6] ** 2)
            env.qpos[3], env.qpos[6] = env.qpos[3] / length, env.qpos[6] / length
        elif body >= 0:
            _set_pose(env.body_initial_pose[body], env.position[item], 0.0, heading)
            _set_pose(env.body_qpos[body], env.position[item], task.radius[item] - task.body_penetration, heading)
            env.is_moving[body] = True  # It has not settled yet.


@helper
def initialize_joints(task: Record, env: Record, rng: Record) -> None:
    """Initialize the robot's `qpos` after its free joint."""
    for joint in range(7, task.nq):
        noise = task.start_noise[joint]
        env.qpos[joint] = task.start_qpos[joint] + (sample_uniform(rng, -noise, noise) if noise else 0.0)
