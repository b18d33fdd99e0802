"""Matches the arguments of a NIMBLE call as R does, and builds the equivalent JAGS expression."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from jagslite import library
from jagslite.dialects import nimble_signatures as signatures
from jagslite.dialects.nimble_signatures import Signature
from jagslite.errors import ModelError, format_suggestion
from jagslite.language import parse_text
from jagslite.language.rewriting import rewrite_tree
from jagslite.language.tree import Call, Deterministic, Expression, ModelTree, Number, Reference
from jagslite.library.registry import is_user_defined

Arguments = dict[str, Expression]

_FAMILY_PARAMETERS = {  # those before and after the parameters of the distribution
    "d": (("x",), ("log",)),
    "p": (("q",), ("lower.tail", "log.p")),
    "q": (("p",), ("lower.tail", "log.p")),
}
_EQUALITY_HINT = "To compare, write `==`."
_SYMMETRIC_DISTRIBUTIONS = ("dnorm", "dt", "dlogis", "ddexp")


def translate_distribution(call: Call) -> Call:
    """Return the JAGS call for the right side of a `~`."""
    name = signatures.DISTRIBUTION_ALIASES.get(call.name, call.name)
    if name not in signatures.DISTRIBUTIONS or is_user_defined(call.name):
        spec = library.find_distribution(call.name)
        return _order_arguments(call, [p.name for p in spec.parameters] if spec else None)
    signature = signatures.DISTRIBUTIONS[name]
    result = _apply_signature(call, signature, _match_arguments(call, _get_names(signature)))
    assert isinstance(result, Call)
    return result


def translate_function(call: Call) -> Expression:
    """Return the JAGS expression for a `call` inside an expression."""
    if call.name == "ifelse" and call.argument_names:  # not NIMBLE's, so `=` is a mistyped `==`
        raise ModelError("the arguments of `ifelse` cannot be named", call.position, _EQUALITY_HINT)
    if not is_user_defined(call.name):
        if signature := signatures.FUNCTIONS.get(call.name):
            return _apply_signature(call, signature, _match_arguments(call, _get_names(signature)))
        if is_family_function(call.name):
            return _translate_family_function(call)
    spec = library.find_function(call.name)
    names = spec.arguments.removesuffix(", ...").split(", ") if spec else None
    return _order_arguments(call, names)


def is_family_function(name: str) -> bool:
    """Return whether `name` is a density, distribution or quantile function of NIMBLE."""
    return name[0] in _FAMILY_PARAMETERS and name[1:] in signatures.FAMILIES


def _get_names(signature: Signature) -> list[str]:
    return [parameter.partition("=")[0] for parameter in signature.parameters]


def _match_arguments(call: Call, names: Sequence[str]) -> Arguments:
    """Return the arguments by name: exact names first, then unique prefixes, then positions."""
    pairs = list(zip_longest(call.argument_names, call.arguments))
    fix = f"Its arguments are {_format_names(names)}." if names else "It takes no arguments."
    matched: Arguments = {}
    named = [(given, value) for given, value in pairs if given]
    for given, value in sorted(named, key=lambda pair: pair[0] not in names):
        candidates = [name for name in names if name.startswith(given) and name not in matched]
        if given in matched:
            raise ModelError(f"`{call.name}` is given `{given}` twice", call.position, fix)
        if given not in names and len(candidates) != 1:
            fix = f"{format_suggestion(given, names)} {fix} {_EQUALITY_HINT}".strip()
            raise ModelError(f"`{call.name}` has no argument `{given}`", call.position, fix)
        matched[given if given in names else candidates[0]] = value
    if len(pairs) > len(names):
        cause = f"`{call.name}` is given {len(pairs)} arguments, which is too many"
        raise ModelError(cause, call.position, fix)
    unmatched_names = [name for name in names if name not in matched]
    unnamed = [value for given, value in pairs if not given]
    return matched | dict(zip(unmatched_names, unnamed, strict=False))


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _order_arguments(call: Call, names: list[str] | None) -> Call:
    """Return `call` with its arguments in the order of `names`, which is None if it is unknown."""
    if not call.argument_names:
        return call
    if names is None:  # the graph builder reports the unknown name
        return replace(call, argument_names=())
    matched = _match_arguments(call, names)
    if missing := [name for name in names if name not in matched]:
        raise ModelError(f"`{call.name}` needs {_format_names(missing)}", call.position)
    return Call(call.name, tuple(matched[name] for name in names), call.position)


def _apply_signature(call: Call, signature: Signature, arguments: Arguments) -> Expression:
    """Return the first form of `signature` that takes `arguments` and otherwise only defaults."""
    defaults = dict(parameter.split("=") for parameter in signature.parameters if "=" in parameter)
    for form, template in signature.forms.items():
        names = set(form.split())
        if arguments.keys() <= names <= arguments.keys() | defaults.keys():
            omitted = names - arguments.keys()
            values = {name: expand_template(defaults[name], arguments, call) for name in omitted}
            return expand_template(template, arguments | values, call)
    given = [name for name in _get_names(signature) if name in arguments]
    forms = " or ".join(f"({', '.join(form.split())})" for form in signature.forms)
    fix = f"It takes {forms}."
    if not all(call.argument_names or [None]) and len(signature.forms) > 1:
        fix += f" Unnamed arguments are read in the order {', '.join(_get_names(signature))}."
    raise ModelError(f"`{call.name}` cannot be defined by ({', '.join(given)})", call.position, fix)


def _translate_family_function(call: Call) -> Expression:
    prefix, signature = call.name[0], signatures.FAMILIES[call.name[1:]]
    leading, trailing = _FAMILY_PARAMETERS[prefix]
    arguments = _match_arguments(call, [*leading, *_get_names(signature), *trailing])
    if leading[0] not in arguments:
        raise ModelError(f"`{call.name}` needs `{leading[0]}`", call.position)
    x = arguments.pop(leading[0])
    values = {name: Number(float(name == "lower.tail"), call.position) for name in trailing} | {
        name: arguments.pop(name) for name in trailing if name in arguments
    }
    distribution = _apply_signature(call, signature, arguments)
    assert isinstance(distribution, Call)
    values |= {f"a{k}": value for k, value in enumerate((x, *distribution.arguments))}
    parameters = ", ".join(f"a{k + 1}" for k in range(len(distribution.arguments)))
    stem = distribution.name[1:]
    if prefix == "d":
        log_density = f"logdensity.{stem}(a0, {parameters})"
        template = f"ifelse(log, {log_density}, exp({log_density}))"
    elif prefix == "p":
        lower_tail = f"p{stem}(a0, {parameters})"
        upper_tail = f"1 - {lower_tail}"
        if distribution.name in _SYMMETRIC_DISTRIBUTIONS:  # accurate far in the tail
            upper_tail = f"p{stem}(-a0, -{parameters})"
        tail = f"ifelse(lower.tail, {lower_tail}, {upper_tail})"
        template = f"ifelse(log.p, log({tail}), {tail})"
    else:
        tail = "ifelse(log.p, exp(a0), a0)"
        template = f"q{stem}(ifelse(lower.tail, {tail}, 1 - {tail}), {parameters})"
    return expand_template(template, values, call)


@functools.cache
def _parse_template(template: str) -> ModelTree:
    return parse_text(f"model {{ result <- {template} }}")


def expand_template(template: str, values: Mapping[str, Expression], call: Call) -> Expression:
    """Return the JAGS expression `template` with `values` for its names, at `call`'s position."""
    supplied = set(values.values())

    def substitute_node(node: Any) -> Any:
        if isinstance(node, Reference):
            return values.get(node.name, node)
        if isinstance(node, Call):
            return _simplify_call(replace(node, position=call.position), supplied)
        return replace(node, position=call.position) if isinstance(node, Number) else node

    [relation] = rewrite_tree(_parse_template(template), substitute_node).model
    assert isinstance(relation, Deterministic)
    return relation.value


def _simplify_call(call: Call, supplied: set[Expression]) -> Expression:
    """Resolve a template's literal flags, and undo a factorisation that the user `supplied`."""
    match call:
        case Call("!", [Number(value)]):
            return Number(float(value == 0), call.position)
        case Call("ifelse", [Number(value), if_true, if_false]):
            return if_true if value else if_false
        case Call("%*%", [Call("t"), Call("triu", [Call("chol", [matrix]) as factor])]):
            return matrix if factor in supplied else call
        case Call("dmnorm", [mean, Call("inverse", [matrix]) as precision]):
            if precision not in supplied:
                return Call("dmnorm.vcov", (mean, matrix), call.position)
    return call
