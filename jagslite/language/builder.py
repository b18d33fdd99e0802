"""Builds the syntax tree as the parser reduces: one method for each rule of the grammar."""

from typing import Any, Literal, NamedTuple

from jagslite.errors import ModelSyntaxError
from jagslite.language.extensions import build_random_link_error
from jagslite.language.lexer import Token
from jagslite.language.tree import (
    INVERSE_LINKS,
    Bounds,
    Call,
    Conditional,
    Deterministic,
    Expression,
    FunctionDefinition,
    Loop,
    Number,
    Reference,
    Statement,
    Stochastic,
)


class Section(NamedTuple):
    kind: Literal["var", "data", "model"]
    items: tuple[Any, ...]


def _build_bounds(keyword: Token, lower: Expression | None, upper: Expression | None) -> Bounds:
    # OpenBUGS spells WinBUGS's I(,) as C(,).
    return Bounds("T" if keyword.value == "T" else "I", lower, upper, keyword.position)


def _build_stochastic(
    left: Reference | Call, distribution: Call, bounds: Bounds | None
) -> Stochastic:
    if isinstance(left, Reference):
        return Stochastic(left, distribution, bounds)
    match left:
        case Call(name, [Reference() as target], _, ()) if name in INVERSE_LINKS:
            return Stochastic(target, distribution, bounds, left)
    raise build_random_link_error(left)


def _get_statements(body: Statement | tuple[Statement, ...]) -> tuple[Statement, ...]:
    return body if isinstance(body, tuple) else (body,)


class TreeBuilder:
    """Lark callbacks, named after the grammar's rules. Stateless, so threads share one parser."""

    def start(self, children: list[Section | None]) -> list[Section]:
        return [child for child in children if child]

    def declarations(self, children: list[Reference]) -> Section:
        return Section("var", tuple(children))

    def data(self, children: list[tuple[Statement, ...]]) -> Section:
        return Section("data", children[0])

    def model(self, children: list[Any]) -> Section:
        return Section("model", children[-1])

    bare_model = model

    def model_header(self, children: list[Token | None]) -> None:
        return None

    def block(self, children: list[Any]) -> tuple[Any, ...]:
        return tuple(children)

    indices = arguments = block

    def loop(self, children: list[Any]) -> Loop:
        keyword, counter, values, body = children
        return Loop(counter.value, values, _get_statements(body), keyword.position)

    def conditional(self, children: list[Any]) -> Conditional:
        keyword, condition, body, alternative = children
        return Conditional(
            condition, _get_statements(body), _get_statements(alternative or ()), keyword.position
        )

    def deterministic(self, children: list[Any]) -> Deterministic:
        return Deterministic(*children)

    def linked(self, children: list[Any]) -> Deterministic | FunctionDefinition:
        head, value = children
        if head.name not in INVERSE_LINKS:
            return FunctionDefinition(head, value)
        match head:
            case Call(_, [Reference() as target], position, ()):
                return Deterministic(target, Call(INVERSE_LINKS[head.name], (value,), position))
        raise ModelSyntaxError(
            f"the link `{head.name}` on the left of `<-` takes one node",
            head.position,
            f"Write `{head.name}(p) <- ...`, and move any arithmetic to the right side.",
        )

    def stochastic(self, children: list[Any]) -> Stochastic:
        return _build_stochastic(children[0], children[1], None)

    def bounded(self, children: list[Any]) -> Stochastic:
        target, distribution, keyword, lower, upper = children
        return _build_stochastic(target, distribution, _build_bounds(keyword, lower, upper))

    def wrapped(self, children: list[Any]) -> Stochastic:
        target, keyword, distribution, lower, upper = children
        return _build_stochastic(target, distribution, _build_bounds(keyword, lower, upper))

    def binary(self, children: list[Any]) -> Call:
        left, operator, right = children
        return Call(operator.value, (left, right), operator.position)

    def power(self, children: list[Any]) -> Call:
        base, operator, exponent = children
        return Call("^", (base, exponent), operator.position)

    def prefix(self, children: list[Any]) -> Expression:
        operator: Token = children[0]
        operand: Expression = children[1]
        if operator.value == "+":
            return operand
        return Call(operator.value, (operand,), operator.position)

    def number(self, children: list[Token]) -> Number:
        return Number(float(children[0].value), children[0].position)

    def reference(self, children: list[Any]) -> Reference:
        name, indices = children
        return Reference(name.value, indices, name.position)

    declaration = reference

    def call(self, children: list[Any]) -> Call:
        name, *arguments = filter(None, children)
        for item in arguments:
            if type(item) is tuple:
                break
        else:
            return Call(name.value, tuple(arguments), name.position)
        pairs = [item if isinstance(item, tuple) else (None, item) for item in arguments]
        names, values = zip(*pairs, strict=True)
        return Call(name.value, values, name.position, names)

    def named_argument(self, children: list[Any]) -> tuple[str, Expression]:
        return children[0].value, children[1]

    def indexed(self, children: list[Any]) -> Call:
        value, indices = children
        return Call("[", (value, Reference("", indices, value.position)), value.position)
