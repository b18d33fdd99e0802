"""A joint update of a normal mixture's components and allocations.

With the allocations summed out, the likelihood is L = ∏ᵢ Σₖ wₖ·N(yᵢ | μₖ, τₖ). Its approximation L̃
has a fixed number of factors, at the nodes of `numerics.data_quadrature`. A run of
Metropolis-Hastings moves from x to x′, each with a proposal of `component_proposals`, is reversible
for the prior times L̃. The run is accepted with probability
    min(1, L(x′)·L̃(x) / (L(x)·L̃(x′))),
so the posterior is exact. This is the surrogate transition method of Liu (2001, "Monte Carlo
strategies in scientific computing"). The allocations are then drawn from their full conditional.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import derive_rng
from jagslite.mcmc.allocations import (
    MIN_LOG_WEIGHT,
    AllocationKernel,
    AllocationWorkspace,
    Mixture,
    allocate_workspace,
    draw_labels,
    store_labels,
)
from jagslite.mcmc.component_proposals import (
    ComponentArrays,
    Proposal,
    accept_proposal,
    allocate_proposal,
    propose_transfer,
)
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState
from jagslite.numerics.data_quadrature import DataQuadrature

SCALE_EXPONENTS = 1.0, -1.0, -2.0  # of a precision, a variance and a standard deviation
_MIN_TAIL_WEIGHT = 1e-12  # below this, a fraction v could be too near 1 to determine 1 − v
_MIN_PRODUCT = 1e-200


class ComponentMoves(NamedTuple):
    """The inputs of the prior are the weight variables, the means, and any scale variables s."""

    component_count: int
    weight_variable_count: int
    has_sticks: bool  # whether those are stick fractions v, and not the weights themselves
    scale_exponent: float  # p in τ = sᵖ, one of `SCALE_EXPONENTS`; 0 if τ is shared
    low: Floats  # the bounds of the inputs, which the prior may not check
    high: Floats
    # A component is moved if more than this remains of the stick before it. No move changes the
    # number of such components.
    min_remainder: float
    move_count: int
    rng_stream_id: int


class _Surrogate(NamedTuple):
    """The terms of L̃."""

    quadrature: DataQuadrature
    densities: Floats  # (component, node): w·√τ·exp(−τ(x − μ)²/2); two more rows for a proposal
    totals: Floats  # (node): the sums over the components
    log_ratios: Floats  # (node)
    is_resolved: Ints  # (component)


class ComponentMoveKernel(NamedTuple):
    moves: ComponentMoves
    prior: DensityProgram  # all the terms but those of the allocations and the observations
    quadrature: DataQuadrature
    allocations: AllocationKernel

    def init_state(self, context: KernelContext) -> KernelState:
        count, node_count = self.moves.component_count, self.quadrature.node_count
        surrogate = _Surrogate(
            self.quadrature,
            densities=allocate_padded_array((count + 2) * node_count),
            totals=allocate_padded_array(node_count),
            log_ratios=allocate_padded_array(node_count),
            is_resolved=allocate_padded_array(count, np.int64),
        )
        registers = context.get_registers(self.allocations.parameters)
        step = _step_components.bind(
            context.chain.state,
            self.prior.bind(context),
            allocate_padded_array(self.prior.size),
            self.moves,
            allocate_proposal(count, not self.moves.scale_exponent, self.moves.has_sticks),
            surrogate,
            registers.prologue,
            registers.outputs,
            self.allocations.mixture,
            allocate_workspace(self.allocations.mixture),
        )
        return KernelState([step])


@native_function
def _step_components(
    state: Floats,
    prior: DensityFunction,
    initial_inputs: Floats,
    moves: ComponentMoves,
    proposal: Proposal,
    surrogate: _Surrogate,
    compute_parameters: Ints,
    parameters: Floats,
    mixture: Mixture,
    workspace: AllocationWorkspace,
) -> int:
    rng = derive_rng(prior.context, moves.rng_stream_id)
    run_routine(compute_parameters)
    log_ratio = -draw_labels(rng, mixture, parameters, workspace)
    store_labels(state, mixture, workspace)
    load_position(prior, initial_inputs)
    first_precision = parameters[2 * moves.component_count]
    has_moved, change = _run_moves(rng, prior, moves, proposal, surrogate, first_precision)
    if not has_moved:
        return 0
    for i in range(prior.size):
        state[prior.state_indices[i]] = prior.inputs[i]
    run_routine(compute_parameters)
    log_ratio += draw_labels(rng, mixture, parameters, workspace) - change
    if math.log(rng.random()) < log_ratio < math.inf:
        store_labels(state, mixture, workspace)
    else:
        for i in range(prior.size):
            state[prior.state_indices[i]] = initial_inputs[i]
    return 0


@jit_helper
def _run_moves(
    rng: np.random.Generator,
    prior: DensityFunction,
    moves: ComponentMoves,
    proposal: Proposal,
    surrogate: _Surrogate,
    shared_precision: float,
) -> tuple[bool, float]:
    """Return whether a move was accepted, and the change in log L̃. x′ is left in `prior.inputs`."""
    current, proposed, total_count = proposal.current, proposal.proposed, moves.component_count
    count, tail_weight = _read_inputs(moves, prior.inputs, shared_precision, current)
    if count < 2:
        return False, 0.0
    for k in range(total_count):
        surrogate.is_resolved[k] = _fill_densities(surrogate, current, k, k)
    _sum_densities(surrogate, total_count)
    log_jacobian = _write_inputs(moves, current, count, tail_weight, prior.inputs)
    run_routine(prior.body)
    log_prior, total_change, has_moved = prior.outputs[0] + log_jacobian, 0.0, False
    for _ in range(moves.move_count):
        j, k, log_ratio = propose_transfer(rng, proposal, count, tail_weight)
        if not (abs(log_ratio) < math.inf and surrogate.is_resolved[j] & surrogate.is_resolved[k]):
            continue
        last_remainder = tail_weight + proposed.weights[int(proposed.order[count - 1])]
        if moves.has_sticks and last_remainder <= moves.min_remainder:
            continue
        log_jacobian = _write_inputs(moves, proposed, count, tail_weight, prior.inputs)
        if not (
            _are_within_bounds(prior, moves)
            and _fill_densities(surrogate, proposed, j, total_count)
            and _fill_densities(surrogate, proposed, k, total_count + 1)
        ):
            continue
        change = _compute_likelihood_change(surrogate, j, k, total_count)
        run_routine(prior.body)
        log_ratio += prior.outputs[0] + log_jacobian - log_prior + change
        if math.log(rng.random()) < log_ratio < math.inf:
            log_prior, has_moved = prior.outputs[0] + log_jacobian, True
            total_change += change
            accept_proposal(proposal)
            size = surrogate.quadrature.node_count
            copy_values(_get_row(surrogate, total_count), _get_row(surrogate, j), size)
            copy_values(_get_row(surrogate, total_count + 1), _get_row(surrogate, k), size)
            _sum_densities(surrogate, total_count)  # anew, so that no rounding error accumulates
    _write_inputs(moves, current, count, tail_weight, prior.inputs)
    return has_moved, total_change


@jit_helper
def _read_inputs(
    moves: ComponentMoves, inputs: Floats, shared_precision: float, components: ComponentArrays
) -> tuple[int, float]:
    """Fill `components`. Return the number that are moved, and the weight that remains after."""
    means = offset_pointer(inputs, moves.weight_variable_count)
    remainder, count, tail_weight = 1.0, 0, 1.0
    for k in range(moves.component_count):
        if moves.has_sticks:
            fraction = inputs[k] if k < moves.weight_variable_count else 1.0
            is_moved = remainder > moves.min_remainder
            components.weights[k], remainder = remainder * fraction, remainder * (1.0 - fraction)
            if is_moved and remainder > _MIN_TAIL_WEIGHT:
                count, tail_weight = k + 1, remainder
        else:
            components.weights[k], count = inputs[k], k + 1
        components.means[k], components.order[k] = means[k], k
        components.precisions[k] = shared_precision
        if moves.scale_exponent:
            components.precisions[k] = means[moves.component_count + k] ** moves.scale_exponent
    return count, tail_weight


@jit_helper
def _write_inputs(
    moves: ComponentMoves,
    components: ComponentArrays,
    count: int,
    tail_weight: float,
    inputs: Floats,
) -> float:
    """Write the inputs of the first `count` labels, and return log |∂(v, s)/∂(w, τ)| + constant."""
    means = offset_pointer(inputs, moves.weight_variable_count)
    scales = offset_pointer(means, moves.component_count)
    remainder, product, log_jacobian = tail_weight, 1.0, 0.0
    for label in range(count - 1, -1, -1):
        k = int(components.order[label])
        inputs[label], means[label] = components.weights[k], components.means[k]
        if moves.has_sticks:
            remainder += components.weights[k]
            inputs[label] /= remainder
            product *= remainder
        if moves.scale_exponent:
            variance = 1.0 / components.precisions[k]
            scales[label] = math.sqrt(variance) if moves.scale_exponent == -2.0 else variance
            if moves.scale_exponent == 1.0:
                scales[label] = components.precisions[k]
            product /= scales[label] * variance  # |ds/dτ| is proportional to s/τ
        if not _MIN_PRODUCT < product < 1.0 / _MIN_PRODUCT:
            product, log_jacobian = 1.0, log_jacobian - math.log(product)
    return log_jacobian - math.log(product)


@jit_helper
def _are_within_bounds(prior: DensityFunction, moves: ComponentMoves) -> bool:
    are_within = True
    for i in range(prior.size):
        are_within &= (moves.low[i] <= prior.inputs[i]) & (prior.inputs[i] <= moves.high[i])
    return are_within


@jit_helper(forceinline=True)
def _get_row(surrogate: _Surrogate, row_index: int) -> Floats:
    row: Floats = offset_pointer(surrogate.densities, row_index * surrogate.quadrature.node_count)
    return row


@jit_helper(fastmath={"contract"})
def _fill_densities(
    surrogate: _Surrogate, components: ComponentArrays, k: int, row_index: int
) -> bool:
    """Write the densities of component k, and return whether the nodes resolve that component.

    They do not if its standard deviation is less than half the width of a bin near its mean. L̃
    would then have a spurious mode at each node, so no move starts or ends there.
    """
    quadrature, row = surrogate.quadrature, _get_row(surrogate, row_index)
    mean, precision = components.means[k], components.precisions[k]
    log_height = math.log(components.weights[k] * math.sqrt(precision))
    max_width, unresolved_count = 2.0 / math.sqrt(precision), 0
    for i in range(quadrature.node_count):
        distance, width = quadrature.nodes[i] - mean, quadrature.bin_widths[i]
        log_density = log_height - 0.5 * precision * distance * distance
        row[i] = vector_math.exp(log_density if log_density > MIN_LOG_WEIGHT else MIN_LOG_WEIGHT)
        unresolved_count += (width > max_width) & (abs(distance) < 2.0 * width)
    return unresolved_count == 0


@jit_helper
def _sum_densities(surrogate: _Surrogate, component_count: int) -> None:
    node_count = surrogate.quadrature.node_count
    copy_values(surrogate.densities, surrogate.totals, node_count)
    for k in range(1, component_count):
        row = _get_row(surrogate, k)
        for i in range(node_count):
            surrogate.totals[i] += row[i]


@jit_helper(fastmath={"contract"})
def _compute_likelihood_change(surrogate: _Surrogate, j: int, k: int, new_row_index: int) -> float:
    """Return the change in log L̃ if the two rows from `new_row_index` replace rows j and k."""
    quadrature, totals, change = surrogate.quadrature, surrogate.totals, 0.0
    first, second = _get_row(surrogate, j), _get_row(surrogate, k)
    new_first, new_second = (
        _get_row(surrogate, new_row_index),
        _get_row(surrogate, new_row_index + 1),
    )
    for i in range(quadrature.node_count):
        new_total = max(totals[i] - first[i] - second[i], 0.0) + new_first[i] + new_second[i]
        surrogate.log_ratios[i] = vector_math.log(new_total / totals[i])
    for i in range(quadrature.node_count):
        change += quadrature.counts[i] * surrogate.log_ratios[i]
    return change
