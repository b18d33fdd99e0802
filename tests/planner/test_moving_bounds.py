"""Bounds that depend on other nodes become part of the coordinates of NUTS."""

import numpy as np
import pytest
from scipy import stats

import jagslite
from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.density import moving_bounds
from jagslite.ir.expr import Expr
from jagslite.planner.analysis.coordinates import find_transforms
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    compute_normal_log_density,
    define_case,
    patch_return_value,
)

SIZE = 14
SHAPE = REFERENCE_DRAW_COUNT, SIZE
Y = np.random.default_rng(0).normal(size=SIZE)
LIKELIHOOD = "for (k in 1:14) { y[k] ~ dnorm(x[k], 0.2) }"


@define_case(
    f"""x[1] ~ dnorm(-2, 1) for (k in 2:14) {{ x[k] ~ dnorm(0, 1) T(x[k - 1], ) }} {LIKELIHOOD}""",
    {"x": "NUTS"},
    y=Y + 2,
)
def increasing(rng):
    x = rng.normal(-2, 1, SHAPE)
    for k in range(1, SIZE):
        x[:, k] = stats.norm.isf(stats.norm.sf(x[:, k - 1]) * rng.random(len(x)))
    return compute_normal_log_density(Y + 2, x, 0.2), {"x": x}


@define_case(
    f"""x[1] ~ dnorm(0, 1) I(x[2], ) x[14] ~ dnorm(0, 1) I(, x[13])
    for (k in 2:13) {{ x[k] ~ dnorm(0, 1) I(x[k + 1], x[k - 1]) }} {LIKELIHOOD}""",
    {"x": "NUTS"},
    y=Y,
)
def mutually_bounded(rng):
    x = -np.sort(rng.normal(size=SHAPE), axis=1)
    return compute_normal_log_density(Y, x, 0.2), {"x": x}


@define_case(
    f"""m ~ dnorm(0, 1) w ~ dgamma(4, 2)
    for (k in 1:14) {{ x[k] ~ dunif(m - w, m + 2 * w) }} {LIKELIHOOD}""",
    {"x": "NUTS", "w": "NUTS"},
    y=Y,
)
def uniform_effects(rng):
    m, w = rng.normal(size=(SHAPE[0], 1)), rng.gamma(4, 0.5, (SHAPE[0], 1))
    x = m + w * rng.uniform(-1, 2, SHAPE)
    return compute_normal_log_density(Y, x, 0.2), {"x": x, "m": m, "w": w}


@define_case(
    f"""for (k in 1:14) {{ s[k] ~ dnorm(0.5, 9) T(0, ) x[k] ~ dbeta(2, 1) T(, 2 * s[k]) }}
    {LIKELIHOOD}""",
    {"x": "NUTS", "s": "NUTS"},
    y=Y,
)
def fixed_and_moving_upper_bound(rng):
    s = stats.truncnorm(-1.5, np.inf, 0.5, 1 / 3).rvs(SHAPE, rng)
    x = np.minimum(2 * s, 1) * np.sqrt(rng.random(SHAPE))
    return compute_normal_log_density(Y, x, 0.2), {"x": x, "s": s}


CASES = [increasing, mutually_bounded, uniform_effects, fixed_and_moving_upper_bound]


@pytest.mark.parametrize("case", CASES)
def test_posterior_matches_reference(case):
    assert "bounds that move" in str(assert_posterior_matches(case).plan)


@pytest.mark.parametrize("case", [increasing, mutually_bounded, fixed_and_moving_upper_bound])
def test_missing_jacobian_is_detected(case, monkeypatch):
    def halve_jacobian(result):
        return result[0], [0.5 * part for part in result[1]]

    patch_return_value(monkeypatch, moving_bounds, "build_values", halve_jacobian)
    assert_posterior_differs(case)


@pytest.mark.parametrize("case", [increasing, uniform_effects, fixed_and_moving_upper_bound])
@pytest.mark.parametrize("seed", range(3))
def test_inverse_recovers_random_coordinates(case, seed):
    (transform,) = find_transforms(case.build_model()._compiled.planner_state.kernels)
    u = Expr(transform.dag, transform.u)
    values = np.random.default_rng(seed).normal(size=len(transform.u))
    recovered = evaluate(transform.substitute_coordinates(transform.inverse), u, values)
    np.testing.assert_allclose(recovered, values, atol=1e-8)
    assert np.isfinite(evaluate_gradient(transform.terms.build_sum(), u, values)).all()


@pytest.mark.parametrize(
    "bound",
    ["n - 3", "round(a)", "a * step(a - 1) + step(a)"],  # discrete, or with a jump
)
def test_bound_without_a_gradient_stays_a_constraint(bound):
    text = f"""model {{ n ~ dpois(2) a ~ dnorm(n, 1)
      for (k in 1:14) {{ x[k] ~ dlogis(0, 1) T({bound}, ) }} {LIKELIHOOD} }}"""
    assert jagslite.Model(text, {"y": Y}, chains=1, seed=1).plan["x"] == "slice"


@pytest.mark.parametrize("bound", ["round(a[1])", "ranks[1]"])
def test_jump_that_only_a_constraint_reads_keeps_the_constraint(bound):
    text = f"""model {{ for (j in 1:3) {{ a[j] ~ dnorm(0, 1) }} ranks <- rank(a)
      for (k in 1:14) {{ x[k] ~ dlogis(0, 1) one[k] ~ dinterval(x[k], {bound}) }} {LIKELIHOOD} }}"""
    model = jagslite.Model(text, {"y": Y, "one": np.ones(SIZE)}, chains=1, seed=1)
    assert model.plan["x"] == "slice"


@pytest.mark.parametrize("bound", ["-1.0E30, m", "m, 1.0E30"])
def test_large_fixed_bound_costs_no_precision(bound):
    text = f"""model {{ m ~ dnorm(0, 1)
      for (k in 1:14) {{ x[k] ~ dlogis(0, 1) T({bound}) }} {LIKELIHOOD} }}"""
    model = jagslite.Model(text, {"y": Y}, chains=1, seed=1)
    (transform,) = find_transforms(model._compiled.planner_state.kernels)
    x = Expr(transform.dag, transform.variables)
    values = np.arange(SIZE + 1.0) * (-1 if bound.endswith("m") else 1)
    coordinates = evaluate(transform.inverse, x, values)
    u = Expr(transform.dag, transform.u)
    recovered = evaluate(transform.substitute_coordinates(x), u, coordinates)
    np.testing.assert_allclose(recovered, values, atol=1e-8)


@pytest.mark.parametrize("prior", ["dgamma(0.002, 1)", "dbeta(1, 0.05)", "dbeta(m, 1)"])
def test_prior_with_mass_at_a_rounded_bound_is_slice_sampled(prior):
    text = f"""model {{ m ~ dunif(0.2, 0.6)
      for (k in 1:14) {{ x[k] ~ {prior} T(, 2 * m) }} {LIKELIHOOD} }}"""
    assert jagslite.Model(text, {"y": Y}, chains=1, seed=1).plan["x"] == "slice"


def test_few_ordered_nodes_get_nuts_only_if_their_density_is_expensive():
    text = """model { m[1] ~ dnorm(0, 1) m[2] ~ dnorm(0, 1) T(m[1], )
      for (i in 1:length(y)) { y[i] ~ dlogis(m[1 + i %% 2], 1) } }"""
    plans = [
        jagslite.Model(text, {"y": np.linspace(-1, 1, size)}, chains=1, seed=1).plan["m"]
        for size in (10, 2000)
    ]
    assert plans == ["slice on learned axes", "NUTS"]
