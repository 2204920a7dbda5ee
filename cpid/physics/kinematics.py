"""Forward kinematics: the poses of bodies and geoms, and the motion subspace of each dof, from `qpos`."""

import numpy as np

from cpid.core.jit import helper
from cpid.physics.data import BodyState, Data, DofState, GeomState
from cpid.physics.formulas import formula, specialize_cases
from cpid.physics.model import HINGE, SLIDE, Body, Frame, Joint, Model
from cpid.physics.spatial import (
    ZERO,
    axis_angle_to_quaternion,
    concatenate,
    cross,
    get_point_velocity,
    multiply_quaternions,
    normalize_quaternion,
    quaternion_to_matrix,
    rotate_vector,
)
from cpid.physics.structs import Quaternion, Rotation, Vector


def get_position(frame: Frame, data: Data) -> Vector:
    """Return the world position of `frame`."""
    body = data.bodies[frame.body]
    return body.position + body.rotation @ frame.position


def get_orientation(frame: Frame, data: Data) -> Rotation:
    """Return the 3 × 3 world rotation of `frame`."""
    return data.bodies[frame.body].rotation @ frame.rotation


@formula
def _apply_parent_pose(body: Body, state: BodyState, parent: BodyState) -> None:
    state.position = parent.position + parent.rotation @ body.position
    state.quaternion = multiply_quaternions(parent.quaternion, body.quaternion)


@formula
def _apply_slide_joint(joint: Joint, state: BodyState, data: Data) -> None:
    axis = rotate_vector(state.quaternion, joint.axis)
    state.position += axis * (data.qpos[joint.qpos_index] - joint.reference)
    data.dofs[joint.dof].motion = concatenate(ZERO, axis)


def _rotate_body(joint: Joint, state: BodyState, quaternion: Quaternion, data: Data, axes: list[Vector]) -> None:
    """Rotate a body about its joint's anchor to `quaternion`. `axes` are the joint's dof axes in the world frame."""
    previous_quaternion, state.quaternion = state.quaternion, quaternion
    for has_anchor_offset in specialize_cases(joint.has_anchor_offset, (0, 1)):
        anchor = state.position
        if has_anchor_offset:
            anchor = anchor + rotate_vector(previous_quaternion, joint.anchor)
            state.position = anchor - rotate_vector(quaternion, joint.anchor)
        for axis_index, axis in enumerate(axes):
            data.dofs[joint.dof + axis_index].motion = concatenate(axis, cross(axis, data.origin - anchor))


@formula
def _apply_hinge_joint(joint: Joint, state: BodyState, data: Data) -> None:
    quaternion = multiply_quaternions(
        state.quaternion, axis_angle_to_quaternion(joint.axis, data.qpos[joint.qpos_index] - joint.reference)
    )
    _rotate_body(joint, state, quaternion, data, [rotate_vector(state.quaternion, joint.axis)])


@formula
def _apply_ball_joint(joint: Joint, state: BodyState, data: Data) -> None:
    quaternion = multiply_quaternions(state.quaternion, normalize_quaternion(data.qpos.read(joint.qpos_index, 4)))
    _rotate_body(joint, state, quaternion, data, list(quaternion_to_matrix(quaternion).T))


@formula
def update_rotation(state: BodyState) -> None:
    """Set a body's rotation matrix from its quaternion."""
    state.rotation = quaternion_to_matrix(state.quaternion)


@formula
def _place_floating_body(body: Body, joint: Joint, state: BodyState, data: Data, is_origin: int) -> None:
    state.position = position = data.qpos.read(joint.qpos_index, 3)
    state.quaternion = quaternion = normalize_quaternion(data.qpos.read(joint.qpos_index + 3, 4))
    state.rotation = rotation = quaternion_to_matrix(quaternion)
    for _ in specialize_cases(is_origin, (1,)):
        data.origin = position
    offset = data.origin - position
    for index, (world_axis, body_axis) in enumerate(zip(np.eye(3), rotation.T, strict=True)):
        data.dofs[body.first_dof + index].motion = concatenate(ZERO, world_axis)
        data.dofs[body.first_dof + (3 + index)].motion = concatenate(body_axis, cross(body_axis, offset))


@formula
def _shift_origin(dof: DofState, origin: Vector) -> None:
    dof.motion = concatenate(dof.motion[:3], get_point_velocity(dof.motion, origin))


@formula
def update_geom_pose(frame: Frame, state: GeomState, data: Data) -> None:
    """Set a geom's center and z axis in the world frame."""
    state.center, state.axis = get_position(frame, data), get_orientation(frame, data)[:, 2]


@helper
def compute_kinematics(model: Model, data: Data) -> None:
    """Update the poses and dof motions of the awake trees."""
    extent = model.trees[data.last_tree]
    data.origin = 0.0
    for index in range(model.first_moving_body, extent.end_body):
        body, state = model.bodies[index], data.bodies[index]
        if body.is_floating:
            _place_floating_body(
                body, model.joints[body.first_joint], state, data, int(index == model.first_moving_body)
            )
            continue
        _apply_parent_pose(body, state, data.bodies[body.parent])
        for joint_index in range(body.first_joint, body.end_joint):
            joint = model.joints[joint_index]
            if joint.kind == SLIDE:
                _apply_slide_joint(joint, state, data)
            elif joint.kind == HINGE:
                _apply_hinge_joint(joint, state, data)
            else:
                _apply_ball_joint(joint, state, data)
        update_rotation(state)
        if index == model.first_moving_body:
            # Moments about a distant origin would lose precision, so the origin follows the first moving body.
            data.origin = state.position
            for dof in range(body.end_dof):
                _shift_origin(data.dofs[dof], data.origin)
    for index in range(model.first_moving_geom, extent.end_geom):
        update_geom_pose(model.geoms[index].frame, data.geoms[index], data)
