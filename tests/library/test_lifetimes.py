"""Lifetime distributions against their survival functions, in 90-digit decimal arithmetic."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.library import reliability
from tests.library.harness import GraphHarness, call_function, has_zero_density

exp = Decimal.exp
SURVIVAL_CASES = [
    ("dburrX", [1.7, 0.6], lambda x, a, b: 1 - (1 - exp(-((b * x) ** 2))) ** a),
    ("dburrXII", [1.7, 0.6], lambda x, a, b: (1 + x**b) ** -a),
    ("dexp.power", [1.7, 0.6], lambda x, a, b: exp(1 - exp((b * x) ** a))),
    ("dexp.weib", [1.7, 0.6], lambda x, a, b: 1 - (1 - exp(-(x**a))) ** b),
    ("dext.exp", [1.7, 0.6], lambda x, a, b: a / (exp(b * x) + a - 1)),
    ("dext.weib", [1.7, 0.6], lambda x, a, b: b / (exp(x**a) + b - 1)),
    ("dflex.weib", [1.7, 0.6], lambda x, a, b: exp(-exp(a * x - b / x))),
    ("dgen.exp", [1.7, 0.6], lambda x, a, b: 1 - (1 - exp(-b * x)) ** a),
    ("dgev", [1.0, 2.0, 0.1], lambda x, m, s, e: 1 - exp(-((1 + e * (x - m) / s) ** (-1 / e)))),
    ("dgev", [1.0, 2.0, -0.05], lambda x, m, s, e: 1 - exp(-((1 + e * (x - m) / s) ** (-1 / e)))),
    ("dgev", [1.0, 2.0, 0.0], lambda x, m, s, e: 1 - exp(-exp((m - x) / s))),
    ("dgp.weib", [1.7, 0.6], lambda x, a, b: exp(1 - (1 + x**a) ** b)),
    ("dgpar", [0.0, 2.0, 0.3], lambda x, m, s, e: (1 + e * (x - m) / s) ** (-1 / e)),
    ("dgpz", [1.7, 0.6], lambda x, a, b: exp(b / a * (1 - exp(a * x)))),
    ("dgumbel", [1.7, 0.6], lambda x, a, b: 1 - exp(-exp(-b * (x - a)))),
    ("dinv.weib", [1.7, 0.6], lambda x, a, b: 1 - exp(-((b / x) ** a))),
    ("dlin.fr", [1.7, 0.6], lambda x, a, b: exp(-a * x - b * x * x / 2)),
    ("dlog.logis", [1.7, 0.6], lambda x, a, b: 1 / (1 + (x / b) ** a)),
    ("dlog.weib", [1.7, 0.6], lambda x, a, b: exp(-exp((x - a) / b))),
    ("dlogistic.exp", [1.7, 0.6], lambda x, a, b: 1 / (1 + (exp(b * x) - 1) ** a)),
    ("dmouch", [1.7], lambda x, s: s / (s + x)),
    ("dweib.modified", [1.7, 0.6, 0.4], lambda x, a, b, c: exp(-a * x**b * exp(c * x))),
    ("dweib3", [7.0, 0.6, -2.0], lambda x, a, b, c: exp(-b * (x - c) ** a)),
]
SCIPY_CASES = [
    ("dbs", [1.7, 0.6], stats.fatiguelife(1.7, scale=0.6)),
    ("dhalfcauchy", [1.7], stats.foldcauchy(0, scale=1.7)),
    ("dinv.gauss", [1.7, 0.6], stats.invgauss(1.7 / 0.6, scale=0.6)),
    ("dinv.gauss", [1.0, 900.0], stats.invgauss(1 / 900, scale=900)),
]
PARAMETERS = [case[:2] for case in SURVIVAL_CASES + SCIPY_CASES]
LOG_ODDS = np.array([-70.0, -9.0, -1.0, 0.3, 3.0, 20.0, 70.0])


def evaluate_formulas(name, parameters, log_odds):
    """Return the quantiles, and at them the log density and the lower and upper log tails."""
    harness = GraphHarness()
    distribution = harness.make_distribution(name, map(harness.make_variable, parameters))
    x = harness.evaluate(distribution.quantile(harness.make_batch(log_odds)))
    values = harness.make_batch(x)
    tails = [distribution.log_tail(values, upper) for upper in (False, True)]
    return x, np.array([harness.evaluate(y) for y in (distribution.log_density(values), *tails)])


def compute_reference(survival, x, parameters):
    with localcontext(prec=90):
        x, parameters = Decimal(x), [Decimal(parameter) for parameter in parameters]
        step, tail = abs(x) * Decimal("1e-25"), survival(x, *parameters)
        density = (tail - survival(x + step, *parameters)) / step
        return [float(value.ln()) for value in (density, 1 - tail, tail)]


def test_case_tables_cover_every_lifetime_distribution():
    names = {spec.name for spec in reliability.DISTRIBUTIONS + reliability.SCALE_PRIORS}
    assert names <= {name for name, _ in PARAMETERS}


@pytest.mark.parametrize(("name", "parameters", "survival"), SURVIVAL_CASES)
def test_formulas_match_survival_function_in_both_tails(name, parameters, survival):
    x, actual = evaluate_formulas(name, parameters, LOG_ODDS)
    expected = np.array([compute_reference(survival, value, parameters) for value in x]).T
    np.testing.assert_allclose(actual, expected, rtol=1e-9)
    np.testing.assert_allclose(expected[1] - expected[2], LOG_ODDS, rtol=1e-9)


@pytest.mark.parametrize(("name", "parameters", "reference"), SCIPY_CASES)
def test_formulas_match_scipy(name, parameters, reference):
    log_odds = np.linspace(-12, 12, 6)
    x, actual = evaluate_formulas(name, parameters, log_odds)
    expected = [reference.logpdf(x), reference.logcdf(x), reference.logsf(x)]
    np.testing.assert_allclose(actual, expected, rtol=1e-8)
    np.testing.assert_allclose(reference.cdf(x), special.expit(log_odds), rtol=1e-8)
    _, (_, lower, upper) = evaluate_formulas(name, parameters, LOG_ODDS)
    np.testing.assert_allclose(lower - upper, LOG_ODDS, rtol=1e-9)


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS)
def test_draws_follow_distribution_function(name, parameters):
    harness = GraphHarness()
    untruncated = harness.make_distribution(name, parameters)
    lower = untruncated.quantile(harness.make_constant(50.0))
    for distribution in (untruncated, untruncated.truncate(lower, None)):
        draws = harness.make_batch(harness.evaluate(distribution.draw(1000)))
        levels = np.exp(harness.evaluate(distribution.log_mass(draws, None)))
        assert stats.kstest(levels, "uniform").pvalue > 1e-4


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS)
def test_gradients_match_finite_differences(name, parameters):
    harness = GraphHarness()
    a, b = map(harness.make_variable, call_function(f"q{name[1:]}", [0.3, 0.7], *parameters))
    distribution = harness.make_distribution(name, map(harness.make_variable, parameters))
    quantile = distribution.quantile(harness.make_variable(0.7))
    total = distribution.log_density(a) + distribution.log_mass(a, b) + quantile
    harness.assert_gradient_matches(total, 2e-5)


@pytest.mark.parametrize(("name", "parameters"), PARAMETERS)
def test_functions_are_exact_at_support_bounds(name, parameters):
    harness, stem = GraphHarness(), name[1:]
    distribution = harness.make_distribution(name, parameters)
    low, high = (harness.evaluate(bound)[0] for bound in distribution.build_support_bounds())
    outside = [-np.inf, low - 1, high + 1, np.inf]
    np.testing.assert_allclose(call_function(f"cdf.{stem}", outside, *parameters), [0, 0, 1, 1])
    np.testing.assert_allclose(call_function(f"q{stem}", [0, 1], *parameters), [low, high])
    assert has_zero_density(harness.evaluate(distribution.log_density(harness.make_batch(outside))))


@pytest.mark.parametrize(
    ("name", "parameters", "expected"),
    [
        ("dgpz", [1.7, 0.6], 0.6),
        ("dlin.fr", [1.7, 0.0], 1.7),
        ("dext.exp", [2.0, 0.6], 0.3),
        ("dmouch", [4.0], 0.25),
        ("dhalfcauchy", [2.0], 1 / math.pi),
    ],
)
def test_density_at_zero_is_its_limit(name, parameters, expected):
    assert call_function(name, 0.0, *parameters) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["dweib3", "dgpar", "dgev"])
def test_gradient_is_finite_for_bound_below_support(name):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, map(harness.make_variable, [1.5, 0.5, 1.0]))
    bounds = map(harness.make_constant, [0.5, 2.0])
    harness.assert_gradient_matches(distribution.log_mass(*bounds))


def test_property_functions_match_scipy():
    gamma, poisson = stats.gamma(2.5, scale=0.25), stats.poisson(3.5)
    assert call_function("cdf.gamma", 0.7, 2.5, 4) == pytest.approx(gamma.cdf(0.7))
    assert call_function("pdf.ggamma", 0.7, 2.5, 4, 1) == pytest.approx(gamma.pdf(0.7))
    assert call_function("rel.gamma", 30, 2.5, 4) / gamma.sf(30) == pytest.approx(1)
    assert call_function("haz.gpz", 2, 1.7, 0.6) == pytest.approx(0.6 * math.exp(3.4))
    assert call_function("haz.pois", 2, 3.5) == pytest.approx(poisson.pmf(2) / poisson.sf(1))
    assert call_function("dev.pois", 2, 3.5) == pytest.approx(-2 * poisson.logpmf(2))
    assert call_function("cdf.cat", 2, [1, 3, 4]) == pytest.approx(0.5)
    assert call_function("pdf.dirich", [0.3, 0.7], [2, 3]) == pytest.approx(
        stats.beta.pdf(0.3, 2, 3)
    )


def test_chains_leave_initial_values_with_enormous_hazard():
    t = 1000 * np.random.default_rng(0).weibull(1.5, 50)
    model = """model {
      a ~ dgamma(0.001, 0.001)  b ~ dgamma(0.001, 0.001)
      for (i in 1:50) { t[i] ~ dflex.weib(a, b) }
    }"""
    fit = jagslite.sample(model, {"t": t}, seed=0, cores=1, warmup=300, draws=500)
    a, b = np.meshgrid(np.geomspace(1e-4, 2e-3, 80), np.geomspace(10, 1000, 80))
    z = a[..., None] * t - b[..., None] / t
    log_likelihood = (z - np.exp(z) + np.log(a[..., None] + b[..., None] / t**2)).sum(axis=2)
    weights = special.softmax(log_likelihood + 0.001 * (np.log(a * b) - a - b))
    summary = fit.summary()
    errors = summary["mean"] - [(weights * a).sum(), (weights * b).sum()]
    assert (abs(errors) < 4 * summary["mcse"]).all() and summary["r_hat"].max() < 1.01
