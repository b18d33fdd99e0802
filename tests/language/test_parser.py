import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jagslite import resources
from jagslite.errors import LimitError, ModelSyntaxError, ModelWarning, UsageError
from jagslite.language import format_expression, parse, parse_reference, parse_text
from jagslite.language.parser import MAX_NESTING_DEPTH
from jagslite.language.tree import Call, Deterministic, Loop

LINEAR_MODEL = """# a straight line
model {
  for (i in 1:N) {
    y[i] ~ dnorm(a + b * x[i], tau) /* a precision,
    not a variance */ }
  tau <- pow(sigma, -2)
}
"""


def parse_expression(text):
    return parse(f"model {{ a <- {text} }}").model[0].value


def format_prefix_notation(expression):
    if isinstance(expression, Call):
        return f"({expression.name} {' '.join(map(format_prefix_notation, expression.arguments))})"
    return format_expression(expression)


def format_statements(statements):
    lines = []
    for statement in statements:
        if isinstance(statement, Loop):
            lines.append(
                (
                    statement.counter,
                    format_expression(statement.values),
                    format_statements(statement.body),
                )
            )
        elif isinstance(statement, Deterministic):
            lines.append(
                f"{format_expression(statement.target)} <- {format_expression(statement.value)}"
            )
        else:
            lines.append(
                f"{format_expression(statement.target)} ~ "
                f"{format_expression(statement.distribution)}"
            )
    return lines


@pytest.mark.parametrize(
    ("text", "tree"),
    [
        ("1 - 2 - 3", "(- (- 1 2) 3)"),
        ("1 / 2 * 3 + 4", "(+ (* (/ 1 2) 3) 4)"),
        ("-2^2", "(- (^ 2 2))"),
        ("2^3**2", "(^ 2 (^ 3 2))"),
        ("2^-1*4", "(* (^ 2 (- 1)) 4)"),
        ("1:n+1", "(+ (: 1 n) 1)"),
        ("2*1:3", "(* 2 (: 1 3))"),
        ("-1:2", "(: (- 1) 2)"),
        ("A * B %*% C", "(* A (%*% B C))"),
        ("a %% b %/% 1:2", "(%/% (%% a b) (: 1 2))"),
        ("a || b && !c == d", "(|| a (&& b (! (== c d))))"),
        ("a < -1", "(< a (- 1))"),
        ("a != +b", "(!= a b)"),
        ("1\n-2", "(- 1 2)"),
        ("c(1., .5, 007, 1e3, 1.E-2, .5e+1)", "(c 1 0.5 7 1000 0.01 5)"),
        ("f\n(T, I, for, var, data, model.id)", "(f T I for var data model.id)"),
    ],
)
def test_expression_parses_with_expected_precedence(text, tree):
    assert format_prefix_notation(parse_expression(text)) == tree


def test_tree_nodes_record_positions():
    loop, precision = parse(LINEAR_MODEL).model
    mean = loop.body[0].distribution.arguments[0]
    positions = [part.position[1:3] for part in (loop, loop.body[0].target, mean, precision.target)]
    assert positions == [(3, 3), (4, 5), (4, 20), (6, 3)]


def test_declarations_and_data_block_are_parsed():
    tree = parse("var x[2, N + 1], s; data { N <- 2 } model { s = 1; x[, 1] ~ dflat() }")
    assert [format_expression(name) for name in tree.declarations] == ["x[2,N + 1]", "s"]
    assert format_statements(tree.data) == ["N <- 2"]
    assert format_statements(tree.model) == ["s <- 1", "x[,1] ~ dflat()"]


@pytest.mark.parametrize(
    ("link", "inverse"),
    [("log", "exp"), ("logit", "ilogit"), ("probit", "phi"), ("cloglog", "icloglog")],
)
def test_link_function_becomes_inverse(link, inverse):
    assert format_statements(parse(f"model {{ {link}(p[1]) <- a }}").model) == [
        f"p[1] <- {inverse}(a)"
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dnorm(0, 1) T(a,)", ("T", "a", None)),
        ("dnorm(0, 1)I(,b)", ("I", None, "b")),
        ("dnorm(0, 1) C(a, b)", ("I", "a", "b")),
        ("dnorm(0, 1) |> T(,)", ("T", None, None)),
        ("T(dnorm(0, 1), a, )", ("T", "a", None)),
        ("I(dnorm(0, 1), , b)", ("I", None, "b")),
    ],
)
def test_bounds_syntax_is_parsed(text, expected):
    relation, following = parse(f"model {{ y ~ {text} T <- 1 }}").model
    kind, lower, upper = relation.bounds.kind, relation.bounds.lower, relation.bounds.upper
    assert (kind, lower and lower.name, upper and upper.name) == expected
    assert format_statements([relation, following]) == ["y ~ dnorm(0, 1)", "T <- 1"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffmodel { a <- 1 } # no line end",
        "model line; { a <- 1 }",
        "model line;\nvar a;\n{ a <- 1 }",
        "model; { a <- 1;; };",
        "model line { a <- +1 }",
        "var a; var b; data {} model { a <- 1 }",
        "model { a <- 1 } data {}",
    ],
)
def test_syntax_extensions_are_accepted(text):
    assert format_statements(parse(text).model) == ["a <- 1"]


def test_loop_body_may_be_empty_or_unbraced():
    tree = parse("model { for (i in v) {}; for (j in 1:2) a[j] <- j  b <- 2 }")
    assert format_statements(tree.model) == [("i", "v", []), ("j", "1:2", ["a[j] <- j"]), "b <- 2"]


def test_typographic_characters_are_replaced_with_warning():
    with pytest.warns(ModelWarning, match="line 2"):
        tree = parse("model { # −\n y ∼ dnorm(−1,\xa01E−1) eﬀect ← 2 ∗ yˆ2 }")
    assert format_statements(tree.model) == ["y ~ dnorm(-1, 0.1)", "effect <- 2 * y^2"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_encoding_and_line_ends_do_not_change_tree(tmp_path, line_end, encoding):
    path = tmp_path / "line.bug"
    path.write_bytes(
        LINEAR_MODEL.replace("straight", "café –").replace("\n", line_end).encode(encoding)
    )
    tree = parse(path)
    assert format_statements(tree.model) == format_statements(parse(LINEAR_MODEL).model)
    assert tree.model[1].target.position[1:] == (6, 3, str(path))


def test_unreadable_model_file_raises(tmp_path):
    (tmp_path / "line.bug").write_text(LINEAR_MODEL, encoding="utf-16")
    with pytest.raises(ModelSyntaxError, match="UTF-8"):
        parse(str(tmp_path / "line.bug"))
    with pytest.raises(UsageError, match=r"no model file[\s\S]*Did you mean `line.bug`"):
        parse(str(tmp_path / "lines.bug"))
    with pytest.raises(UsageError, match="cannot read"):
        parse(tmp_path)
    with pytest.raises(UsageError, match="not int"):
        parse(3)


def test_long_sum_counts_as_one_nesting_level():
    text = " + ".join(f"b[{j}] * x[{j}] - 1" for j in range(1, 3000))
    assert format_expression(parse_expression(text)) == text


@pytest.mark.parametrize(
    ("opening", "closing"), [("exp(", ")"), ("v[", "]"), ("-", ""), ("2^", ""), ("1 + (", ")")]
)
def test_excessive_nesting_raises_limit_error(opening, closing):
    def build_nested_text(depth):
        return opening * depth + "x + 1" * (closing != "") + "x" * (closing == "") + closing * depth

    assert format_expression(
        parse_expression(build_nested_text(MAX_NESTING_DEPTH - 1))
    ) == build_nested_text(MAX_NESTING_DEPTH - 1)
    with pytest.raises(LimitError, match=str(MAX_NESTING_DEPTH)):
        parse_expression(build_nested_text(5000))


def test_nested_loops_count_towards_the_limit():
    with pytest.raises(LimitError):
        parse_text("model {" + "for (i in 1:2) {" * 2000 + "}" * 2001)


def test_monitor_name_parses_as_reference():
    assert format_expression(parse_reference(" b[2, , 1:3] ")) == "b[2,,1:3]"
    assert parse_reference("data").indices is None


@pytest.mark.parametrize("text", ["", "b[", "a b", "a + 1", "log(a)", "a <- 1 b", "a <- 1 } #"])
def test_invalid_monitor_name_raises(text):
    with pytest.raises(UsageError, match="does not name a node"):
        parse_reference(text)


def test_parser_is_thread_safe():
    texts = [f"model {{ {'b <- 1 ' * 200} a <- {n} }}" for n in range(20)]
    with ThreadPoolExecutor(4) as pool:
        assert [tree.model[-1].value.value for tree in pool.map(parse, texts)] == list(range(20))


def test_parser_tolerates_corrupt_or_unwritable_cache(tmp_path):
    program = """
import os, pathlib
from jagslite.language import parser
cache = pathlib.Path(os.environ["JAGSLITE_CACHE"], "parser.lark-cache")
def check_parser():
    parser._load_parser_and_lexer.cache_clear()
    assert parser.parse("model { a <- 2 }").model[0].value.value == 2
check_parser()
content = cache.read_bytes()
for size in 0, len(content) // 2:
    cache.write_bytes(content[:size])
    check_parser()
    assert cache.stat().st_size > len(content) // 2
os.environ["JAGSLITE_CACHE"] = str(cache / "under a file")
check_parser()
"""
    environment = os.environ | {"JAGSLITE_CACHE": str(tmp_path / "new")}
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")


def test_grammar_file_is_shipped():
    assert (resources.folder("grammar") / "bugs.lark").is_file()
