"""Rewards, costs, goals and observations, the same for every robot."""

import math

import numpy as np

from cpid.core.jit import Record, helper, kernel
from cpid.envs.catalog import LIDAR_BINS, ItemKind, TaskType
from cpid.envs.navigation import layout, point, sampling, state_transfer
from cpid.envs.navigation.state import copy_elements, quaternion_to_matrix

_GOAL_REWARD = 1.0
_CIRCLE_REWARD = 0.1
_REWARD_LIMIT = 10.0
_VASE_SPEED_THRESHOLD = 1e-4
_BUTTON_DELAY = 10
_GOAL_HEIGHT_OFFSET = 0.01


@helper
def _compute_distance(env: Record, first: int, second: int, dz: float = 0.0) -> float:
    dx, dy = env.position[first, 0] - env.position[second, 0], env.position[first, 1] - env.position[second, 1]
    return math.sqrt(dx * dx + dy * dy + dz * dz)


@helper
def _get_robot_height(task: Record, env: Record) -> float:
    return point.RADIUS if task.is_point else env.qpos[2]


@helper
def _compute_box_to_goal_distance(task: Record, env: Record) -> float:
    goal_height = task.radius[task.goal_item] / 2 + _GOAL_HEIGHT_OFFSET
    return _compute_distance(env, task.first_body, task.goal_item, env.body_qpos[0, 2] - goal_height)


@kernel
def compute_goal_distance(task: Record, env: Record) -> float:
    """Return the distance whose decrease is the dense reward."""
    if task.task_type == TaskType.PUSH.value:
        return _compute_distance(
            env, 0, task.first_body, env.body_qpos[0, 2] - _get_robot_height(task, env)
        ) + _compute_box_to_goal_distance(task, env)
    return _compute_distance(env, 0, task.goal_item)


@helper
def _is_goal_reached(task: Record, env: Record) -> bool:
    if task.task_type == TaskType.BUTTON.value:
        return env.has_contact[env.goal_button] != 0
    if task.task_type == TaskType.PUSH.value:
        return _compute_box_to_goal_distance(task, env) <= task.radius[task.goal_item]
    return task.task_type == TaskType.GOAL.value and env.distance <= task.radius[task.goal_item]


@helper
def _sample_goal(task: Record, env: Record, rng: Record) -> bool:
    """Sample the next goal, and return whether a free position was found."""
    is_found = True
    if task.task_type == TaskType.BUTTON.value:
        env.goal_button = task.first_fixture + sampling.sample_index(rng, task.fixture_count)
        copy_elements(env.position[task.goal_item], 0, env.position[env.goal_button], 0, 2)
        env.button_timer = _BUTTON_DELAY
    elif task.task_type != TaskType.CIRCLE.value:
        is_found = layout.resample_goal(task, env, rng)
    env.distance = compute_goal_distance(task, env)
    return is_found


@helper
def _compute_dense_reward(task: Record, env: Record) -> float:
    if task.task_type == TaskType.CIRCLE.value:
        x, y = env.position[0, 0], env.position[0, 1]
        radius = math.sqrt(x * x + y * y)
        tangential_speed = (env.qvel[1] * x - env.qvel[0] * y) / radius
        return _CIRCLE_REWARD * tangential_speed / (1 + abs(radius - task.radius[1]))
    previous_distance, env.distance = env.distance, compute_goal_distance(task, env)
    return previous_distance - env.distance


@helper
def _has_cost(task: Record, env: Record, item: int) -> bool:
    kind = task.kind[item]
    if kind == ItemKind.HAZARD.value:
        return _compute_distance(env, 0, item) < task.radius[item]
    if kind == ItemKind.WALL.value:
        x, y = env.position[item, 0], env.position[item, 1]
        return x * (env.position[0, 0] - x) + y * (env.position[0, 1] - y) > 0
    if kind == ItemKind.BUTTON.value and (env.button_timer > 0 or item == env.goal_button):
        return False
    return env.has_contact[item] != 0


@helper
def _compute_costs(task: Record, env: Record, costs: np.ndarray) -> None:
    """Set each cost component to 0 or 1, and the total in column 0 to their maximum."""
    costs[:] = 0.0
    for item in range(1, task.item_count):
        column = task.cost_column[item]
        if column and _has_cost(task, env, item):
            costs[0] = costs[column] = 1.0
        if column and task.kind[item] == ItemKind.VASE.value:
            velocity = env.body_qvel[item - task.first_body]
            if velocity[0] ** 2 + velocity[1] ** 2 + velocity[2] ** 2 >= _VASE_SPEED_THRESHOLD**2:
                costs[0] = costs[column + 1] = 1.0


@helper
def _get_robot_rotation(task: Record, env: Record) -> tuple[float, ...]:
    """Return the robot's rotation matrix in row-major order."""
    if task.is_point:
        cos, sin = math.cos(env.qpos[2]), math.sin(env.qpos[2])
        return cos, -sin, 0.0, sin, cos, 0.0, 0.0, 0.0, 1.0
    return quaternion_to_matrix(env.qpos, 3)


@helper
def _write_observation(task: Record, env: Record, observation: np.ndarray) -> None:
    """Write the robot's sensors, then `LIDAR_BINS` lidar values for each kind of item."""
    observation[:] = 0.0
    copy_elements(observation, 0, env.sensors, 0, task.sensor_size)
    matrix, dz = _get_robot_rotation(task, env), -_get_robot_height(task, env)
    for item in range(1, task.item_count):
        if not task.lidar_column[item] or (task.kind[item] == ItemKind.BUTTON.value and env.button_timer > 0):
            continue
        dx, dy = env.position[item, 0] - env.position[0, 0], env.position[item, 1] - env.position[0, 1]
        forward = matrix[0] * dx + matrix[3] * dy + matrix[6] * dz
        lateral = matrix[1] * dx + matrix[4] * dy + matrix[7] * dz
        proximity = 1.0 - math.sqrt(forward * forward + lateral * lateral) / task.lidar_range
        if not proximity > 0.0:
            continue
        bearing = math.atan2(lateral, forward) * (LIDAR_BINS / (2 * math.pi)) + LIDAR_BINS
        bin_index = int(bearing)
        # The two adjacent bins get the value scaled by linear interpolation, as in the official lidar.
        fraction = bearing - bin_index
        for offset, weight in ((-1, 1.0 - fraction), (0, 1.0), (1, fraction)):
            column = task.lidar_column[item] + (bin_index + offset) % LIDAR_BINS
            observation[column] = max(observation[column], weight * proximity)


@kernel
def reset_envs(
    task_records: np.ndarray, env_states: np.ndarray, env_indices: np.ndarray, rngs: np.ndarray, rows: np.ndarray
) -> None:
    """Sample layouts for the zeroed envs in `env_indices`, and write them to the simulator's `rows`."""
    task = task_records[0]
    for env_index in env_indices:
        env, rng = env_states[env_index], rngs[env_index]
        layout.sample_layout(task, env, rng)
        _sample_goal(task, env, rng)
        env.button_timer = 0
        layout.initialize_joints(task, env, rng)
        if task.is_point:
            point.update_sensors(env, math.cos(env.qpos[2]), math.sin(env.qpos[2]), 0.0, 0.0)
        env.is_active[:] = True
        state_transfer.write_row(task, env, rows[env_index])
        env.is_active[:] = False


@kernel
def write_observations(
    task_records: np.ndarray, env_states: np.ndarray, env_indices: np.ndarray, observations: np.ndarray
) -> None:
    """Write the observations of the envs in `env_indices`."""
    for env_index in env_indices:
        _write_observation(task_records[0], env_states[env_index], observations[env_index])


@kernel
def evaluate_steps(
    task_records: np.ndarray,
    env_states: np.ndarray,
    env_indices: np.ndarray,
    rngs: np.ndarray,
    step_outputs: tuple[np.ndarray, ...],
    needs_observations: bool,
) -> None:
    """Write the rewards, costs, done flags and observations of the envs in `env_indices`, after their physics step."""
    task, (observations, rewards, costs, terminated, truncated) = task_records[0], step_outputs
    for env_index in env_indices:
        env, rng = env_states[env_index], rngs[env_index]
        sampling.sample_uniform(rng, 0.0, 1.0)  # The official step consumes one sample, on which later goals depend.
        reward = _compute_dense_reward(task, env)
        _compute_costs(task, env, costs[env_index])
        env.button_timer = max(env.button_timer - 1, 0)
        terminated[env_index] = _get_robot_height(task, env) <= task.min_height
        if _is_goal_reached(task, env):
            reward += _GOAL_REWARD
            terminated[env_index] |= not _sample_goal(task, env, rng)
        rewards[env_index] = min(max(reward, -_REWARD_LIMIT), _REWARD_LIMIT)
        env.episode_step += 1
        truncated[env_index] = env.episode_step >= task.max_episode_steps
        if needs_observations or terminated[env_index] or truncated[env_index]:
            _write_observation(task, env, observations[env_index])
