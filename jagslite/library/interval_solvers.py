"""The operations for the integral and the root of a function F(x, θ) on an interval [a, b].

The integral is globally adaptive. Each subinterval has a Gauss-Legendre estimate from its two
halves, whose error is its difference from the estimate of the undivided subinterval, and the one
with the largest error is bisected. No node is an endpoint, so F may be singular there.
A narrow peak can fall between all the nodes. It lies at a limit, or where a switch of F changes its
value, so F is first probed at geometrically decreasing distances from each such point.

The root is by the Illinois method (Dowell and Jarratt 1971), with bisection as a safeguard.

    ∂/∂θ ∫ F dx = ∫ ∂F/∂θ dx,    ∂root/∂θ = −(∂F/∂θ) / (∂F/∂x)

A failure gives NaN.
"""

import math

import numpy as np

from jagslite.codegen.subprogram import (
    Frame,
    compute_gradient,
    compute_values,
    count_registers,
    create_frame,
    get_pointer,
)
from jagslite.ir import operation as op
from jagslite.ir.expr import Primitive
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats

MAX_TOLERANCE = 1e-8  # relative to the integral of |F|, or to the root
MAX_INTERVAL_COUNT = 2000
_INITIAL_INTERVAL_COUNT = 4
_MAX_SWITCH_COUNT = 1000
_PROBE_RATIO, _PROBE_COUNT = 0.125, 16
_MIN_RELATIVE_DISTANCE = 1e-14  # of a probe, below which rounding decides its side
_MAX_ROOT_ITERATIONS = 7000  # every third one halves the bracket, and float64 has 2,098 binades
_INTEGRAL_COST, _ROOT_COST = 4000, 600  # typical, in operands
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(7)
_FUNCTION, _TOLERANCE = range(2)  # the fields of `system`
_START, _END, _LEFT_HALF, _RIGHT_HALF, _ERROR, _COLUMN_COUNT = range(6)  # of a subinterval


@jit_helper
def _evaluate_at(frame: Frame, x: float) -> float:
    frame.inputs[0] = x
    compute_values(frame)
    return float(frame.values[0])


@jit_helper
def _differentiate_at(frame: Frame, x: float, weight: float, adjoints: Floats) -> None:
    """Add `weight` · ∂F/∂θ at `x` to `adjoints`."""
    frame.inputs[0], frame.weights[0] = x, weight
    compute_gradient(frame)
    for k in range(len(adjoints)):
        adjoints[k] += frame.gradient[1 + k]


@jit_helper
def _apply_rule(frame: Frame, start: float, end: float) -> float:
    radius, total = 0.5 * (end - start), 0.0
    for k in range(len(_NODES)):
        total += _WEIGHTS[k] * _evaluate_at(frame, start + radius * (1.0 + _NODES[k]))
    return radius * total


@jit_helper
def _fill_interval(frame: Frame, row: Floats, start: float, end: float, estimate: float) -> None:
    middle = 0.5 * (start + end)
    left, right = _apply_rule(frame, start, middle), _apply_rule(frame, middle, end)
    row[_START], row[_END], row[_LEFT_HALF], row[_RIGHT_HALF] = start, end, left, right
    row[_ERROR] = abs(left + right - estimate)


@jit_helper
def _split_at(frame: Frame, intervals: Floats, count: int, x: float) -> int:
    """Split the row that contains `x`, and return the new number of rows."""
    for k in range(count):
        start, end = intervals[k, _START], intervals[k, _END]
        if min(start, end) < x < max(start, end):
            _fill_interval(frame, intervals[k], start, x, _apply_rule(frame, start, x))
            _fill_interval(frame, intervals[count], x, end, _apply_rule(frame, x, end))
            return count + 1
    return count


@jit_helper
def _resolve_peak(frame: Frame, intervals: Floats, count: int, x: float, width: float) -> int:
    """Add rows that shrink from `x` + `width` towards `x`, down to the scale on which F is smooth.

    There, the differences between consecutive probes decrease.
    """
    distance = width * _PROBE_RATIO
    previous, previous_change, min_distance = _evaluate_at(frame, x + distance), math.inf, math.inf
    for _ in range(_PROBE_COUNT):
        distance *= _PROBE_RATIO
        if abs(distance) < _MIN_RELATIVE_DISTANCE * abs(x):
            break
        value = _evaluate_at(frame, x + distance)
        change = abs(value - previous)
        if change > previous_change and change > MAX_TOLERANCE * abs(value):
            min_distance = abs(distance)
        previous, previous_change = value, change
    while abs(width) > min_distance:
        width *= _PROBE_RATIO
        count = _split_at(frame, intervals, count, x + width)
    return count


@jit_helper
def _hash_switches(frame: Frame, x: float) -> float:
    """Return a number that changes with any of the switches at `x`."""
    _evaluate_at(frame, x)
    total = 0.0
    for k in range(frame.switch_count):
        total += frame.switches[k] / (k + math.pi) if math.isfinite(frame.switches[k]) else 0.0
    return total


@jit_helper
def _resolve_switches(
    frame: Frame, intervals: Floats, count: int, lower: float, upper: float
) -> int:
    """Split rows where a switch changes. Return their number, which is the maximum on failure."""
    margin = _MIN_RELATIVE_DISTANCE * (upper - lower)
    start, switch_count = lower + margin, 0
    for index in range(1, _INITIAL_INTERVAL_COUNT + 1):
        end = lower + (upper - lower) * index / _INITIAL_INTERVAL_COUNT - margin
        end_hash = _hash_switches(frame, end)
        start_hash = _hash_switches(frame, start)
        while start_hash != end_hash:
            is_full = count > MAX_INTERVAL_COUNT - 3 * _PROBE_COUNT
            if is_full or switch_count == _MAX_SWITCH_COUNT:
                return MAX_INTERVAL_COUNT
            after = end
            while abs(after - start) > abs(margin) + _MIN_RELATIVE_DISTANCE * abs(start):
                middle = 0.5 * (start + after)
                is_before = _hash_switches(frame, middle) == start_hash
                start, after = (middle, after) if is_before else (start, middle)
            count = _split_at(frame, intervals, count, after)
            count = _resolve_peak(frame, intervals, count, start, lower - start)
            count = _resolve_peak(frame, intervals, count, after, upper - after)
            start, switch_count = after, switch_count + 1
            start_hash = _hash_switches(frame, start)
        start = end
    return count


@jit_helper
def _subdivide(
    frame: Frame, intervals: Floats, lower: float, upper: float, tolerance: float
) -> tuple[float, int]:
    """Fill the first rows of `intervals`, and return the integral and the number of rows."""
    count, width = _INITIAL_INTERVAL_COUNT, (upper - lower) / _INITIAL_INTERVAL_COUNT
    if width == 0.0:
        return 0.0, 0
    for k in range(count):
        start, end = lower + k * width, lower + (k + 1) * width
        _fill_interval(frame, intervals[k], start, end, _apply_rule(frame, start, end))
    count = _resolve_peak(frame, intervals, count, lower, width)
    count = _resolve_peak(frame, intervals, count, upper, -width)
    if frame.switch_count:
        count = _resolve_switches(frame, intervals, count, lower, upper)
    while count < MAX_INTERVAL_COUNT:
        total, magnitude, error, worst = 0.0, 0.0, 0.0, 0
        for k in range(count):
            total += intervals[k, _LEFT_HALF] + intervals[k, _RIGHT_HALF]
            magnitude += abs(intervals[k, _LEFT_HALF]) + abs(intervals[k, _RIGHT_HALF])
            error += intervals[k, _ERROR]
            worst = k if intervals[k, _ERROR] > intervals[worst, _ERROR] else worst
        if not math.isfinite(error):
            break
        if error <= max(min(tolerance, MAX_TOLERANCE), 1e-14) * magnitude:
            return total, count
        row = intervals[worst]
        middle = 0.5 * (row[_START] + row[_END])
        _fill_interval(frame, intervals[count], middle, row[_END], row[_RIGHT_HALF])
        _fill_interval(frame, row, row[_START], middle, row[_LEFT_HALF])
        count += 1
    return math.nan, 0


def _compute_integral(
    result: Floats, system: Floats, parameters: Floats, lower: Floats, upper: Floats
) -> None:
    memory = np.zeros(count_registers(system[_FUNCTION]))
    frame = create_frame(system[_FUNCTION], get_pointer(memory), parameters)
    intervals = np.empty((MAX_INTERVAL_COUNT, _COLUMN_COUNT))
    result[0] = _subdivide(frame, intervals, lower[0], upper[0], system[_TOLERANCE])[0]
    memory[0] = 0.0  # Numba frees an array after its last use


def _reverse_integral(
    result: Floats,
    system: Floats,
    parameters: Floats,
    lower: Floats,
    upper: Floats,
    result_adjoint: Floats,
    system_adjoints: Floats,
    parameter_adjoints: Floats,
    lower_adjoint: Floats,
    upper_adjoint: Floats,
) -> None:
    memory = np.zeros(count_registers(system[_FUNCTION]))
    frame = create_frame(system[_FUNCTION], get_pointer(memory), parameters)
    intervals = np.empty((MAX_INTERVAL_COUNT, _COLUMN_COUNT))
    for k in range(_subdivide(frame, intervals, lower[0], upper[0], system[_TOLERANCE])[1]):
        radius = 0.25 * (intervals[k, _END] - intervals[k, _START])
        for half in range(2):
            for j in range(len(_NODES)):
                x = intervals[k, _START] + radius * (2 * half + 1.0 + _NODES[j])
                weight = result_adjoint[0] * radius * _WEIGHTS[j]
                _differentiate_at(frame, x, weight, parameter_adjoints)
    if result_adjoint[0] != 0.0:
        lower_adjoint[0] -= result_adjoint[0] * _evaluate_at(frame, lower[0])
        upper_adjoint[0] += result_adjoint[0] * _evaluate_at(frame, upper[0])
    memory[0] = 0.0  # Numba frees an array after its last use


@jit_helper
def _search_bracket(frame: Frame, a: float, b: float, tolerance: float) -> float:
    """Return a root between `a` and `b`; NaN if F does not change sign, or only at a pole."""
    value_a, value_b = _evaluate_at(frame, a), _evaluate_at(frame, b)
    if value_a == 0.0 or value_b == 0.0:
        return a if value_a == 0.0 else b
    if not (value_a < 0.0 < value_b or value_b < 0.0 < value_a):
        return math.nan
    max_value = max(abs(value_a), abs(value_b))
    for iteration in range(_MAX_ROOT_ITERATIONS):
        x = b - value_b * (b - a) / (value_b - value_a)
        is_bisection = iteration % 3 == 2 or not min(a, b) < x < max(a, b)
        x = 0.5 * (a + b) if is_bisection else x
        value = _evaluate_at(frame, x)
        if value != value:
            break
        is_narrow = abs(b - a) <= min(tolerance, MAX_TOLERANCE * abs(x)) or x in (a, b)
        if value == 0.0 or is_narrow:
            return x if abs(value) <= max_value else math.nan
        if (value < 0.0) != (value_b < 0.0):
            a, value_a = b, value_b
        elif not is_bisection:
            value_a *= 0.5
        b, value_b = x, value
    return math.nan


def _find_root(
    result: Floats, system: Floats, parameters: Floats, lower: Floats, upper: Floats
) -> None:
    memory = np.zeros(count_registers(system[_FUNCTION]))
    frame = create_frame(system[_FUNCTION], get_pointer(memory), parameters)
    result[0] = _search_bracket(frame, lower[0], upper[0], system[_TOLERANCE])
    memory[0] = 0.0  # Numba frees an array after its last use


def _reverse_root(
    result: Floats,
    system: Floats,
    parameters: Floats,
    lower: Floats,
    upper: Floats,
    result_adjoint: Floats,
    system_adjoints: Floats,
    parameter_adjoints: Floats,
    lower_adjoint: Floats,
    upper_adjoint: Floats,
) -> None:
    memory = np.zeros(count_registers(system[_FUNCTION]))
    frame = create_frame(system[_FUNCTION], get_pointer(memory), parameters)
    frame.inputs[0], frame.weights[0] = result[0], 1.0
    compute_gradient(frame)
    weight = -result_adjoint[0] / frame.gradient[0]
    if math.isfinite(weight):
        _differentiate_at(frame, result[0], weight, parameter_adjoints)
    memory[0] = 0.0  # Numba frees an array after its last use


# Indexed by whether the result is differentiable in the parameters.
INTEGRATORS = (
    Primitive(_compute_integral, op.ARRAY | op.DISCONTINUOUS, extra_cost=_INTEGRAL_COST),
    Primitive(_compute_integral, op.ARRAY, reverse=_reverse_integral, extra_cost=_INTEGRAL_COST),
)
ROOT_FINDERS = (
    Primitive(_find_root, op.ARRAY | op.DISCONTINUOUS, extra_cost=_ROOT_COST),
    Primitive(_find_root, op.ARRAY, reverse=_reverse_root, extra_cost=_ROOT_COST),
)
