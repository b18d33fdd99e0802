"""An update of a finite discrete variable that can reach each of its values in one step.

Slice sampling cannot cross a wide range of improbable values. This kernel draws M candidates from a
distribution q, adds the current value, and selects one of them with probability proportional to
π(x)/q(x): iterated sampling importance resampling (Andrieu, Doucet and Holenstein 2010). If the
variable has no more than M values, all are candidates, and the update is exact Gibbs sampling.

It updates the coordinate u of x = ⌊u⌋ by whole steps, so it can alternate with a slice sampler.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import derive_rng
from jagslite.mcmc.density_function import DensityFunction, DensityProgram, load_position
from jagslite.mcmc.kernel import KernelContext, KernelState


class Candidates(NamedTuple):
    """The values of each input of the density, and q."""

    batch_size: int  # consecutive inputs that are conditionally independent
    candidate_count: int  # M
    lower_bounds: Floats
    value_counts: Floats
    table_width: int  # 0 if q is uniform
    cumulative: Floats  # (input, value): the distribution function of q


class FiniteGibbsKernel(NamedTuple):
    density: DensityProgram  # its first outputs are the log densities of one batch
    rng_stream_id: int
    candidates: Candidates

    def init_state(self, context: KernelContext) -> KernelState:
        workspace = _Workspace(*allocate_padded_array(4 * self.density.size).reshape(4, -1))
        density = self.density.bind(context)
        return KernelState([_step.bind(density, self.rng_stream_id, self.candidates, workspace)])


class _Workspace(NamedTuple):
    position: Floats
    selected: Floats  # the coordinate with the largest key so far
    max_keys: Floats
    log_q: Floats  # at the candidate that is being evaluated


@jit_helper(forceinline=True)
def _compute_log_q(candidates: Candidates, i: int, index: float) -> float:
    """Return log q, up to a constant, at value number `index` of input `i`."""
    if not candidates.table_width:
        return 0.0
    cumulative, k = offset_pointer(candidates.cumulative, i * candidates.table_width), int(index)
    return math.log(cumulative[k] - cumulative[k - 1] if k else cumulative[0])


@jit_helper(forceinline=True)
def _draw_index(candidates: Candidates, i: int, rng: np.random.Generator) -> float:
    uniform = rng.random()
    if not candidates.table_width:
        return float(np.floor(uniform * candidates.value_counts[i]))
    cumulative = offset_pointer(candidates.cumulative, i * candidates.table_width)
    low, high = 0, int(candidates.value_counts[i]) - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if cumulative[middle] <= uniform else (low, middle)
    return float(low)


@native_function
def _step(
    density: DensityFunction, rng_stream_id: int, candidates: Candidates, workspace: _Workspace
) -> int:
    """The largest of log weight + Gumbel noise is a draw in proportion to the weights."""
    position, selected, max_keys, log_q = workspace
    rng = derive_rng(density.context, rng_stream_id)
    load_position(density, position)
    for start in range(0, density.size, candidates.batch_size):
        end = start + candidates.batch_size
        for i in range(start, end):
            selected[i], max_keys[i] = position[i], -math.inf
        for m in range(-1, candidates.candidate_count):  # -1 stands for the current value
            for i in range(start, end):
                index = current = np.floor(position[i]) - candidates.lower_bounds[i]
                is_exhaustive = candidates.value_counts[i] <= candidates.candidate_count
                if m >= 0:
                    index = float(m) if is_exhaustive else _draw_index(candidates, i, rng)
                if not is_exhaustive:
                    log_q[i] = _compute_log_q(candidates, i, index)
                elif m >= 0 and (index == current or index >= candidates.value_counts[i]):
                    index, log_q[i] = current, math.inf  # not a further value, so it has weight 0
                else:
                    log_q[i] = 0.0
                density.inputs[i] = position[i] + (index - current)
            run_routine(density.body)
            for i in range(start, end):
                log_weight = density.outputs[i - start] - log_q[i]
                if max_keys[i] - 45.0 < log_weight < math.inf:  # Gumbel noise is below 45
                    key = log_weight - math.log(rng.standard_exponential())
                    if key > max_keys[i]:
                        selected[i], max_keys[i] = density.inputs[i], key
        for i in range(start, end):
            density.inputs[i] = selected[i]
    run_routine(density.body)
    run_routine(density.store)
    return 0
