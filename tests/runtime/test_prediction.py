import numpy as np
import pandas as pd
import pytest

import jagslite
from jagslite.data import load
from jagslite.graph.text_coding import resolve_text_coding
from jagslite.language import parse


def assert_standard_normal(z):
    z = np.ravel(z)
    assert abs(z.mean()) < 5 / np.sqrt(z.size) and abs(z.var() - 1) < 5 * np.sqrt(2 / z.size)


def test_replicates_condition_on_the_matching_draws(line):
    fit = jagslite.sample(*line, monitor=["mu", "tau"], seed=1)
    z = (fit.predict()["y"] - fit["mu"]) * np.sqrt(fit["tau"])[..., None]
    assert_standard_normal(z)
    assert_standard_normal(z.sum(axis=2) / np.sqrt(20))
    np.testing.assert_array_equal(fit.predict()["y"], fit.predict()["y"])


@pytest.mark.parametrize("length", [1, 20, 30])
def test_new_cases_are_centered_as_the_fitted_ones(line, length):
    fit, x = jagslite.sample(*line, seed=1), 40.0 + np.arange(length)
    new = fit.predict(pd.DataFrame({"x": x, "remark": "spare"}), ["mu", "y"])
    mu = fit["a"][..., None] + fit["b"][..., None] * (x - 9.5)
    np.testing.assert_allclose(new["mu"].reshape(mu.shape), mu)
    assert_standard_normal((new["y"].reshape(mu.shape) - mu) * np.sqrt(fit["tau"])[..., None])


def test_data_block_standardizes_with_fitted_statistics():
    text = """data { N <- length(x); for (i in 1:N) { z[i] <- (x[i] - mean(x)) / sd(x) } }
    model { for (i in 1:N) { mu[i] <- b * z[i]; y[i] ~ dnorm(mu[i], 1) }\n b ~ dnorm(0, 1) }"""
    fit = jagslite.sample(text, {"x": [0, 2, 4], "y": [1, 2, 3]}, seed=1)
    np.testing.assert_allclose(fit.predict({"x": [6, 8]}, "mu")["mu"], fit["b"][..., None] * [2, 3])


def test_known_groups_keep_their_effects_and_new_ones_are_drawn(groups):
    fit = jagslite.sample(*groups, seed=1)
    new = fit.predict({"site": ["west", "south"]}, ["y", "a"])
    assert_standard_normal(2 * (new["y[1]"] - fit["a[west]"]))
    assert_standard_normal(0.2 * (new["a[south]"] - fit["m"]))
    assert_standard_normal(2 * (new["y[2]"] - new["a[south]"]))


def test_row_effects_are_redrawn_and_coefficients_are_kept():
    text = """model {
      for (i in 1:N) {
        for (j in 1:P) { part[i, j] <- X[i, j] * b[j] }
        e[i] ~ dnorm(0, 1)
        y[i] ~ dnorm(sum(part[i, ]) + e[i], 100)
      }
      for (j in 1:P) { b[j] ~ dnorm(0, 1) }
    }"""
    X = np.array([[1.0, 0], [0, 1], [1, 1]])
    fit = jagslite.sample(text, {"N": 3, "P": 2, "X": X, "y": [5, -5, 9]}, seed=1)
    new = fit.predict({"X": 2 * X}, ["y", "e"])
    assert_standard_normal(new["e"])
    assert_standard_normal(10 * (new["y"] - fit["b"] @ (2 * X).T - new["e"]))


def test_longer_loop_forecasts_a_series():
    text = "model { for (t in 2:T) { y[t] ~ dnorm(r * y[t - 1], 1) }\n r ~ dnorm(0, 1) }"
    fit = jagslite.sample(text, {"T": 4, "y": [8, 7, 5, 4]}, seed=1)
    y = fit.predict({"T": 6})["y"]
    assert_standard_normal(y[..., 4] - fit["r"] * 4)
    assert_standard_normal(y[..., 5] - fit["r"] * y[..., 4])


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"age": [1, 2]}, "no `dose`"),
        ({"age": [1, 2], "dose": [1, 2, 3, 4]}, "differ in length"),
        ({"Age": [1, 2, 3]}, "Did you mean `age`"),
        ({"colour": [1]}, "nothing that the model uses"),
        ({"age": ["a", "b", "c"]}, "holds text"),
    ],
)
def test_incompatible_new_data_raise(new, message):
    text = "model { for (i in 1:N) { y[i] ~ dnorm(b * age[i] + dose[i], 1) }\n b ~ dnorm(0, 1) }"
    fit = jagslite.sample(
        text, {"N": 3, "y": [1, 2, 3], "age": [1, 2, 4], "dose": [0, 1, 0]}, seed=1
    )
    with pytest.raises(jagslite.DataError, match=message):
        fit.predict(new)


def test_prior_draws_ignore_the_responses(line):
    prior = jagslite.sample_prior(*line, seed=1)
    assert list(prior) == ["a", "b", "tau", "y"]
    assert_standard_normal(prior["a"] / 100)
    mu = prior["a"][..., None] + prior["b"][..., None] * (np.arange(20) - 9.5)
    assert_standard_normal((prior["y"] - mu) * np.sqrt(prior["tau"])[..., None])


def test_flat_prior_allows_posterior_but_not_prior_draws():
    text = "model {\n y ~ dnorm(m, 1)\n m ~ dflat() }"
    fit = jagslite.sample(text, {"y": 3}, seed=1)
    assert_standard_normal(fit.predict()["y"] - fit["m"])
    with pytest.raises(jagslite.ModelError, match="line 3"):
        jagslite.sample_prior(text, {"y": 3})


@pytest.mark.parametrize(
    ("prior", "data", "expected"),
    [
        ("m ~ dnorm(0, 1)", {"m": 5}, 5),
        ("m ~ dnorm(top, 1); top ~ dnorm(0, 1)", {"m": 5, "y": [1, 2, 3]}, 5),
        ("for (k in 1:2) { b[k] ~ dnorm(0, 1) }; m <- b[2]", {"b": [None, 7]}, 7),
        ("for (k in 1:2) { b[k] ~ dnorm(0, 1) }; m <- sum(b)", {"b": [1, 7]}, 8),
    ],
)
def test_sample_prior_keeps_fixed_parameters(prior, data, expected):
    text = f"model {{ for (i in 1:3) {{ y[i] ~ dnorm(m, 1) }}; {prior} }}"
    assert_standard_normal(jagslite.sample_prior(text, data, seed=1)["y"] - expected)


def test_sample_prior_simulates_a_series_from_its_first_value():
    text = "model { for (t in 2:4) { y[t] ~ dnorm(y[t - 1], 1) } }"
    y = jagslite.sample_prior(text, {"y": [8, 0, 0, 0]}, seed=1)["y"]
    assert (y[..., 0] == 8).all()
    assert_standard_normal(np.diff(y))


def test_sample_prior_keeps_data_block_summaries_of_the_response():
    text = """data { center <- mean(y) }
    model { for (i in 1:length(y)) { y[i] ~ dnorm(m, 1) }; m ~ dnorm(center, 1) }"""
    assert_standard_normal(jagslite.sample_prior(text, {"y": [8, 10]}, seed=1)["m"] - 9)


def test_response_that_the_model_transforms_is_predicted_for_new_rows():
    text = """model { for (i in 1:N) { z[i] <- log(y[i]); z[i] ~ dnorm(b * x[i], 1) }
                      b ~ dnorm(0, 1) }"""
    fit = jagslite.sample(text, {"N": 3, "y": [1, 2, 3], "x": [1, 2, 3]}, seed=1)
    assert_standard_normal(fit.predict({"x": [5, 6]})["z"] - fit["b"][..., None] * [5, 6])


def test_boolean_and_shared_categories_keep_their_fitted_codes():
    text = """model {
      for (i in 1:N) { mu[i] <- u[home[i]] - u[away[i]] + b * wet[i]; y[i] ~ dnorm(mu[i], 1) }
      for (j in 1:J) { u[j] ~ dnorm(0, 1) }; b ~ dnorm(0, 1) }"""
    columns = {"home": ["a", "b"], "away": ["b", "c"], "wet": ["no", "yes"], "y": [1, 2]}
    data = resolve_text_coding(parse(text), load({"N": 2, "J": 3, **columns}))
    fit = jagslite.sample(text, data, seed=1)
    new = fit.predict({"home": ["c", "z"], "away": ["d", "a"], "wet": ["yes", "yes"]}, ["mu", "u"])
    np.testing.assert_allclose(new["mu[1]"], fit["u[c]"] - new["u[d]"] + fit["b"])
    np.testing.assert_allclose(new["mu[2]"], new["u[z]"] - fit["u[a]"] + fit["b"])
    assert new["u"].shape[-1] == 5
