"""Finding the mode of a log density, by L-BFGS or Newton's method with a backtracking line search.

See Nocedal and Wright (2006), Numerical Optimization, algorithms 7.4 and 7.5 and section 3.3.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.numerics.vector_operations import add_scaled, dot

ValueAndGradient = Callable[[Floats], tuple[float, Floats]]
_Evaluation = TypeVar("_Evaluation")

_MAX_BACKTRACKS, _BACKTRACK_DIVISOR = 20, 4
_MAX_LBFGS_RUNS, _MAX_LBFGS_ITERATIONS = 5, 60
_LBFGS_HISTORY_LENGTH = 6
_MIN_GAIN = 0.3  # in log density, over the iterations in the history
_MIN_RESTART_GAIN_PER_DIMENSION = 50
_MAX_BLOCK_RUNS, _BLOCK_RUN_LENGTH, _MIN_BLOCK_GAIN_PER_DIMENSION = 15, 20, 0.05
_MIN_PRECONDITIONED_CURVATURE = 1e-2
_MAX_DENSE_VOLUME_SIZE, _AXIS_STEP, _MIN_AXIS_CURVATURE = 64, 1e-4, 1e-3
_MAX_GRADIENT = 1e100
_HESSIAN_STEP, _MAX_HESSIAN_PROBES, _MIN_CURVATURE = 1e-6, 31, 1e-8
_MAX_NEWTON_ITERATIONS = 30
_NEWTON_TOLERANCE = 1e-3  # of the squared Newton decrement, about twice the remaining gain


def compute_gradient_scales(gradient: Floats, max_gradient: float = _MAX_GRADIENT) -> Floats:
    """Return |gradient|^(−1/2), at most 1: a guess at standard deviations from a single point."""
    return np.asarray(np.clip(np.nan_to_num(np.abs(gradient), nan=1), 1, max_gradient) ** -0.5)


def maximize_lbfgs(value_and_gradient: ValueAndGradient, position: Floats) -> Floats:
    """Return a position of higher log density, found by L-BFGS from `position`.

    This stops early, near the typical set rather than at the mode, where a hierarchical density
    may be unbounded. A run that gains much is repeated with a new diagonal preconditioner.
    """
    value, gradient = value_and_gradient(position)
    for _ in range(_MAX_LBFGS_RUNS):
        initial_value, preconditioner = value, compute_gradient_scales(gradient) ** 2
        position, value, gradient = _run_lbfgs(
            value_and_gradient, position, value, gradient, preconditioner, _MAX_LBFGS_ITERATIONS
        )
        if not value - initial_value > _MIN_RESTART_GAIN_PER_DIMENSION * len(position):
            break
    return position


def maximize_blocks(
    value_and_gradient: ValueAndGradient, position: Floats, blocks: Sequence[Ints]
) -> tuple[Floats, float]:
    """Maximise over the coordinates in `blocks`. Return the mode and its approximate log mass.

    The Hessian should be nearly diagonal within each block. Its diagonal then takes one gradient
    for each block, and preconditions short runs of L-BFGS however much the scales differ.
    """
    value, gradient = value_and_gradient(position)
    indices, preconditioner = np.concatenate(blocks), np.zeros(len(position))
    for _ in range(_MAX_BLOCK_RUNS):
        curvatures = _estimate_curvatures(value_and_gradient, position, gradient, blocks)[indices]
        preconditioner[indices] = 1 / np.fmax(curvatures, _MIN_PRECONDITIONED_CURVATURE)
        initial_value = value
        position, value, gradient = _run_lbfgs(
            value_and_gradient, position, value, gradient, preconditioner, _BLOCK_RUN_LENGTH
        )
        if not value - initial_value > _MIN_BLOCK_GAIN_PER_DIMENSION * len(indices):
            break
    scales = np.sqrt(preconditioner[indices])
    log_volume = float(np.log(scales).sum())
    if len(indices) <= _MAX_DENSE_VOLUME_SIZE:  # the masses of two modes may then be close
        axes = scales[:, None] * (indices[:, None] == np.arange(len(position)))
        log_volume += _estimate_log_volume_along(value_and_gradient, position, gradient, axes)
    return position, value + log_volume


def _estimate_log_volume_along(
    value_and_gradient: ValueAndGradient, position: Floats, gradient: Floats, axes: Floats
) -> float:
    """Return −½·log|det AHAᵀ|, where H is the Hessian and the rows of A are `axes`."""
    shifted = np.array([value_and_gradient(position + _AXIS_STEP * axis)[1] for axis in axes])
    precision = np.nan_to_num((gradient - shifted) @ axes.T / _AXIS_STEP, posinf=0, neginf=0)
    eigenvalues = np.abs(np.linalg.eigvalsh((precision + precision.T) / 2))
    return -0.5 * float(np.log(np.maximum(eigenvalues, _MIN_AXIS_CURVATURE)).sum())


def estimate_log_volume(value_and_gradient: ValueAndGradient, position: Floats) -> float:
    """Return −½·Σ log|Hᵢᵢ|, which turns the log density at a mode into about its log mass."""
    size, gradient = len(position), value_and_gradient(position)[1]
    count = min(size, _MAX_HESSIAN_PROBES)
    blocks = [slice(first, None, count) for first in range(count)]
    curvatures = _estimate_curvatures(value_and_gradient, position, gradient, blocks)
    return -0.5 * float(np.log(np.fmax(curvatures, _MIN_CURVATURE)).sum())


def _estimate_curvatures(
    value_and_gradient: ValueAndGradient,
    position: Floats,
    gradient: Floats,
    blocks: Sequence[Ints | slice],
) -> Floats:
    """Return |Hᵢᵢ| for the coordinates in `blocks`, where H is the Hessian, and 0 for the others.

    One difference of gradients serves a whole block, with random signs (Hutchinson 1989).
    """
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(position))
    steps, diagonal = _HESSIAN_STEP * signs * (1 + np.abs(position)), np.zeros(len(position))
    for indices in blocks:
        shifted = position.copy()
        shifted[indices] += steps[indices]
        diagonal[indices] = ((value_and_gradient(shifted)[1] - gradient) / steps)[indices]
    return np.abs(diagonal)


def maximize_newton(
    expand: Callable[[Floats], tuple[float, Callable[[], tuple[Floats, Floats]]]], position: Floats
) -> tuple[Floats, Floats] | None:
    """Return the mode and the negative Hessian there, or None if Newton's method fails.

    `expand(position)` returns the log density, and a function that computes its gradient and
    negative Hessian. A singular Hessian raises `numpy.linalg.LinAlgError`.
    """
    value, step = -np.inf, np.zeros_like(position)
    for _ in range(_MAX_NEWTON_ITERATIONS):
        if not (result := _search_line(expand, position, step, value)):
            return None
        step, value, compute_derivatives = result
        position = position + step
        gradient, precision = compute_derivatives()
        step = np.asarray(np.linalg.solve(precision, gradient), np.float64)
        if 0 <= step @ gradient < _NEWTON_TOLERANCE:
            return position, precision
    return None


def _search_line(
    evaluate: Callable[[Floats], tuple[float, _Evaluation]],
    position: Floats,
    step: Floats,
    initial_value: float,
) -> tuple[Floats, float, _Evaluation] | None:
    """Shorten `step` until it increases the value. Return it, followed by its evaluation."""
    for _ in range(_MAX_BACKTRACKS):
        value, evaluation = evaluate(position + step)
        if initial_value < value < np.inf:
            return step, value, evaluation
        step = step / _BACKTRACK_DIVISOR
    return None


def _run_lbfgs(
    value_and_gradient: ValueAndGradient,
    position: Floats,
    value: float,
    gradient: Floats,
    preconditioner: Floats,
    max_iteration_count: int,
) -> tuple[Floats, float, Floats]:
    def evaluate_if_differentiable(point: Floats) -> tuple[float, Floats]:
        point_value, point_gradient = value_and_gradient(point)
        return point_value if np.isfinite(point_gradient).all() else -np.inf, point_gradient

    values, size, alphas = [value], len(position), np.empty(_LBFGS_HISTORY_LENGTH)
    pairs = np.empty((0, 2, size))
    for _ in range(max_iteration_count):
        step = np.array(gradient, np.float64)
        _apply_inverse_hessian(step, size, pairs, len(pairs), preconditioner, alphas)
        # Limit the step, since a large gain in one coordinate would hide losses in the others.
        step /= max(1.0, float((np.abs(step) / (1 + np.abs(position) / 2)).max()))
        if not (result := _search_line(evaluate_if_differentiable, position, step, value)):
            break
        step, value, new_gradient = result
        if step @ (change := gradient - new_gradient) > 0:
            pairs = np.concatenate([pairs[1 - _LBFGS_HISTORY_LENGTH :], [[step, change]]])
        position, gradient = position + step, new_gradient
        values.append(value)
        if (
            len(values) > _LBFGS_HISTORY_LENGTH
            and value - values[-_LBFGS_HISTORY_LENGTH] < _MIN_GAIN
        ):
            break
    return position, value, gradient


@native_function
def _apply_inverse_hessian(
    direction: Floats,
    size: int,
    pairs: Floats,
    pair_count: int,
    preconditioner: Floats,
    alphas: Floats,
) -> int:
    """Multiply `direction` by the approximate inverse Hessian, with the two-loop recursion.

    `pairs` holds a step s and its change y of the negative gradient in each row, oldest first.
    """
    for k in range(pair_count - 1, -1, -1):
        s, y = offset_pointer(pairs, 2 * k * size), offset_pointer(pairs, (2 * k + 1) * size)
        alphas[k] = dot(s, direction, size) / dot(s, y, size)
        add_scaled(direction, -alphas[k], y, size)
    scale = 1.0
    if pair_count:
        s = offset_pointer(pairs, 2 * (pair_count - 1) * size)
        y, norm = offset_pointer(s, size), 0.0
        for i in range(size):
            norm += preconditioner[i] * y[i] * y[i]
        scale = dot(s, y, size) / norm
    for i in range(size):
        direction[i] *= scale * preconditioner[i]
    for k in range(pair_count):
        s, y = offset_pointer(pairs, 2 * k * size), offset_pointer(pairs, (2 * k + 1) * size)
        add_scaled(direction, alphas[k] - dot(y, direction, size) / dot(s, y, size), s, size)
    return 0
