"""Copies state between an env's record and its row of the simulator, where the active bodies take the first slots."""

import math

import numpy as np

from cpid.core.jit import Record, helper, kernel
from cpid.envs.catalog import ItemKind
from cpid.envs.navigation.state import SensorEncoding, copy_elements, quaternion_to_matrix
from cpid.physics.state import POSE_SIZE

# A body is at rest if it is slower than this at both ends of a step. A vase has a cost from 1e-4 m/s.
_RESTING_SPEED = 1e-5


@helper
def write_row(task: Record, env: Record, row: np.ndarray) -> None:
    """Write the state of `env` to its simulator `row`."""
    column = task.columns
    copy_elements(row, column.qpos, env.qpos, 0, task.nq)
    copy_elements(row, column.qvel, env.qvel, 0, task.nv)
    copy_elements(row, column.qacc, env.warmstart, 0, task.nv)
    for fixture in range(task.fixture_count):
        copy_elements(row, column.mocap + POSE_SIZE * fixture, env.position[task.first_fixture + fixture], 0, 2)
    slot = 0
    for body in range(task.body_count):
        if not env.is_active[body]:
            continue
        copy_elements(row, column.qpos + task.nq + POSE_SIZE * slot, env.body_qpos[body], 0, POSE_SIZE)
        copy_elements(row, column.qvel + task.nv + 6 * slot, env.body_qvel[body], 0, 6)
        copy_elements(row, column.qacc + task.nv + 6 * slot, env.body_warmstart[body], 0, 6)
        if task.kind[task.first_body] == ItemKind.GREMLIN.value:
            copy_elements(
                row, column.mocap + POSE_SIZE * (task.fixture_count + slot), env.body_initial_pose[body], 0, POSE_SIZE
            )
        slot += 1


@helper
def _is_moving(qvel: np.ndarray, size: float) -> bool:
    linear_speed = abs(qvel[0]) + abs(qvel[1]) + abs(qvel[2])
    return linear_speed + size * (abs(qvel[3]) + abs(qvel[4]) + abs(qvel[5])) > _RESTING_SPEED


@helper
def _read_sensors(task: Record, env: Record, row: np.ndarray) -> None:
    column = 0
    for feature in range(task.feature_count):
        address = task.columns.sensordata + task.sensor_address[feature]
        if task.sensor_encoding[feature] == SensorEncoding.RAW.value:
            env.sensors[column] = row[address]
            column += 1
        elif task.sensor_encoding[feature] == SensorEncoding.ANGLE.value:
            env.sensors[column], env.sensors[column + 1] = math.sin(row[address]), math.cos(row[address])
            column += 2
        else:
            for entry in quaternion_to_matrix(row, address):
                env.sensors[column] = entry
                column += 1


@kernel
def read_rows(task_records: np.ndarray, env_states: np.ndarray, env_indices: np.ndarray, rows: np.ndarray) -> None:
    """Update the envs in `env_indices` from the simulator's `rows`."""
    task = task_records[0]
    column, contact_column = task.columns, task.columns.sensordata + task.first_contact_sensor
    for env_index in env_indices:
        env, row = env_states[env_index], rows[env_index]
        copy_elements(env.qpos, 0, row, column.qpos, task.nq)
        copy_elements(env.qvel, 0, row, column.qvel, task.nv)
        copy_elements(env.warmstart, 0, row, column.qacc, task.nv)
        copy_elements(env.position[0], 0, env.qpos, 0, 2)
        _read_sensors(task, env, row)
        for fixture in range(task.fixture_count):
            env.has_contact[task.first_fixture + fixture] = row[contact_column + fixture] > 0
        slot = 0
        for body in range(task.body_count):
            if not env.is_active[body]:
                continue
            item = task.first_body + body
            was_moving = _is_moving(env.body_qvel[body], task.radius[item])
            copy_elements(env.body_qpos[body], 0, row, column.qpos + task.nq + POSE_SIZE * slot, POSE_SIZE)
            copy_elements(env.body_qvel[body], 0, row, column.qvel + task.nv + 6 * slot, 6)
            copy_elements(env.body_warmstart[body], 0, row, column.qacc + task.nv + 6 * slot, 6)
            copy_elements(env.position[item], 0, env.body_qpos[body], 0, 2)
            env.is_moving[body] = was_moving or _is_moving(env.body_qvel[body], task.radius[item])
            env.has_contact[item] = row[contact_column + task.fixture_count + slot] > 0
            slot += 1
