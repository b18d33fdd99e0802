"""The factorisations and the product of `matrix_loops`, by LAPACK and BLAS, for large matrices.

Only calls that OpenBLAS runs on the calling thread are used: the unblocked LU factorisation, and
products of small tiles. Its threads would compete with the chains, and would make the rounding,
and so the draws, depend on the number of cores. LAPACK reads a row-major matrix as its transpose.
"""

import math

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.library.blocked_cholesky import (
    CELL_BYTES,
    FLOAT_BYTES,
    factorize_in_place,
    get_address,
    invert_factorized,
)
from jagslite.library.matrix_loops import PIVOT_TOLERANCE, fill, get_order
from jagslite.library.scipy_kernels import dgemm, dgetf2, dtrti2

ASYMMETRY_TOLERANCE = 2e-7  # of an entry, relative to the geometric mean of its diagonal entries
_TILE_SIZE = 64
# Fortran takes every argument by address. An array of 32-bit cells holds the letters and integers.
_U, _L, _N = map(ord, "ULN")


@jit_helper
def _invert_triangle(a: Floats, triangle: int, diagonal: int) -> int:
    """Invert a triangle of `a` in place, and return LAPACK's status."""
    cells = np.empty(4, np.int32)
    cells[0], cells[1], cells[2] = triangle, diagonal, get_order(a)
    start = get_address(cells)
    order = start + 2 * CELL_BYTES
    dtrti2(start, start + CELL_BYTES, order, get_address(a), order, order + CELL_BYTES)
    return int(cells[3])


@jit_helper
def _factorize_upper(a: Floats, factor: Floats) -> float:
    """Write U with UᵀU = `a` to the upper triangle of `factor`, and return log det `a` or NaN."""
    n = get_order(a)
    for i in range(n):
        for j in range(i + 1):
            asymmetry = a[i * n + j] - a[j * n + i]
            if not asymmetry**2 <= ASYMMETRY_TOLERANCE**2 * a[i * n + i] * a[j * n + j]:
                return math.nan
            factor[i * n + j] = factor[j * n + i] = a[i * n + j]
    return factorize_in_place(factor, n)


@jit_helper
def factorize_cholesky(a: Floats, factor: Floats) -> bool:
    """Write L with L Lᵀ = `a` to `factor`. Return whether `a` is symmetric positive definite."""
    n, log_determinant = get_order(a), _factorize_upper(a, factor)
    for i in range(n):
        for j in range(i):
            factor[i * n + j], factor[j * n + i] = factor[j * n + i], 0.0
    return not math.isnan(log_determinant)


@jit_helper
def invert_symmetric(result: Floats, a: Floats) -> float:
    """Write a⁻¹ to `result` and return log det `a`. Both are NaN unless `a` is definite."""
    n, factor = get_order(a), np.empty(len(a))
    log_determinant = _factorize_upper(a, factor)
    if math.isnan(log_determinant):
        fill(result, math.nan)
        return log_determinant
    invert_factorized(result, factor, n)
    for i in range(n):
        for j in range(i):
            result[i * n + j] = result[j * n + i]
    return log_determinant


@jit_helper
def multiply(a: Floats, b: Floats) -> Floats:
    """Return the product a b, which BLAS computes as bᵀ aᵀ."""
    n, result, cells, one = get_order(a), np.empty(len(a)), np.empty(5, np.int32), np.empty(1)
    fill(result, 0.0)
    no_transpose = get_address(cells)
    stride = no_transpose + CELL_BYTES
    for i in range(0, n, _TILE_SIZE):
        for j in range(0, n, _TILE_SIZE):
            for k in range(0, n, _TILE_SIZE):
                one[0], cells[0], cells[1] = 1.0, _N, n
                cells[2] = min(_TILE_SIZE, n - j)
                cells[3] = min(_TILE_SIZE, n - i)
                cells[4] = min(_TILE_SIZE, n - k)
                dgemm(
                    no_transpose, no_transpose,
                    stride + CELL_BYTES, stride + 2 * CELL_BYTES, stride + 3 * CELL_BYTES,
                    get_address(one),
                    get_address(b) + FLOAT_BYTES * (k * n + j), stride,
                    get_address(a) + FLOAT_BYTES * (i * n + k), stride,
                    get_address(one),
                    get_address(result) + FLOAT_BYTES * (i * n + j), stride,
                )  # fmt: skip
    return result


@jit_helper
def invert_general(inverse: Floats, a: Floats) -> float:
    """Write a⁻¹ = P L⁻ᵀ U⁻ᵀ to `inverse`, where aᵀ = P L U, and return the determinant."""
    n, factors, determinant = get_order(a), a.copy(), 1.0
    cells = np.empty(2 + n, np.int32)  # the order, the status and the pivot rows, from 1
    cells[0], order = n, get_address(cells)
    dgetf2(order, order, get_address(factors), order, order + 2 * CELL_BYTES, order + CELL_BYTES)
    for j in range(n):
        pivot, cancelled = factors[j * n + j], 0.0
        for k in range(j):
            cancelled += abs(factors[k * n + j] * factors[j * n + k])
        if abs(pivot) <= PIVOT_TOLERANCE * cancelled:
            fill(inverse, math.nan)
            return 0.0
        determinant *= pivot if cells[2 + j] == j + 1 else -pivot
    _invert_triangle(factors, _U, _N)
    _invert_triangle(factors, _L, _U)  # as a diagonal, U means unit
    for i in range(n):
        for j in range(n):
            inverse[i * n + j] = factors[i * n + j] if j > i else 1.0 * (i == j)
            factors[i * n + j] = 0.0 if j > i else factors[i * n + j]
    product = multiply(inverse, factors)
    for i in range(n - 1, -1, -1):
        for j in range(n):
            other = (cells[2 + i] - 1) * n + j
            product[i * n + j], product[other] = product[other], product[i * n + j]
    for k in range(len(a)):
        inverse[k] = product[k]
    return determinant
