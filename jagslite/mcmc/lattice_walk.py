"""Metropolis moves of integer counts x along fixed integer directions d.

This is the guided walk of Gustafson (1998). Each move draws a sign s = ±1, and then repeats:
    1. draw a length k ≥ 1, and propose x' = x + s·k·d;
    2. accept it with probability min(1, π(x')/π(x)), and otherwise reverse s.
No count has an upper limit other than its own. Moves that share no term run as one batch.

The inputs of the density are the counts, and the linear forms of them that it reads, so a form in
which a move cancels costs nothing. Warm-up adapts the scale of each move's lengths.

The first iterations of warm-up only choose a starting point: they lower the sizes of observed
binomial counts as far as the data allow. From there the sizes grow freely, whereas a population
that starts too large, such as an epidemic that infects everyone, can be a separate mode.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, cast_to_floats
from jagslite.jit.random_streams import ADAPTING, ITERATION, STATE, derive_rng
from jagslite.mcmc.density_function import DensityFunction, DensityProgram, load_position
from jagslite.mcmc.kernel import KernelContext, KernelState

# A scale is multiplied or divided by these, which balances at an acceptance rate of one half.
_GROWTH_FACTOR, _DESCENT_GROWTH_FACTOR = 1.05, 3.0
_MIN_SCALE, _MAX_SCALE = 1.1, 1e12  # above 1, so that some lengths are 2


class LatticeMoves(NamedTuple):
    """Move m changes the inputs from `starts[m]` to `starts[m + 1]`."""

    move_count: int
    proposal_count: int  # for each move, in one step
    starts: Ints
    changes: Floats  # of each input, for a length of 1
    lower_bounds: Floats  # of each input
    upper_bounds: Floats
    descent_iteration_count: int
    descent_signs: Floats  # for each move, the s that lowers the sizes, or 0


class LatticeWalkParameters(NamedTuple):
    scales: Floats  # a length is 1 + ⌊scale · Uniform(0, 1)⌋


class _Workspace(NamedTuple):
    position: Floats
    log_densities: Floats  # of each move's terms, at `position`
    signs: Floats
    steps: Floats  # s·k, or 0 if the proposal is out of bounds


class LatticeWalkKernel(NamedTuple):
    density: DensityProgram  # has one output for each move
    rng_stream_id: int
    moves: LatticeMoves

    def init_state(self, context: KernelContext) -> KernelState:
        parameters = LatticeWalkParameters(np.full(self.moves.move_count, _MIN_SCALE))
        workspace = _Workspace(*allocate_padded_array(4 * self.density.size).reshape(4, -1))
        density = self.density.bind(context)
        step = _step_lattice.bind(density, self.rng_stream_id, self.moves, parameters, workspace)
        return KernelState([step], parameters=parameters)


@native_function
def _step_lattice(
    density: DensityFunction,
    rng_stream_id: int,
    moves: LatticeMoves,
    parameters: LatticeWalkParameters,
    workspace: _Workspace,
) -> int:
    position, log_densities, signs, steps = workspace
    rng, scales = derive_rng(density.context, rng_stream_id), parameters.scales
    load_position(density, position)
    run_routine(density.body)
    for m in range(moves.move_count):
        log_densities[m], signs[m] = density.outputs[m], 1.0 if rng.random() < 0.5 else -1.0
    is_descending = (
        density.context[ADAPTING] and density.context[ITERATION] <= moves.descent_iteration_count
    )
    for _ in range(moves.proposal_count):
        has_proposal = False
        for m in range(moves.move_count):
            if is_descending and moves.descent_signs[m]:
                signs[m] = moves.descent_signs[m]
            step, is_inside = signs[m] * (1.0 + np.floor(scales[m] * rng.random())), True
            for i in range(moves.starts[m], moves.starts[m + 1]):
                value = position[i] + step * moves.changes[i]
                is_inside &= moves.lower_bounds[i] <= value <= moves.upper_bounds[i]
            steps[m] = step if is_inside else 0.0
            has_proposal |= is_inside
            for i in range(moves.starts[m], moves.starts[m + 1]):
                density.inputs[i] = position[i] + steps[m] * moves.changes[i]
        if has_proposal:
            run_routine(density.body)
        for m in range(moves.move_count):
            log_ratio = density.outputs[m] - log_densities[m]
            is_accepted = steps[m] != 0.0 and -math.inf < density.outputs[m] < math.inf
            if is_accepted and log_ratio < 0.0 and not (is_descending and moves.descent_signs[m]):
                is_accepted = rng.standard_exponential() > -log_ratio
            if is_accepted:
                log_densities[m] = density.outputs[m]
                for i in range(moves.starts[m], moves.starts[m + 1]):
                    position[i] = density.inputs[i]
            else:
                signs[m] = -signs[m]
            if density.context[ADAPTING]:
                factor = _DESCENT_GROWTH_FACTOR if is_descending else _GROWTH_FACTOR
                scale = scales[m] * factor if is_accepted else scales[m] / factor
                scales[m] = min(max(scale, _MIN_SCALE), _MAX_SCALE)
    state = cast_to_floats(density.context[STATE])
    for i in range(density.size):
        state[density.state_indices[i]] = position[i]
    return 0
