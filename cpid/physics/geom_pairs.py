"""Builds the geom pairs that can collide, and their contact parameters, by MuJoCo's rules."""

from collections import defaultdict
from itertools import combinations, groupby

import mujoco
import numpy as np

from cpid.core.errors import UserError
from cpid.physics import collision_plane, narrowphase, sensors
from cpid.physics.broadphase import BOUND_PADDING
from cpid.physics.kinematic_tree import KinematicTree, TableRow, make_solver_params
from cpid.physics.model import BOX, CAPSULE, CYLINDER, PLANE, SLIDE, SPHERE

_MIN_SLIDING_FRICTION = 1e-3
"""An edge's weight grows as 1 / friction². Below this, rounding errors exceed 1e-7 of the accelerations."""


def read_geoms(tree: KinematicTree) -> list[TableRow]:
    """Return the rows of `Model.geoms`, sorted by merged body."""
    mj_model, reference_data = tree.mj_model, tree.reference_data
    bodies, geoms = tree.merged_indices[mj_model.geom_bodyid], []
    for index in np.argsort(bodies, kind="stable"):
        kind, size, bounding_radius = mj_model.geom_type[index], mj_model.geom_size[index], mj_model.geom_rbound[index]
        if kind == SPHERE:
            bounds = {"capsule_radius": size[0], "sphere_radius": size[0]}
        elif kind in (CAPSULE, CYLINDER):
            bounds = {"half_length": size[1], "capsule_radius": size[0], "half_sides": [0, 0, size[1]]}
            bounds["sphere_radius" if kind == CAPSULE else "disc_radius"] = size[0]
        else:
            bounds = {
                "capsule_radius": bounding_radius,
                "half_sides": abs(mj_model.geom_aabb[index, :3]) + mj_model.geom_aabb[index, 3:],
            }
        frame = tree.make_frame(bodies[index], reference_data.geom_xpos[index], reference_data.geom_xmat[index])
        id_fields = {"kind": kind, "mj_geom_id": index, "mj_body_id": mj_model.geom_bodyid[index]}
        geoms.append({**id_fields, "frame": frame, "size": size, "bounding_radius": bounding_radius, **bounds})
    return geoms


def read_pairs(tree: KinematicTree, geoms: list[TableRow]) -> tuple[list[TableRow], list[TableRow]]:
    """Return the rows of `Model.pairs` and `Model.pair_groups`, sorted by the last tree that each involves."""
    mj_model, roots, radii = tree.mj_model, *_compute_bounding_spheres(tree, geoms)
    explicit_pairs: dict[frozenset[int], list[int | None]] = defaultdict(list)
    for index, geom_ids in enumerate(zip(mj_model.pair_geom1, mj_model.pair_geom2, strict=True)):
        explicit_pairs[frozenset(geom_ids)].append(index)
    pairs = []
    for (first, first_geom), (second, second_geom) in combinations(enumerate(geoms), 2):
        pair_ids = explicit_pairs.get(frozenset((first_geom["mj_geom_id"], second_geom["mj_geom_id"])))
        if tree.first_moving_body <= second_geom["frame"]["body"] != first_geom["frame"]["body"]:
            # Every explicit <pair> generates its own contacts, and they replace those of the contype filter.
            for pair_id in pair_ids or ([None] if _passes_filters(tree, first_geom, second_geom) else []):
                params = _mix_contact_params(tree, first_geom, second_geom, pair_id)
                pairs.append({"first": first, "second": second, **params})
        elif pair_ids and _find_contact_sensor(tree, first_geom["mj_body_id"], second_geom["mj_body_id"]) >= 0:
            raise UserError("Simulator does not support: contact sensors on a pair of geoms with no relative motion")

    def get_sort_key(pair: TableRow) -> tuple[int, ...]:
        first_index, second_index = (geoms[pair[side]]["frame"]["body"] for side in ("first", "second"))
        return roots[second_index], roots[first_index], second_index, first_index

    pairs.sort(key=get_sort_key)
    end = 0
    for pair in pairs:
        max_contacts = mujoco.mj_maxContact(
            mj_model, geoms[pair["first"]]["mj_geom_id"], geoms[pair["second"]]["mj_geom_id"], 1
        )
        pair |= {"first_contact": end, "end_contact": (end := end + max_contacts)}
    pair_groups, start = [], 0
    for (second_index, first_index), group_pairs in groupby(pairs, lambda pair: get_sort_key(pair)[:2]):
        margins = [pair["margin"] for pair in group_pairs]
        bounding_radius = radii[second_index] + radii[first_index] + max(margins) + BOUND_PADDING
        pair_range = {"first_pair": start, "end_pair": (start := start + len(margins))}
        pair_groups.append(
            {"first_root": first_index, "second_root": second_index, "bounding_radius": bounding_radius, **pair_range}
        )
    return pairs, pair_groups


def _compute_bounding_spheres(tree: KinematicTree, geoms: list[TableRow]) -> tuple[list[int], np.ndarray]:
    """Return each body's root, and for each root a radius that bounds its tree in any configuration."""
    roots, distances = list(range(len(tree.bodies))), np.zeros(len(tree.bodies))
    for index, body in enumerate(tree.bodies):
        if body["parent"] >= tree.first_moving_body:
            joints = tree.joints[body["first_joint"] : body["end_joint"]]
            joint_travel = sum(
                np.inf if joint["kind"] == SLIDE else 2 * np.linalg.norm(joint["anchor"]) for joint in joints
            )
            roots[index] = roots[body["parent"]]
            distances[index] = distances[body["parent"]] + np.linalg.norm(body["position"]) + joint_travel
    radii = np.zeros(len(roots))
    for geom in geoms:
        body, bounding_radius = geom["frame"]["body"], np.inf if geom["kind"] == PLANE else geom["bounding_radius"]
        radii[roots[body]] = max(
            radii[roots[body]], distances[body] + np.linalg.norm(geom["frame"]["position"]) + bounding_radius
        )
    return roots, radii


def _passes_filters(tree: KinematicTree, first_geom: TableRow, second_geom: TableRow) -> bool:
    mj_model, geom_ids = tree.mj_model, [first_geom["mj_geom_id"], second_geom["mj_geom_id"]]
    if not (mj_model.geom_contype[geom_ids] & mj_model.geom_conaffinity[geom_ids[::-1]]).any():
        return False
    low, high = sorted((int(first_geom["mj_body_id"]), int(second_geom["mj_body_id"])))
    # MuJoCo's parent filter exempts only the world body, so it applies to a mocap parent.
    is_child = 0 < first_geom["frame"]["body"] == tree.bodies[second_geom["frame"]["body"]]["parent"]
    return not is_child and (low << 16) + high not in mj_model.exclude_signature


def _mix_contact_params(
    tree: KinematicTree, first_geom: TableRow, second_geom: TableRow, pair_id: int | None
) -> TableRow:
    mj_model = tree.mj_model
    geom_ids = [first_geom["mj_geom_id"], second_geom["mj_geom_id"]]
    bodies = [first_geom["mj_body_id"], second_geom["mj_body_id"]]
    if pair_id is None:
        condim, margin = mj_model.geom_condim[geom_ids].max(), mj_model.geom_margin[geom_ids].sum()
        friction = mj_model.geom_friction[geom_ids].max(axis=0)[[0, 0, 1, 2, 2]]
        solref, solimp = (values[geom_ids].mean(axis=0) for values in (mj_model.geom_solref, mj_model.geom_solimp))
    else:
        condim = mj_model.pair_dim[pair_id]
        margin = mj_model.pair_margin[pair_id]
        friction = mj_model.pair_friction[pair_id]
        solref, solimp = mj_model.pair_solref[pair_id], mj_model.pair_solimp[pair_id]
    inverse_mass, friction = mj_model.body_invweight0[bodies, 0].sum(), np.maximum(friction, 1e-5)
    if condim == 1:
        # Without friction, a pyramid's four edges are all the normal, and each takes a quarter of the load.
        inverse_mass, friction = 4 * inverse_mass, np.zeros(5)
    elif friction[0] < _MIN_SLIDING_FRICTION:
        raise UserError(
            f"Simulator does not support: sliding friction below {_MIN_SLIDING_FRICTION:g} "
            "(use condim=1 for a frictionless contact)"
        )
    else:
        inverse_mass *= 2 * friction[0] ** 2 * (1 + friction[0] ** 2)
    # MuJoCo orders a pair by geom type, then by geom id.
    is_swapped = (first_geom["kind"], first_geom["mj_geom_id"]) > (second_geom["kind"], second_geom["mj_geom_id"])
    is_plane_pair = first_geom["kind"] == PLANE and second_geom["kind"] in collision_plane.CANDIDATE_COUNTS
    if is_plane_pair and second_geom["kind"] != CAPSULE:
        # The tangents of these floor contacts are (x, y) here and (y, -x) in MuJoCo.
        friction = friction[[1, 0, 2, 4, 3]]
    kinds = sorted((first_geom["kind"], second_geom["kind"]))
    legacy_flags = mujoco.mjtDisableBit.mjDSBL_NATIVECCD.value | mujoco.mjtDisableBit.mjDSBL_MULTICCD.value
    uses_portal = kinds == [CYLINDER, BOX] and mj_model.opt.disableflags & legacy_flags == legacy_flags
    return {
        "max_portal_iterations": mj_model.opt.ccd_iterations * uses_portal,
        "portal_tolerance": mj_model.opt.ccd_tolerance * uses_portal,
        "function": 0 if is_plane_pair else narrowphase.get_collision_function(*kinds),
        "is_swapped": is_swapped,
        "margin": margin,
        "bounding_radius": first_geom["bounding_radius"] + second_geom["bounding_radius"] + margin + BOUND_PADDING,
        "friction_directions": max(condim - 1, 2),
        "friction": friction,
        "solver_params": make_solver_params(mj_model, solref, solimp, inverse_mass),
        "sensor_address": _find_contact_sensor(tree, *bodies),
    }


def _find_contact_sensor(tree: KinematicTree, *bodies: int) -> int:
    mj_model = tree.mj_model

    def is_in_subtree(body: int, ancestor: int) -> bool:
        return body == ancestor or (body != 0 and is_in_subtree(mj_model.body_parentid[body], ancestor))

    addresses = [
        mj_model.sensor_adr[sensor]
        for sensor in np.flatnonzero((mj_model.sensor_type == sensors.CONTACT) & np.isin(mj_model.sensor_refid, bodies))
        if is_in_subtree(sum(bodies) - mj_model.sensor_refid[sensor], mj_model.sensor_objid[sensor])
    ]
    if len(addresses) > 1:
        raise UserError("Simulator does not support: two contact sensors that count the same contact")
    return addresses[0] if addresses else -1
