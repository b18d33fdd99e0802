import numpy as np
import pytest
from scipy import integrate, stats

from tests.library.harness import GraphHarness, call_function

PARAMETERS = [[1.5, 0.3, 0.4, 0.8], [0.8, 0.0, 0.9, -3.0], [2.0, 0.1, 0.5, 0.0]]


def compute_density(x, alpha, tau, beta, delta):
    """Sum 200 terms of Feller's sine series."""
    beta, delta = (1 - beta, -delta) if x > 0 else (beta, delta)
    k, t = np.arange(1, 201) * np.pi, abs(x) - tau
    series = np.sum(k * np.exp(-0.5 * (k / alpha) ** 2 * t) * np.sin(k * beta))
    return series / alpha**2 * np.exp(-delta * alpha * beta - 0.5 * delta**2 * t)


@pytest.mark.parametrize("parameters", PARAMETERS)
def test_density_matches_sine_series(parameters):
    times = parameters[1] + parameters[0] ** 2 * np.array([0.03, 0.2, 0.399, 0.401, 1, 20])
    x = np.concatenate([times, -times])
    expected = np.array([compute_density(value, *parameters) for value in x])
    np.testing.assert_allclose(call_function("dlogwiener", x, *parameters), np.log(expected), 1e-8)
    np.testing.assert_allclose(call_function("dwiener", x, *parameters), expected, 1e-8)


def test_density_is_zero_before_non_decision_time_and_positive_after():
    actual = call_function("dlogwiener", [0.2, -0.3, -0.301], 1.0, 0.3, 0.5, 0.0)
    assert actual == pytest.approx([-np.inf, -np.inf, stats.levy.logpdf(1e-3, scale=0.25)])


@pytest.mark.parametrize("x", [-0.5, 0.6, -2.0, 3.0])
def test_gradient_matches_finite_differences(x):
    harness = GraphHarness()
    distribution = harness.make_distribution("dwiener", map(harness.make_variable, PARAMETERS[0]))
    harness.assert_gradient_matches(distribution.log_density(harness.make_constant(x)))


@pytest.mark.parametrize("parameters", PARAMETERS)
def test_draws_match_integrated_density(parameters):
    harness = GraphHarness()
    draws = harness.evaluate(harness.make_distribution("dwiener", parameters).draw(20000))
    times = parameters[1] + np.geomspace(1e-6, 40, 2000)
    grid = np.concatenate([-times[::-1], times])
    cdf = integrate.cumulative_trapezoid(
        call_function("dwiener", grid, *parameters), grid, initial=0
    )
    assert cdf[-1] == pytest.approx(1, abs=1e-4)
    assert stats.kstest(np.interp(draws, grid, cdf), "uniform").pvalue > 1e-4
