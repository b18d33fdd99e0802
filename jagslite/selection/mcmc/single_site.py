"""Compiled Gibbs updates of the weights, the covariates, and one variable at a time.

Given the weights, the log likelihood of a coefficient b is sb - cb²/2, for its score s and
curvature c. With the prior log-odds ℓ and the slab precision P,
    log odds(b ≠ 0) = ℓ + s²/2(c + P) - log(1 + c/P)/2,    b | b ≠ 0 ~ N(s/(c + P), 1/(c + P)).
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.compilation import jit_function, jit_helper
from jagslite.mcmc.spike_slab_state import draw_flip
from jagslite.numerics.polya_gamma import draw_polya_gamma
from jagslite.numerics.vector_operations import add_scaled, simd_helper
from jagslite.selection.kernels import Floats, Matrix

MAX_PASS_PROBABILITY = 0.05  # the bound c of `runs._run_plan`


class State(NamedTuple):
    """The arrays that the updates change in place. An excluded variable has a `beta` of 0."""

    beta: Floats
    v: Floats
    response: Floats  # of the weighted regression
    residual: Floats
    weights: Floats


class Prior(NamedTuple):
    """Each array has one value per variable, or one for all."""

    logodds: Floats
    precision: Floats


class Components(NamedTuple):
    """For each variable, the sums of conditional inclusion probabilities and of conditional means.

    `mean` and `variance` describe one of the conditional normal distributions given inclusion,
    drawn in proportion to its probability by reservoir sampling.
    """

    probability: Floats
    effect: Floats
    mean: Floats
    variance: Floats


@jit_helper(forceinline=True)
def get_prior(prior: Prior, j: int) -> tuple[float, float]:
    """Return the log-odds and the slab precision of variable `j`."""
    logodds, precision = prior
    return logodds[min(j, len(logodds) - 1)], precision[min(j, len(precision) - 1)]


@jit_helper(forceinline=True)
def add_component(
    table: Floats, row: int, probability: float, mean: float, variance: float, uniform: float
) -> None:
    """Add to column `row` of `table`, whose rows are the fields of `Components`."""
    total = table[0, row] + probability
    table[0, row] = total
    table[1, row] += probability * mean
    is_replaced = uniform * total <= probability
    table[2, row] = mean if is_replaced else table[2, row]
    table[3, row] = variance if is_replaced else table[3, row]


@jit_function
def add_components(
    table: Floats, probability: Floats, mean: Floats, variance: Floats, rng: np.random.Generator
) -> None:
    """Apply `add_component` to every column of `table`."""
    uniform = rng.random()
    for row in range(len(probability)):
        add_component(table, row, probability[row], mean[row], variance[row], uniform)


@simd_helper
def compute_derivatives(x: Floats, weights: Floats, residual: Floats) -> tuple[float, float]:
    """Return the gradient and the curvature of the log likelihood in the coefficient of `x`."""
    gradient = curvature = 0.0
    for i in range(len(x)):
        weighted = weights[i] * x[i]
        gradient += weighted * residual[i]
        curvature += weighted * x[i]
    return gradient, curvature


@jit_function
def shift_columns(columns: Floats, shifts: Floats, basis: Floats) -> Floats:
    """Return `columns` plus the first `shifts` times `basis`, followed by the other `shifts`."""
    basis_size, n = basis.shape
    shifted = np.empty((len(columns), n + shifts.shape[1] - basis_size))
    for j in range(len(columns)):
        row, column, constant = shifted[j], columns[j], shifts[j, 0]
        for i in range(n):
            row[i] = column[i] + constant
        for k in range(1, basis_size):
            add_scaled(row, shifts[j, k], basis[k], n)
        for k in range(basis_size, shifts.shape[1]):
            row[n + k - basis_size] = shifts[j, k]
    return shifted


@jit_helper
def update_logistic_weights(state: State, y: Floats, rng: np.random.Generator) -> None:
    """Draw Pólya-Gamma weights (Polson, Scott and Windle 2013), which make the data normal."""
    for i in range(len(y)):
        predictor = state.response[i] - state.residual[i]
        state.weights[i] = draw_polya_gamma(rng, 1, predictor)
        state.response[i] = (y[i] - 0.5) / state.weights[i]
        state.residual[i] = state.response[i] - predictor


@jit_helper
def update_covariates(state: State, covariates: Floats, rng: np.random.Generator) -> None:
    """Draw each coordinate of v in turn. They are nearly uncorrelated."""
    for k in range(len(covariates)):
        gradient, curvature = compute_derivatives(covariates[k], state.weights, state.residual)
        change = (gradient + math.sqrt(curvature) * rng.standard_normal()) / curvature
        state.v[k] += change
        add_scaled(state.residual, -change, covariates[k], len(state.residual))


@jit_helper(forceinline=True)
def _update_variable(
    state: State, x: Floats, j: int, logodds: float, precision: float, rng: np.random.Generator
) -> tuple[float, float, float]:
    """Update `beta[j]`, and return its conditional log-odds, and mean and variance if included."""
    gradient, curvature = compute_derivatives(x, state.weights, state.residual)
    previous, variance = state.beta[j], 1 / (curvature + precision)
    mean = (gradient + curvature * previous) * variance
    logodds += (mean * mean / variance + math.log(precision * variance)) / 2
    state.beta[j] = 0.0
    if draw_flip(previous != 0, logodds, rng):
        state.beta[j] = mean + math.sqrt(variance) * rng.standard_normal()
    if state.beta[j] != previous:
        add_scaled(state.residual, previous - state.beta[j], x, len(x))
    return logodds, mean, variance


@jit_helper
def update_tracked_variables(
    state: State,
    prior: Prior,
    columns: Floats,
    variables: Matrix,
    first_row: int,
    table: Floats,
    rng: np.random.Generator,
) -> None:
    """Update `variables` from `first_row` on, and add their conditionals to `table`."""
    uniform = rng.random()
    for row in range(first_row, len(variables)):
        j = variables[row]
        logodds, precision = get_prior(prior, j)
        logodds, mean, variance = _update_variable(state, columns[row], j, logodds, precision, rng)
        add_component(table, row, 1 / (1 + math.exp(-logodds)), mean, variance, uniform)


@jit_function
def update_sampled_variables(
    state: State,
    prior: Prior,
    columns: Floats,
    variables: Matrix,
    probabilities: Floats,
    table: Floats,
    rng: np.random.Generator,
) -> None:
    """Update `variables`, each sampled if included and otherwise with its `probabilities` entry.

    Conditioning on that sample divides each variable's odds by its probability. The conditionals of
    the variables that end up included are added to `table`, which has a column for every variable.
    """
    for row, j in enumerate(variables):
        logodds, precision = get_prior(prior, j)
        log_probability = math.log(probabilities[row])
        logodds, mean, variance = _update_variable(
            state, columns[row], j, logodds - log_probability, precision, rng
        )
        if state.beta[j] != 0:
            weight = 1 - MAX_PASS_PROBABILITY * (1 + math.exp(-logodds - log_probability))
            add_component(table, j, max(weight, 0.0), mean, variance, rng.random())
