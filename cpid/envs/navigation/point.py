"""Closed-form dynamics of the Point robot without contacts, equivalent to MuJoCo's.

It slides without friction on the plane, with qpos = (x, y, heading). A box in front of its sphere puts the
center of mass off the yaw axis. In the robot's frame, with ω its yaw rate,

        | m  0  0 |
    M = | 0  m  s |        M a = f − D v + (s ω², 0, 0)
        | 0  s  I |

and MuJoCo's Euler step treats the damping implicitly: it solves with M + hD in place of M.
"""

import math

import numpy as np

from cpid.core.jit import Record, helper, inlined
from cpid.envs.navigation.state import SUBSTEPS

TIMESTEP = 0.002
RADIUS = 0.1
NOSE_HALF_SIDE = 0.05
SLIDE_DAMPING = 0.01
YAW_DAMPING = 0.005
GEAR = 0.3
FORCE_LIMIT = 0.05
BOUNDING_RADIUS = math.hypot(RADIUS + NOSE_HALF_SIDE, NOSE_HALF_SIDE)
MAX_YAW_RATE = 0.03 / TIMESTEP
"""The closed form is exact below this. Only a collision exceeds it: the motor reaches 3 rad/s."""

_BLOCK_SIZE = 32
_QPOS, _QVEL, _COS, _SIN, _THRUST, _STEER = 0, 3, 6, 7, 8, 9

_SPHERE_MASS = 4 / 3 * math.pi * RADIUS**3
_NOSE_MASS = (2 * NOSE_HALF_SIDE) ** 3
_MASS = _SPHERE_MASS + _NOSE_MASS
_MOMENT = _NOSE_MASS * RADIUS
_INERTIA = 0.4 * _SPHERE_MASS * RADIUS**2 + _NOSE_MASS * (2 / 3 * NOSE_HALF_SIDE**2 + RADIUS**2)
_GRAVITY = 9.81
_MAGNETIC_Y = -0.5

XML = f"""
<mujoco>
  <option timestep="{TIMESTEP}"/>
  <default>
    <geom condim="6" density="1"/>
    <general ctrlrange="-1 1" forcerange="-{FORCE_LIMIT} {FORCE_LIMIT}"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 0.1" conaffinity="0"/>
    <body name="agent" pos="0 0 {RADIUS}">
      <site name="agent"/>
      <joint type="slide" axis="1 0 0" damping="{SLIDE_DAMPING}"/>
      <joint type="slide" axis="0 1 0" damping="{SLIDE_DAMPING}"/>
      <joint name="heading" axis="0 0 1" damping="{YAW_DAMPING}"/>
      <!-- Its floor contact has zero depth and exerts no force, so these masks skip that pair. -->
      <geom size="{RADIUS}" friction="1 0.01 0.01" conaffinity="0"/>
      <geom type="box" pos="{RADIUS} 0 0" size="{NOSE_HALF_SIDE} {NOSE_HALF_SIDE} {NOSE_HALF_SIDE}"
            conaffinity="0"/>
    </body>
  </worldbody>
  <actuator>
    <motor site="agent" gear="{GEAR} 0 0 0 0 0"/>
    <velocity joint="heading" gear="{GEAR}"/>
  </actuator>
  <sensor>
    <accelerometer site="agent" name="accelerometer"/>
    <velocimeter site="agent" name="velocimeter"/>
    <gyro site="agent" name="gyro"/>
    <magnetometer site="agent" name="magnetometer"/>
  </sensor>
</mujoco>
"""


@helper
def _clip_value(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@inlined
def _compute_acceleration(
    forward_speed: float, lateral_speed: float, yaw_rate: float, thrust: float, steer: float, implicit_seconds: float
) -> tuple[float, float, float]:
    """Solve (M + implicit_seconds · D) a = f − D v − bias, with v and a in the robot's frame."""
    forward_force = (
        GEAR * _clip_value(thrust, FORCE_LIMIT) - SLIDE_DAMPING * forward_speed + _MOMENT * yaw_rate * yaw_rate
    )
    lateral_force = -SLIDE_DAMPING * lateral_speed
    torque = GEAR * _clip_value(steer - GEAR * yaw_rate, FORCE_LIMIT) - YAW_DAMPING * yaw_rate
    mass = _MASS + implicit_seconds * SLIDE_DAMPING
    inertia = _INERTIA + implicit_seconds * YAW_DAMPING
    scale = 1 / (mass * inertia - _MOMENT * _MOMENT)
    return (
        forward_force * (1 / mass),
        (inertia * lateral_force - _MOMENT * torque) * scale,
        (mass * torque - _MOMENT * lateral_force) * scale,
    )


@inlined
def _rotate_direction(cos: float, sin: float, angle: float) -> tuple[float, float]:
    """Rotate (`cos`, `sin`) by `angle`. Below 0.03 the truncated Taylor series is exact in float64, and vectorizes."""
    angle_squared = angle * angle
    delta_cos = 1 + angle_squared * (-1 / 2 + angle_squared * (1 / 24 - angle_squared * (1 / 720)))
    delta_sin = angle * (1 + angle_squared * (-1 / 6 + angle_squared * (1 / 120 - angle_squared * (1 / 5040))))
    return cos * delta_cos - sin * delta_sin, sin * delta_cos + cos * delta_sin


@helper
def step_closed_form(env_states: np.ndarray, env_indices: np.ndarray, actions: np.ndarray) -> None:
    """Step the envs in `env_indices`, whose yaw rates are below `MAX_YAW_RATE`, and update their sensors."""
    # A block has a row for each variable and a constant shape, so that LLVM vectorizes the loop over its envs.
    block = np.empty((10, _BLOCK_SIZE))
    for start in range(0, len(env_indices), _BLOCK_SIZE):
        env_count = min(len(env_indices) - start, _BLOCK_SIZE)
        for column in range(env_count):
            env_index = env_indices[start + column]
            env = env_states[env_index]
            for axis in range(3):
                block[_QPOS + axis, column], block[_QVEL + axis, column] = env.qpos[axis], env.qvel[axis]
            block[_COS, column], block[_SIN, column] = math.cos(env.qpos[2]), math.sin(env.qpos[2])
            block[_THRUST, column] = _clip_value(actions[env_index, 0], 1.0)
            block[_STEER, column] = _clip_value(actions[env_index, 1], 1.0)
        for _ in range(SUBSTEPS):
            for column in range(env_count):
                cos, sin = block[_COS, column], block[_SIN, column]
                vx, vy, yaw_rate = block[_QVEL, column], block[_QVEL + 1, column], block[_QVEL + 2, column]
                thrust, steer = block[_THRUST, column], block[_STEER, column]
                forward, lateral, angular = _compute_acceleration(
                    cos * vx + sin * vy, cos * vy - sin * vx, yaw_rate, thrust, steer, TIMESTEP
                )
                vx += TIMESTEP * (cos * forward - sin * lateral)
                vy += TIMESTEP * (sin * forward + cos * lateral)
                yaw_rate += TIMESTEP * angular
                block[_QVEL, column], block[_QVEL + 1, column], block[_QVEL + 2, column] = vx, vy, yaw_rate
                block[_QPOS, column] += TIMESTEP * vx
                block[_QPOS + 1, column] += TIMESTEP * vy
                block[_QPOS + 2, column] += TIMESTEP * yaw_rate
                block[_COS, column], block[_SIN, column] = _rotate_direction(cos, sin, TIMESTEP * yaw_rate)
        for column in range(env_count):
            env = env_states[env_indices[start + column]]
            for axis in range(3):
                env.qpos[axis], env.qvel[axis] = block[_QPOS + axis, column], block[_QVEL + axis, column]
            env.position[0, 0], env.position[0, 1] = env.qpos[0], env.qpos[1]
            update_sensors(env, block[_COS, column], block[_SIN, column], block[_THRUST, column], block[_STEER, column])


@helper
def update_sensors(env: Record, cos: float, sin: float, thrust: float, steer: float) -> None:
    """Write the accelerometer, velocimeter, gyro and magnetometer values, given the heading's `cos` and `sin`."""
    vx, vy, yaw_rate = env.qvel[0], env.qvel[1], env.qvel[2]
    forward_speed, lateral_speed = cos * vx + sin * vy, cos * vy - sin * vx
    forward_acceleration, lateral_acceleration, _ = _compute_acceleration(
        forward_speed, lateral_speed, yaw_rate, thrust, steer, 0.0
    )
    sensors = env.sensors
    sensors[0], sensors[1], sensors[2] = forward_acceleration, lateral_acceleration, _GRAVITY
    sensors[3], sensors[4], sensors[5] = forward_speed, lateral_speed, 0.0
    sensors[6], sensors[7], sensors[8] = 0.0, 0.0, yaw_rate
    sensors[9], sensors[10], sensors[11] = _MAGNETIC_Y * sin, _MAGNETIC_Y * cos, 0.0
