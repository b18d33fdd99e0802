"""The rule for a summed-out shape whose children round to a bound; see `analysis.rounded_draws`."""

from jagslite.planner.analysis.rounded_draws import find_exact_logs
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState


@define_rule("exact logarithms", Phase.SUPPLEMENT)
def substitute_exact_logs(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Let the draws of eliminated shapes read log d from the coordinates of their children."""
    draws = state.conditional_draws
    for logs, definitions in find_exact_logs(state) if draws and state.kernels else ():
        draws = tuple((x, state.dag.substitute(refs, logs, definitions)) for x, refs in draws)
    if draws is state.conditional_draws:
        return state
    return state.replace_fields(conditional_draws=draws)
