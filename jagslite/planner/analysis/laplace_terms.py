"""Terms −c·|d| of a field, written as scale mixtures of normal terms (Andrews and Mallows 1974).

    exp(−c·|d|) ∝ ∫ ξ^(−1/2)·exp(−ξ/2)·exp(−(c·d)²/2ξ) dξ,
so the term is quadratic given ξ. Given a = c·|d|, 1/ξ is inverse Gaussian with mean 1/a and shape 1
(Park and Casella 2008). It is drawn by the method of Michael, Schucany and Haas (1976): with
y ~ χ²(1) and r = a + y/2 + √(a·y + y²/4), ξ is r with probability r/(r + a), and otherwise a²/r.
"""

from typing import NamedTuple

import numpy as np

from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, get_operand, reciprocal
from jagslite.ir.functions import less, sqrt, square, where
from jagslite.ir.refs import ZERO, find_unique
from jagslite.jit.pointers import Ints, Mask
from jagslite.library import random_variates
from jagslite.library.formulas import absolute
from jagslite.planner.analysis.latent_gaussian import FieldTerms


class ScaleMixture(NamedTuple):
    terms: Terms  # given `precisions`, up to a function of them
    precisions: Ints  # the new variables 1/ξ
    draws: Expr  # from their full conditional


def are_laplace_terms(terms: Terms) -> Mask:
    """Return whether each term is a multiple of an absolute value."""
    return np.equal(terms.dag.get_codes(terms.right), absolute.code)


def expand_laplace_terms(terms: Terms, split: FieldTerms, field: Ints) -> ScaleMixture | None:
    """Return `terms` with every −c·|d| in `split` made normal.

    The result is None unless d is affine in `field`, c ≥ 0 is free of it, and |d| has no other use.
    """
    dag, is_laplace = terms.dag, are_laplace_terms(split.likelihood)
    laplace, others = split.likelihood.take(is_laplace), split.likelihood.take(~is_laplace)
    if not (count := len(laplace)) or not (
        np.isin(dag.get_operands(laplace.right), split.predictors).all()
        and (laplace.weight < 0).all()
        and (dag.get_bounds(laplace.left)[0] >= 0).all()
        and not gather_mask(dag.mark_descendants(field), laplace.left).any()
        and not dag.mark_ancestors(others.refs)[laplace.right].any()
    ):
        return None
    scale, magnitude = Expr(dag, laplace.left), Expr(dag, laplace.right)
    a, precisions = scale * (magnitude * -laplace.weight), dag.add_variables(count, low=0.0)
    normal_terms = Terms(
        dag,
        -0.5 * laplace.weight**2,
        (square(scale) * Expr(dag, precisions)).refs,
        square(get_operand(magnitude)).refs,
    )
    nodes = find_unique(laplace.right)
    remaining_terms = terms.substitute(nodes, np.full(len(nodes), ZERO))

    stream_ids = scale.wrap_operand(dag.allocate_stream_ids(2 * count).reshape(2, count))
    y = square(random_variates.normal(stream_ids[0], 0.0, 1.0))
    root = a + 0.5 * y + sqrt(y * (a + 0.25 * y))
    is_root = less(random_variates.uniform(stream_ids[1], 0.0, 1.0) * (root + a), root)
    draws = where(is_root, reciprocal(root), root * reciprocal(square(a)))
    return ScaleMixture(remaining_terms + normal_terms, precisions, draws)
