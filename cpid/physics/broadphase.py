"""Conservative overlap tests on bounding volumes. Each returns the lanes in which two geoms may be in contact."""

import numpy as np

from cpid.physics.data import Data, GeomState
from cpid.physics.formulas import formula
from cpid.physics.kinematics import get_orientation
from cpid.physics.lanes import clip, maximum, sqrt
from cpid.physics.model import Geom, GeomPair, PairGroup
from cpid.physics.spatial import Z
from cpid.physics.structs import LaneMask, Real, Vector

BOUND_PADDING = 1e-5
"""Padding of every bound in meters, far larger than any rounding error."""


def _is_within_radius(offset: Vector, radius: Real) -> LaneMask:
    return offset @ offset < radius * radius


@formula
def check_tree_spheres(pair_group: PairGroup, data: Data) -> LaneMask:
    """Test the bounding spheres of two kinematic trees."""
    return _is_within_radius(
        data.bodies[pair_group.first_root].position - data.bodies[pair_group.second_root].position,
        pair_group.bounding_radius,
    )


@formula
def check_spheres(pair: GeomPair, first: GeomState, second: GeomState) -> LaneMask:
    """Test the bounding spheres of two geoms."""
    return _is_within_radius(first.center - second.center, pair.bounding_radius)


@formula
def check_capsules(
    pair: GeomPair, first: Geom, second: Geom, first_state: GeomState, second_state: GeomState
) -> LaneMask:
    """Test the bounding capsules. The closest points are found on the infinite axes, then clipped to the segments."""
    offset, cosine = second_state.center - first_state.center, first_state.axis @ second_state.axis
    first_projection, second_projection = offset @ first_state.axis, offset @ second_state.axis
    first_parameter = (first_projection - cosine * second_projection) / maximum(1 - cosine * cosine, 1e-12)
    first_parameter = clip(first_parameter, -first.half_length, first.half_length)
    second_parameter = clip(cosine * first_parameter - second_projection, -second.half_length, second.half_length)
    first_parameter = clip(cosine * second_parameter + first_projection, -first.half_length, first.half_length)
    separation = offset + second_state.axis * second_parameter - first_state.axis * first_parameter
    return _is_within_radius(separation, first.capsule_radius + second.capsule_radius + pair.margin + BOUND_PADDING)


def _compute_extent(geom: Geom, local_direction: Vector) -> Real:
    """Return the support distance of `geom` from its center along `local_direction`, a unit vector in its frame."""
    x, y, _ = local_direction
    return abs(local_direction) @ geom.half_sides + geom.disc_radius * sqrt(x * x + y * y) + geom.sphere_radius


@formula
def check_face_axes(
    pair: GeomPair, first: Geom, second: Geom, first_state: GeomState, second_state: GeomState, data: Data
) -> LaneMask:
    """Test the face normals of the oriented bounding box of `first` as separating axes."""
    rotation = get_orientation(first.frame, data)
    offset = (second_state.center - first_state.center) @ rotation
    relative_rotation = rotation.T @ get_orientation(second.frame, data)
    half_extents = first.half_sides + first.disc_radius * np.array([1.0, 1.0, 0.0]) + first.sphere_radius
    x, y, z = (
        abs(offset[axis]) - half_extents[axis] - _compute_extent(second, relative_rotation[axis]) for axis in range(3)
    )
    return maximum(maximum(x, y), z) < pair.margin + BOUND_PADDING


@formula
def check_sphere_and_box(
    pair: GeomPair, sphere: Geom, box: Geom, sphere_state: GeomState, box_state: GeomState, data: Data
) -> LaneMask:
    """Test a sphere against the oriented bounding box of a box or a mesh."""
    offset = (sphere_state.center - box_state.center) @ data.bodies[box.frame.body].rotation @ box.frame.rotation
    gaps = np.array([maximum(gap, 0.0) for gap in abs(offset) - box.half_sides])
    return _is_within_radius(gaps, sphere.sphere_radius + pair.margin + BOUND_PADDING)


@formula
def check_floor_sphere(pair: GeomPair, state: GeomState) -> LaneMask:
    """Test a geom's bounding sphere against the floor."""
    return state.center[2] < pair.bounding_radius


@formula
def check_floor_support(pair: GeomPair, geom: Geom, state: GeomState, data: Data) -> LaneMask:
    """Test a geom's support point against the floor."""
    return state.center[2] - _compute_extent(geom, Z @ get_orientation(geom.frame, data)) < pair.margin + BOUND_PADDING
