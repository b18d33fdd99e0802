"""The arrays of a spike-and-slab regression, and the updates that keep them consistent.

Coefficients are numbered with the p selectable effects first and the covariates after them.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper
from jagslite.jit.pointers import Floats, Ints, offset_pointer
from jagslite.library.random_variates import truncated_normal
from jagslite.numerics.polya_gamma import draw_polya_gamma

NO_INTERCEPT = -1
MAX_BLOCK_EFFECTS = 128  # included effects in one joint draw
IDENTITY, LOGIT, PROBIT = range(3)  # the links

_draw_truncated_normal = jit_helper(truncated_normal.function)


class Design(NamedTuple):
    """The constants of the regression. Chains share them, except `columns` with imputed cells."""

    row_count: int  # n
    effect_count: int  # p
    covariate_count: int
    intercept_index: int  # among the coefficients, or `NO_INTERCEPT`
    link: int
    y: Floats
    columns: Floats  # (coefficient, row)
    # Indices into the chain's state.
    indicator_indices: Ints  # of each effect; the effects of a group are consecutive
    coefficient_indices: Ints
    first_predictor_index: int


class Hyperparameters(NamedTuple):
    """The values that depend on other variables, computed at the start of each step."""

    log_odds: Floats  # the prior log odds of inclusion of each effect
    mean: Floats  # of each coefficient's prior
    precision: Floats
    dispersion: Floats  # the precision of each row, or its number of trials
    offset: Floats


class Regression(NamedTuple):
    """One chain's regression. The log likelihood is quadratic in the predictor η."""

    design: Design
    hyperparameters: Hyperparameters
    state: Floats  # of the chain
    weights: Floats  # w, the negative second derivative of the log likelihood in each ηᵢ
    scores: Floats  # its first derivative, at the current coefficients


@jit_helper(forceinline=True)
def get_column(regression: Regression, j: int) -> Floats:
    column: Floats = offset_pointer(regression.design.columns, j * regression.design.row_count)
    return column


@jit_helper(forceinline=True)
def get_coefficient(regression: Regression, j: int) -> float:
    return float(regression.state[regression.design.coefficient_indices[j]])


@jit_helper(forceinline=True)
def set_coefficient(regression: Regression, j: int, value: float) -> float:
    """Set coefficient `j` to `value`, update the scores, and return the change."""
    change = value - get_coefficient(regression, j)
    if change != 0.0:
        regression.state[regression.design.coefficient_indices[j]] = value
        x, weights, scores = get_column(regression, j), regression.weights, regression.scores
        for i in range(regression.design.row_count):
            scores[i] -= change * weights[i] * x[i]
    return change


@jit_helper(forceinline=True)
def is_included(regression: Regression, j: int) -> bool:
    return bool(regression.state[regression.design.indicator_indices[j]] != 0.0)


@jit_helper(forceinline=True)
def set_indicator(regression: Regression, j: int, value: bool) -> None:
    regression.state[regression.design.indicator_indices[j]] = value


@jit_helper(forceinline=True)
def update_weights(regression: Regression, rng: np.random.Generator) -> None:
    """Set the weights and scores, given new Pólya-Gamma or latent normal draws for binary data."""
    design, (_, _, _, dispersion, offset), state, weights, scores = regression
    for i in range(design.row_count):
        eta = offset[i] + state[design.first_predictor_index + i]
        if design.link == LOGIT:
            weights[i] = draw_polya_gamma(rng, int(dispersion[i]), eta)
            scores[i] = design.y[i] - 0.5 * dispersion[i] - weights[i] * eta
        elif design.link == PROBIT:
            weights[i], scores[i] = dispersion[i], 0.0
            for trial in range(int(dispersion[i])):
                sign = 1.0 if trial < design.y[i] else -1.0
                scores[i] += sign * _draw_truncated_normal(rng, -sign * eta, math.inf, 0.0, 1.0)
        else:
            weights[i] = dispersion[i]
            scores[i] = weights[i] * (design.y[i] - eta)


@jit_helper(forceinline=True)
def update_predictor(regression: Regression) -> None:
    """Write the sum of the columns times their coefficients to the chain's state."""
    design = regression.design
    predictor = offset_pointer(regression.state, design.first_predictor_index)
    for i in range(design.row_count):
        predictor[i] = 0.0
    for j in range(design.effect_count + design.covariate_count):
        value, x = get_coefficient(regression, j), get_column(regression, j)
        if value != 0.0:
            for i in range(design.row_count):
                predictor[i] += value * x[i]


@jit_helper(forceinline=True, fastmath={"reassoc", "contract"})
def compute_column_moments(regression: Regression, j: int) -> tuple[float, float, float]:
    """Return Σ wx, Σ wx² and Σ x·score for column `j`, in one pass."""
    x, weights, scores = get_column(regression, j), regression.weights, regression.scores
    total = sum_of_squares = score = 0.0
    for i in range(regression.design.row_count):
        weighted = weights[i] * x[i]
        total += weighted
        sum_of_squares += weighted * x[i]
        score += x[i] * scores[i]
    return total, sum_of_squares, score


@jit_helper(forceinline=True)
def draw_flip(indicator: bool, log_odds: float, rng: np.random.Generator) -> bool:
    """Return `indicator`, flipped with probability min(1, r, 1.5r/(1 + r)) for the odds r of that.

    This is the Metropolis rule with one more bound, without which even odds would only alternate.
    """
    r = vector_math.exp(-log_odds if indicator else log_odds)
    uniform = rng.random()
    return indicator != (uniform < r and uniform < 1.5 - 1.5 / (1.0 + r))


@jit_helper(forceinline=True)
def integrate_intercept(regression: Regression) -> tuple[float, float]:
    """Return the conditional variance and the score of the intercept, or zeros if it has none."""
    k, prior = regression.design.intercept_index, regression.hyperparameters
    if k == NO_INTERCEPT:
        return 0.0, 0.0
    total_weight, _, score = compute_column_moments(regression, k)
    score += prior.precision[k] * (prior.mean[k] - get_coefficient(regression, k))
    return 1.0 / (total_weight + prior.precision[k]), score
