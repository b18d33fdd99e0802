"""Spike-and-slab regressions with ill-conditioned designs, against exact enumeration."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import special

import jagslite
from jagslite.mcmc import collinear_spike_slab, spike_slab
from jagslite.mcmc.collinear_spike_slab import find_collinearity
from jagslite.results.diagnostics import compute_mean_ess

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.JagsliteWarning")

MODEL = """model {
  for (i in 1:n) { mu[i] <- inprod(Z[i,], c) + inprod(X[i,], g * b)  y[i] ~ LIKELIHOOD }
  for (j in 1:p) { g[j] ~ dbern(pi[j]); b[j] ~ dnorm(m[j], P[j]) }
  for (k in 1:q) { c[k] ~ dnorm(0, Q[k]) }
}"""
ROW_COUNT, DRAW_COUNT = 40, 4000


def build_data(name):
    rng = np.random.default_rng(len(name))
    noise, ones, t = (
        rng.normal(size=(3, ROW_COUNT)),
        np.ones(ROW_COUNT),
        np.arange(ROW_COUNT) - 20.0,
    )
    year, seconds = 2000 + t, 1.7e9 + t
    columns, covariates, precisions = {
        "polynomial covariates": ([*noise[:2]], [year**k for k in range(5)], [1, 1]),
        "polynomial effects": ([year, year**2, year**3, noise[0]], [ones], [1e-8, 1e-2, 1e6, 1]),
        "unix time effect": ([seconds, noise[0]], [ones], [100, 1]),
        "unix time covariate": ([*noise[:2]], [ones, seconds], [1, 1]),
        "several groups": (
            [*(seconds + 9 * rng.normal(size=(5, ROW_COUNT))), year, year**2],
            [ones, noise[0]],
            [1e3] * 5 + [1e-2, 1e4],
        ),
    }[name]
    p, P = len(columns), np.array(precisions, float)
    return {
        "n": ROW_COUNT,
        "p": p,
        "q": len(covariates),
        "X": np.transpose(columns),
        "Z": np.transpose(covariates),
        "y": 0.04 * t + 0.004 * t**2 + 0.4 * noise[0] + noise[2],
        "pi": rng.uniform(0.3, 0.7, p),
        "m": 0.3 * rng.normal(size=p) / np.sqrt(P),
        "P": P,
        "Q": np.full(len(covariates), 1e-22),
    }


def enumerate_models(data):
    """Return the posterior means of g and of every row's mu and mu², in rational arithmetic."""
    to_rational = np.vectorize(Fraction, [object])
    columns, y = to_rational(np.hstack([data["X"], data["Z"]])), to_rational(data["y"])
    means = to_rational(np.append(data["m"], np.zeros(data["q"])))
    precisions = to_rational(np.append(data["P"], data["Q"]))
    gram, log_weights, moments = columns.T @ columns, [], []
    for g in itertools.product([False, True], repeat=data["p"]):
        included = np.flatnonzero([*g, *[True] * data["q"]])
        x, size = columns[:, included], len(included)
        residuals = y - x @ means[included]
        matrix = gram[np.ix_(included, included)] + np.diag(precisions[included])
        matrix = np.column_stack([matrix, x.T @ residuals, x[::13].T])
        for a in range(size):  # Gaussian elimination gives DLᵀ, and L⁻¹ times the other columns
            matrix[a + 1 :] -= np.outer(matrix[a + 1 :, a] / matrix[a, a], matrix[a])
        pivots, scores, rows = matrix.diagonal(), matrix[:, size], matrix[:, size + 1 :]
        log_weights.append(
            np.log(np.where(g, data["pi"], 1 - data["pi"])).sum()
            + sum(map(math.log, precisions[included] / pivots)) / 2
            - float(residuals @ residuals - scores @ (scores / pivots)) / 2
        )
        mu = (x[::13] @ means[included] + (scores / pivots) @ rows).astype(float)
        moments.append([*g, *mu, *(mu**2 + ((1 / pivots) @ rows**2).astype(float))])
    return special.softmax(log_weights) @ np.array(moments)


def sample_model(data, likelihood="dnorm(mu[i], 1)"):
    text = MODEL.replace("LIKELIHOOD", likelihood)
    model = jagslite.Model(text, data, chains=2, seed=1, cores=1, progress=False)
    assert model.plan["g"] == model.plan["c"] == "spike and slab"
    model.update(500)
    fit = model.sample(DRAW_COUNT, ["g", "mu"], check=False)
    return np.moveaxis(np.dstack([fit["g"], fit["mu"][..., ::13], fit["mu"][..., ::13] ** 2]), 2, 0)


def compute_standard_errors(draws):
    """Errors are capped at those of 400 independent draws, so that a stuck chain fails."""
    with np.errstate(all="ignore"):
        sizes = np.fmax(compute_mean_ess(draws), 400)
    return np.maximum(draws.std(axis=(1, 2)) / np.sqrt(sizes), 1e-3)


def compute_z_score(name):
    data = build_data(name)
    draws = sample_model(data)
    errors = np.abs(draws.mean(axis=(1, 2)) - enumerate_models(data))
    return (errors / compute_standard_errors(draws)).max()


DESIGNS = ["polynomial covariates", "polynomial effects", "unix time effect", "unix time covariate"]


@pytest.mark.parametrize("name", [*DESIGNS, "several groups"])
def test_posterior_matches_enumeration(name):
    assert compute_z_score(name) < 4.5


@pytest.mark.parametrize("name", DESIGNS)
def test_normal_equations_on_these_designs_are_detected(name, monkeypatch):
    monkeypatch.setattr(spike_slab, "find_collinearity", lambda *_: None)
    assert not compute_z_score(name) < 6


def test_logistic_posterior_is_invariant_to_the_origin_of_a_covariate():
    data = build_data("unix time covariate")
    data["y"] = (data["y"] > 0.5).astype(int)
    actual = sample_model(data, "dbern(ilogit(mu[i]))")
    expected = sample_model(data | {"Z": data["Z"] - [0, 1.7e9]}, "dbern(ilogit(mu[i]))")
    errors = np.hypot(compute_standard_errors(actual), compute_standard_errors(expected))
    assert (np.abs(actual.mean(axis=(1, 2)) - expected.mean(axis=(1, 2))) < 4.5 * errors).all()


def test_more_collinear_effects_than_one_block_holds_match_closed_form():
    rng, n, p = np.random.default_rng(5), 30, 170
    deviations, y = rng.integers(-5, 6, (n, p)), rng.normal(size=n)
    data = {"n": n, "p": p, "q": 1, "X": 1e6 + deviations, "Z": np.ones((n, 1)), "y": y}
    draws = sample_model(data | {"pi": [1] * p, "m": [0] * p, "P": [2e3] * p, "Q": [1e-22]})[p:]
    x = np.column_stack([deviations, np.ones(n)])
    hat = x @ np.linalg.solve(x.T @ x + np.diag([2e3] * p + [0]), x.T)
    mu = (hat @ y)[::13]
    errors = np.abs(draws.mean(axis=(1, 2)) - [*mu, *(mu**2 + hat.diagonal()[::13])])
    assert p > collinear_spike_slab.MAX_BLOCK_EFFECTS + collinear_spike_slab._MAX_CANDIDATES
    assert (errors < 4.5 * compute_standard_errors(draws)).all()


@pytest.mark.parametrize("seed", range(6))
def test_only_dependent_columns_are_collinear(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.integers(20, 60), rng.integers(3, 400)
    columns = np.vstack([rng.normal(1, 1, (p, n)), np.ones(n)])
    columns[0] = 0
    assert find_collinearity(columns, p, p) is None
    indices, year = np.sort(rng.choice(p, 2, replace=False)), 2000.0 + np.arange(n)
    columns[indices] = year, year**2
    np.testing.assert_array_equal(find_collinearity(columns, p, p).effect_indices, indices)
