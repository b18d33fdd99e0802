"""Log densities and gradients at extreme sizes, against 120-digit decimal arithmetic."""

import decimal
import math
from decimal import Decimal

import numpy as np
import pytest
from scipy import special, stats

from jagslite.codegen.program import evaluate_gradient
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr
from jagslite.ir.functions import softplus
from jagslite.library import log_rising_factorial
from jagslite.library.limits import find_limited_nodes
from tests.library.harness import GraphHarness


@pytest.fixture(autouse=True)
def high_precision():
    with decimal.localcontext(prec=120):
        yield


def lgamma(x):
    """Return log Γ(x) by Stirling's series, after adding 200 to `x`."""
    product, x = Decimal(1), Decimal(x)
    for _ in range(200):
        product, x = product * x, x + 1
    series = 1 / (12 * x) - 1 / (360 * x**3) + 1 / (1260 * x**5)
    half = Decimal("0.5")
    return (x - half) * x.ln() - x + half * Decimal(2 * math.pi).ln() + series - product.ln()


def log_beta(a, b):
    return lgamma(a) + lgamma(b) - lgamma(a + b)


def log_choose(n, x):
    return lgamma(n + 1) - lgamma(x + 1) - lgamma(n - x + 1)


def log_negative_binomial(x, p, r):
    return lgamma(r + x) - lgamma(r) - lgamma(x + 1) + r * p.ln() + x * (1 - p).ln()


def log_student(x, mu, tau, k):
    kernel = (k + 1) / 2 * (1 + tau * (x - mu) ** 2 / k).ln()
    return (tau / k).ln() / 2 - log_beta(k / 2, Decimal("0.5")) - kernel


REFERENCES = {
    "dpois": lambda x, m: x * m.ln() - m - lgamma(x + 1),
    "dbin": lambda x, p, n: log_choose(n, x) + x * p.ln() + (n - x) * (1 - p).ln(),
    "dgamma": lambda x, r, lam: r * lam.ln() + (r - 1) * x.ln() - lam * x - lgamma(r),
    "dbeta": lambda x, a, b: (a - 1) * x.ln() + (b - 1) * (1 - x).ln() - log_beta(a, b),
    "dnegbin": log_negative_binomial,
    "dgampois": lambda x, mu, r: log_negative_binomial(x, r / (r + mu), r),
    "dbetabin": lambda x, a, b, n: log_choose(n, x) + log_beta(a + x, b + n - x) - log_beta(a, b),
    "dt": log_student,
    "df": lambda x, n, m: (
        n / 2 * (n / m).ln()
        + (n / 2 - 1) * x.ln()
        - (n + m) / 2 * (1 + n * x / m).ln()
        - log_beta(n / 2, m / 2)
    ),
}
# The name, the values, the parameters and the index of the parameter that is a variable.
EXTREME_CASES = [
    ("dpois", [1e16, 1e16 + 2e8], [1e16 + 1e8], 0),
    ("dpois", [1e13, 0], [3.0], 0),
    ("dbin", [3e16, 3e16 + 4e8], [0.3 + 1e-9, 1e17], 0),
    ("dbin", [0, 5], [3e-18, 1e18], 0),
    ("dgamma", [1 + 1e-9, 1 - 2e-9], [1e18, 1e18], 1),
    ("dgamma", [1 + 1e-9, 1 - 2e-9], [1e18, 1e18], 0),
    ("dgamma", [1 + 1e-9, 1 - 2e-9], [2.0, 3.0], 0),
    ("dbeta", [0.25 + 1e-9, 0.25 - 2e-9], [1e17, 3e17], 0),
    ("dbeta", [1e-18, 3e-18], [2.0, 1e18], 1),
    ("dnegbin", [1e15, 3e15], [1e-15, 2.0], 1),
    ("dgampois", [0, 7], [4.0, 1e40], 1),
    ("dgampois", [1e15, 1e15 + 3e7], [1e15, 1e16], 1),
    ("dgampois", [1e15, 1e15 + 3e7], [1e15, 1e40], 0),
    ("dbetabin", [0, 7], [1e30, 2e30, 20], 0),
    ("dbetabin", [3e15, 9e15], [2.0, 3.0, 1e16], 0),
    ("dbetabin", [2.5e15, 2.5e15 + 1e8], [1e20, 3e20, 1e16], 0),
    ("dt", [0.5, -3.0], [0.0, 2.0, 1e30], 2),
    ("df", [0.5, 3.0], [4.0, 1e30], 1),
]


@pytest.mark.parametrize(("name", "values", "parameters", "variable_index"), EXTREME_CASES)
def test_extreme_log_density_and_gradient_match_decimal_reference(
    name, values, parameters, variable_index
):
    def compute_reference(scale):
        exact = [
            Decimal(p) * (scale if k == variable_index else 1) for k, p in enumerate(parameters)
        ]
        return [REFERENCES[name](Decimal(x), *exact) for x in values]

    harness, arguments = GraphHarness(), list(parameters)
    arguments[variable_index] = variable = harness.make_variable(parameters[variable_index])
    density = harness.make_distribution(name, arguments).log_density(harness.make_batch(values))
    np.testing.assert_allclose(
        harness.evaluate(density), np.float64(compute_reference(1)), rtol=1e-7
    )
    step = Decimal("1e-30")
    expected = (sum(compute_reference(1 + step)) - sum(compute_reference(1 - step))) / (2 * step)
    gradient = evaluate_gradient(density.sum(), variable, harness.values) * harness.values
    np.testing.assert_allclose(gradient, float(expected), rtol=1e-6, atol=1e-9)


def test_large_multinomial_and_dirichlet_match_binomial_and_beta():
    harness, p = GraphHarness(), 0.25 + 2.0**-30
    for name, x, parameters, expected in [
        ("dmulti", [1e17, 3e17], [[p, 1 - p], 4e17], ("dbin", 1e17, p, 4e17)),
        ("ddirch", [p, 1 - p], [[1e17, 3e17]], ("dbeta", p, 1e17, 3e17)),
    ]:
        actual = harness.evaluate(
            harness.make_distribution(name, parameters).log_density(harness.make_constant(x))
        )
        assert actual[0] == pytest.approx(
            float(REFERENCES[expected[0]](*map(Decimal, expected[1:])))
        )


def test_noncentral_t_tends_to_normal_for_large_degrees_of_freedom():
    harness = GraphHarness()
    actual = harness.evaluate(
        harness.make_distribution("dnt", [1.0, 1.0, 1e40]).log_density(
            harness.make_batch([0.5, 3.0])
        )
    )
    np.testing.assert_allclose(actual, stats.norm(1).logpdf([0.5, 3.0]), rtol=1e-9)


@pytest.mark.parametrize("a", [1e-8, 0.5, 999.0, 1001.0, 1e9, 1e100])
@pytest.mark.parametrize("n", [1, 7, 2000])
def test_log_rising_factorial_matches_product(a, n):
    harness = GraphHarness()
    variable = harness.make_variable(a)
    result = log_rising_factorial(variable, float(n))
    factors = a + np.arange(n)
    assert harness.evaluate(result)[0] == pytest.approx(np.log(factors).sum(), rel=1e-11)
    gradient = evaluate_gradient(result[0], variable, harness.values)
    np.testing.assert_allclose(gradient, (1 / factors).sum(), rtol=1e-9)


PROBABILITY_SPELLINGS = {
    "r / (r + mu)": lambda divide, r, mu: divide(r, r + mu),
    "r / (mu / 2 + r + mu / 2)": lambda divide, r, mu: divide(r, 0.5 * mu + r + 0.5 * mu),
    "1 / (1 + mu / r)": lambda divide, r, mu: divide(1.0, 1.0 + divide(mu, r)),
    "1 - mu / (mu + r)": lambda divide, r, mu: 1.0 - divide(mu, mu + r),
}


@pytest.mark.parametrize("spelling", PROBABILITY_SPELLINGS)
@pytest.mark.parametrize("size", [0.3, 50.0, 1e15, 1e60])
def test_negative_binomial_with_ratio_probability_is_accurate_at_any_size(spelling, size):
    harness, counts = GraphHarness(), np.arange(12.0)
    r, mu = harness.make_variable(size, low=0.0), harness.make_variable(4.0, low=0.0)
    p = PROBABILITY_SPELLINGS[spelling](lambda a, b: harness.build_call("/", a, b), r, mu)
    distribution = harness.make_distribution("dnegbin", [p, r])
    reference = stats.poisson(4) if size > 1e9 else stats.nbinom(size, size / (size + 4))
    density = distribution.log_density(harness.make_batch(counts))
    np.testing.assert_allclose(harness.evaluate(density), reference.logpmf(counts), rtol=1e-9)
    tail = harness.evaluate(distribution.log_tail(harness.make_batch(counts), True))
    np.testing.assert_allclose(tail, reference.logsf(counts), rtol=1e-7)
    draws = harness.evaluate(distribution.draw(4000))
    assert abs(draws.mean() - 4) < 4.5 * reference.std() / math.sqrt(4000)
    assert all(item.limit > 1e200 for item in find_limited_nodes(harness.dag, density.refs))


@pytest.mark.parametrize("link", ["ilogit", "phi"])
@pytest.mark.parametrize("trial_count", [1, 5])
def test_separated_binary_terms_do_not_cancel(link, trial_count):
    harness, covariate = GraphHarness(), np.array([-3e17, -1e17, 2e17, 4e17])
    slope = harness.make_variable(1.2345)
    p = harness.build_call(link, slope * covariate)
    x = harness.make_batch(trial_count * (covariate > 0))
    density = harness.make_distribution("dbin", [p, trial_count]).log_density(x)
    total = Terms.from_expressions(harness.dag, [density, -0.5 * (slope * slope)]).build_sum()
    assert harness.evaluate(total)[0] == pytest.approx(-0.5 * 1.2345**2, abs=1e-12)
    np.testing.assert_allclose(evaluate_gradient(total[0], slope, harness.values), -1.2345)


def test_logistic_density_has_one_softplus_for_each_predictor():
    harness, predictor = GraphHarness(), np.array([0.3, -1.0, 2.0])
    indices, successes = [0, 0, 1, 1, 2], [0, 4, 4, 4, 1]
    p = harness.build_call("ilogit", harness.make_variable(predictor))[0, indices]
    density = harness.make_distribution("dbin", [p, 4]).log_density(harness.make_batch(successes))
    expected = stats.binom.logpmf(successes, 4, special.expit(predictor[indices]))
    np.testing.assert_allclose(harness.evaluate(density), expected)
    assert (Terms.from_expressions(harness.dag, [density]).codes == softplus.code).sum() == 3


def test_probit_gradient_is_accurate_far_in_the_tail():
    harness = GraphHarness()
    z = harness.make_variable(-1e10)
    density = harness.make_distribution("dbern", [harness.build_call("phi", z)]).log_density(
        harness.make_constant(1)
    )
    np.testing.assert_allclose(evaluate_gradient(density[0], z, harness.values), 1e10)


@pytest.mark.parametrize("side", [1.0, -1.0])
@pytest.mark.parametrize("width", [math.inf, 2e-9])
def test_normal_truncated_far_in_a_tail_is_exponential(side, width):
    harness, rate, x = GraphHarness(), 4e9, np.array([1e-10, 1e-9])
    lower, upper = sorted([0.0, side * width])
    distribution = harness.make_distribution(
        "dnorm", [-side * 1e9, harness.make_variable(4.0)], lower, upper
    )
    expected = math.log(rate) - rate * x - math.log1p(-math.exp(-rate * width))
    np.testing.assert_allclose(
        harness.evaluate(distribution.log_density(harness.make_batch(side * x))), expected
    )
    harness.assert_gradient_matches(distribution.log_density(harness.make_batch(side * x)))


@pytest.mark.parametrize("offset", [-2.0, 0.5, 3.0])
def test_far_tail_form_matches_truncated_normal_near_the_bounds(offset):
    harness = GraphHarness()
    distribution = harness.make_distribution(
        "dnorm", [harness.make_variable(1e6 + offset), 1.0], 1e6, 1e6 + 2
    )
    expected = stats.truncnorm.logpdf(1.5, -offset, 2 - offset, offset)
    density = distribution.log_density(harness.make_constant(1e6 + 1.5))
    assert harness.evaluate(density)[0] == pytest.approx(expected)
    gradient = evaluate_gradient(
        density[0], Expr(harness.dag, harness.dag.variables), harness.values
    )
    mean = stats.truncnorm.mean(-offset, 2 - offset, offset)
    np.testing.assert_allclose(gradient, 1.5 - mean, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "x", "parameters", "lower", "phrase"),
    [
        ("dgamma", 1.0, [None, 1.0], None, "log-gamma"),
        ("dnegbin", 3, ["p", None], None, "dnegbin"),
        ("dexp", 2.0, [None], 1.5, "truncation"),
    ],
)
def test_every_cutoff_of_a_density_is_reported(name, x, parameters, lower, phrase):
    harness = GraphHarness()
    size, p = harness.make_variable(1.0, low=0.0), harness.make_variable(0.5, low=0.0, high=1.0)
    arguments = [{None: size, "p": p}.get(parameter, parameter) for parameter in parameters]
    density = harness.make_distribution(name, arguments, lower).log_density(
        harness.make_constant(x)
    )
    (limit,) = (item for item in find_limited_nodes(harness.dag) if phrase in item.description)
    assert not harness.evaluate(density, [2e12, 0.5])[0] > -math.inf
    near_limit = np.abs(harness.evaluate(Expr(harness.dag, limit.refs), [5e11, 0.5])).max()
    assert 0.4 * limit.limit < near_limit < limit.limit
    assert find_limited_nodes(harness.dag, size.refs) == []


@pytest.mark.parametrize(
    ("name", "parameters", "lower", "upper", "support"),
    [
        ("dgamma", [1e-5, 1.0], None, None, (0, math.inf)),
        ("dgamma", [1e-5, 1.0], None, 10.0, (0, 10)),
        ("dbeta", [1e-5, 1e-5], None, None, (0, 1)),
        ("dbeta", [1e-5, 1e-5], 0.0, 1.0, (0, 1)),
        ("ddirch", [[1e-5, 1e-5, 1e-5]], None, None, (0, 1)),
        ("dunif", [1.0, 1.0 + 2.0**-50], None, None, (1, 1 + 2.0**-50)),
        ("dnorm", [0.0, 1.0], 1e9, None, (1e9, math.inf)),
        ("dlnorm", [0.0, 1e-8], None, 5.0, (0, 5)),
        ("dweib", [1e-4, 1.0], 0.0, None, (0, math.inf)),
        ("dwish", [[[1.0]], 1e-5], None, None, (0, math.inf)),
    ],
)
def test_draws_lie_strictly_inside_the_support(name, parameters, lower, upper, support):
    harness = GraphHarness()
    draws = harness.evaluate(harness.make_distribution(name, parameters, lower, upper).draw(500))
    assert ((support[0] < draws) & (draws < support[1])).all()


def test_poisson_draws_have_the_right_distribution_at_a_large_mean():
    harness = GraphHarness()
    draws = harness.evaluate(harness.make_distribution("dpois", [9e14]).draw(40_000))
    assert stats.kstest((draws - 9e14) / 3e7, "norm").pvalue > 1e-4
