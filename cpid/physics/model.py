"""The tables that describe a model. `io.py` fills them from an `MjModel`, and they are then read-only.

Bodies that MuJoCo welds together are one body here, and a free joint is three slides and a ball. The world is body 0,
the mocap bodies follow, and those that move come last, tree by tree, each after its parent.
"""

from typing import Annotated, Any

import mujoco

from cpid.physics.structs import FixedQuaternion, FixedRotation, FixedVector, FloatArrayType, Struct, Table

BALL, SLIDE, HINGE = (getattr(mujoco.mjtJoint, f"mjJNT_{name}").value for name in ("BALL", "SLIDE", "HINGE"))
PLANE, SPHERE, CAPSULE, CYLINDER, BOX, MESH = (
    getattr(mujoco.mjtGeom, f"mjGEOM_{name}").value
    for name in ("PLANE", "SPHERE", "CAPSULE", "CYLINDER", "BOX", "MESH")
)


class SolverParams(Struct):
    """A constraint's `solref` and `solimp`, in the form that `impedance.py` evaluates."""

    stiffness: float
    damping: float
    min_impedance: float
    max_impedance: float
    inverse_width: float
    midpoint: float
    lower_coefficient: float
    upper_coefficient: float
    mass: float
    """The approximate effective mass along the constraint."""


class Frame(Struct):
    """A pose relative to a body."""

    body: int
    position: FixedVector
    rotation: FixedRotation


class Body(Struct):
    parent: int
    tree: int
    first_joint: int
    end_joint: int
    first_dof: int
    end_dof: int
    first_child: int
    next_sibling: int
    """These link the children of a moving body, and are 0 at the end of the list."""
    is_floating: int
    """Whether it has a free joint with no armature or damping."""
    position: FixedVector
    quaternion: FixedQuaternion
    mass: float
    center: FixedVector
    inertia: FixedRotation
    """About the center of mass, in the body's axes."""


class Joint(Struct):
    kind: int
    tree: int
    qpos_index: int
    """Its index in `qpos`."""
    dof: int
    axis: FixedVector
    anchor: FixedVector
    has_anchor_offset: int
    """Whether the anchor is away from the body's origin."""
    reference: float
    spring_stiffness: float
    spring_reference: float
    limited: int
    low: float
    high: float
    margin: float
    solver_params: SolverParams


class Dof(Struct):
    parent: int
    """The previous dof on the way to the root, or -1."""
    body: int
    component: int
    """Its index among the six dofs of a floating body, or -1."""
    armature: float
    damping: float


class Geom(Struct):
    kind: int
    mj_geom_id: int
    mj_body_id: int
    """The ids of the geom and of its body in the `MjModel`."""
    frame: Frame
    size: FixedVector
    bounding_radius: float
    """The radius of its bounding sphere."""
    half_length: float
    capsule_radius: float
    """The size of its bounding capsule, along its z axis."""
    half_sides: FixedVector
    disc_radius: float
    sphere_radius: float
    """It is bounded by the Minkowski sum of this box, a disc in its xy plane and a sphere."""


class GeomPair(Struct):
    """Two geoms that can collide. The second is on the body with the higher index, which is never static."""

    first: int
    second: int
    function: int
    """The address of MuJoCo's collision function for these shapes, or 0 if `collision_plane.py` handles them."""
    is_swapped: int
    """Whether that function takes the second geom first."""
    max_portal_iterations: int
    portal_tolerance: float
    """The parameters of `collision_cylinder.py`, or 0 if it does not apply."""
    margin: float
    bounding_radius: float
    """The largest distance between their centers at which they can be in contact."""
    friction_directions: int
    """2 for sliding friction, or 5 with torsional and rolling friction."""
    friction: Annotated[Any, FloatArrayType(5, shared=True)]
    solver_params: SolverParams
    first_contact: int
    end_contact: int
    """The range of `Data.contacts` that is reserved for the pair."""
    sensor_address: int
    """The `sensordata` address that counts their contacts, or -1."""


class PairGroup(Struct):
    """The geom pairs between two trees, or within one. They collide only with the roots within `bounding_radius`."""

    first_root: int
    second_root: int
    bounding_radius: float
    first_pair: int
    end_pair: int


class TreeExtent(Struct):
    """The end index of each table if this is the last awake tree."""

    end_body: int
    end_joint: int
    end_dof: int
    end_qpos: int
    end_geom: int
    end_pair_group: int


class Actuator(Struct):
    """Its force is gain · control + bias · (1, length, speed), on a joint or, if that is -1, at a site."""

    joint: int
    site: Frame
    gear: Annotated[Any, FloatArrayType(6, shared=True)]
    gain: float
    bias: FixedVector
    min_control: float
    max_control: float
    min_force: float
    max_force: float


class FluidBox(Struct):
    """The inertia box of a MuJoCo body. Its drag along and about each axis is (viscous + quadratic · |v|) · v."""

    frame: Frame
    viscous: Annotated[Any, FloatArrayType(6, shared=True)]
    quadratic: Annotated[Any, FloatArrayType(6, shared=True)]


class JointEquality(Struct):
    """An equality between two joints: the first's position is offset + ratio · the second's."""

    first: int
    second: int
    offset: float
    ratio: float
    solver_params: SolverParams


class Weld(Struct):
    """An equality that constrains a body to the pose of a mocap body."""

    mocap_body: int
    body: int
    solver_params: SolverParams
    angular_mass: float


class Sensor(Struct):
    kind: int
    address: int
    source_index: int
    """For a joint's sensor, the index in `qpos` or `qvel`; for a touch sensor, its site's body in MuJoCo's model."""
    site: Frame
    radius: float


class Model(Struct):
    timestep: float
    is_rk4: int
    has_damping: int
    """Whether Euler's method has damping to treat implicitly."""
    last_damped_tree: int
    max_iterations: int
    gravity: FixedVector
    magnetic: FixedVector
    first_moving_body: int
    first_moving_geom: int
    bodies: Table[Body]
    joints: Table[Joint]
    dofs: Table[Dof]
    geoms: Table[Geom]
    pairs: Table[GeomPair]
    pair_groups: Table[PairGroup]
    trees: Table[TreeExtent]
    qpos0: Table[float]
    actuators: Table[Actuator]
    actuator_count: int
    fluid_boxes: Table[FluidBox]
    fluid_box_count: int
    joint_equalities: Table[JointEquality]
    joint_equality_count: int
    welds: Table[Weld]
    weld_count: int
    sensors: Table[Sensor]
    sensor_count: int
    sensordata_size: int
