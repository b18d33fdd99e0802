"""Fits a `StudentMixture` to a density by importance-weighted expectation maximisation.

Each round draws uᵢ from the mixture, weights them by Wᵢ = π(uᵢ)/q(uᵢ), adds components at draws of
high weight, and takes EM steps (Cappé et al. 2008; Hoogerheide, Opschoor and van Dijk 2012):

    aᵢₖ = Wᵢ · wₖqₖ(uᵢ)/q(uᵢ),        bᵢₖ = aᵢₖ · (ν + d)/(ν + ‖Lₖ⁻¹(uᵢ − mₖ)‖²),
    mₖ ← Σᵢ bᵢₖuᵢ / Σᵢ bᵢₖ,          LₖLₖᵀ ← Σᵢ bᵢₖ(uᵢ − mₖ)(uᵢ − mₖ)ᵀ / Σᵢ aᵢₖ.

Some of the chain's own draws are included, so the mixture covers every region that it has visited.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats
from jagslite.mcmc.adaptation.config import AdaptationConfig
from jagslite.mcmc.mixture_proposals import MixtureProposalState
from jagslite.mcmc.student_mixture import (
    DEGREES_OF_FREEDOM,
    MAX_COMPONENT_COUNT,
    StudentMixture,
    build_mixture,
    copy_mixture,
)

_EM_STEP_COUNT = 2  # in each round
# Components that a round adds, each with this weight and this multiple of its parent's scale.
_NEW_COMPONENT_COUNT, _NEW_COMPONENT_WEIGHT, _NEW_COMPONENT_SCALE = 2, 0.1, 0.8
_CHAIN_DRAW_COUNT, _CHAIN_WEIGHT_FRACTION = 100, 0.1
# A fixed wide component finds tails and plateaus. It has more weight in the first rounds.
_WIDE_SCALE, _EXPLORING_WIDE_WEIGHTS, _WIDE_WEIGHT = 3.0, (0.3, 0.3), 0.1
_PRIOR_DRAW_COUNT = 5.0  # the weight of a component's previous scale matrix
# wₖ ∝ (Σᵢ aᵢₖ) to this power, as the mass of a small component is likely to be underestimated.
_WEIGHT_EXPONENT = 0.5
_TINY = np.finfo(float).tiny


class MixtureQuality(NamedTuple):
    autocorrelation_time: float  # proposals for each independent draw
    log_mean_weight: float  # log E[W′]


def fit_mixture_proposal(
    state: MixtureProposalState, draws: Floats, rng: np.random.Generator, config: AdaptationConfig
) -> MixtureQuality | None:
    """Fit the mixture of `state`, starting from the chain's `draws`. Returns None on failure."""
    center, size = draws.mean(axis=0), draws.shape[1]
    try:
        # `mixture` is fitted in the coordinates that whiten the draws.
        factor = np.linalg.cholesky((draws - center).T @ (draws - center) / len(draws))
        whitening = np.linalg.inv(factor).T
        draws = (draws[:: math.ceil(len(draws) / _CHAIN_DRAW_COUNT)] - center) @ whitening
        mixture = build_mixture(np.ones(1), np.zeros((1, size)), np.eye(size)[None])
        for index in itertools.count():
            is_exploring = index < len(_EXPLORING_WIDE_WEIGHTS)
            wide_weight = _EXPLORING_WIDE_WEIGHTS[index] if is_exploring else _WIDE_WEIGHT
            proposal = build_mixture(
                np.append(mixture.weights, wide_weight),
                np.concatenate([center + mixture.centers @ factor.T, center[None]]),
                np.concatenate([factor @ mixture.cholesky_factors, _WIDE_SCALE * factor[None]]),
            )
            copy_mixture(proposal, state.parameters.mixture)
            stream_id = int(rng.integers(2**62))
            points, log_weights = state.draw_weighted_sample(config.mixture_sample_size, stream_id)
            weights, log_mean_weight = _normalize_weights(log_weights)
            if not math.isfinite(log_mean_weight):
                return None
            time = estimate_time_from_weights(weights)
            is_good = not is_exploring and time < config.good_mixture_autocorrelation_time
            if is_good or index == config.max_mixture_round_count:
                break
            mixture = _improve_mixture(mixture, (points - center) @ whitening, weights, draws, rng)
    except np.linalg.LinAlgError:
        return None
    return MixtureQuality(time, log_mean_weight)


def estimate_time_from_weights(weights: Floats) -> float:
    """Return E[T²]/E[T] of the holding times T, given the `weights` of independent proposals.

    That is the posterior mean of 2/α − 1, where α(u) = E[min(1, W′/W)] is the acceptance rate at u.
    """
    weights, count = np.sort(weights), len(weights)
    minimum_sums = weights.cumsum() + np.arange(count - 1, -1, -1) * weights  # Σⱼ min(Wᵢ, Wⱼ)
    inverse_rates = count * weights / np.maximum(minimum_sums, _TINY)
    return float(2 * (weights @ inverse_rates) / weights.sum() - 1)


def _normalize_weights(log_weights: Floats) -> tuple[Floats, float]:
    """Return W/E[W], truncated at √n (Ionides 2008), and log E[W]. An invalid W counts as 0."""
    log_weights = np.where(log_weights < math.inf, log_weights, -math.inf)
    weights = np.exp(log_weights - log_weights.max())
    mean = weights.mean()
    return np.minimum(weights / mean, math.sqrt(len(weights))), log_weights.max() + np.log(mean)


def _improve_mixture(
    mixture: StudentMixture,
    points: Floats,
    weights: Floats,
    draws: Floats,
    rng: np.random.Generator,
) -> StudentMixture:
    """Return `mixture` after one round, given its weighted `points` and the chain's `draws`."""
    x = np.concatenate([np.ones((1, len(points) + len(draws))), np.concatenate([points, draws]).T])
    products = (x[:, None] * x).reshape(len(x) ** 2, -1)  # of all pairs of elements of (1, uᵢ)
    if count := min(_NEW_COMPONENT_COUNT, MAX_COMPONENT_COUNT - 1 - len(mixture.weights)):
        selected = rng.choice(len(points), count, p=weights**2 / (weights @ weights))
        parents = _compute_responsibilities(mixture, products[:, selected])[0].argmax(axis=0)
        factors = mixture.cholesky_factors
        mixture = build_mixture(
            np.append(mixture.weights, [_NEW_COMPONENT_WEIGHT] * count),
            np.concatenate([mixture.centers, points[selected]]),
            np.concatenate([factors, _NEW_COMPONENT_SCALE * factors[parents]]),
        )
    draw_weights = np.full(len(draws), _CHAIN_WEIGHT_FRACTION * weights.sum() / len(draws))
    for _ in range(_EM_STEP_COUNT):
        mixture = _take_em_step(mixture, products, np.concatenate([weights, draw_weights]))
    return mixture


def _compute_responsibilities(mixture: StudentMixture, products: Floats) -> tuple[Floats, Floats]:
    """Return wₖqₖ(uᵢ)/q(uᵢ) and ν + ‖Lₖ⁻¹(uᵢ − mₖ)‖², both as (component, point)."""
    maps = np.concatenate([mixture.offsets[:, :, None], mixture.inverse_factors], axis=2)
    forms = (maps.swapaxes(1, 2) @ maps).reshape(len(maps), -1)
    bases = DEGREES_OF_FREEDOM + np.abs(forms @ products)
    exponent = DEGREES_OF_FREEDOM + mixture.size
    densities = mixture.coefficients[:, None] * _raise_to_power(1 / np.sqrt(bases), exponent)
    return densities / (densities.sum(axis=0) + _TINY), bases


def _take_em_step(mixture: StudentMixture, products: Floats, weights: Floats) -> StudentMixture:
    size, factors = mixture.size, mixture.cholesky_factors
    responsibilities, bases = _compute_responsibilities(mixture, products)
    a = responsibilities * weights
    b = a * (DEGREES_OF_FREEDOM + size) / bases
    masses, moments = a.sum(axis=1), (b @ products.T).reshape(-1, size + 1, size + 1)
    centers = moments[:, 0, 1:] / moments[:, 0, :1]
    scatter = moments[:, 1:, 1:] - moments[:, 1:, :1] * centers[:, None]
    draw_counts = masses**2 / np.einsum("ki,ki->k", a, a)  # effective
    rates = (draw_counts / (draw_counts + _PRIOR_DRAW_COUNT))[:, None, None]
    scales = rates * scatter / masses[:, None, None] + (1 - rates) * factors @ factors.swapaxes(
        1, 2
    )
    return build_mixture(masses**_WEIGHT_EXPONENT, centers, np.linalg.cholesky(scales))


def _raise_to_power(base: Floats, exponent: int) -> Floats:
    """Return `base ** exponent` by repeated squaring, which is ten times as fast as NumPy's."""
    if exponent == 1:
        return base
    result = np.square(_raise_to_power(base, exponent // 2))
    return result * base if exponent % 2 else result
