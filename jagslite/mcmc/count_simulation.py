"""A Metropolis-Hastings move that simulates all the latent counts x anew.

It proposes u' = u + σε for the continuous coordinates, with standard normal ε and a log-uniform σ,
and then x' from q(x' | u'), the counts' own distributions given their parents. It accepts with
probability
    min(1, [π(u', x')/q(x' | u')] / [π(u, x)/q(x | u)]).
This is the pseudo-marginal update of Beaumont (2003) with one particle. It joins modes between
which no local move leads, such as an epidemic that dies out and one that infects everyone.
"""

import math
from typing import NamedTuple

from jagslite.codegen.interpreter import run_routine
from jagslite.codegen.program import Program
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, offset_pointer
from jagslite.jit.random_streams import ADAPTING, ITERATION, derive_rng
from jagslite.jit.standard_variates import draw_standard_normal
from jagslite.mcmc.count_shift import CountBounds, is_within_bounds
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.kernel import KernelContext, KernelState

_MIN_LOG_SCALE, _MAX_LOG_SCALE = math.log(0.3), math.log(5.0)  # of σ
_MAX_COUNT = 2.0**52  # beyond which a float cannot change by 1


class _Simulation(NamedTuple):
    """The registers of `CountSimulationKernel.simulation`."""

    input_count: int
    inputs: Floats
    outputs: Floats
    prologue: Ints
    body: Ints


class CountSimulationKernel(NamedTuple):
    density: DensityProgram  # its outputs are log π, and then the continuous variables
    log_proposal_density: Program  # log q at the chain's position
    simulation: Program  # from the continuous variables to log q(x') and x'
    rng_stream_id: int
    bounds: CountBounds
    skipped_iteration_count: int  # of warm-up, in which `lattice_walk` lowers the counts

    def init_state(self, context: KernelContext) -> KernelState:
        current = context.get_registers(self.log_proposal_density)
        registers = context.get_registers(self.simulation)
        simulation = _Simulation(
            len(registers.inputs),
            registers.inputs,
            registers.outputs,
            registers.prologue,
            registers.body,
        )
        step = _step_simulation.bind(
            self.density.bind(context),
            self.rng_stream_id,
            self.bounds,
            self.skipped_iteration_count,
            current.prologue,
            current.outputs,
            simulation,
            allocate_padded_array(self.density.size),
        )
        return KernelState([step])


@native_function
def _step_simulation(
    density: DensityFunction,
    rng_stream_id: int,
    bounds: CountBounds,
    skipped_iteration_count: int,
    log_q_routine: Ints,
    log_q: Floats,
    simulation: _Simulation,
    position: Floats,
) -> int:
    if density.context[ADAPTING] and density.context[ITERATION] <= skipped_iteration_count:
        return 0
    load_position(density, position)
    run_routine(density.body)
    run_routine(log_q_routine)
    # The simulation reseeds the generator, so every other draw precedes it.
    rng = derive_rng(density.context, rng_stream_id)
    min_log_weight = density.outputs[0] - log_q[0] - rng.standard_exponential()
    scale = math.exp(_MIN_LOG_SCALE + (_MAX_LOG_SCALE - _MIN_LOG_SCALE) * rng.random())
    for i in range(bounds.coordinate_count):
        density.inputs[i] += scale * draw_standard_normal(rng)
    run_routine(density.body)
    copy_values(offset_pointer(density.outputs, 1), simulation.inputs, simulation.input_count)
    run_routine(simulation.prologue)
    run_routine(simulation.body)
    for k in range(density.size - bounds.coordinate_count):
        if not simulation.outputs[1 + k] < _MAX_COUNT:
            return 0
        density.inputs[bounds.coordinate_count + k] = simulation.outputs[1 + k]
    if is_within_bounds(density.inputs, density.size, bounds):
        run_routine(density.body)
        if min_log_weight < density.outputs[0] - simulation.outputs[0] < math.inf:
            run_routine(density.store)
    return 0
