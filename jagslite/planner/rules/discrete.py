"""Summing out discrete nodes with few values, by variable elimination (Zhang and Poole 1994).

The log weight of value k of z is wₖ = Σ (terms that depend on z, at z = k). Summing out z replaces
those terms by log Σₖ exp(wₖ). Applied to one node after another, that is the backward recursion of
a hidden Markov model, and the conditional draws in reverse order are its forward sampling. Equal
expressions are one node of the graph, so identical capture histories are summed once.
"""

from dataclasses import replace

import numpy as np

from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import log_sum_exp, simplify_logs
from jagslite.jit.pointers import Ints
from jagslite.mcmc.categorical import build_log_weights
from jagslite.planner.analysis.coloring import build_interleaved_priorities, find_color_classes
from jagslite.planner.analysis.conjugacy import find_unassigned_conditionals
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.enumeration import build_categorical_draw, count_values
from jagslite.planner.rules.general_purpose import find_nondifferentiable_variables
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_MAX_ROUNDS = 100
_MAX_REDUCTION_FACTOR = 4  # by which cyclic reduction may exceed `max_summation_growth`
# Small models are cheap whatever their growth.
_NEGLIGIBLE_SIZE, _NEGLIGIBLE_COST = 200, 500


@define_rule("summed out (few values)", Phase.MARGINALIZE, "a discrete node")
def sum_out_discrete(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, variables = state.dag, state.select_scalars(is_integer=True)
    has_few_values = count_values(dag, variables) <= config.max_summed_value_count
    reason = f"it has more than {config.max_summed_value_count} values"
    state = state.reject_variables(variables[~has_few_values], reason)
    variables = variables[has_few_values]
    if not len(variables):
        return state

    if _has_sparse_conjugates(state, config):
        reason = "the sum would take the exact update from many probabilities with sparse priors"
        return state.reject_variables(variables, reason)
    result = eliminate_discrete(state, variables, config)
    if isinstance(result, Rejection):
        state = state.reject_variables(variables, result.reason)
        # The parts of an observed total may be unable to move singly, so they are tried alone.
        parts = variables[dag.mark_ancestors(_get_pivot_definitions(state))[variables]]
        if not len(parts) or isinstance(
            result := eliminate_discrete(state, parts, config), Rejection
        ):
            return state
    if _couples_single_site_updates(result, config):
        reason = "the sum would couple many nodes that can only be updated one at a time"
        return state.reject_variables(variables, reason)
    return result


def _has_sparse_conjugates(state: PlannerState, config: PlannerConfig) -> bool:
    """Return whether all continuous variables are conjugate, and many have a sparse prior.

    The logarithm of such a probability has a long tail that ends at a wall, which slows NUTS.
    """
    variables, sparse_count = state.unassigned_variables, 0
    for factor in state.latent.select_factors(variables):
        if factor.distribution.spec.name in ("ddirch", "dbeta"):
            for shape in factor.distribution.arguments:
                is_sparse = shape.values <= config.max_sparse_concentration
                sparse_count += factor.x.refs.size * int(is_sparse.sum()) // is_sparse.size
    if sparse_count < config.min_sparse_probability_count:
        return False
    conjugate_count = sum(
        len(c.variables) for c in state.run_analysis(find_unassigned_conditionals)
    )
    return conjugate_count == np.count_nonzero(state.dag.is_integer[variables] == 0)


def _get_pivot_definitions(state: PlannerState) -> Ints:
    """Return the refs that compute the solved variables from the others."""
    pivots = [a.variables for a in state.assignments if a.kind is SamplerKind.SOLVED]
    is_pivot = state.dag.build_mask(np.concatenate([NO_NODES, *pivots]))
    definitions = [refs for nodes, refs in state.conditional_draws if is_pivot[nodes].any()]
    return np.concatenate([NO_NODES, *definitions])


def _couples_single_site_updates(state: PlannerState, config: PlannerConfig) -> bool:
    """Return whether an array without a gradient now needs many sequential updates."""
    if len(state.unassigned_variables) <= config.max_coupled_variable_count:
        return False
    variables = find_nondifferentiable_variables(state, state.unassigned_variables)
    for array in state.latent.split_by_relation(variables):
        classes, coupled = find_color_classes(state.terms.select_dependent(array), array)
        if len(classes) + len(coupled) > config.max_coupled_variable_count:
            return True
    return False


def eliminate_discrete(
    state: PlannerState, variables: Ints, config: PlannerConfig
) -> PlannerState | Rejection:
    """Sum out all of `variables`, one independent set in each round."""
    dag, remaining = state.dag, variables
    too_costly = Rejection("the sum over all the discrete nodes would be too costly")
    is_dependent = state.terms.intersect_mask(dag.mark_descendants(variables))
    terms = state.terms.take(is_dependent)
    first_new_node, cost, max_growth = len(dag), terms.count_operands(), config.max_summation_growth
    rounds: list[tuple[Ints, Expr]] = []
    while count := len(remaining):
        # Children before parents, as long as a round removes enough nodes.
        is_selected = terms.find_independent_set(remaining, np.arange(1, count + 1))
        if config.max_sequential_rounds * is_selected.sum() < count:
            # Cyclic reduction removes alternate nodes, at K³ and not K² for each with K values.
            is_selected = terms.find_independent_set(remaining, build_interleaved_priorities(count))
            value_count = int(count_values(dag, variables).max())
            max_growth = config.max_summation_growth * min(value_count, _MAX_REDUCTION_FACTOR)
            if config.max_sequential_rounds * is_selected.sum() < count:
                return Rejection("the discrete nodes depend on each other too densely")
        selected, remaining = remaining[is_selected], remaining[~is_selected]
        log_weights = build_log_weights(terms, selected)
        rounds.append((selected, log_weights))
        terms = terms.drop(terms.intersect_mask(dag.mark_descendants(selected)))
        terms += Terms.from_expressions(dag, [log_sum_exp(log_weights)])
        new_node_count = len(dag) - first_new_node
        if new_node_count > max_growth * (cost + _NEGLIGIBLE_SIZE) or len(rounds) > _MAX_ROUNDS:
            return too_costly
    if terms.count_operands() > max_growth * cost // 2 + _NEGLIGIBLE_COST:
        return too_costly
    draws = [(nodes, build_categorical_draw(weights, nodes).refs) for nodes, weights in rounds]
    reason = "each has few values and few neighbours"
    left, right = simplify_logs(Expr(dag, terms.refs), first_new_node).refs.reshape(2, -1)
    return state.eliminate_variables(
        SamplerAssignment(SamplerKind.SUMMED_OUT, variables, reason),
        (state.terms.drop(is_dependent) + replace(terms, left=left, right=right)).flatten(),
        draws,
    )
