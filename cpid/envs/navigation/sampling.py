"""Samples from each env's NumPy bit generator inside kernels, as the official tasks' legacy `RandomState` does.

Kernels call the generators through their C pointers. A numba typed list of generators would take a second to compile in
every process, and longer to pass than a Point step takes.
"""

import ctypes

import numpy as np
from numba import types

from cpid.core.jit import Record, helper, make_c_caller

HANDLE_DTYPE = np.dtype([("state", "i8"), ("next_double", "i8"), ("next_uint32", "i8")])
_call_for_double = make_c_caller(types.float64, types.voidptr)
_call_for_uint32 = make_c_caller(types.uint32, types.voidptr)


def get_handles(generators: list[np.random.Generator]) -> np.ndarray:
    """Return a `HANDLE_DTYPE` record for each of `generators`, valid while that generator is alive."""
    interfaces = [generator.bit_generator.ctypes for generator in generators]
    pointers = [(interface.state, interface.next_double, interface.next_uint32) for interface in interfaces]
    return np.array(
        [tuple(ctypes.cast(pointer, ctypes.c_void_p).value for pointer in row) for row in pointers], HANDLE_DTYPE
    )


@helper
def sample_uniform(rng: Record, low: float, high: float) -> float:
    """Return a float in [`low`, `high`)."""
    return low + (high - low) * _call_for_double(rng.next_double, (rng.state,))


@helper
def sample_index(rng: Record, count: int) -> int:
    """Return an integer in [0, `count`), by rejection sampling of the low bits of a 32-bit sample."""
    modulus, sample = 1, count
    while modulus < count:
        modulus *= 2
    while sample >= count:
        sample = _call_for_uint32(rng.next_uint32, (rng.state,)) % modulus
    return sample
