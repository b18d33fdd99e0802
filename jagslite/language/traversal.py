"""Iteration over the statements and expressions of a syntax tree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from jagslite.language import tree

Scope: TypeAlias = Mapping[str, tree.Loop]  # the enclosing loops, by counter


def iterate_statements(
    statements: Sequence[tree.Statement], scope: Scope
) -> Iterator[tuple[tree.Statement, Scope]]:
    """Yield each of the `statements` and those nested in them, with the loops that enclose it."""
    for statement in statements:
        yield statement, scope
        if isinstance(statement, tree.Loop):
            yield from iterate_statements(statement.body, {**scope, statement.counter: statement})
        elif isinstance(statement, tree.Conditional):
            yield from iterate_statements(statement.body + statement.alternative, scope)


def get_expressions(statement: tree.Statement) -> list[tree.Expression]:
    """Return the range of a loop, the condition of an `if`, or the left and then the right side."""
    if isinstance(statement, tree.Loop):
        return [statement.values]
    if isinstance(statement, tree.Deterministic):
        return [statement.target, statement.value]
    if isinstance(statement, tree.Conditional):
        return [statement.condition]
    if isinstance(statement, tree.FunctionDefinition):
        return [statement.head, statement.value]
    bounds = (statement.bounds.lower, statement.bounds.upper) if statement.bounds else ()
    return [statement.target, *statement.distribution.arguments, *filter(None, bounds)]


def iterate_nodes(
    statements: Sequence[tree.Statement],
) -> Iterator[tree.Statement | tree.Expression]:
    """Yield each statement, and then its distribution and its expressions at every depth."""
    for statement, _ in iterate_statements(statements, {}):
        yield statement
        if isinstance(statement, tree.Stochastic):
            yield statement.distribution
        pending = get_expressions(statement)[::-1]
        while pending:
            yield (expression := pending.pop())
            if isinstance(expression, tree.Call):
                pending += reversed(expression.arguments)
            elif isinstance(expression, tree.Reference) and expression.indices:
                pending += filter(None, reversed(expression.indices))
