"""A denser encoding of strips, whose bytecode and constants are too large to stay in the CPU cache.

It changes no result, and only reduces the time spent waiting for memory:

- a RESET to one value becomes a CLEAR or a CALL that fills its registers, and reads nothing;
- a long list of registers is packed in 32 bits each, and its instruction becomes a CALL;
- CALLs that prefetch the next strip's constants and bytecode are spread over each strip.
"""

import functools

import numpy as np

from jagslite.codegen.interpreter import CALL, CLEAR, DOT, END, GATHER, RESET, SCATTER, SCATTERED
from jagslite.ir.refs import multiply_absorbing_zero
from jagslite.jit.compilation import compile_address, jit_helper, native_function
from jagslite.jit.pointers import (
    FLOATS,
    INTS,
    Floats,
    Ints,
    cast_bits_to_float,
    cast_float_to_bits,
    cast_to_floats,
    offset_pointer,
    prefetch_element,
    view_as_int32s,
)

_MIN_PACKED_LENGTH = 24  # of an instruction, so that its packed form is shorter
_PREFETCH, _FILL = -1, -2  # further opcodes of `_execute_packed`
_FILL_LENGTH = 7  # of that instruction, which replaces one of length 3
_PREFETCH_COUNT = 16  # in a strip; fewer and longer ones would stall the processor
_PREFETCH_LENGTH = 8  # of that instruction
_LINE_LENGTH = 8  # 64-bit elements in a cache line


def encode_routine(routine: Ints, next_constants: range | None = None) -> Ints:
    """Return `routine` in that encoding. It prefetches only if given `next_constants`."""
    prefetch_count = 0 if next_constants is None else _PREFETCH_COUNT
    encoded = np.empty(3 * len(routine) + _PREFETCH_LENGTH * prefetch_count, np.int64)
    constants = (next_constants.start, len(next_constants)) if next_constants else (0, 0)
    return encoded[: _encode(routine, encoded, _get_packed_address(), prefetch_count, *constants)]


def _execute_packed(arguments: Ints, registers: Floats, context: Ints) -> int:
    """Run a packed instruction, whose `arguments` are its opcode, its count, and the rest."""
    opcode, n = arguments[0], arguments[1]
    indices = view_as_int32s(offset_pointer(arguments, 2))
    if opcode == SCATTERED:
        for i in range(n):
            first, second = registers[indices[3 * i + 1]], registers[indices[3 * i + 2]]
            product = first * second
            if product != product:
                product = multiply_absorbing_zero(first, second)
            registers[indices[3 * i]] += product
    elif opcode == _FILL:
        o, value = offset_pointer(registers, arguments[2]), cast_bits_to_float(arguments[3])
        for i in range(n):
            o[i] = value
    elif opcode == _PREFETCH:  # n lines of registers, and then lines of bytecode
        for i in range(n):
            prefetch_element(registers, arguments[2] + _LINE_LENGTH * i)
        for i in range(arguments[3]):
            prefetch_element(arguments, arguments[4] + _LINE_LENGTH * i)
    else:
        o = offset_pointer(registers, indices[0])
        if opcode == GATHER:
            for i in range(n):
                o[i] += registers[indices[i + 1]]
        else:
            for i in range(n):
                registers[indices[i + 1]] += o[i]
    return 0


@functools.cache
def _get_packed_address() -> int:
    return compile_address(_execute_packed, "execute_packed", (INTS, FLOATS, INTS))


@jit_helper
def _get_length(instruction: Ints) -> int:
    opcode, n = instruction[0], int(instruction[1])
    if opcode == SCATTERED:
        return 2 + 3 * n
    return 5 if opcode <= DOT else 3 if opcode <= CLEAR else 3 + n


@jit_helper
def _count_elements(instruction: Ints) -> int:
    """Return the number of elements that `instruction` computes, as a measure of its time."""
    return int(instruction[3] if instruction[0] == CALL else instruction[1])


@jit_helper
def _encode_instruction(instruction: Ints, resets: Floats, result: Ints, address: int) -> int:
    """Write `instruction` to `result`, and return the length written."""
    opcode, n, length = instruction[0], instruction[1], _get_length(instruction)
    if length >= _MIN_PACKED_LENGTH and (opcode == SCATTERED or GATHER <= opcode <= SCATTER):
        packed_length = 5 + (length - 1) // 2
        _write_call(result, packed_length, address, opcode, n)
        indices = view_as_int32s(offset_pointer(result, 5))
        for k in range(length - 2):
            indices[k] = instruction[k + 2]
        return packed_length
    for k in range(length):
        result[k] = instruction[k]
    if opcode == RESET and n:
        values, is_uniform = offset_pointer(resets, instruction[2]), True
        for k in range(n):
            is_uniform &= values[k] == values[0]
        if is_uniform and values[0] == 0.0:
            result[0] = CLEAR
        elif is_uniform and n >= _MIN_PACKED_LENGTH:
            _write_call(result, _FILL_LENGTH, address, _FILL, n)
            result[5], result[6] = instruction[2], cast_float_to_bits(values[0])
            return _FILL_LENGTH
    return length


@jit_helper(forceinline=True)
def _write_call(result: Ints, length: int, address: int, opcode: int, count: int) -> None:
    """Write the first five elements of a packed instruction, and zero its last."""
    result[0], result[1], result[2], result[3], result[4] = CALL, length - 3, address, opcode, count
    result[length - 1] = 0


@native_function
def _encode(
    routine: Ints,
    encoded: Ints,
    address: int,
    prefetch_count: int,
    first_constant: int,
    constant_count: int,
) -> int:
    """Write `routine` to `encoded`, and return its length. The next strip's is taken as equal."""
    instruction, element_count = offset_pointer(routine, 1), 0
    length, resets = 3 + _PREFETCH_LENGTH * prefetch_count, cast_to_floats(routine[0])
    while instruction[0] != END:
        element_count += _count_elements(instruction)
        length += _encode_instruction(instruction, resets, encoded, address)  # only measures it
        instruction = offset_pointer(instruction, _get_length(instruction))
    chunk_length = _LINE_LENGTH * max(prefetch_count, 1)
    constant_lines, code_lines = 1 + constant_count // chunk_length, 1 + length // chunk_length
    instruction, encoded[0] = offset_pointer(routine, 1), routine[0]
    position, chunk, finished_count = 1, 0, 0
    while True:
        while chunk < prefetch_count and chunk * element_count <= prefetch_count * finished_count:
            call, offset = offset_pointer(encoded, position), _LINE_LENGTH * chunk
            _write_call(call, _PREFETCH_LENGTH, address, _PREFETCH, constant_lines)
            call[5] = first_constant + offset * constant_lines
            call[6], call[7] = code_lines, length - position + offset * code_lines
            position, chunk = position + _PREFETCH_LENGTH, chunk + 1
        if instruction[0] == END:
            encoded[position], encoded[position + 1] = END, 0
            return length
        result = offset_pointer(encoded, position)
        position += _encode_instruction(instruction, resets, result, address)
        finished_count += _count_elements(instruction)
        instruction = offset_pointer(instruction, _get_length(instruction))
