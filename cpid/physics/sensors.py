"""MuJoCo's sensors, written to `sensordata` at the same addresses as in MuJoCo."""

import mujoco

from cpid.core.jit import helper
from cpid.physics import contacts, smooth
from cpid.physics.data import Contact, Data
from cpid.physics.forces import to_local_motion
from cpid.physics.formulas import formula, specialize_cases
from cpid.physics.kinematics import get_orientation, get_position
from cpid.physics.lanes import where
from cpid.physics.model import Model, Sensor
from cpid.physics.spatial import cross, normalize_quaternion
from cpid.physics.structs import Vector

_SENSOR_TYPES = mujoco.mjtSensor
TOUCH, CONTACT = _SENSOR_TYPES.mjSENS_TOUCH.value, _SENSOR_TYPES.mjSENS_CONTACT.value


def _get_site_velocity(sensor: Sensor, data: Data) -> Vector:
    return to_local_motion(sensor.site, data, data.bodies[sensor.site.body].velocity)


def _read_accelerometer(sensor: Sensor, model: Model, data: Data) -> Vector:
    body, velocity = data.bodies[sensor.site.body], _get_site_velocity(sensor, data)
    # The cross product converts the spatial acceleration to the classical acceleration of the site.
    return to_local_motion(sensor.site, data, body.bias_acceleration + body.acceleration)[3:] + cross(
        velocity[:3], velocity[3:]
    )


SITE_SENSORS = {
    _SENSOR_TYPES.mjSENS_ACCELEROMETER.value: _read_accelerometer,
    _SENSOR_TYPES.mjSENS_VELOCIMETER.value: lambda sensor, model, data: _get_site_velocity(sensor, data)[3:],
    _SENSOR_TYPES.mjSENS_GYRO.value: lambda sensor, model, data: _get_site_velocity(sensor, data)[:3],
    _SENSOR_TYPES.mjSENS_MAGNETOMETER.value: lambda sensor, model, data: (
        model.magnetic @ get_orientation(sensor.site, data)
    ),
    _SENSOR_TYPES.mjSENS_FRAMEPOS.value: lambda sensor, model, data: get_position(sensor.site, data),
    _SENSOR_TYPES.mjSENS_FRAMEANGVEL.value: lambda sensor, model, data: data.bodies[sensor.site.body].velocity[:3],
}
QPOS_SENSORS = {
    _SENSOR_TYPES.mjSENS_JOINTPOS.value: lambda sensor, model, data: data.qpos.read(sensor.source_index, 1),
    _SENSOR_TYPES.mjSENS_BALLQUAT.value: lambda sensor, model, data: normalize_quaternion(
        data.qpos.read(sensor.source_index, 4)
    ),
}
QVEL_SENSORS = {
    _SENSOR_TYPES.mjSENS_JOINTVEL.value: lambda sensor, model, data: data.qvel.read(sensor.source_index, 1),
    _SENSOR_TYPES.mjSENS_BALLANGVEL.value: lambda sensor, model, data: data.qvel.read(sensor.source_index, 3),
}
_STATE_SENSORS = SITE_SENSORS | QPOS_SENSORS | QVEL_SENSORS


@formula
def _read_state_sensor(sensor: Sensor, model: Model, data: Data) -> None:
    for kind in specialize_cases(sensor.kind, tuple(_STATE_SENSORS)):
        data.sensordata.write(sensor.address, _STATE_SENSORS[kind](sensor, model, data))


@formula
def _add_touch_force(sensor: Sensor, contact: Contact, data: Data, normal_sign: float) -> None:
    """Add a contact's force to a touch sensor if its point or its outward normal ray intersects the site's sphere."""
    to_site = get_position(sensor.site, data) - data.origin - contact.point
    ray_distance = normal_sign * (contact.axes[0] @ to_site)
    squared_clearance = to_site @ to_site - sensor.radius * sensor.radius
    is_hit = (squared_clearance <= 0) | ((ray_distance > 0) & (squared_clearance < ray_distance * ray_distance))
    for force in contacts.compute_normal_force(contact, data):
        data.sensordata[sensor.address] += where(is_hit, force, 0.0)


@formula
def _count_contact(contact: Contact, data: Data, address: int) -> None:
    data.sensordata[address] += where(contact.is_present, 1.0, 0.0)


@helper
def read_sensors(model: Model, data: Data) -> None:
    """Compute `data.sensordata`, after the solver."""
    smooth.propagate_accelerations(model, data, data.qacc)
    for index in range(model.sensordata_size):
        data.sensordata[index] = 0.0
    for index in range(model.sensor_count):
        sensor = model.sensors[index]
        _read_state_sensor(sensor, model, data)
        for contact_index in range(data.contact_count if sensor.kind == TOUCH else 0):
            contact = data.contacts[data.active_contacts[contact_index]]
            pair = model.pairs[contact.pair]
            is_on_first_geom = model.geoms[pair.first].mj_body_id == sensor.source_index
            if is_on_first_geom or model.geoms[pair.second].mj_body_id == sensor.source_index:
                _add_touch_force(sensor, contact, data, 1.0 if is_on_first_geom else -1.0)
    for contact_index in range(data.contact_count):
        contact = data.contacts[data.active_contacts[contact_index]]
        address = model.pairs[contact.pair].sensor_address
        if address >= 0:
            _count_contact(contact, data, address)
