"""Equality constraints, such as an observed sum, which no update of a single variable can keep.

An equation a·x + r = 0, with a constant a, is solved for its pivot x = −r/a. The pivot leaves the
chain, and the other variables move freely. A continuous pivot contributes the Jacobian 1/|a|.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.density.constraints import mark_flagged_ancestors
from jagslite.errors import ModelError
from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    Terms,
    build_single_ref_rows,
    collect_linear_form,
    expand_products,
    gather_mask,
)
from jagslite.ir.expr import Expr, apply_piecewise, get_operand
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES, NO_NODES
from jagslite.ir.functions import (
    require_integer,
    require_near_integer,
    require_nonnegative,
    require_zero,
)
from jagslite.ir.refs import ONE, ZERO
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, SamplerAssignment, SamplerKind


class _Pivots(NamedTuple):
    """Equations that can be solved at once, each with its pivot x and that pivot's coefficient."""

    equations: Ints
    variables: Ints
    coefficients: Floats


@define_rule("solved", Phase.MARGINALIZE, "an observed sum in which it has a constant coefficient")
def solve_linear_equations(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag = state.dag
    state = state.replace_terms(_convert_certainties_to_equations(state.terms))
    while len(equations := find_nonzero(state.terms.codes == require_zero.code)):
        residuals = dag.get_operands(state.terms.right[equations])
        pivots = _select_pivots(state, residuals)
        if not len(pivots.variables):
            _validate_irreducible(state, residuals[~dag.are_integer(residuals)], is_integer=False)
            break
        state = _eliminate_pivots(state, equations[pivots.equations], pivots)
    return state


def _eliminate_pivots(state: PlannerState, term_indices: Ints, pivots: _Pivots) -> PlannerState:
    dag, x, a = state.dag, pivots.variables, pivots.coefficients
    residuals = dag.get_operands(state.terms.right[term_indices])
    r, is_integer = Expr(dag, dag.substitute(residuals, x, ZERO)), dag.is_integer[x] != 0
    # A quotient keeps integers exact, but hides its variables from the remaining equations.
    needs_quotient = is_integer & (np.abs(a) != 1)
    solution = apply_piecewise(
        needs_quotient, Expr.__truediv__, lambda r, a: r * (1.0 / a), r, r.wrap_operand(-a)
    )
    support = [
        require_nonnegative(solution - dag.low[x]),
        require_nonnegative(dag.high[x] - solution),
        require_integer(solution[is_integer]),
    ]
    terms = state.terms.drop(term_indices).substitute(x, solution.refs)
    terms = replace(terms, offset=terms.offset - np.log(np.abs(a[~is_integer])).sum())
    return state.eliminate_variables(
        SamplerAssignment(SamplerKind.SOLVED, x, "a known total determines them"),
        terms + Terms.from_expressions(dag, support),
        [(x, solution.refs)],
    )


def _convert_certainties_to_equations(terms: Terms) -> Terms:
    """Rewrite the term (n − x)·log 0, which `x ~ dbin(1, n)` gives, as the equation n − x = 0."""
    dag = terms.dag
    indices = find_nonzero(np.isinf(terms.weight) & (terms.left == ONE))
    indices = indices[dag.are_integer(terms.right[indices])]
    count = len(indices)
    expansion = count and expand_products(dag, build_single_ref_rows(terms.right[indices]), count)
    if not expansion:
        return terms
    rows, _, left, right = expansion[0]
    is_variable = (left == ONE) & (dag.code[right] == op.VARIABLE)
    entry_counts = np.bincount(rows, minlength=count)
    indices = indices[(entry_counts > 1) & (np.bincount(rows, is_variable, count) == entry_counts)]
    equations = require_zero(Expr(dag, terms.right[indices]))
    return terms.drop(indices) + Terms.from_expressions(dag, [equations])


def _select_pivots(state: PlannerState, residuals: Ints) -> _Pivots:
    dag = state.dag
    active = dag.mark_descendants(state.unassigned_variables)
    form = collect_linear_form(dag, build_single_ref_rows(residuals), len(residuals), active)
    if form is None:
        return _Pivots(NO_NODES, NO_NODES, np.zeros(0))
    is_linear = gather_mask(dag.build_mask(state.select_scalars()), form.second)
    is_linear &= (form.first == ONE) & (form.factor == ONE) & (form.weight != 0)
    nonlinear_refs = np.concatenate([form.first[~is_linear], form.second[~is_linear]])
    is_nonlinear = dag.mark_ancestors(nonlinear_refs)
    candidates = form.take(is_linear & ~gather_mask(is_nonlinear, form.second))
    rows, nodes = candidates.row, candidates.second
    is_integer = dag.is_integer[nodes] != 0

    # An integer pivot cannot compensate for a change in a continuous variable.
    is_usable = ~is_integer | dag.are_integer(residuals)[rows]
    if not is_nonlinear[state.select_scalars(is_integer=False)].any():
        is_usable |= ~np.isin(rows, rows[is_usable])
    # Pivots that occur in one equation each are solved together; otherwise one equation is solved.
    is_exclusive = is_usable & (np.bincount(nodes, minlength=1)[nodes] == 1)
    if not is_exclusive.any():
        is_exclusive = is_usable & np.isin(rows, rows[is_usable][:1])
    entries = np.flatnonzero(is_exclusive)

    # Prefer a small coefficient and then a wide range. A count that is nearly always 0 could not
    # decrease, and would keep the others from increasing.
    widths = np.minimum(dag.high[nodes] - dag.low[nodes], 1e300)
    if is_integer.any():
        widths = np.where(is_integer, _evaluate_support_points(state, nodes), widths)
    entries = entries[np.lexsort((-widths[entries], np.abs(candidates.weight[entries])))]
    entries = entries[np.unique(rows[entries], return_index=True)[1]]
    return _Pivots(rows[entries], nodes[entries], candidates.weight[entries])


def _evaluate_support_points(state: PlannerState, nodes: Ints) -> Floats:
    """Return the values of `nodes` when every latent node is at its prior's support point."""
    variables, definitions = [], []
    for factor in state.latent.factors:
        x, points = factor.x, factor.distribution.build_support_point()
        variables.append(x.refs[x.is_symbolic])
        definitions.append(np.broadcast_to(points.refs, x.shape)[x.is_symbolic])
    refs = state.dag.substitute(nodes, np.concatenate(variables), np.concatenate(definitions))
    return np.nan_to_num(evaluate(Expr(state.dag, refs)))


@define_rule("integer sizes", Phase.VALIDATE)
def validate_integer_sizes(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Raise if a size must be an integer but is a smooth function of a continuous variable."""
    dag, terms = state.dag, state.terms
    constraints = terms.right[dag.code[terms.right] == require_near_integer.code]
    if not len(constraints):
        return state
    sizes = Terms.from_expressions(dag, [get_operand(Expr(dag, constraints))])
    is_smooth = dag.mark_ancestors(sizes.refs) & ~mark_flagged_ancestors(sizes)
    continuous = state.unassigned_variables[dag.is_integer[state.unassigned_variables] == 0]
    for factor in state.latent.select_factors(continuous[is_smooth[continuous]]):
        label = factor.format_label(0)
        cause = f"`{label}` is continuous, but sets a size that must be a whole number"
        fix = "Give it a discrete distribution, or use `round()`."
        raise ModelError(cause, factor.relation.position, fix)
    return state


@define_rule("integer equations", Phase.VALIDATE)
def validate_integer_equations(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Raise if an equation that was neither solved nor summed out holds several integers."""
    dag, terms = state.dag, state.terms
    residuals = dag.get_operands(terms.right[dag.code[terms.right] == require_zero.code])
    if len(residuals):
        dependencies = dag.find_unique_dependencies(state.chain_variables, residuals)
        is_coupled = (dependencies == MULTIPLE_DEPENDENCIES) & ~_are_switched(state, residuals)
        _validate_irreducible(state, residuals[is_coupled], is_integer=True)
    return state


def _are_switched(state: PlannerState, residuals: Ints) -> Mask:
    """Mark equations z·N = c with a binary z, whose solutions single-site updates can reach."""
    dag, mask = state.dag, np.zeros(len(residuals), bool)
    if expansion := expand_products(dag, build_single_ref_rows(residuals), len(residuals)):
        rows, _, left, right = expansion[0]
        factors = np.stack([left, right])
        low, high = dag.get_bounds(factors)
        has_indicator = ((low == 0) & (high == 1) & dag.are_integer(factors)).any(axis=0)
        dependencies = dag.find_unique_dependencies(state.chain_variables, factors)
        is_separable = (dependencies != MULTIPLE_DEPENDENCIES).all(axis=0)
        mask[rows] = has_indicator & is_separable & (np.bincount(rows)[rows] == 1)
    return mask


def _validate_irreducible(state: PlannerState, residuals: Ints, is_integer: bool) -> None:
    """Raise if the equations of `residuals` fix a chain variable, discrete or continuous."""
    dag, variables = state.dag, state.chain_variables
    # In an equation that follows from the others, every variable cancels.
    if expansion := expand_products(dag, build_single_ref_rows(residuals), len(residuals)):
        _, weights, left, right = expansion[0]
        residuals = np.stack([left, right])[:, weights != 0]
    is_fixed = dag.mark_ancestors(residuals)[variables] & (dag.is_integer[variables] == is_integer)
    for factor in state.latent.select_factors(variables[is_fixed]):
        cause = (
            f"no sampler can move `{factor.format_label(0)}`: an observed sum constrains it "
            "together with other nodes, and no term of that sum is a constant multiple of a node"
        )
        fix = "Give one of the terms of the sum a distribution of its own."
        raise ModelError(cause, factor.relation.position, fix)
