"""Blocks of `BLOCK_SIZE` consecutive floats, as SIMD vectors.

LLVM does not vectorise a loop this short, nor keep its accumulators in registers.
"""

from typing import Any

from llvmlite import ir
from numba import types

from jagslite.jit.pointers import FLOATS, intrinsic
from jagslite.jit.simd import build_broadcast, build_multiply_add

BLOCK_SIZE = 16
_BLOCK = ir.VectorType(ir.DoubleType(), BLOCK_SIZE)


@intrinsic
def allocate_block(typing_context: Any) -> Any:
    """Return a pointer to a block of zeros, which is valid until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            block = builder.alloca(_BLOCK)
        builder.store(_BLOCK(None), block)
        return builder.bitcast(block, context.get_value_type(FLOATS))

    return FLOATS(), generate


@intrinsic
def add_scaled_block(typing_context: Any, y: Any, factor: Any, x: Any) -> Any:
    """y ← y + factor·x, for the blocks at the pointers `y` and `x`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        y, x = (builder.bitcast(pointer, _BLOCK.as_pointer()) for pointer in arguments[::2])
        factors = build_broadcast(builder, _BLOCK, arguments[1])
        total = build_multiply_add(builder, factors, *(builder.load(p, align=8) for p in (x, y)))
        builder.store(total, y, align=8)
        return context.get_dummy_value()

    return types.none(FLOATS, types.float64, FLOATS), generate
