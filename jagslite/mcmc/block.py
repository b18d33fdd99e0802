"""The kernel for a block of variables that move jointly in unconstrained space.

It is a cycle of up to four kernels, each of which leaves the posterior invariant:
    1. NUTS, periodically, if the density has a gradient;
    2. slice sampling, periodically;
    3. independence proposals, if the block is small or its density is expensive. Those of a small
       block may come from a mixture instead;
    4. NUTS again, restricted to the region that those proposals do not cover.
`adaptation.block_adaptation` sets the periods and the number of proposals.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.codegen.batch_interpreter import estimate_lane_cost
from jagslite.codegen.program import Program
from jagslite.density.constraints import are_inequality_constraints
from jagslite.density.transform import Transform
from jagslite.jit.pointers import Ints
from jagslite.mcmc.adaptation.block_adaptation import BlockAdaptation
from jagslite.mcmc.adaptation.config import DEFAULT_ADAPTATION_CONFIG, AdaptationConfig
from jagslite.mcmc.adaptation.nuts_adaptation import NutsAdaptation
from jagslite.mcmc.adaptation.proposal_adaptation import ProposalAdaptation
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.composite import PeriodicState, build_cycle
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.effect_groups import find_effect_groups
from jagslite.mcmc.grouped_metropolis import GroupedMetropolisKernel
from jagslite.mcmc.independence import IndependenceKernel, IndependenceState
from jagslite.mcmc.kernel import KernelContext, KernelState, TransitionKernel
from jagslite.mcmc.mixture_proposals import MixtureProposalState
from jagslite.mcmc.nuts import NutsKernel
from jagslite.mcmc.restricted_nuts import build_restricted_nuts
from jagslite.mcmc.slice import SliceKernel


class BlockKernel(NamedTuple):
    transform: Transform
    density: DensityProgram
    standardize_effects: Program | None  # sets the coordinates of non-centred random effects
    nuts: NutsKernel | None
    slice: SliceKernel
    proposals: IndependenceKernel | GroupedMetropolisKernel | None
    fits_gradients: bool  # whether proposals are fitted to gradients as well as to draws
    config: AdaptationConfig

    def init_state(self, context: KernelContext) -> KernelState:
        config, density = self.config, self.density
        children: dict[str, KernelState] = {}
        nuts_adaptation = periodic_nuts = proposal_adaptation = None
        if self.nuts:
            nuts = self.nuts.init_state(context)
            nuts_adaptation = NutsAdaptation(
                context, nuts, density, self.transform, self.standardize_effects, config
            )
            adaptive_nuts = build_cycle({"transition": nuts, "adaptation": nuts_adaptation.state})
            children["nuts"] = periodic_nuts = PeriodicState(context, adaptive_nuts, period=1)
        slice_state = self.slice.init_state(context)
        periodic_slice = PeriodicState(context, slice_state, period=0 if self.nuts else 1)
        children["slice"] = periodic_slice
        if self.proposals:
            children["proposals"] = proposals = self.proposals.init_state(context)
            mixture = None
            is_small = self.slice.uses_axes
            if is_small and isinstance(proposals, IndependenceState) and proposals.uses_simd:
                mixture = MixtureProposalState(context, proposals, periodic_slice.child_steps)
                children["mixture_proposals"] = mixture
            proposal_adaptation = ProposalAdaptation(context, proposals, mixture, density, config)
            children["proposal_adaptation"] = proposal_adaptation.state
            if periodic_nuts and self.fits_gradients:
                radius = math.sqrt(proposals.proposal.size) + config.proposal_radius_margin
                children["restricted_nuts"] = build_restricted_nuts(
                    context, density, periodic_nuts, proposals, radius
                )
        adaptation = BlockAdaptation(
            nuts_adaptation,
            periodic_nuts,
            slice_state,
            periodic_slice,
            proposal_adaptation,
            self.fits_gradients,
            config,
        )
        return KernelState(
            build_cycle(children).steps,
            warmup=adaptation.warmup,
            children=children,
            initialize=lambda: self.transform.unconstrain_position(context.chain),
            adaptation=adaptation,
        )


def build_block_kernels(
    transform: Transform,
    arrays: list[Ints],
    other_variables: Ints,
    use_gradient: bool,
    config: AdaptationConfig = DEFAULT_ADAPTATION_CONFIG,
) -> list[TransitionKernel]:
    """Return the kernels that update the variables of `transform`, in order.

    `arrays` splits those variables by relation. Other kernels update `other_variables`.
    """
    dag, u, can_reuse_log_density = transform.dag, transform.u, not len(other_variables)
    slice_stream_id, nuts_stream_id, proposal_stream_id = map(int, dag.allocate_stream_ids(3))
    program = transform.build_program(u, transform.terms, gradient=use_gradient)
    density = DensityProgram(program, dag.get_state_indices(u))
    is_small = len(u) <= config.max_dense_covariance_size
    is_expensive = use_gradient and program.operand_count >= config.min_expensive_operand_count
    groups = find_effect_groups(transform, arrays) if is_expensive and not is_small else None
    fits_gradients = is_expensive and (groups is not None or len(u) <= config.max_gradient_fit_size)

    nuts = None
    if use_gradient:
        nuts = NutsKernel(
            density,
            nuts_stream_id,
            can_reuse_log_density,
            has_constraints=bool(are_inequality_constraints(transform.terms).any()),
            initial_step_size=config.initial_step_size,
            max_metric_rank=config.max_metric_rank,
        )
    direction_count = len(u) if is_small or not nuts else config.max_slow_coordinate_count
    slice_kernel = SliceKernel(
        density,
        slice_stream_id,
        coordinates=np.arange(direction_count)[:, None],
        uses_axes=is_small,
        reports_log_density=True,
    )
    proposals: IndependenceKernel | GroupedMetropolisKernel | None = None
    if groups:
        proposals = GroupedMetropolisKernel(
            groups, density.state_indices, proposal_stream_id, can_reuse_log_density
        )
    elif is_small or fits_gradients:
        simd_cost = estimate_lane_cost(program) if can_reuse_log_density else None
        proposals = IndependenceKernel(
            density, proposal_stream_id, can_reuse_log_density, simd_cost
        )

    kernels: list[TransitionKernel] = []
    standardize_effects = None
    if effects := transform.noncentering:
        z, values = u[effects.indices], transform.inverse[effects.indices]
        standardize_effects = Program(values, stores=z)
        # If another kernel moves the effects' mean or precision, their coordinates become stale.
        if dag.mark_ancestors(effects.parents)[other_variables].any():
            kernels.append(build_assignment_kernel(z, values))
    block = BlockKernel(
        transform,
        density,
        standardize_effects,
        nuts,
        slice_kernel,
        proposals,
        fits_gradients,
        config,
    )
    return [*kernels, block]
