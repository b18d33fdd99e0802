"""Exact odds of a probability that a model writes as a ratio, such as r / (r + mu).

Such a probability rounds to 1 once r is large, but its odds against, mu / r, stay accurate.
"""

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import expand_products, multiply_refs, sum_by_row
from jagslite.ir.expr import Expr, apply_piecewise, get_operand, reciprocal
from jagslite.ir.functions import exp, ilogit, split_affine
from jagslite.ir.refs import ONE, are_nodes, encode_constants
from jagslite.ir.traversal import Products
from jagslite.jit.pointers import Mask

_MAX_SUM_DEPTH = 4


def _split_ratio(p: Expr) -> tuple[Mask, Expr, Expr]:
    """Return a mask of the elements of `p` that are ratios a / b, with a and b (1 elsewhere)."""
    dag = p.dag
    is_product = dag.get_codes(p.refs) == op.SUM
    is_product[is_product] = dag.count_operands(p.refs[is_product]) == 2
    factors = np.stack([np.full(p.shape, ONE), p.refs])
    factors[:, is_product] = dag.get_operands(p.refs[is_product], np.arange(2)[:, None])
    numerator, inverse = np.where(reciprocal.matches(Expr(dag, factors[1])), factors, factors[::-1])
    is_ratio = reciprocal.matches(Expr(dag, inverse))
    denominator = np.full(p.shape, ONE)
    denominator[is_ratio] = dag.get_operands(inverse[is_ratio])
    return is_ratio, Expr(dag, np.where(is_ratio, numerator, ONE)), Expr(dag, denominator)


def subtract_symbolically(b: Expr, a: Expr) -> tuple[Mask, Expr]:
    """Return a mask of the elements in which `a` cancels against terms of `b`, and b - a."""
    dag, count = a.dag, a.shape[0]
    roots = Products(
        np.repeat(np.arange(count), 2),
        np.tile([1.0, -1.0], count),
        np.full(2 * count, ONE),
        np.stack([b.refs, a.refs], axis=1).ravel(),
    )
    expanded = expand_products(dag, roots, count, max_depth=_MAX_SUM_DEPTH)
    if expanded is None:
        return np.zeros(count, bool), b - a
    (row, weight, left, right), offsets = expanded
    cancels = ~are_nodes(a.refs) | (np.bincount(row[weight == 0], minlength=count) > 0)
    row, weight, left, right = (column[weight != 0] for column in (row, weight, left, right))
    products = multiply_refs(dag, left, right)
    return cancels, sum_by_row(dag, row, encode_constants(weight), products, count) + offsets


def build_odds_against(p: Expr) -> tuple[Mask, Expr]:
    """Return a mask of the probabilities in the vector `p` whose odds are exact, and (1 - p) / p.

    The odds are exact for a / (a + d), 1 - a / (a + d) and ilogit(u), however a and d are written.
    """
    coefficient, inner, intercept = split_affine(p)
    is_complement = (coefficient == -1) & (intercept == 1)
    is_ratio, a, b = _split_ratio(Expr(p.dag, np.where(is_complement, inner.refs, p.refs)))
    is_logistic = ilogit.matches(p)
    odds = apply_piecewise(is_logistic, lambda p: exp(-get_operand(p)), lambda p: (1.0 - p) / p, p)
    if not is_ratio.any():
        return is_logistic, odds
    cancels, d = subtract_symbolically(b, a)
    is_ratio &= cancels
    exact = apply_piecewise(
        is_complement, lambda a, d: a * reciprocal(d), lambda a, d: d * reciprocal(a), a, d
    )
    return is_ratio | is_logistic, Expr(p.dag, np.where(is_ratio, exact.refs, odds.refs))
