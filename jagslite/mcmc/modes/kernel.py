"""The kernel that searches for modes in warm-up, and then jumps between them.

In warm-up, it also moves a chain out of a region of negligible mass. If the chain's draws have the
covariance Σ, the log mass of their region is at most E[log π] + ½·log|2πeΣ|, since the normal
distribution has the largest entropy. The chain moves if a mode's mass is far above that bound.
It also moves if it is far below the typical densities of all important modes, unless optimisation
from its position reveals another important mode.
"""

import math
import threading
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit import blas
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, Mask, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import ADAPTING, ITERATION
from jagslite.mcmc.adaptation.history import History, allocate_history, append_row, get_latest_rows
from jagslite.mcmc.composite import StepTable, build_cycle, build_step_table, run_steps
from jagslite.mcmc.density_function import DensityFunction, load_position
from jagslite.mcmc.kernel import (
    AdaptationWindow,
    KernelContext,
    KernelState,
    TransitionKernel,
    allocate_scalar,
)
from jagslite.mcmc.modes.config import DEFAULT_SEARCH_CONFIG, ModeSearchConfig
from jagslite.mcmc.modes.jump import (
    JumpWorkspace,
    ModeMixture,
    allocate_mixture,
    step_mode_jumps,
    store_modes,
)
from jagslite.mcmc.modes.relabeling import mark_relabeled_modes
from jagslite.mcmc.modes.search import Modes, add_local_mode, compute_mode_capacity, search_modes
from jagslite.mcmc.modes.target import BoundTarget, ModeTarget

_RECORDING_PERIOD, _HISTORY_LENGTH = 2, 100
_MIN_BOUND_DRAW_COUNT = 10
_MIN_DRAWS_PER_COORDINATE = 3  # for a dense covariance


class ModeJumpKernel:
    """`set_coordinates` runs before the jumps, and `refresh_coordinates` after an accepted one."""

    def __init__(
        self,
        target: ModeTarget,
        set_coordinates: list[TransitionKernel],
        refresh_coordinates: list[TransitionKernel],
        config: ModeSearchConfig = DEFAULT_SEARCH_CONFIG,
    ) -> None:
        self.target, self.config = target, config
        self.set_coordinates, self.refresh_coordinates = set_coordinates, refresh_coordinates
        self._lock = threading.Lock()
        self._shared_modes: list[Modes | None] = []

    def init_state(self, context: KernelContext) -> "ModeJumpState":
        return ModeJumpState(self, context)

    def get_shared_modes(self, state_size: int) -> Modes | None:
        """Return the modes of an unconditional target, which depend on no chain and no seed."""
        with self._lock:
            if not self._shared_modes:
                bound = BoundTarget(self.target, np.zeros(state_size), key=0)
                rng = np.random.default_rng(0)
                self._shared_modes.append(search_modes(bound, None, rng, self.config))
            return self._shared_modes[0]


class ModeWarmup(NamedTuple):
    search_count: Ints
    last_recorded_iteration: Ints
    estimates: Floats  # (the last three fields of `Modes`, group, mode)
    history: History  # each row is a log density, followed by its position


class ModeJumpState(KernelState):
    parameters: ModeMixture
    warmup: ModeWarmup

    def __init__(self, kernel: ModeJumpKernel, context: KernelContext) -> None:
        target, self._kernel, self._chain = kernel.target, kernel, context.chain
        density, size = target.density.bind(context), target.group_size
        self._registers = context.get_registers(target.density.program)
        shape = target.group_count, compute_mode_capacity(target, kernel.config)
        mixture = allocate_mixture(*shape, size)
        warmup = ModeWarmup(
            search_count=allocate_scalar(0),
            last_recorded_iteration=allocate_scalar(0),
            estimates=np.full((3, *shape), -np.inf),
            history=allocate_history(_HISTORY_LENGTH * (shape[0] == 1), 1 + size),
        )
        self._set_coordinates, self._refresh = (
            build_cycle({str(k): each.init_state(context) for k, each in enumerate(kernels)})
            for kernels in (kernel.set_coordinates, kernel.refresh_coordinates)
        )
        lengths = density.size, shape[0], shape[0], shape[1], size
        workspace = JumpWorkspace(*map(allocate_padded_array, lengths))
        tables = build_step_table(self._set_coordinates), build_step_table(self._refresh)
        steps = [
            step_mode_jumps.bind(density, target.rng_stream_id, mixture, workspace, *tables),
            _record_position.bind(density, warmup, tables[0]),
        ]
        super().__init__(steps, parameters=mixture, warmup=warmup, adaptation=self)

    def update_parameters(self, window: AdaptationWindow) -> None:
        config, warmup, mixture = self._kernel.config, self.warmup, self.parameters
        if self._is_search_due(window):
            with blas.limit_to_one_thread():
                self._search_modes(window)
        elif (
            config.relocation_iterations[0]
            <= window.iteration
            <= (warmup.last_recorded_iteration[0])
        ):
            self._leave_negligible_region(window)
        if mixture.mode_counts.max() > 1:
            log_masses = warmup.estimates[1, mixture.mode_counts > 1]
            second = (log_masses[:, 1] - log_masses[:, 0]).max()
            count = min(config.min_jump_count + mixture.size // 3, config.max_jump_count)
            if second < config.negligible_log_mass:
                count = int(not window.is_final)
            elif second < config.minor_log_mass:
                count //= config.min_jump_count
            has_converged = window.iteration >= config.relocation_iterations[1]
            is_rare = second < config.important_log_mass and (window.is_final or has_converged)
            mixture.jump_count[0] = count
            mixture.period[0] = config.unimportant_jump_period if is_rare else 1

    def _is_search_due(self, window: AdaptationWindow) -> bool:
        first, second = self._kernel.config.conditional_search_iterations
        if not self._kernel.target.is_conditional:
            return not self.warmup.search_count[0]
        if not self.warmup.search_count[0]:
            return window.is_final or window.iteration >= first
        is_multimodal = bool(self.parameters.jump_count[0])
        return is_multimodal and self.warmup.search_count[0] == 1 and window.iteration >= second

    def _search_modes(self, window: AdaptationWindow) -> None:
        kernel, chain, target = self._kernel, self._chain, self._kernel.target
        self.warmup.search_count[0] += 1
        if target.is_conditional:
            rng = self._create_rng(window)
            bound = BoundTarget(target, chain.state, int(rng.integers(2**62)))
            position = self._read_position().reshape(target.group_count, -1)
            modes = search_modes(bound, position, rng, kernel.config)
        else:
            modes = kernel.get_shared_modes(len(chain.state))
        if modes is None:
            return
        needs_labeling = False
        if target.has_mixture and target.group_count == 1 and len(modes.centers) > 1:
            is_relabeled, needs_labeling = self._mark_relabeled_modes(modes)
            modes = _exclude_modes(modes, is_relabeled)
        self._set_mixture(modes)
        if target.is_conditional:
            if not window.is_final:
                self._leave_low_densities(position, bound.evaluate_points(position))
        elif target.group_count == 1 and self.parameters.mode_counts[0]:
            self.warmup.last_recorded_iteration[0] = kernel.config.relocation_iterations[1]
            if needs_labeling and not window.is_final:
                self._move_to_mode(window)
                chain.central_state = None  # which may lead to another labelling

    def _mark_relabeled_modes(self, modes: Modes) -> tuple[Mask, bool]:
        chain, target = self._chain, self._kernel.target
        bound = BoundTarget(target, chain.state, key=0)
        values = np.array([bound.compute_variables(center) for center in modes.centers])
        state = chain.central_state
        if state is None or target.is_conditional:
            state = chain.state
        initial_values = state[self._registers.stored_indices[: values.shape[1]]]
        tolerance = self._kernel.config.relabeling_tolerance
        return mark_relabeled_modes(modes, values, initial_values, tolerance)

    def _set_mixture(self, modes: Modes) -> None:
        """Store `modes` in order of decreasing mass."""
        config, mixture = self._kernel.config, self.parameters
        count = min(len(modes.centers), mixture.capacity)
        order = np.argsort(-modes.log_masses.T, axis=1, kind="stable")[:, :count]
        groups = np.arange(mixture.group_count)[:, None]
        centers, factors, *estimates = (array[order, groups] for array in modes)
        self.warmup.estimates[:] = -np.inf
        self.warmup.estimates[:, :, :count] = estimates
        store_modes(mixture, estimates[1], centers, factors, config)

    def _leave_negligible_region(self, window: AdaptationWindow) -> None:
        kernel, size, margin = (
            self._kernel,
            self.parameters.size,
            self._kernel.config.relocation_margin,
        )
        modes = self._get_modes()
        rows = get_latest_rows(self.warmup.history, window.iteration // (2 * _RECORDING_PERIOD))
        highest = rows[:, 0].max()
        is_important = modes.log_masses > modes.log_masses.max() + kernel.config.important_log_mass
        lowest_typical = modes.log_densities[is_important].min() - size - margin
        is_typical = lowest_typical < highest < modes.log_densities.max() + 1
        if not is_typical:
            # The chain is on its way to a mode, or in one that the search discarded or missed.
            bound, rng = BoundTarget(kernel.target, self._chain.state, 0), self._create_rng(window)
            known_count = len(modes.centers)
            modes, local_maximum = add_local_mode(
                bound, modes, self._read_position(), rng, kernel.config
            )
            is_relabeled = np.zeros(len(modes.centers), bool)
            if kernel.target.has_mixture and len(modes.centers) > known_count:
                is_relabeled, _ = self._mark_relabeled_modes(modes)
            self._set_mixture(_exclude_modes(modes, is_relabeled))
            if is_relabeled[-1] or highest < min(lowest_typical, local_maximum - size - margin):
                self._move_to_mode(window)
                return
        if len(rows) > _MIN_BOUND_DRAW_COUNT:
            log_mass_bound = rows[:, 0].mean() + _compute_normal_entropy(rows[:, 1:])
            if log_mass_bound + margin < modes.log_mass_bounds.max():
                self._move_to_mode(window)
            elif is_typical and window.iteration >= kernel.config.first_final_check_iteration:
                self.warmup.last_recorded_iteration[0] = 0

    def _leave_low_densities(self, position: Floats, log_densities: Floats) -> None:
        """Move each group that is far below all its important modes to the largest of them.

        Jumps from there are rejected, as the proposal's density is lower still.
        """
        config, (maxima, log_masses, _) = self._kernel.config, self.warmup.estimates
        is_important = log_masses > log_masses[:, :1] + config.important_log_mass
        lowest = np.where(is_important, maxima, np.inf).min(axis=1)
        is_low = log_densities < lowest - self.parameters.size - config.relocation_margin
        if (is_low := is_low & is_important[:, 0]).any():
            self._move_chain(np.where(is_low[:, None], self.parameters.centers[:, 0], position))

    def _get_modes(self) -> Modes:
        """Return the modes that `_set_mixture` stored for a single group."""
        mixture, warmup, count = self.parameters, self.warmup, self.parameters.mode_counts[0]
        arrays = mixture.centers, mixture.cholesky_factors, *warmup.estimates
        return Modes(*(array[0, :count, None].copy() for array in arrays))

    def _move_to_mode(self, window: AdaptationWindow) -> None:
        log_masses = self.warmup.estimates[1, 0]
        masses = np.exp(log_masses - log_masses[0])
        mode = self._create_rng(window).choice(len(masses), p=masses / masses.sum())
        self._move_chain(self.parameters.centers[0, mode])

    def _move_chain(self, position: Floats) -> None:
        registers = self._registers
        registers.inputs[:] = position.ravel()
        registers.run(registers.prologue, registers.body, registers.store)
        for step in self._refresh.steps:
            step()

    def _read_position(self) -> Floats:
        for step in self._set_coordinates.steps:
            step()
        return self._chain.state[self._kernel.target.density.state_indices]

    def _create_rng(self, window: AdaptationWindow) -> np.random.Generator:
        stream_id = self._kernel.target.rng_stream_id
        return np.random.default_rng([self._chain.key % 2**63, window.iteration, stream_id])


def _exclude_modes(modes: Modes, is_excluded: Mask) -> Modes:
    return modes._replace(log_masses=np.where(is_excluded[:, None], -np.inf, modes.log_masses))


def _compute_normal_entropy(draws: Floats) -> float:
    """Return ½·log|2πeΣ|. With few `draws`, the diagonal of Σ gives an upper bound."""
    deviations = draws - draws.mean(axis=0)
    covariance = deviations.T @ deviations / (len(draws) - 1)
    if len(draws) < _MIN_DRAWS_PER_COORDINATE * len(covariance):
        covariance = np.diag(covariance.diagonal())
    return 0.5 * float(np.linalg.slogdet(2 * math.pi * math.e * covariance)[1])


@native_function
def _record_position(
    density: DensityFunction, warmup: ModeWarmup, set_coordinates: StepTable
) -> int:
    iteration = density.context[ITERATION]
    is_due = iteration <= warmup.last_recorded_iteration[0] and iteration % _RECORDING_PERIOD == 0
    if is_due and density.context[ADAPTING]:
        run_steps(set_coordinates)
        row = append_row(warmup.history)
        load_position(density, offset_pointer(row, 1))
        run_routine(density.body)
        row[0] = density.outputs[0]
    return 0
