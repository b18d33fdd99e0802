"""The tables of `detection_grid.Integrands` on a grid, and the adjoints of those tables.

Each table is stored only in the rectangular window outside which it is negligible.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, offset_pointer
from jagslite.library import detection_grid as grids
from jagslite.library.detection_grid import CONSTANT, QUADRATIC_LENGTH, Axis, Integrands
from jagslite.numerics.vector_operations import simd_helper

_TABLE_LOG_DROP = 14.0  # a term that a window leaves out is below e⁻¹⁴


class Window(NamedTuple):
    """Values on the grid's rows from `top` up to `bottom`, and columns from `left` to `right`."""

    top: int
    bottom: int
    left: int
    right: int
    values: Floats


class Grid(NamedTuple):
    x: Axis
    y: Axis
    ranges: Ints  # (table, the four limits of its window and its offset in `tables`)
    tables: Floats
    adjoints: Floats  # of `tables`; empty in the forward pass
    tile: Floats  # scratch space for one window
    lines: Floats  # scratch space for two rows


@jit_helper(forceinline=True)
def get_pointer(array: Floats) -> Floats:
    pointer: Floats = cast_to_floats(array.ctypes.data)
    return pointer


@jit_helper(forceinline=True)
def _get_table(ranges: Ints, memory: Floats, k: int) -> Window:
    values = offset_pointer(get_pointer(memory), ranges[k, 4])
    return Window(ranges[k, 0], ranges[k, 1], ranges[k, 2], ranges[k, 3], values)


@jit_helper(forceinline=True)
def get_row(window: Window, i: int) -> Floats:
    row: Floats = offset_pointer(window.values, (i - window.top) * (window.right - window.left))
    return row


@jit_helper(forceinline=True)
def count_points(window: Window) -> int:
    return (window.bottom - window.top) * (window.right - window.left)


@simd_helper
def _add_window(target: Window, factor: float, source: Window) -> None:
    """Add `factor` times `source` to `target`, where they overlap."""
    left = max(target.left, source.left)
    width = min(target.right, source.right) - left
    for i in range(max(target.top, source.top), min(target.bottom, source.bottom)):
        y = offset_pointer(get_row(target, i), left - target.left)
        x = offset_pointer(get_row(source, i), left - source.left)
        for j in range(width):
            y[j] += factor * x[j]


@jit_helper(forceinline=True)
def compute_peak_value(q: Floats) -> float:
    """Return the maximum of q − c."""
    x, y = grids.find_peak(q[0], q[1]), grids.find_peak(q[2], q[3])
    return float((q[0] * x + q[1]) * x + (q[2] * y + q[3]) * y)


@jit_helper(forceinline=True)
def get_quadratic(quadratics: Floats, k: int) -> Floats:
    coefficients: Floats = offset_pointer(get_pointer(quadratics), QUADRATIC_LENGTH * k)
    return coefficients


@jit_helper
def find_table_ranges(f: Integrands, x: Axis, y: Axis) -> Ints:
    """Return `Grid.ranges`, with a last row whose offset is the total number of points."""
    ranges = np.zeros((len(f.kinds) + grids.count_baselines(f) + 1, 5), np.int64)
    max_count = 1.0
    for count in f.counts:
        max_count = max(max_count, abs(count))
    for k in range(len(ranges) - 1):
        top, bottom, left, right = 0, len(x.points), 0, len(y.points)
        if k < len(f.kinds):
            q = get_quadratic(f.quadratics, k)
            log_drop = q[CONSTANT] + compute_peak_value(q) + math.log(max_count) + _TABLE_LOG_DROP
            top, bottom = grids.find_index_range(x.points, q[0], q[1], log_drop)
            left, right = grids.find_index_range(y.points, q[2], q[3], log_drop)
        ranges[k, 0], ranges[k, 1], ranges[k, 2], ranges[k, 3] = top, bottom, left, right
        ranges[k + 1, 4] = ranges[k, 4] + (bottom - top) * (right - left)
    return ranges


@jit_helper
def _write_detector(q: Floats, grid: Grid, window: Window) -> None:
    """Write v = exp(q) to `window`, as the product of a function of x and one of y."""
    line, width = get_pointer(grid.lines), window.right - window.left
    y_peak = grids.find_peak(q[2], q[3])
    y_maximum = (q[2] * y_peak + q[3]) * y_peak
    points = offset_pointer(get_pointer(grid.y.points), window.left)
    for j in range(width):
        line[j] = vector_math.exp((q[2] * points[j] + q[3]) * points[j] - y_maximum)
    for i in range(window.top, window.bottom):
        x, row = grid.x.points[i], get_row(window, i)
        factor = vector_math.exp((q[0] * x + q[1]) * x + q[CONSTANT] + y_maximum)
        for j in range(width):
            row[j] = factor * line[j]


@jit_helper
def add_tables(f: Integrands, row: int, grid: Grid, window: Window) -> None:
    for entry in range(int(f.starts[row]), int(f.starts[row + 1])):
        table = _get_table(grid.ranges, grid.tables, int(f.columns[entry]))
        _add_window(window, f.counts[entry], table)


@jit_helper
def tabulate_terms(f: Integrands, grid: Grid) -> None:
    for k in range(len(grid.ranges) - 1):
        table = _get_table(grid.ranges, grid.tables, k)
        values, size = table.values, count_points(table)
        if k >= len(f.kinds):
            for p in range(size):
                values[p] = 0.0
            add_tables(f, k - len(f.kinds), grid, table)
            continue
        _write_detector(get_quadratic(f.quadratics, k), grid, table)
        if f.kinds[k] == grids.POISSON:
            for p in range(size):
                values[p] = -values[p]
        elif f.kinds[k] == grids.BINOMIAL:
            for p in range(size):
                values[p] = grids.compute_binomial_term(values[p])
        else:
            for p in range(size):
                values[p] = grids.compute_hazard_term(values[p])


@simd_helper
def add_moments(window: Window, grid: Grid, factor: float, dq: Floats) -> None:
    """Add `factor` times the sums of the window's values times x², x, y², y and 1 to `dq`."""
    line, width = get_pointer(grid.lines), window.right - window.left
    for j in range(width):
        line[j] = 0.0
    for i in range(window.top, window.bottom):
        x, row, total = grid.x.points[i], get_row(window, i), 0.0
        for j in range(width):
            total += row[j]
            line[j] += row[j]
        dq[0] += factor * total * x * x
        dq[1] += factor * total * x
    for j in range(width):
        y = grid.y.points[window.left + j]
        dq[2] += factor * line[j] * y * y
        dq[3] += factor * line[j] * y
        dq[CONSTANT] += factor * line[j]


@jit_helper
def add_to_adjoints(f: Integrands, row: int, grid: Grid, factor: float, window: Window) -> None:
    for entry in range(int(f.starts[row]), int(f.starts[row + 1])):
        adjoints = _get_table(grid.ranges, grid.adjoints, int(f.columns[entry]))
        _add_window(adjoints, factor * f.counts[entry], window)


@jit_helper
def propagate_tables(f: Integrands, grid: Grid, dquadratics: Floats) -> None:
    for row in range(grids.count_baselines(f)):
        baseline = _get_table(grid.ranges, grid.adjoints, len(f.kinds) + row)
        add_to_adjoints(f, row, grid, 1.0, baseline)
    for k in range(len(f.kinds)):
        window = _get_table(grid.ranges, grid.tables, k)
        values, adjoints = window.values, _get_table(grid.ranges, grid.adjoints, k).values
        _write_detector(get_quadratic(f.quadratics, k), grid, window)
        if f.kinds[k] == grids.POISSON:
            for p in range(count_points(window)):
                values[p] *= -adjoints[p]
        elif f.kinds[k] == grids.BINOMIAL:
            for p in range(count_points(window)):
                derivative = values[p] / (values[p] - 1.0)
                values[p] = adjoints[p] * (derivative if values[p] < 1.0 else 0.0)
        else:
            for p in range(count_points(window)):
                values[p] = adjoints[p] * grids.differentiate_hazard_term(values[p])
        add_moments(window, grid, 1.0, offset_pointer(dquadratics, QUADRATIC_LENGTH * k))
