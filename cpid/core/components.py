"""Custom components: a class named by `_target_`, or a factory passed to `cpid.train`.

`hydra.utils.instantiate` is not used: it cannot validate a call without making it, it wraps the component's exceptions,
and it would resolve `${...}` in arguments a second time.
"""

import inspect
import numbers
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np
lazy import torch

from cpid.core.errors import UserError, format_error
from cpid.core.importing import add_cwd_to_sys_path

TARGET_KEY, OBJECT_KEY = "_target_", "_object_"
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def get_callable_name(function: Any) -> str:
    """Return the name of a function, a class, the function in a `partial`, or an instance's class."""
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__name__", type(function).__name__)


@dataclass(frozen=True)
class ComponentSpec:
    """The specification of a custom `multiplier`, `update`, `network` or `logger`, as `role` says."""

    role: str
    settings: Mapping[str, Any]
    """`_target_` or `_object_`, and the component's arguments."""
    function: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return f"{self.role} {self.settings.get(TARGET_KEY) or self.settings[OBJECT_KEY]}"

    def bind_arguments(self, **arguments: Any) -> Callable[[], Any]:
        """Return the constructor bound to `arguments` and the configured ones. Raise if its signature rejects them."""
        with add_cwd_to_sys_path():
            function = self.function or self._import_target(self.settings[TARGET_KEY])
            configured = {
                key: self._instantiate_argument(value)
                for key, value in self.settings.items()
                if key not in (TARGET_KEY, OBJECT_KEY)
            }
        try:
            signature = inspect.signature(function)
        except ValueError:  # Some extension types have no signature.
            return partial(function, **arguments, **configured)
        # A factory passed to `cpid.train` may give its parameters any names.
        use_keywords = self.function is None or arguments.keys() <= signature.parameters.keys()
        positional, keywords = ((), arguments | configured) if use_keywords else (tuple(arguments.values()), configured)
        try:
            signature.bind(*positional, **keywords)
        except TypeError as error:
            argument_names = ", ".join([*arguments, *configured]) or "no arguments"
            raise UserError(f"cannot construct the {self} from {argument_names}: {error}") from None
        return partial(function, *positional, **keywords)

    def build_component(self, methods: Sequence[str], **arguments: Any) -> Any:
        """Construct the component with `arguments`, and check that it has `methods`."""
        component = self.bind_arguments(**arguments)()
        if missing := [method for method in methods if not callable(getattr(component, method, None))]:
            raise UserError(f"the {self} has no method {missing[0]}")
        return component

    def _import_target(self, target: str) -> Callable[..., Any]:
        try:
            constructor = resolve_name(target)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(f"cannot import {self.role}.{TARGET_KEY}={target}: {format_error(error)}") from error
        if not callable(constructor):
            raise UserError(f"{self.role}.{TARGET_KEY}={target} must name a class or a function")
        return constructor

    def _instantiate_argument(self, value: Any) -> Any:
        """An argument may have a `_target_` of its own, and `_partial_`, as in Hydra."""
        if isinstance(value, list):
            return list(map(self._instantiate_argument, value))
        if not isinstance(value, dict):
            return value
        arguments = {key: self._instantiate_argument(entry) for key, entry in value.items()}
        if TARGET_KEY not in arguments:
            return arguments
        function, is_partial = self._import_target(arguments.pop(TARGET_KEY)), arguments.pop("_partial_", False)
        return partial(function, **arguments) if is_partial else function(**arguments)


def get_component_metrics(component: Any) -> dict[str, Any]:
    """Return the metrics from the optional `terms()` method of a custom component, as Python scalars."""
    terms = component.terms() if hasattr(component, "terms") else {}
    return {str(name): value.item() if hasattr(value, "item") else value for name, value in terms.items()}


@dataclass(frozen=True)
class UnsavedState:
    """The placeholder in a checkpoint for a component without `state_dict` and `load_state_dict`."""

    component_name: str


def pack_state(component: Any, name: str) -> Any:
    """Return `component.state_dict()` as JSON values and arrays, tagged with their types. `name` is for errors."""
    if not (hasattr(component, "state_dict") and hasattr(component, "load_state_dict")):
        return UnsavedState(name)

    def pack_value(value: Any) -> Any:
        match value:
            case None | bool() | str():
                return value
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                return {"array" if isinstance(value, np.ndarray) else "scalar": np.array(value)}
            case numbers.Integral() | float():
                return value
            case list():
                return list(map(pack_value, value))
            case Mapping():
                return {"dict": [[pack_value(key), pack_value(entry)] for key, entry in value.items()]}
            case deque():
                return {"deque": [pack_value(list(value)), value.maxlen]}
            case tuple() | set() | frozenset() if type(value) in _COLLECTIONS.values():
                return {type(value).__name__: pack_value(list(value))}
            case torch.Tensor():
                return {"tensor": value.numpy(force=True)}
        raise UserError(
            f"state_dict of the {name} holds a {type(value).__name__}; "
            "a checkpoint takes numbers, strings, arrays, tensors, and lists, tuples, sets, deques and dicts of them"
        )

    return pack_value(component.state_dict())


def unpack_state(packed: Any) -> Any:
    """Return the state that `pack_state` packed, with its original types."""
    match packed:
        case list():
            return list(map(unpack_state, packed))
        case {"array": array}:
            return array
        case {"scalar": array}:
            return array[()]
        case {"tensor": array}:
            return torch.tensor(array)
        case {"dict": pairs}:
            return dict(unpack_state(pairs))
        case {"deque": [entries, length]}:
            return deque(unpack_state(entries), length)
        case dict():
            ((kind, entries),) = packed.items()
            return _COLLECTIONS[kind](unpack_state(entries))
    return packed
