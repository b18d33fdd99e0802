"""Normal pseudo-observations of the predictors of a Gaussian process, which follow its variance.

The best precision hᵢ and value tᵢ for the predictor ηᵢ = Σⱼ Jᵢⱼvⱼ + ⋯ depend on the covariance K of
the field v, mainly through the log standard deviation
    ψᵢ = log(Σⱼ Jᵢⱼ²Kⱼⱼ)/2.
They are therefore tabulated at equally spaced knots around a reference ψᵢ. Both hᵢ and hᵢtᵢ are
interpolated linearly, and are constant beyond the outer knots. `mcmc.pseudo_data` fits the table.
"""

from typing import NamedTuple

import numpy as np

from jagslite.ir.algebra import sum_by_row
from jagslite.ir.expr import Expr, concatenate, reciprocal
from jagslite.ir.functions import clip, exp, log_primitive, maximum, square
from jagslite.jit.pointers import Ints
from jagslite.library.formulas import absolute
from jagslite.mcmc.pseudo_data import KNOT_SPACING, PseudoDataVariables
from jagslite.planner.analysis.dense_posterior import collect_coefficients
from jagslite.planner.config.dense_fields import DenseFieldConfig

_MIN_PRECISION = 1e-10  # also that before the first fit, under which the field follows its prior
_MIN_VARIANCE = 1e-300  # keeps ψ finite for a predictor that has no site


class PseudoObservations(NamedTuple):
    variables: PseudoDataVariables  # as nodes
    predictors: Expr  # η, in which the field is multiplied by exp(`variables.log_multiplier`)
    residuals: Expr  # η − t
    precisions: Expr  # h
    log_deviations: Expr  # the distinct ψ


def build_pseudo_observations(
    eta: Expr, sites: Ints, covariances: list[Expr], config: DenseFieldConfig
) -> PseudoObservations | None:
    """Return None if the coefficients of `sites` in `eta` cannot be collected."""
    dag, count = eta.dag, len(eta.refs)
    if (jacobian := collect_coefficients(eta, sites)) is None:
        return None
    rows, columns, loadings = jacobian.take(jacobian.columns < len(sites))
    site_variances = concatenate([matrix.rearrange(np.diagonal) for matrix in covariances])
    squares = square(Expr(dag, loadings))
    variances = sum_by_row(dag, rows, squares.refs, site_variances.refs[columns], count)
    distinct, groups = np.unique(variances.refs, return_inverse=True)
    log_deviations = 0.5 * log_primitive(Expr(dag, distinct) + _MIN_VARIANCE)

    radius = config.knot_radius if count <= config.max_interpolated_predictor_count else 0
    knots = np.arange(-radius, radius + 1.0)
    variables = PseudoDataVariables(
        precisions=dag.add_variables(len(knots) * count, low=0.0).reshape(-1, count),
        linear_coefficients=dag.add_variables(len(knots) * count).reshape(-1, count),
        references=dag.add_variables(len(distinct)),
        log_multiplier=dag.add_variables(1),
    )
    position = (log_deviations - Expr(dag, variables.references)) * (1.0 / KNOT_SPACING)
    distances = absolute(clip(position, knots[0], knots[-1])[:, None] - knots)
    weights = maximum(1.0 - distances, 0.0)[groups]
    precisions = weights.dot(Expr(dag, variables.precisions.T)) + _MIN_PRECISION
    values = weights.dot(Expr(dag, variables.linear_coefficients.T)) * reciprocal(precisions)
    scaled_sites = exp(Expr(dag, variables.log_multiplier)) * Expr(dag, sites)
    placeholders = dag.add_variables(len(sites))  # as a substitution cannot refer to itself
    refs = dag.substitute(eta.refs, sites, placeholders)
    eta = Expr(dag, dag.substitute(refs, placeholders, scaled_sites.refs))
    return PseudoObservations(variables, eta, eta - values, precisions, log_deviations)
