"""Bounds that depend on other variables, as in `c[2] ~ dnorm(0, 1) T(c[1], )`.

An inequality w·x + r ≥ 0 is a bound −r/w on x, the latest of its variables. With the largest lower
bound a and the smallest upper bound b, the coordinate u of x is given by

    x = a + exp(u),    x = b − exp(u),    or    x = a + (b − a)·ilogit(u).

Each bound depends only on earlier variables, so the Jacobian is triangular. NUTS then meets no
constraint, whereas a constraint that the posterior reaches would end most of its trajectories.
"""

from typing import NamedTuple

import numpy as np

from jagslite.density.bounded_effects import MIN_DISTANCE, keep_inside
from jagslite.density.constraints import (
    are_inequality_constraints,
    mark_flagged_ancestors,
    mark_nondifferentiable,
)
from jagslite.ir import operation as op
from jagslite.ir.algebra import (
    Terms,
    build_single_ref_rows,
    expand_products,
    gather_mask,
    multiply_refs,
    sum_by_row,
)
from jagslite.ir.expr import Expr, primitive
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import exp, ilogit, log_primitive, maximum, require_positive, softplus
from jagslite.ir.refs import NEGATIVE_INFINITY, ONE, encode_constants, gather_node_values
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit import vector_math
from jagslite.jit.pointers import Ints, Mask

_MAX_BOUND_COUNT = 8  # of one variable, whose coordinate has a kink wherever two of them cross


class MovingBounds(NamedTuple):
    constraints: Ints  # the indices of the terms that the coordinates make redundant
    variables: Ints  # x
    parents: Ints  # the variables that the bounds depend on
    lower: Expr  # a, or −inf
    negated_upper: Expr  # −b, or −inf


def find_moving_bounds(terms: Terms, scalars: Ints, candidates: Ints) -> MovingBounds | None:
    """Return the bounds on `candidates` that depend smoothly on the continuous `scalars`."""
    dag, constraints = terms.dag, find_nonzero(are_inequality_constraints(terms))
    slacks = dag.get_operands(terms.right[constraints])
    if not (expansion := expand_products(dag, build_single_ref_rows(slacks), len(slacks))):
        return None
    (row, weight, left, right), offsets = expansion
    pivots = _find_latest_variables(dag, slacks)
    is_pivot = (right == pivots[row]) & (left == ONE)
    weights = np.bincount(row, weight * is_pivot, len(slacks))
    products = multiply_refs(dag, left, right)[~is_pivot]
    rest = sum_by_row(
        dag, row[~is_pivot], encode_constants(weight[~is_pivot]), products, len(slacks)
    )
    is_bound = (weights != 0) & np.isfinite(weights + offsets) & dag.build_mask(candidates)[pivots]
    is_bound &= _find_latest_variables(dag, rest.refs) < pivots
    is_bound &= np.bincount(pivots)[pivots] <= _MAX_BOUND_COUNT
    # A slack moves into the coordinates, so its operations need a gradient too.
    is_flagged = mark_flagged_ancestors(terms, op.DISCONTINUOUS | op.NO_GRADIENT)
    is_unusable = is_flagged[dag.variables] | ~dag.build_mask(scalars)[dag.variables]
    while is_bound.any():  # a constraint that is kept makes its variables unusable for the others
        is_nondifferentiable = mark_nondifferentiable(terms.drop(constraints[is_bound]))
        unusable = dag.variables[is_unusable | is_nondifferentiable[dag.variables]]
        if not (is_lost := is_bound & gather_mask(dag.mark_descendants(unusable), slacks)).any():
            break
        is_bound &= ~is_lost
    if not is_bound.any():
        return None
    variables, indices = np.unique(pivots[is_bound], return_inverse=True)
    # x ≥ −r/w if w > 0, and −x ≥ −r/|w| otherwise
    limits = (rest[is_bound] + offsets[is_bound]) * (-1 / np.abs(weights[is_bound]))
    (low, high), is_lower = dag.get_bounds(variables), weights[is_bound] > 0
    return MovingBounds(
        constraints[is_bound],
        variables,
        dag.variables[dag.mark_ancestors(limits.refs)[dag.variables]],
        _take_maxima(limits.wrap_operand(low), indices[is_lower], limits[is_lower]),
        _take_maxima(limits.wrap_operand(-high), indices[~is_lower], limits[~is_lower]),
    )


def _find_latest_variables(dag: ExpressionGraph, refs: Ints) -> Ints:
    """Return the variable of highest index on which each ref depends, or −1 for a constant."""
    labels = dag.propagate_max_label(dag.variables, dag.variables + 1)
    return np.asarray(gather_node_values(labels, refs, 0) - 1)


def _take_maxima(fixed: Expr, indices: Ints, limits: Expr) -> Expr:
    """Return the maximum of each element of `fixed` and of the `limits` with its index."""
    dag, refs, pending = fixed.dag, fixed.refs.copy(), np.arange(len(indices))
    while len(pending):
        targets, firsts = np.unique(indices[pending], return_index=True)
        old, new = Expr(dag, refs[targets]), limits[pending[firsts]]
        is_dominant = dag.get_bounds(new.refs)[0] >= dag.get_bounds(old.refs)[1]
        refs[targets] = np.where(is_dominant, new.refs, maximum(old, new).refs)
        pending = np.delete(pending, firsts)
    return Expr(dag, refs)


def build_inverse(bounds: MovingBounds) -> Expr:
    """Return u as a function of x."""
    x, inverse = Expr(bounds.lower.dag, bounds.variables), bounds.lower.wrap_operand(0.0)
    has_lower, has_upper = _mark_sides(bounds)
    for distance, sign in (
        (x - bounds.lower, has_lower.astype(float)),
        (-x - bounds.negated_upper, np.where(has_lower, -1.0, 1.0) * has_upper),
    ):
        inverse = inverse + log_primitive(maximum(distance, MIN_DISTANCE)) * sign
    return inverse


def build_values(bounds: MovingBounds, u: Expr) -> tuple[Expr, list[Expr]]:
    """Return x as a function of `u`, and the terms of the log Jacobian."""
    dag, (has_lower, has_upper) = u.dag, _mark_sides(bounds)
    is_interval, log_distances = has_lower & has_upper, u.refs.copy()
    lower, upper = bounds.lower[is_interval], -bounds.negated_upper[is_interval]
    width = upper - lower
    log_above = log_primitive(width) - softplus(-u[is_interval])
    log_distances[is_interval] = log_above.refs
    distance = exp(Expr(dag, log_distances))
    start = Expr(dag, np.where(has_lower, bounds.lower.refs, bounds.negated_upper.refs))
    refs = ((start + distance) * np.where(has_lower, 1.0, -1.0)).refs.copy()
    refs[is_interval] = _map_between_bounds(u[is_interval], lower, upper).refs
    jacobian = [Expr(dag, log_distances), -softplus(u[is_interval]), require_positive(width)]
    return keep_inside(Expr(dag, refs), *dag.get_bounds(bounds.variables)), jacobian


@primitive(
    hull=(1, 3),
    partials=lambda x, u, a, b: [(b - a) * (ilogit(u) * ilogit(-u)), ilogit(-u), ilogit(u)],
)
def _map_between_bounds(u: float, a: float, b: float) -> float:
    """Return a + (b − a)·ilogit(u) from the nearer bound, so a large one costs no precision."""
    distance = (b - a) * vector_math.ilogit(-abs(u))
    return b - distance if u > 0.0 else a + distance


def _mark_sides(bounds: MovingBounds) -> tuple[Mask, Mask]:
    """Return whether each variable has a lower bound, and whether it has an upper bound."""
    return bounds.lower.refs != NEGATIVE_INFINITY, bounds.negated_upper.refs != NEGATIVE_INFINITY
