"""A Metropolis move between separate modes of the hyperparameters, which also redraws all of β.

Given β, the hyperparameters θ cannot move from a few large effects to many small ones. This move
proposes θ', sets β to 0, and draws each βⱼ in turn from its conditional under θ'. With Bⱼ the Bayes
factor of variable j given those before it, and πⱼ its prior probability, the ratio of the posterior
to that proposal is
    W(θ, β) = p(θ) p(y | θ, β = 0) Πⱼ (1 - πⱼ + πⱼBⱼ).
The move is accepted with probability min(1, W(θ', β')/W(θ, β)).
"""

import math

import numpy as np

from jagslite.jit.compilation import jit_function
from jagslite.numerics.vector_operations import add_scaled
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mcmc.design import Design
from jagslite.selection.mcmc.single_site import Prior, State, compute_derivatives, get_prior
from jagslite.selection.storage import iterate_blocks


def propose_coefficients(
    design: Design,
    order: Matrix,
    state: State,
    priors: tuple[Prior, Prior],
    proposed_weights: Floats,
    rng: np.random.Generator,
) -> tuple[State, float]:
    """Return a state drawn under the second of `priors`, and the log ratio of W without p(θ)."""
    included = state.beta.nonzero()[0]
    residual = state.residual + state.beta[included] @ design.extract(included)
    current = state._replace(residual=residual.copy())
    proposed = State(np.zeros(len(order)), state.v, state.response, residual, proposed_weights)
    log_ratio = np.log(proposed_weights / state.weights).sum() / 2
    log_ratio -= (proposed_weights - state.weights) @ residual**2 / 2
    for block in iterate_blocks(len(order), design.row_count):
        variables = order[block]
        columns = design.extract(variables)
        log_ratio -= _add_in_order(current, priors[0], columns, variables, False, rng)
        log_ratio += _add_in_order(proposed, priors[1], columns, variables, True, rng)
    return proposed, float(log_ratio)


@jit_function
def _add_in_order(
    state: State,
    prior: Prior,
    columns: Floats,
    variables: Matrix,
    is_drawn: bool,
    rng: np.random.Generator,
) -> float:
    """Subtract each effect from the residual, and return Σ log(1 - πⱼ + πⱼBⱼ).

    The effects are those in `state.beta`, which is 0 and is drawn if `is_drawn`.
    """
    total = 0.0
    for row, j in enumerate(variables):
        logodds, precision = get_prior(prior, j)
        score, curvature = compute_derivatives(columns[row], state.weights, state.residual)
        variance = 1 / (curvature + precision)
        log_factor = (score * score * variance + math.log(precision * variance)) / 2
        log_included = log_factor - np.logaddexp(0.0, -logodds)
        log_sum = np.logaddexp(log_included, -np.logaddexp(0.0, logodds))
        total += log_sum
        if is_drawn and rng.random() < math.exp(log_included - log_sum):
            state.beta[j] = score * variance + math.sqrt(variance) * rng.standard_normal()
        if state.beta[j] != 0:
            add_scaled(state.residual, -state.beta[j], columns[row], len(state.residual))
    return total
