"""The probability that a Poisson, binomial or negative binomial count lies in a short interval.

These families have the recursion f(k + 1) = f(k)·(α + βk)/(k + 1) (Panjer 1981):

    Poisson(λ)          α = λ              β = 0
    Binomial(n, p)      α = np/(1 − p)     β = −p/(1 − p)
    NegBin(r, π)        α = r(1 − π)       β = 1 − π

For small limits, summing it is many times cheaper than incomplete gamma and beta functions, and
gives exact derivatives. An upper tail is the complement of a sum, unless that would cancel.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive, reciprocal, stack, unpack_vector
from jagslite.ir.functions import clip, exp, log, softplus
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.library import discrete
from jagslite.library.distribution_batch import Distribution
from jagslite.library.odds import build_odds_against
from jagslite.library.special import log1p, log_complement

FAMILIES = discrete.POISSON, discrete.BINOMIAL, discrete.NEGATIVE_BINOMIAL, discrete.GAMMA_POISSON
MAX_LIMIT = 200  # of an interval; the cost of the sum grows with it
_MIN_COMPLEMENT = 1e-3  # below which an upper tail is summed directly
_MAX_SUMMED_RATIO = 0.999  # the largest β for which an upper tail can be summed
_TAIL_TOLERANCE = 1e-15
_MAX_TERM, _MAX_LOG_ODDS = 1e100, 400.0  # so that one more factor cannot overflow
_LOG_MASS, _LOG_ZERO_PARTIAL, _ALPHA_PARTIAL, _BETA_PARTIAL, _RESULT_SIZE = range(5)


@jit_helper
def _sum_terms(alpha: float, beta: float, low: float, high: float) -> tuple[float, float, float]:
    """Return log Σ f(k)/f(0) over `low` ≤ k ≤ `high`, and its derivatives in α and β."""
    k, term, log_scale, alpha_score, beta_score = 0.0, 1.0, 0.0, 0.0, 0.0
    total, alpha_total, beta_total = 0.0, 0.0, 0.0
    while True:
        if low <= k <= high:
            total += term
            alpha_total += term * alpha_score
            beta_total += term * beta_score
        factor = alpha + beta * k
        if k >= high or not factor > 0.0 or not term >= _TAIL_TOLERANCE * total:
            break
        alpha_score, beta_score = alpha_score + 1.0 / factor, beta_score + k / factor
        k += 1.0
        term *= factor / k
        if term > _MAX_TERM or (total == 0.0 and term < 1.0 / _MAX_TERM):
            log_scale += math.log(term)
            total, alpha_total, beta_total = total / term, alpha_total / term, beta_total / term
            term = 1.0
    if not total > 0.0:
        return -math.inf, 0.0, 0.0
    return log_scale + math.log(total), alpha_total / total, beta_total / total


def _propagate_adjoint(
    result: Floats,
    recursion: Floats,
    low: Floats,
    high: Floats,
    result_adjoint: Floats,
    recursion_adjoint: Floats,
    low_adjoint: Floats,
    high_adjoint: Floats,
) -> None:
    for k in range(len(recursion)):
        recursion_adjoint[k] += result_adjoint[_LOG_MASS] * result[_LOG_ZERO_PARTIAL + k]


@primitive(op.ARRAY, reverse=_propagate_adjoint)
def _sum_interval(result: Floats, recursion: Floats, low: Floats, high: Floats) -> None:
    """Write log P(`low` ≤ X ≤ `high`), and its derivatives in `recursion`: log f(0), α and β."""
    log_zero, alpha, beta = recursion[0], recursion[1], recursion[2]
    is_tail = high[0] == math.inf
    first, last = (0.0, low[0] - 1.0) if is_tail else (low[0], high[0])
    log_sum, alpha_partial, beta_partial = _sum_terms(alpha, beta, first, last)
    log_mass, factor = log_zero + log_sum, 1.0
    if is_tail:
        complement = -math.expm1(log_mass)
        if complement < _MIN_COMPLEMENT and beta < _MAX_SUMMED_RATIO:
            log_sum, alpha_partial, beta_partial = _sum_terms(alpha, beta, low[0], math.inf)
            log_mass = log_zero + log_sum
        else:
            log_mass, factor = math.log(complement), 1.0 - 1.0 / complement
    result[_LOG_MASS], result[_LOG_ZERO_PARTIAL] = log_mass, factor
    result[_ALPHA_PARTIAL], result[_BETA_PARTIAL] = factor * alpha_partial, factor * beta_partial


def build_recursion(distribution: Distribution) -> tuple[Expr, Expr, Expr]:
    """Return log f(0), α and β of a distribution in `FAMILIES`."""
    spec, (first, *others) = distribution.spec, distribution.arguments
    if spec is discrete.POISSON:
        return -first, first, first.wrap_operand(np.zeros(1))
    size = others[0]
    if spec is discrete.BINOMIAL:
        log_odds = clip(log(first) - log_complement(first), -math.inf, _MAX_LOG_ODDS)
        odds = exp(log_odds)
        return -(size * softplus(log_odds)), size * odds, -odds
    is_mean = spec is discrete.GAMMA_POISSON
    odds = first * reciprocal(size) if is_mean else build_odds_against(first)[1]
    beta = odds * reciprocal(1.0 + odds)
    return -(size * log1p(odds)), size * beta, beta


def get_short_limits(
    distribution: Distribution, lower: Expr | None, upper: Expr | None
) -> tuple[Floats, Floats] | None:
    """Return the integer limits of each interval if this module can sum them all, or else None."""
    is_truncated = distribution.lower is not None or distribution.upper is not None
    if distribution.spec not in FAMILIES or is_truncated:
        return None
    low = np.zeros(1) if lower is None else np.maximum(np.ceil(lower.values), 0.0)
    high = np.full(1, np.inf) if upper is None else np.floor(upper.values)
    is_short = (low <= MAX_LIMIT) & ((high <= MAX_LIMIT) | (high == np.inf))  # False for NaN
    return (low, high) if is_short.all() else None


def build_log_mass(distribution: Distribution, low: Floats, high: Floats) -> Expr:
    """Return log P(`low` ≤ X ≤ `high`), or −∞ for an invalid parameter."""
    recursion = stack(build_recursion(distribution)).pack_vector()
    result = _sum_interval.call_packed(recursion, low, high, width=_RESULT_SIZE)
    constraints = (term for _, term in distribution.build_parameter_constraints())
    return sum(constraints, unpack_vector(result, 1)[:, 0])
