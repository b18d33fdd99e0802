"""A model as a factor graph: the terms of its log density, and the latent nodes that they read."""

import enum
from collections.abc import Iterator

import numpy as np

from jagslite.graph.arrays import Factor
from jagslite.graph.graph import Graph
from jagslite.graph.joint import (
    Joint,
    build_censored_log_mass,
    build_censoring_constraints,
    has_data,
)
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.node_table import NodeTable
from jagslite.ir.refs import are_nodes, find_unique, is_node
from jagslite.jit.compilation import native_function
from jagslite.jit.pointers import Ints, Mask
from jagslite.library.elementwise import cut
from jagslite.runtime.evaluation.likelihood_tricks import find_trick_offset
from jagslite.runtime.evaluation.predictive.intrinsic_fields import split_field

NO_TERM = -1
_MAX_VECTOR_LENGTH = 16  # of a multivariate node that can be integrated out
_MAX_TERM_VARIABLES = 200  # a term that reads more is dense, and they are not integrated out


class NodeKind(enum.IntEnum):
    FIXED = 0  # is never integrated out
    DISCRETE = 1
    CONTINUOUS = 2
    SIMPLEX = 3
    FIELD = 4  # an element of a field, whose density is the terms from `first_field_term`


class ModelTerms:
    """log p(x, y) = Σ `refs`, of which the first `observation_count` are the observations.

    `observations` lists those by factor. Latent node n holds the variables for which
    `variable_nodes` is n, and has the prior term `prior_terms[n]`. That is `NO_TERM` for the
    missing elements of a multivariate observation. Term `edge_terms[e]` reads node `edge_nodes[e]`.
    The nodes of `fixed_variables` are never integrated out.
    """

    def __init__(self, graph: Graph, fixed_variables: Ints = NO_NODES) -> None:
        joint = Joint(graph)
        self.dag, self.latent = joint.dag, list[Factor]()
        pointwise = sorted(
            joint.build_pointwise_log_likelihood(), key=lambda p: p[0].relation.index
        )
        self.observations = [factor for factor, _ in pointwise]
        parts = [NO_NODES, *((term + find_trick_offset(graph, f)).refs for f, term in pointwise)]
        self.observation_count = sum(map(len, parts))
        likelihood, field_terms = Expr(self.dag, np.concatenate(parts)), [NO_NODES]
        variables, nodes, kinds, priors, scalars = ([NO_NODES] for _ in range(5))
        for original in joint.latent:
            factor, pair_terms = split_field(original, joint.latent, likelihood) or (
                original,
                NO_NODES,
            )
            self.latent.append(factor)
            field_terms.append(pair_terms)
            is_symbolic = factor.x.is_symbolic.reshape(len(factor), -1)
            variables.append(factor.x.refs.reshape(len(factor), -1)[is_symbolic])
            nodes.append(sum(map(len, kinds)) + np.nonzero(is_symbolic)[0])
            kind = _classify_factor(factor) if factor is original else NodeKind.FIELD
            kinds.append(np.full(len(factor), kind))
            scalars.append(np.full(len(factor), factor.array.refs.size == is_symbolic.shape[1]))
            has_prior = ~has_data(factor)
            first_term = sum(map(len, parts))
            priors.append(np.where(has_prior, first_term + np.cumsum(has_prior) - 1, NO_TERM))
            parts.append(_build_prior(factor).refs[has_prior])
        conditions = np.concatenate([NO_NODES, *_build_conditions(joint)])
        self.refs = np.concatenate([*parts, conditions[are_nodes(conditions)], *field_terms])
        self.first_field_term = len(self.refs) - sum(map(len, field_terms))
        self.variables, self.variable_nodes = np.concatenate(variables), np.concatenate(nodes)
        self.kinds, self.prior_terms = np.concatenate(kinds), np.concatenate(priors)
        self.is_whole_array: Mask = np.concatenate(scalars) != 0
        self.node_starts = self.variable_nodes.searchsorted(np.arange(len(self.kinds) + 1))
        self.dimensions = np.diff(self.node_starts) - (self.kinds == NodeKind.SIMPLEX)
        self.dimensions[self.kinds == NodeKind.DISCRETE] = 0
        cuts = np.flatnonzero(self.dag.code[: len(self.dag)] == cut.code)
        self._fix_ancestors(np.concatenate([conditions, cuts, fixed_variables]))
        self._find_edges()

    def get_variables(self, nodes: Ints) -> Ints:
        """Return the variables of `nodes`, in their order."""
        starts, counts = self.node_starts[nodes], np.diff(self.node_starts)[nodes]
        offsets = np.repeat(starts - np.cumsum(counts) + counts, counts)
        return np.asarray(self.variables[offsets + np.arange(len(offsets))])

    def estimate_cost(self) -> int:
        """Return the approximate number of operations in one evaluation of all the terms."""
        return int(
            self.dag.estimate_costs(np.flatnonzero(self.dag.mark_ancestors(self.refs))).sum()
        )

    def _fix_ancestors(self, refs: Ints) -> None:
        is_fixed = self.dag.mark_ancestors(refs)[self.variables]
        self.kinds[self.variable_nodes[is_fixed]] = NodeKind.FIXED

    def _find_edges(self) -> None:
        dag, term_count = self.dag, len(self.refs)
        is_candidate = self.kinds[self.variable_nodes] != NodeKind.FIXED
        labels = np.full(len(dag), -1)
        labels[self.variables[is_candidate]] = self.variable_nodes[is_candidate]
        is_relevant = dag.mark_descendants(self.variables[is_candidate])
        counts = np.empty(term_count, np.int64)
        nodes = np.empty(term_count * min(_MAX_TERM_VARIABLES + 1, len(self.variables)), np.int64)
        scratch = np.full(len(dag), -1), np.empty(len(dag), np.int64)
        _collect_labels(
            dag.table, self.refs, term_count, labels, is_relevant, *scratch, counts, nodes
        )
        is_dense = counts > _MAX_TERM_VARIABLES
        self._fix_ancestors(self.refs[is_dense])
        terms = np.repeat(np.arange(term_count), np.where(is_dense, 0, counts))
        # A constant prior, such as dbern(0.5), does not read its node, but belongs to it.
        with_prior = np.flatnonzero(self.prior_terms != NO_TERM)
        node_count = max(len(self.kinds), 1)
        keys = terms * node_count + nodes[: len(terms)]
        keys = np.concatenate([keys, self.prior_terms[with_prior] * node_count + with_prior])
        self.edge_terms, self.edge_nodes = np.divmod(find_unique(keys), node_count)


def _classify_factor(factor: Factor) -> NodeKind:
    distribution, spec = factor.distribution, factor.distribution.spec
    if factor.censoring_bounds or spec.is_improper or spec.observable:
        return NodeKind.FIXED
    if factor.x.refs.size == len(factor):
        if spec.discrete:
            return NodeKind.DISCRETE
        return NodeKind.FIXED if spec.is_atomic or spec.rank else NodeKind.CONTINUOUS
    if factor.x.refs[0].size > _MAX_VECTOR_LENGTH or spec.discrete or not spec.draw:
        return NodeKind.FIXED
    if spec.geometry == "simplex":
        return NodeKind.SIMPLEX if factor.x.is_symbolic.all() else NodeKind.FIXED
    is_bounded = any(np.any(~np.isinf(x.values)) for x in distribution.build_support_bounds())
    is_constrained = spec.geometry != "free" or is_bounded or spec.latent_conditions
    return NodeKind.FIXED if is_constrained else NodeKind.CONTINUOUS


def _build_prior(factor: Factor) -> Expr:
    """Return the log prior. That of a censored node is given its interval, which is observed."""
    term = factor.distribution.log_density(factor.x)
    for _, constraint in build_censoring_constraints(factor):
        term = term + constraint
    if factor.censoring_bounds and factor.distribution.spec.tail and not factor.is_mutually_bounded:
        term = term - build_censored_log_mass(factor)
    return term.broadcast_to((len(factor),))


def _build_conditions(joint: Joint) -> Iterator[Ints]:
    """Yield the terms that are neither a prior nor an observation, such as an observed `dsum`."""
    yield from (term.refs.ravel() for term in joint.cut_point_constraints)
    for factor in joint.observed:
        if factor.distribution.spec.observable or not has_data(factor).all():
            yield factor.distribution.log_density(factor.x).refs.ravel()
        yield from (term.refs.ravel() for _, term in build_censoring_constraints(factor))


@native_function
def _collect_labels(
    table: NodeTable,
    roots: Ints,
    root_count: int,
    labels: Ints,
    is_relevant: Mask,
    last_root: Ints,
    stack: Ints,
    counts: Ints,
    output: Ints,
) -> int:
    """Append the non-negative `labels` of each root's ancestors to `output`, and set `counts`.

    A root with more than `_MAX_TERM_VARIABLES` of them adds nothing to `output`.
    """
    size = 0
    for i in range(root_count):
        count, stack_size = 0, 0
        if is_node(roots[i]):
            stack[0], stack_size = roots[i], 1
        while stack_size and count <= _MAX_TERM_VARIABLES:
            stack_size -= 1
            node = stack[stack_size]
            if labels[node] >= 0:
                output[size + count] = labels[node]
                count += 1
            for k in range(table.start[node], table.start[node + 1]):
                operand = table.operands[k]
                if is_node(operand) and is_relevant[operand] and last_root[operand] != i:
                    last_root[operand], stack[stack_size] = i, operand
                    stack_size += 1
        counts[i] = count
        size += count if count <= _MAX_TERM_VARIABLES else 0
    return size
