"""OpenBUGS's further distributions and functions, against SciPy and closed forms."""

import numpy as np
import pytest
from scipy import special, stats

import jagslite
from tests.library.harness import GraphHarness, call_function
from tests.library.test_distribution_batch import log_density, passes_kolmogorov_test

CASES = [
    ("dgeom0", [0.3], stats.geom(0.3, -1)),
    ("dgeom1", [0.3], stats.geom(0.3)),
    ("dtriang", [1.0, 2.0, 5.0], stats.triang(0.25, 1, 4)),
    ("dtriang", [1.0, 1.0, 5.0], stats.triang(0, 1, 4)),
    ("dtrap", [1.0, 2.0, 3.0, 5.0], stats.trapezoid(0.25, 0.5, 1, 4)),
    ("dtrap", [1.0, 2.0, 5.0, 5.0], stats.trapezoid(0.25, 1, 1, 4)),
    ("dgen.f", [3.0, 7.0, -1.0, 4.0], stats.f(3, 7, -1, 0.5)),
]


def sample_model(relations, data=None, monitor=None):
    return jagslite.sample(f"model {{ {relations} }}", data, monitor=monitor, seed=1, cores=1)


@pytest.mark.parametrize(("name", "parameters", "reference"), CASES)
def test_formulas_and_draws_match_scipy(name, parameters, reference):
    x, stem = reference.ppf([0.001, 0.11, 0.43, 0.77, 0.999]), name[1:]
    actual = call_function(f"logdensity.{stem}", x, *parameters)
    np.testing.assert_allclose(actual, log_density(reference, x))
    np.testing.assert_allclose(call_function(f"q{stem}", reference.cdf(x), *parameters), x)
    x = np.array([-5, *x, 50])
    np.testing.assert_allclose(call_function(f"cdf.{stem}", x, *parameters), reference.cdf(x))
    np.testing.assert_allclose(call_function(f"rel.{stem}", x, *parameters), reference.sf(x))
    harness = GraphHarness()
    draws = harness.evaluate(harness.make_distribution(name, parameters).draw(2000))
    assert passes_kolmogorov_test(draws, reference.cdf, hasattr(reference, "pmf"))


@pytest.mark.parametrize(("name", "parameters"), [CASES[k][:2] for k in (0, 1, 2, 4, 6)])
def test_gradient_matches_finite_differences(name, parameters):
    harness = GraphHarness()
    distribution = harness.make_distribution(name, map(harness.make_variable, parameters))
    x = harness.make_constant(4.0)
    harness.assert_gradient_matches(distribution.log_density(x) + distribution.log_mass(x, None))


def test_gammap_matches_scipy():
    assert call_function("gammap", 2.5, 1.2) == pytest.approx(special.gammainc(2.5, 1.2))


def test_eigenvalues_are_increasing_or_nan():
    assert call_function("eigen.vals", [[2, 1], [1, 2]]) == pytest.approx([1, 3])
    assert np.isnan(call_function("eigen.vals", [[2, 1], [0, 2]])).all()


def test_property_functions_take_openbugs_parameters():
    model = """model {
      a <- cdf.hyper(4, 9, 10, 16, 1.8)  b <- pdf.f(1, 3, 7, -1, 4)  x ~ df(3, 7, 5, 4)
    }"""
    values = jagslite.Model(model, chains=1).values(["a", "b", "x"])
    assert values["a"] == pytest.approx(stats.nchypergeom_fisher(16, 9, 10, 1.8).cdf(4))
    assert values["b"] == pytest.approx(stats.f(3, 7, -1, 0.5).pdf(1))
    assert values["x"] > 5


@pytest.mark.parametrize(("name", "order"), [("rand.walk", 1), ("stoch.trend", 2)])
def test_time_series_prior_has_gaussian_posterior(name, order):
    y = np.array([-2.0, 1.0, -1.0, 0.5, 3.0])
    relations = f"x[1:5] ~ {name}(2)  for (t in 1:5) {{ y[t] ~ dnorm(x[t], 1) }}"
    summary = sample_model(relations, {"y": y}).summary()
    differences = np.diff(np.eye(5), order, axis=0)
    covariance = np.linalg.inv(2 * differences.T @ differences + np.eye(5)) - 0.2
    assert (abs(summary["mean"] - covariance @ y) < 4 * summary["mcse"]).all()
    np.testing.assert_allclose(summary["sd"], np.sqrt(covariance.diagonal()), rtol=0.06)


def test_replicates_follow_posterior_predictive_distribution():
    relations = """m ~ dnorm(0, 1)
    for (i in 1:2) { y[i] ~ dnorm(m, 1)  p[i] <- post.p.value(y[i]) }
    r <- replicate.post(y[1])"""
    fit = sample_model(relations, {"y": [0.0, 3.0]}, ["p", "r"])
    predictive = stats.norm(1, np.sqrt(4 / 3))
    assert stats.kstest(fit["r"].ravel(), predictive.cdf).pvalue > 1e-4
    np.testing.assert_allclose(fit["p"].mean(axis=(0, 1)), predictive.cdf([0, 3]), atol=0.025)


def test_vector_replicate_has_shape_of_its_node():
    relations = (
        "p[1:2] ~ ddirch(c(1, 1))  y[1, ] ~ dmulti(p[], 5)  r[1:2] <- replicate.postM(y[1, ])"
    )
    assert (sample_model(relations, {"y": [[2, 3]]}, "r")["r"].sum(axis=2) == 5).all()


@pytest.mark.parametrize(
    ("relations", "message"),
    [
        ("a <- 1  r <- replicate.post(a)", "one node that is defined by `~`"),
        ("r <- post.p.value(1 + 2)", "one node that is defined by `~`"),
        ("a ~ dnorm(0, 1)  r <- replicate.prior(a)", "does not have `replicate.prior`"),
        ("x[1:3] ~ rand.walk(1, 2)", "takes 1 argument"),
    ],
)
def test_invalid_call_is_reported(relations, message):
    with pytest.raises(jagslite.ModelError, match=message):
        jagslite.Model(f"model {{ {relations} }}")
