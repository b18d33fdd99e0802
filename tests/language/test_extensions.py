import pytest

import jagslite
from jagslite.errors import ModelSyntaxError
from jagslite.language import format_expression, parse
from jagslite.language.tree import Conditional, FunctionDefinition


def parse_value(text, **options):
    return parse(f"model {{ a <- {text} }}", **options).model[0].value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("r + 1:n", "(r + 1):n"),
        ("x[1:k - 1, 2]", "x[1:(k - 1),2]"),
        ("sum(x[2 * i - 1:2 * i])", "sum(x[(2 * i - 1):(2 * i)])"),
        ("(1:k) - 1", "1:k - 1"),
    ],
)
def test_colon_can_bind_loosest(text, expected):
    assert format_expression(parse_value(text, colon_binds_loosest=True)) == expected


def test_argument_names_align_with_arguments():
    assert parse_value("f(1, b = x == 2, 3)").argument_names == (None, "b", None)
    assert parse_value("f(1, x == 2)").argument_names == ()


@pytest.mark.parametrize("text", ["f(1, b = 2)", "(A %*% x)[1,] + 1", "a > 0 & (b | c)"])
def test_extended_expression_is_formatted_as_written(text):
    assert format_expression(parse_value(text)) == text


def test_left_side_that_is_no_link_defines_function():
    tree = parse("model { D(C[1], t) <- -C[1]  F(x) <- x  log(a) <- 1 }")
    assert [isinstance(item, FunctionDefinition) for item in tree.model] == [True, True, False]
    assert format_expression(tree.model[0].head) == "D(C[1], t)"


def test_else_belongs_to_nearest_if():
    [outer] = parse("model { if (a) if (b) x <- 1 else { x <- 2; y <- 3 } }").model
    assert isinstance(outer, Conditional)
    assert (len(outer.alternative), len(outer.body[0].alternative)) == (0, 2)


def test_else_is_a_name_in_model_without_if():
    assert parse("model { else <- 1 }").is_jags_syntax


def test_irregular_text_is_read_and_recorded():
    tree = parse("model {\n a[1]< -b < -1\n log(c) < - 2\n}\n}")
    assert [format_expression(item.value) for item in tree.model] == ["b < -1", "exp(2)"]
    assert tree.repairs == ("`< -` on line 2", "`< -` on line 3", "the surplus `}` on line 5")


@pytest.mark.parametrize(
    "wrapper", ["code <- nimbleCode(%s)", "nimbleCode(%s);", "m = nimble::nimbleCode(\n%s\n)", "%s"]
)
def test_wrapper_is_removed(wrapper):
    tree = parse(wrapper % "{ data <- 1 }")
    assert tree.model[0].target.name == "data"
    assert (tree.nimble_wrapper is None) == (wrapper == "%s")


def test_untranslated_function_definition_is_an_error():
    with pytest.raises(ModelSyntaxError, match="Only the links"):
        jagslite.Model("model { sqrt(y) <- 1 }")
