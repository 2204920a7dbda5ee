"""MuJoCo's `cinert`, `cvel`, `qfrc_actuator` and `cfrc_ext`, which Humanoid observes, after a PGS solve.

The three body fields have a row for each MuJoCo body, even a welded one, and are taken about the center of mass.
"""

import mujoco
import numpy as np

from cpid.core.jit import helper, inlined
from cpid.physics import forces
from cpid.physics.data import Data
from cpid.physics.formulas import formula
from cpid.physics.kinematic_tree import KinematicTree
from cpid.physics.kinematics import get_orientation, get_position
from cpid.physics.lanes import where
from cpid.physics.model import Frame, Model
from cpid.physics.pgs import PgsSolver
from cpid.physics.pgs_rows import ConstraintRows, Row
from cpid.physics.spatial import concatenate, get_point_velocity, make_spatial_force
from cpid.physics.structs import (
    FixedVector,
    LaneMask,
    Real,
    Struct,
    StructInstance,
    Table,
    Vector,
    allocate_table,
    make_table,
)

_INERTIA_SIZE, _SPATIAL_SIZE = 10, 6
_CINERT_ENTRIES = [0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]


class BodyInertia(Struct):
    """The mass and the principal axes and moments of a MuJoCo body."""

    frame: Frame
    mass: float
    moments: FixedVector


class BodyFields(Struct):
    bodies: Table[BodyInertia]
    body_count: int
    inverse_total_mass: float
    center_of_mass: Vector
    values: Table[Real]
    """`cinert`, then the other three fields from the indices that have their names."""
    cvel: int
    qfrc_actuator: int
    cfrc_ext: int
    size: int


def make_body_fields(mj_model: mujoco.MjModel) -> StructInstance:
    """Return the `BodyFields` of `mj_model`."""
    tree, body_count = KinematicTree(mj_model), mj_model.nbody
    bodies = [
        {"frame": tree.get_inertial_frame(body), "mass": mass, "moments": moments}
        for body, (mass, moments) in enumerate(zip(mj_model.body_mass, mj_model.body_inertia, strict=True))
    ]
    ends = np.cumsum([_INERTIA_SIZE * body_count, _SPATIAL_SIZE * body_count, mj_model.nv, _SPATIAL_SIZE * body_count])
    return StructInstance(
        BodyFields,
        bodies=make_table(BodyInertia, bodies),
        body_count=body_count,
        inverse_total_mass=1 / mj_model.body_mass.sum(),
        values=allocate_table(Real, ends[-1]),
        **dict(zip(("cvel", "qfrc_actuator", "cfrc_ext", "size"), ends, strict=True)),
    )


@formula
def _add_weighted_position(fields: BodyFields, body: BodyInertia, data: Data) -> None:
    fields.center_of_mass += get_position(body.frame, data) * (body.mass * fields.inverse_total_mass)


@formula
def _write_inertia(fields: BodyFields, body: BodyInertia, data: Data, start: int) -> None:
    axes, offset = get_orientation(body.frame, data), get_position(body.frame, data) - fields.center_of_mass
    inertia = axes * body.moments @ axes.T + (np.eye(3) * (offset @ offset) - np.outer(offset, offset)) * body.mass
    fields.values.write(start, concatenate(inertia[_CINERT_ENTRIES], offset * body.mass, body.mass))


@formula
def _write_velocity(fields: BodyFields, body: BodyInertia, data: Data, start: int) -> None:
    velocity = data.bodies[body.frame.body].velocity
    fields.values.write(
        start, concatenate(velocity[:3], get_point_velocity(velocity, fields.center_of_mass - data.origin))
    )


@formula
def _add_row_force(fields: BodyFields, row: Row, data: Data, lane_mask: LaneMask, force: Real, start: int) -> None:
    torque, direction = np.split(row.unit_force, 2)
    unit_force = make_spatial_force(data.origin - fields.center_of_mass, direction, torque)
    total = fields.values.read(start, _SPATIAL_SIZE)
    fields.values.write(start, where(lane_mask, total + unit_force * force, total))


@inlined
def _add_contact_forces(model: Model, data: Data, rows: ConstraintRows, solver: PgsSolver, fields: BodyFields) -> None:
    for index in range(rows.assignment_count):
        assignment = rows.assignments[index]
        row, force = rows.rows[assignment.row], solver.solution_entries[assignment.packed_index]
        if row.pair < 0:
            continue
        pair = model.pairs[row.pair]
        for geom, sign in ((pair.first, -1.0), (pair.second, 1.0)):
            body = model.geoms[geom].mj_body_id
            if body:  # MuJoCo leaves the world's row zero.
                start = fields.cfrc_ext + _SPATIAL_SIZE * body
                _add_row_force(fields, row, data, assignment.lane_mask, force * sign, start)


@helper
def compute_body_fields(model: Model, data: Data, rows: ConstraintRows, solver: PgsSolver, fields: BodyFields) -> None:
    """Compute `fields.values` and `fields.center_of_mass`. This overwrites `data.force_residual`."""
    fields.center_of_mass = 0.0
    for index in range(1, fields.body_count):
        _add_weighted_position(fields, fields.bodies[index], data)
    for index in range(1, fields.body_count):
        _write_inertia(fields, fields.bodies[index], data, _INERTIA_SIZE * index)
        _write_velocity(fields, fields.bodies[index], data, fields.cvel + _SPATIAL_SIZE * index)
    for index in range(fields.qfrc_actuator, fields.size):
        fields.values[index] = 0.0
    for index in range(model.actuator_count):
        actuator = model.actuators[index]
        dof = model.joints[actuator.joint].dof
        data.force_residual[dof] = 0.0
        forces.actuate_joint(actuator, model.joints[actuator.joint], data, data.control[index])
        fields.values[fields.qfrc_actuator + dof] += data.force_residual[dof]
    _add_contact_forces(model, data, rows, solver, fields)
