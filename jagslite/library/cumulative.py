"""Category weights that a model writes as differences of a distribution function F.

An ordinal regression has the weights pₖ = F(uₖ) − F(uₖ₋₁), with uₖ = cₖ − η. Their sum telescopes,
and pₖ ≥ 0 exactly where cₖ − cₖ₋₁ ≥ 0, which all observations have in common. The log density of an
observation therefore needs its own category only.
"""

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import build_single_ref_rows, expand_products
from jagslite.ir.expr import Expr, apply_piecewise, get_operand
from jagslite.ir.functions import ilogit, log, require_nonnegative
from jagslite.ir.refs import ONE, are_nodes, encode_constants, encode_scalar, find_unique
from jagslite.jit.pointers import Ints
from jagslite.library.odds import subtract_symbolically
from jagslite.library.special import icloglog, log_diff_exp, phi

_MINUS_ONE = encode_scalar(-1.0)
_DISTRIBUTION_FUNCTIONS = (ilogit.code, phi.code, icloglog.code)  # all strictly increasing
_MIN_OBSERVATION_COUNT = 50  # with fewer, the analysis takes longer than it saves


def _find_sums(x: Expr, product_count: int) -> Ints:
    """Return the indices of the elements of the vector `x` that sum `product_count` products."""
    indices = np.flatnonzero(x.dag.get_codes(x.refs) == op.SUM)
    return indices.compress(x.dag.count_operands(x.refs[indices]) == 2 * product_count)


def _subtract_arguments(upper: Expr, lower: Expr) -> Expr:
    """Return `upper` − `lower`, without the terms that cancel.

    A factor that both have, as in a·(cₖ − η), is taken out first.
    """
    dag, operands = upper.dag, np.stack([upper.refs, lower.refs])
    indices = np.intersect1d(_find_sums(upper, 1), _find_sums(lower, 1), assume_unique=True)
    products = dag.get_operands(operands[:, indices, None], np.arange(2))
    is_common = (products[:, :, :, None] == products[::-1, :, None, :]).any(axis=3)
    has_one = (is_common.sum(axis=2) == 1).all(axis=0)
    indices, products, is_common = indices[has_one], products[:, has_one], is_common[:, has_one]
    factor = np.full(upper.shape, ONE)
    factor[indices] = products[0][is_common[0]]
    operands[:, indices] = products[~is_common].reshape(2, -1)
    _, difference = subtract_symbolically(Expr(dag, operands[0]), Expr(dag, operands[1]))
    return Expr(dag, factor) * difference if len(indices) else difference


def _split_differences(p: Expr) -> tuple[Ints, Expr, Expr, Expr]:
    """Return the indices of the weights F(b) − F(a) in the vector `p`, F(b), F(a) and b − a.

    Returns none unless the values of b − a are repeated.
    """
    dag, indices = p.dag, _find_sums(p, 2)
    weight, first, other_weight, second = (dag.get_operands(p.refs[indices], k) for k in range(4))
    is_reversed = (weight == _MINUS_ONE) & (other_weight == ONE)
    codes = dag.get_codes(first)
    is_difference = is_reversed | ((weight == ONE) & (other_weight == _MINUS_ONE))
    is_difference &= (codes == dag.get_codes(second)) & np.isin(codes, _DISTRIBUTION_FUNCTIONS)
    upper = Expr(dag, np.where(is_reversed, second, first)[is_difference])
    lower = Expr(dag, np.where(is_reversed, first, second)[is_difference])
    if not is_difference.any():
        return indices[:0], upper, lower, upper
    gap = _subtract_arguments(get_operand(upper), get_operand(lower))
    count = gap.shape[0] if 2 * len(find_unique(gap.refs)) <= gap.shape[0] else 0
    return indices[is_difference][:count], upper[:count], lower[:count], gap[:count]


def _replace_elements(p: Expr, indices: Ints, values: Expr) -> Expr:
    refs = p.refs.copy()
    refs[indices] = values.refs
    return Expr(p.dag, refs)


def require_nonnegative_weights(p: Expr) -> Expr:
    """Return the constraint that each weight in `p` (observation, category) is not negative."""
    if p.shape[0] < _MIN_OBSERVATION_COUNT:
        return require_nonnegative(p)
    flat = p.reshape(-1)
    indices, _, _, gap = _split_differences(flat)
    # A slack that is linear in the cut points would mark them as unsuitable for NUTS.
    return require_nonnegative(_replace_elements(flat, indices, ilogit(gap) - 0.5)).reshape(
        *p.shape
    )


def sum_weights(p: Expr) -> Expr:
    """Return the sum of each row of `p`, as a constant if all the sums telescope."""
    count, dag = p.shape[0], p.dag
    if count < _MIN_OBSERVATION_COUNT or not (dag.get_codes(p.refs[0]) == op.SUM).any():
        return p.sum()
    roots = build_single_ref_rows(p.refs.ravel())
    expanded = expand_products(dag, roots._replace(row=roots.row // p.shape[1]), count, max_depth=2)
    if expanded is None or expanded[0].weight.any():
        return p.sum()
    return Expr(dag, encode_constants(expanded[1]))


def build_log_weight(p: Expr) -> Expr:
    """Return the logarithm of the vector of weights `p`.

    For the logistic function, F(b) − F(a) = F(b)·(1 − F(a))·(1 − exp(a − b)) has no cancellation.
    """
    if p.shape[0] < _MIN_OBSERVATION_COUNT or not are_nodes(p.refs).any():
        return log(p)
    indices, upper, lower, gap = _split_differences(p)
    is_logistic = ilogit.matches(upper)
    if not is_logistic.any():
        return log(p)
    upper, lower, gap = upper[is_logistic], lower[is_logistic], gap[is_logistic]
    factored = log(upper) + log(1.0 - lower) + log_diff_exp(0.0, -gap)
    is_factored = np.zeros(p.shape, bool)
    is_factored[indices[is_logistic]] = True
    return apply_piecewise(is_factored, lambda _: factored, log, p)
