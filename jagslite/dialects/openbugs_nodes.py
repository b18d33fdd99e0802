"""Translates OpenBUGS's time-series priors and replicates, which depend on the node they refer to.

`replicate.post(y[i])` reads a generated variable, whose relations are copies of those of `y`.
"""

from dataclasses import replace
from typing import Any

from jagslite.data import Dataset
from jagslite.errors import ModelError
from jagslite.language.rewriting import rewrite_tree
from jagslite.language.traversal import iterate_nodes
from jagslite.language.tree import (
    Call,
    Expression,
    Loop,
    ModelTree,
    Number,
    Reference,
    Statement,
    Stochastic,
)
from jagslite.library import registry

_WALKS = {"rand.walk": "drw1", "stoch.trend": "drw2"}
_REPLICATES = ("replicate.post", "replicate.postM")
_P_VALUES = ("post.p.value", "p.valueM")
_REPLICATE_PREFIX = "_replicate."


def find_evidence(tree: ModelTree) -> str | None:
    """Return a phrase that names the first call in `tree` that this module translates, or None."""
    for node in iterate_nodes(tree.data + tree.model):
        if _is_call_of(node, *_WALKS, *_REPLICATES, *_P_VALUES) and isinstance(node, Call):
            return f"`{node.name}` on line {node.position.line}"
    return None


def translate(tree: ModelTree, data: Dataset) -> ModelTree:
    """Return `tree` without these calls, or `tree` itself if it has none."""
    replicated: dict[str, Call] = {}

    def translate_call(node: Any) -> Any:
        if isinstance(node, Stochastic) and _is_call_of(node.distribution, *_WALKS):
            return replace(node, distribution=_translate_walk(node.distribution, node.target))
        if not _is_call_of(node, *_REPLICATES, *_P_VALUES):
            return node
        match node.arguments:
            case (Reference() as reference,):
                replicated[reference.name] = node
                replicate = replace(reference, name=_REPLICATE_PREFIX + reference.name)
                comparison = Call("<", (replicate, reference), node.position)
                return comparison if node.name in _P_VALUES else replicate
        raise _build_argument_error(node)

    tree = rewrite_tree(tree, translate_call)
    for name, call in replicated.items():
        if not (copies := _copy_relations(tree.model, name)):
            raise _build_argument_error(call)
        tree = replace(tree, model=tree.model + copies)
    return tree


def _is_call_of(node: Any, *names: str) -> bool:
    return isinstance(node, Call) and node.name in names and not registry.is_user_defined(node.name)


def _build_argument_error(call: Call) -> ModelError:
    return ModelError(f"`{call.name}` takes one node that is defined by `~`", call.position)


def _build_full_range(target: Reference) -> Call:
    """Return `1:length(target)`."""
    position = target.position
    return Call(":", (Number(1.0, position), Call("length", (target,), position)), position)


def _translate_walk(call: Call, target: Reference) -> Call:
    if len(call.arguments) != 1:
        raise ModelError(f"`{call.name}` takes 1 argument, the precision", call.position)
    ranges = [i for i in target.indices or () if isinstance(i, Call) and i.name == ":"]
    times = ranges[0] if ranges else _build_full_range(target)
    return replace(call, name=_WALKS[call.name], arguments=(*call.arguments, times))


def _copy_relations(statements: tuple[Statement, ...], name: str) -> tuple[Statement, ...]:
    """Return the `~` relations of `name` in their loops, as uncensored ones of its replicate."""
    copies: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Loop) and (body := _copy_relations(statement.body, name)):
            copies.append(replace(statement, body=body))
        elif isinstance(statement, Stochastic) and statement.target.name == name:
            target, bounds = statement.target, statement.bounds
            indices: tuple[Expression | None, ...] | None = target.indices
            if indices and indices.count(None) == 1:
                indices = tuple(index or _build_full_range(target) for index in indices)
            replicate = Reference(_REPLICATE_PREFIX + name, indices, target.position)
            truncation = bounds if bounds and bounds.kind == "T" else None
            copies.append(replace(statement, target=replicate, bounds=truncation))
    return tuple(copies)
