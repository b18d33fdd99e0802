"""Queries about the constraints and discontinuities of a log density."""

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, build_single_ref_rows, expand_products
from jagslite.ir.functions import (
    require_near_integer,
    require_nonnegative,
    require_positive,
    require_zero,
    select_element,
)
from jagslite.ir.refs import ONE, are_nodes
from jagslite.ir.small_arrays import find_nonzero
from jagslite.jit.pointers import Ints, Mask


def are_inequality_constraints(terms: Terms) -> Mask:
    """Return a mask of the terms that require `slack ≥ 0` or `slack > 0`."""
    codes = terms.dag.code[terms.right]
    is_inequality: Mask = (codes == require_nonnegative.code) | (codes == require_positive.code)
    return is_inequality & ~are_nodes(terms.left)


def are_constraints(terms: Terms) -> Mask:
    """Return a mask of the inequality, equality and integrality constraints."""
    codes = terms.codes
    is_exact: Mask = (codes == require_zero.code) | (codes == require_near_integer.code)
    return are_inequality_constraints(terms) | is_exact


def find_constraint_slacks(terms: Terms) -> Ints:
    """Return the slack of each inequality, including those inside a sum over discrete values."""
    dag = terms.dag
    codes = dag.code[: len(dag)]
    nodes = find_nonzero((codes == require_nonnegative.code) | (codes == require_positive.code))
    return dag.get_operands(nodes[dag.mark_ancestors(terms.refs)[nodes]] if len(nodes) else nodes)


def mark_flagged_ancestors(terms: Terms, flags: int = op.DISCONTINUOUS) -> Mask:
    """Return a mask of the nodes that feed an operation of `terms` with any of `flags`."""
    dag = terms.dag
    flagged = dag.find_nodes_with_flags(flags)
    if len(flagged):
        flagged = flagged[dag.mark_ancestors(terms.refs)[flagged]]
    return dag.mark_ancestors(flagged)


def mark_index_ancestors(terms: Terms) -> Mask:
    """Return a mask of the nodes that feed a random index in `terms`, such as a `dcat` node."""
    dag = terms.dag
    nodes = np.flatnonzero(dag.mark_ancestors(terms.refs))
    return dag.mark_ancestors(dag.get_operands(nodes[dag.code[nodes] == select_element.code], 1))


def mark_nondifferentiable(terms: Terms) -> Mask:
    """Return a mask of the nodes in which the gradient of `terms` is missing or misleading.

    These feed a discontinuous or gradient-free operation, or enter an inequality linearly.
    """
    mask = mark_flagged_ancestors(terms, op.DISCONTINUOUS | op.NO_GRADIENT)
    slacks = find_constraint_slacks(terms)
    if len(slacks):
        rows = build_single_ref_rows(slacks)
        if expansion := expand_products(terms.dag, rows, len(slacks), max_depth=1):
            products, _ = expansion
            mask[products.right[products.left == ONE]] = True
    return mask
