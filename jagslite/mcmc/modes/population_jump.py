"""Jumps between the modes of a mixed model, in which all the random effects move too.

The shared coordinates θ get a proposal θ′ from `jump`, with the effects xⱼ of each subject j
integrated out by importance sampling. Newton steps from the fit at the nearest mode give a normal
approximation qⱼ(· | θ), which depends on θ alone. Each of K draws from it has the weight
w = πⱼ(x, θ)/qⱼ(x | θ), and
    π̂(θ) = π₀(θ)·∏ⱼ (mean of the w of subject j).
For θ, one of the draws is the current xⱼ. The jump is accepted as if π̂ were the marginal density,
and each subject then takes one of its new draws, with a probability proportional to w. This leaves
the posterior invariant for any q and K (Andrieu, Doucet and Holenstein 2010).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.jit.random_streams import ITERATION, derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.density_function import DensityFunction, copy_values, load_position
from jagslite.mcmc.modes.jump import JumpWorkspace, ModeMixture, compute_log_mixture, propose_jump
from jagslite.mcmc.modes.normal_fits import NormalFits, update_normal_fits, write_point
from jagslite.numerics.vector_operations import dot, solve_lower_triangular

_NEWTON_STEP_COUNT = 2


class PopulationModes(NamedTuple):
    mixture: ModeMixture  # of θ
    centers: Floats  # (mode, subject, coordinate)
    factors: Floats  # (mode, subject, coordinate, coordinate)


class Population(NamedTuple):
    """The inputs of `density` are θ and (subject, coordinate). Its outputs are log π₀, log πⱼ."""

    density: DensityFunction
    shared_size: int
    draw_count: int  # K
    fits: NormalFits  # q
    effects: Floats  # (subject, coordinate): the current or the selected draws
    log_weights: Floats  # (subject), of the latest draws and then summed over the draws
    log_sums: Floats
    z: Floats  # (coordinate)


class CoordinateRoutines(NamedTuple):
    compute: Ints
    store: Ints


@native_function
def step_population_jumps(
    population: Population,
    rng_stream_id: int,
    modes: PopulationModes,
    work: JumpWorkspace,
    own_coordinates: CoordinateRoutines,
    other_coordinates: CoordinateRoutines,
) -> int:
    density, mixture, size = population.density, modes.mixture, population.shared_size
    if not mixture.jump_count[0] or density.context[ITERATION] % mixture.period[0]:
        return 0
    rng, effect_count = derive_rng(density.context, rng_stream_id), density.size - size
    run_routine(own_coordinates.compute)
    run_routine(own_coordinates.store)
    load_position(density, work.position)
    current, proposal = work.position, offset_pointer(work.position, density.size)
    log_marginal, has_moved = math.nan, False
    for _ in range(mixture.jump_count[0]):
        log_ratio = propose_jump(mixture, 0, work, proposal, rng)
        if not log_ratio > -math.inf:
            continue
        if math.isnan(log_marginal):
            copy_values(offset_pointer(current, size), population.effects, effect_count)
            _fit_from_nearest_mode(population, modes, current, work)
            log_marginal = _estimate_marginal(population, True, rng)
        _fit_from_nearest_mode(population, modes, proposal, work)
        proposed = _estimate_marginal(population, False, rng)
        if math.log(rng.random()) < proposed - log_marginal + log_ratio < math.inf:
            log_marginal, has_moved = proposed, True
            copy_values(proposal, current, size)
            copy_values(population.effects, offset_pointer(current, size), effect_count)
    if has_moved:
        copy_values(current, density.inputs, density.size)
        run_routine(density.body)
        run_routine(density.store)
        run_routine(other_coordinates.compute)
        run_routine(other_coordinates.store)
    return 0


@native_function
def approximate_marginal(
    population: Population, theta: Floats, step_count: int, result: Floats
) -> int:
    """Continue the `fits` at `theta`, and write Laplace's approximation to its log density."""
    density, fits = population.density, population.fits
    _fit_subjects(population, theta, step_count)
    effects = offset_pointer(density.inputs, population.shared_size)
    copy_values(fits.centers, effects, fits.fit_count * fits.size)
    run_routine(density.body)
    result[0] = density.outputs[0]
    for j in range(fits.fit_count):
        result[0] += density.outputs[1 + j] + _compute_log_determinant(fits, j)
    return 0


@jit_helper
def _fit_from_nearest_mode(
    population: Population, modes: PopulationModes, theta: Floats, work: JumpWorkspace
) -> None:
    fits, mode = population.fits, 0
    compute_log_mixture(modes.mixture, 0, theta, work)
    for k in range(modes.mixture.mode_counts[0]):
        mode = k if work.responsibilities[k] > work.responsibilities[mode] else mode
    count = fits.fit_count * fits.size
    copy_values(offset_pointer(modes.centers, mode * count), fits.centers, count)
    count *= fits.size
    copy_values(offset_pointer(modes.factors, mode * count), fits.factors, count)
    _fit_subjects(population, theta, _NEWTON_STEP_COUNT)


@jit_helper
def _fit_subjects(population: Population, theta: Floats, step_count: int) -> None:
    density, fits = population.density, population.fits
    copy_values(theta, density.inputs, population.shared_size)
    for j in range(fits.fit_count):
        fits.previous_values[j] = -math.inf
    for _ in range(step_count):
        for point in range(fits.point_count):
            z = offset_pointer(fits.offsets, point * fits.size)
            for j in range(fits.fit_count):
                write_point(fits, j, z, _get_subject_inputs(population, j))
            run_routine(density.body)
            for j in range(fits.fit_count):
                fits.values[j * fits.point_count + point] = density.outputs[1 + j]
        update_normal_fits(fits)


@jit_helper
def _estimate_marginal(
    population: Population, keeps_effects: bool, rng: np.random.Generator
) -> float:
    """Return log π̂ up to a constant, and select `effects`. They may be the first draws."""
    density, fits, z = population.density, population.fits, population.z
    size, log_sums = fits.size, population.log_sums
    for j in range(fits.fit_count):
        log_sums[j] = -math.inf
    for draw in range(population.draw_count):
        for j in range(fits.fit_count):
            x = _get_subject_inputs(population, j)
            if keeps_effects and draw == 0:
                for i in range(size):
                    x[i] = population.effects[j * size + i]
                    z[i] = x[i] - fits.centers[j * size + i]
                solve_lower_triangular(offset_pointer(fits.factors, j * size * size), z, size)
            else:
                for i in range(size):
                    z[i] = draw_standard_normal(rng)
                write_point(fits, j, z, x)
            population.log_weights[j] = 0.5 * dot(z, z, size)
        run_routine(density.body)
        for j in range(fits.fit_count):
            log_weight = population.log_weights[j] + density.outputs[1 + j]
            if abs(log_weight) < math.inf:
                log_sums[j] = np.logaddexp(log_sums[j], log_weight)
                if rng.random() < math.exp(log_weight - log_sums[j]):
                    selected = offset_pointer(population.effects, j * size)
                    copy_values(_get_subject_inputs(population, j), selected, size)
            elif keeps_effects and draw == 0:
                return math.inf  # a value has rounded to its bound, and no jump is accepted
    total: float = density.outputs[0]
    for j in range(fits.fit_count):
        total += log_sums[j] + _compute_log_determinant(fits, j)
    return total


@jit_helper(forceinline=True)
def _get_subject_inputs(population: Population, j: int) -> Floats:
    offset = population.shared_size + j * population.fits.size
    inputs: Floats = offset_pointer(population.density.inputs, offset)
    return inputs


@jit_helper
def _compute_log_determinant(fits: NormalFits, j: int) -> float:
    total = 0.0
    for i in range(fits.size):
        total += math.log(fits.factors[(j * fits.size + i) * fits.size + i])
    return total
