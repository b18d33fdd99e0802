"""The kernel that weights the modes of a nonlinear mixed model by their masses.

Its pooled fit may have several optima. The absorption and elimination rates of a drug can be
exchanged, for example, and so can two exponential terms. From each such optimum, warm-up maximises
Laplace's approximation to the density of the shared coordinates. `population_jump` then moves
between those modes.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.jit import blas
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.kernel import AdaptationWindow, KernelContext, KernelState, allocate_scalar
from jagslite.mcmc.modes.config import DEFAULT_SEARCH_CONFIG as CONFIG
from jagslite.mcmc.modes.jump import JumpWorkspace, allocate_mixture, store_modes
from jagslite.mcmc.modes.normal_fits import allocate_normal_fits, step_normal_fits
from jagslite.mcmc.modes.pooled_start import PooledStartKernel, move_to_pooled_fit
from jagslite.mcmc.modes.population_jump import (
    CoordinateRoutines,
    Population,
    PopulationModes,
    approximate_marginal,
    step_population_jumps,
)

_FIT_ITERATION = 50  # by which the scales of the effects have the right magnitude
_CAPACITY = 6  # modes, which suffices for three exchangeable terms
_INITIAL_RELATIVE_WIDTH = 0.01
_INITIAL_STEP_COUNT, _MAX_SHARED_STEP_COUNT = 20, 30
_RECENTERING_STEP_COUNT, _DIFFERENCE_STEP_COUNT = 4, 1
_TOLERANCE = 0.3  # of a step, in standard deviations, and of the logarithm of a change of scale
_SUBJECTS_PER_DRAW, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT = 16, 6, 64
_JUMP_COUNT, _NEGLIGIBLE_JUMP_PERIOD = 2, 64


class PopulationJumpKernel(NamedTuple):
    start: PooledStartKernel
    density: DensityProgram  # as in `Population`
    subject_shape: tuple[int, int]  # (subject, coordinate)
    unconstrain: Program  # sets the inputs of `density` from the variables
    rng_stream_id: int

    def init_state(self, context: KernelContext) -> KernelState:
        return PopulationJumpState(self, context)


class PopulationWarmup(NamedTuple):
    fit_iteration: Ints  # −1 until the modes are fitted
    second_log_mass: Floats  # relative to the largest


class _Mode(NamedTuple):
    log_mass: float
    center: Floats  # of the shared coordinates
    factor: Floats
    subject_centers: Floats
    subject_factors: Floats


class PopulationJumpState(KernelState):
    parameters: PopulationModes
    warmup: PopulationWarmup

    def __init__(self, kernel: PopulationJumpKernel, context: KernelContext) -> None:
        self._kernel, self._chain, (count, size) = kernel, context.chain, kernel.subject_shape
        density, shared_size = kernel.density.bind(context), kernel.density.size - count * size
        self._registers = context.get_registers(kernel.density.program)
        self._population = Population(
            density,
            shared_size,
            draw_count=min(max(count // _SUBJECTS_PER_DRAW, _MIN_DRAW_COUNT), _MAX_DRAW_COUNT),
            fits=allocate_normal_fits(count, size),
            effects=np.zeros(count * size),
            log_weights=np.zeros(count),
            log_sums=np.zeros(count),
            z=np.zeros(size),
        )
        modes = PopulationModes(
            allocate_mixture(1, _CAPACITY, shared_size),
            np.zeros((_CAPACITY, count, size)),
            np.zeros((_CAPACITY, count, size, size)),
        )
        # The position is followed by the proposal for the shared coordinates.
        lengths = density.size + shared_size, 1, 1, _CAPACITY, shared_size
        routines = (
            CoordinateRoutines(registers.prologue, registers.store)
            for registers in map(context.get_registers, (kernel.unconstrain, kernel.start.refresh))
        )
        workspace = JumpWorkspace(*map(np.zeros, lengths))
        step = step_population_jumps.bind(
            self._population, kernel.rng_stream_id, modes, workspace, *routines
        )
        warmup = PopulationWarmup(allocate_scalar(-1), allocate_scalar(-np.inf))
        super().__init__([step], parameters=modes, warmup=warmup, adaptation=self)

    def update_parameters(self, window: AdaptationWindow) -> None:
        warmup, mixture = self.warmup, self.parameters.mixture
        if warmup.fit_iteration[0] < 0:
            if window.is_final or window.iteration >= _FIT_ITERATION:
                warmup.fit_iteration[0] = window.iteration
                with blas.limit_to_one_thread():
                    self._store_modes(self._fit_modes())
        elif window.iteration >= 2 * warmup.fit_iteration[0]:  # the chain has left a minor mode
            if warmup.second_log_mass[0] < CONFIG.negligible_log_mass:
                mixture.period[0] = _NEGLIGIBLE_JUMP_PERIOD
            elif warmup.second_log_mass[0] < CONFIG.important_log_mass:
                mixture.period[0] = CONFIG.unimportant_jump_period

    def _fit_modes(self) -> list[_Mode]:
        """Return the distinct modes in order of decreasing mass, if the pooled fit has several."""
        kernel, modes = self._kernel, list[_Mode]()
        optima = kernel.start.search_optima(self._chain).positions[:_CAPACITY, 0]
        for optimum in optima if len(optima) > 1 else ():
            chain = ChainContext(self._chain.state.copy(), self._chain.key)
            move_to_pooled_fit(kernel.start, chain, optimum)
            coordinates = Registers(kernel.unconstrain, chain)
            mode = self._fit_mode(coordinates.run(coordinates.prologue).copy())
            if np.isfinite(mode.log_mass) and not any(_is_near(mode, each) for each in modes):
                modes.append(mode)
        return sorted(modes, key=lambda mode: -mode.log_mass)

    def _fit_mode(self, position: Floats) -> _Mode:
        subjects, size = self._population.fits, self._population.shared_size
        shared = allocate_normal_fits(1, size)
        for fits, centers in ((shared, position[:size]), (subjects, position[size:])):
            fits.centers[:] = centers.reshape(fits.centers.shape)
            widths = _INITIAL_RELATIVE_WIDTH * (np.abs(fits.centers) + _INITIAL_RELATIVE_WIDTH)
            fits.factors[:] = widths[:, :, None] * np.eye(fits.size)
        (center,), (factor,) = shared.centers, shared.factors
        self._registers.run(self._registers.prologue)
        log_density = self._approximate_marginal(center, _INITIAL_STEP_COUNT)
        for _ in range(_MAX_SHARED_STEP_COUNT):
            centers, factors = subjects.centers.copy(), subjects.factors.copy()
            for index, point in enumerate(center + shared.offsets @ factor.T):
                shared.values[0, index] = self._approximate_marginal(point, _DIFFERENCE_STEP_COUNT)
                subjects.centers[:], subjects.factors[:] = centers, factors
            previous_center, previous_widths = center.copy(), factor.diagonal().copy()
            step_normal_fits(shared)
            log_density = self._approximate_marginal(center, _RECENTERING_STEP_COUNT)
            changes = (
                (center - previous_center) / np.linalg.norm(factor, axis=1),
                np.log(factor.diagonal() / previous_widths),
            )
            if not np.abs(changes).max() > _TOLERANCE:
                break
        log_mass = log_density + np.log(factor.diagonal()).sum()
        return _Mode(log_mass, center, factor, subjects.centers.copy(), subjects.factors.copy())

    def _approximate_marginal(self, theta: Floats, step_count: int) -> float:
        result = np.empty(1)
        approximate_marginal(self._population, theta, step_count, result)
        return float(result[0])

    def _store_modes(self, modes: list[_Mode]) -> None:
        if len(modes) < 2:
            return
        log_masses, centers, factors, *subjects = map(np.array, zip(*modes, strict=True))
        mixture, subject_centers, subject_factors = self.parameters
        store_modes(mixture, log_masses[None], centers[None], factors[None], CONFIG)
        subject_centers[: len(modes)], subject_factors[: len(modes)] = subjects
        mixture.jump_count[0] = _JUMP_COUNT
        self.warmup.second_log_mass[0] = log_masses[1] - log_masses[0]


def _is_near(first: _Mode, second: _Mode) -> bool:
    return bool(np.linalg.norm(np.linalg.solve(first.factor, second.center - first.center)) < 1)
