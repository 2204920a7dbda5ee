"""numba decorators for all kernels, which release the GIL and are cached on disk."""

import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import event
from numba.extending import intrinsic

Record = Any
"""One element of a structured array. Inside a kernel, its fields are attributes."""

_JIT_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
_NO_WRAPPER_OPTIONS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}

helper = numba.njit(**_JIT_OPTIONS, **_NO_WRAPPER_OPTIONS)
"""Decorator for a function that only kernels call. Its machine code is cached as part of theirs.

A separate cache would have a file for each signature, which concurrent processes could overwrite with each other's.
"""
inlined = numba.njit(inline="always")


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Return `function` compiled for calls from Python and cached on disk. `options` are passed to `numba.njit`."""
    # numba derives the cache file names from `__qualname__`. Its own invalidation checks only the function's source
    # file, so it would miss changes to helpers in sibling modules. It also numbers the files of different CPUs in one
    # index without a lock, so concurrent writers could swap their machine code.
    function.__qualname__ += f"_{_compute_cache_key(Path(function.__code__.co_filename).parent)}"
    compiled = numba.njit(**_JIT_OPTIONS, **options)(function)
    # numba raises if neither the package nor the home directory is writable, as in a cluster's container.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def make_c_caller(return_type: Any, *parameter_types: Any) -> Callable[..., Any]:
    """Return an intrinsic `call(address, arguments)` for a C function with the given numba types.

    `address` is an integer argument, not a compiled constant, because it differs between processes.
    """

    def generate_call(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        function_type = ir.FunctionType(
            context.get_value_type(return_type), map(context.get_value_type, parameter_types)
        )
        arguments = [
            context.cast(builder, builder.extract_value(values[1], index), actual_type, expected_type)
            for index, (actual_type, expected_type) in enumerate(zip(signature.args[1], parameter_types, strict=True))
        ]
        return builder.call(builder.inttoptr(values[0], function_type.as_pointer()), arguments)

    return intrinsic(lambda typing_context, address, arguments: (return_type(address, arguments), generate_call))


def get_target_cpu() -> tuple[str, str]:
    """Return the LLVM name and the comma-separated features of the CPU that numba compiles for.

    These are the host's, unless NUMBA_CPU_NAME, NUMBA_CPU_FEATURES or NUMBA_ENABLE_AVX overrides them.
    """
    config: Any = numba.config
    features = config.CPU_FEATURES
    if features is None:
        try:
            features = binding.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot detect them on every platform, and numba then uses none.
            features = ""
        if not config.ENABLE_AVX:
            features = features.replace("+avx", "-avx")
    return config.CPU_NAME or binding.get_host_cpu_name(), features


@cache
def _compute_cache_key(directory: Path) -> str:
    # The navigation kernels compile in constants from catalog.py, in the parent directory.
    sources = sorted([*directory.glob("*.py"), *directory.parent.glob("catalog.py"), Path(__file__)])
    target = repr((numba.__version__, binding.get_process_triple(), *get_target_cpu())).encode()
    return hashlib.sha256(b"".join([target, *(path.read_bytes() for path in sources)])).hexdigest()[:16]


class _CompilationListener(event.Listener):
    """Prints one message per process when a cpid kernel is not cached and has to be compiled."""

    is_reported = False

    def on_start(self, start_event: event.Event) -> None:
        if not self.is_reported and start_event.data["dispatcher"].py_func.__module__.startswith("cpid."):
            self.is_reported = True
            message = "Compiling for this machine, which happens once and takes up to a minute."
            print(message, file=sys.stderr, flush=True)

    def on_end(self, end_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())
