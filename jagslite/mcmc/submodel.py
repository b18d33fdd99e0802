"""One submodel of `model_jump`: its own sampler, and the map that standardises its coordinates.

The map is u = m + S(I + Σᵣ cᵣvᵣvᵣᵀ)ε, with a diagonal S and orthonormal vᵣ. It is the symmetric
square root of the covariance that `adaptation.mass_matrix` estimates, so a parameter that several
submodels have in common keeps nearly the same quantile in all of them.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit import blas
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, offset_pointer
from jagslite.jit.random_streams import ADAPTING, ITERATION, STATE
from jagslite.mcmc.adaptation.mass_matrix import estimate_correction, estimate_scales
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.composite import StepTable, build_cycle, build_step_table, run_steps
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import (
    Adaptation,
    AdaptationWindow,
    KernelContext,
    KernelState,
    TransitionKernel,
    allocate_scalar,
)
from jagslite.numerics.vector_operations import add_scaled, dot

_HISTORY_LENGTH, _MIN_DRAW_COUNT = 500, 10
_MAX_RANK, _MIN_VARIANCE_RATIO = 48, 1.1
_MAX_SMALL_SIZE = 16  # up to which BLAS uses one thread anyway
_START_COUNT, _MAX_START_SCALE = 2000, 1000.0  # of the random search for a positive density


class SubmodelKernel(NamedTuple):
    """The defaults describe a submodel in which every unknown node is integrated out."""

    log_constant: float  # completes `density` to the joint density of the submodel and its u
    density: DensityProgram
    export: Program  # sets the model's variables, and draws those that the density omits
    fixed_values: Floats  # of the variables that `export` stores; NaN where they are not constant
    has_gradient: bool = False
    kernels: tuple[TransitionKernel, ...] = ()
    inverse: Program | None = None  # computes u from the submodel's variables
    copy_indices: Ints = NO_NODES  # of those variables, in the chain's state
    original_indices: Ints = NO_NODES  # of the model's variables that they are copies of
    coordinate_keys: Ints = NO_NODES  # equal for coordinates that replace the same variable


class AffineMap(NamedTuple):
    mean: Floats
    scales: Floats
    rank: Ints
    directions: Floats  # (direction, coordinate)
    corrections: Floats
    log_determinant: Floats


class SubmodelWarmup(NamedTuple):
    is_started: Ints  # a position of positive density was found, so warm-up can run there
    history: Floats  # a ring buffer of the variables, which stay valid if u is redefined


class _Transport(NamedTuple):
    density: DensityFunction
    affine_map: AffineMap
    position: Floats
    own_residuals: Floats
    residual_indices: Ints  # of the coordinates in `residuals`
    residuals: Floats  # ε of all the submodels


class SubmodelState(KernelState):
    """Its one step updates the submodel's variables."""

    parameters: AffineMap
    warmup: SubmodelWarmup

    def __init__(
        self,
        kernel: SubmodelKernel,
        context: KernelContext,
        residual_indices: Ints,
        residuals: Floats,
        log_weight: Floats,
        is_started: Ints,
    ) -> None:
        size, max_rank = kernel.density.size, min(kernel.density.size, _MAX_RANK)
        self._kernel, self._context, self._density = kernel, context, kernel.density.bind(context)
        affine_map = AffineMap(
            np.zeros(size),
            np.ones(size),
            allocate_scalar(0),
            np.zeros((max_rank, size)),
            np.zeros(max_rank),
            allocate_scalar(0.0),
        )
        warmup = SubmodelWarmup(is_started, np.zeros((_HISTORY_LENGTH, len(kernel.copy_indices))))
        sampler = build_cycle(
            {f"kernel{k}": each.init_state(context) for k, each in enumerate(kernel.kernels)}
        )
        for _, state in sampler.iterate_states():
            if state.adaptation:
                state.adaptation = _ConditionalAdaptation(state.adaptation, warmup.is_started)
        transport = _Transport(
            self._density, affine_map, np.zeros(size), np.zeros(size), residual_indices, residuals
        )
        self.standardize = _standardize_position.bind(transport)
        self.evaluate = _evaluate_weight.bind(transport, kernel.log_constant, log_weight)
        (self.export,) = AssignmentKernel(kernel.export, False).init_state(context).steps
        self.store_routine = self._density.store
        step = _step_submodel.bind(
            context.chain.buffer,
            build_step_table(sampler),
            kernel.copy_indices,
            len(kernel.copy_indices),
            warmup.history,
        )
        super().__init__([step], parameters=affine_map, warmup=warmup, children={"block": sampler})

    def find_start(self) -> None:
        """Start at the model's initial values or, if they are invalid here, at a random point."""
        kernel, chain = self._kernel, self._context.chain
        if kernel.inverse is None:
            self.warmup.is_started[0] = math.isfinite(kernel.log_constant)
            return
        inverse = self._context.get_registers(kernel.inverse)
        density = self._context.get_registers(kernel.density.program)
        inverse.inputs[:] = chain.state[kernel.original_indices]
        density.inputs[:] = inverse.run(inverse.prologue, inverse.body)
        density.run(density.prologue)
        rng = np.random.default_rng(chain.key % 2**63)
        for attempt in range(_START_COUNT):
            if np.isfinite(density.run(density.body)).all():
                self.warmup.is_started[0] = True
                break
            scale = _MAX_START_SCALE ** (rng.random() * attempt / _START_COUNT)
            density.inputs[:] = scale * rng.standard_normal(kernel.density.size)
        density.run(density.store)
        if chain.central_state is not None:
            chain.central_state[kernel.copy_indices] = chain.state[kernel.copy_indices]

    def fit_map(self, iteration: int) -> float:
        """Fit the map to the later warm-up draws, and return an estimate of the log mass."""
        kernel, affine_map, size = self._kernel, self.parameters, self._kernel.density.size
        if not self.warmup.is_started[0]:
            return -math.inf
        if kernel.inverse is None:
            return kernel.log_constant
        count = min(iteration // 2, _HISTORY_LENGTH)
        variables = self.warmup.history[(iteration - np.arange(count)) % _HISTORY_LENGTH]
        inverse, rows = self._context.get_registers(kernel.inverse), np.zeros((count, 2 * size + 1))
        inverse.run(inverse.prologue)
        _evaluate_history(
            self._density, kernel.has_gradient, inverse.body, inverse.inputs, inverse.outputs,
            variables, variables.shape[1], count, rows,
        )  # fmt: skip
        rows = rows[np.isfinite(rows).all(axis=1)]
        draws, gradients, log_densities = rows[:, :size], rows[:, size:-1], rows[:, -1]
        if len(rows) < _MIN_DRAW_COUNT or not np.ptp(draws, axis=0).all():
            return math.nan
        mean = draws.mean(axis=0)
        with blas.limit_to_one_thread() if size > _MAX_SMALL_SIZE else contextlib.nullcontext():
            try:
                scales, (directions, corrections) = _fit_covariance(
                    draws - mean, gradients if kernel.has_gradient else None
                )
            except np.linalg.LinAlgError:
                return math.nan
        rank = affine_map.rank[0] = len(corrections)
        affine_map.mean[:], affine_map.scales[:] = mean, scales
        affine_map.directions[:rank], affine_map.corrections[:rank] = directions, corrections
        affine_map.log_determinant[0] = np.log(scales).sum() + np.log1p(corrections).sum()
        entropy = affine_map.log_determinant[0] + 0.5 * size * math.log(2 * math.pi * math.e)
        return float(kernel.log_constant + log_densities.mean() + entropy)


def _fit_covariance(
    deviations: Floats, gradients: Floats | None
) -> tuple[Floats, tuple[Floats, Floats]]:
    """Without `gradients`, use those of the normal density that has the sample covariance."""
    scales = deviations.std(axis=0)
    if gradients is None:
        scaled = deviations / scales
        gradients = -scaled @ np.linalg.pinv(scaled.T @ scaled / len(scaled)) / scales
    scales = estimate_scales(deviations, gradients, scales)
    return scales, estimate_correction(
        deviations / scales, gradients * scales, _MAX_RANK, _MIN_VARIANCE_RATIO
    )


class _ConditionalAdaptation(NamedTuple):
    adaptation: Adaptation
    is_enabled: Ints

    def update_parameters(self, window: AdaptationWindow) -> None:
        if self.is_enabled[0]:
            self.adaptation.update_parameters(window)


@native_function
def _step_submodel(
    context: Ints, steps: StepTable, state_indices: Ints, variable_count: int, history: Floats
) -> int:
    run_steps(steps)
    if context[ADAPTING]:
        state = cast_to_floats(context[STATE])
        row = offset_pointer(history, context[ITERATION] % _HISTORY_LENGTH * variable_count)
        for i in range(variable_count):
            row[i] = state[state_indices[i]]
    return 0


@jit_helper
def _multiply_correction(affine_map: AffineMap, x: Floats, size: int, is_inverse: bool) -> None:
    """x ← (I + Σ cvvᵀ)x, or the inverse of that."""
    for r in range(affine_map.rank[0]):
        direction, c = offset_pointer(affine_map.directions, r * size), affine_map.corrections[r]
        factor = -c / (1.0 + c) if is_inverse else c
        add_scaled(x, factor * dot(direction, x, size), direction, size)


@native_function
def _standardize_position(transport: _Transport) -> int:
    """Write ε of the submodel's current u to the shared residuals."""
    density, affine_map, position, own_residuals, residual_indices, residuals = transport
    load_position(density, position)
    for i in range(density.size):
        own_residuals[i] = (position[i] - affine_map.mean[i]) / affine_map.scales[i]
    _multiply_correction(affine_map, own_residuals, density.size, True)
    for i in range(density.size):
        residuals[residual_indices[i]] = own_residuals[i]
    return 0


@native_function
def _evaluate_weight(transport: _Transport, log_constant: float, log_weight: Floats) -> int:
    """Evaluate the density at the u of the shared residuals, and write log w."""
    density, affine_map, _, own_residuals, residual_indices, residuals = transport
    size = density.size
    for i in range(size):
        own_residuals[i] = residuals[residual_indices[i]]
    log_normal = -0.5 * (dot(own_residuals, own_residuals, size) + size * math.log(2 * math.pi))
    _multiply_correction(affine_map, own_residuals, size, False)
    run_routine(density.prologue)
    for i in range(size):
        density.inputs[i] = affine_map.mean[i] + affine_map.scales[i] * own_residuals[i]
    run_routine(density.body)
    log_weight[0] = log_constant + density.outputs[0] + affine_map.log_determinant[0] - log_normal
    return 0


@native_function
def _evaluate_history(
    density: DensityFunction,
    has_gradient: bool,
    inverse_routine: Ints,
    inverse_inputs: Floats,
    inverse_outputs: Floats,
    variables: Floats,
    variable_count: int,
    row_count: int,
    rows: Floats,
) -> int:
    """Write u, its gradient and its log density for each row of `variables`."""
    size = density.size
    run_routine(density.prologue)
    for r in range(row_count):
        copy_values(offset_pointer(variables, r * variable_count), inverse_inputs, variable_count)
        run_routine(inverse_routine)
        row = offset_pointer(rows, r * (2 * size + 1))
        copy_values(inverse_outputs, row, size)
        copy_values(inverse_outputs, density.inputs, size)
        if has_gradient:
            run_routine(density.differentiate)
            copy_values(density.gradient, offset_pointer(row, size), size)
        else:
            run_routine(density.body)
        row[2 * size] = density.outputs[0]
    return 0
