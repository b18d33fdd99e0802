"""Gives each GeoBUGS prediction the parameters of the field that it is conditional on."""

from dataclasses import replace
from typing import Any

from jagslite.data import Dataset
from jagslite.errors import ModelError
from jagslite.language import format_expression
from jagslite.language.rewriting import rewrite_tree
from jagslite.language.traversal import Scope, iterate_nodes, iterate_statements
from jagslite.language.tree import Call, Expression, ModelTree, Number, Reference, Stochastic
from jagslite.library.registry import is_user_defined

_FIELD_NAMES = "spatial.exp", "spatial.disc"
_PREDICTION_NAMES = "spatial.pred", "spatial.unipred"
_OTHER_NAMES = "car.proper", "car.l1", "mv.car", "dpois.conv", "min.bound", "max.bound"
_NAMES = frozenset(_FIELD_NAMES + _PREDICTION_NAMES + _OTHER_NAMES)
_PREDICTION_ARGUMENT_COUNT = 4


def find_evidence(tree: ModelTree) -> str | None:
    """Return a phrase that names the first call in `tree` that only GeoBUGS has, or None."""
    for node in iterate_nodes(tree.data + tree.model):
        if isinstance(node, Call) and node.name in _NAMES and not is_user_defined(node.name):
            return f"`{node.name}` on line {node.position.line}"
    return None


def translate(tree: ModelTree, data: Dataset) -> ModelTree:
    """Return `tree` with the arguments of each predicted field appended to the prediction's."""
    fields = [
        (statement, scope)
        for statement, scope in iterate_statements(tree.model, {})
        if isinstance(statement, Stochastic) and statement.distribution.name in _FIELD_NAMES
    ]

    def translate_node(node: Any) -> Any:
        if isinstance(node, Call) and node.name in _PREDICTION_NAMES:
            return node if is_user_defined(node.name) else _complete_prediction(node, fields)
        return node

    return rewrite_tree(tree, translate_node)


def _complete_prediction(call: Call, fields: list[tuple[Stochastic, Scope]]) -> Call:
    usage = f"It is written `{call.name}(mu, x, y, S[])`, where S is on the left of such a `~`."
    if len(call.arguments) != _PREDICTION_ARGUMENT_COUNT:
        cause = f"`{call.name}` takes 4 arguments, not {len(call.arguments)}"
        raise ModelError(cause, call.position, usage)
    reference = call.arguments[-1]
    matches = [
        _substitute_counters(field.distribution, counters)
        for field, scope in fields
        if (counters := _match_target(field.target, scope, reference)) is not None
    ]
    if len(matches) != 1:
        cause = f"`{format_expression(reference)}` is not one `spatial.exp` or `spatial.disc` node"
        raise ModelError(cause, reference.position, usage)
    return replace(call, arguments=call.arguments + matches[0].arguments)


def _match_target(
    target: Reference, scope: Scope, reference: Expression
) -> dict[str, Expression] | None:
    """Return the values of the counters in `scope` for which `target` is `reference`, or None."""
    if not isinstance(reference, Reference) or reference.name != target.name:
        return None
    counters = {}
    for defined, used in zip(target.indices or (), reference.indices or (), strict=False):
        if isinstance(defined, Reference) and defined.name in scope and used:
            counters[defined.name] = used
        elif defined and used and _are_different_indices(defined, used):
            return None
    return counters if counters.keys() == scope.keys() else None


def _are_different_indices(defined: Expression, used: Expression) -> bool:
    """Return whether two numbers differ, or two ranges start at differently written indices."""
    if isinstance(defined, Call) and isinstance(used, Call) and defined.name == used.name == ":":
        return format_expression(defined.arguments[0]) != format_expression(used.arguments[0])
    return isinstance(defined, Number) and isinstance(used, Number) and defined.value != used.value


def _substitute_counters(call: Call, counters: dict[str, Expression]) -> Call:
    def substitute_node(node: Any) -> Any:
        is_counter = isinstance(node, Reference) and node.indices is None
        return counters.get(node.name, node) if is_counter else node

    statement = Stochastic(Reference("", None, call.position), call, None)
    (rewritten,) = rewrite_tree(ModelTree("", (), (), (statement,)), substitute_node).model
    assert isinstance(rewritten, Stochastic)
    return rewritten.distribution
