"""The interface of a planner rule, and the loop that applies a list of rules."""

import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from jagslite.planner.config import PlannerConfig
from jagslite.planner.state import PlannerState, Rejection, RuleOutcome

RuleFunction = Callable[[PlannerState, PlannerConfig], PlannerState | Rejection]


class Phase(enum.Enum):
    """What a rule may do, and so when it may run. Rules of different phases can interleave."""

    VALIDATE = enum.auto()  # raises a ModelError if no sampler could be correct
    REWRITE = enum.auto()  # replaces the terms by equal ones that are cheaper to sample
    # Changes the set of chain variables, and may also assign kernels. A kernel is compiled from the
    # terms that it was given and would not see the change, so such a rule cannot follow a kernel.
    MARGINALIZE = enum.auto()
    ASSIGN = enum.auto()  # gives kernels to unassigned variables
    SUPPLEMENT = enum.auto()  # adds kernels for variables that have one already


@dataclass(frozen=True)
class PlannerRule:
    """`apply` returns the new state, or a `Rejection` if it changes nothing.

    `requirement` completes the sentence "it needs ...". It explains the rule to a variable for
    which `apply` gave no more specific reason.
    """

    name: str
    phase: Phase
    apply: RuleFunction
    requirement: str = ""

    @functools.cached_property
    def default_rejection(self) -> Rejection:
        return Rejection(f"it needs {self.requirement}")


def define_rule(
    name: str, phase: Phase, requirement: str = ""
) -> Callable[[RuleFunction], PlannerRule]:
    """Return a decorator that makes a `PlannerRule` of a function."""
    return lambda function: PlannerRule(name, phase, function, requirement)


def apply_rules(
    state: PlannerState, rules: Iterable[PlannerRule], config: PlannerConfig
) -> PlannerState:
    """Apply `rules` in order, and record the outcome of each rule that can take variables."""
    for rule in rules:
        if rule.phase in (Phase.VALIDATE, Phase.SUPPLEMENT) or len(state.unassigned_variables):
            state = _apply_rule(state, rule, config)
    return state


def _apply_rule(state: PlannerState, rule: PlannerRule, config: PlannerConfig) -> PlannerState:
    result: PlannerState | Rejection
    if rule.phase is Phase.MARGINALIZE and state.kernels:
        result = Rejection("a sampler that was assigned earlier needs the density unchanged")
    else:
        result = rule.apply(state, config)
    if isinstance(result, Rejection):
        result = state.replace_fields(rejections=(result,))
    if rule.phase in (Phase.VALIDATE, Phase.REWRITE, Phase.SUPPLEMENT):
        return result
    rejections = *result.rejections, rule.default_rejection
    outcome = RuleOutcome(rule.name, result.assignments[len(state.assignments) :], rejections)
    return result.replace_fields(rejections=(), outcomes=(*state.outcomes, outcome))
