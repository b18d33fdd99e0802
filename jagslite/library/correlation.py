"""The LKJ distribution of a correlation matrix (Lewandowski, Kurowicka and Joe 2009).

A correlation matrix R = LLᵀ of order p is determined by its partial correlations z[i, j], i > j:
L[i, j] = z[i, j] ∏ √(1 - z[i, k]²) over k < j, with z[i, i] = 1. Under a density proportional to
det(R)^(η - 1) they are independent, and (1 + z[i, j])/2 is dbeta(b, b) with b = η + (p - 1 - j)/2,
where j counts from 1.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr
from jagslite.ir.functions import (
    exp,
    ilogit,
    log,
    log_add_exp,
    require_nonnegative,
    softplus,
    sqrt,
    square,
)
from jagslite.ir.refs import ONE
from jagslite.jit.pointers import Ints
from jagslite.library import random_variates
from jagslite.library.formulas import LOG_2
from jagslite.library.matrices import logdet
from jagslite.library.multivariate import DEFINITE_VALUE, get_diagonal
from jagslite.library.special import log_rising_factorial
from jagslite.library.specs import (
    POSITIVE,
    Condition,
    DistributionSpec,
    Parameter,
    ShapeError,
    StreamIdAllocator,
)

# Below this Lᵢᵢ², rounding in the inverse of a correlation matrix creates false modes.
MIN_PIVOT = 1e-12
_TOLERANCE = 1e-6
_MAX_ORDER = 200  # the expressions have O(p³) operands


def build_log_complements(u: Expr) -> Expr:
    """Return log(1 - z²) for z = tanh(`u`)."""
    return 2.0 * (u - softplus(2.0 * u) + LOG_2)


def build_correlation_factor(u: Expr, order: int) -> Expr:
    """Return L, given atanh(z) of shape (batch, pairs) in the order of `np.tril_indices`."""
    i, j = np.tril_indices(order, -1)
    partial_correlations = u.wrap_operand(np.tile(np.eye(order), (u.shape[0], 1, 1)))
    partial_correlations.refs[:, i, j] = (2.0 * ilogit(2.0 * u) - 1.0).refs
    log_complements = u.wrap_operand(np.zeros(partial_correlations.shape))
    log_complements.refs[:, i, j] = build_log_complements(u).refs
    log_lengths = log_complements[:, :, None].dot(0.5 * np.tri(order, k=-1))
    return partial_correlations * exp(log_lengths)


def build_correlation_matrix(factor: Expr) -> Expr:
    """Return LLᵀ for L = `factor`, with a diagonal of exactly 1."""
    i, j = np.tril_indices(factor.shape[1], -1)
    refs = np.full(factor.shape, ONE)
    refs[:, i, j] = refs[:, j, i] = factor[:, i].dot(factor[:, j]).refs
    return Expr(factor.dag, refs)


def regularize_factor(factor: Expr, log_pivots: Expr) -> tuple[Expr, Expr]:
    """Return L and log Lᵢᵢ² for i > 0, with each pivot raised to (1 − ε)·Lᵢᵢ² + ε.

    ε is `MIN_PIVOT`. The rows keep a length of 1.
    """
    k = np.arange(1, factor.shape[1])
    log_pivots = log_add_exp(log_pivots + math.log1p(-MIN_PIVOT), math.log(MIN_PIVOT))
    refs = (factor * math.sqrt(1.0 - MIN_PIVOT)).refs.copy()
    refs[:, 0, 0], refs[:, k, k] = ONE, exp(0.5 * log_pivots).refs
    return Expr(factor.dag, refs), log_pivots


def build_pivot_exponents(spec: DistributionSpec, eta: Expr, order: int) -> Expr:
    """Return the exponent of each Lᵢᵢ² for i > 0 in the density of `spec`, as (batch, i)."""
    jacobian_exponents = 0.5 * np.arange(order - 2.0, -1.0, -1.0)
    return eta[:, None] - 1.0 + jacobian_exponents * (spec is LKJ_FACTOR)


def is_factorized(x: Expr, roots: Ints) -> bool:
    """Return whether `roots` apply a matrix operation other than logdet(`x`) to a function of `x`.

    Only such an operation needs the pivots of `x` to exceed `MIN_PIVOT`. A square root counts as
    one, since a small matrix may be factorised element by element.
    """
    dag, log_determinants = x.dag, logdet(x).refs
    square_roots = np.flatnonzero(dag.code[: len(dag)] == sqrt.code)
    nodes = dag.exclude_nodes(
        np.append(dag.find_nodes_with_flags(op.ARRAY), square_roots), log_determinants
    )
    is_between = dag.mark_descendants(x.refs[x.is_symbolic]) & dag.mark_ancestors(roots)
    return bool(is_between[nodes].any())


def transpose_matrices(x: Expr) -> Expr:
    return x.rearrange(lambda refs: refs.swapaxes(1, 2))


def _get_order(eta: Expr, p: Expr) -> int:
    order = p.values.flat[0]
    if not ((p.values == order).all() and 2 <= order <= _MAX_ORDER and order % 1 == 0):
        raise ShapeError(f"the order p must be a constant integer from 2 to {_MAX_ORDER}")
    return int(order)


def _build_log_normalizer(eta: Expr, order: int) -> Expr:
    """Return the logarithm of ∏ B(η + (m - 1)/2, 1/2)^m over m = 1, …, `order` - 1."""
    m = np.arange(1.0, order)
    return (0.5 * math.log(math.pi) - log_rising_factorial(eta[:, None] + 0.5 * (m - 1), 0.5)).dot(
        m
    )


def _build_factor_density(x: Expr, eta: Expr, p: Expr) -> Expr:
    order = _get_order(eta, p)
    exponents = 2.0 * build_pivot_exponents(LKJ_FACTOR, eta, order)
    return exponents.dot(log(get_diagonal(x)[:, 1:])) - _build_log_normalizer(eta, order)


def _draw_factor(allocate_ids: StreamIdAllocator, eta: Expr, p: Expr) -> Expr:
    order = _get_order(eta, p)
    columns = np.tril_indices(order, -1)[1]
    shapes = eta[:, None] + 0.5 * (order - 2.0 - columns)
    first, second = (random_variates.log_gamma(allocate_ids(len(columns)), shapes) for _ in "12")
    return build_correlation_factor(0.5 * (first - second), order)


def _build_identity(eta: Expr, p: Expr) -> Expr:
    return eta.wrap_operand(np.eye(_get_order(eta, p))[None])


def _require_near_zero(x: Expr) -> Expr:
    return require_nonnegative(_TOLERANCE**2 - square(x))


_PARAMETERS = (Parameter("eta", "shape", POSITIVE), Parameter("p", "order"))

LKJ = DistributionSpec(
    "dlkj",
    "LKJ: a p by p correlation matrix, with density proportional to det(x)^(eta - 1)",
    _PARAMETERS,
    lambda x, eta, p: (eta - 1.0) * logdet(x) - _build_log_normalizer(eta, _get_order(eta, p)),
    aliases=("dlkj_corr",),
    rank=2,
    geometry="correlation",
    get_size=_get_order,
    value_conditions=(
        *DEFINITE_VALUE,
        Condition(
            "the value must have a diagonal of 1",
            lambda x, *_: _require_near_zero(get_diagonal(x) - 1.0),
        ),
    ),
    support_point=_build_identity,
    draw=lambda *arguments: build_correlation_matrix(_draw_factor(*arguments)),
)

LKJ_FACTOR = DistributionSpec(
    "dlkj_corr_cholesky",
    "The upper triangular x for which t(x) %*% x is dlkj(eta, p)",
    _PARAMETERS,
    _build_factor_density,
    rank=2,
    geometry="correlation_factor",
    get_size=_get_order,
    value_conditions=(
        Condition(
            "the value must be upper triangular",
            lambda x, *_: _require_near_zero(x[:, np.tri(x.shape[1], k=-1, dtype=bool)]),
        ),
        Condition(
            "the value must have columns of length 1",
            lambda x, *_: _require_near_zero(square(transpose_matrices(x)).sum() - 1.0),
            implied=True,
        ),
    ),
    support_point=_build_identity,
    draw=lambda *arguments: transpose_matrices(_draw_factor(*arguments)),
)

DISTRIBUTIONS = (LKJ, LKJ_FACTOR)
