import pytest
from reference_states import (
    NO_COLLISIONS,
    assert_close,
    compile_model,
    iterate_reference_states,
    make_reference_data,
    make_robot_xml,
)

from cpid.physics.simulator import Simulator

CASES = {
    "springs": {"bodies": make_robot_xml(hip='stiffness="3" springref="25"')},
    "damping": {"bodies": make_robot_xml(shin='damping="2"')},
    "a motor": {"actuator": '<motor joint="hip" gear="3" ctrlrange="-.5 .7"/>'},
    "a servo": {"actuator": '<position joint="knee" kp="4" gear="2" forcerange="-2 3"/>'},
    "a speed servo": {"actuator": '<velocity joint="shin" kv="2" gear=".5"/>'},
    "a thruster": {"actuator": '<motor site="eye" gear="1 2 3 .4 .5 .6"/>'},
    "a dense fluid": {"options": 'density="900"'},
    "a viscous fluid": {"options": 'viscosity=".3"'},
}


@pytest.mark.parametrize("name", CASES)
def test_applied_force_accelerations_match_mujoco(name):
    case = CASES[name]
    actuators = f"<actuator>{case.get('actuator', '')}</actuator>"
    model = compile_model(case.get("bodies", make_robot_xml()), NO_COLLISIONS + actuators, case.get("options", ""))
    baseline = Simulator(compile_model(make_robot_xml(), NO_COLLISIONS), 1, 1)
    for simulator, lane, expected_data in iterate_reference_states(model, group_count=3):
        assert_close(simulator.qacc[lane], expected_data.qacc)
        baseline.qpos[0], baseline.qvel[0] = expected_data.qpos, expected_data.qvel
        assert abs(make_reference_data(baseline, 0).qacc - expected_data.qacc).max() > 1e-4
