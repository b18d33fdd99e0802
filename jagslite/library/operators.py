"""The elementwise operators, which rewrite common expressions into the forms the planner knows."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from jagslite.ir import functions
from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, get_operand, primitive
from jagslite.ir.functions import (
    equal,
    exp,
    floor,
    ilogit,
    less,
    log,
    maximum,
    minimum,
    sqrt,
    square,
)
from jagslite.ir.refs import ONE
from jagslite.library.formulas import full_like, identity, less_equal
from jagslite.library.special import are_one_plus, build_accurate_log
from jagslite.library.specs import Formula, declare_function


def _negate_symbolically(x: Expr) -> Expr:
    coefficient, inner, intercept = functions.split_affine(x)
    return apply_piecewise(
        (coefficient == -1) & (intercept == 0), identity, lambda _, x: -x, inner, x
    )


def _build_logistic_quotient(a: Expr, _: Expr, e: Expr) -> Expr:
    """Return a / (1 + e) through `ilogit`, where `e` is an exponential."""
    return apply_piecewise(
        a.refs == e.refs,
        lambda a, u: ilogit(u),
        lambda a, u: a * ilogit(_negate_symbolically(u)),
        a,
        get_operand(e),
    )


def _build_quotient(a: Expr, b: Expr, *_: Expr) -> Expr:
    return apply_piecewise(
        b.values == 0, lambda a, b: full_like(a + b, math.nan), Expr.__truediv__, a, b
    )


def _find_other_exponential(a: Expr, b: Expr) -> Expr:
    """Return e where b = a + e and both are exponentials, and otherwise 1."""
    dag, (numerator, total) = a.dag, np.broadcast_arrays(a.refs, b.refs)
    result = np.full(numerator.shape, ONE)
    is_pair = (dag.get_codes(numerator) == exp.code) & (dag.get_codes(total) == op.SUM)
    is_pair[is_pair] = dag.count_operands(total[is_pair]) == 4
    one, first, other_one, second = dag.get_operands(total[is_pair], np.arange(4)[:, None])
    other = np.where(
        first == numerator[is_pair], second, np.where(second == numerator[is_pair], first, ONE)
    )
    is_match = (one == ONE) & (other_one == ONE) & (dag.get_codes(other) == exp.code)
    result[is_pair] = np.where(is_match, other, ONE)
    return Expr(dag, result)


def _build_exponential_ratio(a: Expr, b: Expr, _: Expr) -> Expr:
    """Return a / b, with exp(u) / (exp(u) + exp(v)) rewritten as ilogit(u - v)."""
    if not exp.matches(a).any():
        return _build_quotient(a, b)
    other = _find_other_exponential(a, b)
    return apply_piecewise(
        other.is_symbolic,
        lambda a, _, e: ilogit(get_operand(a) - get_operand(e)),
        _build_quotient,
        a,
        b,
        other,
    )


def divide(a: Expr, b: Expr) -> Expr:
    if not (b.dag.get_codes(b.refs) == op.SUM).any():
        return _build_quotient(a, b)
    coefficient, inner, intercept = functions.split_affine(b)
    is_logistic = (coefficient == 1) & (intercept == 1) & exp.matches(inner)
    shape = np.broadcast_shapes(a.shape, b.shape)
    return apply_piecewise(
        is_logistic, _build_logistic_quotient, _build_exponential_ratio, a, b, inner
    ).broadcast_to(shape)


def _build_power_partials(z: Expr, x: Expr, y: Expr) -> list[Expr]:
    return [y * _power(x, y - 1.0), z * functions.log_primitive(x)]


@primitive(op.KEEPS_SIGN, hull=(0, 1), partials=_build_power_partials)
def _power(x: float, y: float) -> float:
    return math.nan if (x == 0.0 and y < 0.0) or x != x or y != y else math.pow(x, y)


def _build_log_of_power(z: Expr) -> Expr:
    is_nonnegative = z.dag.get_bounds(get_operand(z).refs)[0] >= 0
    return apply_piecewise(
        is_nonnegative,
        lambda z: get_operand(z, 1) * log(get_operand(z)),
        functions.log_primitive,
        z,
    )


functions.LOG_RULES[_power.code] = _build_log_of_power

_MIN_SHARED_BASE_COUNT = 8  # powers of one base, which then repay computing its logarithm
_SIMPLE_POWERS: dict[float, Formula] = {
    2.0: square,
    -2.0: lambda x: _build_quotient(x.wrap_operand(1.0), square(x)),
    1.0: identity,
    -1.0: lambda x: divide(x.wrap_operand(1.0), x),
    0.5: sqrt,
    -0.5: lambda x: _build_quotient(x.wrap_operand(1.0), sqrt(x)),
    0.0: lambda x: full_like(x, 1.0),
}


def power(x: Expr, y: Expr) -> Expr:
    shape, exponents = np.broadcast_shapes(x.shape, y.shape), y.values
    for exponent, formula in _SIMPLE_POWERS.items():
        if (result := exponents == exponent).any():
            return apply_piecewise(result, lambda x, _: formula(x), power, x, y).broadcast_to(shape)  # noqa: B023
    # An integer exponent keeps the general form, which is exact for integer results.
    is_exponential = ((x.values > 0) | are_one_plus(x)) & y.is_symbolic & ~y.dag.are_integer(y.refs)
    if y.refs.size >= _MIN_SHARED_BASE_COUNT and (x.refs == x.refs.flat[0]).all():
        is_continuous = x.is_symbolic & ~x.dag.are_integer(x.refs)
        is_nonnegative = x.dag.get_bounds(x.refs)[0] >= 0
        is_exponential = is_exponential | (is_continuous & is_nonnegative & (exponents > 0))
    return apply_piecewise(
        is_exponential, lambda x, y: exp(y * build_accurate_log(x)), _power, x, y
    )


@primitive(op.DISCONTINUOUS | op.KEEPS_SIGN, hull=(1, 2))
def _remainder(a: float, b: float) -> float:
    return a % b if b != 0.0 else math.nan


def _build_modulo(a: Expr, b: Expr) -> Expr:
    is_integer = a.dag.are_integer(a.refs) & b.dag.are_integer(b.refs)
    return apply_piecewise(is_integer, lambda a, b: floor(_remainder(a, b)), _remainder, a, b)


@primitive(op.DISCONTINUOUS | op.INTEGER)
def _floor_divide(a: float, b: float) -> float:
    return a // b if b != 0.0 else math.nan


def build_boolean(x: Expr) -> Expr:
    low, high = x.dag.get_bounds(x.refs)
    is_boolean = (low >= 0) & (high <= 1) & x.dag.are_integer(x.refs)
    return apply_piecewise(is_boolean, identity, lambda x: 1.0 - equal(x, 0.0), x)


def _build_conjunction(x: Expr, y: Expr) -> Expr:
    """Return x && y. A product would turn NaN into 0, but variables are never NaN."""
    are_variables = (x.dag.get_codes(x.refs) == op.VARIABLE) & (
        y.dag.get_codes(y.refs) == op.VARIABLE
    )
    return apply_piecewise(are_variables, Expr.__mul__, minimum, build_boolean(x), build_boolean(y))


_declare_operator = partial(declare_function, elementwise=True)

OPERATORS = (
    _declare_operator("+", "x, y", "Sum", Expr.__add__),
    replace(
        _declare_operator(
            "-", "x, y", "Difference; `-x` negates", lambda x, y=None: -x if y is None else x - y
        ),
        arity=(1, 2),
    ),
    _declare_operator("*", "x, y", "Product; 0 times anything is 0", Expr.__mul__),
    _declare_operator("/", "x, y", "Quotient, for y other than 0", divide),
    _declare_operator("^", "x, y", "Power; a negative x needs an integer y", power, "pow"),
    _declare_operator("%%", "x, y", "Remainder, with the sign of y", _build_modulo),
    _declare_operator("%/%", "x, y", "Quotient rounded down", _floor_divide),
    _declare_operator("<", "x, y", "1 if x is below y, else 0", less),
    _declare_operator("<=", "x, y", "1 if x is at most y, else 0", less_equal),
    _declare_operator(">", "x, y", "1 if x is above y, else 0", lambda x, y: less(y, x)),
    _declare_operator(">=", "x, y", "1 if x is at least y, else 0", lambda x, y: less_equal(y, x)),
    _declare_operator("==", "x, y", "1 if x is exactly y, else 0", equal),
    _declare_operator("!=", "x, y", "0 if x is exactly y, else 1", lambda x, y: 1.0 - equal(x, y)),
    _declare_operator("&&", "x, y", "1 if neither is 0, else 0", _build_conjunction),
    _declare_operator(
        "||",
        "x, y",
        "0 if both are 0, else 1",
        lambda x, y: maximum(build_boolean(x), build_boolean(y)),
    ),
    _declare_operator("!", "x", "1 if x is 0, else 0", lambda x: 1.0 - build_boolean(x)),
)
