"""A second interpreter, which evaluates a program at `LANE_COUNT` points at once.

A short program spends its time on dispatch and on the latency of single operations. Here each
register is a vector of one value for each point (a SIMD lane), so the points share those costs. The
bytecode is the same: lane l of register r is element `LANE_COUNT * r + l`.
"""

import functools
from typing import NamedTuple

import numpy as np

from jagslite.codegen import interpreter
from jagslite.codegen.emit import UNIT_REGISTER
from jagslite.codegen.link import LinkedProgram
from jagslite.codegen.program import Program, Registers
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.node_table import MAX_SCALAR_OPERANDS
from jagslite.jit import simd
from jagslite.jit.compilation import compile_address, get_address, jit_helper
from jagslite.jit.pointers import (
    FLOATS,
    INTS,
    Floats,
    Ints,
    allocate_padded_array,
    call_address,
    cast_to_floats,
    cast_to_ints,
    offset_pointer,
)
from jagslite.jit.random_streams import ITERATION, LANE_STRIDE
from jagslite.numerics.vector_operations import multiply_cholesky_row

LANE_COUNT = simd.BATCH_LANE_COUNT
_BATCH_OVERHEAD = 60  # the dispatch and latency of one batch of operations, in operands
_MAX_LANE_COST = 0.85
_MAX_REGISTER_COUNT = 50_000  # the lanes then take 3 MB, and still fit a processor's last cache
# A recurrence spends most of its time on dispatch, so its lanes gain even from main memory (64 MB).
_MAX_RECURRENCE_LANE_COST, _MAX_RECURRENCE_REGISTER_COUNT = 0.25, 1_000_000
# A prologue gains from lanes if it is this short, and its calls are for few registers each.
_MAX_PROLOGUE_LENGTH, _MAX_REGISTERS_PER_CALL = 500, 40
# Indices into the workspace: the addresses of the chain's context and scalar registers, the number
# of registers below 0, the first register whose lanes may differ, whether the lanes below 0 are out
# of date, and the arguments of one scalar call.
_CONTEXT, _SCALARS, _CONSTANT_COUNT, _FIRST_VARYING, _IS_STALE, _ARGUMENTS = range(6)


class BatchEvaluator(NamedTuple):
    """Evaluates a body at `lane_count` points. Its arrays have the shape (register, lane)."""

    lane_count: int
    inputs: Floats
    outputs: Floats
    body: Ints  # a routine for `run_routine`
    workspace: Ints

    def invalidate_constants(self) -> None:
        """Make the next evaluation read the results of the scalar prologue again."""
        self.workspace[_IS_STALE] = True


def estimate_lane_cost(program: Program) -> float | None:
    """Return the cost of one lane relative to a scalar evaluation, or None if lanes gain little."""
    work = max(program.operand_count, program.linked.register_count, 1)
    overhead = _BATCH_OVERHEAD * program.batch_count
    cost = (work + overhead / LANE_COUNT) / (work + overhead)
    is_recurrence = cost <= _MAX_RECURRENCE_LANE_COST
    max_count = _MAX_RECURRENCE_REGISTER_COUNT if is_recurrence else _MAX_REGISTER_COUNT
    is_small = program.linked.register_count + len(program.linked.constants) <= max_count
    return cost if cost <= _MAX_LANE_COST and is_small and not program.has_strips else None


def build_batch_evaluator(registers: Registers, uses_simd: bool) -> BatchEvaluator:
    """Return an evaluator for the body of `registers`, whose prologue the caller must run.

    Without `uses_simd` it has one lane, which is `registers` itself. Otherwise the program must
    have no strips.
    """
    if not uses_simd:
        workspace = np.zeros(_ARGUMENTS, np.int64)
        return BatchEvaluator(1, registers.inputs, registers.outputs, registers.body, workspace)
    return _build_lanes(registers, registers.body, 0, 0, registers.program.input_count)


def build_prologue_evaluator(registers: Registers) -> tuple[BatchEvaluator, Ints]:
    """Return an evaluator for a program without inputs, and the state indices of its variables.

    The caller writes those variables to the evaluator's inputs. If lanes would gain little, the
    evaluator has one lane and no inputs, and reads the chain's state itself.
    """
    linked = registers.program.linked
    if not _prefers_lanes(linked):
        return build_batch_evaluator(registers, False)._replace(body=registers.prologue), NO_NODES
    opcode, count, first = linked.prologue[1:4].tolist()
    count *= opcode == interpreter.LOAD  # only the first instruction can be one
    evaluator = _build_lanes(registers, registers.prologue, -len(linked.constants), first, count)
    return evaluator, linked.prologue[4 : 4 + count]


def _prefers_lanes(linked: LinkedProgram) -> bool:
    """Return whether the prologue is mostly dispatch, and would round the same in lanes."""
    if max(len(linked.prologue), len(linked.constants)) > _MAX_PROLOGUE_LENGTH:
        return False
    bytecode, position, call_count = linked.prologue.tolist(), 1, 0
    while (opcode := bytecode[position]) != interpreter.END:
        if opcode == interpreter.DOT:  # whose scalar form adds in another order
            return False
        call_count += opcode == interpreter.CALL
        position += _measure_instruction(opcode, bytecode[position + 1])
    return _MAX_REGISTERS_PER_CALL * call_count > len(linked.constants)


def _build_lanes(
    registers: Registers, routine: Ints, first_varying: int, first_input: int, input_count: int
) -> BatchEvaluator:
    """Return an evaluator of `routine`. Its lanes are equal below register `first_varying`."""
    program, (_, bytecode, scalars, context) = registers.program, routine.tolist()
    origin = len(program.linked.constants)
    workspace = allocate_padded_array(_ARGUMENTS + 2 + MAX_SCALAR_OPERANDS, np.int64)
    # A prologue has no results to read, so its constants are broadcast here and never again.
    workspace[:_ARGUMENTS] = context, scalars, origin, first_varying, not first_varying
    length = LANE_COUNT * (origin + program.linked.register_count)
    memory = allocate_padded_array(length + LANE_COUNT)
    alignment = -get_address(memory) // 8 % LANE_COUNT  # so that no vector spans two cache lines
    lanes = memory[alignment:][:length].reshape(-1, LANE_COUNT)
    lanes[:-first_varying] = program.linked.constants[:-first_varying, None]
    address = get_address(lanes) + 8 * LANE_COUNT * origin
    return BatchEvaluator(
        LANE_COUNT,
        lanes[origin + first_input :][:input_count],
        lanes[origin + program.linked.first_output :][: program.output_count],
        np.array([_get_interpreter_address(), bytecode, address, get_address(workspace)]),
        workspace,
    )


@jit_helper(forceinline=True)
def _measure_instruction(opcode: int, count: int) -> int:
    """Return the number of words in an instruction."""
    if opcode == interpreter.SCATTERED:
        return 2 + 3 * count
    return 5 if opcode <= interpreter.DOT else 3 if opcode <= interpreter.CLEAR else 3 + count


@jit_helper(forceinline=True)
def _multiply_add(lanes: Floats, o: int, a: int, b: int) -> None:
    """r[o] += r[a] · r[b] in every lane."""
    for k in range(0, LANE_COUNT, simd.LANE_COUNT):
        product = simd.multiply_absorbing_zero(
            simd.load_vector(lanes, LANE_COUNT * a + k), simd.load_vector(lanes, LANE_COUNT * b + k)
        )
        total = simd.add_vectors(simd.load_vector(lanes, LANE_COUNT * o + k), product)
        simd.store_vector(lanes, LANE_COUNT * o + k, total)


@jit_helper(forceinline=True)
def _broadcast(lanes: Floats, register: int, value: float) -> None:
    for k in range(0, LANE_COUNT, simd.LANE_COUNT):
        simd.store_vector(lanes, LANE_COUNT * register + k, simd.broadcast_scalar(value))


@jit_helper(forceinline=True)
def _add_scaled(y: Floats, i: int, factor: float, x: Floats, j: int) -> None:
    """y[i] += factor · x[j] in every lane."""
    for k in range(0, LANE_COUNT, simd.LANE_COUNT):
        source, total = (
            simd.load_vector(x, LANE_COUNT * j + k),
            simd.load_vector(y, LANE_COUNT * i + k),
        )
        total = simd.multiply_add(simd.broadcast_scalar(factor), source, total)
        simd.store_vector(y, LANE_COUNT * i + k, total)


@jit_helper(forceinline=True)
def transform_lanes(
    center: Floats, cholesky_factor: Floats, z: Floats, result: Floats, size: int, lane_count: int
) -> None:
    """Write `center` + Lz to `result`. It and `z` are (row, lane), as in a `BatchEvaluator`."""
    for i in range(size):
        if lane_count == 1:
            result[i] = center[i] + multiply_cholesky_row(cholesky_factor, z, size, i)
        else:
            _broadcast(result, i, center[i])
    for j in range(size if lane_count > 1 else 0):
        for i in range(j, size):
            _add_scaled(result, i, cholesky_factor[i * size + j], z, j)


@jit_helper(forceinline=True)
def _call_array_operation(instruction: Ints, lanes: Floats, workspace: Ints) -> None:
    """Run an ARRAY_CALL in the scalar registers, for one lane after another."""
    scalars, context = cast_to_floats(workspace[_SCALARS]), cast_to_ints(workspace[_CONTEXT])
    spans, span_count = offset_pointer(instruction, 5), instruction[1] // 2 - 1
    spans_per_node = span_count // instruction[3]  # the result, then the operands
    iteration, stride, first = context[ITERATION], context[LANE_STRIDE], workspace[_FIRST_VARYING]
    context[LANE_STRIDE] = 0
    for lane in range(LANE_COUNT):
        context[ITERATION] = iteration + lane * stride
        for node in range(0, span_count, spans_per_node):
            for k in range(node + 1, node + spans_per_node):
                for r in range(max(spans[2 * k], first), spans[2 * k] + spans[2 * k + 1]):
                    scalars[r] = lanes[LANE_COUNT * r + lane]
        call_address(instruction[2], (offset_pointer(instruction, 3), scalars, context))
        for k in range(0, span_count, spans_per_node):
            for r in range(spans[2 * k], spans[2 * k] + spans[2 * k + 1]):
                lanes[LANE_COUNT * r + lane] = scalars[r]
    context[ITERATION], context[LANE_STRIDE] = iteration, stride


def _execute_in_lanes(bytecode: Ints, lanes: Floats, workspace: Ints) -> int:
    if workspace[_IS_STALE]:
        scalars, workspace[_IS_STALE] = cast_to_floats(workspace[_SCALARS]), False
        for r in range(-workspace[_CONSTANT_COUNT], 0):
            _broadcast(lanes, r, scalars[r])
    initial, instruction = cast_to_floats(bytecode[0]), offset_pointer(bytecode, 1)
    while instruction[0] != interpreter.END:
        opcode, n, o = instruction[0], instruction[1], instruction[2]
        length = _measure_instruction(opcode, n)
        if opcode == interpreter.SCATTERED:
            for k in range(2, length, 3):
                _multiply_add(lanes, instruction[k], instruction[k + 1], instruction[k + 2])
        elif opcode <= interpreter.DOT:
            a, b = instruction[3], instruction[4]
            o_stride, b_stride = int(opcode != interpreter.DOT), int(opcode != interpreter.SCALE)
            for i in range(n):
                _multiply_add(lanes, o + i * o_stride, a + i, b + i * b_stride)
        elif opcode == interpreter.RESET:
            for r in range(o, o + n):
                _broadcast(lanes, r, initial[r])
        elif opcode == interpreter.CALL:
            arguments = offset_pointer(workspace, _ARGUMENTS)
            for k in range(n):  # the batch size and the first registers
                arguments[k] = LANE_COUNT * instruction[3 + k]
            call_address(o, (arguments, lanes, cast_to_ints(workspace[_CONTEXT])))
        elif opcode == interpreter.ARRAY_CALL:
            _call_array_operation(instruction, lanes, workspace)
        elif opcode == interpreter.GATHER:  # a LOAD is left to the caller
            for i in range(n):
                _multiply_add(lanes, o + i, instruction[3 + i], UNIT_REGISTER)
        instruction = offset_pointer(instruction, length)
    return 0


@functools.cache
def _get_interpreter_address() -> int:
    return compile_address(_execute_in_lanes, "execute_in_lanes", (INTS, FLOATS, INTS))
