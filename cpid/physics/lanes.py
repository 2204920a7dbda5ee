"""Symbolic SIMD values, with one float64 for each of `WIDTH` worlds. Each operation emits one vector instruction.

These objects exist only while numba compiles a formula (see `formulas.py`). NumPy object arrays of them are the vectors
and matrices of the physics, and constant entries of 0 or 1 emit no instruction.

No operation mixes lanes or allows reassociation, so a world's results are bit-identical in any group.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from cpid.core.jit import get_target_cpu


def get_lane_count(features: str) -> int:
    """Return how many float64 fit in a register of a CPU with these LLVM features. SSE2 and NEON hold two."""
    feature_list = features.split(",")
    return 8 if "+avx512f" in feature_list else 4 if "+avx" in feature_list else 2


WIDTH = get_lane_count(get_target_cpu()[1])
VECTOR, FLAGS = ir.VectorType(ir.DoubleType(), WIDTH), ir.VectorType(ir.IntType(1), WIDTH)
builder: ContextVar[ir.IRBuilder] = ContextVar("builder")


class Mask:
    """A boolean for each lane."""

    def __init__(self, code: ir.Value) -> None:
        self.code = code

    def __and__(self, other: Mask) -> Mask:
        return Mask(builder.get().and_(self.code, other.code))

    def __or__(self, other: Mask) -> Mask:
        return Mask(builder.get().or_(self.code, other.code))

    def __xor__(self, other: Mask) -> Mask:
        return Mask(builder.get().xor(self.code, other.code))

    def __invert__(self) -> Mask:
        return Mask(builder.get().not_(self.code))

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a Mask, whose lanes may differ; use `where`")


def _defer_to_numpy(operator: Callable[[Lanes, Any], Any]) -> Callable[[Lanes, Any], Any]:
    """Wrap a binary operator so that NumPy broadcasts it over an array operand."""
    return lambda self, other: NotImplemented if isinstance(other, np.ndarray) else operator(self, other)


class Lanes:
    """A float64 for each lane."""

    def __init__(self, code: ir.Value | None, factors: tuple[Lanes, Any] | None = None) -> None:
        self._code = code
        # A product is emitted lazily, so that a following addition can fuse with it into one `fmuladd`.
        self.factors = factors

    @property
    def code(self) -> ir.Value:
        return builder.get().fmul(*map(to_llvm_vector, self.factors)) if self.factors else self._code

    @_defer_to_numpy
    def __add__(self, other: Any) -> Lanes:
        if not isinstance(other, Lanes) and other == 0:
            return self
        for product, term in ((other, self), (self, other)):
            if isinstance(product, Lanes) and product.factors:
                return _call_llvm_intrinsic("fmuladd", *product.factors, term)
        return Lanes(builder.get().fadd(self.code, to_llvm_vector(other)))

    @_defer_to_numpy
    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Lanes) and other in (0, 1, -1):
            return 0.0 if other == 0 else self if other == 1 else -self
        return Lanes(None, (self, other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Lanes:
        if self.factors:
            return Lanes(None, (-self.factors[0], self.factors[1]))
        return Lanes(builder.get().fneg(self.code))

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __truediv__(self, other: Any) -> Lanes:
        return Lanes(builder.get().fdiv(self.code, to_llvm_vector(other)))

    def __rtruediv__(self, other: float) -> Lanes:
        return Lanes(builder.get().fdiv(to_llvm_vector(other), self.code))

    def __abs__(self) -> Lanes:
        return _call_llvm_intrinsic("fabs", self)

    def __lt__(self, other: Any) -> Mask:
        return Mask(builder.get().fcmp_ordered("<", self.code, to_llvm_vector(other)))

    def __le__(self, other: Any) -> Mask:
        return Mask(builder.get().fcmp_ordered("<=", self.code, to_llvm_vector(other)))

    def __gt__(self, other: Any) -> Mask:
        return Mask(builder.get().fcmp_ordered(">", self.code, to_llvm_vector(other)))


def to_llvm_vector(value: Lanes | float) -> ir.Value:
    """Return the LLVM vector of a `Lanes` or of a constant."""
    return value.code if isinstance(value, Lanes) else ir.Constant(VECTOR, [float(value)] * WIDTH)


def broadcast_scalar(scalar: ir.Value) -> Lanes:
    """Return `scalar` broadcast to all lanes."""
    first = builder.get().insert_element(ir.Constant(VECTOR, ir.Undefined), scalar, ir.IntType(32)(0))
    return Lanes(builder.get().shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None)))


def _call_llvm_intrinsic(name: str, *operands: Any) -> Lanes:
    signature = ir.FunctionType(VECTOR, [VECTOR] * len(operands))
    function = cgutils.get_or_insert_function(builder.get().module, signature, f"llvm.{name}.v{WIDTH}f64")
    return Lanes(builder.get().call(function, [to_llvm_vector(value) for value in operands]))


def sqrt(value: Any) -> Any:
    return _call_llvm_intrinsic("sqrt", value)


def where(condition: Mask, if_true: Any, if_false: Any) -> Any:
    """Select `if_true` or `if_false`, which are numbers or arrays, in each lane."""

    def select_entry(first: Any, second: Any) -> Lanes:
        return Lanes(builder.get().select(condition.code, to_llvm_vector(first), to_llvm_vector(second)))

    return np.frompyfunc(select_entry, 2, 1)(if_true, if_false)


def prevent_masked_store(value: Any) -> Any:
    """Return `value`. LLVM turns `x = where(mask, y, x)` into a masked store, which is very slow on AMD CPUs."""
    return np.frompyfunc(lambda entry: _call_llvm_intrinsic("arithmetic.fence", entry), 1, 1)(value)


def minimum(first: Any, second: Any) -> Any:
    return where(first < second, first, second)


def maximum(first: Any, second: Any) -> Any:
    return where(first > second, first, second)


def clip(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def _evaluate_polynomial(x: Any, coefficients: list[float]) -> Any:
    total: Any = 0.0
    for coefficient in reversed(coefficients):
        total = total * x + coefficient
    return total


def compute_cos_sin_up_to_sign(angle: Any) -> tuple[Any, Any]:
    """Return ±(cos, sin) of `angle`; the sign does not affect a rotation. No vector instruction computes them."""
    rounding_constant = 1.5 * 2.0**52  # Adding and subtracting this rounds to an integer.
    pi_multiple = (angle * (1 / math.pi) + rounding_constant) - rounding_constant
    remainder = angle - pi_multiple * math.pi
    # Within ±π/2, eleven terms of Taylor's series are exact to 2e-17.
    cos, sin = (
        _evaluate_polynomial(
            remainder * remainder, [(-1) ** term / math.factorial(2 * term + parity) for term in range(11)]
        )
        for parity in (0, 1)
    )
    return cos, sin * remainder
