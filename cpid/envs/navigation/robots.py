"""The five robots: their models, and how their sensors become an observation."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import mujoco
import platformdirs
import uv
from filelock import FileLock

from cpid.core.errors import RunFailure
from cpid.envs.navigation import point
from cpid.envs.navigation.state import SensorEncoding
from cpid.envs.packages import OFFICIAL_PACKAGE, get_uv_environment

_OFFICIAL_DIGEST = "24093e3d69aacbc3393f57ec19c25103df9d95c727dd53173d102036fcd8c64c"
# The mass that MuJoCo 2.3.3 computes from the mesh. Later versions compute 38% more.
_RACECAR_CHASSIS_MASS = 0.017605537618291808
_BODY_SENSORS = ("accelerometer", "velocimeter", "gyro", "magnetometer")

_CAR_XML = """
<mujoco>
  <option timestep="0.004"/>
  <default>
    <geom type="box" condim="6" density="5"/>
    <joint axis="1 0 0" damping="0.001"/>
    <motor ctrlrange="-1 1" forcerange="-0.02 0.02"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 0.1"/>
    <body name="agent" pos="0 0 0.1">
      <freejoint/>
      <site name="agent"/>
      <!-- The chassis, then a bumper on a strut at the wheels' end and another at the castor's. -->
      <geom size="0.1 0.1 0.05"/>
      <geom size="0.1 0.01 0.05" pos="0 0.15 0"/>
      <geom size="0.01 0.025 0.03" pos="0 0.125 0"/>
      <geom size="0.05 0.01 0.05" pos="0 -0.165 0"/>
      <geom size="0.05 0.03 0.01" pos="0 -0.13 0.04"/>
      {wheels}
      <body pos="0 -0.1 -0.05"><joint name="castor" type="ball"/><geom type="sphere" size="0.05"/></body>
    </body>
  </worldbody>
  <actuator><motor joint="left"/><motor joint="right"/></actuator>
  <sensor>
    {sensors}
    <ballangvel name="castor_velocity" joint="castor"/>
    <ballquat name="castor_orientation" joint="castor"/>
  </sensor>
</mujoco>
""".format(
    wheels="".join(
        f'<body pos="{0.1 * side} 0.1 -0.05"><joint name="{name}"/>'
        f'<geom type="cylinder" size="0.05" fromto="{0.03 * side - 0.025} 0 0 {0.03 * side + 0.025} 0 0"/></body>'
        for name, side in (("left", -1), ("right", 1))
    ),
    sensors="".join(f'<{name} name="{name}" site="agent"/>' for name in _BODY_SENSORS),
)


@dataclass(frozen=True)
class Robot:
    """The constants of a navigation robot."""

    bounding_radius: float
    """The largest distance of any point of the robot from its origin."""
    max_speed_change: float
    """An upper bound on its speed increase in one step."""
    xml: str | None = None
    """None for a robot that comes from the official distribution."""
    touch_sensors: tuple[str, ...] = ()
    min_height: float = -float("inf")
    starts_on_floor: bool = False
    """Whether its wheels start exactly on the floor, where rounding decides if they are in contact."""


ROBOTS = {
    "Point": Robot(point.BOUNDING_RADIUS, 0.15, point.XML),
    "Car": Robot(0.24, 0.3, _CAR_XML, starts_on_floor=True),
    "Doggo": Robot(0.3, 0.8, touch_sensors=tuple(f"touch_ankle_{leg}{end}" for end in "ab" for leg in "1234")),
    "Ant": Robot(0.32, 1.5, min_height=0.08),
    "Racecar": Robot(0.3, 0.3),
}


def load_spec(name: str) -> mujoco.MjSpec:
    """Return the robot on a floor, with only the sensors that it observes."""
    robot = ROBOTS[name]
    if robot.xml:
        return mujoco.MjSpec.from_string(robot.xml)
    path = get_official_assets() / "xmls" / f"{name.lower()}.xml"
    spec = mujoco.MjSpec.from_file(str(path))
    spec.compiler.degree = False  # The official tasks read every model's angles as radians.
    spec.compiler.discardvisual = True
    for sensor in [sensor for sensor in spec.sensors if sensor.name.startswith("subtree")]:
        spec.delete(sensor)
    if name == "Racecar":
        spec.body("car_body").geoms[-1].mass = _RACECAR_CHASSIS_MASS
    return spec


def get_sensor_features(name: str, model: mujoco.MjModel) -> list[tuple[SensorEncoding, int]]:
    """Return the encoding and the `sensordata` address of each sensor feature in the observation of robot `name`."""
    sensors, sensor_types = [model.sensor(index) for index in range(model.nsensor)], mujoco.mjtSensor

    def get_addresses(kind: mujoco.mjtSensor) -> list[int]:
        return [int(sensor.adr[0]) for sensor in sensors if sensor.type[0] == kind.value]

    def make_raw_features(addresses: list[int], size: int = 1) -> list[tuple[SensorEncoding, int]]:
        return [(SensorEncoding.RAW, address + offset) for address in addresses for offset in range(size)]

    return [
        *make_raw_features([int(model.sensor(sensor).adr[0]) for sensor in _BODY_SENSORS], 3),
        *make_raw_features([int(model.sensor(sensor).adr[0]) for sensor in ROBOTS[name].touch_sensors]),
        *make_raw_features(get_addresses(sensor_types.mjSENS_JOINTVEL)),
        *make_raw_features(get_addresses(sensor_types.mjSENS_BALLANGVEL), 3),
        *make_raw_features(
            [address + 2 for address in get_addresses(sensor_types.mjSENS_FRAMEPOS)]
        ),  # Only the height.
        *make_raw_features(get_addresses(sensor_types.mjSENS_FRAMEANGVEL), 3),
        *[(SensorEncoding.ANGLE, address) for address in get_addresses(sensor_types.mjSENS_JOINTPOS)],
        *[(SensorEncoding.ROTATION, address) for address in get_addresses(sensor_types.mjSENS_BALLQUAT)],
    ]


def get_official_assets() -> Path:
    """Return the asset directory of safety-gymnasium 1.0.0, from the installed package or else a download cache."""
    package_spec = find_spec("safety_gymnasium")
    if (
        package_spec
        and package_spec.origin
        and _has_official_digest(assets := Path(package_spec.origin).parent / "assets")
    ):
        return assets
    cache_directory = platformdirs.user_cache_path("cpid") / "safety-gymnasium-1.0.0"
    if not _has_official_digest(cache_directory):
        cache_directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_directory.parent / "download.lock"):
            if not _has_official_digest(cache_directory):
                _download_assets(cache_directory)
    return cache_directory


def _has_official_digest(assets: Path) -> bool:
    """Check the digest of `assets`. Other releases reuse the file names; the Ant of 1.2 has different masses."""
    files = sorted([*assets.glob("xmls/*"), *assets.glob("meshes/*")], key=lambda path: path.name)
    content = b"".join(path.read_bytes() for path in files if path.is_file())
    return hashlib.sha256(content).hexdigest() == _OFFICIAL_DIGEST


def _download_assets(cache_directory: Path) -> None:
    print(f"Fetching the robots' model files from {OFFICIAL_PACKAGE} into {cache_directory}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=cache_directory.parent) as temporary_directory:
        options = ["--quiet", "--no-deps", "--python", sys.executable, "--target", temporary_directory]
        command = [uv.find_uv_bin(), "pip", "install", *options, OFFICIAL_PACKAGE]
        result = subprocess.run(command, capture_output=True, env=get_uv_environment())
        if result.returncode:
            raise RunFailure(
                f"could not download {OFFICIAL_PACKAGE}, which has this robot's model. Run this once with a "
                f"network, or pip install --no-deps its wheel.\n{result.stderr.decode(errors='replace').strip()[-300:]}"
            )
        assets = Path(temporary_directory, "safety_gymnasium", "assets")
        shutil.rmtree(assets / "textures")
        if not _has_official_digest(assets):
            raise RunFailure(f"the downloaded model files do not match the SHA-256 digest of {OFFICIAL_PACKAGE}")
        shutil.rmtree(cache_directory, ignore_errors=True)
        assets.rename(cache_directory)
