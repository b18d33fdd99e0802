"""The joint update of a whitened Gaussian process z and the coordinates u of its covariance.

Under `planner.rules.dense_fields`, z is nearly N(0, I) whatever u is. A sweep has two parts.
    1. With z fixed, u is updated by `hyperparameters`. Each proposal factorises the matrices.
    2. With u fixed, z is updated by `split_hamiltonian`, with the factors of the accepted u.
Where the likelihood is far from normal, z restricts u. Warm-up therefore fits a first-order
autoregression with the coefficient ρ to the slowest coordinate, and makes the number of sweeps in
an iteration proportional to its autocorrelation time (1 + ρ)/(1 − ρ).
"""

import copy
import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.density.transform import Transform
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, cast_to_floats
from jagslite.jit.random_streams import ADAPTING, ITERATION, STATE, derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc import split_hamiltonian
from jagslite.mcmc.adaptation.history import History, get_latest_rows
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.density_function import DensityFunction, DensityProgram
from jagslite.mcmc.hyperparameters import Evaluation, HyperparameterState, allocate_evaluation
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar
from jagslite.mcmc.repetition import bind_repetition
from jagslite.numerics.vector_operations import add_scaled, dot

STREAM_COUNT = 2
_COORDINATES_PER_PROPOSAL = 2
# A gradient is cheap beside a factorisation, and a large variance needs smaller steps than the rest
# of the posterior. The step size therefore aims high, and from the given iteration adapts more and
# more slowly, so that it reflects all the values of u that the chain has visited.
_TARGET_ACCEPTANCE_RATE, _SLOW_ADAPTATION_ITERATION = 0.95, 100
_AUTOCORRELATION_LAG = 4
_FIRST_ESTIMATE_ITERATION = 200  # by which the proposal has been fitted twice
_TARGET_AUTOCORRELATION_TIME, _MAX_SWEEP_COUNT = 3.0, 12


class DenseFieldKernel(NamedTuple):
    transform: Transform  # of the variables in the covariance
    constrain: Program  # sets them from their coordinates u
    density: DensityProgram  # from z to log π. Its prologue reads u, and factorises the matrices.
    first_stream_id: int

    def init_state(self, context: KernelContext) -> KernelState:
        size, u = self.density.size, self.transform.u
        # A copy of the program shares its bytecode, but gets its own registers.
        second_density = self.density._replace(program=copy.copy(self.density.program))
        field = _Field(
            self.density.bind(context),
            second_density.bind(context),
            len(u),
            self.transform.dag.get_state_indices(u),
            allocate_evaluation(len(u)),
            *allocate_padded_array(2 * size).reshape(2, size),
        )
        parameters = DenseFieldParameters(
            allocate_scalar(split_hamiltonian.INITIAL_STEP_SIZE), sweep_count=allocate_scalar(1)
        )
        hyperparameters = HyperparameterState(
            context,
            _evaluate_hyperparameters.bind(field),
            field.evaluation,
            proposal_count=math.ceil(len(u) / _COORDINATES_PER_PROPOSAL),
        )
        stream_id, log_density = self.first_stream_id, context.info.log_density
        sweep = KernelState(
            [
                hyperparameters.bind_step(stream_id),
                _step_field.bind(stream_id + 1, field, parameters, log_density),
            ],
            children={"hyperparameters": hyperparameters},
        )
        return KernelState(
            [
                _load_hyperparameters.bind(field),
                bind_repetition(context, sweep, parameters.sweep_count),
                *AssignmentKernel(self.constrain, False).init_state(context).steps,
            ],
            parameters=parameters,
            children={"sweep": sweep},
            initialize=lambda: self.transform.unconstrain_position(context.chain),
            adaptation=_SweepAdaptation(hyperparameters.warmup, parameters.sweep_count),
        )


class DenseFieldParameters(NamedTuple):
    step_size: Floats  # the largest ε
    sweep_count: Ints


class _SweepAdaptation(NamedTuple):
    history: History  # of u, with a row for each sweep
    sweep_count: Ints

    def update_parameters(self, window: AdaptationWindow) -> None:
        if window.iteration < _FIRST_ESTIMATE_ITERATION:
            return
        draws = get_latest_rows(self.history, 3 * int(self.history.row_count[0]) // 4)
        jumps = draws[_AUTOCORRELATION_LAG:] - draws[:-_AUTOCORRELATION_LAG]
        correlations = 1 - np.square(jumps).mean(axis=0) / (2 * draws.var(axis=0))
        rho = np.fmax.reduce(correlations, initial=0.0) ** (1 / _AUTOCORRELATION_LAG)
        count = (1 + rho) / (1 - rho) / _TARGET_AUTOCORRELATION_TIME
        self.sweep_count[0] = np.clip(np.rint(count), 1, _MAX_SWEEP_COUNT)


class _Field(NamedTuple):
    first_density: DensityFunction  # with the second, the buffers that `Evaluation` describes
    second_density: DensityFunction
    coordinate_count: int
    coordinate_indices: Ints  # of u, in the chain's state
    evaluation: Evaluation
    momentum: Floats
    force: Floats  # ∇log w


@jit_helper(forceinline=True)
def _get_density(field: _Field, buffer_index: int) -> DensityFunction:
    return field.second_density if buffer_index else field.first_density


@jit_helper(forceinline=True)
def _exchange_with_state(field: _Field, density: DensityFunction) -> None:
    """Write `evaluation.position` to the chain's state, and read z from there into the inputs."""
    state = cast_to_floats(density.context[STATE])
    for i in range(field.coordinate_count):
        state[field.coordinate_indices[i]] = field.evaluation.position[i]
    for i in range(density.size):
        density.inputs[i] = state[density.state_indices[i]]


@jit_helper
def _evaluate_in_buffer(field: _Field, buffer_index: int) -> None:
    density = _get_density(field, buffer_index)
    _exchange_with_state(field, density)
    run_routine(density.prologue)
    run_routine(density.body)
    field.evaluation.log_density[0] = density.outputs[0]


@native_function
def _load_hyperparameters(field: _Field) -> int:
    state = cast_to_floats(field.first_density.context[STATE])
    for i in range(field.coordinate_count):
        field.evaluation.position[i] = state[field.coordinate_indices[i]]
    _evaluate_in_buffer(field, field.evaluation.accepted_buffer[0])
    return 0


@native_function
def _evaluate_hyperparameters(field: _Field) -> int:
    _evaluate_in_buffer(field, 1 - field.evaluation.accepted_buffer[0])
    return 0


@jit_helper
def _compute_force(density: DensityFunction, force: Floats) -> float:
    """Set `force` at the inputs z, and return log π."""
    run_routine(density.differentiate)
    for i in range(density.size):
        force[i] = density.gradient[i] + density.inputs[i]
    return float(density.outputs[0])


@native_function
def _step_field(
    rng_stream_id: int, field: _Field, parameters: DenseFieldParameters, final_log_density: Floats
) -> int:
    density = _get_density(field, field.evaluation.accepted_buffer[0])
    z, size, momentum, force = density.inputs, density.size, field.momentum, field.force
    rng, state = derive_rng(density.context, rng_stream_id), cast_to_floats(density.context[STATE])
    _exchange_with_state(field, density)
    log_density = field.evaluation.log_density[0] = _compute_force(density, force)
    for i in range(size):
        momentum[i] = draw_standard_normal(rng)
    initial_energy = 0.5 * dot(momentum, momentum, size) - log_density
    trajectory = split_hamiltonian.draw_trajectory(parameters.step_size[0], rng)
    for _ in range(trajectory.step_count):
        split_hamiltonian.start_step(z, momentum, force, size, trajectory.step_size)
        log_density = _compute_force(density, force)
        add_scaled(momentum, 0.5 * trajectory.step_size, force, size)
        if not abs(log_density) < math.inf:
            break
    error = 0.5 * dot(momentum, momentum, size) - log_density - initial_energy
    acceptance_rate = split_hamiltonian.compute_acceptance_rate(error)
    if rng.random() < acceptance_rate:
        for i in range(size):
            state[density.state_indices[i]] = z[i]
        field.evaluation.log_density[0] = log_density
    final_log_density[0] = field.evaluation.log_density[0]
    if density.context[ADAPTING]:
        weight = min(_SLOW_ADAPTATION_ITERATION / max(density.context[ITERATION], 1), 1.0)
        rate_error = weight * (acceptance_rate - _TARGET_ACCEPTANCE_RATE)
        split_hamiltonian.adapt_step_size(parameters.step_size, trajectory, rate_error)
    return 0
