import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jagslite.errors import Position
from jagslite.language import format_expression, parse
from jagslite.language.tree import Call, Number, Reference

POSITION = Position("", 1, 1)
OPERATORS = ["||", "&&", "<", "==", ">=", "+", "-", "*", "/", "%*%", "%%", ":", "^"]


def build_node_strategy(kind, *fields):
    return st.builds(kind, *fields, st.just(POSITION))


def extend_strategy(children):
    indices = st.lists(st.none() | children, min_size=1, max_size=3).map(tuple)
    return st.one_of(
        build_node_strategy(Call, st.sampled_from(OPERATORS), st.tuples(children, children)),
        build_node_strategy(Call, st.sampled_from("-!"), st.tuples(children)),
        build_node_strategy(Call, st.just("f"), st.lists(children, max_size=3).map(tuple)),
        build_node_strategy(Reference, st.just("x"), indices),
    )


def convert_to_tuples(node):
    if isinstance(node, Call):
        return node.name, *map(convert_to_tuples, node.arguments)
    if isinstance(node, Reference):
        return node.name, node.indices and list(map(convert_to_tuples, node.indices))
    return node and node.value


def parse_expression(text):
    return parse(f"model {{ a <- {text} }}").model[0].value


LEAVES = build_node_strategy(Number, st.floats(min_value=0)) | build_node_strategy(
    Reference, st.just("a"), st.none()
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.recursive(LEAVES, extend_strategy, max_leaves=12))
def test_formatted_expression_round_trips(expression):
    assert convert_to_tuples(parse_expression(format_expression(expression))) == convert_to_tuples(
        expression
    )


@pytest.mark.parametrize("text", ["a - (b - c)", "(-a)^2", "1:(N - 1)", "f(x[i,], 0.5) * -b"])
def test_formatting_omits_redundant_parentheses(text):
    assert format_expression(parse_expression(f"(({text}))")) == text
