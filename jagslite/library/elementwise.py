"""Named elementwise functions."""

import math
from functools import partial

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, primitive, reciprocal
from jagslite.ir.functions import (
    LOGICAL_TRAITS,
    equal,
    exp,
    floor,
    ilogit,
    log,
    maximum,
    sqrt,
    square,
    where,
)
from jagslite.library import scipy_kernels, special
from jagslite.library.formulas import (
    absolute,
    add_numeric_partials,
    identity,
    less_equal,
    round_down,
    round_up,
)
from jagslite.library.scipy_kernels import scipy_primitive
from jagslite.library.specs import declare_function


def _build_sin_partials(y: Expr, x: Expr) -> list[Expr]:
    return [cos(x)]


@primitive(hull=(0, 1), partials=lambda y, x: [1.0])
def cut(x: float) -> float:
    """Return `x`. The planner splits the model at this operation; see `planner.rules.cuts`."""
    return x


@primitive(low=-1.0, high=1.0, partials=_build_sin_partials)
def sin(x: float) -> float:
    return math.sin(x)


@primitive(low=-1.0, high=1.0, partials=lambda y, x: [-sin(x)])
def cos(x: float) -> float:
    return math.cos(x)


@primitive(partials=lambda y, x: [1.0 + square(y)])
def _tan(x: float) -> float:
    return math.tan(x)


@primitive(op.INCREASING, partials=lambda y, x: [sqrt(1.0 + square(y))])
def sinh(x: float) -> float:
    return math.sinh(x)


@primitive(low=1.0, partials=lambda y, x: [sinh(x)])
def _cosh(x: float) -> float:
    return math.cosh(x)


@primitive(op.INCREASING, partials=lambda y, x: [1.0 - square(y)])
def _tanh(x: float) -> float:
    return math.tanh(x)


@primitive(op.INCREASING, partials=lambda y, x: [reciprocal(sqrt(1.0 - square(x)))])
def _arcsin(x: float) -> float:
    return math.asin(x)


@primitive(low=0.0, high=math.pi, partials=lambda y, x: [-reciprocal(sqrt(1.0 - square(x)))])
def _arccos(x: float) -> float:
    return math.acos(x)


@primitive(op.INCREASING, partials=lambda y, x: [reciprocal(1.0 + square(x))])
def arctan(x: float) -> float:
    return math.atan(x)


@primitive(op.INCREASING, partials=lambda y, x: [reciprocal(sqrt(square(x) + 1.0))])
def arcsinh(x: float) -> float:
    return math.asinh(x)


@primitive(op.INCREASING, low=0.0, partials=lambda y, x: [reciprocal(sqrt(square(x) - 1.0))])
def _arccosh(x: float) -> float:
    return math.acosh(x)


@primitive(op.INCREASING, partials=lambda y, x: [reciprocal(1.0 - square(x))])
def _arctanh(x: float) -> float:
    return math.atanh(x)


@primitive(op.DISCONTINUOUS | op.INTEGER | op.INCREASING)
def _trunc(x: float) -> float:
    return float(np.trunc(x)) + 0.0  # never -0


@primitive(**LOGICAL_TRAITS)
def _are_close(a: float, b: float) -> float:
    is_close = (abs(a - b) < 16 * 2.0**-52) | (a == b)
    return math.nan if (a != a) | (b != b) else 1.0 * is_close


@add_numeric_partials
@scipy_primitive()
def bessel_i(x: float, nu: float, scaled: float) -> float:
    y: float = scipy_kernels.ive(nu, x, 0) if scaled else scipy_kernels.iv(nu, x, 0)
    return y if x >= 0.0 and scaled == scaled else math.nan


@add_numeric_partials
@scipy_primitive(low=0.0)
def _bessel_k(x: float, nu: float, scaled: float) -> float:
    y: float = scipy_kernels.kve(nu, x, 0) if scaled else scipy_kernels.kv(nu, x, 0)
    return y if x >= 0.0 and scaled == scaled else math.nan


@add_numeric_partials
@scipy_primitive()
def _bessel_j(x: float, nu: float) -> float:
    return float(scipy_kernels.jv(nu, x, 0)) if x >= 0.0 else math.nan


@add_numeric_partials
@scipy_primitive()
def _bessel_y(x: float, nu: float) -> float:
    return float(scipy_kernels.yv(nu, x, 0)) if x >= 0.0 else math.nan


def _build_absolute(x: Expr) -> Expr:
    """Return |x|. An integer stays an integer with bounds, so that it can be an index."""
    is_integer = x.dag.are_integer(x.refs) & x.is_symbolic
    return apply_piecewise(is_integer, lambda x: maximum(maximum(x, -x), 0.0), absolute, x)


def _build_equals(x: Expr, y: Expr) -> Expr:
    return apply_piecewise(
        x.dag.are_integer(x.refs) & y.dag.are_integer(y.refs), equal, _are_close, x, y
    )


def _round(x: Expr) -> Expr:
    return apply_piecewise(x.dag.are_integer(x.refs), identity, lambda x: floor(x + 0.5), x)


def _cloglog(p: Expr) -> Expr:
    return log(-special.log_complement(p))


_declare_elementwise = partial(declare_function, elementwise=True)

FUNCTIONS = (
    _declare_elementwise("abs", "x", "Absolute value", _build_absolute),
    _declare_elementwise("sqrt", "x", "Square root, for x ≥ 0", sqrt),
    _declare_elementwise("exp", "x", "Exponential", exp),
    _declare_elementwise("log", "x", "Natural logarithm, for x ≥ 0", special.build_accurate_log),
    _declare_elementwise("logit", "p", "log(p / (1 - p))", special.logit),
    _declare_elementwise("ilogit", "x", "1 / (1 + exp(-x))", ilogit),
    _declare_elementwise(
        "probit",
        "p",
        "Standard normal quantile",
        lambda p: special.normal_quantile(special.logit(p)),
    ),
    _declare_elementwise("phi", "x", "Standard normal distribution function", special.phi),
    _declare_elementwise("cloglog", "p", "log(-log(1 - p))", _cloglog),
    _declare_elementwise("icloglog", "x", "1 - exp(-exp(x))", special.icloglog),
    _declare_elementwise("loggam", "x", "log Γ(x), for x > 0", special.loggam),
    _declare_elementwise("logfact", "x", "log Γ(x + 1), for x > -1", special.logfact),
    _declare_elementwise("round", "x", "The nearest integer; ties are rounded up", _round),
    _declare_elementwise("trunc", "x", "Rounded towards 0", _trunc),
    _declare_elementwise("floor", "x", "Rounded down", round_down),
    _declare_elementwise("ceiling", "x", "Rounded up", round_up, "ceil"),
    _declare_elementwise("step", "x", "1 if x ≥ 0, else 0", lambda x: less_equal(0.0, x)),
    _declare_elementwise(
        "equals", "x, y", "1 if x and y differ by less than 3.6e-15, else 0", _build_equals
    ),
    _declare_elementwise("ifelse", "c, a, b", "b where c is 0, else a", where),
    _declare_elementwise("cut", "x", "x, with no feedback from the nodes that read it", cut),
    _declare_elementwise("sin", "x", "Sine", sin),
    _declare_elementwise("cos", "x", "Cosine", cos),
    _declare_elementwise("tan", "x", "Tangent", _tan),
    _declare_elementwise("arcsin", "x", "Inverse sine", _arcsin, "asin"),
    _declare_elementwise("arccos", "x", "Inverse cosine", _arccos, "acos"),
    _declare_elementwise("arctan", "x", "Inverse tangent", arctan, "atan"),
    _declare_elementwise("sinh", "x", "Hyperbolic sine", sinh),
    _declare_elementwise("cosh", "x", "Hyperbolic cosine", _cosh),
    _declare_elementwise("tanh", "x", "Hyperbolic tangent", _tanh),
    _declare_elementwise("arcsinh", "x", "Inverse hyperbolic sine", arcsinh, "asinh"),
    _declare_elementwise("arccosh", "x", "Inverse hyperbolic cosine", _arccosh, "acosh"),
    _declare_elementwise("arctanh", "x", "Inverse hyperbolic tangent", _arctanh, "atanh"),
    _declare_elementwise(
        "besselI", "x, nu, scaled", "Modified Bessel I, times exp(-x) unless scaled is 0", bessel_i
    ),
    _declare_elementwise(
        "besselK", "x, nu, scaled", "Modified Bessel K, times exp(x) unless scaled is 0", _bessel_k
    ),
    _declare_elementwise("besselJ", "x, nu", "Bessel function of the first kind", _bessel_j),
    _declare_elementwise("besselY", "x, nu", "Bessel function of the second kind", _bessel_y),
)
