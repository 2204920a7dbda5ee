"""A variant of `Data` for models that move only in the xz plane, as Hopper, Walker2d and HalfCheetah do.

Their motions have no other components, and forces have no effect along those. Declaring those entries constant removes
their arithmetic from every formula at compile time, so the stages need no planar code.
"""

from typing import Any

import numpy as np

from cpid.physics.data import BodyState, DofState, QuadraticCost
from cpid.physics.model import HINGE, SLIDE
from cpid.physics.structs import Struct, StructInstance, StructVariant

_IS_IN_PLANE = np.array([0, 1, 0, 1, 0, 1], bool)
_SPATIAL = np.where(_IS_IN_PLANE, np.nan, 0.0)
# The other diagonal entries only ever multiply zeros. They are 1 so that the matrix stays invertible.
_STIFFNESS = np.where(np.outer(_IS_IN_PLANE, _IS_IN_PLANE), np.nan, np.eye(6))[np.tril_indices(6)]
_CONSTANTS: dict[type[Struct], dict[str, Any]] = {
    BodyState: {
        "quaternion": [np.nan, 0, np.nan, 0],
        "rotation": [np.nan, 0, np.nan, 0, 1, 0, np.nan, 0, np.nan],
        "inertia": [np.nan, np.nan, 0, np.nan, 0, 0, np.nan, 0, 0, 0],
        **dict.fromkeys(("velocity", "bias_acceleration", "acceleration", "force"), _SPATIAL),
        **dict.fromkeys(("acceleration_change", "start_change"), _SPATIAL),
    },
    DofState: {"motion": _SPATIAL, "unit_force": _SPATIAL},
    QuadraticCost: {"force": _SPATIAL, "stiffness": _STIFFNESS},
}
PLANAR_VARIANT = StructVariant("Planar", _CONSTANTS)


def is_planar(model: StructInstance) -> bool:
    """Return whether every body of `model` translates only in the xz plane and rotates only about the y axis."""
    kinds, (x, y, z) = model["joints"]["kind"], model["joints"]["axis"].T
    is_planar_joint = ((kinds == SLIDE) & (y == 0)) | ((kinds == HINGE) & (x == 0) & (z == 0))
    has_mocap_body, is_tilted = model["first_moving_body"] > 1, model["bodies"]["quaternion"][:, [1, 3]].any()
    return bool(is_planar_joint.all() and not (has_mocap_body or is_tilted or model["gravity"][1]))
