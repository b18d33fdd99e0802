"""The update of a regression whose coefficients have global-local shrinkage priors.

Coefficient bⱼ has its own local coordinates vⱼ, and all share a few global coordinates u. With the
notation of `collapsed_regression`, in which qⱼ and lⱼ depend on u and vⱼ, the log density is
    r₀(u) + Σⱼ rⱼ(u, vⱼ) − φ‖y − Xb‖²/2 + Σⱼ (lⱼbⱼ − qⱼbⱼ²/2).
A sweep has two parts.
    1. For each j in order, vⱼ is updated with bⱼ integrated out, and then bⱼ is drawn. The
       candidates are equally spaced along a line with a random direction, and the current vⱼ has a
       uniformly random rank among them.
       With Q = qⱼ + φ‖Xⱼ‖² and t = lⱼ + φXⱼᵀ(e + Xⱼbⱼ), one is selected with a probability
       proportional to exp(rⱼ + t²/2Q)/√Q, and bⱼ ~ N(t/Q, 1/Q).
    2. `hyperparameters` updates u with a subset A of the coefficients integrated out, and then A is
       drawn (Johndrow, Orenstein and Bhattacharya 2020). A holds those whose prior variance is not
       negligible at a fixed reference u. The others keep bⱼ√qⱼ fixed. If A is large and the rows
       are few, all are integrated out in the row form. v follows u as in `local_scale_flow`.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program, Registers
from jagslite.density.transform import Transform
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import (
    Floats,
    Ints,
    allocate_padded_array,
    cast_to_floats,
    offset_pointer,
)
from jagslite.jit.random_streams import STATE, derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc import collapsed_regression as collapsed
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.collapsed_regression import Regression
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.hyperparameters import Evaluation, HyperparameterState, allocate_evaluation
from jagslite.mcmc.kernel import KernelContext, KernelState, allocate_scalar
from jagslite.mcmc.local_scale_flow import (
    LocalFlow,
    LocalFlowAdaptation,
    LocalPriors,
    allocate_flow,
    apply_flow,
)
from jagslite.numerics.vector_operations import add_scaled, dot

STREAMS_PER_SWEEP = 3
_CANDIDATE_COUNT = 8  # including the current value
_MIN_STEP_FACTOR, _STEP_FACTOR_RANGE = 0.6, 0.6
# A holds the coefficients whose ratio of prior variance to sampling variance exceeds a threshold.
# That doubles from its minimum until A is small enough. Beyond its maximum, the row form is used.
_MIN_VARIANCE_RATIO, _MAX_VARIANCE_RATIO = 0.1, 1.0
_MAX_SUBSET_SIZE, _MAX_ROW_FORM_SIZE = 96, 400
_MAX_ROW_FORM_RATIO = 1e8  # a coefficient with a vaguer prior would make C ill-conditioned
_FIXED, _RESCALED, _INTEGRATED = range(3)


class ShrinkageKernel(NamedTuple):
    transform: Transform
    constrain: Program  # sets the variables of `transform` from their coordinates
    # From (u, v) to r, q, l and c for each coefficient, and then r₀, φ, y and the row weights.
    density: DensityProgram
    design: Floats  # (column, row). Each row is multiplied by its weight, and y has been already.
    has_row_weights: bool  # otherwise they are all 1
    variable_indices: Ints  # of the variables bⱼ/cⱼ, in the chain's state
    local_columns: Ints  # the j of each element of v
    group_sizes: Ints  # of the consecutive arrays that make up v
    stream_ids: Ints  # the first of each sweep of an iteration

    def init_state(self, context: KernelContext) -> KernelState:
        density, (column_count, row_count) = self.density.bind(context), self.design.shape
        local_count = len(self.local_columns)
        global_count = density.size - local_count
        per_column, (_, noise_precision), (response, row_weights) = self._split_outputs(density)
        has_row_form = row_count <= _MAX_ROW_FORM_SIZE and column_count > _MAX_SUBSET_SIZE
        order = max(min(column_count, _MAX_SUBSET_SIZE), row_count * has_row_form)
        regression = Regression(
            row_count,
            column_count,
            self.design.copy() if self.has_row_weights else self.design,
            noise_precision,
            response,
            precisions=per_column[1],
            linear=per_column[2],
            residual=allocate_padded_array(row_count),
            subset=allocate_padded_array(column_count, np.int64),
            subset_size=allocate_scalar(0),
            gram=allocate_padded_array(order * order),
            gram_variances=allocate_padded_array(column_count),
            column_weights=allocate_padded_array(column_count),
            solution=allocate_padded_array(order),
        )
        squared_norms = np.square(self.design).sum(axis=1)
        flow = allocate_flow(global_count, self.group_sizes)
        sweep = _Sweep(
            density,
            regression,
            allocate_evaluation(global_count),
            flow,
            global_count,
            self.local_columns,
            local_counts=np.bincount(self.local_columns, minlength=column_count),
            variable_indices=self.variable_indices,
            unweighted_design=self.design,
            has_row_weights=self.has_row_weights,
            row_weights=row_weights,
            squared_norms=squared_norms.copy(),
            position=allocate_padded_array(density.size),
            invariants=allocate_padded_array(local_count),
            coefficients=allocate_padded_array(column_count),
            precisions=allocate_padded_array(column_count),
            roles=allocate_padded_array(column_count, np.int64),
            moved_coefficients=allocate_padded_array(column_count),
            has_row_form=has_row_form,
            uses_row_form=allocate_scalar(False),
            factor_size=order * (order + 1),
            factors=allocate_padded_array(2 * order * (order + 1)),
        )
        candidates = _Candidates(
            allocate_padded_array(local_count),
            allocate_padded_array(_CANDIDATE_COUNT * local_count),
            allocate_padded_array(_CANDIDATE_COUNT * 3 * column_count),
            allocate_padded_array(_CANDIDATE_COUNT),
            allocate_padded_array(_CANDIDATE_COUNT),
            selected=allocate_padded_array(column_count, np.int64),
        )
        target = _evaluate_globals.bind(sweep)
        hyperparameters = HyperparameterState(context, target, sweep.evaluation)
        steps = []
        for stream_id in self.stream_ids.tolist():
            steps += [
                _update_locals.bind(stream_id, sweep, candidates),
                hyperparameters.bind_step(stream_id + 1),
                _draw_subset.bind(stream_id + 2, sweep),
            ]
        steps += AssignmentKernel(self.constrain, False).init_state(context).steps
        registers: Registers = context.get_registers(self.density.program)

        def evaluate_priors(position: Floats) -> LocalPriors:
            registers.inputs[:] = position
            registers.run(registers.prologue, registers.body)
            is_used = sweep.local_counts > 0
            log_variances = -np.log(per_column[1, is_used])
            information = noise_precision * np.square(row_weights).mean() * squared_norms
            log_prior = float((per_column[0, is_used] + 0.5 * log_variances).sum())
            return LocalPriors(
                log_prior, log_variances, log_variances + np.log(information[is_used])
            )

        return KernelState(
            steps,
            parameters=flow,
            children={"hyperparameters": hyperparameters},
            initialize=lambda: self.transform.unconstrain_position(context.chain),
            adaptation=LocalFlowAdaptation(
                context.chain, density.state_indices, flow, evaluate_priors
            ),
        )

    def _split_outputs(self, density: DensityFunction) -> tuple[Floats, Floats, Floats]:
        end = 4 * len(self.design)
        per_column, scalars, per_row = np.split(density.outputs, [end, end + 2])
        return per_column.reshape(4, -1), scalars.reshape(2, 1), per_row.reshape(2, -1)


class _Sweep(NamedTuple):
    density: DensityFunction
    regression: Regression
    evaluation: Evaluation
    flow: LocalFlow
    global_count: int
    local_columns: Ints
    local_counts: Ints  # of each column
    variable_indices: Ints
    unweighted_design: Floats
    has_row_weights: bool
    row_weights: Floats
    squared_norms: Floats  # ‖Xⱼ‖²
    position: Floats  # (u, v) before the update of u
    invariants: Floats  # w
    coefficients: Floats  # b at `position`
    precisions: Floats  # q at `position`
    roles: Ints  # of each coefficient in the update of u
    moved_coefficients: Floats
    has_row_form: bool
    uses_row_form: Ints
    factor_size: int
    factors: Floats  # two, as `Evaluation` describes


class _Candidates(NamedTuple):
    steps: Floats  # between consecutive candidates, for each element of v
    coordinates: Floats  # (candidate, element of v)
    outputs: Floats  # (candidate, r or q or l, column)
    exponents: Floats  # for one column
    cumulative_weights: Floats
    selected: Ints  # the candidate of each column


@native_function
def _update_locals(rng_stream_id: int, sweep: _Sweep, candidates: _Candidates) -> int:
    density, regression, b = sweep.density, sweep.regression, sweep.coefficients
    rng, state = derive_rng(density.context, rng_stream_id), cast_to_floats(density.context[STATE])
    count, local_count = regression.column_count, density.size - sweep.global_count
    v = offset_pointer(sweep.position, sweep.global_count)
    load_position(density, sweep.position)
    flow, exponent = sweep.flow, rng.random()
    step_factor = _MIN_STEP_FACTOR + _STEP_FACTOR_RANGE * rng.random()
    for group in range(flow.group_count):
        # A large coefficient determines vⱼ to within about 1, however widely the others spread.
        step_size = step_factor * flow.spreads[group] ** exponent
        for i in range(flow.group_starts[group], flow.group_starts[group + 1]):
            candidates.steps[i] = math.copysign(step_size, rng.random() - 0.5)
    rank = int(_CANDIDATE_COUNT * rng.random())
    for k in range(_CANDIDATE_COUNT):
        coordinates = offset_pointer(candidates.coordinates, k * local_count)
        copy_values(v, coordinates, local_count)
        add_scaled(coordinates, float(k - rank), candidates.steps, local_count)
        copy_values(coordinates, offset_pointer(density.inputs, sweep.global_count), local_count)
        run_routine(density.body)
        copy_values(density.outputs, offset_pointer(candidates.outputs, 3 * k * count), 3 * count)
        if k == rank:
            for j in range(count):
                b[j] = state[sweep.variable_indices[j]] * density.outputs[3 * count + j]
    if sweep.has_row_weights:
        _weight_rows(sweep)
    collapsed.compute_residual(regression, b)
    phi, residual = regression.noise_precision[0], regression.residual
    for j in range(count):
        column, precision = collapsed.get_column(regression, j), phi * sweep.squared_norms[j]
        score = phi * dot(column, residual, regression.row_count) + precision * b[j]
        k = candidates.selected[j] = _select_candidate(candidates, count, j, score, precision, rng)
        outputs = offset_pointer(candidates.outputs, 3 * k * count + j)
        variance = 1.0 / (precision + outputs[count])
        mean = variance * (score + outputs[2 * count])
        value = mean + math.sqrt(variance) * draw_standard_normal(rng)
        add_scaled(residual, b[j] - value, column, regression.row_count)
        b[j] = value
    for i in range(local_count):
        v[i] = candidates.coordinates[candidates.selected[sweep.local_columns[i]] * local_count + i]
    apply_flow(flow, sweep.position, v, sweep.invariants, True)
    _select_subset(sweep)
    copy_values(sweep.position, sweep.evaluation.position, sweep.global_count)
    sweep.evaluation.log_density[0] = _integrate_subset(sweep, sweep.evaluation.accepted_buffer[0])
    return 0


@jit_helper
def _weight_rows(sweep: _Sweep) -> None:
    size = sweep.regression.row_count
    for j in range(sweep.regression.column_count):
        column = collapsed.get_column(sweep.regression, j)
        for i in range(size):
            column[i] = sweep.unweighted_design[j * size + i] * sweep.row_weights[i]
        sweep.squared_norms[j] = dot(column, column, size)


@jit_helper(forceinline=True)
def _select_candidate(
    candidates: _Candidates,
    column_count: int,
    column: int,
    score: float,
    precision: float,
    rng: np.random.Generator,
) -> int:
    exponents, weights = candidates.exponents, candidates.cumulative_weights
    max_exponent, total = -math.inf, 0.0
    for k in range(_CANDIDATE_COUNT):
        outputs = offset_pointer(candidates.outputs, 3 * k * column_count + column)
        variance = 1.0 / (precision + outputs[column_count])
        exponent = outputs[0] + 0.5 * variance * (score + outputs[2 * column_count]) ** 2
        is_valid = abs(exponent) < math.inf and variance > 0.0
        exponents[k] = exponent if is_valid else -math.inf
        weights[k] = math.sqrt(variance) if is_valid else 0.0
        max_exponent = max(max_exponent, exponents[k])
    for k in range(_CANDIDATE_COUNT):
        weights[k] *= vector_math.exp(exponents[k] - max_exponent)
    for k in range(_CANDIDATE_COUNT):
        total += weights[k]
        weights[k] = total
    threshold, selected = total * rng.random(), 0
    for k in range(_CANDIDATE_COUNT - 1):
        selected += weights[k] <= threshold
    return selected


@jit_helper
def _move_globals(sweep: _Sweep, u: Floats) -> float:
    """Evaluate the program at `u` and the v that follows it. Return log |dv/dw|."""
    density, count = sweep.density, sweep.global_count
    copy_values(u, density.inputs, count)
    v = offset_pointer(density.inputs, count)
    log_jacobian = apply_flow(sweep.flow, u, sweep.invariants, v, False)
    run_routine(density.body)
    return log_jacobian


@jit_helper
def _select_subset(sweep: _Sweep) -> None:
    """Select A and the form from quantities that the update of u leaves unchanged."""
    regression, count = sweep.regression, sweep.regression.column_count
    ratios, q = regression.column_weights, regression.precisions
    _move_globals(sweep, sweep.flow.reference)
    for j in range(count):
        ratios[j] = regression.noise_precision[0] * sweep.squared_norms[j] / q[j]
    threshold, size = 0.5 * _MIN_VARIANCE_RATIO, count
    while size > _MAX_SUBSET_SIZE:
        threshold, size = 2.0 * threshold, 0
        for j in range(count):
            size += ratios[j] > threshold
    uses_row_form = sweep.has_row_form and threshold > _MAX_VARIANCE_RATIO
    sweep.uses_row_form[0], size = uses_row_form, 0
    _move_globals(sweep, sweep.position)
    for j in range(count):
        is_member = ratios[j] > threshold or count <= _MAX_SUBSET_SIZE
        is_member = ratios[j] < _MAX_ROW_FORM_RATIO if uses_row_form else is_member
        has_locals = sweep.local_counts[j] > 0
        regression.subset[size], size = j, size + is_member
        regression.gram_variances[j] = 1.0 / q[j] if is_member and has_locals else 0.0
        role = _RESCALED if has_locals and not uses_row_form else _FIXED
        sweep.precisions[j], sweep.roles[j] = q[j], _INTEGRATED if is_member else role
    regression.subset_size[0] = size
    if uses_row_form:
        collapsed.compute_row_gram(regression)
    else:
        collapsed.compute_column_gram(regression)


@jit_helper
def _move_coefficients(sweep: _Sweep) -> float:
    """Move to `evaluation.position`. Return r₀ + Σ rⱼ, plus the log Jacobians of v and b."""
    outputs, count = sweep.density.outputs, sweep.regression.column_count
    total = _move_globals(sweep, sweep.evaluation.position)
    total += outputs[4 * count]
    for j in range(count):
        role, ratio = sweep.roles[j], sweep.precisions[j] / outputs[count + j]
        # The integral is the same from any bⱼ, but a large qⱼbⱼ² would cancel in it.
        ratio = ratio if role == _RESCALED or (role == _INTEGRATED and ratio < 1.0) else 1.0
        sweep.moved_coefficients[j] = sweep.coefficients[j] * math.sqrt(ratio)
        log_jacobian = 0.5 * vector_math.log(ratio if role == _RESCALED else 1.0)
        sweep.regression.column_weights[j] = outputs[j] + log_jacobian
    for j in range(count):
        total += sweep.regression.column_weights[j]
    return float(total)


@jit_helper
def _integrate_subset(sweep: _Sweep, buffer_index: int) -> float:
    factor = offset_pointer(sweep.factors, buffer_index * sweep.factor_size)
    total = _move_coefficients(sweep)
    if sweep.uses_row_form[0]:
        return total + collapsed.integrate_rows(sweep.regression, sweep.moved_coefficients, factor)
    return total + collapsed.integrate_columns(sweep.regression, sweep.moved_coefficients, factor)


@native_function
def _evaluate_globals(sweep: _Sweep) -> int:
    evaluation = sweep.evaluation
    evaluation.log_density[0] = _integrate_subset(sweep, 1 - evaluation.accepted_buffer[0])
    return 0


@native_function
def _draw_subset(rng_stream_id: int, sweep: _Sweep) -> int:
    density, regression, b = sweep.density, sweep.regression, sweep.moved_coefficients
    rng, state = derive_rng(density.context, rng_stream_id), cast_to_floats(density.context[STATE])
    factor = offset_pointer(sweep.factors, sweep.evaluation.accepted_buffer[0] * sweep.factor_size)
    _move_coefficients(sweep)
    if abs(sweep.evaluation.log_density[0]) < math.inf:  # otherwise the factorisation failed
        if sweep.uses_row_form[0]:
            collapsed.draw_rows(regression, b, factor, rng)
        else:
            collapsed.draw_columns(regression, b, factor, rng)
    for j in range(regression.column_count):
        state[sweep.variable_indices[j]] = b[j] / density.outputs[3 * regression.column_count + j]
    for i in range(density.size):
        state[density.state_indices[i]] = density.inputs[i]
    return 0
