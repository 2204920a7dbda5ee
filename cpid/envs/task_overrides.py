"""Task overrides, such as `hazards=12`. Validating them imports neither numba nor MuJoCo."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from cpid.core.errors import UserError, suggest_name
from cpid.envs import catalog
from cpid.envs.catalog import ItemGroup, ItemKind, NavigationTask, TaskType, VelocityTask

_COUNTABLE_KINDS = (ItemKind.HAZARD, ItemKind.VASE, ItemKind.BUTTON, ItemKind.GREMLIN, ItemKind.PILLAR)
_RESIZABLE_KINDS = (*_COUNTABLE_KINDS, ItemKind.GOAL, ItemKind.BOX, ItemKind.CIRCLE)
_RANGES: dict[str, tuple[float, float]] = {
    "hazards": (0, 80),
    "vases": (0, catalog.MAX_BODIES),
    "buttons": (2, 16),  # With one, the goal would never move and the reward would repeat.
    "gremlins": (0, catalog.MAX_BODIES),
    "pillars": (0, 32),
    **{f"{kind.name.lower()}_size": (0.02, 10.0) for kind in _RESIZABLE_KINDS},
    "arena": (0.5, 100.0),
    "speed_limit": (0.0, 1000.0),
    "max_episode_steps": (1, catalog.NO_TIME_LIMIT),
}
OVERRIDE_KEYS = tuple(_RANGES)
_TRIAL_LAYOUTS, _MIN_FEASIBLE_LAYOUTS = 3000, 3
_ATTEMPT_BATCH_SIZE = 10


def _get_override_keys(items: ItemGroup) -> tuple[str, str]:
    return f"{items.kind.name.lower()}s", f"{items.kind.name.lower()}_size"


def get_override_defaults(name: str) -> dict[str, float]:
    """Return the keys that can be overridden in the task `name`, with their default values."""
    task, values = catalog.FAST.get(name), dict[str, float]()
    if isinstance(task, VelocityTask):
        values["speed_limit"] = task.speed_limit
    elif task:
        for items in task.items:
            count, size = _get_override_keys(items)
            values |= {count: items.count, size: items.size}
        if task.task_type == TaskType.BUTTON:
            del values["goal_size"]  # The goal is a button.
        if task.task_type != TaskType.CIRCLE:
            values["arena"] = task.arena
    values["max_episode_steps"] = catalog.get_time_limit(name)
    return {key: values[key] for key in OVERRIDE_KEYS if key in values}


def validate_overrides(name: str, overrides: Mapping[str, Any], engine: str | None = None) -> dict[str, float]:
    """Validate `overrides` for the task `name` on `engine`, and return those that differ from its defaults.

    A value of None is ignored. Raises `UserError` for an unknown key, a value out of range or an infeasible layout.
    """
    name = catalog.resolve_task_name(name)
    defaults, validated = get_override_defaults(name), {}
    for key, value in overrides.items():
        if value is None and key in OVERRIDE_KEYS:
            continue
        if key not in defaults:
            hint = "" if key in OVERRIDE_KEYS else suggest_name(key, defaults)
            raise UserError(f"{name} has no setting {key}{hint or '; its settings are ' + ', '.join(defaults)}")
        low, high = _RANGES[key]
        is_integer = isinstance(low, int)
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not low <= float(value) <= high
            or (is_integer and value % 1)
        ):
            raise UserError(
                f"{key} must be {'an integer' if is_integer else 'a number'} from {low:g} to {high:g}, got {value!r}"
            )
        if is_integer and value == 0 and engine == "official":
            raise UserError(f"{key} must be at least 1 with engine=official, whose lidar needs an item")
        if value != defaults[key]:
            validated[key] = int(float(value)) if is_integer else float(value)
    if name in catalog.NAVIGATION and validated.keys() - {"max_episode_steps"}:
        task = _apply_layout_overrides(catalog.NAVIGATION[name], validated)
        if not _is_layout_feasible(task):
            raise UserError(
                f"cannot place the items of {format_task_label(name, validated)} within arena={task.arena:g}; "
                "reduce their number or size, or increase arena"
            )
    return {key: validated[key] for key in OVERRIDE_KEYS if key in validated}


def format_task_label(name: str, overrides: Mapping[str, float]) -> str:
    """Return the display name of a task with `overrides`, as in "SafetyPointGoal1 (hazards=12)"."""
    return f"{name} ({', '.join(f'{key}={value:g}' for key, value in overrides.items())})" if overrides else name


def apply_overrides(name: str, overrides: Mapping[str, Any]) -> NavigationTask | VelocityTask:
    """Return the fast engine's task `name` with `overrides`, which `validate_overrides` has validated."""
    task = catalog.FAST[name]
    task = replace(task, max_episode_steps=overrides.get("max_episode_steps", task.max_episode_steps))
    if isinstance(task, VelocityTask):
        return replace(task, speed_limit=overrides.get("speed_limit", task.speed_limit))
    return _apply_layout_overrides(task, overrides)


def _apply_layout_overrides(task: NavigationTask, overrides: Mapping[str, Any]) -> NavigationTask:
    is_resized = any(key.endswith("_size") for key in overrides)

    def update_items(items: ItemGroup) -> ItemGroup:
        count_key, size_key = _get_override_keys(items)
        count, size = overrides.get(count_key, items.count), overrides.get(size_key, items.size)
        items = replace(items, count=count, size=size, keepout=items.keepout * max(size / items.size, 1))
        if is_resized and not items.fixed_positions:
            # The official keepouts of boxes and hazards are smaller than their footprints, and rely on the official
            # sizes of the other items. So a change to any size widens all of them.
            items = replace(items, keepout=max(items.keepout, items.bounding_radius))
        return items

    return replace(task, arena=overrides.get("arena", task.arena), items=tuple(map(update_items, task.items)))


@cache
def _is_layout_feasible(task: NavigationTask) -> bool:
    """Return whether enough of `_TRIAL_LAYOUTS` sampled layouts succeed. A reset samples until one does."""
    sampled_keepouts = [items.keepout for items in task.items if not items.fixed_positions for _ in range(items.count)]
    keepouts, rng = np.array([task.robot_keepout, *sampled_keepouts]), np.random.default_rng(0)
    if keepouts.max() >= task.arena:
        return False
    layouts = np.empty((_TRIAL_LAYOUTS, 0), complex)
    for item, keepout in enumerate(keepouts):
        pending, extended = layouts, []
        for _ in range(catalog.MAX_PLACEMENT_ATTEMPTS // _ATTEMPT_BATCH_SIZE):
            candidates = (task.arena - keepout) * rng.uniform(-1, 1, (len(pending), 2 * _ATTEMPT_BATCH_SIZE)).view(
                complex
            )
            is_clear = (abs(candidates[:, :, None] - pending[:, None]) >= keepout + keepouts[:item]).all(axis=2)
            is_found = is_clear.any(axis=1)
            extended.append(np.c_[pending[is_found], candidates[is_found, is_clear[is_found].argmax(axis=1)]])
            pending = pending[~is_found]
        layouts = np.concatenate(extended)
    return len(layouts) >= _MIN_FEASIBLE_LAYOUTS
