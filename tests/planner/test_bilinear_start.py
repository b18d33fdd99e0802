"""Chains of a bilinear predictor reach its main mode, even from the mirror mode."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize

import jagslite
from jagslite.planner import planner
from jagslite.planner.rules.bilinear_start import add_bilinear_start
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
)

ROW_COUNT, COLUMN_COUNT, DRAW_COUNT = 20, 16, 20_000
REASON = "the best of several fits"
RNG = np.random.default_rng(3)
INTERCEPTS = np.linspace(6, 9, ROW_COUNT)
LOADINGS = RNG.dirichlet(np.full(ROW_COUNT, 20))
TREND = np.linspace(10, -10, COLUMN_COUNT)
LOG_MEANS = INTERCEPTS[:, None] + np.outer(LOADINGS, TREND)
DEATHS = RNG.poisson(np.exp(LOG_MEANS))
LOG_RATES = RNG.normal(LOG_MEANS, 0.02)
ASSOCIATION_TABLE = [
    [6.133, 4.969, 5.388, 5.119, 5.98, 3.386],
    [4.273, 3.953, 4.287, 4.309, 4.942, 3.002],
    [6.378, 5.963, 6.307, 6.101, 6.917, 5.023],
    [3.753, 3.717, 4.328, 4.006, 4.839, 3.136],
    [5.05, 5.146, 5.534, 5.479, 6.407, 4.614],
    [4.007, 4.578, 5.049, 4.81, 5.639, 4.336],
    [2.829, 4.218, 4.864, 4.639, 5.371, 4.828],
]
PRIORS = """for (x in 1:20) { a[x] ~ dnorm(0, 0.01) }
    for (x in 2:20) { b[x] ~ dnorm(0, 0.01) }  b[1] <- 1 - sum(b[2:20])
    for (t in 2:16) { k[t] ~ dnorm(0, 0.01) }  k[1] <- -sum(k[2:16])"""
MIRROR_VALUES = {
    "a": INTERCEPTS,
    "b": np.append(np.nan, 0.05 - 100 * (LOADINGS[1:] - 0.05)),
    "k": np.append(np.nan, -TREND[1:] / 100),
}


@pytest.fixture
def remove_search(monkeypatch):
    rules = tuple(rule for rule in planner.DEFAULT_RULES if rule is not add_bilinear_start)
    monkeypatch.setattr(planner, "DEFAULT_RULES", rules)


def write_table(response):
    return f"for (x in 1:20) {{ for (t in 1:16) {{ y[x, t] ~ {response} }} }} {PRIORS}"


def expand_parameters(free):
    """Return a, b, k and the predictors, for `free` parameters along the last axis."""
    a, b, k = np.split(free, [ROW_COUNT, 2 * ROW_COUNT - 1], axis=-1)
    b = np.concatenate([1 - b.sum(axis=-1, keepdims=True), b], axis=-1)
    k = np.concatenate([-k.sum(axis=-1, keepdims=True), k], axis=-1)
    return a, b, k, a[..., None] + b[..., None] * k[..., None, :]


def sample_near_least_squares(rng, responses, weights, compute_log_likelihood):
    """Return importance draws around the weighted least-squares fit that starts at the truth."""
    fit = optimize.least_squares(
        lambda free: (np.sqrt(weights) * (expand_parameters(free)[3] - responses)).ravel(),
        np.concatenate([INTERCEPTS, LOADINGS[1:], TREND[1:]]),
    )
    z = rng.normal(size=(DRAW_COUNT, len(fit.x)))
    free = fit.x + z @ np.linalg.inv(np.linalg.cholesky(fit.jac.T @ fit.jac))
    a, b, k, predictors = expand_parameters(free)
    log_weights = compute_log_likelihood(predictors).sum(axis=(1, 2))
    log_weights += (0.5 * z**2 - 0.005 * free**2).sum(axis=1)
    return log_weights, {"a": a, "b": b, "k": k}


@define_case(write_table("dpois(exp(a[x] + b[x] * k[t]))"), {"b": "NUTS"}, draws=1000, y=DEATHS)
def poisson_table(rng):
    return sample_near_least_squares(
        rng, np.log(DEATHS), DEATHS, lambda eta: DEATHS * eta - np.exp(eta)
    )


@define_case(
    write_table("dnorm(a[x] + b[x] * k[t], 2500)"), {"k": "Gaussian block"}, draws=1000, y=LOG_RATES
)
def normal_table(rng):
    return sample_near_least_squares(
        rng, LOG_RATES, 2500, lambda eta: -1250 * (eta - LOG_RATES) ** 2
    )


@pytest.mark.parametrize("case", [poisson_table, normal_table])
@pytest.mark.parametrize("options", [{}, {"inits": MIRROR_VALUES}], ids=["default", "mirror"])
def test_posterior_matches_importance_sampling(case, options):
    assert REASON in str(assert_posterior_matches(replace(case, options=options)).plan)


@pytest.mark.parametrize("case", [poisson_table, normal_table])
def test_chains_stay_in_the_mirror_mode_without_the_search(remove_search, case):
    assert_posterior_differs(replace(case, options={"inits": MIRROR_VALUES}))


@pytest.mark.parametrize(
    "loadings",
    [
        "for (x in 1:20) { r[x] ~ dnorm(0.05, tb)  b[x] <- r[x] - mean(r) + 0.05 }"
        " tb ~ dgamma(0.01, 0.0001)",
        "for (x in 1:20) { r[x] ~ dnorm(0, 1)  b[x] <- r[x] / sum(r) }",
        "b[1:20] ~ ddirch(rep(1, 20))",
        "b[1] <- 1  for (x in 2:20) { b[x] ~ dnorm(0, 0.01) }",
    ],
)
def test_every_chain_fits_the_table_under_each_constraint(loadings):
    text = f"""model {{ {loadings}
      for (x in 1:20) {{ a[x] ~ dnorm(0, 0.01)
        for (t in 1:16) {{ y[x, t] ~ dpois(m[x, t])  log(m[x, t]) <- a[x] + b[x] * k[t] }} }}
      k[1] <- 0  for (t in 2:16) {{ k[t] ~ dnorm(k[t - 1] + drift, tk) }}
      drift ~ dnorm(0, 0.01)  tk ~ dgamma(0.01, 0.01) }}"""
    model = jagslite.Model(text, {"y": DEATHS}, chains=4, seed=1, cores=1)
    model.update(100)
    means = model.sample(50, ["m"], check=False)["m"]
    # At the main mode, Pearson's statistic has a mean of about 1 for each cell.
    assert ((DEATHS - means) ** 2 / means).mean(axis=(1, 2, 3)).max() < 1.3


def count_chains_without_association():
    """Sample a small row-column model, whose plan integrates out the scores of the rows.

    Integration over the other nodes gives the narrow mode, in which τ is near 200, about e¹¹ times
    the mass of the wide one, in which φ is near 0 and τ is near 4.
    """
    text = """model { c ~ dnorm(0, 0.001)  phi ~ dnorm(0, 0.001)  tau ~ dgamma(0.001, 0.001)
      a[1] <- 0  for (i in 2:7) { a[i] ~ dnorm(0, 0.001) }
      b[1] <- 0  for (j in 2:6) { b[j] ~ dnorm(0, 0.001) }
      u[1] <- 0  u[7] <- 1  for (i in 2:6) { u[i] ~ dnorm(0, 0.01) }
      v[1] <- 0  v[6] <- 1  for (j in 2:5) { v[j] ~ dnorm(0, 0.01) }
      for (i in 1:7) { for (j in 1:6) {
        y[i, j] ~ dnorm(c + a[i] + b[j] + phi * u[i] * v[j], tau) } } }"""
    model = jagslite.Model(text, {"y": ASSOCIATION_TABLE}, chains=4, seed=1, cores=1)
    assert model.plan["u"] == "Gaussian block, integrated out"
    model.update(500)
    return np.count_nonzero(model.sample(200, ["tau"], check=False)["tau"].mean(axis=1) < 40)


def test_narrow_mode_is_found_if_a_factor_is_integrated_out():
    assert count_chains_without_association() == 0


def test_narrow_mode_is_missed_without_the_search(remove_search):
    assert count_chains_without_association() > 0


def test_restored_chain_continues():
    assert_restored_chain_continues(poisson_table.build_model())


@pytest.mark.parametrize(
    ("response", "values"),
    [
        ("dpois(exp(s * u[x] + v[t]))", DEATHS),  # s has many partners, but each u has one
        ("dpois(exp(u[x] * (t - s) + v[t]))", DEATHS),  # the partners of each u are one variable
        ("dbern(ilogit(s * u[x] * v[t]))", DEATHS % 2),
        ("dnorm(u[x] * v[t], s)", LOG_RATES),  # factor scores, with Gibbs updates
    ],
)
def test_other_products_get_no_search(response, values):
    text = f"""model {{ s ~ dgamma(1, 1)  for (t in 1:16) {{ v[t] ~ dnorm(0, 1) }}
      for (x in 1:20) {{ u[x] ~ dnorm(0, 1)  for (t in 1:16) {{ y[x, t] ~ {response} }} }} }}"""
    assert REASON not in str(jagslite.Model(text, {"y": values}, chains=1).plan)
