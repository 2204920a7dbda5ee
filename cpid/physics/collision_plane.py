"""Contact points of a sphere, capsule, cylinder or box with the floor plane z = 0, identical to MuJoCo's.

Each shape has a few candidate points, ordered so that the worlds of a group tend to use the same indices.
"""

import math

import numpy as np

from cpid.physics.data import Contact, Data, GeomState
from cpid.physics.formulas import formula, specialize_cases
from cpid.physics.kinematics import get_orientation
from cpid.physics.lanes import where
from cpid.physics.model import BOX, CAPSULE, CYLINDER, SPHERE, Geom, GeomPair
from cpid.physics.spatial import X, Z, concatenate, cross, normalize_vector
from cpid.physics.structs import LaneMask, Vector

CANDIDATE_COUNTS = {SPHERE: 1, CAPSULE: 2, CYLINDER: 4, BOX: 4}


def _find_sphere_points(geom: Geom, state: GeomState, data: Data) -> list[Vector]:
    return [state.center - Z * geom.size[0]]


def _orient_axis_downward(axis: Vector) -> Vector:
    return where(axis[2] > 0, -axis, axis)


def _find_capsule_points(geom: Geom, state: GeomState, data: Data) -> list[Vector]:
    lowest_center, half_axis = state.center - Z * geom.size[0], _orient_axis_downward(state.axis) * geom.size[1]
    return [lowest_center + half_axis, lowest_center - half_axis]


def _find_cylinder_points(geom: Geom, state: GeomState, data: Data) -> list[Vector]:
    """Return the lowest point of each rim, and two more that make a triangle on the lower one."""
    axis = _orient_axis_downward(state.axis)
    radial = normalize_vector(axis * axis[2] - Z, fallback=get_orientation(geom.frame, data)[:, 0]) * geom.size[0]
    lower, upper = (state.center + axis * (side * geom.size[1]) for side in (1, -1))
    lateral = cross(radial, axis) * (math.sqrt(3) / 2)
    return [lower + radial, upper + radial, lower - 0.5 * radial + lateral, lower - 0.5 * radial - lateral]


def _find_box_points(geom: Geom, state: GeomState, data: Data) -> list[Vector]:
    """Return the lower end of each of the four diagonals."""
    half_sides = get_orientation(geom.frame, data) * geom.size
    return [state.center + _orient_axis_downward(half_sides @ np.array([x, y, -1.0])) for y in (-1, 1) for x in (-1, 1)]


_POINT_FUNCTIONS = {
    SPHERE: _find_sphere_points,
    CAPSULE: _find_capsule_points,
    CYLINDER: _find_cylinder_points,
    BOX: _find_box_points,
}


@formula
def find_candidates(geom: Geom, state: GeomState, data: Data) -> None:
    """Write the points of a geom that could touch the floor into `data.candidates`."""
    for kind in specialize_cases(geom.kind, tuple(_POINT_FUNCTIONS)):
        data.candidates.write(0, concatenate(*_POINT_FUNCTIONS[kind](geom, state, data)))


@formula
def is_within_margin(pair: GeomPair, data: Data, start: int) -> LaneMask:
    """Return the lanes in which the candidate at offset `start` is within the pair's margin of the floor."""
    return data.candidates[start + 2] <= pair.margin


@formula
def fill_contact(contact: Contact, geom: Geom, state: GeomState, data: Data, start: int) -> None:
    """Set the distance, point and frame of `contact` from the candidate at offset `start`."""
    x, y, contact.distance = data.candidates.read(start, 3)
    contact.point = np.array([x, y, 0.5 * contact.distance]) - data.origin
    for kind in specialize_cases(geom.kind, tuple(_POINT_FUNCTIONS)):
        # A friction pyramid is not rotationally symmetric, so the tangents matter. A capsule's first follows its axis.
        tangent = concatenate(normalize_vector(state.axis[:2], fallback=X[:2]), 0.0) if kind == CAPSULE else X
        contact.axes = np.array([Z, tangent, cross(Z, tangent)])
