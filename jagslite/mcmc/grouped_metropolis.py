"""Independence Metropolis-Hastings within Gibbs (Tierney 1994), for groups of random effects.

As effects grow in number, NUTS needs more steps, and one joint proposal is always rejected. But
groups that are independent given the shared coordinates θ can each accept or reject separately.
Warm-up fits a change of variables under which y and every z are close to N(0, I):
    θ = c + Ly,        x = m + By + exp(Cy) ∘ Rz    for the effects x of each group.
The density of (y, z) is π(θ, x)·exp(ΣCy). With the proposal q of `independence`, a step alternates
    1. y′ ~ q with every z fixed, which moves the effects with θ, accepted or rejected as a whole;
    2. z′ ~ q for every group with y fixed, accepted or rejected group by group.
Each takes one evaluation of the density. The weight of the Cauchy component of q is adapted for y,
and is `_CAUCHY_COUNT / group_size` for z.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import (
    Floats,
    Ints,
    allocate_padded_array,
    copy_to_padded_array,
    offset_pointer,
)
from jagslite.jit.random_streams import derive_rng
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.effect_groups import EffectGroups
from jagslite.mcmc.independence import (
    HoldingTimes,
    Proposal,
    ProposalState,
    allocate_holding_times,
    allocate_proposal,
    compute_log_proposal,
    compute_mixture_density,
    draw_acceptance,
    fill_from_mixture,
)
from jagslite.mcmc.kernel import KernelContext, TransitionInfo
from jagslite.numerics.vector_operations import (
    multiply_cholesky_row,
    simd_helper,
    solve_lower_triangular,
)

_CAUCHY_COUNT = 0.08  # the expected number of Cauchy coordinates in the proposal of one group


class GroupedMetropolisKernel(NamedTuple):
    groups: EffectGroups
    state_indices: Ints  # of the block's coordinates, in the chain's state
    rng_stream_id: int
    can_reuse_log_density: bool  # no other kernel changes the density between iterations

    def init_state(self, context: KernelContext) -> "GroupedMetropolisState":
        return GroupedMetropolisState(self, context)


class GroupProposals(NamedTuple):
    group_count: int
    group_size: int
    centers: Floats  # m, as (group, coordinate)
    cholesky_factors: Floats  # R, as (group, coordinate, coordinate)
    location_coefficients: Floats  # Bᵀ, as (shared coordinate, effect)
    log_scale_coefficients: Floats  # Cᵀ


class GroupedParameters(NamedTuple):
    shared: Proposal  # c and L
    groups: GroupProposals


class GroupedHoldingTimes(NamedTuple):
    shared: HoldingTimes
    groups: HoldingTimes


class _Point(NamedTuple):
    y: Floats
    z: Floats
    residuals: Floats  # Rz
    locations: Floats  # m + By
    scales: Floats  # exp(Cy)


class _Workspace(NamedTuple):
    shared_indices: Ints
    member_indices: Ints
    position: Floats  # all the block's coordinates
    log_densities: Floats  # the outputs at `position`
    current: _Point
    proposed: _Point
    log_proposal_ratios: Floats  # log q(z) − log q(z′) of each effect


class GroupedMetropolisState(ProposalState):
    evaluation_cost = 2.0  # one for the shared coordinates, and one for the groups
    parameters: GroupedParameters
    warmup: GroupedHoldingTimes

    def __init__(self, kernel: GroupedMetropolisKernel, context: KernelContext) -> None:
        self.groups = groups = kernel.groups
        group_count, group_size = groups.member_indices.shape
        effect_count, shared_count = group_count * group_size, len(groups.shared_indices)
        self.proposal = allocate_proposal(shared_count)
        self.state_indices = kernel.state_indices[groups.shared_indices]
        self.holding_times = allocate_holding_times(1)
        self._cached_position = copy_to_padded_array(np.full(len(kernel.state_indices), np.nan))
        group_proposals = GroupProposals(
            group_count,
            group_size,
            centers=np.zeros((group_count, group_size)),
            cholesky_factors=np.zeros((group_count, group_size, group_size)),
            location_coefficients=np.zeros((shared_count, effect_count)),
            log_scale_coefficients=np.zeros((shared_count, effect_count)),
        )
        parameters = GroupedParameters(self.proposal, group_proposals)
        holding_times = GroupedHoldingTimes(self.holding_times, allocate_holding_times(group_count))
        workspace = _Workspace(
            groups.shared_indices,
            groups.member_indices,
            position=self._cached_position,
            log_densities=allocate_padded_array(group_count + 1),
            current=_allocate_point(shared_count, effect_count),
            proposed=_allocate_point(shared_count, effect_count),
            log_proposal_ratios=allocate_padded_array(effect_count),
        )
        step = _step_grouped.bind(
            DensityProgram(groups.log_densities, kernel.state_indices).bind(context),
            DensityProgram(groups.constrained_values, kernel.state_indices).bind(context),
            kernel.rng_stream_id,
            kernel.can_reuse_log_density,
            parameters,
            holding_times,
            workspace,
            context.info,
        )
        super().__init__([step], parameters=parameters, warmup=holding_times)


def _allocate_point(shared_count: int, effect_count: int) -> _Point:
    vectors = allocate_padded_array(4 * effect_count).reshape(4, -1)
    return _Point(allocate_padded_array(shared_count), *vectors)


@native_function
def _step_grouped(
    density: DensityFunction,
    constrained_values: DensityFunction,
    rng_stream_id: int,
    can_reuse_log_density: bool,
    parameters: GroupedParameters,
    holding_times: GroupedHoldingTimes,
    workspace: _Workspace,
    info: TransitionInfo,
) -> int:
    proposal_count, output_count = parameters.shared.proposal_count[0], density.output_count
    if not proposal_count:
        return 0
    rng = derive_rng(density.context, rng_stream_id)
    if not (load_position(density, workspace.position) and can_reuse_log_density):
        run_routine(density.body)
        copy_values(density.outputs, workspace.log_densities, output_count)
    log_jacobian = _standardize_position(parameters, workspace)
    if not abs(log_jacobian) < math.inf:  # the point has no (y, z), and is left to other kernels
        return 0
    for _ in range(proposal_count):
        log_jacobian = _update_shared(
            density, parameters, holding_times.shared, workspace, rng, log_jacobian
        )
        _update_groups(density, parameters.groups, holding_times.groups, workspace, rng)
    run_routine(constrained_values.prologue)
    copy_values(workspace.position, constrained_values.inputs, density.size)
    run_routine(constrained_values.body)
    run_routine(constrained_values.store)
    info.log_density[0] = _sum_values(workspace.log_densities, output_count)
    return 0


@jit_helper(forceinline=True)
def _standardize_position(parameters: GroupedParameters, workspace: _Workspace) -> float:
    """Set `workspace.current` from `workspace.position`, and return the log Jacobian ΣCy."""
    (shared, groups), current, position = parameters, workspace.current, workspace.position
    size = groups.group_size
    for j in range(shared.size):
        current.y[j] = position[workspace.shared_indices[j]] - shared.center[j]
    solve_lower_triangular(shared.cholesky_factor, current.y, shared.size)
    log_jacobian = _compute_locations_and_scales(groups, shared.size, current)
    for i in range(groups.group_count * size):
        deviation = position[workspace.member_indices[i]] - current.locations[i]
        current.z[i] = current.residuals[i] = deviation / current.scales[i]
    for group in range(groups.group_count):
        cholesky_factor = offset_pointer(groups.cholesky_factors, group * size * size)
        solve_lower_triangular(cholesky_factor, offset_pointer(current.z, group * size), size)
    return log_jacobian


@jit_helper
def _update_shared(
    density: DensityFunction,
    parameters: GroupedParameters,
    holding_times: HoldingTimes,
    workspace: _Workspace,
    rng: np.random.Generator,
    log_jacobian: float,
) -> float:
    """Update y with every z fixed, and return the new log Jacobian."""
    (shared, groups), current, proposed = parameters, workspace.current, workspace.proposed
    effect_count, cauchy_weight = groups.group_count * groups.group_size, shared.cauchy_weight[0]
    fill_from_mixture(rng, cauchy_weight, proposed.y, shared.size)
    for j in range(shared.size):
        deviation = multiply_cholesky_row(shared.cholesky_factor, proposed.y, shared.size, j)
        density.inputs[workspace.shared_indices[j]] = shared.center[j] + deviation
    proposed_log_jacobian = _compute_locations_and_scales(groups, shared.size, proposed)
    for i in range(effect_count):
        effect = proposed.locations[i] + proposed.scales[i] * current.residuals[i]
        density.inputs[workspace.member_indices[i]] = effect
    run_routine(density.body)
    current_log_weight = (
        _sum_values(workspace.log_densities, density.output_count)
        + log_jacobian
        - compute_log_proposal(current.y, shared.size, cauchy_weight)
    )
    proposed_log_weight = (
        _sum_values(density.outputs, density.output_count)
        + proposed_log_jacobian
        - compute_log_proposal(proposed.y, shared.size, cauchy_weight)
    )
    if not draw_acceptance(rng, proposed_log_weight, current_log_weight, holding_times, 0):
        return log_jacobian
    copy_values(density.inputs, workspace.position, density.size)
    copy_values(density.outputs, workspace.log_densities, density.output_count)
    copy_values(proposed.y, current.y, shared.size)
    copy_values(proposed.locations, current.locations, effect_count)
    copy_values(proposed.scales, current.scales, effect_count)
    return proposed_log_jacobian


@jit_helper
def _update_groups(
    density: DensityFunction,
    groups: GroupProposals,
    holding_times: HoldingTimes,
    workspace: _Workspace,
    rng: np.random.Generator,
) -> None:
    """Update the z of every group with y fixed."""
    current, proposed, members = workspace.current, workspace.proposed, workspace.member_indices
    size, cauchy_weight = groups.group_size, _CAUCHY_COUNT / groups.group_size
    copy_values(workspace.position, density.inputs, density.size)
    fill_from_mixture(rng, cauchy_weight, proposed.z, groups.group_count * size)
    for group in range(groups.group_count):
        cholesky_factor = offset_pointer(groups.cholesky_factors, group * size * size)
        z = offset_pointer(proposed.z, group * size)
        for j in range(size):
            i = group * size + j
            residual = proposed.residuals[i] = multiply_cholesky_row(cholesky_factor, z, size, j)
            density.inputs[members[i]] = current.locations[i] + current.scales[i] * residual
    run_routine(density.body)
    for i in range(groups.group_count * size):
        workspace.log_proposal_ratios[i] = vector_math.log(
            compute_mixture_density(current.z[i], cauchy_weight)
            / compute_mixture_density(proposed.z[i], cauchy_weight)
        )
    current_log_densities = offset_pointer(workspace.log_densities, 1)
    proposed_log_densities = offset_pointer(density.outputs, 1)
    for group in range(groups.group_count):
        log_weight = proposed_log_densities[group]
        for i in range(group * size, group * size + size):
            log_weight += workspace.log_proposal_ratios[i]
        if draw_acceptance(rng, log_weight, current_log_densities[group], holding_times, group):
            current_log_densities[group] = proposed_log_densities[group]
            for i in range(group * size, group * size + size):
                current.z[i], current.residuals[i] = proposed.z[i], proposed.residuals[i]
                workspace.position[members[i]] = density.inputs[members[i]]


@jit_helper
def _compute_locations_and_scales(
    groups: GroupProposals, shared_count: int, point: _Point
) -> float:
    """Set `point.locations` and `point.scales` from `point.y`, and return the log Jacobian ΣCy."""
    log_jacobian = _compute_locations_and_log_scales(groups, shared_count, point)
    for i in range(groups.group_count * groups.group_size):
        point.scales[i] = vector_math.exp(point.scales[i])
    return log_jacobian


@simd_helper
def _compute_locations_and_log_scales(
    groups: GroupProposals, shared_count: int, point: _Point
) -> float:
    effect_count, log_jacobian = groups.group_count * groups.group_size, 0.0
    locations, log_scales = point.locations, point.scales
    for i in range(effect_count):
        locations[i], log_scales[i] = groups.centers[i], 0.0
    for j in range(shared_count):
        b = offset_pointer(groups.location_coefficients, j * effect_count)
        c, y = offset_pointer(groups.log_scale_coefficients, j * effect_count), point.y[j]
        for i in range(effect_count):
            locations[i] += b[i] * y
            log_scales[i] += c[i] * y
    for i in range(effect_count):
        log_jacobian += log_scales[i]
    return log_jacobian


@jit_helper(fastmath={"reassoc"})
def _sum_values(values: Floats, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += values[i]
    return total
