"""Hashes the Python objects passed to `cpid.train`, so that a run resumes only with the objects that it started with.

A pickle is not enough: it stores functions and classes by name, and its bytes depend on object identity. Here code from
installed packages is hashed by name, and any other function or class by value: bytecode, constants, defaults, closure
cells, attributes, and the globals that it reads. The hash of equal objects is the same in every process.
"""

import copyreg
import hashlib
import random
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
lazy import gymnasium
lazy import joblib
lazy import pandas as pd

DIGEST_LENGTH = 16
UNHASHABLE = "unhashable"
"""Stands for the digest of an object whose state cannot be read, such as a generator or an open file."""

_STATELESS_TYPES = (type(threading.Lock()), type(threading.RLock()), MemberDescriptorType, GetSetDescriptorType)
_GLOBAL_GENERATORS = random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]


def compute_object_digest(value: Any) -> str:
    """Return a hex digest of everything that defines `value`, or `UNHASHABLE`."""
    try:
        return _ObjectHasher().hash_value(value)[:DIGEST_LENGTH]
    except Exception:  # `__reduce_ex__` of an arbitrary class can raise anything.
        return UNHASHABLE


class _ObjectHasher:
    def __init__(self) -> None:
        # Holding each object keeps its id from being reused.
        self._visited: dict[int, tuple[Any, str]] = {}
        self._depth = 0

    def hash_value(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str, bytes):
            return repr(value)
        if id(value) not in self._visited:
            self._depth += 1
            self._visited[id(value)] = value, f"cycle to depth {self._depth}"
            text = ",".join(map(self.hash_value, _list_constituents(value)))
            self._visited[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
            self._depth -= 1
        return self._visited[id(value)][1]


def _list_constituents(value: Any) -> list[Any]:
    """Return the values that together define `value`."""
    if type(value) in (list, tuple):
        return [type(value).__name__, *value]
    if type(value) in (dict, MappingProxyType):
        return ["dict", *value.items()]
    if isinstance(value, set | frozenset):
        return [type(value), *sorted(_ObjectHasher().hash_value(element) for element in value)]
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        return ["array", joblib.hash(np.array(value, order="C", copy=None))]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        widened = value.to_dense().to(torch.promote_types(value.dtype, torch.float64))  # numpy has no bfloat16.
        return ["tensor", str(value.dtype), widened.numpy(force=True)]
    # cpid seeds the global generators, so their state is not an input.
    if isinstance(value, _STATELESS_TYPES) or id(value) in map(id, (sys.stdout, sys.stderr, *_GLOBAL_GENERATORS)):
        return ["stateless"]
    match value:
        case partial():
            return ["partial", value.func, value.args, sorted(value.keywords.items())]
        case ModuleType():
            return ["module", value.__name__]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_argcount]
        case FunctionType():
            return _list_function_constituents(value)
        case type():
            return _list_class_constituents(value)
        case property():
            return ["property", value.fget, value.fset]
        case cached_property():
            return ["cached_property", value.func]
        case pd.DataFrame():
            return ["DataFrame", value.columns, *(column for _, column in value.items())]
        case pd.Series():
            return ["Series", value.index, str(value.dtype), value.to_numpy()]
        case pd.Index():
            return ["Index", list(value.names), str(value.dtype), value.to_numpy()]
        case gymnasium.Space():
            # Sampling from a space creates its generator from OS entropy.
            return [type(value), {name: entry for name, entry in vars(value).items() if name != "_np_random"}]
    # Static and class methods, `functools.cache` and numba's dispatchers.
    if isinstance(value, staticmethod | classmethod) or (
        _is_installed(type(value).__module__) and "__wrapped__" in getattr(value, "__dict__", ())
    ):
        return [type(value), value.__wrapped__]
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [getattr(value, "__module__", None), reduced]
    return [list(element) if isinstance(element, Iterator) else element for element in reduced]


def _list_function_constituents(function: FunctionType) -> list[Any]:
    cells = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is unbound.
            cells.append(cell.cell_contents)
    if _is_installed(function.__globals__.get("__name__", "")):
        # A function that a library has created, such as a decorator's wrapper, holds its arguments in its closure.
        return [function.__module__, function.__qualname__, cells]
    names = sorted(_list_names(function.__code__))
    global_values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    module_attributes = [
        {name: vars(module)[name] for name in names if name in vars(module)}
        for module in (*cells, *global_values.values())
        if isinstance(module, ModuleType) and not _is_installed(module.__name__)
    ]
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__code__, defaults, vars(function), cells, global_values, module_attributes]


def _list_class_constituents(cls: type) -> list[Any]:
    if _is_installed(cls.__module__) and cls.__module__ != "types":  # `make_dataclass` and `new_class` use `types`.
        return [cls.__module__, cls.__qualname__]
    # ABCMeta keeps a cache in `_abc_impl`, and Gymnasium's vector envs write their autoreset mode into `metadata`.
    ignored_names = ("_abc_impl", "metadata") if issubclass(cls, gymnasium.Env) else ("_abc_impl",)
    attributes = {
        name: value
        for name, value in vars(cls).items()
        # The interpreter adds dunder attributes lazily, such as `__slotnames__` and `__annotations_cache__`.
        if not (name.startswith("__") and (name.startswith("__annotate") or not isinstance(value, FunctionType)))
        and name not in ignored_names
    }
    return [cls.__name__, cls.__bases__, attributes]


def _list_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and the functions nested in it use."""
    return set(code.co_names).union(*(_list_names(const) for const in code.co_consts if isinstance(const, CodeType)))


@cache
def _is_installed(module_name: str) -> bool:
    """Return whether the module is part of cpid, of the standard library, or of a package in site-packages."""
    package = module_name.partition(".")[0]
    if package == "__main__" or package not in sys.modules:
        return False
    if (file := getattr(sys.modules.get(module_name), "__file__", None)) is None:
        return package in sys.stdlib_module_names or (package != module_name and _is_installed(package))
    path = Path(file)
    is_library = path.is_relative_to(sysconfig.get_path("stdlib")) or {"site-packages", "dist-packages"} & {*path.parts}
    return package == "cpid" or bool(is_library)
