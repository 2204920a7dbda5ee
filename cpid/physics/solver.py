"""Newton's method for the accelerations.

MuJoCo defines them as the minimum of a strictly convex cost, so any solver that converges finds the same ones:

    ½ (a − a₀)ᵀ M (a − a₀)  +  Σ ½ weight · min(0, residual(a))²

Here a₀ is the acceleration without constraints, and the sum is over edges. The cost is quadratic for a fixed active
set, so if the minimum of that quadratic model has the same active set, it is the solution. Otherwise the model is
updated only for the edges that switched. A contact's stiffness adds to its body's spatial inertia, and `articulated.py`
finds each minimum. The first model uses a predicted active set; see `edges.predict_active_set`.
"""

from cpid.core.jit import helper, inlined
from cpid.physics import articulated, constraint, contacts, line_search, matrix
from cpid.physics.data import BodyPair, Data, DofState, QuadraticCost
from cpid.physics.formulas import formula, to_bits
from cpid.physics.model import Model
from cpid.physics.spatial import SPATIAL_TRIANGLE
from cpid.physics.structs import Real, Spatial


@formula
def _clear_cost(cost: QuadraticCost) -> None:
    cost.stiffness.write(0, [0.0] * 21)
    cost.force.write(0, [0.0] * 6)
    cost.is_modified = 0


@formula
def _project_force(cost: QuadraticCost, dof: DofState) -> Real:
    return dof.motion @ cost.force.read(0, 6)


@inlined
def _get_unknown(model: Model, data: Data, dof: int) -> DofState:
    """Return the state whose `motion` is that of the solver's unknown for `dof`."""
    component = model.dofs[dof].component
    return data.dofs[dof] if component < 0 else data.unit_dofs[component]


@inlined
def _pop_highest_dof(model: Model, body_dof: int, other_dof: int) -> tuple[int, float, int, int]:
    """Return the highest dof of two ancestor chains, +1 or −1 for its chain, and both chains with it removed."""
    if body_dof > other_dof:
        return body_dof, 1.0, model.dofs[body_dof].parent, other_dof
    return other_dof, -1.0, body_dof, model.dofs[other_dof].parent


@formula
def _add_floating_block(data: Data, first_dof: int, cost: QuadraticCost) -> None:
    dofs, hessian = [data.dofs[first_dof + component] for component in range(6)], data.hessian
    for index, (row, column) in enumerate(SPATIAL_TRIANGLE):
        hessian[dofs[row].row_start + dofs[column].depth] += cost.stiffness[index]
    for row in range(6):
        data.force_residual[first_dof + row] += cost.force[row]


@formula
def _add_floating_column(data: Data, first_dof: int, column: DofState, force: Spatial) -> None:
    for component in range(6):
        data.hessian[data.dofs[first_dof + component].row_start + column.depth] += force[component]


@helper
def _apply_pair_cost(model: Model, data: Data, body_pair: BodyPair, cost: QuadraticCost) -> None:
    """Move a body pair's cost to the dofs that move exactly one of the two bodies."""
    body = model.bodies[body_pair.body]
    body_dof, other_dof = body.end_dof - 1, model.bodies[body_pair.other_body].end_dof - 1
    if body.is_floating:  # The motions of its unknowns are unit vectors, so its rows need no projection.
        _add_floating_block(data, body.first_dof, cost)
        body_dof = -1
    while body_dof != other_dof:
        first, second = body_dof, other_dof
        row, sign, body_dof, other_dof = _pop_highest_dof(model, body_dof, other_dof)
        unknown = _get_unknown(model, data, row)
        data.force_residual[row] += _project_force(cost, unknown) * sign
        force = articulated.multiply_stiffness(cost, unknown.motion) * sign
        if body.is_floating:
            _add_floating_column(data, body.first_dof, data.dofs[row], force)
        while first != second:
            column, sign, first, second = _pop_highest_dof(model, first, second)
            entry = _get_unknown(model, data, column).motion @ force
            data.hessian[matrix.get_entry_index(data, row, column)] += entry * sign
    _clear_cost(cost)


@helper
def _update_model(model: Model, data: Data, iteration: int) -> None:
    """Add the predicted active set to the quadratic model, or after the first iteration the edges that switched."""
    for index in range(data.contact_count):
        contact = data.contacts[data.active_contacts[index]]
        if iteration == 0:
            contacts.activate_edges(contact, data)
        elif to_bits(contact.edges.is_switching):
            contacts.switch_edges(contact, data)
        else:
            continue
        contacts.accumulate_edges(contact, model.pairs[contact.pair], data)
    for index in range(data.limit_count):
        limit = data.limits[data.active_limits[index]]
        if iteration == 0:
            constraint.activate_limit(limit, data)
        elif to_bits(limit.edges.is_switching):
            constraint.switch_limit(limit, data)
    for index in range(data.body_pair_count):
        if data.costs[data.first_pair_cost + index].is_modified:
            _apply_pair_cost(model, data, data.body_pairs[index], data.costs[data.first_pair_cost + index])


@inlined
def _evaluate_edges(model: Model, data: Data, lane_bits: int) -> int:
    """Compute the residuals at the minimum of the model, and return the lanes in which its active set is wrong.

    The minimum has changed only in the lanes of `lane_bits`.
    """
    is_switching = 0
    for index in range(data.contact_count):
        contact = data.contacts[data.active_contacts[index]]
        if to_bits(contact.is_present) & lane_bits:
            contacts.evaluate_edges(contact, model.pairs[contact.pair], data)
            is_switching |= to_bits(contact.edges.is_switching)
    for index in range(data.limit_count):
        limit = data.limits[data.active_limits[index]]
        constraint.evaluate_limit(limit, data)
        is_switching |= to_bits(limit.edges.is_switching)
    return is_switching


@inlined
def solve_constraints(model: Model, data: Data) -> None:
    """Move `qacc` to the minimum of the cost.

    The model of a converged world does not change, so further iterations for other lanes reproduce its minimum exactly.
    """
    iterating_bits = to_bits(data.awake[0])
    for iteration in range(model.max_iterations):
        _update_model(model, data, iteration)
        articulated.minimize_cost(model, data)
        iterating_bits = _evaluate_edges(model, data, iterating_bits)
        if not iterating_bits:
            break
        if iteration >= data.full_step_count - 1:
            line_search.take_step(model, data, iteration >= data.full_step_count)
    articulated.convert_floating_dofs(model, data)
    for dof in range(model.trees[data.last_tree].end_dof):
        data.qacc[dof] += data.direction[dof]
