"""Functions that may follow `~`. If observed, their likelihood is 1 where their equation holds."""

import math
from typing import Any

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, primitive, stack
from jagslite.ir.functions import less, require_nonnegative, require_positive, require_zero
from jagslite.library.arrays import SUM
from jagslite.library.discrete import CUT_POINTS, count_cut_points_below, get_cut_point
from jagslite.library.formulas import absolute, require_ordered
from jagslite.library.operators import power
from jagslite.library.shapes import describe_shape, reshape_to_rank, squeeze_value_axes
from jagslite.library.specs import (
    INTEGER_VALUED,
    Condition,
    DistributionSpec,
    FunctionSpec,
    Parameter,
    ShapeError,
    SupportBound,
    declare_function,
)


def define_observable(
    function: FunctionSpec, parameters: tuple[Parameter, ...], *equations: Condition, **traits: Any
) -> DistributionSpec:
    return DistributionSpec(
        function.name,
        function.meaning,
        parameters,
        lambda y, *_: y.wrap_operand(np.zeros(1)),
        support_point=function.build,
        value_conditions=equations,
        observable=function,
        **traits,
    )


def _build_interval_index(t: Expr, c: Expr) -> Expr:
    t = reshape_to_rank(t, 0, "the first argument of dinterval")
    return count_cut_points_below(t, reshape_to_rank(c, 1, "the cut points of dinterval"))


def require_above(t: Expr, end: Expr) -> Expr:
    """Require t > end, also if t has a point mass at its lower bound, as max(0, x) and z·x do."""
    lower_bound = t.dag.get_bounds(t.refs)[0]
    can_equal_bound = (lower_bound == t.dag.get_bounds(end.refs)[1]) & np.isfinite(lower_bound)
    return apply_piecewise(
        can_equal_bound,
        lambda t, end: require_positive(less(end, t)),
        lambda t, end: require_ordered(require_positive, end, t),
        t,
        end,
    )


INTERVAL = define_observable(
    declare_function(
        "dinterval", "t, c", "How many of the cut points c lie below t", _build_interval_index
    ),
    (Parameter("t", "value"), CUT_POINTS),
    Condition(
        "t must lie above the cut point that starts the observed interval",
        lambda y, t, c: require_above(t, get_cut_point(c, y)),
    ),
    Condition(
        "t must not exceed the cut point that ends the observed interval",
        lambda y, t, c: require_ordered(require_nonnegative, t, get_cut_point(c, y + 1.0)),
    ),
    discrete=True,
    low=0.0,
    upper_bound=SupportBound(
        "must not exceed the number of cut points",
        lambda t, c: t.wrap_operand(np.array([float(c.shape[1])])),
    ),
)


@primitive(op.DISCONTINUOUS)
def _round_to_digits(x: float, digits: float) -> float:
    scale = math.pow(10.0, abs(np.rint(digits)))
    y: float = np.rint(x * scale) / scale if digits >= 0.0 else np.rint(x / scale) * scale
    return y if math.isfinite(y) or digits != digits else x


def _build_rounding_tolerance(digits: Expr) -> Expr:
    return 0.5 * power(digits.wrap_operand(10.0), -digits)


def _require_rounds_to(y: Expr, t: Expr, digits: Expr) -> Expr:
    """Require that `t` rounds to `y`. Ties to even matter only for an integer or constant `t`."""
    can_tie = t.dag.are_integer(t.refs) | ~t.is_symbolic
    if can_tie.all():
        return require_nonnegative(
            1e-6 * _build_rounding_tolerance(digits) - absolute(_round_to_digits(t, digits) - y)
        )
    low, high = y - _build_rounding_tolerance(digits), y + _build_rounding_tolerance(digits)
    return require_ordered(require_nonnegative, low, t) + require_ordered(
        require_nonnegative, t, high
    )


ROUND = define_observable(
    declare_function(
        "dround",
        "t, d",
        "t rounded to d decimals; ties go to even",
        _round_to_digits,
        elementwise=True,
    ),
    (Parameter("t", "value"), Parameter("d", "number of decimals", INTEGER_VALUED)),
    Condition(
        "the value must have no more than d decimals",
        lambda y, t, d: require_nonnegative(
            1e-6 * _build_rounding_tolerance(d) - absolute(_round_to_digits(y, d) - y)
        ),
    ),
    Condition("t must round to the value", _require_rounds_to),
)


def _build_elementwise_sum(*terms: Expr) -> Expr:
    terms = tuple(map(squeeze_value_axes, terms))
    for term in terms:
        if term.shape[1:] != terms[0].shape[1:]:
            raise ShapeError(
                f"dsum cannot add {describe_shape(terms[0])} and {describe_shape(term)}"
            )
    return stack(terms).sum()


def define_observable_sum(function: FunctionSpec) -> DistributionSpec:
    phrase = "the arguments must sum to the value"
    return define_observable(
        function, (), Condition(phrase, lambda y, *x: require_zero(function.build(*x) - y))
    )


DISTRIBUTIONS = (
    INTERVAL,
    ROUND,
    define_observable_sum(
        declare_function(
            "dsum", "x, ...", "Elementwise sum of arguments of one shape", _build_elementwise_sum
        )
    ),
    define_observable_sum(SUM),
)
