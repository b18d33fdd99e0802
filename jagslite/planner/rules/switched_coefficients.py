"""The rule that gives indicators and their coefficients to `mcmc.switched_coefficients`."""

import math

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.constraints import mark_flagged_ancestors
from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, primitive
from jagslite.ir.functions import less, log_primitive, square
from jagslite.ir.refs import encode_constants
from jagslite.jit.pointers import Ints
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.library import random_variates
from jagslite.mcmc.categorical import build_log_weights
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.switched_coefficients import SwitchedCoefficientsKernel, Switches
from jagslite.planner.analysis.switched_coefficients import (
    SwitchedCoefficients,
    find_switched_coefficients,
)
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.discrete import eliminate_discrete
from jagslite.planner.rules.enumeration import count_values
from jagslite.planner.rules.sufficient_statistics import compress_squares
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_MIN_PRECISION = 1e-12


@define_rule(
    "spike and slab, Metropolis",
    Phase.MARGINALIZE,
    "several binary indicators that remove normal coefficients or change their variance",
)
def assign_switched_coefficients(
    state: PlannerState, config: PlannerConfig
) -> PlannerState | Rejection:
    if (switched := find_switched_coefficients(state, config)) is None:
        return state
    dag, indicators, coefficients = state.dag, switched.indicators, switched.coefficients
    variables = np.concatenate([coefficients, indicators])
    priors, negated = _build_normal_priors(state, switched)
    is_parent = dag.mark_ancestors(priors.ravel())
    if is_parent[dag.exclude_nodes(dag.variables, state.chain_variables)].any():
        return Rejection("the prior of a coefficient depends on a node that is not in the chain")

    # Other discrete nodes, such as occupancy states, cannot be summed out by a later rule.
    others = dag.exclude_nodes(state.select_scalars(is_integer=True), indicators)
    others = others[
        ~is_parent[others] & (count_values(dag, others) <= config.max_summed_value_count)
    ]
    if len(others) and isinstance(
        result := eliminate_discrete(state, others, config), PlannerState
    ):
        state = result

    terms = (state.terms + Terms.from_expressions(dag, negated)).flatten()
    terms = terms.select_dependent(variables)
    likelihood = terms.substitute(indicators, encode_constants(switched.inclusive_values))
    likelihood = compress_squares(likelihood.select_dependent(coefficients))
    if mark_flagged_ancestors(likelihood, op.DISCONTINUOUS | op.NO_GRADIENT)[coefficients].any():
        return Rejection("the likelihood has no gradient in the coefficients")
    log_probability = _build_indicator_prior(terms, indicators, coefficients)
    bounded = Expr(dag, coefficients[np.isfinite(dag.low[coefficients])])
    low, high = dag.get_bounds(bounded.refs)
    # `require_positive` would be simplified away, as it assumes that the bounds hold.
    supports = [log_primitive(less(low, bounded)), log_primitive(less(bounded, high))]
    terms += Terms.from_expressions(dag, supports)
    kernel = SwitchedCoefficientsKernel(
        DensityProgram(
            Program(compress_squares(terms).build_sum(), variables),
            dag.get_state_indices(variables),
        ),
        DensityProgram(
            Program(likelihood.build_sum(), coefficients, gradient=True),
            dag.get_state_indices(coefficients),
        ),
        Program(Expr(dag, np.concatenate([priors.ravel(), log_probability.ravel()]))),
        Switches(
            len(coefficients),
            len(indicators),
            switched.owners,
            dag.low[indicators],
            switched.is_included,
        ),
        int(dag.allocate_stream_ids(1)[0]),
    )
    reason = "indicators move with their coefficients, by a normal approximation to the likelihood"
    assignment = SamplerAssignment(SamplerKind.SPIKE_SLAB, variables, reason, ", Metropolis")
    return state.assign_kernels(assignment, kernel)


def _build_normal_priors(
    state: PlannerState, switched: SwitchedCoefficients
) -> tuple[Ints, list[Expr]]:
    """Return normal priors like `switched.priors`, and the negated densities that they replace.

    A t prior is N(μ, 1/(τλ)) with λ ~ Gamma(ν/2, ν/2), and each iteration draws λ given θ. A
    Laplace prior of rate r is likewise N(μ, 1/(r²λ)) with 1/λ ~ Exp(1/2). A flat or uniform prior
    is a wide normal one, by which the rest of the density is divided.
    """
    dag, priors, negated = state.dag, switched.priors.copy(), []
    for factor in state.latent.select_factors(switched.coefficients):
        x, distribution = factor.x, factor.distribution
        indices = switched.coefficients.searchsorted(x.refs)
        if distribution.spec.name in ("dflat", "dunif"):
            flat_precision = np.maximum(
                (dag.high[x.refs] - dag.low[x.refs]) ** -2.0, _MIN_PRECISION
            )
            priors[1, indices] = encode_constants(flat_precision[:, None])
            negated.append(square(x) * (0.5 * flat_precision))
            continue
        negated.append(-distribution.log_density(x))
        if distribution.spec.name == "dt":
            mean, precision, nu = distribution.arguments
            rate = 0.5 * (nu + precision * square(x - mean))
            weight = random_variates.gamma(
                dag.allocate_stream_ids(len(factor)), 0.5 * (nu + 1.0), rate
            )
            priors[1, indices] = (Expr(dag, priors[1, indices]) * weight[:, None]).refs
        elif distribution.spec.name == "ddexp":
            mean, rate = distribution.arguments
            weight = _draw_laplace_weight(dag.allocate_stream_ids(len(factor)), rate * (x - mean))
            priors[1, indices] = (square(Expr(dag, priors[1, indices])) * weight[:, None]).refs
    return priors, negated


@primitive(op.RANDOM, low=0.0)
def _draw_laplace_weight(generator: np.random.Generator, residual: float) -> float:
    """Draw from the inverse Gaussian with mean 1/|residual| and shape 1 (Park and Casella 2008).

    This is the method of Michael, Schucany and Haas (1976), in a form that is valid at 0.
    """
    r, y = abs(residual), 0.5 * draw_standard_normal(generator) ** 2
    root = 1.0 / (r + y + math.sqrt(y * (y + 2.0 * r)))
    return root if generator.random() * (1.0 + r * root) <= 1.0 else 1.0 / (r * r * root)


def _build_indicator_prior(terms: Terms, indicators: Ints, coefficients: Ints) -> Ints:
    """Return the sum, as (indicator, case), of the terms that depend on one indicator only."""
    dag = terms.dag
    terms = terms.take(~terms.intersect_mask(dag.mark_descendants(coefficients)))
    terms, dependencies = terms.group_by_dependency(indicators)
    return build_log_weights(terms.take(dependencies >= 0), indicators).refs
