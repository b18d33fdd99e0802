"""NIMBLE's functions that JAGS lacks, and those into which its syntax is translated."""

import math
from functools import partial

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, apply_piecewise, get_operand, reciprocal, stack
from jagslite.ir.functions import ilogit, require_nonnegative, sqrt
from jagslite.ir.refs import ONE, ZERO
from jagslite.jit.pointers import Mask
from jagslite.library.formulas import build_maximum, build_minimum, full_like, mask_invalid
from jagslite.library.operators import power
from jagslite.library.shapes import (
    describe_shape,
    flatten_value_axes,
    reshape_to_rank,
    squeeze_value_axes,
)
from jagslite.library.special import log1p
from jagslite.library.specs import Formula, ShapeError, declare_function

_MAX_IDENTITY_SIZE = 10_000  # 800 MB of references
_MAX_FACTOR_DEPTH = 6  # a recurrence can nest products as deeply as its series is long


def _are_nonnegative_products(x: Expr) -> Mask:
    dag = x.dag
    is_product: Mask = dag.get_codes(x.refs) == op.SUM
    is_product[is_product] = dag.count_operands(x.refs[is_product]) == 2
    factors = dag.get_operands(x.refs[is_product], np.arange(2)[:, None])
    is_product[is_product] = (dag.get_bounds(factors)[0] >= 0).all(axis=0)
    return is_product


def _build_scale_power(x: Expr, y: Expr, depth: int = 0) -> Expr:
    """Return x^y, or NaN for x < 0.

    The power is applied to each factor of x, and cancels roots and reciprocals. A precision that
    is computed from `sd = sqrt(g * v)` is then linear in 1/v, as the conjugate updates require.
    """
    recurse = partial(_build_scale_power, depth=depth + 1)
    if depth < _MAX_FACTOR_DEPTH and not y.is_symbolic.any():
        for is_match, formula in (
            (sqrt.matches(x), lambda x, y: recurse(get_operand(x), 0.5 * y)),
            (reciprocal.matches(x), lambda x, y: recurse(get_operand(x), -y)),
            (
                _are_nonnegative_products(x),
                lambda x, y: recurse(get_operand(x), y) * recurse(get_operand(x, 1), y),
            ),
        ):
            if is_match.any():
                return apply_piecewise(is_match, formula, recurse, x, y)
    return apply_piecewise(
        x.dag.get_bounds(x.refs)[0] >= 0,
        power,
        lambda x, y: mask_invalid(require_nonnegative(x), power(x, y)),
        x,
        y,
    )


def _build_stick_weights(fractions: Expr) -> Expr:
    fractions = reshape_to_rank(fractions, 1, "the argument of stick_breaking")
    remainder, weights = full_like(fractions[:, 0], 1.0), []
    for index in range(fractions.shape[1]):
        weights.append(fractions[:, index] * remainder)
        remainder = remainder * (1.0 - fractions[:, index])
    return stack([*weights, remainder])


def _build_cholesky_factor(a: Expr) -> Expr:
    """Return the upper triangular U with UᵀU = `a`, a row at a time."""
    a = reshape_to_rank(a, 2, "the argument of chol")
    factor = Expr(a.dag, np.full(a.shape, ZERO))
    for i in range(a.shape[1]):
        row = a[:, i, i:]
        if i:
            above = Expr(a.dag, factor.refs[:, :i, i:].swapaxes(1, 2))
            row = row - above.dot(above[:, :1])
        pivot = sqrt(row[:, :1])
        factor.refs[:, i, i:] = np.concatenate([pivot.refs, (row[:, 1:] / pivot).refs], axis=1)
    return squeeze_value_axes(factor)


def _make_triangle_formula(is_upper: bool) -> Formula:
    def build_triangle(a: Expr) -> Expr:
        a = reshape_to_rank(a, 2, "a triangular matrix")
        is_kept = np.tri(a.shape[1], dtype=bool)
        mask = is_kept.T if is_upper else is_kept
        return squeeze_value_axes(a.rearrange(lambda refs: np.where(mask, refs, ZERO)))

    return build_triangle


def _build_diagonal(x: Expr) -> Expr:
    x = squeeze_value_axes(x)
    if len(x.shape) > 2:
        x = reshape_to_rank(x, 2, "the argument of diag")
        return x.rearrange(lambda refs: refs.diagonal(axis1=1, axis2=2))
    if len(x.shape) == 1:
        size = x.values[0]
        if (x.values != size).any() or not 1 <= size <= _MAX_IDENTITY_SIZE or size % 1:
            raise ShapeError(f"the size must be one fixed integer from 1 to {_MAX_IDENTITY_SIZE}")
        x = Expr(x.dag, np.full((1, int(size)), ONE))
    is_diagonal = np.eye(x.shape[1], dtype=bool)
    return squeeze_value_axes(x.rearrange(lambda refs: np.where(is_diagonal, refs[:, None], ZERO)))


def _restore_axes(x: Expr, indices: list[Expr]) -> Expr:
    """Return `x` with one axis for each of `indices`, since values lose their axes of length 1.

    Such an axis is inserted where the index is 1, or else where it is empty, from the right.
    """
    if len(x.shape) == len(indices) + 1:
        return x
    if len(indices) == 1:
        return flatten_value_axes(x)
    extents = list(squeeze_value_axes(x).shape[1:])
    if len(extents) > len(indices):
        raise ShapeError(f"{describe_shape(x)} cannot take {len(indices)} indices")
    priorities = [2 * (i.values == 1).all() + (i.values == math.inf).all() for i in indices]
    unit_axes = np.argsort(priorities, kind="stable")[len(extents) :]
    shape = [1 if axis in unit_axes else extents.pop(0) for axis in range(len(indices))]
    return x.reshape(x.shape[0], *shape)


def _build_subscript(x: Expr, *indices: Expr) -> Expr:
    if any(index.is_symbolic.any() for index in indices):
        raise ShapeError("an index is random; give the value a name, then index that")
    restored = _restore_axes(x, list(indices))
    grid = [np.arange(x.shape[0]).reshape(-1, *(1,) * len(indices))]
    for axis, (index, extent) in enumerate(zip(indices, restored.shape[1:], strict=True)):
        values = flatten_value_axes(index).values
        if (values == math.inf).all():
            values = np.arange(1.0, extent + 1)[None]
        invalid = values[~np.isin(values, np.arange(1, extent + 1))]
        if invalid.size or not values.size:
            detail = f"{invalid[0]:g}" if invalid.size else "empty"
            raise ShapeError(f"index {axis + 1} is {detail}, but the value is {describe_shape(x)}")
        shape = [-1 if other == axis else 1 for other in range(len(indices))]
        grid.append(values.astype(np.int64).reshape(len(values), *shape) - 1)
    return squeeze_value_axes(restored[tuple(grid)])


_declare_elementwise = partial(declare_function, elementwise=True)

FUNCTIONS = (
    _declare_elementwise("expit", "x", "The same as ilogit", ilogit),
    _declare_elementwise("log1p", "x", "log(1 + x), accurate for small x", log1p),
    _declare_elementwise("pmin", "x, y", "The smaller of corresponding elements", build_minimum),
    _declare_elementwise("pmax", "x, y", "The larger of corresponding elements", build_maximum),
    _declare_elementwise(
        "pow.scale", "x, y", "x^y for a scale x, which must not be negative", _build_scale_power
    ),
    declare_function(
        "stick_breaking",
        "v",
        "Weights v[k] (1 - v[1]) ... (1 - v[k-1]), followed by the remainder",
        _build_stick_weights,
    ),
    declare_function(
        "chol", "A", "The upper triangular U with t(U) %*% U equal to A", _build_cholesky_factor
    ),
    declare_function("triu", "A", "A with 0 below the diagonal", _make_triangle_formula(True)),
    declare_function("tril", "A", "A with 0 above the diagonal", _make_triangle_formula(False)),
    declare_function(
        "diag",
        "x",
        "The diagonal of a matrix, the matrix with diagonal x, or the identity matrix of size x",
        _build_diagonal,
    ),
    declare_function(
        "subscript",
        "x, i, ...",
        "x[i, ...] for any expression x; an infinite index selects a whole axis",
        _build_subscript,
    ),
)
