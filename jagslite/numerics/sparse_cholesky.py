"""The sparse factorisation Q = L D Lᵀ, as operations of the expression graph.

The symbolic analysis runs once, when a model is planned. The operations take the address of its
`layout` as a constant, and factorise column by column (left-looking; Davis 2006, chapter 4).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import primitive
from jagslite.ir.refs import find_unique
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, cast_to_ints, offset_pointer
from jagslite.jit.standard_variates import draw_standard_normal

_NEGLIGIBLE_OPERATIONS = 20_000
_MAX_CHEAP_OPERATIONS = 300_000  # beyond which even a little fill is worth a better ordering
# With more neighbours than on a mesh, as among crossed effects, no ordering avoids the fill.
_MAX_MESH_DEGREE = 32


class CholeskyPattern:
    """The positions of the non-zero entries of L, for the variables permuted by `order`.

    Entries are numbered column by column, and the first of a column is its diagonal. `layout`
    concatenates the size and the arrays of `_Layout`.
    """

    def __init__(self, order: Ints, row_starts: Ints, row_columns: Ints) -> None:
        self.order, self.size = order, len(order)
        diagonal = np.arange(self.size)
        keys = row_columns * self.size + np.repeat(diagonal, np.diff(row_starts))
        self._keys = np.sort(np.concatenate([keys, diagonal * (self.size + 1)]))
        column_lengths = np.bincount(row_columns, minlength=self.size) + 1
        self.entry_count = len(self._keys)
        self.operation_count = int((column_lengths * column_lengths).sum()) // 2
        column_starts = np.append(0, np.cumsum(column_lengths))
        rows, row_entries = self._keys % self.size, np.searchsorted(self._keys, keys)
        arrays = column_starts, row_starts, rows, row_entries, row_columns
        self.layout: Ints = np.concatenate([[self.size], *arrays])

    @property
    def address(self) -> float:
        return float(self.layout.ctypes.data)

    @property
    def solution_size(self) -> int:
        """The length of the result of `solve`: the mean, log det Q, the factor and a workspace."""
        return 2 * self.size + 1 + self.entry_count

    def get_coordinates(self) -> tuple[Ints, Ints]:
        """Return the row and the column of each entry."""
        columns, rows = np.divmod(self._keys, self.size)
        return rows, columns

    def find_entries(self, rows: Ints, columns: Ints) -> Ints:
        return np.searchsorted(self._keys, columns * self.size + rows)


def analyze_pattern(
    size: int, rows: Ints, columns: Ints, max_operations: float
) -> CholeskyPattern | None:
    """Order the variables and find the pattern of L, given the entries of one triangle of Q.

    Return None if a factorisation would need more than `max_operations`.
    """
    degrees = np.bincount(np.concatenate([rows, columns]), minlength=size)
    pattern = _find_pattern(np.argsort(degrees, kind="stable"), rows, columns, max_operations)
    # Ordering by initial degree is nearly free, and is optimal for sequences and nested effects.
    has_little_fill = pattern and (
        pattern.operation_count < _NEGLIGIBLE_OPERATIONS
        or (pattern.entry_count < 2 * len(rows) and pattern.operation_count < _MAX_CHEAP_OPERATIONS)
    )
    if has_little_fill or np.median(degrees) > _MAX_MESH_DEGREE:
        return pattern
    max_operations = pattern.operation_count if pattern else max_operations
    order = _order_by_minimum_degree(size, rows, columns)
    return _find_pattern(order, rows, columns, max_operations) or pattern


def _order_by_minimum_degree(size: int, rows: Ints, columns: Ints) -> Ints:
    """Return SuperLU's multiple minimum degree ordering (Liu 1985), with dense variables last."""
    from scipy import sparse
    from scipy.sparse import linalg

    is_dense = np.bincount(np.concatenate([rows, columns]), minlength=size) > 10 * math.sqrt(size)
    is_kept = ~is_dense[rows] & ~is_dense[columns]
    matrix = sparse.csc_array(
        (np.ones(is_kept.sum()), (rows[is_kept], columns[is_kept])), (size, size)
    )
    # An incomplete factorisation that drops every entry computes little besides the ordering.
    diagonal = float(size) * sparse.eye_array(size, format="csc")
    factor = linalg.spilu(
        matrix + diagonal, drop_tol=1.0, fill_factor=1, permc_spec="MMD_AT_PLUS_A"
    )
    return np.lexsort((factor.perm_c, is_dense))


class _SymbolicWorkspace(NamedTuple):
    row_starts: Ints
    row_columns: Ints
    parents: Ints  # in the elimination tree, or -1
    last_row: Ints  # that visited each column
    column_lengths: Ints


def _find_pattern(
    order: Ints, rows: Ints, columns: Ints, max_operations: float
) -> CholeskyPattern | None:
    size, rank = len(order), np.argsort(order)
    rows, columns = np.maximum(rank[rows], rank[columns]), np.minimum(rank[rows], rank[columns])
    keys = find_unique((rows * size + columns)[rows > columns])
    starts = np.searchsorted(keys, np.arange(size + 1) * size)
    # By the Cauchy-Schwarz inequality, more entries than this would mean too many operations.
    capacity = int(min(math.sqrt(2 * max_operations * size), size * size / 2)) + size
    workspace = _SymbolicWorkspace(
        row_starts=np.zeros(size + 1, np.int64),
        row_columns=np.empty(capacity, np.int64),
        parents=np.full(size, -1),
        last_row=np.full(size, -1),
        column_lengths=np.zeros(size, np.int64),
    )
    if not _factorize_symbolically(size, starts, keys % size, workspace, float(max_operations)):
        return None
    row_starts = workspace.row_starts
    return CholeskyPattern(order, row_starts, workspace.row_columns[: row_starts[-1]])


@native_function
def _factorize_symbolically(
    size: int, starts: Ints, columns: Ints, workspace: _SymbolicWorkspace, max_operations: float
) -> int:
    """Row i of L holds the paths up the elimination tree from its entries in Q (Liu 1986)."""
    parents, last_row = workspace.parents, workspace.last_row
    entry_count, operation_count = 0, 0.0
    for i in range(size):
        last_row[i] = i
        for k in range(starts[i], starts[i + 1]):
            j = columns[k]
            while last_row[j] != i:
                last_row[j], workspace.row_columns[entry_count] = i, j
                parents[j] = i if parents[j] < 0 else parents[j]
                entry_count += 1
                operation_count += workspace.column_lengths[j] + 0.5
                workspace.column_lengths[j] += 1
                j = parents[j]
        workspace.row_starts[i + 1] = entry_count
        if operation_count > max_operations:
            return False
    return True


class _Layout(NamedTuple):
    size: int
    column_starts: Ints
    row_starts: Ints  # into `row_entries` and `row_columns`
    rows: Ints  # of each entry
    row_entries: Ints  # the entries below the diagonal, row by row
    row_columns: Ints  # the column of each of those


@jit_helper(forceinline=True)
def _read_layout(layout: Ints) -> _Layout:
    size, column_starts = layout[0], offset_pointer(layout, 1)
    rows, entry_count = offset_pointer(layout, 2 * size + 3), column_starts[size]
    return _Layout(
        size,
        column_starts,
        offset_pointer(layout, size + 2),
        rows,
        offset_pointer(rows, entry_count),
        offset_pointer(rows, 2 * entry_count - size),
    )


@jit_helper(forceinline=True)
def _solve_transposed(x: Floats, factor: Floats, size: int, starts: Ints, rows: Ints) -> None:
    """x ← L⁻ᵀx, where `factor` holds 1/D on its diagonal and L·D below it."""
    for j in range(size - 1, -1, -1):
        total = 0.0
        for k in range(starts[j] + 1, starts[j + 1]):
            total += factor[k] * x[rows[k]]
        x[j] -= total * factor[starts[j]]


@primitive(op.ARRAY)
def solve(result: Floats, pattern: Floats, precision: Floats, shift: Floats) -> None:
    """Write Q⁻¹h, log det Q and the factor. The log is NaN unless Q is positive definite."""
    layout = cast_to_ints(int(pattern[0]))
    factorize(layout, _get_pointer(result), _get_pointer(precision), _get_pointer(shift))


@jit_helper(forceinline=True)
def _are_complete(layout: Ints, e: int, length: int) -> bool:
    """Return whether row entries `e` to `e + 3` each start a run of `length` in their column."""
    _, starts, _, _, row_entries, row_columns = _read_layout(layout)
    is_complete = True
    for k in range(e, e + 4):
        is_complete &= starts[row_columns[k] + 1] - row_entries[k] == length
    return is_complete


@jit_helper(forceinline=True, fastmath={"contract"})
def _subtract_four_columns(
    layout: Ints, factor: Floats, x: Floats, e: int, work: Floats, length: int
) -> float:
    """Subtract the multiples of the columns of those entries from `work`. Return their Σ L·D·x."""
    _, starts, _, _, row_entries, columns = _read_layout(layout)
    a, b = offset_pointer(factor, row_entries[e]), offset_pointer(factor, row_entries[e + 1])
    c, d = offset_pointer(factor, row_entries[e + 2]), offset_pointer(factor, row_entries[e + 3])
    la, lb = a[0] * factor[starts[columns[e]]], b[0] * factor[starts[columns[e + 1]]]
    lc, ld = c[0] * factor[starts[columns[e + 2]]], d[0] * factor[starts[columns[e + 3]]]
    for k in range(length):
        work[k] -= (la * a[k] + lb * b[k]) + (lc * c[k] + ld * d[k])
    total = 0.0
    for k in range(e, e + 4):
        total += factor[row_entries[k]] * x[columns[k]]
    return total


@jit_helper
def factorize(layout: Ints, x: Floats, q: Floats, h: Floats) -> None:
    """Do as `solve` on raw pointers. `x` needs `CholeskyPattern.solution_size` elements."""
    size, starts, row_starts, rows, row_entries, row_columns = _read_layout(layout)
    factor, work = offset_pointer(x, size + 1), offset_pointer(x, size + 1 + starts[size])
    log_det, det = 0.0, 1.0
    for j in range(size):
        for k in range(starts[j], starts[j + 1]):
            work[rows[k]] = q[k]
        forward = h[j]
        rest, length = row_starts[j], starts[j + 1] - starts[j]
        # In the dense part of L, columns update column j four at a time, without row indices.
        if j + length == size:
            column_work = offset_pointer(work, j)
            while rest + 4 <= row_starts[j + 1] and _are_complete(layout, rest, length):
                forward -= _subtract_four_columns(layout, factor, x, rest, column_work, length)
                rest += 4
        for e in range(rest, row_starts[j + 1]):
            first, column = row_entries[e], row_columns[e]
            count, multiple = starts[column + 1] - first, factor[first] * factor[starts[column]]
            forward -= factor[first] * x[column]
            if count >= 8 and rows[first + count - 1] - j == count - 1:  # no gaps, so it vectorises
                for k in range(count):
                    work[j + k] -= multiple * factor[first + k]
            else:
                for k in range(first, first + count):
                    work[rows[k]] -= multiple * factor[k]
        for k in range(starts[j] + 1, starts[j + 1]):
            factor[k] = work[rows[k]]
        factor[starts[j]] = 1.0 / work[j]
        x[j] = forward * factor[starts[j]]
        det *= work[j] if work[j] > 0.0 else math.nan
        if not 1e-100 < det < 1e100:
            log_det, det = log_det + math.log(det), 1.0
    x[size] = log_det + math.log(det)
    _solve_transposed(x, factor, size, starts, rows)


@primitive(op.ARRAY | op.RANDOM)
def draw_normal(
    rng: np.random.Generator, result: Floats, pattern: Floats, solution: Floats
) -> None:
    """Write Q⁻¹h + L⁻ᵀ D^(−1/2) z for a standard normal z, given the `solution` from `solve`."""
    layout, x, mean = cast_to_ints(int(pattern[0])), _get_pointer(result), _get_pointer(solution)
    for j in range(layout[0]):
        x[j] = draw_standard_normal(rng)
    multiply_root(layout, mean, x)
    for j in range(layout[0]):
        x[j] += mean[j]


@jit_helper
def multiply_root(layout: Ints, solution: Floats, x: Floats) -> None:
    """x ← Wx, where W = L⁻ᵀ D^(−1/2) satisfies WWᵀ = Q⁻¹."""
    size, starts, _, rows, _, _ = _read_layout(layout)
    factor = offset_pointer(solution, size + 1)
    for j in range(size):
        x[j] *= math.sqrt(factor[starts[j]])
    _solve_transposed(x, factor, size, starts, rows)


@jit_helper
def multiply_transposed_root(layout: Ints, solution: Floats, x: Floats) -> None:
    """x ← Wᵀx."""
    size, starts, _, rows, _, _ = _read_layout(layout)
    factor = offset_pointer(solution, size + 1)
    for j in range(size):
        multiple = x[j] * factor[starts[j]]
        for k in range(starts[j] + 1, starts[j + 1]):
            x[rows[k]] -= multiple * factor[k]
        x[j] *= math.sqrt(factor[starts[j]])


@jit_helper
def multiply_inverse_root(layout: Ints, solution: Floats, x: Floats) -> None:
    """x ← W⁻¹x."""
    size, starts, _, rows, _, _ = _read_layout(layout)
    factor = offset_pointer(solution, size + 1)
    for j in range(size):
        total = 0.0
        for k in range(starts[j] + 1, starts[j + 1]):
            total += factor[k] * x[rows[k]]
        x[j] = (x[j] + total * factor[starts[j]]) / math.sqrt(factor[starts[j]])


@jit_helper(forceinline=True)
def _get_pointer(vector: Floats) -> Floats:
    """Indexing a raw pointer skips the check for negative indices."""
    pointer: Floats = cast_to_floats(vector.ctypes.data)
    return pointer
