"""Safety-Gymnasium tasks as Gymnasium envs. A step's cost is `info["cost"]`, with components `info["cost_NAME"]`.

Importing this package registers each task with Gymnasium, as in `gymnasium.make("cpid/SafetyPointGoal1-v0")`.
"""

from dataclasses import replace
from typing import Any

import gymnasium
from gymnasium import VectorizeMode
from gymnasium.vector import AutoresetMode

from cpid.core.errors import UserError
from cpid.envs import catalog
from cpid.envs.batched import BatchedEnv, SingleEnv
from cpid.envs.catalog import VelocityTask
from cpid.envs.packages import check_mujoco_version
from cpid.envs.task_overrides import apply_overrides, validate_overrides
lazy from cpid.envs.navigation.env import NavigationEnv
lazy from cpid.envs.official import OfficialEnv
lazy from cpid.envs.velocity import VelocityEnv

__all__ = ["make", "make_vec"]


def make_vec(
    name: str,
    num_envs: int = 1,
    *,
    engine: str | None = None,
    threads: int = 1,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    python: str | None = None,
    render_mode: str | None = None,
    **overrides: float | None,
) -> BatchedEnv:
    """Return `num_envs` copies of the task `name` as one vector env.

    `engine` is "fast" or "official", and by default the fast one if it has the task. `threads` is the number of
    threads, or of worker processes for the official engine, which runs under the interpreter `python` if one is given.
    `autoreset_mode` is "NextStep" or "Disabled". `render_mode` is None, or "rgb_array" on the fast engine. `overrides`
    change the task, as in `hazards=12`. Invalid arguments raise `UserError`.
    """
    name = catalog.resolve_task_name(name)
    if num_envs < 1 or threads < 1:
        raise UserError(f"num_envs and threads must be at least 1, got {num_envs} and {threads}")
    validated_overrides, engine = validate_overrides(name, overrides, engine), catalog.choose_engine(name, engine)
    if render_mode is not None and (render_mode, engine) != ("rgb_array", "fast"):
        raise UserError(f"render_mode must be 'rgb_array', with engine=fast; got {render_mode!r} with engine={engine}")
    envs: BatchedEnv
    if engine == "official":
        envs = OfficialEnv(name, validated_overrides, num_envs, threads, autoreset_mode, python)
    else:
        check_mujoco_version()
        task, arguments = apply_overrides(name, validated_overrides), (num_envs, threads, autoreset_mode)
        envs = VelocityEnv(task, *arguments) if isinstance(task, VelocityTask) else NavigationEnv(task, *arguments)
    envs.render_mode, registered_spec = render_mode, gymnasium.spec(_get_registered_id(name))
    options = {
        "engine": engine,
        "threads": threads,
        "python": python,
        "render_mode": render_mode,
        "num_envs": num_envs,
        "vectorization_mode": VectorizeMode.VECTOR_ENTRY_POINT.value,
        "autoreset_mode": AutoresetMode(autoreset_mode).value,
        **validated_overrides,
    }
    envs.spec = replace(registered_spec, kwargs=registered_spec.kwargs | options)
    return envs


def make(name: str, **options: Any) -> gymnasium.Env:
    """Return one copy of the task `name`, as a `gymnasium.Env`.

    `options` are `engine`, `python`, `render_mode` and task overrides, as for `make_vec`.
    """
    env = SingleEnv(make_vec(name, autoreset_mode=AutoresetMode.DISABLED, **options))
    registered_spec = gymnasium.spec(_get_registered_id(catalog.resolve_task_name(name)))
    options.pop("max_episode_steps", None)
    env.spec = replace(
        registered_spec, max_episode_steps=env.vector_env.time_limit, kwargs=registered_spec.kwargs | options
    )
    return env


class EndlessEnv(SingleEnv):
    """The entry point for `gymnasium.make`. It has no time limit, because that function adds a `TimeLimit` wrapper."""

    def __init__(self, name: str, **options: Any) -> None:
        if options.pop("vectorization_mode", None):  # The options come from the spec of a vector env.
            options = {key: value for key, value in options.items() if key not in ("num_envs", "autoreset_mode")}
        vector_env = make_vec(
            name, autoreset_mode=AutoresetMode.DISABLED, max_episode_steps=catalog.NO_TIME_LIMIT, **options
        )
        super().__init__(vector_env)


def _get_registered_id(name: str) -> str:
    return f"cpid/{catalog.get_official_id(name)}"


for _name in catalog.NAMES:
    gymnasium.register(
        _get_registered_id(_name),
        "cpid.envs:EndlessEnv",
        vector_entry_point="cpid.envs:make_vec",
        max_episode_steps=catalog.get_time_limit(_name),
        kwargs={"name": _name},
    )
