"""Translates OpenBUGS's `ode.solution`, `ode.block`, `integral` and `solution`.

    D(C[i], t) <- value                  becomes    _D.C[i] <- value    C[i] ~ _bound()
    integral(F(x), a, b, tol)            becomes    _integral(_F.x, x, a, b, tol)

See `library.functionals` for the internal names. Indices on a time, as in `t[i]`, are dropped: each
solver binds its own copy of `t`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jagslite.data import Dataset
from jagslite.errors import ModelError
from jagslite.graph.arrays import find_references
from jagslite.language import format_expression
from jagslite.language.rewriting import rewrite_tree
from jagslite.language.traversal import iterate_nodes
from jagslite.language.tree import (
    Call,
    Deterministic,
    FunctionDefinition,
    Loop,
    ModelTree,
    Reference,
    Statement,
    Stochastic,
)
from jagslite.library import registry

# For each name: its usage, its arity, and the index and arity of the function that it takes.
_FUNCTIONALS = {
    "ode.solution": ("ode.solution(init[], grid[], D(C[], t), origin, tol)", 5, 2, 2),
    "ode.block": ("ode.block(inits[,], grid[], D(C[], t), origins[], tol)", 5, 2, 2),
    "integral": ("integral(F(x), lower, upper, tol)", 4, 0, 1),
    "solution": ("solution(F(x), lower, upper, tol)", 4, 0, 1),
}
_BLOCK_NAME = "_block"


def _find_calls(statements: Sequence[Statement], names: Any) -> list[Call]:
    return [
        node
        for node in iterate_nodes(statements)
        if isinstance(node, Call) and node.name in names and not registry.is_user_defined(node.name)
    ]


def find_evidence(tree: ModelTree) -> str | None:
    calls = _find_calls(tree.data + tree.model, {*_FUNCTIONALS, "cut"})
    return f"`{calls[0].name}` on line {calls[0].position.line}" if calls else None


def translate(tree: ModelTree, data: Dataset) -> ModelTree:
    if not _find_calls(tree.data + tree.model, _FUNCTIONALS):
        return tree
    data_block, model_block = (
        _Translator(statements, calls, data).translate_block()
        if (calls := _find_calls(statements, _FUNCTIONALS))
        else statements
        for statements in (tree.data, tree.model)
    )
    return replace(tree, data=data_block, model=model_block)


def _get_function_name(head: Call) -> str | None:
    """Return the name of the array of values of `head`, if its arguments are all variables."""
    if head.arguments and all(isinstance(argument, Reference) for argument in head.arguments):
        return f"_{head.name}.{head.arguments[0].name}"  # type: ignore[union-attr]
    return None


def _split_head(head: Any) -> tuple[Reference, ...]:
    """Return the array of values of the function `head`, and then its arguments."""
    return replace(head.arguments[0], name=_get_function_name(head)), *head.arguments


def _declare_bound(variable: Reference) -> Stochastic:
    return Stochastic(variable, Call("_bound", (), variable.position), None)


class _Translator:
    def __init__(self, statements: Sequence[Statement], calls: list[Call], data: Dataset) -> None:
        from jagslite.library import functionals  # noqa: F401  (it registers the internal names)

        self._statements = tuple(statements)
        nodes = list(iterate_nodes(statements))
        heads = [node.head for node in nodes if isinstance(node, FunctionDefinition)]
        defined = {(_get_function_name(head), len(head.arguments)) for head in heads}
        functions = [self._validate_call(call, defined) for call in calls]
        self._signatures = {(_get_function_name(f), len(f.arguments)) for f in functions}
        self._time_names = {time.name for f in functions for time in _split_head(f)[2:]}
        self._block = Reference(_BLOCK_NAME, None, calls[0].position)
        self._scalars = {_BLOCK_NAME: self._block}  # the bound variables that have no index
        self._declared: set[tuple[object, str]] = set()
        arguments = {x.name: x for f in functions for x in _split_head(f)[1:]}
        targets = {n.target.name for n in nodes if isinstance(n, Deterministic | Stochastic)}
        for name in sorted(arguments.keys() & (targets | data.values.keys())):
            raise ModelError(
                f"`{name}` is the argument of a function, so it cannot also be "
                + ("defined" if name in targets else "given in the data"),
                arguments[name].position,
                "Use another name for one of them.",
            )
        for head in [*heads, *functions]:
            if (_get_function_name(head), len(head.arguments)) in self._signatures:
                _, variable, *times = _split_head(head)
                scalars = [*times, *[variable] * (variable.indices is None)]
                self._scalars |= {x.name: replace(x, indices=None) for x in scalars}

    @staticmethod
    def _validate_call(call: Call, defined: set[tuple[str | None, int]]) -> Call:
        """Return the function that `call` takes as an argument."""
        usage, arity, index, function_arity = _FUNCTIONALS[call.name]
        function = call.arguments[index] if len(call.arguments) == arity else None
        if not (
            isinstance(function, Call)
            and len(function.arguments) == function_arity
            and _get_function_name(function)
        ):
            raise ModelError(f"`{call.name}` is written `{usage}`", call.position)
        if (_get_function_name(function), function_arity) not in defined:
            raise ModelError(
                f"`{format_expression(function)}` is not defined",
                function.position,
                "Define it, as in "
                + ("`F(x) <- x * x`." if function_arity == 1 else "`D(C[1], t) <- -k * C[1]`."),
            )
        return function

    def translate_block(self) -> tuple[Statement, ...]:
        block = rewrite_tree(ModelTree("", (), (), self._statements), self._rewrite_expression)
        declarations = map(_declare_bound, self._scalars.values())
        return *self._translate_definitions(block.model, None), *declarations

    def _rewrite_expression(self, node: Any) -> Any:
        if isinstance(node, Reference) and node.name in self._time_names and node.indices:
            return replace(node, indices=None)
        if not isinstance(node, Call) or registry.is_user_defined(node.name):
            return node
        if node.name == "piecewise" and self._time_names and len(node.arguments) == 1:
            return Call("_piecewise", (*node.arguments, self._block), node.position)
        if node.name not in _FUNCTIONALS:
            return node
        index, arguments = _FUNCTIONALS[node.name][2], node.arguments
        arguments = *arguments[:index], *_split_head(arguments[index]), *arguments[index + 1 :]
        if index:
            return Call("_ode", (*arguments, self._block), node.position)
        return Call(f"_{node.name}", arguments, node.position)

    def _translate_definitions(
        self, statements: Sequence[Statement], loop: Loop | None
    ) -> Iterator[Statement]:
        for statement in statements:
            if isinstance(statement, Loop):
                body = self._translate_definitions(statement.body, statement)
                yield replace(statement, body=tuple(body))
            elif isinstance(statement, FunctionDefinition) and (
                (_get_function_name(statement.head), len(statement.head.arguments))
                in self._signatures
            ):
                values, variable, *_ = _split_head(statement.head)
                if loop and loop.counter not in {r.name for r in find_references(variable)}:
                    raise ModelError(
                        f"`{format_expression(statement.head)}` is defined again for each value "
                        f"of `{loop.counter}`",
                        variable.position,
                        f"Index `{variable.name}` by `{loop.counter}`, here and wherever it is "
                        "used, or move the definition out of the loop.",
                    )
                yield Deterministic(values, statement.value)
                key = loop, format_expression(variable)
                if variable.name not in self._scalars and key not in self._declared:
                    self._declared.add(key)
                    yield _declare_bound(variable)
            else:
                yield statement
