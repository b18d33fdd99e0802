"""Formats an expression as BUGS text, with only the necessary parentheses."""

import math
from itertools import zip_longest

from jagslite.language.tree import Call, Expression, Number, Reference

_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SPECIAL, _RANGE, _NEGATION, _POWER, _ATOM = range(11)
_BINARY = {
    "||": _OR,
    "|": _OR,
    "&&": _AND,
    "&": _AND,
    **dict.fromkeys(["<", "<=", ">", ">=", "==", "!="], _COMPARISON),
    "+": _SUM,
    "-": _SUM,
    "*": _PRODUCT,
    "/": _PRODUCT,
    ":": _RANGE,
    "^": _POWER,
}
_PREFIX = {"!": _NOT, "-": _NEGATION}


def format_expression(expression: Expression) -> str:
    """Return `expression` as BUGS text."""
    if isinstance(expression, Number):
        return (
            "1e999"
            if expression.value == math.inf
            else repr(float(expression.value)).removesuffix(".0")
        )
    if isinstance(expression, Reference):
        if expression.indices is None:
            return expression.name
        indices = [
            "" if index is None else format_expression(index) for index in expression.indices
        ]
        return f"{expression.name}[{','.join(indices)}]"

    name, arguments, precedence = expression.name, expression.arguments, _get_precedence(expression)
    if name == "[":
        return f"({format_expression(arguments[0])}){format_expression(arguments[1])}"
    if precedence == _ATOM:
        texts = [
            (f"{argument_name} = " if argument_name else "") + format_expression(argument)
            for argument, argument_name in zip_longest(arguments, expression.argument_names)
        ]
        return f"{name}({', '.join(texts)})"
    if len(arguments) == 1:
        return name + _format_operand(arguments[0], precedence)
    if precedence == _POWER:
        return f"{_format_operand(arguments[0], _ATOM)}^{_format_operand(arguments[1], _NEGATION)}"
    if precedence in (_COMPARISON, _RANGE):
        operator = name if precedence == _RANGE else f" {name} "
        return operator.join(_format_operand(argument, precedence + 1) for argument in arguments)

    # Iterative, because a left-associative sum may be thousands of terms deep.
    tail = []
    while isinstance(expression, Call) and _get_precedence(expression) == precedence:
        tail.append(
            f" {expression.name} {_format_operand(expression.arguments[1], precedence + 1)}"
        )
        expression = expression.arguments[0]
    return _format_operand(expression, precedence) + "".join(reversed(tail))


def _format_operand(expression: Expression, min_precedence: int) -> str:
    text = format_expression(expression)
    return text if _get_precedence(expression) >= min_precedence else f"({text})"


def _get_precedence(expression: Expression) -> int:
    if isinstance(expression, Number) and expression.value < 0:
        return _NEGATION
    if isinstance(expression, Call) and len(expression.arguments) == 1:
        return _PREFIX.get(expression.name, _ATOM)
    if isinstance(expression, Call) and len(expression.arguments) == 2:
        return _SPECIAL if expression.name[0] == "%" else _BINARY.get(expression.name, _ATOM)
    return _ATOM
