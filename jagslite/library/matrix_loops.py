"""Dense linear algebra in compiled loops, on square matrices stored as row-major vectors.

For small matrices these are faster than LAPACK, and do not import SciPy.
"""

import math
from collections.abc import Callable

import numpy as np

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, cast_to_floats

# A pivot that is this small, relative to the terms that it is computed from, is rounding error.
PIVOT_TOLERANCE = 1e-14
_INVERSE_FACTORIALS = np.array([1 / math.factorial(k) for k in range(16)])


@jit_helper
def are_symmetric_entries(a: Floats, n: int, i: int, j: int) -> bool:
    """Return whether entries (i, j) and (j, i) are equal to about seven digits."""
    asymmetry = abs(a[i * n + j] - a[j * n + i])
    return bool(
        asymmetry == 0.0 or asymmetry <= 2e-8 + 2e-7 * math.sqrt(a[i * n + i] * a[j * n + j])
    )


@jit_helper
def get_order(a: Floats) -> int:
    return int(math.sqrt(len(a)) + 0.5)


@jit_helper
def fill(a: Floats, value: float) -> None:
    for k in range(len(a)):
        a[k] = value


@jit_helper
def factorize_cholesky(a: Floats, factor: Floats) -> bool:
    """Write L with L Lᵀ = `a` to `factor`. Return whether `a` is symmetric positive definite."""
    n = get_order(a)
    for i in range(n):
        for j in range(i + 1):
            residual = a[i * n + j]
            if not are_symmetric_entries(a, n, i, j):
                return False
            for k in range(j):
                residual -= factor[i * n + k] * factor[j * n + k]
            if j < i:
                factor[i * n + j], factor[j * n + i] = residual / factor[j * n + j], 0.0
            elif residual > 0.0:
                factor[i * n + i] = math.sqrt(residual)
            else:
                return False
    return True


@jit_helper
def invert_symmetric(result: Floats, a: Floats) -> None:
    """Write a⁻¹ = L⁻ᵀ L⁻¹ to `result`, or NaN unless `a` is symmetric positive definite."""
    n = get_order(a)
    if not factorize_cholesky(a, result):
        fill(result, math.nan)
        return
    for j in range(n):
        result[j * n + j] = 1.0 / result[j * n + j]
        for i in range(j + 1, n):
            total = 0.0
            for k in range(j, i):
                total -= result[i * n + k] * result[k * n + j]
            result[i * n + j] = total / result[i * n + i]
    for j in range(n):
        for i in range(j, n):
            total = 0.0
            for k in range(i, n):
                total += result[k * n + i] * result[k * n + j]
            result[i * n + j] = result[j * n + i] = total


@jit_helper
def multiply(a: Floats, b: Floats) -> Floats:
    n, result = get_order(a), np.empty(len(a))
    # Raw pointers skip the checks for negative indices.
    left, right = cast_to_floats(a.ctypes.data), cast_to_floats(b.ctypes.data)
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(n):
                total += left[i * n + k] * right[k * n + j]
            result[i * n + j] = total
    return result


@jit_helper
def transpose(a: Floats) -> Floats:
    n, result = get_order(a), np.empty(len(a))
    for k in range(len(a)):
        result[k] = a[k % n * n + k // n]
    return result


@jit_helper
def add_scaled(total: Floats, scale: float, a: Floats) -> None:
    if scale != 0.0:
        for k in range(len(a)):
            total[k] += scale * a[k]


@jit_helper
def invert_general(inverse: Floats, a: Floats) -> float:
    """Write a⁻¹ to `inverse` by pivoted Gauss-Jordan elimination, and return the determinant."""
    n, work, determinant = get_order(a), a.copy(), 1.0
    for k in range(len(a)):
        inverse[k] = k % (n + 1) == 0
    for j in range(n):
        pivot_row = j
        for i in range(j + 1, n):
            pivot_row = i if abs(work[i * n + j]) > abs(work[pivot_row * n + j]) else pivot_row
        pivot = work[pivot_row * n + j]
        if pivot == 0.0:
            fill(inverse, math.nan)
            return 0.0
        determinant *= pivot if pivot_row == j else -pivot
        for matrix in (work, inverse):
            for k in range(n):
                scaled = matrix[pivot_row * n + k] / pivot
                matrix[pivot_row * n + k], matrix[j * n + k] = matrix[j * n + k], scaled
        for i in range(n):
            multiplier = work[i * n + j] if i != j else 0.0
            for k in range(n):
                updated = work[i * n + k] - multiplier * work[j * n + k]
                # Flush rounding error to 0, or a singular matrix would get an inverse.
                work[i * n + k] = (
                    0.0 if abs(updated) < PIVOT_TOLERANCE * abs(work[i * n + k]) else updated
                )
                inverse[i * n + k] -= multiplier * inverse[j * n + k]
    return determinant


@jit_helper
def compute_exponential(a: Floats, multiply_matrices: Callable[[Floats, Floats], Floats]) -> Floats:
    """Return exp(a) = exp(b)^(2^s), where b = a/2^s has a norm below 1/2.

    The Taylor series of exp(b), to degree 15, is a cubic in b⁴ whose coefficients are cubics in b
    (Paterson and Stockmeyer 1973). That takes six products.
    """
    n, squared_norm, b, result = get_order(a), 0.0, np.empty(len(a)), np.empty(len(a))
    for k in range(len(a)):
        squared_norm += a[k] * a[k]
    fill(result, 0.0 if squared_norm < math.inf else math.nan)
    if not squared_norm < math.inf:
        return result
    squaring_count, scale = 0, 1.0
    while scale * scale * squared_norm > 0.25:
        squaring_count, scale = squaring_count + 1, 0.5 * scale
    for k in range(len(a)):
        b[k] = scale * a[k]
    square = multiply_matrices(b, b)
    cube, fourth_power = multiply_matrices(square, b), multiply_matrices(square, square)
    for degree in range(12, -1, -4):
        c = _INVERSE_FACTORIALS[degree:]
        for k in range(len(a)):
            result[k] += c[1] * b[k] + c[2] * square[k] + c[3] * cube[k]
        for i in range(n):
            result[i * n + i] += c[0]
        if degree:
            result = multiply_matrices(fourth_power, result)
    for _ in range(squaring_count):
        result = multiply_matrices(result, result)
    return result


@jit_helper
def solve_transposed(factor: Floats, x: Floats, start: int) -> None:
    """Replace the vector at x[start:] by L⁻ᵀ times it."""
    n = get_order(factor)
    for i in range(n - 1, -1, -1):
        for k in range(i + 1, n):
            x[start + i] -= factor[k * n + i] * x[start + k]
        x[start + i] /= factor[i * n + i]
