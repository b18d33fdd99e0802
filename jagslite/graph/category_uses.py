"""Analysis of a syntax tree: how the model uses each categorical or Boolean data column."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from jagslite.graph.arrays import find_references
from jagslite.graph.axes import find_operands
from jagslite.language import tree
from jagslite.language.traversal import Scope, get_expressions, iterate_statements

# Functions whose result consists of elements of their arguments, with the slice of those arguments.
_COPYING_FUNCTIONS = {
    "c": slice(None),
    "t": slice(None),
    "sort": slice(None),
    "rep": slice(0, 1),
    "ifelse": slice(1, None),
}
_EQUALITY_FUNCTIONS = ("==", "!=", "equals")
_CATEGORICAL_DISTRIBUTIONS = ("dcat", "dmstate")
_ORDINAL_DISTRIBUTIONS = ("dordered.logit", "dordered.probit")


class UseKind(Enum):
    INDEX = auto()  # an index, or the response of a categorical distribution
    ORDINAL_RESPONSE = auto()
    RESPONSE = auto()  # of any other distribution
    NUMBER = auto()  # an operand of arithmetic, or a parameter
    EQUALS_CONSTANT = auto()
    EQUALS_CODE = auto()  # compared with a loop counter from 1, or with a categorical node
    EQUALS_VARIABLE = auto()  # compared with any other expression


class Use(NamedTuple):
    """One occurrence of a column, or of a node that copies it, in the model."""

    kind: UseKind
    expression: tree.Expression
    constant: float = 0.0  # for EQUALS_CONSTANT


class CategoryUses:
    """The uses of the `columns` in `model_tree`, and the groups of columns that must share codes.

    Columns share codes if they index one array axis, index axes that a relation aligns (as
    `d[k] <- s[k] - m` does), are responses of one probability vector, or are compared.
    """

    def __init__(self, model_tree: tree.ModelTree, columns: Collection[str]) -> None:
        self.uses: dict[str, list[Use]] = {name: [] for name in columns}
        self._parents: dict[Hashable, Hashable] = {}  # union-find over columns and axes
        statements = list(iterate_statements((*model_tree.data, *model_tree.model), {}))
        self._copies: dict[str, dict[tree.Reference, set[str]]] = defaultdict(dict)
        self._ranks = {
            reference.name: len(reference.indices)
            for statement, _ in statements
            for expression in get_expressions(statement)
            for reference in find_references(expression)
            if reference.indices
        }
        self._categorical_nodes = {
            statement.target.name
            for statement, _ in statements
            if isinstance(statement, tree.Stochastic)
            and statement.distribution.name in _CATEGORICAL_DISTRIBUTIONS + _ORDINAL_DISTRIBUTIONS
        }
        self._propagate_copies(statements)
        for statement, scope in statements:
            self._visit_statement(statement, scope)
        for statement, scope in statements:
            if isinstance(statement, tree.Relation):
                self._align_axes(statement, scope)

    def get_groups(self) -> list[list[str]]:
        """Return the columns, partitioned into groups that must share codes."""
        groups = defaultdict(list)
        for name in self.uses:
            groups[self._find_root(name)].append(name)
        return list(groups.values())

    def is_indexed_by(self, axis: tuple[str, int], column: str) -> bool:
        """Return whether the codes of `column` are positions on `axis`, an array's dimension."""
        return self._find_root(axis) == self._find_root(column)

    def _find_root(self, key: Hashable) -> Hashable:
        while (parent := self._parents.get(key, key)) != key:
            grandparent = self._parents[key] = self._parents.get(parent, parent)
            key = grandparent
        return key

    def _merge(self, *keys: Hashable) -> None:
        for key in keys[1:]:
            self._parents[self._find_root(key)] = self._find_root(keys[0])

    def _propagate_copies(self, statements: Sequence[tuple[tree.Statement, Scope]]) -> None:
        """Record the columns that each deterministic relation copies, to a fixed point."""
        has_changed = True
        while has_changed:
            has_changed = False
            for statement, scope in statements:
                if isinstance(statement, tree.Deterministic):
                    sources = self._find_sources(statement.value, scope)
                    definitions = self._copies[statement.target.name]
                    if not sources <= definitions.get(statement.target, set()):
                        definitions[statement.target] = sources
                        has_changed = True

    def _find_sources(self, expression: tree.Expression, scope: Scope) -> set[str]:
        """Return the columns whose elements `expression` can evaluate to."""
        if isinstance(expression, tree.Call) and expression.name in _COPYING_FUNCTIONS:
            arguments = expression.arguments[_COPYING_FUNCTIONS[expression.name]]
            return {name for argument in arguments for name in self._find_sources(argument, scope)}
        if not isinstance(expression, tree.Reference):
            return set()
        if loop := scope.get(expression.name):
            outer_scope = {counter: other for counter, other in scope.items() if other is not loop}
            return self._find_sources(loop.values, outer_scope)
        sources = {expression.name} & self.uses.keys()
        for target, copied in self._copies.get(expression.name, {}).items():
            if _can_overlap(target, expression):
                sources |= copied
        return sources

    def _record_use(self, use: Use, scope: Scope) -> set[str]:
        sources = self._find_sources(use.expression, scope)
        for name in sources:
            self.uses[name].append(use)
        return sources

    def _visit_statement(self, statement: tree.Statement, scope: Scope) -> None:
        pending = get_expressions(statement)
        if isinstance(statement, tree.Stochastic):
            self._visit_stochastic(statement, scope)
        while pending:  # iterative, because a sum may have thousands of terms
            expression = pending.pop()
            if isinstance(expression, tree.Reference):
                for dimension, index in enumerate(expression.indices or ()):
                    if index is not None:
                        sources = self._record_use(Use(UseKind.INDEX, index), scope)
                        self._merge((expression.name, dimension), *sources)
                        pending.append(index)
            elif isinstance(expression, tree.Call):
                self._visit_call(expression, scope)
                pending += expression.arguments

    def _visit_stochastic(self, statement: tree.Stochastic, scope: Scope) -> None:
        distribution = statement.distribution
        kind = UseKind.RESPONSE
        if distribution.name in _CATEGORICAL_DISTRIBUTIONS:
            kind = UseKind.INDEX
        elif distribution.name in _ORDINAL_DISTRIBUTIONS:
            kind = UseKind.ORDINAL_RESPONSE
        sources = self._record_use(Use(kind, statement.target), scope)
        parameters = get_expressions(statement)[1:]
        if kind is UseKind.INDEX and parameters:
            first = parameters[0]
            if distribution.name == "dmstate":  # its first parameter is the previous state
                sources |= self._record_use(Use(kind, parameters.pop(0)), scope)
                self._merge(*sources)
            elif isinstance(first, tree.Reference):
                axes = self._get_vector_axes(first) or [(first.name, 0)]
                self._merge(axes[-1], *sources)
        for parameter in parameters:
            self._record_use(Use(UseKind.NUMBER, parameter), scope)

    def _visit_call(self, call: tree.Call, scope: Scope) -> None:
        if call.name in _EQUALITY_FUNCTIONS and len(call.arguments) == 2:
            left, right = call.arguments
            self._visit_equality(left, right, scope)
            self._visit_equality(right, left, scope)
        elif call.name not in ("length", "dim") and not _is_code_range(call, scope):
            copied = call.arguments[_COPYING_FUNCTIONS.get(call.name, slice(0))]
            for argument in call.arguments:
                if argument not in copied:
                    self._record_use(Use(UseKind.NUMBER, argument), scope)

    def _visit_equality(
        self, operand: tree.Expression, other: tree.Expression, scope: Scope
    ) -> None:
        if not (sources := self._find_sources(operand, scope)):
            return
        other_name = other.name if isinstance(other, tree.Reference) else ""
        if other_sources := self._find_sources(other, scope):
            self._merge(*sources, *other_sources)
        elif isinstance(other, tree.Number):
            self._record_use(Use(UseKind.EQUALS_CONSTANT, operand, other.value), scope)
        elif other_name in scope:
            loop = scope[other_name]
            first = loop.values.arguments[0] if isinstance(loop.values, tree.Call) else None
            if isinstance(first, tree.Number) and first.value == 0:
                self._record_use(Use(UseKind.EQUALS_CONSTANT, operand, 0.0), scope)
            else:
                self._record_use(Use(UseKind.EQUALS_CODE, operand), scope)
        else:
            is_code = other_name in self._categorical_nodes
            kind = UseKind.EQUALS_CODE if is_code else UseKind.EQUALS_VARIABLE
            self._record_use(Use(kind, operand), scope)
            if is_code:
                self._merge((other_name, "value"), *sources)

    def _get_vector_axes(self, reference: tree.Reference) -> list[tuple[str, int]]:
        """Return the axes of `reference` that have an empty index or a range."""
        indices = reference.indices or (None,) * self._ranks.get(reference.name, 0)
        return [
            (reference.name, dimension)
            for dimension, index in enumerate(indices)
            if index is None or (isinstance(index, tree.Call) and index.name == ":")
        ]

    def _align_axes(self, relation: tree.Relation, scope: Scope) -> None:
        """Merge the axes and columns that one counter ranges over, and elementwise operands."""
        expressions = get_expressions(relation)
        axes_by_counter: dict[str, list[Hashable]] = defaultdict(list)
        for expression in expressions:
            for reference in find_references(expression):
                for dimension, index in enumerate(reference.indices or ()):
                    if isinstance(index, tree.Reference) and index.name in scope:
                        axes_by_counter[index.name].append((reference.name, dimension))
        pending = expressions[1:]
        while pending:
            if isinstance(call := pending.pop(), tree.Call):
                pending += call.arguments
                if call.name in _EQUALITY_FUNCTIONS:
                    for left, right in itertools.permutations(call.arguments[:2], 2):
                        if isinstance(left, tree.Reference) and left.name in scope:
                            axes_by_counter[left.name] += self._find_sources(right, scope)
        for axes in axes_by_counter.values():
            self._merge(*axes)

        if isinstance(relation, tree.Deterministic):
            target_axes = self._get_vector_axes(relation.target)
            for operand in find_operands(relation.value) if target_axes else ():
                if not isinstance(operand, tree.Reference):
                    continue
                if len(operand_axes := self._get_vector_axes(operand)) == len(target_axes):
                    for pair in zip(target_axes, operand_axes, strict=True):
                        self._merge(*pair)


def _can_overlap(first: tree.Reference, second: tree.Reference) -> bool:
    """Return False if two references to one array differ in a literal index."""
    return not any(
        isinstance(a, tree.Number) and isinstance(b, tree.Number) and a.value != b.value
        for a, b in zip(first.indices or (), second.indices or (), strict=False)
    )


def _is_code_range(call: tree.Call, scope: Scope) -> bool:
    """Return whether `call` is the `max` or `min` of entire columns, as in `K <- max(group)`."""
    return call.name in ("max", "min") and not any(
        reference.name in scope for reference in find_references(call)
    )
