"""NIMBLE's inverse gamma and Wishart, half-flat and constraint distributions."""

import math
from dataclasses import replace

import numpy as np

from jagslite.ir.expr import Expr, apply_piecewise, get_operand, reciprocal
from jagslite.ir.functions import (
    equal,
    less,
    log,
    minimum,
    require_nonnegative,
    require_positive,
)
from jagslite.ir.refs import ONE
from jagslite.library import matrices, multivariate, random_variates, tails
from jagslite.library.formulas import LOG_2, build_maximum, full_like, less_equal, require_ordered
from jagslite.library.nimble_partitions import EXCHANGEABLE_LABELS, ORDERED_LABELS
from jagslite.library.observables import define_observable, require_above
from jagslite.library.operators import build_boolean
from jagslite.library.positive import build_gamma_support_point
from jagslite.library.shapes import reshape_to_rank
from jagslite.library.special import lgamma
from jagslite.library.specs import (
    POSITIVE,
    Condition,
    DistributionSpec,
    Parameter,
    declare_function,
)

_WISHART = multivariate.WISHART

INVERSE_GAMMA = DistributionSpec(
    "dinvgamma",
    "Inverse gamma: 1/x is dgamma(r, s)",
    (Parameter("r", "shape", POSITIVE), Parameter("s", "scale", POSITIVE)),
    lambda x, r, s: r * log(s) - (r + 1.0) * log(x) - s * reciprocal(x) - lgamma(r),
    low=0.0,
    value_conditions=(Condition("the value must be positive", lambda x, *_: require_positive(x)),),
    support_point=lambda r, s: reciprocal(build_gamma_support_point(r, s)),
    draw=lambda allocate_ids, r, s: reciprocal(random_variates.gamma(allocate_ids(), r, s)),
    tail=lambda x, upper, r, s: tails.GAMMA.tail(s * reciprocal(x), not upper, r),
    quantile=lambda log_odds, r, s: (
        s * reciprocal(build_maximum(tails.GAMMA.quantile(-log_odds, r), 0.0))
    ),
)

HALF_FLAT = DistributionSpec(
    "dhalfflat",
    "The improper uniform distribution on the positive numbers",
    (),
    lambda x: full_like(x, 0.0),
    low=0.0,
    support_point=lambda x: full_like(x, 1.0),
    is_improper=True,
)


def _build_inverse_wishart_density(x: Expr, s: Expr, k: Expr) -> Expr:
    """Return (k log|S| − (k + p + 1) log|X| − tr(S X⁻¹) − k p log 2)/2 − log Γₚ(k/2)."""
    p = x.shape[1]
    inverted, inverse_logdet = matrices.invert_with_logdet(x)
    trace = s.reshape(s.shape[0], -1).dot(inverted.reshape(x.shape[0], -1))
    log_gamma_p = lgamma(0.5 * (k[:, None] - np.arange(p, dtype=float))).sum()
    constant = log_gamma_p + (0.5 * p * LOG_2) * k + 0.25 * p * (p - 1) * math.log(math.pi)
    return 0.5 * (k * matrices.logdet(s) + (k + (p + 1.0)) * inverse_logdet - trace) - constant


def _build_inverse_wishart_support_point(s: Expr, k: Expr) -> Expr:
    assert _WISHART.support_point
    return matrices.inverse(_WISHART.support_point(s, k))


INVERSE_WISHART = replace(
    _WISHART,
    name="dinvwish",
    meaning="Inverse Wishart: inverse(x) is dwish(R, k)",
    log_density=_build_inverse_wishart_density,
    support_point=_build_inverse_wishart_support_point,
    draw=lambda allocate_ids, s, k: matrices.inverse(matrices.draw_wishart(allocate_ids(), s, k)),
)


def _build_truth_value(condition: Expr) -> Expr:
    return build_boolean(reshape_to_rank(condition, 0, "the condition of dconstraint"))


def _require_true(condition: Expr) -> Expr:
    """Require that the 0 or 1 `condition` is 1, by inequalities where it consists of comparisons.

    Samplers turn inequalities into bounds, and the initializer can measure their violation.
    """

    for operation, formula in (
        (minimum, lambda x: _require_true(get_operand(x)) + _require_true(get_operand(x, 1))),
        (less, lambda x: require_above(get_operand(x, 1), get_operand(x))),
        (
            less_equal,
            lambda x: require_ordered(require_nonnegative, get_operand(x), get_operand(x, 1)),
        ),
    ):
        if (is_match := operation.matches(condition)).any():
            return apply_piecewise(is_match, formula, _require_true, condition)
    return require_positive(condition)


CONSTRAINT = define_observable(
    declare_function("dconstraint", "c", "1 if the condition c holds, else 0", _build_truth_value),
    (Parameter("c", "condition"),),
    Condition(
        "the condition must hold where the value is 1, and only there",
        lambda y, c: apply_piecewise(
            y.refs == ONE,
            lambda y, truth: _require_true(truth),
            lambda y, truth: require_positive(equal(y, truth)),
            y,
            build_boolean(c),
        ),
    ),
    discrete=True,
    low=0.0,
    high=1.0,
)

DISTRIBUTIONS = (
    *(INVERSE_GAMMA, INVERSE_WISHART, HALF_FLAT, CONSTRAINT),
    *(ORDERED_LABELS, EXCHANGEABLE_LABELS),
)
