"""Metropolis-Hastings jumps between modes (Tjelmeland and Hegstad 2001).

Let Q = Σₖ wₖqₖ be a mixture of t distributions with centres mₖ and Cholesky factors Lₖ. From u,
draw j with probability wⱼqⱼ(u)/Q(u) and k with probability wₖ, and propose one of
    1. u′ = mₖ + LₖS·Lⱼ⁻¹(u − mⱼ), the affine map between the modes. S is the identity, or it
       negates the coordinates in which mⱼ and mₖ differ, which suits mirror images;
    2. u′ from qₖ, an independence proposal.
Both are accepted with probability min(1, [π(u′)/Q(u′)] / [π(u)/Q(u)]), since the Jacobian of the
map is qⱼ(u)/qₖ(u′). A third proposal reaches repetitions of a periodic density that Q lacks:
    3. u′ = u + mₖ − mⱼ for uniform j and k, accepted with probability min(1, π(u′)/π(u)).
Conditionally independent groups have a mixture each, and are accepted separately.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.jit.random_streams import ITERATION, derive_rng
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal
from jagslite.mcmc.composite import StepTable, run_steps
from jagslite.mcmc.density_function import DensityFunction, copy_values, load_position
from jagslite.mcmc.kernel import allocate_scalar
from jagslite.mcmc.modes.config import ModeSearchConfig
from jagslite.numerics.vector_operations import dot, multiply_cholesky_row, solve_lower_triangular

DEGREES_OF_FREEDOM = 5.0
_TRANSLATION_PROBABILITY, _INDEPENDENCE_PROBABILITY = 0.2, 0.3
_MAX_LOG_THRESHOLD = 3.0  # S negates differences above e^(±this) standard deviations


class ModeMixture(NamedTuple):
    group_count: int
    size: int  # of a group
    capacity: int  # modes in a group
    jump_count: Ints  # in each of its iterations; 0 disables the kernel
    period: Ints  # the kernel runs in the iterations that are multiples of this
    mode_counts: Ints  # (group)
    weights: Floats  # w: (group, mode)
    log_coefficients: Floats  # log(w/|L|): (group, mode)
    centers: Floats  # (group, mode, coordinate)
    cholesky_factors: Floats  # (group, mode, coordinate, coordinate)


def allocate_mixture(group_count: int, capacity: int, size: int) -> ModeMixture:
    shape = group_count, capacity
    return ModeMixture(
        group_count,
        size,
        capacity,
        jump_count=allocate_scalar(0),
        period=allocate_scalar(1),
        mode_counts=np.zeros(group_count, np.int64),
        weights=np.zeros(shape),
        log_coefficients=np.zeros(shape),
        centers=np.zeros((*shape, size)),
        cholesky_factors=np.zeros((*shape, size, size)),
    )


def store_modes(
    mixture: ModeMixture,
    log_masses: Floats,
    centers: Floats,
    factors: Floats,
    config: ModeSearchConfig,
) -> None:
    """Set the components of `mixture`. The arrays are (group, mode, ...), by decreasing mass."""
    count = log_masses.shape[1]
    log_masses = np.nan_to_num(log_masses - log_masses[:, :1], nan=-np.inf, neginf=-np.inf)
    is_used = log_masses > -np.inf
    masses, flattened = np.exp(log_masses), is_used / (1 + np.square(log_masses / 5))
    weights = (1 - config.uniform_fraction) * masses / masses.sum(axis=1, keepdims=True)
    weights += config.uniform_fraction * flattened / flattened.sum(axis=1, keepdims=True)
    log_determinants = np.log(np.diagonal(factors, axis1=2, axis2=3)).sum(axis=2)
    mixture.mode_counts[:], mixture.weights[:, :count] = is_used.sum(axis=1), weights
    mixture.log_coefficients[:, :count] = np.log(weights) - log_determinants
    mixture.centers[:, :count], mixture.cholesky_factors[:, :count] = centers, factors


class JumpWorkspace(NamedTuple):
    position: Floats  # (group, coordinate)
    log_densities: Floats  # (group)
    log_proposal_ratios: Floats  # (group)
    responsibilities: Floats  # (mode)
    z: Floats  # (coordinate)


@native_function
def step_mode_jumps(
    density: DensityFunction,
    rng_stream_id: int,
    mixture: ModeMixture,
    work: JumpWorkspace,
    set_coordinates: StepTable,
    refresh_other_coordinates: StepTable,
) -> int:
    if not mixture.jump_count[0] or density.context[ITERATION] % mixture.period[0]:
        return 0
    rng, size, has_moved = derive_rng(density.context, rng_stream_id), mixture.size, False
    run_steps(set_coordinates)
    load_position(density, work.position)
    run_routine(density.body)
    copy_values(density.outputs, work.log_densities, mixture.group_count)
    for _ in range(mixture.jump_count[0]):
        is_proposed = False
        for g in range(mixture.group_count):
            proposal = offset_pointer(density.inputs, g * size)
            work.log_proposal_ratios[g] = propose_jump(mixture, g, work, proposal, rng)
            is_proposed |= work.log_proposal_ratios[g] > -math.inf
        if not is_proposed:
            continue
        run_routine(density.body)
        for g in range(mixture.group_count):
            log_ratio = density.outputs[g] - work.log_densities[g] + work.log_proposal_ratios[g]
            if log_ratio < math.inf and rng.random() < math.exp(min(log_ratio, 0.0)):
                work.log_densities[g], has_moved = density.outputs[g], True
                for i in range(g * size, (g + 1) * size):
                    work.position[i] = density.inputs[i]
    if has_moved:
        copy_values(work.position, density.inputs, density.size)
        run_routine(density.body)
        run_routine(density.store)
        run_steps(refresh_other_coordinates)
    return 0


@jit_helper
def propose_jump(
    mixture: ModeMixture, g: int, work: JumpWorkspace, proposal: Floats, rng: np.random.Generator
) -> float:
    """Write u′ for group `g`, and return the log of its proposal ratio, or −∞ if u′ = u."""
    size, count, first, z = mixture.size, mixture.mode_counts[g], g * mixture.capacity, work.z
    position, uniform = offset_pointer(work.position, g * size), rng.random()
    copy_values(position, proposal, size)
    if count < 2:
        return -math.inf
    if uniform < _TRANSLATION_PROBABILITY:
        j = int(count * rng.random())
        k = (j + 1 + int((count - 1) * rng.random())) % count
        for i in range(size):
            proposal[i] += (
                mixture.centers[(first + k) * size + i] - mixture.centers[(first + j) * size + i]
            )
        return 0.0
    log_mixture = compute_log_mixture(mixture, g, position, work)
    j = first + _draw_index(work.responsibilities, count, rng)
    k = first + _draw_index(offset_pointer(mixture.weights, first), count, rng)
    center = offset_pointer(mixture.centers, k * size)
    factor = offset_pointer(mixture.cholesky_factors, k * size * size)
    if uniform > 1 - _INDEPENDENCE_PROBABILITY:
        chi_square = 2.0 * draw_standard_gamma(rng, 0.5 * DEGREES_OF_FREEDOM)
        scale = math.sqrt(DEGREES_OF_FREEDOM / chi_square)
        for i in range(size):
            z[i] = scale * draw_standard_normal(rng)
    elif j == k:
        return -math.inf
    else:
        _standardize_position(mixture, j, position, z)
        if rng.random() < 0.5:
            threshold = math.exp(_MAX_LOG_THRESHOLD * (2 * rng.random() - 1))
            for i in range(size):
                diagonal = i * (size + 1)
                scale = factor[diagonal] + mixture.cholesky_factors[j * size * size + diagonal]
                if abs(center[i] - mixture.centers[j * size + i]) > threshold * scale:
                    z[i] = -z[i]
    for i in range(size):
        proposal[i] = center[i] + multiply_cholesky_row(factor, z, size, i)
    return log_mixture - compute_log_mixture(mixture, g, proposal, work)


@jit_helper
def _standardize_position(mixture: ModeMixture, mode: int, position: Floats, z: Floats) -> None:
    size = mixture.size
    for i in range(size):
        z[i] = position[i] - mixture.centers[mode * size + i]
    solve_lower_triangular(offset_pointer(mixture.cholesky_factors, mode * size * size), z, size)


@jit_helper
def compute_log_mixture(
    mixture: ModeMixture, g: int, position: Floats, work: JumpWorkspace
) -> float:
    """Return log Q, up to a constant, and set the responsibilities wₖqₖ/Q."""
    size, count, terms = mixture.size, mixture.mode_counts[g], work.responsibilities
    largest, total = -math.inf, 0.0
    for k in range(count):
        mode = g * mixture.capacity + k
        _standardize_position(mixture, mode, position, work.z)
        log_kernel = math.log(DEGREES_OF_FREEDOM + dot(work.z, work.z, size))
        terms[k] = mixture.log_coefficients[mode] - 0.5 * (DEGREES_OF_FREEDOM + size) * log_kernel
        largest = max(largest, terms[k])
    for k in range(count):
        terms[k] = math.exp(terms[k] - largest)
        total += terms[k]
    for k in range(count):
        terms[k] /= total
    return largest + math.log(total)


@jit_helper
def _draw_index(probabilities: Floats, count: int, rng: np.random.Generator) -> int:
    remainder = rng.random()
    for k in range(count - 1):
        remainder -= probabilities[k]
        if remainder < 0:
            return k
    return count - 1
