"""Regression tests for errors that fuzzing found, each against its exact value."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import jagslite
from jagslite.codegen.program import evaluate
from jagslite.ir.expr import Expr
from jagslite.results.diagnostics import compute_mean_ess

both_plans = pytest.mark.parametrize("samplers", [None, "gibbs"])


def build_model(text, data, samplers=None):
    return jagslite.Model(f"model {{ {text} }}", data, chains=2, seed=1, samplers=samplers, cores=1)


def assert_mean(text, data, node, expected, samplers):
    model = build_model(text, data, samplers)
    model.update(500)
    draws = model.sample(3000, [node], check=False)[node]
    ess = compute_mean_ess(draws[None])[0]
    assert ess > 100
    assert abs(draws.mean() - expected) < 4.5 * draws.std() / np.sqrt(ess)


def compute_mean(compute_density, low, high):
    moment = integrate.quad(lambda x: x * compute_density(x), low, high)[0]
    return moment / integrate.quad(compute_density, low, high)[0]


@both_plans
def test_bounded_gamma_kernel_with_negative_shape_matches_quadrature(samplers):
    text = "a ~ dgamma(2, 1)  for (i in 1:5) { y[i] ~ dunif(0, a) }"
    expected = compute_mean(lambda a: a**-4 * np.exp(-a), 0.7, np.inf)
    assert_mean(text, {"y": [0.2, 0.1, 0.7, 0.3, 0.6]}, "a", expected, samplers)


@both_plans
@pytest.mark.parametrize("time", ["max(0, a)", "step(a) * exp(a)"])
def test_dinterval_excludes_a_value_equal_to_its_cut_point(samplers, time):
    text = f"a ~ dnorm(0, 1)  y ~ dinterval({time}, 0)"
    assert_mean(text, {"y": 1}, "a", stats.halfnorm.mean(), samplers)


@both_plans
def test_cut_point_can_depend_on_the_censored_node(samplers):
    text = "x ~ dnorm(0, 1)  u ~ dnorm(x, 1)  y ~ dinterval(x, u)"
    assert_mean(text, {"y": 1}, "u", -stats.halfnorm.mean(), samplers)


@both_plans
def test_truncated_count_has_no_spurious_mode_at_a_large_rate(samplers):
    def compute_density(rate):
        return rate**-6 * rate**2 / sum(rate**k / special.factorial(k) for k in range(5))

    text = "rate ~ dpar(5, 0.6)  y ~ dpois(rate) T(,4)"
    assert_mean(text, {"y": 2}, "rate", compute_mean(compute_density, 0.6, np.inf), samplers)


@pytest.mark.parametrize(
    "likelihood", ["y ~ dpois(a) T(,4)", "y ~ dbern(ilogit(a))", "p ~ dbeta(a, 3)  y ~ dbern(p)"]
)
def test_cancellation_does_not_absorb_the_prior(likelihood):
    planner_state = build_model(f"a ~ dlnorm(0, 1)  {likelihood}", {"y": 1})._compiled.planner_state
    a = Expr(planner_state.dag, planner_state.chain_variables)
    for log_a in (40.0, 100.0, 600.0):
        assert (
            not evaluate(planner_state.terms.build_sum(), a, np.exp(log_a))[0] > -(log_a**2) / 2 + 1
        )


@both_plans
def test_table_with_observed_margins_matches_quadrature(samplers):
    text = """for (i in 1:2) {
        for (j in 1:2) { x[i,j] ~ dgamma(2, 1) }
        rows[i] ~ sum(x[i,])  columns[i] ~ sum(x[,i])
    }"""
    expected = compute_mean(lambda x: x * (2 - x) * (3 - x) * (1 + x), 0, 2)
    assert_mean(text, {"rows": [2, 4], "columns": [3, 3]}, "x[1,1]", expected, samplers)


@both_plans
@pytest.mark.parametrize("weights", [[0, 1, 1], [1, 0, 1], [1, 1, 0]])
def test_latent_multinomial_mixes_with_a_structural_zero(samplers, weights):
    first = weights.index(1) + 1
    text = f"x[1:3] ~ dmulti(w, 4)  y ~ dnorm(x[{first}], 1)"
    k = np.arange(5)
    expected = np.average(k, weights=stats.binom.pmf(k, 4, 0.5) * stats.norm.pdf(k, 3.5))
    assert_mean(text, {"w": weights, "y": 3.5}, f"x[{first}]", expected, samplers)


@both_plans
def test_zero_total_of_an_indicator_times_a_count_matches_enumeration(samplers):
    text = "z ~ dbern(0.5)  N ~ dpois(1)  y[1:2] ~ dmulti(c(1, 1), z * N)"
    assert_mean(text, {"y": [0, 0]}, "z", 1 / (1 + np.e), samplers)


@both_plans
def test_counts_with_survival_probability_one_match_enumeration(samplers):
    text = """N[1] ~ dpois(4)
    for (t in 2:4) { N[t] ~ dbin(1, N[t-1]) }
    for (t in 1:4) { y[t] ~ dbin(0.5, N[t]) }"""
    y, n = np.array([1, 2, 1, 0]), np.arange(40)
    weights = stats.poisson.pmf(n, 4) * stats.binom.pmf(y, n[:, None], 0.5).prod(axis=1)
    assert_mean(text, {"y": y}, "N[3]", np.average(n, weights=weights), samplers)


@both_plans
def test_negative_binomial_has_no_spurious_mode_at_a_large_size(samplers):
    text = """v ~ dnorm(0, 0.1)  r <- exp(v)  mu ~ dlnorm(0, 0.1)
    for (i in 1:5) { y[i] ~ dnegbin(r / (r + mu), r) }"""
    y = np.array([2, 3, 2, 3, 2])
    v, log_mu = np.meshgrid(*[np.linspace(-16, 16, 400)] * 2)
    likelihood = stats.nbinom.pmf(y[:, None, None], np.exp(v), special.expit(v - log_mu))
    weights = likelihood.prod(axis=0) * np.exp(-0.05 * (v**2 + log_mu**2))
    assert_mean(text, {"y": y}, "v", np.average(v, weights=weights), samplers)


def test_initial_states_are_alive_until_the_last_detection():
    text = """z[1] ~ dbern(0.5)
    for (t in 2:40) { z[t] ~ dbern(0.4 * z[t-1]) }
    for (t in 1:40) { y[t] ~ dbern(0.5 * z[t]) }"""
    assert build_model(text, {"y": np.eye(40)[-1]}, "gibbs").values()["z"].all()


def test_initial_population_covers_the_last_count():
    text = """N[1] ~ dpois(5)
    for (t in 2:15) { N[t] ~ dbin(0.5, N[t-1]) }
    for (t in 1:15) { y[t] ~ dbin(0.5, N[t]) }"""
    sizes = build_model(text, {"y": 20 * np.eye(15)[-1]}).values()["N"]
    assert (sizes >= 20).all() and (np.diff(sizes) <= 0).all()


@both_plans
def test_initial_count_equals_the_data_under_certain_detection(samplers):
    text = "for (i in 1:20) { N[i] ~ dpois(3)  y[i] ~ dbin(1, N[i] + 1) }"
    counts = 40 * np.arange(1, 21)
    assert (build_model(text, {"y": counts}, samplers).values()["N"] == counts - 1).all()


def test_feasibility_search_moves_a_valid_neighbor():
    text = """a ~ dnorm(2, 1)  N ~ dpois(3 * max(0, a))
    y ~ dbin(0.5, N)  below ~ dinterval(max(0, a), 0)"""
    values = build_model(text, {"y": 0, "below": 0}, "gibbs").values()
    assert (values["a"] <= 0).all() and not values["N"].any()


def test_marginalization_does_not_couple_many_counts():
    text = """z[1] ~ dbern(0.5)
    for (t in 2:60) { z[t] ~ dbern(0.3 + 0.4 * z[t-1]) }
    for (t in 1:60) { N[t] ~ dpois(1 + 3 * z[t])  y[t] ~ dnorm(N[t], 1) }"""
    assert build_model(text, {"y": np.arange(60) % 5}).plan["z"] == "enumeration"


def test_nuts_is_not_assigned_to_constraints_inside_a_marginal():
    text = """for (i in 1:20) {
        z[i] ~ dbern(0.5)  t[i] ~ dnorm(0, 1)  y[i] ~ dinterval(t[i] + z[i], 0)
    }"""
    plan = build_model(text, {"y": np.arange(20) % 2}).plan
    assert (plan["z"], plan["t"]) == ("summed out", "slice")


@both_plans
def test_zero_rate_is_invalid_for_a_censored_node(samplers):
    text = "z ~ dbern(0.5)  l ~ dgamma(2, 2)  t ~ dexp(z * l)  y ~ dinterval(t, 1)"
    model = build_model(text, {"y": 1}, samplers)
    model.update(200)
    assert model.sample(500, ["z"], check=False)["z"].all()
