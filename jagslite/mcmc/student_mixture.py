"""A mixture of multivariate t distributions, drawn and evaluated in SIMD lanes.

    q(u) ∝ Σₖ wₖ/|Lₖ| · (1 + ‖Lₖ⁻¹(u − mₖ)‖²/ν)^(−(ν + d)/2),    ν = 4.

Its components can follow a curved ridge or a funnel, and cover several modes.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.batch_interpreter import LANE_COUNT, transform_lanes
from jagslite.jit import simd
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, offset_pointer
from jagslite.jit.standard_variates import draw_standard_gamma, draw_standard_normal

DEGREES_OF_FREEDOM = 4
MAX_COMPONENT_COUNT = 8


class StudentMixture(NamedTuple):
    """Unused components come last, and have a weight of 0."""

    size: int  # d
    weights: Floats  # w
    centers: Floats  # m: (component, coordinate)
    cholesky_factors: Floats  # L: (component, coordinate, coordinate)
    coefficients: Floats  # proportional to w/|L|
    offsets: Floats  # −L⁻¹m
    inverse_factors: Floats  # L⁻¹


def allocate_mixture(size: int) -> StudentMixture:
    scalars = np.zeros((2, MAX_COMPONENT_COUNT))
    vectors, matrices = np.zeros((*scalars.shape, size)), np.zeros((*scalars.shape, size, size))
    return StudentMixture(
        size, scalars[0], vectors[0], matrices[0], scalars[1], vectors[1], matrices[1]
    )


def build_mixture(weights: Floats, centers: Floats, cholesky_factors: Floats) -> StudentMixture:
    """Return the mixture of these components. `weights` need not sum to 1."""
    inverse_factors = np.tril(np.linalg.inv(cholesky_factors))
    log_coefficients = np.log(weights) - np.log(np.einsum("kii->ki", cholesky_factors)).sum(axis=1)
    return StudentMixture(
        centers.shape[1],
        weights / weights.sum(),
        centers,
        cholesky_factors,
        np.exp(log_coefficients - log_coefficients.max()),
        -np.einsum("kij,kj->ki", inverse_factors, centers),
        inverse_factors,
    )


def copy_mixture(source: StudentMixture, destination: StudentMixture) -> None:
    for values, array in zip(source[1:], destination[1:], strict=True):
        array[: len(values)], array[len(values) :] = values, 0


@jit_helper(forceinline=True)
def draw_in_lanes(
    rng: np.random.Generator, mixture: StudentMixture, positions: Floats, z: Floats
) -> None:
    """Draw each lane of `positions` as mₖ + Lₖz/√(χ²ᵥ/ν), with k drawn from the weights."""
    size = mixture.size
    for lane in range(LANE_COUNT):
        k, level = 0, rng.random()
        for j in range(MAX_COMPONENT_COUNT - 1):
            level -= mixture.weights[j]
            k += (level >= 0.0) & (mixture.weights[j + 1] > 0.0)
        shape = 0.5 * DEGREES_OF_FREEDOM
        scale = math.sqrt(shape / draw_standard_gamma(rng, shape))
        for i in range(size):
            z[i], total = scale * draw_standard_normal(rng), mixture.centers[k * size + i]
            for j in range(i + 1):
                total += mixture.cholesky_factors[(k * size + i) * size + j] * z[j]
            positions[i * LANE_COUNT + lane] = total


@jit_helper
def compute_densities_in_lanes(
    mixture: StudentMixture, positions: Floats, z: Floats, densities: Floats
) -> None:
    """Write q of each lane of `positions` to `densities`. `z` is scratch space of their shape."""
    size, exponent = mixture.size, DEGREES_OF_FREEDOM + mixture.size
    for lane in range(LANE_COUNT):
        densities[lane] = 0.0
    for k in range(MAX_COMPONENT_COUNT):
        if not mixture.weights[k]:
            return
        offsets = offset_pointer(mixture.offsets, k * size)
        inverse_factor = offset_pointer(mixture.inverse_factors, k * size * size)
        transform_lanes(offsets, inverse_factor, positions, z, size, LANE_COUNT)
        for lane in range(0, LANE_COUNT, simd.LANE_COUNT):
            total = simd.broadcast_scalar(DEGREES_OF_FREEDOM)
            for i in range(size):
                value = simd.load_vector(z, i * LANE_COUNT + lane)
                total = simd.multiply_add(value, value, total)
            # The base is ν + ‖z‖², which changes q by a constant factor.
            base = simd.compute_reciprocal_root(total)
            density = simd.broadcast_scalar(mixture.coefficients[k])
            for _ in range(exponent):
                density = simd.multiply_vectors(density, base)
            total = simd.add_vectors(simd.load_vector(densities, lane), density)
            simd.store_vector(densities, lane, total)
