"""Rules for the samplers that the user requests in the `samplers` argument."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jagslite.errors import ModelError
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Ints
from jagslite.planner.analysis.conjugacy import find_full_conditionals
from jagslite.planner.analysis.gaussian_blocks import find_gaussian_blocks
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, PlannerRule, define_rule
from jagslite.planner.rules import conjugate, enumeration, gaussian, general_purpose
from jagslite.planner.rules.coordinate_slice import assign_coordinate_slices
from jagslite.planner.state import PlannerState, SamplerKind

_REASON = "you asked for it"


class _Sampler(NamedTuple):
    kind: SamplerKind
    assign: Callable[[PlannerState, Ints, PlannerConfig], PlannerState]
    requirement: str


def _assign_slices(state: PlannerState, variables: Ints, config: PlannerConfig) -> PlannerState:
    return assign_coordinate_slices(state, variables, _REASON, config)


def _assign_nuts(state: PlannerState, variables: Ints, config: PlannerConfig) -> PlannerState:
    if not len(variables := general_purpose.select_differentiable_variables(state, variables)):
        return state
    return general_purpose.assign_nuts_block(state, variables, _REASON)


def _assign_conjugate(state: PlannerState, variables: Ints, config: PlannerConfig) -> PlannerState:
    return conjugate.assign_full_conditionals(state, find_full_conditionals(state, variables))


def _assign_gaussian(state: PlannerState, variables: Ints, config: PlannerConfig) -> PlannerState:
    variables = np.intersect1d(variables, state.select_scalars(is_integer=False))
    return gaussian.assign_gaussian_blocks(state, find_gaussian_blocks(state, variables, config))


SAMPLERS = {
    "slice": _Sampler(SamplerKind.SLICE, _assign_slices, "a node that no other sampler was given"),
    "nuts": _Sampler(SamplerKind.NUTS, _assign_nuts, general_purpose.NUTS_REQUIREMENT),
    "conjugate": _Sampler(SamplerKind.CONJUGATE, _assign_conjugate, conjugate.REQUIREMENT),
    "gaussian": _Sampler(SamplerKind.GAUSSIAN, _assign_gaussian, gaussian.REQUIREMENT),
    "enumeration": _Sampler(
        SamplerKind.ENUMERATION,
        enumeration.enumerate_variables,
        "a discrete node with a few hundred values at most",
    ),
}


def build_override_rule(sampler_name: str, variables: Ints) -> PlannerRule:
    """Return the rule that assigns `SAMPLERS[sampler_name]` to those `variables` that it can."""

    def apply_override(state: PlannerState, config: PlannerConfig) -> PlannerState:
        requested = np.intersect1d(variables, state.unassigned_variables)
        return SAMPLERS[sampler_name].assign(state, requested, config)

    name = f"{sampler_name} (requested)"
    return PlannerRule(name, Phase.ASSIGN, apply_override, "the node to be named in `samplers`")


@define_rule("slice", Phase.ASSIGN)
def assign_remaining_slices(state: PlannerState, config: PlannerConfig) -> PlannerState:
    return _assign_slices(state, state.unassigned_variables, config)


def validate_overrides(state: PlannerState, sampler_overrides: Mapping[str, Ints]) -> None:
    """Raise if a variable did not get its requested sampler, unless an equation determines it."""
    for name, variables in sampler_overrides.items():
        sampler = SAMPLERS[name]
        kinds = sampler.kind, SamplerKind.SOLVED
        assigned = [each.variables for each in state.assignments if each.kind in kinds]
        rejected = np.setdiff1d(variables, np.concatenate([NO_NODES, *assigned]))
        for factor in state.latent.select_factors(rejected):
            label = factor.format_label(0)
            cause = f"`{label}` cannot be sampled by {name!r}, which needs {sampler.requirement}"
            raise ModelError(cause, factor.relation.position)
