"""Functions of vectors, matrices and arrays."""

import math
from collections.abc import Callable

import numpy as np

from jagslite.errors import LimitError
from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, Primitive, concatenate, primitive
from jagslite.ir.functions import maximum, minimum, sqrt, square
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import matrices
from jagslite.library.formulas import fold_constants, mask_invalid
from jagslite.library.shapes import (
    describe_shape,
    flatten_value_axes,
    reshape_to_rank,
    squeeze_value_axes,
)
from jagslite.library.specs import INCREASING, Formula, FunctionSpec, ShapeError, declare_function

_MAX_REPEATED_COUNT = 1 << 27


def _concatenate_elements(*arrays: Expr) -> Expr:
    return (
        flatten_value_axes(arrays[0])
        if len(arrays) == 1
        else concatenate([flatten_value_axes(x) for x in arrays])
    )


def _declare_vector_function(
    name: str, arguments: str, meaning: str, formula: Formula, min_length: int = 1
) -> FunctionSpec:
    """Declare a function of the concatenated elements of all its arguments."""

    def build(*arrays: Expr) -> Expr:
        x = _concatenate_elements(*arrays)
        if x.shape[1] < min_length:
            raise ShapeError(f"{name} needs {min_length} or more values, but has {x.shape[1]}")
        return squeeze_value_axes(formula(x))

    return declare_function(name, arguments, meaning, build)


def _build_mean(x: Expr) -> Expr:
    is_exact = (~x.is_symbolic | x.dag.are_integer(x.refs)).all()
    return x.sum() / float(x.shape[1]) if is_exact else x.dot(1.0 / x.shape[1])


def _build_standard_deviation(x: Expr) -> Expr:
    return sqrt(square(x - _build_mean(x)[:, None]).sum() / (x.shape[1] - 1.0))


def _build_product(x: Expr) -> Expr:
    return x.reduce(Expr.__mul__) if x.shape[1] else x.sum() + 1.0


def _build_inner_product(x: Expr, y: Expr) -> Expr:
    a, b = flatten_value_axes(x), flatten_value_axes(y)
    if a.shape[1] != b.shape[1]:
        raise ShapeError(
            f"inprod needs equal lengths, but has {describe_shape(x)} and {describe_shape(y)}"
        )
    return a.dot(b)


def _build_matrix_product(a: Expr, b: Expr) -> Expr:
    """Return a %*% b. A vector is a row on the left and a column on the right, if that fits."""
    lefts, rights = (
        [x.shape[1:]]
        if len(x.shape) > 2
        else [(1, math.prod(x.shape[1:])), (math.prod(x.shape[1:]), 1)]
        for x in (a, b)
    )
    both_vectors = len(a.shape) == len(b.shape) == 2
    for left in lefts[:1] if both_vectors else lefts:
        for right in rights[::-1]:
            if len(left) == len(right) == 2 and left[1] == right[0]:
                columns = _build_transpose(b.reshape(b.shape[0], *right))
                return squeeze_value_axes(
                    a.reshape(a.shape[0], *left)[:, :, None].dot(columns[:, None])
                )
    raise ShapeError(f"%*% cannot multiply {describe_shape(a)} by {describe_shape(b)}")


def _build_transpose(x: Expr) -> Expr:
    if len(x.shape) > 3:
        raise ShapeError(f"t needs a vector or a matrix, but has {describe_shape(x)}")
    if len(x.shape) == 3:
        return x.rearrange(lambda refs: refs.swapaxes(1, 2))
    return x[:, None] if len(x.shape) == 2 else x


def _build_repetition(x: Expr, times: Expr) -> Expr:
    x, counts = flatten_value_axes(x), flatten_value_axes(times).values[0]
    if not ((counts >= 0) & (counts == np.floor(counts))).all():
        raise ShapeError("the counts of rep must be whole numbers that are not negative")
    if len(counts) not in (1, x.shape[1]):
        raise ShapeError(f"rep has {x.shape[1]} values, but {len(counts)} counts")
    if x.shape[0] * x.shape[1] * counts.mean() > _MAX_REPEATED_COUNT:
        raise LimitError(f"rep would make more than {_MAX_REPEATED_COUNT:,} values")
    if len(counts) == 1:
        return squeeze_value_axes(x.rearrange(lambda refs: np.tile(refs, int(counts[0]))))
    return squeeze_value_axes(x.rearrange(lambda refs: np.repeat(refs, counts.astype(int), axis=1)))


@jit_helper
def _argsort(x: Floats) -> Ints:
    """Return the indices that sort `x` stably, by Shell's sort, which compiles quickly."""
    order, gap = np.arange(len(x)), len(x)
    while gap > 1:
        gap = gap // 3 + 1
        for i in range(gap, len(x)):
            inserted, j = order[i], i
            while j >= gap:
                other = order[j - gap]
                if not (x[other] > x[inserted] or (x[other] == x[inserted] and other > inserted)):
                    break
                order[j] = other
                j -= gap
            order[j] = inserted
    return order


@jit_helper
def _propagate_nan(result: Floats, x: Floats) -> None:
    """Fill `result` with NaN if any element of `x` is NaN."""
    has_nan = False
    for value in x:
        has_nan |= value != value
    for k in range(len(result) * has_nan):
        result[k] = math.nan


def _reverse_sort(y: Floats, x: Floats, dy: Floats, dx: Floats) -> None:
    for k, index in enumerate(_argsort(x)):
        dx[index] += dy[k]


@primitive(op.ARRAY, hull=(0, 1), reverse=_reverse_sort)
def sort(result: Floats, x: Floats) -> None:
    for k, index in enumerate(_argsort(x)):
        result[k] = x[index]
    _propagate_nan(result, x)


@primitive(op.ARRAY | op.DISCONTINUOUS | op.INTEGER, low=1.0)
def _order(result: Floats, x: Floats) -> None:
    for k, index in enumerate(_argsort(x)):
        result[k] = index + 1
    _propagate_nan(result, x)


@primitive(op.ARRAY | op.DISCONTINUOUS | op.INTEGER, low=1.0)
def _rank(result: Floats, x: Floats) -> None:
    for k, index in enumerate(_argsort(x)):
        result[index] = k + 1
    _propagate_nan(result, x)


@primitive(op.ARRAY | op.DISCONTINUOUS, low=1.0)
def _average_rank(result: Floats, x: Floats) -> None:
    order, first = _argsort(x), 0
    for last in range(len(x)):
        if last + 1 == len(x) or x[order[last + 1]] != x[order[last]]:
            for k in range(first, last + 1):
                result[order[k]] = 0.5 * (first + last) + 1.0
            first = last + 1
    _propagate_nan(result, x)


def _make_vector_formula(operation: Primitive) -> Formula:
    return lambda x: fold_constants(operation(x.pack_vector(), shape=x.shape[1:]), x)


def _make_index_formula(operation: Primitive) -> Formula:
    """Return the formula of `operation`, with the upper bound that an index requires."""
    return lambda x: minimum(_make_vector_formula(operation)(x), float(x.shape[1]))


@jit_helper
def _find_segment(x: float, knots: Floats) -> tuple[int, int, float]:
    """Return the indices of the knots around `x`, and the fraction of the gap below `x`."""
    low, high = 0, len(knots) - 1
    if x <= knots[low] or x >= knots[high]:
        end = low if x <= knots[low] else high
        return end, end, 0.0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if knots[middle] <= x else (low, middle)
    return low, high, (x - knots[low]) / (knots[high] - knots[low])


def _reverse_interpolate(
    y: Floats,
    x: Floats,
    knots: Floats,
    ordinates: Floats,
    dy: Floats,
    dx: Floats,
    dknots: Floats,
    dordinates: Floats,
) -> None:
    if dy[0] == 0.0:
        return
    i, j, fraction = _find_segment(x[0], knots)
    derivative = (ordinates[j] - ordinates[i]) / (knots[j] - knots[i]) if i < j else 0.0
    dx[0] += dy[0] * derivative
    for k, weight in ((i, 1.0 - fraction), (j, fraction)):
        dordinates[k] += dy[0] * weight
        dknots[k] -= dy[0] * weight * derivative


@primitive(op.ARRAY, reverse=_reverse_interpolate)
def _interpolate(result: Floats, x: Floats, knots: Floats, ordinates: Floats) -> None:
    i, j, fraction = _find_segment(x[0], knots)
    result[0] = ordinates[i] + fraction * (ordinates[j] - ordinates[i])


def _build_interpolation(x: Expr, knots: Expr, ordinates: Expr) -> Expr:
    x = reshape_to_rank(x, 0, "the first argument of interp.lin")
    knots, ordinates = (
        reshape_to_rank(v, 1, "each table of interp.lin") for v in (knots, ordinates)
    )
    if knots.shape[1] != ordinates.shape[1]:
        raise ShapeError(
            f"interp.lin needs equal lengths, but has {knots.shape[1]} and {ordinates.shape[1]}"
        )
    y = fold_constants(
        _interpolate(x, knots.pack_vector(), ordinates.pack_vector()), x, knots, ordinates
    )
    return mask_invalid(INCREASING[0].formula(knots).sum(), y)


def _declare_matrix_function(
    name: str, meaning: str, formula: Callable[[Expr], Expr], *aliases: str
) -> FunctionSpec:
    def build(a: Expr) -> Expr:
        return squeeze_value_axes(formula(reshape_to_rank(a, 2, f"the argument of {name}")))

    return declare_function(name, "A", meaning, build, *aliases)


SUM = _declare_vector_function("sum", "x, ...", "Sum of all elements", Expr.sum, min_length=0)
MATRIX_PRODUCT = declare_function(
    "%*%",
    "x, y",
    "Matrix product; a vector is a row on the left, a column on the right",
    _build_matrix_product,
)

FUNCTIONS = (
    SUM,
    _declare_vector_function(
        "prod", "x, ...", "Product of all elements", _build_product, min_length=0
    ),
    _declare_vector_function(
        "max", "x, ...", "Largest of all elements", lambda x: x.reduce(maximum)
    ),
    _declare_vector_function(
        "min", "x, ...", "Smallest of all elements", lambda x: x.reduce(minimum)
    ),
    _declare_vector_function("mean", "x", "Mean of the elements", _build_mean),
    _declare_vector_function(
        "sd", "x", "Standard deviation, with divisor n - 1", _build_standard_deviation, min_length=2
    ),
    _declare_vector_function(
        "c",
        "x, ...",
        "All elements as one vector, column by column",
        squeeze_value_axes,
        min_length=0,
    ),
    _declare_vector_function(
        "sort", "x", "The elements in ascending order", _make_vector_formula(sort)
    ),
    _declare_vector_function("order", "x", "The indices that sort x", _make_index_formula(_order)),
    _declare_vector_function(
        "rank", "x", "Ranks from 1; ties are ranked by index", _make_index_formula(_rank)
    ),
    _declare_vector_function(
        "rank.average",
        "x",
        "Ranks from 1; ties get their mean rank",
        _make_index_formula(_average_rank),
    ),
    declare_function(
        "rep",
        "x, n",
        "x repeated n times, or each x[j] repeated n[j] times",
        _build_repetition,
        fixed=(1,),
    ),
    declare_function(
        "inprod", "x, y", "Sum of the products of corresponding elements", _build_inner_product
    ),
    declare_function(
        "interp.lin",
        "x, X, Y",
        "Linear interpolation for increasing X, constant beyond the ends",
        _build_interpolation,
    ),
    declare_function("t", "A", "Transpose; a vector becomes a row", _build_transpose),
    _declare_matrix_function(
        "inverse",
        "Inverse of a symmetric positive definite matrix",
        matrices.inverse,
        "inverse.chol",
    ),
    _declare_matrix_function(
        "inverse.lu", "Inverse of any invertible matrix", matrices.general_inverse
    ),
    _declare_matrix_function(
        "logdet", "Log determinant of a symmetric positive definite matrix", matrices.logdet
    ),
    _declare_matrix_function("det", "Determinant", matrices.determinant),
    _declare_matrix_function("mexp", "Matrix exponential", matrices.exponential),
)
