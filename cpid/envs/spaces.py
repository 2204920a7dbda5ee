"""Flattens a user's observations and actions, and serializes their spaces for a checkpoint."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from cpid.core.errors import UserError
from cpid.envs.action_masks import ActionMaskFormat

_LEAF_CLASSES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text")


class SpaceFlattener:
    """Converts between an env's `observation_space` and `action_space` and the flat ones that the networks use."""

    def __init__(self, observation_space: Space, action_space: Space, env_name: str = "the env") -> None:
        self.observation_space, self.action_space = observation_space, action_space
        try:
            size = spaces.flatdim(observation_space)
        except ValueError, NotImplementedError:
            raise UserError(
                f"the observation space of {env_name} cannot be flattened: {observation_space}. Wrap the env so that "
                "it has only Box, Discrete, MultiDiscrete, MultiBinary or Text spaces, in any Dict or Tuple"
            ) from None
        self.flat_observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self._float_observation_space = space = _widen_integer_boxes(observation_space)
        self._box_dtype = space.dtype if isinstance(space, spaces.Box) else None
        self.flat_action_space: Space
        if isinstance(action_space, spaces.Discrete):
            self.flat_action_space = spaces.Discrete(action_space.n)
        elif isinstance(action_space, spaces.MultiDiscrete):
            self.flat_action_space = spaces.MultiDiscrete(action_space.nvec.ravel())
        elif isinstance(action_space, spaces.Box) and np.issubdtype(action_space.low.dtype, np.floating):
            bounds = np.array([action_space.low.ravel(), action_space.high.ravel()], float)
            self.flat_action_space = spaces.Box(*bounds, dtype=np.float64)
        else:
            raise UserError(
                f"{env_name} must have Discrete or MultiDiscrete actions, or a Box of floats, not {action_space}"
            )
        self.mask_format = ActionMaskFormat(action_space, env_name)

    def flatten_observation(self, observation: Any) -> np.ndarray:
        """Return one observation as a float64 vector."""
        if self._box_dtype is not None:  # Faster than `spaces.flatten`.
            return np.asarray(observation, self._box_dtype).astype(np.float64).ravel()
        return np.asarray(spaces.flatten(self._float_observation_space, observation), dtype=np.float64)

    def unflatten_observation(self, observation: np.ndarray) -> Any:
        """Invert `flatten_observation`, into new arrays. An integer Box has floats only if the env gave fractions."""
        if self._box_dtype is not None and self._float_observation_space is self.observation_space:
            return observation.astype(self._box_dtype).reshape(self.observation_space.shape or ())
        declared = spaces.unflatten(self.observation_space, observation.copy())
        if np.array_equal(self.flatten_observation(declared), observation):
            return declared
        return spaces.unflatten(self._float_observation_space, observation.copy())

    def flatten_action_masks(self, masks: Any, count: int) -> np.ndarray:
        """Return the action masks of `count` envs as booleans, shaped (env, action). Raise if one is invalid."""
        return self.mask_format.replace_empty_masks(self.mask_format.convert_masks(masks, count), may_be_empty=False)

    def unflatten_action(self, action: np.ndarray) -> Any:
        """Return one flat action as an element of `action_space`."""
        if isinstance(self.action_space, spaces.Discrete):
            return int(action) + int(self.action_space.start)
        if isinstance(self.action_space, spaces.MultiDiscrete):
            return self.unflatten_actions(action[None])[0]
        return action.astype(self.action_space.dtype).reshape(self.action_space.shape or ())

    def unflatten_actions(self, actions: np.ndarray) -> np.ndarray:
        """Return a batch of flat actions as a new array with an element of `action_space` in each row."""
        if isinstance(self.action_space, spaces.Discrete):
            return actions.astype(np.int64) + int(self.action_space.start)
        batch = actions.astype(self.action_space.dtype).reshape(len(actions), *self.action_space.shape or ())
        return batch + self.action_space.start if isinstance(self.action_space, spaces.MultiDiscrete) else batch

    def list_actions(self, actions: np.ndarray) -> list[Any]:
        """Return `unflatten_action` of each row of `actions`, with one conversion for the whole batch."""
        batch = self.unflatten_actions(actions)
        if isinstance(self.action_space, spaces.Discrete):
            return batch.tolist()
        return [batch[index, ...] for index in range(len(batch))]


def _widen_integer_boxes(space: Space) -> Space:
    """Flattening casts to a Box's dtype, which would truncate the floats of an env that declares integers."""
    match space:
        case spaces.Box() if not np.issubdtype(space.low.dtype, np.floating):
            return spaces.Box(-np.inf, np.inf, space.shape, np.float64)
        case spaces.Dict():
            return spaces.Dict([(key, _widen_integer_boxes(subspace)) for key, subspace in space.items()])
        case spaces.Tuple():
            return spaces.Tuple(map(_widen_integer_boxes, space.spaces))
        case spaces.OneOf():
            return spaces.OneOf(map(_widen_integer_boxes, space.spaces))
    return space


def serialize_space(space: Space) -> list[Any] | None:
    """Return the name of the space's class and its arguments, or None if it contains a user-defined class."""
    match space:
        case spaces.Box():
            return ["Box", {"low": space.low, "high": space.high, "dtype": space.low.dtype.name}]
        case spaces.Discrete():
            return ["Discrete", {"n": int(space.n), "start": int(space.start)}]
        case spaces.MultiDiscrete():
            return ["MultiDiscrete", {"nvec": space.nvec, "start": space.start, "dtype": space.nvec.dtype.name}]
        case spaces.MultiBinary():
            return ["MultiBinary", {"n": list(space.shape)}]
        case spaces.Text():
            lengths = {"max_length": space.max_length, "min_length": space.min_length}
            return ["Text", {**lengths, "charset": "".join(space.character_list)}]
        case spaces.Dict():
            subspaces = list(map(serialize_space, space.values()))
            return None if None in subspaces else ["Dict", list(zip(space, subspaces, strict=True))]
        case spaces.Tuple() | spaces.OneOf():
            subspaces = list(map(serialize_space, space.spaces))
            return None if None in subspaces else ["Tuple" if isinstance(space, spaces.Tuple) else "OneOf", subspaces]
    return None


def deserialize_space(data: list[Any]) -> Space:
    """Invert `serialize_space`. `data` is untrusted, so only the classes written there are constructed."""
    name, content = data
    if name == "Dict":
        return spaces.Dict([(key, deserialize_space(subspace)) for key, subspace in content])
    if name in ("Tuple", "OneOf"):
        return getattr(spaces, name)(list(map(deserialize_space, content)))
    if name not in _LEAF_CLASSES:
        raise UserError(f"the checkpoint has a space of the unknown class {name}")
    return getattr(spaces, name)(**content)
