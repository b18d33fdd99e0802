"""Tail probabilities and quantiles of the distributions that have no closed form for them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, Operand, Primitive, primitive
from jagslite.jit.compilation import jit_helper
from jagslite.library.formulas import LOG_2, LOG_2PI, add_numeric_partials
from jagslite.library.incomplete import (
    MAX_TERMS,
    log_add,
    log_beta_tail,
    log_gamma_tail,
    log_indicator,
    log_series,
)
from jagslite.library.saddle_point import stirling_remainder
from jagslite.library.scipy_kernels import SciPyPrimitive
from jagslite.library.special import scalar_log1mexp, scalar_log_phi, scalar_log_rising_factorial

MAX_NONCENTRALITY = 1e10  # of a χ², whose series then needs nearly `MAX_TERMS` terms
_MAX_PARAMETER_COUNT = 4  # the operations take this many; unused ones are 0
LogTail = Callable[..., float]  # (x, upper, *parameters)


@jit_helper
def _compute_quantile_residual(
    log_tail: LogTail, x: float, log_odds: float, parameters: Any
) -> float:
    """Return an increasing function of `x` that is 0 at the quantile, using the smaller tail."""
    difference = log_tail(x, log_odds > 0.0, *parameters) + log_add(0.0, abs(log_odds))
    return -difference if log_odds > 0.0 else difference


@jit_helper
def _find_integer_quantile(log_tail: LogTail, log_odds: float, parameters: Any) -> float:
    low, high = -1.0, math.inf
    while True:
        x = 2.0 * low + 2.0 if high == math.inf else np.floor(0.5 * (low + high))
        if not low < x < high:
            return high
        residual = _compute_quantile_residual(log_tail, x, log_odds, parameters)
        if residual != residual:
            return math.nan
        low, high = (low, x) if residual >= -1e-12 else (x, high)


@jit_helper
def _find_real_quantile(log_tail: LogTail, log_odds: float, parameters: Any) -> float:
    """Find the sign, bracket the magnitude, and refine it by the Illinois method."""
    at_zero = _compute_quantile_residual(log_tail, 0.0, log_odds, parameters)
    sign = -1.0 if at_zero > 0.0 else 1.0
    low, high, low_residual, high_residual = 0.0, math.inf, -abs(at_zero), math.inf
    x, previous_residual = 1.0 if abs(at_zero) > 1e-15 else 0.0 * at_zero, 0.0
    for _ in range(200):
        if not low < x < high:
            break
        residual = sign * _compute_quantile_residual(log_tail, sign * x, log_odds, parameters)
        if not abs(residual) > 1e-15:
            return sign * x + 0.0 * residual
        damping = 0.5 if residual * previous_residual > 0.0 and high <= 2.0 * low else 1.0
        if residual > 0.0:
            high, high_residual, low_residual = x, residual, damping * low_residual
        else:
            low, low_residual, high_residual = x, residual, damping * high_residual
        previous_residual = residual
        if high == math.inf:
            x = min(low * max(2.0, math.sqrt(low)), 1e308) if low < 1e308 else math.inf
        elif low == 0.0:
            x = max(high * min(0.5, math.sqrt(high)), 1e-308) if high > 1e-308 else 0.0
        elif high > 2.0 * low or high_residual - low_residual == math.inf:
            x = math.sqrt(low) * math.sqrt(high)
        else:
            x = low + (high - low) * (low_residual / (low_residual - high_residual))
    return sign * x


class TailFunctions:
    """The tail and quantile operations of a jittable `log_tail(x, upper, *parameters)`."""

    def __init__(self, log_tail: LogTail, is_integer: bool = False) -> None:
        count = log_tail.__code__.co_argcount - 2
        find_quantile = _find_integer_quantile if is_integer else _find_real_quantile

        def tail(x: float, upper: float, a: float, b: float, c: float, d: float) -> float:
            if abs(x) == math.inf or x != x:
                return log_indicator((x < 0.0) == (upper != 0.0)) if x == x else x
            log_probability = log_tail(x, upper != 0.0, *(a, b, c, d)[:count])
            return 0.0 if log_probability > 0.0 else log_probability

        def quantile(log_odds: float, a: float, b: float, c: float, d: float) -> float:
            if not abs(log_odds) < math.inf:
                return log_odds
            return find_quantile(log_tail, log_odds, (a, b, c, d)[:count])

        self._padding = (0.0,) * (_MAX_PARAMETER_COUNT - count)
        self._tail = add_numeric_partials(SciPyPrimitive(tail, high=0.0))
        self._quantile: Primitive = SciPyPrimitive(
            quantile, op.DISCONTINUOUS | op.INTEGER if is_integer else 0
        )
        if not is_integer:
            add_numeric_partials(self._quantile)

    def tail(self, x: Expr, upper: bool, *parameters: Operand) -> Expr:
        return self._tail(x, float(upper), *parameters, *self._padding)

    def quantile(self, log_odds: Expr, *parameters: Operand) -> Expr:
        return self._quantile(log_odds, *parameters, *self._padding)


@jit_helper
def _log_student_tail(t: float, upper: bool, k: float) -> float:
    outer = log_beta_tail(math.log(k) - 2.0 * math.log(abs(t)), False, 0.5 * k, 0.5) - LOG_2
    return outer if upper == (t > 0.0) else scalar_log1mexp(outer)


@jit_helper
def _log_poisson_tail(x: float, upper: bool, mean: float) -> float:
    return log_indicator(upper) if x < 0.0 else log_gamma_tail(mean, not upper, x + 1.0)


@jit_helper
def _log_binomial_tail(x: float, upper: bool, log_odds: float, n: float) -> float:
    if x < 0.0 or x >= n:
        return log_indicator(upper == (x < 0.0))
    return log_beta_tail(log_odds, not upper, x + 1.0, n - x)


@jit_helper
def _log_negative_binomial_tail(x: float, upper: bool, log_odds: float, r: float) -> float:
    if x < 0.0 or r == 0.0:
        return log_indicator(upper == (x < 0.0))
    return log_beta_tail(log_odds, upper, r, x + 1.0)


@jit_helper
def _log_choose(n: float, x: float) -> float:
    return scalar_log_rising_factorial(n - x + 1.0, x) - math.lgamma(x + 1.0)


@jit_helper
def _log_beta_binomial_tail(x: float, upper: bool, a: float, b: float, n: float) -> float:
    if x < 0.0 or x >= n:
        return log_indicator(upper == (x < 0.0))
    if not n <= MAX_TERMS:
        return math.nan
    total = -math.inf
    for j in range(int(x) + 1 if upper else 0, int(n if upper else x) + 1):
        log_coefficient = _log_choose(n, float(j))
        total = log_add(
            total,
            log_coefficient
            + scalar_log_rising_factorial(a, float(j))
            + scalar_log_rising_factorial(b, n - j),
        )
    return total - scalar_log_rising_factorial(a + b, n)


@jit_helper
def _log_fisher_term(x: float, n1: float, n2: float, m: float, psi: float) -> float:
    return _log_choose(n1, x) + _log_choose(n2, m - x) + x * math.log(psi)


@jit_helper
def _log_fisher_sum(low: float, high: float, n1: float, n2: float, m: float, psi: float) -> float:
    start = np.floor(m * n1 * psi / (n1 * psi + n2 + 1.0))
    low, high = max(low, 0.0, m - n2), min(high, n1, m)
    return log_series(_log_fisher_term, start, low, high, (n1, n2, m, psi))


@jit_helper
def _log_fisher_tail(x: float, upper: bool, n1: float, n2: float, m: float, psi: float) -> float:
    low, high = (x + 1.0, m) if upper else (0.0, x)
    return _log_fisher_sum(low, high, n1, n2, m, psi) - _log_fisher_sum(0.0, m, n1, n2, m, psi)


@add_numeric_partials
@primitive()
def log_fisher_total(n1: float, n2: float, m: float, psi: float) -> float:
    """Return log Σ C(n1, x) C(n2, m - x) ψ^x."""
    return _log_fisher_sum(0.0, m, n1, n2, m, psi)


# A noncentral χ² is a χ² with k + 2j degrees of freedom, where j is Poisson with mean δ/2.
@jit_helper
def _log_poisson(j: float, mean: float) -> float:
    return (j * math.log(mean) if j else 0.0) - mean - math.lgamma(j + 1.0)


@jit_helper
def _log_chi_square_density_term(j: float, x: float, k: float, delta: float) -> float:
    return _log_poisson(j, 0.5 * delta) + _log_poisson(0.5 * k + j - 1.0, 0.5 * x) - LOG_2


@jit_helper
def _log_chi_square_tail_term(j: float, x: float, upper: bool, k: float, delta: float) -> float:
    return _log_poisson(j, 0.5 * delta) + log_gamma_tail(0.5 * x, upper, 0.5 * k + j)


@add_numeric_partials
@primitive()
def log_noncentral_chi_square(x: float, k: float, delta: float) -> float:
    start = np.floor(0.5 * math.sqrt(abs(delta * x)))
    return log_series(_log_chi_square_density_term, start, 0.0, math.inf, (x, k, abs(delta)))


@jit_helper
def _log_noncentral_chi_square_tail(x: float, upper: bool, k: float, delta: float) -> float:
    if x <= 0.0:
        return log_indicator(upper)
    start = np.floor(0.5 * math.sqrt(abs(delta) * (max(x, delta) if upper else min(x, abs(delta)))))
    return log_series(_log_chi_square_tail_term, start, 0.0, math.inf, (x, upper, k, abs(delta)))


# A noncentral t is (Z + δ)/S with k S² a χ². The trapezoid rule in log S converges geometrically.
@jit_helper
def _log_student_term(
    j: float, step: float, t: float, k: float, delta: float, is_density: bool
) -> float:
    u = j * step
    z = t * math.exp(u) - delta
    conditional_term = u - 0.5 * (z * z + LOG_2PI) if is_density else scalar_log_phi(z)
    if abs(u) < 1e-5:  # the Taylor series of the expression below, which cancels
        return conditional_term - (k * u) * u * (1.0 + u * (2.0 + u) / 3.0)
    return conditional_term + k * (u - 0.5 * math.expm1(2.0 * u))


@jit_helper
def _integrate_over_scale(t: float, k: float, delta: float, is_density: bool) -> float:
    step = 0.4 / math.sqrt(2.0 * k + delta * delta + 16.0)
    log_scale = -0.5 * math.log1p(min(t * t, 1e300) / k)  # log S at the mode of the integrand
    if is_density:
        log_scale += math.asinh(0.5 * delta * t * math.exp(log_scale) / k)
    start = np.floor(log_scale / step)
    total = log_series(
        _log_student_term, start, -math.inf, math.inf, (step, t, k, delta, is_density)
    )
    return total + math.log(k * step) - stirling_remainder(0.5 * k)


@add_numeric_partials
@primitive()
def log_noncentral_student(t: float, k: float, delta: float) -> float:
    return _integrate_over_scale(t, k, delta, True)


@jit_helper
def _log_noncentral_student_tail(t: float, upper: bool, k: float, delta: float) -> float:
    return (
        _integrate_over_scale(-t, k, -delta, False)
        if upper
        else _integrate_over_scale(t, k, delta, False)
    )


GAMMA = TailFunctions(log_gamma_tail)
LOGIT_BETA = TailFunctions(log_beta_tail)
STUDENT = TailFunctions(_log_student_tail)
NONCENTRAL_CHI_SQUARE = TailFunctions(_log_noncentral_chi_square_tail)
NONCENTRAL_STUDENT = TailFunctions(_log_noncentral_student_tail)
POISSON = TailFunctions(_log_poisson_tail, is_integer=True)
BINOMIAL = TailFunctions(_log_binomial_tail, is_integer=True)
NEGATIVE_BINOMIAL = TailFunctions(_log_negative_binomial_tail, is_integer=True)
BETA_BINOMIAL = TailFunctions(_log_beta_binomial_tail, is_integer=True)
FISHER = TailFunctions(_log_fisher_tail, is_integer=True)
