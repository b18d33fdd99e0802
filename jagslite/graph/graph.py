"""The directed graph of a model's named nodes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal

import numpy as np

from jagslite.errors import Error, ModelError, UsageError, format_suggestion
from jagslite.graph.arrays import (
    NO_RELATION,
    SINGLE_ITERATION,
    Array,
    InputArray,
    IterationSpace,
    Relation,
    find_references,
)
from jagslite.graph.cycles import ElementGraph
from jagslite.graph.expressions import group_by_shape
from jagslite.graph.fractional_counts import convert_fractional_counts
from jagslite.graph.indexing import Subset
from jagslite.graph.unroll import Unroller
from jagslite.ir.refs import are_nodes
from jagslite.jit.pointers import Floats, Ints
from jagslite.language import format_expression, parse_reference, tree

if TYPE_CHECKING:
    from jagslite.graph.regressions import Regression

Kind = Literal["stochastic", "observed", "deterministic", "data"]


@dataclass(frozen=True)
class Node:
    """A node of the model as written.

    Attributes
    ----------
    name : str
        Its label, such as `b[2,1]`, or `w[1:3]` for a multivariate node.
    kind : {"stochastic", "observed", "deterministic", "data"}
        "data" is a value from the data that no relation defines.
    line : int or None
        The line of the relation that defines it.
    parents, children : tuple of str
        The labels of the nodes that it reads, and of those that read it.
    """

    name: str
    kind: Kind
    line: int | None
    parents: tuple[str, ...]
    children: tuple[str, ...]


class Graph:
    """The directed graph of a model's named nodes, as `Model.graph` returns it.

    `graph["mu[3]"]` returns a `Node`, and `graph.counts()` the number of nodes of each kind.
    """

    def __init__(
        self,
        statements: Sequence[tree.Statement],
        declarations: Sequence[tree.Reference],
        data: Mapping[str, Floats],
        unreadable: Mapping[str, Error],
        inputs: Mapping[str, InputArray] | None = None,
    ) -> None:
        self._unroller = unroller = Unroller(
            statements, declarations, data, unreadable, inputs or {}
        )
        self.statements, self.data = statements, data
        self.dag, self.arrays = unroller.dag, unroller.arrays
        self.factors, self.relations = unroller.factors, unroller.relations
        self.extensions = unroller.extensions
        self.prefix_lengths = dict(unroller.evaluator.prefix_lengths)
        self.entirely_read_names = set(unroller.evaluator.entirely_read_names)
        self.index_names = set(unroller.evaluator.index_names)
        self.unused_names: list[str] = []  # names in the data that nothing reads
        try:
            unroller.resolve_placeholders()
        finally:
            if unroller.recursive_names and self._has_cycle(unroller.recursive_names):
                elements = ElementGraph(self.arrays, self.relations, self._find_reads)
                self.extensions += elements.resolve_cycles(self.factors)
        if "_block" in self.arrays:  # generated with `ode.solution`, `integral` and their like
            from jagslite.graph.functionals import resolve_functionals

            unroller.expand_rows()
            resolve_functionals(unroller)
        valid_factors = [regression.factor for regression in self.regressions]
        self.extensions += convert_fractional_counts(self.factors, valid_factors)
        self.random_indices = unroller.random_indices  # (index, extent, source expression)
        for index, _, expression in self.random_indices:
            if not self.dag.are_integer(index.refs).all():
                cause = (
                    f"`{format_expression(expression)}` is used as an "
                    "index, but is random and not an integer"
                )
                raise ModelError(cause, expression.position, "Use a discrete node, or `round()`.")

    @property
    def regressions(self) -> "list[Regression]":
        """The observed factors whose rows can be summarised, unless `expand_rows` was called."""
        return deferral.regressions if (deferral := self._unroller.deferral) else []

    def expand_rows(self) -> None:
        """Create the nodes of large regressions, which otherwise are created when they are read."""
        self._unroller.expand_rows()

    def _has_cycle(self, names: set[str]) -> bool:
        """Return whether the elements of the arrays `names` form a cycle among themselves."""
        arrays = {name: array for name, array in self.arrays.items() if name in names}
        return ElementGraph(arrays, self.relations, self._find_reads).has_cycle()

    def select_elements(self, name: str | tree.Reference) -> tuple[Array, Subset]:
        """Return the array and the subset that a `name` such as `b` or `b[2,]` selects."""
        reference = parse_reference(name) if isinstance(name, str) else name
        if reference.name not in self.arrays and reference.name not in self.data:
            raise UsageError(
                f"the model has no node `{reference.name}`",
                fix=format_suggestion(reference.name, self.arrays),
            )
        array = self._unroller.resolve_array(reference)
        subset = self._build_subset(reference, SINGLE_ITERATION)
        if subset.random_axes:
            raise UsageError(f"the indices in `{format_expression(reference)}` must be fixed")
        return array, subset

    def _build_subset(self, reference: tree.Reference, space: IterationSpace) -> Subset:
        indices = self._unroller.evaluator.evaluate_indices(reference, space)
        return Subset(self._unroller.resolve_array(reference).shape, reference, indices, space)

    def _find_reads(
        self,
        expressions: Sequence[tree.Expression],
        space: IterationSpace,
        names: set[str] | None = None,
    ) -> Iterator[tuple[Array, Ints, Ints]]:
        """Yield each array that `expressions` read, iterations of `space`, and their elements."""
        for expression in expressions:
            for reference in find_references(expression, values_only=True):
                if reference.name not in space.counters and (
                    names is None or reference.name in names
                ):
                    for iterations, subset in group_by_shape(
                        space, partial(self._build_subset, reference)
                    ):
                        flat = subset.get_flat_indices()
                        yield self.arrays[reference.name], iterations, flat.reshape(len(flat), -1)

    def find_relation(self, array: Array, element: int) -> Relation | None:
        relation_index = NO_RELATION if array.relation is None else array.relation[element]
        return None if relation_index == NO_RELATION else self.relations[relation_index]

    def _get_kind(self, array: Array, element: int) -> Kind:
        relation = self.find_relation(array, element)
        if any(factor.array is array and element in factor.elements for factor in self.factors):
            return (
                "stochastic"
                if are_nodes(array.refs.reshape(-1)[element : element + 1])[0]
                else "observed"
            )
        return "deterministic" if relation else "data"

    def __getitem__(self, name: str) -> Node:
        """Return one node, with its parents and children.

        Parameters
        ----------
        name : str
            A label such as `tau` or `mu[3]`. An element selects its multivariate node.

        Returns
        -------
        Node

        Raises
        ------
        UsageError
            If the model has no such node, or if `name` selects several nodes.
        """
        array, subset = self.select_elements(name)
        elements = subset.get_flat_indices().ravel()
        relation = self.find_relation(array, int(elements[0]))
        node_elements, parents = elements[:1], {}
        for space, targets in relation.targets if relation else ():
            for row in np.flatnonzero((targets == elements[0]).reshape(len(space), -1).any(axis=1)):
                assert relation
                node_elements = targets[row].ravel()
                for source, _, read_elements in self._find_reads(
                    relation.get_right_side(), space.take(np.array([row]))
                ):
                    parents.update(dict.fromkeys(map(source.format_label, read_elements.ravel())))
        if not np.isin(elements, node_elements).all():
            raise UsageError(
                f"`{name}` holds several nodes",
                fix=f"Ask for one, such as `{array.format_label(elements[0])}`.",
            )
        children = {}
        for child in self.relations:
            for space, targets in child.targets:
                for _, iterations, read_elements in self._find_reads(
                    child.get_right_side(), space, {array.name}
                ):
                    readers = iterations[
                        np.broadcast_to(
                            np.isin(read_elements, node_elements).any(axis=1), iterations.shape
                        )
                    ]
                    children.update(
                        dict.fromkeys(
                            map(self.arrays[child.name].format_span_label, targets[readers])
                        )
                    )
        line = relation.position.line if relation else None
        return Node(
            array.format_span_label(node_elements),
            self._get_kind(array, int(node_elements[0])),
            line,
            tuple(parents),
            tuple(children),
        )

    def counts(self) -> dict[Kind, int]:
        """Count the nodes that the model defines.

        Returns
        -------
        dict
            The numbers of "observed", "stochastic" (unobserved) and "deterministic" nodes.
        """
        unknown_count = sum(
            int(f.x.is_symbolic.reshape(len(f), -1).any(axis=1).sum()) for f in self.factors
        )
        stochastic_count = sum(len(factor) for factor in self.factors)
        defined_count = sum(
            len(space) for relation in self.relations for space, _ in relation.targets
        )
        return {
            "observed": stochastic_count - unknown_count,
            "stochastic": unknown_count,
            "deterministic": defined_count - stochastic_count,
        }
