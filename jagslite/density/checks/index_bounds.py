"""The probability that a random index leaves its array.

The stochastic parents of an index are redrawn from their distributions, one independent set at a
time, with every other latent node at a chain's position. A draw leaves if some value is undefined
as written, but defined once the indices are clipped to their arrays. An index in a branch that is
not selected therefore never leaves. Draws are weighted by the density of the other nodes, so an
index that a constraint keeps inside never leaves either.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jagslite.density.checks.node_densities import (
    Evaluator,
    NodeDensities,
    collect_parent_refs,
    split_independent,
    wrap_terms,
)
from jagslite.errors import ModelError
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.functions import clip, select_element
from jagslite.ir.refs import are_nodes
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.language import format_expression, tree

MAX_PROBABILITY = 0.005  # of leaving, above which it is not negligible
_MAX_DRAWS, _MIN_DRAWS = 2048, 64  # for each independent set, over all chains
_OPERAND_BUDGET = 3e7  # operands that the draws of all sets may read
_MAX_INDEPENDENT_SETS = 16
_MAX_GROUP_SIZE = 3  # of discrete parents that are redrawn together


@dataclass(frozen=True)
class RandomIndex:
    refs: Ints  # the elements whose bounds exceed 1:extent
    extent: int
    expression: tree.Expression


def find_unbounded_indices(graph: Graph) -> list[RandomIndex]:
    """Return the random indices whose bounds do not keep them inside their arrays."""
    indices = []
    for index, extent, expression in graph.random_indices:
        low, high = graph.dag.get_bounds(index.refs)
        if len(refs := index.refs[(low < 1) | (high > extent)]):
            indices.append(RandomIndex(refs, extent, expression))
    return indices


def _find_leaves(graph: Graph, joint: Joint) -> Ints:
    """Return the forward nodes' parameters, and the named values that no other node reads."""
    dag = graph.dag
    named = np.concatenate([array.refs.ravel() for array in graph.arrays.values()])
    named = np.unique(named[are_nodes(named)])
    reader = dag.propagate_max_label(named, named + 1, upward=True)[named] - 1
    is_read = dag.mark_ancestors(collect_parent_refs(graph.factors))[named] | (reader > named)
    return np.concatenate([named[~is_read], collect_parent_refs(joint.forward)])


def _clip_selections(dag: ExpressionGraph, refs: Ints, selections: Ints) -> Ints:
    """Return `refs` with the index of each of `selections` clipped to its array."""
    options, index = (Expr(dag, dag.get_operands(selections, k)) for k in range(2))
    clipped = select_element(options, clip(index, 1.0, dag.width[options.refs].astype(float)))
    return dag.substitute(refs, selections, clipped.refs)


class IndexSimulation:
    """Estimates the probability of leaving. Adds nodes and random streams to `graph`."""

    def __init__(self, graph: Graph, joint: Joint, positions: Floats) -> None:
        dag = self._dag = graph.dag
        self._joint, self._positions = joint, positions
        self._indices = find_unbounded_indices(graph)
        index_refs = np.concatenate([index.refs for index in self._indices])
        selections = np.flatnonzero(dag.code[: len(dag)] == select_element.code)
        selections = selections[
            gather_mask(dag.mark_descendants(index_refs), dag.get_operands(selections, 1))
        ]
        leaves = _find_leaves(graph, joint)
        log_densities = NodeDensities.from_joint(joint, positions[0]).build_log_densities()
        written = np.concatenate([log_densities, leaves])
        self._is_density = np.arange(len(written)) < len(log_densities)
        self._is_indexed = gather_mask(dag.mark_descendants(selections), written)
        refs = np.concatenate([written, _clip_selections(dag, written, selections), index_refs])
        if draws := joint.build_forward_draws():
            refs = dag.substitute(refs, *map(np.concatenate, zip(*draws, strict=True)))
        self._written, self._clipped, self._index_refs = np.split(
            refs, [len(written), 2 * len(written)]
        )

    def check(self) -> None:
        """Raise `ModelError` if an index leaves its array with more than `MAX_PROBABILITY`."""
        dag = self._dag
        redraws = list(self._build_redraws())
        nodes = np.flatnonzero(dag.mark_ancestors(self._written))
        cost = 2 * (len(redraws) + 1) * (dag.estimate_costs(nodes).sum() + 10 * len(self._written))
        draw_count = int(np.clip(_OPERAND_BUDGET / cost, _MIN_DRAWS, _MAX_DRAWS))
        is_leaf = self._is_indexed & ~self._is_density
        if is_leaf.any():
            groups = np.where(is_leaf, np.cumsum(is_leaf) - 1, -1)
            self._simulate(NO_NODES, NO_NODES, groups, np.zeros(len(groups), bool), draw_count)
        for variables, draws, labels, prior_rows in redraws:
            groups = dag.find_unique_dependencies(variables, self._written, labels=labels)
            is_weight = self._is_density.copy()
            is_weight[prior_rows] = False
            if dag.is_integer[variables].all():
                # What an element outside the array would contribute is unknown. Continuous parents
                # keep it, as their posterior must reach the edge for the index to leave.
                is_weight &= ~self._is_indexed
            self._simulate(variables, draws, groups, is_weight, draw_count)

    def _build_redraws(self) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """Yield variables, their draws, a group for each, and the rows of their own densities."""
        dag, first_row, discrete_parts = self._dag, 0, []
        is_parent, rows = dag.mark_ancestors(self._index_refs), self._written[self._is_density]
        for factor in self._joint.latent:
            refs = factor.x.refs.reshape(len(factor), -1)
            prior_rows, first_row = first_row + np.arange(len(factor)), first_row + len(factor)
            nodes = np.flatnonzero(
                gather_mask(is_parent, refs).any(axis=1) & are_nodes(refs).all(axis=1)
            )
            if not len(nodes) or not factor.distribution.spec.can_draw:
                continue
            draws = factor.distribution.draw(len(factor)).refs.reshape(refs.shape)
            if factor.distribution.spec.discrete and refs.shape[1] == 1:
                discrete_parts.append([refs[nodes, 0], draws[nodes, 0], prior_rows[nodes]])
            for members in split_independent(dag, rows, refs[nodes, 0], _MAX_INDEPENDENT_SETS):
                selected = np.flatnonzero(np.isin(refs[:, 0], members))
                labels = np.repeat(np.arange(len(selected)), refs.shape[1])
                yield refs[selected].ravel(), draws[selected].ravel(), labels, prior_rows[selected]
        if discrete_parts:
            # An index such as a + b leaves only if both change, so small groups move together too.
            variables, draws, prior_rows = np.concatenate(discrete_parts, axis=1)
            terms, labels = wrap_terms(dag, rows), np.arange(1, len(variables) + 1)
            for _ in range(2 * _MAX_GROUP_SIZE):
                labels = np.maximum(labels, terms.find_max_neighbor_priority(variables, labels))
            sizes = np.bincount(labels)[labels]
            # A label that has not spread over its connected component marks only a part of it.
            partial = terms.find_max_neighbor_priority(variables, labels) > labels
            sizes[np.isin(labels, labels[partial])] = 0
            if (is_small := (sizes > 1) & (sizes <= _MAX_GROUP_SIZE)).any():
                variables, draws = variables[is_small], draws[is_small]
                draws = dag.substitute(variables, variables, draws)
                yield variables, draws, labels[is_small] - 1, prior_rows[is_small]

    def _simulate(
        self, variables: Ints, draws: Ints, groups: Ints, is_weight: Mask, draw_count: int
    ) -> None:
        """Estimate the probability for each group of rows, by importance sampling."""
        rows = np.flatnonzero((groups >= 0) & (is_weight | self._is_indexed))
        if not len(rows):
            return
        rows = rows[np.argsort(groups[rows], kind="stable")]
        starts = np.flatnonzero(np.diff(groups[rows], prepend=-1))
        refs = np.concatenate([self._written[rows], self._clipped[rows], self._index_refs])
        evaluator = Evaluator(self._dag, refs, self._positions[0])
        sampler = Evaluator(self._dag, draws, self._positions[0])
        count = draw_count // len(self._positions) + 1
        probabilities, example, example_weight = np.zeros(len(starts)), None, 0.0
        for chain, position in enumerate(self._positions):
            outputs = np.empty((count, len(refs)))
            evaluator.context.state[: len(position)] = position
            sampler.context.state[: len(position)] = position
            for draw in range(count):  # the first is the chain's own value
                evaluator.context.iteration = sampler.context.iteration = chain * count + draw
                if draw:
                    evaluator.assign(variables, sampler.evaluate())
                outputs[draw] = evaluator.evaluate()
            written, clipped, indices = np.split(outputs, [len(rows), 2 * len(rows)], axis=1)
            is_lost = np.isfinite(clipped) & ~np.isfinite(written)
            log_weights = np.add.reduceat(np.where(is_weight[rows], clipped, 0.0), starts, axis=1)
            log_weights[~np.isfinite(log_weights)] = -np.inf
            weights = np.exp(log_weights - log_weights.max(axis=0))
            lost = np.logical_or.reduceat(is_lost, starts, axis=1) * weights / weights.sum(axis=0)
            lost = np.nan_to_num(lost)
            probabilities += lost.sum(axis=0) / len(self._positions)
            group = int(lost.sum(axis=0).argmax())
            if lost[:, group].sum() > example_weight:
                draw, example_weight = int(lost[:, group].argmax()), lost[:, group].sum()
                is_member = groups[rows] == groups[rows[starts[group]]]
                example = self._written[rows[is_lost[draw] & is_member]], indices[draw]
        # Among many groups, a few draws leave by chance even if their probability is negligible.
        is_significant = probabilities.max() > max(MAX_PROBABILITY, 4 / draw_count)
        if example and (is_significant or probabilities.mean() > MAX_PROBABILITY):
            raise self._build_error(*example, float(probabilities.max()))

    def _build_error(self, lost_refs: Ints, values: Floats, probability: float) -> ModelError:
        sizes = [len(index.refs) for index in self._indices]
        extents = np.repeat([index.extent for index in self._indices], sizes)
        is_read = gather_mask(self._dag.mark_ancestors(lost_refs), self._index_refs)
        element = int(np.argmax(((values < 1) | (values > extents)) * (1 + is_read)))
        index = self._indices[int(np.searchsorted(np.cumsum(sizes), element, side="right"))]
        cause = (
            f"the random index `{format_expression(index.expression)}` "
            f"leaves its range 1:{index.extent} with "
            f"probability about {probability:.2g}; it can be {values[element]:g}"
        )
        fix = (
            "Keep the index inside the array: truncate the distribution that it comes from with "
            "`T(,)`, or make the array longer."
        )
        if values[element] == 0:
            fix += " Indices start at 1, so a count that can be 0 needs `+ 1`."
        return ModelError(cause, index.expression.position, fix)
