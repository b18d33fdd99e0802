"""Integrating out normal effects that enter logistic terms, one for each individual.

With xᵢ = μᵢ + z/√τᵢ, the likelihood of individual i is Σₘ exp(cᵢₘ)·gₘ(z); see `logistic_mixtures`.
Its marginal likelihood is Σₘ exp(cᵢₘ)·Iₘ, where Iₘ = ∫ gₘ(z) φ(z) dz has the relative error
`logistic_normal.TOLERANCE` at most. Individuals with equal data then have one term, as do all those
that data augmentation adds (King, McClintock, Kidney and Borchers 2016). To draw xᵢ, a component m
is drawn with probability proportional to exp(cᵢₘ)·Iₘ, and then z from gₘ·φ.
"""

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, reciprocal
from jagslite.ir.functions import exp, log_sum_exp, select_element, softplus, sqrt
from jagslite.library import logistic_normal, random_variates
from jagslite.library.logistic_normal_draws import draw_from_integrand
from jagslite.planner.analysis.logistic_mixtures import LogisticMixtures, expand_mixtures
from jagslite.planner.config import PlannerConfig
from jagslite.planner.config.individual_effects import IndividualEffectConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind


@define_rule(
    "integrated out (quadrature)",
    Phase.MARGINALIZE,
    "a normal effect for each of many individuals, on the logit scale",
)
def integrate_logistic_effects(state: PlannerState, config: PlannerConfig) -> PlannerState:
    for factor in state.latent.factors:
        distribution = factor.distribution
        if (
            len(factor) >= config.individual_effects.min_individual_count
            and distribution.spec.name == "dnorm"
            and distribution.lower is None
            and distribution.upper is None
        ):
            result = _integrate_factor(state, factor, config.individual_effects)
            if isinstance(result, Rejection):
                result = state.reject_variables(factor.x.refs.ravel(), result.reason)
            state = result
    return state


def _integrate_factor(
    state: PlannerState, factor: Factor, config: IndividualEffectConfig
) -> PlannerState | Rejection:
    dag, variables = state.dag, factor.x.refs.ravel()
    not_logistic = Rejection("its likelihood is not a mixture of products of logistic terms")
    is_softplus = dag.code[: len(dag)] == softplus.code
    if np.count_nonzero(is_softplus) < len(variables):
        return not_logistic
    mean, precision = (p.broadcast_to(variables.shape) for p in factor.distribution.arguments)
    others = dag.exclude_nodes(state.chain_variables, variables)
    is_unavailable = dag.mark_descendants(dag.exclude_nodes(dag.variables, others))
    if (
        len(dag.exclude_nodes(variables, state.unassigned_variables))
        or np.isfinite(dag.get_bounds(variables)).any()
        or gather_mask(is_unavailable, np.concatenate([mean.refs, precision.refs])).any()
    ):
        return Rejection("it is bounded, or its prior depends on itself or on an eliminated node")
    is_dependent = dag.mark_descendants(variables) & dag.mark_ancestors(state.terms.refs)
    max_softplus_count = int(
        np.count_nonzero(is_softplus & is_dependent[: len(is_softplus)])
        // config.min_individuals_per_predictor
    )
    if len(np.unique(mean.refs)) > max_softplus_count:
        return not_logistic

    log_prior = factor.distribution.spec.log_density(Expr(dag, variables), mean, precision)
    terms = (state.terms + Terms.from_expressions(dag, [-log_prior])).flatten()
    likelihood, individual = terms.group_by_dependency(variables)
    if (individual < 0).any():
        return Rejection("some data depend on two of these effects")
    z, scale = dag.add_variables(1), reciprocal(sqrt(precision))
    log_likelihoods = dag.substitute(
        likelihood.build_sum(individual, len(variables)).refs,
        variables,
        (mean + scale * Expr(dag, z)).refs,
    )
    max_product_count = config.max_products_per_individual * len(variables)
    mixtures = expand_mixtures(Expr(dag, log_likelihoods), z, max_softplus_count, max_product_count)
    if mixtures is None:
        return not_logistic
    starts, counts = (mixtures.operands[k].values for k in (3, 5))
    if np.diff(np.append(0, counts.cumsum())[starts.astype(int)]).max() > config.max_trial_count:
        return Rejection("each has so many trials that the data determine it well")

    log_marginals, draws = _build_marginals(mixtures)
    terms = terms.drop(terms.intersect_mask(dag.mark_descendants(variables)))
    reason = f"by quadrature, with a relative error below {logistic_normal.TOLERANCE:g}"
    return state.eliminate_variables(
        SamplerAssignment(SamplerKind.INTEGRATED_OUT, variables, reason),
        (terms + Terms.from_expressions(dag, [log_marginals])).flatten(),
        [(variables, (mean + scale * draws).refs)],
    )


def _build_marginals(mixtures: LogisticMixtures) -> tuple[Expr, Expr]:
    """Return the log marginal likelihood of each row of `mixtures`, and a draw of its z."""
    a, b, tilts, *matrix = mixtures.operands
    operands = [x.pack_vector() for x in (a, logistic_normal.limited_scale(b), tilts, *matrix)]
    log_integrals = logistic_normal.build_log_integrals(*operands)
    log_weights = mixtures.log_coefficients + log_integrals[mixtures.integrand_indices]
    log_marginals = log_sum_exp(log_weights)
    index = a.wrap_operand(mixtures.integrand_indices.astype(float))
    if index.shape[1] > 1:
        components = random_variates.categorical(
            a.dag.allocate_stream_ids(index.shape[0]),
            exp(log_weights - log_marginals[:, None]).pack_vector(),
        )
        index = select_element(index.pack_vector(), components)
    stream_ids = a.dag.allocate_stream_ids(index.shape[0])
    draws = draw_from_integrand(stream_ids, index.reshape(-1), *operands)
    return log_marginals, draws
