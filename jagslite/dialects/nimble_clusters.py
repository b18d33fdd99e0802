"""Translates `z[1:n] ~ dCRP(conc, n)`, whose labels depend on the arrays that z indexes."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from jagslite.dialects.nimble_calls import expand_template
from jagslite.graph.arrays import find_references
from jagslite.language import format_expression
from jagslite.language.traversal import iterate_nodes, iterate_statements
from jagslite.language.tree import (
    Call,
    Expression,
    ModelTree,
    Number,
    Reference,
    Relation,
    Statement,
    Stochastic,
)

Axis = tuple[str, int]  # the name of an array, and the position of one of its indices


def translate_cluster_prior(
    relation: Stochastic, tree: ModelTree, data_names: Collection[str]
) -> Stochastic:
    """Return `relation` with a distribution of `library.nimble_partitions` for its `dCRP`.

    There are as many labels as the shortest array that they index has elements. They are assigned
    at random if the model is symmetric in them, and otherwise in order of appearance.
    """
    call, name = relation.distribution, relation.target.name
    conc, size = call.arguments
    axes = list(dict.fromkeys(_find_indexed_axes(tree.model, name)))
    extents = [
        expand_template(
            "subscript(dim(array), axis)",
            {"array": Reference(array, None, call.position), "axis": Number(k + 1, call.position)},
            call,
        )
        for array, k in axes
    ]
    values = {"conc": conc, "size": size, "count": Call("min", (size, *extents), call.position)}
    is_symmetric = (
        bool(axes)
        and name not in data_names
        and _Symmetry(tree, data_names, name).holds_for_axes(axes)
    )
    template = (
        "dcrp(conc, rep(count, size))" if is_symmetric else "dcrp.ordered(conc, rep(count, size))"
    )
    distribution = expand_template(template, values, call)
    assert isinstance(distribution, Call)
    return replace(relation, distribution=distribution)


def _is_name(expression: Expression | None, name: str) -> bool:
    return isinstance(expression, Reference) and expression.name == name


def _find_indexed_axes(statements: Collection[Statement], name: str) -> Iterator[Axis]:
    """Yield an axis for each index in `statements` that is `name` or an element of it."""
    for node in iterate_nodes(tuple(statements)):
        if isinstance(node, Reference):
            indices = enumerate(node.indices or ())
            yield from ((node.name, k) for k, index in indices if _is_name(index, name))


class _Symmetry:
    """Tests whether the density is unchanged by a permutation of the labels and their arrays."""

    def __init__(self, tree: ModelTree, data_names: Collection[str], label_name: str) -> None:
        self._data_names, self._label_name = data_names, label_name
        self._relations = [
            (statement, scope)
            for statement, scope in iterate_statements(tree.model, {})
            if isinstance(statement, Relation)
        ]

    def holds_for_axes(self, axes: list[Axis]) -> bool:
        """Return whether one loop range defines `axes` and their parents alike for each label."""
        axes, ranges = axes.copy(), set()
        for array, k in axes:  # parents are appended during iteration
            definitions = [pair for pair in self._relations if pair[0].target.name == array]
            if array in self._data_names or not definitions:
                return False
            for relation, scope in definitions:
                index = (*(relation.target.indices or ()), *[None] * (k + 1))[k]
                if not isinstance(index, Reference) or index.name not in scope:
                    return False
                if not self._is_used_only_as_index(relation, index.name):
                    return False
                bounds = (r for loop in scope.values() for r in find_references(loop.values))
                if any(reference.name == index.name for reference in bounds):  # as in an `if`
                    return False
                ranges.add(format_expression(scope[index.name].values))
                axes += set(_find_indexed_axes([relation], index.name)) - set(axes)
        return len(ranges) == 1 and not self._find_asymmetric_influence(axes)

    def _is_used_only_as_index(self, relation: Relation, name: str) -> bool:
        use_count = sum(
            isinstance(node, Reference) and node.name == name and node is not relation.target
            for node in iterate_nodes([relation])
        )
        return use_count == len(list(_find_indexed_axes([relation], name)))

    def _find_asymmetric_influence(self, axes: list[Axis]) -> bool:
        """Return whether a `~` depends on the value of a label, or on one label's parameters."""
        names: set[str] = set()  # of the nodes that do
        for relation, _ in self._relations:
            target = relation.target
            own_indices = [
                index.name
                for k, index in enumerate(target.indices or ())
                if (target.name, k) in axes and isinstance(index, Reference)
            ]
            reads_one_label = any(
                not any(_is_name(index, name) for name in (self._label_name, *own_indices))
                for node in iterate_nodes([relation])
                if isinstance(node, Reference)
                for array, k in axes
                if node.name == array
                for index in (node.indices or (None,) * (k + 1))[k : k + 1]
            )
            if reads_one_label or not self._is_used_only_as_index(relation, self._label_name):
                if isinstance(relation, Stochastic):
                    return True
                names.add(target.name)
        while True:
            readers = [
                relation
                for relation, _ in self._relations
                if any(
                    isinstance(n, Reference) and n.name in names for n in iterate_nodes([relation])
                )
            ]
            if any(isinstance(relation, Stochastic) for relation in readers):
                return True
            if names >= (reader_names := {relation.target.name for relation in readers}):
                return False
            names |= reader_names
