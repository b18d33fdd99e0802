"""Sampling from the summaries of large regressions, and reading their rows afterwards."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.graph import arrays, regressions
from jagslite.planner.rules import glm_subsampling
from tests.mcmc import test_subsampling
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    patch_return_value,
)

ROW_COUNT = 1000
_rng = np.random.default_rng(2)
X = _rng.normal(1, 1, (ROW_COUNT, 3))
ETA = X @ [0.5, -0.1, 0.0]
REAL, BINARY = _rng.normal(ETA), 1.0 * (_rng.random(ROW_COUNT) < special.expit(ETA))
DATA = {"N": ROW_COUNT, "X": X, "y": REAL}
NORMAL = "for (i in 1:N) { mu[i] <- inprod(X[i, ], b)  y[i] ~ dnorm(mu[i], tau) } tau ~ dexp(1)"
LOGISTIC = "for (i in 1:N) { logit(mu[i]) <- inprod(X[i, ], b)  y[i] ~ dbern(mu[i]) }"
RIDGE = " for (k in 1:3) { b[k] ~ dnorm(0, 1) }"
SPIKE_SLAB = " for (k in 1:3) { g[k] ~ dbern(0.5)  t[k] ~ dnorm(0, tau)  b[k] <- g[k] * t[k] }"
HORSESHOE = " for (k in 1:3) { s[k] ~ dt(0, 1, 1) T(0, )  b[k] ~ dnorm(0, pow(s[k], -2)) }"


@pytest.fixture(autouse=True)
def defer_small_arrays(monkeypatch):
    monkeypatch.setattr(arrays, "MIN_DEFERRED_SIZE", 200)


def has_row_nodes(model):
    return "refs" in vars(model.graph.arrays["mu"])


def draw_conjugate_posterior(rng, is_included, count):
    """Return the log evidence and draws, for τ ~ Exp(1) and included coefficients N(0, 1/τ)."""
    x = X[:, is_included]
    covariance = np.linalg.inv(x.T @ x + np.eye(x.shape[1]))
    mean = covariance @ x.T @ REAL
    shape, rate = 1 + ROW_COUNT / 2, 1 + REAL @ (REAL - x @ mean) / 2
    tau, b = rng.gamma(shape, 1 / rate, count), np.zeros((count, 3))
    noise = rng.normal(size=(count, len(mean))) @ np.linalg.cholesky(covariance).T
    b[:, is_included] = mean + noise / np.sqrt(tau[:, None])
    return np.linalg.slogdet(covariance)[1] / 2 - shape * np.log(rate), tau, b


@define_case(
    NORMAL + RIDGE.replace("0, 1", "0, tau"), {"b": "Gaussian block, integrated out"}, **DATA
)
def ridge(rng):
    _, tau, b = draw_conjugate_posterior(rng, np.ones(3, bool), REFERENCE_DRAW_COUNT)
    return 0.0, {"tau": tau, "b": b}


@define_case(NORMAL + SPIKE_SLAB, {"g": "spike and slab"}, **DATA)
def spike_slab(rng):
    masks, count = map(np.array, itertools.product([False, True], repeat=3)), 50_000
    evidence, tau, b = zip(*(draw_conjugate_posterior(rng, m, count) for m in masks), strict=True)
    return np.repeat(evidence, count), {"tau": np.concatenate(tau), "b": np.concatenate(b)}


@pytest.mark.parametrize("case", [ridge, spike_slab])
def test_normal_posterior_is_exact_without_row_nodes(case):
    assert not has_row_nodes(assert_posterior_matches(case))


def test_wrong_equivalent_rows_are_detected(monkeypatch):
    patch_return_value(monkeypatch, regressions, "_build_equivalent_rows", lambda x: 1.01 * x)
    assert_posterior_differs(ridge)


@pytest.mark.parametrize("name", ["logit", "probit", "log"])
def test_subsampled_posterior_is_exact_without_row_nodes(monkeypatch, name):
    monkeypatch.setattr(test_subsampling.control_variate, "_MAX_FULL_PASS_FRACTION", 1.0)
    model = assert_posterior_matches(replace(getattr(test_subsampling, name), draws=10_000))
    assert len(model.graph.dag) < 100


@pytest.mark.parametrize(
    ("text", "y", "needs_rows"),
    [
        (NORMAL + RIDGE, REAL, False),
        (NORMAL + HORSESHOE, REAL, False),
        (NORMAL + RIDGE + " d ~ dnorm(cut(tau), 1)", REAL, True),
        (LOGISTIC + RIDGE, BINARY, False),
        (LOGISTIC + HORSESHOE, BINARY, True),
        (LOGISTIC + SPIKE_SLAB + " tau <- 1", BINARY, True),
    ],
)
def test_plan_is_that_of_the_rows(monkeypatch, text, y, needs_rows):
    model = jagslite.Model(f"model {{ {text} }}", DATA | {"y": y}, chains=1)
    monkeypatch.setattr(arrays, "MIN_DEFERRED_SIZE", 10**9)
    expected = jagslite.Model(f"model {{ {text} }}", DATA | {"y": y}, chains=1)
    assert [row[:2] for row in model.plan] == [row[:2] for row in expected.plan]
    assert has_row_nodes(model) == needs_rows


def test_invalid_initial_value_names_a_row():
    text = "for (i in 1:N) { y[i] ~ dpois(exp(inprod(X[i, ], b))) }" + RIDGE
    with pytest.raises(
        jagslite.errors.DataError, match=r"`y\[\d+\]` = . is impossible under `dpois`"
    ):
        jagslite.Model(f"model {{ {text} }}", DATA | {"y": BINARY}, {"b": [900.0, 0.0, 0.0]})


@pytest.mark.parametrize("is_normal", [True, False])
def test_loaded_fit_has_the_rows_of_the_original_data(tmp_path, is_normal):
    text, y = (NORMAL, REAL) if is_normal else (LOGISTIC, BINARY)
    data = DATA | {"X": X.copy(), "y": y.copy()}
    model = jagslite.Model(f"model {{ {text + RIDGE} }}", data, chains=2, seed=1, cores=1)
    np.testing.assert_array_equal(data["X"], X)
    data["X"][:], data["y"][:] = 0.0, 0.0
    model.update(300)
    fit = model.sample(50, ["b", "mu", "deviance"], check=False)
    eta = fit["b"] @ X.T
    np.testing.assert_allclose(fit["mu"], eta if is_normal else special.expit(eta), atol=1e-12)

    fit.save(tmp_path / "regression.fit")
    loaded = jagslite.load(tmp_path / "regression.fit")
    if is_normal:  # `tau` was not monitored, so the run is replayed
        tau = loaded["tau"]
        expected = stats.norm.logpdf(y, eta, tau[..., None] ** -0.5)
    else:
        expected = special.log_expit((2 * y - 1) * eta)
    np.testing.assert_allclose(loaded.log_likelihood()["y"], expected)
    np.testing.assert_allclose(loaded["deviance"], -2 * expected.sum(axis=-1))
    predicted = loaded.predict({"N": 5, "X": X[:5]}, ["mu"])
    np.testing.assert_allclose(predicted["mu"], fit["mu"][..., :5], atol=1e-12)


@pytest.mark.parametrize(
    ("likelihood", "coefficient", "needs_rows"),
    [
        ("dnorm(mu[i], tau)", "g[k] * t[k]", False),
        ("dbern(ilogit(mu[i]))", "g[k] * t[k]", False),
        ("dbern(phi(mu[i]))", "g[k] * t[k]", False),
        ("dpois(exp(mu[i]))", "g[k] * t[k]", True),
        ("dnorm(mu[i], tau)", "g[k] + t[k]", True),
    ],
)
def test_wide_regression_has_the_draws_of_its_rows(
    monkeypatch, likelihood, coefficient, needs_rows
):
    text = f"""model {{ mu <- a + X %*% b  for (i in 1:12) {{ y[i] ~ {likelihood} }}
    for (k in 1:512) {{ g[k] ~ dbern(0.01)  t[k] ~ dnorm(0, 1)  b[k] <- {coefficient} }}
    a ~ dnorm(0, 1)  tau ~ dgamma(1, 1) }}"""
    data = {"X": np.random.default_rng(0).normal(size=(12, 512)), "y": BINARY[:12]}
    model = jagslite.Model(text, data, chains=1, seed=1)
    assert has_row_nodes(model) == needs_rows
    monkeypatch.setattr(arrays, "MIN_DEFERRED_SIZE", 10**9)
    expected = jagslite.Model(text, data, chains=1, seed=1)
    assert model.plan.rows == expected.plan.rows
    if not needs_rows:
        names = ["b", "mu", "deviance"]
        fits = [each.sample(20, names, check=False) for each in (model, expected)]
        for name in names:
            np.testing.assert_allclose(fits[0][name], fits[1][name], atol=1e-6)


def test_skewed_posterior_is_tested_once_for_subsampling(monkeypatch):
    kernels = []
    patch_return_value(monkeypatch, glm_subsampling, "build_subsampling_kernel", kernels.append)
    model = jagslite.Model(f"model {{ {LOGISTIC + RIDGE} }}", DATA | {"y": BINARY}, chains=1)
    assert len(kernels) == 1
    assert model.plan["b"] == "NUTS"
    assert "close to normal" in model.plan.explain("b")
