"""Operations on batches of square matrices, of shape (batch, k, k).

Each operation has a version for small matrices, in compiled loops, and one that calls LAPACK. The
version is chosen while the graph is built, so that a model with small matrices never loads SciPy.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, Primitive, concatenate, get_operand, primitive, unpack_vector
from jagslite.ir.functions import log
from jagslite.jit.pointers import Floats
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal
from jagslite.library import matrix_lapack, matrix_loops
from jagslite.library.formulas import fold_constants
from jagslite.library.matrix_loops import (
    add_scaled,
    compute_exponential,
    fill,
    get_order,
    solve_transposed,
    transpose,
)
from jagslite.library.products import split_products
from jagslite.library.random_variates import MIN_POSITIVE_DRAW
from jagslite.library.scipy_kernels import lapack_primitive

MIN_LAPACK_ORDER = 24
_EXPONENTIAL_COST = 800  # in operands, for a matrix of order 3 or 4
# A constant is computed once, so LAPACK must also repay the time that SciPy takes to import.
_MIN_LAPACK_ORDER_OF_CONSTANT = 400


class _MatrixOperations:
    """The primitives that are built on one implementation of the factorisations."""

    def __init__(
        self, backend: ModuleType, declare: Callable[..., Callable[[Any], Primitive]]
    ) -> None:
        factorize_cholesky, multiply = backend.factorize_cholesky, backend.multiply
        invert_symmetric, invert_general = backend.invert_symmetric, backend.invert_general

        def reverse_logdet(y: Floats, a: Floats, dy: Floats, da: Floats) -> None:
            inverted = np.empty(len(a))
            invert_symmetric(inverted, a)
            add_scaled(da, dy[0], inverted)

        def cholesky_logdet(result: Floats, a: Floats) -> None:
            n, factor = get_order(a), np.empty(len(a))
            result[0] = math.nan
            if factorize_cholesky(a, factor):
                result[0] = 0.0
                for i in range(n):
                    result[0] += 2.0 * math.log(factor[i * n + i])

        def reverse_inverse(y: Floats, a: Floats, dy: Floats, da: Floats) -> None:
            """Accumulate dA = -Yᵀ dY Yᵀ."""
            if y[0] == y[0]:
                transposed = transpose(y)
                add_scaled(da, -1.0, multiply(multiply(transposed, dy), transposed))

        def cholesky_inverse(result: Floats, a: Floats) -> None:
            invert_symmetric(result, a)

        def general_inverse(result: Floats, a: Floats) -> None:
            invert_general(result, a)

        def reverse_determinant(y: Floats, a: Floats, dy: Floats, da: Floats) -> None:
            inverted = np.empty(len(a))
            invert_general(inverted, a)
            add_scaled(da, dy[0] * y[0], transpose(inverted))

        def determinant(result: Floats, a: Floats) -> None:
            result[0] = invert_general(np.empty(len(a)), a)

        def reverse_exponential(y: Floats, a: Floats, dy: Floats, da: Floats) -> None:
            """Accumulate the upper right block of exp [[Aᵀ, dY], [0, Aᵀ]] (Higham 2008, 10.6)."""
            n, block, norm = get_order(a), np.empty(4 * len(a)), 0.0
            fill(block, 0.0)
            for value in dy:
                norm += abs(value)
            if norm == 0.0:
                return
            for k in range(len(a)):
                i, j = k // n, k % n
                block[2 * n * i + j] = block[2 * n * (n + i) + n + j] = a[j * n + i]
                block[2 * n * i + n + j] = dy[k] / norm
            block = compute_exponential(block, multiply)
            for k in range(len(a)):
                da[k] += norm * block[2 * n * (k // n) + n + k % n]

        def exponential(result: Floats, a: Floats) -> None:
            fill(result, 0.0)
            add_scaled(result, 1.0, compute_exponential(a, multiply))

        def normal_noise(generator: Generator, result: Floats, precision: Floats) -> None:
            factor = np.empty(len(precision))
            if not factorize_cholesky(precision, factor):
                fill(result, math.nan)
                return
            for i in range(len(result)):
                result[i] = draw_standard_normal(generator)
            solve_transposed(factor, result, 0)

        def wishart(generator: Generator, result: Floats, rate: Floats, degrees: Floats) -> None:
            """Draw L⁻ᵀ B Bᵀ L⁻¹, where L Lᵀ is `rate` (Bartlett's decomposition)."""
            n, factor, columns = get_order(rate), np.empty(len(rate)), np.empty(len(rate))
            if not (factorize_cholesky(rate, factor) and n - 1 < degrees[0] < math.inf):
                fill(result, math.nan)
                return
            fill(columns, 0.0)
            for j in range(n):
                chi_square = 2.0 * draw_standard_gamma(generator, 0.5 * (degrees[0] - j))
                columns[j * n + j] = math.sqrt(max(chi_square, MIN_POSITIVE_DRAW))
                for i in range(j + 1, n):
                    columns[j * n + i] = draw_standard_normal(generator)
                solve_transposed(factor, columns, j * n)
            fill(result, 0.0)
            add_scaled(result, 1.0, multiply(transpose(columns), columns))

        self.logdet = declare(op.ARRAY, reverse=reverse_logdet)(cholesky_logdet)
        self.inverse = declare(op.ARRAY, reverse=reverse_inverse)(cholesky_inverse)
        self.general_inverse = declare(op.ARRAY, reverse=reverse_inverse)(general_inverse)
        self.determinant = declare(op.ARRAY, reverse=reverse_determinant)(determinant)
        self.exponential = declare(
            op.ARRAY, reverse=reverse_exponential, extra_cost=_EXPONENTIAL_COST
        )(exponential)
        self.normal_noise = declare(op.ARRAY | op.RANDOM)(normal_noise)
        self.wishart = declare(op.ARRAY | op.RANDOM)(wishart)


_LOOP_OPERATIONS = _MatrixOperations(matrix_loops, primitive)
_LAPACK_OPERATIONS = _MatrixOperations(matrix_lapack, lapack_primitive)


def _reverse_invert_with_logdet(y: Floats, a: Floats, dy: Floats, da: Floats) -> None:
    """Accumulate dA = −Y dY Y − Y d(log det Y)."""
    inverted = y[: len(a)]
    if y[0] == y[0]:
        product = matrix_lapack.multiply(inverted, dy[: len(a)])
        add_scaled(da, -1.0, matrix_lapack.multiply(product, inverted))
        add_scaled(da, -dy[len(a)], inverted)


@lapack_primitive(op.ARRAY, reverse=_reverse_invert_with_logdet)
def _invert_with_logdet(result: Floats, a: Floats) -> None:
    """Write Y = a⁻¹ and then log det Y, from one factorisation."""
    result[len(a)] = -matrix_lapack.invert_symmetric(result[: len(a)], a)


def _select_operations(a: Expr, is_random: bool = False) -> _MatrixOperations:
    order = a.shape[-1]
    uses_lapack = order >= MIN_LAPACK_ORDER and (
        is_random or order >= _MIN_LAPACK_ORDER_OF_CONSTANT or a.is_symbolic.any()
    )
    return _LAPACK_OPERATIONS if uses_lapack else _LOOP_OPERATIONS


def _symmetrize(a: Expr) -> Expr:
    """Return `a` with its lower triangle replaced by the nodes of its upper triangle."""
    upper = np.tri(a.shape[-1], dtype=bool).T
    return a.rearrange(lambda refs: np.where(upper, refs, refs.swapaxes(-1, -2)))


class ScaledInverse(NamedTuple):
    """A batch of matrices `scale`·inverse(`matrix`)."""

    scale: Expr
    matrix: Expr
    log_determinant: Expr  # of inverse(`matrix`)


def match_scaled_inverse(a: Expr) -> ScaledInverse | None:
    """Return the parts of `a`, if it is a large symbolic inverse times a non-negative scalar."""
    dag, n = a.dag, a.shape[-1]
    if n < MIN_LAPACK_ORDER or not a.is_symbolic.all():
        return None
    factors = [split_products(a[k].reshape(-1)) for k in range(a.shape[0])]
    if any(f.varying.shape[1] != 1 or (f.weights != f.weights[0]).any() for f in factors):
        return None
    entries = np.reshape([f.varying for f in factors], a.shape)
    scale = concatenate([f.scalar * f.weights[0] for f in factors])
    if (dag.get_codes(entries) != op.ELEMENT).any() or (dag.get_bounds(scale.refs)[0] < 0).any():
        return None
    node = get_operand(Expr(dag, entries[:, 0, 0]))
    if not _invert_with_logdet.matches(node).all() or (dag.width[node.refs] != n * n + 1).any():
        return None
    inverted, log_determinant = _unpack_inverse(node, n)
    if (inverted.refs != entries).any():
        return None
    matrix = dag.get_operands(get_operand(node).refs[:, None], np.arange(n * n))
    return ScaledInverse(scale, Expr(dag, matrix.reshape(a.shape)), log_determinant)


def _unpack_inverse(node: Expr, n: int) -> tuple[Expr, Expr]:
    """Return the symmetric matrix and the log determinant that `_invert_with_logdet` wrote."""
    values = unpack_vector(node, n * n + 1)
    return _symmetrize(values[:, :-1].reshape(-1, n, n)), values[:, -1]


def logdet(a: Expr) -> Expr:
    """Return the log determinant, or NaN unless `a` is symmetric and positive definite."""
    if parts := match_scaled_inverse(a):
        return parts.log_determinant + float(a.shape[-1]) * log(parts.scale)
    if a.shape[0] == 1 and a.shape[-1] >= MIN_LAPACK_ORDER and a.is_symbolic.any():
        weights, scalar, varying = split_products(a.reshape(-1))
        if not varying.size and a.dag.get_bounds(scalar.refs)[0][0] >= 0:
            constant = logdet(a.wrap_operand(weights.reshape(a.shape)))
            return constant + float(a.shape[-1]) * log(scalar)
    return fold_constants(_select_operations(a).logdet(a.pack_vector(2)), a)


def inverse(a: Expr) -> Expr:
    """Return the inverse, or NaN unless `a` is symmetric and positive definite."""
    n = a.shape[-1]
    if n >= MIN_LAPACK_ORDER and a.is_symbolic.any():
        node = _invert_with_logdet.call_packed(a.pack_vector(2), width=n * n + 1)
        return _unpack_inverse(node, n)[0]
    result = _select_operations(a).inverse(a.pack_vector(2), shape=a.shape[-2:])
    return fold_constants(_symmetrize(result), a)


def invert_with_logdet(a: Expr) -> tuple[Expr, Expr]:
    """Return the inverse and its log determinant. A large matrix is factorised only once."""
    inverted = inverse(a)
    parts = match_scaled_inverse(inverted)
    return inverted, parts.log_determinant if parts else -logdet(a)


def general_inverse(a: Expr) -> Expr:
    """Return the inverse, or NaN if `a` is singular."""
    return fold_constants(
        _select_operations(a).general_inverse(a.pack_vector(2), shape=a.shape[-2:]), a
    )


def determinant(a: Expr) -> Expr:
    return fold_constants(_select_operations(a).determinant(a.pack_vector(2)), a)


def exponential(a: Expr) -> Expr:
    return fold_constants(
        _select_operations(a).exponential(a.pack_vector(2), shape=a.shape[-2:]), a
    )


def draw_normal_noise(stream_ids: Expr, precision: Expr) -> Expr:
    """Return multivariate normal draws with mean 0."""
    operation = _select_operations(precision, is_random=True).normal_noise
    return operation(stream_ids, precision.pack_vector(2), shape=precision.shape[-1:])


def draw_wishart(stream_ids: Expr, rate: Expr, degrees: Expr) -> Expr:
    """Return Wishart draws with mean `degrees` · inverse(`rate`)."""
    operation = _select_operations(rate, is_random=True).wishart
    return _symmetrize(operation(stream_ids, rate.pack_vector(2), degrees, shape=rate.shape[1:]))
