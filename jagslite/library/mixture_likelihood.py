"""The log likelihood of a block of rows under a finite mixture, as one operation of the graph.

It is Σᵢ mᵢ·log Σₖ exp(ℓₖᵢ), where row i occurs mᵢ times. Each ℓₖ and each residual rₛ is a register
with a value for each row, and is the sum of some instructions of two forms:
    c·x    and, for ℓ only,    c·x·rₐ·r_b.
The coefficient c is a node, and x is a column of data. This covers exponential families, and
normal components whose means are linear in covariates. Squares are not expanded, so nothing
cancels. The derivative with respect to ℓₖᵢ is mᵢ times the probability that row i belongs to k.
A log weight of NaN or +inf counts as −inf, as in `log_add_exp`.

The pooled form is Σᵢ mᵢ·meanₖ(ℓₖᵢ). At its maximum each component fits all the rows.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, get_operand, primitive
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, offset_pointer

BLOCK_SIZE = 128  # rows, whose registers stay in the first-level cache
# An instruction is its target register, the registers a and b, and its column. The registers of ℓ
# come first, and the instructions are sorted by decreasing target.
INSTRUCTION_SIZE = 4
NO_REGISTER = -1  # a and b of an instruction c·x
_MIN_LOG_WEIGHT = -600.0  # relative to the largest; a floor that avoids slow subnormal numbers
_TYPICAL_BLOCK_COST = 4000
_vectorizable = jit_helper(fastmath={"contract", "reassoc"})


def count_result_values(component_count: int) -> int:
    """Return the width of the result: the log likelihood, and then its derivatives by ℓ."""
    return 1 + component_count * BLOCK_SIZE


@jit_helper(forceinline=True)
def _get_block(values: Floats, index: float) -> Floats:
    block: Floats = offset_pointer(cast_to_floats(values.ctypes.data), int(index) * BLOCK_SIZE)
    return block


@_vectorizable
def _run_instructions(
    coefficients: Floats, instructions: Floats, columns: Floats, min_target: int
) -> Floats:
    """Return the registers, of which those from `min_target` on are computed."""
    registers = np.zeros((int(instructions[0]) + 1) * BLOCK_SIZE)
    for index in range(len(coefficients)):
        c, first = coefficients[index], INSTRUCTION_SIZE * index
        if instructions[first] < min_target:
            break
        target = _get_block(registers, instructions[first])
        x = _get_block(columns, instructions[first + 3])
        if instructions[first + 1] != NO_REGISTER:
            a = _get_block(registers, instructions[first + 1])
            b = _get_block(registers, instructions[first + 2])
            for i in range(BLOCK_SIZE):
                target[i] += c * (x[i] * a[i] * b[i]) if x[i] != 0.0 else 0.0
        elif abs(c) < math.inf:
            for i in range(BLOCK_SIZE):
                target[i] += c * x[i]
        else:  # 0 times anything is 0
            for i in range(BLOCK_SIZE):
                target[i] += c * x[i] if x[i] != 0.0 else 0.0
    return registers


@_vectorizable
def _propagate_adjoints(
    coefficients: Floats,
    instructions: Floats,
    columns: Floats,
    registers: Floats,
    adjoints: Floats,
    dcoefficients: Floats,
) -> None:
    for index in range(len(coefficients) - 1, -1, -1):
        c, first, total = coefficients[index], INSTRUCTION_SIZE * index, 0.0
        if not abs(c) < math.inf:  # the rows that it affects have no weight
            continue
        adjoint = _get_block(adjoints, instructions[first])
        x = _get_block(columns, instructions[first + 3])
        if instructions[first + 1] == NO_REGISTER:
            for i in range(BLOCK_SIZE):
                total += adjoint[i] * x[i]
        else:
            a = _get_block(registers, instructions[first + 1])
            b = _get_block(registers, instructions[first + 2])
            da = _get_block(adjoints, instructions[first + 1])
            db = _get_block(adjoints, instructions[first + 2])
            is_square = instructions[first + 1] == instructions[first + 2]
            factor = 2.0 * c if is_square else c
            for i in range(BLOCK_SIZE):
                partial = adjoint[i] * x[i] * b[i]
                total += partial * a[i]
                da[i] += factor * partial
            for i in range(0 if is_square else BLOCK_SIZE):
                db[i] += c * adjoint[i] * x[i] * a[i]
        dcoefficients[index] += total


@jit_helper(fastmath={"contract"})
def _sum_components(
    registers: Floats, component_count: int, multiplicities: Floats, derivatives: Floats
) -> float:
    """Return the log likelihood, and write its `derivatives` with respect to ℓ."""
    maxima, totals = np.full(BLOCK_SIZE, -math.inf), np.zeros(BLOCK_SIZE)
    for k in range(component_count):
        log_weights = _get_block(registers, k)
        for i in range(BLOCK_SIZE):
            value = log_weights[i] if log_weights[i] < math.inf else -math.inf
            log_weights[i], maxima[i] = value, value if value > maxima[i] else maxima[i]
    for k in range(component_count):
        log_weights, weights = _get_block(registers, k), offset_pointer(derivatives, k * BLOCK_SIZE)
        for i in range(BLOCK_SIZE):
            difference = log_weights[i] - maxima[i]
            weight = vector_math.exp(difference if difference > _MIN_LOG_WEIGHT else 0.0)
            weights[i] = weight if difference > _MIN_LOG_WEIGHT else 0.0
            totals[i] += weights[i]
    for i in range(BLOCK_SIZE):
        maxima[i] += vector_math.log(totals[i])
        totals[i] = multiplicities[i] / totals[i]
    for k in range(component_count):
        weights = offset_pointer(derivatives, k * BLOCK_SIZE)
        for i in range(BLOCK_SIZE):
            weights[i] *= totals[i]
    log_likelihood = 0.0
    for i in range(BLOCK_SIZE):
        log_likelihood += multiplicities[i] * maxima[i] if multiplicities[i] != 0.0 else 0.0
    return log_likelihood


@jit_helper
def _average_components(
    registers: Floats, component_count: int, multiplicities: Floats, derivatives: Floats
) -> float:
    total = 0.0
    for index in range(component_count * BLOCK_SIZE):
        derivatives[index] = multiplicities[index % BLOCK_SIZE] / component_count
        total += derivatives[index] * registers[index]
    return total


def _reverse_sum_mixture_rows(
    y: Floats,
    coefficients: Floats,
    instructions: Floats,
    columns: Floats,
    multiplicities: Floats,
    is_pooled: Floats,
    dy: Floats,
    dcoefficients: Floats,
    _dinstructions: Floats,
    _dcolumns: Floats,
    _dmultiplicities: Floats,
    _dis_pooled: Floats,
) -> None:
    if math.isfinite(y[0]):
        registers = _run_instructions(coefficients, instructions, columns, len(y) // BLOCK_SIZE)
        adjoints = np.zeros(len(registers))
        for i in range(len(y) - 1):
            adjoints[i] = dy[0] * y[1 + i]
        _propagate_adjoints(coefficients, instructions, columns, registers, adjoints, dcoefficients)


@primitive(op.ARRAY, reverse=_reverse_sum_mixture_rows, extra_cost=_TYPICAL_BLOCK_COST)
def sum_mixture_rows(
    result: Floats,
    coefficients: Floats,
    instructions: Floats,
    columns: Floats,
    multiplicities: Floats,
    is_pooled: Floats,
) -> None:
    """`columns` is (column, row). Each ℓₖ must be the target of an instruction."""
    registers = _run_instructions(coefficients, instructions, columns, 0)
    derivatives = offset_pointer(cast_to_floats(result.ctypes.data), 1)
    count = len(result) // BLOCK_SIZE
    if is_pooled[0]:
        result[0] = _average_components(registers, count, multiplicities, derivatives)
    else:
        result[0] = _sum_components(registers, count, multiplicities, derivatives)


def find_mixture_nodes(terms: Terms) -> Ints:
    """Return the `sum_mixture_rows` nodes on which `terms` depend."""
    dag = terms.dag
    nodes = find_nonzero(dag.code[: len(dag)] == sum_mixture_rows.code)
    return nodes[dag.mark_ancestors(terms.refs)[nodes]] if len(nodes) else nodes


def pool_components(terms: Terms) -> Terms | None:
    """Return `terms` with their mixture in the pooled form, or None if they have no mixture."""
    if not len(nodes := find_mixture_nodes(terms)):
        return None
    operands = (get_operand(Expr(terms.dag, nodes), position) for position in range(4))
    pooled = sum_mixture_rows.call_packed(*operands, 1.0, width=int(terms.dag.width[nodes[0]]))
    return terms.substitute(nodes, pooled.refs)
