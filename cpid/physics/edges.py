"""Unilateral constraints: the edges of friction pyramids, and joint limits.

An edge costs ½ · weight · residual² while its residual is negative. The solver's quadratic model includes that term if
the edge is assumed active. Residuals are stored as components (n, t₁, …), whose edges are n + tᵢ and then n − tᵢ.
A joint limit has the single component and edge n.
"""

from functools import reduce
from typing import Annotated, Any

import numpy as np

from cpid.physics.formulas import formula, specialize_cases
from cpid.physics.lanes import maximum, minimum, prevent_masked_store, where
from cpid.physics.spatial import concatenate
from cpid.physics.structs import FloatArrayType, LaneMask, Real, Struct, Table, TableType, is_equal

_TOLERANCE = 1e-10
"""An edge with a smaller residual, in m/s², may be treated as either active or inactive."""
_COMPONENT_COUNTS = (1, 3, 6)
_PerComponent = Annotated[Table[Real], TableType(FloatArrayType(), 6)]
_PerEdge = Annotated[Table[Real], TableType(FloatArrayType(), 10)]


class Edges(Struct):
    """The edges of one contact or limit. They persist, so that the next evaluation can warm-start the active set."""

    component_count: int
    evaluation: int
    """The last evaluation in which they existed."""
    is_penetrating: LaneMask
    is_switching: LaneMask
    """The lanes in which the minimum of the quadratic model has a different active set."""
    weight: Real
    signs: _PerEdge
    """The assumed sign of each residual: −1 if the edge is active, 1 if it is inactive, and 0 if it does not exist."""
    offsets: _PerComponent
    """The components at the initial `qacc`."""
    components: _PerComponent
    """The components at the end of the Newton step."""
    start_components: _PerComponent
    """The components at the start of the Newton step, which only the line search uses."""


class LineSearch(Struct):
    """The state of the line search along one Newton step."""

    evaluation: int
    length: Real
    descent_rate: Real
    """The negated slope of the quadratic model at step length 0."""
    slope: Real
    curvature: Real
    """The first two derivatives of the true cost at `length`."""
    low: Real
    high: Real
    activity_changes: _PerEdge
    """For the latest edges: 1 if the edge has become active, −1 if it has become inactive, and otherwise 0."""


def expand_components(components: Any) -> Any:
    """Return the residual of each edge."""
    normal, tangential = components[0], components[1:]
    return concatenate(normal + tangential, normal - tangential) if len(tangential) else components


def initialize_edges(edges: Edges, is_penetrating: LaneMask, weight: Real, offsets: Any) -> None:
    edges.component_count = len(offsets)
    edges.weight = where(is_penetrating, weight, 0.0)
    edges.offsets.write(0, offsets)


@formula
def predict_active_set(edges: Edges, search: LineSearch, is_penetrating: LaneMask) -> None:
    """Set the signs from the residuals, in the lanes where the previous evaluation did not have these edges.

    The others keep their signs, because a substep changes the residuals far more than it changes the final active set.
    """
    has_warm_start = edges.is_penetrating & is_penetrating & is_equal(edges.evaluation + 1, search.evaluation)
    magnitude = where(is_penetrating, 1.0, 0.0)
    for count in specialize_cases(edges.component_count, _COMPONENT_COUNTS):
        for edge, residual in enumerate(expand_components(edges.offsets.read(0, count))):
            sign = where(has_warm_start, edges.signs[edge], where(residual < 0, -magnitude, magnitude))
            edges.signs[edge] = prevent_masked_store(sign)


def read_active_set(edges: Edges, component_count: int) -> Any:
    """Return 1 for each active edge, and 0 for the others."""
    return np.array([maximum(-sign, 0.0) for sign in edges.signs.read(0, max(2 * component_count - 2, 1))])


def set_components(edges: Edges, changes: Any) -> None:
    """Store the components after their `changes`, and mark the lanes whose active set is then wrong."""
    components = np.array([edges.offsets[index] + change for index, change in enumerate(changes)])
    edges.components.write(0, components)
    agreements = [edges.signs[edge] * residual for edge, residual in enumerate(expand_components(components))]
    edges.is_switching = reduce(minimum, agreements) < -_TOLERANCE


def _compute_activity_changes(edges: Edges, residuals: Any) -> Any:
    # Lanes that are within the tolerance must not change when another lane switches.
    threshold = where(edges.is_switching, 0.0, -np.inf)
    for edge, residual in enumerate(residuals):
        sign = edges.signs[edge]
        yield where(sign * residual < threshold, sign, 0.0)


def update_active_set(edges: Edges, component_count: int) -> Any:
    """Set the signs from `components`, and yield the change in each edge's activity."""
    residuals = expand_components(edges.components.read(0, component_count))
    for edge, change in enumerate(_compute_activity_changes(edges, residuals)):
        edges.signs[edge] -= 2 * change
        yield change


def interpolate_step(search: LineSearch, start: Any, end: Any) -> Any:
    """Return the value at `search.length`. A full step gives exactly `end`, whatever `start` is."""
    return prevent_masked_store(where(search.length < 1, start + (end - start) * search.length, end))


@formula
def correct_derivatives(edges: Edges, search: LineSearch) -> None:
    """Correct the cost's derivatives for the edges that have switched by `search.length`."""
    for count in specialize_cases(edges.component_count, _COMPONENT_COUNTS):
        start = edges.start_components.read(0, count)
        steps = expand_components(edges.components.read(0, count) - start)
        residuals = expand_components(start) + steps * search.length
        corrections = np.array(list(_compute_activity_changes(edges, residuals))) * steps
        search.slope += edges.weight * (corrections @ residuals)
        search.curvature += edges.weight * (corrections @ steps)


@formula
def shorten_step(edges: Edges, search: LineSearch) -> None:
    """Move the components to `search.length`, which becomes the start of the next step."""
    for count in specialize_cases(edges.component_count, _COMPONENT_COUNTS):
        for index in range(count):
            component = interpolate_step(search, edges.start_components[index], edges.components[index])
            edges.start_components[index] = edges.components[index] = component


def compute_total_force(edges: Edges) -> Any:
    """Yield the sum of the edge forces."""
    for count in specialize_cases(edges.component_count, _COMPONENT_COUNTS):
        residuals = expand_components(edges.components.read(0, count))
        yield -edges.weight * sum(minimum(residual, 0.0) for residual in residuals)
