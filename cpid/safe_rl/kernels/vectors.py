"""The innermost loop of a float32 matrix product, which keeps `BLOCK_SIZE` sums in vector registers.

numba's vectorizer would store them after every term, so these intrinsics use LLVM's vector type directly. LLVM splits
it into the registers of any CPU. Arguments are byte addresses.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from cpid.core.jit import get_target_cpu

BLOCK_SIZE = 64
"""Also the number of terms that one integer's bits can select."""

# With AVX-512 the sums fill only four registers, which is too few to hide the latency of a multiply-add.
_ACCUMULATOR_COUNT = 2 if "+avx512f" in get_target_cpu()[1].split(",") else 1
_INT32, _INT64, _VECTOR = ir.IntType(32), ir.IntType(64), ir.VectorType(ir.FloatType(), BLOCK_SIZE)
_ZEROS = _VECTOR([0.0] * BLOCK_SIZE)
_intrinsic: Any = intrinsic
"""Its annotations do not know that callers omit `typing_context`."""


def _load_value(builder: ir.IRBuilder, address: ir.Value, value_type: ir.Type = _VECTOR) -> ir.Value:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=4)


def _broadcast_scalar(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    vector = builder.insert_element(_ZEROS, scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, BLOCK_SIZE)(None))


def _generate_nonzero_mask(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
    return builder.bitcast(builder.fcmp_unordered("!=", _load_value(builder, arguments[0]), _ZEROS), _INT64)


@_intrinsic
def find_nonzero_mask(typing_context: Any, address: Any) -> Any:
    """Return an integer whose bit k says whether entry k of the vector at `address` is not zero."""
    return types.int64(types.int64), _generate_nonzero_mask


def _generate_row_combination(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
    mask, factors, factor_stride, rows, initial, gate, floor, result = arguments
    multiply_add = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{BLOCK_SIZE}f32"
    )
    initial_sums = [_load_value(builder, initial), *[_ZEROS] * (_ACCUMULATOR_COUNT - 1)]
    remaining, *sums = (cgutils.alloca_once_value(builder, value) for value in (mask, *initial_sums))
    blocks, end = [builder.append_basic_block() for _ in sums], builder.append_basic_block()
    builder.cbranch(builder.icmp_unsigned("!=", mask, _INT64(0)), blocks[0], end)
    for total, block, next_block in zip(sums, blocks, [*blocks[1:], blocks[0]], strict=True):
        builder.position_at_end(block)
        bits = builder.load(remaining)
        index = builder.cttz(bits, cgutils.true_bit)
        factor = _load_value(builder, builder.add(factors, builder.mul(index, factor_stride)), ir.FloatType())
        row = _load_value(builder, builder.add(rows, builder.mul(index, _INT64(4 * BLOCK_SIZE))))
        builder.store(builder.call(multiply_add, [_broadcast_scalar(builder, factor), row, builder.load(total)]), total)
        builder.store(bits := builder.and_(bits, builder.sub(bits, _INT64(1))), remaining)
        builder.cbranch(builder.icmp_unsigned("!=", bits, _INT64(0)), next_block, end)
    builder.position_at_end(end)
    total = sums[0]
    for other in sums[1:]:
        builder.store(builder.fadd(builder.load(total), builder.load(other)), total)
    with builder.if_then(builder.icmp_unsigned("!=", gate, _INT64(0))):
        is_closed = builder.fcmp_ordered("<=", _load_value(builder, gate), _ZEROS)
        builder.store(builder.select(is_closed, _ZEROS, builder.load(total)), total)
    # An ordered comparison keeps a NaN, which must reach the check for non-finite values.
    values, floors = builder.load(total), _broadcast_scalar(builder, floor)
    values = builder.select(builder.fcmp_ordered("<", values, floors), floors, values)
    builder.store(values, builder.inttoptr(result, _VECTOR.as_pointer()), align=4)


@_intrinsic
def combine_rows(
    typing_context: Any,
    mask: Any,
    factors: Any,
    factor_stride: Any,
    rows: Any,
    initial: Any,
    gate: Any,
    floor: Any,
    result: Any,
) -> Any:
    """Set `result` to max(`initial` + Σ_k `factors`[k] `rows`[k], `floor`), over the bits k of `mask`.

    `rows` are contiguous vectors. Unless the address `gate` is 0, the sum is zeroed where that vector is at most 0.
    """
    return types.void(*[types.int64] * 6, types.float32, types.int64), _generate_row_combination
