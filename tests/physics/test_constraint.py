import mujoco
import numpy as np
import pytest
from reference_states import (
    FLOOR,
    NO_COLLISIONS,
    assert_close,
    compile_model,
    get_lane_contacts,
    iterate_reference_states,
    make_robot_xml,
)


@pytest.mark.parametrize("condim", [3, 6])
def test_edge_weights_and_forces_match_mujoco(condim):
    ball = f'<body><freejoint/><geom size=".5" condim="{condim}" friction=".7 .1 .05" solimp=".5 .9 .8"/></body>'
    for simulator, lane, expected_data in iterate_reference_states(compile_model(FLOOR + ball)):
        (edges,) = get_lane_contacts(simulator, lane)["edges"]
        normal, *tangential = edges["components"][: edges["component_count"], lane]
        residuals = normal + np.r_[tangential, np.negative(tangential)]
        assert_close(np.full(len(residuals), edges["weight"][lane]), expected_data.efc_D)
        assert_close(np.sort(-edges["weight"][lane] * residuals.clip(max=0)), np.sort(expected_data.efc_force), 1e-9)


CONSTRAINT_TYPES = mujoco.mjtConstraint
MOCAP_BODY = '<body name="leader" mocap="true" pos="0 0 .3" euler="0 0 40"/>'
WELD = '<weld body1="leader" body2="trunk" relpose="0 0 0 1 0 0 0" solref=".02 1.5"/>'
CASES = {
    "limits": (
        make_robot_xml('range="5 15" margin=".01"', 'range="-.1 .05"'),
        "",
        CONSTRAINT_TYPES.mjCNSTR_LIMIT_JOINT,
    ),
    "joint equality": (
        make_robot_xml(),
        '<joint joint1="hip" joint2="knee" polycoef=".1 -2 0 0 0"/>',
        CONSTRAINT_TYPES.mjCNSTR_EQUALITY,
    ),
    "weld": (MOCAP_BODY + make_robot_xml(), WELD, CONSTRAINT_TYPES.mjCNSTR_EQUALITY),
}


@pytest.mark.parametrize("name", CASES)
def test_limit_and_equality_accelerations_match_mujoco(name):
    bodies, equality, kind = CASES[name]
    model, active_count = compile_model(bodies, f"{NO_COLLISIONS}<equality>{equality}</equality>"), 0
    # A moving weld now has a centripetal term, which MuJoCo 2.3.3 lacked. The official traces cover that case.
    for simulator, lane, expected_data in iterate_reference_states(model, velocity_scale=name != "weld"):
        assert_close(simulator.qacc[lane], expected_data.qacc, 1e-9)
        active_count += expected_data.efc_force[expected_data.efc_type == kind.value].any()
    assert active_count >= 5
