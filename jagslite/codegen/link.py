"""Link scheduled nodes into the routines of a program.

Nodes are written in stages: the prologue, then the values and the partial derivatives of the
preheader and of each strip. The body concatenates the values. For a gradient, the reverse pass of
each strip follows its forward pass immediately. A strip that exports values to the last strip runs
before that one, and for a gradient again after it, now with its reverse pass.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen import assemble, emit, interpreter
from jagslite.codegen.strip_mining import PREHEADER, StripParts
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.small_arrays import fill_array
from jagslite.jit.compilation import get_address, pack_record
from jagslite.jit.pointers import Floats, Ints, Mask

_MAX_INITIAL_CAPACITY = 1 << 23  # of the bytecode sections and of the registers
_MIN_PREFETCHED_LENGTH = 1 << 20  # of the constants; fewer remain in the last CPU cache
_NO_RESETS = np.zeros(0)
_END = np.array([interpreter.END, 0])


def compute_stage(strip: Ints | int, is_partial_only: Mask | bool) -> Ints:
    """Return the stage of nodes that depend on the inputs. All other nodes have stage 0."""
    return np.asarray(1 + 2 * strip + is_partial_only)


class ProgramSignature(NamedTuple):
    inputs: Ints
    root: int  # the packed vector of outputs
    output_count: int
    seeds: Ints  # the node to differentiate, if there is one
    parts: StripParts | None


class LinkedProgram(NamedTuple):
    prologue: Ints
    body: Ints
    differentiate: Ints
    constants: Floats  # the registers below 0
    resets: list[Floats]  # kept alive, since the routines hold their addresses
    register_count: int  # registers from 0 up
    adjoint_offset: int  # the distance from a register to its adjoint
    first_output: int
    unencoded_length: int  # of `differentiate` before `strip_encoding`, to compare two schedules


def link_program(
    dag: ExpressionGraph,
    schedule: assemble.InstructionSchedule,
    stages: Ints,
    signature: ProgramSignature,
) -> LinkedProgram:
    """Return the routines for `schedule`, where `stages` holds the stage of each group."""
    operand_count = (
        int(dag.count_operands(schedule.nodes).sum()) + len(schedule.nodes) + len(signature.inputs)
    )
    section_capacity = register_capacity = min(4 * operand_count + 64, _MAX_INITIAL_CAPACITY)
    register = np.empty(len(dag), np.int64)
    register[signature.inputs] = np.arange(len(signature.inputs))
    pending = [np.empty(operand_count, np.int64) for _ in range(3)]
    while True:
        counters = np.zeros(emit.COUNTER_COUNT, np.int64)
        bytecode = np.empty(emit.SECTION_COUNT * section_capacity, np.int64)
        buffer = emit.CodeBuffer(
            counters,
            section_capacity,
            bytecode,
            register_capacity,
            np.zeros(2 * register_capacity),
            register,
            *pending,
        )
        linker = _Linker(dag, buffer, schedule, stages, signature)
        section_length = max(counters[: emit.SECTION_COUNT].tolist()) + 8
        register_count = max(linker.register_count, -counters.item(emit.BOTTOM)) + 2
        if section_length <= section_capacity and register_count <= register_capacity:
            return linker.link()
        section_capacity = max(section_capacity, section_length * 5 // 4)
        register_capacity = max(register_capacity, register_count * 5 // 4)


def build_routine(resets: Floats, first: int, *instructions: Ints | list[int]) -> Ints:
    """Concatenate `instructions` into a routine. `resets[0]` resets register `first`."""
    return np.concatenate([[get_address(resets) - 8 * first], *instructions, _END])


class _Block(NamedTuple):
    """The registers and the forward bytecode of the preheader or of one strip."""

    first_register: int
    first_partial_register: int  # the registers from here on need no adjoints
    end_register: int
    resets: Floats
    values: Ints
    partials: Ints
    constants: range  # the registers below 0 that it allocated


class _Strip(NamedTuple):
    block: _Block
    outputs: Ints  # bytecode that adds its parts to the outputs, or copies its exports
    seed: Ints  # bytecode that initialises its adjoints
    reverse: Ints


class _Linker:
    """Writes all sections of `buffer`. They are valid for `link` only if they fit its capacity."""

    def __init__(
        self,
        dag: ExpressionGraph,
        buffer: emit.CodeBuffer,
        schedule: assemble.InstructionSchedule,
        stages: Ints,
        signature: ProgramSignature,
    ) -> None:
        self._buffer = buffer
        self._signature = signature
        self._requires_gradient = schedule.is_taped
        self._packed = dag.table, pack_record(buffer), pack_record(schedule)
        self._strip_count = int(signature.parts.strip[-1]) if signature.parts else 0
        self._stage_starts = stages.searchsorted(np.arange(2 * self._strip_count + 4)).tolist()
        buffer.counters[emit.BOTTOM] = emit.UNIT_REGISTER
        buffer.initial_values[buffer.register_capacity + emit.UNIT_REGISTER] = 1.0
        buffer.counters[emit.TOP] = len(signature.inputs)
        self._preheader = self._write_forward(PREHEADER, 0)
        self._first_output = int(buffer.register[signature.root])
        self.register_count = self._preheader.end_register
        self._output_copy, self._exporting_count = NO_NODES, 0
        blocks = self._write_strips(signature.parts) if signature.parts else []
        if self._requires_gradient:
            offset = self.register_count - buffer.counters.item(emit.BOTTOM)
            buffer.counters[emit.ADJOINT_OFFSET] = offset
        self._strips = [self._finish_strip(index, block) for index, block in enumerate(blocks, 1)]
        self._reverse = self._write_reverse(PREHEADER)

    def link(self) -> LinkedProgram:
        buffer, preheader, strips = self._buffer, self._preheader, self._strips
        bottom = buffer.counters.item(emit.BOTTOM)
        adjoint_offset = buffer.counters.item(emit.ADJOINT_OFFSET)
        start = preheader.values, self._output_copy
        calls = self._build_calls(strips, False)
        body = differentiate = self._build_main_routine(*start, *calls)
        if self._requires_gradient:
            count, seed = self._exporting_count, self._build_seed(preheader, self._signature.seeds)
            calls = [*calls[:count], *self._build_calls(strips[count:] + strips[:count], True)]
            differentiate = self._build_main_routine(
                *start, preheader.partials, seed, *calls, self._reverse
            )
        constants = buffer.initial_values[
            buffer.register_capacity + bottom : buffer.register_capacity
        ].copy()
        return LinkedProgram(
            build_routine(constants, bottom, self._get_bytecode(emit.PROLOGUE, 0)),
            body,
            differentiate,
            constants,
            [preheader.resets, *(strip.block.resets for strip in strips)],
            self.register_count,
            adjoint_offset,
            self._first_output,
            sum(buffer.counters[emit.BODY : emit.TAPE].tolist()) if strips else len(differentiate),
        )

    def _build_main_routine(self, *instructions: Ints) -> Ints:
        routine = build_routine(self._preheader.resets, 0, *instructions)
        if not self._strips:
            return routine
        from jagslite.codegen import strip_encoding  # which a small model does not load

        return strip_encoding.encode_routine(routine)

    def _build_calls(self, strips: list[_Strip], has_reverse: bool) -> list[Ints]:
        """Return a CALL of a nested routine for each strip, which gives it its own reset values."""
        if not strips:
            return []
        from jagslite.codegen import strip_encoding

        prefetches = -self._buffer.counters.item(emit.BOTTOM) >= _MIN_PREFETCHED_LENGTH
        calls = []
        for (block, outputs, *reverse), following in zip(
            strips, strips[1:] + strips[:1], strict=True
        ):
            rest = [block.partials, *reverse] if has_reverse else []
            routine = strip_encoding.encode_routine(
                build_routine(block.resets, block.first_register, block.values, outputs, *rest),
                following.block.constants if prefetches else None,
            )
            head = [interpreter.CALL, len(routine), interpreter.get_interpreter_address()]
            calls.append(np.concatenate([head, routine]))
        return calls

    def _write_strips(self, parts: StripParts) -> list[_Block]:
        """Write the strips, whose registers follow a copy of the outputs and the exports."""
        count, top, register = (
            self._signature.output_count,
            self.register_count,
            self._buffer.register,
        )
        copy = [interpreter.SCALE, count, top, self._first_output, emit.UNIT_REGISTER]
        self._output_copy = np.array([interpreter.CLEAR, count, top, *copy])
        self._first_output, self._first_export = top, top + count
        self._exporting_count = int(parts.export_strip.max(initial=0))
        top = self._first_export + len(parts.exports)
        blocks = [self._write_forward(strip, top) for strip in range(1, self._strip_count)]
        own_registers = register[parts.exports]
        register[parts.exports] = np.arange(self._first_export, top)
        blocks.append(self._write_forward(self._strip_count, top))
        register[parts.exports] = own_registers
        self.register_count = max(block.end_register for block in blocks)
        return blocks

    def _finish_strip(self, index: int, block: _Block) -> _Strip:
        parts, register = self._signature.parts, self._buffer.register
        assert parts
        offset = self._buffer.counters.item(emit.ADJOINT_OFFSET)
        if index <= self._exporting_count:
            start, end = parts.export_strip.searchsorted([index, index + 1]).tolist()
            first, own_registers = self._first_export + start, register[parts.exports[start:end]]
            outputs, scatter = _build_export(first, own_registers, offset)
            seed = np.concatenate([self._build_seed(block, NO_NODES), scatter])
        else:
            rows = slice(*parts.strip.searchsorted([index, index + 1]))
            refs = parts.refs[rows]
            outputs = _build_scatter_add(self._first_output + parts.row[rows], register[refs])
            # The adjoints of any exports directly precede those of this strip.
            seed = self._build_seed(block._replace(first_register=self._first_export), refs)
        return _Strip(block, outputs, seed, self._write_reverse(index))

    def _write_forward(self, strip: int, first: int) -> _Block:
        buffer = self._buffer
        if strip != PREHEADER:
            buffer.counters[emit.TOP] = first
        previous_bottom = buffer.counters.item(emit.BOTTOM)
        start, middle, end = self._stage_starts[1 + 2 * strip : 4 + 2 * strip]
        values = self._write_groups(
            assemble.write_forward, emit.BODY, start if strip else 0, middle
        )
        first_partial = buffer.counters.item(emit.TOP)
        partials = self._write_groups(assemble.write_forward, emit.BODY, middle, end)
        top = buffer.counters.item(emit.TOP)
        constants = range(buffer.counters.item(emit.BOTTOM), previous_bottom)
        if top == first:
            return _Block(first, first_partial, top, _NO_RESETS, values, partials, constants)
        initial = buffer.initial_values[
            buffer.register_capacity + first : buffer.register_capacity + top
        ]
        # Memory that is never written maps to one zero page, which stays in the CPU cache.
        resets = initial.copy() if np.count_nonzero(initial) else np.zeros(len(initial))
        initial[:] = 0
        return _Block(first, first_partial, top, resets, values, partials, constants)

    def _write_reverse(self, strip: int) -> Ints:
        if not self._requires_gradient:
            return NO_NODES
        groups = self._stage_starts[1 + 2 * strip : 3 + 2 * strip]
        return self._write_groups(assemble.write_reverse, emit.REVERSE, *groups)

    def _build_seed(self, block: _Block, refs: Ints) -> Ints:
        """Return bytecode that clears the adjoints of `block` and adds 1 to those of `refs`."""
        if not self._requires_gradient:
            return NO_NODES
        adjoint_offset = self._buffer.counters.item(emit.ADJOINT_OFFSET)
        clear = [
            interpreter.CLEAR,
            block.first_partial_register - block.first_register,
            adjoint_offset + block.first_register,
        ]
        adjoints = self._buffer.register[refs] + adjoint_offset
        return np.concatenate([clear, _build_scatter_add(adjoints, emit.UNIT_REGISTER)])

    def _write_groups(
        self, writer: assemble.GroupWriter, section: int, start: int, end: int
    ) -> Ints:
        """Return the bytecode of groups `start` to `end - 1`, which later code cannot extend."""
        if start == end:
            return NO_NODES
        counters = self._buffer.counters
        start_position = counters.item(emit.LENGTH + section)
        counters[emit.OPEN_SCATTER + section] = counters[emit.OPEN_RESET + section] = 0
        writer(*self._packed, start, end)
        return self._get_bytecode(section, start_position)

    def _get_bytecode(self, section: int, start: int) -> Ints:
        buffer = self._buffer
        offset, end = section * buffer.section_capacity, buffer.counters.item(emit.LENGTH + section)
        return buffer.bytecode[offset + start : offset + end]


def _build_scatter_add(destinations: Ints, registers: Ints | int) -> Ints:
    bytecode: Ints = fill_array(2 + 3 * len(destinations), emit.UNIT_REGISTER)
    bytecode[:2] = (interpreter.SCATTERED, len(destinations))
    bytecode[2::3] = destinations
    bytecode[3::3] = registers
    return bytecode


def _build_export(first: int, registers: Ints, adjoint_offset: int) -> tuple[Ints, Ints]:
    """Return bytecode that copies `registers` to those from `first`, and its reverse."""
    count, adjoints = len(registers), registers + adjoint_offset
    if (np.diff(registers) == 1).all():
        forward = [interpreter.SCALE, count, first, registers[0], emit.UNIT_REGISTER]
        reverse = [
            interpreter.SCALE,
            count,
            adjoints[0],
            first + adjoint_offset,
            emit.UNIT_REGISTER,
        ]
    else:
        forward = [interpreter.GATHER, count, first, *registers.tolist()]
        reverse = [interpreter.SCATTER, count, first + adjoint_offset, *adjoints.tolist()]
    return np.array([interpreter.CLEAR, count, first, *forward]), np.array(reverse)
