"""Continuous distributions of positive values: scales, precisions and survival times."""

import math
from collections.abc import Callable

from jagslite.ir.expr import Expr, Operand, reciprocal
from jagslite.ir.functions import (
    clip,
    exp,
    log,
    minimum,
    require_positive,
    softplus,
    sqrt,
    square,
)
from jagslite.library import random_variates, saddle_point, tails
from jagslite.library.continuous import (
    DEGREES_OF_FREEDOM,
    PRECISION,
    RATE,
    build_normal_density,
    build_normal_tail,
    limit_precision,
)
from jagslite.library.formulas import (
    build_maximum,
    full_like,
    identity,
)
from jagslite.library.special import (
    lgamma,
    log1mexp,
    log1p,
    log_icloglog,
    normal_quantile,
    stable_log_beta,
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

_SHAPE = Parameter("r", "shape", POSITIVE)


def _build_tail_from_survival(log_survival: Expr, upper: bool) -> Expr:
    return log_survival if upper else log1mexp(log_survival)


def _finite_exp(log_draw: Expr) -> Expr:
    """Return exp(log_draw), clipped so that it rounds to neither 0 nor infinity."""
    return exp(
        clip(
            log_draw,
            math.log(random_variates.MIN_POSITIVE_DRAW),
            math.log(random_variates.MAX_DRAW),
        )
    )


LOG_NORMAL = DistributionSpec(
    "dlnorm",
    "Log-normal: log x is dnorm(mu, tau)",
    (Parameter("mu", "log mean"), PRECISION),
    lambda x, mu, tau: build_normal_density(log(x), mu, tau) - log(x),
    low=0.0,
    value_conditions=(Condition("the value must be positive", lambda x, *_: require_positive(x)),),
    support_point=lambda mu, tau: exp(mu),
    limit_spread=lambda a, b, mu, tau: limit_precision(log(a), log(b), mu, tau),
    draw=lambda allocate_ids, mu, tau: _finite_exp(random_variates.normal(allocate_ids(), mu, tau)),
    truncated_draw=lambda allocate_ids, a, b, mu, tau: clip(
        exp(random_variates.truncated_normal(allocate_ids(), log(a), log(b), mu, tau)), a, b
    ),
    tail=lambda x, upper, mu, tau: build_normal_tail((log(x) - mu) * sqrt(tau), upper),
    quantile=lambda log_odds, mu, tau: exp(mu + normal_quantile(log_odds) / sqrt(tau)),
)


def _build_gamma_density(x: Expr, r: Expr, lam: Expr) -> Expr:
    if saddle_point.is_large(r) or (r.is_symbolic.any() and saddle_point.is_concentrated(x)):
        return saddle_point.log_gamma_density(x, r, lam)
    return r * log(lam) + (r - 1.0) * log(x) - lam * x - lgamma(r)


def build_gamma_support_point(r: Expr, lam: Operand) -> Expr:
    """Return the mean, but at most 10^r, since a small shape hardly determines the scale."""
    return minimum(r / lam, exp(math.log(10.0) * r))


GAMMA = DistributionSpec(
    "dgamma",
    "Gamma with mean r/lambda",
    (_SHAPE, RATE),
    _build_gamma_density,
    low=0.0,
    support_point=build_gamma_support_point,
    scale=lambda r, lam: reciprocal(lam),
    draw=lambda allocate_ids, r, lam: random_variates.gamma(allocate_ids(), r, lam),
    tail=lambda x, upper, r, lam: tails.GAMMA.tail(lam * x, upper, r),
    quantile=lambda log_odds, r, lam: tails.GAMMA.quantile(log_odds, r) / lam,
    has_slow_quantile=True,
)

EXPONENTIAL = DistributionSpec(
    "dexp",
    "Exponential with mean 1/lambda",
    (RATE,),
    lambda x, lam: log(lam) - lam * x,
    low=0.0,
    support_point=lambda lam: minimum(reciprocal(lam), 10.0),
    scale=reciprocal,
    draw=lambda allocate_ids, lam: random_variates.gamma(allocate_ids(), 1.0, lam),
    tail=lambda x, upper, lam: _build_tail_from_survival(-(lam * x), upper),
    quantile=lambda log_odds, lam: softplus(log_odds) / lam,
)

CHI_SQUARE = DistributionSpec(
    "dchisqr",
    "Chi-square",
    (DEGREES_OF_FREEDOM,),
    lambda x, k: _build_gamma_density(x, 0.5 * k, full_like(k, 0.5)),
    aliases=("dchisq",),
    low=0.0,
    support_point=identity,
    draw=lambda allocate_ids, k: random_variates.gamma(allocate_ids(), 0.5 * k, 0.5),
    tail=lambda x, upper, k: tails.GAMMA.tail(0.5 * x, upper, 0.5 * k),
    quantile=lambda log_odds, k: 2.0 * tails.GAMMA.quantile(log_odds, 0.5 * k),
)

NONCENTRAL_CHI_SQUARE = DistributionSpec(
    "dnchisqr",
    "Noncentral chi-square with mean k + delta",
    (DEGREES_OF_FREEDOM, Parameter("delta", "noncentrality", NONNEGATIVE)),
    tails.log_noncentral_chi_square,
    aliases=("dnchisq",),
    low=0.0,
    support_point=lambda k, delta: k + delta,
    draw=lambda allocate_ids, k, delta: random_variates.gamma(
        allocate_ids(), 0.5 * k + random_variates.poisson(allocate_ids(), 0.5 * delta), 0.5
    ),
    tail=tails.NONCENTRAL_CHI_SQUARE.tail,
    quantile=tails.NONCENTRAL_CHI_SQUARE.quantile,
)


def _build_clipped_scale(log_value: Expr, power: Expr) -> Expr:
    """Return exp(log_value), clipped towards 1 for a small `power`, which gives a vague scale."""
    return exp(clip(log_value, -15.0 * power, 15.0 * power))


GENERALIZED_GAMMA = DistributionSpec(
    "dgen.gamma",
    "Generalised gamma: (lambda x)^b is dgamma(r, 1)",
    (_SHAPE, RATE, Parameter("b", "power", POSITIVE)),
    lambda x, r, lam, b: (
        log(b) + (b * r) * log(lam) + (b * r - 1.0) * log(x) - exp(b * log(lam * x)) - lgamma(r)
    ),
    aliases=("dggamma",),
    low=0.0,
    support_point=lambda r, lam, b: _build_clipped_scale(
        log(build_maximum(r, 1.0)) / b - log(lam), b
    ),
    draw=lambda allocate_ids, r, lam, b: _finite_exp(
        random_variates.log_gamma(allocate_ids(), r) / b - log(lam)
    ),
    tail=lambda x, upper, r, lam, b: tails.GAMMA.tail(exp(b * log(lam * x)), upper, r),
    quantile=lambda log_odds, r, lam, b: (
        exp(log(build_maximum(tails.GAMMA.quantile(log_odds, r), 0.0)) / b) / lam
    ),
)

WEIBULL = DistributionSpec(
    "dweib",
    "Weibull: P(X > x) = exp(-lambda x^v)",
    (Parameter("v", "shape", POSITIVE), RATE),
    lambda x, v, lam: log(v) + log(lam) + (v - 1.0) * log(x) - lam * exp(v * log(x)),
    aliases=("dweibull",),
    low=0.0,
    support_point=lambda v, lam: _build_clipped_scale(-log(lam) / v, v),
    scale=lambda v, lam: _build_clipped_scale(-log(lam) / v, v),
    draw=lambda allocate_ids, v, lam: _finite_exp(
        log(random_variates.gamma(allocate_ids(), 1.0, lam)) / v
    ),
    tail=lambda x, upper, v, lam: (
        -(lam * exp(v * log(x))) if upper else log_icloglog(log(lam) + v * log(x))
    ),
    quantile=lambda log_odds, v, lam: exp((log(softplus(log_odds)) - log(lam)) / v),
)

PARETO = DistributionSpec(
    "dpar",
    "Pareto: P(X > x) = (c/x)^alpha",
    (Parameter("alpha", "shape", POSITIVE), Parameter("c", "scale", POSITIVE)),
    lambda x, alpha, c: log(alpha) + alpha * log(c) - (alpha + 1.0) * log(x),
    low=0.0,
    lower_bound=SupportBound("must not be below the scale c", lambda alpha, c: c),
    support_point=lambda alpha, c: c + c * minimum(reciprocal(alpha), 1.0),
    draw=lambda allocate_ids, alpha, c: (
        c * _finite_exp(random_variates.gamma(allocate_ids(), 1.0, alpha))
    ),
    tail=lambda x, upper, alpha, c: _build_tail_from_survival(
        alpha * (log(c) - log(build_maximum(x, c))), upper
    ),
    quantile=lambda log_odds, alpha, c: c * exp(softplus(log_odds) / alpha),
)


def _build_beta_prime_density(x: Expr, a: Expr, b: Expr, rate: Expr) -> Expr:
    """Return the log density of x, where rate · x is the odds of a dbeta(a, b) variable."""
    return a * log(rate) + (a - 1.0) * log(x) - (a + b) * log1p(rate * x) - stable_log_beta(a, b)


def _define_beta_prime(
    name: str,
    meaning: str,
    parameters: tuple[Parameter, ...],
    standardize: Callable[..., tuple[Expr, Expr, Expr]],
) -> DistributionSpec:
    """Return a beta prime distribution with (a, b, rate) = standardize(*parameters)."""

    def build_support_point(a: Expr, b: Expr, rate: Expr) -> Expr:
        return a / (b * rate)

    def build_draw(allocate_ids: StreamIdAllocator, a: Expr, b: Expr, rate: Expr) -> Expr:
        log_odds = random_variates.log_gamma(allocate_ids(), a) - random_variates.log_gamma(
            allocate_ids(), b
        )
        return _finite_exp(log_odds - log(rate))

    def build_tail(x: Expr, upper: bool, a: Expr, b: Expr, rate: Expr) -> Expr:
        return tails.LOGIT_BETA.tail(log(rate) + log(x), upper, a, b)

    def build_quantile(log_odds: Expr, a: Expr, b: Expr, rate: Expr) -> Expr:
        return exp(tails.LOGIT_BETA.quantile(log_odds, a, b)) / rate

    return DistributionSpec(
        name,
        meaning,
        parameters,
        lambda x, *values: _build_beta_prime_density(x, *standardize(*values)),
        low=0.0,
        support_point=lambda *values: build_support_point(*standardize(*values)),
        draw=lambda allocate_ids, *values: build_draw(allocate_ids, *standardize(*values)),
        tail=lambda x, upper, *values: build_tail(x, upper, *standardize(*values)),
        quantile=lambda log_odds, *values: build_quantile(log_odds, *standardize(*values)),
    )


F = _define_beta_prime(
    "df",
    "F with n and m degrees of freedom",
    (DEGREES_OF_FREEDOM._replace(name="n"), DEGREES_OF_FREEDOM._replace(name="m")),
    lambda n, m: (0.5 * n, 0.5 * m, n / m),
)

SCALED_GAMMA = _define_beta_prime(
    "dscaled.gamma",
    "A precision whose 1/√x is half-t with scale s and k degrees of freedom",
    (Parameter("s", "scale", POSITIVE), DEGREES_OF_FREEDOM),
    lambda s, k: (0.5 * k, full_like(k, 0.5), k * square(s)),
)


DISTRIBUTIONS = (
    *(LOG_NORMAL, GAMMA, EXPONENTIAL, CHI_SQUARE, NONCENTRAL_CHI_SQUARE, GENERALIZED_GAMMA),
    *(WEIBULL, PARETO, F, SCALED_GAMMA),
)
