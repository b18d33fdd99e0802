"""Global-local shrinkage priors, against importance sampling from the prior."""

import numpy as np
import pytest
from scipy import special

import jagslite
from jagslite.planner.analysis import shrinkage as analysis
from jagslite.results.diagnostics import compute_mean_ess
from tests.reference_posterior import (
    MAX_Z_SCORE,
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    patch_return_value,
)

COEFFICIENT, SCALE = "Gaussian block, shrinkage", "slice and Metropolis"
DRAW_COUNT = 40_000
DESIGN = np.random.default_rng(1).normal(size=(4, 130)) * np.append(4.0, np.ones(129))
RESPONSE = np.array([2.5, -1.0, 0.5, 1.5])
NORMAL_ROWS = """for (i in 1:4) { y[i] ~ dnorm(m[i], pow(s, -2)); m[i] <- a + inprod(X[i, ], b) }
    a ~ dnorm(0.5, 1); s ~ dunif(0.3, 2); log.g <- log(g); size <- log(abs(b[1]) + 0.001)"""


def draw_half_cauchy(rng, shape):
    return np.abs(rng.standard_cauchy(shape))


# Each prior has the text for one coefficient, the upper bound of its global parameter g, and a
# function from (generator, g, shape) to the prior standard deviations.
PRIORS = {
    "centred horseshoe": (
        "b[j] ~ dnorm(0, pow(l[j] * g, -2)); l[j] ~ dt(0, 1, 1) T(0, )",
        0.1,
        lambda rng, g, shape: g * draw_half_cauchy(rng, shape),
    ),
    "non-centred horseshoe": (
        "b[j] <- z[j] * l[j] * g; z[j] ~ dnorm(0, 1); l[j] ~ dt(0, 1, 1) T(0, )",
        0.1,
        lambda rng, g, shape: g * draw_half_cauchy(rng, shape),
    ),
    "nested gamma horseshoe": (
        "b[j] ~ dnorm(0, l[j]); l[j] ~ dgamma(0.5, n[j]); n[j] ~ dgamma(0.5, pow(g, -2))",
        0.1,
        lambda rng, g, shape: g * draw_half_cauchy(rng, shape),
    ),
    "regularised horseshoe": (
        "b[j] ~ dnorm(0, pow(l[j] * g, -2) + 1); l[j] ~ dt(0, 1, 1) T(0, )",
        2.0,
        lambda rng, g, shape: ((g * draw_half_cauchy(rng, shape)) ** -2 + 1) ** -0.5,
    ),
    "lasso": (
        "b[j] ~ ddexp(0, 1 / g)",
        2.0,
        lambda rng, g, shape: g * np.sqrt(rng.exponential(2, shape)),
    ),
    "normal-gamma": (
        "b[j] ~ dnorm(0, 1 / v[j]); v[j] ~ dgamma(g + 0.02, 1)",
        0.3,
        lambda rng, g, shape: np.sqrt(rng.gamma(g + 0.02, 1, shape)),
    ),
}


def build_normal_case(name, column_count):
    """The reference integrates the coefficients out, and then draws them given the scales."""
    text, max_global, draw_scales = PRIORS[name]
    design = np.c_[DESIGN[:, :column_count], np.ones(4)]

    def reference(rng):
        g, s = rng.uniform(0.001, max_global, (DRAW_COUNT, 1)), rng.uniform(0.3, 2, (DRAW_COUNT, 1))
        scales = np.c_[draw_scales(rng, g, (DRAW_COUNT, column_count)), np.ones(DRAW_COUNT)]
        products = (design[:, None] * design).reshape(16, -1)
        covariance = (scales**2 @ products.T).reshape(-1, 4, 4) + s[:, None] ** 2 * np.eye(4)
        inverse, y = np.linalg.inv(covariance), RESPONSE - 0.5
        b = scales * rng.normal(size=scales.shape)
        residual = y - b @ design.T - s * rng.normal(size=(DRAW_COUNT, 4))
        b += scales**2 * (np.einsum("nij,nj->ni", inverse, residual) @ design)
        values = {"log.g": np.log(g), "s": s, "m": b @ design.T + 0.5, "a": b[:, -1] + 0.5}
        values["size"] = np.log(np.abs(b[:, 0]) + 0.001)
        return -0.5 * (inverse @ y @ y + np.linalg.slogdet(covariance)[1]), values

    text = (
        f"{NORMAL_ROWS}; for (j in 1:{column_count}) {{ {text} }}; g ~ dunif(0.001, {max_global})"
    )
    data = {"X": design[:, :-1], "y": RESPONSE}
    return Case(
        reference,
        text,
        data,
        {"a": COEFFICIENT, "g": SCALE},
        draws=7000 if "nested" in name else 1700,
    )


@pytest.mark.parametrize(
    ("name", "column_count"),
    [
        ("centred horseshoe", 14),  # all the coefficients are integrated out
        ("centred horseshoe", 130),  # the small ones are rescaled instead
        ("non-centred horseshoe", 130),
        ("nested gamma horseshoe", 14),
        ("regularised horseshoe", 130),  # the row form, without a common factor
        ("lasso", 130),  # both forms
        ("normal-gamma", 14),
    ],
)
def test_normal_regression_matches_importance_sampling(name, column_count):
    assert_posterior_matches(build_normal_case(name, column_count))


def build_binary_case(link, inverse_link):
    design, y = DESIGN[:, :14], np.array([3, 0, 1, 2])

    def reference(rng):
        g = rng.uniform(0.01, 0.3, (5 * DRAW_COUNT, 1))
        b = g * draw_half_cauchy(rng, (len(g), 14)) * rng.normal(size=(len(g), 14))
        p = inverse_link(b @ design.T + 0.3)
        return np.log(p**y * (1 - p) ** (3 - y)).sum(axis=1), {"g": g, "p": p}

    text = f"""for (i in 1:4) {{ y[i] ~ dbin(p[i], 3); {link}(p[i]) <- 0.3 + inprod(X[i, ], b) }}
    for (j in 1:14) {{ {PRIORS["centred horseshoe"][0]} }}; g ~ dunif(0.01, 0.3)"""
    return Case(reference, text, {"X": design, "y": y}, {"b": COEFFICIENT})


@pytest.mark.parametrize("link", [("logit", special.expit), ("probit", special.ndtr)])
def test_binary_regression_matches_importance_sampling(link):
    assert_posterior_matches(build_binary_case(*link))


def test_underflowing_variances_keep_the_posterior_proper():
    """The data say little, so g keeps its prior. Most variances are below 1e-308."""
    text = """model { for (i in 1:4) { y[i] ~ dnorm(inprod(X[i, ], b), 1e-6) }
    for (j in 1:14) { b[j] ~ dnorm(0, 1 / v[j]); v[j] ~ dgamma(0.001, g) }; g ~ dgamma(20, 10) }"""
    model = jagslite.Model(text, {"X": DESIGN[:, :14], "y": RESPONSE}, chains=2, seed=1, cores=1)
    model.update(300)
    g = model.sample(500, ["g"], check=False)["g"]
    assert abs(g.mean() - 2) < MAX_Z_SCORE * g.std() / np.sqrt(compute_mean_ess(g[None])[0])


def test_wrong_prior_precision_is_detected(monkeypatch):
    def double_precisions(terms):
        return terms._replace(precisions=2.0 * terms.precisions)

    patch_return_value(monkeypatch, analysis, "match_diagonal_terms", double_precisions)
    assert_posterior_differs(build_normal_case("lasso", 14))


def test_restored_chain_continues_identically():
    assert_restored_chain_continues(build_normal_case("lasso", 130).build_model())
    assert_restored_chain_continues(build_binary_case("logit", special.expit).build_model())


@pytest.mark.parametrize(
    ("row", "precision", "reason"),
    [
        ("dpois(exp(inprod(X[i, ], b)))", "l[j]", "not normal or binary"),
        ("dnorm(inprod(X[i, ], b), 1)", "l[j] + l[1]", "shared by several"),
        ("dnorm(inprod(X[i, ], b), l[i])", "l[j]", "precisions of their own"),
    ],
)
def test_near_miss_is_rejected(row, precision, reason):
    text = f"""model {{ for (i in 1:4) {{ y[i] ~ {row} }}
    for (j in 1:14) {{ b[j] ~ dnorm(0, {precision}); l[j] ~ dgamma(1, 1) }} }}"""
    model = jagslite.Model(text, {"X": DESIGN[:, :14], "y": [0, 1, 2, 1]}, chains=1, seed=1)
    assert reason in model.plan.explain("b")
