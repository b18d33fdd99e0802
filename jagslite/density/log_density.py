"""The joint log density of a model, with its exact normalising constants.

    log p(x, y) = log_prior(x) + log_likelihood(x) + constraints(x)

A constraint is a term that is 0 where its condition holds and -inf elsewhere.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jagslite.density.constraints import are_constraints
from jagslite.graph.arrays import Factor
from jagslite.graph.joint import Joint, build_censored_log_mass, build_censoring_constraints
from jagslite.ir.algebra import Terms, multiply_refs
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.refs import are_nodes
from jagslite.library import Distribution


@dataclass(frozen=True)
class LogDensity:
    """Each tuple holds batches of pointwise values, with one element for each node."""

    dag: ExpressionGraph
    latent: tuple[Expr, ...]  # log densities of the latent nodes
    observed: tuple[Expr, ...]  # log densities of the observed nodes
    censored: tuple[Expr, ...]  # log probabilities of the intervals of the censored nodes
    cut_point_constraints: tuple[Expr, ...]

    @staticmethod
    def from_joint(joint: Joint) -> "LogDensity":
        censored = tuple(map(build_censored_log_mass, joint.censored))
        latent, observed = map(build_log_densities, (joint.latent, joint.observed))
        return LogDensity(joint.dag, latent, observed, censored, tuple(joint.cut_point_constraints))

    @functools.cached_property
    def log_prior(self) -> Terms:
        """The terms of the latent nodes, with their constant as the offset."""
        return _drop_constraints(Terms.from_expressions(self.dag, list(self.latent)))

    @functools.cached_property
    def log_likelihood(self) -> Terms:
        """The terms of the observed and censored nodes, with their constant as the offset."""
        return _drop_constraints(Terms.from_expressions(self.dag, [*self.censored, *self.observed]))

    @functools.cached_property
    def constraints(self) -> Terms:
        return self.terms.take(are_constraints(self.terms))

    @functools.cached_property
    def terms(self) -> Terms:
        """The whole log density. Like terms of the prior and the likelihood are merged."""
        parts = *self.cut_point_constraints, *self.censored, *self.latent, *self.observed
        return Terms.from_expressions(self.dag, list(parts))

    @property
    def log_constant(self) -> float:
        return self.terms.offset

    def build_tempered_terms(self, inverse_temperature: Expr) -> Terms:
        """Return log_prior + inverse_temperature · log_likelihood + constraints."""
        tempered = scale_terms(self.log_likelihood, inverse_temperature)
        return self.log_prior + tempered + self.constraints


def scale_terms(terms: Terms, factor: Expr) -> Terms:
    """Return `factor` · `terms`, for a scalar `factor`.

    A product a·b becomes (factor·a)·b, where a occurs in more terms than b. So Σ τ·rᵢ² keeps a
    common factor, which `Terms.build_sum` extracts.
    """
    dag, (left, right) = terms.dag, (terms.left, terms.right)
    _, indices, counts = np.unique(terms.refs, return_inverse=True, return_counts=True)
    left_counts, right_counts = counts[indices].reshape(2, -1)
    is_left_common = (left_counts >= right_counts) | ~are_nodes(left)
    common, other = np.where(is_left_common, left, right), np.where(is_left_common, right, left)
    scaled = multiply_refs(dag, np.full(len(terms), factor.refs.item()), common)
    constant = Terms.from_expressions(dag, [factor * float(terms.offset)])
    return Terms(dag, terms.weight, scaled, other) + constant


def build_log_densities(factors: list[Factor]) -> tuple[Expr, ...]:
    """Return the pointwise log densities of `factors`, and then their censoring constraints."""
    densities = [
        distribution.log_density(x).broadcast_to(x.shape[:1])
        for x, distribution in _batch_scalar_nodes(factors)
    ]
    constraints = [term for factor in factors for _, term in build_censoring_constraints(factor)]
    return (*densities, *constraints)


def _drop_constraints(terms: Terms) -> Terms:
    return terms.drop(are_constraints(terms))


def _batch_scalar_nodes(factors: list[Factor]) -> Iterator[tuple[Expr, Distribution]]:
    """Yield values and distributions, with single scalar nodes of one family as one batch."""
    batches: dict[object, list[Factor]] = {}
    for factor in factors:
        distribution = factor.distribution
        is_single_scalar = (
            distribution.lower is None
            and distribution.upper is None
            and not distribution.spec.observable
            and all(part.shape == (1,) for part in (factor.x, *distribution.parameters))
        )
        batches.setdefault(distribution.spec.name if is_single_scalar else factor, []).append(
            factor
        )
    for batch in batches.values():
        first = batch[0]
        if len(batch) == 1:
            yield first.x, first.distribution
            continue
        rows = np.array([[p.refs[0] for p in (f.x, *f.distribution.parameters)] for f in batch])
        x, *parameters = (Expr(first.x.dag, column) for column in rows.T)
        yield x, Distribution(first.distribution.spec, parameters, dag=x.dag)
