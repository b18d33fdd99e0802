"""The submodels of a model: one for each joint value of the discrete nodes that select among them.

In a submodel those selectors are constants, so each index, `ifelse` and product with them is
resolved. A node on which no data then depend integrates to 1, and leaves the density.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.graph.variables import Substitutions, narrow_to_support
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import ZERO, encode_constants
from jagslite.jit.pointers import Floats, Ints
from jagslite.library import Distribution
from jagslite.planner.config import PlannerConfig
from jagslite.planner.state import PlannerState


class Submodel(NamedTuple):
    """A submodel has its own copy of each variable, whose support may be narrower."""

    joint: Joint
    copies: Ints  # the ref of each variable of the model: a new variable, or a constant


def find_selectors(state: PlannerState, config: PlannerConfig) -> Ints:
    """Return the discrete variables that select a model or a prior, if they have few joint values.

    Summing these out would leave a continuous density with a mode for each value.
    """
    dag, max_count = state.dag, config.indicators.max_submodel_count
    factors = state.latent.factors
    # The smallest array that has too many joint values is one of binary nodes.
    small = [f for f in factors if f.distribution.spec.discrete and 2 ** len(f) <= max_count]
    continuous = [f for f in factors if not f.distribution.spec.discrete]
    if not small or not continuous:
        return NO_NODES
    # A selector enters the prior of a continuous node, or a parameter together with such a node.
    parents = collect_parent_refs(factors + state.joint.observed + state.joint.censored)
    is_random = dag.mark_descendants(np.concatenate([f.x.refs.ravel() for f in continuous]))
    readers = np.append(parents[gather_mask(is_random, parents)], collect_parent_refs(continuous))
    is_read = dag.mark_ancestors(readers)
    relations = {f.relation.index for f in small if gather_mask(is_read, f.x.refs).any()}
    if not relations:
        return NO_NODES
    refs = [f.x.refs.ravel() for f in factors if f.relation.index in relations]
    variables = np.intersect1d(np.concatenate(refs), state.select_scalars(is_integer=True))
    selectors = [
        array
        for array in state.latent.split_by_relation(variables)
        if 1 < count_joint_values(dag, array) <= max_count
        and _is_selector(state, array, continuous, config)
    ]
    return np.concatenate([NO_NODES, *selectors])


def count_joint_values(dag: ExpressionGraph, variables: Ints) -> float:
    return math.prod((dag.high[variables] - dag.low[variables] + 1).tolist())


def _is_selector(
    state: PlannerState, array: Ints, continuous: list[Factor], config: PlannerConfig
) -> bool:
    dag, joint = state.dag, state.joint
    is_dependent = dag.mark_descendants(array)
    if gather_mask(is_dependent, collect_parent_refs(continuous)).any():
        return True
    variables = np.concatenate([f.x.refs[f.x.is_symbolic] for f in continuous])
    parents = collect_parent_refs(joint.latent + joint.observed + joint.censored)
    if len(array) == 1 and count_joint_values(dag, array) <= config.max_summed_value_count:
        is_random = dag.mark_descendants(variables)
        means = [
            f.distribution.parameters[0].broadcast_to(f.x.shape).refs
            for f in joint.observed
            if f.distribution.parameters and len(f.distribution.parameters[0].shape) == 1
            if len(f.x.shape) == 1
        ]
        count = sum((gather_mask(is_dependent, m) & gather_mask(is_random, m)).sum() for m in means)
        if count >= config.indicators.min_selected_observation_count:
            return True
    variables = variables[dag.mark_ancestors(parents)[variables]]
    return any(
        not dag.mark_ancestors(dag.substitute(parents, array[k : k + 1], value))[variables].all()
        for k in range(len(array))
        for value in encode_constants(np.array([dag.low[array[k]], dag.high[array[k]]]))
    )


def collect_parent_refs(factors: list[Factor]) -> Ints:
    """Return what `factors` depend on, except degrees of freedom, which only change a tail."""
    refs = [
        parent.refs.ravel()
        for factor in factors
        for index, parent in enumerate(factor.get_parents())
        if (factor.distribution.spec.name, index) != ("dt", 2)
    ]
    return np.concatenate([NO_NODES, *refs])


def build_submodel(joint: Joint, variables: Ints, selectors: Ints, values: Floats) -> Submodel:
    """Return the submodel in which `selectors`, which are among `variables`, have `values`.

    Raises ModelError if a node on which no data depend has an improper prior.
    """
    dag = joint.dag
    unknown = joint.latent + joint.censored
    factors = _substitute_factors(unknown + joint.observed, selectors, encode_constants(values))
    nodes, definitions = _copy_variables(dag, factors[: len(unknown)])
    factors = _substitute_factors(factors, nodes, definitions)
    submodel = Joint.from_factors(dag, factors)
    # A prior whose parameters may be invalid restricts its parents, so it cannot leave the density.
    if any(_may_be_invalid(factor.distribution) for factor in submodel.forward):
        submodel.latent, submodel.forward = submodel.latent + submodel.forward, []
    copies = np.zeros(len(dag), np.int64)
    copies[nodes], copies[selectors] = definitions, encode_constants(values)
    return Submodel(submodel, copies[variables])


def _may_be_invalid(distribution: Distribution) -> bool:
    if distribution.lower is None or distribution.upper is None:  # one bound leaves some mass
        distribution = Distribution(
            distribution.spec, distribution.parameters, dag=distribution.dag
        )
    return any((term.refs != ZERO).any() for _, term in distribution.build_parameter_constraints())


def _copy_variables(dag: ExpressionGraph, factors: list[Factor]) -> tuple[Ints, Ints]:
    """Return the variables of `factors`, and copies that are restricted to their supports."""
    nodes, definitions = [NO_NODES], [NO_NODES]
    for factor in factors:
        spec, is_unknown = factor.distribution.spec, factor.x.is_symbolic
        refs = factor.x.refs.copy()
        if not is_unknown.any():
            continue
        if spec.geometry == "simplex":
            refs = dag.add_variables(refs.size, 0.0, 1.0).reshape(refs.shape)
        else:
            old, indices = np.unique(refs[is_unknown], return_inverse=True)
            # The model's bounds may stem from constraints, which the submodel must derive again.
            bounds = (spec.low, spec.high) if spec.geometry == "free" else (-np.inf, np.inf)
            refs[is_unknown] = dag.add_variables(len(old), *bounds, spec.discrete)[indices]
        structural_zeros: Substitutions = []
        narrow_to_support(replace(factor, x=Expr(dag, refs)), structural_zeros)
        for substitution in structural_zeros:
            refs = dag.substitute(refs, *substitution)
        nodes.append(factor.x.refs[is_unknown])
        definitions.append(refs[is_unknown])
    return np.concatenate(nodes), np.concatenate(definitions)


def _substitute_factors(factors: list[Factor], nodes: Ints, definitions: Ints) -> list[Factor]:
    dag = factors[0].x.dag
    parts = [part for factor in factors for part in (factor.x, *factor.get_parents())]
    refs = dag.substitute(np.concatenate([p.refs.ravel() for p in parts]), nodes, definitions)
    pieces = np.split(refs, np.cumsum([part.refs.size for part in parts])[:-1])
    results = (Expr(dag, piece.reshape(p.shape)) for piece, p in zip(pieces, parts, strict=True))
    substituted = []
    for factor in factors:  # consumes `results` in the order of `parts`
        old, censoring = factor.distribution, factor.censoring_bounds
        x, parameters = next(results), [next(results) for _ in old.parameters]
        lower, upper = (bound and next(results) for bound in (old.lower, old.upper))
        if censoring:
            censoring = censoring[0] and next(results), censoring[1] and next(results)
        distribution = Distribution(old.spec, parameters, lower, upper, dag)
        substituted.append(
            replace(factor, x=x, distribution=distribution, censoring_bounds=censoring)
        )
    return substituted
