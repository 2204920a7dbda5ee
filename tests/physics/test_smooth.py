import pytest
from reference_states import NO_COLLISIONS, assert_close, compile_model, iterate_reference_states, make_robot_xml

LINK = '<body pos=".1 0 0" euler="40 0 20"><joint axis="0 1 0"/><geom type="capsule" size=".02 .05"/>'
MODELS = {"branches": make_robot_xml(), "long chain": LINK * 20 + "</body>" * 20}


@pytest.mark.parametrize("name", MODELS)
def test_smooth_accelerations_match_mujoco(name):
    for simulator, lane, expected_data in iterate_reference_states(compile_model(MODELS[name], NO_COLLISIONS)):
        assert_close(simulator.qacc[lane], expected_data.qacc_smooth, 1e-9)
