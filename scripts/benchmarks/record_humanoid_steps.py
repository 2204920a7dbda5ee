# /// script
# requires-python = "==3.10.*"
# dependencies = ["gymnasium==0.28.1", "mujoco==2.3.3", "numpy<2"]
# ///
"""Record Humanoid's steps from contorted states under MuJoCo 2.3.3, as the reference of tests/physics/test_pgs.py.

    uv run --python 3.10 --script scripts/benchmarks/record_humanoid_steps.py tests/physics/humanoid_steps.npz

The task ends when the robot falls, so its traces have few contacts. These states have many, and most are unconverged
after the 50 sweeps, which makes the results depend on the order of the rows.
"""

import sys
from pathlib import Path

import gymnasium
import mujoco
import numpy as np

STATE_COUNT = 32
REORDERED_STATE_COUNT = 4
"""Further states, selected because the order of their contacts depends on the geom types, which is rare."""


def record_step(model: mujoco.MjModel, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return a random state, its `qacc`, and the results of one `mj_step` from it."""
    data = mujoco.MjData(model)
    quaternion, (low, high) = rng.normal(size=4), model.jnt_range[1:].T
    joint_positions = rng.uniform(low - 0.3, high + 0.3)
    data.qpos = np.r_[rng.normal(size=2), rng.uniform(0, 0.4), quaternion / np.linalg.norm(quaternion), joint_positions]
    data.qvel, data.ctrl = rng.normal(size=model.nv), rng.normal(0, 0.3, model.nu)
    # After a few steps the warm start is close to the solution. Without them, MuJoCo rejects it.
    for _ in range(rng.integers(3)):
        mujoco.mj_step(model, data)
    record = {name: getattr(data, name).copy() for name in ("qpos", "qvel", "ctrl", "qacc_warmstart")}
    mujoco.mj_forward(model, data)
    record |= {"qacc": data.qacc.copy(), "sweep_count": data.solver_iter, "row_count": data.nefc}
    geom_pairs = [sorted((contact.geom1, contact.geom2)) for contact in data.contact]
    record["is_reordered"] = geom_pairs != sorted(geom_pairs, key=lambda pair: (*model.geom_bodyid[pair], *pair))
    data.qacc_warmstart = record["qacc_warmstart"]
    mujoco.mj_step(model, data)
    mujoco.mj_rnePostConstraint(model, data)
    fields = np.concatenate([field.ravel() for field in (data.cinert, data.cvel, data.qfrc_actuator, data.cfrc_ext)])
    return record | {"next_qpos": data.qpos, "next_qvel": data.qvel, "fields": fields, "center": data.subtree_com[1]}


def main() -> None:
    model = mujoco.MjModel.from_xml_path(str(Path(gymnasium.__file__).parent / "envs/mujoco/assets/humanoid.xml"))
    rng = np.random.default_rng(0)
    records = [record_step(model, rng) for _ in range(STATE_COUNT)]
    while len(records) < STATE_COUNT + REORDERED_STATE_COUNT:
        if (record := record_step(model, rng))["is_reordered"]:
            records.append(record)
    np.savez_compressed(sys.argv[1], **{key: np.array([record[key] for record in records]) for key in records[0]})


if __name__ == "__main__":
    main()
