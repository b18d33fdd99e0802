"""Bottom-up rewriting of the calls in a syntax tree, which preserves each unchanged subtree."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jagslite.language.tree import (
    Bounds,
    Call,
    Conditional,
    Deterministic,
    FunctionDefinition,
    Loop,
    ModelTree,
    Reference,
    Stochastic,
)

_CHILD_FIELDS: dict[type, tuple[str, ...]] = {
    ModelTree: ("declarations", "data", "model"),
    Loop: ("values", "body"),
    Conditional: ("condition", "body", "alternative"),
    FunctionDefinition: ("value",),
    Deterministic: ("target", "value"),
    Stochastic: ("target", "distribution", "bounds"),
    Bounds: ("lower", "upper"),
    Reference: ("indices",),
    Call: ("arguments",),
}


def rewrite_tree(tree: ModelTree, rewrite_node: Callable[[Any], Any]) -> ModelTree:
    """Return `tree` with each node replaced by `rewrite_node(node)`, children first.

    The result is `tree` itself if `rewrite_node` returns each of its arguments.
    """
    # Iterative, because a left-associative sum may be thousands of terms deep.
    nodes: list[Any] = [tree]
    for node in nodes:  # children are appended during iteration
        for name in _CHILD_FIELDS.get(type(node), ()):
            child = getattr(node, name)
            nodes += filter(None, child if isinstance(child, tuple) else (child,))
    images: dict[Any, Any] = {None: None}
    for node in reversed(nodes):
        changes = {}
        for name in _CHILD_FIELDS.get(type(node), ()):
            child = getattr(node, name)
            image = tuple(map(images.get, child)) if isinstance(child, tuple) else images[child]
            if image != child:  # nodes compare by identity
                changes[name] = image
        images[node] = rewrite_node(replace(node, **changes) if changes else node)
    rewritten: ModelTree = images[tree]
    return rewritten
