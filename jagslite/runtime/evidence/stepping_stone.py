"""Stepping-stone sampling (Xie, Lewis, Fan, Kuo and Chen 2011) from parallel tempering.

The replicas of `mcmc.tempering` have the densities π₀, …, π_N, from the reference distribution to
the posterior, with the integrals Z₀, …, Z_N. Then

    log Z_N = log Z₀ + Σᵢ log(Zᵢ₊₁/Zᵢ),

where each ratio is a bridge between two consecutive replicas. Z₀ is the probability, under the
reference, that the likelihood is positive. The error comes from the series of all the bridges'
terms together, as swaps make the replicas dependent.
"""

import math

import numpy as np

from jagslite.density.log_density import LogDensity
from jagslite.density.reference_distribution import ReferenceDistribution
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Floats
from jagslite.mcmc.adaptation.tempering_schedule import REFERENCE_LOG_BETA
from jagslite.mcmc.tempering import TemperingKernel, TemperingState
from jagslite.runtime.chain import Chain
from jagslite.runtime.evaluation.bridge_sampling import (
    Estimate,
    compute_variance_of_mean,
    solve_bridge,
)
from jagslite.runtime.evaluation.draw_evaluation import evaluate_draws, find_inputs
from jagslite.runtime.evidence import config
from jagslite.runtime.evidence.batch_evaluation import BatchProgram
from jagslite.runtime.evidence.chains import ModelVariant, PosteriorSampler
from jagslite.runtime.scheduler import ChainScheduler

METHOD = "stepping-stone sampling"
_FIRST_ITERATION_COUNT = 500
_MAX_ITERATION_COUNT = 20_000
_COST_FACTOR = 4  # by which the last resort may exceed the cost of another stage
_MIN_VALID_DRAW_COUNT = 10
_MAX_REFERENCE_DRAW_COUNT = 4_000_000


def estimate_by_stepping_stones(
    model: ModelVariant, sampler: PosteriorSampler, mcse: float, rng: np.random.Generator
) -> Estimate:
    """Return the estimate from the tempered chains of `sampler`, or NaN if there is none."""
    kernel, *_ = *sampler.compiled.planner_state.kernels, None
    log_value, variance = _estimate_reference_mass(Joint(model.build_graph()), mcse / 2, rng)
    if not isinstance(kernel, TemperingKernel) or math.isinf(variance):
        return Estimate(math.nan, math.inf, METHOD)
    cost = sampler.estimate_draw_cost()
    max_count = _COST_FACTOR * config.MAX_STAGE_COST / (cost * len(sampler.chains))
    max_count = min(max_count, _MAX_ITERATION_COUNT)
    ratios = _record_ratios(sampler, kernel, _FIRST_ITERATION_COUNT)
    while True:
        log_ratio, ratio_variance = _sum_bridges(ratios)
        error, count = math.sqrt(variance + ratio_variance), ratios.shape[1]
        if not error > mcse or count >= max_count:
            break
        required_count = min(count * max(1.2 * (error / mcse) ** 2, 1.5), max_count)
        new_ratios = _record_ratios(sampler, kernel, math.ceil(required_count - count))
        ratios = np.concatenate([ratios, new_ratios], axis=1)
    return Estimate(log_value + log_ratio, error if math.isfinite(error) else math.inf, METHOD)


def _record_ratios(sampler: PosteriorSampler, kernel: TemperingKernel, count: int) -> Floats:
    """Return log πᵢ₊₁ − log πᵢ as (chain, iteration, at replica i or at replica i + 1, i)."""
    dag, chains = sampler.compiled.planner_state.dag, sampler.chains
    variables = find_inputs(kernel.swap_density)
    indices = dag.get_state_indices(variables)
    beta_column = int(np.flatnonzero(indices == kernel.density.state_indices[0])[0])
    programs = [BatchProgram.from_expression(kernel.swap_density, variables) for _ in chains]
    ratios = np.empty((len(chains), count, 2, kernel.replica_count - 1))

    def record_chunk(index: int, start: int, iteration_count: int) -> None:
        replicas = _get_replica_states(chains[index])
        batch_size = max(config.MAX_STORED_VALUE_COUNT // (50 * replicas.size), 1)
        for first in range(start, start + iteration_count, batch_size):
            size = min(batch_size, start + iteration_count - first)
            points = np.empty((size, kernel.replica_count, len(indices)))
            for row in points:
                chains[index].run_iterations(1)
                row[:-1], row[-1] = replicas[:, indices], chains[index].context.state[indices]
            log_betas, values = points[0, :, beta_column].copy(), []
            for shift in (0, -1, 1):
                points[:, :, beta_column] = np.roll(log_betas, shift)
                outputs = programs[index].evaluate(points.reshape(-1, len(indices)))
                values.append(outputs.reshape(size, -1))
            own, following, preceding = values
            with np.errstate(invalid="ignore"):
                ratios[index, first : first + size, 0] = (following - own)[:, :-1]
                ratios[index, first : first + size, 1] = (own - preceding)[:, 1:]

    scheduler = ChainScheduler(None, None)
    scheduler.run_chains("tempering", len(chains), count, record_chunk)
    scheduler.raise_if_interrupted()
    return np.where(np.isnan(ratios), -np.inf, ratios)


def _get_replica_states(chain: Chain) -> Floats:
    states = (state for _, state in chain.kernel_state.iterate_states())
    return next(state for state in states if isinstance(state, TemperingState)).parameters.states


def _sum_bridges(ratios: Floats) -> tuple[float, float]:
    """Return the mean of the chains' log(Z_N/Z₀), and its variance. Each has its own schedule."""
    totals, terms = np.zeros(len(ratios)), np.zeros(ratios.shape[:2])
    for chain, pair in np.ndindex(len(ratios), ratios.shape[3]):
        bridge = solve_bridge(ratios[chain, :, 1, pair], ratios[chain, :, 0, pair], 1.0)
        totals[chain] += bridge.log_value
        terms[chain] += bridge.proposal_terms - bridge.posterior_terms
    # With the totals added, chains that disagree reduce the effective size.
    return float(totals.mean()), compute_variance_of_mean(terms + totals[:, None])


def _estimate_reference_mass(
    joint: Joint, mcse: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Return log Z₀ and its variance, from independent draws of the reference."""
    if not (draws := ReferenceDistribution.from_joint(joint).build_draws()):
        return math.nan, math.inf
    density, (variables, values) = LogDensity.from_joint(joint), draws
    log_weight = density.log_likelihood.build_sum() * math.exp(REFERENCE_LOG_BETA)
    log_weight += density.constraints.build_sum()
    log_weight = Expr(joint.dag, joint.dag.substitute(log_weight.refs, variables.refs, values.refs))
    max_count = min(
        config.MAX_STAGE_COST / (density.terms.count_operands() + 1), _MAX_REFERENCE_DRAW_COUNT
    )
    weights = np.empty(0)
    while True:
        rows = np.empty((1, max(3 * len(weights), config.DRAW_COUNT), 0))
        log_weights = evaluate_draws(log_weight, NO_NODES, rows, [int(rng.integers(2**63))]).ravel()
        weights = np.append(weights, np.where(np.isfinite(log_weights), np.exp(log_weights), 0.0))
        is_estimable = weights.sum() >= _MIN_VALID_DRAW_COUNT
        variance = weights.var() / weights.mean() ** 2 / len(weights) if is_estimable else math.inf
        if variance <= mcse**2 or len(weights) >= max_count:
            return float(np.log(weights.mean())), float(variance)
