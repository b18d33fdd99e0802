"""The bytecode interpreter.

Bytecode is an int64 array. All sums and products, forward and reverse, use one of six arithmetic
instructions; every other operation is a call to its compiled batch function.
"""

import functools

from jagslite.ir.refs import multiply_absorbing_zero
from jagslite.jit import simd
from jagslite.jit.compilation import compile_address, jit_helper
from jagslite.jit.pointers import (
    FLOATS,
    INTS,
    Floats,
    Ints,
    call_address,
    cast_to_floats,
    cast_to_ints,
    offset_pointer,
)
from jagslite.jit.random_streams import STATE

# An instruction is an opcode, a count n, and these arguments, where r is the register file:
SCATTERED = 0  # n triples (o, a, b):  r[o] += r[a] · r[b], in order
MULTIPLY = 1  # o, a, b:  r[o + i] += r[a + i] · r[b + i]
SCALE = 2  # o, a, b:  r[o + i] += r[a + i] · r[b]
DOT = 3  # o, a, b:  r[o] += Σ r[a + i] · r[b + i]
RESET = 4  # o:  r[o + i] = the constant part of that sum, stored at the address bytecode[0]
CLEAR = 5  # o:  r[o + i] = 0
LOAD = 6  # o, and n indices k:  r[o + i] = state[k]
STORE = 7  # o, and n indices k:  state[k] = r[o + i]
CALL = 8  # the address of a batch function, and its n arguments
ARRAY_CALL = 9  # the same for an array operation
END = 10
GATHER = 11  # o, and n registers a:  r[o + i] += r[a]
SCATTER = 12  # o, and n registers a:  r[a] += r[o + i], in order


# Most instructions are short. LLVM would unroll their loops, check their operands for overlap and
# leave up to 15 elements to scalar code, so these loops take one vector at a time explicitly.
@jit_helper(forceinline=True)
def _add_products(o: Floats, a: Floats, b: Floats, count: int) -> None:
    end = count & -simd.LANE_COUNT
    for i in range(0, end, simd.LANE_COUNT):
        product = simd.multiply_absorbing_zero(simd.load_vector(a, i), simd.load_vector(b, i))
        simd.store_vector(o, i, simd.add_vectors(simd.load_vector(o, i), product))
    for i in range(count & (simd.LANE_COUNT - 1)):
        o[end + i] += multiply_absorbing_zero(a[end + i], b[end + i])


@jit_helper(forceinline=True)
def _add_multiple(o: Floats, a: Floats, factor: float, count: int) -> None:
    end, factors = count & -simd.LANE_COUNT, simd.broadcast_scalar(factor)
    for i in range(0, end, simd.LANE_COUNT):
        product = simd.multiply_absorbing_zero(simd.load_vector(a, i), factors)
        simd.store_vector(o, i, simd.add_vectors(simd.load_vector(o, i), product))
    for i in range(count & (simd.LANE_COUNT - 1)):
        o[end + i] += multiply_absorbing_zero(a[end + i], factor)


@jit_helper(forceinline=True)
def _copy(o: Floats, a: Floats, count: int) -> None:
    for i in range(0, count - simd.LANE_COUNT, simd.LANE_COUNT):
        simd.store_vector(o, i, simd.load_vector(a, i))
    if count >= simd.LANE_COUNT:  # the last vector overlaps the one before it
        simd.store_vector(o, count - simd.LANE_COUNT, simd.load_vector(a, count - simd.LANE_COUNT))
    else:
        for i in range(count):
            o[i] = a[i]


@jit_helper(forceinline=True, fastmath={"reassoc"})
def _dot(a: Floats, b: Floats, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += multiply_absorbing_zero(a[i], b[i])
    return total


def _execute_bytecode(bytecode: Ints, registers: Floats, context: Ints) -> int:
    initial = cast_to_floats(bytecode[0])
    instruction = offset_pointer(bytecode, 1)
    while True:
        opcode, n = instruction[0], instruction[1]
        if opcode == SCATTERED:
            for i in range(n):
                first, second = registers[instruction[3 * i + 3]], registers[instruction[3 * i + 4]]
                product = first * second
                if product != product and (first == 0.0 or second == 0.0):
                    continue
                registers[instruction[3 * i + 2]] += product
            instruction = offset_pointer(instruction, 2 + 3 * n)
        elif CALL <= opcode <= ARRAY_CALL:
            call_address(instruction[2], (offset_pointer(instruction, 3), registers, context))
            instruction = offset_pointer(instruction, 3 + n)
        elif opcode <= DOT:
            o = offset_pointer(registers, instruction[2])
            a = offset_pointer(registers, instruction[3])
            b = offset_pointer(registers, instruction[4])
            if opcode == MULTIPLY:
                _add_products(o, a, b, n)
            elif opcode == SCALE:
                if b[0] != 0.0:
                    _add_multiple(o, a, b[0], n)
            else:
                o[0] += _dot(a, b, n)
            instruction = offset_pointer(instruction, 5)
        elif opcode <= CLEAR:
            o = offset_pointer(registers, instruction[2])
            a = offset_pointer(initial, instruction[2])
            if opcode == RESET:
                _copy(o, a, n)
            else:
                for i in range(n):
                    o[i] = 0.0
            instruction = offset_pointer(instruction, 3)
        elif opcode <= STORE:
            o, indices = offset_pointer(registers, instruction[2]), offset_pointer(instruction, 3)
            state = cast_to_floats(context[STATE])
            for i in range(n):
                if opcode == LOAD:
                    o[i] = state[indices[i]]
                else:
                    state[indices[i]] = o[i]
            instruction = offset_pointer(instruction, 3 + n)
        elif opcode == END:
            return 0
        else:
            o, indices = offset_pointer(registers, instruction[2]), offset_pointer(instruction, 3)
            if opcode == GATHER:
                for i in range(n):
                    o[i] += registers[indices[i]]
            else:
                for i in range(n):
                    registers[indices[i]] += o[i]
            instruction = offset_pointer(instruction, 3 + n)


@functools.cache
def get_interpreter_address() -> int:
    return compile_address(_execute_bytecode, "execute", (INTS, FLOATS, INTS))


@jit_helper(forceinline=True)
def run_routine(routine: Ints) -> None:
    """Run `routine`: the addresses of the interpreter, bytecode, registers and chain context."""
    call_address(
        routine[0], (cast_to_ints(routine[1]), cast_to_floats(routine[2]), cast_to_ints(routine[3]))
    )
