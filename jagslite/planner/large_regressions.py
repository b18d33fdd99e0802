"""The default plan of a model with a large regression, without the nodes of its rows."""

from dataclasses import replace

import numpy as np

from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.library.elementwise import cut
from jagslite.library.matrix_products import multiply_row
from jagslite.planner import planner
from jagslite.planner.rule import PlannerRule, apply_rules
from jagslite.planner.rules.glm_subsampling import NOT_NORMAL, assign_subsampling
from jagslite.planner.rules.spike_slab import assign_spike_slab
from jagslite.planner.state import PlannerState


def plan_large_regressions(graph: Graph) -> PlannerState | None:
    """Return the plan for summaries of `graph.regressions`, or None if it needs their rows.

    Every rule can use the summary of many normal rows. That of other rows suits only subsampling,
    and the products with a wide matrix suit only spike and slab.
    """
    dag, regressions = graph.dag, graph.regressions
    if not regressions or cut.code in dag.code[: len(dag)]:
        return None
    has_many_rows = all(each.has_many_rows for each in regressions)
    non_normal_count = sum(not each.is_normal for each in regressions)
    if has_many_rows and not non_normal_count:
        return planner.build_plan(summarize_rows(graph), {}, gibbs_only=False)
    if all(each.is_wide for each in regressions) and dag.is_integer[dag.variables].any():
        return _plan_with_rule(graph, summarize_rows(graph, keeps_products=True), assign_spike_slab)
    if has_many_rows and non_normal_count == 1:
        return _plan_with_rule(graph, summarize_rows(graph), assign_subsampling)
    return None


def summarize_rows(graph: Graph, keeps_products: bool = False) -> Joint:
    """Return the joint with summary factors, or else product factors, for `graph.regressions`."""
    summaries = {
        each.factor: [each.build_product_factor()]
        if keeps_products
        else each.build_summary_factors()
        for each in graph.regressions
    }
    factors = [part for factor in graph.factors for part in summaries.get(factor, [factor])]
    return Joint.from_factors(graph.dag, factors)


def _plan_with_rule(graph: Graph, summary: Joint, rule: PlannerRule) -> PlannerState | None:
    """Return the default plan if `rule` applies, and leaves no product for the later rules.

    If subsampling rejects the shape of the posterior, the rows are planned without a second test.
    """
    rules, config = [*planner.INITIAL_RULES, *planner.DEFAULT_RULES], planner.DEFAULT_CONFIG
    index, state = rules.index(rule), PlannerState.from_joint(summary)
    if not state.terms.offset > -np.inf:
        return None
    state = apply_rules(state, rules[: index + 1], config)
    dag, outcomes = graph.dag, [each for each in state.outcomes if each.rule_name == rule.name]
    if any(rejection is NOT_NORMAL for each in outcomes for rejection in each.rejections):
        rules[index] = replace(rule, apply=lambda *_: NOT_NORMAL)
        return apply_rules(PlannerState.from_joint(Joint(graph)), rules, config)
    if not any(each.assignments for each in outcomes):
        return None
    if multiply_row.code in dag.code[np.flatnonzero(dag.mark_ancestors(state.terms.refs))]:
        return None
    return apply_rules(state, rules[index + 1 :], config)
