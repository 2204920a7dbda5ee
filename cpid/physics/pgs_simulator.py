"""Batched simulation of a model that selects the PGS solver, as Humanoid does.

It shares every stage but the constraints with `Simulator`. Its kernel is separate, so other models do not compile it.
"""

import threading

import mujoco
import numpy as np

from cpid.core.jit import inlined, kernel
from cpid.physics import (
    articulated,
    body_fields,
    collision,
    forces,
    forward,
    kinematics,
    pgs,
    pgs_rows,
    smooth,
    stepping,
)
from cpid.physics.data import Data, make_data
from cpid.physics.formulas import make_struct_cast
from cpid.physics.io import read_model
from cpid.physics.lanes import WIDTH
from cpid.physics.model import Model
from cpid.physics.state import BatchState
from cpid.physics.structs import StructInstance

_cast_model, _cast_data, _cast_state = map(make_struct_cast, (Model, Data, stepping.StateRows))
_cast_rows, _cast_solver = map(make_struct_cast, (pgs_rows.ConstraintRows, pgs.PgsSolver))
_cast_fields = make_struct_cast(body_fields.BodyFields)


@inlined
def _compute_accelerations(model: Model, data: Data, rows: pgs_rows.ConstraintRows, solver: pgs.PgsSolver) -> None:
    kinematics.compute_kinematics(model, data)
    collision.detect_collisions(model, data)
    smooth.run_outward_pass(model, data)
    forces.apply_forces(model, data)
    data.body_pair_count = 0  # PGS eliminates the dofs without constraints, so no contact couples them.
    articulated.find_coupled_dofs(model, data)
    articulated.initialize_costs(model, data, data.awake)
    articulated.minimize_cost(model, data)
    pgs_rows.make_rows(model, data, rows)
    pgs.solve_constraints(model, data, rows, solver)


@kernel
def _step_worlds(addresses: np.ndarray, world_indices: np.ndarray, substeps: int, row_counts: np.ndarray) -> int:
    """Take RK4 steps, or evaluate the current state if `substeps` is 0, and return how many worlds diverged."""
    model, state, data = _cast_model(addresses[0]), _cast_state(addresses[1]), _cast_data(addresses[2])
    rows, solver, fields = _cast_rows(addresses[3]), _cast_solver(addresses[4]), _cast_fields(addresses[5])
    evaluation_count, diverged_count = max(4 * substeps, 1), 0
    for start in range(0, len(world_indices), WIDTH):
        group_size = min(len(world_indices) - start, WIDTH)
        for lane in range(WIDTH):
            data.world_indices[lane] = world_indices[start + min(lane, group_size - 1)]
        stepping.load_group(model, data, state, group_size)
        for evaluation in range(evaluation_count):
            _compute_accelerations(model, data, rows, solver)
            if evaluation % 4 == 0:
                forward.detect_divergence(model, data)
            if evaluation == evaluation_count - 1:
                body_fields.compute_body_fields(model, data, rows, solver, fields)
            if substeps:
                forward.integrate_rk4_stage(model, data, evaluation % 4)
        forward.detect_divergence(model, data)
        data.origin = fields.center_of_mass
        diverged_count += stepping.store_group(model, data, state, group_size)
        for lane in range(group_size):
            stepping.scatter_columns(state, data, lane, fields.values, state.sensordata, fields.size)
            row_counts[data.world_indices[lane]] = pgs_rows.count_lane_rows(rows, lane)
    return diverged_count


def _remove_midphase_margins(model: StructInstance, mj_model: mujoco.MjModel) -> None:
    """As MuJoCo 2.3.3's mid-phase does, test bounding spheres without the margin if a body has several geoms."""
    pairs = model["pairs"]
    geoms = model["geoms"][np.c_[pairs["first"], pairs["second"]]]
    has_midphase = (mj_model.body_geomnum[geoms["mj_body_id"]] > 1).any(axis=1)
    pairs["bounding_radius"][has_midphase] = geoms["bounding_radius"][has_midphase].sum(axis=1)


class _PgsThreadWorkspace(threading.local):
    """`threading.local` runs `__init__` again in each thread that uses the object."""

    def __init__(self, model: StructInstance, mj_model: mujoco.MjModel) -> None:
        self.mj_data = mujoco.MjData(mj_model)
        self.data, self.rows = make_data(model, self.mj_data), pgs_rows.make_constraint_rows(model)
        self.solver, self.fields = pgs.make_solver(mj_model, self.rows), body_fields.make_body_fields(mj_model)
        self.addresses = [struct.address for struct in (self.data, self.rows, self.solver, self.fields)]


class PgsSimulator(BatchState):
    """Has the `step` and `forward` of `Simulator`, and raises `UserError` if the model uses an unsupported feature.

    `sensordata` is the concatenation of MuJoCo's `cinert`, `cvel`, `qfrc_actuator` and `cfrc_ext`, and `origin` is the
    center of mass. As in MuJoCo, after a step they describe its last RK4 stage.
    """

    def __init__(self, mj_model: mujoco.MjModel, worlds: int, substeps: int) -> None:
        self.model = read_model(mj_model, solver="PGS")
        _remove_midphase_margins(self.model, mj_model)
        self._workspace = _PgsThreadWorkspace(self.model, mj_model)
        super().__init__(mj_model, worlds, substeps, self._workspace.fields["size"])
        self._row_counts = np.zeros(worlds, np.int64)
        flag_tables = {"awake_trees": np.ones(worlds, np.int64), "diverged": self.diverged}
        self._state = StructInstance(
            stepping.StateRows, values=self.rows, width=self.rows.shape[1], **flag_tables, **self.columns
        )

    def _run_kernel(self, worlds: np.ndarray, substeps: int) -> int:
        addresses = np.array([self.model.address, self._state.address, *self._workspace.addresses])
        # The largest number of rows sets a group's cost, so worlds are grouped by their latest numbers.
        return _step_worlds(addresses, worlds[self._row_counts[worlds].argsort()], substeps, self._row_counts)

    def step(self, worlds: np.ndarray) -> int:
        """Take `substeps` steps in `worlds`, an integer array of indices, and return how many of them diverged."""
        return self._run_kernel(worlds, self.substeps)

    def forward(self, worlds: np.ndarray) -> int:
        """Compute `qacc` and `sensordata` of `worlds` without stepping, and return how many of them diverged."""
        return self._run_kernel(worlds, 0)
