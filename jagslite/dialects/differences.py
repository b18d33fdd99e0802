"""The expressions that are valid in both JAGS and OpenBUGS, with different meanings."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from jagslite.errors import ModelSyntaxError, Position
from jagslite.language import format_expression, parse_text
from jagslite.language.traversal import get_expressions, iterate_nodes, iterate_statements
from jagslite.language.tree import Call, Expression, ModelTree, Reference, Stochastic


class Difference(NamedTuple):
    """An expression's two meanings, each as unambiguous JAGS text."""

    position: Position
    in_jags: str
    in_openbugs: str

    def __str__(self) -> str:
        return f"JAGS reads `{self.in_jags}` where OpenBUGS reads `{self.in_openbugs}`"


def parse_with_loose_colon(tree: ModelTree) -> ModelTree:
    """Return `tree` with OpenBUGS's precedence of `:`, or `tree` itself if that is the same."""
    loose_tree = _reparse_tree(tree)
    return loose_tree if any(_compare_trees(tree, loose_tree)) else tree


def find_differences(tree: ModelTree) -> list[Difference]:
    """Return the expressions of `tree` that OpenBUGS reads otherwise than JAGS."""
    differences = [
        Difference(first.position, _format_explicitly(first), _format_explicitly(second))
        for first, second in _compare_trees(tree, _reparse_tree(tree))
    ]
    for node in iterate_nodes(tree.data + tree.model):
        call = node.distribution if isinstance(node, Stochastic) else None
        if call and call.name == "dhyper" and len(call.arguments) == 4:
            texts = map(format_expression, (call, convert_hypergeometric(call)))
            differences.append(Difference(call.position, *texts))
    return differences


def convert_hypergeometric(call: Call) -> Call:
    """Return JAGS's `dhyper(n, N - n, m, psi)` for OpenBUGS's `dhyper(n, m, N, psi)`."""
    n, m, total, odds_ratio = call.arguments
    return replace(call, arguments=(n, Call("-", (total, n), total.position), m, odds_ratio))


def _reparse_tree(tree: ModelTree) -> ModelTree:
    first = next((s for s, _ in iterate_statements(tree.data + tree.model, {})), None)
    file = get_expressions(first)[0].position.file if first else None
    try:
        return parse_text(tree.text, file, colon_binds_loosest=True)
    except ModelSyntaxError:  # as `1:2 + 3:4` is, which therefore has one meaning
        return tree


def _compare_trees(first: ModelTree, second: ModelTree) -> Iterator[tuple[Expression, Expression]]:
    """Yield the outermost expressions that differ between two parses of one text."""

    def list_expressions(tree: ModelTree) -> list[Expression]:
        statements = iterate_statements(tree.data + tree.model, {})
        return [*tree.declarations, *(e for s, _ in statements for e in get_expressions(s))]

    pending = list(zip(list_expressions(first), list_expressions(second), strict=True))[::-1]
    while pending:
        left, right = pending.pop()
        if left.position != right.position:
            yield left, right
        else:
            pending += reversed(list(zip(_get_children(left), _get_children(right), strict=True)))


def _get_children(expression: Expression) -> list[Expression]:
    if isinstance(expression, Reference):
        return list(filter(None, expression.indices or ()))
    return list(expression.arguments) if isinstance(expression, Call) else []


def _format_explicitly(expression: Expression) -> str:
    """Return `expression` as text, with parentheses around each range that is an operand."""

    def enclose_ranges(operand: Expression, depth: int) -> Expression:
        if not isinstance(operand, Call) or operand.name[0].isalpha() or depth > 20:
            return operand
        if operand.name == ":" and depth:
            return Reference(f"({format_expression(operand)})", None, operand.position)
        arguments = tuple(enclose_ranges(argument, depth + 1) for argument in operand.arguments)
        return replace(operand, arguments=arguments)

    return format_expression(enclose_ranges(expression, 0))
