"""Batched simulation of one MuJoCo model."""

import threading

import mujoco
import numpy as np

from cpid.physics.data import make_data
from cpid.physics.io import read_model
from cpid.physics.planar import is_planar
from cpid.physics.state import BatchState
from cpid.physics.stepping import StateRows, step_planar_worlds, step_worlds
from cpid.physics.structs import StructInstance


class _ThreadWorkspace(threading.local):
    """`threading.local` runs `__init__` again in each thread that uses the object."""

    def __init__(self, model: StructInstance, mj_model: mujoco.MjModel) -> None:
        self.mj_data = mujoco.MjData(mj_model)
        self.data = make_data(model, self.mj_data)


class Simulator(BatchState):
    """Simulates `worlds` copies of `mj_model`, taking `substeps` MuJoCo steps in each call of `step`.

    Write the inputs into the arrays of `BatchState`, call `step`, and read the results from them. Several threads may
    step different worlds concurrently. Raises `UserError` if the model uses an unsupported feature.

    World i simulates only its first `awake_trees[i]` kinematic trees; the others neither move nor collide.

    Set `has_zero_distance_contact[i]` if a geom of world i lies exactly on a surface. Rounding then decides whether the
    contact is active, so the next call takes its first accelerations from MuJoCo, with all trees awake.
    """

    def __init__(self, mj_model: mujoco.MjModel, worlds: int, substeps: int) -> None:
        super().__init__(mj_model, worlds, substeps, mj_model.nsensordata)
        self.model, self.awake_trees = read_model(mj_model), np.full(worlds, mj_model.ntree, np.int64)
        self.has_zero_distance_contact = np.zeros(worlds, np.int64)
        flag_tables = {
            "awake_trees": self.awake_trees,
            "has_zero_distance_contact": self.has_zero_distance_contact,
            "diverged": self.diverged,
            "workloads": np.zeros(worlds, np.int64),
        }
        self._rows = StructInstance(
            StateRows, values=self.rows, width=self.rows.shape[1], **flag_tables, **self.columns
        )
        self._step_worlds = step_planar_worlds if is_planar(self.model) else step_worlds
        self._workspace = _ThreadWorkspace(self.model, mj_model)

    @property
    def data(self) -> StructInstance:
        """The calling thread's workspace, which holds the last group that it stepped."""
        return self._workspace.data

    def _forward_in_mujoco(self, worlds: np.ndarray) -> None:
        mj_model, data = self.mj_model, self._workspace.mj_data
        mocap_ids = mj_model.body_mocapid[mj_model.eq_obj1id[mj_model.eq_type == mujoco.mjtEq.mjEQ_WELD.value]]
        for world in worlds.tolist():
            data.qpos, data.qvel, data.ctrl = self.qpos[world], self.qvel[world], self.control[world]
            data.mocap_pos, data.mocap_quat = self.mocap[world, :, :3], self.mocap[world, :, 3:]
            data.mocap_pos[mocap_ids] += self.mocap_offsets[world, :1].sum(axis=0)
            data.qacc_warmstart = self.qacc[world]
            mujoco.mj_forward(mj_model, data)
            self.qacc[world], self.sensordata[world] = data.qacc, data.sensordata

    def step(self, worlds: np.ndarray) -> int:
        """Take `substeps` steps in `worlds`, an integer array of indices, and return how many of them diverged."""
        addresses = self.model.address, self.data.address, self._rows.address
        if np.count_nonzero(self.has_zero_distance_contact):
            self._forward_in_mujoco(worlds[self.has_zero_distance_contact[worlds] > 0])
        return self._step_worlds(*addresses, worlds, self.substeps)

    def forward(self, worlds: np.ndarray) -> int:
        """Compute `qacc` and `sensordata` of `worlds` without stepping, and return how many of them diverged."""
        mujoco_worlds = worlds[self.has_zero_distance_contact[worlds] > 0]
        diverged_count = self._step_worlds(self.model.address, self.data.address, self._rows.address, worlds, 0)
        if len(mujoco_worlds):
            self._forward_in_mujoco(mujoco_worlds)
        return diverged_count
