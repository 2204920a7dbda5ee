"""Contacts as constraints. MuJoCo makes friction a pyramid, with two edges for each direction of friction.

With n the acceleration along the normal and t that along a direction with coefficient μ, the edges are n ± μ t.
"""

from collections.abc import Iterator
from itertools import product
from operator import mul
from typing import Any

import numpy as np

from cpid.core.jit import inlined
from cpid.physics import edges
from cpid.physics.data import Contact, Data, QuadraticCost
from cpid.physics.formulas import formula, specialize_cases
from cpid.physics.impedance import evaluate_soft_constraint
from cpid.physics.model import CAPSULE, GeomPair
from cpid.physics.spatial import (
    MIN_VALUE,
    SPATIAL_TRIANGLE,
    X,
    Z,
    concatenate,
    cross,
    get_point_velocity,
    make_spatial_force,
)
from cpid.physics.structs import LaneMask, Real, Spatial

# A variant is a kind of contact frame plus a number of components. The more of a frame is constant, the less it costs.
_FIXED_FRAME, _HORIZONTAL_FRAME, _GENERAL_FRAME = _FRAMES = 0, 8, 16
_COMPONENT_COUNTS = (3, 6)


@inlined
def get_variant(pair: GeomPair, second_kind: int) -> int:
    """Return the variant of the contact formulas for `pair`, whose second geom has the type `second_kind`."""
    frame = _GENERAL_FRAME if pair.function else _HORIZONTAL_FRAME if second_kind == CAPSULE else _FIXED_FRAME
    return frame + 1 + pair.friction_directions


def _add_products(total: Any, first: Any, second: Any) -> Any:
    """Return `total + first @ second`, as one chain of fused multiply-adds."""
    return sum(map(mul, first, second, strict=True), total)


class _FrictionPyramid:
    """The friction pyramid of a contact, specialized at compile time to one variant."""

    def __init__(self, contact: Contact, pair: GeomPair, frame: int, component_count: int) -> None:
        self.contact, self.is_floor_contact, self.component_count = contact, frame != _GENERAL_FRAME, component_count
        self.friction, self.axes = pair.friction[: component_count - 1], contact.axes
        if self.is_floor_contact:
            tangent = X if frame == _FIXED_FRAME else concatenate(self.axes[1, :2], 0.0)
            self.axes = np.array([Z, tangent, cross(Z, tangent)])

    def get_relative_motion(self, data: Data, field: str) -> Spatial:
        body_motion = getattr(data.bodies[self.contact.body], field)
        return (
            body_motion if self.is_floor_contact else body_motion - getattr(data.bodies[self.contact.other_body], field)
        )

    def project_motion(self, motion: Spatial) -> Any:
        """Return the components of `motion`: n, then μ t for each direction."""
        components = concatenate(self.axes @ get_point_velocity(motion, self.contact.point), self.axes @ motion[:3])
        return components[: self.component_count] * concatenate(1.0, self.friction)

    def accumulate_edges(self, cost: QuadraticCost, activities: Any) -> None:
        """Add each edge's cost to `cost`, multiplied by its entry of `activities`."""
        point, axes, weight = self.contact.point, self.axes, self.contact.edges.weight
        positive, negative = activities.reshape(2, -1)
        sums, differences = positive + negative, positive - negative
        scaled_friction, padding = self.friction * weight, np.zeros(6 - self.component_count)

        # The force and the stiffness at the contact point, first in the contact's axes.
        normal, *tangential = self.contact.edges.offsets.read(0, self.component_count)
        normal_gradient = weight * (sums.sum() * normal + differences @ tangential)
        gradient = concatenate(normal_gradient, scaled_friction * (differences * normal + sums * tangential), padding)
        for index, value in enumerate(make_spatial_force(point, gradient[:3] @ axes, gradient[3:] @ axes)):
            cost.force[index] -= value
        diagonal = concatenate(weight * sums.sum(), scaled_friction * self.friction * sums, padding)
        normal_column = concatenate(0.0, scaled_friction * differences, padding)
        sliding, turning = normal_column[:3] @ axes, normal_column[3:] @ axes
        linear = axes.T * diagonal[:3] @ axes + np.outer(axes[0], sliding) + np.outer(sliding, axes[0])
        for index, (row, column) in enumerate(SPATIAL_TRIANGLE):
            if column >= 3:
                cost.stiffness[index] += linear[row - 3, column - 3]

        # The parallel-axis theorem moves the stiffness to the origin. One row at a time needs the fewest registers.
        moment_arm = np.array([cross(point, axis) for axis in np.eye(3)]).T
        normal_moment = cross(point, axes[0])
        for row in range(3):
            coupling = _add_products(turning[row] * axes[0], moment_arm[row], linear)
            for column in range(3):
                cost.stiffness[SPATIAL_TRIANGLE.index((3 + column, row))] += coupling[column]
            factors = concatenate(coupling, normal_moment[row], axes[:, row] * diagonal[3:])
            for column in range(row + 1):
                index, others = (
                    SPATIAL_TRIANGLE.index((row, column)),
                    (moment_arm[column], turning[column], axes[:, column]),
                )
                cost.stiffness[index] = _add_products(cost.stiffness[index], factors, concatenate(*others))
        cost.is_modified = 1


def _specialize_pyramid(contact: Contact, pair: GeomPair) -> Iterator[_FrictionPyramid]:
    variants = {frame + count: (frame, count) for frame, count in product(_FRAMES, _COMPONENT_COUNTS)}
    for variant in specialize_cases(contact.variant, tuple(variants)):
        yield _FrictionPyramid(contact, pair, *variants[variant])


@formula
def prepare_edges(contact: Contact, pair: GeomPair, data: Data) -> LaneMask:
    """Compute the weight of the edges and their residuals at `qacc`, and return the lanes in which they exist."""
    error = contact.distance - pair.margin
    weight, error_term = evaluate_soft_constraint(pair.solver_params, error)
    # MuJoCo reports a contact at zero distance but gives it no force. The threshold makes that robust to rounding.
    is_penetrating = contact.is_present & (error < -MIN_VALUE)
    for pyramid in _specialize_pyramid(contact, pair):
        velocity = pyramid.get_relative_motion(data, "velocity")
        offsets = pyramid.project_motion(
            pyramid.get_relative_motion(data, "acceleration") + velocity * pair.solver_params.damping
        )
        offsets[0] += error_term
        edges.initialize_edges(contact.edges, is_penetrating, weight, offsets)
    return is_penetrating


@formula
def evaluate_edges(contact: Contact, pair: GeomPair, data: Data) -> None:
    """Compute the residuals after the bodies' `acceleration_change`."""
    for pyramid in _specialize_pyramid(contact, pair):
        changes = pyramid.project_motion(pyramid.get_relative_motion(data, "acceleration_change"))
        edges.set_components(contact.edges, changes)


@formula
def activate_edges(contact: Contact, data: Data) -> None:
    """Write the predicted active set to `activity_changes`."""
    for count in specialize_cases(contact.edges.component_count, _COMPONENT_COUNTS):
        data.search.activity_changes.write(0, edges.read_active_set(contact.edges, count))


@formula
def switch_edges(contact: Contact, data: Data) -> None:
    """Update the active set, and write the difference to `activity_changes`."""
    for count in specialize_cases(contact.edges.component_count, _COMPONENT_COUNTS):
        data.search.activity_changes.write(0, edges.update_active_set(contact.edges, count))


@formula
def accumulate_edges(contact: Contact, pair: GeomPair, data: Data) -> None:
    """Apply `activity_changes` to the quadratic cost of the contact's body or body pair."""
    for pyramid in _specialize_pyramid(contact, pair):
        activities = data.search.activity_changes.read(0, 2 * pyramid.component_count - 2)
        pyramid.accumulate_edges(data.costs[contact.cost_index], activities)


def compute_normal_force(contact: Contact, data: Data) -> Iterator[Real]:
    """Yield the contact's normal force. It is valid after the solver has converged."""
    return edges.compute_total_force(contact.edges)
