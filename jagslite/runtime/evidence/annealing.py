"""Bridge sampling along a path from the proposal q to the posterior p, if they overlap too little.

With r = log p − log q, the path is π_β ∝ q·exp(β·r) for β = 0, 1/T, …, 1. A particle takes one
Hamiltonian transition at each inner β, and its work is the mean of r along its path (Neal 2001,
"Annealed importance sampling"). The works of particles from q, and of those that run backwards from
p, obey the same identity as r itself (Crooks 2000), so they enter the same bridge. Their variance
falls as 1/T. The integrator is exact for the normal part q, so it needs few steps.
"""

import math

import numpy as np

from jagslite.jit.pointers import Floats
from jagslite.runtime.evaluation.bridge_sampling import Estimate, estimate_by_bridge
from jagslite.runtime.evidence import config
from jagslite.runtime.evidence.proposal import Proposal
from jagslite.runtime.evidence.target import Target

METHOD = "annealed bridge sampling"
_STEP_COUNTS = 1, 2, 3, 5, 8, 16
_MIN_ACCEPTANCE = 0.6
_TUNING_PARTICLE_COUNT = 64
_MIN_PARTICLE_COUNT = 128
_MAX_BATCH_SIZE = 200_000  # values, so that the arrays of a batch stay in the processor's cache
_GRADIENT_COST = 3.0  # in evaluations of the density
_MAX_ROUND_COUNT = 3


class _Particles:
    """Points in the whitened coordinates, with r and its gradient. Their integers never change."""

    def __init__(self, target: Target, proposal: Proposal, integers: Floats, w: Floats) -> None:
        self._target, self._proposal, self._integers, self._w = target, proposal, integers, w
        u = proposal.unwhiten(integers, w)
        self.ratios, self._gradient = self._compute_ratios(u, w), self._compute_gradient(u, w)

    def _compute_ratios(self, u: Floats, w: Floats) -> Floats:
        log_q = self._proposal.compute_whitened_log_density(self._integers, w)
        return self._target.compute_log_density(u) - log_q

    def _compute_gradient(self, u: Floats, w: Floats) -> Floats:
        return self._proposal.whiten_gradient(self._integers, self._target.compute_gradient(u)) + w

    def move(self, beta: float, step_count: int, rng: np.random.Generator) -> float:
        """Make a transition of a quarter period under π_β, and return the acceptance rate."""
        w, gradient, momentum = self._w, self._gradient, rng.standard_normal(self._w.shape)
        log_acceptance = 0.5 * (_sum_squares(w) + _sum_squares(momentum)) - beta * self.ratios
        angle = 0.5 * math.pi / step_count
        cosine, sine, kick = math.cos(angle), math.sin(angle), 0.5 * angle * beta
        for _ in range(step_count):
            momentum += kick * gradient
            w, momentum = cosine * w + sine * momentum, cosine * momentum - sine * w
            u = self._proposal.unwhiten(self._integers, w)
            gradient = self._compute_gradient(u, w)
            momentum += kick * gradient
        ratios = self._compute_ratios(u, w)
        log_acceptance += beta * ratios - 0.5 * (_sum_squares(w) + _sum_squares(momentum))
        is_accepted = np.log(rng.random(len(w))) < log_acceptance
        self._w = np.where(is_accepted[:, None], w, self._w)
        self._gradient = np.where(is_accepted[:, None], gradient, self._gradient)
        self.ratios = np.where(is_accepted, ratios, self.ratios)
        return float(is_accepted.mean())


def _sum_squares(x: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", x, x))


def can_anneal(target: Target, proposal: Proposal) -> bool:
    is_moved = ~proposal.is_categorical
    return bool(not proposal.mixture and is_moved.any() and target.is_smooth[is_moved].all())


def estimate_by_annealing(
    target: Target, proposal: Proposal, draws: Floats, mcse: float, rng: np.random.Generator
) -> Estimate:
    """Return an estimate whose error is about `mcse`, from coordinates `draws` (chain, draw, ·)."""
    rows = draws.reshape(-1, draws.shape[2])
    sample = proposal.whiten(rows[:: max(len(rows) // _TUNING_PARTICLE_COUNT, 1)])
    for step_count in _STEP_COUNTS:
        if _Particles(target, proposal, *sample).move(1.0, step_count, rng) > _MIN_ACCEPTANCE:
            break

    def compute_works(integers: Floats, w: Floats, betas: Floats) -> Floats:
        works = []
        for batch in np.array_split(np.arange(len(w)), 1 + w.size // _MAX_BATCH_SIZE):
            particles = _Particles(target, proposal, integers[batch], w[batch])
            total = particles.ratios.copy()
            for beta in betas:
                particles.move(beta, step_count, rng)
                total += particles.ratios
            works.append(total / (len(betas) + 1))
        return np.concatenate(works)

    # A pilot with few particles shows how many transitions the requested error needs.
    ratios = _Particles(target, proposal, *sample).ratios
    min_level_count = max(2, math.ceil(min(ratios[np.isfinite(ratios)].var(), 1e3)))
    max_transition_count = config.MAX_STAGE_COST / (2 * _GRADIENT_COST * step_count * target.cost)
    transition_count = min(_MIN_PARTICLE_COUNT * min_level_count, max_transition_count)
    for _ in range(_MAX_ROUND_COUNT):
        particle_count = max(transition_count / min_level_count / 4, _MIN_PARTICLE_COUNT)
        starts = draws[:, :: math.ceil(len(rows) / particle_count)]
        level_count = max(2, math.ceil(transition_count / starts[..., 0].size))
        betas = np.arange(1, level_count) / level_count
        backward = compute_works(*proposal.whiten(starts.reshape(-1, rows.shape[1])), betas[::-1])
        forward = compute_works(*proposal.sample(len(backward), rng), betas)
        estimate = estimate_by_bridge(backward.reshape(len(draws), -1), forward, METHOD)
        if estimate.mcse <= mcse or transition_count >= max_transition_count:
            break
        growth = max(1.3 * (estimate.mcse / mcse) ** 2, 2.0)
        transition_count = min(transition_count * growth, max_transition_count)
    return estimate
