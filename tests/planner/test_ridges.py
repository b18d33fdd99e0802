"""Coordinates along a curved ridge: the tracing, the bijection and the sampled posterior."""

import numpy as np
import pytest

from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.density import ridge_transform
from jagslite.ir.expr import Expr
from jagslite.numerics.ridge import trace_curved_ridge
from tests.planner.test_logistic_effects import WEIGHTS, Z
from tests.planner.test_normalizing_constants import compile_model, evaluate_terms
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    assert_restored_chain_continues,
    define_case,
    patch_return_value,
)

COUNTS = np.r_[np.repeat([1, 2, 3, 4], [30, 14, 6, 3]), np.zeros(147)]


def evaluate_banana(position, curvature):
    """x₀ ~ N(0, 1) and x₁ ~ N(x₀ + curvature·exp(x₀), 0.1²)."""
    x, y = position
    residual = (y - x - curvature * np.exp(x)) / 0.1
    gradient = [-x + 10 * residual * (1 + curvature * np.exp(x)), -10 * residual]
    return -0.5 * (x * x + residual**2), np.array(gradient)


def test_the_centers_follow_a_curved_ridge_into_both_tails():
    ridge = trace_curved_ridge(lambda position: evaluate_banana(position, 0.5), 2)
    x, y = ridge.centers.T
    np.testing.assert_allclose(y, x + 0.5 * np.exp(x), atol=0.05)
    assert x.min() < -3
    assert x.max() > 2


def test_a_normal_or_impossible_density_has_no_curved_ridge():
    assert trace_curved_ridge(lambda position: evaluate_banana(position, 0.0), 2) is None
    assert trace_curved_ridge(lambda position: (-np.inf, position), 2) is None


@define_case(
    """omega ~ dunif(0, 1) mu ~ dunif(-4, 1) sigma ~ dunif(0, 3)
    for (i in 1:200) {
      w[i] ~ dbern(omega)
      e[i] ~ dnorm(mu, pow(sigma, -2))
      y[i] ~ dbin(w[i] * ilogit(e[i]), 4)
    }""",
    {"e": "integrated out", "sigma": "NUTS"},
    draws=15_000,
    y=COUNTS,
)
def weakly_identified_abundance(rng, count=80_000):
    omega, mu, sigma = rng.uniform([0, -4, 0], [1, 1, 3], (count, 3)).T
    p = 1 / (1 + np.exp(-mu[:, None] - sigma[:, None] * Z[::16]))
    marginals = np.array([omega * (p**k * (1 - p) ** (4 - k) @ WEIGHTS[::16]) for k in range(5)])
    marginals = 16 * marginals + np.eye(5, 1) * (1 - omega)
    log_weights = np.bincount(COUNTS.astype(int)) @ np.log(marginals)
    return log_weights, {"omega": omega, "mu": mu, "sigma": sigma}


def test_the_posterior_matches_quadrature():
    model = assert_posterior_matches(weakly_identified_abundance)
    assert "curved ridge" in str(model.plan)


def test_a_missing_jacobian_is_detected(monkeypatch):
    patch_return_value(monkeypatch, ridge_transform, "log_primitive", lambda x: 0.0 * x)
    assert_posterior_differs(weakly_identified_abundance)


def test_a_restored_chain_continues():
    assert_restored_chain_continues(weakly_identified_abundance.build_model())


@pytest.mark.parametrize("seed", range(3))
def test_the_transform_has_its_inverse_and_jacobian(seed):
    compiled = compile_model(weakly_identified_abundance.text, y=COUNTS)
    transform = compiled.planner_state.kernels[0].transform
    assert isinstance(transform, ridge_transform.RidgeTransform)
    u, x = (Expr(transform.dag, refs) for refs in (transform.u, transform.variables))
    position = np.random.default_rng(seed).normal(0, 2, 3)
    constrained = transform.substitute_coordinates(x)
    values = evaluate(constrained, u, position)
    np.testing.assert_allclose(evaluate(transform.inverse, x, values), position, atol=1e-7)
    jacobian = [evaluate_gradient(constrained[k], u, position) for k in range(3)]
    expected = evaluate_terms(compiled.planner_state.terms.take(slice(None)), x.refs, values)
    actual = evaluate_terms(transform.terms, u.refs, position)
    assert actual == pytest.approx(expected + np.linalg.slogdet(jacobian)[1], abs=1e-6)


def test_effects_without_latent_states_keep_their_coordinates():
    text = """mu ~ dunif(-4, 1) sigma ~ dunif(0, 3)
    for (i in 1:200) { e[i] ~ dnorm(mu, pow(sigma, -2)) y[i] ~ dbin(ilogit(e[i]), 4) }"""
    transform = compile_model(text, y=COUNTS).planner_state.kernels[0].transform
    assert not isinstance(transform, ridge_transform.RidgeTransform)
