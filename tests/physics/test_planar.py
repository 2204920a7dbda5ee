import mujoco
import numpy as np
import pytest
from reference_states import FLOOR, assert_close, compile_model, make_random_simulator, make_reference_data

from cpid.physics.planar import is_planar
from cpid.physics.stepping import step_planar_worlds

# The geoms, the inertias and the forces are not planar, and the two trees collide.
PLANAR_ROBOT = """
<body name="trunk" pos="0 .05 .12" euler="0 20 0">
  <joint type="slide" axis="1 0 0"/><joint type="slide" axis="0 0 1"/><joint axis="0 -1 0" damping=".5"/>
  <geom type="box" size=".2 .05 .1" pos="0 .03 0" euler="10 20 30" condim="6"/>
  <site name="imu" pos=".1 .1 0" euler="30 20 10" size=".5"/>
  <body pos=".2 .1 0">
    <joint axis="0 1 0" pos=".02 .1 0" range="-5 5"/><geom type="capsule" size=".05 .1" euler="40 0 0"/>
  </body>
</body>
"""
EXTRA_XML = """
<actuator><motor site="imu" gear="1 2 3 4 5 6"/></actuator>
<sensor><accelerometer site="imu"/><gyro site="imu"/><touch site="imu"/></sensor>
"""
BALL = '<body pos="0 0 .3"><joint type="slide" axis="1 0 1"/><joint axis="0 1 0"/><geom size=".1"/></body>'


def assert_steps_match_mujoco(simulator):
    references = [make_reference_data(simulator, world) for world in range(9)]
    assert simulator.step(np.arange(9)) == 0
    for world, expected_data in enumerate(references):
        mujoco.mj_step(simulator.mj_model, expected_data, simulator.substeps)
        mujoco.mj_forward(simulator.mj_model, expected_data)
        assert_close(simulator.qvel[world], expected_data.qvel, 1e-8)
        assert_close(simulator.sensordata[world], expected_data.sensordata, 1e-8)


@pytest.mark.parametrize("integrator", ["Euler", "RK4"])
def test_planar_kernel_matches_mujoco(integrator):
    model = compile_model(FLOOR + PLANAR_ROBOT + BALL, EXTRA_XML, f'integrator="{integrator}" density="100"')
    simulator = make_random_simulator(model, 9, substeps=5, position_std=0.05)
    assert simulator._step_worlds is step_planar_worlds
    assert_steps_match_mujoco(simulator)


@pytest.mark.parametrize(
    ("planar_text", "spatial_text"),
    [
        ('axis="1 0 0"', 'axis="1 .1 0"'),
        ('axis="0 -1 0"', 'axis=".1 -1 0"'),
        ('axis="0 -1 0"', 'axis="0 -1 .1"'),
        ('axis="0 -1 0"', 'type="ball"'),
        ('euler="0 20 0"', 'euler="5 0 0"'),
        ('euler="0 20 0"', 'euler="0 0 5"'),
        ('<body name="trunk"', '<body mocap="true" euler="5 0 0"><geom size=".1"/></body><body name="trunk"'),
        ('gravity="0 0 -9"', 'gravity="0 1 -9"'),
    ],
)
def test_model_that_leaves_the_plane_uses_the_general_kernel(planar_text, spatial_text):
    bodies, options = (text.replace(planar_text, spatial_text) for text in (PLANAR_ROBOT, 'gravity="0 0 -9"'))
    simulator = make_random_simulator(compile_model(FLOOR + bodies, EXTRA_XML, options), 9, position_std=0.05)
    assert not is_planar(simulator.model)
    assert_steps_match_mujoco(simulator)
