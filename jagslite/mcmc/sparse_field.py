"""The joint update of a sparse normal field x and its hyperparameters u, under any likelihood.

`field_approximation` gives x = m̃(u) + W(u)Pz, in which z is nearly N(0, I) whatever u is. The
exact density of u and z is φ(z)·w(u, z), with w = π(u, x)/q(x | u). One iteration has two parts.
    1. With z fixed, u is updated by `hyperparameters` with the target w, so the field moves with
       its scales (Knorr-Held and Rue 2002; Christensen, Roberts and Sköld 2006).
    2. With u fixed, z is updated by `split_hamiltonian`, with the momentum p ~ N(0, P).
A poor approximation slows the chain, but does not change its stationary distribution.
"""

import math
from typing import NamedTuple

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.density.transform import Transform
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import (
    Floats,
    Ints,
    allocate_padded_array,
    cast_to_floats,
    offset_pointer,
)
from jagslite.jit.random_streams import ADAPTING, ITERATION, STATE, derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc import split_hamiltonian
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.density_function import DensityFunction, DensityProgram, copy_values
from jagslite.mcmc.field_approximation import (
    FieldSystem,
    LikelihoodFit,
    LikelihoodMoments,
    add_constraint_noise,
    factorize_field,
    project_onto_constraints,
    update_likelihood_fit,
)
from jagslite.mcmc.hyperparameters import Evaluation, HyperparameterState, allocate_evaluation
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionKernel, allocate_scalar
from jagslite.numerics import sparse_cholesky
from jagslite.numerics.vector_operations import add_scaled, dot

STREAM_COUNT = 3
_TARGET_ACCEPTANCE_RATE = 0.8
_MAX_NEWTON_COUNT, _MAX_HALVING_COUNT, _MIN_NEWTON_GAIN = 100, 40, 0.01
# The likelihood's moments are updated in each of the first iterations, and then periodically. An
# update has the weight `_FORGETTING / (_FORGETTING + the number of earlier updates)`.
_FREQUENT_FIT_ITERATION_COUNT, _FIT_PERIOD, _FORGETTING = 60, 4, 3.0


class SparseFieldKernel(NamedTuple):
    transform: Transform | None  # of the hyperparameters, if there are any
    constrain: Program | None  # sets them from their coordinates u
    density: DensityProgram  # from the field's variables to log π, with u from the chain's state
    entries: DensityProgram  # from u to the entries of Q and Qm
    pattern: sparse_cholesky.CholeskyPattern
    # The index in x of each variable, and then of the auxiliary element of each constraint, which
    # has the coefficient 1 in its own row of A and 0 in the others.
    field_indices: Ints
    constraint_rows: Floats
    constraint_values: Floats
    predictors: DensityProgram
    likelihood: DensityProgram
    coefficient_indices: Ints
    first_stream_id: int
    # Redraws the mixing variables of terms that are scale mixtures of normal ones.
    scale_kernel: TransitionKernel | None = None
    scale_indices: Ints | None = None  # of those variables in the chain's state

    def init_state(self, context: KernelContext) -> KernelState:
        pattern, entries = self.pattern, self.entries.bind(context)
        size, constraint_count = pattern.size, len(self.constraint_values)
        system = FieldSystem(
            size,
            pattern.layout,
            pattern.entry_count,
            pattern.solution_size,
            entries,
            constraint_count,
            self.constraint_rows,
            self.constraint_values,
            constraint_offsets=allocate_padded_array(constraint_count),
            scratch=allocate_padded_array(size),
        )
        moments = LikelihoodMoments(*allocate_padded_array(3 * self.likelihood.size).reshape(3, -1))
        fit = LikelihoodFit(
            self.predictors.bind(context),
            self.likelihood.bind(context),
            self.coefficient_indices,
            moments,
            gradient=allocate_padded_array(self.likelihood.size),
        )
        buffer_size = pattern.solution_size + constraint_count * size
        parameters = FieldParameters(step_size=allocate_scalar(split_hamiltonian.INITIAL_STEP_SIZE))
        field = _Field(
            system,
            self.density.bind(context),
            self.field_indices,
            allocate_evaluation(entries.size),
            buffer_size,
            allocate_padded_array(2 * buffer_size),
            allocate_scalar(False),
            self.scale_kernel is None,
            *allocate_padded_array(4 * size).reshape(4, size),
        )
        target = _evaluate_hyperparameters.bind(field)
        hyperparameters = HyperparameterState(context, target, field.evaluation)
        stream_id = self.first_stream_id
        steps = [
            *(self.scale_kernel.init_state(context).steps if self.scale_kernel else ()),
            _whiten_field.bind(stream_id, field, fit),
            hyperparameters.bind_step(stream_id + 1),
            _step_field.bind(stream_id + 2, field, parameters, context.info.log_density),
        ]
        if self.constrain:
            steps += AssignmentKernel(self.constrain, False).init_state(context).steps

        def initialize() -> None:
            if self.transform:
                self.transform.unconstrain_position(context.chain)
            if self.scale_kernel:
                context.chain.state[self.scale_indices] = 1.0
            _find_mode(stream_id, field, fit)

        return KernelState(
            steps,
            parameters=parameters,
            warmup=moments,
            children={"hyperparameters": hyperparameters},
            initialize=initialize,
        )


class FieldParameters(NamedTuple):
    step_size: Floats  # the largest ε


class _Field(NamedTuple):
    system: FieldSystem
    density: DensityFunction
    field_indices: Ints
    evaluation: Evaluation
    buffer_size: int
    buffers: Floats  # two, as `Evaluation` describes
    has_factor: Ints  # the accepted buffer belongs to `evaluation.position`
    can_reuse_factor: bool  # in the next iteration
    z: Floats
    x: Floats
    momentum: Floats
    force: Floats  # ∇log w


@jit_helper(forceinline=True)
def _get_accepted_buffer(field: _Field) -> Floats:
    index = field.evaluation.accepted_buffer[0]
    buffer: Floats = offset_pointer(field.buffers, index * field.buffer_size)
    return buffer


@jit_helper
def _load_hyperparameters(field: _Field) -> bool:
    """Copy u from the chain's state. Returns whether `evaluation` already held those values."""
    entries, position = field.system.entries, field.evaluation.position
    state, is_unchanged = cast_to_floats(entries.context[STATE]), True
    for i in range(entries.size):
        is_unchanged &= position[i] == state[entries.state_indices[i]]
        position[i] = state[entries.state_indices[i]]
    return is_unchanged


@jit_helper
def _condition_density(field: _Field) -> None:
    """Write `evaluation.position` to the chain's state, and run the density's prologue."""
    entries = field.system.entries
    state = cast_to_floats(entries.context[STATE])
    for i in range(entries.size):
        state[entries.state_indices[i]] = field.evaluation.position[i]
    run_routine(field.density.prologue)


@jit_helper
def _set_inputs(field: _Field, buffer: Floats, z: Floats) -> float:
    """Set the density's inputs to m̃ + WPz, and return ‖Pz‖²."""
    system, x = field.system, field.x
    copy_values(z, x, system.size)
    project_onto_constraints(system, buffer, x)
    squared_norm = dot(x, x, system.size)
    sparse_cholesky.multiply_root(system.layout, buffer, x)
    for i in range(field.density.size):
        field.density.inputs[i] = buffer[field.field_indices[i]] + x[field.field_indices[i]]
    return squared_norm


@jit_helper
def _store_inputs(density: DensityFunction) -> None:
    state = cast_to_floats(density.context[STATE])
    for i in range(density.size):
        state[density.state_indices[i]] = density.inputs[i]


@jit_helper
def _compute_log_weight(field: _Field, buffer: Floats) -> float:
    """Return log w at `field.z` and `evaluation.position`, whose approximation is in `buffer`."""
    squared_norm = _set_inputs(field, buffer, field.z)
    _condition_density(field)
    run_routine(field.density.body)
    return float(field.density.outputs[0] + 0.5 * (squared_norm - buffer[field.system.size]))


@native_function
def _evaluate_hyperparameters(field: _Field) -> int:
    evaluation = field.evaluation
    buffer = offset_pointer(field.buffers, (1 - evaluation.accepted_buffer[0]) * field.buffer_size)
    factorize_field(field.system, evaluation.position, buffer)
    evaluation.log_density[0] = _compute_log_weight(field, buffer)
    return 0


@native_function
def _whiten_field(rng_stream_id: int, field: _Field, fit: LikelihoodFit) -> int:
    """Compute z and log w from the chain's state, drawing the part of z that x does not use."""
    system, density, z = field.system, field.density, field.z
    context, buffer = density.context, _get_accepted_buffer(field)
    rng, state = derive_rng(context, rng_stream_id), cast_to_floats(context[STATE])
    has_factor = _load_hyperparameters(field) and field.has_factor[0] != 0
    late_count = max(context[ITERATION] - _FREQUENT_FIT_ITERATION_COUNT, 0)
    if context[ADAPTING] and late_count % _FIT_PERIOD == 0:
        update_count = context[ITERATION] - late_count + late_count // _FIT_PERIOD
        update_likelihood_fit(fit, _FORGETTING / (_FORGETTING + update_count), rng)
        has_factor = False
    if not has_factor:
        run_routine(system.entries.prologue)
        factorize_field(system, field.evaluation.position, buffer)
        field.has_factor[0] = field.can_reuse_factor
    for i in range(system.size):
        z[i] = 0.0
    for i in range(density.size):
        z[field.field_indices[i]] = state[density.state_indices[i]]
    for k in range(system.constraint_count):
        total = dot(offset_pointer(system.constraint_rows, k * system.size), z, system.size)
        z[field.field_indices[density.size + k]] = system.constraint_values[k] - total
    add_scaled(z, -1.0, buffer, system.size)
    sparse_cholesky.multiply_inverse_root(system.layout, buffer, z)
    add_constraint_noise(system, buffer, z, rng)
    field.evaluation.log_density[0] = _compute_log_weight(field, buffer)
    return 0


@jit_helper
def _compute_force(field: _Field, buffer: Floats) -> float:
    """Set `field.force` at `field.z`, and return log π."""
    system, density, force = field.system, field.density, field.force
    _set_inputs(field, buffer, field.z)
    run_routine(density.differentiate)
    for i in range(system.size):
        force[field.field_indices[i]] = density.gradient[i] if i < density.size else 0.0
    sparse_cholesky.multiply_transposed_root(system.layout, buffer, force)
    add_scaled(force, 1.0, field.z, system.size)
    project_onto_constraints(system, buffer, force)
    return float(density.outputs[0])


@native_function
def _step_field(
    rng_stream_id: int, field: _Field, parameters: FieldParameters, final_log_density: Floats
) -> int:
    system, density, z, momentum = field.system, field.density, field.z, field.momentum
    size, buffer = system.size, _get_accepted_buffer(field)
    rng = derive_rng(density.context, rng_stream_id)
    _condition_density(field)
    project_onto_constraints(system, buffer, z)
    log_density = final_log_density[0] = _compute_force(field, buffer)
    if not abs(log_density) < math.inf:  # the factorisation failed, so x keeps its value
        return 0
    _store_inputs(density)
    for i in range(size):
        momentum[i] = draw_standard_normal(rng)
    project_onto_constraints(system, buffer, momentum)
    initial_energy = 0.5 * dot(momentum, momentum, size) - log_density

    trajectory = split_hamiltonian.draw_trajectory(parameters.step_size[0], rng)
    for _ in range(trajectory.step_count):
        split_hamiltonian.start_step(z, momentum, field.force, size, trajectory.step_size)
        log_density = _compute_force(field, buffer)
        add_scaled(momentum, 0.5 * trajectory.step_size, field.force, size)
        if not abs(log_density) < math.inf:
            break
    error = 0.5 * dot(momentum, momentum, size) - log_density - initial_energy
    acceptance_rate = split_hamiltonian.compute_acceptance_rate(error)
    if rng.random() < acceptance_rate:
        _store_inputs(density)
        final_log_density[0] = log_density
    if density.context[ADAPTING]:
        rate_error = acceptance_rate - _TARGET_ACCEPTANCE_RATE
        split_hamiltonian.adapt_step_size(parameters.step_size, trajectory, rate_error)
    return 0


@native_function
def _find_mode(rng_stream_id: int, field: _Field, fit: LikelihoodFit) -> int:
    """Move x to its mode given u, by Newton's method with step halving, and fit g and h there."""
    system, density, buffer = field.system, field.density, _get_accepted_buffer(field)
    rng, state = derive_rng(density.context, rng_stream_id), cast_to_floats(density.context[STATE])
    _load_hyperparameters(field)
    run_routine(density.prologue)
    for i in range(density.size):
        density.inputs[i] = state[density.state_indices[i]]
    run_routine(density.body)
    for _ in range(_MAX_NEWTON_COUNT):
        log_density = density.outputs[0]
        update_likelihood_fit(fit, 1.0, rng)
        run_routine(system.entries.prologue)
        factorize_field(system, field.evaluation.position, buffer)
        for halving_count in range(_MAX_HALVING_COUNT):
            for i in range(density.size):
                value = state[density.state_indices[i]]
                step = buffer[field.field_indices[i]] - value
                density.inputs[i] = value + step * 0.5**halving_count
            run_routine(density.body)
            if density.outputs[0] > log_density:
                _store_inputs(density)
                break
        if not density.outputs[0] > log_density + _MIN_NEWTON_GAIN:
            break
    return 0
