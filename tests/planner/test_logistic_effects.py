"""Quadrature over individual effects, against sums over a fine grid."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.codegen.program import evaluate, evaluate_gradient
from jagslite.ir.expr import Expr
from jagslite.ir.expression_graph import ExpressionGraph
from jagslite.library import logistic_normal
from jagslite.library.logistic_normal_draws import draw_from_integrand
from jagslite.planner.rules import logistic_effects
from jagslite.planner.state import SamplerKind
from tests.planner.test_normalizing_constants import compile_model, evaluate_planned_density
from tests.reference_posterior import (
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    draw_categories,
    patch_return_value,
)

RNG = np.random.default_rng(5)
Z = np.linspace(-9, 9, 721)
WEIGHTS = stats.norm.pdf(Z) * (Z[1] - Z[0])
COUNTS = np.r_[np.repeat([1, 2, 3, 4], [20, 12, 7, 4]), np.zeros(57)]
RESPONSES = 1.0 * (RNG.logistic(RNG.normal(size=(120, 1)), size=(120, 3)) > 0)


def is_integrated(compiled):
    assignments = compiled.planner_state.assignments
    return any(a.kind is SamplerKind.INTEGRATED_OUT for a in assignments)


def build_integrands(seed):
    """Return variables for a, b and t, their values, the operands and a dense function of them."""
    rng, dag = np.random.default_rng(seed), ExpressionGraph()
    counts = rng.integers(0, [3, 40][seed % 2], (4, 3)) * (rng.random((4, 3)) < 0.7)
    counts[0, 0] = 1
    b = [0.01, 1.0, 4.0, 40.0][seed // 2 % 4] * rng.normal(size=3)
    tilts = (counts * rng.choice([0, 0.3, 1], counts.shape)) @ b
    values = np.r_[rng.normal(0, [2, 30][seed // 8 % 2], 3), b, tilts]
    x = Expr(dag, dag.add_variables(len(values)))
    rows, columns = counts.nonzero()
    matrix = rows.searchsorted(np.arange(5)), columns, counts[rows, columns]
    operands = [v.pack_vector() for v in (x[:3], x[3:6], x[6:], *map(x.wrap_operand, matrix))]
    z = np.linspace(-80, 80, 160_001)

    def compute_log_weights(values):
        a, b, tilts = np.split(values[:, None], [3, 6])
        log_density = stats.norm.logpdf(z) + tilts * z - counts @ np.logaddexp(0, a + b * z)
        return log_density + np.log(160 / (len(z) - 1))

    return x, values, operands, z, compute_log_weights


@pytest.mark.parametrize("seed", range(16))
def test_integrals_meet_the_tolerance_and_have_their_gradient(seed):
    x, values, operands, _, compute_log_weights = build_integrands(seed)
    integrals = logistic_normal.build_log_integrals(*operands)
    expected = special.logsumexp(compute_log_weights(values), axis=1)
    np.testing.assert_allclose(
        evaluate(integrals, x, values), expected, rtol=0, atol=logistic_normal.TOLERANCE
    )
    step, seeds = 1e-6 * np.random.default_rng(0).normal(size=10), np.arange(1.0, 5.0)
    above, below = (special.logsumexp(compute_log_weights(values + s), 1) for s in (step, -step))
    gradient = evaluate_gradient(integrals.dot(seeds), x, values)
    assert gradient @ step == pytest.approx(seeds @ (above - below) / 2, rel=1e-4, abs=1e-10)


@pytest.mark.parametrize("seed", [1, 2, 5, 6, 12, 15])
def test_draws_follow_the_integrand(seed):
    x, values, operands, z, compute_log_weights = build_integrands(seed)
    index = np.arange(8000) % 4
    draws = draw_from_integrand(x.dag.allocate_stream_ids(8000), index, *operands)
    draws = evaluate(draws, x, values)
    for m, weights in enumerate(special.softmax(compute_log_weights(values), axis=1)):
        uniforms = np.interp(draws[index == m], z, weights.cumsum() - weights / 2)
        assert stats.kstest(uniforms, "uniform").pvalue > 1e-4


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_invalid_operands_give_nan(value):
    x, values, operands, *_ = build_integrands(2)
    values[4] = value
    assert np.isnan(evaluate(logistic_normal.build_log_integrals(*operands), x, values)).all()


@pytest.mark.parametrize("intercept", [-1e30, 1e30])
def test_the_grid_is_bounded_where_rounding_makes_the_integrand_constant(intercept):
    x, values, operands, *_ = build_integrands(2)
    values[:3] = intercept
    integrals = evaluate(logistic_normal.build_log_integrals(*operands), x, values)
    # Below, every softplus vanishes and leaves E exp(tz). Above, they absorb the normal density.
    expected = values[6:] ** 2 / 2 if intercept < 0 else np.nan
    np.testing.assert_allclose(integrals, expected, atol=1e-8)


def test_two_parameter_item_response_with_group_means():
    group = np.arange(120) % 2
    compiled = compile_model(
        """m ~ dunif(0, 1)
        for (j in 1:3) { a[j] ~ dunif(1, 2) b[j] ~ dunif(0, 1) }
        for (i in 1:120) {
          theta[i] ~ dnorm(m * group[i], 4)
          for (j in 1:3) { y[i, j] ~ dbern(ilogit(a[j] * (theta[i] - b[j]))) }
        }""",
        y=RESPONSES,
        group=group,
    )
    a, b = np.array([1.1, 1.9, 1.4]), np.array([0.2, 0.9, 0.5])
    theta = 0.7 * group[:, None, None] + Z[:, None] / 2
    likelihood = stats.bernoulli.pmf(RESPONSES[:, None], special.expit(a * (theta - b))).prod(2)
    actual = evaluate_planned_density(compiled, m=0.7, a=a, b=b)
    assert actual == pytest.approx(np.log(likelihood @ WEIGHTS).sum(), abs=1e-6)


def test_survival_histories_with_effects_on_survival_and_detection():
    y = np.c_[np.ones(120), RESPONSES]
    compiled = compile_model(
        """s ~ dunif(0, 1)
        for (t in 2:4) { b[t - 1] ~ dunif(0, 1) }
        for (i in 1:120) {
          e[i] ~ dnorm(0, 1)
          z[i, 1] <- 1
          for (t in 2:4) {
            z[i, t] ~ dbern(z[i, t - 1] * ilogit(1 - s * e[i]))
            y[i, t] ~ dbern(z[i, t] * ilogit(b[t - 1] + e[i]))
          }
        }""",
        y=y,
    )
    b, likelihood = np.array([0.1, 0.8, 0.4]), 0.0
    for z in map(np.array, itertools.product([0, 1], repeat=3)):
        survival = np.r_[1, z[:-1]] * special.expit(1 - 0.6 * Z[:, None])
        detections = stats.bernoulli.pmf(RESPONSES[:, None], z * special.expit(b + Z[:, None]))
        likelihood += (stats.bernoulli.pmf(z, survival) * detections).prod(axis=2)
    actual = evaluate_planned_density(compiled, s=0.6, b=b)
    assert actual == pytest.approx(np.log(likelihood @ WEIGHTS).sum(), abs=1e-6)


@define_case(
    """omega ~ dbeta(6, 4) mu ~ dnorm(-1, 4) sigma ~ dunif(0.3, 2)
    for (i in 1:100) {
      w[i] ~ dbern(omega)
      e[i] ~ dnorm(mu, pow(sigma, -2))
      y[i] ~ dbin(w[i] * ilogit(e[i]), 4)
    }
    total <- sum(w) effects <- c(e[1], e[43], e[100])""",
    {"w": "summed out", "e": "integrated out"},
    draws=3000,
    y=COUNTS,
)
def heterogeneous_detection(rng, count=30_000):
    omega, mu, sigma = rng.beta(6, 4, count), rng.normal(-1, 0.5, count), rng.uniform(0.3, 2, count)
    z, weights = Z[::8], 8 * WEIGHTS[::8]
    p = special.expit(mu[:, None] + sigma[:, None] * z)
    joint = [omega[:, None] * weights * p**k * (1 - p) ** (4 - k) for k in range(5)]
    missed = joint[0].sum(axis=1)
    joint[0] += (1 - omega[:, None]) * weights
    marginals = np.array([values.sum(axis=1) for values in joint])
    effects = [mu + sigma * z[draw_categories(rng, joint[k])] for k in (1, 4, 0)]
    return np.bincount(COUNTS.astype(int)) @ np.log(marginals), {
        "omega": omega,
        "mu": mu,
        "sigma": sigma,
        "total": 43.0 + rng.binomial(57, missed / marginals[0]),
        "effects": np.transpose(effects),
    }


def test_posterior_of_parameters_population_size_and_effects():
    assert_posterior_matches(heterogeneous_detection)


def test_wrong_draws_of_the_effects_are_detected(monkeypatch):
    patch_return_value(
        monkeypatch, logistic_effects, "_build_marginals", lambda pair: (pair[0], 0.8 * pair[1])
    )
    assert_posterior_differs(heterogeneous_detection)


@pytest.mark.parametrize(
    ("prior", "probability"),
    [
        ("dnorm(0, tau) T(-1, )", "ilogit(e[i])"),
        ("dt(0, tau, 4)", "ilogit(e[i])"),
        ("dnorm(x[i], tau)", "ilogit(e[i])"),
        ("dnorm(0, tau)", "ilogit(e[i] + x[i])"),
        ("dnorm(0, tau)", "ilogit(e[i] * e[i])"),
        ("dnorm(0, tau)", "ilogit(e[i] + e[1])"),
        ("dnorm(0, tau)", "0.2 + 0.8 * ilogit(e[i])"),
    ],
)
def test_other_models_are_rejected(prior, probability):
    text = f"""tau ~ dgamma(2, 2)
    for (i in 1:100) {{ e[i] ~ {prior} y[i] ~ dbin({probability}, 4) }}"""
    data = {"x": np.linspace(0, 1, 100)} if "x[" in text else {}
    assert not is_integrated(compile_model(text, y=COUNTS, **data))


def test_a_scale_that_reaches_the_limit_of_the_quadrature_is_an_error():
    text = """model {
      for (i in 1:120) { e[i] ~ dnorm(0, pow(sigma, -2))
        y[i] ~ dbin(ilogit(e[i]), 3) }
      sigma ~ dunif(0, 2000) }"""
    with pytest.raises(jagslite.ModelError, match="`sigma` reaches a numerical limit"):
        jagslite.sample(text, {"y": np.tile([0, 3], 60)}, monitor="sigma", chains=1, seed=1)
