"""NUTS, restricted to the region that an independence proposal does not cover.

Far from the proposal N(m, LLᵀ), as in another mode, every proposal is rejected. So let
A = {u : ‖L⁻¹(u − m)‖ > r}. In each iteration that NUTS would skip, if u ∈ A, then
    u′ ~ NUTS(u, ·),    and u ← u′ only if u′ ∈ A.
This is a Metropolis-Hastings step for π restricted to A, with a π-reversible proposal (Tierney
1994), so it leaves π invariant. The scheduled NUTS transitions are not restricted.
"""

import math
from typing import NamedTuple

from jagslite.codegen.interpreter import run_routine
from jagslite.jit.compilation import jit_helper, native_function
from jagslite.jit.pointers import Floats, Ints, allocate_padded_array, cast_to_floats
from jagslite.jit.random_streams import STATE
from jagslite.mcmc.composite import (
    PeriodicParameters,
    PeriodicState,
    StepTable,
    is_scheduled,
    run_steps,
)
from jagslite.mcmc.density_function import (
    DensityFunction,
    DensityProgram,
    copy_values,
    load_position,
)
from jagslite.mcmc.independence import Proposal, ProposalState
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionInfo
from jagslite.numerics.vector_operations import dot, solve_lower_triangular


class _Ellipsoid(NamedTuple):
    proposal: Proposal
    state_indices: Ints  # of the proposal's coordinates
    squared_radius: float
    z: Floats  # scratch space for L⁻¹(u − m)


def build_restricted_nuts(
    context: KernelContext,
    density: DensityProgram,
    nuts: PeriodicState,
    proposals: ProposalState,
    radius: float,
) -> KernelState:
    """Return the state that runs the child of `nuts` beyond `radius` from the proposal's centre."""
    z = allocate_padded_array(proposals.proposal.size)
    step = _step_restricted.bind(
        density.bind(context),
        nuts.parameters,
        nuts.child_steps,
        _Ellipsoid(proposals.proposal, proposals.state_indices, radius**2, z),
        allocate_padded_array(density.size),
        context.info,
    )
    return KernelState([step])


@native_function
def _step_restricted(
    density: DensityFunction,
    schedule: PeriodicParameters,
    nuts_steps: StepTable,
    ellipsoid: _Ellipsoid,
    initial_position: Floats,
    info: TransitionInfo,
) -> int:
    if is_scheduled(density.context, schedule) or not _is_outside(density.context, ellipsoid):
        return 0
    load_position(density, initial_position)
    run_steps(nuts_steps)
    if not _is_outside(density.context, ellipsoid):
        copy_values(initial_position, density.inputs, density.size)
        run_routine(density.body)
        run_routine(density.store)
        info.log_density[0], info.energy[0] = density.outputs[0], math.nan
    return 0


@jit_helper
def _is_outside(context: Ints, ellipsoid: _Ellipsoid) -> bool:
    state, proposal, z = cast_to_floats(context[STATE]), ellipsoid.proposal, ellipsoid.z
    for i in range(proposal.size):
        z[i] = state[ellipsoid.state_indices[i]] - proposal.center[i]
    solve_lower_triangular(proposal.cholesky_factor, z, proposal.size)
    return dot(z, z, proposal.size) > ellipsoid.squared_radius
