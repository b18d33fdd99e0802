"""One Runge-Kutta step for y′ = f(y, t), and its adjoint.

    Yᵢ = y + h Σⱼ aᵢⱼ kⱼ,    kᵢ = f(Yᵢ, t + cᵢh),    error = h Σⱼ eⱼ kⱼ

In both methods the first stage is y and the last is the result. The explicit one is the 5(4) pair
of Dormand and Prince (1980). The implicit one, for stiff systems, is the L-stable 4(3) pair of
Kennedy and Carpenter (2003, "Additive Runge-Kutta schemes for convection-diffusion-reaction
equations"), with aᵢᵢ = γ; its stages are solved by simplified Newton iteration.

The adjoint differentiates these equations for a fixed h. With Jᵢ = ∂f/∂y at stage i, from the last
stage to the first,

    (I − h aᵢᵢ Jᵢᵀ) k̄ᵢ = h Σⱼ aⱼᵢ Ȳⱼ,    Ȳᵢ += Jᵢᵀ k̄ᵢ,    and finally ȳ = Σᵢ Ȳᵢ.

Its cost does not depend on the number of parameters.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import carray

from jagslite.codegen.subprogram import Frame, compute_gradient, compute_values
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats
from jagslite.jit.pointers import offset_pointer as offset
from jagslite.library.matrix_loops import invert_general

EXPLICIT, IMPLICIT = range(2)
MAX_STAGE_COUNT = 7
_GAMMA = 0.25
_MAX_NEWTON_ITERATIONS = 8
_NEWTON_TOLERANCE = 0.03  # relative to the error that a step may make

# Indexed by method: the rows of a from the second, and the weights of the embedded solution.
_ROWS = (
    [
        [1 / 5],
        [3 / 40, 9 / 40],
        [44 / 45, -56 / 15, 32 / 9],
        [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
        [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
    ],
    [
        [1 / 4, _GAMMA],
        [8611 / 62500, -1743 / 31250, _GAMMA],
        [5012029 / 34652500, -654441 / 2922500, 174375 / 388108, _GAMMA],
        [
            15267082809 / 155376265600,
            -71443401 / 120774400,
            730878875 / 902184768,
            2285395 / 8070912,
            _GAMMA,
        ],
        [82889 / 524892, 0, 15625 / 83664, 69875 / 102672, -2260 / 8211, _GAMMA],
    ],
)
_EMBEDDED_WEIGHTS = (
    [5179 / 57600, 0, 7571 / 16695, 393 / 640, -92097 / 339200, 187 / 2100, 1 / 40],
    [
        4586570599 / 29645900160,
        0,
        178811875 / 945068544,
        814220225 / 1159782912,
        -3700637 / 11593932,
        61727 / 225920,
    ],
)


def _pad_row(row: list[float]) -> Floats:
    return np.array(row + [0.0] * (MAX_STAGE_COUNT - len(row)))


A = np.array([[_pad_row(row) for row in [[], *rows, []][:MAX_STAGE_COUNT]] for rows in _ROWS])
C = A.sum(axis=2).round(15)
E = np.array([_pad_row(_ROWS[k][-1]) - _pad_row(_EMBEDDED_WEIGHTS[k]) for k in range(2)])


class Stepper(NamedTuple):
    """The inputs of `function` are the n states, the time, the block and the parameters."""

    function: Frame
    n: int
    relative_tolerance: float
    absolute_tolerances: Floats
    derivatives: Floats  # (stage, state): k in a step, and Ȳ in its adjoint
    base: Floats
    residual: Floats
    matrix: Floats
    inverse: Floats


@jit_helper(forceinline=True)
def count_stages(method: int) -> int:
    return MAX_STAGE_COUNT - method


@jit_helper(forceinline=True)
def copy_vector(source: Floats, destination: Floats, count: int) -> None:
    for k in range(count):
        destination[k] = source[k]


@jit_helper
def set_arguments(frame: Frame, y: Floats, n: int, time: float) -> None:
    copy_vector(y, frame.inputs, n)
    frame.inputs[n] = time


@jit_helper
def invert_newton_matrix(stepper: Stepper, step: float) -> float:
    """Set `stepper.inverse` to (I − γ·`step`·J)⁻¹ at the current arguments, and return ‖J‖∞."""
    frame, n, norm = stepper.function, stepper.n, 0.0
    for i in range(n):
        for k in range(n):
            frame.weights[k] = k == i
        compute_gradient(frame)
        row_norm = 0.0
        for k in range(n):
            partial = frame.gradient[k] if math.isfinite(frame.gradient[k]) else 0.0
            stepper.matrix[i * n + k] = (k == i) - _GAMMA * step * partial
            row_norm += abs(partial)
        norm = max(norm, row_norm)
    invert_general(carray(stepper.inverse, n * n), carray(stepper.matrix, n * n))
    return norm


@jit_helper(forceinline=True)
def _scale_error(stepper: Stepper, k: int, error: float, before: float, after: float) -> float:
    """Return `error` in state k as a multiple of its tolerance; infinity if it is undefined."""
    magnitude = max(abs(before), abs(after))
    ratio = abs(error) / (stepper.relative_tolerance * magnitude + stepper.absolute_tolerances[k])
    return ratio if ratio == ratio and math.isfinite(after) else math.inf


@jit_helper
def _solve_stage(stepper: Stepper, stage: Floats, derivative: Floats, step: float) -> bool:
    """Solve `stage` = base + γ·`step`·f(`stage`), where `stage` holds the base on entry."""
    frame, n, base, previous_norm = stepper.function, stepper.n, stepper.base, math.inf
    for k in range(n):
        base[k] = stage[k]
        stage[k] += _GAMMA * step * derivative[k - n]
    for _ in range(_MAX_NEWTON_ITERATIONS):
        copy_vector(stage, frame.inputs, n)
        compute_values(frame)
        for k in range(n):
            stepper.residual[k] = base[k] + _GAMMA * step * frame.values[k] - stage[k]
        norm = 0.0
        for i in range(n):
            correction = 0.0
            for k in range(n):
                correction += stepper.inverse[i * n + k] * stepper.residual[k]
            stage[i] += correction
            derivative[i] = (stage[i] - base[i]) / (_GAMMA * step)
            norm = max(norm, _scale_error(stepper, i, correction, frame.inputs[i], stage[i]))
        if norm < _NEWTON_TOLERANCE:
            return True
        if not norm < 2.0 * previous_norm:
            break
        previous_norm = norm
    return False


@jit_helper
def attempt_step(
    stepper: Stepper, method: int, stages: Floats, time: float, step: float
) -> tuple[float, float]:
    """Fill `stages` and `stepper.derivatives`, given the first row of each.

    Returns the error as a multiple of the tolerance, and an estimate of `step` times the spectral
    radius of J (Hairer and Wanner 1996, "Solving ordinary differential equations II", IV.2).
    """
    frame, n, derivatives = stepper.function, stepper.n, stepper.derivatives
    stage_count, stiffness = count_stages(method), 0.0
    if method == IMPLICIT:
        set_arguments(frame, stages, n, time)
        stiffness = step * invert_newton_matrix(stepper, step)
    for i in range(1, stage_count):
        for k in range(n):
            total = 0.0
            for j in range(i):
                total += A[method, i, j] * derivatives[j * n + k]
            stages[i * n + k] = frame.inputs[k] = stages[k] + step * total
        frame.inputs[n] = time + C[method, i] * step
        if method == EXPLICIT:
            compute_values(frame)
            copy_vector(frame.values, offset(derivatives, i * n), n)
        elif not _solve_stage(stepper, offset(stages, i * n), offset(derivatives, i * n), step):
            return math.inf, stiffness
    last, error, derivative_change, state_change = (stage_count - 1) * n, 0.0, 0.0, 1e-300
    for k in range(n):
        total = 0.0
        for j in range(stage_count):
            total += E[method, j] * derivatives[j * n + k]
        error = max(error, _scale_error(stepper, k, step * total, stages[k], stages[last + k]))
        derivative_change += abs(derivatives[last + k] - derivatives[last - n + k])
        state_change += abs(stages[last + k] - stages[last - n + k])
    return error, stiffness if method == IMPLICIT else step * derivative_change / state_change


@jit_helper
def add_parameter_gradient(frame: Frame, n: int, adjoints: Floats, count: int) -> None:
    for k in range(count):
        adjoints[k] += frame.gradient[n + 2 + k]


@jit_helper
def reverse_step(
    stepper: Stepper,
    method: int,
    stages: Floats,
    time: float,
    step: float,
    state_adjoints: Floats,
    parameter_adjoints: Floats,
    parameter_count: int,
) -> None:
    """Move `state_adjoints` from the end of a step to its start, adding to `parameter_adjoints`."""
    frame, n, adjoints = stepper.function, stepper.n, stepper.derivatives
    stage_count = count_stages(method)
    for k in range((stage_count - 1) * n):
        adjoints[k] = 0.0
    copy_vector(state_adjoints, offset(adjoints, (stage_count - 1) * n), n)
    for i in range(stage_count - 1 - (method == EXPLICIT), -1, -1):
        set_arguments(frame, offset(stages, i * n), n, time + C[method, i] * step)
        for k in range(n):
            total = 0.0
            for j in range(i, stage_count):
                total += A[method, j, i] * adjoints[j * n + k]
            stepper.residual[k] = frame.weights[k] = step * total
        if method == IMPLICIT and i > 0:
            invert_newton_matrix(stepper, step)
            for k in range(n):
                total = 0.0
                for j in range(n):
                    total += stepper.inverse[j * n + k] * stepper.residual[j]
                frame.weights[k] = total
        compute_gradient(frame)
        add_parameter_gradient(frame, n, parameter_adjoints, parameter_count)
        for k in range(n):
            partial = frame.gradient[k] if math.isfinite(frame.gradient[k]) else 0.0
            adjoints[i * n + k] += partial
            state_adjoints[k] += partial
