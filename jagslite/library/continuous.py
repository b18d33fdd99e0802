"""Continuous distributions on the real line or on an interval."""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, primitive, reciprocal
from jagslite.ir.functions import (
    clip,
    exp,
    ilogit,
    log,
    log_primitive,
    log_sum_exp,
    require_positive,
    softplus,
    sqrt,
    square,
)
from jagslite.library import random_variates, saddle_point, tails
from jagslite.library.formulas import (
    LOG_2,
    LOG_2PI,
    absolute,
    build_rounded_log,
    full_like,
    get_element,
    identity,
)
from jagslite.library.special import (
    log1p,
    log_beta,
    log_complement,
    log_phi,
    log_rising_factorial,
    logit,
    normal_quantile,
    phi,
)
from jagslite.library.specs import (
    NONNEGATIVE,
    POSITIVE,
    Condition,
    DistributionSpec,
    Parameter,
    StreamIdAllocator,
    SupportBound,
)
from jagslite.library.truncated_normal import build_far_tail_density

_MEAN, _LOCATION = Parameter("mu", "mean"), Parameter("mu", "location")
PRECISION = Parameter("tau", "precision", POSITIVE)
RATE = Parameter("lambda", "rate", POSITIVE)
DEGREES_OF_FREEDOM = Parameter("k", "degrees of freedom", POSITIVE)
_MIN_RELATIVE_PRECISION = 1e-16  # leaves 8 digits in the probability of a truncation interval
_MAX_RELATIVE_DISTANCE = 1e8  # from the mean to the interval, in widths


def _negate_if(z: Expr, upper: bool) -> Expr:
    return -z if upper else z


def _build_standard_deviation(mu: Expr, tau: Expr, *_: Expr) -> Expr:
    return reciprocal(sqrt(tau))


def limit_precision(lower: Expr, upper: Expr, mu: Expr, tau: Expr, *rest: Expr) -> tuple[Expr, ...]:
    """Return the parameters, with a standard deviation of at most (upper − lower)/√ε.

    As τ → 0 the truncated distribution is uniform, but the probability of the interval is a
    difference that is lost to rounding. The density changes by a fraction of about ε, which is
    `_MIN_RELATIVE_PRECISION`.
    """
    width = upper - lower
    with np.errstate(invalid="ignore"):  # a distant mean would multiply the change
        is_near = ~(np.abs(mu.values - lower.values) > _MAX_RELATIVE_DISTANCE * width.values)
    relative_precision = np.where(is_near, _MIN_RELATIVE_PRECISION, 0.0)
    return mu, tau + reciprocal(square(width)) * relative_precision, *rest


def _limit_rate(lower: Expr, upper: Expr, mu: Expr, lam: Expr) -> tuple[Expr, ...]:
    """Return the parameters, with the scale limited as in `limit_precision`."""
    return mu, lam + math.sqrt(_MIN_RELATIVE_PRECISION) * reciprocal(upper - lower)


def draw_log_odds(allocate_ids: StreamIdAllocator) -> Expr:
    return logit(random_variates.uniform(allocate_ids(), 0.0, 1.0))


def build_normal_density(x: Expr, mu: Expr, tau: Expr) -> Expr:
    return 0.5 * log(tau) - 0.5 * (tau * square(x - mu)) - 0.5 * LOG_2PI


def build_normal_tail(z: Expr, upper: bool) -> Expr:
    return log_phi(_negate_if(z, upper))


NORMAL = DistributionSpec(
    "dnorm",
    "Normal with variance 1/tau",
    (_MEAN, PRECISION),
    build_normal_density,
    support_point=identity,
    limit_spread=limit_precision,
    scale=_build_standard_deviation,
    draw=lambda allocate_ids, mu, tau: random_variates.normal(allocate_ids(), mu, tau),
    truncated_draw=lambda allocate_ids, *rest: random_variates.truncated_normal(
        allocate_ids(), *rest
    ),
    far_tail_density=build_far_tail_density,
    cdf=lambda x, mu, tau: phi((x - mu) * sqrt(tau)),
    tail=lambda x, upper, mu, tau: build_normal_tail((x - mu) * sqrt(tau), upper),
    quantile=lambda log_odds, mu, tau: mu + normal_quantile(log_odds) / sqrt(tau),
)


def _build_student_density(x: Expr, mu: Expr, tau: Expr, k: Expr) -> Expr:
    constant = log_rising_factorial(0.5 * k, 0.5) - 0.5 * build_rounded_log(k)
    constant += 0.5 * log(tau) - 0.5 * math.log(math.pi)
    return constant - (0.5 * k + 0.5) * log1p((tau * reciprocal(k)) * square(x - mu))


def _build_student_tail(x: Expr, upper: bool, mu: Expr, tau: Expr, k: Expr) -> Expr:
    t = (x - mu) * sqrt(tau)
    # The tail at t = 0 is 1/2, so the common half-t prior does not load SciPy.
    return apply_piecewise(
        t.values == 0,
        lambda t, _: full_like(t, -LOG_2),
        lambda t, k: tails.STUDENT.tail(t, upper, k),
        t,
        k,
    )


def draw_mixing_scale(allocate_ids: StreamIdAllocator, k: Expr) -> Expr:
    """Return a draw of √(k / χ²), the factor that turns a normal draw into a t draw."""
    return reciprocal(sqrt(random_variates.gamma(allocate_ids(), 0.5 * k, 0.5 * k)))


STUDENT = DistributionSpec(
    "dt",
    "Student t: (x - mu) √tau has k degrees of freedom",
    (_LOCATION, PRECISION, DEGREES_OF_FREEDOM),
    _build_student_density,
    support_point=identity,
    limit_spread=limit_precision,
    scale=_build_standard_deviation,
    draw=lambda allocate_ids, mu, tau, k: (
        mu + random_variates.normal(allocate_ids(), 0.0, tau) * draw_mixing_scale(allocate_ids, k)
    ),
    tail=_build_student_tail,
    quantile=lambda log_odds, mu, tau, k: mu + tails.STUDENT.quantile(log_odds, k) / sqrt(tau),
)

NONCENTRAL_STUDENT = DistributionSpec(
    "dnt",
    "Noncentral t: x √tau has k degrees of freedom and noncentrality mu √tau",
    (Parameter("mu", "noncentrality"), PRECISION, DEGREES_OF_FREEDOM),
    lambda x, mu, tau, k: (
        tails.log_noncentral_student(x * sqrt(tau), k, mu * sqrt(tau)) + 0.5 * log(tau)
    ),
    support_point=identity,
    scale=_build_standard_deviation,
    draw=lambda allocate_ids, mu, tau, k: (
        random_variates.normal(allocate_ids(), mu, tau) * draw_mixing_scale(allocate_ids, k)
    ),
    tail=lambda x, upper, mu, tau, k: tails.NONCENTRAL_STUDENT.tail(
        x * sqrt(tau), upper, k, mu * sqrt(tau)
    ),
    quantile=lambda log_odds, mu, tau, k: (
        tails.NONCENTRAL_STUDENT.quantile(log_odds, k, mu * sqrt(tau)) / sqrt(tau)
    ),
)


def build_logistic_tail(z: Expr, upper: bool) -> Expr:
    return -softplus(_negate_if(z, not upper))


LOGISTIC = DistributionSpec(
    "dlogis",
    "Logistic with scale 1/lambda",
    (_LOCATION, RATE),
    lambda x, mu, lam: log(lam) + lam * (x - mu) - 2.0 * softplus(lam * (x - mu)),
    support_point=identity,
    limit_spread=_limit_rate,
    scale=lambda mu, lam: reciprocal(lam),
    draw=lambda allocate_ids, mu, lam: mu + draw_log_odds(allocate_ids) / lam,
    cdf=lambda x, mu, lam: ilogit(lam * (x - mu)),
    tail=lambda x, upper, mu, lam: build_logistic_tail(lam * (x - mu), upper),
    quantile=lambda log_odds, mu, lam: mu + log_odds / lam,
)


@primitive(op.INCREASING, high=0.0, partials=lambda y, z: [exp(-absolute(z) - LOG_2 - y)])
def _log_laplace_cdf(z: float) -> float:
    return z - LOG_2 if z < 0.0 else math.log1p(-0.5 * math.exp(-z))


@primitive(partials=lambda y, log_odds: [ilogit(absolute(log_odds))])
def _laplace_quantile(log_odds: float) -> float:
    size = abs(log_odds)
    return math.copysign(size + math.log1p(0.5 * math.expm1(-size)), log_odds)


LAPLACE = DistributionSpec(
    "ddexp",
    "Double exponential (Laplace) with scale 1/lambda",
    (_LOCATION, RATE),
    lambda x, mu, lam: log(lam) - lam * absolute(x - mu) - LOG_2,
    support_point=identity,
    limit_spread=_limit_rate,
    scale=lambda mu, lam: reciprocal(lam),
    draw=lambda allocate_ids, mu, lam: mu + _laplace_quantile(draw_log_odds(allocate_ids)) / lam,
    tail=lambda x, upper, mu, lam: _log_laplace_cdf(_negate_if(lam * (x - mu), upper)),
    quantile=lambda log_odds, mu, lam: mu + _laplace_quantile(log_odds) / lam,
)


def _build_uniform_support_point(a: Expr, b: Expr) -> Expr:
    """Return the midpoint, clipped to within 100 of the point nearest to 0."""
    anchor = clip(a.wrap_operand(0.0), a, b)
    return clip(0.5 * a + 0.5 * b, anchor - 100.0, anchor + 100.0)


UNIFORM = DistributionSpec(
    "dunif",
    "Uniform",
    (Parameter("a", "lower limit"), Parameter("b", "upper limit")),
    lambda x, a, b: -log(b - a),
    lower_bound=SupportBound("must not be below the lower limit a", identity),
    upper_bound=SupportBound("must not exceed the upper limit b", lambda a, b: b),
    parameter_conditions=(
        Condition(
            "the lower limit a must be below the upper limit b",
            lambda a, b: require_positive(b - a),
        ),
    ),
    support_point=_build_uniform_support_point,
    draw=lambda allocate_ids, a, b: random_variates.uniform(allocate_ids(), a, b),
    truncated_draw=lambda allocate_ids, low, high, a, b: random_variates.uniform(
        allocate_ids(), low, high
    ),
    tail=lambda x, upper, a, b: log_primitive(
        clip((b - x if upper else x - a) / (b - a), 0.0, 1.0)
    ),
    quantile=lambda log_odds, a, b: a * ilogit(-log_odds) + b * ilogit(log_odds),
)


def _build_beta_density(x: Expr, a: Expr, b: Expr) -> Expr:
    threshold = saddle_point.MAX_ALGEBRAIC_TRIAL_COUNT
    if a.is_symbolic.any() or b.is_symbolic.any():
        needs_saddle_point = saddle_point.is_concentrated(x, is_proportion=True)
    else:
        needs_saddle_point = all(saddle_point.is_large(shape, threshold) for shape in (a, b))
    if needs_saddle_point:
        return saddle_point.log_beta_density(x, a, b)
    log_one_minus_x = log(1.0 - x) if x.is_symbolic.any() else log_complement(x)
    return (a - 1.0) * log(x) + (b - 1.0) * log_one_minus_x - log_beta(a, b)


BETA = DistributionSpec(
    "dbeta",
    "Beta: ∝ x^(a - 1) (1 - x)^(b - 1)",
    (Parameter("a", "shape", POSITIVE), Parameter("b", "shape", POSITIVE)),
    _build_beta_density,
    low=0.0,
    high=1.0,
    support_point=lambda a, b: clip(a / (a + b), 1e-9, 1.0 - 1e-9),
    draw=lambda allocate_ids, a, b: random_variates.beta(allocate_ids(), a, b),
    tail=lambda x, upper, a, b: tails.LOGIT_BETA.tail(logit(x), upper, a, b),
    quantile=lambda log_odds, a, b: ilogit(tails.LOGIT_BETA.quantile(log_odds, a, b)),
    has_slow_quantile=True,
)


@primitive(high=0.0, partials=lambda y, x: [0.0])
def _require_defined(x: float) -> float:
    return 0.0 if x == x else -math.inf


def _build_mixture_density(x: Expr, mu: Expr, tau: Expr, p: Expr) -> Expr:
    # `log_sum_exp` would count a component with an undefined parameter as having probability 0.
    is_defined = _require_defined(mu.sum() + tau.sum())
    return (
        log_sum_exp(log(p) + build_normal_density(x[:, None], mu, tau)) - log(p.sum()) + is_defined
    )


def _draw_mixture(allocate_ids: StreamIdAllocator, mu: Expr, tau: Expr, p: Expr) -> Expr:
    component = random_variates.categorical(allocate_ids(), p.pack_vector())
    return random_variates.normal(
        allocate_ids(), get_element(mu, component), get_element(tau, component)
    )


HAS_POSITIVE_WEIGHT = Condition(
    "must not all be 0", lambda p: require_positive(p.sum()), implied=True
)
WEIGHTS = Parameter("p", "weights", (*NONNEGATIVE, HAS_POSITIVE_WEIGHT), rank=1)

NORMAL_MIXTURE = DistributionSpec(
    "dnormmix",
    "Mixture of dnorm(mu[j], tau[j]) with weights proportional to p[j]",
    (Parameter("mu", "means", rank=1), Parameter("tau", "precisions", POSITIVE, 1), WEIGHTS),
    _build_mixture_density,
    support_point=lambda mu, tau, p: mu.dot(p) / p.sum(),
    draw=_draw_mixture,
)

FLAT = DistributionSpec(
    "dflat",
    "The improper uniform distribution on the real line",
    (),
    lambda x: full_like(x, 0.0),
    support_point=identity,
    is_improper=True,
)

LOG_LIKELIHOOD = DistributionSpec(
    "dloglik",
    "Adds l to the log likelihood, whatever the observed value",
    (Parameter("l", "log likelihood"),),
    lambda x, term: term,
    support_point=lambda term: full_like(term, 0.0),
)

DISTRIBUTIONS = (
    *(NORMAL, STUDENT, NONCENTRAL_STUDENT, LOGISTIC, LAPLACE, UNIFORM, BETA),
    *(NORMAL_MIXTURE, FLAT, LOG_LIKELIHOOD),
)
