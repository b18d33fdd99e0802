"""Programs: the bytecode that computes some nodes, and each chain's registers for it.

A program's inputs are the variables that a sampler updates. Its prologue reads every other variable
from the chain's state, and computes the nodes that do not depend on the inputs. No computed value
is kept between transitions, so none can become stale.
"""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jagslite.codegen import assemble, interpreter
from jagslite.codegen.link import (
    LinkedProgram,
    ProgramSignature,
    build_routine,
    compute_stage,
    link_program,
)
from jagslite.codegen.strip_mining import PREHEADER, StripParts, assign_nodes_to_strips
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.node_table import MAX_SCALAR_OPERANDS
from jagslite.ir.refs import ZERO, are_nodes, argsort_columns
from jagslite.ir.small_arrays import find_nonzero, has_any
from jagslite.jit.compilation import get_address
from jagslite.jit.pointers import Floats, Ints, Mask, allocate_padded_array
from jagslite.jit.random_streams import ChainContext

_MIN_OPERANDS_TO_RELEASE_GIL = 50_000
# A product takes three words of bytecode unless it is part of a vector instruction. A large program
# with many words for each node is linked again in another order, which must shorten it.
_MIN_REORDERED_NODE_COUNT, _MIN_WORDS_PER_NODE, _MAX_REORDERED_LENGTH = 4000, 2.0, 0.8


class Program:
    """Bytecode that computes `outputs` plus any `parts`, as functions of `inputs`.

    With `gradient`, it also differentiates the first output. `stores` are the variables to which
    the store routine writes the last outputs. `operand_count` is the number of operands that one
    run of the body reads, and `batch_count` the number of its groups of like operations.
    """

    def __init__(
        self,
        outputs: Expr,
        inputs: Ints = NO_NODES,
        gradient: bool = False,
        stores: Ints = NO_NODES,
        parts: StripParts | None = None,
    ) -> None:
        dag, flat = outputs.dag, outputs.reshape(-1)
        self._retained_arrays = dag.retained_arrays
        self.input_count, self.output_count = len(inputs), flat.shape[0]
        root, part_refs = flat.pack_vector().refs.reshape(1), parts.refs if parts else NO_NODES
        active = dag.mark_descendants(inputs) if len(inputs) else np.zeros(len(dag) + 1, bool)
        seeds = flat.refs[:1][gather_mask(active, flat.refs[:1])] if gradient else NO_NODES
        is_taped = gradient and len(seeds) + len(part_refs) > 0
        requires_gradient = np.zeros(0, bool)
        partials = NO_NODES
        used_partials = NO_NODES
        partial_nodes = NO_NODES
        if is_taped:
            requires_gradient = dag.mark_ancestors(np.concatenate([seeds, part_refs])) & active
            partials, used_partials, partial_nodes = _build_partials(dag, requires_gradient, active)
            active = dag.mark_descendants(inputs)
        is_value_node = dag.mark_ancestors(np.concatenate([root, part_refs]))
        is_needed = (
            is_value_node | dag.mark_ancestors(used_partials) if is_taped else is_value_node.copy()
        )
        is_needed[inputs] = False
        nodes, stage = find_nonzero(is_needed), np.zeros(len(is_needed), np.int64)
        is_active, strip, ranks = active[nodes], np.asarray(PREHEADER), []
        if parts:  # making each part's nodes contiguous lets its sums use vector instructions
            strip, part = assign_nodes_to_strips(
                dag, nodes, root, parts, used_partials, partial_nodes
            )
            ranks = [part * is_active]
        if len(inputs):  # otherwise every node is in the prologue
            stage[inputs] = compute_stage(PREHEADER, False)
            stage[nodes] = compute_stage(strip, ~is_value_node[nodes]) * is_active
        requires_gradient = np.concatenate(
            [requires_gradient, np.zeros(len(is_needed) - len(requires_gradient), bool)]
        )
        schedule, stages = _build_schedule(
            dag, nodes, stage, ranks, is_taped, requires_gradient, partials
        )
        signature = ProgramSignature(inputs, int(root[0]), self.output_count, seeds, parts)
        linked = link_program(dag, schedule, stages, signature)
        if len(inputs) and len(nodes) >= _MIN_REORDERED_NODE_COUNT and _is_scattered(linked, nodes):
            from jagslite.codegen import node_order  # which a small model does not load

            ranks = [*ranks, node_order.find_first_like_nodes(dag, nodes)]
            reordered = _build_schedule(
                dag, nodes, stage, ranks, is_taped, requires_gradient, partials
            )
            relinked = link_program(dag, *reordered, signature)
            if relinked.unencoded_length < _MAX_REORDERED_LENGTH * linked.unencoded_length:
                linked = relinked
        self.linked = linked

        operand_counts = dag.estimate_costs(schedule.nodes)
        self.operand_count = self.batch_count = 0
        if len(inputs):
            is_in_body = is_value_node[schedule.nodes] & active[schedule.nodes]
            self.operand_count = int(operand_counts[is_in_body].sum())
            self.batch_count = int(np.count_nonzero(is_in_body[schedule.group_ends[:-1]]))
        self.has_strips = bool(parts)
        self.releases_gil = bool(operand_counts.sum() > _MIN_OPERANDS_TO_RELEASE_GIL)
        self.stored_indices = dag.get_state_indices(stores)
        first_stored = linked.first_output + self.output_count - len(stores)
        head = [interpreter.STORE, len(stores), first_stored]
        store = build_routine(linked.constants, 0, head, self.stored_indices)
        self.routines = linked.prologue, linked.body, linked.differentiate, store


class Registers:
    """One chain's register file for a program, and its routines for `run` or `run_routine`.

    `differentiate` computes the outputs, as `body` does, and also `gradient`.
    """

    def __init__(self, program: Program, context: ChainContext) -> None:
        self.program, self._context, self.stored_indices = program, context, program.stored_indices
        linked, origin = program.linked, len(program.linked.constants)
        self._memory = allocate_padded_array(
            origin + linked.register_count + linked.adjoint_offset + program.input_count
        )
        self._memory[:origin] = linked.constants
        self.inputs: Floats = self._memory[origin:][: program.input_count]
        self.outputs: Floats = self._memory[origin + linked.first_output :][: program.output_count]
        self.gradient: Floats = self._memory[
            origin + (linked.adjoint_offset or linked.register_count) :
        ][: program.input_count]
        shared_addresses = get_address(self._memory) + 8 * origin, get_address(context.buffer)
        address = interpreter.get_interpreter_address()
        routines = [
            np.array((address, get_address(bytecode), *shared_addresses))
            for bytecode in program.routines
        ]
        self.prologue, self.body, self.differentiate, self.store = routines

    def run(self, *routines: Ints) -> Floats:
        for routine in routines:
            _get_entry_point(self.program.releases_gil)(*routine.tolist()[1:])
        return self.outputs


@functools.cache
def _get_entry_point(releases_gil: bool) -> Any:
    """Return the interpreter as a ctypes function. Releasing the GIL slows a short program."""
    prototype = ctypes.CFUNCTYPE if releases_gil else ctypes.PYFUNCTYPE
    return prototype(*[ctypes.c_int64] * 4)(interpreter.get_interpreter_address())


def _is_scattered(linked: LinkedProgram, nodes: Ints) -> bool:
    return linked.unencoded_length > _MIN_WORDS_PER_NODE * len(nodes)


def _build_partials(
    dag: ExpressionGraph, requires_gradient: Mask, active: Mask
) -> tuple[Ints, Ints, Ints]:
    """Return the partial derivative for each operand, the ones that are used, and their nodes."""
    nodes = find_nonzero(requires_gradient)
    codes = dag.code[nodes]
    partials = np.empty(int(dag.start[len(dag)]), np.int64)
    used_partials, partial_nodes = [NO_NODES], [NO_NODES]
    for code in find_nonzero(np.bincount(codes)).tolist():
        operation = op.OPERATIONS.get(code)
        if operation is None or operation.flags & op.ARRAY:
            _ = operation and operation.reverse and operation.reverse_address
            continue
        members = nodes[codes == code]
        operand_indices = (
            dag.start[members] + np.arange(operation.function.__code__.co_argcount)[:, None]
        )
        partials[operand_indices] = ZERO
        if operation.partials is None:
            continue
        result, operands = Expr(dag, members), dag.operands[operand_indices]
        operand_partials = operation.partials(result, *(Expr(dag, column) for column in operands))
        for indices, column, partial in zip(
            operand_indices, operands, operand_partials, strict=True
        ):
            is_active = active[np.where(are_nodes(column), column, -1)]
            if has_any(is_active):
                partials[indices] = result.wrap_operand(partial).refs
                used_partials.append(partials[indices][is_active])
                partial_nodes.append(members[is_active])
    return partials, np.concatenate(used_partials), np.concatenate(partial_nodes)


def _build_schedule(
    dag: ExpressionGraph,
    nodes: Ints,
    stage: Ints,
    ranks: list[Ints],
    is_taped: bool,
    requires_gradient: Mask,
    partials: Ints,
) -> tuple[assemble.InstructionSchedule, Ints]:
    """Return the grouped `nodes`, sorted by `ranks` within a group, and each group's stage."""
    keys, zeros = np.empty(len(nodes), np.int64), np.zeros(len(stage), np.int64)
    phases = np.zeros(len(stage), np.int64), np.zeros(2 * dag.batch_count + 2, np.int64)
    assemble.compute_schedule_keys(
        dag.table, nodes, len(nodes), stage, *phases, dag.batch_count + 1, keys
    )
    stages = stage[nodes]
    order = argsort_columns(stages, keys, *ranks)
    nodes, keys, stages = nodes[order], keys[order], stages[order]
    breaks = find_nonzero((keys[1:] != keys[:-1]) | (stages[1:] != stages[:-1]))
    ends = np.empty(len(breaks) + 2, np.int64)
    ends[0], ends[1:-1], ends[-1] = 0, breaks + 1, len(nodes)
    state_indices = dag.get_state_indices(nodes[: ends[1]])
    node_scratch = np.empty(len(nodes) + MAX_SCALAR_OPERANDS, np.int64)
    scratch = zeros, np.empty(2 * len(stage), np.int64), node_scratch, np.zeros(len(ends), np.int64)
    schedule = assemble.InstructionSchedule(
        nodes, ends, stage > 0, state_indices, is_taped, requires_gradient, partials, *scratch
    )
    return schedule, stages[ends[:-1]]


def _run_once(
    x: Expr, variables: Expr | None, values: ArrayLike, gradient: bool, key: int
) -> Registers:
    inputs = NO_NODES if variables is None else variables.refs.ravel()
    context = ChainContext(np.full(len(x.dag.variables), np.nan), key)
    registers = Registers(Program(x, inputs, gradient), context)
    registers.inputs[:] = np.ravel(values)
    registers.run(registers.prologue, registers.differentiate)
    return registers


def evaluate(
    x: Expr, variables: Expr | None = None, values: ArrayLike = (), key: int = 0
) -> Floats:
    """Evaluate `x` once, with `variables` set to `values`. `key` seeds its random draws."""
    return _run_once(x, variables, values, False, key).outputs.reshape(x.shape)


def evaluate_gradient(x: Expr, variables: Expr, values: ArrayLike) -> Floats:
    """Return the gradient of the scalar `x` with respect to `variables`, at `values`."""
    return _run_once(x, variables, values, True, 0).gradient.reshape(variables.shape)
