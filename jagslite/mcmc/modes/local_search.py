"""BFGS from many starts, and the width of each optimum, in compiled code.

See Nocedal and Wright (2006), Numerical Optimization, algorithm 6.1. Each group has an inverse
Hessian H and a backtracking line search of its own, and one evaluation serves all the groups.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, Mask, offset_pointer
from jagslite.mcmc.density_function import DensityFunction, copy_values
from jagslite.mcmc.modes.target import MAX_LOG_COORDINATE, BoundTarget
from jagslite.numerics.vector_operations import dot

_BASE_ROUND_COUNT, _ROUNDS_PER_COORDINATE = 120, 20
_INITIAL_STEP, _MAX_STEP = 0.03, 0.5  # relative to 1 + |u|
_BACKTRACK_DIVISOR, _MAX_BACKTRACKS = 4.0, 14
_TOLERANCE, _MIN_RESTART_GAIN = 1e-6, 0.01  # in log density
_FINITE_DIFFERENCE_STEP = 1e-8
_MAX_WIDTH_ROUNDS = 14
# Relative to 1 + |u|. A narrower optimum, such as the neck of a funnel, is discarded: its width may
# be far smaller than rounding can resolve, and its mass would then be overestimated.
_MIN_WIDTH = 1e-12
_RUNNING, _CONVERGED, _REPEATED = range(3)  # the last has reached the highest earlier optimum


class Optima(NamedTuple):
    positions: Floats  # (start, group, coordinate)
    widths: Floats  # the same; conditional standard deviations, if the density is normal
    log_densities: Floats  # (start, group)


class _Problem(NamedTuple):
    density: DensityFunction
    group_count: int
    size: int  # of a group
    has_gradient: bool
    is_logarithmic: Mask


class _Workspace(NamedTuple):
    inverse_hessians: Floats  # (group, coordinate, coordinate)
    gradient: Floats  # (group, coordinate), like the next three
    trial_gradient: Floats
    step: Floats
    product: Floats
    trial_values: Floats  # (group), like the rest
    restart_values: Floats
    backtrack_counts: Ints
    status: Ints
    best_indices: Ints  # the start with the highest optimum


def find_optima(bound: BoundTarget, starts: Floats) -> tuple[Optima, int]:
    """Return the optimum that each of `starts` leads to, and the number of evaluations."""
    target, (count, group_count, size) = bound.target, starts.shape
    optima = Optima(starts.copy(), np.ones(starts.shape), np.empty((count, group_count)))
    workspace = _Workspace(
        np.empty(group_count * size * size),
        *np.zeros((6, group_count * size)),
        *np.zeros((3, group_count), np.int64),
    )
    problem = _Problem(bound.density, group_count, size, target.has_gradient, target.is_logarithmic)
    return optima, _optimize_starts(problem, count, optima, workspace)


@native_function
def _optimize_starts(problem: _Problem, count: int, optima: Optima, work: _Workspace) -> int:
    density, group_count, size = problem.density, problem.group_count, problem.size
    evaluation_count = 0
    for start in range(count):
        position = offset_pointer(optima.positions, start * density.size)
        values = offset_pointer(optima.log_densities, start * group_count)
        copy_values(position, density.inputs, density.size)
        for g in range(group_count):
            values[g], work.status[g], work.restart_values[g] = -math.inf, _RUNNING, -math.inf
        for _ in range(_BASE_ROUND_COUNT + _ROUNDS_PER_COORDINATE * size):
            evaluation_count += _evaluate_trial(problem, values, work)
            is_running = False
            for g in range(group_count):
                if work.status[g] == _RUNNING:
                    work.status[g] = _advance_group(problem, g, position, values, work)
                    if start and _repeat_best_optimum(problem, start, g, optima, work):
                        work.status[g] = _REPEATED
                    is_running |= work.status[g] == _RUNNING
            if not is_running:
                break
        widths = offset_pointer(optima.widths, start * density.size)
        evaluation_count += _measure_widths(problem, position, values, widths, work)
        for g in range(group_count):
            if values[g] > optima.log_densities[work.best_indices[g] * group_count + g]:
                work.best_indices[g] = start
    return evaluation_count


@jit_helper
def _evaluate_trial(problem: _Problem, values: Floats, work: _Workspace) -> int:
    """Evaluate the inputs, and differentiate if any group improves on `values`. Return the cost."""
    density, group_count, size = problem.density, problem.group_count, problem.size
    if problem.has_gradient:
        run_routine(density.differentiate)
        work.trial_values[0] = density.outputs[0]
        copy_values(density.gradient, work.trial_gradient, size)
        return 3
    run_routine(density.body)
    is_improved = False
    for g in range(group_count):
        work.trial_values[g] = density.outputs[g]
        is_improved |= work.status[g] == _RUNNING and density.outputs[g] > values[g]
    if not is_improved:
        return 1
    for i in range(size):
        for k in range(i, density.size, size):
            work.product[k] = density.inputs[k]
            density.inputs[k] += _FINITE_DIFFERENCE_STEP * (1 + abs(density.inputs[k]))
        run_routine(density.body)
        for g in range(group_count):
            k = g * size + i
            change = density.outputs[g] - work.trial_values[g]
            derivative = change / (density.inputs[k] - work.product[k])
            work.trial_gradient[k] = derivative if abs(derivative) < math.inf else 0.0
            density.inputs[k] = work.product[k]
    return 1 + size


@jit_helper
def _advance_group(
    problem: _Problem, g: int, positions: Floats, values: Floats, work: _Workspace
) -> int:
    """Accept or shorten the trial step of group `g`, set its next trial, and return its status."""
    size, offset = problem.size, g * problem.size
    position, step = offset_pointer(positions, offset), offset_pointer(work.step, offset)
    trial = offset_pointer(problem.density.inputs, offset)
    gradient = offset_pointer(work.gradient, offset)
    trial_gradient = offset_pointer(work.trial_gradient, offset)
    inverse_hessian = offset_pointer(work.inverse_hessians, offset * size)
    is_first = values[g] == -math.inf
    is_finite = dot(trial_gradient, trial_gradient, size) < math.inf
    if is_finite and values[g] < work.trial_values[g] < math.inf:
        if not is_first:
            for i in range(size):
                step[i], gradient[i] = trial[i] - position[i], gradient[i] - trial_gradient[i]
            _update_inverse_hessian(inverse_hessian, step, gradient, work.product, size)
        values[g], work.backtrack_counts[g] = work.trial_values[g], 0
        copy_values(trial, position, size)
        copy_values(trial_gradient, gradient, size)
        for i in range(size):
            step[i] = dot(offset_pointer(inverse_hessian, i * size), gradient, size)
    elif is_first:
        return _CONVERGED
    else:
        work.backtrack_counts[g] += 1
        for i in range(size):
            step[i] /= _BACKTRACK_DIVISOR
    is_stalled = work.backtrack_counts[g] > _MAX_BACKTRACKS
    if is_first or is_stalled or not dot(step, gradient, size) > _TOLERANCE:
        # H remembers the high curvature of a distant start, so convergence is confirmed anew.
        if not values[g] - work.restart_values[g] > _MIN_RESTART_GAIN:
            return _CONVERGED
        work.restart_values[g], work.backtrack_counts[g] = values[g], 0
        for i in range(size):
            for j in range(size):
                inverse_hessian[i * size + j] = 0.0
            scale = 1 + abs(position[i])
            diagonal = min(_INITIAL_STEP * scale / abs(gradient[i]), scale * scale)
            inverse_hessian[i * size + i], step[i] = diagonal, diagonal * gradient[i]
    excess = 1.0
    for i in range(size):
        excess = max(excess, abs(step[i]) / (_MAX_STEP * (1 + abs(position[i]))))
    for i in range(size):
        step[i] /= excess
        trial[i] = position[i] + step[i]
        if problem.is_logarithmic[offset + i]:
            trial[i] = min(max(trial[i], -MAX_LOG_COORDINATE), MAX_LOG_COORDINATE)
    return _RUNNING


@jit_helper
def _update_inverse_hessian(h: Floats, s: Floats, y: Floats, hy: Floats, size: int) -> None:
    """H ← (I − syᵀ/sᵀy)·H·(I − ysᵀ/sᵀy) + ssᵀ/sᵀy. Without positive curvature, H grows."""
    curvature = dot(s, y, size)
    if not curvature > 0:
        for k in range(size * size):
            h[k] *= 2.0
        return
    for i in range(size):
        hy[i] = dot(offset_pointer(h, i * size), y, size) / curvature
    factor = (1 + dot(y, hy, size)) / curvature
    for i in range(size):
        for j in range(size):
            h[i * size + j] += (factor * s[i] - hy[i]) * s[j] - s[i] * hy[j]


@jit_helper
def _repeat_best_optimum(
    problem: _Problem, start: int, g: int, optima: Optima, work: _Workspace
) -> bool:
    """If group `g` is within a width of its highest optimum, copy that one and return True."""
    size = problem.size
    row, best = start * problem.group_count + g, work.best_indices[g] * problem.group_count + g
    if not -size < optima.log_densities[row] - optima.log_densities[best] < _MIN_RESTART_GAIN:
        return False
    for i in range(size):
        distance = abs(optima.positions[row * size + i] - optima.positions[best * size + i])
        if distance > optima.widths[best * size + i]:
            return False
    optima.log_densities[row] = optima.log_densities[best]
    for i in range(size):
        optima.positions[row * size + i] = optima.positions[best * size + i]
        optima.widths[row * size + i] = optima.widths[best * size + i]
    return True


@jit_helper
def _measure_widths(
    problem: _Problem, position: Floats, values: Floats, widths: Floats, work: _Workspace
) -> int:
    """Find the distance along each coordinate at which the log density has fallen by ½.

    It uses the side that falls less, since an optimum may lie on a boundary. Returns the cost.
    """
    density, group_count, size = problem.density, problem.group_count, problem.size
    evaluation_count, is_pending = 0, work.backtrack_counts
    copy_values(position, density.inputs, density.size)
    for i in range(size):
        pending_count = 0
        for g in range(group_count):
            is_pending[g] = work.status[g] != _REPEATED and values[g] > -math.inf
            if is_pending[g]:
                widths[g * size + i] = 0.003
                pending_count += 1
        for _ in range(_MAX_WIDTH_ROUNDS):
            if not pending_count:
                break
            for sign in (1.0, -1.0):
                copy_values(density.outputs, work.trial_values, group_count)
                for k in range(i, density.size, size):
                    density.inputs[k] = position[k] + sign * widths[k]
                run_routine(density.body)
            evaluation_count += 2
            for g in range(group_count):
                if is_pending[g]:
                    drop = values[g] - np.fmax(work.trial_values[g], density.outputs[g])
                    ratio = math.sqrt(0.5 / max(drop, 1e-9)) if drop < math.inf else 0.0
                    widths[g * size + i] *= min(max(ratio, 0.2), 8.0)
                    if 0.6 < ratio < 2.0:
                        is_pending[g] = 0
                        pending_count -= 1
        for k in range(i, density.size, size):
            density.inputs[k] = position[k]
    for k in range(density.size):
        if widths[k] < _MIN_WIDTH * (1 + abs(position[k])):
            values[k // size] = -math.inf
    return evaluation_count
