"""Logistic-normal integrals with a proven error bound.

Integral m is Iₘ = ∫ fₘ(z) dz, where φ is the standard normal density and
    fₘ(z) = φ(z) · exp(tₘ z − Σⱼ nₘⱼ softplus(aⱼ + bⱼ z)),    nₘⱼ > 0.
The matrix n is sparse: row m has the entries `starts[m]` to `starts[m + 1] − 1` of `columns` and
`counts`.

The trapezoidal rule with step h has a relative error of at most 2K / (exp(2πy/h) − 1) if
|f(z + iv)| ≤ K f(z) for all |v| ≤ y (Trefethen and Weideman 2014, theorem 5.1). Here
    K = exp(y²/2) · ∏ⱼ cos(bⱼ y / 2)^(−nₘⱼ),
so h follows from the operands. As f is log-concave, the points beyond one at which it has fallen by
a factor e^D add a fraction of about e^−D at most. The relative error is below `TOLERANCE`.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive, unpack_vector
from jagslite.jit import vector_math
from jagslite.jit.blocks import BLOCK_SIZE, add_scaled_block, allocate_block
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, cast_to_floats, offset_pointer
from jagslite.numerics.vector_operations import dot, simd_helper

TOLERANCE = 1e-8
MAX_SCALE = 500.0  # of |bⱼ|, to which the number of points is proportional
_LOG_DROP = math.log(5 / TOLERANCE)  # two tails, and twice this error from the step
_MAX_HALF_ANGLE = 1.2  # of bⱼ y / 2; K is infinite at π / 2
_INITIAL_RADIUS = 9.0
_MAX_BLOCK_COUNT = 1 << 15  # reached only where a mode lies over 30 standard deviations out
_TRIM_LENGTH = 4  # negligible points are skipped in multiples of a SIMD register
# The reverse pass reads a record of each integrand: a header, and then its weights on the grid.
_GRID_BLOCK_COUNT, _FIRST_BLOCK, _BLOCK_COUNT, _TOTAL, _RECORD_HEADER_LENGTH = range(5)
_RECORDED_BLOCK_COUNT = 5  # longer runs of weights are computed again
_RECORD_LENGTH = _RECORD_HEADER_LENGTH + _RECORDED_BLOCK_COUNT * BLOCK_SIZE


class Integrands(NamedTuple):
    """The operands as raw pointers, since arrays would be reference counted in every loop."""

    predictor_count: int
    integrand_count: int
    a: Floats
    b: Floats
    tilts: Floats
    starts: Floats
    columns: Floats
    counts: Floats


class _Grid(NamedTuple):
    step: float
    block_count: int
    z: Floats
    weights: Floats  # scratch space, one for each point
    table: Floats  # softplus(aⱼ + bⱼ z), as (block, j, point in the block)
    table_adjoints: Floats


class _Outputs(NamedTuple):
    is_reverse: bool
    y: Floats  # log I
    records: Floats
    dy: Floats  # this and the other adjoints are used only if `is_reverse`
    da: Floats
    db: Floats
    dtilts: Floats


@primitive(hull=(0, 1), partials=lambda y, x: [1.0])
def limited_scale(x: float) -> float:
    """Return `x`, or NaN if its magnitude reaches `MAX_SCALE`; see `limits`."""
    return x if abs(x) < MAX_SCALE else math.nan


@jit_helper(forceinline=True)
def _get_pointer(array: Floats) -> Floats:
    """Return a raw pointer, which is valid only while a caller holds a reference to `array`."""
    pointer: Floats = cast_to_floats(array.ctypes.data)
    return pointer


@jit_helper(forceinline=True)
def pack_integrands(
    a: Floats, b: Floats, tilts: Floats, starts: Floats, columns: Floats, counts: Floats
) -> Integrands:
    matrix = _get_pointer(starts), _get_pointer(columns), _get_pointer(counts)
    vectors = _get_pointer(a), _get_pointer(b), _get_pointer(tilts)
    return Integrands(len(a), len(tilts), *(vectors + matrix))


@jit_helper(forceinline=True)
def _pack_outputs(
    is_reverse: bool, y: Floats, dy: Floats, da: Floats, db: Floats, dtilts: Floats
) -> _Outputs:
    records = offset_pointer(_get_pointer(y), len(dtilts) + 1)
    adjoints = _get_pointer(dy), _get_pointer(da), _get_pointer(db), _get_pointer(dtilts)
    return _Outputs(is_reverse, _get_pointer(y), records, *adjoints)


@simd_helper
def _sum_values(values: Floats, count: int) -> float:
    total = 0.0
    for q in range(count):
        total += values[q]
    return total


@simd_helper
def _compute_step(f: Integrands) -> float:
    """Return a step h that meets the tolerance for every integrand, or 0 for invalid operands."""
    total, max_scale, max_squares = _sum_values(f.tilts, f.integrand_count), 1e-3, 0.0
    for j in range(f.predictor_count):
        total += f.a[j] + f.b[j]
        max_scale = max(max_scale, abs(f.b[j]))
    if not math.isfinite(total):
        return 0.0
    for m in range(f.integrand_count):
        squares = 0.0
        for k in range(int(f.starts[m]), int(f.starts[m + 1])):
            squares += f.counts[k] * f.b[int(f.columns[k])] ** 2
        max_squares = max(max_squares, squares)
    y = min(math.sqrt(2 * _LOG_DROP / (1 + max_squares / 4)), 2 * _MAX_HALF_ANGLE / max_scale)
    # −log cos(x) / x² increases with x, so its value at the largest angle bounds the others.
    log_bound = y * y / 2 - max_squares / max_scale**2 * math.log(math.cos(max_scale * y / 2))
    return 2 * math.pi * y / (_LOG_DROP + log_bound)


@jit_helper(forceinline=True)
def _get_row(f: Integrands, table: Floats, block: int, j: int) -> Floats:
    row: Floats = offset_pointer(table, (block * f.predictor_count + j) * BLOCK_SIZE)
    return row


@jit_helper
def _tabulate(f: Integrands, grid: _Grid) -> None:
    size, table = grid.block_count * BLOCK_SIZE, grid.table
    for q in range(size):
        grid.z[q] = grid.step * (q - 0.5 * (size - 1))
    for block in range(grid.block_count):
        for j in range(f.predictor_count):
            row, a, b = _get_row(f, table, block, j), f.a[j], f.b[j]
            for q in range(BLOCK_SIZE):
                row[q] = a + b * grid.z[block * BLOCK_SIZE + q]
    for q in range(size * f.predictor_count):
        table[q] = vector_math.softplus(table[q])


@jit_helper(forceinline=True)
def _evaluate_block(f: Integrands, m: int, grid: _Grid, block: int) -> float:
    """Write log fₘ + log(2π)/2 at the points of `block` to `grid.weights`; return the maximum."""
    total = allocate_block()
    for k in range(int(f.starts[m]), int(f.starts[m + 1])):
        add_scaled_block(total, f.counts[k], _get_row(f, grid.table, block, int(f.columns[k])))
    first, tilt, maximum = block * BLOCK_SIZE, f.tilts[m], -math.inf
    for q in range(BLOCK_SIZE):
        z = grid.z[first + q]
        grid.weights[first + q] = value = z * (tilt - 0.5 * z) - total[q]
        maximum = value if value > maximum else maximum
    return maximum


@jit_helper(forceinline=True)
def _evaluate_window(f: Integrands, m: int, grid: _Grid) -> tuple[int, int, float]:
    """Evaluate blocks outwards from the centre, until fₘ is negligible at both ends.

    Returns the first block, the number of blocks (0 if the grid is too short) and the maximum.
    """
    first = last = block = grid.block_count // 2
    maximum = -math.inf
    while 0 <= block < grid.block_count:
        first, last = min(first, block), max(last, block)
        maximum = max(maximum, _evaluate_block(f, m, grid, block))
        left, right = grid.weights[first * BLOCK_SIZE], grid.weights[(last + 1) * BLOCK_SIZE - 1]
        if max(left, right) < maximum - _LOG_DROP:
            return first, last + 1 - first, maximum
        block = first - 1 if left > right else last + 1
    return 0, 0, maximum


@jit_helper(forceinline=True)
def _exponentiate(log_values: Floats, length: int, maximum: float, weights: Floats) -> float:
    """Write exp(`log_values` − `maximum`), or 0 in the negligible tails; return their sum."""
    start, end, threshold = 0, length, maximum - _LOG_DROP
    for start in range(0, length, _TRIM_LENGTH):
        if log_values[start + _TRIM_LENGTH - 1] >= min(threshold, log_values[start + _TRIM_LENGTH]):
            break
    for end in range(length, start, -_TRIM_LENGTH):
        if log_values[end - _TRIM_LENGTH] >= min(threshold, log_values[end - _TRIM_LENGTH - 1]):
            break
    for q in range(length):
        weights[q] = log_values[q] - maximum if start <= q < end else 0.0
    kept = offset_pointer(weights, start)
    for q in range(end - start):
        kept[q] = vector_math.exp(kept[q])
    return _sum_values(weights, length)


@jit_helper(forceinline=True)
def _spread_weights(
    f: Integrands, m: int, grid: _Grid, block: int, weights: Floats, factor: float
) -> None:
    """Add factor · nₘⱼ times the block `weights` to the adjoints of row j of `block`."""
    scaled = allocate_block()
    add_scaled_block(scaled, factor, weights)
    for k in range(int(f.starts[m]), int(f.starts[m + 1])):
        row = _get_row(f, grid.table_adjoints, block, int(f.columns[k]))
        add_scaled_block(row, f.counts[k], scaled)


@jit_helper
def _propagate_table(f: Integrands, grid: _Grid, da: Floats, db: Floats) -> None:
    """Add the adjoints of a and b. The derivative of softplus is 1 − exp(−softplus)."""
    for q in range(grid.block_count * BLOCK_SIZE * f.predictor_count):
        grid.table_adjoints[q] *= 1.0 - vector_math.exp(-grid.table[q])
    for block in range(grid.block_count):
        for j in range(f.predictor_count):
            row = _get_row(f, grid.table_adjoints, block, j)
            da[j] += _sum_values(row, BLOCK_SIZE)
            db[j] += dot(row, offset_pointer(grid.z, block * BLOCK_SIZE), BLOCK_SIZE)


@jit_helper
def _integrate_on_grid(
    f: Integrands, start: int, step: float, block_count: int, memory: Floats, outputs: _Outputs
) -> int:
    """Process the integrands from `start` on; return the index of the first that the grid misses.

    `memory` has room for the arrays of the grid.
    """
    size = block_count * BLOCK_SIZE
    alignment_offset = -(np.int64(memory.ctypes.data) // 8) % BLOCK_SIZE
    z = offset_pointer(_get_pointer(memory), alignment_offset)
    table = offset_pointer(z, 2 * size)
    adjoints = offset_pointer(table, size * f.predictor_count)
    grid, m = _Grid(step, block_count, z, offset_pointer(z, size), table, adjoints), start
    _tabulate(f, grid)
    for q in range(size * f.predictor_count * outputs.is_reverse):
        adjoints[q] = 0.0
    while m < f.integrand_count:
        record = offset_pointer(outputs.records, m * _RECORD_LENGTH)
        weights = offset_pointer(record, _RECORD_HEADER_LENGTH)
        if not (outputs.is_reverse and record[_GRID_BLOCK_COUNT] == block_count):
            first, count, maximum = _evaluate_window(f, m, grid)
            if not count:
                break
            is_recorded = count <= _RECORDED_BLOCK_COUNT
            window = offset_pointer(grid.weights, first * BLOCK_SIZE)
            weights = weights if is_recorded else window
            total = _exponentiate(window, count * BLOCK_SIZE, maximum, weights)
            record[_GRID_BLOCK_COUNT] = block_count * is_recorded
            record[_FIRST_BLOCK], record[_BLOCK_COUNT], record[_TOTAL] = first, count, total
            outputs.y[m] = maximum + math.log(total * step / math.sqrt(2 * math.pi))
        if outputs.is_reverse:
            first, factor = int(record[_FIRST_BLOCK]), outputs.dy[m] / record[_TOTAL]
            for block in range(first, first + int(record[_BLOCK_COUNT])):
                points = offset_pointer(z, block * BLOCK_SIZE)
                outputs.dtilts[m] += factor * dot(weights, points, BLOCK_SIZE)
                _spread_weights(f, m, grid, block, weights, -factor)
                weights = offset_pointer(weights, BLOCK_SIZE)
        m += 1
    if outputs.is_reverse:
        _propagate_table(f, grid, outputs.da, outputs.db)
    return m


@jit_helper(forceinline=True)
def _bound_mode(f: Integrands, m: int) -> float:
    """Return |tₘ| + Σⱼ nₘⱼ |bⱼ|, which bounds the magnitude of the mode of fₘ."""
    bound: float = abs(f.tilts[m])
    for k in range(int(f.starts[m]), int(f.starts[m + 1])):
        bound += f.counts[k] * abs(f.b[int(f.columns[k])])
    return bound


@jit_helper
def _integrate(f: Integrands, step: float, outputs: _Outputs) -> bool:
    """Double the length of the grid until it covers every integrand; return whether it does."""
    radius, m = _INITIAL_RADIUS, int(np.int64(0))
    while m < f.integrand_count and 2 * radius < step * BLOCK_SIZE * _MAX_BLOCK_COUNT:
        # Beyond this, a window has no end only because rounding has made log fₘ constant.
        if radius > 4 * (_bound_mode(f, m) + _INITIAL_RADIUS):
            break
        block_count = 2 * math.ceil(radius / (step * BLOCK_SIZE) - 0.5) + 1
        memory = np.empty(BLOCK_SIZE * (1 + 2 * block_count * (1 + f.predictor_count)))
        m = _integrate_on_grid(f, m, step, block_count, memory, outputs)
        radius *= 2
    return bool(m == f.integrand_count)


def _reverse_log_integrals(
    y: Floats,
    a: Floats,
    b: Floats,
    tilts: Floats,
    starts: Floats,
    columns: Floats,
    counts: Floats,
    dy: Floats,
    da: Floats,
    db: Floats,
    dtilts: Floats,
    _dstarts: Floats,
    _dcolumns: Floats,
    _dcounts: Floats,
) -> None:
    f = pack_integrands(a, b, tilts, starts, columns, counts)
    _integrate(f, y[len(tilts)], _pack_outputs(True, y, dy, da, db, dtilts))


@primitive(op.ARRAY, reverse=_reverse_log_integrals)
def log_integrals(
    result: Floats,
    a: Floats,
    b: Floats,
    tilts: Floats,
    starts: Floats,
    columns: Floats,
    counts: Floats,
) -> None:
    """Compute log Iₘ for every m, followed by the step and the records for the reverse pass.

    All the integrals are NaN if an operand is not finite.
    """
    f = pack_integrands(a, b, tilts, starts, columns, counts)
    result[len(tilts)] = step = _compute_step(f)
    if not _integrate(f, step, _pack_outputs(False, result, result, result, result, tilts)):
        for m in range(len(tilts)):
            result[m] = math.nan


def build_log_integrals(*operands: Expr) -> Expr:
    """Return log I, given the packed vectors a, b, t, `starts`, `columns` and `counts`."""
    count = int(operands[2].dag.width[operands[2].refs])
    result = log_integrals.call_packed(*operands, width=count * (1 + _RECORD_LENGTH) + 1)
    return unpack_vector(result, count)
