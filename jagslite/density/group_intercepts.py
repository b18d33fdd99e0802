"""Coordinates for the fixed intercepts of many small groups, as of the trials in a meta-analysis.

The data determine the linear predictors ηᵣ = wᵣa + ρᵣ of a group, and not its intercept a. So a is
correlated with the effects and coefficients in ρ, by an amount that varies with their scale and
that no mass matrix can follow. The coordinate
    u = a + Σ wᵣρᵣ / Σ wᵣ²
is the least-squares level of the predictors, which is nearly independent of ρ. The Jacobian is 1.
"""

import numpy as np

from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.linear_predictor import LinearPredictor, expand_linear_predictor
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import square
from jagslite.ir.small_arrays import find_nonzero, has_all, has_any
from jagslite.jit.pointers import Ints

_MIN_GROUP_COUNT = 12  # fewer intercepts are within the rank of the mass matrix
_MAX_ROWS_PER_GROUP = 8  # on average; the shifts repeat the products of every row
_MAX_PRIOR_PRECISION = 0.1  # on the scale of a link, so that the data outweigh the prior


def find_intercept_shifts(
    latent: LatentNodes, terms: Terms, candidates: Ints, block: Ints
) -> tuple[Ints, Expr] | None:
    """Return intercepts among `candidates`, and u − a, which reads only variables of `block`."""
    dag = terms.dag
    if len(candidates) < _MIN_GROUP_COUNT or not len(a := _select_intercepts(latent, candidates)):
        return None
    is_dependent = dag.mark_descendants(a)
    parents = [parent.refs.ravel() for factor in latent.factors for parent in factor.get_parents()]
    links = find_nonzero(dag.mark_ancestors(terms.refs) & is_dependent)
    links = links[(dag.code[links] > op.ELEMENT) & (dag.code[links] != square.code)]
    if (
        not len(a) < len(links) <= _MAX_ROWS_PER_GROUP * len(a)
        or has_any(gather_mask(is_dependent, np.concatenate([NO_NODES, *parents])))
        or not (predictor := expand_linear_predictor(dag, dag.get_operands(links)))
    ):
        return None
    columns = predictor.find_columns(a)
    rows = predictor.rows[columns >= 0]
    if not len(rows) or np.bincount(rows).max() > 1:  # crossed intercepts
        return None
    groups, w = np.zeros(len(links), np.int64), np.zeros(len(links))
    groups[rows], w[rows] = columns[columns >= 0], predictor.weights[columns >= 0]
    is_excluded = dag.mark_descendants(np.append(a, dag.exclude_nodes(dag.variables, block)))
    rest = predictor.take(~is_excluded[predictor.nodes] & (w[predictor.rows] != 0))
    entry_groups = groups[rest.rows]
    weights = rest.weights * w[rest.rows] / np.bincount(groups, w * w, len(a))[entry_groups]
    if not len(weights) or not has_all(np.isfinite(weights)):
        return None
    shifts = LinearPredictor(entry_groups, weights, rest.nodes, np.zeros(len(a)))
    return a, shifts.build_expression(dag)


def _select_intercepts(latent: LatentNodes, candidates: Ints) -> Ints:
    """Return the longest array of unbounded `candidates` that have a fixed, vague normal prior."""
    arrays = [NO_NODES]
    for factor in latent.select_factors(candidates):
        distribution, variables = factor.distribution, factor.x.refs
        if (
            len(factor) >= _MIN_GROUP_COUNT
            and distribution.spec.name == "dnorm"
            and all(parameter.is_constant for parameter in distribution.parameters)
            and distribution.parameters[1].values.max() <= _MAX_PRIOR_PRECISION
            and has_all(np.isinf(latent.dag.get_bounds(variables)))
        ):
            arrays.append(variables)
    return max(arrays, key=len)
