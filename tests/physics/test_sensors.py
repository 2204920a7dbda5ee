import numpy as np
from reference_states import FLOOR, assert_close, compile_model, iterate_reference_states, make_robot_xml

SENSORS = """
<sensor>
  <accelerometer site="eye"/><velocimeter site="eye"/><gyro site="toe"/><magnetometer site="toe"/>
  <framepos objtype="site" objname="toe"/><frameangvel objtype="site" objname="eye"/>
  <jointpos joint="hip"/><jointvel joint="shin"/><ballquat joint="tail"/><ballangvel joint="tail"/>
  <touch site="toe"/><contact subtree1="trunk" body2="post" data="found"/>
</sensor>
"""
POST = '<body name="post" mocap="true" pos=".2 0 .3"><geom size=".2"/></body>'


def test_sensordata_matches_mujoco():
    model = compile_model(FLOOR + POST + make_robot_xml(), SENSORS)
    is_nonzero = np.zeros(model.nsensordata, bool)
    for simulator, lane, expected_data in iterate_reference_states(model, group_count=20):
        for sensor in range(model.nsensor):
            span = slice(model.sensor_adr[sensor], model.sensor_adr[sensor] + model.sensor_dim[sensor])
            assert_close(simulator.sensordata[lane, span], expected_data.sensordata[span], 1e-8)
        is_nonzero |= expected_data.sensordata != 0
    assert is_nonzero.all()
