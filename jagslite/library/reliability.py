"""Lifetime and extreme-value distributions of OpenBUGS, and the scale priors of runjags."""

import math
from functools import partial

from jagslite.ir.expr import Expr, primitive, reciprocal
from jagslite.ir.functions import exp, less, log, require_positive, sqrt, where
from jagslite.library.formulas import LOG_2, add_numeric_partials, build_maximum
from jagslite.library.random_variates import MIN_POSITIVE_DRAW
from jagslite.library.special import log1p
from jagslite.library.specs import NONNEGATIVE, POSITIVE, Condition, Parameter, SupportBound
from jagslite.library.transformed import (
    EXPM1,
    EXPONENTIAL,
    HYPERBOLIC_SECANT,
    LOG,
    LOG1P,
    LOGISTIC,
    MAXIMUM_GUMBEL,
    MINIMUM_GUMBEL,
    NORMAL,
    SINH,
    Bijector,
    define_transformed,
    log_softplus,
    make_scale,
    make_shift,
    make_threshold,
    reflect_bijector,
)

_NEWTON_STEP_COUNT = 5  # the initial error is below 0.4, and each step at least squares it
_SHAPE_A, _SHAPE_B = Parameter("a", "shape", POSITIVE), Parameter("b", "shape", POSITIVE)
_RATE, _SCALE = Parameter("b", "rate", POSITIVE), Parameter("b", "scale", POSITIVE)
_LOCATION = Parameter("a", "location")
_define_on_real_line = partial(define_transformed, low=-math.inf)


def _make_log_product(factor: Expr) -> Bijector:
    """Return the map from log y to log(`factor` · y)."""
    return make_shift(log(factor))


def _make_log_ratio(divisor: Expr) -> Bijector:
    """Return the map from log y to log(y / `divisor`)."""
    return make_shift(-log(divisor))


def _make_exponentiation(power: Expr) -> tuple[Bijector, ...]:
    """Return the map from log H to -log(-log F), where F = (1 - exp(-H))^`power`."""
    return EXPM1, reflect_bijector(LOG1P), _make_log_ratio(power)


def _make_linear_hazard(a: Expr, b: Expr) -> Bijector:
    """Return the cumulative hazard a x + b x²/2."""

    def invert(hazard: Expr) -> Expr:
        ratio = a * reciprocal(sqrt(hazard))
        return 2.0 * sqrt(hazard) * reciprocal(ratio + sqrt(ratio * ratio + 2.0 * b))

    return Bijector(lambda x: x * (a + (0.5 * b) * x), lambda x: log(a + b * x), invert)


def _make_modified_log(ratio: Expr) -> Bijector:
    """Return u + `ratio` · e^u. Its inverse solves v + e^v = s by Newton's method."""

    def invert(z: Expr) -> Expr:
        log_ratio = log(build_maximum(ratio, MIN_POSITIVE_DRAW))
        s = z + log_ratio
        v = start = log_softplus(s)
        for _ in range(_NEWTON_STEP_COUNT):
            v = _replace_nan(v - (v + exp(v) - s) * reciprocal(1.0 + exp(v)), start)
        return v - log_ratio

    return Bijector(lambda u: u + ratio * exp(u), lambda u: log1p(ratio * exp(u)), invert)


@primitive(hull=(0, 2), partials=lambda y, x, default: [1.0, 0.0])
def _replace_nan(x: float, default: float) -> float:
    return x if x == x else default


@add_numeric_partials
@primitive()
def _generalized_log1p(z: float, eta: float) -> float:
    """Return log(1 + `eta` · z) / `eta`, which is infinite outside its domain."""
    return z if eta == 0.0 else math.log1p(-1.0 if eta * z < -1.0 else eta * z) / eta


@add_numeric_partials
@primitive()
def _generalized_expm1(y: float, eta: float) -> float:
    return y if eta == 0.0 else math.expm1(eta * y) / eta


def _make_extreme_value_map(location: Bijector, sigma: Expr, eta: Expr) -> tuple[Bijector, ...]:
    shape = Bijector(
        lambda z: _generalized_log1p(z, eta),
        lambda z: -(eta * _generalized_log1p(z, eta)),
        lambda y: _generalized_expm1(y, eta),
    )
    return location, make_scale(reciprocal(sigma)), shape


_EXTREME_VALUE_PARAMETERS = (
    Parameter("mu", "location"),
    Parameter("sigma", "scale", POSITIVE),
    Parameter("eta", "shape"),
)
_define_extreme_value = partial(
    _define_on_real_line,
    value_conditions=(
        Condition(
            "the value must make 1 + eta (x - mu)/sigma positive",
            lambda x, mu, sigma, eta: require_positive(sigma + eta * (x - mu)),
        ),
    ),
    upper_bound=SupportBound(
        "must not exceed mu - sigma/eta if eta < 0",
        lambda mu, sigma, eta: where(less(eta, 0.0), mu - sigma / eta, math.inf),
        implied=True,
    ),
)

DISTRIBUTIONS = (
    define_transformed(
        "dbs",
        "Birnbaum-Saunders: P(X ≤ x) = Φ((√(x/b) - √(b/x))/a)",
        (_SHAPE_A, _SCALE),
        NORMAL,
        lambda a, b: (
            *(LOG, _make_log_ratio(b), make_scale(a.wrap_operand(0.5))),
            *(SINH, make_scale(2.0 * reciprocal(a))),
        ),
    ),
    define_transformed(
        "dburrX",
        "Burr X: P(X ≤ x) = (1 - exp(-(b x)²))^a",
        (_SHAPE_A, _RATE),
        MAXIMUM_GUMBEL,
        lambda a, b: (
            *(LOG, _make_log_product(b), make_scale(a.wrap_operand(2.0))),
            *_make_exponentiation(a),
        ),
    ),
    define_transformed(
        "dburrXII",
        "Burr XII: P(X > x) = (1 + x^b)^(-a)",
        (_SHAPE_A, _SHAPE_B),
        MINIMUM_GUMBEL,
        lambda a, b: (LOG, make_scale(b), LOG1P, _make_log_product(a)),
    ),
    define_transformed(
        "dexp.power",
        "Exponential power: P(X > x) = exp(1 - exp((b x)^a))",
        (_SHAPE_A, _RATE),
        MINIMUM_GUMBEL,
        lambda a, b: (LOG, _make_log_product(b), make_scale(a), EXPM1),
    ),
    define_transformed(
        "dexp.weib",
        "Exponentiated Weibull: P(X ≤ x) = (1 - exp(-x^a))^b",
        (_SHAPE_A, _SHAPE_B),
        MAXIMUM_GUMBEL,
        lambda a, b: (LOG, make_scale(a), *_make_exponentiation(b)),
    ),
    define_transformed(
        "dext.exp",
        "Marshall-Olkin extended exponential: P(X > x) = a/(exp(b x) + a - 1)",
        (_SHAPE_A, _RATE),
        LOGISTIC,
        lambda a, b: (LOG, _make_log_product(b), EXPM1, _make_log_ratio(a)),
        includes_zero=True,
    ),
    define_transformed(
        "dext.weib",
        "Marshall-Olkin extended Weibull: P(X > x) = b/(exp(x^a) + b - 1)",
        (_SHAPE_A, _SHAPE_B),
        LOGISTIC,
        lambda a, b: (LOG, make_scale(a), EXPM1, _make_log_ratio(b)),
    ),
    define_transformed(
        "dflex.weib",
        "Flexible Weibull: P(X > x) = exp(-exp(a x - b/x))",
        (_SHAPE_A, _SHAPE_B),
        MINIMUM_GUMBEL,
        lambda a, b: (
            *(LOG, make_shift(0.5 * (log(a) - log(b)))),
            *(SINH, make_scale(exp(0.5 * (log(a) + log(b)) + LOG_2))),
        ),
    ),
    define_transformed(
        "dgen.exp",
        "Generalised exponential: P(X ≤ x) = (1 - exp(-b x))^a",
        (_SHAPE_A, _RATE),
        MAXIMUM_GUMBEL,
        lambda a, b: (LOG, _make_log_product(b), *_make_exponentiation(a)),
    ),
    _define_extreme_value(
        "dgev",
        "Generalised extreme value: P(X ≤ x) = exp(-(1 + eta (x - mu)/sigma)^(-1/eta))",
        _EXTREME_VALUE_PARAMETERS,
        MAXIMUM_GUMBEL,
        lambda mu, sigma, eta: _make_extreme_value_map(make_shift(-mu), sigma, eta),
        lower_bound=SupportBound(
            "must not be below mu - sigma/eta if eta > 0",
            lambda mu, sigma, eta: where(less(0.0, eta), mu - sigma / eta, -math.inf),
            implied=True,
        ),
    ),
    define_transformed(
        "dgp.weib",
        "Generalised power Weibull: P(X > x) = exp(1 - (1 + x^a)^b)",
        (_SHAPE_A, _SHAPE_B),
        MINIMUM_GUMBEL,
        lambda a, b: (LOG, make_scale(a), LOG1P, _make_log_product(b), EXPM1),
    ),
    _define_extreme_value(
        "dgpar",
        "Generalised Pareto: P(X > x) = (1 + eta (x - mu)/sigma)^(-1/eta)",
        _EXTREME_VALUE_PARAMETERS,
        EXPONENTIAL,
        lambda mu, sigma, eta: _make_extreme_value_map(make_threshold(mu), sigma, eta),
        lower_bound=SupportBound("must not be below the location mu", lambda mu, *_: mu),
    ),
    define_transformed(
        "dgpz",
        "Gompertz: the hazard is b exp(a x)",
        (_SHAPE_A, _RATE),
        MINIMUM_GUMBEL,
        lambda a, b: (LOG, _make_log_product(a), EXPM1, make_shift(log(b) - log(a))),
        includes_zero=True,
    ),
    _define_on_real_line(
        "dgumbel",
        "Gumbel: P(X ≤ x) = exp(-exp(-b (x - a)))",
        (_LOCATION, _RATE),
        MAXIMUM_GUMBEL,
        lambda a, b: (make_shift(-a), make_scale(b)),
    ),
    define_transformed(
        "dinv.weib",
        "Inverse Weibull, or Fréchet: P(X ≤ x) = exp(-(b/x)^a)",
        (_SHAPE_A, _SCALE),
        MAXIMUM_GUMBEL,
        lambda a, b: (LOG, _make_log_ratio(b), make_scale(a)),
    ),
    define_transformed(
        "dlin.fr",
        "Linear failure rate: the hazard is a + b x",
        (Parameter("a", "intercept", NONNEGATIVE), Parameter("b", "coefficient", NONNEGATIVE)),
        EXPONENTIAL,
        lambda a, b: (_make_linear_hazard(a, b),),
        includes_zero=True,
        parameter_conditions=(
            Condition("a and b must not both be 0", lambda a, b: require_positive(a + b)),
        ),
    ),
    define_transformed(
        "dlog.logis",
        "Log-logistic: P(X > x) = 1/(1 + (x/b)^a)",
        (_SHAPE_A, _SCALE),
        LOGISTIC,
        lambda a, b: (LOG, _make_log_ratio(b), make_scale(a)),
    ),
    _define_on_real_line(
        "dlog.weib",
        "Log-Weibull: P(X > x) = exp(-exp((x - a)/b))",
        (_LOCATION, _SCALE),
        MINIMUM_GUMBEL,
        lambda a, b: (make_shift(-a), make_scale(reciprocal(b))),
    ),
    define_transformed(
        "dlogistic.exp",
        "Logistic-exponential: P(X > x) = 1/(1 + (exp(b x) - 1)^a)",
        (_SHAPE_A, _RATE),
        LOGISTIC,
        lambda a, b: (LOG, _make_log_product(b), EXPM1, make_scale(a)),
    ),
    define_transformed(
        "dweib.modified",
        "Modified Weibull: P(X > x) = exp(-a x^b exp(c x))",
        (Parameter("a", "rate", POSITIVE), _SHAPE_B, Parameter("c", "acceleration", NONNEGATIVE)),
        MINIMUM_GUMBEL,
        lambda a, b, c: (LOG, _make_modified_log(c / b), make_scale(b), _make_log_product(a)),
    ),
    _define_on_real_line(
        "dweib3",
        "Shifted Weibull: P(X > x) = exp(-b (x - c)^a)",
        (_SHAPE_A, _RATE, Parameter("c", "threshold")),
        MINIMUM_GUMBEL,
        lambda a, b, c: (make_threshold(c), LOG, make_scale(a), _make_log_product(b)),
        lower_bound=SupportBound("must not be below the threshold c", lambda a, b, c: c),
    ),
)

SCALE_PRIORS = (
    define_transformed(
        "dhalfcauchy",
        "Half-Cauchy with median s",
        (Parameter("s", "scale", POSITIVE),),
        HYPERBOLIC_SECANT,
        lambda s: (LOG, _make_log_ratio(s)),
        includes_zero=True,
    ),
    define_transformed(
        "dmouch",
        "DuMouchel's prior: P(X > x) = s/(s + x)",
        (Parameter("s", "scale", POSITIVE),),
        LOGISTIC,
        lambda s: (LOG, _make_log_ratio(s)),
        includes_zero=True,
    ),
)
