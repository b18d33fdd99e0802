"""Scores that integrate out gamma, beta and Dirichlet nodes with tiny shapes, and vague effects."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.ir.functions import softplus
from jagslite.runtime.evaluation.predictive import likelihood, quadrature, scores
from jagslite.runtime.evaluation.predictive.draw_table import DrawTable
from jagslite.runtime.evaluation.predictive.quadrature import Integrals
from tests.reference_posterior import patch_return_value

RNG = np.random.default_rng(1)
COUNTS = np.array([RNG.multinomial(20, p) for p in RNG.dirichlet(np.full(6, 0.05), 12)])
CASES = {
    "dirichlet": (
        "p[i, 1:6] ~ ddirch(rep(a, 6)) y[i, ] ~ dmulti(p[i, ], 20)",
        COUNTS,
        lambda y, a: stats.dirichlet_multinomial.logpmf(y, a[..., None] * np.ones(6), 20),
    ),
    "beta": (
        "p[i] ~ dbeta(a, 3 * a) y[i] ~ dbin(p[i], 20)",
        COUNTS[:, 0],
        lambda y, a: stats.betabinom.logpmf(y, 20, a, 3 * a),
    ),
    "gamma": (
        "p[i] ~ dgamma(a, 0.2) y[i] ~ dpois(2 * p[i])",
        COUNTS[:, 0],
        lambda y, a: stats.nbinom.logpmf(y, a, 0.2 / 2.2),
    ),
}


def compute_loo_error(name):
    """Return the error of the score, against quadrature over log a."""
    relations, y, compute_log_likelihood = CASES[name]
    a = np.exp(np.linspace(-12, 4, 600))
    terms = compute_log_likelihood(y, a[:, None])
    log_joint = np.log(a) - a + terms.sum(axis=1)
    held_out = special.logsumexp(log_joint[:, None] - terms, axis=0)
    text = f"model {{ for (i in 1:12) {{ {relations} }} a ~ dexp(1) }}"
    estimate = jagslite.sample(text, {"y": y}, seed=1, cores=1).loo()
    return abs(estimate.elpd - (special.logsumexp(log_joint) - held_out).sum())


@pytest.mark.parametrize("name", CASES)
def test_conjugate_nodes_are_integrated_exactly(name):
    assert compute_loo_error(name) < 0.2  # four Monte Carlo standard errors


def test_wrong_integral_is_detected(monkeypatch):
    patch_return_value(monkeypatch, likelihood, "integrate_conjugate_nodes", lambda x: 0.9 * x)
    assert compute_loo_error("dirichlet") > 1


def compute_quadrature_error():
    """Return the largest error of log B(a, 20), which is an integral over the logit u."""
    dag, rng = ExpressionGraph(), np.random.default_rng(0)
    variables = dag.add_variables(2)
    a, u = Expr(dag, variables[:1]), Expr(dag, variables[1:])
    shapes = np.exp(rng.normal(-3.5, 1.5, 1000))
    starts = np.maximum(-rng.exponential(1 / shapes[:64]), -700)[:, None, None]
    integrals = Integrals(a * u - (a + 20.0) * softplus(u), u.refs[None], starts, np.ones(1))
    draws = DrawTable(a.refs, shapes[None, :, None])
    integrals.select_rule(draws)
    return np.abs(integrals.integrate_rows(draws)[:, 0] - special.betaln(shapes, 20)).max()


def test_quadrature_follows_a_long_tail_at_every_draw():
    assert compute_quadrature_error() < 0.1


def test_quadrature_without_bracketing_is_detected(monkeypatch):
    monkeypatch.setattr(Integrals, "_bracket_modes", lambda _, rows, location: location)
    assert compute_quadrature_error() > 1


def test_sparse_simplex_without_a_conjugate_likelihood_is_refitted():
    """The floor of 1e-9 changes no probability noticeably, but hides the conjugacy."""
    y = np.array([[3, 0, 0, 0, 1], [0, 0, 4, 0, 0], [0, 2, 0, 2, 0]])
    text = """model { for (i in 1:3) { p[i, 1:5] ~ ddirch(rep(0.1, 5))
      y[i, ] ~ dmulti(p[i, ] + 1.0E-9, 4) } }"""
    estimate = jagslite.sample(text, {"y": y}, seed=1, cores=1).loo()
    expected = stats.dirichlet_multinomial.logpmf(y, np.full(5, 0.1), 4)
    np.testing.assert_allclose(estimate.pointwise["elpd"], expected, atol=0.3)
    assert estimate.pointwise["is_refitted"].any()


def test_sparse_simplex_is_refitted_whatever_its_pareto_k(monkeypatch):
    """No draw reaches the tail of the weights of such a node, so k can be small by chance."""
    monkeypatch.setattr(scores, "_STRONG_INFLUENCE", (np.inf, np.inf))
    monkeypatch.setattr(scores, "_MODERATE_INFLUENCE", (np.inf, np.inf))
    monkeypatch.setattr(scores.criteria, "get_max_k", lambda _: 100.0)
    y = np.array([[4, 0, 0, 0, 0], [0, 2, 0, 2, 0]])
    text = """model { for (i in 1:2) { p[i, 1:5] ~ ddirch(rep(0.1, 5))
      y[i, ] ~ dmulti(p[i, ] + 1.0E-9, 4) } }"""
    estimate = jagslite.sample(text, {"y": y}, seed=1, cores=1, draws=250).loo()
    expected = stats.dirichlet_multinomial.logpmf(y, np.full(5, 0.1), 4)
    np.testing.assert_allclose(estimate.pointwise["elpd"], expected, atol=0.3)
    assert estimate.pointwise["is_refitted"].all()


def compute_vague_pair_error(extra_effect):
    """Each pair of counts has a vague intercept, which a count of 0 bounds on one side only."""
    y = np.array([[0, 3], [4, 6], [5, 2]])
    text = f"""model {{ for (i in 1:3) {{ m[i] ~ dnorm(0, 1.0E-6) b[i] ~ dnorm(0, 4)
      c[i] ~ dnorm(0, 1.0E6) y[i, 1] ~ dbin(ilogit(m[i]), 20)
      y[i, 2] ~ dbin(ilogit(m[i] + b[i] {extra_effect}), 20) }} }}"""
    estimate = jagslite.sample(text, {"y": y}, seed=1, cores=1, draws=250).loo()
    m, b = np.r_[-6000:-30:2.0, -30:30:0.05], np.linspace(-3, 3, 61)[:, None]
    first = special.expit(-m) ** 20 * stats.norm.pdf(m, 0, 1000) * np.gradient(m)
    second = np.average(
        np.exp(stats.binom.logpmf(3, 20, special.expit(m + b))),
        axis=0,
        weights=np.exp(-2 * b[:, 0] ** 2),
    )
    return abs(estimate.pointwise["elpd"]["y[1,2]"] - np.log(first @ second / first.sum()))


@pytest.mark.parametrize("extra_effect", ["", "+ c[i]"])
def test_tail_of_a_vague_intercept_is_integrated(extra_effect):
    assert compute_vague_pair_error(extra_effect) < 0.05


def test_uncorrected_tail_is_detected(monkeypatch):
    monkeypatch.setattr(quadrature, "_CORRECTED_SIZES", {})
    assert compute_vague_pair_error("") > 0.5
