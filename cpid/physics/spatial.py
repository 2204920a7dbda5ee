"""Quaternions and Featherstone's spatial algebra, for formulas.

Spatial vectors use the world's axes and are taken about one origin, so nothing is transformed between bodies.
"""

from typing import Any

import numpy as np

from cpid.physics.lanes import compute_cos_sin_up_to_sign, sqrt, where
from cpid.physics.structs import Quaternion, Real, Rotation, Spatial, Vector

MIN_VALUE = 1e-15
"""MuJoCo's `mjMINVAL`, below which a vector's length counts as zero."""
ZERO = np.zeros(3)
X, Y, Z = np.eye(3)
SPATIAL_TRIANGLE = [(row, column) for row in range(6) for column in range(row + 1)]
"""The entries of a symmetric 6 × 6 matrix, in the order in which they are stored."""


def concatenate(*components: Any) -> Any:
    """Concatenate scalars and vectors into one vector."""
    return np.concatenate([np.atleast_1d(component) for component in components])


def cross(a: Vector, b: Vector) -> Vector:
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def normalize_vector(vector: Any, fallback: Any) -> Any:
    """Return `vector` scaled to length 1, or `fallback` where its length is zero."""
    squared_length = vector @ vector
    return where(squared_length < MIN_VALUE**2, fallback, vector * (1 / sqrt(squared_length)))


def multiply_quaternions(first: Quaternion, second: Quaternion) -> Quaternion:
    w, x, y, z = first
    return np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]) @ second


def invert_quaternion(quaternion: Quaternion) -> Quaternion:
    return concatenate(quaternion[0], -quaternion[1:])


def normalize_quaternion(quaternion: Quaternion) -> Quaternion:
    return normalize_vector(quaternion, np.array([1.0, 0.0, 0.0, 0.0]))


def axis_angle_to_quaternion(axis: Vector, angle: Real) -> Quaternion:
    """Return the quaternion of a rotation by `angle` radians about the unit vector `axis`."""
    cos, sin = compute_cos_sin_up_to_sign(0.5 * angle)
    return concatenate(cos, axis * sin)


def rotate_vector(quaternion: Quaternion, vector: Vector) -> Vector:
    doubled_cross = 2 * cross(quaternion[1:], vector)
    return vector + quaternion[0] * doubled_cross + cross(quaternion[1:], doubled_cross)


def quaternion_to_matrix(quaternion: Quaternion) -> Rotation:
    w, x, y, z = quaternion
    x2, y2, z2 = x + x, y + y, z + z
    return np.array(
        [
            [1 - y * y2 - z * z2, x * y2 - w * z2, x * z2 + w * y2],
            [x * y2 + w * z2, 1 - x * x2 - z * z2, y * z2 - w * x2],
            [x * z2 - w * y2, y * z2 + w * x2, 1 - x * x2 - y * y2],
        ]
    )


def get_point_velocity(motion: Spatial, point: Vector) -> Vector:
    """Return the linear velocity of the spatial `motion` at `point`, which is relative to the origin."""
    return motion[3:] + cross(motion[:3], point)


def make_spatial_force(point: Vector, force: Vector, torque: Vector = ZERO) -> Spatial:
    """Return the spatial force of `force` applied at `point`, plus `torque`."""
    return concatenate(torque + cross(point, force), force)


def dot_spatial(motion: Spatial, force: Spatial) -> Real:
    """Return `motion @ force`, summed in two halves, which shortens its chain of dependent instructions."""
    return motion[:3] @ force[:3] + motion[3:] @ force[3:]


def cross_motion(velocity: Spatial, motion: Spatial) -> Spatial:
    """Return the spatial cross product `velocity` × `motion`."""
    return concatenate(
        cross(velocity[:3], motion[:3]), cross(velocity[:3], motion[3:]) + cross(velocity[3:], motion[:3])
    )


def cross_force(velocity: Spatial, force: Spatial) -> Spatial:
    """Return the dual spatial cross product `velocity` ×* `force`."""
    return concatenate(cross(velocity[:3], force[:3]) + cross(velocity[3:], force[3:]), cross(velocity[:3], force[3:]))


def unpack_symmetric(triangle: Any) -> Any:
    """Return the symmetric matrix with this lower triangle, given row by row."""
    size = int(np.sqrt(2 * len(triangle)))
    matrix = np.empty((size, size), object)
    matrix[np.tril_indices(size)] = matrix.T[np.tril_indices(size)] = triangle
    return matrix


def add_outer_product(triangle: Any, first: Any, second: Any) -> Any:
    """Add the lower triangle of `first` times `second` transposed."""
    rows, columns = np.tril_indices(len(first))
    return triangle + first[rows] * second[columns]


def multiply_inertia(inertia: Any, motion: Spatial) -> Spatial:
    """Multiply by a rigid inertia: its mass, its first moment, then the triangle of its second moment."""
    mass, first_moment, second_moment = inertia[0], inertia[1:4], unpack_symmetric(inertia[4:])
    return concatenate(
        second_moment @ motion[:3] + cross(first_moment, motion[3:]),
        mass * motion[3:] - cross(first_moment, motion[:3]),
    )
