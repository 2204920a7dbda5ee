"""Inspects the wrappers around a user's env for two that would otherwise give wrong results."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import gymnasium
from gymnasium import Space, wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorActionWrapper, VectorWrapper

from cpid.core.errors import UserError

_NORMALIZERS = (
    wrappers.NormalizeObservation,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeObservation,
    wrappers.vector.NormalizeReward,
)


def inspect_wrappers(env: Any, env_name: str) -> Space:
    """Reject running normalizers, and return the action space that bounds one action of `env`.

    `ClipAction` declares an unbounded space and clips to the one beneath it, so that one is returned.
    """
    action_space, is_transformed = _get_single_action_space(env), False
    for layer in _iterate_layers(env):
        if isinstance(layer, _NORMALIZERS) and layer.update_running_mean:
            raise UserError(
                f"{env_name} is wrapped in {type(layer).__name__}, whose running statistics would not reach evaluation "
                "or the saved policy. Remove that wrapper: cpid normalizes observations and rewards itself"
            )
        if isinstance(layer, wrappers.ClipAction | wrappers.vector.ClipAction):
            if not is_transformed and _get_single_action_space(layer) == action_space:
                action_space = _get_single_action_space(layer.env)
        elif isinstance(layer, gymnasium.ActionWrapper | VectorActionWrapper):
            is_transformed = True
    return action_space


def _get_single_action_space(env: Any) -> Space:
    return env.action_space if isinstance(env, gymnasium.Env) else env.single_action_space


def _iterate_layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outermost inwards, continuing into the first sub-env of a vector env."""
    while isinstance(env, gymnasium.Wrapper | VectorWrapper):
        yield env
        env = env.env
    if isinstance(env, SyncVectorEnv):
        yield from _iterate_layers(env.envs[0])
    elif isinstance(env, AsyncVectorEnv):
        with closing(env.env_fns[0]()) as local_copy:
            yield from _iterate_layers(local_copy)
