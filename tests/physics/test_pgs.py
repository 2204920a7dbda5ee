"""`PgsSimulator` against steps recorded under MuJoCo 2.3.3, and against the converged solution of today's MuJoCo."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mujoco
import numpy as np
import pytest
from reference_states import FLOOR, assert_close, assert_divergence_is_isolated, compile_model, make_reference_data

from cpid.core.errors import UserError
from cpid.envs import make_vec
from cpid.physics.pgs_simulator import PgsSimulator

RECORDING = dict(np.load(Path(__file__).with_name("humanoid_steps.npz")))
WORLD_INDICES = np.arange(len(RECORDING["qpos"]))
PGS_OPTIONS = 'solver="PGS" integrator="RK4"'
CHAIN = """
<body name="root" pos="0 0 .1">
  <freejoint/><geom type="capsule" size=".06 .1" condim="1"/>
  <body pos=".15 0 0">
    <joint name="hinge" axis="0 1 1" range="-5 5" margin=".02"/><geom size=".07" condim="1"/>
    <body pos="0 -.1 0"><joint type="ball" pos="0 .03 0"/><geom size=".04" condim="1"/></body>
    <body pos="-.05 .05 0">
      <joint name="slide" type="slide" axis="1 0 0" range="-.02 .02"/><geom size=".05" condim="1"/>
      <body pos="0 .1 0"><geom type="capsule" size=".04 .05" condim="1"/><site name="tip"/></body>
    </body>
  </body>
</body>
"""
SERVOS = '<actuator><position joint="hinge" kp="3" gear="2"/><motor joint="hinge" forcerange="-.1 .1"/></actuator>'


def make_recorded_simulator(substeps=1):
    simulator = PgsSimulator(make_vec("SafetyHumanoidVelocity").model, len(WORLD_INDICES), substeps)
    simulator.qpos[:], simulator.qvel[:] = RECORDING["qpos"], RECORDING["qvel"]
    simulator.qacc[:], simulator.control[:] = RECORDING["qacc_warmstart"], RECORDING["ctrl"]
    return simulator


def assert_rows_close(actual, expected, tolerance=1e-11):
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert_close(actual_row, expected_row, tolerance)


def test_accelerations_match_recording():
    simulator, sweep_counts = make_recorded_simulator(), RECORDING["sweep_count"]
    assert (sweep_counts == 50).sum() >= 10 and ((sweep_counts > 1) & (sweep_counts < 50)).sum() >= 5
    assert simulator.forward(WORLD_INDICES) == 0
    assert_rows_close(simulator.qacc, RECORDING["qacc"])


def test_step_and_observed_fields_match_recording():
    simulator = make_recorded_simulator()
    assert simulator.step(WORLD_INDICES) == 0
    assert_rows_close(simulator.qpos, RECORDING["next_qpos"])
    assert_rows_close(simulator.qvel, RECORDING["next_qvel"])
    assert_rows_close(simulator.sensordata, RECORDING["fields"])
    assert_rows_close(simulator.origin, RECORDING["center"])


@pytest.mark.parametrize("floor_condim", [1, 3])
def test_converged_solution_matches_newton_on_another_model(floor_condim):
    bodies = FLOOR.replace("/>", f' condim="{floor_condim}" friction="1.3"/>') + CHAIN
    model, rng = compile_model(bodies, SERVOS, f'{PGS_OPTIONS} iterations="20000"'), np.random.default_rng(0)
    simulator = PgsSimulator(model, 20, 1)
    simulator.qpos += rng.normal(0, 0.1, simulator.qpos.shape)
    simulator.qvel[:], simulator.control[:] = rng.normal(size=simulator.qvel.shape), rng.normal(size=(20, 2))
    simulator.forward(np.arange(20))
    simulator.mj_model, contact_count = compile_model(bodies, SERVOS), 0
    for world in range(20):
        data = make_reference_data(simulator, world)
        mujoco.mj_rnePostConstraint(simulator.mj_model, data)
        fields = data.cinert, data.cvel, data.qfrc_actuator, data.cfrc_ext
        assert_close(simulator.qacc[world], data.qacc, 1e-8)
        assert_close(simulator.sensordata[world], np.concatenate([field.ravel() for field in fields]), 1e-8)
        contact_count += data.ncon
    assert contact_count > 20


def test_results_are_independent_of_grouping_and_threads():
    batched, shuffled, individual = (make_recorded_simulator(substeps=3) for _ in range(3))
    with ThreadPoolExecutor(2) as executor:
        for seed in range(2):
            batched.step(WORLD_INDICES)
            list(executor.map(shuffled.step, np.array_split(np.random.default_rng(seed).permutation(WORLD_INDICES), 3)))
            for world in WORLD_INDICES:
                individual.step(np.array([world]))
    assert batched.rows.tobytes() == individual.rows.tobytes() == shuffled.rows.tobytes()


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -1e12, 1e200])
@pytest.mark.parametrize("field", ["qpos", "qvel"])
def test_divergence_is_flagged_and_isolated(field, invalid_value):
    assert_divergence_is_isolated(make_recorded_simulator, WORLD_INDICES, field, invalid_value)


UNSUPPORTED_MODELS = {
    "solvers other than PGS": {"options": 'integrator="RK4"'},
    "integrators other than RK4": {"options": 'solver="PGS"'},
    "iterations=0": {"options": f'{PGS_OPTIONS} iterations="0"'},
    "elliptic friction cones": {"options": f'{PGS_OPTIONS} cone="elliptic"'},
    "mjDSBL_WARMSTART": {"extra_xml": '<option><flag warmstart="disable"/></option>'},
    "several kinematic trees": {"bodies": CHAIN + '<body><joint/><geom size="1" condim="1"/></body>'},
    "a root without a free joint": {"bodies": CHAIN.replace("<freejoint/>", "<joint/>")},
    "damping on a free joint": {"bodies": CHAIN.replace("<freejoint/>", '<joint type="free" damping="1"/>')},
    "static bodies": {"bodies": CHAIN + '<body mocap="true"/>'},
    "geoms other than": {"bodies": CHAIN + '<geom type="box" size="1 1 1" condim="1"/>'},
    "condim above": {"bodies": CHAIN + '<geom size="1"/>'},
    "explicit contact pairs": {
        "bodies": CHAIN + '<geom name="a" size="1" condim="1"/><geom name="b" size="1" condim="1"/>',
        "extra_xml": '<contact><pair geom1="a" geom2="b"/></contact>',
    },
    "equalities": {"extra_xml": '<equality><joint joint1="hinge" joint2="slide"/></equality>'},
    "sensors": {"extra_xml": '<sensor><gyro site="tip"/></sensor>'},
    "actuators that are not on joints": {"extra_xml": '<actuator><motor site="tip"/></actuator>'},
}


@pytest.mark.parametrize("feature", UNSUPPORTED_MODELS)
def test_unsupported_feature_is_rejected_by_name(feature):
    model = compile_model(**{"bodies": CHAIN, "options": PGS_OPTIONS} | UNSUPPORTED_MODELS[feature])
    with pytest.raises(UserError, match=f"PgsSimulator does not support: .*{feature}"):
        PgsSimulator(model, 1, 1)
