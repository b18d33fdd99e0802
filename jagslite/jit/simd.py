"""Vectors of `LANE_COUNT` floats as values in jitted code, for loops that LLVM cannot vectorise.

Arrays must be C-contiguous float64, or raw pointers. Offsets count elements, and are not checked.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types

from jagslite.jit.pointers import intrinsic

LANE_COUNT = 4
BATCH_LANE_COUNT = 2 * LANE_COUNT  # points at which a program can run at once
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)


class _VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of a vector."""


class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: Any) -> None:
        super().__init__(manager, vector_type, _LLVM_VECTOR)


extending.register_model(_VectorType)(_VectorModel)
_VECTOR: Any = _VectorType(f"float64x{LANE_COUNT}")


def _build_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    is_pointer = isinstance(array_type, types.CPointer)
    data = array if is_pointer else context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), _LLVM_VECTOR.as_pointer())


def build_broadcast(builder: Any, vector_type: Any, value: Any) -> Any:
    """Emit an LLVM vector of `vector_type` that has `value` in every lane."""
    vector = vector_type(ir.Undefined)
    for lane in range(vector_type.count):
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


def build_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """Emit a·b + c for LLVM vectors of any length, fused if the processor can."""
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])


@intrinsic
def load_vector(typing_context: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_build_pointer(context, builder, array, *arguments), align=8)

    return _VECTOR(array, types.int64), generate


@intrinsic
def store_vector(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _build_pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], pointer, align=8)
        return context.get_dummy_value()

    return types.none(array, types.int64, _VECTOR), generate


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return build_broadcast(builder, _LLVM_VECTOR, arguments[0])

    return _VECTOR(types.float64), generate


@intrinsic
def add_vectors(typing_context: Any, a: Any, b: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda _, builder, __, values: builder.fadd(*values)


@intrinsic
def multiply_vectors(typing_context: Any, a: Any, b: Any) -> Any:
    return _VECTOR(_VECTOR, _VECTOR), lambda _, builder, __, values: builder.fmul(*values)


@intrinsic
def compute_reciprocal_root(typing_context: Any, a: Any) -> Any:
    """Return 1/√a."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_LLVM_VECTOR, [_LLVM_VECTOR])
        sqrt = builder.module.declare_intrinsic(f"llvm.sqrt.v{LANE_COUNT}f64", (), function_type)
        return builder.fdiv(_LLVM_VECTOR([1.0] * LANE_COUNT), builder.call(sqrt, arguments))

    return _VECTOR(_VECTOR), generate


@intrinsic
def multiply_absorbing_zero(typing_context: Any, a: Any, b: Any) -> Any:
    """Return a·b, where 0 times anything is 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = _LLVM_VECTOR(None)
        is_zero = builder.or_(*(builder.fcmp_ordered("==", each, zero) for each in arguments))
        return builder.select(is_zero, zero, builder.fmul(*arguments))

    return _VECTOR(_VECTOR, _VECTOR), generate


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a·b + c, fused if the processor can."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return build_multiply_add(builder, *arguments)

    return _VECTOR(_VECTOR, _VECTOR, _VECTOR), generate
