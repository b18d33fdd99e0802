"""Compiled loops over columns that take at most four values each, packed four columns to a byte.

A byte is the pattern of one observation in one group of columns. Sums over the observations are
first accumulated by pattern, and sums over the columns are read from a table by pattern, so that
one operation serves four columns (Liberty and Zucker 2009, "The Mailman algorithm"). Each
operation also serves four lanes: four vectors, or four grid points. Lanes do not affect each other.
"""

from typing import Any, NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_function, jit_helper
from jagslite.jit.simd import (
    add_vectors,
    broadcast_scalar,
    load_vector,
    multiply_add,
    multiply_vectors,
    store_vector,
)
from jagslite.selection.kernels import Conditionals, Floats, Matrix, SweepState, update_variable

_TABLE_SIZE = 256 * 4  # patterns times lanes
_inline = jit_helper(forceinline=True)


class Patterns(NamedTuple):
    """Variable j is in group j // 4. The last group is padded with variables that are 0."""

    codes: Matrix  # uint8, (group, observation); the lowest two bits are the first variable's level
    levels: Floats  # (variable, level): the centred values
    occurring: Matrix  # uint8, (group, 256): starts with the patterns that occur
    occurring_counts: Matrix


@jit_function
def encode_tile(tile: Floats, codes: Matrix, levels: Floats, first_row: int, first: int) -> bool:
    """Add `tile`, which is (variable, observation), to `codes`. Returns false at a fifth level.

    `levels[j]` collects the values of variable j, NaN among them. Its unused entries are infinite.
    """
    for k in range(len(tile)):
        j = first + k
        output, shift, values = codes[j >> 2, first_row:], 2 * (j & 3), tile[k]
        while True:
            a, b, c, d = levels[j, 0], levels[j, 1], levels[j, 2], levels[j, 3]
            is_complete = True
            for i in range(len(values)):
                x = values[i]
                is_complete &= _equals(x, a) | _equals(x, b) | _equals(x, c) | _equals(x, d)
            if is_complete:
                break
            if d != np.inf:
                return False
            for x in values:
                if not (_equals(x, a) | _equals(x, b) | _equals(x, c) | _equals(x, d)):
                    levels[j, (a != np.inf) + (b != np.inf) + (c != np.inf)] = x
                    break
        for i in range(len(values)):
            x = values[i]
            output[i] |= (_equals(x, b) + 2 * _equals(x, c) + 3 * _equals(x, d)) << shift
    return True


@_inline
def _equals(x: float, y: float) -> bool:
    return (x == y) | ((x != x) & (y != y))


@jit_function
def count_patterns(codes: Matrix) -> tuple[Matrix, Matrix, Matrix]:
    """Return `occurring`, `occurring_counts` and the frequency of each level of each variable."""
    occurring, counts = np.zeros((len(codes), 256), np.uint8), np.zeros(len(codes), np.int64)
    level_counts, frequencies = np.zeros((4 * len(codes), 4), np.int64), np.zeros(256, np.int64)
    for group in range(len(codes)):
        for i in range(codes.shape[1]):
            frequencies[codes[group, i]] += 1
        for pattern in range(256):
            if frequencies[pattern]:
                occurring[group, counts[group]] = pattern
                counts[group] += 1
                for k in range(4):
                    level_counts[4 * group + k, pattern >> 2 * k & 3] += frequencies[pattern]
                frequencies[pattern] = 0
    return occurring, counts, level_counts


@jit_function
def extract_columns(codes: Matrix, levels: Floats, indices: Matrix) -> Floats:
    columns = np.empty((len(indices), codes.shape[1]))
    for k, j in enumerate(indices):
        a, b, c, d = levels[j, 0], levels[j, 1], levels[j, 2], levels[j, 3]
        group, low_bit, high_bit = j >> 2, 1 << 2 * (j & 3), 2 << 2 * (j & 3)
        for i in range(codes.shape[1]):
            is_odd = codes[group, i] & low_bit
            low, high = b if is_odd else a, d if is_odd else c
            columns[k, i] = high if codes[group, i] & high_bit else low
    return columns


@_inline
def _interleave(rows: Floats) -> Floats:
    """Return up to four `rows` as lanes, in an array that is aligned, as Numba's arrays are."""
    lanes = np.zeros((rows.shape[1], 4))
    for lane in range(len(rows)):
        for i in range(rows.shape[1]):
            lanes[i, lane] = rows[lane, i]
    return lanes


@_inline
def _deinterleave(lanes: Floats, rows: Floats) -> None:
    for lane in range(len(rows)):
        for i in range(rows.shape[1]):
            rows[lane, i] = lanes[i, lane]


@_inline
def _get_offset(codes: Matrix, group: int, i: int) -> int:
    return 4 * np.int64(codes[np.uint64(group), np.uint64(i)])  # type: ignore[return-value]


@_inline
def _decode_pattern(patterns: Patterns, group: int, index: int) -> Any:
    """Return the table offset of occurring pattern number `index`, and its four values."""
    pattern, levels = np.int64(patterns.occurring[group, index]), patterns.levels
    j = np.uint64(4 * group)
    return 4 * pattern, (
        broadcast_scalar(levels[j, pattern & 3]),
        broadcast_scalar(levels[j + np.uint64(1), pattern >> 2 & 3]),
        broadcast_scalar(levels[j + np.uint64(2), pattern >> 4 & 3]),
        broadcast_scalar(levels[j + np.uint64(3), pattern >> 6]),
    )


@_inline
def _add_to_entry(table: Floats, offset: int, value: Any) -> None:
    store_vector(table, offset, add_vectors(load_vector(table, offset), value))


@_inline
def _pop_entry(table: Floats, offset: int) -> Any:
    value = load_vector(table, offset)
    store_vector(table, offset, broadcast_scalar(0.0))
    return value


@_inline
def _load_four(array: Floats, offset: int) -> Any:
    return (
        load_vector(array, offset),
        load_vector(array, offset + 4),
        load_vector(array, offset + 8),
        load_vector(array, offset + 12),
    )


@_inline
def _store_four(array: Floats, offset: int, vectors: Any) -> None:
    store_vector(array, offset, vectors[0])
    store_vector(array, offset + 4, vectors[1])
    store_vector(array, offset + 8, vectors[2])
    store_vector(array, offset + 12, vectors[3])


@_inline
def _multiply_add_four(a: Any, b: Any, c: Any) -> Any:
    return (
        multiply_add(a[0], b[0], c[0]),
        multiply_add(a[1], b[1], c[1]),
        multiply_add(a[2], b[2], c[2]),
        multiply_add(a[3], b[3], c[3]),
    )


@_inline
def _dot_four(a: Any, b: Any) -> Any:
    first_two = multiply_add(a[1], b[1], multiply_vectors(a[0], b[0]))
    return multiply_add(a[3], b[3], multiply_add(a[2], b[2], first_two))


@jit_function
def compute_moments(
    patterns: Patterns, weights: Floats, order: int
) -> tuple[Floats, Floats, Floats]:
    """Return Σᵢ wᵢxᵢⱼ, Σᵢ wᵢxᵢⱼ² and the couplings, by lane, for up to four rows w of `weights`.

    The last two are empty if `order` is 1. The couplings of a group are its six sums Σᵢ wᵢxᵢⱼxᵢₖ,
    for (j, k) = (1, 0), (2, 0), (2, 1), (3, 0), (3, 1) and (3, 2).
    """
    codes, lanes, zero = patterns.codes, _interleave(weights), broadcast_scalar(0.0)
    group_count, n = codes.shape
    sums = np.empty((4 * group_count, 4))
    squares = np.empty((4 * group_count * (order - 1), 4))
    couplings = np.empty((6 * group_count * (order - 1), 4))
    totals = np.zeros(4 * _TABLE_SIZE)
    for first in range(0, group_count, 4):
        # Four groups at once: additions to a frequent pattern must wait for each other.
        last = group_count - 1
        g1, g2, g3 = min(first + 1, last), min(first + 2, last), min(first + 3, last)
        for i in range(n):
            w = load_vector(lanes, 4 * i)
            _add_to_entry(totals, _get_offset(codes, first, i), w)
            _add_to_entry(totals, _get_offset(codes, g1, i) + _TABLE_SIZE, w)
            _add_to_entry(totals, _get_offset(codes, g2, i) + 2 * _TABLE_SIZE, w)
            _add_to_entry(totals, _get_offset(codes, g3, i) + 3 * _TABLE_SIZE, w)
        for group in range(first, g3 + 1):
            s = q = c = (zero, zero, zero, zero)
            c31 = c32 = zero
            for index in range(patterns.occurring_counts[group]):
                offset, x = _decode_pattern(patterns, group, index)
                w = _pop_entry(totals, offset + (group - first) * _TABLE_SIZE)
                s = _multiply_add_four(x, (w, w, w, w), s)
                if order == 2:
                    t0, t1 = multiply_vectors(w, x[0]), multiply_vectors(w, x[1])
                    t2, t3 = multiply_vectors(w, x[2]), multiply_vectors(w, x[3])
                    q = _multiply_add_four(x, (t0, t1, t2, t3), q)
                    c = _multiply_add_four((t1, t2, t2, t3), (x[0], x[0], x[1], x[0]), c)
                    c31, c32 = multiply_add(t3, x[1], c31), multiply_add(t3, x[2], c32)
            _store_four(sums, 16 * group, s)
            if order == 2:
                _store_four(squares, 16 * group, q)
                _store_four(couplings, 24 * group, c)
                store_vector(couplings, 24 * group + 16, c31)
                store_vector(couplings, 24 * group + 20, c32)
    return sums, squares, couplings


@jit_function
def sum_columns(patterns: Patterns, linear: Floats, quadratic: Floats) -> Floats:
    """Return Σⱼ xᵢⱼ (aⱼ + bⱼxᵢⱼ) for up to four rows a of `linear` and b of `quadratic`."""
    codes, (lane_count, p) = patterns.codes, linear.shape
    group_count, n = codes.shape
    a, b = np.zeros((4, 4)), np.zeros((4, 4))
    tables, groups, pending_count = np.zeros(4 * _TABLE_SIZE), np.zeros(4, np.int64), 0
    totals = np.zeros((n, 4))
    for group in range(group_count):
        is_used = False
        for k in range(min(4, p - 4 * group)):
            for lane in range(lane_count):
                a[k, lane], b[k, lane] = linear[lane, 4 * group + k], quadratic[lane, 4 * group + k]
                is_used |= (a[k, lane] != 0) | (b[k, lane] != 0)
        if is_used:
            first_order, second_order = _load_four(a, 0), _load_four(b, 0)
            for index in range(patterns.occurring_counts[group]):
                offset, x = _decode_pattern(patterns, group, index)
                entry = _dot_four(x, _multiply_add_four(second_order, x, first_order))
                store_vector(tables, offset + pending_count * _TABLE_SIZE, entry)
            groups[pending_count] = group
            pending_count += 1
        if pending_count == 4 or (pending_count and group == group_count - 1):
            tables[pending_count * _TABLE_SIZE :] = 0
            g0, g1, g2, g3 = groups[0], groups[1], groups[2], groups[3]
            for i in range(n):  # in the order of the groups, whichever of them other lanes use
                total = load_vector(totals, 4 * i)
                total = _add_entry(total, tables, _get_offset(codes, g0, i))
                total = _add_entry(total, tables, _get_offset(codes, g1, i) + _TABLE_SIZE)
                total = _add_entry(total, tables, _get_offset(codes, g2, i) + 2 * _TABLE_SIZE)
                total = _add_entry(total, tables, _get_offset(codes, g3, i) + 3 * _TABLE_SIZE)
                store_vector(totals, 4 * i, total)
            pending_count = 0
    rows = np.empty((lane_count, n))
    _deinterleave(totals, rows)
    return rows


@_inline
def _add_entry(total: Any, table: Floats, offset: int) -> Any:
    return add_vectors(total, load_vector(table, offset))


@jit_function
def run_sweeps(
    patterns: Patterns, conditionals: Conditionals, state: SweepState, step: int
) -> None:
    """Update each (αⱼ, μⱼ) of up to four grid points, whose arrays are concatenated.

    One loop subtracts the previous group's changes from the residuals, and sums the weighted
    residuals by the current group's patterns. The couplings then correct each variable's score for
    the changes before it in its group.
    """
    codes, couplings, zero = patterns.codes, conditionals.couplings, broadcast_scalar(0.0)
    group_count, n = codes.shape
    residuals = state.residual.reshape((-1, n))
    lane_count = len(residuals)
    p = len(state.alpha) // lane_count
    residual, d = _interleave(residuals), _interleave(conditionals.d.reshape((-1, n)))
    table, totals = np.zeros(_TABLE_SIZE), np.zeros(2 * _TABLE_SIZE)
    scores, changes = np.zeros((4, 4)), np.zeros((4, 4))
    group = 0
    for position in range(group_count):
        previous, group = group, position if step > 0 else group_count - 1 - position
        # Odd and even rows have separate totals, which halves the wait for a frequent pattern.
        for i in range(0, n - 1, 2):
            _update_row(codes, previous, group, i, table, residual, d, totals, 0)
            _update_row(codes, previous, group, i + 1, table, residual, d, totals, _TABLE_SIZE)
        if n % 2:
            _update_row(codes, previous, group, n - 1, table, residual, d, totals, 0)
        sums = (zero, zero, zero, zero)
        for index in range(patterns.occurring_counts[group]):
            offset, x = _decode_pattern(patterns, group, index)
            w = add_vectors(_pop_entry(totals, offset), _pop_entry(totals, offset + _TABLE_SIZE))
            sums = _multiply_add_four(x, (w, w, w, w), sums)
        _store_four(scores, 0, sums)

        _store_four(changes, 0, (zero, zero, zero, zero))
        size = min(4, p - 4 * group)
        for updated_count in range(size):
            k = updated_count if step > 0 else size - 1 - updated_count
            for lane in range(lane_count):
                score, base = scores[k, lane], 6 * (lane * group_count + group)
                for earlier in range(updated_count):
                    other = earlier if step > 0 else size - 1 - earlier
                    high, low = max(k, other), min(k, other)
                    score += changes[other, lane] * couplings[base + high * (high - 1) // 2 + low]
                j = lane * p + 4 * group + k
                changes[k, lane] = -update_variable(conditionals, state, lane, j, score)
        negated_changes = _load_four(changes, 0)
        for index in range(patterns.occurring_counts[group]):
            offset, x = _decode_pattern(patterns, group, index)
            store_vector(table, offset, _dot_four(x, negated_changes))
    for i in range(n):
        _add_to_entry(residual, 4 * i, load_vector(table, _get_offset(codes, group, i)))
    _deinterleave(residual, residuals)


@_inline
def _update_row(
    codes: Matrix,
    previous: int,
    group: int,
    i: int,
    table: Floats,
    residual: Floats,
    d: Floats,
    totals: Floats,
    offset: int,
) -> None:
    r = _add_entry(load_vector(residual, 4 * i), table, _get_offset(codes, previous, i))
    store_vector(residual, 4 * i, r)
    offset += _get_offset(codes, group, i)
    store_vector(
        totals, offset, multiply_add(load_vector(d, 4 * i), r, load_vector(totals, offset))
    )
