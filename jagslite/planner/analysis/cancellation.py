"""Symbolic cancellation of large terms, which would otherwise cancel with a rounding error."""

import numpy as np

from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.refs import convert_refs_to_indices, factorize_keys

_TOLERANCE = 1e-12  # of a merged weight, relative to the weights that it was summed from


def cancel_like_operands(x: Expr) -> Expr:
    """Return `x` with its sums expanded and merged, so that (a + n) − a is n for any size of a."""
    predictor = expand_linear_predictor(x.dag, x.refs.ravel())
    return x if predictor is None else predictor.build_expression(x.dag).reshape(*x.shape)


def cancel_like_terms(terms: Terms) -> Terms:
    """Return `terms` with all like terms merged, and without those whose weights cancel."""
    dag, terms = terms.dag, terms.flatten()
    indices = convert_refs_to_indices(terms.refs, len(dag)).reshape(2, -1)
    keys, groups = factorize_keys(indices.min(axis=0) * (len(dag) + 1) + indices.max(axis=0))
    weights, magnitudes = (
        np.bincount(groups, w, len(keys)) for w in (terms.weight, abs(terms.weight))
    )
    members = np.zeros(len(keys), np.int64)
    members[groups] = np.arange(len(terms))
    merged = Terms(
        dag, weights.astype(float), terms.left[members], terms.right[members], terms.offset
    )
    return merged.drop(np.abs(weights) < _TOLERANCE * np.nan_to_num(magnitudes, posinf=0))
