"""The operation that solves y′ = f(y, t, b) on a grid of times.

The state starts at 0. At the origin of each block b it changes by an increment g(y, t, b), so the
first increment is the initial value. A time that equals an origin gets the value after the change.

Steps are adaptive and end exactly at each time and origin. The solver changes between the methods
of `ode_steps` as the system becomes stiff or stops being so. A step across a discontinuity of f is
bisected, so that a short pulse is not missed. After a failure, all later values are NaN.

The gradient repeats the solution while recording each step, and then applies the steps' adjoints.
"""

import math
from typing import NamedTuple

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
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.pointers import offset_pointer as offset
from jagslite.library.ode_steps import (
    EXPLICIT,
    IMPLICIT,
    MAX_STAGE_COUNT,
    Stepper,
    add_parameter_gradient,
    attempt_step,
    copy_vector,
    count_stages,
    reverse_step,
    set_arguments,
)

# The log density jumps by about the solver's error wherever the sequence of steps changes.
MAX_TOLERANCE = 1e-6
MAX_STEP_COUNT = 100_000  # attempts, in addition to `_STEPS_PER_EVENT` for each time and origin
_STEPS_PER_EVENT = 100
# The error is relative down to this fraction of a state's largest value so far, whatever its unit.
_RELATIVE_RANGE = 1e-8
_MIN_ERROR_FRACTION = 1e-20  # of the largest value of any state; lets a state leave 0
_TIME_RESOLUTION = 1e-14  # relative; a shorter step is accepted if its result is finite
_MAX_FORCED_STEP_COUNT = 20  # of such steps in succession
_METHOD_CHANGE_COUNT = 15  # net steps whose stiffness favours the other method
_INITIAL_TAPE_CAPACITY = 1024
_TYPICAL_COST = 20_000  # in operands: about 60 steps of a small system

# The fields of `system`: the addresses of the subprograms for f and g, and the tolerance.
_DERIVATIVES, _INCREMENTS, _TOLERANCE = range(3)
# A record of the tape has these fields. Its kind is a method, or one of the two events.
_KIND, _TIME, _STEP, _BLOCK, _GRID_INDEX, _STAGES = range(6)
_ORIGIN_EVENT, _OUTPUT_EVENT = 2, 3


class _Solver(NamedTuple):
    stepper: Stepper
    increments: Frame
    state: Floats  # y in the solution, and ȳ in the gradient
    peaks: Floats  # the largest absolute value of each state so far
    switches: Floats  # the values of the discontinuous operations at `state`
    record_size: int


@jit_helper(forceinline=True)
def _widen_literal(value: int) -> int:
    """Return `value` with the type int64, so that no function is compiled for each literal."""
    return value + 0


@jit_helper
def _allocate_memory(system: Floats, n: int) -> Floats:
    register_count = count_registers(system[_DERIVATIVES])
    size = 2 * register_count + count_registers(system[_INCREMENTS])
    return np.zeros(size + (5 + MAX_STAGE_COUNT + 2 * n) * n)


@jit_helper
def _create_solver(memory: Floats, system: Floats, parameters: Floats, n: int) -> _Solver:
    vectors = get_pointer(memory)
    matrices = offset(vectors, (5 + MAX_STAGE_COUNT) * n)
    registers = offset(matrices, 2 * n * n)
    stepper = Stepper(
        create_frame(system[_DERIVATIVES], registers, parameters),
        n,
        min(system[_TOLERANCE], MAX_TOLERANCE),
        vectors,
        offset(vectors, 5 * n),
        offset(vectors, n),
        offset(vectors, 2 * n),
        matrices,
        offset(matrices, n * n),
    )
    registers = offset(registers, count_registers(system[_DERIVATIVES]))
    return _Solver(
        stepper,
        create_frame(system[_INCREMENTS], registers, parameters),
        offset(vectors, 3 * n),
        offset(vectors, 4 * n),
        offset(registers, count_registers(system[_INCREMENTS])),
        _STAGES + MAX_STAGE_COUNT * n,
    )


@jit_helper
def _accept_state(solver: _Solver, state: Floats, derivative: Floats) -> None:
    """Make `state` current. The last evaluation of f must have been there."""
    stepper, largest = solver.stepper, 0.0
    copy_vector(stepper.function.switches, solver.switches, stepper.function.switch_count)
    for k in range(stepper.n):
        solver.state[k], stepper.derivatives[k] = state[k], derivative[k]
        solver.peaks[k] = max(solver.peaks[k], abs(state[k]))
        largest = max(largest, solver.peaks[k])
    for k in range(stepper.n):
        own_limit = stepper.relative_tolerance * _RELATIVE_RANGE * solver.peaks[k]
        stepper.absolute_tolerances[k] = own_limit + _MIN_ERROR_FRACTION * largest + 1e-300


@jit_helper
def _evaluate_at(frame: Frame, n: int, state: Floats, time: float, block: float) -> Floats:
    set_arguments(frame, state, n, time)
    frame.inputs[n + 1] = block
    compute_values(frame)
    return frame.values


@jit_helper
def _sort_times(grid: Floats) -> Ints:
    """Return the indices that sort `grid`, in linear time if it is sorted already."""
    order = np.empty(len(grid), np.int64)
    for index in range(len(grid)):
        position = index
        while position and not grid[order[position - 1]] <= grid[index]:
            order[position] = order[position - 1]
            position -= 1
        order[position] = index
    return order


@jit_helper
def _integrate(solver: _Solver, result: Floats, grid: Floats, origins: Floats, tape: Floats) -> int:
    """Write the solution to `result`, and return the number of records.

    If that exceeds the capacity of `tape`, its last record has been overwritten.
    """
    stepper, frame, n = solver.stepper, solver.stepper.function, solver.stepper.n
    for k in range(len(result)):
        result[k] = math.nan
    for k in range(n):
        solver.state[k] = solver.peaks[k] = 0.0
    order, time = _sort_times(grid), origins[0]
    span = grid[order[len(grid) - 1]] - time
    is_valid = math.isfinite(span)
    for k in range(1, len(origins)):
        is_valid &= origins[k] >= origins[k - 1]
    last_record = len(tape) // solver.record_size - 1
    record_count = output_count = block = forced_count = change_count = 0
    remaining_count = MAX_STEP_COUNT + _STEPS_PER_EVENT * (len(grid) + len(origins))
    method, proposed_step, switch_time = _widen_literal(EXPLICIT), 0.01 * span, math.inf
    while is_valid and output_count < len(grid):
        index = order[output_count]
        target = grid[index]
        is_origin = block < len(origins) and origins[block] <= target + 1e-12 * abs(target)
        target = origins[block] if is_origin else target
        record = offset(get_pointer(tape), min(record_count, last_record) * solver.record_size)
        record[_TIME], record[_BLOCK], record[_GRID_INDEX] = time, block, index
        stages = offset(record, _STAGES)
        copy_vector(solver.state, stages, n)
        if time < target:
            min_step = _TIME_RESOLUTION * abs(time) + 1e-300
            step = min(proposed_step, 0.5 * (switch_time - time))
            step = min(max(step, min_step), target - time)
            error, stiffness = attempt_step(stepper, method, stages, time, step)
            remaining_count -= 1
            is_forced = step <= min_step
            forced_count = forced_count + 1 if is_forced else 0
            is_valid = remaining_count > 0 and forced_count <= _MAX_FORCED_STEP_COUNT
            exponent = -0.2 if method == EXPLICIT else -0.25
            factor = min(max(0.9 * error**exponent, 0.1), 5.0)
            has_switched = False
            for k in range(frame.switch_count):
                has_switched |= abs(frame.switches[k] - solver.switches[k]) > 0.0
            is_unstable = method == EXPLICIT and not (stiffness <= 1.0 or has_switched)
            if is_forced and error > 1.0 and is_unstable:
                method, change_count = IMPLICIT, 0
                continue
            if error > 1.0 and not (is_forced and error < math.inf):
                proposed_step = step * factor
                continue
            is_resolved = is_forced or step < 1e-3 * stepper.relative_tolerance * span
            if has_switched and not is_resolved:
                switch_time = time + step
                continue
            switch_time = math.inf if is_resolved else switch_time
            record[_KIND], record[_STEP] = method, step
            time = target if step == target - time else time + step
            is_shortened = step < proposed_step
            proposed_step = max(step * factor, proposed_step if is_shortened else 0.0)
            last = (count_stages(method) - 1) * n
            _accept_state(solver, offset(stages, last), offset(stepper.derivatives, last))
            prefers_implicit = stiffness > 1.0 and not (method == EXPLICIT and step > 0.01 * span)
            change_count += 1 if prefers_implicit != (method == IMPLICIT) else -min(change_count, 1)
            if change_count == _METHOD_CHANGE_COUNT:
                method, change_count = EXPLICIT + IMPLICIT - method, 0
        elif is_origin:
            block += 1
            record[_KIND], record[_BLOCK] = _ORIGIN_EVENT, block
            increments = _evaluate_at(solver.increments, n, stages, time, float(block))
            for k in range(n):
                stages[n + k] = stages[k] + increments[k]
            state = offset(stages, n)
            _accept_state(solver, state, _evaluate_at(frame, n, state, time, float(block)))
        else:
            output_count += 1
            if block == 0:  # the time precedes the first origin
                continue
            record[_KIND] = _OUTPUT_EVENT
            for k in range(n):
                result[index * n + k] = stages[k]
        record_count += 1
    return int(record_count)


@jit_helper
def _weigh_derivative(
    solver: _Solver, weights: Floats, record: Floats, row: int, block: float
) -> float:
    """Return `weights` · f at the state in `row` of `record`: the adjoint of a time."""
    n, total = solver.stepper.n, 0.0
    state = offset(record, _STAGES + row * n)
    values = _evaluate_at(solver.stepper.function, n, state, record[_TIME], block)
    for k in range(n):
        total += weights[k] * values[k] if weights[k] != 0.0 else 0.0
    return total


@jit_helper
def _reverse_tape(
    solver: _Solver,
    tape: Floats,
    record_count: int,
    result_adjoints: Floats,
    parameter_adjoints: Floats,
    grid_adjoints: Floats,
    origin_adjoints: Floats,
) -> None:
    stepper, jump, n, adjoints = solver.stepper, solver.increments, solver.stepper.n, solver.state
    parameters, parameter_count = get_pointer(parameter_adjoints), len(parameter_adjoints)
    before, after = _widen_literal(0), _widen_literal(1)  # the rows of the states at an event
    for k in range(n):
        adjoints[k] = 0.0
    for record_index in range(record_count - 1, -1, -1):
        record = offset(get_pointer(tape), record_index * solver.record_size)
        kind, time, block = int(record[_KIND]), record[_TIME], record[_BLOCK]
        stages = offset(record, _STAGES)
        if kind == _OUTPUT_EVENT:
            index = int(record[_GRID_INDEX])
            weights = offset(get_pointer(result_adjoints), index * n)
            grid_adjoints[index] += _weigh_derivative(solver, weights, record, before, block)
            for k in range(n):
                adjoints[k] += weights[k]
        elif kind == _ORIGIN_EVENT:
            total = -_weigh_derivative(solver, adjoints, record, after, block)
            set_arguments(jump, stages, n, time)
            jump.inputs[n + 1] = block
            copy_vector(adjoints, jump.weights, n)
            compute_gradient(jump)
            add_parameter_gradient(jump, n, parameters, parameter_count)
            for k in range(n):
                adjoints[k] += jump.gradient[k]
            if block > 1:
                total += _weigh_derivative(solver, adjoints, record, before, block - 1)
            origin_adjoints[int(block) - 1] += total + jump.gradient[n]
        else:
            stepper.function.inputs[n + 1] = block
            step = record[_STEP]
            reverse_step(stepper, kind, stages, time, step, adjoints, parameters, parameter_count)


def _solve_ode(
    result: Floats, system: Floats, parameters: Floats, grid: Floats, origins: Floats
) -> None:
    n = len(result) // len(grid)
    memory = _allocate_memory(system, n)
    solver = _create_solver(memory, system, parameters, n)
    _integrate(solver, result, grid, origins, np.empty(solver.record_size))
    memory[0] = 0.0  # Numba frees an array after its last use


def _reverse_ode(
    result: Floats,
    system: Floats,
    parameters: Floats,
    grid: Floats,
    origins: Floats,
    result_adjoints: Floats,
    system_adjoints: Floats,
    parameter_adjoints: Floats,
    grid_adjoints: Floats,
    origin_adjoints: Floats,
) -> None:
    n, is_used = len(result) // len(grid), False
    for k in range(len(result)):
        if result_adjoints[k] != 0.0 and not math.isfinite(result[k] * result_adjoints[k]):
            return  # the density is 0, and repeating a failure is expensive
        is_used |= result_adjoints[k] != 0.0
    if not is_used:
        return
    memory = _allocate_memory(system, n)
    solver = _create_solver(memory, system, parameters, n)
    tape = np.empty(_INITIAL_TAPE_CAPACITY * solver.record_size)
    record_count = _integrate(solver, result, grid, origins, tape)
    if record_count >= _INITIAL_TAPE_CAPACITY:
        tape = np.empty((record_count + 1) * solver.record_size)
        _integrate(solver, result, grid, origins, tape)
    adjoints = result_adjoints, parameter_adjoints, grid_adjoints, origin_adjoints
    _reverse_tape(solver, tape, record_count, *adjoints)
    memory[0] = 0.0  # Numba frees an array after its last use


# Indexed by whether the result is differentiable in the parameters.
SOLVERS = (
    Primitive(_solve_ode, op.ARRAY | op.DISCONTINUOUS, extra_cost=_TYPICAL_COST),
    Primitive(_solve_ode, op.ARRAY, reverse=_reverse_ode, extra_cost=_TYPICAL_COST),
)
