"""Independence proposals from a `StudentMixture`, for a small block that one normal fits poorly.

With the weight W = π/q, each of n proposals u′ ~ q is accepted with probability min(1, W′/W).

From a position of high weight, as in the neck of a funnel, an iteration moves the chain with a
probability of only about n·E[W′]/W. So let Aⱼ = {u : W(u) > gʲ·c·E[W′]}, with g > 1 and c ≥ n.
After the proposals, for j = 0, …, J − 1, if u ∈ Aⱼ then
    u′ ~ Slice(u, ·),    and u ← u′ only if u′ ∈ Aⱼ.
Each is a Metropolis-Hastings step for π restricted to Aⱼ, with a π-reversible proposal (Tierney
1994), so it leaves π invariant. They take the chain to the edge of A₀, where proposals succeed.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.batch_interpreter import LANE_COUNT, BatchEvaluator
from jagslite.codegen.interpreter import run_routine
from jagslite.jit import vector_math
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import KEY, derive_rng, mix_bits
from jagslite.mcmc.composite import DeferredStep, StepTable, run_steps
from jagslite.mcmc.density_function import DensityFunction, copy_values, load_position
from jagslite.mcmc.independence import (
    Candidates,
    HoldingTimes,
    IndependenceState,
    WeightedPoint,
    draw_log_limits,
    propose_candidates,
)
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionInfo, allocate_scalar
from jagslite.mcmc.student_mixture import (
    StudentMixture,
    allocate_mixture,
    compute_densities_in_lanes,
    draw_in_lanes,
)

_LEVEL_COUNT, _LOG_LEVEL_RATIO = 16, 0.3  # J and log g


class MixtureProposal(NamedTuple):
    mixture: StudentMixture  # q
    proposal_count: Ints  # n; 0 disables the kernel
    log_threshold: Floats  # log(c·E[W′])


class _Workspace(NamedTuple):
    z: Floats  # (coordinate, lane)
    positions: Floats  # (coordinate, lane)
    densities: Floats  # (lane)
    initial_position: Floats


class MixtureProposalState(KernelState):
    """Replaces the proposals of `single`, whose position and candidates it takes over.

    No other kernel may change the density, and `single` must evaluate it in SIMD lanes.
    """

    parameters: MixtureProposal

    def __init__(
        self, context: KernelContext, single: IndependenceState, slice_steps: StepTable
    ) -> None:
        self._single, self._slice_steps, self._info = single, slice_steps, context.info
        self._deferred, size = DeferredStep(context), single.density.size
        parameters = MixtureProposal(
            allocate_mixture(size), allocate_scalar(0), allocate_scalar(math.inf)
        )
        super().__init__(
            [self._deferred.step], parameters=parameters, restore=self.apply_parameters
        )

    def apply_parameters(self) -> None:
        """Start to run the step, if `parameters` has a positive number of proposals."""
        if not self.parameters.proposal_count[0]:
            return
        single = self._single
        step = _step_mixture.bind(
            self.parameters,
            single.density,
            single.evaluator,
            single.rng_stream_id,
            single.current,
            single.candidates,
            single.holding_times,
            self._slice_steps,
            self._workspace,
            self._info,
        )
        self._deferred.set_target(step)

    @functools.cached_property
    def _workspace(self) -> _Workspace:
        length = LANE_COUNT * self._single.density.size
        return _Workspace(*allocate_padded_array(4 * length).reshape(4, length))

    def draw_weighted_sample(self, count: int, stream_id: int) -> tuple[Floats, Floats]:
        """Return `count` draws from q, a multiple of `LANE_COUNT`, and their log W."""
        single, batch_count = self._single, count // LANE_COUNT
        positions = np.empty((batch_count, single.density.size, LANE_COUNT))
        log_weights = np.empty(count)
        arguments = self.parameters.mixture, single.density, single.evaluator, single.candidates
        _fill_weighted_sample(
            *arguments, self._workspace, stream_id, batch_count, positions, log_weights
        )
        single.invalidate_cache()
        return positions.swapaxes(1, 2).reshape(count, -1), log_weights


@native_function
def _step_mixture(
    proposal: MixtureProposal,
    density: DensityFunction,
    evaluator: BatchEvaluator,
    rng_stream_id: int,
    current: WeightedPoint,
    candidates: Candidates,
    holding_times: HoldingTimes,
    slice_steps: StepTable,
    workspace: _Workspace,
    info: TransitionInfo,
) -> int:
    rng, mixture = derive_rng(density.context, rng_stream_id), proposal.mixture
    if not load_position(density, current.position):
        _evaluate_point(mixture, density, current, workspace)
    count = proposal.proposal_count[0]
    while count:
        if not candidates.remaining_count[0]:
            _draw_candidates(rng, mixture, evaluator, candidates, workspace)
        count -= propose_candidates(density, candidates, LANE_COUNT, count, current, holding_times)
    key = density.context[KEY]
    for level in range(_LEVEL_COUNT):
        log_threshold = proposal.log_threshold[0] + level * _LOG_LEVEL_RATIO
        if not current.log_weight[0] > log_threshold:
            break
        copy_values(current.position, workspace.initial_position, density.size)
        density.context[KEY] = mix_bits(key + level)  # each step needs a random stream of its own
        run_steps(slice_steps)
        density.context[KEY] = key
        load_position(density, current.position)
        _evaluate_point(mixture, density, current, workspace)
        if not current.log_weight[0] > log_threshold:
            copy_values(workspace.initial_position, current.position, density.size)
            copy_values(workspace.initial_position, density.inputs, density.size)
            _evaluate_point(mixture, density, current, workspace)
            run_routine(density.store)
    info.log_density[0] = current.log_density[0]
    return 0


@jit_helper
def _evaluate_point(
    mixture: StudentMixture, density: DensityFunction, point: WeightedPoint, workspace: _Workspace
) -> None:
    """Set log π and log W of `point`, whose position the inputs of `density` must hold."""
    run_routine(density.body)
    for k in range(density.size * LANE_COUNT):
        workspace.positions[k] = point.position[k // LANE_COUNT]
    compute_densities_in_lanes(mixture, workspace.positions, workspace.z, workspace.densities)
    point.log_density[0] = density.outputs[0]
    point.log_weight[0] = density.outputs[0] - vector_math.log(workspace.densities[0])


@jit_helper
def _draw_candidates(
    rng: np.random.Generator,
    mixture: StudentMixture,
    evaluator: BatchEvaluator,
    candidates: Candidates,
    workspace: _Workspace,
) -> None:
    """Fill each lane with a proposal u′ and its log W′."""
    draw_in_lanes(rng, mixture, candidates.positions, workspace.z)
    compute_densities_in_lanes(mixture, candidates.positions, workspace.z, workspace.densities)
    run_routine(evaluator.body)
    for lane in range(LANE_COUNT):
        log_proposal = vector_math.log(workspace.densities[lane])
        candidates.log_weights[lane] = candidates.outputs[lane] - log_proposal
    draw_log_limits(rng, candidates, LANE_COUNT)


@native_function
def _fill_weighted_sample(
    mixture: StudentMixture,
    density: DensityFunction,
    evaluator: BatchEvaluator,
    candidates: Candidates,
    workspace: _Workspace,
    stream_id: int,
    batch_count: int,
    positions: Floats,
    log_weights: Floats,
) -> int:
    rng, length = derive_rng(density.context, stream_id), density.size * LANE_COUNT
    run_routine(density.prologue)
    for batch in range(batch_count):
        _draw_candidates(rng, mixture, evaluator, candidates, workspace)
        copy_values(candidates.positions, offset_pointer(positions, batch * length), length)
        weights = offset_pointer(log_weights, batch * LANE_COUNT)
        copy_values(candidates.log_weights, weights, LANE_COUNT)
    return 0
