"""Instruction selection: schedule nodes in groups, then write forward and reverse code for each.

Adding 0 to an int32 argument promotes it to int64, so that Numba compiles the callee only once.
"""

from typing import NamedTuple

from jagslite.codegen import emit, interpreter
from jagslite.codegen.emit import BODY, PROLOGUE, REVERSE, CodeBuffer
from jagslite.ir import operation as op
from jagslite.ir.node_table import NodeTable, get_trait
from jagslite.ir.refs import ONE, ZERO, decode_constant, is_node
from jagslite.jit.compilation import NativeFunction, jit_helper, native_function
from jagslite.jit.pointers import Ints, Mask, offset_pointer


@native_function
def compute_schedule_keys(
    table: NodeTable,
    nodes: Ints,
    count: int,
    stage: Ints,
    phase: Ints,
    last_phase: Ints,
    batch_count: int,
    keys: Ints,
) -> int:
    """Compute `keys` that sort the nodes of a stage into groups that each run as one instruction.

    Batches run in order of creation. A node that uses a later batch, as in a recurrence, moves to a
    later phase. Nodes then move to the `last_phase` of their batch if their users allow it.
    """
    for i in range(count):
        node = nodes[i]
        for k in range(table.start[node], table.start[node + 1]):
            operand = table.operands[k]
            if is_node(operand) and stage[operand] == stage[node]:
                needs_later_phase = table.batch[operand] >= table.batch[node]
                phase[node] = max(phase[node], phase[operand] + needs_later_phase)
        batch = 2 * table.batch[node] + (stage[node] > 0)
        last_phase[batch] = max(last_phase[batch], phase[node])
    for i in range(count):
        phase[nodes[i]] = last_phase[2 * table.batch[nodes[i]] + (stage[nodes[i]] > 0)]
    for i in range(count - 1, -1, -1):
        node = nodes[i]
        for k in range(table.start[node], table.start[node + 1]):
            operand = table.operands[k]
            if is_node(operand) and stage[operand] == stage[node]:
                needs_later_phase = table.batch[operand] >= table.batch[node]
                phase[operand] = min(phase[operand], phase[node] - needs_later_phase)
        keys[i] = phase[node] * batch_count + table.batch[node]
    return 0


class InstructionSchedule(NamedTuple):
    nodes: Ints  # in execution order
    group_ends: Ints  # the end index of each group in `nodes`
    active: Mask  # nodes that depend on the inputs
    state_indices: Ints  # the state index of each variable that is loaded
    is_taped: bool  # an output is differentiated
    requires_gradient: Mask  # nodes on a path from the inputs to that output
    partials: Ints  # partial derivatives, parallel to `NodeTable.operands`
    use_counts: Ints  # zeros, one per node
    spans: Ints  # two per node: the range of the sums in a group that use it
    scratch: Ints  # one per node
    tape_ends: Ints  # the tape's length after each group


@jit_helper
def _write_columns(
    table: NodeTable,
    buffer: CodeBuffer,
    schedule: InstructionSchedule,
    group: Ints,
    count: int,
    section: int,
    is_taped: bool,
) -> None:
    """Write operands that many sums use with constant weights as columns of a dense matrix.

    A column spans the sums from its operand's first use to its last. The `use_counts` entry of each
    such operand is negative: the register that its column would be filled at for the first sum.
    """
    min_use_count, total_length, column_count = max(8, count // 5), 0, 0
    for is_filling in range(2):
        # One block, so that memory is read in order.
        column = buffer.counters[emit.BOTTOM] - total_length
        for i in range(count):
            for k in range(table.start[group[i]], table.start[group[i] + 1], 2):
                weight, operand = table.operands[k], table.operands[k + 1]
                if is_node(weight) or not is_node(operand):
                    continue
                use_count, span = (
                    schedule.use_counts[operand],
                    offset_pointer(schedule.spans, 2 * operand),
                )
                if not is_filling:
                    span[0] = span[0] if use_count else i
                    if use_count + 1 >= min_use_count:
                        total_length += i + 1 - (span[1] if use_count >= min_use_count else span[0])
                    schedule.use_counts[operand], span[1] = use_count + 1, i + 1
                    continue
                if use_count >= min_use_count:
                    buffer.right[column_count], column_count = operand, column_count + 1
                    schedule.use_counts[operand], column = column - i, column + span[1] - i
                if schedule.use_counts[operand] < 0:
                    emit.add_initial_value(
                        buffer, schedule.use_counts[operand] + i, decode_constant(weight)
                    )
    for k in range(column_count - 1, -1, -1):  # from the highest registers down
        start, end = schedule.spans[2 * buffer.right[k]], schedule.spans[2 * buffer.right[k] + 1]
        column = schedule.use_counts[buffer.right[k]] + start
        buffer.left[k] = emit.intern_constants(buffer, column, end - start)
    for k in range(column_count):
        start, end = schedule.spans[2 * buffer.right[k]], schedule.spans[2 * buffer.right[k] + 1]
        o, a, b = buffer.register[group[start]], buffer.left[k], buffer.register[buffer.right[k]]
        emit.write_product(buffer, section, interpreter.SCALE, end - start, o, a, b, is_taped)


@jit_helper
def _write_sums(
    table: NodeTable,
    buffer: CodeBuffer,
    schedule: InstructionSchedule,
    group: Ints,
    count: int,
    section: int,
    is_taped: bool,
) -> None:
    first = emit.allocate_accumulators(buffer, section, count)
    for i in range(count):
        buffer.register[group[i]] = first + i
        schedule.scratch[i] = table.start[group[i]]  # the next pair of each sum
    _write_columns(table, buffer, schedule, group, count, section, is_taped)
    # Each iteration takes one product from every short sum, and all products from a long one.
    pending_count = 1
    while pending_count:
        pending_count = 0
        for i in range(count):
            k, end = schedule.scratch[i], table.start[group[i] + 1]
            is_long_sum = end - k > 2 * min(count, 48)
            while k < end:
                a, b = table.operands[k], table.operands[k + 1]
                k += 2
                if not is_node(b):
                    emit.add_initial_value(buffer, first + i, decode_constant(a))
                elif is_node(a) or schedule.use_counts[b] >= 0:
                    buffer.destination[pending_count], buffer.left[pending_count] = first + i, a
                    buffer.right[pending_count] = buffer.register[b]
                    pending_count += 1
                    if not is_long_sum:
                        break
            schedule.scratch[i] = k
        emit.flush_products(buffer, section, pending_count, is_taped)
    for i in range(count):
        for k in range(table.start[group[i]] + 1, table.start[group[i] + 1], 2):
            if is_node(table.operands[k]):
                schedule.use_counts[table.operands[k]] = 0


@jit_helper
def _gather_operands(
    buffer: CodeBuffer, refs: Ints, count: int, section: int, can_alias: bool
) -> int:
    """Return the first of `count` consecutive registers that hold `refs`.

    Unless `can_alias`, they are always a copy, which is recorded on the tape.
    """
    is_contiguous, is_constant, is_passive = can_alias and count > 0, True, True
    for i in range(count):
        if is_node(refs[i]):
            is_constant = False
            is_passive &= buffer.register[refs[i]] < 0
            is_contiguous = (
                is_contiguous and buffer.register[refs[i]] == buffer.register[refs[0]] + i
            )
        else:
            is_contiguous = False
    if is_contiguous:
        return int(buffer.register[refs[0]])
    section = PROLOGUE if is_passive else section
    first = (
        emit.allocate_registers(buffer, section, count)
        if is_constant
        else emit.allocate_accumulators(buffer, section, count)
    )
    pending_count = 0
    for i in range(count):
        if is_node(refs[i]):
            buffer.destination[pending_count], buffer.left[pending_count] = first + i, ONE
            buffer.right[pending_count] = buffer.register[refs[i]]
            pending_count += 1
        else:
            emit.add_initial_value(buffer, first + i, decode_constant(refs[i]))
    emit.flush_products(buffer, section, pending_count, section == BODY and not can_alias)
    return first


@jit_helper
def _write_scalar_call(
    table: NodeTable,
    buffer: CodeBuffer,
    schedule: InstructionSchedule,
    group: Ints,
    count: int,
    section: int,
) -> None:
    arity = table.start[group[0] + 1] - table.start[group[0]]
    operand_registers = offset_pointer(schedule.scratch, count)
    for k in range(arity):
        for i in range(count):
            schedule.scratch[i] = table.operands[table.start[group[i]] + k]
        operand_registers[k] = _gather_operands(buffer, schedule.scratch, count, section, True)
    first = emit.allocate_registers(buffer, section, count)
    for i in range(count):
        buffer.register[group[i]] = first + i
    emit.begin_instruction(buffer, section, interpreter.CALL, 2 + arity)
    for value in (get_trait(table, table.code[group[0]] + 0, op.ADDRESS), count, first):
        emit.write_value(buffer, section, value)
    for k in range(arity):
        emit.write_value(buffer, section, operand_registers[k])


@jit_helper
def _begin_array_call(
    table: NodeTable, buffer: CodeBuffer, group: Ints, count: int, section: int
) -> int:
    """Write the head of an ARRAY_CALL, and return the length of its (register, width) pairs."""
    length = 2 * count * (table.start[group[0] + 1] - table.start[group[0]] + 1)
    address = get_trait(
        table, table.code[group[0]] + 0, op.REVERSE_ADDRESS if section == REVERSE else op.ADDRESS
    )
    emit.begin_instruction(buffer, section, interpreter.ARRAY_CALL, 2 + length)
    for value in (address, count, buffer.counters[emit.ADJOINT_OFFSET]):
        emit.write_value(buffer, section, value)
    return int(length)


@jit_helper
def _write_array_call(
    table: NodeTable, buffer: CodeBuffer, group: Ints, count: int, section: int
) -> None:
    """Write a forward call. Its tape entry holds the position of its (register, width) pairs."""
    arity = table.start[group[0] + 1] - table.start[group[0]]
    _begin_array_call(table, buffer, group, count, section)
    emit.write_value(buffer, emit.TAPE, buffer.counters[emit.LENGTH + section])
    for i in range(count):
        node = group[i]
        buffer.register[node] = emit.allocate_registers(buffer, section, table.width[node] + 0)
        for k in range(-1, arity):
            ref = table.operands[table.start[node] + k] if k >= 0 else node
            emit.write_value(
                buffer,
                section,
                buffer.register[ref] if is_node(ref) else emit.allocate_constant(buffer, ref),
            )
            emit.write_value(buffer, section, max(table.width[ref], 1) if is_node(ref) else 1)


@jit_helper
def _write_group(
    table: NodeTable, buffer: CodeBuffer, schedule: InstructionSchedule, group: Ints, count: int
) -> None:
    code = table.code[group[0]] + 0
    section = BODY if schedule.active[group[0]] else PROLOGUE
    if code == op.VARIABLE:
        first = emit.allocate_registers(buffer, section, count)
        emit.begin_instruction(buffer, section, interpreter.LOAD, count)
        emit.write_value(buffer, section, first)
        for i in range(count):
            buffer.register[group[i]] = first + i
            emit.write_value(buffer, section, schedule.state_indices[i])
    elif code == op.SUM:
        _write_sums(
            table,
            buffer,
            schedule,
            group,
            count,
            section,
            section == BODY and schedule.is_taped != 0,
        )
    elif code <= op.ELEMENT:
        for i in range(count):
            operands = offset_pointer(table.operands, table.start[group[i]])
            if code == op.LIST:
                first = _gather_operands(
                    buffer,
                    operands,
                    table.width[group[i]] + 0,
                    section,
                    not schedule.requires_gradient[group[i]],
                )
            else:
                first = buffer.register[operands[0]] + int(decode_constant(operands[1]))
            buffer.register[group[i]] = first
    elif get_trait(table, code, op.FLAGS) & op.ARRAY:
        _write_array_call(table, buffer, group, count, section)
    else:
        _write_scalar_call(table, buffer, schedule, group, count, section)


@jit_helper
def _write_reverse_products(buffer: CodeBuffer, begin: int, end: int) -> None:
    """For each taped o += a·b, write ā += ō·b and b̄ += ō·a, where a or b depends on the inputs."""
    adjoint_offset = buffer.counters[emit.ADJOINT_OFFSET]
    for position in range(begin, min(end, buffer.section_capacity - 5), 5):
        entry = offset_pointer(buffer.bytecode, emit.TAPE * buffer.section_capacity + position)
        opcode, count, o = entry[0], entry[1], entry[2] + adjoint_offset
        if opcode == interpreter.GATHER:
            emit.write_scatter(buffer, count, o, entry[3])
            continue
        for side in range(2):
            target, other = entry[3 + side], entry[4 - side]
            reverse_opcode, a, b = opcode, o, other
            if opcode == interpreter.DOT:
                reverse_opcode, a, b = interpreter.SCALE, other, o
            elif opcode == interpreter.SCALE and side:
                reverse_opcode = interpreter.DOT
            if target >= 0:
                emit.write_product(
                    buffer, REVERSE, reverse_opcode, count, target + adjoint_offset, a, b, False
                )


@jit_helper
def _write_reverse_call(
    table: NodeTable,
    buffer: CodeBuffer,
    schedule: InstructionSchedule,
    group: Ints,
    count: int,
    tape_position: int,
) -> None:
    code, adjoint_offset = table.code[group[0]] + 0, buffer.counters[emit.ADJOINT_OFFSET]
    if get_trait(table, code, op.FLAGS) & op.ARRAY:
        if get_trait(table, code, op.REVERSE_ADDRESS):
            # Only the registers of the forward pass have adjoints, so its constants are reused.
            length = _begin_array_call(table, buffer, group, count, REVERSE)
            emit.copy_arguments(buffer, tape_position, length)
        return
    for k in range(table.start[group[0] + 1] - table.start[group[0]]):
        pending_count = 0
        for i in range(count):
            position = table.start[group[i]] + k
            operand = table.operands[position]
            if (
                schedule.requires_gradient[group[i]]
                and is_node(operand)
                and schedule.active[operand]
                and schedule.partials[position] != ZERO
            ):
                buffer.destination[pending_count] = buffer.register[operand] + adjoint_offset
                buffer.left[pending_count] = schedule.partials[position]
                buffer.right[pending_count] = buffer.register[group[i]] + adjoint_offset
                pending_count += 1
        emit.flush_products(buffer, REVERSE, pending_count, False)


GroupWriter = NativeFunction[[NodeTable, CodeBuffer, InstructionSchedule, int, int]]


@native_function
def write_forward(
    table: NodeTable, buffer: CodeBuffer, schedule: InstructionSchedule, start: int, end: int
) -> int:
    """Write the forward instructions of groups `start` to `end - 1`."""
    for group_index in range(start, end):
        _write_group(
            table,
            buffer,
            schedule,
            offset_pointer(schedule.nodes, schedule.group_ends[group_index]),
            schedule.group_ends[group_index + 1] - schedule.group_ends[group_index],
        )
        schedule.tape_ends[group_index + 1] = buffer.counters[emit.LENGTH + emit.TAPE]
    return 0


@native_function
def write_reverse(
    table: NodeTable, buffer: CodeBuffer, schedule: InstructionSchedule, start: int, end: int
) -> int:
    """Write the adjoint instructions of groups `end - 1` down to `start`."""
    for group_index in range(end - 1, start - 1, -1):
        group = offset_pointer(schedule.nodes, schedule.group_ends[group_index])
        count = schedule.group_ends[group_index + 1] - schedule.group_ends[group_index]
        requires_gradient = False
        for i in range(count):
            requires_gradient |= schedule.requires_gradient[group[i]] != 0
        tape_start = schedule.tape_ends[group_index]
        if requires_gradient and table.code[group[0]] <= op.ELEMENT:
            _write_reverse_products(buffer, tape_start, schedule.tape_ends[group_index + 1])
        elif requires_gradient:
            _write_reverse_call(table, buffer, schedule, group, count, tape_start)
    return 0
