"""Log densities that stay accurate for very large counts and shapes (Loader 2000).

The algebraic form of a density, such as x log(m) - m - log(x!), is what the planner recognises,
but its terms cancel and leave a rounding error of about 1e-16 x log(x). The forms here are
functions of the deviation x - m instead. They are used only where the data or the constant
parameters show that the algebraic form would be inaccurate.
"""

import math

import numpy as np

from jagslite.ir.expr import Expr, primitive, reciprocal
from jagslite.ir.functions import log
from jagslite.jit.compilation import jit_helper
from jagslite.library.formulas import LOG_2PI
from jagslite.library.special import MAX_ALGEBRAIC_SIZE, digamma_remainder, log1p

# The terms of a binomial or beta density lack the factor log(x), and so can be larger.
MAX_ALGEBRAIC_TRIAL_COUNT = 1e14
_MAX_ESTIMATED_CONCENTRATION = 1e10


def is_large(size: Expr, threshold: float = MAX_ALGEBRAIC_SIZE) -> bool:
    """Return whether the largest constant in `size`, times the batch size, exceeds `threshold`."""
    values = size.values
    return bool(np.fmax.reduce(values, axis=None, initial=0.0) * values.size > threshold)


def is_concentrated(x: Expr, is_proportion: bool = False) -> bool:
    """Return whether the observations `x` vary so little that they imply a very large shape."""
    values = x.values
    if len(values) < 2 or x.is_symbolic.any():
        return False
    with np.errstate(all="ignore"):
        mean = values.mean(axis=0)
        scale = mean * (1.0 - mean if is_proportion else mean)
        return bool((scale * len(values) > _MAX_ESTIMATED_CONCENTRATION * values.var(axis=0)).all())


@jit_helper
def stirling_remainder(x: float) -> float:
    """Return log Γ(x + 1) - (x log(x) - x), for x > 0."""
    if x < 15.0:
        return math.lgamma(x + 1.0) - x * math.log(x) + x
    z = 1.0 / (x * x)
    series = 1 / 12 - z * (1 / 360 - z * (1 / 1260 - z * (1 / 1680)))
    return 0.5 * (LOG_2PI + math.log(x)) + series / x


@jit_helper
def scalar_log_poisson(x: float, mean: float, deviation: float) -> float:
    """Return log(mean^x exp(-mean) / Γ(x + 1)), given an accurate `deviation` = x - mean."""
    if not (x >= 0.0 and mean >= 0.0):
        return math.nan
    if x == 0.0:
        return -mean
    v = deviation / (x + mean)
    if not abs(v) < 0.1:
        return x * (math.log(mean) - math.log(x)) + (x - mean) - stirling_remainder(x)
    series = 0.0
    for k in range(17, 1, -2):  # x log(x / mean) = 2 x artanh(v)
        series = v * v * (series + 1.0 / k)
    return -(deviation * v + 2.0 * (x * v) * series) - stirling_remainder(x)


@primitive()
def _log_poisson_partial(x: float, mean: float, deviation: float) -> float:
    """Return log(mean) - ψ(x + 1), the partial derivative of `_log_poisson` in x."""
    if x + 1.0 < 0.5 * mean:
        return math.log(mean / (x + 1.0)) - digamma_remainder(x + 1.0)
    return -math.log1p((deviation + 1.0) / mean) - digamma_remainder(x + 1.0)


@primitive(partials=lambda y, x, m, d: [_log_poisson_partial(x, m, d), d * reciprocal(m), 0.0])
def _log_poisson(x: float, mean: float, deviation: float) -> float:
    return scalar_log_poisson(x, mean, deviation)


def log_poisson(x: Expr, mean: Expr) -> Expr:
    """Return the Poisson log density at `x`, which need not be an integer."""
    return _log_poisson(x, mean, x - mean)


def log_binomial(x: Expr, y: Expr, p: Expr, q: Expr, deviation: Expr | None = None) -> Expr:
    """Return the log probability of `x` successes and `y` failures, where `q` = 1 - `p`.

    `deviation` is x - (x + y) p, if the caller can compute it more accurately.
    """
    n = x + y
    deviation = x * q - y * p if deviation is None else deviation
    return (
        _log_poisson(x, n * p, deviation)
        + _log_poisson(y, n * q, -deviation)
        - _log_poisson(n, n, 0.0)
    )


def log_multinomial(x: Expr, p: Expr) -> Expr:
    """Return the log probability of the counts `x`, for probabilities `p` that sum to 1."""
    n = x.sum()
    return log_poisson(x, n[:, None] * p).sum() - _log_poisson(n, n, 0.0)


def log_negative_binomial(x: Expr, r: Expr, p: Expr, q: Expr) -> Expr:
    """Return the log probability of `x` failures before success `r`, where `q` = 1 - `p`."""
    return log_binomial(r, x, p, q) - log1p(x * reciprocal(r))


def log_gamma_density(x: Expr, shape: Expr, rate: Expr) -> Expr:
    return log_poisson(shape, rate * x) + log(shape) - log(x)


def _log_beta_factor(a: Expr, b: Expr, p: Expr, q: Expr, deviation: Expr | None = None) -> Expr:
    """Return log(p^a q^b / B(a, b))."""
    return log_binomial(a, b, p, q, deviation) + log(a) + log(b) - log(a + b)


def log_beta_density(x: Expr, a: Expr, b: Expr) -> Expr:
    return _log_beta_factor(a, b, x, 1.0 - x) - log(x) - log(1.0 - x)


def log_dirichlet(x: Expr, alpha: Expr) -> Expr:
    """Return the Dirichlet log density, for positive shapes `alpha`."""
    return log_multinomial(alpha, x) + (log(alpha) - log(x)).sum() - log(alpha.sum())


def log_beta_binomial(x: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    """Return the beta-binomial log probability of `x` successes and `y` failures.

    It equals likelihood · prior / posterior at any p, and is evaluated at the posterior mean.
    """
    inverse_total = reciprocal(a + b + x + y)
    p, q = (a + x) * inverse_total, (b + y) * inverse_total
    deviation = (x * b - y * a) * inverse_total
    return (
        log_binomial(x, y, p, q, deviation)
        + _log_beta_factor(a, b, p, q, -deviation)
        - _log_beta_factor(a + x, b + y, p, q, x.wrap_operand(0.0))
    )
