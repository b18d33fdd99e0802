"""A data name that differs from the model's name only in case is reported as such."""

import pytest

from jagslite.data import load
from jagslite.errors import DataError, DataWarning, ModelError
from jagslite.graph.build import build_graph, check_unused_data
from jagslite.language import parse_text


def build_and_check(text, data):
    check_unused_data(build_graph(parse_text(text), load(data), 0))


@pytest.mark.parametrize("column", [[1.5, 2.5], ["12%", "15%"]], ids=["numbers", "unreadable"])
@pytest.mark.parametrize(
    "text",
    [
        "model { for (i in 1:length(mass)) { mass[i] ~ dnorm(0, 1) } }",
        "model { for (i in 1:2) { mass[i] ~ dnorm(0, 1); residual[i] <- mass[i] - 1 } }",
        "model { for (i in 1:2) { y[i] ~ dnorm(mass[i], 1) } }",
        "model { for (i in 1:2) { mass[i] ~ dnorm(mean(other), 1) }; other ~ dexp(1) }",
        "data { n <- length(mass) } model { for (i in 1:n) { mass[i] ~ dnorm(0, 1) } }",
        "var b[length(mass)]; model { b[1] ~ dnorm(0, 1) }",
    ],
)
def test_case_mismatch_raises(text, column):
    with pytest.raises(DataError, match=r"line 1: `mass` has no data.*`Mass`.*only in case"):
        build_and_check(text, {"Mass": column})


def test_first_of_several_mismatches_is_reported():
    with pytest.raises(DataError, match="only in case"):
        build_and_check("model { for (i in 1:n) { y[i] ~ dexp(x[i]) } }", {"N": 1, "X": 1, "Y": 1})


def test_latent_parent_of_observed_node_only_warns():
    text = "model { for (i in 1:2) { z[i] ~ dnorm(0, 1); y[i] ~ dnorm(z[i], 1) } }"
    with pytest.warns(DataWarning, match="`Z` differs only in case from `z`"):
        build_and_check(text, {"Z": [1, 2], "y": [1, 2]})


@pytest.mark.filterwarnings("error")
def test_model_may_use_both_spellings():
    build_and_check("model { n ~ dbin(0.5, N) }", {"N": 3})


def test_unrelated_error_is_not_replaced():
    with pytest.raises(ModelError, match="`rate` is neither defined"):
        build_and_check("model { n ~ dpois(rate) }", {"N": 3})
