"""NUTS along the curved ridge that is left when individual effects are integrated out.

The variance of such effects trades off against their mean and against the number of individuals
that were never observed (Link 2003). See `density.ridge_transform` for the coordinates.
"""

import numpy as np

from jagslite.codegen.program import Registers
from jagslite.density.ridge_transform import RidgeTransform
from jagslite.density.transform import Transform
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit import blas
from jagslite.jit.pointers import Floats
from jagslite.jit.random_streams import ChainContext
from jagslite.library.logistic_normal import log_integrals
from jagslite.mcmc.block import build_block_kernels
from jagslite.numerics.ridge import trace_curved_ridge
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.general_purpose import find_nondifferentiable_variables
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind


@define_rule(
    "NUTS (curved ridge)",
    Phase.ASSIGN,
    "to be one of a few nodes that are left after individual effects are integrated out",
)
def assign_curved_ridge(state: PlannerState, config: PlannerConfig) -> PlannerState | Rejection:
    dag, variables, limits = state.dag, state.unassigned_variables, config.individual_effects
    if (
        state.kernels
        or not any(each.kind is SamplerKind.SUMMED_OUT for each in state.assignments)
        or not 2 <= len(variables) <= limits.max_ridge_size
        or log_integrals.code not in dag.code[: len(dag)]
        or len(find_nondifferentiable_variables(state, variables))
    ):
        return state
    base = Transform(state.latent, state.terms, variables)
    program = base.build_program(base.u, base.terms, gradient=True)
    registers = Registers(program, ChainContext(np.zeros(len(dag.variables)), 0))
    registers.run(registers.prologue)

    def evaluate(position: Floats) -> tuple[float, Floats]:
        registers.inputs[:] = position
        return float(registers.run(registers.differentiate)[0]), registers.gradient.copy()

    with blas.limit_to_one_thread(), np.errstate(all="ignore"):
        ridge = trace_curved_ridge(evaluate, len(base.u))
    if ridge is None:
        return Rejection("no curved ridge was found in the posterior")
    transform = RidgeTransform(base, state.terms, ridge)
    arrays = state.latent.split_by_relation(variables)
    reason = "their density is smooth; one coordinate follows its curved ridge"
    return state.assign_kernels(
        SamplerAssignment(SamplerKind.NUTS, variables, reason),
        *build_block_kernels(transform, arrays, NO_NODES, use_gradient=True),
    )
