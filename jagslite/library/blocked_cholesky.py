"""The Cholesky factorisation A = UᵀU of a large matrix, in blocks that BLAS multiplies.

Matrices are raw pointers to row-major squares. Only the upper triangle of U is meaningful. The
algorithms are the left-looking ones of Golub and Van Loan (2013, "Matrix Computations", chapter 4).
Each product is small enough for OpenBLAS to run on the calling thread, as `matrix_lapack` requires.
"""

import math

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, cast_to_floats, offset_pointer
from jagslite.library.scipy_kernels import dgemm
from jagslite.numerics.vector_operations import add_scaled, dot, simd_helper

_PANEL_SIZE = 16  # rows that are finished in loops, between two calls to BLAS
_TILE_SIZE = 128  # with a panel, the largest product for which OpenBLAS starts no thread
_NO_TRANSPOSE, _TRANSPOSE = map(ord, "NT")
CELL_BYTES, FLOAT_BYTES = 4, 8  # Fortran takes letters and integers as addresses of 32-bit cells


@jit_helper
def get_address(array: np.ndarray) -> int:
    return int(np.int64(array.ctypes.data))


@jit_helper(forceinline=True)
def get_pointer(array: Floats) -> Floats:
    pointer: Floats = cast_to_floats(get_address(array))
    return pointer


@jit_helper
def _add_panel_product(
    result: Floats, scale: float, p: Floats, q: Floats, n: int, row: int, column: int,
    inner_start: int, inner_end: int,
) -> None:  # fmt: skip
    """Add `scale`·PᵀQ, summed over the given inner rows, to the tile at (`row`, `column`)."""
    cells, scales = np.empty(6, np.int32), np.empty(2)
    for k in range(inner_start, inner_end, _TILE_SIZE):
        scales[0], scales[1] = scale, 1.0
        cells[0], cells[1], cells[2] = _NO_TRANSPOSE, _TRANSPOSE, n
        cells[3], cells[4] = min(_TILE_SIZE, n - column), min(_PANEL_SIZE, n - row)
        cells[5] = min(_TILE_SIZE, inner_end - k)
        start = get_address(cells)
        stride = start + 2 * CELL_BYTES
        dgemm(
            start, start + CELL_BYTES,
            stride + CELL_BYTES, stride + 2 * CELL_BYTES, stride + 3 * CELL_BYTES,
            get_address(scales),
            get_address(q) + FLOAT_BYTES * (k * n + column), stride,
            get_address(p) + FLOAT_BYTES * (k * n + row), stride,
            get_address(scales) + FLOAT_BYTES,
            get_address(result) + FLOAT_BYTES * (row * n + column), stride,
        )  # fmt: skip


@simd_helper
def _subtract_rows(
    target: Floats, weights: Floats, rows: Floats, n: int, row_count: int, length: int
) -> None:
    """Subtract Σₖ weights[kn]·rows[kn:] from `target`, four rows at a time."""
    k = 0
    while k + 4 <= row_count:
        a, b = weights[k * n], weights[(k + 1) * n]
        c, d = weights[(k + 2) * n], weights[(k + 3) * n]
        first, second = offset_pointer(rows, k * n), offset_pointer(rows, (k + 1) * n)
        third, fourth = offset_pointer(rows, (k + 2) * n), offset_pointer(rows, (k + 3) * n)
        for i in range(length):
            target[i] -= a * first[i] + b * second[i] + c * third[i] + d * fourth[i]
        k += 4
    for remaining in range(k, row_count):
        add_scaled(target, -weights[remaining * n], offset_pointer(rows, remaining * n), length)


@jit_helper
def factorize_in_place(matrix: Floats, n: int) -> float:
    """Replace the upper triangle of A by U. Return log det A, or NaN unless A is definite.

    `matrix` is an array. Entries below its diagonal are overwritten with arbitrary values.
    """
    u, log_determinant = get_pointer(matrix), 0.0
    for start in range(0, n, _PANEL_SIZE):
        for column in range(start, n, _TILE_SIZE):
            _add_panel_product(matrix, -1.0, matrix, matrix, n, start, column, 0, start)
        for j in range(start, min(start + _PANEL_SIZE, n)):
            row, above = offset_pointer(u, j * n + j), offset_pointer(u, start * n + j)
            _subtract_rows(row, above, above, n, j - start, n - j)
            if not 0.0 < row[0] < math.inf:
                return math.nan
            log_determinant += math.log(row[0])
            scale = 1.0 / math.sqrt(row[0])
            for i in range(n - j):
                row[i] *= scale
    return log_determinant


@jit_helper
def invert_factorized(result: Floats, factor: Floats, n: int) -> None:
    """Write the upper triangle of A⁻¹ = VᵀV to the array `result`, where V = U⁻ᵀ."""
    lower = np.empty(n * n)
    u, v, inverse = get_pointer(factor), get_pointer(lower), get_pointer(result)
    for k in range(n * n):
        v[k] = inverse[k] = 0.0
    for start in range(0, n, _PANEL_SIZE):
        for column in range(0, start, _TILE_SIZE):
            _add_panel_product(lower, -1.0, factor, lower, n, start, column, column, start)
        for j in range(start, min(start + _PANEL_SIZE, n)):
            row, weights = offset_pointer(v, j * n), offset_pointer(u, start * n + j)
            _subtract_rows(row, weights, offset_pointer(v, start * n), n, j - start, j)
            row[j], scale = 1.0, 1.0 / u[j * n + j]
            for i in range(j + 1):
                row[i] *= scale
    for start in range(0, n, _PANEL_SIZE):
        for column in range(start, n, _TILE_SIZE):
            _add_panel_product(result, 1.0, lower, lower, n, start, column, column, n)


@jit_helper
def solve_in_place(x: Floats, u: Floats, n: int) -> None:
    """x ← A⁻¹x."""
    for j in range(n):
        x[j] /= u[j * n + j]
        add_scaled(offset_pointer(x, j + 1), -x[j], offset_pointer(u, j * n + j + 1), n - j - 1)
    for j in range(n - 1, -1, -1):
        total = dot(offset_pointer(x, j + 1), offset_pointer(u, j * n + j + 1), n - j - 1)
        x[j] = (x[j] - total) / u[j * n + j]


@jit_helper
def add_lower_product(y: Floats, u: Floats, x: Floats, n: int) -> None:
    """y ← y + Uᵀx."""
    for j in range(n):
        add_scaled(offset_pointer(y, j), x[j], offset_pointer(u, j * n + j), n - j)


@jit_helper
def add_upper_product(y: Floats, u: Floats, x: Floats, n: int) -> None:
    """y ← y + Ux."""
    for j in range(n):
        y[j] += dot(offset_pointer(x, j), offset_pointer(u, j * n + j), n - j)
