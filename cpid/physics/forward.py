"""Integration of the positions, the stages of RK4, and the test for divergence."""

from cpid.core.jit import helper
from cpid.physics.data import Data
from cpid.physics.formulas import formula, to_bits
from cpid.physics.lanes import sqrt
from cpid.physics.model import BALL, Joint, Model
from cpid.physics.spatial import (
    X,
    axis_angle_to_quaternion,
    multiply_quaternions,
    normalize_quaternion,
    normalize_vector,
)
from cpid.physics.structs import LaneMask, Real, Table

_MAX_MAGNITUDE = 1e10
"""A world has diverged if a position, velocity or acceleration exceeds this, as in MuJoCo."""
_RK4_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)


@formula
def _integrate_ball_joint(
    joint: Joint, data: Data, start_qpos: Table[Real], velocities: Table[Real], duration: float
) -> None:
    angular_velocity = velocities.read(joint.dof, 3)
    rotation = axis_angle_to_quaternion(
        normalize_vector(angular_velocity, fallback=X), duration * sqrt(angular_velocity @ angular_velocity)
    )
    data.qpos.write(
        joint.qpos_index, multiply_quaternions(normalize_quaternion(start_qpos.read(joint.qpos_index, 4)), rotation)
    )


@helper
def integrate_positions(
    model: Model, data: Data, start_qpos: Table[Real], velocities: Table[Real], duration: float
) -> None:
    """Set `qpos` to `start_qpos` integrated at constant `velocities` for `duration` seconds."""
    for index in range(model.trees[data.last_tree].end_joint):
        joint = model.joints[index]
        if joint.kind == BALL:
            _integrate_ball_joint(joint, data, start_qpos, velocities, duration)
        else:
            data.qpos[joint.qpos_index] = start_qpos[joint.qpos_index] + velocities[joint.dof] * duration


@helper
def integrate_rk4_stage(model: Model, data: Data, stage: int) -> None:
    """After a solve, go to the next of the classical method's four stages, or from the last to the end of the step.

    Angular velocities are averaged like any others. This matches MuJoCo 2.3.3 and differs from later versions.
    """
    extent = model.trees[data.last_tree]
    if stage == 0:
        for index in range(extent.end_qpos):
            data.start_qpos[index] = data.qpos[index]
        for dof in range(extent.end_dof):
            data.start_qvel[dof] = data.qvel[dof]
            data.mean_qvel[dof] = data.mean_qacc[dof] = 0.0
    for dof in range(extent.end_dof):
        data.mean_qvel[dof] += data.qvel[dof] * _RK4_WEIGHTS[stage]
        data.mean_qacc[dof] += data.qacc[dof] * _RK4_WEIGHTS[stage]
    velocities, accelerations = (data.mean_qvel, data.mean_qacc) if stage == 3 else (data.qvel, data.qacc)
    duration = model.timestep / 2 if stage < 2 else model.timestep
    integrate_positions(model, data, data.start_qpos, velocities, duration)
    for dof in range(extent.end_dof):
        data.qvel[dof] = data.start_qvel[dof] + accelerations[dof] * duration


@formula
def _is_bounded(value: Real) -> LaneMask:
    return abs(value) < _MAX_MAGNITUDE


@helper
def detect_divergence(model: Model, data: Data) -> None:
    """Clear `data.is_stable` in the lanes whose state is NaN or exceeds `_MAX_MAGNITUDE`."""
    extent, is_stable = model.trees[data.last_tree], to_bits(data.is_stable)
    for index in range(extent.end_qpos):
        is_stable &= to_bits(_is_bounded(data.qpos[index]))
    for dof in range(extent.end_dof):
        is_stable &= to_bits(_is_bounded(data.qvel[dof]) & _is_bounded(data.qacc[dof]))
    data.is_stable = is_stable
