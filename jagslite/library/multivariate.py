"""Distributions of vectors and matrices."""

import math

import numpy as np
from numpy.random import Generator

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive, reciprocal
from jagslite.ir.functions import (
    less,
    log,
    require_nonnegative,
    require_positive,
    require_zero,
    square,
)
from jagslite.ir.refs import ONE, ZERO
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.library import matrices, random_variates, saddle_point
from jagslite.library.continuous import (
    DEGREES_OF_FREEDOM,
    HAS_POSITIVE_WEIGHT,
    draw_mixing_scale,
)
from jagslite.library.discrete import SIZE
from jagslite.library.formulas import LOG_2, LOG_2PI, build_rounded_log, fold_constants, identity
from jagslite.library.incomplete import log_add
from jagslite.library.matrices import inverse, logdet
from jagslite.library.positive import build_gamma_support_point
from jagslite.library.special import lgamma, log1p, log_rising_factorial, logfact
from jagslite.library.specs import (
    NONNEGATIVE,
    POSITIVE,
    Condition,
    DistributionSpec,
    Parameter,
    StreamIdAllocator,
    SupportBound,
)

SIMPLEX_TOLERANCE = 0.0101  # proportions are often recorded to two decimals


def _require_definite(a: Expr, *_: Expr) -> Expr:
    return require_nonnegative(logdet(a) + np.finfo(float).max)


_DEFINITE = (Condition("must be symmetric and positive definite", _require_definite, implied=True),)
DEFINITE_VALUE = (_DEFINITE[0]._replace(phrase=f"the value {_DEFINITE[0].phrase}"),)
_MEAN = Parameter("mu", "mean", rank=1)
_PRECISION = Parameter("Omega", "precision matrix", _DEFINITE, rank=2)


def _build_quadratic_form(r: Expr, omega: Expr) -> Expr:
    """Return rᵀ Ω r / 2, omitting the products with constant zeros of Ω."""
    diagonal = np.arange(r.shape[1])
    i, j = np.nonzero(np.triu((omega.refs != ZERO).any(axis=0), 1))
    return 0.5 * omega[:, diagonal, diagonal].dot(square(r)) + omega[:, i, j].dot(r[:, i] * r[:, j])


NORMAL = DistributionSpec(
    "dmnorm",
    "Multivariate normal with covariance inverse(Omega)",
    (_MEAN, _PRECISION),
    lambda x, mu, omega: (
        0.5 * logdet(omega) - _build_quadratic_form(x - mu, omega) - 0.5 * x.shape[1] * LOG_2PI
    ),
    rank=1,
    support_point=identity,
    draw=lambda allocate_ids, mu, omega: mu + matrices.draw_normal_noise(allocate_ids(), omega),
)


def _build_density_by_covariance(x: Expr, mu: Expr, sigma: Expr) -> Expr:
    omega, log_determinant = matrices.invert_with_logdet(sigma)
    return 0.5 * log_determinant - _build_quadratic_form(x - mu, omega) - 0.5 * x.shape[1] * LOG_2PI


NORMAL_BY_COVARIANCE = DistributionSpec(
    "dmnorm.vcov",
    "Multivariate normal with covariance Sigma",
    (_MEAN, Parameter("Sigma", "covariance matrix", _DEFINITE, rank=2)),
    _build_density_by_covariance,
    rank=1,
    support_point=identity,
    draw=lambda allocate_ids, mu, sigma: (
        mu + matrices.draw_normal_noise(allocate_ids(), inverse(sigma))
    ),
)


def _build_student_density(x: Expr, mu: Expr, omega: Expr, k: Expr) -> Expr:
    half = 0.5 * x.shape[1]
    constant = (
        log_rising_factorial(0.5 * k, half)
        - half * (build_rounded_log(k) + math.log(math.pi))
        + 0.5 * logdet(omega)
    )
    return constant - (0.5 * k + half) * log1p(
        _build_quadratic_form(x - mu, omega) * (2.0 * reciprocal(k))
    )


STUDENT = DistributionSpec(
    "dmt",
    "Multivariate t with scale matrix inverse(Omega)",
    (_MEAN, _PRECISION, DEGREES_OF_FREEDOM),
    _build_student_density,
    rank=1,
    support_point=identity,
    draw=lambda allocate_ids, mu, omega, k: (
        mu
        + matrices.draw_normal_noise(allocate_ids(), omega)
        * draw_mixing_scale(allocate_ids, k)[:, None]
    ),
)


def _build_wishart_kernel(x: Expr, k: Expr) -> Expr:
    """Return the terms of the Wishart log density that do not involve R."""
    p = x.shape[1]
    log_gamma_p = lgamma(0.5 * (k[:, None] - np.arange(p, dtype=float))).sum()
    constant = log_gamma_p + (0.5 * p * LOG_2) * k + 0.25 * p * (p - 1) * math.log(math.pi)
    return (0.5 * k - 0.5 * (p + 1)) * logdet(x) - constant


def get_diagonal(a: Expr) -> Expr:
    return a.rearrange(lambda refs: refs.diagonal(axis1=1, axis2=2))


def _build_diagonal_matrix(d: Expr) -> Expr:
    return d.rearrange(lambda refs: np.where(np.eye(d.shape[1], dtype=bool), refs[:, None], ZERO))


def _build_wishart_density(x: Expr, r: Expr, k: Expr) -> Expr:
    trace = r.reshape(r.shape[0], -1).dot(x.reshape(x.shape[0], -1))
    return _build_wishart_kernel(x, k) - 0.5 * trace + (0.5 * k) * logdet(r)


WISHART = DistributionSpec(
    "dwish",
    "Wishart with mean k inverse(R)",
    (Parameter("R", "matrix", _DEFINITE, rank=2), Parameter("k", "degrees of freedom")),
    _build_wishart_density,
    rank=2,
    geometry="positive_definite",
    parameter_conditions=(
        Condition(
            "the degrees of freedom k must exceed the number of rows of R less 1",
            lambda r, k: require_positive(k - (r.shape[1] - 1.0)),
        ),
    ),
    value_conditions=DEFINITE_VALUE,
    support_point=lambda r, k: _build_diagonal_matrix(
        build_gamma_support_point(0.5 * k[:, None], 0.5 * get_diagonal(r))
    ),
    draw=lambda allocate_ids, r, k: matrices.draw_wishart(allocate_ids(), r, k),
)


def _build_scaled_wishart_density(x: Expr, s: Expr, k: Expr) -> Expr:
    """Return dwish(diag(2 k a), k + p - 1), integrated over a[i] ~ dgamma(1/2, 1/s[i]²)."""
    p = x.shape[1]
    nu = k + (p - 1.0)
    row_constant = (0.5 * nu) * (log(k) + LOG_2) + lgamma(0.5 * nu + 0.5) - 0.5 * math.log(math.pi)
    rates = log(k[:, None] * get_diagonal(x) + reciprocal(square(s))).sum()
    return (
        _build_wishart_kernel(x, nu)
        + float(p) * row_constant
        - log(s).sum()
        - (0.5 * nu + 0.5) * rates
    )


def _draw_scaled_wishart(allocate_ids: StreamIdAllocator, s: Expr, k: Expr) -> Expr:
    a = random_variates.gamma(allocate_ids(s.shape[1]), 0.5, reciprocal(square(s)))
    return matrices.draw_wishart(
        allocate_ids(), _build_diagonal_matrix(2.0 * k[:, None] * a), k + (s.shape[1] - 1.0)
    )


SCALED_WISHART = DistributionSpec(
    "dscaled.wishart",
    "A precision matrix whose standard deviations are half-t with scales s (Huang and Wand 2013)",
    (Parameter("s", "scales", POSITIVE, rank=1), DEGREES_OF_FREEDOM),
    _build_scaled_wishart_density,
    rank=2,
    geometry="positive_definite",
    value_conditions=DEFINITE_VALUE,
    support_point=lambda s, k: _build_diagonal_matrix(reciprocal(square(s))),
    draw=_draw_scaled_wishart,
)


def _build_dirichlet_density(x: Expr, alpha: Expr) -> Expr:
    if alpha.is_symbolic.any():
        needs_saddle_point = saddle_point.is_concentrated(x, is_proportion=True)
    else:
        needs_saddle_point = saddle_point.is_large(alpha, saddle_point.MAX_ALGEBRAIC_TRIAL_COUNT)
    if needs_saddle_point and (alpha.refs != ZERO).all():
        return saddle_point.log_dirichlet(x, alpha)
    # A structural zero contributes no term, like a shape of 1.
    shapes = alpha.rearrange(lambda refs: np.where(refs == ZERO, ONE, refs))
    return (shapes - 1.0).dot(log(x)) + lgamma(alpha.sum()) - lgamma(shapes).sum()


DIRICHLET = DistributionSpec(
    "ddirch",
    "Dirichlet: proportions that sum to 1; x[j] is 0 where alpha[j] is",
    (Parameter("alpha", "shapes", (*NONNEGATIVE, HAS_POSITIVE_WEIGHT), rank=1),),
    _build_dirichlet_density,
    aliases=("ddirich",),
    rank=1,
    geometry="simplex",
    low=0.0,
    high=1.0,
    upper_bound=SupportBound(
        "must be 0 where alpha is 0", lambda alpha: alpha.wrap_operand(1.0 * (alpha.refs != ZERO))
    ),
    value_conditions=(
        Condition(
            "the values must sum to 1",
            lambda x, alpha: require_nonnegative(SIMPLEX_TOLERANCE**2 - square(x.sum() - 1.0)),
        ),
    ),
    support_point=lambda alpha: alpha * reciprocal(alpha.sum())[:, None],
    draw=lambda allocate_ids, alpha: random_variates.dirichlet(
        allocate_ids(), alpha.pack_vector(), shape=alpha.shape[1:]
    ),
)


@primitive(op.ARRAY | op.DISCONTINUOUS | op.INTEGER, low=0.0)
def _apportion_counts(result: Floats, weights: Floats, size: Floats) -> None:
    """Write integers that are near their expectations and sum to `size`."""
    scale = size[0] / result[-1] if random_variates.accumulate_weights(result, weights) else 0.0
    allocated = 0.0
    for k in range(len(result)):
        result[k] = np.rint(scale * result[k]) - allocated
        allocated += result[k]


_SUMS_TO_SIZE = Condition(
    "the values must sum to the size n", lambda x, p, n: require_zero(x.sum() - n)
)


def _build_multinomial_density(x: Expr, p: Expr, n: Expr) -> Expr:
    if saddle_point.is_large(n, saddle_point.MAX_ALGEBRAIC_TRIAL_COUNT):
        return saddle_point.log_multinomial(x, p * reciprocal(p.sum())[:, None])
    return x.dot(log(p)) - n * log(p.sum()) + logfact(n) - logfact(x).sum()


MULTINOMIAL = DistributionSpec(
    "dmulti",
    "Multinomial: counts of n draws from dcat(p)",
    (Parameter("p", "weights", NONNEGATIVE, rank=1), SIZE),
    _build_multinomial_density,
    aliases=("dmultinom",),
    rank=1,
    discrete=True,
    low=0.0,
    upper_bound=SupportBound("must not exceed the size n", lambda p, n: n[:, None], implied=True),
    parameter_conditions=(
        Condition(
            "the weights p must not all be 0",
            lambda p, n: require_positive(p.sum() + less(n, 0.5)),
            implied=True,
        ),
    ),
    value_conditions=(_SUMS_TO_SIZE,),
    support_point=lambda p, n: _apportion_counts(p.pack_vector(), n, shape=p.shape[1:]),
    draw=lambda allocate_ids, p, n: random_variates.multinomial(
        allocate_ids(), p.pack_vector(), n, shape=p.shape[1:]
    ),
)


@jit_helper
def _compute_log_subset_sums(p: Floats, n: int) -> Floats:
    """Return at [i, m] the log of the sum of the products of all m-subsets of p[i:]."""
    sums = np.empty((len(p) + 1, n + 1))
    for m in range(n + 1):
        sums[len(p), m] = -math.inf if m else 0.0
    for i in range(len(p) - 1, -1, -1):
        sums[i, 0] = 0.0
        for m in range(1, n + 1):
            sums[i, m] = log_add(sums[i + 1, m], math.log(p[i]) + sums[i + 1, m - 1])
    return sums


@jit_helper
def _compute_inclusion_probability(sums: Floats, p: Floats, i: int, remaining_count: int) -> float:
    is_possible = remaining_count > 0 and sums[i, remaining_count] > -math.inf
    return (
        math.exp(math.log(p[i]) + sums[i + 1, remaining_count - 1] - sums[i, remaining_count])
        if is_possible
        else 0.0
    )


def _reverse_log_subset_sum(
    y: Floats, p: Floats, n: Floats, dy: Floats, dp: Floats, _: Floats
) -> None:
    """Accumulate the partial in p[i], which is the inclusion probability of i over p[i]."""
    if dy[0] == 0.0 or not 0 <= n[0] <= len(p):
        return
    sums, remaining_probabilities = _compute_log_subset_sums(p, int(n[0])), np.zeros(int(n[0]) + 1)
    remaining_probabilities[-1] = 1.0
    for i in range(len(p)):
        for m in range(1, len(remaining_probabilities)):
            included = remaining_probabilities[m] * _compute_inclusion_probability(sums, p, i, m)
            remaining_probabilities[m] -= included
            remaining_probabilities[m - 1] += included
            dp[i] += dy[0] * included / p[i]


@primitive(op.ARRAY, reverse=_reverse_log_subset_sum)
def _log_subset_sum(result: Floats, p: Floats, n: Floats) -> None:
    result[0] = _compute_log_subset_sums(p, int(n[0]))[0, -1] if 0 <= n[0] <= len(p) else math.nan


@primitive(op.ARRAY | op.RANDOM | op.INTEGER, low=0.0, high=1.0)
def _draw_subset(generator: Generator, result: Floats, p: Floats, n: Floats) -> None:
    is_valid = 0 <= n[0] <= len(p)
    remaining_count = int(n[0]) if is_valid else 0
    sums = _compute_log_subset_sums(p, remaining_count)
    for i in range(len(p)):
        included = remaining_count == len(
            p
        ) - i or generator.random() < _compute_inclusion_probability(sums, p, i, remaining_count)
        result[i] = included if is_valid else math.nan
        remaining_count -= included


SAMPLE = DistributionSpec(
    "dsample",
    "n ones among zeros, with probability proportional to the product of the chosen p[j]",
    (Parameter("p", "weights", POSITIVE, rank=1), SIZE),
    lambda x, p, n: x.dot(log(p)) - fold_constants(_log_subset_sum(p.pack_vector(), n), p, n),
    rank=1,
    discrete=True,
    low=0.0,
    high=1.0,
    parameter_conditions=(
        Condition(
            "the size n must not exceed the length of p",
            lambda p, n: require_nonnegative(p.shape[1] - n),
        ),
    ),
    value_conditions=(_SUMS_TO_SIZE,),
    support_point=lambda p, n: less(np.arange(p.shape[1], dtype=float), n[:, None]),
    draw=lambda allocate_ids, p, n: _draw_subset(
        allocate_ids(), p.pack_vector(), n, shape=p.shape[1:]
    ),
)

DISTRIBUTIONS = (
    *(NORMAL, NORMAL_BY_COVARIANCE, STUDENT, WISHART, SCALED_WISHART),
    *(DIRICHLET, MULTINOMIAL, SAMPLE),
)
