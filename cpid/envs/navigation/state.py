"""The records that the kernels operate on: one for the task and one for each env.

Their sizes are fixed, so one compilation serves every task. Item 0 is the robot. Movable items, called bodies, come
last. Solid items that cannot move are called fixtures.
"""

from enum import IntEnum

import numpy as np

from cpid.core.jit import helper
from cpid.envs.catalog import MAX_BODIES

SUBSTEPS = 10
MAX_ITEMS = 128
MAX_JOINTS = 20
MAX_SENSORS = 72
COLUMNS = ("qpos", "qvel", "qacc", "control", "mocap", "mocap_offsets", "sensordata")


class SensorEncoding(IntEnum):
    """How a sensor enters the observation. The value is the number of columns that it takes."""

    RAW = 1
    ANGLE = 2  # as its sine and cosine
    ROTATION = 9  # a quaternion, as its matrix


TASK_DTYPE = np.dtype(
    [
        ("task_type", "i8"),
        ("max_episode_steps", "i8"),
        ("step_seconds", "f8"),
        ("lidar_range", "f8"),
        ("item_count", "i8"),
        ("goal_item", "i8"),
        ("first_fixture", "i8"),
        ("fixture_count", "i8"),
        ("first_body", "i8"),
        ("body_count", "i8"),
        ("body_penetration", "f8"),
        ("body_half_width", "f8"),
        ("kind", "i8", MAX_ITEMS),
        ("radius", "f8", MAX_ITEMS),
        ("keepout", "f8", MAX_ITEMS),
        ("placement_bounds", "f8", (MAX_ITEMS, 4)),  # min x, max x, min y, max y
        ("lidar_column", "i8", MAX_ITEMS),  # 0 for an item that is not observed
        ("cost_column", "i8", MAX_ITEMS),  # 0 for an item that costs nothing
        ("is_point", "u1"),
        ("starts_on_floor", "u1"),  # a geom starts exactly on the floor
        ("bounding_radius", "f8"),
        ("max_speed_change", "f8"),
        ("min_height", "f8"),
        ("start_qpos", "f8", MAX_JOINTS),
        ("start_noise", "f8", MAX_JOINTS),
        ("nq", "i8"),
        ("nv", "i8"),
        ("nu", "i8"),
        ("sensor_size", "i8"),  # columns of the observation before the lidar
        ("feature_count", "i8"),
        ("sensor_encoding", "i8", MAX_SENSORS),
        ("sensor_address", "i8", MAX_SENSORS),
        ("first_contact_sensor", "i8"),
        ("columns", [(name, "i8") for name in COLUMNS]),  # of a row of the simulator
    ],
    align=True,
)

# The fields that every step uses come first, so that they share cache lines and pages.
ENV_STATE_DTYPE = np.dtype(
    [
        ("episode_step", "i8"),
        ("goal_button", "i8"),
        ("button_timer", "i8"),  # steps for which the buttons stay hidden and free of cost
        ("distance", "f8"),  # its decrease is the dense reward
        ("is_moving", "u1", MAX_BODIES),  # for a gremlin: off its undisturbed path
        ("is_active", "u1", MAX_BODIES),  # passed to the simulator in this step
        ("has_contact", "u1", MAX_ITEMS),  # by the robot, at the end of the step
        ("qpos", "f8", MAX_JOINTS),
        ("qvel", "f8", MAX_JOINTS),
        ("sensors", "f8", MAX_SENSORS),
        ("position", "f8", (MAX_ITEMS, 2)),
        ("body_qpos", "f8", (MAX_BODIES, 7)),
        ("body_qvel", "f8", (MAX_BODIES, 6)),
        ("warmstart", "f8", MAX_JOINTS),
        ("body_warmstart", "f8", (MAX_BODIES, 6)),
        ("body_initial_pose", "f8", (MAX_BODIES, 7)),  # the initial pose, at floor level
    ],
    align=True,
)

CHECKPOINT_FIELDS = {
    "steps": "episode_step",
    "goal_button": "goal_button",
    "button_timer": "button_timer",
    "distance": "distance",
    "moving": "is_moving",
    "simulated": "is_active",
    "touched": "has_contact",
    "qpos": "qpos",
    "qvel": "qvel",
    "sensors": "sensors",
    "place": "position",
    "body_qpos": "body_qpos",
    "body_qvel": "body_qvel",
    "warmstart": "warmstart",
    "body_warmstart": "body_warmstart",
    "body_home": "body_initial_pose",
}
"""Maps each key that checkpoints store to its field of `ENV_STATE_DTYPE`. The keys are part of the run format."""


@helper
def copy_elements(target: np.ndarray, target_start: int, source: np.ndarray, source_start: int, count: int) -> None:
    """Copy `count` elements. In numba, this loop is faster than a slice assignment."""
    for offset in range(count):
        target[target_start + offset] = source[source_start + offset]


@helper
def quaternion_to_matrix(values: np.ndarray, start: int) -> tuple[float, ...]:
    """Return the row-major rotation matrix of the unit quaternion at `values[start]`."""
    w, x, y, z = values[start], values[start + 1], values[start + 2], values[start + 3]
    return (
        1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y),
        2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x),
        2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y),
    )  # fmt: skip
