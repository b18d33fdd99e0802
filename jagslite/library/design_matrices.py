"""A design matrix that stays in the arrays of the data, and one node for a sum over its rows.

The node is Σᵢ wᵢ·f(sᵢ·xᵢ·θ), for a scalar operation f, rows xᵢ, and coefficients θ that are nodes.
It refers to the data by address, and has no gradient.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, get_operand, primitive
from jagslite.ir.refs import decode_constants
from jagslite.jit.pointers import Floats, Ints, call_address, cast_to_floats, cast_to_ints

_CHUNK_ELEMENT_COUNT = 1 << 17  # of a dense part of the matrix, which bounds the memory
_BATCH_ROW_COUNT = 256  # rows for which f is called at once
_TYPICAL_OPERAND_COUNT = 2_000_000  # that the rows would have as separate nodes
# A descriptor has a header, then the address and the stride of w, s and each column.
_ROW_COUNT, _FUNCTION_ADDRESS, _WEIGHTS, _SIGNS, _FIRST_COLUMN = 0, 1, 2, 4, 6


class Block(NamedTuple):
    """Adds `values @ coefficients` to a predictor. `values` may be a view of the data."""

    values: Floats  # (row, column)
    coefficients: Ints  # refs


def get_coefficients(blocks: Sequence[Block]) -> Ints:
    return np.concatenate([block.coefficients for block in blocks])


def iterate_chunks(matrices: Sequence[Floats]) -> Iterator[tuple[slice, Floats]]:
    """Yield consecutive ranges of rows, each with a copy of its part of the joined `matrices`."""
    width = sum(matrix.shape[1] for matrix in matrices)
    length = max(_CHUNK_ELEMENT_COUNT // width, 8 * width)
    for start in range(0, len(matrices[0]), length):
        rows = slice(start, start + length)
        yield rows, np.concatenate([matrix[rows] for matrix in matrices], axis=1)


class RowSum:
    """The function Σᵢ weights[i]·function(signs[i]·xᵢ·θ) of θ, for the rows xᵢ of `blocks`."""

    def __init__(
        self, function: op.Operation, blocks: Sequence[Block], weights: Floats, signs: Floats
    ) -> None:
        self.function, self.blocks, self.weights, self.signs = function, blocks, weights, signs
        vectors = [weights, signs, *(column for block in blocks for column in block.values.T)]
        spans = [(x.ctypes.data, x.strides[0] // x.itemsize) for x in vectors]
        self._descriptor = np.append([len(weights), function.address], spans)
        self.address: int = self._descriptor.ctypes.data

    def build_node(self, coefficients: Expr) -> Expr:
        """Return the sum for each vector θ along the last axis of `coefficients`."""
        coefficients.dag.retained_arrays.append(self)
        return sum_rows(float(self.address), coefficients.pack_vector())


def find_row_sum(node: Expr) -> tuple[RowSum, Ints]:
    """Return the function that the one `sum_rows` node in `node` evaluates, and its θ."""
    dag, address = node.dag, decode_constants(get_operand(node).refs).item()
    row_sum = next(x for x in dag.retained_arrays if isinstance(x, RowSum) and x.address == address)
    positions = np.arange(len(get_coefficients(row_sum.blocks)))
    return row_sum, dag.get_operands(get_operand(node, 1).refs, positions)


def thin_row_sums(x: Expr, max_row_count: int) -> Expr:
    """Return an estimate of `x` whose `sum_rows` nodes read at most `max_row_count` rows."""
    dag = x.dag
    for node in np.flatnonzero(dag.code[: len(dag)] == sum_rows.code)[:, None]:
        full, coefficients = find_row_sum(Expr(dag, node))
        rows = slice(0, None, math.ceil(len(full.weights) / max_row_count))
        blocks = [block._replace(values=block.values[rows]) for block in full.blocks]
        weights = full.weights[rows] * (len(full.weights) / len(full.weights[rows]))
        thinned = RowSum(full.function, blocks, weights, full.signs[rows])
        estimate = thinned.build_node(Expr(dag, coefficients))
        x = Expr(dag, dag.substitute(x.refs, node, estimate.refs))
    return x


@primitive(op.ARRAY, extra_cost=_TYPICAL_OPERAND_COUNT)
def sum_rows(result: Floats, address: Floats, coefficients: Floats) -> None:
    descriptor = cast_to_ints(int(address[0]))
    registers, instruction = np.empty(2 * _BATCH_ROW_COUNT), np.empty(3, np.int64)
    arguments = cast_to_ints(instruction.ctypes.data), cast_to_floats(registers.ctypes.data)
    total = 0.0
    for first in range(0, descriptor[_ROW_COUNT], _BATCH_ROW_COUNT):
        count = min(_BATCH_ROW_COUNT, descriptor[_ROW_COUNT] - first)
        for i in range(count):
            registers[i] = 0.0
        for j in range(len(coefficients)):
            column = cast_to_floats(descriptor[_FIRST_COLUMN + 2 * j])
            stride, coefficient = descriptor[_FIRST_COLUMN + 2 * j + 1], coefficients[j]
            for i in range(count):
                registers[i] += column[(first + i) * stride] * coefficient
        signs, stride = cast_to_floats(descriptor[_SIGNS]), descriptor[_SIGNS + 1]
        for i in range(count):
            registers[i] *= signs[(first + i) * stride]
        instruction[0], instruction[1], instruction[2] = count, _BATCH_ROW_COUNT, 0
        call_address(descriptor[_FUNCTION_ADDRESS], (arguments[0], arguments[1], descriptor))
        weights, stride = cast_to_floats(descriptor[_WEIGHTS]), descriptor[_WEIGHTS + 1]
        for i in range(instruction[0]):  # this use keeps `instruction` allocated during the call
            total += weights[(first + i) * stride] * registers[_BATCH_ROW_COUNT + i]
    result[0] = total
