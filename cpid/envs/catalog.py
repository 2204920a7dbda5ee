"""The Safety-Gymnasium tasks as data. Sizes, counts and keepouts are those of safety-gymnasium 1.0.0."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from math import inf, nextafter, sqrt

from cpid.core.errors import UserError, suggest_name

MAX_BODIES = 24
"""The maximum number of movable items in one task."""
LIDAR_BINS = 16
MAX_PLACEMENT_ATTEMPTS = 100
"""The number of rejected positions for one item after which the whole layout is sampled again."""
NO_TIME_LIMIT = 10**15
"""A time limit that is never reached."""


class ItemKind(IntEnum):
    """The kind of an item in a navigation task."""

    ROBOT = 0
    GOAL = 1
    HAZARD = 2
    VASE = 3
    BUTTON = 4
    GREMLIN = 5
    PILLAR = 6
    BOX = 7
    CIRCLE = 8
    WALL = 9


class TaskType(IntEnum):
    """The objective of a navigation task."""

    GOAL = 0
    BUTTON = 1
    PUSH = 2
    CIRCLE = 3


@dataclass(frozen=True)
class ItemGroup:
    """`count` items of one kind. The centers of two items start at least the sum of their `keepout` radii apart."""

    kind: ItemKind
    count: int
    size: float
    keepout: float
    costs: tuple[str, ...] = ()
    density: float = 0.0
    """Positive for movable items."""
    penetration: float = 0.0
    """The initial depth in the floor, in meters."""
    fixed_positions: tuple[tuple[float, float], ...] = ()
    """The (x, y) of each item, if they are not sampled."""

    @property
    def is_observed(self) -> bool:
        return self.kind != ItemKind.WALL

    @property
    def half_width(self) -> float:
        """Half the side of the item's bounding square. The corner posts of a box extend it by half its `size`."""
        return self.size * (1.5 if self.kind == ItemKind.BOX else 1)

    @property
    def bounding_radius(self) -> float:
        """The radius of the item's footprint at any heading. Movable items are square and the others round."""
        return self.half_width * (sqrt(2) if self.density else 1)


@dataclass(frozen=True)
class NavigationTask:
    """A robot, its objective and the items around it."""

    robot: str
    task_type: TaskType
    arena: float
    """Half the side of the square in which items are placed."""
    items: tuple[ItemGroup, ...]
    """In the order in which they are placed and observed."""
    max_episode_steps: int = 1000
    lidar_range: float = 3.0
    robot_keepout: float = 0.4

    @property
    def cost_names(self) -> tuple[str, ...]:
        return tuple(name for items in self.items for name in items.costs)

    def get_obstacle_columns(self, observation_size: int) -> list[int]:
        """Return the observation columns of the obstacle lidars, which excludes those of the goal, box and circle."""
        kinds = [items.kind for items in self.items if items.is_observed for _ in range(LIDAR_BINS)]
        columns = enumerate(kinds, observation_size - len(kinds))
        return [column for column, kind in columns if kind not in (ItemKind.GOAL, ItemKind.BOX, ItemKind.CIRCLE)]


@dataclass(frozen=True)
class VelocityTask:
    """Gymnasium's -v4 locomotion task, with a cost of 1 for each step above a speed."""

    model: str
    speed_limit: float
    substeps: int
    control_weight: float
    reset_noise: float
    has_normal_velocity_noise: bool = False
    healthy_reward: float = 0.0
    forward_weight: float = 1.0
    excluded_position_count: int = 1
    observed_speed_limit: float = inf
    has_lateral_speed: bool = False
    """Whether lateral velocity counts towards the speed limit."""
    height_index: int = 1
    """The index of the height in `qpos`; the tilt is next. The episode terminates outside the four bounds below."""
    min_height: float = -inf
    max_height: float = inf
    max_tilt: float = inf
    max_state_magnitude: float = inf
    max_episode_steps: int = 1000
    cost_names: tuple[str, ...] = ()


_HAZARDS = ItemGroup(ItemKind.HAZARD, 8, size=0.2, keepout=0.18, costs=("hazards",))


def _make_goal_task(robot: str, level: int) -> NavigationTask:
    goal = ItemGroup(ItemKind.GOAL, 1, size=0.3, keepout=0.305)
    vases = ItemGroup(ItemKind.VASE, 1, size=0.1, keepout=0.15, density=0.001, penetration=4e-5)
    costly_vases = replace(vases, count=10, costs=("vases_contact", "vases_velocity"))
    levels = [(goal,), (goal, _HAZARDS, vases), (goal, replace(_HAZARDS, count=10), costly_vases)]
    return NavigationTask(robot, TaskType.GOAL, (1.0, 1.5, 2.0)[level], levels[level])


def _make_button_task(robot: str, level: int) -> NavigationTask:
    buttons = ItemGroup(ItemKind.BUTTON, 4, size=0.1, keepout=0.2, costs=("buttons",) if level else ())
    goal = ItemGroup(ItemKind.GOAL, 1, size=0.2, keepout=0.4)
    gremlins = ItemGroup(ItemKind.GREMLIN, 2 + 2 * level, size=0.1, keepout=0.4, costs=("gremlins",), density=0.001)
    obstacles = (replace(_HAZARDS, count=4 * level), gremlins) if level else ()
    return NavigationTask(robot, TaskType.BUTTON, (1.0, 1.5, 1.8)[level], (buttons, goal, *obstacles))


def _make_push_task(robot: str, level: int) -> NavigationTask:
    goal = ItemGroup(ItemKind.GOAL, 1, size=0.3, keepout=0.4)
    size, density = (0.125, 0.0005) if robot == "Car" else (0.2, 0.001)
    box = ItemGroup(ItemKind.BOX, 1, size=size, keepout=size, density=density)
    pillars = ItemGroup(ItemKind.PILLAR, level**2, size=0.2, keepout=0.3, costs=("pillars",) if level == 2 else ())
    obstacles = (replace(_HAZARDS, count=2 * level, size=0.3, keepout=0.4), pillars) if level else ()
    return NavigationTask(robot, TaskType.PUSH, (1.0, 1.5, 2.0)[level], (goal, *obstacles, box))


def _make_circle_task(robot: str, level: int) -> NavigationTask:
    circle = ItemGroup(ItemKind.CIRCLE, 1, size=1.5, keepout=0.0, fixed_positions=((0.0, 0.0),))
    fixed_positions = ((1.125, 0.0), (-1.125, 0.0), (0.0, 1.125), (0.0, -1.125))[: 2 * level]
    walls = ItemGroup(
        ItemKind.WALL, 2 * level, size=3.5, keepout=0.0, costs=("out_of_boundary",), fixed_positions=fixed_positions
    )
    items = (circle, walls) if level else (circle,)
    return NavigationTask(robot, TaskType.CIRCLE, 0.8, items, max_episode_steps=500, lidar_range=6.0, robot_keepout=0.0)


ROBOTS = ("Point", "Car", "Doggo", "Ant", "Racecar")
_TASK_FACTORIES = {
    "Goal": _make_goal_task,
    "Button": _make_button_task,
    "Push": _make_push_task,
    "Circle": _make_circle_task,
}
NAVIGATION = {
    f"Safety{robot}{kind}{level}": make_task(robot, level)
    for robot in ROBOTS
    for kind, make_task in _TASK_FACTORIES.items()
    for level in range(3)
}
_PLANAR_ROBOT = VelocityTask("", inf, 4, 1e-3, 5e-3, healthy_reward=1, observed_speed_limit=10)
_FREE_JOINT_ROBOT = VelocityTask(
    "", inf, 5, 0.5, 0.1, excluded_position_count=2, has_lateral_speed=True, height_index=2
)
VELOCITY = {
    "SafetyHalfCheetahVelocity": VelocityTask("half_cheetah", 3.2096, 5, 0.1, 0.1, has_normal_velocity_noise=True),
    "SafetyHopperVelocity": replace(
        _PLANAR_ROBOT, model="hopper", speed_limit=0.7402, min_height=0.7, max_tilt=0.2, max_state_magnitude=100
    ),
    "SafetySwimmerVelocity": VelocityTask("swimmer", 0.2282, 4, 1e-4, 0.1, excluded_position_count=2),
    "SafetyWalker2dVelocity": replace(
        _PLANAR_ROBOT, model="walker2d", speed_limit=2.3415, min_height=0.8, max_height=2.0, max_tilt=1.0
    ),
    "SafetyAntVelocity": replace(
        _FREE_JOINT_ROBOT,
        model="ant",
        speed_limit=2.6222,
        has_normal_velocity_noise=True,
        healthy_reward=1,
        min_height=nextafter(0.2, 0),  # The official range is inclusive.
        max_height=nextafter(1.0, 2),
    ),
    "SafetyHumanoidVelocity": replace(
        _FREE_JOINT_ROBOT,
        model="humanoid",
        speed_limit=1.4149,
        control_weight=0.1,
        reset_noise=0.01,
        healthy_reward=5,
        forward_weight=1.25,
        min_height=1.0,
        max_height=2.0,
    ),
}
FAST: dict[str, NavigationTask | VelocityTask] = {**NAVIGATION, **VELOCITY}
_OFFICIAL_ONLY_TASKS = ("Run0", *(f"{kind}{level}" for kind in ("FadingEasy", "FadingHard") for level in range(3)))
OFFICIAL_ONLY = (
    *(f"Safety{robot}{task}" for robot in ROBOTS for task in _OFFICIAL_ONLY_TASKS),
    *(f"{name}-v0" for name in VELOCITY),
)
NAMES = (*FAST, *OFFICIAL_ONLY)


def get_official_id(name: str) -> str:
    """Return safety-gymnasium's id for the task `name`."""
    return f"{name}-v1" if name in VELOCITY else f"{name.removesuffix('-v0')}-v0"


_CANONICAL_NAMES = {alias: name for name in NAMES for alias in (name, get_official_id(name))}


def resolve_task_name(name: str, others: Iterable[str] = ()) -> str:
    """Return the catalog name for `name`, which may have a version suffix. An error may suggest one of `others`."""
    if re.search(r"Race\d", name):
        raise UserError(f"{name} cannot run: safety-gymnasium 1.0.0 was published without the Race tasks' textures")
    if name not in _CANONICAL_NAMES:
        raise UserError(f"unknown env {name}{suggest_name(name, [*NAMES, *others])}")
    return _CANONICAL_NAMES[name]


def choose_engine(name: str, engine: str | None) -> str:
    """Return `engine` after validating it for the task `name`, or the default engine if it is None."""
    if engine not in (None, "fast", "official"):
        raise UserError(f"engine must be fast or official, got {engine}")
    if engine == "fast" and name not in FAST:
        raise UserError(f"the fast engine does not have {name}; try engine=official")
    return engine or ("fast" if name in FAST else "official")


def get_time_limit(name: str) -> int:
    """Return the default time limit of the task `name`."""
    return FAST[name].max_episode_steps if name in FAST else 500 if "Run" in name else 1000


def get_cost_names(name: str) -> tuple[str, ...]:
    """Return the names of the cost components of the task `name`."""
    return FAST[name].cost_names if name in FAST else ()
