"""A loop that LLVM vectorises with several vectors in flight.

A polynomial approximation is one long chain of dependent instructions. LLVM interleaves only short
loop bodies by itself, which leaves most of the processor's arithmetic units idle in such a loop.
"""

from typing import Any

from llvmlite import ir
from numba import types

from jagslite.jit.pointers import INT64, intrinsic
from jagslite.jit.simd import LANE_COUNT

_VECTOR_COUNT = 4
BLOCK_LENGTH = _VECTOR_COUNT * LANE_COUNT


def _build_loop_metadata(module: Any) -> Any:
    hints = {"vectorize.width": LANE_COUNT, "interleave.count": _VECTOR_COUNT}
    nodes = [module.add_metadata([f"llvm.loop.{k}", ir.IntType(32)(v)]) for k, v in hints.items()]
    loop = module.add_metadata([module.get_unique_name("loop"), *nodes])
    loop.operands = (loop, *nodes)  # LLVM identifies a loop by a node that refers to itself
    return loop


@intrinsic
def map_blocks(typing_context: Any, function: Any, result: Any, operands: Any, count: Any) -> Any:
    """Set `result[i]` to `function` of element i of each of `operands`, in `count` > 0 blocks."""
    call = typing_context.resolve_function_type(function, (types.float64,) * len(operands), {})

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, results, pointers, block_count = arguments
        end, entry = builder.mul(block_count, INT64(BLOCK_LENGTH)), builder.block
        body, done = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(INT64)
        columns = [builder.extract_value(pointers, k) for k in range(len(operands))]
        row = [builder.load(builder.gep(column, [index])) for column in columns]
        value = context.get_function(function, call)(builder, row)
        builder.store(value, builder.gep(results, [index]))
        following = builder.add(index, INT64(1))
        index.add_incoming(INT64(0), entry)
        index.add_incoming(following, builder.block)
        latch = builder.cbranch(builder.icmp_signed("!=", following, end), body, done)
        latch.set_metadata("llvm.loop", _build_loop_metadata(builder.module))
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.none(function, result, operands, types.int64), generate
