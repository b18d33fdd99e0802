"""The rewrite of an inequality a·x + b ≥ 0 on one variable as a bound on that variable.

A bound is handled by the transform to unconstrained space, whereas a constraint rejects proposals.
"""

import numpy as np

from jagslite.density.constraints import are_inequality_constraints
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr, get_operand
from jagslite.ir.functions import require_positive, split_affine
from jagslite.ir.small_arrays import find_nonzero
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState

_INTEGER_TOLERANCE = 1e-9  # so that rounding cannot move a bound past an integer


@define_rule("bounds", Phase.REWRITE)
def convert_constraints_to_bounds(state: PlannerState, config: PlannerConfig) -> PlannerState:
    return narrow_bounds(state)


def narrow_bounds(state: PlannerState) -> PlannerState:
    """Narrow the bounds of variables in the expression graph, and drop the implied constraints."""
    dag, terms = state.dag, state.terms
    constraints = find_nonzero(are_inequality_constraints(terms))
    if not len(constraints):
        return state
    a, x, b = split_affine(get_operand(Expr(dag, terms.right[constraints])))
    is_scalar = gather_mask(dag.build_mask(state.select_scalars()), x.refs)
    is_bound = is_scalar & np.isfinite(a) & (a != 0)
    constraints, nodes, a, b = constraints[is_bound], x.refs[is_bound], a[is_bound], b[is_bound]
    is_strict = dag.code[terms.right[constraints]] == require_positive.code
    tolerance = np.where(is_strict, _INTEGER_TOLERANCE, -_INTEGER_TOLERANCE)
    bounds = -b / a + np.sign(a) * np.where(dag.is_integer[nodes] != 0, tolerance, 0)

    variables, indices = np.unique(nodes, return_inverse=True)
    low, high = np.full(len(variables), -np.inf), np.full(len(variables), np.inf)
    np.maximum.at(low, indices[a > 0], bounds[a > 0])
    np.minimum.at(high, indices[a < 0], bounds[a < 0])
    dag.narrow_bounds(variables, low, high)
    is_needed = np.where(a > 0, dag.low[nodes] < bounds, dag.high[nodes] > bounds)
    return state.replace_terms(terms.drop(constraints[~is_needed]))
