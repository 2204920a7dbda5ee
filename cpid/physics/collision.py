"""Collision detection: lists the contacts of a group of worlds, each with a mask of the lanes that have it."""

from cpid.core.jit import helper, inlined
from cpid.physics import broadphase, collision_cylinder, collision_plane, narrowphase
from cpid.physics.contacts import get_variant
from cpid.physics.data import CANDIDATE_SIZE, Contact, Data
from cpid.physics.formulas import to_bits
from cpid.physics.model import BOX, CAPSULE, CYLINDER, PLANE, SPHERE, GeomPair, Model

_SPHERE_POINT_COUNT, _CAPSULE_POINT_COUNT, _MAX_POINT_COUNT = (
    collision_plane.CANDIDATE_COUNTS[kind] for kind in (SPHERE, CAPSULE, BOX)
)


@inlined
def _filter_solid_pair(model: Model, data: Data, pair: GeomPair, lane_bits: int) -> int:
    """Return the lanes of `lane_bits` in which two solids pass the broadphase tests, cheapest first."""
    lane_bits &= to_bits(broadphase.check_spheres(pair, data.geoms[pair.first], data.geoms[pair.second]))
    if not lane_bits:
        return 0
    # The second geom has the later type, in the order sphere, capsule, cylinder, box and mesh.
    first_index, second_index = (pair.second, pair.first) if pair.is_swapped else (pair.first, pair.second)
    first, second = model.geoms[first_index], model.geoms[second_index]
    first_state, second_state = data.geoms[first_index], data.geoms[second_index]
    if first.kind == SPHERE and second.kind >= BOX:
        return lane_bits & to_bits(
            broadphase.check_sphere_and_box(pair, first, second, first_state, second_state, data)
        )
    if first.kind < BOX:
        lane_bits &= to_bits(broadphase.check_capsules(pair, first, second, first_state, second_state))
    for _ in range(2):
        if not lane_bits or second.kind < CYLINDER:
            break
        lane_bits &= to_bits(broadphase.check_face_axes(pair, second, first, second_state, first_state, data))
        first, second, first_state, second_state = second, first, second_state, first_state
    return lane_bits


@inlined
def _filter_floor_pair(model: Model, data: Data, pair: GeomPair, lane_bits: int) -> int:
    geom, state = model.geoms[pair.second], data.geoms[pair.second]
    lane_bits &= to_bits(broadphase.check_floor_sphere(pair, state))
    if lane_bits and geom.kind >= CYLINDER:
        lane_bits &= to_bits(broadphase.check_floor_support(pair, geom, state, data))
    return lane_bits


@helper
def _add_contact(model: Model, data: Data, pair_index: int, contact_index: int, is_present: int) -> Contact:
    pair = model.pairs[pair_index]
    contact = data.contacts[pair.first_contact + contact_index]
    data.active_contacts[data.contact_count] = pair.first_contact + contact_index
    data.contact_count += 1
    contact.pair, contact.is_present, contact.variant = (
        pair_index,
        is_present,
        get_variant(pair, model.geoms[pair.second].kind),
    )
    contact.body, contact.other_body = model.geoms[pair.second].frame.body, model.geoms[pair.first].frame.body
    contact.cost_index = contact.body
    if contact.other_body >= model.first_moving_body:
        # Geom pairs are sorted by body, so only the last body pair can match.
        last_pair = data.body_pairs[max(data.body_pair_count - 1, 0)]
        if data.body_pair_count == 0 or last_pair.body != contact.body or last_pair.other_body != contact.other_body:
            last_pair = data.body_pairs[data.body_pair_count]
            last_pair.body, last_pair.other_body, last_pair.is_present = contact.body, contact.other_body, 0
            data.body_pair_count += 1
        last_pair.is_present = to_bits(last_pair.is_present) | is_present
        contact.cost_index = data.first_pair_cost + data.body_pair_count - 1
    return contact


@inlined
def _collide_plane(model: Model, data: Data, pair_index: int, lane_bits: int) -> None:
    pair = model.pairs[pair_index]
    geom, state = model.geoms[pair.second], data.geoms[pair.second]
    collision_plane.find_candidates(geom, state, data)
    candidate_count = (
        _SPHERE_POINT_COUNT
        if geom.kind == SPHERE
        else _CAPSULE_POINT_COUNT
        if geom.kind == CAPSULE
        else _MAX_POINT_COUNT
    )
    for contact_index in range(candidate_count):
        is_present = lane_bits & to_bits(collision_plane.is_within_margin(pair, data, 3 * contact_index))
        if is_present:
            collision_plane.fill_contact(
                _add_contact(model, data, pair_index, contact_index, is_present), geom, state, data, 3 * contact_index
            )


@inlined
def _collide_convex(model: Model, data: Data, pair_index: int, lane_bits: int) -> None:
    pair, candidate_count, mujoco_bits = model.pairs[pair_index], 0, lane_bits
    data.narrowphase_lanes |= lane_bits
    if pair.max_portal_iterations:
        candidate_count, mujoco_bits = collision_cylinder.find_contact(model, data, pair, lane_bits)
    if mujoco_bits:
        candidate_count = narrowphase.find_candidates(model, data, pair, mujoco_bits, candidate_count)
    for contact_index in range(candidate_count):
        is_present = lane_bits & to_bits(narrowphase.is_within_margin(pair, data, CANDIDATE_SIZE * contact_index))
        if not is_present:
            continue
        data.solid_contact_lanes |= is_present
        contact = _add_contact(model, data, pair_index, contact_index, is_present)
        narrowphase.fill_contact(contact, data, CANDIDATE_SIZE * contact_index, -1.0 if pair.is_swapped else 1.0)


@helper
def detect_collisions(model: Model, data: Data) -> None:
    """Fill `data.active_contacts` and `data.body_pairs` from the geom poses."""
    data.contact_count = data.body_pair_count = 0
    for group_index in range(model.trees[data.last_tree].end_pair_group):
        pair_group = model.pair_groups[group_index]
        group_bits = to_bits(data.awake[model.bodies[pair_group.second_root].tree])
        group_bits &= to_bits(broadphase.check_tree_spheres(pair_group, data))
        if not group_bits:
            continue
        for pair_index in range(pair_group.first_pair, pair_group.end_pair):
            pair = model.pairs[pair_index]
            if model.geoms[pair.first].kind == PLANE:
                lane_bits = _filter_floor_pair(model, data, pair, group_bits)
            else:
                lane_bits = _filter_solid_pair(model, data, pair, group_bits)
            if lane_bits and pair.function:
                _collide_convex(model, data, pair_index, lane_bits)
            elif lane_bits:
                _collide_plane(model, data, pair_index, lane_bits)
