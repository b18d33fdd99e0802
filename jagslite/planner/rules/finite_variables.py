"""The `mcmc.finite_gibbs` kernels that accompany slice sampling of finite discrete variables."""

import numpy as np

from jagslite.codegen.program import Program, Registers
from jagslite.density.constraints import mark_flagged_ancestors, mark_index_ancestors
from jagslite.density.transform import Transform
from jagslite.jit.pointers import Floats, Ints
from jagslite.jit.random_streams import ChainContext
from jagslite.mcmc.density_function import DensityProgram
from jagslite.mcmc.finite_gibbs import Candidates, FiniteGibbsKernel
from jagslite.mcmc.kernel import TransitionKernel
from jagslite.planner.analysis.coloring import split_into_batches
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rules.enumeration import count_values
from jagslite.planner.state import PlannerState

_EVALUATION_OVERHEAD = 40  # operands, for each variable of a batch
_MAX_TABLE_SIZE, _MAX_TABLE_COST = 5_000_000, 2_000_000_000  # entries, and operands to fill them


def build_finite_kernels(
    state: PlannerState, transform: Transform, config: PlannerConfig
) -> list[TransitionKernel]:
    """Return kernels that reach every value of the finite variables of `transform`."""
    dag, sources = state.dag, transform.source_variables
    is_finite = (dag.is_integer[sources] != 0) & np.isfinite(count_values(dag, sources))
    if not is_finite.any():
        return []
    # Under an index or a step, the density may have any shape.
    is_irregular = mark_index_ancestors(state.terms) | mark_flagged_ancestors(state.terms)
    kernels: list[TransitionKernel] = []
    for u, terms, rows, batch_size in split_into_batches(transform.terms, transform.u[is_finite]):
        variables = sources[np.flatnonzero(np.isin(transform.u, u))]
        program = transform.build_program(u, terms, rows, batch_size)
        value_counts, count, table = count_values(dag, variables), config.min_candidate_count, None
        if is_irregular[variables].any():
            cost = (
                (program.operand_count + _EVALUATION_OVERHEAD * batch_size) * len(u) // batch_size
            )
            count = int(min(max(config.max_candidate_cost // cost, count), value_counts.max()))
            if count < value_counts.max():
                table = _tabulate_proposal(state, variables)
        candidates = Candidates(
            batch_size=batch_size,
            candidate_count=count,
            lower_bounds=dag.low[variables],
            value_counts=value_counts,
            table_width=0 if table is None else table.shape[1],
            cumulative=np.zeros(0) if table is None else table,
        )
        density = DensityProgram(program, dag.get_state_indices(u))
        kernels.append(FiniteGibbsKernel(density, int(dag.allocate_stream_ids(1)[0]), candidates))
    return kernels


def _tabulate_proposal(state: PlannerState, variables: Ints) -> Floats | None:
    """Return the distribution function of q for each variable, or None if that is too costly.

    Half of q is uniform, and half follows the terms that depend on that variable alone, such as a
    `dcat` prior with known probabilities.
    """
    dag = state.dag
    others = dag.mark_descendants(dag.exclude_nodes(state.chain_variables, variables))
    terms, rows = state.terms.take(~state.terms.intersect_mask(others)).group_by_dependency(
        variables
    )
    program = Program(terms.take(rows >= 0).build_sum(rows[rows >= 0], len(variables)), variables)
    value_counts = count_values(dag, variables)
    width = int(value_counts.max())
    if width * len(variables) > _MAX_TABLE_SIZE or width * program.operand_count > _MAX_TABLE_COST:
        return None
    registers = Registers(program, ChainContext(np.zeros(len(dag.variables)), 0))
    registers.run(registers.prologue)
    values = np.minimum(dag.low[variables] + np.arange(width)[:, None], dag.high[variables])
    log_weights = np.empty(values.shape)
    for index in range(width):
        registers.inputs[:] = values[index]
        log_weights[index] = registers.run(registers.body)
    is_valid = np.arange(width)[:, None] < value_counts
    log_weights[~is_valid | ~np.isfinite(log_weights)] = -np.inf
    weights = np.nan_to_num(np.exp(log_weights - log_weights.max(axis=0)))
    q = weights / np.maximum(weights.sum(axis=0), 1) + is_valid / value_counts
    return np.ascontiguousarray((np.cumsum(q, axis=0) / q.sum(axis=0)).T)
