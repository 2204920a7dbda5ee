"""Creates one instance of a user's env, from Gymnasium's registry or a function, and adapts it for training."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from cpid.core.errors import UserError, format_error
from cpid.core.importing import add_cwd_to_sys_path
from cpid.core.rng import detect_system_entropy, seed_globals, seed_torch_on_import
from cpid.envs.action_masks import ACTION_MASK_KEY, ActionMaskReader
from cpid.envs.spaces import SpaceFlattener
from cpid.envs.wrapper_stack import inspect_wrappers

DEFAULT_COST_KEY = "cost"
_MAX_EPISODE_STEPS = 100_000
_SCALAR_TYPES = frozenset((float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_))
"""A reward or cost of these types needs no validation, which would take longer than a cheap env's step."""
_OLD_GYM_ADVICE = (
    "follows the old Gym interface, where reset takes no seed and step returns four values. "
    "Wrap it in shimmy.GymV21CompatibilityV0(env=...), from the package shimmy"
)
_VEC_ENV_ADVICE = (
    "is a Stable-Baselines3 VecEnv. Give the Gymnasium env inside it: cpid makes num_envs copies, and normalizes them"
)
_GYMNASIUM_INTERFACE = (
    "Gymnasium's reset(self, *, seed=None, options=None) returns (observation, info), and its step returns "
    "(observation, reward, terminated, truncated, info)"
)


def make_registered_env(env_id: str, kwargs: Mapping[str, Any], entropy: Sequence[int] | None = None) -> gymnasium.Env:
    """Make `Name-v0`, or `module:Name-v0` after importing the module, which may be in the working directory.

    The result has no time limit, because Gymnasium's wrapper for it cannot pass on six values.
    """
    try:
        with add_cwd_to_sys_path():
            if ":" in env_id:
                # Before seeding, since it may import torch, and only a process's first import draws numbers.
                import_module(env_id.partition(":")[0])
            if entropy is not None:
                seed_globals(entropy)
            return gymnasium.make(env_id, disable_env_checker=True, max_episode_steps=-1, **kwargs)
    except (gymnasium.error.Error, ImportError, TypeError) as error:
        cause = format_error(error)
        # Gymnasium raises a plain TypeError for an entry point of another class, so only its text tells the cause.
        if "must inherit from the gymnasium.Env" in cause or "the environment class to `gymnasium" in cause:
            cause = f"it {_VEC_ENV_ADVICE if 'vec_env' in cause or 'VecEnv' in cause else _OLD_GYM_ADVICE}"
        raise UserError(f"cannot make env.id={env_id}: {cause}") from error


@dataclass(frozen=True)
class CustomEnvSpec:
    """How to make a user's env, and which costs and other values to read from it."""

    name: str
    """The registered id, unless there is a `function`."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    function: Callable[..., Any] | None = None
    time_limit: int | None = None
    cost_names: Sequence[str] = ()
    """An empty name means the env's only cost."""
    cost_required: bool = False
    """Otherwise a step may omit its cost, which then counts as 0."""
    cost_key: str = DEFAULT_COST_KEY
    info_keys: Sequence[str] = ()

    def make_env(self, entropy: Sequence[int]) -> Any:
        """Seed the global generators, from which a constructor may draw, and return one env or a vector env."""
        if self.function is None:
            return make_registered_env(self.name, self.kwargs, entropy)
        seed_globals(entropy)
        if not isinstance(env := self.function(**self.kwargs), gymnasium.Env | VectorEnv):
            message = f"{self.name} must return a Gymnasium env or vector env, not {type(env).__name__}"
            if hasattr(env, "step_wait"):
                raise UserError(f"{message}, which {_VEC_ENV_ADVICE}")
            raise UserError(f"{message}. Perhaps it {_OLD_GYM_ADVICE}" if hasattr(env, "step") else message)
        return env

    def make_wrapped_env(self, entropy: Sequence[int]) -> CostEnvWrapper:
        return CostEnvWrapper(self.make_env(entropy), self, entropy)

    def unpack_step(self, transition: tuple[Any, ...]) -> tuple[Any, Any, Any, Any, Mapping[str, Any]]:
        """Return Gymnasium's five values of a step. Safety-Gymnasium's sixth, the cost, goes into the info."""
        if len(transition) == 5:
            return transition
        if len(transition) != 6:
            raise UserError(f"step of {self.name} returned {len(transition)} values. {_GYMNASIUM_INTERFACE}")
        observation, reward, cost, terminated, truncated, info = transition
        return observation, reward, terminated, truncated, {**info, DEFAULT_COST_KEY: cost}

    def read_rewards(self, reward: Any, env_count: int = 1) -> np.ndarray:
        """Return the rewards of one step as (env_count,)."""
        if (rewards := to_float_array(reward)).size != env_count:
            raise UserError(
                f"step of {self.name} returned a reward of shape {rewards.shape}, and cpid needs one number for each "
                "env. Combine the objectives in a wrapper, or report the others as costs"
            )
        return rewards.ravel()

    def read_costs(self, info: Mapping[str, Any], env_count: int | None = None) -> list[Any] | None:
        """Return each cost of one step, or None if an optional cost is missing.

        A cost is a number, or an array (env_count,) if `info` is from a vector env of that size.
        """
        key = self.cost_key
        costs: list[Any] = []
        for name in self.cost_names:
            cost = info.get(key)
            if name:
                cost = cost.get(name) if isinstance(cost, Mapping) else info.get(f"{key}_{name}")
            if cost is None:
                if not (self.cost_required or name or key != DEFAULT_COST_KEY):
                    return None
                remedy = "check cost_limit" if name else "name the cost with env.cost_key, or try algo=ppo"
                missing_key = f"{key}_{name}" if name else key
                raise UserError(f'a step of {self.name} gave no info["{missing_key}"], only {list(info)}; {remedy}')
            if env_count:
                costs.append(self._convert_cost(cost, env_count))
            else:
                costs.append(float(cost) if type(cost) in _SCALAR_TYPES else self._convert_cost(cost, 1).item())
        return costs

    def _convert_cost(self, cost: Any, env_count: int) -> np.ndarray:
        try:
            values = None if isinstance(cost, Mapping) else to_float_array(cost)
        except ValueError:
            raise UserError(f'info["{self.cost_key}"] of {self.name} must be a number, got {cost!r}') from None
        if values is None or values.size != env_count:
            raise UserError(
                f"{self.name} reports several costs, which are never summed. Name them, as in "
                f'info["{self.cost_key}_heat"], and give each a limit, as in cost_limit={{heat:5,wear:2}}'
            )
        return values.ravel()

    def read_info_values(self, info: Mapping[str, Any], mask: np.ndarray | None = None) -> list[Any]:
        """Return the value of each of `info_keys` in one step.

        It is a number, or if `info` is from a vector env, an array for the sub-envs that the booleans `mask` select.
        """
        values: list[Any] = []
        for key in self.info_keys:
            value = info.get(key)
            if mask is None and type(value) in _SCALAR_TYPES and math.isfinite(value):  # type: ignore[arg-type]
                values.append(value)
                continue
            if value is None or (mask is not None and not get_presence_mask(info, key, len(mask))[mask].all()):
                raise UserError(
                    f'a step of {self.name} gave no info["{key}"], only {list(info)}; '
                    "env.info_keys needs it in every step"
                )
            try:
                array = to_float_array(value).reshape(1 if mask is None else len(mask))[0 if mask is None else mask]
            except TypeError, ValueError:
                array = np.array(np.nan)
            if not np.isfinite(array).all():
                raise UserError(f'env.info_keys: info["{key}"] of {self.name} must be one finite number, got {value!r}')
            values.append(array)
        return values

    def validate_unlimited_episode(self, episode_step: int) -> None:
        """Raise if an episode without a time limit appears to be endless."""
        if episode_step > _MAX_EPISODE_STEPS:
            raise UserError(
                f"an episode of {self.name} has passed {_MAX_EPISODE_STEPS:,} steps; set env.max_episode_steps"
            )


def get_presence_mask(info: Mapping[str, Any], key: str, env_count: int) -> np.ndarray:
    """Return which sub-envs of a vector env gave `key`. Gymnasium records that as `info["_KEY"]`."""
    return np.asarray(info[f"_{key}"], bool) if f"_{key}" in info else np.full(env_count, key in info)


def to_float_array(value: Any) -> np.ndarray:
    """Convert a number, an array or a torch tensor, which may be on a GPU or have a gradient."""
    return np.asarray(value.tolist() if hasattr(value, "detach") else value, float)


class ResetSeeder:
    """Keeps an env reproducible if its `reset(seed=None)` rebuilds a generator from the OS's entropy.

    Only such an env gets a seed at every reset, because others take a seed as a request to restart their data.
    """

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng([seed, 0])
        self.needs_seeds: bool | None = None

    def reset_env(self, reset: Callable[[int | None], Any]) -> Any:
        """Start a later episode by calling `reset` with a seed or None, and return its result."""
        if self.needs_seeds is None:
            result, self.needs_seeds = detect_system_entropy(lambda: reset(None))
            if not self.needs_seeds:
                return result
        return reset(int(self.rng.integers(2**31)) if self.needs_seeds else None)


class CostEnvWrapper(gymnasium.Wrapper):
    """Flat observations and actions, a time limit, and the requested costs as one array in `info["costs"]`.

    That key is absent from a step that reported no cost. The latest `action_mask` and `info_values` are attributes,
    and are in the info unless they are None.
    """

    def __init__(self, env: gymnasium.Env, env_spec: CustomEnvSpec, entropy: Sequence[int]) -> None:
        super().__init__(env)
        self.env_spec, self.entropy, self.truncation_step = env_spec, entropy, env_spec.time_limit
        if env_spec.function is None and env.spec:
            self.truncation_step = self.truncation_step or gymnasium.spec(env.spec.id).max_episode_steps
        # A function's env keeps its own time limit, which its wrappers may count in other units than our steps.
        self.time_limit = self.truncation_step or (env.spec and env.spec.max_episode_steps) or 0
        self.flattener = SpaceFlattener(env.observation_space, env.action_space, env_spec.name)
        self.observation_space = self.flattener.flat_observation_space
        self.action_space = self.flattener.flat_action_space
        self.effective_action_space = inspect_wrappers(env, env_spec.name)
        self.episode_step, self.seeder = 0, ResetSeeder(0)
        self.episodes_to_skip = 0
        """The next `reset` starts this many episodes before the one that it returns."""
        self.single_cost_key = env_spec.cost_key if list(env_spec.cost_names) == [""] else ""
        """The usual case, which `apply_action` reads without a call."""
        self.mask_reader = ActionMaskReader(self.flattener.mask_format)
        self.action_mask: np.ndarray | None = None
        self.info_values: list[float] | None = None
        _validate_reset_signature(env, env_spec.name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        if seed is not None:
            seed_globals(seed)
            seed_torch_on_import(seed)
            # An env may draw from its own spaces, whose generators `reset` does not seed.
            for offset, name in enumerate(("observation_space", "action_space"), 1):
                getattr(self.env.unwrapped, name, getattr(self.env, name)).seed(seed + offset)
            self.seeder, result = ResetSeeder(seed), self.env.reset(seed=seed)
        for _ in range(self.episodes_to_skip + (seed is None)):
            result = self.seeder.reset_env(lambda episode_seed: self.env.reset(seed=episode_seed))
        self.episode_step = self.episodes_to_skip = 0
        if not (isinstance(result, tuple) and len(result) == 2):
            raise UserError(f"reset of {self.env_spec.name} did not return two values. {_GYMNASIUM_INTERFACE}")
        mask = result[1].get(ACTION_MASK_KEY) if isinstance(result[1], Mapping) else None
        self.action_mask = self.mask_reader.read_single_mask(mask, is_final=False)
        info = {} if self.action_mask is None else {ACTION_MASK_KEY: self.action_mask}
        return self.flattener.flatten_observation(result[0]), info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, costs = self.apply_action(self.flattener.unflatten_action(action))
        entries = {"costs": costs, ACTION_MASK_KEY: self.action_mask, "info_values": self.info_values}
        info = {key: np.array(values, float) for key, values in entries.items() if values is not None}
        return observation, reward, terminated, truncated, info

    def sample_action(self) -> Any:
        """Return a random flat action that the current mask allows."""
        if self.action_mask is None:
            return self.action_space.sample()
        masks = np.split(self.action_mask.astype(np.int8), self.flattener.mask_format.choice_starts[1:])
        return self.action_space.sample(tuple(masks) if self.action_space.shape else masks[0])

    def apply_action(self, action: Any) -> tuple[np.ndarray, float, bool, bool, list[float] | None]:
        """Return as `step` does, but with the costs in place of the info. `action` is in the user's action space."""
        env_spec = self.env_spec
        observation, reward, terminated, truncated, info = env_spec.unpack_step(self.env.step(action))
        self.episode_step += 1
        if not self.time_limit:
            env_spec.validate_unlimited_episode(self.episode_step)
        cost: Any = info.get(self.single_cost_key) if self.single_cost_key else None
        costs = [float(cost)] if type(cost) in _SCALAR_TYPES else env_spec.read_costs(info)
        truncated = bool(truncated or self.episode_step == self.truncation_step)
        if self.action_mask is not None or ACTION_MASK_KEY in info:
            mask = info.get(ACTION_MASK_KEY)
            self.action_mask = self.mask_reader.read_single_mask(mask, is_final=truncated or bool(terminated))
        if env_spec.info_keys:
            self.info_values = env_spec.read_info_values(info)
        return (
            self.flattener.flatten_observation(observation),
            float(reward) if type(reward) in _SCALAR_TYPES else env_spec.read_rewards(reward).item(),
            bool(terminated),
            truncated,
            costs,
        )

    def recreate_env(self) -> None:
        """Replace the user's env by a new instance, which starts from the beginning of its data."""
        self.env.close()
        self.env = self.env_spec.make_env(self.entropy)

    def render(self) -> Any:
        try:
            return self.env.render()
        except gymnasium.error.DependencyNotInstalled as error:
            raise UserError(f"cannot render {self.env_spec.name}: {error}") from error


def _validate_reset_signature(env: gymnasium.Env, env_name: str) -> None:
    signature = inspect.signature(env.unwrapped.reset)
    # Gymnasium's wrappers always pass `options` on.
    for parameter in ("seed",) if env is env.unwrapped else ("seed", "options"):
        try:
            signature.bind_partial(**{parameter: None})
        except TypeError:
            if parameter == "seed":
                raise UserError(f"{env_name} {_OLD_GYM_ADVICE}") from None
            raise UserError(f"reset of {env_name} takes no options. {_GYMNASIUM_INTERFACE}") from None


def make_rendering_env(env_spec: CustomEnvSpec, seed: int, cost_names: Sequence[str]) -> CostEnvWrapper:
    """Return an instance of the env whose `render` gives RGB arrays."""
    with closing(env_spec.make_env([seed])) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise UserError(
                f'--video needs the render mode "rgb_array", which {env_spec.name} does not list in its metadata'
            )
    kwargs = {**env_spec.kwargs, "render_mode": "rgb_array"}
    return replace(env_spec, kwargs=kwargs, cost_names=cost_names).make_wrapped_env([seed])
