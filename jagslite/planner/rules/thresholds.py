"""Integrating out a continuous node z that is used only through one comparison, such as step(z).

The comparison is 1 if z > c, or else if z < c, for a threshold c that does not depend on z. So it
is a Bernoulli variable b, whose probability is a tail of the distribution of z: a probit for a
normal z (Albert and Chib 1993), and a logit for a logistic one. b is summed out. A monitor draws b
given the other nodes, and then z from its distribution truncated to that side of c.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, build_single_ref_rows, collect_linear_form
from jagslite.ir.expr import Expr, get_operand
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import less, log_sum_exp, where
from jagslite.ir.refs import ONE, ZERO
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Ints
from jagslite.library.formulas import less_equal
from jagslite.mcmc.categorical import build_log_weights
from jagslite.planner.analysis.cancellation import cancel_like_terms
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.enumeration import build_categorical_draw
from jagslite.planner.state import (
    ConditionalDraw,
    PlannerState,
    Rejection,
    SamplerAssignment,
    SamplerKind,
)


class _Thresholded(NamedTuple):
    """A batch of nodes z, and for each its comparison."""

    factor: Factor
    comparisons: Ints
    threshold: Expr  # c
    is_increasing: bool  # whether the comparisons are 1 for z > c


@define_rule(
    "integrated out (threshold)",
    Phase.MARGINALIZE,
    "an unbounded node that is used only in one comparison, such as `step(z)`",
)
def integrate_out_thresholded(
    state: PlannerState, config: PlannerConfig
) -> PlannerState | Rejection:
    dag = state.dag
    codes = dag.code[: len(dag)]
    comparisons = find_nonzero((codes == less.code) | (codes == less_equal.code))
    if not len(comparisons):
        return state
    comparisons = comparisons[dag.mark_ancestors(state.terms.refs)[comparisons]]
    candidates = state.select_scalars(is_integer=False)
    while batches := _find_batches(state, candidates, comparisons):
        variables = np.concatenate([batch.factor.x.refs for batch in batches])
        terms, indicators, draws = _replace_comparisons(state.terms, batches)
        has_other_use = dag.mark_ancestors(terms.refs)[variables]
        if has_other_use.any():
            candidates = variables[~has_other_use]
            continue
        if (result := _sum_out_indicators(terms, indicators, config)) is None:
            return Rejection("the sum over the outcomes of the comparisons would be too costly")
        reason = "only their side of a threshold matters"
        assignment = SamplerAssignment(SamplerKind.INTEGRATED_OUT, variables, reason)
        return state.eliminate_variables(assignment, result[0], draws + result[1])
    return state


def _find_batches(state: PlannerState, candidates: Ints, comparisons: Ints) -> list[_Thresholded]:
    """Return the `candidates` that feed exactly one of `comparisons`, linearly."""
    dag, count = state.dag, len(comparisons)
    last, first = (
        dag.propagate_max_label(comparisons, labels, upward=True)
        for labels in (np.arange(1, count + 1), np.arange(count, 0, -1))
    )
    is_unbounded = np.isinf(dag.get_bounds(candidates)).all(axis=0)
    candidates = candidates[is_unbounded & (last + first == count + 1)[candidates]]
    batches, is_free = [], np.ones(count, bool)
    for factor in state.latent.select_factors(candidates) if len(candidates) else ():
        distribution = factor.distribution
        bounds = distribution.lower, distribution.upper, factor.censoring_bounds
        if not distribution.spec.tail or any(bound is not None for bound in bounds):
            continue
        indices = last[factor.x.refs] - 1
        coefficients, intercepts = _split_differences(dag, comparisons[indices], factor.x.refs)
        is_usable = is_free[indices] & (np.bincount(indices)[indices] == 1)
        for sign in (1, -1):
            if len(rows := np.flatnonzero(is_usable & (sign * coefficients > 0))):
                threshold = intercepts[rows] * (-1.0 / coefficients[rows])
                nodes = comparisons[indices[rows]]
                batches.append(_Thresholded(factor.take(rows), nodes, threshold, sign > 0))
                is_free[indices[rows]] = False
    return batches


def _split_differences(dag: ExpressionGraph, comparisons: Ints, z: Ints) -> tuple[np.ndarray, Expr]:
    """Return a and d such that each comparison tests a·z + d > 0. a is 0 if it is not constant."""
    nodes, count = Expr(dag, comparisons), len(z)
    differences = (get_operand(nodes, 1) - get_operand(nodes, 0)).refs
    intercepts = Expr(dag, dag.substitute(differences, z, ZERO))
    roots = build_single_ref_rows(differences)
    if (form := collect_linear_form(dag, roots, count, dag.mark_descendants(z))) is None:
        return np.zeros(count), intercepts
    form = form.take(form.second != ONE)
    is_linear = (form.second == z[form.row]) & (form.first == ONE) & (form.factor == ONE)
    is_valid = np.bincount(form.row, ~is_linear, count) == 0
    return np.where(is_valid, np.bincount(form.row, form.weight, count), 0.0), intercepts


def _replace_comparisons(
    terms: Terms, batches: list[_Thresholded]
) -> tuple[Terms, Ints, list[ConditionalDraw]]:
    """Return the terms with each b instead of its z, the variables b, and draws of z given b."""
    dag = terms.dag
    indicators, changes, draws = [NO_NODES], [], []
    for factor, _, threshold, is_increasing in batches:
        distribution, z = factor.distribution, factor.x
        b = Expr(dag, dag.add_variables(len(factor), 0.0, 1.0, is_integer=True))
        changes += [
            -distribution.spec.log_density(z, *distribution.arguments),
            b * distribution.log_tail(threshold, is_increasing),
            (1.0 - b) * distribution.log_tail(threshold, not is_increasing),
        ]
        is_above = b if is_increasing else 1.0 - b
        side = where(is_above, threshold, -math.inf), where(is_above, math.inf, threshold)
        draws.append((z.refs, distribution.truncate(*side).draw(len(factor)).refs))
        indicators.append(b.refs)
    replacement = np.concatenate([batch.comparisons for batch in batches]), np.hstack(indicators)
    terms = cancel_like_terms(terms + Terms.from_expressions(dag, changes)).substitute(*replacement)
    return terms, replacement[1], [(z, dag.substitute(refs, *replacement)) for z, refs in draws]


def _sum_out_indicators(
    terms: Terms, indicators: Ints, config: PlannerConfig
) -> tuple[Terms, list[ConditionalDraw]] | None:
    """Sum out one independent set of `indicators` in each round. None means too costly."""
    dag, draws = terms.dag, []
    max_cost = config.max_summation_growth * terms.count_operands()
    for _ in range(config.max_sequential_rounds):
        is_selected = terms.find_independent_set(indicators, np.arange(1, len(indicators) + 1))
        selected, indicators = indicators[is_selected], indicators[~is_selected]
        log_weights = build_log_weights(terms, selected)
        draws.append((selected, build_categorical_draw(log_weights, selected).refs))
        terms = terms.drop(terms.intersect_mask(dag.mark_descendants(selected)))
        terms += Terms.from_expressions(dag, [log_sum_exp(log_weights)])
        if terms.count_operands() > max_cost:
            break
        if not len(indicators):
            return terms.flatten(), draws
    return None
