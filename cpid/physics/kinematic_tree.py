"""Converts MuJoCo's bodies and joints: welded bodies are merged, and a free joint becomes three slides and a ball."""

from typing import Any

import mujoco
import numpy as np

from cpid.physics.model import BALL, SLIDE

type TableRow = dict[str, Any]


def make_solver_params(model: mujoco.MjModel, solref: np.ndarray, solimp: np.ndarray, inverse_mass: float) -> TableRow:
    """Return the `SolverParams` row of a constraint with MuJoCo's `solref` and `solimp`, and this `inverse_mass`."""
    min_impedance, max_impedance, midpoint = np.clip(solimp[[0, 1, 3]], mujoco.mjMINIMP, mujoco.mjMAXIMP)
    time_constant = max(solref[0], 2 * model.opt.timestep)  # MuJoCo's `refsafe` bound.
    return {
        "stiffness": 1 / (max_impedance * time_constant * solref[1]) ** 2,
        "damping": 2 / (max_impedance * time_constant),
        "min_impedance": min_impedance,
        "max_impedance": max_impedance,
        "inverse_width": 1 / solimp[2],
        "midpoint": midpoint,
        "lower_coefficient": 1 / midpoint,
        "upper_coefficient": 1 / (1 - midpoint),
        "mass": 1 / max(inverse_mass, mujoco.mjMINVAL),
    }


class KinematicTree:
    """The merged bodies of `mj_model`.

    Merged body i has the frame of MuJoCo body `mj_body_ids[i]`, and MuJoCo body b belongs to `merged_indices[b]`.
    """

    def __init__(self, mj_model: mujoco.MjModel) -> None:
        self.mj_model, self.reference_data = mj_model, mujoco.MjData(mj_model)
        mujoco.mj_kinematics(mj_model, self.reference_data)
        static_bodies = [0, *np.flatnonzero(mj_model.body_mocapid >= 0)]
        self.mj_body_ids = [*static_bodies, *np.flatnonzero(mj_model.body_jntnum)]
        self.first_moving_body = len(static_bodies)
        self.merged_indices = np.zeros(mj_model.nbody, int)
        for body in range(1, mj_model.nbody):
            self.merged_indices[body] = (
                self.mj_body_ids.index(body) if body in self.mj_body_ids else self.get_merged_parent(body)
            )
        self.joints: list[TableRow] = []
        self.joint_indices: dict[int, int] = {}
        self.bodies = [self._read_body(index) for index in range(len(self.mj_body_ids))]

    def get_merged_parent(self, mj_body_id: int) -> int:
        """Return the merged body that contains the parent of a MuJoCo body."""
        return self.merged_indices[self.mj_model.body_parentid[mj_body_id]]

    def make_frame(self, body: int, position: np.ndarray, rotation: np.ndarray) -> TableRow:
        """Return the `Frame` on merged body `body` that has this world `position` and `rotation` at `qpos0`."""
        origin = self.reference_data.xpos[self.mj_body_ids[body]]
        axes = self.reference_data.xmat[self.mj_body_ids[body]].reshape(3, 3)
        return {"body": body, "position": (position - origin) @ axes, "rotation": axes.T @ rotation.reshape(3, 3)}

    def get_site_frame(self, index: int) -> TableRow:
        """Return the `Frame` of the site with id `index`."""
        body = self.merged_indices[self.mj_model.site_bodyid[index]]
        return self.make_frame(body, self.reference_data.site_xpos[index], self.reference_data.site_xmat[index])

    def get_inertial_frame(self, mj_body_id: Any) -> TableRow:
        """Return the `Frame` of a MuJoCo body's principal axes of inertia."""
        return self.make_frame(
            self.merged_indices[mj_body_id],
            self.reference_data.xipos[mj_body_id],
            self.reference_data.ximat[mj_body_id],
        )

    def _read_body(self, index: int) -> TableRow:
        if index < self.first_moving_body:
            return {"parent": 0, "tree": -1}
        mj_model, mj_body_id, quaternion = self.mj_model, self.mj_body_ids[index], np.zeros(4)
        local_frame = self.make_frame(
            self.get_merged_parent(mj_body_id),
            self.reference_data.xpos[mj_body_id],
            self.reference_data.xmat[mj_body_id],
        )
        if mj_model.jnt_type[mj_model.body_jntadr[mj_body_id]] == mujoco.mjtJoint.mjJNT_FREE:
            local_frame |= {"position": np.zeros(3), "rotation": np.eye(3)}  # Its `qpos` is its world pose.
        mujoco.mju_mat2Quat(quaternion, local_frame["rotation"].ravel())
        first_joint = len(self.joints)
        for joint in mj_model.body_jntadr[mj_body_id] + np.arange(mj_model.body_jntnum[mj_body_id]):
            self.joint_indices[joint] = len(self.joints)
            self.joints += [row | {"tree": mj_model.body_treeid[mj_body_id]} for row in self._read_joints(joint)]
        return {
            "parent": local_frame["body"],
            "tree": mj_model.body_treeid[mj_body_id],
            "first_joint": first_joint,
            "end_joint": len(self.joints),
            "first_dof": mj_model.body_dofadr[mj_body_id],
            "end_dof": mj_model.body_dofadr[mj_body_id] + mj_model.body_dofnum[mj_body_id],
            "position": local_frame["position"],
            "quaternion": quaternion,
            **self._merge_inertias(index),
        }

    def _merge_inertias(self, index: int) -> TableRow:
        body_ids = np.flatnonzero(self.merged_indices == index)
        masses, frames = self.mj_model.body_mass[body_ids], [self.get_inertial_frame(body_id) for body_id in body_ids]
        center, inertia = np.average([frame["position"] for frame in frames], 0, masses), np.zeros((3, 3))
        for body_id, mass, frame in zip(body_ids, masses, frames, strict=True):
            axes, offset = frame["rotation"], frame["position"] - center
            inertia += axes * self.mj_model.body_inertia[body_id] @ axes.T + mass * (
                offset @ offset * np.eye(3) - np.outer(offset, offset)
            )
        return {"mass": masses.sum(), "center": center, "inertia": inertia}

    def _read_joints(self, joint: int) -> list[TableRow]:
        mj_model = self.mj_model
        qpos_index, dof = mj_model.jnt_qposadr[joint], mj_model.jnt_dofadr[joint]
        if mj_model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
            slides = [
                {"kind": SLIDE, "qpos_index": qpos_index + axis_index, "dof": dof + axis_index, "axis": axis}
                for axis_index, axis in enumerate(np.eye(3))
            ]
            return [*slides, {"kind": BALL, "qpos_index": qpos_index + 3, "dof": dof + 3}]
        return [
            {
                "kind": mj_model.jnt_type[joint],
                "qpos_index": qpos_index,
                "dof": dof,
                "axis": mj_model.jnt_axis[joint],
                "anchor": mj_model.jnt_pos[joint],
                "has_anchor_offset": mj_model.jnt_pos[joint].any(),
                "reference": mj_model.qpos0[qpos_index],
                "spring_stiffness": mj_model.jnt_stiffness[joint],
                "spring_reference": mj_model.qpos_spring[qpos_index],
                "limited": mj_model.jnt_limited[joint],
                "low": mj_model.jnt_range[joint, 0],
                "high": mj_model.jnt_range[joint, 1],
                "margin": mj_model.jnt_margin[joint],
                "solver_params": make_solver_params(
                    mj_model, mj_model.jnt_solref[joint], mj_model.jnt_solimp[joint], mj_model.dof_invweight0[dof]
                ),
            }
        ]
