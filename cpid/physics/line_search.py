"""Shortens a Newton step that overshoots the minimum of the cost along it, so that the active set cannot cycle."""

from cpid.core.jit import helper, inlined
from cpid.physics import articulated, edges
from cpid.physics.data import BodyState, Data, QuadraticCost
from cpid.physics.edges import Edges, LineSearch
from cpid.physics.formulas import formula, to_bits
from cpid.physics.lanes import where
from cpid.physics.model import Model
from cpid.physics.structs import LaneMask, Real

_REFINEMENT_COUNT = 12
"""Searches are rare, so they can be nearly exact, which stiff contacts need."""


@inlined
def _get_edges(data: Data, index: int) -> Edges:
    """Return the edges of the contacts, and then those of the limits."""
    if index < data.contact_count:
        return data.contacts[data.active_contacts[index]].edges
    return data.limits[data.active_limits[index - data.contact_count]].edges


@formula
def _compute_body_curvature(cost: QuadraticCost, state: BodyState) -> Real:
    step = state.acceleration_change - state.start_change
    return step @ articulated.multiply_stiffness(cost, step)


@formula
def _get_dof_step(data: Data, dof: int) -> Real:
    return data.direction[dof] - data.dofs[dof].start_change


@inlined
def _compute_descent_rate(model: Model, data: Data) -> None:
    """The step ends at the minimum of the quadratic model, so the rate equals the model's curvature along it."""
    search, extent = data.search, model.trees[data.last_tree]
    search.descent_rate = 0.0
    for body in range(model.first_moving_body, extent.end_body):
        search.descent_rate += _compute_body_curvature(data.costs[body], data.bodies[body])
    for row in range(extent.end_dof):
        dof, step = data.dofs[row], _get_dof_step(data, row)
        force = dof.stiffness * step
        for entry in range(dof.row_start, dof.row_start + (0 if dof.is_eliminated else dof.depth + 1)):
            column = data.columns[entry]
            force += data.hessian[entry] * _get_dof_step(data, column) * (1.0 if column == row else 2.0)
        search.descent_rate += force * step


@formula
def _set_model_derivatives(search: LineSearch) -> None:
    search.slope = (search.length - 1) * search.descent_rate
    search.curvature = search.descent_rate


@formula
def _refine_length(search: LineSearch) -> LaneMask:
    """Take a Newton step towards a slope of zero, or halve the bracket if that step would leave it.

    Return the lanes whose full step overshoots. The others keep it.
    """
    length, is_ascending = search.length, search.slope > 0
    is_overshooting = is_ascending | (length < 1)
    search.low, search.high = where(is_ascending, search.low, length), where(is_ascending, length, search.high)
    newton_length = length - search.slope / search.curvature
    is_in_bracket = (search.low <= newton_length) & (newton_length <= search.high)
    new_length = where(is_in_bracket, newton_length, 0.5 * (search.low + search.high))
    search.length = where(is_overshooting, new_length, length)
    return is_overshooting


@formula
def _advance_body(search: LineSearch, state: BodyState) -> None:
    state.start_change = edges.interpolate_step(search, state.start_change, state.acceleration_change)


@formula
def _advance_dof(data: Data, index: int) -> None:
    dof = data.dofs[index]
    dof.start_change = edges.interpolate_step(data.search, dof.start_change, data.direction[index])


@helper
def take_step(model: Model, data: Data, may_shorten: bool) -> None:
    """Move the start of the next step to the end of this one, or, if `may_shorten`, towards the minimum along it."""
    search, extent, constraint_count = data.search, model.trees[data.last_tree], data.contact_count + data.limit_count
    search.length, search.low, search.high = 1.0, 0.0, 1.0
    if may_shorten:
        _compute_descent_rate(model, data)
        for _ in range(_REFINEMENT_COUNT):
            _set_model_derivatives(search)
            for index in range(constraint_count):
                constraint_edges = _get_edges(data, index)
                if to_bits(constraint_edges.is_switching):
                    edges.correct_derivatives(constraint_edges, search)
            if not to_bits(_refine_length(search)):
                break
    for index in range(constraint_count):
        edges.shorten_step(_get_edges(data, index), search)
    for body in range(model.first_moving_body, extent.end_body):
        _advance_body(search, data.bodies[body])
    for dof in range(extent.end_dof):
        _advance_dof(data, dof)
