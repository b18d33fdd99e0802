"""NUTS along the ridge on which the mean of large thinned counts, such as λ·p, is constant."""

import numpy as np

from jagslite.density.linear_predictor import expand_linear_predictor
from jagslite.density.product_transform import BoundedProductTransform, ProductTransform
from jagslite.density.transform import Transform
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import log, log_primitive
from jagslite.library.discrete import BINOMIAL, GAMMA_POISSON, NEGATIVE_BINOMIAL, POISSON
from jagslite.library.odds import build_odds_against
from jagslite.mcmc.block import build_block_kernels
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.general_purpose import find_nondifferentiable_variables
from jagslite.planner.state import PlannerState, SamplerAssignment, SamplerKind


@define_rule(
    "NUTS (thinned mean)",
    Phase.ASSIGN,
    "to be one of a few nodes that are left after large thinned counts are summed out",
)
def assign_thinned_means(state: PlannerState, config: PlannerConfig) -> PlannerState:
    variables = state.unassigned_variables
    if not state.assignments or state.kernels or len(variables) > config.max_small_block_size:
        return state
    factors = [
        factor
        for factor in state.joint.observed
        if factor.distribution.spec is BINOMIAL
        and factor.distribution.arguments[1].is_symbolic.all()
        and factor.x.values.sum() >= config.counts.min_ridge_total
    ]
    if not factors or len(find_nondifferentiable_variables(state, variables)):
        return state
    if (transform := _build_transform(state, factors[0])) is None:
        return state
    arrays = state.latent.split_by_relation(variables)
    reason = "their density is smooth; one coordinate is the mean of the observed counts"
    return state.assign_kernels(
        SamplerAssignment(SamplerKind.NUTS, variables, reason),
        *build_block_kernels(transform, arrays, NO_NODES, use_gradient=True),
    )


def _build_transform(state: PlannerState, factor: Factor) -> Transform | None:
    """Return a transform with a coordinate for the product that every mean of `factor` has."""
    dag, arguments = state.dag, (state.latent, state.terms, state.unassigned_variables)
    if (predictor := expand_linear_predictor(dag, _build_log_means(state, factor).refs)) is None:
        return None
    nodes, indices = np.unique(predictor.nodes, return_inverse=True)
    means, squares = (np.bincount(indices, predictor.weights**k) / len(factor) for k in (1, 2))
    is_eliminated = state.latent.mark_eliminated(state.chain_variables)
    is_common = (np.abs(means) == 1) & (squares == 1) & ~gather_mask(is_eliminated, nodes)
    nodes, common_weights = nodes[is_common], means[is_common]

    scalars = state.select_scalars()
    is_logarithm = dag.code[nodes] == log_primitive.code
    sources = np.where(is_logarithm, dag.get_operands(nodes * is_logarithm), nodes)
    low, high = dag.get_bounds(sources)
    is_pivot = np.where(is_logarithm, low == 0, np.isinf(low) & np.isinf(high))
    is_pivot &= np.isin(sources, scalars) & (common_weights == 1)
    if len(nodes) > 1 and (is_pivot & np.isfinite(high)).all():
        return BoundedProductTransform(*arguments, sources)
    # The ridge is straight only away from the pivot's upper bound. So the widest range is
    # preferred, and then a factor of the population over the probability of detection.
    is_detection = dag.mark_ancestors(factor.distribution.arguments[0].refs)[sources]
    for index in sorted(np.flatnonzero(is_pivot), key=lambda k: (-high[k], is_detection[k])):
        others = np.arange(len(nodes)) != index
        if others.any() and not dag.mark_ancestors(nodes[others])[sources[index]]:
            shift = Expr(dag, nodes[others]).dot(common_weights[others])
            return ProductTransform(*arguments, int(sources[index]), shift.reshape(1))
    return None


def _build_log_means(state: PlannerState, factor: Factor) -> Expr:
    """Return the log of each count's mean, with every latent size replaced by its own mean."""
    dag, counts, means = state.dag, [NO_NODES], [NO_NODES]
    for latent in state.joint.latent:
        if latent.distribution.spec in (BINOMIAL, GAMMA_POISSON, NEGATIVE_BINOMIAL, POISSON):
            counts.append(latent.x.refs)
            means.append(_build_mean(latent).refs)
    refs = dag.substitute(_build_mean(factor).refs, np.hstack(counts), np.hstack(means))
    return log(Expr(dag, refs))


def _build_mean(factor: Factor) -> Expr:
    spec, (mean, *others) = factor.distribution.spec, factor.distribution.arguments
    if spec is BINOMIAL:
        mean = mean * others[0]
    elif spec is NEGATIVE_BINOMIAL:
        mean = build_odds_against(mean)[1] * others[0]
    return mean.broadcast_to((len(factor),))
