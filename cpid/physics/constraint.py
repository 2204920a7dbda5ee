"""Turns contacts, joint limits and equalities into terms of the solver's cost.

An equality is bilateral and so always active. Its stiffness and force are added here, once per evaluation.
"""

import numpy as np

from cpid.core.jit import helper, inlined
from cpid.physics import contacts, edges, matrix
from cpid.physics.data import Data, JointLimit
from cpid.physics.edges import Edges
from cpid.physics.formulas import formula, to_bits
from cpid.physics.impedance import compute_impedance, compute_weight, evaluate_soft_constraint
from cpid.physics.lanes import minimum, sqrt, where
from cpid.physics.model import Joint, JointEquality, Model, Weld
from cpid.physics.spatial import (
    ZERO,
    add_outer_product,
    concatenate,
    invert_quaternion,
    make_spatial_force,
    multiply_quaternions,
)
from cpid.physics.structs import LaneMask, Real


def _get_limit_distances(joint: Joint, data: Data) -> tuple[Real, Real]:
    position = data.qpos[joint.qpos_index]
    return position - joint.low, joint.high - position


@formula
def _is_at_limit(joint: Joint, data: Data) -> LaneMask:
    return data.awake[joint.tree] & (minimum(*_get_limit_distances(joint, data)) < joint.margin)


def _accumulate_limit(limit: JointLimit, data: Data, activity_change: Real) -> None:
    stiffness = limit.edges.weight * activity_change
    data.dofs[limit.dof].stiffness += stiffness
    data.force_residual[limit.dof] -= limit.sign * stiffness * limit.edges.offsets[0]
    data.costs[limit.body].is_modified = 1


@formula
def _prepare_limit(limit: JointLimit, joint: Joint, data: Data, is_present: LaneMask) -> None:
    lower_distance, upper_distance = _get_limit_distances(joint, data)
    limit.sign = where(lower_distance < upper_distance, 1.0, -1.0)
    stiffness, error_term = evaluate_soft_constraint(
        joint.solver_params, minimum(lower_distance, upper_distance) - joint.margin
    )
    residual = limit.sign * (data.qacc[joint.dof] + joint.solver_params.damping * data.qvel[joint.dof]) + error_term
    edges.initialize_edges(limit.edges, is_present, stiffness, concatenate(residual))


@formula
def evaluate_limit(limit: JointLimit, data: Data) -> None:
    """Compute the limit's residual after the change `direction`."""
    edges.set_components(limit.edges, concatenate(limit.sign * data.direction[limit.dof]))


@formula
def activate_limit(limit: JointLimit, data: Data) -> None:
    """Add the limit's cost to its dof if it is predicted to be active."""
    _accumulate_limit(limit, data, *edges.read_active_set(limit.edges, 1))


@formula
def switch_limit(limit: JointLimit, data: Data) -> None:
    """Update the cost of the limit's dof if the limit has become active or inactive."""
    _accumulate_limit(limit, data, *edges.update_active_set(limit.edges, 1))


@formula
def _apply_joint_equality(
    joint_equality: JointEquality,
    first_joint: Joint,
    second_joint: Joint,
    data: Data,
    first: int,
    second: int,
    off_diagonal: int,
) -> None:
    """`first`, `second` and `off_diagonal` are the Hessian indices of the two dofs' entries."""
    jacobian, dofs = np.array([1.0, -joint_equality.ratio]), (first_joint.dof, second_joint.dof)
    positions = np.array([data.qpos[joint.qpos_index] - joint.reference for joint in (first_joint, second_joint)])
    stiffness, error_term = evaluate_soft_constraint(
        joint_equality.solver_params, jacobian @ positions - joint_equality.offset
    )
    stiffness = where(data.awake[first_joint.tree], stiffness, 0.0)
    residual = (
        jacobian @ [data.qacc[dof] + joint_equality.solver_params.damping * data.qvel[dof] for dof in dofs] + error_term
    )
    for dof, coefficient in zip(dofs, jacobian, strict=True):
        data.force_residual[dof] -= coefficient * stiffness * residual
    for hessian_index, coefficient in zip(
        (first, off_diagonal, second), add_outer_product(0.0, jacobian, jacobian), strict=True
    ):
        data.hessian[hessian_index] += coefficient * stiffness


@formula
def _apply_weld(weld: Weld, data: Data, awake: LaneMask) -> None:
    """As in MuJoCo 2.3.3, the residual leaves out the centripetal term that later versions add."""
    body = data.bodies[weld.body]
    mocap_body = data.bodies[weld.mocap_body]
    cost = data.costs[weld.body]
    solver_params = weld.solver_params
    inverse_quaternion, target_quaternion = invert_quaternion(body.quaternion), mocap_body.quaternion
    errors = concatenate(
        mocap_body.position + data.mocap_offset - body.position,
        multiply_quaternions(inverse_quaternion, target_quaternion)[1:],
    )
    # Jacobian of those errors with respect to the body's spatial motion.
    rotation_jacobian = np.array(
        [
            multiply_quaternions(multiply_quaternions(inverse_quaternion, concatenate(0.0, axis)), target_quaternion)[
                1:
            ]
            for axis in np.eye(3)
        ]
    ).T
    rows = [make_spatial_force(body.position - data.origin, -axis) for axis in np.eye(3)]
    rows += [concatenate(-0.5 * row, ZERO) for row in rotation_jacobian]
    weld_impedance = compute_impedance(solver_params, sqrt(errors @ errors))
    motion = body.acceleration + solver_params.damping * body.velocity
    stiffness, force = cost.stiffness.read(0, 21), cost.force.read(0, 6)
    weights = [
        where(awake, compute_weight(mass, weld_impedance), 0.0) for mass in (solver_params.mass, weld.angular_mass)
    ]
    for row, error, row_weight in zip(rows, errors, np.repeat(weights, 3), strict=True):
        stiffness = add_outer_product(stiffness, row * row_weight, row)
        force = force - row * (row_weight * (row @ motion + solver_params.stiffness * weld_impedance * error))
    cost.stiffness.write(0, stiffness)
    cost.force.write(0, force)


@helper
def _predict_active_set(constraint_edges: Edges, data: Data, is_penetrating: LaneMask) -> None:
    edges.predict_active_set(constraint_edges, data.search, is_penetrating)


@inlined
def _warm_start_edges(constraint_edges: Edges, data: Data, is_penetrating: LaneMask) -> None:
    is_continued = constraint_edges.evaluation + 1 == data.search.evaluation
    if not is_continued or to_bits(is_penetrating) != to_bits(constraint_edges.is_penetrating):
        _predict_active_set(constraint_edges, data, is_penetrating)
    constraint_edges.evaluation, constraint_edges.is_penetrating = data.search.evaluation, is_penetrating


@helper
def make_constraints(model: Model, data: Data) -> None:
    """Prepare the edges of every contact and joint limit, and add every equality to the cost."""
    extent = model.trees[data.last_tree]
    for index in range(data.entry_count):
        data.hessian[index] = 0.0
    data.search.evaluation += 1
    for index in range(data.contact_count):
        contact = data.contacts[data.active_contacts[index]]
        _warm_start_edges(contact.edges, data, contacts.prepare_edges(contact, model.pairs[contact.pair], data))
    data.limit_count = 0
    for index in range(extent.end_joint):
        joint, limit = model.joints[index], data.limits[index]
        if joint.limited and to_bits(_is_at_limit(joint, data)):
            is_present = _is_at_limit(joint, data)
            limit.dof, limit.body = joint.dof, model.dofs[joint.dof].body
            _prepare_limit(limit, joint, data, is_present)
            _warm_start_edges(limit.edges, data, is_present)
            data.active_limits[data.limit_count] = index
            data.limit_count += 1
    for index in range(model.joint_equality_count):
        joint_equality = model.joint_equalities[index]
        first_joint, second_joint = model.joints[joint_equality.first], model.joints[joint_equality.second]
        first = matrix.get_entry_index(data, first_joint.dof, first_joint.dof)
        second = matrix.get_entry_index(data, second_joint.dof, second_joint.dof)
        _apply_joint_equality(
            joint_equality,
            first_joint,
            second_joint,
            data,
            first,
            second,
            matrix.get_entry_index(
                data, max(first_joint.dof, second_joint.dof), min(first_joint.dof, second_joint.dof)
            ),
        )
    for index in range(model.weld_count):
        weld = model.welds[index]
        if weld.body < extent.end_body:
            _apply_weld(weld, data, data.awake[model.bodies[weld.body].tree])
