"""Minimizes a quadratic cost of the accelerations by the articulated-body algorithm (Featherstone 2008, chapter 7).

The cost is a sum of terms ½ xᵀ stiffness x − forceᵀ x, where x is the change in the acceleration of a body or a dof.
The inward pass eliminates each dof, which leaves a cost of its parent's acceleration, and the outward pass substitutes.

A constraint between two branches closes a loop. The dofs from its ends to their roots are then coupled: they are not
eliminated, and `matrix.py` solves for them. That is decided for each lane, so other lanes do not affect its rounding.

The unknowns of a floating body are the components of its spatial acceleration, until `convert_floating_dofs`.
"""

from typing import Any

import numpy as np

from cpid.core.jit import helper, inlined
from cpid.physics import matrix
from cpid.physics.data import BodyState, Data, DofState, QuadraticCost
from cpid.physics.formulas import formula, to_bits
from cpid.physics.lanes import WIDTH, prevent_masked_store, where
from cpid.physics.model import Body, Model
from cpid.physics.spatial import SPATIAL_TRIANGLE, dot_spatial, get_point_velocity, multiply_inertia, unpack_symmetric
from cpid.physics.structs import LaneMask, Real, Spatial, Table

_ALL_LANES = 2**WIDTH - 1


@inlined
def _couple_chain(model: Model, data: Data, dof: int, lane_bits: int) -> None:
    while dof >= 0:
        data.dofs[dof].is_coupled, data.dofs[dof].is_eliminated = to_bits(data.dofs[dof].is_coupled) | lane_bits, 0
        dof = model.dofs[dof].parent


@helper
def find_coupled_dofs(model: Model, data: Data) -> None:
    """Mark the dofs that the body pairs and the joint equalities couple, and lay out their matrix."""
    if data.has_default_layout and not data.body_pair_count:
        return
    for dof in range(model.trees[data.last_tree].end_dof):
        data.dofs[dof].is_coupled, data.dofs[dof].is_eliminated = 0, 1
    for index in range(model.joint_equality_count + data.body_pair_count):
        pair_index = index - model.joint_equality_count
        lane_bits = _ALL_LANES if pair_index < 0 else to_bits(data.body_pairs[pair_index].is_present)
        for dof in matrix.get_loop_ends(model, data, index):
            _couple_chain(model, data, dof, lane_bits)
    matrix.update_layout(model, data)


@formula
def _set_inertial_cost(cost: QuadraticCost, state: BodyState, has_force: LaneMask) -> None:
    columns = [multiply_inertia(state.inertia, unit_motion) for unit_motion in np.eye(6)]
    cost.stiffness.write(0, [columns[column][row] for row, column in SPATIAL_TRIANGLE])
    cost.force.write(0, where(has_force, -state.force, 0.0))
    cost.is_modified = 1


@formula
def _set_armature_cost(data: Data, dof: int, armature: float, awake: LaneMask) -> None:
    data.dofs[dof].stiffness = armature
    data.force_residual[dof] = where(awake, data.force_residual[dof] - armature * data.qacc[dof], 0.0)


@helper
def initialize_costs(model: Model, data: Data, awake: Table[LaneMask]) -> None:
    """Set the cost to that without constraints. A tree has no forces in the lanes where its `awake` mask is clear."""
    for index in range(model.first_moving_body, model.trees[data.last_tree].end_body):
        body = model.bodies[index]
        _set_inertial_cost(data.costs[index], data.bodies[index], awake[body.tree])
        for dof in range(body.first_dof, body.end_dof):
            _set_armature_cost(data, dof, model.dofs[dof].armature, awake[body.tree])


@formula
def _add_costs(total: QuadraticCost, first: QuadraticCost, second: QuadraticCost) -> None:
    # Loading and storing one entry at a time avoids register spills, here and below.
    for field, count in (("force", 6), ("stiffness", 21)):
        for index in range(count):
            getattr(total, field)[index] = getattr(first, field)[index] + getattr(second, field)[index]


@formula
def multiply_stiffness(cost: QuadraticCost, motion: Spatial) -> Spatial:
    product: list[Any] = [0.0] * 6
    for index, (row, column) in enumerate(SPATIAL_TRIANGLE):
        entry = cost.stiffness[index]
        product[row] += entry * motion[column]
        product[column] += entry * motion[row] if row != column else 0.0
    return np.array(product)


@formula
def _project_cost(cost: QuadraticCost, dof: DofState, force_residual: Real) -> None:
    motion = dof.motion
    dof.unit_force = unit_force = multiply_stiffness(cost, motion)
    dof.force = force_residual + dot_spatial(motion, cost.force.read(0, 6))
    dof.inverse_pivot = where(dof.is_coupled, 0.0, 1 / (dof.stiffness + dot_spatial(motion, unit_force)))


@formula
def _eliminate_dof(remainder: QuadraticCost, cost: QuadraticCost, dof: DofState) -> None:
    """Set `remainder` to the minimum of `cost` over `dof`, or to `cost` in the lanes where `dof` is coupled."""
    unit_force, force, inverse_pivot = dof.unit_force, dof.force, dof.inverse_pivot
    for index, (row, column) in enumerate(SPATIAL_TRIANGLE):
        remainder.stiffness[index] = cost.stiffness[index] - (inverse_pivot * unit_force[row]) * unit_force[column]
    for row in range(6):
        remainder.force[row] = cost.force[row] - (inverse_pivot * force) * unit_force[row]


@formula
def _solve_floating_body(state: BodyState, cost: QuadraticCost) -> None:
    stiffness, solution = unpack_symmetric(cost.stiffness.read(0, 21)), cost.force.read(0, 6)
    for row in reversed(range(6)):
        ratios = stiffness[row, :row] * (inverse_pivot := 1 / stiffness[row, row])
        for other in range(row):
            stiffness[other, : other + 1] -= stiffness[row, : other + 1] * ratios[other]
        solution[:row] -= ratios * solution[row]
        stiffness[row, :row], solution[row] = ratios, solution[row] * inverse_pivot
    for row in range(5):
        solution[row + 1 :] -= stiffness[row + 1 :, row] * solution[row]
    state.acceleration_change = solution


@formula
def _begin_coupled_row(data: Data, row: int, diagonal: int) -> Spatial:
    """In the lanes where the dof is not coupled, its row becomes that of the identity, with no force."""
    dof = data.dofs[row]
    data.direction[row] = where(dof.is_coupled, dof.force, 0.0)
    data.factors[diagonal] += where(dof.is_coupled, dof.stiffness, 1.0)
    return where(dof.is_coupled, dof.unit_force, 0.0)


@formula
def _add_floating_columns(data: Data, start: int, first_dof: int, force: Spatial) -> None:
    for component in range(6):
        data.factors[start + data.dofs[first_dof + component].depth] += force[component]


@inlined
def _add_coupled_row(model: Model, data: Data, row: int) -> None:
    force = _begin_coupled_row(data, row, matrix.get_entry_index(data, row, row))
    start, column = data.dofs[row].row_start, row
    while column >= 0 and model.dofs[column].component < 0:
        data.factors[start + data.dofs[column].depth] += data.dofs[column].motion @ force
        column = model.dofs[column].parent
    if column >= 0:
        _add_floating_columns(data, start, column - 5, force)


@formula
def _add_floating_rows(data: Data, first_dof: int, cost: QuadraticCost) -> None:
    dofs, factors = [data.dofs[first_dof + component] for component in range(6)], data.factors
    is_coupled = dofs[0].is_coupled
    for index, (row, column) in enumerate(SPATIAL_TRIANGLE):
        entry = where(is_coupled, cost.stiffness[index], float(row == column))
        factors[dofs[row].row_start + dofs[column].depth] += entry
    for row in range(6):
        data.direction[first_dof + row] = where(is_coupled, cost.force[row] + data.force_residual[first_dof + row], 0.0)


@formula
def _add_root_rows(total: QuadraticCost, cost: QuadraticCost, data: Data) -> None:
    """Set `total` to `cost` plus the matrix's first six rows, which are zero in the uncoupled lanes."""
    factors, direction = data.factors, data.direction
    for index in range(21):
        total.stiffness[index] = cost.stiffness[index] + factors[index]
    for index in range(6):
        total.force[index] = cost.force[index] + (direction[index] + data.force_residual[index])


@formula
def _write_root_solution(data: Data, state: BodyState) -> None:
    data.direction.write(0, state.acceleration_change)


@inlined
def _eliminate_body(model: Model, data: Data, index: int) -> None:
    body, cost, subtree_cost = model.bodies[index], data.costs[index], data.subtree_costs[index]
    child = body.first_child
    while child:
        _add_costs(subtree_cost, cost, data.subtree_costs[child])
        cost, child = subtree_cost, model.bodies[child].next_sibling
    if body.is_floating:
        is_coupled = to_bits(data.dofs[body.first_dof].is_coupled)
        if body.first_dof == 0 and not data.dofs[0].is_eliminated:
            # No rows precede these, so they can be solved in registers, which is faster than `matrix.py`.
            for dof in range(6):
                data.direction[dof] = 0.0
            matrix.eliminate_rows(data, 6)
            _add_root_rows(subtree_cost, cost, data)
            cost, is_coupled = subtree_cost, 0
        elif not data.dofs[body.first_dof].is_eliminated:
            _add_floating_rows(data, body.first_dof, cost)
        if is_coupled != _ALL_LANES:
            _solve_floating_body(data.bodies[index], cost)
    else:
        for dof in range(body.end_dof - 1, body.first_dof - 1, -1):
            _project_cost(cost, data.dofs[dof], data.force_residual[dof])
            if not body.first_child or to_bits(data.dofs[dof].is_coupled) != _ALL_LANES:
                _eliminate_dof(subtree_cost, cost, data.dofs[dof])
            cost = subtree_cost
            if not data.dofs[dof].is_eliminated:
                _add_coupled_row(model, data, dof)


@formula
def _substitute_dof(data: Data, index: int, parent_change: Spatial) -> Spatial:
    dof = data.dofs[index]
    change = (dof.force - dot_spatial(parent_change, dof.unit_force)) * dof.inverse_pivot
    data.direction[index] = change = prevent_masked_store(where(dof.is_coupled, data.direction[index], change))
    return parent_change + dof.motion * change


@formula
def _substitute_floating_body(data: Data, body: Body, state: BodyState) -> None:
    change = where(
        data.dofs[body.first_dof].is_coupled, data.direction.read(body.first_dof, 6), state.acceleration_change
    )
    state.acceleration_change = change = prevent_masked_store(change)
    data.direction.write(body.first_dof, change)


@helper
def minimize_cost(model: Model, data: Data) -> None:
    """Set `direction` and each body's `acceleration_change` to the minimum. Unmodified subtrees are not recomputed."""
    end_body = model.trees[data.last_tree].end_body
    for index in range(data.entry_count):
        data.factors[index] = data.hessian[index]
    for index in range(end_body - 1, model.first_moving_body - 1, -1):
        body = model.bodies[index]
        if data.costs[index].is_modified or not data.dofs[body.first_dof].is_eliminated:
            _eliminate_body(model, data, index)
            data.costs[index].is_modified, data.costs[body.parent].is_modified = 0, 1
    if data.entry_count:
        first_row = 6 if model.dofs[0].component == 0 and not data.dofs[0].is_eliminated else 0
        if first_row:
            _write_root_solution(data, data.bodies[model.first_moving_body])
        else:
            matrix.eliminate_rows(data, 0)
        matrix.substitute_rows(data, first_row)
    for index in range(model.first_moving_body, end_body):
        body = model.bodies[index]
        if body.is_floating:
            _substitute_floating_body(data, body, data.bodies[index])
            continue
        change = data.bodies[body.parent].acceleration_change
        for dof in range(body.first_dof, body.end_dof):
            change = _substitute_dof(data, dof, change)
        data.bodies[index].acceleration_change = change


@formula
def _convert_floating_body(data: Data, body: Body, state: BodyState) -> None:
    change = state.acceleration_change
    data.direction.write(body.first_dof, get_point_velocity(change, state.position - data.origin))
    data.direction.write(body.first_dof + 3, change[:3] @ state.rotation)


@helper
def convert_floating_dofs(model: Model, data: Data) -> None:
    """Express `direction` in MuJoCo's coordinates of a free joint."""
    for index in range(model.first_moving_body, model.trees[data.last_tree].end_body):
        if model.bodies[index].is_floating:
            _convert_floating_body(data, model.bodies[index], data.bodies[index])


@inlined
def solve_implicit_damping(model: Model, data: Data) -> None:
    """Set `direction` to (M + hB)⁻¹ hB · qacc, where h is the timestep and B the joint damping."""
    if data.entry_count:
        for index in range(data.matrix_dof_count):
            dof = data.dofs[data.matrix_dofs[index]]
            dof.is_coupled, dof.is_eliminated = 0, 1
        data.entry_count = data.has_default_layout = 0
    last_tree, data.last_tree = data.last_tree, min(data.last_tree, model.last_damped_tree)
    initialize_costs(model, data, data.empty_masks)
    for index in range(model.trees[data.last_tree].end_dof):
        damping = model.timestep * model.dofs[index].damping
        data.dofs[index].stiffness += damping
        data.force_residual[index] = data.qacc[index] * damping
    minimize_cost(model, data)
    convert_floating_dofs(model, data)
    for index in range(model.trees[data.last_tree].end_dof, model.trees[last_tree].end_dof):
        data.direction[index] = 0.0
    data.last_tree = last_tree
