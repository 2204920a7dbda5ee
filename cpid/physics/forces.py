"""Passive and actuator forces: damping, springs, actuators and fluid drag.

Joint forces initialize `force_residual`. Body forces are subtracted from the body's inertial force.
"""

import numpy as np

from cpid.core.jit import helper
from cpid.physics.data import Data
from cpid.physics.formulas import formula
from cpid.physics.kinematics import get_orientation, get_position
from cpid.physics.lanes import clip
from cpid.physics.model import Actuator, FluidBox, Frame, Joint, Model
from cpid.physics.spatial import concatenate, get_point_velocity, make_spatial_force
from cpid.physics.structs import Real, Spatial


def to_local_motion(frame: Frame, data: Data, motion: Spatial) -> Spatial:
    """Return the spatial `motion` at the position of `frame`, expressed in its axes."""
    rotation = get_orientation(frame, data)
    return concatenate(
        motion[:3] @ rotation, get_point_velocity(motion, get_position(frame, data) - data.origin) @ rotation
    )


def _apply_wrench(frame: Frame, data: Data, torque: Real, force: Real) -> None:
    rotation = get_orientation(frame, data)
    data.bodies[frame.body].force -= make_spatial_force(
        get_position(frame, data) - data.origin, rotation @ force, rotation @ torque
    )


def _compute_actuator_force(actuator: Actuator, control: Real, length: Real, speed: Real) -> Real:
    control = clip(control, actuator.min_control, actuator.max_control)
    force = actuator.gain * control + actuator.bias @ np.array([1.0, length, speed])
    return clip(force, actuator.min_force, actuator.max_force)


@formula
def actuate_joint(actuator: Actuator, joint: Joint, data: Data, control: Real) -> None:
    gear = actuator.gear[0]
    length, speed = gear * data.qpos[joint.qpos_index], gear * data.qvel[joint.dof]
    data.force_residual[joint.dof] += gear * _compute_actuator_force(actuator, control, length, speed)


@formula
def _actuate_site(actuator: Actuator, data: Data, control: Real) -> None:
    wrench = actuator.gear * _compute_actuator_force(actuator, control, 0.0, 0.0)
    _apply_wrench(actuator.site, data, torque=wrench[3:], force=wrench[:3])


@formula
def _apply_spring(joint: Joint, data: Data) -> None:
    data.force_residual[joint.dof] -= joint.spring_stiffness * (data.qpos[joint.qpos_index] - joint.spring_reference)


@formula
def _apply_drag(box: FluidBox, data: Data) -> None:
    velocity = to_local_motion(box.frame, data, data.bodies[box.frame.body].velocity)
    drag = -(box.viscous + box.quadratic * abs(velocity)) * velocity
    _apply_wrench(box.frame, data, torque=drag[:3], force=drag[3:])


@helper
def apply_forces(model: Model, data: Data) -> None:
    """Apply all passive and actuator forces of the awake trees."""
    extent = model.trees[data.last_tree]
    for dof in range(extent.end_dof):
        data.force_residual[dof] = data.qvel[dof] * -model.dofs[dof].damping
    for index in range(extent.end_joint):
        if model.joints[index].spring_stiffness:
            _apply_spring(model.joints[index], data)
    for index in range(model.actuator_count):
        actuator = model.actuators[index]
        if actuator.joint >= 0:
            actuate_joint(actuator, model.joints[actuator.joint], data, data.control[index])
        else:
            _actuate_site(actuator, data, data.control[index])
    for index in range(model.fluid_box_count):
        _apply_drag(model.fluid_boxes[index], data)
