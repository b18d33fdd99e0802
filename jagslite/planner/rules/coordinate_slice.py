"""Coordinate-wise slice sampling, which can update any variable.

The coordinates of one colour class are updated as a batch, with one evaluation for all of them.
"""

from jagslite.density.transform import Transform
from jagslite.jit.pointers import Ints
from jagslite.mcmc.slice import build_slice_kernel
from jagslite.planner.analysis.coloring import split_into_batches
from jagslite.planner.analysis.rounded_draws import add_rounded_mass, build_distance_draws
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rules.finite_variables import build_finite_kernels
from jagslite.planner.state import PlannerState, SamplerAssignment, SamplerKind


def assign_coordinate_slices(
    state: PlannerState, variables: Ints, reason: str, config: PlannerConfig
) -> PlannerState:
    for array in state.latent.split_by_relation(variables):
        transform = Transform(state.latent, add_rounded_mass(state, array), array)
        batches = split_into_batches(transform.terms, transform.u)
        kernels = build_distance_draws(state, transform)
        # The first slice kernel computes the coordinates from the initial values.
        kernels += [
            build_slice_kernel(transform, *batch, k == 0) for k, batch in enumerate(batches)
        ]
        kernels += build_finite_kernels(state, transform, config)
        state = state.assign_kernels(SamplerAssignment(SamplerKind.SLICE, array, reason), *kernels)
    return state
