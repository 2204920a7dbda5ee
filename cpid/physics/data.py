"""The state and workspace of one group of worlds. Each thread has one, and reuses it for every group."""

from typing import Annotated, Any

import mujoco
import numpy as np

from cpid.physics.edges import Edges, LineSearch
from cpid.physics.lanes import WIDTH
from cpid.physics.structs import (
    FloatArrayType,
    LaneMask,
    Quaternion,
    Real,
    Rotation,
    Spatial,
    Struct,
    StructInstance,
    Table,
    TableType,
    Vector,
    allocate_table,
)

CANDIDATE_SIZE = 10
"""The number of floats in MuJoCo's `mjPreContact`: the distance, position, normal and a tangent."""
_PortalVertex = Annotated[Any, FloatArrayType(6)]
"""A point of the Minkowski difference of a cylinder and a box, and then the cylinder's point that gives it."""


class QuadraticCost(Struct):
    """The cost ½ xᵀ stiffness x − forceᵀ x of a change x in the spatial acceleration of a body, or between two."""

    is_modified: int
    """Whether it has changed since the solver last used it."""
    force: Annotated[Table[Real], TableType(FloatArrayType(), 6)]
    stiffness: Annotated[Table[Real], TableType(FloatArrayType(), 21)]
    """The lower triangle of a 6 × 6 matrix that multiplies an acceleration, as a spatial inertia does."""


class BodyState(Struct):
    position: Vector
    quaternion: Quaternion
    rotation: Rotation
    velocity: Spatial
    bias_acceleration: Spatial
    """The spatial acceleration at qacc = 0, minus gravity."""
    acceleration: Spatial
    """The spatial acceleration due to the joint accelerations."""
    acceleration_change: Spatial
    """Its change due to `Data.direction`."""
    start_change: Spatial
    """That change at the start of the Newton step, which only the line search uses."""
    inertia: Annotated[Any, FloatArrayType(10)]
    force: Spatial


class DofState(Struct):
    """`parent`, `depth` and `row_start` locate the dof's row in a sparse matrix; see `matrix.py`."""

    parent: int
    depth: int
    row_start: int
    is_coupled: LaneMask
    """The lanes in which a loop couples it to another branch; see `articulated.py`."""
    is_eliminated: int
    """Whether the matrix has no row for it, because it is coupled in no lane."""
    motion: Spatial
    stiffness: Real
    """The armature, plus the weight of an active limit."""
    unit_force: Spatial
    force: Real
    inverse_pivot: Real
    """Featherstone's U, u and 1 / D."""
    start_change: Real


class GeomState(Struct):
    center: Vector
    axis: Vector


class Contact(Struct):
    """A contact that at least one world of the group has."""

    pair: int
    body: int
    other_body: int
    cost_index: int
    """The index in `Data.costs` of its body or body pair."""
    variant: int
    """Selects the specialization of the contact formulas; see `contacts.py`."""
    is_present: LaneMask
    distance: Real
    point: Vector
    """Relative to `Data.origin`."""
    axes: Rotation
    """Its rows are the normal, which points into `body`, and two tangents."""
    edges: Edges
    separating_axis: Vector
    """The last direction that `collision_cylinder.py` tried for the pair, which often still separates it."""


class JointLimit(Struct):
    """A joint limit that is active in at least one world of the group. It acts as a contact with one edge."""

    dof: int
    body: int
    sign: Real
    edges: Edges


class BodyPair(Struct):
    """Two moving bodies in contact."""

    body: int
    other_body: int
    is_present: LaneMask


class Portal(Struct):
    """The state of `collision_cylinder.py`."""

    cylinder_rotation: Rotation
    box_rotation: Rotation
    center: Vector
    direction: Vector
    support: _PortalVertex
    first: _PortalVertex
    second: _PortalVertex
    third: _PortalVertex


class Data(Struct):
    world_indices: Table[int]
    """The index of the world in each lane."""
    qpos: Table[Real]
    qvel: Table[Real]
    qacc: Table[Real]
    control: Table[Real]
    sensordata: Table[Real]
    mocap_offset: Vector
    """The translation added to the position of every welded mocap body."""
    origin: Vector
    """The position of the first moving body, about which all spatial vectors are taken."""
    is_stable: LaneMask
    awake: Table[LaneMask]
    empty_masks: Table[LaneMask]
    """A mask with no lanes for each tree."""
    last_tree: int

    bodies: Table[BodyState]
    dofs: Table[DofState]
    unit_dofs: Table[DofState]
    """Six dofs whose motions are the unit vectors."""
    geoms: Table[GeomState]
    contacts: Table[Contact]
    active_contacts: Table[int]
    """Every possible contact has a fixed index in `contacts`. These are the indices of the existing ones."""
    contact_count: int
    limits: Table[JointLimit]
    active_limits: Table[int]
    """The indices of the active entries of `limits`, which has one for each joint."""
    limit_count: int
    narrowphase_lanes: int
    solid_contact_lanes: int
    """The bits of the lanes in which, during this step, two solids have passed the broadphase, or been in contact."""
    body_pairs: Table[BodyPair]
    body_pair_count: int
    costs: Table[QuadraticCost]
    """One for each body, then from `first_pair_cost` on one for each body pair."""
    first_pair_cost: int
    subtree_costs: Table[QuadraticCost]
    """For each body, the minimum cost of its subtree as a function of its parent's acceleration."""

    force_residual: Table[Real]
    """The generalized force on each dof, apart from the forces on bodies."""
    direction: Table[Real]
    """The change in `qacc`."""
    hessian: Table[Real]
    """The stiffness of the constraints that close loops."""
    factors: Table[Real]
    columns: Table[int]
    matrix_dofs: Table[int]
    """The dofs that are not eliminated, in ascending order."""
    matrix_dof_count: int
    entry_count: int
    has_default_layout: int
    """Whether the sparse layout is current for this group and has no body pair."""
    search: LineSearch
    full_step_count: int
    """The number of Newton steps without a line search. Full steps nearly always converge, but they can cycle."""

    start_qpos: Table[Real]
    start_qvel: Table[Real]
    mean_qvel: Table[Real]
    mean_qacc: Table[Real]

    # MuJoCo's collision functions take an mjModel and an mjData, and process one world per call.
    mj_model_address: int
    mj_data_address: int
    mj_geom_positions: Table[float]
    mj_geom_rotations: Table[float]
    mj_contacts: Table[float]
    mj_contacts_address: int
    portal: Portal
    pose_buffer: Table[Real]
    candidates: Table[Real]


def make_data(model: StructInstance, mj_data: mujoco.MjData) -> StructInstance:
    """Return a workspace for `model` with capacity for every possible contact.

    `mj_data` is passed to MuJoCo's collision functions. Pages that are never written use no physical memory.
    """
    mj_model, body_count, pairs = mj_data.model, len(model["bodies"]), model["pairs"]
    geom_count, max_entries = len(model["geoms"]), mj_model.nv * (mj_model.nv + 1) // 2
    max_contacts = pairs["end_contact"].max(initial=0)
    table_sizes = {
        **dict.fromkeys(("qpos", "start_qpos"), mj_model.nq),
        **dict.fromkeys(
            ("qvel", "qacc", "force_residual", "direction", "start_qvel", "mean_qvel", "mean_qacc"), mj_model.nv
        ),
        **dict.fromkeys(("hessian", "factors"), max_entries),
        **{
            "control": mj_model.nu,
            "sensordata": mj_model.nsensordata,
            "pose_buffer": 24,
            "candidates": CANDIDATE_SIZE * mujoco.mjMAXCONPAIR,
        },
    }
    max_body_pairs = body_count * (body_count - 1) // 2
    unit_dofs = allocate_table(DofState, 6)
    unit_dofs["motion"] = np.eye(6)[..., None]
    return StructInstance(
        Data,
        **{name: allocate_table(Real, count) for name, count in table_sizes.items()},
        world_indices=allocate_table(int, WIDTH),
        awake=allocate_table(LaneMask, len(model["trees"])),
        empty_masks=allocate_table(LaneMask, len(model["trees"])),
        bodies=allocate_table(BodyState, body_count),
        dofs=allocate_table(DofState, mj_model.nv),
        unit_dofs=unit_dofs,
        geoms=allocate_table(GeomState, geom_count),
        contacts=allocate_table(Contact, max_contacts),
        active_contacts=allocate_table(int, max_contacts),
        limits=allocate_table(JointLimit, len(model["joints"])),
        active_limits=allocate_table(int, mj_model.njnt),
        body_pairs=allocate_table(BodyPair, max_body_pairs),
        costs=allocate_table(QuadraticCost, body_count + max_body_pairs),
        first_pair_cost=body_count,
        full_step_count=8,
        subtree_costs=allocate_table(QuadraticCost, body_count),
        matrix_dofs=allocate_table(int, mj_model.nv),
        columns=allocate_table(int, max_entries),
        mj_model_address=mj_model._address,
        mj_data_address=mj_data._address,
        mj_geom_positions=mj_data.geom_xpos,
        mj_geom_rotations=mj_data.geom_xmat,
        mj_contacts=(candidates := np.zeros(CANDIDATE_SIZE * mujoco.mjMAXCONPAIR)),
        mj_contacts_address=candidates.ctypes.data,
    )
