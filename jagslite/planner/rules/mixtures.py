"""The rule for stick-breaking and Dirichlet mixtures of normals, which `mcmc.allocations` samples.

Given each component's count nₖ, mean ȳₖ and sum of squared deviations Sₖ, the terms that depend on
the allocations are
    Σₖ nₖ·log wₖ + (nₖ/2)·log τₖ − (τₖ/2)·(Sₖ + nₖ(ȳₖ − μₖ)²) + constant.
A sweep updates every other node under those terms, swaps labels, and draws the allocations. If the
components' means are nodes with priors, `mcmc.component_moves` moves them as it draws allocations.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import Program, evaluate
from jagslite.density.log_density import LogDensity, build_log_densities
from jagslite.graph.arrays import Factor
from jagslite.ir.algebra import Terms, gather_mask
from jagslite.ir.expr import Expr, concatenate
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import log, log_sum_exp, square
from jagslite.ir.refs import encode_constants
from jagslite.jit.pointers import Floats, Ints, copy_to_padded_array
from jagslite.mcmc.allocations import AllocationKernel, Mixture
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.component_moves import SCALE_EXPONENTS, ComponentMoveKernel, ComponentMoves
from jagslite.mcmc.component_restart import RestartKernel, find_partition
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.mcmc.repetition import RepeatedKernel
from jagslite.numerics.data_quadrature import build_data_quadrature
from jagslite.planner.analysis.conjugacy import find_unassigned_conditionals
from jagslite.planner.analysis.gaussian_blocks import find_unassigned_blocks
from jagslite.planner.analysis.stick_breaking import (
    find_dirichlet_mixtures,
    find_stick_breaking_mixtures,
)
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.conjugate import assign_full_conditionals
from jagslite.planner.rules.coordinate_slice import assign_coordinate_slices
from jagslite.planner.rules.gaussian import assign_gaussian_blocks
from jagslite.planner.rules.symmetry_moves import (
    append_label_swaps,
    build_coordinate_refresh,
    extend_reasons,
)
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind


class _NormalComponents(NamedTuple):
    y: Floats  # in increasing order
    allocations: Ints  # of each element of y
    means: Expr  # μ
    precisions: Expr  # τ
    factors: list[Factor]  # of y and of the allocations


class _Mixture(NamedTuple):
    weight_variables: Ints  # the fractions v if `has_sticks`, and otherwise the weights
    allocations: Ints
    parameters: Ints  # (component, parameter)
    has_sticks: bool


class _MovedVariables(NamedTuple):
    variables: Ints  # the weight variables, the means, and any scale variables s
    scale_exponent: float  # p in τ = sᵖ, or 0 if τ is shared


@define_rule(
    "mixture sweeps",
    Phase.MARGINALIZE,
    "to belong to a stick-breaking or Dirichlet mixture of normals",
)
def assign_mixture_sweeps(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    if state.assignments:
        return state
    mixtures = [_Mixture(*each, True) for each in find_stick_breaking_mixtures(state.joint)]
    mixtures += [_Mixture(*each, False) for each in find_dirichlet_mixtures(state.joint)]
    if len(mixtures) != 1:
        return state
    dag, (mixture,) = state.dag, mixtures
    own_variables = np.concatenate(
        [mixture.weight_variables, mixture.parameters.ravel(), mixture.allocations]
    )
    others = dag.exclude_nodes(state.unassigned_variables, own_variables)
    if (
        len(others) > config.max_small_block_size
        or not np.isin(others, state.select_scalars(is_integer=False)).all()
    ):
        return Rejection("the other unknown nodes are not just a few continuous scalars")
    if (components := _find_components(state, mixture)) is None:
        return Rejection("the data are not normal with one mean and precision for each component")
    moved = _find_moved_variables(state, mixture, components)
    if not (moved or mixture.has_sticks):
        return Rejection("the components' means and scales are not nodes with their own priors")
    return _assign_sweeps(state, mixture, components, moved, config)


def _assign_sweeps(
    state: PlannerState,
    mixture: _Mixture,
    components: _NormalComponents,
    moved: _MovedVariables | None,
    config: PlannerConfig,
) -> PlannerState:
    dag, component_count = state.dag, len(mixture.parameters)
    statistics = np.stack([dag.add_variables(component_count, low) for low in (0.0, -np.inf, 0.0)])
    weights = Expr(dag, mixture.weight_variables)
    log_weights = (
        _build_log_weights(weights, component_count) if mixture.has_sticks else log(weights)
    )
    parameters = (
        log_weights + 0.5 * log(components.precisions),
        components.means,
        components.precisions,
    )
    allocation_kernel = AllocationKernel(
        Mixture(
            len(components.y),
            component_count,
            copy_to_padded_array(components.y),
            dag.get_state_indices(components.allocations),
            dag.get_state_indices(statistics.ravel()),
            int(dag.allocate_stream_ids(1)[0]),
        ),
        Program(concatenate(parameters)),
    )
    reason = "the other nodes read only each component's count, mean and variance"
    state = state.add_auxiliary_variables(statistics.ravel()).assign_kernels(
        SamplerAssignment(SamplerKind.ENUMERATION, mixture.allocations, reason), allocation_kernel
    )
    terms = _summarize_terms(state, components, log_weights, Expr(dag, statistics))
    sweep = _assign_parameters(state.replace_terms(terms), config)
    _, *updates = sweep.kernels
    if mixture.has_sticks:
        swapped = np.hstack([mixture.parameters, statistics.T])
        sweep = append_label_swaps(sweep, swapped, mixture.weight_variables, NO_NODES)
    swaps = sweep.kernels[1 + len(updates) :]
    sweep_count = 1 + len(components.y) // config.observations_per_mixture_sweep
    # A swap relabels the statistics but not the allocations, which are therefore drawn after it.
    kernels: tuple[TransitionKernel, ...]
    if moved:
        kernels = (
            RepeatedKernel(updates, config.mixture_update_count),
            *swaps,
            _build_move_kernel(state, mixture, components, moved, allocation_kernel, config),
            AssignmentKernel(build_coordinate_refresh(sweep, moved.variables), runs_at_start=False),
        )
        sweep_count = min(sweep_count, config.max_component_run_count)
        sweep = extend_reasons(sweep, moved.variables, "pairs of components split and merge")
    else:
        kernels = *updates, RepeatedKernel(swaps, config.label_swap_pass_count), allocation_kernel
        sweep_count = min(sweep_count, config.max_mixture_sweep_count)
    kernels = (RepeatedKernel(kernels, sweep_count),)
    precisions = components.precisions.refs
    if partition := find_partition(components.y, component_count, len(set(precisions)) == 1):
        kernels = RestartKernel(allocation_kernel, partition), *kernels
    return replace(sweep.replace_terms(state.terms), kernels=(allocation_kernel, *kernels))


def _find_components(state: PlannerState, mixture: _Mixture) -> _NormalComponents | None:
    """Return None unless each allocation only selects the μ and τ of one normal observation."""
    dag, z = state.dag, mixture.allocations
    is_dependent = dag.mark_descendants(z)
    children = [
        factor
        for factor in (*state.joint.latent, *state.joint.observed, *state.joint.censored)
        if any(gather_mask(is_dependent, parent.refs).any() for parent in factor.get_parents())
    ]
    if len(children) != 1 or not any(children[0] is each for each in state.joint.observed):
        return None
    (factor,), component_count = children, len(mixture.parameters)
    distribution = factor.distribution
    factors = [factor, *state.latent.select_factors(z)]
    if distribution.spec.name != "dnorm" or factor.x.is_symbolic.any() or len(factor) != len(z):
        return None
    for each in factors:
        bounds = each.distribution.lower, each.distribution.upper, each.censoring_bounds
        if any(bound is not None for bound in bounds):
            return None
    refs = np.stack([argument.broadcast_to((len(z),)).refs for argument in distribution.arguments])
    indices = dag.find_unique_dependencies(z, *refs)
    if not np.array_equal(np.sort(indices), np.arange(len(z))):
        return None
    columns = []
    for label in range(1, component_count + 1):
        selected = dag.substitute(refs.ravel(), z, encode_constants(np.full(len(z), label)))
        selected = selected.reshape(refs.shape)
        if (selected != selected[:, :1]).any():
            return None
        columns.append(selected[:, 0])
    means, precisions = np.transpose(columns)
    if dag.get_bounds(precisions)[0].min() < 0:
        return None
    order = np.argsort(factor.x.values, kind="stable")
    return _NormalComponents(
        factor.x.values[order], z[indices[order]], Expr(dag, means), Expr(dag, precisions), factors
    )


def _find_moved_variables(
    state: PlannerState, mixture: _Mixture, components: _NormalComponents
) -> _MovedVariables | None:
    """Return None unless each μ is a variable, and τ is shared or is a power of a variable.

    The power is compared at one generic point, as it affects only the proposals and L̃.
    """
    dag, means, precisions = state.dag, components.means.refs, components.precisions
    is_continuous = dag.build_mask(state.select_scalars(is_integer=False))
    columns = [column for column in mixture.parameters.T if is_continuous[column].all()]
    if not any(np.array_equal(column, means) for column in columns):
        return None
    variables = np.concatenate([mixture.weight_variables, means])
    parents = state.chain_variables[dag.mark_ancestors(precisions.refs)[state.chain_variables]]
    if np.isin(parents, variables).any():
        return None
    if (precisions.refs == precisions.refs[0]).all():
        return _MovedVariables(variables, 0.0)
    for column in columns:
        if np.array_equal(np.sort(column), np.sort(parents)) and dag.low[column].min() >= 0:
            values = np.random.default_rng(0).uniform(2.0, 3.0, len(column))
            actual = evaluate(precisions, Expr(dag, column), values)
            for exponent in SCALE_EXPONENTS:
                if np.allclose(actual, values**exponent):
                    return _MovedVariables(np.concatenate([variables, column]), exponent)
    return None


def _build_move_kernel(
    state: PlannerState,
    mixture: _Mixture,
    components: _NormalComponents,
    moved: _MovedVariables,
    allocation_kernel: AllocationKernel,
    config: PlannerConfig,
) -> ComponentMoveKernel:
    dag, variables, size = state.dag, moved.variables, len(components.y)
    prior = _build_other_terms(state, components).terms.select_dependent(variables).build_sum()
    moves = ComponentMoves(
        component_count=len(mixture.parameters),
        weight_variable_count=len(mixture.weight_variables),
        has_sticks=mixture.has_sticks,
        scale_exponent=moved.scale_exponent,
        low=dag.low[variables],
        high=dag.high[variables],
        min_remainder=config.min_moved_component_size / size,
        move_count=math.ceil(config.component_move_factor * math.sqrt(size)),
        rng_stream_id=int(dag.allocate_stream_ids(1)[0]),
    )
    density = DensityProgram(Program(prior, variables), dag.get_state_indices(variables))
    quadrature = build_data_quadrature(components.y, config.max_mixture_node_count)
    return ComponentMoveKernel(moves, density, quadrature, allocation_kernel)


def _build_log_weights(sticks: Expr, component_count: int) -> Expr:
    """Return log wₖ = log vₖ + Σ_{j<k} log(1 − vⱼ), where a missing last fraction is 1."""
    shape = component_count, sticks.shape[0]
    log_weights = log(sticks).dot(np.eye(*shape)) + log(1.0 - sticks).dot(np.tri(*shape, k=-1))
    # If the last fraction is random too, the weights sum to less than 1 and `dcat` rescales them.
    return log_weights - log_sum_exp(log_weights) if shape[0] == shape[1] else log_weights


def _build_other_terms(state: PlannerState, components: _NormalComponents) -> LogDensity:
    """Return the log density without the factors of the allocations and their observations."""
    latent, observed = (
        build_log_densities([f for f in factors if not any(f is g for g in components.factors)])
        for factors in (state.joint.latent, state.joint.observed)
    )
    return replace(state.log_density, latent=latent, observed=observed)


def _summarize_terms(
    state: PlannerState, components: _NormalComponents, log_weights: Expr, statistics: Expr
) -> Terms:
    """Return the log density given the allocations, up to a constant, in terms of `statistics`."""
    counts, means, squares = (statistics[k] for k in range(3))
    precisions = components.precisions
    others = _build_other_terms(state, components)
    likelihood = (
        counts * log_weights,
        0.5 * counts * log(precisions),
        -0.5 * squares * precisions,
        -0.5 * (counts * precisions) * square(means - components.means),
    )
    return replace(others, observed=(*others.observed, *likelihood)).terms


def _assign_parameters(state: PlannerState, config: PlannerConfig) -> PlannerState:
    state = assign_gaussian_blocks(state, find_unassigned_blocks(state, config))
    state = assign_full_conditionals(state, find_unassigned_conditionals(state))
    reason = "they have no exact update"
    return assign_coordinate_slices(state, state.unassigned_variables, reason, config)
