"""Operations on raw pointers to vectors and to row-major triangular matrices, for compiled code."""

import math

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, offset_pointer

# Lets the compiler reorder sums, which it must do to use SIMD instructions.
simd_helper = jit_helper(fastmath={"reassoc", "contract"})


@simd_helper
def dot(a: Floats, b: Floats, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += a[i] * b[i]
    return total


@simd_helper
def add_scaled(y: Floats, factor: float, x: Floats, count: int) -> None:
    """y ← y + factor·x."""
    for i in range(count):
        y[i] += factor * x[i]


@jit_helper(forceinline=True)
def multiply_cholesky_row(cholesky_factor: Floats, z: Floats, size: int, row: int) -> float:
    """Return element `row` of Lz, for the lower triangular L = `cholesky_factor`."""
    value = 0.0
    for j in range(row + 1):
        value += cholesky_factor[row * size + j] * z[j]
    return value


@jit_helper(forceinline=True)
def solve_lower_triangular(cholesky_factor: Floats, z: Floats, size: int) -> None:
    """z ← L⁻¹z, for the lower triangular L = `cholesky_factor`."""
    for i in range(size):
        for j in range(i):
            z[i] -= cholesky_factor[i * size + j] * z[j]
        z[i] /= cholesky_factor[i * size + i]


@jit_helper
def factorize_qr(
    columns: Floats, row_count: int, column_count: int, factor: Floats, tolerance: float
) -> None:
    """Write R of `columns` = QR to the upper triangle of the row-major `factor`.

    `columns` is (column, row), and is overwritten. Modified Gram-Schmidt is backward stable for R,
    whatever the scales of the columns (Björck and Paige 1992). A column whose independent part is
    at most `tolerance` times its norm gets a row of zeros.
    """
    for a in range(column_count):
        column, row = (
            offset_pointer(columns, a * row_count),
            offset_pointer(factor, a * column_count),
        )
        squared_norm = original_squared_norm = dot(column, column, row_count)
        for b in range(a):
            original_squared_norm += factor[b * column_count + a] ** 2
        is_dependent = squared_norm <= tolerance**2 * original_squared_norm
        row[a] = 0.0 if is_dependent else math.sqrt(squared_norm)
        for b in range(a + 1, column_count):
            row[b] = 0.0
            if not is_dependent:
                other = offset_pointer(columns, b * row_count)
                row[b] = dot(column, other, row_count) / row[a]
                add_scaled(other, -row[b] / row[a], column, row_count)
