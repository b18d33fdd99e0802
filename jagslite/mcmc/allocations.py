"""The Gibbs update of the allocations of a normal mixture (Ishwaran and James 2001).

Observation i is allocated to component k with probability proportional to
    wₖ · √τₖ · exp(−τₖ(yᵢ − μₖ)²/2).
The update then stores each component's count nₖ, mean ȳₖ and sum of squared deviations Sₖ. These
are sufficient for the other nodes, whose updates therefore do not read the observations.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import derive_rng
from jagslite.mcmc.kernel import KernelContext, KernelState

_BLOCK_SIZE = 128  # observations whose weights are computed together, within the cache
MIN_LOG_WEIGHT = -600.0  # a floor that avoids subnormal numbers, which are slow
# Relative to the largest weight. Rounding would lose a smaller weight from the total.
_NEGLIGIBLE_LOG_WEIGHT = -40.0


class Mixture(NamedTuple):
    observation_count: int
    component_count: int
    y: Floats  # in increasing order
    allocation_indices: Ints  # in the chain's state
    statistic_indices: Ints  # (n, ȳ or S; component), in the chain's state
    rng_stream_id: int


class AllocationWorkspace(NamedTuple):
    candidates: Ints  # the components whose weights are not negligible in a block
    weights: Floats  # (candidate, observation of the block)
    maxima: Floats  # (observation of the block)
    thresholds: Floats  # (observation of the block)
    labels: Ints  # (observation), counted from 0
    statistics: Floats


def allocate_workspace(mixture: Mixture) -> AllocationWorkspace:
    return AllocationWorkspace(
        candidates=allocate_padded_array(mixture.component_count, np.int64),
        weights=allocate_padded_array(mixture.component_count * _BLOCK_SIZE),
        maxima=allocate_padded_array(_BLOCK_SIZE),
        thresholds=allocate_padded_array(_BLOCK_SIZE),
        labels=allocate_padded_array(mixture.observation_count, np.int64),
        statistics=allocate_padded_array(3 * mixture.component_count),
    )


class AllocationKernel(NamedTuple):
    mixture: Mixture
    parameters: Program  # its outputs are (log(w√τ), μ or τ; component)

    def init_state(self, context: KernelContext) -> KernelState:
        mixture, registers = self.mixture, context.get_registers(self.parameters)
        chain, program = context.chain, (registers.prologue, registers.outputs)
        workspace = allocate_workspace(mixture)
        return KernelState([_step.bind(chain.buffer, chain.state, *program, mixture, workspace)])


@native_function
def _step(
    context: Ints,
    state: Floats,
    compute_parameters: Ints,
    parameters: Floats,
    mixture: Mixture,
    workspace: AllocationWorkspace,
) -> int:
    run_routine(compute_parameters)
    draw_labels(derive_rng(context, mixture.rng_stream_id), mixture, parameters, workspace)
    store_labels(state, mixture, workspace)
    return 0


@jit_helper(fastmath={"contract"})
def draw_labels(
    rng: np.random.Generator, mixture: Mixture, parameters: Floats, workspace: AllocationWorkspace
) -> float:
    """Draw `workspace.labels`. Return the log likelihood with the labels summed out."""
    log_likelihood, thresholds = 0.0, workspace.thresholds
    for start in range(0, mixture.observation_count, _BLOCK_SIZE):
        size = min(_BLOCK_SIZE, mixture.observation_count - start)
        y, labels = offset_pointer(mixture.y, start), offset_pointer(workspace.labels, start)
        count = _select_candidates(y, size, parameters, mixture.component_count, workspace)
        _accumulate_weights(y, size, parameters, mixture.component_count, count, workspace)
        totals = offset_pointer(workspace.weights, (count - 1) * _BLOCK_SIZE)
        for i in range(size):
            workspace.maxima[i] += vector_math.log(totals[i])
        for i in range(size):
            thresholds[i], labels[i] = rng.random() * totals[i], 0
            log_likelihood += workspace.maxima[i]
        for k in range(count - 1):
            cumulative = offset_pointer(workspace.weights, k * _BLOCK_SIZE)
            for i in range(size):
                labels[i] += cumulative[i] <= thresholds[i]
        for i in range(size):
            labels[i] = workspace.candidates[labels[i]]
    return log_likelihood


@jit_helper
def store_labels(state: Floats, mixture: Mixture, workspace: AllocationWorkspace) -> None:
    _compute_statistics(mixture, workspace.labels, workspace.statistics)
    for i in range(mixture.observation_count):
        state[mixture.allocation_indices[i]] = workspace.labels[i] + 1.0
    for k in range(3 * mixture.component_count):
        state[mixture.statistic_indices[k]] = workspace.statistics[k]


@jit_helper
def _select_candidates(
    y: Floats, size: int, parameters: Floats, component_count: int, workspace: AllocationWorkspace
) -> int:
    """Write the candidates for `size` sorted observations, and return their number."""
    means = offset_pointer(parameters, component_count)
    precisions = offset_pointer(means, component_count)
    lower_bound, count = -math.inf, 0  # on the largest log weight of each observation
    for k in range(component_count):
        distance = max(y[size - 1] - means[k], means[k] - y[0])
        log_weight = parameters[k] - 0.5 * precisions[k] * distance * distance
        lower_bound = log_weight if log_weight > lower_bound else lower_bound
    for k in range(component_count):
        distance = max(y[0] - means[k], means[k] - y[size - 1], 0.0)
        log_weight = parameters[k] - 0.5 * precisions[k] * distance * distance
        if not log_weight < lower_bound + _NEGLIGIBLE_LOG_WEIGHT:
            workspace.candidates[count] = k
            count += 1
    return count


@jit_helper(fastmath={"contract"})
def _accumulate_weights(
    y: Floats,
    size: int,
    parameters: Floats,
    component_count: int,
    candidate_count: int,
    workspace: AllocationWorkspace,
) -> None:
    """Set the cumulative weights of `size` observations, relative to each one's largest weight."""
    maxima = workspace.maxima
    for i in range(size):
        maxima[i] = -math.inf
    for index in range(candidate_count):
        row, k = offset_pointer(workspace.weights, index * _BLOCK_SIZE), workspace.candidates[index]
        log_height, mean = parameters[k], parameters[component_count + k]
        precision = parameters[2 * component_count + k]
        for i in range(size):
            row[i] = log_height - 0.5 * precision * (y[i] - mean) * (y[i] - mean)
            maxima[i] = row[i] if row[i] > maxima[i] else maxima[i]
    for index in range(candidate_count):
        row = offset_pointer(workspace.weights, index * _BLOCK_SIZE)
        for i in range(size):
            log_weight = row[i] - maxima[i]  # the floor also replaces NaN
            row[i] = vector_math.exp(log_weight if log_weight > MIN_LOG_WEIGHT else MIN_LOG_WEIGHT)
        if index:
            previous = offset_pointer(workspace.weights, (index - 1) * _BLOCK_SIZE)
            for i in range(size):
                row[i] += previous[i]


@jit_helper
def _compute_statistics(mixture: Mixture, labels: Ints, counts: Floats) -> None:
    """Write n, ȳ and S, one after another, from `counts` onwards."""
    means = offset_pointer(counts, mixture.component_count)
    squares = offset_pointer(means, mixture.component_count)
    for k in range(mixture.component_count):
        counts[k] = means[k] = squares[k] = 0.0
    for i in range(mixture.observation_count):
        counts[labels[i]] += 1.0
        means[labels[i]] += mixture.y[i]
    for k in range(mixture.component_count):
        means[k] /= max(counts[k], 1.0)
    for i in range(mixture.observation_count):
        deviation = mixture.y[i] - means[labels[i]]
        squares[labels[i]] += deviation * deviation
