"""The semantics of arrays, loops, data blocks and observed nodes."""

import numpy as np
import pytest
from scipy import stats

import jagslite
from tests.graph.models import assert_mean, build_model, evaluate_node, sample_node

pytestmark = pytest.mark.filterwarnings("error", "ignore::jagslite.errors.DataWarning")
NA = np.nan
DATA = {"M": [[1, 2, 3], [4, 5, 6]], "v": [10, 20, 30], "k": [3, 1, 2], "n": 4, "C": [[7], [8]]}

VALUES = [
    # Order and recurrences
    ("a <- b + 1  b <- 2 * n", 9),
    ("a[1] <- 1 for (i in 2:5) { a[i] <- sum(a[1:(i-1)]) }", [1, 1, 2, 4, 8]),
    ("for (i in 1:3) { a[i] <- 2 * a[i+1] } a[4] <- 1", [8, 4, 2, 1]),
    ("a[1] <- 1 for (i in 1:2) { b[i] <- a[i] + 1  a[i+1] <- 3 * b[i] }", [1, 6, 21]),
    ("x[1] <- 1 x[2] <- 2 x[3] <- sum(a) a <- 2 * x[1:2]", [2, 4]),
    ("a <- 2 * x[1:2] x[1] <- 1 x[2] <- 2 x[3] <- sum(a)", [2, 4]),
    # Storage, sizes and dropped extents
    ("a <- c(M)", [1, 4, 2, 5, 3, 6]),
    ("a <- n[1] + n[]", 8),
    ("a[3] <- 1", [NA, NA, 1]),
    ("a <- t(M)", [[1, 4], [2, 5], [3, 6]]),
    ("for (i in 1:2) { a[i,] <- i * v }", [[10, 20, 30], [20, 40, 60]]),
    ("a <- M[1,] + v", [11, 22, 33]),
    ("a <- M[,1:1] + C", [8, 12]),
    ("a <- dim(M[1,])", [1, 3]),
    ("b[4] <- 1  a <- length(b)", 4),
    # Indices
    ("a <- M[c(2,1,2), c(3,1)]", [[6, 4], [3, 1], [6, 4]]),
    ("a <- v[k[k[k[1]]]]", 10),
    ("a <- v[M[c(1,1),2:3]]", [20, 20, 30, 30]),
    ("for (i in 1:3) { a[k[i]] <- i }", [2, 3, 1]),
    ("a[c(3,1)] <- c(5, 6)", [6, NA, 5]),
    ("a <- v[n / 2]", 20),
    ("a <- v[0.1 * 30]", 30),
    ("z ~ dcat(c(0, 1)) a <- M[z, 2:3]", [5, 6]),
    ("z ~ dcat(c(0, 1)) a <- M[z, z + 1] + v[k[z]]", 16),
    ("z ~ dcat(c(0, 1)) a[1] <- 4 a[2] <- 5 a[3] <- a[z]", [4, 5, 5]),
    ("z ~ dbern(1) a <- v[round(1.6 * z)]", 20),
    # Loops
    ("for (i in c(3, 1)) { a[i] <- i }", [1, NA, 3]),
    ("for (i in M[,2:3]) { a[i] <- i }", [NA, 2, 3, NA, 5, 6]),
    ("for (i in -1:1) { a[i + 2] <- i }", [-1, 0, 1]),
    ("a <- 1 for (i in 3:2) { b[i] <- nothing(missing) }", 1),
    ("for (n in 1:2) { a[n] <- n } a[3] <- n", [1, 2, 4]),
    ("for (i in 5:5) { for (i in 1:2) { a[i] <- i } }", [1, 2]),
    ("for (i in 1:2) { for (j in i:2) { a[i,j] <- M[i,j] } }", [[1, 2], [NA, 5]]),
    ("for (i in 1:3) { a[i] <- sum(v[1:k[i]]) }", [60, 10, 30]),
    ("n ~ dpois(1) for (i in 1:(n - 2)) { a[i] <- i }", [1, 2]),
    # Extensions of JAGS 4
    ("m <- 2 for (i in 1:m) { a[i] <- i }", [1, 2]),
    ("b <- c(v, v) for (i in 1:length(b)) { a[i] <- 1 }", [1] * 6),
    ("a <- 1:(n / 2)", [1, 2]),
    ("a ~ dbin(1, n / 2)", 2),
    ("a <- c(floor(-1.5), ceiling(1.2), 7 %% 4, -7 %/% 2, !0, !n)", [-2, 2, 3, -4, 1, 0]),
    ("log(a[1:3]) <- 0 * v", [1, 1, 1]),
    ("a <- ilogit(0 * v) + exp(0 * v)", [1.5] * 3),
    ("a <- length(2 * v)", 3),
    ("a <- ifelse(n > 0, 1, sqrt(-n))", 1),
    ("a <- det(inverse.lu(M[,1:2]))", -1 / 3),
    # Observable functions without data are ordinary functions
    ("a ~ dinterval(20, v)", 1),
    ("a ~ dround(2.25, 1)", 2.2),
    ("a ~ dsum(v, k)", [13, 21, 32]),
    ("a ~ sum(v, k, 1)", 67),
]


@pytest.mark.parametrize(("body", "expected"), VALUES)
def test_deterministic_node_has_the_expected_value(body, expected):
    np.testing.assert_allclose(evaluate_node(body, DATA), expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("a <- M[3]", "has 1 index"),
        ("a <- M[]", "has 1 index"),
        ("a <- v[1,1]", "has 2 indices"),
        ("a <- v[1.5]", "whole number"),
        ("a <- sum(v[1:0])", "is empty"),
        ("v[4] <- 1", "out of range"),
        ("a[1:3] <- 0", "right side is a scalar"),
        ("a[1:2,1:2] <- c(1, 2, 3, 4)", "is a 2 by 2 matrix"),
        ("a[1] <- 1 a[1,2] <- 1", "differ in their number of indices"),
        ("a[c(1,1)] <- c(1, 2)", "more than once"),
        ("b[2] <- 1 a <- sum(b)", "never defined"),
        ("a <- 3:1", "empty"),
        ("for (i in 1:0) { b[i] <- 1 } a <- b", "has no iterations"),
        ("for (i in 1:2) { i <- 1 }", "loop counter"),
        ("z ~ dcat(k) a[z] <- 1", "must be fixed"),
        ("z ~ dcat(k) a <- v[c(z, 1)]", "must be a scalar"),
        ("z ~ dcat(c(1, 1, 1, 0)) a <- v[z]", "can be 4"),
        ("a ~ dmnorm(0, 1) T(0,)", "cannot be truncated"),
        ("a ~ dnorm(0, 1) T(v,)", "must be scalars"),
        ("b ~ dnorm(0, 1) n <- b n ~ dnorm(0, 1)", "also given in the data"),
        ("b ~ dnorm(0, 1) a <- b + n a ~ dnorm(0, 1)", "defined twice"),
        ("a <- 1 a ~ dnorm(0, 1)", "defined twice"),
    ],
)
def test_invalid_model_raises(body, pattern):
    with pytest.raises(jagslite.Error, match=f"(?s)line 1: .*{pattern}"):
        build_model(body, DATA)


def test_var_declaration_sets_array_sizes():
    assert evaluate_node("a[,2] <- v", DATA, preamble="var a[3,2];").shape == (3, 2)
    with pytest.raises(jagslite.Error, match="out of range"):
        build_model("a[3] <- 1", preamble="var a[2];")
    with pytest.raises(jagslite.Error, match="declared as a vector of length 2"):
        build_model("a <- v[1]", DATA, preamble="var v[2];")


def test_array_mixes_data_formulas_and_parameters():
    x = sample_node("a[2] <- a[1] + 1 a[3] ~ dnorm(a[2], 1)", {"a": [4, NA, NA, NA]})
    assert (x[:, :2] == [4, 5]).all() and np.isnan(x[:, 3]).all()
    assert_mean(x[:, 2], 5)


def test_data_block_defines_data():
    block = "data { z <- log(v[1]) m <- length(v) }"
    x = sample_node("z ~ dnorm(a, m) a ~ dnorm(0, 1)", DATA, preamble=block)
    assert_mean(x, 0.75 * np.log(10))


def test_data_block_is_drawn_once_from_the_seed():
    first, again = (
        build_model("a <- z", preamble="data { z ~ dnorm(0, 1) }", chains=2) for _ in "12"
    )
    assert len({*first.values("a")["a"], *again.values("a")["a"]}) == 1


@pytest.mark.parametrize(
    ("block", "body", "pattern"),
    [
        ("z <- a", "a <- 1", "`a` is neither defined"),
        ("z[1] <- 1", "z[2] <- 1", "out of range"),
        ("q ~ dnorm(0, 1) n ~ dnorm(q, 1)", "a <- q", "only run forward"),
    ],
)
def test_invalid_data_block_raises(block, body, pattern):
    with pytest.raises(jagslite.Error, match=pattern):
        build_model(body, DATA, preamble=f"data {{ {block} }}")


def test_transformed_response_is_observed():
    x = sample_node("z <- sqrt(n) z ~ dnorm(a, 1) a ~ dflat()", DATA)
    assert_mean(x, 2)


@pytest.mark.parametrize(
    "bounds_text",
    ["dpois(2) T(1, 3)", "dpois(2) I(1, 3)", "dpois(2) |> T(0.5, 3.5)", "T(dpois(2), 1, 3)"],
)
def test_truncation_includes_both_ends(bounds_text):
    assert_mean(sample_node(f"a ~ {bounds_text}")[:, None] == [1, 2, 3], [3 / 8, 3 / 8, 1 / 4])


def test_truncation_accepts_far_tails_and_empty_bounds():
    assert_mean(sample_node("a ~ dnorm(0, 1) T(40,)"), stats.truncnorm(40, np.inf).mean())
    assert_mean(sample_node("a ~ dnorm(0, 1) T(,)"), 0)


def test_dloglik_adds_to_the_log_likelihood():
    assert_mean(sample_node("a ~ dnorm(0, 1) y ~ dloglik(2 * a)"), 2)


def test_car_normal_sums_to_zero():
    body = """a[1:3] ~ car.normal(c(2, 1, 3, 2), rep(1, 4), c(1, 2, 1), 2)
    for (i in 1:3) { v[i] ~ dnorm(a[i], 1) }"""
    x = sample_node(body, DATA)
    np.testing.assert_allclose(x.sum(axis=1), 0, atol=1e-8)
    assert x.mean(axis=0) == pytest.approx([-10 / 3, 0, 10 / 3], abs=0.15)


def test_predictive_node_does_not_affect_samplers():
    x = sample_node("a ~ dnorm(0, 1) y ~ dnorm(a, 1) later ~ dpois(a)", {"y": 0})
    assert_mean(x, 0)


@pytest.mark.parametrize(
    ("body", "data", "log_likelihood"),
    [
        ("y ~ dnorm(1, 4) T(0,)", {"y": 2}, stats.truncnorm(-2, np.inf, 1, 0.5).logpdf(2)),
        ("y ~ dpois(2) T(0.5,)", {"y": 3}, stats.poisson.logpmf(3, 2) - np.log1p(-np.exp(-2))),
        ("y[1] ~ dbin(0.2, 5) y[2] ~ dnorm(0, 1)", {"y": [1, NA]}, stats.binom.logpmf(1, 5, 0.2)),
        ("t ~ dexp(2) y ~ dinterval(t, 3)", {"y": 1}, -6),
        ("t ~ dexp(2) y ~ dinterval(t, 3)", {"y": 0, "t": 1}, np.log(2) - 2),
    ],
)
def test_deviance_includes_constants_and_censored_nodes(body, data, log_likelihood):
    assert evaluate_node(body, data, "deviance") == pytest.approx(-2 * log_likelihood)


def test_node_named_deviance_overrides_the_builtin():
    assert evaluate_node("y ~ dnorm(0, 1) deviance <- 7", {"y": 1}, "deviance") == 7


def test_dsample_draws_follow_its_density():
    assert_mean(
        sample_node("a ~ dsample(c(1, 1, 8), 2)", draw_count=40_000), [9 / 17, 9 / 17, 16 / 17]
    )


def test_shared_rng_seed_gives_distinct_chains():
    inits = {".RNG.name": "base::Mersenne-Twister", ".RNG.seed": 3}
    a = build_model("a ~ dnorm(0, 1)", None, inits, chains=2).sample(5, check=False)["a"]
    assert not (a[0] == a[1]).any()
