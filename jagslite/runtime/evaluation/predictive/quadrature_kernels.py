"""The compiled loops of adaptive quadrature. In every array, the integral is the last axis."""

import math
from typing import NamedTuple

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, offset_pointer

_MAX_SCALE_CHANGE = 8.0  # in one Newton step


class Routines(NamedTuple):
    prologue: Ints
    body: Ints
    inputs: Floats  # (dimension, integral)
    outputs: Floats


class DrawRows(NamedTuple):
    state: Floats
    state_indices: Ints
    variable_count: int
    values: Floats  # (row, variable)
    row_count: int


class Grid(NamedTuple):
    """The points m + L t, for each row and integral."""

    centers: Floats  # m: (row, dimension, integral)
    factors: Floats  # L: (row, dimension, dimension, integral), upper triangular
    points: Floats  # t: (point, dimension)
    point_count: int
    dimension: int
    integral_count: int


@native_function
def evaluate_grid(
    program: Routines, draws: DrawRows, grid: Grid, output_count: int, results: Floats
) -> int:
    """Write the outputs to `results`, as (row, point, output), with -inf for NaN or +inf."""
    d, n = grid.dimension, grid.integral_count
    for row in range(draws.row_count):
        for k in range(draws.variable_count):
            draws.state[draws.state_indices[k]] = draws.values[row * draws.variable_count + k]
        run_routine(program.prologue)
        for point in range(grid.point_count):
            for j in range(d):
                u = offset_pointer(program.inputs, j * n)
                center = offset_pointer(grid.centers, (row * d + j) * n)
                for i in range(n):
                    u[i] = center[i]
                for k in range(j, d):
                    factor = offset_pointer(grid.factors, ((row * d + j) * d + k) * n)
                    t = grid.points[point * d + k]
                    for i in range(n):
                        u[i] += factor[i] * t
            run_routine(program.body)
            result = offset_pointer(results, (row * grid.point_count + point) * output_count)
            for i in range(output_count):
                result[i] = program.outputs[i] if program.outputs[i] < math.inf else -math.inf
    return 0


@native_function
def apply_newton_step(
    grid: Grid,
    values: Floats,
    rows: Ints,
    row_count: int,
    best: Floats,
    pending: Ints,
    work: Floats,
) -> int:
    """Update `grid` from the `values` on its stencil, and count the unconverged in `pending`.

    `best[rows[r]]` is (dimension + 1, integral): the last accepted centre, and then its value. A
    centre with a clearly lower value moves halfway back. If the stencil crosses the edge of the
    integrand's support, it is only rescaled, until the integrand falls moderately across it.
    """
    d, n = grid.dimension, grid.integral_count
    for row in range(row_count):
        for i in range(n):
            f = offset_pointer(values, row * grid.point_count * n + i)
            center = offset_pointer(grid.centers, row * d * n + i)
            factor = offset_pointer(grid.factors, row * d * d * n + i)
            accepted = offset_pointer(best, rows[row] * (d + 1) * n + i)
            if f[0] < accepted[d * n] - 1.0:
                for j in range(d):
                    center[j * n] = 0.5 * (center[j * n] + accepted[j * n])
                pending[row] += 1
                continue
            for j in range(d):
                accepted[j * n] = center[j * n]
            accepted[d * n], lowest, valid_count = f[0], math.inf, 0
            for point in range(1, grid.point_count):
                if f[point * n] > -math.inf:
                    lowest, valid_count = min(lowest, f[point * n]), valid_count + 1
            if f[0] > -math.inf and valid_count == grid.point_count - 1:
                pending[row] += _update_location(f, center, factor, d, n, work)
            elif f[0] > -math.inf and not 0.25 < f[0] - lowest < 4.0:
                is_too_wide = valid_count == 0 or f[0] - lowest >= 4.0
                for j in range(d * d):
                    factor[j * n] *= 0.25 if is_too_wide else 2.0
                pending[row] += 1
    return 0


@jit_helper(forceinline=True)
def _update_location(
    f: Floats, center: Floats, factor: Floats, d: int, n: int, work: Floats
) -> int:
    """Take a Newton step in the coordinates t, and return 1 unless it was small.

    With the gradient g and the negative Hessian C C' from differences, L becomes L C'⁻¹ and m
    becomes m + L C⁻¹ g. The diagonal of C is clamped, which also handles a convex integrand.
    """
    step, is_pending, pair = offset_pointer(work, d * d), False, 1 + 2 * d
    for j in range(d):
        curvature = 2.0 * f[0] - f[(2 * j + 1) * n] - f[(2 * j + 2) * n]
        pivot, gradient = curvature, 0.5 * (f[(2 * j + 1) * n] - f[(2 * j + 2) * n])
        for k in range(j):
            other = 2.0 * f[0] - f[(2 * k + 1) * n] - f[(2 * k + 2) * n]
            entry = 0.5 * (2.0 * f[0] - f[pair * n] - f[(pair + 1) * n] - curvature - other)
            pair += 2
            for m in range(k):
                entry -= work[j * d + m] * work[k * d + m]
            work[j * d + k] = entry = entry / work[k * d + k]
            pivot -= entry * entry
            gradient -= entry * step[k]
        if curvature > _MAX_SCALE_CHANGE**2:  # differences on so wide a stencil are unreliable
            for k in range(j):
                work[j * d + k] = 0.0
            work[j * d + j], step[j], is_pending = _MAX_SCALE_CHANGE, 0.0, True
            continue
        root = math.sqrt(pivot) if pivot > 0.0 else 0.5
        work[j * d + j] = root = max(root, 1.0 / _MAX_SCALE_CHANGE)
        step[j] = gradient / root
        is_pending |= not (0.6 < root < 1.6 and abs(step[j]) < 1.0)
    for j in range(d):
        for k in range(j, d):
            entry = factor[(j * d + k) * n]
            for m in range(j, k):
                entry -= factor[(j * d + m) * n] * work[k * d + m]
            factor[(j * d + k) * n] = entry = entry / work[k * d + k]
            center[j * n] += entry * step[k]
    return 1 if is_pending else 0
