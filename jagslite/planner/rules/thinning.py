"""Summing out a count N whose only child is a binomial count Y ~ dbin(q, N) (binomial thinning).

    N                   Y                     N − Y given Y
    Poisson(λ)          Poisson(λq)           Poisson(λ(1 − q))
    Binomial(m, p)      Binomial(m, pq)       Binomial(m − Y, p(1 − q)/(1 − pq))
    NegBin(r, o)        NegBin(r, oq)         NegBin(r + Y, o(1 − q)/(1 + oq))

Here o is the odds against a success, so NegBin(r, o) has the mean ro. Y may be observed, censored
or latent. If it is latent, it may be thinned and summed out in a later round.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.log_density import LogDensity, build_log_densities
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import build_censored_log_mass
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, reciprocal
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import minimum, require_nonnegative
from jagslite.ir.refs import are_nodes
from jagslite.jit.pointers import Ints, Mask
from jagslite.library import Distribution
from jagslite.library.discrete import BINOMIAL, GAMMA_POISSON, NEGATIVE_BINOMIAL, POISSON
from jagslite.library.odds import build_odds_against
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.bounds import narrow_bounds
from jagslite.planner.state import ConditionalDraw, PlannerState, SamplerAssignment, SamplerKind

_FAMILIES = POISSON, BINOMIAL, NEGATIVE_BINOMIAL, GAMMA_POISSON


class _Factors(NamedTuple):
    latent: list[Factor]
    observed: list[Factor]
    censored: list[Factor]


class _Thinning(NamedTuple):
    """Row k of `parent` is the size of row k of `child`, which is `rows[k]` of `source`."""

    parent: Factor
    child: Factor
    source: Factor
    rows: Ints


@define_rule(
    "summed out (thinning)",
    Phase.MARGINALIZE,
    "a `dpois`, `dbin` or `dnegbin` node that is used only as the size of one binomial count",
)
def collapse_thinning(state: PlannerState, config: PlannerConfig) -> PlannerState:
    # The density is rebuilt from the factors, which would undo an earlier elimination.
    if state.assignments or not any(map(_is_thinnable, state.latent.factors)):
        return state
    dag, joint = state.dag, state.joint
    factors = _Factors(list(joint.latent), list(joint.observed), list(joint.censored))
    constraints = list(joint.cut_point_constraints)
    parents: list[Factor] = []
    draws: list[ConditionalDraw] = []
    while len(parents) < config.counts.max_thinning_round_count and (
        thinning := _find_thinning(factors, constraints)
    ):
        parent, child = thinning.parent, thinning.child
        q = child.distribution.arguments[0]
        marginal, remainder = _build_distributions(parent.distribution, q, child.x)
        constraints += [term for _, term in parent.distribution.build_parameter_constraints()]
        constraints += [require_nonnegative(q), require_nonnegative(1.0 - q)]
        draws.append((parent.x.refs, (child.x + remainder.draw(len(parent))).refs))
        parents.append(parent)
        factors = _replace_factors(factors, thinning, marginal)
    if not parents:
        return state

    # A censored child is now drawn from its marginal distribution, and its parent after it.
    marginal_draws = [
        (f.x.refs, f.distribution.truncate(*f.censoring_bounds).draw(len(f)).refs)
        for f in factors.censored
        if f.censoring_bounds and f not in joint.censored
    ]
    is_redrawn = dag.build_mask(np.concatenate([NO_NODES, *(x for x, _ in marginal_draws)]))
    kept_draws = [(x[~is_redrawn[x]], refs[~is_redrawn[x]]) for x, refs in state.conditional_draws]
    terms = _build_terms(state, factors, constraints)
    state = replace(
        state,
        latent=LatentNodes(dag, factors.latent + parents),
        conditional_draws=(*kept_draws, *marginal_draws),
    )
    variables = np.concatenate([parent.x.refs for parent in parents])
    reason = "a binomial sample of such a count has a distribution of the same family"
    assignment = SamplerAssignment(SamplerKind.SUMMED_OUT, variables, reason)
    return narrow_bounds(state.eliminate_variables(assignment, terms, draws))


def _build_distributions(parent: Distribution, q: Expr, y: Expr) -> tuple[Distribution, ...]:
    """Return the distributions of Y, and of N − Y given Y."""
    if parent.spec is POISSON:
        (rate,) = parent.arguments
        return Distribution(POISSON, [rate * q]), Distribution(POISSON, [rate * (1.0 - q)])
    if parent.spec is BINOMIAL:
        p, size = parent.arguments
        missed = minimum((p * (1.0 - q)) * reciprocal(1.0 - p * q), 1.0)
        return Distribution(BINOMIAL, [p * q, size]), Distribution(BINOMIAL, [missed, size - y])
    first, r = parent.arguments
    odds = first * reciprocal(r) if parent.spec is GAMMA_POISSON else build_odds_against(first)[1]
    missed_odds = (odds * (1.0 - q)) * reciprocal(1.0 + odds * q)
    return (
        Distribution(NEGATIVE_BINOMIAL, [reciprocal(1.0 + odds * q), r]),
        Distribution(NEGATIVE_BINOMIAL, [reciprocal(1.0 + missed_odds), r + y]),
    )


def _is_untruncated(factor: Factor) -> bool:
    return factor.distribution.lower is None and factor.distribution.upper is None


def _is_thinnable(factor: Factor) -> bool:
    is_uncensored = factor.censoring_bounds is None
    return factor.distribution.spec in _FAMILIES and _is_untruncated(factor) and is_uncensored


def _find_thinning(factors: _Factors, constraints: list[Expr]) -> _Thinning | None:
    """Return the first batch of counts that are each used only as the size of one binomial."""
    candidates = list(filter(_is_thinnable, factors.latent))
    if not candidates:
        return None
    dag = candidates[0].x.dag
    is_candidate = dag.build_mask(np.concatenate([factor.x.refs for factor in candidates]))
    sizes: dict[Factor, Ints] = {}
    other_uses = [NO_NODES, *(term.refs.ravel() for term in constraints)]
    for factor in (*factors.latent, *factors.observed, *factors.censored):
        inputs = factor.get_parents()
        if factor.distribution.spec is BINOMIAL and _is_untruncated(factor):
            p, size = factor.distribution.arguments
            sizes[factor] = np.broadcast_to(size.refs, (len(factor),))
            inputs = [p, size[~gather_mask(is_candidate, size.refs)]]
            inputs += filter(None, factor.censoring_bounds or ())
        other_uses += [x.refs.ravel() for x in inputs]
    all_sizes = np.concatenate([NO_NODES, *sizes.values()])
    is_candidate &= np.bincount(all_sizes[are_nodes(all_sizes)], minlength=len(is_candidate)) == 1
    is_used = dag.mark_ancestors(np.concatenate(other_uses))  # reading refs may have added nodes
    for factor in candidates:
        refs = factor.x.refs
        is_parent = dag.build_mask(
            refs[gather_mask(is_candidate, refs) & ~gather_mask(is_used, refs)]
        )
        for source, size_refs in sizes.items() if is_parent.any() else ():
            is_child = gather_mask(is_parent, size_refs)
            # In a sequence within one factor, no node may be both a parent and a child in a round.
            if is_child.any():
                is_child &= ~gather_mask(dag.build_mask(size_refs[is_child]), source.x.refs)
            if len(rows := np.flatnonzero(is_child)):
                order = np.argsort(factor.x.refs)
                parent_rows = order[np.searchsorted(factor.x.refs[order], size_refs[rows])]
                parent = replace(  # `Factor.take` would ignore a permutation of all its rows
                    factor,
                    elements=factor.elements[parent_rows],
                    x=factor.x[parent_rows],
                    distribution=factor.distribution.take(parent_rows),
                )
                return _Thinning(parent, source.take(rows), source, rows)
    return None


def _replace_factors(factors: _Factors, thinning: _Thinning, marginal: Distribution) -> _Factors:
    """Return `factors` without the parents, and with `marginal` as the children's distribution."""
    is_parent = marginal.dag.build_mask(thinning.parent.x.refs)

    def replace_factor(factor: Factor) -> list[Factor]:
        is_kept: Mask = np.ones(len(factor), bool)
        parts = []
        if factor.relation is thinning.parent.relation:
            is_kept &= ~gather_mask(is_parent, factor.x.refs)
        if factor is thinning.source:
            is_kept[thinning.rows] = False
            parts.append(replace(thinning.child, distribution=marginal))
        if is_kept.all():
            return [factor]
        return [*parts, factor.take(np.flatnonzero(is_kept))] if is_kept.any() else parts

    return _Factors(*([p for f in group for p in replace_factor(f)] for group in factors))


def _build_terms(state: PlannerState, factors: _Factors, constraints: list[Expr]) -> Terms:
    latent, observed = map(build_log_densities, (factors.latent, factors.observed))
    censored = tuple(map(build_censored_log_mass, factors.censored))
    return LogDensity(state.dag, latent, observed, censored, tuple(constraints)).terms
