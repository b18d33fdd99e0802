"""Raw pointers inside jitted code. Nothing here checks bounds."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = Annotated[NDArray[np.float64], np.float64]
Ints: TypeAlias = Annotated[NDArray[np.int64], np.int64]
Int32s: TypeAlias = Annotated[NDArray[np.int32], np.int32]
Mask: TypeAlias = Annotated[NDArray[np.bool_], np.bool_]

FLOATS = types.CPointer(types.float64)
INTS = types.CPointer(types.int64)
INT64 = ir.IntType(64)
_PADDING_LENGTH = 16  # 64-bit elements in the longest cache line


def allocate_padded_array(count: int, dtype: Any = np.float64) -> Any:
    """Return `count` zeros, padded to prevent false sharing between the threads of chains."""
    return np.zeros(count + 2 * _PADDING_LENGTH, dtype)[_PADDING_LENGTH:-_PADDING_LENGTH]


def copy_to_padded_array(values: ArrayLike) -> Any:
    flat = np.ravel(values)
    copy = allocate_padded_array(len(flat), flat.dtype)
    copy[:] = flat
    return copy


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Apply Numba's `intrinsic` decorator, which has no type annotations."""
    return extending.intrinsic(definition)  # type: ignore[no-any-return]


def build_tuple(context: Any, builder: Any, tuple_type: Any, values: Sequence[Any]) -> Any:
    """Emit the LLVM instructions that combine `values` into a tuple of `tuple_type`."""
    result = context.get_value_type(tuple_type)(ir.Undefined)
    for index, value in enumerate(values):
        result = builder.insert_value(result, value, index)
    return result


@intrinsic
def offset_pointer(typing_context: Any, pointer: Any, count: Any) -> Any:
    """Return `pointer` advanced by `count` elements."""
    return pointer(pointer, types.int64), lambda _, builder, __, a: builder.gep(a[0], [a[1]])


@intrinsic
def view_as_int32s(typing_context: Any, pointer: Any) -> Any:
    """Return `pointer` as a pointer to 32-bit integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int32)(pointer), generate


@intrinsic
def prefetch_element(typing_context: Any, pointer: Any, index: Any) -> Any:
    """Start to load `pointer[index]` into the level 2 cache. An invalid address has no effect."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address_type, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [address_type, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address_type], function_type)
        address = builder.bitcast(builder.gep(arguments[0], [arguments[1]]), address_type)
        is_write, locality, is_data = int32(0), int32(2), int32(1)
        builder.call(function, [address, is_write, locality, is_data])
        return context.get_dummy_value()

    return types.none(pointer, types.int64), generate


def _define_cast(result_type: Any) -> Callable[..., Any]:
    def cast(typing_context: Any, bits: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _build_cast(context, builder, arguments[0], result_type)

        return result_type(types.int64), generate

    return intrinsic(cast)


def _build_cast(context: Any, builder: Any, bits: Any, result_type: Any) -> Any:
    """Reinterpret an int64 as a number, a pointer, or the address of a tuple's 64-bit fields."""
    if isinstance(result_type, types.BaseTuple):
        pointer = builder.inttoptr(bits, INT64.as_pointer())
        fields = [
            _build_cast(context, builder, builder.load(builder.gep(pointer, [INT64(k)])), field)
            for k, field in enumerate(result_type)
        ]
        return build_tuple(context, builder, result_type, fields)
    if isinstance(result_type, types.CPointer):
        return builder.inttoptr(bits, context.get_value_type(result_type))
    return builder.bitcast(bits, context.get_value_type(result_type))


cast_to_floats = _define_cast(FLOATS)
cast_to_ints = _define_cast(INTS)
cast_bits_to_float = _define_cast(types.float64)


@intrinsic
def cast_float_to_bits(typing_context: Any, value: Any) -> Any:
    """Reinterpret a float64 as an int64."""
    return types.int64(types.float64), lambda _, builder, __, a: builder.bitcast(a[0], INT64)


@intrinsic
def load_tuple(typing_context: Any, address: Any, tuple_type: Any) -> Any:
    """Return the tuple of `tuple_type` whose 64-bit fields are stored at `address`."""
    result_type = tuple_type.instance_type

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _build_cast(context, builder, arguments[0], result_type)

    return result_type(types.int64, tuple_type), generate


@intrinsic
def call_address(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the compiled function at `address` with a tuple of `arguments`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        unpacked = [builder.extract_value(values[1], k) for k in range(len(arguments))]
        function_type = ir.FunctionType(INT64, [value.type for value in unpacked])
        return builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.int64(types.int64, arguments), generate


@intrinsic
def get_column_pointers(typing_context: Any, base: Any, offsets: Any, tuple_type: Any) -> Any:
    """Return the pointer `base + offsets[k]` for each field k of `tuple_type`."""
    result_type = types.UniTuple(FLOATS, len(tuple_type.instance_type))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = [
            builder.gep(arguments[0], [builder.load(builder.gep(arguments[1], [INT64(k)]))])
            for k in range(len(result_type))
        ]
        return build_tuple(context, builder, result_type, pointers)

    return result_type(base, offsets, tuple_type), generate


@intrinsic
def load_row(typing_context: Any, pointers: Any, index: Any) -> Any:
    """Return the element at `index` of each of a tuple of `pointers`."""
    result_type = types.UniTuple(types.float64, len(pointers))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        elements = [
            builder.load(builder.gep(builder.extract_value(arguments[0], k), [arguments[1]]))
            for k in range(len(result_type))
        ]
        return build_tuple(context, builder, result_type, elements)

    return result_type(pointers, types.int64), generate
