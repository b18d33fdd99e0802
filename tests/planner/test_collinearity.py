"""Ill-conditioned designs, against references that are computed in exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import special

import jagslite
from jagslite.density import collinearity, transform
from jagslite.planner.analysis import gaussian_blocks
from tests.reference_posterior import (
    Case,
    assert_posterior_differs,
    assert_posterior_matches,
    patch_return_value,
)

INTEGRATED_OUT = "Gaussian block, integrated out"
DRAW_COUNT = 40_000
STEPS = np.arange(30.0)
Y = np.round(2 + 0.5 * STEPS + np.random.default_rng(3).normal(size=30), 2)
UNIX_TIMES = np.column_stack([np.ones(30), 1.7e9 + STEPS])
YEAR_POWERS = (1995 + STEPS[:, None]) ** np.arange(5)
GROUP_INTERCEPTS = np.column_stack([np.eye(3)[np.arange(30) % 3], 1.7e9 + STEPS])
REGRESSION = "for (i in 1:30) { y[i] ~ dnorm(inprod(X[i, ], b), 2) }"


def draw_exact_coefficients(rng, design, prior_precision):
    """Q = LDLᵀ is factorised in rationals, so that only the standard normal draws are rounded."""
    exact = np.vectorize(Fraction, otypes=[object])
    design, size = exact(design), design.shape[1]
    system = 2 * design.T @ np.column_stack([design, exact(Y)])
    system[range(size), range(size)] += Fraction(prior_precision)
    for j in range(size):
        system[j + 1 :] -= np.outer(system[j + 1 :, j] / system[j, j], system[j])
    pivots = system.diagonal().copy()
    solved = np.column_stack([system[:, -1] / pivots, exact(np.diag(pivots.astype(float) ** -0.5))])
    for j in reversed(range(size)):
        solved[j] -= system[j, j + 1 : -1] / pivots[j] @ solved[j + 1 :]
    solved = solved.astype(float)
    return solved[:, 0] + rng.normal(size=(DRAW_COUNT, size)) @ solved[:, 1:].T


def define_regression(design, prior, prior_precision, sampler, likelihood=REGRESSION):
    def regression(rng):
        return 0, {"b": draw_exact_coefficients(rng, design, prior_precision)}

    text = f"for (k in 1:{design.shape[1]}) {{ b[k] ~ {prior} }} {likelihood}"
    data = {"X": design, "y": Y} | ({"P": 2 * np.eye(30)} if "P" in likelihood else {})
    return Case(regression, text, data, {"b": sampler})


UNIX = define_regression(UNIX_TIMES, "dnorm(0, 1.0E-20)", 1e-20, INTEGRATED_OUT)
POLYNOMIAL = define_regression(YEAR_POWERS, "dnorm(0, 1.0E-22)", 1e-22, INTEGRATED_OUT)
BOUNDED = define_regression(UNIX_TIMES, "dunif(-1.0E10, 1.0E10)", 0, "NUTS")
CASES = [
    UNIX,
    POLYNOMIAL,
    BOUNDED,
    UNIX.with_samplers({"b": "gaussian"}, b="Gaussian block"),
    UNIX.with_samplers({"b": "nuts"}, b="NUTS"),
    POLYNOMIAL.with_samplers({"b": "nuts"}, b="NUTS"),
    define_regression(YEAR_POWERS, "dnorm(0, 1.0E-6)", 1e-6, INTEGRATED_OUT),
    define_regression(GROUP_INTERCEPTS, "dflat()", 0, INTEGRATED_OUT),
    define_regression(UNIX_TIMES, "dnorm(0, 0.01)", 0.01, INTEGRATED_OUT),
    define_regression(UNIX_TIMES, "dt(0, 0.01, 1.0E6)", 0.01, "NUTS"),
    define_regression(UNIX_TIMES, "dflat()", 0, INTEGRATED_OUT, "y ~ dmnorm(X %*% b, P)"),
]


@pytest.mark.parametrize("case", CASES)
def test_posterior_matches_exact_arithmetic(case):
    assert_posterior_matches(case)


def test_many_group_intercepts_are_sheared():
    groups, times = np.arange(900) // 3, np.random.default_rng(1).uniform(0, 9, 900)
    y = np.random.default_rng(2).normal(0.3 * times + np.sin(groups))
    x = times - np.bincount(groups, times)[groups] / 3

    def slope(rng):
        return 0, {"b": rng.normal(x @ y / (x @ x), (x @ x) ** -0.5, DRAW_COUNT)}

    text = """b ~ dflat() for (j in 1:300) { a[j] ~ dflat() }
    for (i in 1:900) { y[i] ~ dnorm(a[g[i]] + b * t[i], 1) }"""
    assert_posterior_matches(Case(slope, text, {"y": y, "g": groups + 1, "t": 1.7e9 + times}, {}))


def test_logistic_regression_on_unix_times_matches_the_centred_one():
    y = np.random.default_rng(1).random(30) < special.expit(0.2 * (STEPS - 15))

    def logistic(rng):
        a, b = rng.uniform(-4, 4, 4 * DRAW_COUNT), rng.uniform(-0.3, 1.2, 4 * DRAW_COUNT)
        eta = a[:, None] + b[:, None] * (STEPS - 15)
        return special.log_expit(np.where(y, eta, -eta)).sum(axis=1), {"b": b}

    text = """a ~ dnorm(0, 1.0E-24) b ~ dnorm(0, 1.0E-6)
    for (i in 1:30) { y[i] ~ dbern(ilogit(a + b * t[i])) }"""
    assert_posterior_matches(Case(logistic, text, {"y": y, "t": 1.7e9 + STEPS}, {"b": "NUTS"}))


def test_unsheared_gaussian_block_is_detected(monkeypatch):
    monkeypatch.setattr(gaussian_blocks, "find_shear", lambda *arguments: None)
    with pytest.raises((AssertionError, jagslite.ModelError)):
        assert_posterior_matches(UNIX)


def test_wrong_shear_of_the_draws_is_detected(monkeypatch):
    patch_return_value(monkeypatch, gaussian_blocks.GaussianBlock, "build_draw", lambda x: 1.1 * x)
    assert_posterior_differs(UNIX)


@pytest.mark.parametrize("design", [UNIX_TIMES - [0, 1.7e9], UNIX_TIMES[:, [0, 0]]])
def test_well_conditioned_and_exactly_collinear_designs_are_not_sheared(design, monkeypatch):
    shears = []
    monkeypatch.setattr(
        transform, "find_shear", lambda *a: shears.append(collinearity.find_shear(*a))
    )
    define_regression(design, "dunif(-9, 9)", 0, "NUTS").build_model()
    assert shears == [None]


@pytest.mark.parametrize("seed", [2, 10, 13])
def test_chain_whose_step_size_collapses_still_converges(seed):
    """Far from the mode of a quartic in calendar years, NUTS alone does not move."""
    text, samplers = f"model {{ {POLYNOMIAL.text} }}", {"b": "nuts"}
    fit = jagslite.sample(text, POLYNOMIAL.data, seed=seed, samplers=samplers)
    assert fit.summary()["ess_bulk"].min() > 400
