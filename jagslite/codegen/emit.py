"""Bytecode emission and register allocation.

Registers that depend on the program's inputs count up from 0. Constants, and values that the
prologue computes once, count down. A write past the end of a buffer goes to its last element while
the counters keep increasing, so that the caller can retry with enough capacity.
"""

from typing import NamedTuple

from jagslite.codegen import interpreter
from jagslite.ir.refs import ONE, decode_constant, is_node
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, cast_float_to_bits, offset_pointer

# The sections of the bytecode. The tape lists the body's products for reverse-mode differentiation.
PROLOGUE, BODY, REVERSE, TAPE, SECTION_COUNT = range(5)
# Indices into `counters`. The first three have one entry for each section: its length, and the
# positions of the SCATTERED and RESET instructions that can still be extended. TOP and BOTTOM
# delimit the allocated registers.
LENGTH = 0
OPEN_SCATTER = 4
OPEN_RESET = 8
TOP = 12
BOTTOM = 13
ADJOINT_OFFSET = 14
# The rest is a hash table of vectors of constants: the first register and the length of each.
_POOL, _POOL_BITS = 15, 7
COUNTER_COUNT = _POOL + (2 << _POOL_BITS)
_MIN_POOLED_LENGTH = 32
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
UNIT_REGISTER = -1  # the register that holds 1
_MIN_RUN_LENGTH = 6
# Thousands of short runs of varying length cause branch mispredictions.
_LARGE_BATCH_SIZE = 200
_MIN_RUN_LENGTH_IN_LARGE_BATCH = 12
_MIN_GATHER_LENGTH = 24
_MAX_RESET_GAP, _MAX_MERGED_RESET_LENGTH = 32, 256


class CodeBuffer(NamedTuple):
    counters: Ints
    section_capacity: int
    bytecode: Ints
    register_capacity: int  # registers on each side of 0
    initial_values: Floats  # register r starts as initial_values[register_capacity + r]
    register: Ints  # of each node
    destination: Ints  # pending products: r[destination] += left · r[right]
    left: Ints
    right: Ints


@jit_helper(forceinline=True)
def _get_buffer_index(buffer: CodeBuffer, section: int, position: int) -> int:
    return section * buffer.section_capacity + min(position, buffer.section_capacity - 1)


@jit_helper
def write_value(buffer: CodeBuffer, section: int, value: int) -> None:
    buffer.bytecode[_get_buffer_index(buffer, section, buffer.counters[LENGTH + section])] = value
    buffer.counters[LENGTH + section] += 1


@jit_helper
def begin_instruction(buffer: CodeBuffer, section: int, opcode: int, count: int) -> None:
    buffer.counters[OPEN_SCATTER + section] = 0
    write_value(buffer, section, opcode)
    write_value(buffer, section, count)


@jit_helper
def add_initial_value(buffer: CodeBuffer, register: int, amount: float) -> None:
    buffer.initial_values[
        max(0, min(buffer.register_capacity + register, 2 * buffer.register_capacity - 1))
    ] += amount


@jit_helper
def allocate_registers(buffer: CodeBuffer, section: int, count: int) -> int:
    if section == BODY:
        buffer.counters[TOP] += count
        return int(buffer.counters[TOP] - count)
    buffer.counters[BOTTOM] -= count
    return int(buffer.counters[BOTTOM])


@jit_helper
def allocate_accumulators(buffer: CodeBuffer, section: int, count: int) -> int:
    """Allocate registers that are reset on each run, extending the last RESET if that is cheap."""
    first = allocate_registers(buffer, section, count)
    last_reset = buffer.counters[OPEN_RESET + section]
    if last_reset:
        length = _get_buffer_index(buffer, section, last_reset)
        start = _get_buffer_index(buffer, section, last_reset + 1)
        low = min(first, buffer.bytecode[start])
        span = max(first + count, buffer.bytecode[start] + buffer.bytecode[length]) - low
        if span <= min(buffer.bytecode[length] + count + _MAX_RESET_GAP, _MAX_MERGED_RESET_LENGTH):
            buffer.bytecode[length], buffer.bytecode[start] = span, low
            return first
    begin_instruction(buffer, section, interpreter.RESET, count)
    buffer.counters[OPEN_RESET + section] = buffer.counters[LENGTH + section] - 1
    write_value(buffer, section, first)
    return first


@jit_helper
def write_product(
    buffer: CodeBuffer,
    section: int,
    opcode: int,
    count: int,
    o: int,
    a: int,
    b: int,
    is_taped: bool,
) -> None:
    if opcode != interpreter.SCATTERED:
        begin_instruction(buffer, section, opcode, count)
    elif buffer.counters[OPEN_SCATTER + section]:
        buffer.bytecode[
            _get_buffer_index(buffer, section, buffer.counters[OPEN_SCATTER + section])
        ] += 1
    else:
        begin_instruction(buffer, section, opcode, 1)
        buffer.counters[OPEN_SCATTER + section] = buffer.counters[LENGTH + section] - 1
    for value in (o, a, b):
        write_value(buffer, section, value)
    if is_taped:
        for value in (opcode, count, o, a, b):
            write_value(buffer, TAPE, value)


@jit_helper
def allocate_constant(buffer: CodeBuffer, ref: int) -> int:
    if ref == ONE:
        return UNIT_REGISTER
    register = allocate_registers(buffer, PROLOGUE, 1)
    add_initial_value(buffer, register, decode_constant(ref))
    return register


@jit_helper
def intern_constants(buffer: CodeBuffer, first: int, count: int) -> int:
    """Return registers that hold the `count` constants from `first`, which are not allocated.

    These are earlier registers if the pool has them, as for an intercept's column in each strip.
    Otherwise they are allocated, at or above `first`.
    """
    if first < -buffer.register_capacity:
        return allocate_registers(buffer, PROLOGUE, count)
    values = offset_pointer(buffer.initial_values, buffer.register_capacity)
    key, is_poolable = 0, count >= _MIN_POOLED_LENGTH
    for i in range(_MIN_POOLED_LENGTH * is_poolable):
        key = (key + (key >> 29) + cast_float_to_bits(values[first + i])) * _HASH_MULTIPLIER
    entry = offset_pointer(buffer.counters, _POOL + 2 * ((key >> 56) & ((1 << _POOL_BITS) - 1)))
    is_pooled = is_poolable and entry[1] >= count
    for i in range(count * is_pooled):
        is_pooled &= values[entry[0] + i] == values[first + i]
    register = int(entry[0]) if is_pooled else allocate_registers(buffer, PROLOGUE, count)
    for i in range(count - 1, -1, -1):
        value, values[first + i] = values[first + i], 0.0
        values[register + i] = value
    if is_poolable and not is_pooled:
        entry[0], entry[1] = register, count
    return register


@jit_helper
def _encode_strides(buffer: CodeBuffer, i: int) -> int:
    """Return the strides from pending product i to i + 1 as three decimal digits.

    The digits belong to `destination`, `left` and `right`. Constants are allocated consecutively,
    so their stride is always 1. A pattern that cannot be vectorised gives 0.
    """
    a, next_a = buffer.left[i], buffer.left[i + 1]
    if is_node(a) != is_node(next_a):
        return 0
    destination = buffer.destination[i + 1] - buffer.destination[i]
    right = buffer.right[i + 1] - buffer.right[i]
    left = buffer.register[next_a] - buffer.register[a] if is_node(a) else 1
    if (destination | left | right) & ~1 or 2 * destination + left + right < 2:
        return 0
    return int(100 * destination + 10 * left + right)


@jit_helper
def _find_gather_end(buffer: CodeBuffer, start: int, count: int) -> int:
    """Return the end of the pending products from `start` that add a register to the next sum.

    They end where a run begins that is long enough for a vector instruction.
    """
    run_start, run_strides = start, 0
    for i in range(start, count):
        if buffer.left[i] != ONE or buffer.destination[i] - buffer.destination[start] != i - start:
            return i
        strides = _encode_strides(buffer, i - 1) if i > start else 0
        if strides != run_strides:
            run_start, run_strides = i - 1, strides
        if run_strides and i + 1 - run_start >= _MIN_RUN_LENGTH_IN_LARGE_BATCH:
            return run_start
    return count


@jit_helper
def _write_gather(buffer: CodeBuffer, section: int, start: int, end: int, is_taped: bool) -> None:
    """Write a GATHER. Its tape entry holds the position of its registers in the body."""
    count, destination = end - start, buffer.destination[start]
    begin_instruction(buffer, section, interpreter.GATHER, count)
    write_value(buffer, section, destination)
    if is_taped:
        position = buffer.counters[LENGTH + section]
        for value in (interpreter.GATHER, count, destination, position, 0):
            write_value(buffer, TAPE, value)
    for i in range(start, end):
        write_value(buffer, section, buffer.right[i])


@jit_helper
def write_scatter(buffer: CodeBuffer, count: int, source: int, position: int) -> None:
    """Write the reverse of the GATHER whose registers are at `position` in the body."""
    begin_instruction(buffer, REVERSE, interpreter.SCATTER, count)
    write_value(buffer, REVERSE, source)
    for i in range(count):
        register = buffer.bytecode[_get_buffer_index(buffer, BODY, position + i)]
        write_value(buffer, REVERSE, register + buffer.counters[ADJOINT_OFFSET])


@jit_helper
def copy_arguments(buffer: CodeBuffer, tape_position: int, count: int) -> None:
    """Write to REVERSE `count` values of the body, from the position at `tape_position`."""
    position = max(buffer.bytecode[_get_buffer_index(buffer, TAPE, tape_position)], 0)
    for i in range(count):
        write_value(buffer, REVERSE, buffer.bytecode[_get_buffer_index(buffer, BODY, position + i)])


@jit_helper
def _write_shared_product(buffer: CodeBuffer, section: int, start: int, count: int) -> None:
    """Compute pending product `start` once, and add it to `count` consecutive sums.

    It cannot be taped, as the reverse pass needs the products of a group to be independent.
    """
    product = allocate_accumulators(buffer, section, 1)
    ones, first = allocate_registers(buffer, PROLOGUE, count), buffer.destination[start]
    for i in range(count):
        add_initial_value(buffer, ones + i, 1.0)
    a, b = buffer.register[buffer.left[start]], buffer.right[start]
    write_product(buffer, section, interpreter.SCATTERED, 1, product, a, b, False)
    write_product(buffer, section, interpreter.SCALE, count, first, ones, product, False)


@jit_helper
def flush_products(buffer: CodeBuffer, section: int, count: int, is_taped: bool) -> None:
    """Write `count` pending products, as vector instructions where their strides are constant."""
    i = 0
    while i < count:
        strides = _encode_strides(buffer, i) if i + 1 < count else 0
        end = i + 1
        while strides and end < count and _encode_strides(buffer, end - 1) == strides:
            end += 1
        is_short = end - i < _MIN_RUN_LENGTH_IN_LARGE_BATCH
        if strides == 100 and section != REVERSE and not (is_short or is_taped):
            _write_shared_product(buffer, section, i, end - i)
            i = end
            continue
        if strides == 100 or end - i < _MIN_RUN_LENGTH or (is_short and count >= _LARGE_BATCH_SIZE):
            gather_end = _find_gather_end(buffer, i, count) if count >= _LARGE_BATCH_SIZE else i
            if gather_end - i >= _MIN_GATHER_LENGTH:
                _write_gather(buffer, section, i, gather_end, is_taped)
                i = gather_end
                continue
            end, strides = i + 1, 0
        if is_node(buffer.left[i]):
            a = buffer.register[buffer.left[i]]
        else:
            is_same_constant = strides % 111 == 0
            for k in range(i, end):
                is_same_constant &= buffer.left[k] == buffer.left[i]
            if is_same_constant:
                a, strides = allocate_constant(buffer, buffer.left[i]), 101 if strides else 0
            else:
                a = buffer.counters[BOTTOM] - (end - i)
                for k in range(i, end):
                    add_initial_value(buffer, a + k - i, decode_constant(buffer.left[k]))
                a = intern_constants(buffer, a, end - i)
        b = buffer.right[i]
        opcode = (
            interpreter.MULTIPLY
            if strides == 111
            else interpreter.DOT
            if strides == 11
            else interpreter.SCALE
        )
        a, b = (b, a) if strides == 101 else (a, b)
        write_product(
            buffer,
            section,
            opcode if strides else interpreter.SCATTERED,
            end - i,
            buffer.destination[i],
            a,
            b,
            is_taped,
        )
        i = end
