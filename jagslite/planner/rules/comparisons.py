"""Rewrites of comparisons, such as `step(x)` and `a < b`, that give NUTS a gradient.

The logarithm of a comparison, as in `one ~ dbern(step(a - b))`, is an inequality constraint.

Other comparisons often only select between two formulas that agree where it switches, as in
(x − c)·step(x − c). The density then has a kink but no jump. Such a comparison is replaced by an
equal operation that counts as differentiable. Hamiltonian dynamics are reversible and preserve
volume under any gradient, so a wrong decision here would affect only the efficiency.
"""

import numpy as np

from jagslite.density.comparison_slacks import find_comparison_slacks
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, Primitive, get_operand
from jagslite.ir.functions import (
    less,
    require_nonnegative,
    require_positive,
)
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Ints
from jagslite.library.formulas import less_equal
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.bounds import narrow_bounds
from jagslite.planner.state import PlannerState

_KINK_COMPARISONS = {
    comparison.code: Primitive(comparison.function, op.INTEGER, low=0.0, high=1.0)
    for comparison in (less, less_equal)
}


@define_rule("comparisons as constraints", Phase.REWRITE)
def convert_comparisons_to_constraints(state: PlannerState, config: PlannerConfig) -> PlannerState:
    if not len(comparisons := _find_comparisons(state)):
        return state
    dag, terms = state.dag, state.terms
    indices, slacks, is_strict = find_comparison_slacks(terms)
    if not (is_used := dag.mark_descendants(comparisons)[terms.right[indices]]).any():
        return state
    constraints = [
        require_positive(Expr(dag, slacks[is_used & is_strict])),
        require_nonnegative(Expr(dag, slacks[is_used & ~is_strict])),
    ]
    terms = terms.drop(indices[is_used]) + Terms.from_expressions(dag, constraints)
    return narrow_bounds(state.replace_terms(terms))


@define_rule("comparisons without a jump", Phase.REWRITE)
def mark_kinks(state: PlannerState, config: PlannerConfig) -> PlannerState:
    if not len(comparisons := _find_comparisons(state)) or (
        len(state.unassigned_variables) <= config.max_small_block_size
        and state.terms.count_operands() < config.min_gradient_operand_count
    ):
        return state
    from jagslite.planner.analysis.kinks import select_kinks  # which a small model does not load

    dag, kinks = state.dag, select_kinks(state, comparisons)
    if not len(kinks):
        return state
    replacements = kinks.copy()
    for code, replacement in _KINK_COMPARISONS.items():
        nodes = Expr(dag, kinks[dag.code[kinks] == code])
        values = replacement(get_operand(nodes), get_operand(nodes, 1))
        replacements[dag.code[kinks] == code] = values.refs
    return state.replace_terms(state.terms.substitute(kinks, replacements))


def _find_comparisons(state: PlannerState) -> Ints:
    """Return the comparisons in the terms that depend on an unassigned continuous variable."""
    dag, codes = state.dag, state.dag.code[: len(state.dag)]
    nodes = find_nonzero((codes == less.code) | (codes == less_equal.code))
    if not len(nodes):
        return nodes
    is_dependent = dag.mark_descendants(state.select_scalars(is_integer=False))
    return np.asarray(nodes[(dag.mark_ancestors(state.terms.refs) & is_dependent)[nodes]])
