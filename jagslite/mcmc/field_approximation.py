"""A normal approximation to a sparse field x, given its hyperparameters u.

The log density is quadratic in x, plus a function F of some linear predictors η of x. Replacing F
by Σᵢ gᵢηᵢ − hᵢηᵢ²/2 gives x ~ N(m, Q⁻¹) with a sparse Q (Rue and Held 2005, chapter 4). Warm-up
sets h = E[−∂²F/∂η²] and g = E[∂F/∂η] + h·E[η]. At a single point this is Newton's method.

Linear constraints Ax = c are met by conditioning by kriging (Rue and Held 2005, section 2.3.3).
With WWᵀ = Q⁻¹, and P the projector onto the null space of AW, the constrained normal density is
that of x = m̃ + WPz for z ~ N(0, I), where m̃ is the constrained mean:
    log q(x | u) = (log det Q + log det AQ⁻¹Aᵀ − ‖Pz‖²)/2 + constant.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, cast_to_floats, offset_pointer
from jagslite.jit.random_streams import STATE
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.density_function import DensityFunction, copy_values
from jagslite.numerics import sparse_cholesky
from jagslite.numerics.vector_operations import add_scaled, dot

_FINITE_DIFFERENCE_STEP = 1e-4


class FieldSystem(NamedTuple):
    """Computes the approximation into a buffer.

    A buffer holds the result of `sparse_cholesky.factorize`, with m̃ for m and the sum of both log
    determinants for the first. An orthonormal basis of the rows of AW follows it.
    """

    size: int
    layout: Ints  # of the Cholesky pattern
    entry_count: int
    solution_size: int
    entries: DensityFunction  # from u to the entries of Q, followed by Qm
    constraint_count: int
    constraint_rows: Floats  # A
    constraint_values: Floats  # c
    constraint_offsets: Floats  # scratch, one for each constraint
    scratch: Floats


@jit_helper
def factorize_field(system: FieldSystem, position: Floats, buffer: Floats) -> None:
    """Write the approximation at u = `position` to `buffer`. Requires the prologue of `entries`."""
    size, entries, offsets = system.size, system.entries, system.constraint_offsets
    copy_values(position, entries.inputs, entries.size)
    run_routine(entries.body)
    shift = offset_pointer(entries.outputs, system.entry_count)
    sparse_cholesky.factorize(system.layout, buffer, entries.outputs, shift)
    if system.constraint_count == 0:
        return
    correction = system.scratch
    for i in range(size):
        correction[i] = 0.0
    for k in range(system.constraint_count):  # modified Gram-Schmidt
        row = offset_pointer(buffer, system.solution_size + k * size)
        copy_values(offset_pointer(system.constraint_rows, k * size), row, size)
        offsets[k] = system.constraint_values[k] - dot(row, buffer, size)
        sparse_cholesky.multiply_transposed_root(system.layout, buffer, row)
        for j in range(k):
            previous = offset_pointer(buffer, system.solution_size + j * size)
            overlap = dot(previous, row, size)
            add_scaled(row, -overlap, previous, size)
            offsets[k] -= overlap * offsets[j]
        norm = math.sqrt(dot(row, row, size))
        for i in range(size):
            row[i] /= norm
        offsets[k] /= norm
        buffer[size] += 2.0 * math.log(norm)
        add_scaled(correction, offsets[k], row, size)
    sparse_cholesky.multiply_root(system.layout, buffer, correction)
    add_scaled(buffer, 1.0, correction, size)


@jit_helper
def project_onto_constraints(system: FieldSystem, buffer: Floats, z: Floats) -> None:
    """z ← Pz."""
    for k in range(system.constraint_count):
        row = offset_pointer(buffer, system.solution_size + k * system.size)
        add_scaled(z, -dot(row, z, system.size), row, system.size)


@jit_helper(forceinline=True)
def add_constraint_noise(
    system: FieldSystem, buffer: Floats, z: Floats, rng: np.random.Generator
) -> None:
    """z ← Pz + (I − P)ε for a standard normal ε."""
    for k in range(system.constraint_count):
        row = offset_pointer(buffer, system.solution_size + k * system.size)
        add_scaled(z, draw_standard_normal(rng) - dot(row, z, system.size), row, system.size)


class LikelihoodMoments(NamedTuple):
    """Moving averages, with one value for each predictor."""

    predictors: Floats  # of η
    gradient: Floats  # of ∂F/∂η
    curvature: Floats  # of −∂²F/∂η²


class LikelihoodFit(NamedTuple):
    predictors: DensityFunction  # its prologue computes η from the chain's state
    likelihood: DensityFunction  # from η to F
    coefficient_indices: Ints  # of g and then of h, in the chain's state
    moments: LikelihoodMoments
    gradient: Floats  # scratch


@jit_helper
def update_likelihood_fit(fit: LikelihoodFit, rate: float, rng: np.random.Generator) -> None:
    """Give the chain's position the weight `rate` in the averages, and set g and h from them.

    The curvature comes from one finite difference with random signs (Hutchinson 1989), which is
    exact if each term of F has one predictor.
    """
    likelihood, moments, eta = fit.likelihood, fit.moments, fit.predictors.outputs
    count, state = likelihood.size, cast_to_floats(likelihood.context[STATE])
    run_routine(fit.predictors.prologue)
    run_routine(likelihood.prologue)
    copy_values(eta, likelihood.inputs, count)
    run_routine(likelihood.differentiate)
    copy_values(likelihood.gradient, fit.gradient, count)
    for i in range(count):
        likelihood.inputs[i] += math.copysign(_FINITE_DIFFERENCE_STEP, rng.random() - 0.5)
    run_routine(likelihood.differentiate)
    for i in range(count):
        curvature = (fit.gradient[i] - likelihood.gradient[i]) / (likelihood.inputs[i] - eta[i])
        if abs(curvature) < math.inf:
            moments.predictors[i] = (1.0 - rate) * moments.predictors[i] + rate * eta[i]
            moments.gradient[i] = (1.0 - rate) * moments.gradient[i] + rate * fit.gradient[i]
            moments.curvature[i] = (1.0 - rate) * moments.curvature[i] + rate * curvature
        h = abs(moments.curvature[i])  # Q must be positive definite even where F is convex
        state[fit.coefficient_indices[i]] = moments.gradient[i] + h * moments.predictors[i]
        state[fit.coefficient_indices[count + i]] = h
