"""The choice between exact Gibbs updates and a joint update of all the continuous variables."""

import numpy as np

from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.refs import find_unique
from jagslite.planner.analysis.conjugacy import find_unassigned_conditionals
from jagslite.planner.analysis.gaussian_blocks import find_unassigned_blocks
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules import conjugate, gaussian
from jagslite.planner.state import PlannerState


@define_rule(
    "Gaussian block or conjugate",
    Phase.ASSIGN,
    f"{gaussian.REQUIREMENT}, or {conjugate.REQUIREMENT}",
)
def assign_exact_updates(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Assign exact updates if they cover more than half of the continuous variables.

    Otherwise those few, typically scales, mix better when NUTS moves them with their effects. A
    Wishart matrix always gets its exact update, as it has many correlated elements.
    """
    blocks = state.run_analysis(find_unassigned_blocks, config)
    batches = state.run_analysis(find_unassigned_conditionals)
    covered = [part.variables for part in blocks] + [part.variables for part in batches]
    variables = find_unique(np.concatenate([NO_NODES, *covered]))
    continuous_count = np.count_nonzero(state.dag.is_integer[state.unassigned_variables] == 0)
    if 2 * len(variables) <= continuous_count:
        blocks, batches = [], [batch for batch in batches if batch.distribution.spec.rank == 2]
        reason = "most continuous nodes have no exact update, and all mix better in one block"
        state = state.reject_variables(variables, reason)
    state = gaussian.assign_gaussian_blocks(state, blocks)
    return conjugate.assign_full_conditionals(state, batches)
