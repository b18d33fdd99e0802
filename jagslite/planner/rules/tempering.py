"""The plan for `samplers="tempering"`: ordinary rules, applied to the tempered density.

log β is a variable of the chain that no rule assigns, so one plan serves every replica. It is 0 in
the chain's own state, from which the initial values and the monitors are computed.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from jagslite.codegen.program import Program
from jagslite.density.log_density import scale_terms
from jagslite.density.reference_distribution import ReferenceDistribution
from jagslite.graph.joint import Joint
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import exp, require_nonnegative
from jagslite.ir.refs import are_nodes
from jagslite.mcmc.adaptation.tempering_schedule import REFERENCE_LOG_BETA
from jagslite.mcmc.assignment import AssignmentKernel
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.tempering import TemperingKernel
from jagslite.planner.analysis.coordinates import find_transforms
from jagslite.planner.analysis.rounded_draws import build_swap_density
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import PlannerRule, apply_rules
from jagslite.planner.state import PlannerState

# A draw is from the reference replica's target only where β₀ · log likelihood is negligible.
_MIN_REFERENCE_LOG_LIKELIHOOD = -1e-8 / math.exp(REFERENCE_LOG_BETA)


def has_varying_dimension(joint: Joint) -> bool:
    """Return whether a random Dirichlet shape can be exactly 0, which removes an element.

    The submodels then have no common density to temper, and the default plan jumps between them.
    """
    dirichlets = [f.distribution for f in joint.latent if f.distribution.spec.name == "ddirch"]
    shapes = np.concatenate([NO_NODES, *(each.parameters[0].refs.ravel() for each in dirichlets)])
    shapes = shapes[are_nodes(shapes)]
    return bool(((joint.dag.has_point_mass[shapes] != 0) & (joint.dag.low[shapes] <= 0)).any())


def apply_tempered_rules(
    state: PlannerState, rules: Iterable[PlannerRule], config: PlannerConfig
) -> PlannerState:
    """Apply `rules`, which must read the density only from `state.terms`, and temper the result."""
    dag, settings = state.dag, config.symmetries
    log_beta = dag.add_variables(1, high=0.0)
    beta = exp(Expr(dag, log_beta))
    # The draws precede the rules, which narrow the bounds that simplify expressions.
    reference = ReferenceDistribution.from_joint(state.joint)
    draws = reference.build_draws()
    written_terms = state.log_density.build_tempered_terms(beta)
    written_terms = (written_terms + scale_terms(reference.log_ratio, 1.0 - beta)).flatten()
    log_likelihood = state.log_density.log_likelihood.build_sum()
    check = written_terms.build_sum()
    check += require_nonnegative(log_likelihood - _MIN_REFERENCE_LOG_LIKELIHOOD)
    root_size = math.sqrt(len(state.chain_variables))
    replica_count = settings.min_replica_count + int(settings.replicas_per_root_size * root_size)
    replica_count = min(replica_count, settings.max_replica_count)

    state = state.replace_terms(written_terms).add_auxiliary_variables(log_beta)
    state = apply_rules(state, rules, config)
    if not state.kernels:  # every draw is exact
        return state

    reference_draw = [Program(draws[1], stores=draws[0].refs)] if draws else []
    after_swap, unswapped = [], [NO_NODES]
    check += state.terms.build_sum()
    for transform in find_transforms(state.kernels):
        check += Expr(dag, transform.u).sum()
        if draws:
            reference_draw.append(Program(transform.inverse, stores=transform.u))
        if effects := transform.noncentering:
            z = transform.u[effects.indices]
            after_swap.append(Program(transform.inverse[effects.indices], stores=z))
            # Apart from the chain's variables, z depends only on the parameters of non-centring.
            inputs = dag.variables[dag.mark_ancestors(transform.inverse.refs)[dag.variables]]
            unswapped.append(dag.exclude_nodes(inputs, state.chain_variables))
    swap_density = build_swap_density(state, reference, Expr(dag, log_beta), beta)
    kernel = TemperingKernel(
        kernels=state.kernels,
        swap_density=swap_density,
        density=DensityProgram(Program(swap_density, log_beta), dag.get_state_indices(log_beta)),
        unswapped_indices=dag.get_state_indices(np.concatenate(unswapped)),
        after_swap=tuple(AssignmentKernel(program, False) for program in after_swap),
        reference_draw=tuple(AssignmentKernel(program, False) for program in reference_draw),
        reference_check=Program(check),
        replica_count=replica_count,
        scan_count=settings.scans_per_iteration,
        last_schedule_iteration=settings.last_schedule_iteration,
        rng_stream_id=int(dag.allocate_stream_ids(1)[0]),
    )
    explanation = f"; each chain swaps {replica_count} replicas, from the prior to the posterior"
    assignments = tuple(
        replace(
            each, reason=each.reason + explanation, label_suffix=each.label_suffix + ", tempered"
        )
        for each in state.assignments
    )
    return replace(state, kernels=(kernel,), assignments=assignments)
