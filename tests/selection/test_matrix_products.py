"""A data matrix that the graph keeps intact gives the regression of its expanded products."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jagslite
from jagslite import data as data_files
from jagslite.errors import ModelError
from jagslite.graph.build import build_graph
from jagslite.graph.joint import Joint
from jagslite.language import parse
from jagslite.library.matrix_products import keep_matrices_intact, multiply_row
from jagslite.planner.analysis.spike_slab import recognize_regression

rng = np.random.default_rng(0)
X = rng.normal(size=(30, 70))
DATA = {"X": X, "W": X[::-1], "y": 3 * X[:, 4] + rng.normal(size=30), "order": np.arange(70, 0, -1)}


def build_text(predictor):
    return f"""model {{ a ~ dnorm(0, 1)
    for (j in 1:70) {{ g[j] ~ dbern(0.05); b[j] ~ dnorm(0, 1); beta[j] <- g[j] * b[j] }}
    for (i in 1:30) {{ eta[i] <- {predictor}; y[i] ~ dnorm(eta[i], 1) }}
    product <- X %*% beta }}"""


@pytest.mark.parametrize(
    "predictor",
    [
        "a + inprod(X[i, ], beta)",
        "i + inprod(beta[1:70], X[i, 1:70])",
        "a + X[i, ] %*% (2 * beta)",
        "a + product[31 - i]",
        "a + inprod(X[i, ] - 1, beta[order])",
        "a + i * inprod(X[i, ], beta) + inprod(W[i, ], beta)",
        "a + inprod(X[i, ], beta + a) + beta[2]",
    ],
)
@pytest.mark.parametrize("has_missing_response", [False, True])
def test_intact_matrix_gives_the_expanded_regression(predictor, has_missing_response):
    y = np.where(has_missing_response & (np.arange(30) == 3), np.nan, DATA["y"])
    regressions = []
    for context in (nullcontext(), keep_matrices_intact()):
        with context, np.errstate(all="ignore"):
            graph = build_graph(parse(build_text(predictor)), data_files.load(DATA | {"y": y}), 0)
            regressions.append(recognize_regression(Joint(graph), 10))
    assert multiply_row.code in graph.dag.code[: len(graph.dag)]
    expected, actual = regressions
    assert_allclose(actual.columns, expected.columns, atol=1e-12)
    assert_allclose(actual.offset.values, expected.offset.values)


def test_nodes_that_read_an_intact_matrix_are_drawn():
    data = {"X": X * (np.arange(70) != 9), "y": DATA["y"]}
    text = build_text("a + inprod(X[i, ], beta)")
    fit = jagslite.variational(text, data, seed=1, method="mean_field")
    draws = fit.draws(20, monitor=["a", "beta", "eta", "product"])
    assert_allclose(draws["product"], draws["beta"] @ data["X"].T, atol=1e-12)
    assert_allclose(draws["eta"], draws["a"].reshape(-1, 1) + draws["product"], atol=1e-12)
    assert fit.pip[[4, 9]] == pytest.approx([1, 0.05])


@pytest.mark.parametrize(
    ("predictor", "entry", "message"),
    [
        ("exp(product[i])", 1, "must multiply|several indicators"),
        ("a * product[i]", 1, "must multiply one"),
        ("product[i]", np.inf, "infinite"),
        ("product[i]", np.nan, "missing"),
    ],
)
def test_unsupported_products_raise_model_error(predictor, entry, message):
    data = {"X": np.where(X[0, 0] == X, entry, X), "y": DATA["y"]}
    with pytest.raises((ModelError, jagslite.DataError), match=message):
        jagslite.variational(build_text(predictor), data)
