"""Adaptation of NUTS: its initial position, step size, metric and parameterisation.

A compiled step follows each warm-up transition, to update the step size and record the draw. The
methods of `NutsAdaptation` run between windows.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.density.transform import Transform
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import ADAPTING, ITERATION
from jagslite.mcmc.adaptation import mass_matrix
from jagslite.mcmc.adaptation.config import AdaptationConfig
from jagslite.mcmc.adaptation.coordinate_groups import GroupRotation, estimate_group_rotation
from jagslite.mcmc.adaptation.curvature import find_ritz_directions, limit_scales
from jagslite.mcmc.adaptation.dual_averaging import (
    DualAveragingState,
    init_dual_averaging,
    update_dual_averaging,
)
from jagslite.mcmc.adaptation.history import History, allocate_history, append_row, get_latest_rows
from jagslite.mcmc.adaptation.mass_matrix import RunningMoments, update_scales_online
from jagslite.mcmc.adaptation.scale_collapse import maximize_without_collapse
from jagslite.mcmc.density_function import DensityProgram, copy_values
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar
from jagslite.mcmc.nuts import MAX_TREE_DEPTH, NutsParameters, NutsState, NutsTransition
from jagslite.numerics.optimization import (
    compute_gradient_scales,
    estimate_log_volume,
)

_MAX_INITIAL_GRADIENT = 1e20
_MIN_SCALE_RATIO = 1e-3  # of a scale before the initial optimisation to the one after it
# Under a metric that whitens the posterior, a good step size is a multiple of size^(−1/4).
_WHITENED_STEP_FACTOR, _MAX_WHITENED_STEP_SIZE = 1.2, 0.8


class WindowCounters(NamedTuple):
    transition_count: Ints
    leapfrog_count: Ints
    divergence_count: Ints


class NutsWarmup(NamedTuple):
    dual_averaging: DualAveragingState
    counters: WindowCounters  # of the current window
    moments: RunningMoments
    history: History  # each row is a draw followed by its gradient
    last_window_transition_count: Ints
    transition_cost: Floats  # in evaluations, from the latest window that had a transition


@native_function
def _adapt_after_transition(
    context: Ints,
    size: int,
    online_scale_iteration: int,
    transition: NutsTransition,
    parameters: NutsParameters,
    warmup: NutsWarmup,
) -> int:
    if not context[ADAPTING]:
        return 0
    counters = warmup.counters
    counters.transition_count[0] += 1
    counters.leapfrog_count[0] += transition.leapfrog_count[0]
    counters.divergence_count[0] += transition.is_divergent[0]
    parameters.step_size[0] = update_dual_averaging(
        warmup.dual_averaging, transition.acceptance_rate[0], float(counters.transition_count[0])
    )
    row = append_row(warmup.history)
    copy_values(transition.point.position, row, size)
    copy_values(transition.point.gradient, offset_pointer(row, size), size)
    if context[ITERATION] <= online_scale_iteration:
        draw_count = warmup.history.row_count[0]
        update_scales_online(parameters.metric.scales, size, warmup.moments, row, draw_count)
    return 0


class NutsAdaptation:
    """Adapts `nuts` for one chain. The step of `state` must follow each of its transitions."""

    def __init__(
        self,
        context: KernelContext,
        nuts: NutsState,
        density: DensityProgram,
        transform: Transform,
        standardize_effects: Program | None,
        config: AdaptationConfig,
    ) -> None:
        self._chain, self._nuts, self._transform = context.chain, nuts, transform
        self._config, self._state_indices = config, density.state_indices
        self._registers = context.get_registers(density.program)
        self._standardize = standardize_effects and Registers(standardize_effects, context.chain)
        self._is_latent = transform.mark_long_arrays(config.min_latent_array_size)
        self.size, self.metric = density.size, nuts.parameters.metric
        self._is_expensive = density.program.operand_count >= config.min_expensive_operand_count
        capacity = max(
            config.max_nuts_history_element_count // (2 * self.size), config.min_nuts_history_length
        )
        self.warmup = NutsWarmup(
            init_dual_averaging(config.initial_step_size, config.target_acceptance_rate),
            WindowCounters(*allocate_padded_array(3, np.int64)[:, None]),
            RunningMoments(*allocate_padded_array(4 * self.size).reshape(2, -1)),
            allocate_history(min(capacity, config.max_nuts_history_length), 2 * self.size),
            last_window_transition_count=allocate_scalar(0),
            transition_cost=allocate_scalar(math.inf),
        )
        self._step = _adapt_after_transition.bind(
            context.chain.buffer,
            self.size,
            config.online_scale_iteration,
            nuts.transition,
            nuts.parameters,
            self.warmup,
        )

    @property
    def state(self) -> KernelState:
        return KernelState([self._step], warmup=self.warmup, initialize=self._initialize_parameters)

    @property
    def position(self) -> Floats:
        return self._chain.state[self._state_indices]

    @property
    def transition_count(self) -> int:
        """The number of transitions in the last window."""
        return int(self.warmup.last_window_transition_count[0])

    @property
    def transition_cost(self) -> float:
        return float(self.warmup.transition_cost[0])

    @property
    def draws(self) -> Floats:
        """The draws of the last window."""
        return get_latest_rows(self.warmup.history, self.transition_count)[:, : self.size]

    @property
    def has_insufficient_draws(self) -> bool:
        """Whether the last window had too few transitions, as when proposals did its work."""
        required_count = min(self._chain.iteration // 4, self._config.sufficient_transition_count)
        return self.transition_count < max(required_count, 1)

    def run_prologue(self) -> None:
        """Condition the density on the current values of the variables outside the block."""
        self._registers.run(self._registers.prologue)

    def compute_gradient(self, position: Floats) -> Floats:
        """Return the gradient at `position`. Requires `run_prologue`."""
        self._registers.inputs[:] = position
        self._registers.run(self._registers.differentiate)
        return self._registers.gradient.copy()

    def optimize_initial_position(self) -> None:
        """Move the chain towards a mode, so that adaptation starts near the typical set."""
        config, registers, starts = self._config, self._registers, self._list_initial_positions()
        bounds = self._transform.dag.get_bounds(self._transform.source_variables)
        max_magnitude = np.abs(starts).max(axis=0, initial=config.max_optimized_magnitude)
        limit = np.where(np.isfinite(bounds).any(axis=0), max_magnitude, np.inf)

        def evaluate_clipped(position: Floats) -> tuple[float, Floats]:
            clipped = np.minimum(np.maximum(position, -limit), limit)
            gradient = self.compute_gradient(clipped)
            gradient[clipped != position] = 0.0
            return float(registers.outputs[0]), gradient

        self.run_prologue()
        optima = [
            maximize_without_collapse(evaluate_clipped, start, self._is_latent, limit < np.inf)
            for start in starts
        ]
        dispersed, central = optima[0], optima[-1]
        log_mass_difference = evaluate_clipped(central)[0] - evaluate_clipped(dispersed)[0]
        if (
            log_mass_difference > config.min_log_mass_difference
        ):  # a higher mode may be narrower, with less mass
            log_mass_difference += estimate_log_volume(evaluate_clipped, central)
            log_mass_difference -= estimate_log_volume(evaluate_clipped, dispersed)
        evaluate_clipped(
            central if log_mass_difference > config.min_log_mass_difference else dispersed
        )
        registers.run(registers.store)
        # Near a mode the gradient overstates the scales, and far from it understates them.
        scales, previous_scales = self.metric.scales, self.metric.scales.copy()
        self._set_scales_from_gradient()
        scales[:] = np.sqrt(scales * np.maximum(previous_scales, _MIN_SCALE_RATIO * scales))
        if self._is_expensive and self.size > config.max_gradient_fit_size:
            scales[:] = limit_scales(self.compute_gradient, self.position, scales)

    def end_window(self, window: AdaptationWindow) -> bool:
        """Set the step size and tree depth for the next window, and reset the counters.

        Returns whether the window had too many divergences, or a step size that collapsed.
        """
        config, warmup, parameters = self._config, self.warmup, self._nuts.parameters
        counters, averaging = warmup.counters, warmup.dual_averaging
        count = warmup.last_window_transition_count[0] = int(counters.transition_count[0])
        if count:
            warmup.transition_cost[0] = config.gradient_cost * counters.leapfrog_count[0] / count
        log_step_size = float(averaging.mean_log_step_size[0])
        if window.is_final and count < config.min_final_transition_count < window.iteration // 4:
            log_step_size = float(averaging.mu[0])
        is_diverging = (
            window.iteration >= config.divergence_check_iteration
            and int(counters.divergence_count[0]) > config.max_divergence_rate * count + 1
        )
        if is_diverging:
            averaging.target_acceptance_rate[0] = 1 - (1 - averaging.target_acceptance_rate[0]) / 2
            log_step_size -= config.log_step_size_reduction
        parameters.step_size[0] = math.exp(log_step_size)
        averaging.mu[0], averaging.mean_error[0] = log_step_size, 0.0
        for counter in counters:
            counter[0] = 0
        if window.is_final or window.iteration >= config.full_tree_depth_iteration:
            parameters.max_tree_depth[0] = MAX_TREE_DEPTH
        has_collapsed = math.exp(log_step_size) < config.min_step_size
        return is_diverging or (has_collapsed and window.iteration >= config.collapse_iteration)

    def update_metric(self, min_variance_ratio: float) -> bool:
        """Estimate the metric from the last window. Returns whether it reparameterised effects."""
        config, iteration, size = self._config, self._chain.iteration, self.size
        if self.has_insufficient_draws or iteration < config.online_scale_iteration:
            return False
        rows = get_latest_rows(self.warmup.history, self.transition_count)
        effects = self._transform.noncentering
        reparameterizes = effects is not None and (
            iteration <= config.last_reparameterization_iteration or effects.is_off_center(rows)
        )
        if reparameterizes:
            count = config.reevaluated_draws_per_coordinate * size
            count = max(count, config.min_reevaluated_draw_count)
            count = min(count, config.max_reevaluated_draw_count)
            rows = self._reparameterize(rows[-count:, :size], config.reparameterization_draw_count)
        if np.isfinite(rows).all():
            with contextlib.suppress(np.linalg.LinAlgError):
                self._estimate_metric(rows[:, :size], rows[:, size:], min_variance_ratio)
        return reparameterizes

    def _estimate_metric(self, draws: Floats, gradients: Floats, min_variance_ratio: float) -> None:
        scales, rotation = self.metric.scales, GroupRotation()
        gradients = mass_matrix.perturb_constant_gradients(gradients)
        is_rank_limited = self.size > self._config.max_metric_rank
        if is_rank_limited and self._is_expensive:
            rotation = estimate_group_rotation(draws, gradients)
            draws, gradients = rotation.apply_inverse(draws), rotation.apply_transpose(gradients)
            self._set_rotation(rotation)
        scales[:] = mass_matrix.estimate_scales(draws, gradients, scales)
        correction = self._estimate_correction(draws, gradients, rotation, min_variance_ratio)
        if is_rank_limited and len(directions := mass_matrix.select_long_directions(correction)):
            scales *= mass_matrix.estimate_residual_scales(
                draws / scales, gradients * scales, directions
            )
            correction = self._estimate_correction(draws, gradients, rotation, min_variance_ratio)
        self._set_correction(correction)

    def _estimate_correction(
        self, draws: Floats, gradients: Floats, rotation: GroupRotation, min_variance_ratio: float
    ) -> mass_matrix.LowRankCorrection:
        """`draws` and `gradients` are in the coordinates of `rotation`."""
        config, scales = self._config, self.metric.scales
        draws, gradients = draws / scales, gradients * scales
        arguments = draws, gradients, len(self.metric.corrections), min_variance_ratio
        leapfrog_count = self.transition_count * self.transition_cost / config.gradient_cost
        operand_count = self._registers.program.operand_count
        if (
            self.size < config.min_lanczos_size
            or leapfrog_count < config.min_lanczos_leapfrog_count
            or operand_count < config.min_lanczos_operand_count
        ):
            work = config.eigenproblem_work_ratio * leapfrog_count * operand_count
            dimension = max(round(work ** (1 / 3)), config.min_eigenproblem_size)
            return mass_matrix.estimate_correction(*arguments, dimension)
        self.run_prologue()
        self._nuts.invalidate_cache()
        candidates = find_ritz_directions(
            lambda y: (
                rotation.apply_transpose(self.compute_gradient(rotation.apply(y * scales))) * scales
            ),
            draws.mean(axis=0),
            draws[-1] - draws[0],
            config.lanczos_step_count,
        )
        return mass_matrix.estimate_correction_along(candidates, *arguments)

    def set_metric(self, factor: Floats, noise_scales: Floats) -> None:
        """Set the metric and step size for the covariance factor·factorᵀ + diag(noise_scales²)."""
        scales, has_noise, max_rank = (
            self.metric.scales,
            noise_scales > 0,
            len(self.metric.corrections),
        )
        self.metric.entry_count[0] = 0
        scales[:] = np.where(has_noise, noise_scales, np.linalg.norm(factor, axis=1))
        self._set_correction(
            mass_matrix.compute_correction(factor / scales[:, None], has_noise, max_rank)
        )
        step_size = min(_WHITENED_STEP_FACTOR * self.size**-0.25, _MAX_WHITENED_STEP_SIZE)
        averaging, self._nuts.parameters.step_size[0] = self.warmup.dual_averaging, step_size
        averaging.mu[0] = averaging.mean_log_step_size[0] = math.log(step_size)

    def _initialize_parameters(self) -> None:
        self._nuts.parameters.max_tree_depth[0] = self._config.early_max_tree_depth
        self._set_scales_from_gradient()

    def _set_scales_from_gradient(self) -> None:
        gradient = self._reparameterize(self.position[None], 1)[0, self.size :]
        self.metric.scales[:] = compute_gradient_scales(gradient, _MAX_INITIAL_GRADIENT)

    def _set_rotation(self, rotation: GroupRotation) -> None:
        indices, values = rotation.list_entries()
        count = self.metric.entry_count[0] = len(values)
        self.metric.entry_indices[:count], self.metric.entry_values[:count] = indices, values

    def _set_correction(self, correction: mass_matrix.LowRankCorrection) -> None:
        rank = self.metric.rank[0] = len(correction.corrections)
        self.metric.directions[:rank], self.metric.corrections[:rank] = correction

    def _list_initial_positions(self) -> list[Floats]:
        """Return the chain's dispersed position, followed by a central one if there is any."""
        chain, transform, positions = self._chain, self._transform, [self.position]
        if chain.central_state is not None:
            indices = transform.dag.get_state_indices(transform.variables)
            chain.state[indices] = chain.central_state[indices]
            transform.unconstrain_position(chain)
            positions.append(self.position)
        effects, central = transform.noncentering, positions[-1].copy()
        if effects and np.abs(central[effects.indices]).max() > self._config.max_initial_effect:
            central[effects.indices] = 0
            return [positions[0], central]
        return positions

    def _reparameterize(self, draws: Floats, fit_draw_count: int) -> Floats:
        """Refit any partial non-centring at about `fit_draw_count` of `draws`.

        Returns each draw followed by its gradient, in the new coordinates. The chain's variables
        keep their values.
        """
        chain, registers, stored_values = self._chain, self._registers, []
        self.run_prologue()
        for position in [*draws, self.position]:
            registers.inputs[:] = position
            registers.run(registers.body, registers.store)
            stored_values.append(chain.state[registers.stored_indices])
        if effects := self._transform.noncentering:
            stride = max(len(draws) // fit_draw_count, 1)
            effects.fit_likelihood_approximation(chain, registers, draws[::-stride])
        self._nuts.invalidate_cache()
        self.run_prologue()
        rows = []
        for values in stored_values:  # the last restores the chain's position
            chain.state[registers.stored_indices] = values
            if self._standardize:
                self._standardize.run(self._standardize.prologue, self._standardize.store)
            rows.append(np.concatenate([self.position, self.compute_gradient(self.position)]))
        return np.array(rows[:-1])
