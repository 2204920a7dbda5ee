"""Contact points between two convex geoms, from MuJoCo's collision functions, one world at a time.

Those functions branch heavily, so vectorizing them would gain little, and `broadphase.py` keeps the calls rare.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from numba import types

from cpid.core.jit import helper, make_c_caller
from cpid.physics.data import CANDIDATE_SIZE, Contact, Data
from cpid.physics.formulas import formula, view_floats
from cpid.physics.kinematics import get_orientation
from cpid.physics.lanes import WIDTH, where
from cpid.physics.model import Geom, GeomPair, Model
from cpid.physics.spatial import X, Y, Z, concatenate, cross, normalize_vector
from cpid.physics.structs import LaneMask

_POSE_SIZE = 12


@cache
def _load_collision_functions() -> Any:
    """Return MuJoCo's public table `mjCOLLISIONFUNC`, which its Python package does not wrap."""
    package_directory, geom_type_count = Path(mujoco.__file__).parent, mujoco.mjtGeom.mjNGEOMTYPES.value
    library = next(path for pattern in ("libmujoco.*", "mujoco.dll") for path in package_directory.glob(pattern))
    return (ctypes.c_void_p * geom_type_count * geom_type_count).in_dll(ctypes.CDLL(library), "mjCOLLISIONFUNC")


def get_collision_function(first_kind: int, second_kind: int) -> int:
    """Return the address of MuJoCo's collision function for two geom types, where `first_kind` <= `second_kind`."""
    return _load_collision_functions()[first_kind][second_kind]


_call_collision_function = make_c_caller(
    types.intc, types.voidptr, types.voidptr, types.voidptr, types.intc, types.intc, types.float64
)
"""An `mjfCollision` takes the model, the data, an output buffer, two geoms and the margin, and returns a count."""


@formula
def _write_pose(geom: Geom, data: Data, index: int, start: int) -> None:
    data.pose_buffer.write(start, concatenate(data.geoms[index].center, get_orientation(geom.frame, data).ravel()))


@formula
def _write_placeholder(data: Data, start: int) -> None:
    """Write a finite placeholder, beyond any margin, for the lanes that lack this contact."""
    data.candidates.write(start, concatenate(1e3, np.zeros(3), Z, X))


@helper
def find_candidates(model: Model, data: Data, pair: GeomPair, lane_bits: int, max_count: int) -> int:
    """Write the contacts of the lanes in `lane_bits` to `data.candidates`, and return the largest count in a lane.

    The first `max_count` candidates are already initialized.
    """
    first, second = (pair.second, pair.first) if pair.is_swapped else (pair.first, pair.second)
    geom_ids = model.geoms[first].mj_geom_id, model.geoms[second].mj_geom_id
    for side, index in enumerate((first, second)):
        _write_pose(model.geoms[index], data, index, side * _POSE_SIZE)
    pose_buffer, candidates = view_floats(data.pose_buffer), view_floats(data.candidates)
    for lane in range(WIDTH):
        if not lane_bits >> lane & 1:
            continue
        for side, geom_id in enumerate(geom_ids):
            for offset in range(3):
                data.mj_geom_positions[3 * geom_id + offset] = pose_buffer[(side * _POSE_SIZE + offset) * WIDTH + lane]
            for offset in range(9):
                data.mj_geom_rotations[9 * geom_id + offset] = pose_buffer[
                    (side * _POSE_SIZE + 3 + offset) * WIDTH + lane
                ]
        addresses = data.mj_model_address, data.mj_data_address, data.mj_contacts_address
        count = _call_collision_function(pair.function, (*addresses, *geom_ids, pair.margin))
        while max_count < count:
            _write_placeholder(data, max_count * CANDIDATE_SIZE)
            max_count += 1
        for offset in range(count * CANDIDATE_SIZE):
            candidates[offset * WIDTH + lane] = data.mj_contacts[offset]
    return max_count


@formula
def is_within_margin(pair: GeomPair, data: Data, start: int) -> LaneMask:
    """Return the lanes in which the candidate at offset `start` is within the pair's margin."""
    return data.candidates[start] <= pair.margin


@formula
def fill_contact(contact: Contact, data: Data, start: int, sign: float) -> None:
    """Set the distance, point and frame of `contact` from the candidate at offset `start`. `sign` scales the normal."""
    candidates = data.candidates.read(start, CANDIDATE_SIZE)
    contact.distance, contact.point = candidates[0], candidates[1:4] - data.origin
    # The tangents are those of MuJoCo's `mju_makeFrame`.
    normal, tangent = normalize_vector(candidates[4:7], fallback=X), candidates[7:]
    tangent = where(tangent @ tangent < 0.25, where(abs(normal[1]) < 0.5, Y, Z), tangent)
    tangent = normalize_vector(tangent - normal * (normal @ tangent), fallback=X)
    contact.axes = np.array([normal * sign, tangent, cross(normal, tangent)])
