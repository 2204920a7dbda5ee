"""The inputs and results of many worlds of one MuJoCo model, with a row for each world."""

import mujoco
import numpy as np

POSE_SIZE = 7


class BatchState:
    """Each array has the world as its first axis, and is a view of `rows` that starts at `columns[name]`.

    qpos, qvel, control    as in MuJoCo
    qacc                   the latest accelerations, from which the solver starts
    mocap                  for each mocap body, its position and quaternion
    mocap_offsets          for each substep, a translation that is added to every welded mocap body
    sensordata             as in MuJoCo, at the end of the step
    origin                 the first moving body's `xpos`, which without sensors lags behind as it does in MuJoCo

    After a step, `diverged` is 1 for each world whose state is NaN or out of range.
    """

    def __init__(self, mj_model: mujoco.MjModel, world_count: int, substeps: int, sensordata_size: int) -> None:
        self.mj_model, self.substeps = mj_model, substeps
        sizes = {
            "qpos": mj_model.nq,
            "qvel": mj_model.nv,
            "qacc": mj_model.nv,
            "control": mj_model.nu,
            "mocap": POSE_SIZE * mj_model.nmocap,
            "mocap_offsets": 3 * substeps if mujoco.mjtEq.mjEQ_WELD.value in mj_model.eq_type else 0,
            "sensordata": sensordata_size,
            "origin": 3,
        }
        *starts, width = np.cumsum([0, *sizes.values()]).tolist()
        self.rows, self.columns = np.zeros((world_count, width)), dict(zip(sizes, starts, strict=True))
        views = np.split(self.rows, starts[1:], axis=1)
        self.qpos, self.qvel, self.qacc, self.control, mocap, mocap_offsets, self.sensordata, self.origin = views
        self.mocap = mocap.reshape(world_count, -1, POSE_SIZE)
        self.mocap_offsets = mocap_offsets.reshape(world_count, -1, 3)
        self.qpos[:] = mj_model.qpos0
        self.mocap[:] = np.c_[mj_model.body_pos, mj_model.body_quat][mj_model.body_mocapid >= 0]
        self.diverged = np.zeros(world_count, np.int64)
