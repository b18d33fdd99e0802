"""Unconstrained coordinates u of continuous latent nodes x, in which they are integrated out."""

from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.functions import exp, ilogit, log, log_sum_exp, softplus
from jagslite.ir.refs import ABSENT, ZERO
from jagslite.jit.pointers import Ints, Mask
from jagslite.runtime.evaluation.predictive.terms import ModelTerms, NodeKind


class Coordinates(NamedTuple):
    """Tables of refs, indexed by the variable x. The last element of a simplex has no u."""

    variables: Ints  # u, or ABSENT
    values: Ints  # x as a function of u
    log_jacobians: Ints  # whose sum over a node is log |dx/du|
    inverses: Ints  # u as a function of x


def build_coordinates(terms: ModelTerms, is_selected: Mask) -> Coordinates:
    """Return the coordinates of the continuous nodes that `is_selected` marks."""
    dag, first_node = terms.dag, 0
    table = Coordinates(*(np.full(len(dag), fill) for fill in (ABSENT, ZERO, ZERO, ZERO)))
    for factor in terms.latent:
        nodes = slice(first_node, first_node := first_node + len(factor))
        rows = np.flatnonzero(is_selected[nodes] & (terms.dimensions[nodes] > 0))
        if len(rows) and terms.kinds[nodes][rows[0]] == NodeKind.SIMPLEX:
            _transform_simplexes(factor.x[rows].reshape(len(rows), -1), table)
        elif len(rows):
            _transform_intervals(factor.take(rows), table)
    return table


def _transform_simplexes(x: Expr, table: Coordinates) -> None:
    """Set x = softmax(u, 0), for which |dx/du| = Π x."""
    free = x[:, :-1]
    u = Expr(x.dag, x.dag.add_variables(free.refs.size).reshape(free.shape))
    logits = concatenate([u, u.wrap_operand(np.zeros((1, 1)))])
    log_x = logits - log_sum_exp(logits)[:, None]
    table.variables[free.refs], table.inverses[free.refs] = (
        u.refs,
        (log(free) - log(x[:, -1:])).refs,
    )
    table.values[x.refs], table.log_jacobians[x.refs] = exp(log_x).refs, log_x.refs


def _transform_intervals(factor: Factor, table: Coordinates) -> None:
    """Map the real line to each element's support, whose bounds may depend on other nodes."""
    elements = factor.x.reshape(len(factor), -1)
    lows, highs = (
        bound.reshape(bound.shape[0], -1).broadcast_to(elements.shape)
        for bound in factor.distribution.build_support_bounds()
    )
    for has_low, has_high in np.ndindex(2, 2):
        mask = (np.isinf(lows.values) != has_low) & (np.isinf(highs.values) != has_high)
        if not (mask := mask & elements.is_symbolic).any():
            continue
        x, low, high = elements[mask], lows[mask], highs[mask]
        u = Expr(x.dag, x.dag.add_variables(len(x.refs)))
        if has_low and has_high:
            value, inverse = low + (high - low) * ilogit(u), log(x - low) - log(high - x)
            log_jacobian = log(high - low) - softplus(u) - softplus(-u)
        elif has_low:
            value, inverse, log_jacobian = low + exp(u), log(x - low), u
        elif has_high:
            value, inverse, log_jacobian = high - exp(u), log(high - x), u
        else:
            value, inverse, log_jacobian = u, x, u.wrap_operand(0.0)
        for column, expression in zip(table, (u, value, log_jacobian, inverse), strict=True):
            column[x.refs] = expression.refs
