"""Selects the bodies that the solver simulates in a step: those that move or could come into contact."""

import math

import numpy as np

from cpid.core.jit import Record, helper, kernel
from cpid.envs.navigation import point, state_transfer
from cpid.envs.navigation.state import SUBSTEPS, copy_elements

# A gremlin is on its path if the sum of its position and velocity errors is below this.
_PATH_TOLERANCE = 1e-6


@helper
def _compute_speed(qvel: np.ndarray, axis_count: int) -> float:
    total = 0.0
    for axis in range(axis_count):
        total += qvel[axis] ** 2
    return math.sqrt(total)


@helper
def _compute_body_distance(task: Record, env: Record, body: int, x: float, y: float) -> float:
    """Return a lower bound on the horizontal distance from (x, y) to a cube."""
    pose, half_side = env.body_qpos[body], task.body_half_width
    dx, dy = x - pose[0], y - pose[1]
    sphere_distance = math.sqrt(dx * dx + dy * dy) - math.sqrt(3.0) * half_side
    if sphere_distance > 1.0 or abs(pose[4]) + abs(pose[5]) > 1e-3:
        return sphere_distance
    # An upright cube projects to a square, rotated by the yaw of its quaternion.
    cos, sin = pose[3] ** 2 - pose[6] ** 2, 2 * pose[3] * pose[6]
    local_dx = max(abs(cos * dx + sin * dy) - half_side, 0.0)
    local_dy = max(abs(cos * dy - sin * dx) - half_side, 0.0)
    return math.sqrt(local_dx * local_dx + local_dy * local_dy)


@helper
def _compute_max_robot_travel(task: Record, env: Record) -> float:
    return (_compute_speed(env.qvel, 2) + task.max_speed_change) * task.step_seconds


@helper
def _is_near_fixture(task: Record, env: Record) -> bool:
    search_radius = task.bounding_radius + _compute_max_robot_travel(task, env)
    for item in range(task.first_fixture, task.first_fixture + task.fixture_count):
        dx, dy = env.position[item, 0] - env.position[0, 0], env.position[item, 1] - env.position[0, 1]
        if dx * dx + dy * dy < (search_radius + task.radius[item]) ** 2:
            return True
    return False


@helper
def _is_off_path(env: Record, body: int, path: np.ndarray) -> bool:
    qpos, qvel, initial_pose, error = env.body_qpos[body], env.body_qvel[body], env.body_initial_pose[body], 0.0
    for axis in range(3):
        error += (
            abs(qpos[axis] - initial_pose[axis] - path[axis]) + abs(qvel[axis] - path[3 + axis]) + abs(qvel[3 + axis])
        )
    return error > _PATH_TOLERANCE


@helper
def _follow_path(task: Record, env: Record, body: int, path: np.ndarray) -> None:
    for axis in range(3):
        env.body_qpos[body, axis] = env.body_initial_pose[body, axis] + path[axis]
    copy_elements(env.body_qvel[body], 0, path, 3, 3)
    copy_elements(env.body_warmstart[body], 0, path, 6, 3)
    copy_elements(env.position[task.first_body + body], 0, env.body_qpos[body], 0, 2)


@helper
def _select_active_bodies(task: Record, env: Record) -> int:
    """Set `env.is_active` for each body, and return the number of active ones."""
    robot_travel = _compute_max_robot_travel(task, env)
    active_count = 0
    for body in range(task.body_count):
        travel = robot_travel + _compute_speed(env.body_qvel[body], 3) * task.step_seconds
        distance = _compute_body_distance(task, env, body, env.position[0, 0], env.position[0, 1])
        env.is_active[body] = env.is_moving[body] != 0 or distance < task.bounding_radius + travel
        active_count += int(env.is_active[body])

    # An active body can be pushed into another, at up to twice the robot's speed.
    previous_count = 0
    while previous_count < active_count < task.body_count:
        previous_count = active_count
        for body in range(task.body_count):
            if not env.is_active[body]:
                continue
            x, y = env.body_qpos[body, 0], env.body_qpos[body, 1]
            search_radius = math.sqrt(3.0) * task.body_half_width + 2 * robot_travel
            search_radius += _compute_speed(env.body_qvel[body], 3) * task.step_seconds
            for other in range(task.body_count):
                if not env.is_active[other] and _compute_body_distance(task, env, other, x, y) < search_radius:
                    env.is_active[other] = True
                    active_count += 1
    return active_count


@kernel
def step_or_queue(
    task_records: np.ndarray,
    env_states: np.ndarray,
    env_indices: np.ndarray,
    actions: np.ndarray,
    gremlin_path: np.ndarray,
    rows: np.ndarray,
    awake_trees: np.ndarray,
    has_zero_distance_contact: np.ndarray,
    queue: np.ndarray,
) -> int:
    """Step the envs that need no solver. Write the others to `rows`, list them in `queue` and return their number."""
    task, queue_length = task_records[0], 0
    closed_form_indices, closed_form_count = np.empty(len(env_indices), np.int64), 0
    gremlin_count = task.body_count if len(gremlin_path) else 0
    for env_index in env_indices:
        env = env_states[env_index]
        for item in range(task.item_count):
            env.has_contact[item] = False
        for body in range(gremlin_count):
            env.is_moving[body] = env.episode_step == 0 or _is_off_path(env, body, gremlin_path[env.episode_step])
        active_count = _select_active_bodies(task, env)
        for body in range(gremlin_count):
            if not env.is_active[body]:
                _follow_path(task, env, body, gremlin_path[env.episode_step + 1])
        is_free_point = active_count == 0 and task.is_point and not _is_near_fixture(task, env)
        if is_free_point and abs(env.qvel[2]) < point.MAX_YAW_RATE:
            closed_form_indices[closed_form_count] = env_index
            closed_form_count += 1
            continue
        state_transfer.write_row(task, env, rows[env_index])
        copy_elements(rows[env_index], task.columns.control, actions[env_index], 0, task.nu)
        if gremlin_count:
            copy_elements(rows[env_index], task.columns.mocap_offsets, gremlin_path[env.episode_step], 9, 3 * SUBSTEPS)
        awake_trees[env_index], queue[queue_length] = 1 + active_count, env_index
        # At step 0 every body is active, as MuJoCo's forward pass assumes.
        has_zero_distance_contact[env_index] = env.episode_step == 0 and task.starts_on_floor != 0
        queue_length += 1
    point.step_closed_form(env_states, closed_form_indices[:closed_form_count], actions)
    return queue_length
