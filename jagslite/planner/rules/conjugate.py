"""Rules for conjugate nodes. `analysis.conjugacy` has the families and their formulas."""

import numpy as np

from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.small_arrays import has_any
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.planner.analysis.conjugacy import FullConditional, find_unassigned_conditionals
from jagslite.planner.analysis.gaussian_blocks import find_unassigned_blocks
from jagslite.planner.analysis.rounded_draws import build_rounded_mass_terms
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import (
    ConditionalDraw,
    PlannerState,
    Rejection,
    SamplerAssignment,
    SamplerKind,
)

REQUIREMENT = "a gamma, beta, Dirichlet or Wishart full conditional"


@define_rule("integrated out", Phase.MARGINALIZE, "a gamma, beta or Dirichlet full conditional")
def integrate_out_conjugates(
    state: PlannerState, config: PlannerConfig
) -> PlannerState | Rejection:
    """Integrate out the lowest level of a hierarchy, largest batch first, if few variables remain.

    Integrating out a higher level would leave a funnel among the levels below it.
    """
    if state.run_analysis(find_unassigned_blocks, config):
        return Rejection("the normal nodes have an exact update that needs the density unchanged")
    while batches := [
        c for c in state.run_analysis(find_unassigned_conditionals) if c.is_integrable
    ]:
        factors = state.latent.select_factors(state.unassigned_variables)
        parents = [parent.refs.ravel() for factor in factors for parent in factor.get_parents()]
        is_parent = state.dag.mark_ancestors(np.concatenate([NO_NODES, *parents]))
        lowest = [batch for batch in batches if not is_parent[batch.variables].any()]
        largest = max(lowest, key=lambda batch: len(batch.variables), default=None)
        min_size = len(state.unassigned_variables) - config.max_small_block_size
        if largest is None or len(largest.variables) < min_size:
            for batch in batches:
                reason = "it is a parent of another unknown node"
                if not is_parent[batch.variables].any():
                    reason = f"more than {config.max_small_block_size} other nodes would be left"
                state = state.reject_variables(batch.variables, reason)
            break
        reason = f"given the rest they are {largest.family.name}, so they are drawn exactly"
        state = state.eliminate_variables(
            SamplerAssignment(SamplerKind.INTEGRATED_OUT, largest.variables, reason),
            largest.integrate(state.terms),
            [largest.build_draw()],
        )
    return state


@define_rule("conjugate", Phase.ASSIGN, REQUIREMENT)
def assign_conjugate_updates(state: PlannerState, config: PlannerConfig) -> PlannerState:
    return assign_full_conditionals(state, find_unassigned_conditionals(state))


def assign_full_conditionals(state: PlannerState, batches: list[FullConditional]) -> PlannerState:
    """Assign to each of `batches` a Gibbs update that draws from its full conditional."""
    dag, reason = state.dag, "the full conditional has this form"
    updates: list[ConditionalDraw] = []
    for batch in batches:
        variables, draws = batch.build_draw()
        state = state.assign_kernels(
            SamplerAssignment(SamplerKind.CONJUGATE, variables, reason, f" {batch.family.name}")
        )
        # A draw that reads none of the previous update's variables can run in the same program.
        if updates and not has_any(dag.mark_ancestors(draws)[updates[-1][0]]):
            previous_variables, previous_draws = updates.pop()
            updates.append(
                (np.append(previous_variables, variables), np.append(previous_draws, draws))
            )
        else:
            updates.append((variables, draws))
        if corrections := build_rounded_mass_terms(state, variables):
            state = state.replace_terms(state.terms + Terms.from_expressions(dag, corrections))
    return state.append_kernels(
        *(build_assignment_kernel(variables, Expr(dag, draws)) for variables, draws in updates)
    )
