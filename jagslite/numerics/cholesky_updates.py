"""Changes to a row-major Cholesky factor L in O(size²), whose rows are `stride` entries apart.

See Golub and Van Loan (2013), Matrix Computations, section 6.5.
"""

import math

from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, offset_pointer
from jagslite.numerics.vector_operations import add_scaled, dot


@jit_helper
def append_row(factor: Floats, stride: int, size: int, min_pivot: float) -> None:
    """Convert row `size`, which holds a new row of the matrix, to a row of L."""
    row = offset_pointer(factor, size * stride)
    for b in range(size):
        other = offset_pointer(factor, b * stride)
        row[b] = (row[b] - dot(row, other, b)) / other[b]
    row[size] = math.sqrt(max(row[size] - dot(row, row, size), min_pivot))


@jit_helper
def delete_row(factor: Floats, stride: int, size: int, index: int, solution: Floats) -> None:
    """Remove row and column `index` of the matrix by Givens rotations, and update L⁻¹b."""
    for a in range(index, size - 1):
        for b in range(a + 2):
            factor[a * stride + b] = factor[(a + 1) * stride + b]
    for b in range(index, size - 1):
        x, y = factor[b * stride + b], factor[b * stride + b + 1]
        inverse_norm = 1.0 / math.sqrt(x * x + y * y)
        cosine, sine = x * inverse_norm, y * inverse_norm
        for a in range(b, size - 1):
            _rotate_pair(offset_pointer(factor, a * stride + b), cosine, sine)
        _rotate_pair(offset_pointer(solution, b), cosine, sine)


@jit_helper(forceinline=True)
def _rotate_pair(pair: Floats, cosine: float, sine: float) -> None:
    pair[0], pair[1] = cosine * pair[0] + sine * pair[1], cosine * pair[1] - sine * pair[0]


@jit_helper
def solve_transposed(factor: Floats, stride: int, size: int, x: Floats) -> None:
    """x ← L⁻ᵀx."""
    for a in range(size - 1, -1, -1):
        row = offset_pointer(factor, a * stride)
        x[a] /= row[a]
        add_scaled(x, -x[a], row, a)
