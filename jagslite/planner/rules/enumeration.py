"""Gibbs updates of discrete nodes, which evaluate every value (Geman and Geman 1984).

Value k of z is drawn with probability proportional to exp(wₖ), where wₖ is the sum of the terms
that depend on z, at z = k.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.expr import Expr, primitive
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.refs import NEGATIVE_INFINITY, encode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.categorical import build_log_weights, draw_categorical
from jagslite.mcmc.single_site_gibbs import build_single_site_kernel
from jagslite.planner.analysis.coloring import find_color_classes
from jagslite.planner.analysis.rounded_draws import add_rounded_mass
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, SamplerAssignment, SamplerKind


@define_rule("enumeration", Phase.ASSIGN, "a discrete node")
def assign_enumeration(state: PlannerState, config: PlannerConfig) -> PlannerState:
    return enumerate_variables(state, state.unassigned_variables, config)


def enumerate_variables(
    state: PlannerState, variables: Ints, config: PlannerConfig
) -> PlannerState:
    """Assign Gibbs updates to the discrete ones of `variables`, a colour class at a time."""
    dag = state.dag
    variables = variables[dag.is_integer[variables] != 0]
    has_few_values = count_values(dag, variables) <= config.max_enumerated_value_count
    reason = f"it has more than {config.max_enumerated_value_count} values"
    state = state.reject_variables(variables[~has_few_values], reason)
    for array in state.latent.split_by_relation(variables[has_few_values]):
        terms = add_rounded_mass(state, array).select_dependent(array)
        classes, coupled = find_color_classes(terms, array, config.max_enumeration_class_count)
        value_count = count_values(dag, array).max()
        cost = (len(classes) + 1) * terms.count_operands() * value_count
        if cost > config.max_enumeration_cost or (
            len(coupled) and value_count > config.max_summed_value_count
        ):
            state = state.reject_variables(array, "evaluating every value would be too costly")
            continue
        kernels = [
            build_assignment_kernel(
                nodes, build_categorical_draw(build_log_weights(terms, nodes), nodes)
            )
            for nodes in classes
        ]
        if len(coupled):
            kernels.append(build_single_site_kernel(terms, coupled))
        reason = "each has a finite set of values"
        assignment = SamplerAssignment(SamplerKind.ENUMERATION, array, reason)
        state = state.assign_kernels(assignment, *kernels)
    return state


def count_values(dag: ExpressionGraph, variables: Ints) -> Floats:
    """Return the number of integers within the bounds of each variable, which may be infinite."""
    return dag.high[variables] - dag.low[variables] + 1


def build_categorical_draw(log_weights: Expr, variables: Ints) -> Expr:
    """Return a draw of `variables`, given `log_weights` (variable, value above its lower bound)."""
    dag = log_weights.dag
    stream_ids = dag.allocate_stream_ids(len(variables))
    indices = _draw_index(stream_ids, log_weights.pack_vector()).refs
    # Where the data leave one value, as after a detection, a monitor may not need the others.
    is_possible = log_weights.refs != NEGATIVE_INFINITY
    only_index = encode_constants(is_possible.argmax(axis=1))
    indices = np.where(is_possible.sum(axis=1) == 1, only_index, indices)
    return Expr(dag, indices) + dag.low[variables]


@primitive(op.ARRAY | op.RANDOM | op.INTEGER, low=0.0)
def _draw_index(rng: np.random.Generator, result: Floats, log_weights: Floats) -> None:
    index = draw_categorical(rng, log_weights, len(log_weights))
    result[0] = index if index >= 0 else math.nan
