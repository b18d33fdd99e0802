"""Thinned counts and thresholded nodes are removed exactly, against simulation from the prior."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from jagslite.density import product_transform
from jagslite.planner.rules import thinning, thresholds
from tests.planner.test_normalizing_constants import compile_model, evaluate_planned_density
from tests.reference_posterior import (
    REFERENCE_DRAW_COUNT,
    assert_posterior_differs,
    assert_posterior_matches,
    define_case,
    patch_arguments,
    patch_return_value,
)

SIZE = REFERENCE_DRAW_COUNT
SUMMED, INTEGRATED = "summed out", "integrated out"


@define_case(
    "p ~ dbeta(2, 2) q ~ dbeta(3, 2) n ~ dbin(p, 40) m ~ dbin(0.7, n) y ~ dbin(q, m)",
    {"n": SUMMED, "m": SUMMED},
    y=9,
)
def repeated_binomial(rng):
    p, q = rng.beta(2, 2, SIZE), rng.beta(3, 2, SIZE)
    n = rng.binomial(40, p)
    m = rng.binomial(n, 0.7)
    return stats.binom.logpmf(9, m, q), {"p": p, "q": q, "n": n, "m": m}


@define_case(
    "r ~ dunif(1, 4) q ~ dbeta(3, 3) "
    "for (i in 1:2) { n[i] ~ dnegbin(r / (r + 9 * i), r) y[i] ~ dbin(q, n[3 - i]) }",
    {"n": SUMMED},
    y=[11, 2],
)
def permuted_negative_binomial(rng):
    r, q = rng.uniform(1, 4, (SIZE, 1)), rng.beta(3, 3, (SIZE, 1))
    n = rng.negative_binomial(r, r / (r + np.array([9, 18])))
    return stats.binom.logpmf([2, 11], n, q).sum(axis=1), {"r": r, "q": q, "n": n}


@define_case(
    "rate ~ dgamma(4, 0.4) q ~ dbeta(3, 3) n ~ dpois(rate) m ~ dbin(q, n) "
    "y ~ dinterval(m, c(2, 6))",
    {"n": SUMMED, "m": "censored"},
    y=1,
)
def censored_child(rng):
    rate, q = rng.gamma(4, 2.5, SIZE), rng.beta(3, 3, SIZE)
    n = rng.poisson(rate)
    m = rng.binomial(n, q)
    return np.log((m > 2) & (m <= 6)), {"rate": rate, "q": q, "n": n, "m": m}


@define_case(
    "q ~ dbeta(3, 3) n ~ dgampois(12, 3) m ~ dbin(q, n) y ~ dnorm(m, 0.25)", {"n": SUMMED}, y=8
)
def latent_child(rng):
    q, n = rng.beta(3, 3, SIZE), rng.negative_binomial(3, 0.2, SIZE)
    m = rng.binomial(n, q)
    return stats.norm.logpdf(8, m, 2), {"q": q, "n": n, "m": m}


def define_ridge_case(name, text, draw_factor, compute_log_likelihood):
    def compute_reference(rng):
        x, q = draw_factor(rng), rng.beta(8, 12, SIZE)
        return compute_log_likelihood(x, q), {"x": x, "q": q}

    compute_reference.__name__ = name
    text += " q ~ dbeta(8, 12) y ~ dbin(q, n)"
    return define_case(text, {"n": SUMMED, "x": "NUTS"}, y=3000)(compute_reference)


RIDGE_CASES = [
    define_ridge_case(
        "bounded_factor",
        "x ~ dbeta(2, 1) n ~ dbin(x, 10000)",
        lambda rng: rng.beta(2, 1, SIZE),
        lambda x, q: stats.binom.logpmf(3000, 10000, x * q),
    ),
    define_ridge_case(
        "positive_factor",
        "x ~ dgamma(6, 0.001) n ~ dpois(x)",
        lambda rng: rng.gamma(6, 1000, SIZE),
        lambda x, q: stats.poisson.logpmf(3000, x * q),
    ),
    define_ridge_case(
        "logarithmic_factor",
        "x ~ dnorm(9, 4) n ~ dpois(exp(x))",
        lambda rng: rng.normal(9, 0.5, SIZE),
        lambda x, q: stats.poisson.logpmf(3000, np.exp(x) * q),
    ),
]


@define_case(
    "a ~ dnorm(0, 1) p ~ dbeta(2, 2) "
    "for (i in 1:3) { z[i] ~ dnorm(a + 0.3 * i, 4) y[i] ~ dbin(p * step(z[i] - 0.5), 3) }",
    {"z": INTEGRATED},
    y=[0, 2, 0],
)
def probit_occupancy(rng):
    a, p = rng.normal(size=(SIZE, 1)), rng.beta(2, 2, (SIZE, 1))
    z = rng.normal(a + np.array([0.3, 0.6, 0.9]), 0.5)
    return stats.binom.logpmf([0, 2, 0], 3, p * (z >= 0.5)).sum(axis=1), {"a": a, "p": p, "z": z}


@define_case(
    "a ~ dnorm(0, 1) for (i in 1:3) { z[i] ~ dlogis(0, 2) y[i] ~ dbern(2 * z[i] < a) }",
    {"z": INTEGRATED},
    y=[1, 1, 0],
)
def observed_logistic_comparison(rng):
    a, z = rng.normal(size=(SIZE, 1)), rng.logistic(0, 0.5, (SIZE, 3))
    return np.log(((2 * z < a) == [1, 1, 0]).all(axis=1)), {"a": a, "z": z}


@define_case(
    "a ~ dnorm(0, 1) z[1] ~ dnorm(0, 1) for (t in 2:3) { z[t] ~ dnorm(a * (z[t - 1] > 0), 1) } "
    "for (t in 1:3) { y[t] ~ dnorm(2 * (z[t] > 0), 1) }",
    {"z": INTEGRATED},
    y=[1.5, 0.2, 1.0],
)
def probit_sequence(rng):
    a, z = rng.normal(size=SIZE), rng.normal(size=(SIZE, 3))
    for t in (1, 2):
        z[:, t] += a * (z[:, t - 1] > 0)
    return stats.norm.logpdf([1.5, 0.2, 1.0], 2 * (z > 0)).sum(axis=1), {"a": a, "z": z}


CASES = [
    *(repeated_binomial, permuted_negative_binomial, censored_child, latent_child, *RIDGE_CASES),
    *(probit_occupancy, observed_logistic_comparison, probit_sequence),
]


@pytest.mark.parametrize("case", CASES)
def test_posterior_matches_reference(case):
    model = assert_posterior_matches(case)
    assert ("mean of the observed counts" in str(model.plan)) == (case in RIDGE_CASES)


def test_remainder_that_ignores_the_child_is_detected(monkeypatch):
    patch_arguments(monkeypatch, thinning, "_build_distributions", lambda n, q, y: (n, q, 0.0 * y))
    assert_posterior_differs(permuted_negative_binomial)


def test_shifted_threshold_is_detected(monkeypatch):
    patch_return_value(monkeypatch, thresholds, "_split_differences", lambda r: (r[0], r[1] + 0.3))
    assert_posterior_differs(probit_occupancy)


def compute_bounded_tail_error():
    """Return the error of a tail probability at the factors' bounds, in standard errors."""
    text = """model { x ~ dunif(0, 1)
      q ~ dbeta(5, 15)
      n ~ dpois(x * 3e6)
      y ~ dbin(q, n) }"""
    below = jagslite.sample(text, {"y": 648_000}, monitor="q", seed=1)["q"] < 0.23
    # The product x * q is 0.216 to within 0.1%, so q has the density prior(q) / q above that.
    posterior = stats.beta(4, 15)
    expected = 1 - posterior.sf(0.23) / posterior.sf(0.216)
    return abs(below.mean() - expected) / np.sqrt(expected * (1 - expected) / 1000)


def test_product_of_bounded_factors_reaches_the_tail_at_their_bounds():
    assert compute_bounded_tail_error() < 4


@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_missing_jacobian_of_bounded_factors_is_detected(monkeypatch):
    add_interval = product_transform.BoundedProductTransform._add_interval

    def add_with_wrong_jacobian(self, x):
        add_interval(self, x)
        self._jacobian[-2] = 0.3 * self._jacobian[-2]

    monkeypatch.setattr(
        product_transform.BoundedProductTransform, "_add_interval", add_with_wrong_jacobian
    )
    assert compute_bounded_tail_error() > 8


def test_missing_jacobian_is_detected(monkeypatch):
    def define_without_jacobian(self, x, log_x):
        self._define(x, product_transform.exp(log_x))

    transform_class = product_transform.ProductTransform
    monkeypatch.setattr(transform_class, "_define_logarithm", define_without_jacobian)
    assert_posterior_differs(RIDGE_CASES[1])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.filterwarnings("ignore:The model does not use")
def test_normalizing_constant_is_exact(seed):
    rng = np.random.default_rng(seed)
    p, q, r, y = *rng.uniform(0.1, 0.9, 2), rng.uniform(0.5, 5), rng.integers(15)
    n = np.arange(2000)
    priors = {
        "dpois(9 * r)": stats.poisson(9 * r),
        "dbin(p, 30)": stats.binom(30, p),
        "dnegbin(p, r)": stats.nbinom(r, p),
        "dgampois(7, r)": stats.nbinom(r, r / (r + 7)),
    }
    for text, prior in priors.items():
        compiled = compile_model(f"n ~ {text} y ~ dbin(q, n)", p=p, q=q, r=r, y=y)
        expected = special.logsumexp(prior.logpmf(n) + stats.binom.logpmf(y, n, q))
        assert evaluate_planned_density(compiled) == pytest.approx(expected)
    compiled = compile_model("z ~ dnorm(p, r) y ~ dpois(1 + step(z))", p=p, r=r, y=y)
    weights = stats.norm.cdf(np.array([-p, p]) * np.sqrt(r))
    expected = np.log(weights @ stats.poisson.pmf(y, [1, 2]))
    assert evaluate_planned_density(compiled) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        "x ~ dbin(0.5, 400) y ~ dbin(1 / (1 + x), x)",
        "x ~ dbin(0.5, 400) T(150,) y ~ dbin(0.01, x)",
        "x ~ dbin(0.5, 400) y ~ dbin(0.01, x) T(1,)",
        "x ~ dbin(0.5, 400) y ~ dbin(0.01, 2 * x)",
        "x ~ dnorm(0, 1) y ~ dpois(1 + x * step(x))",
        "x ~ dnorm(0, 1) y ~ dpois(1 + step(x) + step(x - 1))",
        "x ~ dnorm(0, 1) y ~ dpois(1 + step(x * x - 1))",
        "x ~ dnorm(0, 1) T(-1,) y ~ dpois(1 + step(x))",
    ],
)
def test_node_with_another_use_stays_in_the_chain(text):
    model = jagslite.Model(f"model {{ {text} }}", {"y": 2}, chains=1, seed=1)
    assert model.plan["x"] not in (SUMMED, INTEGRATED)
