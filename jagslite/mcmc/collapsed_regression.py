"""Integrals over the coefficients b of a regression, and draws of them, on raw pointers.

The log density in b is −φ‖y − Xb‖²/2 + Σⱼ (lⱼbⱼ − qⱼbⱼ²/2). For a subset A of the coefficients,
with the residual e = y − Xb, the integral over them has two equal forms.

The column form factorises M = φX_AᵀX_A + diag(q_A). With t = φX_Aᵀe + l_A − q_A∘b_A, it adds
    (tᵀM⁻¹t − log det M)/2
to the log density at any b, and b_A + N(M⁻¹t, M⁻¹) is a draw.

The row form factorises C = I + φX_A diag(q_A)⁻¹X_Aᵀ, which is smaller if A outnumbers the rows. At
b_A = l_A/q_A, it replaces −φ‖e‖²/2 by
    −(φeᵀC⁻¹e + log det C + Σ_A log qⱼ)/2.
A draw is b + φ diag(q_A)⁻¹X_AᵀC⁻¹(e − ε), given b_A ~ N(l_A/q_A, diag(q_A)⁻¹) and ε ~ N(0, I/φ)
(Bhattacharya, Chakraborty and Mallick 2016).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.density_function import copy_values
from jagslite.numerics.vector_operations import add_scaled, dot, simd_helper

_RATIO_TOLERANCE = 1e-13  # within which two variances have changed by the same factor


class Regression(NamedTuple):
    """The arrays `noise_precision` to `linear` are outputs of a program, and change with it."""

    row_count: int
    column_count: int
    design: Floats  # X, as (column, row)
    noise_precision: Floats  # φ
    response: Floats  # y
    precisions: Floats  # q
    linear: Floats  # l
    residual: Floats  # e
    subset: Ints  # A
    subset_size: Ints
    gram: Floats  # the lower triangle of X_AᵀX_A, or of X·diag(`gram_variances`)·Xᵀ
    gram_variances: Floats
    column_weights: Floats  # scratch
    solution: Floats  # scratch


@jit_helper(forceinline=True)
def get_column(regression: Regression, index: int) -> Floats:
    column: Floats = offset_pointer(regression.design, index * regression.row_count)
    return column


@jit_helper
def compute_residual(regression: Regression, b: Floats) -> float:
    """Set e, and return Σⱼ (lⱼbⱼ − qⱼbⱼ²/2)."""
    copy_values(regression.response, regression.residual, regression.row_count)
    total = 0.0
    for j in range(regression.column_count):
        if b[j] != 0.0:
            add_scaled(regression.residual, -b[j], get_column(regression, j), regression.row_count)
            total += b[j] * (regression.linear[j] - 0.5 * regression.precisions[j] * b[j])
    return total


@jit_helper
def compute_column_gram(regression: Regression) -> None:
    size, subset = regression.subset_size[0], regression.subset
    for i in range(size):
        column = get_column(regression, subset[i])
        for j in range(i + 1):
            other = get_column(regression, subset[j])
            regression.gram[i * size + j] = dot(column, other, regression.row_count)


@jit_helper
def integrate_columns(regression: Regression, b: Floats, factor: Floats) -> float:
    """Return the log integral. Writes the Cholesky factor L of M, and then L⁻¹t, to `factor`."""
    size, phi, e = regression.subset_size[0], regression.noise_precision[0], regression.residual
    total, t = compute_residual(regression, b), offset_pointer(factor, size * size)
    for i in range(size):
        for j in range(i + 1):
            factor[i * size + j] = phi * regression.gram[i * size + j]
        k = regression.subset[i]
        factor[i * size + i] += regression.precisions[k]
        t[i] = phi * dot(get_column(regression, k), e, regression.row_count)
        t[i] += regression.linear[k] - regression.precisions[k] * b[k]
    total -= _factorize_and_solve(factor, t, size)
    return float(total + 0.5 * (dot(t, t, size) - phi * dot(e, e, regression.row_count)))


@jit_helper(forceinline=True)
def draw_columns(
    regression: Regression, b: Floats, factor: Floats, rng: np.random.Generator
) -> None:
    size, x = regression.subset_size[0], regression.solution
    for i in range(size):
        x[i] = factor[size * size + i] + draw_standard_normal(rng)
    _solve_transposed(factor, x, size)
    for i in range(size):
        b[regression.subset[i]] += x[i]


@jit_helper
def compute_row_gram(regression: Regression) -> None:
    """Requires `gram_variances`. They should be the 1/qⱼ that will change by a common factor."""
    for i in range(regression.row_count**2):
        regression.gram[i] = 0.0
    _add_outer_products(regression, regression.gram_variances, regression.gram)


@jit_helper
def integrate_rows(regression: Regression, b: Floats, factor: Floats) -> float:
    """Return the log integral. Writes the Cholesky factor of C to `factor`, and l_A/q_A to `b`."""
    size, phi, q = regression.row_count, regression.noise_precision[0], regression.precisions
    weights, variances = regression.column_weights, regression.gram_variances
    ratio, total, min_variance = 0.0, 0.0, math.inf
    for j in range(regression.column_count):
        weights[j] = 0.0
        if 0.0 < variances[j] < min_variance:  # the largest variances may change differently
            ratio, min_variance = 1.0 / (q[j] * variances[j]), variances[j]
    for i in range(regression.subset_size[0]):
        j = regression.subset[i]
        if not abs(1.0 - ratio * variances[j] * q[j]) < _RATIO_TOLERANCE:
            weights[j] = phi * (1.0 / q[j] - ratio * variances[j])
        b[j] = regression.linear[j] / q[j]
        total -= 0.5 * math.log(q[j])
    for i in range(size):
        for j in range(i + 1):
            factor[i * size + j] = phi * ratio * regression.gram[i * size + j]
        factor[i * size + i] += 1.0
    _add_outer_products(regression, weights, factor)
    total += compute_residual(regression, b)
    total -= _factorize_and_solve(factor, regression.residual, size)
    return float(total - 0.5 * phi * dot(regression.residual, regression.residual, size))


@jit_helper(forceinline=True)
def draw_rows(regression: Regression, b: Floats, factor: Floats, rng: np.random.Generator) -> None:
    size, phi, q = regression.row_count, regression.noise_precision[0], regression.precisions
    for i in range(regression.subset_size[0]):
        j = regression.subset[i]
        b[j] = regression.linear[j] / q[j] + draw_standard_normal(rng) / math.sqrt(q[j])
    compute_residual(regression, b)
    x = regression.residual
    for i in range(size):
        x[i] -= draw_standard_normal(rng) / math.sqrt(phi)
        x[i] = (x[i] - dot(offset_pointer(factor, i * size), x, i)) / factor[i * size + i]
    _solve_transposed(factor, x, size)
    for i in range(regression.subset_size[0]):
        j = regression.subset[i]
        b[j] += phi * dot(get_column(regression, j), x, size) / q[j]


@simd_helper
def _add_outer_products(regression: Regression, weights: Floats, matrix: Floats) -> None:
    """Add X·diag(`weights`)·Xᵀ to a lower triangle, four columns at a time."""
    size, count = regression.row_count, regression.column_count
    for first in range(0, count, 4):
        j, k, m = min(first + 1, count - 1), min(first + 2, count - 1), min(first + 3, count - 1)
        wa, wb = weights[first], weights[j] * (j > first)
        wc, wd = weights[k] * (k > j), weights[m] * (m > k)
        if wa == 0.0 and wb == 0.0 and wc == 0.0 and wd == 0.0:
            continue
        a, b = get_column(regression, first), get_column(regression, j)
        c, d = get_column(regression, k), get_column(regression, m)
        for i in range(size):
            row = offset_pointer(matrix, i * size)
            sa, sb, sc, sd = wa * a[i], wb * b[i], wc * c[i], wd * d[i]
            # Whole vectors of 8 are faster, and what they write above the diagonal is never read.
            for r in range(min((i + 8) & -8, size)):
                row[r] += sa * a[r] + sb * b[r] + sc * c[r] + sd * d[r]


@simd_helper
def _factorize_and_solve(matrix: Floats, x: Floats, size: int) -> float:
    """Replace a lower triangle by its Cholesky factor L, and x by L⁻¹x. Return log det L."""
    log_determinant = 0.0
    for j in range(size):  # column by column, so that consecutive dot products are independent
        pivot_row = offset_pointer(matrix, j * size)
        pivot_row[j] = math.sqrt(pivot_row[j] - dot(pivot_row, pivot_row, j))
        inverse = 1.0 / pivot_row[j]
        for i in range(j + 1, size):
            row = offset_pointer(matrix, i * size)
            row[j] = (row[j] - dot(row, pivot_row, j)) * inverse
        x[j] = (x[j] - dot(pivot_row, x, j)) * inverse
        log_determinant += math.log(pivot_row[j])
    return log_determinant


@jit_helper
def _solve_transposed(factor: Floats, x: Floats, size: int) -> None:
    """x ← L⁻ᵀx."""
    for i in range(size - 1, -1, -1):
        x[i] /= factor[i * size + i]
        add_scaled(x, -x[i], offset_pointer(factor, i * size), i)
