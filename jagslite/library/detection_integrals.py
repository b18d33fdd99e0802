"""The means Iₘ of the integrands of `detection_grid` over the square, with their gradient.

The step follows the narrowest integrand, at the current operands. It is then checked against the
rule with twice the step, and reduced until the two agree within `_MAX_ALIASING` for every
integrand. Halving the step of an exponentially convergent rule squares its error, and raises that
for a Gaussian to the fourth power (Trefethen and Weideman 2014). Each table and integrand is
evaluated only in the window outside which it is provably negligible, as fₘ ≤ exp(qₘ). The relative
error is about `TOLERANCE` at most.
"""

import functools
import math

import numpy as np
from numba import carray, types

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive
from jagslite.jit import vector_math
from jagslite.jit.compilation import compile_address, jit_helper
from jagslite.jit.pointers import FLOATS, Floats, call_address, offset_pointer
from jagslite.library import detection_grid as grids
from jagslite.library.detection_grid import CONSTANT, QUADRATIC_LENGTH, Integrands
from jagslite.library.detection_tables import (
    Grid,
    Window,
    add_moments,
    add_tables,
    add_to_adjoints,
    compute_peak_value,
    count_points,
    find_table_ranges,
    get_pointer,
    get_quadratic,
    get_row,
    propagate_tables,
    tabulate_terms,
)

TOLERANCE = 1e-5
MAX_POINT_COUNT = 2e7  # in all tables together, at 8 bytes each
# A result has log Iₘ for every m, and then these.
X_INTERVAL_COUNT, Y_INTERVAL_COUNT, POINT_COUNT, TRAILER_LENGTH = range(4)

_MAX_ALIASING = 0.02
_INITIAL_STEP = 1.0  # in standard deviations, where a Gaussian has an aliasing of 0.014 at most
_DETECTOR_PRECISION_FACTOR = 2.0  # a sum of φ narrows an integrand as this many detections would
_REFINEMENT_FACTOR = 1.3
_MIN_INTERVAL_COUNT = 18  # the two edges of an axis then do not interact
_INTEGRAND_LOG_DROP = 12.0  # a window leaves out less than e⁻¹² of an integral
# The deficit, log(envelope / integral), is about the expected number of detections. An integrand is
# negligible, and not refined, if that exceeds a margin plus a multiple of the observed number.
_DEFICIT_MARGIN, _DEFICIT_PER_DETECTION = 50.0, 5.0
_MAX_LOG_DEFICIT = 1000.0
# At implausible operands, as in a search from a poor start, a larger grid counts as the maximum.
_MAX_IMPLAUSIBLE_POINT_COUNT, _MAX_LOG_RATE = 1e4, 20.0
_MIN_LOG_WEIGHT = -60.0  # avoids subnormal numbers, which are slow


@jit_helper
def _count_intervals(f: Integrands, axis: int) -> float:
    detector_precision = precision = 0.0
    for k in range(len(f.quadratics) // QUADRATIC_LENGTH):
        value = 2.0 * abs(f.quadratics[QUADRATIC_LENGTH * k + 2 * axis])
        if k < len(f.kinds):
            detector_precision = max(detector_precision, value)
        else:
            precision = max(precision, value)
    precision += _DETECTOR_PRECISION_FACTOR * detector_precision
    return max(2.0 * math.sqrt(precision) / _INITIAL_STEP, _MIN_INTERVAL_COUNT)


@jit_helper
def _write_weights(
    f: Integrands, m: int, grid: Grid, log_drop: float
) -> tuple[Window, float, float, float]:
    """Write fₘ times the quadrature weights to the tile, in units of their largest value.

    Returns the window, the logarithm of that unit, the sum, and the aliasing: the larger relative
    change from doubling the step along one axis.
    """
    q = get_quadratic(f.quadratics, len(f.kinds) + m)
    top, bottom = grids.find_index_range(grid.x.points, q[0], q[1], log_drop)
    left, right = grids.find_index_range(grid.y.points, q[2], q[3], log_drop)
    window, width = Window(top, bottom, left, right, get_pointer(grid.tile)), right - left
    line = get_pointer(grid.lines)
    for j in range(width):
        y = grid.y.points[left + j]
        line[j] = (q[2] * y + q[3]) * y + grid.y.log_weights[left + j]
    for i in range(top, bottom):
        x, row = grid.x.points[i], get_row(window, i)
        offset = (q[0] * x + q[1]) * x + grid.x.log_weights[i]
        for j in range(width):
            row[j] = offset + line[j]
    add_tables(f, grids.count_baselines(f) + m, grid, window)

    maximum = -math.inf
    for i in range(top, bottom):
        row = get_row(window, i)
        for j in range(width):
            line[j] = row[j] if row[j] > line[j] or i == top else line[j]
    for j in range(width):
        maximum = max(maximum, line[j])
        line[j] = line[width + j] = 0.0
    values = window.values
    for p in range(count_points(window)):
        values[p] = vector_math.exp(max(values[p] - maximum, _MIN_LOG_WEIGHT))
    for i in range(top, bottom):
        row, sums = get_row(window, i), offset_pointer(line, width * (i & 1))
        for j in range(width):
            sums[j] += row[j]
    total = x_aliasing = y_aliasing = 0.0
    for j in range(width):
        total += line[j] + line[width + j]
        x_aliasing += line[j] - line[width + j]
        y_aliasing = line[j] + line[width + j] - y_aliasing
    return window, maximum + q[CONSTANT], total, max(abs(x_aliasing), abs(y_aliasing)) / total


@jit_helper(forceinline=True)
def _compute_log_envelope(q: Floats) -> float:
    """Return about the logarithm of the mean of exp(q)."""
    x_width, y_width = (math.pi / max(-4.0 * q[0], math.pi), math.pi / max(-4.0 * q[2], math.pi))
    return float(q[CONSTANT] + compute_peak_value(q) + 0.5 * math.log(x_width * y_width))


@jit_helper
def _estimate_log_deficit(f: Integrands, m: int, grid: Grid) -> float:
    """Return qₘ − log fₘ near the peak of qₘ."""
    q, row = get_quadratic(f.quadratics, len(f.kinds) + m), grids.count_baselines(f) + m
    i = int(np.searchsorted(grid.x.points[:-1], grids.find_peak(q[0], q[1])))
    j = int(np.searchsorted(grid.y.points[:-1], grids.find_peak(q[2], q[3])))
    window = Window(i, i + 1, j, j + 1, get_pointer(grid.tile))
    window.values[0] = 0.0
    add_tables(f, row, grid, window)
    return float(max(-window.values[0], 0.0))


@jit_helper
def _compute_max_deficit(f: Integrands, q: Floats) -> float:
    """Each detection adds the curvature of its detector to `q`, which bounds their number."""
    curvature = math.inf
    for k in range(len(f.kinds)):
        curvature = min(curvature, abs(f.quadratics[QUADRATIC_LENGTH * k]))
    detection_count = abs(q[0]) / max(curvature, 1e-300)
    return float(min(_DEFICIT_MARGIN + _DEFICIT_PER_DETECTION * detection_count, _MAX_LOG_DEFICIT))


@jit_helper
def _integrate_on_grid(
    f: Integrands, result: Floats, dresult: Floats, dquadratics: Floats, is_reverse: bool
) -> bool:
    """Use the grid that the trailer of `result` gives, and return whether it is fine enough.

    The forward pass writes `result`, and the reverse pass adds to `dquadratics`.
    """
    count = grids.count_integrands(f)
    x = grids.build_axis(int(result[count + X_INTERVAL_COUNT]), 0.0)
    y = grids.build_axis(int(result[count + Y_INTERVAL_COUNT]), 0.0)
    ranges = find_table_ranges(f, x, y)
    size, tile_size = ranges[-1, 4], len(x.points) * len(y.points)
    result[count + POINT_COUNT] = size + tile_size
    if size + tile_size >= MAX_POINT_COUNT:
        return False
    memory = np.empty(size), np.zeros(size * is_reverse), np.empty(tile_size)
    grid = Grid(x, y, ranges, memory[0], memory[1], memory[2], np.empty(2 * len(y.points)))
    tabulate_terms(f, grid)
    for m in range(count):
        q = get_quadratic(f.quadratics, len(f.kinds) + m)
        log_envelope = _compute_log_envelope(q)
        deficit = log_envelope - result[m] if is_reverse else _estimate_log_deficit(f, m, grid)
        while True:
            log_drop = _INTEGRAND_LOG_DROP + max(deficit, 0.0) + 1.0
            window, log_unit, total, aliasing = _write_weights(f, m, grid, log_drop)
            deficit = log_envelope - log_unit - math.log(total)
            if not _INTEGRAND_LOG_DROP + deficit > log_drop:
                break
        if is_reverse:
            dq = offset_pointer(dquadratics, QUADRATIC_LENGTH * (len(f.kinds) + m))
            add_moments(window, grid, dresult[m] / total, dq)
            add_to_adjoints(f, grids.count_baselines(f) + m, grid, dresult[m] / total, window)
        elif aliasing > _MAX_ALIASING and deficit < _compute_max_deficit(f, q):
            return False
        else:
            result[m] = log_unit + math.log(total)
    if is_reverse:
        propagate_tables(f, grid, dquadratics)
    # The windows are raw pointers, so the arrays must stay alive up to here.
    return bool(len(grid.tables) == size)


@jit_helper
def _is_implausible(f: Integrands) -> bool:
    """Return whether a rate is enormous, or the scale is far too small for some recaptures."""
    for k in range(len(f.quadratics) // QUADRATIC_LENGTH):
        q = get_quadratic(f.quadratics, k)
        peak = q[CONSTANT] + compute_peak_value(q)
        if peak > _MAX_LOG_RATE if k < len(f.kinds) else peak < -_MAX_LOG_DEFICIT:
            return True
    return False


@jit_helper
def _compute_penalty(f: Integrands) -> float:
    """Return the distance below its envelope at which an integral is put if its grid is too large.

    The density there is negligible but finite, so that a chain which starts there can leave.
    """
    penalty = _MAX_LOG_DEFICIT
    for k in range(len(f.kinds)):
        q = get_quadratic(f.quadratics, k)
        penalty += math.exp(q[CONSTANT] + compute_peak_value(q))
    return penalty


def _run_pass(
    quadratics: Floats,
    kinds: Floats,
    starts: Floats,
    columns: Floats,
    counts: Floats,
    result: Floats,
    dresult: Floats,
    dquadratics: Floats,
    quadratic_length: int,
    detector_count: int,
    start_count: int,
    is_reverse: int,
) -> int:
    """Run either pass, given raw pointers. Both call this by its address, to compile it once."""
    entry_count = int(starts[start_count - 1])
    f = Integrands(
        carray(quadratics, quadratic_length),
        carray(kinds, detector_count),
        carray(starts, start_count),
        carray(columns, entry_count),
        carray(counts, entry_count),
    )
    count, is_valid = grids.count_integrands(f), True
    for k in range(quadratic_length):
        is_zero_rate = k % QUADRATIC_LENGTH == CONSTANT and quadratics[k] == -math.inf
        is_valid &= abs(quadratics[k]) < math.inf or is_zero_rate
    trailer = offset_pointer(result, count)
    if not is_reverse:
        for axis in range(2):
            trailer[X_INTERVAL_COUNT + axis] = np.ceil(_count_intervals(f, axis))
        trailer[POINT_COUNT] = trailer[X_INTERVAL_COUNT] * trailer[Y_INTERVAL_COUNT] * is_valid
        if trailer[POINT_COUNT] > _MAX_IMPLAUSIBLE_POINT_COUNT and _is_implausible(f):
            trailer[POINT_COUNT] = MAX_POINT_COUNT
    while is_valid and trailer[POINT_COUNT] < MAX_POINT_COUNT:
        if _integrate_on_grid(f, result, dresult, dquadratics, is_reverse != 0):
            return 0
        for axis in range(X_INTERVAL_COUNT, Y_INTERVAL_COUNT + 1):
            trailer[axis] = np.ceil(_REFINEMENT_FACTOR * trailer[axis])
    penalty = _compute_penalty(f) if is_valid else math.nan
    for m in range(count):
        q = get_quadratic(f.quadratics, detector_count + m)
        if not is_reverse:
            result[m] = _compute_log_envelope(q) - penalty
            continue
        dq = offset_pointer(dquadratics, QUADRATIC_LENGTH * (detector_count + m))
        for k in range(0, CONSTANT, 2):
            peak = grids.find_peak(q[k], q[k + 1])
            dq[k] += dresult[m] * peak * peak
            dq[k + 1] += dresult[m] * peak
        dq[CONSTANT] += dresult[m]
    return 0


@functools.cache
def _compile_pass() -> int:
    return compile_address(_run_pass, "detection_integrals", [FLOATS] * 8 + [types.int64] * 4)


@jit_helper(forceinline=True)
def _call_pass(
    address: Floats, f: Integrands, outputs: tuple[Floats, Floats, Floats], is_reverse: int
) -> None:
    inputs = get_pointer(f.quadratics), get_pointer(f.kinds), get_pointer(f.starts)
    entries = get_pointer(f.columns), get_pointer(f.counts)
    results = get_pointer(outputs[0]), get_pointer(outputs[1]), get_pointer(outputs[2])
    sizes = len(f.quadratics), len(f.kinds), len(f.starts), is_reverse
    call_address(int(address[0]), inputs + entries + results + sizes)


def _reverse_log_means(
    result: Floats,
    quadratics: Floats,
    kinds: Floats,
    starts: Floats,
    columns: Floats,
    counts: Floats,
    address: Floats,
    dresult: Floats,
    dquadratics: Floats,
    _dkinds: Floats,
    _dstarts: Floats,
    _dcolumns: Floats,
    _dcounts: Floats,
    _daddress: Floats,
) -> None:
    f = Integrands(quadratics, kinds, starts, columns, counts)
    _call_pass(address, f, (result, dresult, dquadratics), 1)


@primitive(op.ARRAY, reverse=_reverse_log_means, extra_cost=1_000_000)
def _log_means(
    result: Floats,
    quadratics: Floats,
    kinds: Floats,
    starts: Floats,
    columns: Floats,
    counts: Floats,
    address: Floats,
) -> None:
    f = Integrands(quadratics, kinds, starts, columns, counts)
    _call_pass(address, f, (result, result, result), 0)


@primitive(partials=lambda y, x: [0.0])
def record_point_count(point_count: float) -> float:
    """Return 0. As a term of a density, this lets `limits` check `point_count`."""
    return 0.0


def build_log_means(*operands: Expr) -> Expr:
    """Return log Iₘ for every m and the trailer, packed, given the packed fields of `Integrands`.

    Every log Iₘ is NaN if an operand is invalid. See also `_compute_penalty`.
    """
    quadratic_length, detector_count = (int(x.dag.width[x.refs]) for x in operands[:2])
    count = quadratic_length // QUADRATIC_LENGTH - detector_count
    return _log_means.call_packed(*operands, float(_compile_pass()), width=count + TRAILER_LENGTH)
