"""Expression helpers that the formulas of several specifications share."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.ir.expr import Expr, Operand, Primitive, apply_piecewise, primitive
from jagslite.ir.functions import (
    LOGICAL_TRAITS,
    floor,
    less,
    log_primitive,
    maximum,
    minimum,
    select_element,
)
from jagslite.ir.refs import NOT_A_NUMBER, ZERO
from jagslite.ir.small_arrays import broadcast_shapes

LOG_2PI = math.log(2 * math.pi)
LOG_2 = math.log(2.0)


def full_like(like: Expr, value: float) -> Expr:
    return like.wrap_operand(np.full(like.shape, value))


def identity(x: Expr, *_: Expr) -> Expr:
    return x


@primitive(low=0.0, partials=lambda y, x: [less(0.0, x) - less(x, 0.0)])
def absolute(x: float) -> float:
    return abs(x)


@primitive(**LOGICAL_TRAITS)
def less_equal(a: float, b: float) -> float:
    return math.nan if (a != a) | (b != b) else 1.0 * (a <= b)


def round_down(x: Expr) -> Expr:
    return apply_piecewise(x.dag.are_integer(x.refs), identity, floor, x)


def round_up(x: Expr) -> Expr:
    return apply_piecewise(x.dag.are_integer(x.refs), identity, lambda x: -floor(-x), x)


def _build_extremum(a: Expr, b: Expr, is_maximum: bool) -> Expr:
    """Return the maximum or minimum, with no new node where the bounds determine it."""

    def is_extremum(a: Expr, b: Expr) -> Any:
        (a_low, a_high), (b_low, b_high) = a.dag.get_bounds(a.refs), b.dag.get_bounds(b.refs)
        # A symbolic value may be NaN, which must propagate.
        return (a_low >= b_high if is_maximum else a_high <= b_low) & (
            a.is_symbolic | ~b.is_symbolic
        )

    def build_otherwise(a: Expr, b: Expr) -> Expr:
        return apply_piecewise(
            is_extremum(b, a), identity, maximum if is_maximum else minimum, b, a
        )

    shape = broadcast_shapes(a.shape, b.shape)
    return apply_piecewise(is_extremum(a, b), identity, build_otherwise, a, b).broadcast_to(shape)


def build_maximum(a: Expr, b: Operand) -> Expr:
    return _build_extremum(a, a.wrap_operand(b), True)


def build_minimum(a: Expr, b: Operand) -> Expr:
    return _build_extremum(a, a.wrap_operand(b), False)


def require_ordered(require: Callable[[Expr], Expr], low: Expr, high: Expr) -> Expr:
    """Return `require(high - low)`, or 0 where either bound is infinite."""
    is_unbounded = (low.values == -math.inf) | (high.values == math.inf)
    if is_unbounded.all():
        return low.wrap_operand(np.zeros(is_unbounded.shape))
    return apply_piecewise(
        is_unbounded, lambda a, _: full_like(a, 0.0), lambda a, b: require(b - a), low, high
    )


def get_element(options: Expr, index: Expr) -> Expr:
    """Return the element of each vector at the one-based `index`; NaN if that is invalid."""
    if not index.is_constant:
        return select_element(options.pack_vector(), index)
    position = index.values
    is_valid = (position >= 1) & (position <= options.shape[1]) & (position == np.floor(position))
    selected = options.refs[
        np.arange(options.shape[0]), np.where(is_valid, position, 1).astype(int) - 1
    ]
    return Expr(options.dag, np.where(is_valid, selected, NOT_A_NUMBER))


@primitive(hull=(0, 1), partials=lambda y, value, condition: [1.0, 0.0])
def _mask_invalid(value: float, condition: float) -> float:
    return value if condition == 0.0 else math.nan


def mask_invalid(condition: Expr, value: Expr) -> Expr:
    """Return `value` where the constraint term `condition` is 0, and NaN elsewhere."""
    value = value.broadcast_to(broadcast_shapes(value.shape, condition.shape))
    return apply_piecewise(condition.refs == ZERO, identity, _mask_invalid, value, condition)


@primitive()
def _central_difference(above: float, below: float, step: float) -> float:
    derivative = (above - below) / (2.0 * step)
    return derivative if math.isfinite(derivative) else 0.0


def add_numeric_partials(function: Primitive) -> Primitive:
    """Set the partials of the smooth scalar `function` to central differences."""

    def build_partial(operands: tuple[Expr, ...], k: int) -> Operand:
        before, x, after = operands[:k], operands[k], operands[k + 1 :]
        if not x.is_symbolic.any():
            return 0.0
        step = 1e-5 * absolute(x) + 1e-9
        return _central_difference(
            function(*before, x + step, *after), function(*before, x - step, *after), step
        )

    function.partials = lambda y, *operands: [
        build_partial(operands, k) for k in range(len(operands))
    ]
    return function


def fold_constants(result: Expr, *operands: Expr) -> Expr:
    """Return `result`, evaluated to constants if all of `operands` are constant."""
    if any(operand.is_symbolic.any() for operand in operands):
        return result
    return result.wrap_operand(evaluate(result))


def build_rounded_log(x: Expr) -> Expr:
    """Return the logarithm of the floating-point value of `x`, which may have underflowed.

    A transform replaces `log(x)` by its exact coordinate. That must not happen to a term that is
    to cancel a log-gamma term of the rounded value, or the density grows without bound as x → 0.
    """
    return log_primitive(maximum(x, math.ulp(0.0)))
