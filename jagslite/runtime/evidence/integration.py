"""The integral of a model's density over its latent nodes, by the cheapest reliable estimator.

1. It is exact if every latent node can be summed or integrated out.
2. Bridge sampling uses a proposal that is fitted to other draws than those of the bridge. It adds
   proposals, then quadrature over independent effects or annealing, and then posterior draws,
   until its error is small enough.
3. If the chains are in different modes, the bridge is repeated with draws from parallel tempering.
4. Stepping-stone sampling is used if that fails too, or if relabellings cannot be enumerated.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import numpy as np

from jagslite.density.constraints import mark_index_ancestors
from jagslite.graph.joint import Joint
from jagslite.jit.pointers import Floats
from jagslite.planner.state import PlannerState
from jagslite.results.diagnostics import compute_rhat_from_moments
from jagslite.runtime.evaluation.bridge_sampling import Estimate, estimate_by_bridge
from jagslite.runtime.evidence import annealing, config
from jagslite.runtime.evidence.batch_evaluation import BatchProgram
from jagslite.runtime.evidence.chains import ModelVariant, PosteriorSampler
from jagslite.runtime.evidence.effect_quadrature import QuadratureTarget, find_independent_effects
from jagslite.runtime.evidence.folding import GroupTooLargeError
from jagslite.runtime.evidence.marginalization import marginalize_joint
from jagslite.runtime.evidence.proposal import Proposal
from jagslite.runtime.evidence.stepping_stone import estimate_by_stepping_stones
from jagslite.runtime.evidence.target import BridgeTarget, Target

_BRIDGE = "bridge sampling"
_NO_ESTIMATE = Estimate(math.nan, math.inf, _BRIDGE)
_MIN_PROPOSAL_COUNT = 2000
_MAX_PROPOSALS_PER_DRAW = 40
_MAX_BATCH_SIZE = 200_000  # values, so that the arrays of a batch stay in the processor's cache
_MAX_ALLOCATION_COUNT = 4
_ANNEALING_RATIO = 1.5  # of the error to the required one; below it, more draws are cheaper
_MAX_GROWTH = 8.0
_QUADRATURE_DRAW_COUNT = 500  # in the first round of the bridge


def integrate_density(
    model: ModelVariant,
    create_sampler: Callable[[], PosteriorSampler],
    method: str,
    mcse: float,
    rng: np.random.Generator,
) -> Estimate:
    """Return the log integral, with an error of at most `mcse` if the limits of `config` allow."""
    state = marginalize_joint(Joint(model.build_graph()))
    if not len(state.chain_variables):
        return _evaluate_exact_integral(state)

    get_sampler = functools.cache(create_sampler)

    @functools.cache
    def get_tempered_sampler() -> PosteriorSampler:
        compiled = model.compile("tempering")
        return PosteriorSampler.warm_up(compiled, rng, lambda: get_sampler().sample_latent_values())

    estimate = _NO_ESTIMATE
    can_temper = state.log_density.terms.count_operands() <= config.MAX_TEMPERED_OPERAND_COUNT
    if method == "bridge" or (method == "auto" and _suits_bridge(state)):
        with contextlib.suppress(GroupTooLargeError):
            estimate, chains_agree = _run_bridge(state, get_sampler(), mcse, rng)
            if not chains_agree and can_temper:
                estimate, _ = _run_bridge(state, get_tempered_sampler(), mcse, rng)
    max_mcse = max(mcse, config.MAX_RELIABLE_MCSE) if can_temper else math.inf
    if method == "bridge" or estimate.mcse < max_mcse:
        return estimate
    if not (tempered := get_tempered_sampler().compiled.planner_state).kernels:
        return _evaluate_exact_integral(tempered)  # its rules eliminate nodes in another order
    alternative = estimate_by_stepping_stones(model, get_tempered_sampler(), mcse, rng)
    return min(alternative, estimate, key=lambda each: each.mcse)


def _evaluate_exact_integral(state: PlannerState) -> Estimate:
    """Return the terms of a `state` whose only chain variable, if any, is log β = 0."""
    program = BatchProgram.from_terms(state.terms, state.chain_variables)
    value = program.evaluate(np.zeros((1, len(state.chain_variables))))[0, 0]
    return Estimate(float(value), 0.0, "exact")


def _suits_bridge(state: PlannerState) -> bool:
    """Return whether no remaining node has atoms, and no allocations hide relabellings."""
    variables = state.chain_variables
    is_integer = state.dag.is_integer[variables] != 0
    factors = state.latent.select_factors(variables[~is_integer])
    if any(factor.distribution.spec.is_atomic for factor in factors):
        return False
    allocation_count = int(mark_index_ancestors(state.terms)[variables[is_integer]].sum())
    return allocation_count <= _MAX_ALLOCATION_COUNT


def _run_bridge(
    state: PlannerState, sampler: PosteriorSampler, mcse: float, rng: np.random.Generator
) -> tuple[Estimate, bool]:
    """Return the estimate, and whether the chains agree."""
    variables = state.chain_variables
    max_count = max(config.MAX_STORED_VALUE_COUNT // len(variables), config.MIN_DRAW_COUNT)
    draws = sampler.sample_draws(variables, min(config.DRAW_COUNT, max_count))
    target = Target(state, draws, rng)
    training, test = np.array_split(target.unconstrain(draws), 2, axis=1)
    pooled, is_annealed = _NO_ESTIMATE, False
    max_rhat = config.MAX_RHAT
    effects = None if target.is_folded else find_independent_effects(state)
    while True:
        # Each round uses new draws, and so needs only the precision that earlier rounds lack.
        required_mcse = max(mcse**-2 - pooled.mcse**-2, 0.1 * mcse**-2) ** -0.5
        chains_agree = _compute_max_rhat(test) <= max_rhat
        proposal = Proposal(target, training.reshape(-1, training.shape[2]), rng)
        estimate = _bridge_proposal(target, proposal, test, required_mcse, rng)
        is_far = estimate.mcse > _ANNEALING_RATIO * required_mcse
        if chains_agree and is_far and effects is not None:
            integrated = _bridge_top_level(QuadratureTarget(state, effects, draws), mcse, rng)
            if integrated.mcse <= mcse:
                return integrated, True
            estimate, effects = min(estimate, integrated, key=lambda each: each.mcse), None
            is_far = estimate.mcse > _ANNEALING_RATIO * required_mcse
        was_annealed = is_annealed
        if chains_agree and is_far and annealing.can_anneal(target, proposal):
            annealed = annealing.estimate_by_annealing(target, proposal, test, required_mcse, rng)
            estimate, is_annealed = min(estimate, annealed, key=lambda each: each.mcse), True
        if not chains_agree:
            estimate = estimate._replace(mcse=max(estimate.mcse, 2 * config.MAX_RELIABLE_MCSE))
        pooled = _pool_estimates(pooled, estimate)
        if chains_agree and (pooled.mcse <= mcse or was_annealed):
            return pooled, True
        affordable_count = config.MAX_STAGE_COST / sampler.estimate_draw_cost()
        limit = min(max_count, config.MAX_DRAW_COUNT, affordable_count)
        count = test[..., 0].size
        if max_rhat == config.MAX_FINAL_RHAT and (not chains_agree or count >= 0.9 * limit):
            return pooled, chains_agree
        growth = min(max((estimate.mcse / mcse) ** 2, 2.0), _MAX_GROWTH)
        count = max(int(min(count * growth, limit)), config.MIN_DRAW_COUNT)
        training = np.concatenate([training, test], axis=1)[:, -(max_count // len(test)) :]
        test = target.unconstrain(draws := sampler.sample_draws(variables, count))
        max_rhat = config.MAX_FINAL_RHAT


def _bridge_top_level(target: QuadratureTarget, mcse: float, rng: np.random.Generator) -> Estimate:
    """Bridge in the coordinates that remain. Each evaluation is costly, so it tries few draws."""
    training, test = np.array_split(target.coordinates, 2, axis=1)
    proposal = Proposal(target, training.reshape(-1, training.shape[2]), rng)
    for step in sorted({max(test[..., 0].size // _QUADRATURE_DRAW_COUNT, 1), 1}, reverse=True):
        estimate = _bridge_proposal(target, proposal, test[:, ::step], 0.9 * mcse, rng)
        estimate = estimate._replace(mcse=math.hypot(estimate.mcse, target.error))
        if estimate.mcse <= mcse:
            break
    return estimate


def _pool_estimates(a: Estimate, b: Estimate) -> Estimate:
    """Weight independent estimates by their precision. One that is unreliable gets no weight."""
    better, worse = sorted((a, b), key=lambda each: each.mcse)
    if not 0 < worse.mcse < config.MAX_RELIABLE_MCSE:
        return better
    weight = better.mcse**2 / (better.mcse**2 + worse.mcse**2)
    log_value = better.log_value + weight * (worse.log_value - better.log_value)
    return Estimate(log_value, better.mcse * math.sqrt(1 - weight), better.method)


def _compute_max_rhat(draws: Floats) -> float:
    """Return the largest R-hat of the coordinates of `draws` (chain, draw, coordinate)."""
    rhats = compute_rhat_from_moments(draws.mean(axis=1), draws.var(axis=1, ddof=1), draws.shape[1])
    return float(np.nan_to_num(rhats, nan=1.0).max())


def _bridge_proposal(
    target: BridgeTarget, proposal: Proposal, draws: Floats, mcse: float, rng: np.random.Generator
) -> Estimate:
    """Bridge to `draws` (chain, draw, coordinate), adding proposals while they can reach `mcse`."""
    rows = draws.reshape(-1, draws.shape[2])
    batch_size = max(_MAX_BATCH_SIZE // rows.shape[1], 16)
    batches = np.array_split(rows, math.ceil(len(rows) / batch_size))
    posterior_ratios = np.concatenate(
        [target.compute_log_density(u) - proposal.compute_log_density(u) for u in batches]
    ).reshape(draws.shape[:2])
    max_count = min(_MAX_PROPOSALS_PER_DRAW * len(rows), config.MAX_STAGE_COST / target.cost)
    parts, count, required_count = [], 0, min(_MIN_PROPOSAL_COUNT, len(rows))
    while True:
        while count < required_count:
            integers, w = proposal.sample(min(batch_size, required_count - count), rng)
            log_q = proposal.compute_whitened_log_density(integers, w)
            parts.append(target.compute_log_density(proposal.unwhiten(integers, w)) - log_q)
            count += len(w)
        estimate = estimate_by_bridge(posterior_ratios, np.concatenate(parts), _BRIDGE)
        # At best, the variance falls in proportion to the total number of draws.
        predicted_count = (count + len(rows)) * (estimate.mcse / mcse) ** 2 - len(rows)
        if estimate.mcse <= mcse or count >= max_count or predicted_count > 2 * max_count:
            return estimate
        required_count = math.ceil(min(max(1.2 * predicted_count, 1.5 * count), max_count))
