"""The contact of a cylinder with a box, by Minkowski portal refinement (Snethen, Game Programming Gems 7, 2008).

The shapes overlap if their Minkowski difference contains the origin. A portal is a triangle of its support points that
the ray from its center to the origin crosses, and each iteration moves the portal outward. The result depends on the
sequence of portals, so every decision and threshold is that of MuJoCo's `nativeccd="disable"`.

All vectors are in the cylinder's frame. Degenerate and slowly converging cases are left to MuJoCo.
"""

import sys
from functools import reduce
from typing import Any

import numpy as np

from cpid.core.jit import helper
from cpid.physics.broadphase import BOUND_PADDING
from cpid.physics.data import Contact, Data, GeomState, Portal
from cpid.physics.formulas import formula, to_bits, to_mask
from cpid.physics.kinematics import get_orientation
from cpid.physics.lanes import clip, minimum, prevent_masked_store, sqrt, where
from cpid.physics.model import Geom, GeomPair, Model
from cpid.physics.spatial import MIN_VALUE, ZERO, Z, concatenate, cross
from cpid.physics.structs import LaneMask, Real, Vector

_EPSILON = sys.float_info.epsilon


def _normalize(vector: Any) -> Any:
    return vector * (1 / sqrt(vector @ vector))


def _apply_sign(sign: Real, magnitude: Real) -> Real:
    return where(sign > 0, magnitude, 0.0) - where(sign < 0, magnitude, 0.0)


def _compute_normal(first: Vector, second: Vector, third: Vector) -> Vector:
    return _normalize(cross(second - first, third - first))


def _replace_vertex(portal: Portal, name: str, lane_mask: LaneMask) -> None:
    setattr(portal, name, prevent_masked_store(where(lane_mask, portal.support, getattr(portal, name))))


@formula
def _initialize_portal(
    portal: Portal, cylinder: Geom, box: Geom, cylinder_state: GeomState, box_state: GeomState, data: Data
) -> None:
    portal.cylinder_rotation = rotation = get_orientation(cylinder.frame, data)
    portal.box_rotation = rotation.T @ get_orientation(box.frame, data)
    portal.center = (cylinder_state.center - box_state.center) @ rotation


@formula
def _is_separated(portal: Portal) -> LaneMask:
    return portal.support[:3] @ portal.direction < -BOUND_PADDING


@formula
def _aim_at_origin(portal: Portal) -> None:
    portal.direction = _normalize(-portal.center)


@formula
def _store_axis(contact: Contact, portal: Portal, lane_mask: LaneMask) -> None:
    contact.separating_axis = prevent_masked_store(where(lane_mask, portal.direction, contact.separating_axis))


@formula
def _set_support(portal: Portal, cylinder: Geom, box: Geom, margin: float) -> LaneMask:
    direction, rotation = portal.direction, portal.box_rotation
    length = sqrt(direction[:2] @ direction[:2])
    radial = direction[:2] * where(length > MIN_VALUE, cylinder.size[0] / length, 0.0)
    padding = direction * (0.5 * margin)
    point = concatenate(radial, _apply_sign(direction[2], cylinder.size[1])) + padding
    corner = rotation @ np.array(list(map(_apply_sign, direction @ rotation, box.size, strict=True)))
    support = corner + padding + portal.center + point
    portal.support = concatenate(support, point)
    return support @ direction > _EPSILON


@helper
def _find_support(portal: Portal, cylinder: Geom, box: Geom, margin: float) -> int:
    """Set `support` to the farthest point along `direction`, and return the lanes in which it is past the origin."""
    return to_bits(_set_support(portal, cylinder, box, margin))


@formula
def _set_first_vertex(portal: Portal) -> LaneMask:
    """Return the lanes in which it is not collinear with the center and the origin."""
    portal.first = portal.support
    normal = cross(portal.center, portal.first[:3])
    portal.direction = _normalize(normal)
    return normal @ normal > _EPSILON


@formula
def _set_second_vertex(portal: Portal) -> None:
    first, second = portal.first, portal.support
    normal = _compute_normal(portal.center, first[:3], second[:3])
    is_reversed = normal @ portal.center > 0
    portal.second = where(is_reversed, first, second)
    portal.first = prevent_masked_store(where(is_reversed, second, first))
    portal.direction = where(is_reversed, -normal, normal)


@formula
def _set_third_vertex(portal: Portal, lane_mask: LaneMask) -> LaneMask:
    """Return the lanes in which the ray misses the triangle, so that the support point replaces another vertex."""
    center, third = portal.center, portal.support[:3]
    misses_first_side = lane_mask & (cross(portal.first[:3], third) @ center <= -_EPSILON)
    misses_second_side = lane_mask & ~misses_first_side & (cross(third, portal.second[:3]) @ center <= -_EPSILON)
    for name, is_replaced in (("first", misses_second_side), ("second", misses_first_side), ("third", lane_mask)):
        _replace_vertex(portal, name, is_replaced)
    portal.direction = _compute_normal(center, portal.first[:3], portal.second[:3])
    return misses_first_side | misses_second_side


@formula
def _set_portal_normal(portal: Portal) -> LaneMask:
    """Return the lanes in which the portal is past the origin, which proves an overlap."""
    portal.direction = normal = _compute_normal(portal.first[:3], portal.second[:3], portal.third[:3])
    return normal @ portal.first[:3] > -_EPSILON


@formula
def _advance_portal(portal: Portal, lane_mask: LaneMask, tolerance: float) -> LaneMask:
    """Replace a vertex in the lanes where the support point is over `tolerance` past the portal, and return them."""
    support, vertices = portal.support[:3], [vertex[:3] for vertex in (portal.first, portal.second, portal.third)]
    gain = reduce(minimum, [(support - vertex) @ portal.direction for vertex in vertices])
    is_advancing, divider = lane_mask & (gain > tolerance), cross(support, portal.center)
    first_side, second_side, third_side = (vertex @ divider > 0 for vertex in vertices)
    replaces_second, replaces_third = ~first_side & third_side, first_side & ~second_side
    _replace_vertex(portal, "first", is_advancing & ~(replaces_second | replaces_third))
    _replace_vertex(portal, "second", is_advancing & replaces_second)
    _replace_vertex(portal, "third", is_advancing & replaces_third)
    return is_advancing


def _find_nearest_point(first: Vector, second: Vector, third: Vector) -> Vector:
    """Return the point of a triangle that is nearest to the origin."""

    def select_nearer(point: Vector, other: Vector) -> Vector:
        return where(other @ other < point @ point, other, point)

    side_points = [
        start + (end - start) * clip(start @ (start - end) / ((end - start) @ (end - start)), 0.0, 1.0)
        for start, end in ((first, second), (first, third), (second, third))
    ]
    u, v = second - first, third - first
    determinant = (u @ u) * (v @ v) - (u @ v) * (u @ v)
    u_weight = ((first @ v) * (u @ v) - (first @ u) * (v @ v)) / determinant
    v_weight = -(u_weight * (u @ v) + first @ v) / (v @ v)
    is_interior = minimum(minimum(u_weight, v_weight), 1 - u_weight - v_weight) > -_EPSILON
    return where(
        is_interior & (abs(determinant) > _EPSILON),
        first + u * u_weight + v * v_weight,
        reduce(select_nearer, side_points),
    )


@formula
def _write_contact(
    portal: Portal, cylinder: Geom, state: GeomState, data: Data, margin: float, is_overlapping: LaneMask
) -> LaneMask:
    """Write the contact as the first candidate, and return the lanes of `is_overlapping` that are not degenerate."""
    center, vertices = portal.center, [portal.first, portal.second, portal.third]
    first, second, third = (vertex[:3] for vertex in vertices)
    nearest = _find_nearest_point(first, second, third)
    depth = sqrt(nearest @ nearest)
    # The origin's barycentric coordinates among the center and the vertices locate it within the cylinder.
    weights = np.array([cross(*side) @ center for side in ((third, second), (first, third), (second, first))])
    total_weight = cross(first, second) @ third + weights.sum()
    point = weights @ np.array(vertices)[:, 3:] * (1 / total_weight)
    # MuJoCo makes the normal radial unless the point is near a cap.
    (radius, half_length, _), axis_distance = cylinder.size, sqrt(point[:2] @ point[:2])
    is_near_cap = (abs(point[2]) > 0.95 * half_length) | (
        half_length - abs(point[2]) < 0.25 * abs(radius - axis_distance)
    )
    normal = where(is_near_cap, nearest * (1 / depth), concatenate(point[:2] * (1 / axis_distance), 0.0))
    is_regular = is_overlapping & (minimum(minimum(depth, total_weight), axis_distance) > MIN_VALUE)
    rotation = portal.cylinder_rotation
    candidate = concatenate(margin - depth, state.center + rotation @ point, rotation @ normal)
    data.candidates.write(0, concatenate(where(is_regular, candidate, concatenate(1e3, ZERO, Z)), ZERO))
    return is_regular


@helper
def find_contact(model: Model, data: Data, pair: GeomPair, lane_bits: int) -> tuple[int, int]:
    """Return the number of candidates written, and the lanes of `lane_bits` whose contact MuJoCo has to find."""
    first, second = (pair.second, pair.first) if pair.is_swapped else (pair.first, pair.second)
    portal, cylinder, box = data.portal, model.geoms[first], model.geoms[second]
    _initialize_portal(portal, cylinder, box, data.geoms[first], data.geoms[second], data)
    # Any direction is a valid test for separation, so it does not matter which world stored this one.
    contact = data.contacts[pair.first_contact]
    portal.direction = contact.separating_axis
    _find_support(portal, cylinder, box, pair.margin)
    lane_bits &= ~to_bits(_is_separated(portal))
    if not lane_bits:
        return 0, 0

    _aim_at_origin(portal)
    is_separated = ~_find_support(portal, cylinder, box, pair.margin)
    is_regular = to_bits(_set_first_vertex(portal))
    unresolved_bits, lane_bits = lane_bits & ~is_regular, lane_bits & is_regular & ~is_separated
    lane_bits &= _find_support(portal, cylinder, box, pair.margin)
    _set_second_vertex(portal)

    searching_bits = lane_bits
    for _ in range(pair.max_portal_iterations):
        if not searching_bits:
            break
        lane_bits &= ~searching_bits | _find_support(portal, cylinder, box, pair.margin)
        searching_bits = to_bits(_set_third_vertex(portal, to_mask(searching_bits & lane_bits)))
    unresolved_bits |= searching_bits

    advancing_bits, overlapping_bits = lane_bits & ~searching_bits, 0
    for _ in range(pair.max_portal_iterations):
        if not advancing_bits:
            break
        overlapping_bits |= advancing_bits & to_bits(_set_portal_normal(portal))
        advancing_bits &= overlapping_bits | _find_support(portal, cylinder, box, pair.margin)
        advancing_bits = to_bits(_advance_portal(portal, to_mask(advancing_bits), pair.portal_tolerance))
    _store_axis(contact, portal, to_mask(lane_bits))
    if not overlapping_bits:
        return 0, unresolved_bits | advancing_bits
    converged_bits = overlapping_bits & ~advancing_bits
    is_regular_contact = _write_contact(portal, cylinder, data.geoms[first], data, pair.margin, to_mask(converged_bits))
    return 1, unresolved_bits | advancing_bits | (converged_bits & ~to_bits(is_regular_contact))
