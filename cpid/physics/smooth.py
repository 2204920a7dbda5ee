"""Rigid-body dynamics: the outward pass of the recursive Newton-Euler algorithm (Featherstone 2008)."""

from cpid.core.jit import helper
from cpid.physics.data import BodyState, Data, DofState
from cpid.physics.formulas import formula, specialize_cases
from cpid.physics.model import BALL, HINGE, SLIDE, Body, Joint, Model
from cpid.physics.spatial import (
    ZERO,
    add_outer_product,
    concatenate,
    cross,
    cross_force,
    cross_motion,
    multiply_inertia,
)
from cpid.physics.structs import Real, Spatial, Table

_LOWER_TRIANGLE = [0, 1, 1, 2, 2, 2], [0, 0, 1, 0, 1, 2]


@formula
def _add_joint_velocity(joint: Joint, state: BodyState, previous: BodyState, data: Data) -> None:
    """Set the velocity and bias acceleration of `state` to those of `previous`, plus the joint's."""
    for kind in specialize_cases(joint.kind, (SLIDE, HINGE, BALL)):
        motions = [data.dofs[joint.dof + offset].motion for offset in range(3 if kind == BALL else 1)]
        joint_velocity = data.qvel.read(joint.dof, len(motions)) @ motions
        if kind == SLIDE:
            joint_velocity[:3] = ZERO
        velocity = previous.velocity
        state.velocity = velocity + joint_velocity
        state.bias_acceleration = cross_motion(velocity, joint_velocity) + previous.bias_acceleration


@formula
def _set_floating_velocity(model: Model, body: Body, state: BodyState, data: Data) -> None:
    linear, angular = data.qvel.read(body.first_dof, 3), state.rotation @ data.qvel.read(body.first_dof + 3, 3)
    state.velocity = concatenate(angular, linear + cross(angular, data.origin - state.position))
    state.bias_acceleration = concatenate(ZERO, cross(linear, angular) - model.gravity)


@formula
def _add_dof_motion(total: Spatial, dof: DofState, dof_acceleration: Real) -> Spatial:
    return total + dof.motion * dof_acceleration


@helper
def propagate_accelerations(model: Model, data: Data, dof_accelerations: Table[Real]) -> None:
    """Set each body's `acceleration` from these accelerations of the dofs."""
    for index in range(model.first_moving_body, model.trees[data.last_tree].end_body):
        body = model.bodies[index]
        total = data.bodies[body.parent].acceleration
        for dof in range(body.first_dof, body.end_dof):
            total = _add_dof_motion(total, data.dofs[dof], dof_accelerations[dof])
        data.bodies[index].acceleration = total


@formula
def _compute_inertia_and_force(body: Body, state: BodyState, data: Data) -> None:
    rotation = state.rotation
    center = state.position - data.origin + rotation @ body.center
    first_moment = body.mass * center
    second_moment = add_outer_product((rotation @ body.inertia @ rotation.T)[_LOWER_TRIANGLE], -first_moment, center)
    second_moment[[0, 2, 5]] += first_moment @ center  # With the line above, the parallel-axis theorem.
    state.inertia = inertia = concatenate(body.mass, first_moment, second_moment)
    velocity = state.velocity
    state.force = multiply_inertia(inertia, state.bias_acceleration + state.acceleration) + cross_force(
        velocity, multiply_inertia(inertia, velocity)
    )


@helper
def run_outward_pass(model: Model, data: Data) -> None:
    """Compute each body's velocity, spatial inertia, and the force required for the acceleration `qacc`."""
    propagate_accelerations(model, data, data.qacc)
    for index in range(model.first_moving_body, model.trees[data.last_tree].end_body):
        body, state = model.bodies[index], data.bodies[index]
        if body.is_floating:
            _set_floating_velocity(model, body, state, data)
        else:
            previous = data.bodies[body.parent]
            for joint in range(body.first_joint, body.end_joint):
                _add_joint_velocity(model.joints[joint], state, previous, data)
                previous = state
        _compute_inertia_and_force(body, state, data)
