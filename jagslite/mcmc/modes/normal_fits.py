"""Normal approximations N(c, LLᵀ) to a batch of small densities, from their values alone.

A density is evaluated at c + Lz for z = 0, ±eᵢ and ±(eᵢ + eₖ). Central differences give the
gradient g and the negative Hessian P in z. With P = MᵀM for a lower triangular M, Newton's step is
c ← c + LP⁻¹g and L ← LM⁻¹. The differences span a standard deviation, so they need no step size.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, offset_pointer
from jagslite.numerics.vector_operations import dot, multiply_cholesky_row, solve_lower_triangular

_MIN_PIVOT = 0.1  # of P, so that L grows about threefold where the density is not concave
_MAX_STEP = 3.0  # in z
_MAX_LOSS = 1.0  # of log density, beyond which a step is halved
_SHRINKAGE = 0.25  # of L, if a point lies outside the support


class NormalFits(NamedTuple):
    fit_count: int
    size: int
    point_count: int
    offsets: Floats  # z: (point, coordinate)
    difference_weights: Floats  # (element of g and then of P, point)
    centers: Floats  # (fit, coordinate)
    factors: Floats  # (fit, coordinate, coordinate)
    values: Floats  # (fit, point), which the caller sets
    previous_centers: Floats
    previous_values: Floats  # (fit); −∞ before the first step
    derivatives: Floats  # g and P


def allocate_normal_fits(fit_count: int, size: int) -> NormalFits:
    (i, k), k_all, axes = np.triu_indices(size, 1), np.arange(size), np.eye(size)
    directions = np.concatenate([axes, axes[i] + axes[k]])
    offsets = np.concatenate([np.zeros((1, size)), directions, -directions])
    center, forward, backward = np.split(np.eye(len(offsets)), [1, 1 + len(directions)])
    curvatures = 2 * center - forward - backward
    precision = np.empty((size, size, len(offsets)))
    precision[k_all, k_all] = curvatures[:size]
    precision[i, k] = precision[k, i] = (curvatures[size:] - curvatures[i] - curvatures[k]) / 2
    weights = np.concatenate([(forward - backward)[:size] / 2, *precision])
    return NormalFits(
        fit_count,
        size,
        len(offsets),
        offsets,
        weights,
        centers=np.zeros((fit_count, size)),
        factors=np.zeros((fit_count, size, size)),
        values=np.zeros((fit_count, len(offsets))),
        previous_centers=np.zeros((fit_count, size)),
        previous_values=np.full(fit_count, -np.inf),
        derivatives=np.zeros(len(weights)),
    )


@jit_helper
def write_point(fits: NormalFits, index: int, z: Floats, point: Floats) -> None:
    """Write c + Lz for the fit `index`."""
    size = fits.size
    factor = offset_pointer(fits.factors, index * size * size)
    for i in range(size):
        point[i] = fits.centers[index * size + i] + multiply_cholesky_row(factor, z, size, i)


@native_function
def step_normal_fits(fits: NormalFits) -> int:
    update_normal_fits(fits)
    return 0


@jit_helper
def update_normal_fits(fits: NormalFits) -> None:
    """Make one Newton step for each fit, given its `values`."""
    size, step = fits.size, fits.derivatives
    precision = offset_pointer(step, size)
    for index in range(fits.fit_count):
        center = offset_pointer(fits.centers, index * size)
        previous = offset_pointer(fits.previous_centers, index * size)
        factor = offset_pointer(fits.factors, index * size * size)
        values = offset_pointer(fits.values, index * fits.point_count)
        if fits.previous_values[index] > -math.inf and not (
            values[0] > fits.previous_values[index] - _MAX_LOSS
        ):
            for i in range(size):
                center[i] = 0.5 * (center[i] + previous[i])
            continue
        if not dot(values, values, fits.point_count) < math.inf:
            for i in range(size * size):
                factor[i] *= _SHRINKAGE
            continue
        for row in range(size * (size + 1)):
            weights = offset_pointer(fits.difference_weights, row * fits.point_count)
            fits.derivatives[row] = dot(weights, values, fits.point_count)
        _factorize_precision(precision, size)
        _divide_row(step, precision, size)
        solve_lower_triangular(precision, step, size)
        length = max(math.sqrt(dot(step, step, size)) / _MAX_STEP, 1.0)
        fits.previous_values[index] = values[0]
        for i in range(size):
            previous[i] = center[i]
            center[i] += multiply_cholesky_row(factor, step, size, i) / length
            _divide_row(offset_pointer(factor, i * size), precision, size)


@jit_helper
def _factorize_precision(precision: Floats, size: int) -> None:
    """Replace the lower triangle of P by M. A row with too small a pivot is decoupled."""
    for i in range(size - 1, -1, -1):
        for j in range(i + 1):
            for k in range(i + 1, size):
                precision[i * size + j] -= precision[k * size + i] * precision[k * size + j]
        pivot = precision[i * size + i]
        precision[i * size + i] = root = math.sqrt(max(abs(pivot), _MIN_PIVOT))
        for j in range(i):
            precision[i * size + j] = precision[i * size + j] / root if pivot > _MIN_PIVOT else 0.0


@jit_helper
def _divide_row(row: Floats, lower: Floats, size: int) -> None:
    """row ← row·M⁻¹, for the lower triangular M = `lower`."""
    for i in range(size - 1, -1, -1):
        for k in range(i + 1, size):
            row[i] -= row[k] * lower[k * size + i]
        row[i] /= lower[i * size + i]
