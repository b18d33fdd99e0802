"""Special functions: gamma functions, logarithms that are accurate in the tails, and links."""

import math

import numpy as np

from jagslite.ir import functions
from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, get_operand, primitive, reciprocal
from jagslite.ir.functions import exp, ilogit, log, maximum, minimum, softplus, square
from jagslite.ir.refs import ONE
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Mask
from jagslite.library.formulas import LOG_2, LOG_2PI
from jagslite.library.scipy_kernels import ndtri_exp, scipy_primitive

# Beyond this size, the terms of a density in its algebraic form cancel with an error above 0.003.
MAX_ALGEBRAIC_SIZE = 1e12
_LOG_FACTORIALS = np.array([math.lgamma(n + 1.0) for n in range(1024)])


@jit_helper
def _asymptotic_digamma_remainder(x: float) -> float:
    """Return ψ(x) - log(x), for x ≥ 10."""
    z = 1.0 / (x * x)
    return -0.5 / x - z * (1 / 12 - z * (1 / 120 - z * (1 / 252 - z * (1 / 240 - z * (1 / 132)))))


@jit_helper
def _scalar_digamma(x: float) -> float:
    """Return ψ(x), by ψ(x) = ψ(x + 1) - 1/x up to 10 and then the asymptotic series."""
    if not x > 0.0:
        return math.nan
    shift = 0.0
    while x < 10.0:
        shift -= 1.0 / x
        x += 1.0
    return shift + math.log(x) + _asymptotic_digamma_remainder(x)


@jit_helper
def digamma_remainder(x: float) -> float:
    """Return ψ(x) - log(x)."""
    return _asymptotic_digamma_remainder(x) if x >= 10.0 else _scalar_digamma(x) - math.log(x)


@primitive()
def digamma(x: float) -> float:
    return _scalar_digamma(x)


@primitive(low=-0.1215, partials=lambda y, x: [digamma(x)])
def loggam(x: float) -> float:
    return math.lgamma(x) if x > 0.0 else math.nan


@primitive(low=-0.1215, partials=lambda y, x: [digamma(x)])
def limited_loggam(x: float) -> float:
    """Return log Γ(x), or NaN where its rounding error could create a false mode; see `limits`."""
    return math.lgamma(x) if 0.0 < x < MAX_ALGEBRAIC_SIZE else math.nan


def lgamma(x: Expr) -> Expr:
    """Return log Γ(x) as a term of a density. Only a symbolic `x` is limited in size."""
    return apply_piecewise(x.is_symbolic, limited_loggam, loggam, x)


@primitive(hull=(0, 1), partials=lambda y, x: [1.0])
def limited_size(x: float) -> float:
    """Return `x`, or NaN from `MAX_ALGEBRAIC_SIZE` on; see `limits`."""
    return x if x < MAX_ALGEBRAIC_SIZE else math.nan


@primitive(low=-0.1215, partials=lambda y, x: [digamma(x + 1.0)])
def logfact(x: float) -> float:
    if 0.0 <= x < len(_LOG_FACTORIALS) and x == int(x):
        return float(_LOG_FACTORIALS[int(x)])
    return math.lgamma(x + 1.0) if x > -1.0 else math.nan


@jit_helper
def scalar_log_rising_factorial(a: float, n: float) -> float:
    if n == 0.0:
        return 0.0
    if a > 1e3 and a + n > 1e3:  # Stirling's series, in which the large terms cancel exactly
        correction = (1.0 / (a + n) - 1.0 / a) / 12.0
        return n * math.log(a) + ((a + n - 0.5) * math.log1p(n / a) - n) + correction
    return math.lgamma(a + n) - math.lgamma(a) if a >= 0.0 and a + n > 0.0 else math.nan


@primitive()
def _digamma_difference(a: float, n: float) -> float:
    """Return ψ(a + n) - ψ(a), with a small relative error for large `a` too."""
    if n == 0.0:
        return 0.0
    if a > 1e3 and a + n > 1e3:
        return math.log1p(n / a) + (digamma_remainder(a + n) - digamma_remainder(a))
    return _scalar_digamma(a + n) - _scalar_digamma(a)


@primitive(partials=lambda y, a, n: [_digamma_difference(a, n), digamma(a + n)])
def log_rising_factorial(a: float, n: float) -> float:
    """Return log Γ(a + n) - log Γ(a), accurately for any `a`. `n` need not be an integer."""
    return scalar_log_rising_factorial(a, n)


def log_beta(a: Expr, b: Expr) -> Expr:
    """Return log B(a, b) as three log-gamma terms, which marginalisation can cancel."""
    is_large_constant = np.maximum(a.values, b.values) > 1e6
    return apply_piecewise(
        is_large_constant, stable_log_beta, lambda a, b: lgamma(a) + lgamma(b) - lgamma(a + b), a, b
    )


def stable_log_beta(a: Expr, b: Expr) -> Expr:
    """Return log B(a, b), accurately when one of `a` and `b` is much larger than the other."""
    return lgamma(minimum(a, b)) - log_rising_factorial(maximum(a, b), minimum(a, b))


def log_choose(n: Expr, x: Expr) -> Expr:
    return logfact(n) - logfact(x) - logfact(n - x)


@primitive(op.INCREASING, partials=lambda y, x: [reciprocal(1.0 + x)])
def log1p(x: float) -> float:
    rounded = 1.0 + x
    correction = (x - (rounded - 1.0)) / rounded
    return vector_math.log(rounded) + (correction if correction == correction else 0.0)


def are_one_plus(x: Expr) -> Mask:
    """Return where `x` is 1 + z for a continuous z, other than the forms that `log` rewrites."""
    dag, mask = x.dag, np.array(x.dag.get_codes(x.refs) == op.SUM)
    sums = Expr(dag, x.refs[mask])
    coefficient, inner, _ = functions.split_affine(sums)
    constant = dag.get_operands(sums.refs, dag.count_operands(sums.refs) - np.array([[2], [1]]))
    mask[mask] = (
        (constant == ONE).all(axis=0)
        & (dag.has_point_mass[sums.refs] == 0)
        & (coefficient != -1)
        & ~exp.matches(inner)
    )
    return mask


def build_accurate_log(x: Expr) -> Expr:
    """Return log(x), with log(1 + z) as log1p(z).

    Where 1 + z rounds to 1, a formula such as log(1 + ξy)/ξ would otherwise be 0, and the density
    would have a false mode there.
    """
    return apply_piecewise(are_one_plus(x), lambda x: log1p(_drop_constant(x)), log, x)


def _drop_constant(sums: Expr) -> Expr:
    """Return `sums` without their last product, which is their constant."""
    dag, nodes = sums.dag, sums.refs.ravel()
    counts = dag.count_operands(nodes) - 2
    ends = np.cumsum(counts)
    positions = np.arange(counts.sum()) - np.repeat(ends - counts, counts)
    operands = dag.get_operands(np.repeat(nodes, counts), positions)
    return Expr(dag, dag.make_nodes(op.SUM, operands, ends).reshape(sums.shape))


@jit_helper
def scalar_log1mexp(x: float) -> float:
    return math.log(-math.expm1(x)) if x > -LOG_2 else math.log1p(-math.exp(x))


@primitive(high=0.0, partials=lambda y, x: [-exp(x - y)])
def log1mexp(x: float) -> float:
    """Return log(1 - e^x)."""
    return scalar_log1mexp(x)


@primitive(partials=lambda y, a, b: [exp(a - y), -exp(b - y)])
def log_diff_exp(a: float, b: float) -> float:
    """Return log(e^a - e^b), or -inf where that difference is not positive."""
    return -math.inf if a <= b else a + scalar_log1mexp(b - a)


def logit(p: Expr) -> Expr:
    return apply_piecewise(ilogit.matches(p), get_operand, lambda p: log(p) - log_complement(p), p)


def log_complement(p: Expr) -> Expr:
    """Return log(1 - p), accurately for small `p` too."""
    has_link = np.isin(p.dag.get_codes(p.refs), list(functions.LOG_COMPLEMENT_RULES))
    return apply_piecewise(has_link, lambda p: log(1.0 - p), lambda p: log1p(-p), p)


@primitive(op.INCREASING, low=0.0, high=1.0, partials=lambda y, x: [exp(log_standard_normal(x))])
def phi(x: float) -> float:
    return 0.5 * math.erfc(-x * math.sqrt(0.5))


def log_standard_normal(z: Expr) -> Expr:
    """Return the log density of the standard normal distribution at `z`."""
    return -0.5 * square(z) - 0.5 * LOG_2PI


@jit_helper
def log_mills_ratio(z: float) -> float:
    """Return log(Φ(-z) / φ(z)) for z ≥ 0, by its asymptotic series beyond 35."""
    if not z > 35.0:
        return math.log(0.5 * math.erfc(z * math.sqrt(0.5))) + 0.5 * (z * z + LOG_2PI)
    w = 1.0 / (z * z)
    series = w * (1.0 - 3.0 * w * (1.0 - 5.0 * w * (1.0 - 7.0 * w * (1.0 - 9.0 * w))))
    return math.log1p(-series) - math.log(z)


# The Chebyshev interpolant of R(s) = exp(z²/2)·Φ(−z)/t, where t = 4/(4 + z) and s = 2t − 1, in
# ascending powers of s. Its relative error is below 1e-14 for every z ≥ 0.
_TAIL_COEFFICIENTS = (
    0.18882128260393766,
    0.15197416049296986,
    0.09678435018562132,
    0.04663046449016037,
    0.015099143719911575,
    0.0018850472358860912,
    -0.000869923047402114,
    -0.00040770455279482115,
    3.3335723690176773e-05,
    5.7773381091339235e-05,
    -4.754267894996255e-07,
    -8.784988440422674e-06,
    1.744587712137196e-07,
    1.4776505374660427e-06,
    -1.4872011688387835e-07,
    -2.5255323808822146e-07,
    5.755795093706158e-08,
    3.707088771504552e-08,
    -1.3572599260148918e-08,
    -3.2772394922064035e-09,
    1.5672032286543583e-09,
)


@jit_helper(forceinline=True, fastmath={"contract"})
def scalar_log_phi(x: float) -> float:
    """Return log Φ(x) without branches or library calls, so that loops over it vectorise."""
    t = 4.0 / (4.0 + abs(x))
    s, c = 2.0 * t - 1.0, _TAIL_COEFFICIENTS
    s2 = s * s
    s4 = s2 * s2
    series = c[20] * s4 + ((c[16] + c[17] * s) + s2 * (c[18] + c[19] * s))
    series = series * s4 + ((c[12] + c[13] * s) + s2 * (c[14] + c[15] * s))
    series = series * s4 + ((c[8] + c[9] * s) + s2 * (c[10] + c[11] * s))
    series = series * s4 + ((c[4] + c[5] * s) + s2 * (c[6] + c[7] * s))
    series = series * s4 + ((c[0] + c[1] * s) + s2 * (c[2] + c[3] * s))
    tail = t * series * vector_math.exp(-0.5 * x * x)
    complement = 1.0 - tail  # its rounding error is added back, as in `log1p`
    logarithm = vector_math.log(complement if x > 0.0 else t * series)
    return logarithm + ((1.0 - complement - tail) / complement if x > 0.0 else -0.5 * x * x)


@primitive(op.INTERLEAVED)
def _inverse_mills_ratio(x: float, log_cdf: float) -> float:
    """Return φ(x) / Φ(x), given `log_cdf` = log Φ(x)."""
    ratio = vector_math.exp(-0.5 * (x * x + LOG_2PI) - log_cdf)
    return -x - 1.0 / x if x < -1e3 else ratio


@primitive(
    op.INCREASING | op.INTERLEAVED, high=0.0, partials=lambda y, x: [_inverse_mills_ratio(x, y)]
)
def log_phi(x: float) -> float:
    return scalar_log_phi(x)


@scipy_primitive(
    partials=lambda y, odds: [exp(-softplus(odds) - softplus(-odds) - log_standard_normal(y))]
)
def normal_quantile(log_odds: float) -> float:
    z: float = ndtri_exp(-vector_math.softplus(abs(log_odds)), 0)
    return 0.0 if log_odds == 0.0 else math.copysign(z, log_odds)


@primitive(op.INCREASING, low=0.0, high=1.0, partials=lambda y, x: [exp(x - exp(x))])
def icloglog(x: float) -> float:
    return -math.expm1(-math.exp(x))


@primitive(op.INCREASING, high=0.0, partials=lambda y, x: [exp(x - exp(x) - y)])
def log_icloglog(x: float) -> float:
    return x if x < -40.0 else scalar_log1mexp(-math.exp(x))


functions.LOG_RULES[phi.code] = lambda p: log_phi(get_operand(p))
functions.LOG_COMPLEMENT_RULES[phi.code] = lambda u: log_phi(-u)
functions.LOG_RULES[icloglog.code] = lambda p: log_icloglog(get_operand(p))
functions.LOG_COMPLEMENT_RULES[icloglog.code] = lambda u: -exp(u)
