"""Cycles among the elements of a model, of which OpenBUGS accepts two kinds.

A cycle through an observed node is only apparent, since that node is a constant. Priors that bound
each other, as in `a ~ dunif(b, 1)` and `b ~ dunif(0, a)`, define a joint density: the product of
their densities without those bounds, where all the bounds hold.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jagslite.errors import ModelError
from jagslite.graph.arrays import Array, Extension, Factor, IterationSpace, Relation
from jagslite.graph.mutual_bounds import convert_to_joint_prior, split_right_side
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import NO_NODES, CycleError, ExpressionGraph, stack_columns
from jagslite.ir.refs import NOT_A_NUMBER, are_nodes
from jagslite.ir.small_arrays import fill_array, has_any
from jagslite.jit.pointers import Ints, Mask
from jagslite.language import format_expression, tree

# Yields each array that the expressions read, iterations of the space, and their elements.
ReadFinder = Callable[
    [Sequence[tree.Expression], IterationSpace, set[str]], Iterator[tuple[Array, Ints, Ints]]
]


class ElementGraph:
    """The dependencies of the defined elements, as a scratch graph with a variable for each.

    Each row pairs an element in `_targets` with nodes that pack the elements that it reads:
    `_bounds` for those in the bounds of its support, and `_parameters` for the others. Elements
    outside `arrays` are left out.
    """

    def __init__(
        self, arrays: dict[str, Array], relations: list[Relation], find_reads: ReadFinder
    ) -> None:
        self._dag, self._relations, self._find_reads = ExpressionGraph(), relations, find_reads
        self._arrays = [array for array in arrays.values() if array.relation is not None]
        self._nodes = {a.name: self._dag.add_variables(a.refs.size) for a in self._arrays}
        columns: list[list[Ints]] = [[NO_NODES] * 5]
        for relation in relations:
            for space, elements in relation.targets if relation.name in arrays else ():
                flat = elements.ravel()
                reads = [self._pack_reads(part, space) for part in split_right_side(relation)]
                columns.append(
                    [
                        self._nodes[relation.name][flat],
                        *(packed.repeat(elements[0].size) for packed in reads),
                        fill_array(len(flat), relation.index),
                        arrays[relation.name].refs.reshape(-1)[flat],
                    ]
                )
        self._targets, self._parameters, self._bounds, self._relation_indices, refs = map(
            np.concatenate, zip(*columns, strict=True)
        )
        is_random = np.array([r.distribution_spec is not None for r in relations], bool)
        self._is_random: Mask = is_random[self._relation_indices]
        self._is_observed: Mask = self._is_random & ~are_nodes(refs)
        self._parents = self._parameters.copy()
        if len(rows := np.flatnonzero(are_nodes(self._bounds))):
            self._parents[rows] = self._pack_pairs(self._parameters[rows], self._bounds[rows])

    def has_cycle(self) -> bool:
        return self._find_cycle(self._parents) is not None

    def resolve_cycles(self, factors: list[Factor]) -> list[Extension]:
        """Return the kinds of cycle that OpenBUGS accepts, and raise on any other.

        Mutually bounded priors are replaced in `factors`.
        """
        cycle = self._find_cycle(self._parents)
        if cycle is None:
            return []
        extensions = []
        if self._is_observed[cycle].any():
            position = self._get_relation(cycle[self._is_observed[cycle]][0]).position
            description = f"a cycle through an observed node on line {position.line}"
            is_evidence = not any(map(_reads_own_target, self._relations))
            extensions.append(Extension(description, self._build_error(cycle), is_evidence))
        parents = np.where(self._is_observed, NOT_A_NUMBER, self._parents)
        if (cycle := self._find_cycle(parents)) is not None:
            extensions.append(self._resolve_mutual_bounds(parents, cycle, factors))
        return extensions

    def _resolve_mutual_bounds(
        self, parents: Ints, cycle: Ints, factors: list[Factor]
    ) -> Extension:
        labels = self._label_components(parents)
        components, sizes = labels[self._targets], np.bincount(labels)
        is_member = self._is_random & ~self._is_observed & (sizes[components] > 1)
        reads_member = are_nodes(self._parameters)
        reads_member[reads_member] = (
            labels[self._parameters[reads_member]] == components[reads_member]
        )
        is_alone = np.bincount(components[is_member], minlength=len(sizes))[components] < 2
        is_bounded = is_member & ~reads_member & ~is_alone
        if not np.array_equal(is_bounded, is_member):
            is_invalid = np.isin(components, components[is_member & ~is_bounded])
            is_bounded &= ~is_invalid
        remaining = self._find_cycle(np.where(is_bounded, self._parameters, parents))
        if remaining is not None:
            raise self._build_error(remaining)
        is_bounded_element = self._dag.build_mask(self._targets[is_bounded])
        convert_to_joint_prior(
            factors, {name: is_bounded_element[nodes] for name, nodes in self._nodes.items()}
        )
        position = self._get_relation(cycle[self._is_random[cycle]][0]).position
        description = f"priors that bound each other on line {position.line}"
        return Extension(description, self._build_error(cycle))

    def _pack_pairs(self, first: Ints, second: Ints) -> Ints:
        return Expr(self._dag, stack_columns([first, second])).pack_vector().refs

    def _pack_reads(self, expressions: Sequence[tree.Expression], space: IterationSpace) -> Ints:
        packed: Ints = fill_array(len(space), NOT_A_NUMBER)
        for array, iterations, flat in self._find_reads(expressions, space, set(self._nodes)):
            rows, earlier = self._nodes[array.name][flat], packed[iterations]
            rows = Expr(self._dag, rows).pack_vector().refs if rows.shape[1] > 1 else rows[:, 0]
            has_earlier = has_any(are_nodes(earlier))
            packed[iterations] = self._pack_pairs(earlier, rows) if has_earlier else rows
        return packed

    def _find_cycle(self, parents: Ints) -> Ints | None:
        """Return the rows on a cycle, in order, if each target depends on its node in `parents`."""
        try:
            self._dag.substitute(self._targets, self._targets, parents)
        except CycleError as cycle:
            rows = np.zeros(len(self._dag.variables), np.int64)
            rows[self._targets] = np.arange(len(self._targets))
            return rows[cycle.nodes[cycle.nodes < len(rows)]]
        return None

    def _label_components(self, parents: Ints) -> Ints:
        """Return the strongly connected component of each node of the scratch graph."""
        from scipy.sparse import coo_array, csgraph

        dag, count = self._dag, len(self._dag)
        users = np.repeat(np.arange(count), np.diff(dag.start[: count + 1]))
        tails = np.concatenate([users, self._targets])
        heads = np.concatenate([dag.operands[: len(users)], parents])
        edges = tails[are_nodes(heads)], heads[are_nodes(heads)]
        adjacency = coo_array((np.ones(len(edges[0])), edges), shape=(count, count))
        return np.asarray(csgraph.connected_components(adjacency, connection="strong")[1])

    def _get_relation(self, row: int) -> Relation:
        return self._relations[int(self._relation_indices[row])]

    def _format_label(self, row: int) -> str:
        array = next(a for a in self._arrays if a.name == self._get_relation(row).name)
        return f"`{array.format_label(self._targets[row] - self._nodes[array.name][0])}`"

    def _build_error(self, cycle: Ints) -> ModelError:
        labels = [self._format_label(row) for row in cycle[:7]]
        path = ", which depends on ".join([*labels[1:6], *["…"][: len(labels) > 6], labels[0]])
        cause = (
            f"the model has a cycle: {labels[0]} depends on {path if len(labels) > 1 else 'itself'}"
        )
        fix = "Relations are not run in order: none can change a value that it reads."
        if self._is_observed[cycle].any():
            fix = (
                "An observed node cannot set its own distribution. To use a summary of "
                "the data, compute it in a `data` block."
            )
        elif self._is_random[cycle].sum() > 1:
            fix += (
                " jagslite does not take priors given as cyclic full conditionals: write each node "
                "given the earlier ones, or use `car.normal` or `dmnorm`."
            )
        return ModelError(cause, self._get_relation(cycle[0]).position, fix)


def _reads_own_target(relation: Relation) -> bool:
    """Return whether `relation` is like `y[i] ~ dnorm(y[i], tau)`, which is a typing error."""
    target = format_expression(relation.statement.target)
    return any(format_expression(part) == target for part in relation.get_right_side())
