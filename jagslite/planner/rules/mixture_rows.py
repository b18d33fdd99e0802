"""The rule that evaluates the summed-out likelihood of a large mixture in one operation."""

import numpy as np

from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.functions import log_add_exp
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState


@define_rule("fused mixture rows", Phase.REWRITE)
def fuse_mixture_rows(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, terms, limits = state.dag, state.terms, config.mixtures
    # With a variable for each row, as under individual effects, the rows share no coefficients.
    min_count = max(limits.min_row_count, len(state.chain_variables))
    if len(terms) < min_count or not state.assignments:
        return state
    indices = np.flatnonzero(terms.codes == log_add_exp.code)
    if len(indices) < min_count:
        return state
    from jagslite.planner.analysis import mixture_rows  # which a small model does not load

    is_selected, log_weights = mixture_rows.find_log_weights(dag, terms.right[indices])
    indices = indices[is_selected]
    if len(indices) < min_count:
        return state
    max_cost = limits.max_cost_ratio * terms.take(indices).count_operands()
    likelihood = mixture_rows.build_mixture_likelihood(
        Expr(dag, log_weights), terms.weight[indices], max_cost
    )
    if likelihood is None:
        return state
    return state.replace_terms(terms.drop(indices) + Terms.from_expressions(dag, [likelihood]))
