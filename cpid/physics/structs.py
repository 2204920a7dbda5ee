"""Records and tables of lanes, laid out once for both NumPy and compiled code.

A subclass of `Struct` declares its fields by annotation. Python fills and reads them as a structured array, in which a
field of lanes has the worlds as its last axis. Compiled code receives only an address, so passing a struct is cheap.
"""

import math
from annotationlib import get_annotations
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import models, register_model

from cpid.physics import lanes
from cpid.physics.lanes import WIDTH, Lanes, Mask, builder

ADDRESS, INTEGER = ir.IntType(8).as_pointer(), ir.IntType(64)
_REGISTER_BYTES = 8 * WIDTH


class CustomType(types.Type):
    """A custom numba type, with its NumPy dtype in memory and its LLVM type in a register."""

    def __init__(self, name: str, dtype: Any, llvm_type: ir.Type) -> None:
        super().__init__(name)
        self.storage_dtype, self.llvm_type = np.dtype(dtype), llvm_type


class FloatArrayType(CustomType):
    """An array of lanes, or of constants that the worlds share."""

    def __init__(self, *shape: int, shared: bool = False) -> None:
        self.shape, self.shared = shape, shared
        llvm_type = ir.ArrayType(ir.DoubleType() if shared else lanes.VECTOR, math.prod(shape))
        name = f"{'Constants' if shared else 'FloatArrayType'}{shape}"
        super().__init__(name, ("f8", shape if shared else (*shape, WIDTH)), llvm_type)

    def can_convert_from(self, context: Any, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, types.Float) else None


class MaskType(CustomType):
    """A lane mask, stored as an integer with one bit for each lane."""

    def __init__(self) -> None:
        super().__init__("Mask", "i8", INTEGER)

    def can_convert_from(self, context: Any, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, types.Integer) else None


@dataclass(frozen=True, eq=False)
class StructVariant:
    """A view of structs with the same layout, in which compiled code neither loads nor stores some entries."""

    name: str
    constants: dict[type[Struct], dict[str, Any]]
    """For each affected field, the value of each entry in row-major order, or NaN for an entry that varies."""


class StructType(CustomType):
    """The numba type of a `Struct` subclass, with its field types, offsets and alignment."""

    def __init__(self, struct: type[Struct], variant: StructVariant | None) -> None:
        self.fields, self.offsets, size = {}, {}, 0
        self.constants = variant.constants.get(struct, {}) if variant else {}
        for name, annotation in get_annotations(struct).items():
            self.fields[name] = numba_type = get_numba_type(annotation, variant)
            self.offsets[name] = size + -size % _get_alignment(numba_type)
            size = self.offsets[name] + _get_storage_dtype(numba_type).itemsize
        self.alignment = max(map(_get_alignment, self.fields.values()))
        dtype = {
            "names": list(self.fields),
            "formats": [_get_storage_dtype(numba_type) for numba_type in self.fields.values()],
            "offsets": list(self.offsets.values()),
            "itemsize": size + -size % self.alignment,
        }
        super().__init__(f"{struct.__module__}.{struct.__name__}{variant.name if variant else ''}", dtype, ADDRESS)


class TableType(CustomType):
    """A pointer to an array of entries or, if `length` is given, an inline array."""

    def __init__(self, entry: types.Type, length: int = 0) -> None:
        self.entry, self.length = entry, length
        super().__init__(f"Table[{entry}, {length}]", (_get_storage_dtype(entry), length) if length else "i8", ADDRESS)


class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: CustomType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


for _numba_type in (FloatArrayType, MaskType, StructType, TableType):
    register_model(_numba_type)(_RegisterModel)

Real = Annotated[Any, FloatArrayType()]
Vector = Annotated[Any, FloatArrayType(3)]
Quaternion = Annotated[Any, FloatArrayType(4)]
Rotation = Annotated[Any, FloatArrayType(3, 3)]
Spatial = Annotated[Any, FloatArrayType(6)]
"""A motion or a force in Featherstone's notation: the angular part, then the linear one."""
LaneMask = Annotated[Any, MaskType()]
FixedVector = Annotated[Any, FloatArrayType(3, shared=True)]
FixedQuaternion = Annotated[Any, FloatArrayType(4, shared=True)]
FixedRotation = Annotated[Any, FloatArrayType(3, 3, shared=True)]


@cache
def get_numba_type(annotation: Any, variant: StructVariant | None = None) -> Any:
    """Return the numba type of a field's `annotation`."""
    if get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    if get_origin(annotation) is Table:
        return TableType(get_numba_type(get_args(annotation)[0], variant))
    return {int: types.int64, float: types.float64}.get(annotation) or StructType(annotation, variant)


def _get_storage_dtype(numba_type: types.Type) -> np.dtype:
    return numba_type.storage_dtype if isinstance(numba_type, CustomType) else np.dtype(numba_type.name)


def get_llvm_type(numba_type: types.Type) -> ir.Type:
    """Return the LLVM type that holds a value of `numba_type` in a register."""
    return (
        numba_type.llvm_type
        if isinstance(numba_type, CustomType)
        else INTEGER
        if numba_type == types.int64
        else ir.DoubleType()
    )


def _get_alignment(numba_type: types.Type) -> int:
    if isinstance(numba_type, TableType) and numba_type.length:
        return _get_alignment(numba_type.entry)
    if isinstance(numba_type, StructType):
        return numba_type.alignment
    return _REGISTER_BYTES if isinstance(numba_type, FloatArrayType) and not numba_type.shared else 8


def allocate_table(entry: Any, count: int) -> np.ndarray:
    """Return a zeroed table of `count` entries with this annotation, aligned as vector instructions need."""
    storage_dtype = _get_storage_dtype(get_numba_type(entry))
    memory = np.zeros(count * storage_dtype.itemsize + _REGISTER_BYTES, np.uint8)
    return np.ndarray(count, storage_dtype, memory, offset=-memory.ctypes.data % _REGISTER_BYTES)


def make_table(struct: type[Struct], rows: list[dict[str, Any]]) -> np.ndarray:
    """Return a table with these values. A field that a row leaves out is zero."""

    def fill_record(record: np.void, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, dict):
                fill_record(record[name], value)
            else:
                record[name] = value

    table = allocate_table(struct, len(rows))
    for record, row in zip(table, rows, strict=True):
        fill_record(record, row)
    return table


class StructInstance:
    """One `struct` allocated from Python with the given field `values`. It keeps the tables that it points to alive."""

    def __init__(self, struct: Any, **values: Any) -> None:
        fields = get_numba_type(struct).fields
        self.tables = {name: table for name, table in values.items() if isinstance(fields[name], TableType)}
        self.record = make_table(struct, [values | {name: table.ctypes.data for name, table in self.tables.items()}])
        self.address = self.record.ctypes.data

    def __getitem__(self, name: str) -> Any:
        return self.tables[name] if name in self.tables else self.record[name][0]


# The rest of this module emits the code that reads and writes structs.


def _is_inline(numba_type: types.Type) -> bool:
    return isinstance(numba_type, StructType) or (isinstance(numba_type, TableType) and numba_type.length > 0)


def _add_alias_metadata(access: ir.Instruction, llvm_type: ir.Type) -> ir.Instruction:
    """Add type-based alias metadata: floats never alias integers or addresses, which can then stay in registers."""
    module, zero = builder.get().module, INTEGER(0)
    name = "integer" if llvm_type in (INTEGER, ADDRESS) else "float"
    type_node = module.add_metadata([name, module.add_metadata(["cpid"]), zero])
    access.set_metadata("tbaa", module.add_metadata([type_node, type_node, zero]))
    return access


def emit_load(numba_type: types.Type, address: ir.Value) -> ir.Value:
    """Emit a load from `address`. An inline struct or table is represented by the address itself."""
    if _is_inline(numba_type):
        return address
    llvm_type = get_llvm_type(numba_type)
    return _add_alias_metadata(builder.get().load(builder.get().bitcast(address, llvm_type.as_pointer())), llvm_type)


def emit_store(address: ir.Value, code: ir.Value) -> None:
    """Emit a store of `code` to `address`."""
    _add_alias_metadata(builder.get().store(code, builder.get().bitcast(address, code.type.as_pointer())), code.type)


def get_field_address(numba_type: StructType, address: ir.Value, name: str) -> ir.Value:
    return builder.get().gep(address, [INTEGER(numba_type.offsets[name])], inbounds=True)


def get_entry_address(numba_type: TableType, address: ir.Value, index: ir.Value) -> ir.Value:
    offset = builder.get().mul(index, INTEGER(_get_storage_dtype(numba_type.entry).itemsize), flags=["nsw"])
    return builder.get().gep(address, [offset], inbounds=True)


class SharedInteger:
    """A symbolic integer that is the same in all lanes, such as an index."""

    def __init__(self, code: ir.Value) -> None:
        self.code = code

    def __add__(self, other: int) -> SharedInteger:
        return SharedInteger(builder.get().add(self.code, encode_value(types.int64, other), flags=["nsw"]))


def is_equal(first: Any, second: Any) -> Mask:
    """Compare two `SharedInteger` values inside a formula, and broadcast the result to a mask."""
    equal = builder.get().icmp_signed("==", first.code, second.code)
    return decode_value(MaskType(), builder.get().sext(equal, INTEGER))


class Struct:
    """Inside a formula, its attributes read and write memory."""

    _numba_type: StructType
    _address: ir.Value

    def __init__(self, numba_type: StructType, address: ir.Value) -> None:
        vars(self).update(_numba_type=numba_type, _address=address)

    def _get_entries(self, name: str) -> Table[Any]:
        """Return a field that has constant entries as a flat table."""
        address = get_field_address(self._numba_type, self._address, name)
        return Table(TableType(FloatArrayType()), address, self._numba_type.constants[name])

    def __getattr__(self, name: str) -> Any:
        numba_type = self._numba_type.fields[name]
        if name in self._numba_type.constants:
            entries = self._get_entries(name)
            if isinstance(numba_type, TableType):
                return entries
            return entries.read(0, math.prod(numba_type.shape)).reshape(numba_type.shape)
        return decode_value(numba_type, emit_load(numba_type, get_field_address(self._numba_type, self._address, name)))

    def __setattr__(self, name: str, value: Any) -> None:
        numba_type = self._numba_type.fields[name]
        if name in self._numba_type.constants:
            self._get_entries(name).write(0, np.broadcast_to(value, numba_type.shape).flat)
        else:
            emit_store(get_field_address(self._numba_type, self._address, name), encode_value(numba_type, value))


class Table[Entry]:
    """An array of entries. It does not store its length, and indices are not checked."""

    def __init__(self, numba_type: TableType, address: ir.Value, constants: Any = ()) -> None:
        self.numba_type, self.address = numba_type, address
        self.constants: dict[int, Any] = {
            index: float(value) for index, value in enumerate(constants) if not math.isnan(value)
        }

    def _get_address(self, index: int) -> ir.Value:
        return get_entry_address(self.numba_type, self.address, encode_value(types.int64, index))

    def __getitem__(self, index: int) -> Entry:
        if index in self.constants:
            return self.constants[index]
        return decode_value(self.numba_type.entry, emit_load(self.numba_type.entry, self._get_address(index)))

    def __setitem__(self, index: int, value: Entry) -> None:
        if index not in self.constants:
            emit_store(self._get_address(index), encode_value(self.numba_type.entry, value))

    def read(self, start: int, count: int) -> Any:
        return np.array([self[start + offset] for offset in range(count)])

    def write(self, start: int, values: Any) -> None:
        for offset, value in enumerate(values):
            self[start + offset] = value


def _decode_mask(bits: ir.Value) -> Mask:
    # Without AVX-512, LLVM expands a bitcast to `lanes.FLAGS` one lane at a time.
    emit, integers = builder.get(), ir.VectorType(INTEGER, WIDTH)
    broadcast = emit.bitcast(lanes.broadcast_scalar(emit.bitcast(bits, ir.DoubleType())).code, integers)
    lane_bits = ir.Constant(integers, [1 << lane for lane in range(WIDTH)])
    return Mask(emit.icmp_unsigned("==", emit.and_(broadcast, lane_bits), lane_bits))


def decode_value(numba_type: types.Type, code: ir.Value) -> Any:
    """Return the symbolic object that represents the LLVM value `code` inside a formula."""
    match numba_type:
        case FloatArrayType():
            entries = [builder.get().extract_value(code, index) for index in range(numba_type.llvm_type.count)]
            return np.array(list(map(lanes.broadcast_scalar if numba_type.shared else Lanes, entries))).reshape(
                numba_type.shape
            )[()]
        case MaskType():
            return _decode_mask(code)
        case StructType():
            return Struct(numba_type, code)
        case TableType():
            return Table(numba_type, code)
        case types.Float():
            return lanes.broadcast_scalar(code)
    return SharedInteger(code)


def encode_value(numba_type: types.Type, value: Any) -> ir.Value:
    """Return the LLVM value of a symbolic `value`, the inverse of `decode_value`. A scalar is broadcast to an array
    type.
    """
    match numba_type:
        case FloatArrayType():
            code = ir.Constant(numba_type.llvm_type, ir.Undefined)
            for index, number in enumerate(np.broadcast_to(np.asarray(value, object), numba_type.shape).flat):
                code = builder.get().insert_value(code, lanes.to_llvm_vector(number), index)
            return code
        case MaskType():
            return builder.get().zext(builder.get().bitcast(value.code, ir.IntType(WIDTH)), INTEGER)
    return value.code if isinstance(value, SharedInteger) else INTEGER(int(value))
