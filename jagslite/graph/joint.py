"""The partition of the stochastic nodes by their role in the posterior."""

from dataclasses import replace

import numpy as np

from jagslite.errors import ModelError
from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr, concatenate, stack
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import floor, require_nonnegative
from jagslite.ir.refs import ZERO, encode_constants
from jagslite.ir.small_arrays import has_all, has_any
from jagslite.jit.pointers import Ints, Mask
from jagslite.library import count_intervals


class Joint:
    """The stochastic nodes, partitioned into four lists.

    `observed` have data. `latent` have an observed descendant and need a sampler. `censored` are
    known only to lie in an interval and have no other child, so they enter as that interval's
    probability. `forward` are predictions.
    """

    def __init__(self, graph: Graph) -> None:
        graph.expand_rows()
        self._partition_factors(graph.dag, graph.factors)

    @classmethod
    def from_factors(cls, dag: ExpressionGraph, factors: list[Factor]) -> "Joint":
        """Return the partition of `factors`, which need not be those of a graph."""
        joint = cls.__new__(cls)
        joint._partition_factors(dag, factors)
        return joint

    def _partition_factors(self, dag: ExpressionGraph, factors: list[Factor]) -> None:
        self.dag = dag
        self.observed: list[Factor] = []
        self.latent: list[Factor] = []
        self.censored: list[Factor] = []
        self.forward: list[Factor] = []
        factors, self.cut_point_constraints = _convert_intervals_to_censoring(factors)
        evidence = [has_data(f) | (f.censoring_bounds is not None) for f in factors]
        informed = self._mark_evidence_ancestors(factors, evidence)
        for factor, is_evidence in zip(factors, evidence, strict=True):
            unknown = _reduce_any(factor.x.is_symbolic)
            if not has_any(unknown):
                self.observed.append(factor)
                continue
            is_informed = _reduce_any(gather_mask(informed, factor.x.refs))
            if has_all(unknown & is_informed):
                self.latent.append(factor)
                continue
            censored = np.zeros(len(factor), bool)
            if factor.censoring_bounds and factor.distribution.spec.tail:
                censored = unknown & ~gather_mask(informed, factor.x.refs)
            latent = unknown & ~censored & (is_evidence | is_informed)
            kinds = ~unknown, latent, censored, unknown & ~latent & ~censored
            for kind, mask in zip(
                (self.observed, self.latent, self.censored, self.forward), kinds, strict=True
            ):
                if has_any(mask):
                    kind.append(factor.take(np.flatnonzero(mask)))
        for factor in self.forward:
            if not factor.distribution.spec.can_draw:
                cause = (
                    f"`{factor.format_label(0)}` has no proper distribution: its prior cannot be "
                    "drawn from, and no data depend on it"
                )
                raise ModelError(cause, factor.relation.position)

    def _mark_evidence_ancestors(self, factors: list[Factor], evidence: list[Mask]) -> Mask:
        """Return a mask of the nodes that any observed or censored node depends on."""
        links, roots = np.full(len(self.dag), ZERO), [NO_NODES]
        for factor, is_evidence in zip(factors, evidence, strict=True):
            is_symbolic = factor.x.is_symbolic
            inputs = [p for p in factor.get_parents() if not p.is_constant]
            if not has_any(is_symbolic):
                roots += [p.refs.ravel() for p in inputs]
            elif inputs or is_symbolic.ndim > 1:
                parts = [*inputs, factor.x] if is_symbolic.ndim > 1 else inputs
                parts = [p.pack_vector(len(p.shape) - 1) if len(p.shape) > 1 else p for p in parts]
                link = (
                    (stack(parts).pack_vector() if len(parts) > 1 else parts[0])
                    .broadcast_to((len(factor),))
                    .refs
                )
                links[factor.x.refs[is_symbolic]] = link[np.nonzero(is_symbolic)[0]]
                roots.append(link[is_evidence])
        roots += [condition.refs for condition in self.cut_point_constraints]
        return self.dag.mark_linked_ancestors(np.concatenate(roots), links)

    def build_forward_draws(self) -> list[tuple[Ints, Ints]]:
        """Return the forward and censored variables, with their draws given their parents."""
        distributions = [(f, f.distribution) for f in self.forward]
        distributions += [
            (f, f.distribution.truncate(*f.censoring_bounds))
            for f in self.censored
            if f.censoring_bounds
        ]
        draws = []
        for factor, distribution in distributions:
            is_symbolic = factor.x.is_symbolic
            draws.append(
                (
                    factor.x.refs[is_symbolic],
                    distribution.draw(len(factor)).refs.reshape(is_symbolic.shape)[is_symbolic],
                )
            )
        return draws

    def build_pointwise_log_likelihood(self) -> list[tuple[Factor, Expr]]:
        """Return the log likelihood of each observed or censored node, but not of imputed ones."""
        log_likelihoods = []
        for factor in self.observed + self.latent + self.censored:
            if factor.is_mutually_bounded:
                continue
            if (
                factor.censoring_bounds
                and factor.distribution.spec.tail
                and factor.x.is_symbolic.any()
            ):
                log_likelihoods.append((factor, build_censored_log_mass(factor)))
            elif (
                not factor.distribution.spec.observable and (is_observed := has_data(factor)).any()
            ):
                part = factor.take(np.flatnonzero(is_observed))
                log_likelihoods.append(
                    (part, part.distribution.log_density(part.x).broadcast_to((len(part),)))
                )
        return log_likelihoods


def has_data(factor: Factor) -> Mask:
    is_symbolic = factor.x.is_symbolic
    if factor.distribution.spec.geometry != "free":  # whose constant elements may be structural
        return ~_reduce_any(is_symbolic) & (factor.array.data is not None)
    return _reduce_any(~is_symbolic)


def _reduce_any(mask: Mask) -> Mask:
    return mask if mask.ndim == 1 else np.asarray(mask.reshape(len(mask), -1).any(axis=1))


def build_censored_log_mass(factor: Factor) -> Expr:
    assert factor.censoring_bounds
    distribution, bounds = factor.distribution, factor.censoring_bounds
    if limits := count_intervals.get_short_limits(distribution, *bounds):
        return count_intervals.build_log_mass(distribution, *limits).broadcast_to((len(factor),))
    return distribution.log_mass(*bounds).broadcast_to((len(factor),))


def build_censoring_constraints(factor: Factor) -> list[tuple[str, Expr]]:
    lower, upper = factor.censoring_bounds or (None, None)
    slacks = [lower and factor.x - lower, upper and upper - factor.x]
    return [
        ("the value must lie within its censoring limits", require_nonnegative(m))
        for m in slacks
        if m
    ]


def _convert_intervals_to_censoring(factors: list[Factor]) -> tuple[list[Factor], list[Expr]]:
    """Convert `y ~ dinterval(t, c)`, with y observed and t a variable, to censoring of t.

    Return the new factors, and the constraints on the cut points, which still hold.
    """
    intervals = [f for f in factors if f.distribution.spec.name == "dinterval"]
    if not intervals:
        return factors, []
    dag = intervals[0].x.dag
    others = [f for f in factors if f not in intervals]
    is_censorable = np.zeros(len(dag) + 1, bool)
    for factor in others:
        if factor.distribution.spec.tail and factor.censoring_bounds is None:
            is_censorable[factor.x.refs[factor.x.is_symbolic]] = True
    is_censored, bounds = np.zeros_like(is_censorable), np.zeros((2, len(dag)), np.int64)
    result, conditions = [], []
    for factor in intervals:
        t, cuts = factor.distribution.parameters
        t, cuts, y = (
            t.broadcast_to((len(factor),)),
            cuts.reshape(cuts.shape[0], -1),
            factor.x.values,
        )
        is_converted = gather_mask(is_censorable, t.refs) & np.isin(y, np.arange(cuts.shape[1] + 1))
        is_converted &= np.isin(np.arange(len(factor)), np.unique(t.refs, return_index=True)[1])
        rows, nodes = np.flatnonzero(is_converted), t.refs[is_converted]
        cut_points = concatenate(
            [t.wrap_operand(np.array([-np.inf])), cuts, t.wrap_operand(np.array([np.inf]))]
        )
        cut_points = cut_points.broadcast_to((len(factor), cut_points.shape[1]))
        bounds[:, nodes] = cut_points.refs[rows, y[rows].astype(int) + np.arange(2)[:, None]]
        is_censorable[nodes], is_censored[nodes] = False, True
        conditions += [
            condition for _, condition in factor.distribution.build_parameter_constraints()
        ]
        if not is_converted.all():
            result.append(factor.take(np.flatnonzero(~is_converted)))
    for factor in others:
        is_converted = _reduce_any(gather_mask(is_censored, factor.x.refs))
        if not is_converted.all():
            result.append(factor.take(np.flatnonzero(~is_converted)))
        if is_converted.any():
            part = factor.take(np.flatnonzero(is_converted))
            lower, upper = (Expr(dag, end) for end in bounds[:, part.x.refs])
            lower = floor(lower) + 1.0 if factor.distribution.spec.discrete else lower
            unbounded = (
                (lower.refs == encode_constants(-np.inf)).all(),
                (upper.refs == encode_constants(np.inf)).all(),
            )
            result.append(
                replace(
                    part,
                    censoring_bounds=(
                        None if unbounded[0] else lower,
                        None if unbounded[1] else upper,
                    ),
                )
            )
    return result, conditions
