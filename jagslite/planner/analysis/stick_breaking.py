"""Mixtures whose weights are wⱼ = vⱼ · ∏_{k<j} (1 − vₖ), with beta priors on the fractions v, and
mixtures whose weights have a Dirichlet prior.
"""

from typing import NamedTuple

import numpy as np

from jagslite.codegen.program import evaluate
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Ints

_MIN_COMPONENT_COUNT = 3  # two components with a beta weight are an ordinary mixture


class StickBreakingMixture(NamedTuple):
    sticks: Ints  # v, in order
    allocations: Ints
    parameters: Ints  # (component, parameter)


class DirichletMixture(NamedTuple):
    weights: Ints
    allocations: Ints
    parameters: Ints  # (component, parameter)


def find_stick_breaking_mixtures(joint: Joint) -> list[StickBreakingMixture]:
    """Return a mixture for each vector of stick-breaking weights that latent `dcat` nodes use."""
    betas = _select_factors(joint, "dbeta")
    if not betas or not (allocations := _group_allocations(joint)):
        return []
    dag, mixtures = joint.dag, []
    fractions = np.unique(np.concatenate([f.x.refs for f in betas]))
    for refs, parts in allocations.items():
        weights, labels = Expr(dag, np.array(refs)), np.concatenate(parts)
        sticks = fractions[dag.mark_ancestors(weights.refs)[fractions]]
        if len(refs) - len(sticks) in (0, 1) and _are_stick_breaking(weights, sticks):
            parameters = _find_parameters(joint.latent, np.append(sticks, labels), len(refs))
            mixtures.append(StickBreakingMixture(sticks, labels, parameters))
    return mixtures


def find_dirichlet_mixtures(joint: Joint) -> list[DirichletMixture]:
    """Return a mixture for each unknown `ddirch` node that weights latent `dcat` nodes."""
    mixtures = []
    priors = _select_factors(joint, "ddirch")
    for refs, parts in _group_allocations(joint).items() if priors else ():
        weights, labels = np.array(refs), np.concatenate(parts)
        rows = (f.x.refs[f.x.is_symbolic.all(axis=1)] for f in priors if f.x.shape[1] == len(refs))
        if any((each == weights).all(axis=1).any() for each in rows):
            parameters = _find_parameters(joint.latent, np.append(weights, labels), len(refs))
            mixtures.append(DirichletMixture(weights, labels, parameters))
    return mixtures


def _select_factors(joint: Joint, distribution_name: str) -> list[Factor]:
    return [f for f in joint.latent if f.distribution.spec.name == distribution_name]


def _group_allocations(joint: Joint) -> dict[tuple[int, ...], list[Ints]]:
    """Return the latent `dcat` nodes by the refs of their weights."""
    allocations: dict[tuple[int, ...], list[Ints]] = {}
    for factor in _select_factors(joint, "dcat"):
        rows = factor.distribution.parameters[0].refs
        if rows.shape[-1] >= _MIN_COMPONENT_COUNT and (rows == rows[0]).all():
            allocations.setdefault(tuple(rows[0].ravel()), []).append(factor.x.refs)
    return allocations


def _are_stick_breaking(weights: Expr, sticks: Ints) -> bool:
    """Compare with the formula at one generic point, so that any spelling of it is recognised."""
    values = np.random.default_rng(0).uniform(0.05, 0.3, len(sticks))
    actual = evaluate(weights, Expr(weights.dag, sticks), values)
    fractions = np.append(values, 1.0)[: len(actual)]
    expected = fractions * np.cumprod(np.append(1.0, 1 - fractions[:-1]))
    return bool(np.allclose(actual / actual.sum(), expected / expected.sum()))


def _find_parameters(latent: list[Factor], excluded: Ints, component_count: int) -> Ints:
    """Return the variables of the latent arrays that have an axis of length `component_count`."""
    dag = latent[0].x.dag
    variables = np.concatenate([f.x.refs[f.x.is_symbolic] for f in latent])
    is_candidate = dag.build_mask(dag.exclude_nodes(variables, excluded))
    columns = [NO_NODES.reshape(component_count, 0)]
    for array in dict.fromkeys(factor.array for factor in latent):
        if component_count in array.refs.shape:
            refs = np.moveaxis(array.refs, array.refs.shape.index(component_count), 0)
            refs = np.unique(refs.reshape(component_count, -1), axis=1)  # of a symmetric matrix
            refs = refs[:, gather_mask(is_candidate, refs).all(axis=0)]
            if len(np.unique(refs)) == refs.size:
                columns.append(refs)
    return np.concatenate(columns, axis=1)
