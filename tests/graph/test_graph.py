"""Inspection of the graph, and its size limits."""

import tracemalloc

import numpy as np
import pytest

from jagslite.errors import LimitError, ModelError, UsageError
from tests.graph.models import build_model, evaluate_node

BODY = """for (i in 1:3) {
  y[i] ~ dnorm(mu[i], 1) T(low,)
  mu[i] <- b[z[i]] * x[i]
  z[i] ~ dcat(w) }
w[1:2] ~ ddirch(c(1, 1))
for (k in 1:2) { b[k] ~ dnorm(0, length(x)) }"""


@pytest.fixture(scope="module")
def graph():
    return build_model(BODY, {"y": [1, None, 2], "x": [1, 2, 3], "low": 0}).graph


@pytest.mark.parametrize(
    ("name", "kind", "line", "parents", "children"),
    [
        ("y[1]", "observed", 2, "mu[1] low", ""),
        ("y[2]", "stochastic", 2, "mu[2] low", ""),
        ("mu[3]", "deterministic", 3, "b[1] b[2] z[3] x[3]", "y[3]"),
        ("z[1]", "stochastic", 4, "w[1] w[2]", "mu[1]"),
        ("w", "stochastic", 5, "", "z[1] z[2] z[3]"),
        ("b[2]", "stochastic", 6, "", "mu[1] mu[2] mu[3]"),
        ("x[2]", "data", None, "", "mu[2]"),
    ],
)
def test_node_has_its_kind_line_parents_and_children(graph, name, kind, line, parents, children):
    node = graph[name]
    assert (node.kind, node.line) == (kind, line)
    assert (set(node.parents), set(node.children)) == (set(parents.split()), set(children.split()))


def test_element_selects_its_multivariate_node(graph):
    assert graph["w[2]"].name == "w[1:2]"


def test_counts_gives_the_number_of_each_kind(graph):
    assert graph.counts() == {"observed": 2, "stochastic": 7, "deterministic": 3}


def test_dpick_node_is_stochastic():
    assert build_model("a ~ dpick(0.5, 1, 2)").graph["a"].kind == "stochastic"


@pytest.mark.parametrize(("name", "pattern"), [("mu", "several nodes"), ("Mu[1]", "mean `mu`")])
def test_invalid_node_name_raises(graph, name, pattern):
    with pytest.raises(UsageError, match=pattern):
        graph[name]


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("for (i in 1:1e9) { a[i] ~ dnorm(0, 1) }", "1,000,000,000 iterations"),
        ("for (i in 1:1e5) { for (j in 1:1e5) { a[i,j] <- 1 } }", "10,000,000,000 iterations"),
        ("a[1e9] <- 1", "`a` would have 1,000,000,000 elements"),
        ("a[1e5,1e5] <- 1", "`a` would have 10,000,000,000 elements"),
        ("a <- sum(1:1e10)", "this range"),
        ("a <- rep(1, 1e12)", "this array"),
        ("M <- t(t(1:2)) %*% t(1:2) a <- sum(M[rep(1, 1e5), rep(1, 1e5)])", "10,000,000,000"),
        ("v <- 1:1e5 for (i in 1:1e5) { a[i] <- sum(v[1:i]) }", "5,000,050,000"),
        ("v <- 1:1e5 for (i in 1:1e5) { a[i] <- sum(c(v, i)) }", "10,000,100,000"),
        ("v <- 1:1e5 a <- t(t(v)) %*% t(v)", "operands"),
        (f"a[{','.join('1' * 70)}] <- 1", "70 dimensions"),
        ("a <- " + "abs(" * 2000 + "1" + ")" * 2000, "nest more than"),
        ("".join(f"a{k + 1} <- a{k} " for k in range(900)) + "a0 <- a900", "cycle"),
    ],
    ids=lambda text: text[:30],
)
def test_size_limit_raises_before_allocation(body, pattern):
    build_model("a <- rep(sum(1:2), 2)")  # loads the compiled functions
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match=f"(?s)line 1: .*{pattern}"):
            build_model(body)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "".join(f"b{k} <- b{k - 1} + 1 " for k in range(3000, 0, -1)) + "b0 <- 0 a <- b3000",
            3000,
        ),
        (
            "".join(f"b[{k}] <- b[{k + 1}] + 1 " for k in range(1, 900)) + "b[900] <- 1 a <- b[1]",
            900,
        ),
        ("b[1] ~ dbern(1) for (i in 2:1e5) { b[i] <- b[i-1] + 1 } a <- b[1e5]", 1e5),
        ("a <- " + " + ".join(["1"] * 3000), 3000),
        ("a <- " + "abs(" * 145 + "-2" + ")" * 145, 2),
        ("v <- 1:2 a <- " + "v[" * 145 + "2" + "]" * 145, 2),
        ("".join(f"for (i{k} in 1:1) {{" for k in range(145)) + "a <- 2" + "}" * 145, 2),
    ],
    ids=lambda text: str(text)[:30],
)
def test_long_and_deep_models_run(body, expected):
    np.testing.assert_equal(evaluate_node(body), expected)


@pytest.mark.parametrize("length", [1, 2, 3, 20])
def test_cycle_of_any_length_raises(length):
    with pytest.raises(ModelError, match="has a cycle"):
        build_model(" ".join(f"a{k} <- a{(k + 1) % length} + 1" for k in range(length)))
