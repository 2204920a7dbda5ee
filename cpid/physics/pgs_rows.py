"""The constraint rows of `pgs.py`: joint limits, then contacts, in the order of MuJoCo 2.3.3.

An unconverged Gauss-Seidel solution depends on that order. The worlds of a group have different rows, so each lane's
are packed from index 0, and a group costs as much as its longest list and not as their union. Rows are stored in blocks
of `BLOCK_SIZE`, and the padding rows are zero.
"""

from typing import Annotated, Any

import numpy as np

from cpid.core.jit import helper, inlined
from cpid.physics.data import Contact, Data, DofState, GeomState
from cpid.physics.formulas import formula, to_bits
from cpid.physics.impedance import evaluate_soft_constraint
from cpid.physics.lanes import WIDTH, where
from cpid.physics.model import CAPSULE, PLANE, GeomPair, Joint, Model
from cpid.physics.spatial import MIN_VALUE, make_spatial_force
from cpid.physics.structs import (
    FloatArrayType,
    LaneMask,
    Real,
    Spatial,
    Struct,
    StructInstance,
    Table,
    TableType,
    allocate_table,
)

BLOCK_SIZE = 4
Block = Annotated[Any, FloatArrayType(BLOCK_SIZE)]
"""A value for each of `BLOCK_SIZE` consecutive rows."""
WEIGHT, WARM_RESIDUAL, FREE_RESIDUAL, FORCES = range(4)
"""The columns of a packed row: its weight, its residuals at `qacc` and without constraints, and then one for each dof.

Those hold the inward pass of `articulated.py` for a unit force along the row: the spatial force on the floating body in
its six columns, and `DofState.force` for each other dof.
"""
ROOT_DOF_COUNT = 6
_EDGE_COUNT = 4


class Row(Struct):
    """A row that at least one world of the group has."""

    sort_key: int
    lane_bits: int
    """A bit for each lane that has it."""
    pair: int
    """The geom pair of a contact, or -1 for a limit."""
    dof: int
    sign: float
    """A limit's Jacobian is `sign` at `dof`."""
    unit_force: Spatial
    """The force of a contact row on the pair's second geom."""
    parameters: Annotated[Table[Real], TableType(FloatArrayType(), FORCES)]


class RowAssignment(Struct):
    """The lanes in which a `Row` has this index among the packed rows."""

    row: int
    packed_index: int
    lane_mask: LaneMask


class ConstraintRows(Struct):
    pair_ranks: Table[int]
    """The position of each geom pair in MuJoCo's order of contacts."""
    pair_frictions: Table[float]
    """The sliding friction of each geom pair, which is 0 for `condim` 1."""
    rows: Table[Row]
    order: Table[int]
    """The indices of `rows`, sorted by key."""
    row_count: int
    assignments: Table[RowAssignment]
    assignment_count: int
    occupied_lanes: Table[int]
    """For each packed row, a bit for each lane that uses it."""
    packed_count: int
    packed: Table[Block]
    """`column_count` columns for each block."""
    packed_entries: Table[Real]
    """A view of `packed`."""
    column_count: int
    block_count: int


def make_constraint_rows(model: StructInstance) -> StructInstance:
    """Return a `ConstraintRows` with capacity for every limit and contact of `model`."""
    pairs, geoms = model["pairs"], model["geoms"]
    pair_geoms = geoms[np.c_[pairs["first"], pairs["second"]]]
    geom_ids = np.where(pairs["is_swapped"][:, None], pair_geoms["mj_geom_id"][:, ::-1], pair_geoms["mj_geom_id"])
    # MuJoCo sorts contacts by their two bodies, then by the geoms in the order that its collision function takes them.
    pair_order = np.lexsort(np.c_[np.sort(pair_geoms["mj_body_id"]), geom_ids].T[::-1])
    frictions = pairs["friction"][:, 0].copy()
    contact_row_counts = (pairs["end_contact"] - pairs["first_contact"]) * np.where(frictions, _EDGE_COUNT, 1)
    max_blocks = -(-(len(model["joints"]) + contact_row_counts.sum()) // BLOCK_SIZE)
    # Different lanes can have either side of a limit, or either end of a capsule.
    max_rows, column_count = 2 * BLOCK_SIZE * max_blocks, FORCES + len(model["dofs"])
    return StructInstance(
        ConstraintRows,
        pair_ranks=np.argsort(pair_order).astype(np.int64),
        pair_frictions=frictions,
        rows=allocate_table(Row, max_rows),
        order=allocate_table(int, max_rows),
        assignments=allocate_table(RowAssignment, WIDTH * BLOCK_SIZE * max_blocks),
        occupied_lanes=allocate_table(int, BLOCK_SIZE * max_blocks),
        packed=(packed := allocate_table(Block, max_blocks * column_count)),
        packed_entries=packed,
        column_count=column_count,
    )


@helper
def _insert_row(rows: ConstraintRows, pair_index: int, sort_key: int, lane_bits: int) -> Row:
    """Return a new row, ordered after those whose key is at most `sort_key`."""
    row, position = rows.rows[rows.row_count], rows.row_count
    row.pair, row.sort_key, row.lane_bits = pair_index, sort_key, lane_bits
    while position and rows.rows[rows.order[position - 1]].sort_key > sort_key:
        rows.order[position] = rows.order[position - 1]
        position -= 1
    rows.order[position] = rows.row_count
    rows.row_count += 1
    return row


@formula
def _set_limit_parameters(row: Row, joint: Joint, data: Data, error: Real) -> None:
    weight, error_term = evaluate_soft_constraint(joint.solver_params, error)
    residual = row.sign * (data.qacc[joint.dof] + joint.solver_params.damping * data.qvel[joint.dof]) + error_term
    row.parameters.write(WEIGHT, [weight, residual, residual + row.sign * data.direction[joint.dof]])


@formula
def _set_contact_parameters(row: Row, contact: Contact, pair: GeomPair, data: Data, weight_scale: float) -> None:
    weight, error_term = evaluate_soft_constraint(pair.solver_params, _get_contact_error(contact, pair))
    body, other_body = data.bodies[contact.body], data.bodies[contact.other_body]
    acceleration, velocity, change = (
        row.unit_force @ (getattr(body, field) - getattr(other_body, field))
        for field in ("acceleration", "velocity", "acceleration_change")
    )
    residual = acceleration + pair.solver_params.damping * velocity + error_term
    row.parameters.write(WEIGHT, [weight * weight_scale, residual, residual + change])


@formula
def _get_limit_error(joint: Joint, data: Data, sign: float, bound: float) -> Real:
    return sign * (data.qpos[joint.qpos_index] - bound) - joint.margin


@formula
def _get_contact_error(contact: Contact, pair: GeomPair) -> Real:
    return contact.distance - pair.margin


@formula
def _is_violated(error: Real) -> LaneMask:
    return error < -MIN_VALUE


@inlined
def _add_limit_row(data: Data, rows: ConstraintRows, joint: Joint, sign: float, bound: float) -> None:
    error = _get_limit_error(joint, data, sign, bound)
    lane_bits = to_bits(data.awake[0]) & to_bits(_is_violated(error))
    if lane_bits:
        row = _insert_row(rows, -1, -1, lane_bits)
        row.dof, row.sign = joint.dof, sign
        _set_limit_parameters(row, joint, data, error)


@formula
def _compute_edge_force(contact: Contact, first_tangent: float, second_tangent: float) -> Spatial:
    return make_spatial_force(contact.point, np.array([1.0, first_tangent, second_tangent]) @ contact.axes)


@formula
def _is_at_negative_end(contact: Contact, capsule: GeomState, data: Data) -> LaneMask:
    return (contact.point + data.origin - capsule.center)[:2] @ capsule.axis[:2] < 0


@inlined
def _add_contact_rows(model: Model, data: Data, rows: ConstraintRows, contact: Contact) -> None:
    pair = model.pairs[contact.pair]
    error, friction = _get_contact_error(contact, pair), rows.pair_frictions[contact.pair]
    present_lanes = to_bits(contact.is_present) & to_bits(_is_violated(error))
    is_capsule = model.geoms[pair.second].kind == CAPSULE
    # Of a capsule's two floor contacts, MuJoCo lists first the one at the positive end of its axis.
    is_floor_capsule = is_capsule and model.geoms[pair.first].kind == PLANE
    second_lanes = to_bits(_is_at_negative_end(contact, data.geoms[pair.second], data)) if is_floor_capsule else 0
    for end in range(2):
        lane_bits = present_lanes & (second_lanes if end else ~second_lanes)
        for edge in range((_EDGE_COUNT if friction else 1) if lane_bits else 0):
            row = _insert_row(rows, contact.pair, 2 * rows.pair_ranks[contact.pair] + end, lane_bits)
            # The edges are n + μ t₁, n − μ t₁, n + μ t₂ and n − μ t₂. A sphere's tangents are (y, −x) in MuJoCo.
            coefficient = -friction if edge & 1 else friction
            first, second = (coefficient, 0.0) if edge < 2 else (0.0, coefficient)
            if not is_capsule:
                first, second = -second, first
            row.unit_force = _compute_edge_force(contact, first, second)
            # `solver_params` divides the weight of a frictionless contact among four equal edges.
            _set_contact_parameters(row, contact, pair, data, 1.0 if friction else float(_EDGE_COUNT))


@formula
def _select_lanes(lane_mask: LaneMask, value: Any) -> Any:
    return where(lane_mask, value, 0.0)


@formula
def _transmit_force(entries: Table[Real], index: int, dof: DofState, force: Spatial, dof_force: Real) -> Spatial:
    """Add the total force on `dof` to `entries`, and return the spatial force that it passes to its parent."""
    dof_force = dof.motion @ force + dof_force
    entries[index] += dof_force
    return force - dof.unit_force * (dof_force * dof.inverse_pivot)


@formula
def _add_root_force(entries: Table[Real], start: int, force: Spatial) -> None:
    for component in range(ROOT_DOF_COUNT):
        entries[start + component * BLOCK_SIZE] += force[component]


@inlined
def _add_force(model: Model, data: Data, entries: Table[Real], start: int, dof: int, force: Spatial) -> None:
    """Propagate a spatial force from `dof` to the floating body, into the dof columns at `start`."""
    while dof >= ROOT_DOF_COUNT:
        force = _transmit_force(entries, start + dof * BLOCK_SIZE, data.dofs[dof], force, 0.0)
        dof = model.dofs[dof].parent
    _add_root_force(entries, start, force)


@formula
def _transmit_limit_force(entries: Table[Real], index: int, dof: DofState, dof_force: Real) -> Spatial:
    return _transmit_force(entries, index, dof, np.zeros(6), dof_force)


@inlined
def _write_packed_row(model: Model, data: Data, rows: ConstraintRows, assignment: RowAssignment) -> None:
    """Add a row to the packed one, which is zero in the lanes of `assignment`. Zeros are added in the other lanes."""
    row, entries, lane_mask = rows.rows[assignment.row], rows.packed_entries, assignment.lane_mask
    block, offset = divmod(assignment.packed_index, BLOCK_SIZE)
    start = block * rows.column_count * BLOCK_SIZE + offset
    for column in range(FORCES):
        entries[start + column * BLOCK_SIZE] += _select_lanes(lane_mask, row.parameters[column])
    start += FORCES * BLOCK_SIZE
    if row.pair < 0:
        sign = _select_lanes(lane_mask, row.sign)
        force = _transmit_limit_force(entries, start + row.dof * BLOCK_SIZE, data.dofs[row.dof], sign)
        _add_force(model, data, entries, start, model.dofs[row.dof].parent, force)
        return
    pair, force = model.pairs[row.pair], _select_lanes(lane_mask, row.unit_force)
    body, other_body = model.geoms[pair.second].frame.body, model.geoms[pair.first].frame.body
    _add_force(model, data, entries, start, model.bodies[body].end_dof - 1, force)
    if other_body:
        _add_force(model, data, entries, start, model.bodies[other_body].end_dof - 1, force * -1.0)


@inlined
def _assign_row(rows: ConstraintRows, row_index: int) -> None:
    """Assign a row to the first free packed index of each lane that has it."""
    remaining_lanes, packed_index = rows.rows[row_index].lane_bits, 0
    while remaining_lanes:
        if packed_index == rows.packed_count:
            rows.occupied_lanes[packed_index] = 0
            rows.packed_count += 1
        lane_bits = remaining_lanes & ~rows.occupied_lanes[packed_index]
        if lane_bits:
            assignment = rows.assignments[rows.assignment_count]
            assignment.row, assignment.packed_index, assignment.lane_mask = row_index, packed_index, lane_bits
            rows.assignment_count += 1
            rows.occupied_lanes[packed_index] |= lane_bits
            remaining_lanes &= ~lane_bits
        packed_index += 1


@helper
def make_rows(model: Model, data: Data, rows: ConstraintRows) -> None:
    """Fill `rows.packed` from the limits and the contacts, after `minimize_cost` without constraints."""
    rows.row_count = rows.assignment_count = rows.packed_count = 0
    for index in range(model.trees[0].end_joint):
        joint = model.joints[index]
        if joint.limited:
            _add_limit_row(data, rows, joint, 1.0, joint.low)
            _add_limit_row(data, rows, joint, -1.0, joint.high)
    for index in range(data.contact_count):
        _add_contact_rows(model, data, rows, data.contacts[data.active_contacts[index]])
    for index in range(rows.row_count):
        _assign_row(rows, rows.order[index])
    rows.block_count = (rows.packed_count + BLOCK_SIZE - 1) // BLOCK_SIZE
    for index in range(rows.block_count * rows.column_count):
        rows.packed[index] = 0.0
    for index in range(rows.assignment_count):
        _write_packed_row(model, data, rows, rows.assignments[index])


@inlined
def count_lane_rows(rows: ConstraintRows, lane: int) -> int:
    """Return the number of rows of the world in `lane`."""
    row_count = 0
    for index in range(rows.packed_count):
        row_count += rows.occupied_lanes[index] >> lane & 1
    return row_count
