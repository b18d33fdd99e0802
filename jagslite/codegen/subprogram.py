"""Functions of the model that an operation calls, such as the right side of an ODE.

A subprogram is ordinary bytecode for f(arguments, parameters), so a new function needs no Numba
compilation. Its inputs are the arguments, the parameters and a weight wᵢ for each value. Its
outputs are Σ wᵢ fᵢ, then f, then its switches: values that change at a jump or a peak. The
gradient of the first output is the vector-Jacobian product wᵀ ∂f/∂(arguments, parameters).

A node refers to a subprogram by the address of an immutable descriptor. Each call of the operation
allocates its own registers, so chains in different threads share nothing that changes.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import get_interpreter_address
from jagslite.codegen.program import Program
from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import less, where
from jagslite.jit.compilation import get_address, jit_helper
from jagslite.jit.pointers import Floats, Ints, call_address, cast_to_floats, cast_to_ints
from jagslite.jit.pointers import offset_pointer as offset

# The fields of a descriptor.
_INTERPRETER, _PROLOGUE, _BODY, _DIFFERENTIATE, _CONSTANTS, _CONSTANT_COUNT = range(6)
_REGISTER_COUNT, _FIRST_OUTPUT, _FIRST_ADJOINT, _FIRST_WEIGHT, _VALUE_COUNT = range(6, 11)
_SWITCH_COUNT = 11


class Formula(NamedTuple):
    """A function, independently of any graph. Equal formulas can use one subprogram.

    A ref in [0, `input_count`) is an input, and ref `input_count` + k is `nodes[k]`.
    """

    input_count: int
    nodes: tuple[tuple[int, int, tuple[int, ...]], ...]  # (opcode, width, operands)
    values: tuple[int, ...]
    position: int = 0  # the input that is the time or the integration variable; states precede it


class Subprogram:
    """The bytecode of `formula`. `address` is valid as long as this object lives."""

    def __init__(self, formula: Formula) -> None:
        dag, value_count = ExpressionGraph(), len(formula.values)
        inputs = dag.add_variables(formula.input_count + value_count)
        images = dict(enumerate(inputs[: formula.input_count].tolist()))
        for index, (code, width, operands) in enumerate(formula.nodes, formula.input_count):
            row = np.array([[images.get(ref, ref) for ref in operands]])
            images[index] = dag.make_nodes(code, row, width=width).item()
        values = Expr(dag, np.array([images.get(ref, ref) for ref in formula.values]))
        discontinuous = dag.find_nodes_with_flags(op.DISCONTINUOUS)
        jumps = Expr(dag, discontinuous[dag.width[discontinuous] == 1])
        switches = concatenate([jumps, _build_peak_signs(dag, inputs, formula.position)])
        weighted_sum = values.dot(Expr(dag, inputs[formula.input_count :])).reshape(1)
        self._program = Program(concatenate([weighted_sum, values, switches]), inputs, True)
        linked = self._program.linked
        addresses = linked.prologue, linked.body, linked.differentiate, linked.constants
        self._descriptor = np.array(
            [
                get_interpreter_address(),
                *map(get_address, addresses),
                len(linked.constants),
                len(linked.constants) + linked.register_count + linked.adjoint_offset + len(inputs),
                linked.first_output,
                linked.adjoint_offset or linked.register_count,
                formula.input_count,
                value_count,
                switches.shape[0],
            ]
        )
        self.address = float(get_address(self._descriptor))


def _build_peak_signs(dag: ExpressionGraph, inputs: Ints, position: int) -> Expr:
    """Return the signs of the sums, such as t − c, at whose zero a function may have a narrow peak.

    They depend on `inputs[position]` but on no state, and feed a nonlinear operation.
    A sign is NaN at 0, which is no change.
    """
    codes, nodes = dag.code[: len(dag)], np.arange(len(dag))
    is_nonlinear = ~np.isin(codes, [op.SUM, op.LIST])
    is_watched = (codes == op.SUM) & (dag.low[nodes] < 0) & (dag.high[nodes] > 0)
    is_watched &= dag.mark_ancestors(nodes[is_nonlinear])[nodes]
    is_watched &= dag.mark_descendants(inputs[position : position + 1])[nodes]
    is_watched &= ~dag.mark_descendants(inputs[:position])[nodes]
    sums = Expr(dag, nodes[is_watched])
    return where(sums, 2.0 * less(sums, 0.0) - 1.0, np.nan)


class Frame(NamedTuple):
    """The registers of one invocation of a subprogram."""

    descriptor: Ints
    inputs: Floats
    weights: Floats
    values: Floats
    switches: Floats
    switch_count: int
    gradient: Floats  # with respect to `inputs`


@jit_helper
def count_registers(address: float) -> int:
    return int(cast_to_ints(int(address))[_REGISTER_COUNT])


@jit_helper(forceinline=True)
def _run_routine(frame: Frame, field: int) -> None:
    # A subprogram reads no chain state, so the descriptor serves as its context.
    arguments = cast_to_ints(frame.descriptor[field]), frame.inputs, frame.descriptor
    call_address(frame.descriptor[_INTERPRETER], arguments)


@jit_helper
def create_frame(address: float, memory: Floats, parameters: Floats) -> Frame:
    """Return a frame in `memory`, a pointer to `count_registers(address)` zeros.

    `parameters` is an array of the last inputs.
    """
    descriptor = cast_to_ints(int(address))
    constants = cast_to_floats(descriptor[_CONSTANTS])
    for k in range(descriptor[_CONSTANT_COUNT]):
        memory[k] = constants[k]
    inputs = offset(memory, descriptor[_CONSTANT_COUNT])
    for k in range(len(parameters)):
        inputs[descriptor[_FIRST_WEIGHT] - len(parameters) + k] = parameters[k]
    values = offset(inputs, descriptor[_FIRST_OUTPUT] + 1)
    frame = Frame(
        descriptor,
        inputs,
        offset(inputs, descriptor[_FIRST_WEIGHT]),
        values,
        offset(values, descriptor[_VALUE_COUNT]),
        descriptor[_SWITCH_COUNT],
        offset(inputs, descriptor[_FIRST_ADJOINT]),
    )
    _run_routine(frame, _PROLOGUE)
    return frame


@jit_helper(forceinline=True)
def compute_values(frame: Frame) -> None:
    _run_routine(frame, _BODY)


@jit_helper(forceinline=True)
def compute_gradient(frame: Frame) -> None:
    """Compute `frame.values`, and `frame.gradient` for the current `frame.weights`."""
    _run_routine(frame, _DIFFERENTIATE)


@jit_helper(forceinline=True)
def get_pointer(array: Floats) -> Floats:
    """Return a pointer to `array`, which a caller must keep alive by holding it as an argument."""
    pointer: Floats = cast_to_floats(np.int64(array.ctypes.data))
    return pointer
