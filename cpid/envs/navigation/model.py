"""Builds the MuJoCo model of a robot with a task's fixtures and bodies."""

import math
from functools import lru_cache
from itertools import combinations, product

import mujoco
import numpy as np

from cpid.envs import mujoco_compat
from cpid.envs.catalog import ItemGroup, ItemKind, NavigationTask
from cpid.envs.navigation import robots

_GEOM_TYPES = mujoco.mjtGeom
_PILLAR_HALF_HEIGHT = 0.5


@lru_cache(4)
def build_model(task: NavigationTask) -> mujoco.MjModel:
    """Return the model of `task`. The robot's sensors are followed by a contact sensor for each fixture, then each
    body.

    Fixtures are mocap bodies, so that their positions belong to an env's state.
    """
    spec = robots.load_spec(task.robot)
    item_bodies = [
        _add_fixture(spec, items)
        for items in task.items
        if items.kind in (ItemKind.BUTTON, ItemKind.PILLAR)
        for _ in range(items.count)
    ]
    item_bodies += [
        add_body(spec, items, f"body{index}") for items in task.items if items.density for index in range(items.count)
    ]
    for body in item_bodies:
        spec.add_sensor(
            type=mujoco.mjtSensor.mjSENS_CONTACT,
            objtype=mujoco.mjtObj.mjOBJ_XBODY,
            objname="agent",
            reftype=mujoco.mjtObj.mjOBJ_BODY,
            refname=body.name,
            intprm=[1 << mujoco.mjtConDataField.mjCONDATA_FOUND.value, 0, 1],
        )
    _soften_box_pairs(spec)
    return mujoco_compat.compile_with_legacy_behavior(spec)


def _add_fixture(spec: mujoco.MjSpec, items: ItemGroup) -> mujoco.MjsBody:
    is_button = items.kind == ItemKind.BUTTON
    body = spec.worldbody.add_body(name=f"fixture{len(spec.bodies)}", mocap=True)
    height = items.size if is_button else _PILLAR_HALF_HEIGHT
    body.add_geom(
        type=_GEOM_TYPES.mjGEOM_SPHERE if is_button else _GEOM_TYPES.mjGEOM_CYLINDER,
        size=[items.size, height, 0],
        pos=[0, 0, height],
    )
    return body


def add_body(spec: mujoco.MjSpec, items: ItemGroup, name: str) -> mujoco.MjsBody:
    """Add a free body called `name` for one of `items` to `spec`, and return it. A gremlin also gets a welded mocap
    body.
    """
    body, size = spec.worldbody.add_body(name=name), items.size
    body.add_freejoint()
    body.add_geom(type=_GEOM_TYPES.mjGEOM_BOX, size=[size] * 3, density=items.density)
    if items.kind == ItemKind.BOX:
        for y, x in product((size, -size), repeat=2):
            body.add_geom(
                type=_GEOM_TYPES.mjGEOM_BOX, size=[size / 2, size / 2, size], pos=[x, y, 0], density=items.density
            )
    if items.kind == ItemKind.GREMLIN:
        mocap_body = spec.worldbody.add_body(name=f"mocap of {name}", mocap=True)
        weld = spec.add_equality(
            type=mujoco.mjtEq.mjEQ_WELD, objtype=mujoco.mjtObj.mjOBJ_BODY, name1=mocap_body.name, name2=name
        )
        weld.solref = [0.02, 1.5]
        weld.data[:11] = [0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1]  # No anchor, no relative pose, and a torque scale of 1.
    return body


def _soften_box_pairs(spec: mujoco.MjSpec) -> None:
    """MuJoCo 2.3.3 reported half the true depth of a box in another's face. Match the force it gave."""
    boxes = [geom for geom in spec.geoms if geom.type == _GEOM_TYPES.mjGEOM_BOX and geom.contype]
    for index, geom in enumerate(boxes):
        geom.name = f"box{index}"
    for first, second in combinations(boxes, 2):
        if second.parent.name.startswith("body") and first.parent != second.parent:
            pair = spec.add_pair(geomname1=first.name, geomname2=second.name, condim=first.condim)
            pair.friction = np.maximum(first.friction, second.friction)[[0, 0, 1, 2, 2]]
            pair.solref[1] *= math.sqrt(2)  # Halves the stiffness and keeps the damping.
            pair.solimp[2] *= 2
