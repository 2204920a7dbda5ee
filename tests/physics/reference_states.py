"""Small MJCF models, and random states evaluated by both `Simulator` and MuJoCo."""

import re

import mujoco
import numpy as np

from cpid.physics.kinematic_tree import KinematicTree
from cpid.physics.lanes import WIDTH
from cpid.physics.simulator import Simulator

ROBOT_XML = """
<body name="trunk" pos="0 0 0.3">
  <freejoint/><geom type="box" size=".15 .1 .05"/><site name="eye" pos=".1 0 .02" euler="10 20 30"/>
  <body pos="-.1 0 .1" euler="0 30 0"><geom type="capsule" size=".05 .03"/></body>
  <body pos=".2 0 0" euler="0 0 20">
    <joint name="hip" axis="0 1 1" pos="-.02 0 .01" ref="10" armature=".01" {hip}/>
    <geom type="capsule" size=".03" fromto="0 0 0 .2 0 0"/>
    <body pos=".2 0 0">
      <joint name="shin" type="slide" axis="1 0 0" {shin}/><joint name="knee" axis="0 1 0"/>
      <geom size=".05" pos=".1 0 0"/><site name="toe" size=".06" pos=".1 0 -.03"/>
    </body>
  </body>
  <body pos="-.2 0 0">
    <joint name="tail" type="ball" pos=".01 0 0"/><geom type="capsule" size=".03 .1" pos="0 0 -.1"/>
  </body>
</body>
"""
FLOOR = '<geom type="plane" size="1 1 1"/>'
NO_COLLISIONS = '<default><geom contype="0" conaffinity="0"/></default>'


def make_robot_xml(hip="", shin=""):
    return ROBOT_XML.format(hip=hip, shin=shin)


def compile_model(bodies, extra_xml="", options=""):
    """Compile a model. `tolerance` defaults to 0, so that MuJoCo's solver converges fully."""
    flags = '<flag nativeccd="disable" multiccd="disable"/>'
    options += "" if re.search(r"\btolerance=", options) else ' tolerance="0"'
    return mujoco.MjModel.from_xml_string(
        f"<mujoco><option {options}>{flags}</option><worldbody>{bodies}</worldbody>{extra_xml}</mujoco>"
    )


def make_random_simulator(model, worlds, seed=0, substeps=1, position_std=0.15):
    """Return a simulator with random states and controls, and uniformly random orientations of free bodies."""
    rng, simulator = np.random.default_rng(seed), Simulator(model, worlds, substeps)
    simulator.qpos += rng.normal(0, position_std, simulator.qpos.shape)
    for address in model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE.value]:
        simulator.qpos[:, address + 3 : address + 7] = rng.normal(size=(worlds, 4))
    for qpos in simulator.qpos:
        mujoco.mj_normalizeQuat(model, qpos)
    simulator.qvel[:] = rng.normal(size=simulator.qvel.shape)
    simulator.control[:] = rng.normal(size=simulator.control.shape)
    return simulator


def make_reference_data(simulator, world):
    data = mujoco.MjData(simulator.mj_model)
    data.qpos, data.qvel, data.ctrl = simulator.qpos[world], simulator.qvel[world], simulator.control[world]
    mujoco.mj_forward(simulator.mj_model, data)
    return data


def iterate_reference_states(model, group_count=5, position_std=0.15, velocity_scale=1.0):
    """Yield (simulator, lane, MjData) for random states, with `forward` evaluated by both engines."""
    for seed in range(group_count):
        simulator = make_random_simulator(model, WIDTH, seed, position_std=position_std)
        simulator.qvel *= velocity_scale
        simulator.forward(np.arange(WIDTH))
        for lane in range(WIDTH):
            yield simulator, lane, make_reference_data(simulator, lane)


def get_lane_contacts(simulator, lane):
    data = simulator.data
    active = data["contacts"][data["active_contacts"][: data["contact_count"]]]
    return active[active["is_present"] >> lane & 1 == 1]


def get_mj_body_ids(model):
    return KinematicTree(model).mj_body_ids


def assert_close(actual, expected, tolerance=1e-11):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * (1 + np.abs(expected).max(initial=0)))


def assert_divergence_is_isolated(make_simulator, world_indices, field, invalid_value):
    simulator, baseline, is_corrupted = make_simulator(), make_simulator(), world_indices % 5 == 2
    getattr(simulator, field)[is_corrupted, 2] = invalid_value
    assert (simulator.step(world_indices), baseline.step(world_indices)) == (is_corrupted.sum(), 0)
    np.testing.assert_array_equal(simulator.diverged, is_corrupted)
    np.testing.assert_array_equal(simulator.rows[~is_corrupted], baseline.rows[~is_corrupted])
