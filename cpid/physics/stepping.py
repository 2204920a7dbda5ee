"""The stepping kernel: gathers each group of worlds from their rows into lanes, steps it, and scatters it back."""

import numpy as np

from cpid.core.jit import helper, inlined, kernel
from cpid.physics import articulated, collision, constraint, forces, forward, kinematics, sensors, smooth, solver
from cpid.physics.data import BodyState, Data
from cpid.physics.formulas import formula, make_struct_cast, specialize_cases, to_bits, view_floats
from cpid.physics.lanes import WIDTH, where
from cpid.physics.model import Model
from cpid.physics.planar import PLANAR_VARIANT
from cpid.physics.spatial import ZERO, concatenate, normalize_quaternion
from cpid.physics.state import POSE_SIZE
from cpid.physics.structs import LaneMask, Real, Struct, Table

_MAX_SORTED_CONTACT_COUNT = 31
_WORKLOAD_COUNT = 3 * (_MAX_SORTED_CONTACT_COUNT + 1)


class StateRows(Struct):
    """The state of all worlds, each a row of `width` floats, and the first column of each field."""

    values: Table[float]
    width: int
    qpos: int
    qvel: int
    qacc: int
    control: int
    mocap: int
    mocap_offsets: int
    sensordata: int
    origin: int
    awake_trees: Table[int]
    has_zero_distance_contact: Table[int]
    diverged: Table[int]
    workloads: Table[int]
    """For each world, a number below `_WORKLOAD_COUNT` that describes its latest contacts. It affects only speed."""


_cast_model, _cast_data, _cast_rows = map(make_struct_cast, (Model, Data, StateRows))
_cast_planar_data = make_struct_cast(Data, PLANAR_VARIANT)


@helper
def _gather_columns(rows: StateRows, data: Data, table: Table[Real], column: int, count: int) -> None:
    floats = view_floats(table)
    for lane in range(WIDTH):
        start = data.world_indices[lane] * rows.width + column
        for offset in range(count):
            floats[offset * WIDTH + lane] = rows.values[start + offset]


@helper
def scatter_columns(rows: StateRows, data: Data, lane: int, table: Table[Real], column: int, count: int) -> None:
    floats, start = view_floats(table), data.world_indices[lane] * rows.width + column
    for offset in range(count):
        rows.values[start + offset] = floats[offset * WIDTH + lane]


@formula
def _set_static_pose(model: Model, state: BodyState, pose: Table[Real], is_world: int) -> None:
    for world in specialize_cases(is_world, (0, 1)):
        state.position, state.quaternion = (
            (ZERO, concatenate(1.0, ZERO)) if world else (pose.read(0, 3), normalize_quaternion(pose.read(3, 4)))
        )
    kinematics.update_rotation(state)
    # An upward acceleration of the static bodies is equivalent to gravity.
    state.bias_acceleration = concatenate(ZERO, -model.gravity)


@formula
def _select_if_awake(awake: LaneMask, value: Real, fallback: float) -> Real:
    return where(awake, value, fallback)


@helper
def load_group(model: Model, data: Data, rows: StateRows, group_size: int) -> None:
    """Gather a group, whose first world has the most awake trees. In other lanes, sleeping trees are set to `qpos0`."""
    data.last_tree = rows.awake_trees[data.world_indices[0]] - 1
    extent = model.trees[data.last_tree]
    _gather_columns(rows, data, data.qpos, rows.qpos, extent.end_qpos)
    _gather_columns(rows, data, data.qvel, rows.qvel, extent.end_dof)
    _gather_columns(rows, data, data.qacc, rows.qacc, extent.end_dof)
    _gather_columns(rows, data, data.control, rows.control, model.actuator_count)
    for tree in range(data.last_tree + 1):
        awake = 0
        for lane in range(group_size):
            awake |= (rows.awake_trees[data.world_indices[lane]] > tree) << lane
        data.awake[tree] = awake
        if tree:
            for index in range(model.trees[tree - 1].end_qpos, model.trees[tree].end_qpos):
                data.qpos[index] = _select_if_awake(data.awake[tree], data.qpos[index], model.qpos0[index])
            for dof in range(model.trees[tree - 1].end_dof, model.trees[tree].end_dof):
                data.qvel[dof] = _select_if_awake(data.awake[tree], data.qvel[dof], 0.0)
                data.qacc[dof] = _select_if_awake(data.awake[tree], data.qacc[dof], 0.0)
    data.is_stable, data.has_default_layout = data.awake[0], 0
    data.search.evaluation += 1  # Invalidates the warm-start active set, which belongs to other worlds.
    for body in range(model.first_moving_body):
        _gather_columns(rows, data, data.pose_buffer, rows.mocap + POSE_SIZE * (body - 1), POSE_SIZE if body else 0)
        _set_static_pose(model, data.bodies[body], data.pose_buffer, int(body == 0))
    for index in range(model.first_moving_geom):
        kinematics.update_geom_pose(model.geoms[index].frame, data.geoms[index], data)


@formula
def _write_origin(data: Data) -> None:
    data.pose_buffer.write(0, data.origin)


@helper
def store_group(model: Model, data: Data, rows: StateRows, group_size: int) -> int:
    """Scatter a group to its rows, and return how many of its worlds diverged."""
    _write_origin(data)
    diverged_count = 0
    for lane in range(group_size):
        world = data.world_indices[lane]
        extent = model.trees[rows.awake_trees[world] - 1]
        scatter_columns(rows, data, lane, data.qpos, rows.qpos, extent.end_qpos)
        scatter_columns(rows, data, lane, data.qvel, rows.qvel, extent.end_dof)
        scatter_columns(rows, data, lane, data.qacc, rows.qacc, extent.end_dof)
        scatter_columns(rows, data, lane, data.sensordata, rows.sensordata, model.sensordata_size)
        scatter_columns(rows, data, lane, data.pose_buffer, rows.origin, 3)
        rows.diverged[world] = ~to_bits(data.is_stable) >> lane & 1
        diverged_count += rows.diverged[world]
    return diverged_count


@helper
def _restore_mujoco_accelerations(model: Model, data: Data, rows: StateRows, group_size: int) -> None:
    for lane in range(group_size):
        world = data.world_indices[lane]
        for dof in range(model.trees[rows.awake_trees[world] - 1].end_dof * rows.has_zero_distance_contact[world]):
            view_floats(data.qacc)[dof * WIDTH + lane] = rows.values[world * rows.width + rows.qacc + dof]
        rows.has_zero_distance_contact[world] = 0


@formula
def _read_mocap_offset(data: Data) -> None:
    data.mocap_offset = data.pose_buffer.read(0, 3)


@inlined
def _compute_accelerations(model: Model, data: Data) -> None:
    """Compute `qacc`, warm-started from its previous value."""
    kinematics.compute_kinematics(model, data)
    collision.detect_collisions(model, data)
    smooth.run_outward_pass(model, data)
    forces.apply_forces(model, data)
    articulated.find_coupled_dofs(model, data)
    articulated.initialize_costs(model, data, data.awake)
    constraint.make_constraints(model, data)
    solver.solve_constraints(model, data)


@inlined
def _integrate_euler(model: Model, data: Data) -> None:
    """Take a step. Joint damping B is implicit: the velocities change by h (M + hB)⁻¹ M a = h (a − (M + hB)⁻¹ hB a)."""
    if model.has_damping:
        articulated.solve_implicit_damping(model, data)
    for dof in range(model.trees[data.last_tree].end_dof):
        acceleration = data.qacc[dof] - data.direction[dof] if model.has_damping else data.qacc[dof]
        data.qvel[dof] += acceleration * model.timestep
    forward.integrate_positions(model, data, data.qpos, data.qvel, model.timestep)


@helper
def _store_workloads(data: Data, rows: StateRows, group_size: int) -> None:
    """Rank the worlds by how near two solids came during the step, and then by their final number of contacts."""
    for lane in range(group_size):
        contact_count = 0
        for index in range(data.contact_count):
            contact_count += to_bits(data.contacts[data.active_contacts[index]].is_present) >> lane & 1
        proximity = (data.narrowphase_lanes >> lane & 1) + (data.solid_contact_lanes >> lane & 1)
        workload = proximity * (_MAX_SORTED_CONTACT_COUNT + 1) + min(contact_count, _MAX_SORTED_CONTACT_COUNT)
        rows.workloads[data.world_indices[lane]] = workload
    data.narrowphase_lanes = data.solid_contact_lanes = 0


@kernel
def step_worlds(
    model_address: int, data_address: int, rows_address: int, world_indices: np.ndarray, substeps: int
) -> int:
    """Step the worlds in `world_indices`, and return how many diverged.

    A final evaluation is added if the model has sensors, so that they describe the final state, or if `substeps` is 0.
    """
    model, data, rows = _cast_model(model_address), _cast_data(data_address), _cast_rows(rows_address)
    return _step_groups(model, data, rows, world_indices, substeps)


@kernel
def step_planar_worlds(
    model_address: int, data_address: int, rows_address: int, world_indices: np.ndarray, substeps: int
) -> int:
    """The same as `step_worlds`, for a model that satisfies `planar.is_planar`."""
    model, data, rows = _cast_model(model_address), _cast_planar_data(data_address), _cast_rows(rows_address)
    return _step_groups(model, data, rows, world_indices, substeps)


@inlined
def _step_groups(model: Model, data: Data, rows: StateRows, world_indices: np.ndarray, substeps: int) -> int:
    stage_count = 4 if model.is_rk4 else 1
    evaluation_count, diverged_count = substeps * stage_count, 0
    order = _sort_worlds(rows, world_indices)
    for start in range(0, len(order), WIDTH):
        group_size = min(len(order) - start, WIDTH)
        for lane in range(WIDTH):
            data.world_indices[lane] = order[start + min(lane, group_size - 1)]
        load_group(model, data, rows, group_size)
        for evaluation in range(evaluation_count + (model.sensor_count > 0 or substeps == 0)):
            substep, stage = divmod(evaluation, stage_count)
            if model.weld_count and stage == 0:
                _gather_columns(
                    rows, data, data.pose_buffer, rows.mocap_offsets + 3 * max(min(substep, substeps - 1), 0), 3
                )
                _read_mocap_offset(data)
            _compute_accelerations(model, data)
            if evaluation == 0:
                _restore_mujoco_accelerations(model, data, rows, group_size)
            if stage == 0:
                forward.detect_divergence(model, data)
            if evaluation == evaluation_count:
                sensors.read_sensors(model, data)
            elif model.is_rk4:
                forward.integrate_rk4_stage(model, data, stage)
            else:
                _integrate_euler(model, data)
        forward.detect_divergence(model, data)
        _store_workloads(data, rows, group_size)
        diverged_count += store_group(model, data, rows, group_size)
    return diverged_count


@inlined
def _get_sort_key(rows: StateRows, world: int) -> int:
    return (rows.awake_trees[world] - 1) * _WORKLOAD_COUNT + rows.workloads[world]


@helper
def _sort_worlds(rows: StateRows, world_indices: np.ndarray) -> np.ndarray:
    """Sort by descending awake trees and then workload, because a group costs as much as the union of its worlds."""
    order, key_count = np.empty(len(world_indices), np.int64), 0
    for world in world_indices:
        key_count = max(key_count, _get_sort_key(rows, world) + 1)
    starts = np.empty(key_count, np.int64)
    for key in range(key_count):
        starts[key] = 0
    for world in world_indices:
        starts[_get_sort_key(rows, world)] += 1
    start = 0
    for key in range(key_count - 1, -1, -1):
        starts[key], start = start, start + starts[key]
    for world in world_indices:
        key = _get_sort_key(rows, world)
        order[starts[key]] = world
        starts[key] += 1
    return order
