"""numba extension for SIMD lanes and structs.

The physics has two kinds of function. A `@formula` is branch-free arithmetic. Python traces it once, at compile time,
with symbolic values that emit vector instructions, so it may use NumPy, loops and any plain function, none of which
remain in the compiled code. A `@helper` is ordinary numba: it has the loops and branches, and calls formulas.

Only this module imports from `numba.core.typing`, which has no public equivalent for generic templates.
"""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing import templates
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_cast,
    lower_getattr_generic,
    lower_setattr_generic,
)

from cpid.physics import lanes, structs
from cpid.physics.lanes import Mask, builder
from cpid.physics.structs import ADDRESS, INTEGER, CustomType, FloatArrayType, MaskType, Struct, StructType, TableType


def _trace_formula(
    function: Callable[..., Any], argument_types: tuple[types.Type, ...], values: list[ir.Value]
) -> tuple[Any, Any]:
    """Emit the instructions of a formula, and return the numba type and the LLVM value of its result."""
    result = function(*map(structs.decode_value, argument_types, values, strict=True))
    if result is None:
        return types.none, ADDRESS(None)
    numba_type = MaskType() if isinstance(result, Mask) else FloatArrayType(*np.shape(result))
    return numba_type, structs.encode_value(numba_type, result)


@cache
def _infer_signature(function: Callable[..., Any], argument_types: tuple[types.Type, ...]) -> Any:
    """Infer a formula's signature by tracing it into a temporary LLVM function."""
    llvm_types = [structs.get_llvm_type(numba_type) for numba_type in argument_types]
    temporary_function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), llvm_types), "temporary_function")
    with builder.set(ir.IRBuilder(temporary_function.append_basic_block())):
        return _trace_formula(function, argument_types, list(temporary_function.args))[0](*argument_types)


def _make_lowering(function: Callable[..., Any]) -> Callable[..., ir.Value]:
    def lower(context: Any, ir_builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        with builder.set(ir_builder):
            return _trace_formula(function, signature.args, values)[1]

    return lower


def _register_typing(function: Callable[..., Any], typer: Callable[..., Any]) -> None:
    """Register `typer`, which maps argument types to a signature or None, as the typing of `function`."""

    def generic(self: Any, argument_types: tuple[types.Type, ...], keywords: dict[str, Any]) -> Any:
        return typer(*map(types.unliteral, argument_types))

    template = type(function.__name__, (templates.AbstractTemplate,), {"key": function, "generic": generic})
    templates.infer_global(function, types.Function(template))


def formula[Function: Callable[..., Any]](function: Function) -> Function:
    """Make `function` callable from helpers and other formulas. It returns None, a mask, a number or an array."""
    _register_typing(function, lambda *argument_types: _infer_signature(function, argument_types))
    lower_builtin(function, *[types.Any] * len(inspect.signature(function).parameters))(_make_lowering(function))
    return function


def specialize_cases(value: Any, cases: range | tuple[int, ...]) -> Iterator[int]:
    """Emit the body of a formula's `for` loop once for each of `cases`; only the one equal to `value` executes."""
    for case in cases:
        with builder.get().if_then(builder.get().icmp_signed("==", value.code, INTEGER(case))):
            yield case


def unroll_descending(value: Any, bound: int) -> Iterator[int]:
    """Emit the body of a formula's `for` loop for each index below `bound`; `value - 1` down to 0 execute."""
    for case in reversed(range(bound)):
        with builder.get().if_then(builder.get().icmp_signed(">", value.code, INTEGER(case))):
            yield case


def _define_operator(
    operation: Callable[..., Any], implementation: Callable[..., Any], operand_type: type[CustomType]
) -> None:
    def typer(*argument_types: types.Type) -> Any:
        return _infer_signature(implementation, argument_types) if isinstance(argument_types[0], operand_type) else None

    _register_typing(operation, typer)
    lower_builtin(operation, operand_type, types.Any)(_make_lowering(implementation))


for _name in ("add", "sub", "mul", "matmul"):
    for _prefix in ("", "i"):
        _define_operator(getattr(operator, _prefix + _name), getattr(operator, _name), FloatArrayType)
_define_operator(operator.and_, operator.and_, MaskType)


@infer_getattr
class _StructAttributeTemplate(templates.AttributeTemplate):
    key = StructType

    def generic_resolve(self, value: Any, attr: str) -> Any:  # type: ignore[override]
        return value.fields.get(attr)


@lower_getattr_generic(StructType)
def _get_field(
    context: Any, ir_builder: ir.IRBuilder, numba_type: StructType, address: ir.Value, name: str
) -> ir.Value:
    # The loops have few iterations, so LLVM's default unrolling would cost more in setup than it saves.
    ir_builder.function.attributes.add("optsize")
    with builder.set(ir_builder):
        if name in numba_type.constants:
            return structs.encode_value(numba_type.fields[name], getattr(Struct(numba_type, address), name))
        return structs.emit_load(numba_type.fields[name], structs.get_field_address(numba_type, address, name))


@lower_setattr_generic(StructType)
def _set_field(context: Any, ir_builder: ir.IRBuilder, signature: Any, values: list[ir.Value], name: str) -> None:
    numba_type, source_type = signature.args
    with builder.set(ir_builder):
        value = context.cast(ir_builder, values[1], source_type, numba_type.fields[name])
        if name in numba_type.constants:
            setattr(Struct(numba_type, values[0]), name, structs.decode_value(numba_type.fields[name], value))
        else:
            structs.emit_store(structs.get_field_address(numba_type, values[0], name), value)


def _infer_entry_signature(table: types.Type, index: types.Type, value: types.Type | None = None) -> Any:
    if not isinstance(table, TableType):
        return None
    return table.entry(table, types.int64) if value is None else types.none(table, types.int64, table.entry)


_register_typing(operator.getitem, _infer_entry_signature)
_register_typing(operator.setitem, _infer_entry_signature)


@lower_builtin(operator.getitem, TableType, types.Integer)
def _get_entry(context: Any, ir_builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    with builder.set(ir_builder):
        return structs.emit_load(signature.return_type, structs.get_entry_address(signature.args[0], *values))


@lower_builtin(operator.setitem, TableType, types.Integer, types.Any)
def _set_entry(context: Any, ir_builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
    with builder.set(ir_builder):
        structs.emit_store(structs.get_entry_address(signature.args[0], *values[:2]), values[2])
    return context.get_dummy_value()


@lower_cast(types.Float, FloatArrayType)
def _cast_float_to_lanes(
    context: Any, ir_builder: ir.IRBuilder, source_type: types.Type, numba_type: FloatArrayType, ir_value: ir.Value
) -> ir.Value:
    with builder.set(ir_builder):
        return structs.encode_value(numba_type, lanes.broadcast_scalar(ir_value))


@lower_cast(types.Integer, MaskType)
def _cast_integer_to_mask(
    context: Any, ir_builder: ir.IRBuilder, source_type: types.Type, numba_type: MaskType, ir_value: ir.Value
) -> ir.Value:
    return context.cast(ir_builder, ir_value, source_type, types.int64)


def _make_bitcast(result_type: types.Type) -> Callable[..., Any]:
    """Return an intrinsic that reinterprets its argument as `result_type`."""

    def generate_cast(context: Any, ir_builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return (
            values[0]
            if values[0].type == structs.get_llvm_type(result_type)
            else ir_builder.inttoptr(values[0], ADDRESS)
        )

    return intrinsic(lambda typing_context, value: (result_type(value), generate_cast))


to_bits = _make_bitcast(types.int64)
"""Converts a mask to an integer with one bit for each lane."""
to_mask = _make_bitcast(MaskType())
"""The inverse of `to_bits`."""
view_floats = _make_bitcast(TableType(types.float64))
"""Views a table of lanes as floats: entry `n` of lane `l` is at `n * WIDTH + l`."""


def make_struct_cast(struct: Any, variant: structs.StructVariant | None = None) -> Callable[..., Any]:
    """Return an intrinsic that converts the address of a `StructInstance` to a `struct`."""
    return _make_bitcast(structs.get_numba_type(struct, variant))
