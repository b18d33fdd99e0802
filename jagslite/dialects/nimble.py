"""Translates NIMBLE's model language to JAGS."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

from jagslite.data import Dataset
from jagslite.dialects import nimble_calls, nimble_signatures
from jagslite.dialects.nimble_clusters import translate_cluster_prior
from jagslite.errors import ModelError, ModelWarning
from jagslite.graph.arrays import find_references
from jagslite.language.extensions import EXTENDED_OPERATORS, IFELSE_HINT, build_random_link_error
from jagslite.language.rewriting import rewrite_tree
from jagslite.language.traversal import iterate_nodes, iterate_statements
from jagslite.language.tree import (
    INVERSE_LINKS,
    Bounds,
    Call,
    Conditional,
    Deterministic,
    Expression,
    Loop,
    ModelTree,
    Number,
    Reference,
    Relation,
    Statement,
    Stochastic,
)
from jagslite.library.registry import is_user_defined
from jagslite.warning_context import emit_warning

_CONSTANTS = {"TRUE": 1.0, "FALSE": 0.0, "Inf": math.inf, "pi": math.pi}
# `T` and `F` are constants only as these arguments, since elsewhere they are likelier absent data.
_FLAG_NAMES = ("log", "log.p", "lower.tail", "prec_param", "scale_param", "zero_mean")
_NEW_NAMES = (
    "dcar_normal dcar_proper dconstraint dCRP dhalfflat dinvgamma dinvwish dinvwishart dlaplace "
    "dlkj_corr_cholesky dmvt dwishart expit log1p pmin pmax stick_breaking chol diag"
)
_NIMBLE_ONLY_NAMES = frozenset(_NEW_NAMES.split()).union(
    nimble_signatures.FUNCTIONS.keys() - {"rep", "besselK"},
    (prefix + stem for prefix in "dpq" for stem in nimble_signatures.FAMILIES if "_" in stem),
)


def find_evidence(tree: ModelTree) -> str | None:
    """Return a phrase that names the first construct in `tree` that only NIMBLE has, or None."""
    if tree.nimble_wrapper:
        return f"`nimbleCode` on line {tree.nimble_wrapper.line}"
    for node in iterate_nodes(tree.data + tree.model):
        if isinstance(node, Conditional):
            return f"`if` on line {node.position.line}"
        if isinstance(node, Stochastic) and node.link:
            return f"`{node.link.name}( )` on the left of `~` on line {node.link.position.line}"
        if isinstance(node, Call) and (description := _describe_call(node)):
            return f"{description} on line {node.position.line}"
    return None


def _describe_call(call: Call) -> str | None:
    if call.argument_names:
        return f"the named argument `{next(filter(None, call.argument_names))}`"
    if call.name in EXTENDED_OPERATORS:
        return "an indexed expression" if call.name == "[" else f"`{call.name}`"
    if call.name in _NIMBLE_ONLY_NAMES and not is_user_defined(call.name):
        return f"`{call.name}`"
    return None


def translate(tree: ModelTree, data: Dataset) -> ModelTree:
    """Return `tree` in JAGS. Its meaning depends on the names in `data`, not on their values."""
    data_names = data.values.keys() | data.unreadable.keys()
    translated = rewrite_tree(tree, _Translator(tree, data_names).translate_node)

    def translate_clusters(node: Any) -> Any:
        if isinstance(node, Stochastic) and node.distribution.name == "dCRP":
            return translate_cluster_prior(node, translated, data_names)
        return node

    if "dCRP" not in tree.text or is_user_defined("dCRP"):
        return translated
    return rewrite_tree(translated, translate_clusters)


class _Translator:
    """Translates one node whose children are translated. A statement may become a tuple of them."""

    def __init__(self, tree: ModelTree, data_names: set[str]) -> None:
        statements = [pair[0] for pair in iterate_statements(tree.data + tree.model, {})]
        random = [statement for statement in statements if isinstance(statement, Stochastic)]
        self._has_wrapper, self._data_names = tree.nimble_wrapper is not None, data_names
        self._distribution_positions = {relation.distribution.position for relation in random}
        self._relations = [s for s in statements if isinstance(s, Relation)]
        self._defined_names = data_names.union(
            (relation.target.name for relation in self._relations),
            (s.counter for s in statements if isinstance(s, Loop)),
        )

    @cached_property
    def _unknown_names(self) -> set[str]:
        """The names of the `~` nodes without data, and of all that is computed from them."""
        names = {s.target.name for s in self._relations if isinstance(s, Stochastic)}
        names -= self._data_names
        while children := {
            s.target.name
            for s in self._relations
            if isinstance(s, Deterministic)
            and s.target.name not in names
            and any(parent.name in names for parent in find_references(s.value, True))
        }:
            names |= children
        return names

    def translate_node(self, node: Any) -> Any:
        match node:
            case Reference(name, None) if name in _CONSTANTS and name not in self._defined_names:
                return Number(_CONSTANTS[name], node.position)
            case Call():
                return self._translate_call(node)
            case Bounds():
                return self._translate_bounds(node)
            case Stochastic(link=Call() as link):
                return self._translate_random_link(node, link)
            case Conditional():
                return self._translate_conditional(node)
            case Loop():
                return replace(node, body=_flatten_statements(node.body))
            case ModelTree():
                model = _flatten_statements(node.model)
                return replace(node, data=_flatten_statements(node.data), model=model)
        return node

    def _translate_call(self, call: Call) -> Expression:
        match call:
            case Call("[", [value, Reference(_, tuple(indices))]):
                whole_axis = Number(math.inf, call.position)
                arguments = (value, *(index or whole_axis for index in indices))
                return Call("subscript", arguments, call.position)
            case Call("&" | "|"):
                return replace(call, name=call.name * 2)
        if call.argument_names:
            flags = map(self._translate_flag, call.argument_names, call.arguments)
            call = replace(call, arguments=tuple(flags))
        if call.position in self._distribution_positions:
            return nimble_calls.translate_distribution(call)
        if not self._has_wrapper and not call.argument_names:
            _warn_of_ambiguous_function(call)
        return nimble_calls.translate_function(call)

    def _translate_flag(self, argument_name: str | None, value: Expression) -> Expression:
        match value:
            case Reference("T" | "F" as name, None) if argument_name in _FLAG_NAMES:
                if name not in self._defined_names:
                    return Number(float(name == "T"), value.position)
        return value

    def _translate_bounds(self, bounds: Bounds) -> Bounds:
        """Omit infinite bounds. In `nimbleCode`, `I(,)` is truncation, as `T(,)` is."""
        match bounds.lower:
            case Call("-", [Number(math.inf)]):
                bounds = replace(bounds, lower=None)
        match bounds.upper:
            case Number(math.inf):
                bounds = replace(bounds, upper=None)
        return replace(bounds, kind="T") if self._has_wrapper else bounds

    def _translate_random_link(self, relation: Stochastic, link: Call) -> tuple[Statement, ...]:
        """Return `log_x ~ ...` and `x <- exp(log_x)` for `log(x) ~ ...`, with NIMBLE's name."""
        target = relation.target
        linked = replace(target, name=f"{link.name}_{target.name}")
        if target.name in self._data_names or linked.name in self._defined_names:
            raise build_random_link_error(link)
        value = Call(INVERSE_LINKS[link.name], (replace(linked),), link.position)
        return replace(relation, target=linked, link=None), Deterministic(target, value)

    def _translate_conditional(self, statement: Conditional) -> tuple[Statement, ...]:
        """Return a loop for each branch, with one iteration where it is taken and none elsewhere.

        The graph builder then evaluates the condition, for each value of the enclosing counters.
        """
        condition, position = statement.condition, statement.position
        for node in find_references(condition, True):
            if node.name in self._unknown_names:
                cause = f"an `if` must be decided by the data, but `{node.name}` is random"
                raise ModelError(cause, node.position, IFELSE_HINT)
        loops = []
        for operator, body in ("!=", statement.body), ("==", statement.alternative):
            is_taken = Call(operator, (condition, Number(0.0, position)), condition.position)
            values = Call(":", (Number(1.0, position), is_taken), position)
            counter = f".if{position.line}.{position.column}"
            loops.append(Loop(counter, values, _flatten_statements(body), position))
        return tuple(loop for loop in loops if loop.body)


def _flatten_statements(items: tuple[Any, ...]) -> tuple[Statement, ...]:
    return tuple(s for item in items for s in (item if isinstance(item, tuple) else (item,)))


def _warn_of_ambiguous_function(call: Call) -> None:
    """Warn of a call such as `pnorm(x, 0, 4)`, since the model may be JAGS with NIMBLE's names."""
    stem = call.name[1:]
    if (
        nimble_calls.is_family_function(call.name)
        and stem in nimble_signatures.FAMILIES_UNLIKE_JAGS
        and len(call.arguments) == (4 if stem == "t" else 3)
    ):
        names = ", ".join(p.partition("=")[0] for p in nimble_signatures.FAMILIES[stem].parameters)
        cause = f"the model is read as NIMBLE, in which `{call.name}` has R's parameters ({names})"
        fix = "JAGS has other parameters. Name the arguments to confirm that R's are meant."
        emit_warning(str(ModelError(cause, call.position, fix)), ModelWarning)
