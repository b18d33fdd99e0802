"""A symmetric matrix A = LLᵀ as one node that holds its Cholesky factor, and operations on it.

The node's values are log det A and then Lᵀ. The adjoint of the entries of Lᵀ stands for that of the
upper triangle of A, since each operation differentiates with respect to A itself (Giles 2008,
"Collected matrix derivative results for forward and reverse mode algorithmic differentiation"):
    d log det A = tr(A⁻¹ dA),    d(A⁻¹b) = A⁻¹(db − dA·A⁻¹b).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, unpack_vector
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, offset_pointer
from jagslite.library.blocked_cholesky import (
    add_lower_product,
    add_upper_product,
    factorize_in_place,
    get_pointer,
    invert_factorized,
    solve_in_place,
)
from jagslite.library.matrix_loops import fill
from jagslite.library.scipy_kernels import lapack_primitive
from jagslite.numerics.vector_operations import add_scaled


def _factorize(factor: Floats, off_diagonal: Floats, diagonal: Floats) -> None:
    n, source = len(diagonal), get_pointer(off_diagonal)
    for i in range(n):
        row = offset_pointer(get_pointer(factor), 1 + i * n)
        for j in range(i):
            row[j] = 0.0
        row[i] = diagonal[i]
        for j in range(n - i - 1):
            row[i + 1 + j] = source[j]
        source = offset_pointer(source, n - i - 1)
    factor[0] = factorize_in_place(factor[1:], n)
    if math.isnan(factor[0]):
        fill(factor, math.nan)


def _reverse_factorize(
    factor: Floats, off_diagonal: Floats, diagonal: Floats,
    dfactor: Floats, doff_diagonal: Floats, ddiagonal: Floats,
) -> None:  # fmt: skip
    n, target = len(diagonal), get_pointer(doff_diagonal)
    inverse = np.empty(n * n)
    if dfactor[0] != 0.0:
        invert_factorized(inverse, factor[1:], n)
    for i in range(n):
        ddiagonal[i] += dfactor[1 + i * n + i]
        add_scaled(target, 1.0, offset_pointer(get_pointer(dfactor), 2 + i * n + i), n - i - 1)
        if dfactor[0] != 0.0:
            row = offset_pointer(get_pointer(inverse), i * n + i + 1)
            add_scaled(target, 2.0 * dfactor[0], row, n - i - 1)
            ddiagonal[i] += dfactor[0] * inverse[i * n + i]
        target = offset_pointer(target, n - i - 1)


@jit_helper(forceinline=True)
def _get_triangle(factor: Floats) -> Floats:
    triangle: Floats = offset_pointer(get_pointer(factor), 1)
    return triangle


def _solve(x: Floats, factor: Floats, b: Floats) -> None:
    for i in range(len(b)):
        x[i] = b[i]
    solve_in_place(get_pointer(x), _get_triangle(factor), len(b))


@jit_helper
def _solve_adjoint(factor: Floats, dx: Floats, db: Floats) -> Floats:
    """Add A⁻¹dx to `db`, and return it."""
    solution = np.empty(len(dx))
    for i in range(len(dx)):
        solution[i] = dx[i]
    solve_in_place(get_pointer(solution), _get_triangle(factor), len(dx))
    for i in range(len(dx)):
        db[i] += solution[i]
    return solution


def _reverse_solve(
    x: Floats, factor: Floats, b: Floats, dx: Floats, dfactor: Floats, db: Floats
) -> None:
    n, solution = len(b), _solve_adjoint(factor, dx, db)
    for i in range(n):
        row = offset_pointer(_get_triangle(dfactor), i * n + i + 1)
        add_scaled(row, -solution[i], offset_pointer(get_pointer(x), i + 1), n - i - 1)
        add_scaled(row, -x[i], offset_pointer(get_pointer(solution), i + 1), n - i - 1)
        dfactor[1 + i * n + i] -= solution[i] * x[i]


def _reverse_solve_in_vector(
    x: Floats, factor: Floats, b: Floats, dx: Floats, dfactor: Floats, db: Floats
) -> None:
    _solve_adjoint(factor, dx, db)


def _reverse_multiply_lower(
    y: Floats, factor: Floats, x: Floats, dy: Floats, dfactor: Floats, dx: Floats
) -> None:
    add_upper_product(get_pointer(dx), _get_triangle(factor), get_pointer(dy), len(x))


@lapack_primitive(op.ARRAY, reverse=_reverse_multiply_lower)
def _multiply_lower(y: Floats, factor: Floats, x: Floats) -> None:
    fill(y, 0.0)
    add_lower_product(get_pointer(y), _get_triangle(factor), get_pointer(x), len(x))


def _reverse_multiply_upper(
    y: Floats, factor: Floats, x: Floats, dy: Floats, dfactor: Floats, dx: Floats
) -> None:
    add_lower_product(get_pointer(dx), _get_triangle(factor), get_pointer(dy), len(x))


@lapack_primitive(op.ARRAY, reverse=_reverse_multiply_upper)
def _multiply_upper(y: Floats, factor: Floats, x: Floats) -> None:
    fill(y, 0.0)
    add_upper_product(get_pointer(y), _get_triangle(factor), get_pointer(x), len(x))


# Each pair is indexed by whether the matrix is differentiated.
_FACTORIZE = (
    lapack_primitive(op.ARRAY)(_factorize),
    lapack_primitive(op.ARRAY, reverse=_reverse_factorize)(_factorize),
)
_SOLVE = (
    lapack_primitive(op.ARRAY, reverse=_reverse_solve_in_vector)(_solve),
    lapack_primitive(op.ARRAY, reverse=_reverse_solve)(_solve),
)


class CholeskyFactor(NamedTuple):
    """The factor of one matrix. All results are NaN unless the matrix is positive definite.

    Vectors are along the last axis. Without `has_gradient`, the planner gives the ancestors of the
    matrix a sampler that needs no gradient, and a gradient in the vectors takes O(n²) operations.
    """

    node: Expr
    has_gradient: bool

    @staticmethod
    def from_matrix(matrix: Expr, diagonal: Expr, has_gradient: bool) -> "CholeskyFactor":
        """Factorise the matrix that has the upper triangle of `matrix`, and `diagonal`."""
        n = diagonal.shape[0]
        # A packed vector cannot be empty, so a 1 × 1 matrix passes an entry that is not read.
        off_diagonal = matrix[np.triu_indices(n, 1)] if n > 1 else diagonal
        node = _FACTORIZE[has_gradient].call_packed(
            off_diagonal.pack_vector(), diagonal.pack_vector(), width=1 + n * n
        )
        return CholeskyFactor(node, has_gradient)

    @property
    def log_determinant(self) -> Expr:
        """log det A, of shape (1,)."""
        return unpack_vector(self.node, 1)

    def solve(self, b: Expr) -> Expr:
        """Return A⁻¹b."""
        return _SOLVE[self.has_gradient](self.node, b.pack_vector(), shape=b.shape[-1:])

    def split_inverse(self, b: Expr) -> tuple[Expr, Expr]:
        """Return Pb and Rb, for some matrices with PᵀR = A⁻¹."""
        return b, self.solve(b)

    def multiply(self, x: Expr, transposed: bool = False) -> Expr:
        """Return Lx or Lᵀx. These have no derivative with respect to the matrix."""
        operation = _multiply_upper if transposed else _multiply_lower
        return operation(self.node, x.pack_vector(), shape=x.shape[-1:])
