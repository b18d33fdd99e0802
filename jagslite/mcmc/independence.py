"""The independence Metropolis-Hastings sampler (Tierney 1994), with a proposal fitted in warm-up.

The proposal is u′ = T(m + Lz), where T is a `TailTransform` and the zᵢ are independent draws from
    q(zᵢ) = (1 − w)·Normal(0, 1) + w·Cauchy(0, 2),
whose Cauchy component covers the tails of the posterior. With the weight W = π(u)·∏ Tᵢ′ / ∏ q(zᵢ),
it is accepted with probability min(1, W′/W).
Where the fit is good, a few evaluations give a nearly independent draw. As u′ does not depend on u,
several proposals can be evaluated at once, before the iterations that use them.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.batch_interpreter import (
    BatchEvaluator,
    build_batch_evaluator,
    transform_lanes,
)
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
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionInfo, allocate_scalar
from jagslite.mcmc.tail_transform import (
    TailTransform,
    allocate_tail_transform,
    apply_tail_transform,
    invert_tail_transform,
)
from jagslite.numerics.vector_operations import solve_lower_triangular

_CAUCHY_SCALE = 2.0
_MIN_PRODUCT = 1e-150  # at which a product of densities moves into a sum of logarithms


class IndependenceKernel(NamedTuple):
    density: DensityProgram
    rng_stream_id: int
    can_reuse_log_density: bool  # no other kernel changes the density between iterations
    # The cost of an evaluation in a SIMD lane, relative to a scalar one. None selects scalar ones,
    # as is required unless `can_reuse_log_density`.
    simd_cost: float | None = None

    def init_state(self, context: KernelContext) -> "IndependenceState":
        return IndependenceState(self, context)


class Proposal(NamedTuple):
    size: int
    proposal_count: Ints  # in each iteration; 0 disables the kernel
    center: Floats  # m
    cholesky_factor: Floats  # L
    cauchy_weight: Floats  # w
    tails: TailTransform  # T


def allocate_proposal(size: int) -> Proposal:
    return Proposal(
        size,
        proposal_count=allocate_scalar(0),
        center=np.zeros(size),
        cholesky_factor=np.eye(size),
        cauchy_weight=allocate_scalar(0.0),
        tails=allocate_tail_transform(size),
    )


class HoldingTimes(NamedTuple):
    """Numbers of proposals up to and including an accepted one, for each of several samplers."""

    current: Ints  # since the last acceptance
    total: Ints
    total_squared: Ints


def allocate_holding_times(sampler_count: int) -> HoldingTimes:
    return HoldingTimes(*allocate_padded_array(3 * sampler_count, np.int64).reshape(3, -1))


def estimate_autocorrelation_time(holding_times: HoldingTimes) -> float:
    """Return the largest E[T²]/E[T] of the holding times T, in proposals per independent draw."""
    current, total, total_squared = holding_times
    if not total.all():
        return math.inf
    return float(((total_squared + current * current) / (total + current)).max())


class ProposalState(KernelState):
    """The state of a kernel that draws some coordinates from a `Proposal`."""

    proposal: Proposal
    state_indices: Ints  # of those coordinates, in the chain's state
    holding_times: HoldingTimes
    evaluation_cost: float  # of one proposal, in scalar evaluations of the density
    _cached_position: Floats

    def invalidate_cache(self) -> None:
        """Make the next step evaluate its initial position. Required if `proposal` changes."""
        self._cached_position[:] = np.nan


class WeightedPoint(NamedTuple):
    position: Floats
    log_density: Floats
    log_weight: Floats  # log W


class Candidates(NamedTuple):
    """Proposals that are drawn and evaluated in advance, one in each lane."""

    positions: Floats  # (coordinate, lane)
    outputs: Floats  # (output of the density, lane)
    log_weights: Floats
    log_limits: Floats  # log(W′/U) for a uniform U: the proposal is accepted if log W is below this
    remaining_count: Ints


class _IndependenceParameters(NamedTuple):
    proposal: Proposal
    current: WeightedPoint  # saved, as recomputing z from the position rounds differently
    candidates: Candidates | None


class IndependenceState(ProposalState):
    def __init__(self, kernel: IndependenceKernel, context: KernelContext) -> None:
        self.density = density = kernel.density.bind(context)
        self.rng_stream_id, self.uses_simd = kernel.rng_stream_id, kernel.simd_cost is not None
        self.proposal, self.state_indices = allocate_proposal(density.size), density.state_indices
        self.holding_times = allocate_holding_times(1)
        self.evaluation_cost = kernel.simd_cost or 1.0
        self._cached_position = copy_to_padded_array(np.full(density.size, np.nan))
        registers = context.get_registers(kernel.density.program)
        self.evaluator = evaluator = build_batch_evaluator(registers, self.uses_simd)
        self.candidates = Candidates(
            evaluator.inputs,
            evaluator.outputs,
            allocate_padded_array(evaluator.lane_count),
            allocate_padded_array(evaluator.lane_count),
            allocate_scalar(0),
        )
        current = WeightedPoint(self._cached_position, allocate_scalar(0.0), allocate_scalar(0.0))
        self.current = current
        step = _step_independence.bind(
            density,
            evaluator,
            kernel.rng_stream_id,
            kernel.can_reuse_log_density,
            self.proposal,
            current,
            self.candidates,
            self.holding_times,
            allocate_padded_array(2 * density.size * evaluator.lane_count),
            context.info,
        )
        # A single candidate is used at once, and its arrays are the scratch space of other kernels.
        saved_candidates = self.candidates if evaluator.lane_count > 1 else None
        parameters = _IndependenceParameters(self.proposal, current, saved_candidates)
        super().__init__([step], parameters=parameters, warmup=self.holding_times)

    def invalidate_cache(self) -> None:
        super().invalidate_cache()
        self.candidates.remaining_count[0] = 0
        self.evaluator.invalidate_constants()


@native_function
def _step_independence(
    density: DensityFunction,
    evaluator: BatchEvaluator,
    rng_stream_id: int,
    can_reuse_log_density: bool,
    proposal: Proposal,
    current: WeightedPoint,
    candidates: Candidates,
    holding_times: HoldingTimes,
    z: Floats,
    info: TransitionInfo,
) -> int:
    if not proposal.proposal_count[0]:
        return 0
    size, cauchy_weight, lane_count = density.size, proposal.cauchy_weight[0], evaluator.lane_count
    if not (load_position(density, current.position) and can_reuse_log_density):
        run_routine(density.body)
        log_weight = current.log_density[0] = density.outputs[0]
        for i in range(size):
            y, derivative = invert_tail_transform(proposal.tails, i, current.position[i])
            z[i], log_weight = y - proposal.center[i], log_weight + math.log(derivative)
        solve_lower_triangular(proposal.cholesky_factor, z, size)
        current.log_weight[0] = log_weight - compute_log_proposal(z, size, cauchy_weight)
    count = proposal.proposal_count[0]
    count -= propose_candidates(density, candidates, lane_count, count, current, holding_times)
    if count:
        rng = derive_rng(density.context, rng_stream_id)
        while count:
            _draw_candidates(rng, proposal, evaluator, candidates, z)
            count -= propose_candidates(
                density, candidates, lane_count, count, current, holding_times
            )
    info.log_density[0] = current.log_density[0]
    return 0


@jit_helper(forceinline=True)
def propose_candidates(
    density: DensityFunction,
    candidates: Candidates,
    lane_count: int,
    max_count: int,
    current: WeightedPoint,
    holding_times: HoldingTimes,
) -> int:
    """Accept or reject up to `max_count` of `candidates` in turn, and return how many."""
    end, selected, log_weight = candidates.remaining_count[0], -1, current.log_weight[0]
    start = candidates.remaining_count[0] = max(end - max_count, 0)
    for lane in range(end - 1, start - 1, -1):  # without a branch, which would be mispredicted
        is_accepted = candidates.log_limits[lane] > log_weight
        count_proposal(holding_times, 0, is_accepted)
        selected += is_accepted * (lane - selected)
        log_weight = candidates.log_weights[lane] if is_accepted else log_weight
    if selected >= 0:
        for i in range(density.size):
            current.position[i] = candidates.positions[i * lane_count + selected]
        for i in range(density.output_count):
            density.outputs[i] = candidates.outputs[i * lane_count + selected]
        run_routine(density.store)
        current.log_density[0], current.log_weight[0] = density.outputs[0], log_weight
    return int(end - start)


@jit_helper(forceinline=True)
def draw_log_limits(rng: np.random.Generator, candidates: Candidates, lane_count: int) -> None:
    """Complete `candidates`, given their weights. One with an infinite weight is never accepted."""
    for lane in range(lane_count):
        log_weight = candidates.log_weights[lane]
        limit = log_weight + rng.standard_exponential()
        candidates.log_limits[lane] = limit if log_weight < math.inf else -math.inf
    candidates.remaining_count[0] = lane_count


@jit_helper
def _draw_candidates(
    rng: np.random.Generator,
    proposal: Proposal,
    evaluator: BatchEvaluator,
    candidates: Candidates,
    z: Floats,
) -> None:
    """Fill each lane with a proposal u′ and its log W′. `z` is (2, coordinate, lane)."""
    size, lane_count, cauchy_weight = proposal.size, evaluator.lane_count, proposal.cauchy_weight[0]
    count, derivatives = size * lane_count, offset_pointer(z, size * lane_count)
    fill_from_mixture(rng, cauchy_weight, z, count)
    positions = candidates.positions
    transform_lanes(proposal.center, proposal.cholesky_factor, z, positions, size, lane_count)
    for i in range(size):
        for k in range(i * lane_count, (i + 1) * lane_count):
            positions[k], derivatives[k] = apply_tail_transform(proposal.tails, i, positions[k])
    for k in range(count):
        z[k] = vector_math.log(derivatives[k] / compute_mixture_density(z[k], cauchy_weight))
    run_routine(evaluator.body)
    for lane in range(lane_count):
        log_weight = candidates.outputs[lane]
        for k in range(lane, count, lane_count):
            log_weight += z[k]
        candidates.log_weights[lane] = log_weight
    draw_log_limits(rng, candidates, lane_count)


@jit_helper(forceinline=True)
def fill_from_mixture(rng: np.random.Generator, weight: float, z: Floats, count: int) -> None:
    """Draw `count` values from q. The gaps between its Cauchy draws are geometric."""
    for k in range(count):
        z[k] = draw_standard_normal(rng)
    mean_gap, index = -1.0 / math.log1p(-weight), -1.0
    while True:
        index += 1.0 + np.floor(mean_gap * rng.standard_exponential())
        if not index < count:
            return
        z[int(index)] *= _CAUCHY_SCALE / draw_standard_normal(rng)  # a ratio of normals


@jit_helper(forceinline=True)
def compute_mixture_density(z: float, cauchy_weight: float) -> float:
    normal = (1.0 - cauchy_weight) / math.sqrt(2 * math.pi) * vector_math.exp(-0.5 * z * z)
    return normal + cauchy_weight * _CAUCHY_SCALE / math.pi / (_CAUCHY_SCALE**2 + z * z)


@jit_helper
def compute_log_proposal(z: Floats, size: int, cauchy_weight: float) -> float:
    """Return Σᵢ log q(zᵢ)."""
    total, product = 0.0, 1.0
    for i in range(size):
        product *= compute_mixture_density(z[i], cauchy_weight)
        if product < _MIN_PRODUCT:
            total, product = total + math.log(product), 1.0
    return total + math.log(product)


@jit_helper(forceinline=True)
def draw_acceptance(
    rng: np.random.Generator,
    proposed_log_weight: float,
    current_log_weight: float,
    holding_times: HoldingTimes,
    index: int,
) -> bool:
    """Make the Metropolis-Hastings decision, and count it at `index` of `holding_times`."""
    is_accepted = proposed_log_weight < math.inf and (
        proposed_log_weight >= current_log_weight
        or rng.random() < math.exp(proposed_log_weight - current_log_weight)
    )
    count_proposal(holding_times, index, is_accepted)
    return is_accepted


@jit_helper(forceinline=True)
def count_proposal(holding_times: HoldingTimes, index: int, is_accepted: bool) -> None:
    holding_time = holding_times.current[index] + 1
    completed_time = holding_time * is_accepted
    holding_times.total[index] += completed_time
    holding_times.total_squared[index] += completed_time * completed_time
    holding_times.current[index] = holding_time - completed_time
