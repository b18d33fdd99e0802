"""Products of a wide data matrix with a vector of nodes, as one node for each row.

As a sum, such a product has an operand for each entry of the matrix. A `multiply_row` node instead
refers to the matrix by address. It has no gradient, and only the recognition of a spike-and-slab
regression can analyse it. Within `keep_matrices_intact`, a graph uses it wherever it can.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, get_operand, primitive
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.jit.pointers import Floats, Ints, cast_to_floats

_MIN_COLUMN_COUNT = 64
_is_enabled = ContextVar("keeps_matrices_intact", default=False)


class _DataMatrix(NamedTuple):
    address: int
    values: Floats


class MatrixProduct(NamedTuple):
    """The nodes at `indices` of some array are `matrix[rows] @ vector`."""

    indices: Ints
    matrix: Floats
    rows: Ints
    vector: Ints


@contextmanager
def keep_matrices_intact() -> Iterator[None]:
    token = _is_enabled.set(True)
    try:
        yield
    finally:
        _is_enabled.reset(token)


@primitive(op.ARRAY)
def multiply_row(result: Floats, address: Floats, row: Floats, vector: Floats) -> None:
    matrix, first, total = cast_to_floats(int(address[0])), int(row[0]) * len(vector), 0.0
    for j in range(len(vector)):
        if matrix[first + j] != 0.0:  # 0 times anything is 0
            total += matrix[first + j] * vector[j]
    result[0] = total


def is_intact_product(function_name: str) -> bool:
    """Return whether calls of `function_name` should be offered to `build_matrix_product`."""
    return function_name in ("inprod", "%*%") and _is_enabled.get()


def build_matrix_product(function_name: str, matrix: Expr, vector: Expr) -> Expr | None:
    """Return the call as `multiply_row` nodes, or None if it is not such a product.

    The first axis of `matrix` and of `vector` is the loop iteration.
    """
    if len(matrix.shape) == 2 and matrix.shape[0] == 1:
        matrix, vector = vector, matrix
        is_valid = len(matrix.shape) == 2
    else:
        is_valid = len(matrix.shape) == 2 or (function_name == "%*%" and matrix.shape[:-2] == (1,))
    if not is_valid or not matrix.is_constant:
        return None
    products = build_row_products(matrix.values.reshape(-1, matrix.shape[-1]), vector)
    return products and products.reshape(*matrix.shape[:-1])


def build_row_products(matrix: Floats, vector: Expr) -> Expr | None:
    """Return a `multiply_row` node for each row of `matrix`, or None if sums suit it better."""
    dag, (row_count, width) = vector.dag, matrix.shape
    if vector.shape != (1, width) or width < _MIN_COLUMN_COUNT:
        return None
    if np.isin(vector.refs[vector.is_symbolic], dag.variables).all():  # ordinary coefficients
        return None
    values = np.ascontiguousarray(matrix, float)
    dag.retained_arrays.append(_DataMatrix(values.ctypes.data, values))
    rows = vector.wrap_operand(np.arange(row_count, dtype=float))
    return multiply_row(float(values.ctypes.data), rows, vector.pack_vector())


def find_matrix_products(dag: ExpressionGraph, refs: Ints) -> list[MatrixProduct]:
    """Return the `multiply_row` nodes among `refs`, grouped by matrix and vector."""
    indices = np.flatnonzero(multiply_row.matches(Expr(dag, refs)))
    if not len(indices):
        return []
    addresses, rows, vectors = (get_operand(Expr(dag, refs[indices]), k) for k in range(3))
    products = []
    matrices = {x.address: x.values for x in dag.retained_arrays if isinstance(x, _DataMatrix)}
    for address, matrix in matrices.items():
        has_matrix = addresses.values == address
        for vector in np.unique(vectors.refs[has_matrix]):
            selected = has_matrix & (vectors.refs == vector)
            elements = dag.get_operands(vector, np.arange(matrix.shape[1]))
            row_indices = rows.values[selected].astype(np.int64)
            products.append(MatrixProduct(indices[selected], matrix, row_indices, elements))
    return products
