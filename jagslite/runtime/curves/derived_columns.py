"""Find the data columns that were computed from other columns before they reached the model.

A square, a logarithm, an interaction or a spline basis in a design matrix must change with its
source. Each is recognised by an exact fit, so a column that is merely correlated stays independent.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats, Ints
from jagslite.runtime.curves.covariates import Covariate

_TOLERANCE = 1e-3  # of the residuals, relative to a column's standard deviation; allows rounding
_MAX_ROW_COUNT = 400
_MAX_DEGREE = 6
_MAX_FIT_COUNT = 10_000  # for each search among pairs of columns
_MIN_SMOOTH_POINT_COUNT = 12
_MAX_ROUGHNESS = 0.1  # relative to a column's standard deviation
_TRANSFORMS = (np.positive, np.square, np.log, np.log1p, np.sqrt, np.reciprocal, np.exp)


class Derivation(NamedTuple):
    """`column` equals `function` of the values of `sources`."""

    column: Covariate
    sources: tuple[Covariate, ...]
    function: Callable[..., Floats]


def find_derivations(
    x: Covariate, columns: Sequence[Covariate], fixed: Sequence[Covariate]
) -> list[Derivation]:
    """Return the derived `columns`, in evaluation order. Those in `fixed` can only be sources."""
    rows = np.random.default_rng(0).permutation(len(x.values))[:_MAX_ROW_COUNT]
    samples = {column: column.values[rows] for column in (x, *columns, *fixed)}
    candidates = [column for column in columns if len(np.unique(samples[column])) > 1]
    of_x = [
        derivation
        for column in candidates
        if (derivation := _fit_function_of_x(column, x, samples))
    ]
    for derivation in of_x:
        candidates.remove(derivation.column)
    curves, others = [x, *(derivation.column for derivation in of_x)], list[Derivation]()
    # Interactions with x come first, while all of their possible sources remain.
    for iterate_sources in (partial(_iterate_interactions, curves), _iterate_other_sources):
        for column in [each for each in reversed(candidates) if each.is_operand]:
            rest = [other for other in (*fixed, *candidates) if other is not column]
            for sources in iterate_sources(rest):
                if derivation := _fit_formula(column, sources, samples):
                    candidates.remove(column)
                    others.insert(0, derivation)
                    break
    return [*of_x, *others]


def _iterate_interactions(
    curves: Sequence[Covariate], columns: Sequence[Covariate]
) -> Iterator[tuple[Covariate, ...]]:
    if len(curves) * len(columns) ** 2 <= _MAX_FIT_COUNT:
        yield from itertools.product(curves, columns)


def _iterate_other_sources(columns: Sequence[Covariate]) -> Iterator[tuple[Covariate, ...]]:
    if len(columns) ** 3 <= _MAX_FIT_COUNT:
        yield from itertools.combinations(columns, 1)
        yield from itertools.combinations(columns, 2)


def _fit_function_of_x(
    column: Covariate, x: Covariate, samples: Mapping[Covariate, Floats]
) -> Derivation | None:
    if derivation := _fit_formula(column, (x,), samples):
        return derivation
    is_known = np.isfinite(x.values + column.values)
    points, first, codes = np.unique(x.values[is_known], return_index=True, return_inverse=True)
    values = column.values[is_known][first]
    if len(points) < _MIN_SMOOTH_POINT_COUNT or not np.allclose(
        values[codes], column.values[is_known], atol=0
    ):
        return None
    if column.is_categorical:  # an indicator of an interval of x
        change_count = np.count_nonzero(np.diff(values))
        if not column.is_operand or change_count >= min(len(np.unique(values)), len(points) / 4):
            return None
        midpoints = (points[1:] + points[:-1]) / 2
        return Derivation(column, (x,), lambda grid: values[np.searchsorted(midpoints, grid)])
    if not _is_piecewise_cubic(points, values):
        return None
    from scipy.interpolate import Akima1DInterpolator

    return Derivation(column, (x,), Akima1DInterpolator(points, values))


def _is_piecewise_cubic(points: Floats, values: Floats) -> bool:
    """Return whether the cubic through the four neighbours of a point predicts its value."""
    windows: Ints = np.lib.stride_tricks.sliding_window_view(np.arange(len(points)), 5)
    centers, neighbors = windows[:, 2], windows[:, [0, 1, 3, 4]]
    offsets = points[neighbors] - points[centers, None]
    ratios = offsets[:, None, :] / (offsets[:, None, :] - offsets[:, :, None])
    weights = np.where(np.eye(4, dtype=bool), 1.0, ratios).prod(axis=2)  # Lagrange's
    errors = np.abs((weights * values[neighbors]).sum(axis=1) - values[centers])
    errors = errors[np.ptp(values[windows], axis=1) > 0] / values.std()
    if not len(errors):
        return False
    return bool(np.quantile(errors, 0.25) < _TOLERANCE and errors.mean() < _MAX_ROUGHNESS)


def _fit_formula(
    column: Covariate, sources: tuple[Covariate, ...], samples: Mapping[Covariate, Floats]
) -> Derivation | None:
    """Return `column` as a transform or a polynomial of one source, or a product of two."""
    table = np.array([samples[each] for each in (column, *sources)])
    target, *inputs = table[:, np.isfinite(table).all(axis=0)]
    if len(target) < 3 or not all(each.std() for each in (target, *inputs)):
        return None
    for basis in _iterate_bases(inputs):
        design = basis(*inputs)
        if not np.isfinite(design).all():
            continue
        scales = np.abs(design).max(axis=0) + np.finfo(float).tiny
        coefficients, _, rank, _ = np.linalg.lstsq(design / scales, target)
        is_exact = np.std(design / scales @ coefficients - target) < _TOLERANCE * target.std()
        # With as many coefficients as distinct points, any column would fit.
        if is_exact and design.shape[1] == rank < np.unique(inputs, axis=1).shape[1]:
            weights = coefficients / scales
            return Derivation(column, sources, lambda *x, b=basis, w=weights: b(*x) @ w)
    return None


def _iterate_bases(inputs: Sequence[Floats]) -> Iterator[Callable[..., Floats]]:
    if len(inputs) == 2:
        yield lambda u, v: np.column_stack([np.ones_like(u), u * v])
        yield lambda u, v: np.column_stack([np.ones_like(u), u, v, u * v])
        return
    for transform in _TRANSFORMS:
        yield lambda u, f=transform: np.column_stack([np.ones_like(u), f(u)])
    center, scale = inputs[0].mean(), inputs[0].std()
    yield lambda u: np.column_stack([np.ones_like(u), (u - center) ** 2])
    for degree in range(2, _MAX_DEGREE + 1):
        yield lambda u, count=degree + 1: np.vander((u - center) / scale, count)
