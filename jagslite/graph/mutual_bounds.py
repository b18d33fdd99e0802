"""Priors that bound each other, as one joint density with inequality constraints."""

from dataclasses import replace

import numpy as np

from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor, Relation
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.jit.pointers import Mask
from jagslite.language import tree
from jagslite.library import Distribution
from jagslite.library.continuous import FLAT, UNIFORM
from jagslite.library.formulas import build_maximum, build_minimum

_MAX_NARROWING_ROUNDS = 1000  # each passes a constant bound on to the next node of a sequence


def split_right_side(relation: Relation) -> tuple[list[tree.Expression], list[tree.Expression]]:
    """Return the parameters that `relation` reads, and separately the bounds of its support."""
    expressions, statement = relation.get_right_side(), relation.statement
    if isinstance(statement, tree.Deterministic):
        return expressions, []
    count = 0 if relation.distribution_spec is UNIFORM else len(statement.distribution.arguments)
    return expressions[:count], expressions[count:]


def convert_to_joint_prior(factors: list[Factor], is_bounded: dict[str, Mask]) -> None:
    """In `factors`, replace the bounds of some nodes by constraints that do not renormalise.

    `is_bounded` marks those nodes among the flat elements of each array.
    """
    others, members = [], []
    for factor in factors:
        mask = is_bounded[factor.array.name][factor.elements].reshape(len(factor), -1).any(axis=1)
        others += [factor.take(np.flatnonzero(~mask))] * (not mask.all())
        members += [factor.take(np.flatnonzero(mask))] if mask.any() else []
    dag = members[0].x.dag
    variables = np.concatenate([factor.x.refs for factor in members])
    is_external = dag.mark_descendants(dag.exclude_nodes(dag.variables, variables))
    for factor in members:
        _validate_constant_normalizer(factor, is_external)
    bounds = [_build_bounds(factor) for factor in members]
    for _ in range(_MAX_NARROWING_ROUNDS):
        previous = np.stack(dag.get_bounds(variables))
        for factor, (lower, upper) in zip(members, bounds, strict=True):
            low, high = dag.get_bounds(lower.refs)[0], dag.get_bounds(upper.refs)[1]
            dag.narrow_bounds(factor.x.refs, low, high)
        if np.array_equal(previous, dag.get_bounds(variables)):
            break
    for factor, (lower, upper) in zip(members, bounds, strict=True):
        spec, parameters = factor.distribution.spec, list(factor.distribution.parameters)
        if spec in (FLAT, UNIFORM):
            limits = np.stack(dag.get_bounds(factor.x.refs))
            is_finite = np.isfinite(limits).all()
            spec = UNIFORM if is_finite else FLAT
            parameters = [factor.x.wrap_operand(limit) for limit in limits if is_finite]
        has_lower, has_upper = (not np.isinf(bound.values).all() for bound in (lower, upper))
        others.append(
            replace(
                factor,
                distribution=Distribution(spec, parameters, dag=dag),
                censoring_bounds=(lower if has_lower else None, upper if has_upper else None),
                is_mutually_bounded=True,
            )
        )
    factors[:] = others


def _build_bounds(factor: Factor) -> tuple[Expr, Expr]:
    lower, upper = factor.distribution.build_support_bounds()
    censoring_lower, censoring_upper = factor.censoring_bounds or (None, None)
    lower = build_maximum(lower, censoring_lower) if censoring_lower else lower
    upper = build_minimum(upper, censoring_upper) if censoring_upper else upper
    return lower.broadcast_to((len(factor),)), upper.broadcast_to((len(factor),))


def _validate_constant_normalizer(factor: Factor, is_external: Mask) -> None:
    """Raise if the normalising constant of the joint prior may depend on another random node."""
    statement, spec = factor.relation.statement, factor.distribution.spec
    assert isinstance(statement, tree.Stochastic)
    is_unnormalized = spec is not UNIFORM and statement.bounds and statement.bounds.kind == "I"
    if spec.is_improper or is_unnormalized:
        return
    if any(gather_mask(is_external, parent.refs).any() for parent in factor.get_parents()):
        raise ModelError(
            f"the model has a cycle: `{factor.array.name}` has priors that bound each other and "
            "also depend on another random node, so they define no joint distribution",
            factor.relation.position,
            "Give the nodes independent priors, and order them with `sort`.",
        )
