"""The rule that adds `mcmc.bilinear_start` to a model with a table of products, such as bᵢ·kⱼ."""

import numpy as np

from jagslite.density.checks.node_densities import collect_parent_refs
from jagslite.density.transform import Transform
from jagslite.graph.arrays import Factor
from jagslite.ir import operation as op
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import are_nodes, find_unique
from jagslite.jit.pointers import Ints, Mask
from jagslite.mcmc.bilinear_start import BilinearStartKernel
from jagslite.mcmc.density_function import DensityProgram
from jagslite.planner.analysis.coordinates import find_movable_variables
from jagslite.planner.analysis.sign_symmetry import have_both_signs, list_products
from jagslite.planner.analysis.unimodality import find_mode_suspects
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.general_purpose import select_differentiable_variables
from jagslite.planner.rules.symmetry_moves import (
    build_coordinate_refresh,
    extend_reasons,
    has_auxiliary_variables,
)
from jagslite.planner.state import PlannerState, SamplerKind

_REASON = "warm-up starts from the best of several fits of their products"
# One such response says little, so a mirror mode is shallow, and the joint mode overfits.
_CATEGORICAL_FAMILIES = "dbern", "dcat"
_INTEGRATING_KINDS = SamplerKind.GAUSSIAN, SamplerKind.INTEGRATED_OUT


@define_rule("start of a bilinear predictor", Phase.SUPPLEMENT)
def add_bilinear_start(state: PlannerState, config: PlannerConfig) -> PlannerState:
    dag, joint, limits = state.dag, state.joint, config.symmetries
    sizes = [factor.elements.size for factor in joint.latent]
    if sum(sizes) < limits.min_bilinear_variable_count or not state.kernels:
        return state
    array_count = sum(size >= limits.min_bilinear_partner_count for size in sizes)
    suspects = state.run_analysis(find_mode_suspects, config.modes.min_prior_conflict)
    responses = [
        factor
        for factor in suspects.product_factors
        if factor.distribution.spec.name not in _CATEGORICAL_FAMILIES
    ]
    if array_count < 2 or not responses:
        return state
    # The narrow mode is easier to find before any factor is integrated out.
    integrated = _list_integrated_variables(state)
    movable = np.union1d(find_movable_variables(state), integrated)
    searched = state.replace_terms(state.log_density.terms) if len(integrated) else state
    parameters = dag.exclude_nodes(movable, _list_missing_values(state))
    products = _find_crossed_products(dag, responses, parameters, limits.min_bilinear_partner_count)
    if not products.size or has_auxiliary_variables(state) or _has_gibbs_scores(state, products):
        return state
    is_predictor = dag.mark_descendants(products[0].copy())
    variables, scales = _find_response_parents(dag, responses, movable, is_predictor)
    if len(scales) <= limits.max_optimized_scale_count:
        variables = np.union1d(variables, scales)
    variables = select_differentiable_variables(searched, variables)
    is_factor = dag.mark_ancestors(products[1:].ravel())
    if not is_factor[variables].any():
        return state
    kernel = _build_kernel(searched, variables, is_factor)
    state = state.replace_fields(kernels=(kernel, *state.kernels))
    return extend_reasons(state, variables, _REASON)


def _list_integrated_variables(state: PlannerState) -> Ints:
    """Return the variables that the plan eliminated, or none if it did not integrate them all."""
    is_kept = state.dag.build_mask(state.chain_variables)
    eliminated = [each for each in state.assignments if not is_kept[each.variables].any()]
    if any(each.kind not in _INTEGRATING_KINDS for each in eliminated):
        return NO_NODES
    return np.concatenate([NO_NODES, *(each.variables for each in eliminated)])


def _list_missing_values(state: PlannerState) -> Ints:
    refs = np.concatenate([NO_NODES, *(f.array.refs.ravel() for f in state.joint.observed)])
    return refs[are_nodes(refs)]


def _find_crossed_products(
    dag: ExpressionGraph, responses: list[Factor], variables: Ints, min_partner_count: int
) -> Ints:
    """Return the rows n, a and b, for each product a·b in a sum n on which `responses` depend.

    Both a and b depend on `variables` and have `min_partner_count` partners. One can be negative.
    The functions of a single variable count as one partner.
    """
    size, is_active = len(dag), dag.mark_descendants(variables)
    is_read = dag.mark_ancestors(collect_parent_refs(responses))
    sums = np.flatnonzero((dag.code[:size] == op.SUM) & (is_read & is_active)[:size])
    products = list_products(dag, sums)
    products = products[:, gather_mask(is_active, products[1:]).all(axis=0)]
    sources = dag.find_unique_dependencies(variables, products[1:].ravel()).reshape(2, -1)
    operands = np.where(sources < 0, products[1:], variables[np.maximum(sources, 0)])
    pairs = np.divmod(find_unique(operands[0] * size + operands[1]), size)
    counts = np.bincount(np.concatenate(pairs), minlength=size)[operands]
    is_signed = have_both_signs(dag, products[1:]).any(axis=0)
    return np.asarray(products[:, is_signed & (counts.min(axis=0) >= min_partner_count)])


def _has_gibbs_scores(state: PlannerState, products: Ints) -> bool:
    """Return whether each product holds a score: an element of a free array with exact draws.

    Those draws fit such a product quickly, and the switches of sign leave its mirror mode.
    """
    dag = state.dag
    blocks = [a.variables for a in state.assignments if a.label == SamplerKind.GAUSSIAN.value]
    is_drawn = dag.build_mask(np.concatenate([_list_integrated_variables(state), *blocks]))
    arrays = (factor.array.refs for factor in state.joint.latent)
    scores = [refs.ravel() for refs in arrays if gather_mask(is_drawn, refs).all()]
    return bool(dag.build_mask(np.concatenate([NO_NODES, *scores]))[products[1:]].any(axis=0).all())


def _find_response_parents(
    dag: ExpressionGraph, responses: list[Factor], variables: Ints, is_predictor: Mask
) -> tuple[Ints, Ints]:
    """Split the `variables` that the responses of predictors read, into locations and scales.

    The locations are the ancestors of the predictors, and any of those responses that are latent.
    """
    responses = [f for f in responses if gather_mask(is_predictor, collect_parent_refs([f])).any()]
    parents = collect_parent_refs(responses)
    roots = [parents[gather_mask(is_predictor, parents)], *(f.x.refs.ravel() for f in responses)]
    is_location = dag.mark_ancestors(np.concatenate(roots))[variables]
    return variables[is_location], variables[dag.mark_ancestors(parents)[variables] & ~is_location]


def _build_kernel(state: PlannerState, variables: Ints, is_factor: Mask) -> BilinearStartKernel:
    dag, transform = state.dag, Transform(state.latent, state.terms, variables)
    program = transform.build_program(transform.u, transform.terms, gradient=True)
    sources = transform.source_variables
    return BilinearStartKernel(
        transform,
        DensityProgram(program, dag.get_state_indices(transform.u)),
        blocks=[
            np.flatnonzero(np.isin(sources, array))
            for array in state.latent.split_by_relation(variables)
        ],
        is_factor=is_factor[sources],
        is_unbounded=np.isinf(dag.low[sources]) & np.isinf(dag.high[sources]),
        refresh=build_coordinate_refresh(state, variables),
    )
