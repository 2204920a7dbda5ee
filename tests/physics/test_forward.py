import mujoco
import numpy as np
import pytest
from reference_states import (
    FLOOR,
    assert_close,
    compile_model,
    make_random_simulator,
    make_reference_data,
    make_robot_xml,
)

# MuJoCo's RK4 now integrates rotation in another way, so only the official traces test ours on free and ball joints.
PLANAR = """
<body pos="0 0 .2">
  <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/><joint axis="0 1 0" damping=".5"/>
  <geom type="capsule" size=".05 .2"/>
  <body pos="0 0 .2"><joint axis="0 1 0" range="-5 5"/><geom type="capsule" size=".05 .1" pos="0 0 .1"/></body>
</body>
"""


@pytest.mark.parametrize(
    ("integrator", "bodies"), [("Euler", make_robot_xml()), ("Euler", make_robot_xml('damping="2"')), ("RK4", PLANAR)]
)
def test_integrator_matches_mujoco(integrator, bodies):
    model = compile_model(FLOOR + bodies, options=f'integrator="{integrator}"')
    simulator = make_random_simulator(model, 9, substeps=20, position_std=0.05)
    references = [make_reference_data(simulator, world) for world in range(9)]
    assert simulator.step(np.arange(9)) == 0
    for world, expected_data in enumerate(references):
        mujoco.mj_step(model, expected_data, 20)
        assert_close(simulator.qpos[world], expected_data.qpos, 1e-9)
        assert_close(simulator.qvel[world], expected_data.qvel, 1e-8)
    assert any(expected_data.ncon for expected_data in references)
