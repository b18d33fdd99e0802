"""The rule that adds `pooled_start` and `population` to a model that is nonlinear in its effects.

The effects must belong to independent subjects, each with more observations than effects.
"""

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.checks.node_densities import collect_parent_refs
from jagslite.density.latent_nodes import LOCATION_FAMILIES
from jagslite.density.transform import Transform
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import exp
from jagslite.ir.refs import find_unique
from jagslite.ir.small_arrays import has_all, has_any
from jagslite.jit.pointers import Ints
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.effect_groups import split_into_groups
from jagslite.mcmc.modes.pooled_start import PooledStartKernel
from jagslite.mcmc.modes.population import PopulationJumpKernel
from jagslite.planner.analysis.coordinates import find_movable_variables
from jagslite.planner.analysis.unimodality import find_mode_suspects
from jagslite.planner.config import PlannerConfig
from jagslite.planner.config.modes import ModeConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.mode_jumps import build_mode_target
from jagslite.planner.rules.symmetry_moves import (
    build_coordinate_refresh,
    extend_reasons,
    has_auxiliary_variables,
)
from jagslite.planner.state import PlannerState

_REASON = "warm-up starts from a fit without random effects"


@define_rule("start of a nonlinear mixed model", Phase.SUPPLEMENT)
def add_pooled_start(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, limits = state.dag, config.modes
    if len(state.chain_variables) < limits.min_mixed_model_size:
        return state
    suspects = state.run_analysis(find_mode_suspects, limits.min_prior_conflict)
    has_curve = len(suspects.nonlinear_variables) and not suspects.has_only_heavy_priors
    if not (has_curve or suspects.product_factors):
        return state
    movable = find_movable_variables(state)
    factors = _select_effect_factors(state, movable, limits)
    if not factors or (suspects.has_mixture and _have_class_priors(state, factors)):
        return state
    effects = np.concatenate([factor.x.refs.ravel() for factor in factors])
    variables = _select_parameters(state, movable, factors, limits.max_shared_array_size)
    is_curved = has_any(dag.build_mask(suspects.nonlinear_variables)[effects])
    if (
        not (is_curved or (suspects.product_factors and _have_unknown_means(factors)))
        or not 0 < len(variables) <= limits.max_joint_size
        or len(movable) < len(state.chain_variables)
        or has_auxiliary_variables(state)
        or sum(factor.elements.size for factor in state.joint.observed) <= len(effects)
        or not split_into_groups(state.terms, effects, limits.max_subject_effect_count)
    ):
        return state
    means = concatenate([_get_means(factor).reshape(-1) for factor in factors])
    is_lognormal = np.repeat(
        [factor.distribution.spec.name == "dlnorm" for factor in factors],
        [factor.x.refs.size for factor in factors],
    )
    medians = means.refs.copy()
    if has_any(is_lognormal):
        medians[is_lognormal] = exp(means[is_lognormal]).refs
    negated_priors = [-factor.distribution.log_density(factor.x) for factor in factors]
    terms = (state.terms + Terms.from_expressions(dag, negated_priors)).flatten()
    pooled_terms = terms.substitute(effects, medians)
    if not (
        built := build_mode_target(
            state, pooled_terms, variables[None], suspects.has_mixture, limits
        )
    ):
        return state
    kernel = PooledStartKernel(
        built[0],
        dag.get_state_indices(effects),
        dag.get_bounds(effects),
        is_lognormal,
        Program(concatenate([means, state.terms.build_sum()])),
        build_coordinate_refresh(state, movable),
    )
    # The optima of a mixture are mostly its labellings, between which a chain should not jump.
    jumps = [] if suspects.has_mixture else _build_population_jumps(state, kernel, effects, limits)
    kernels = kernel, *jumps, *state.kernels
    return extend_reasons(state.replace_fields(kernels=kernels), variables, _REASON)


def _build_population_jumps(
    state: PlannerState, start: PooledStartKernel, effects: Ints, limits: ModeConfig
) -> list[PopulationJumpKernel]:
    """Return that kernel if `effects` and the other long arrays form subjects of one size."""
    dag, variables = state.dag, state.chain_variables
    arrays = state.latent.split_by_relation(variables)
    long_arrays = [array for array in arrays if len(array) > limits.max_shared_array_size]
    effects = find_unique(np.concatenate([effects, *long_arrays]))
    effects = dag.exclude_nodes(effects, state.latent.find_jointly_constrained(effects))
    batches = split_into_groups(state.terms, effects, limits.max_subject_effect_count)
    if len(batches) != 1 or len(variables) - len(effects) > limits.max_population_size:
        return []
    (subjects,), transform = batches, Transform(state.latent, state.terms, variables)
    sorter = np.argsort(transform.source_variables)
    members = sorter[transform.source_variables.searchsorted(subjects.ravel(), sorter=sorter)]
    order = np.append(np.delete(np.arange(len(sorter)), members), members)
    terms, u = transform.terms, transform.u[order]
    labels = np.arange(len(members)) // subjects.shape[1]
    rows = 1 + dag.find_unique_dependencies(
        transform.u[members], terms.left, terms.right, labels=labels
    )
    assert rows.min() >= 0  # 0 for a term that depends on no subject
    program = transform.build_program(u, terms, rows, 1 + len(subjects))
    kernel = PopulationJumpKernel(
        start,
        DensityProgram(program, dag.get_state_indices(u)),
        subjects.shape,
        Program(transform.inverse[order], stores=u),
        int(dag.allocate_stream_ids(1)[0]),
    )
    return [kernel]


def _have_class_priors(state: PlannerState, factors: list[Factor]) -> bool:
    """If so, the search for modes given the effects finds the classes."""
    dag = state.dag
    labels = dag.variables[dag.is_integer[dag.variables] != 0]
    return has_any(dag.mark_ancestors(collect_parent_refs(factors))[labels])


def _have_unknown_means(factors: list[Factor]) -> bool:
    """If so, their product is not 0 in the pooled model, as that of scores and loadings is."""
    return all(_get_means(factor).is_symbolic.all() for factor in factors)


def _get_means(factor: Factor) -> Expr:
    return factor.distribution.parameters[0].broadcast_to(factor.x.shape)


def _select_effect_factors(state: PlannerState, movable: Ints, limits: ModeConfig) -> list[Factor]:
    """Return the factors of random effects, or none if a mean depends on an effect."""
    dag, is_movable = state.dag, state.dag.build_mask(movable)
    candidates = [
        factor
        for factor in state.latent.factors
        if len(factor) > 1
        and factor.distribution.spec.name in LOCATION_FAMILIES
        and has_all(gather_mask(is_movable, factor.x.refs))
    ]
    factors = [f for f in candidates if f.x.refs.size > limits.max_shared_array_size]
    if not factors or len(movable) <= limits.max_joint_size:
        factors = [
            factor
            for factor in candidates
            if len(factor) >= limits.min_subject_count
            and not factor.distribution.parameters[1].is_constant
        ]
    is_effect = dag.mark_descendants(
        np.concatenate([NO_NODES, *(f.x.refs.ravel() for f in factors)])
    )
    is_nested = any(has_any(gather_mask(is_effect, _get_means(f).refs)) for f in factors)
    return [] if is_nested else factors


def _select_parameters(
    state: PlannerState, movable: Ints, factors: list[Factor], max_size: int
) -> Ints:
    """Return the variables of the pooled fit. Long arrays of positive ones keep their values."""
    dag = state.dag
    scales = [p.refs.ravel() for factor in factors for p in factor.distribution.parameters[1:]]
    is_scale = dag.mark_ancestors(np.concatenate([NO_NODES, *scales]))
    excluded = [NO_NODES, *(factor.x.refs.ravel() for factor in factors)]
    for array in state.latent.split_by_relation(movable):
        if len(array) > max_size:
            excluded.append(array[dag.low[array] >= 0])
    return dag.exclude_nodes(movable[~is_scale[movable]], np.concatenate(excluded))
