"""Highest-density intervals, exceedance probabilities and the printed summary."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import jagslite
from jagslite.results import diagnostics, summary, trace

HIERARCHY = """model {
  for (i in 1:N) {
    z[i] ~ dnorm(u[1] + b[1], tau)
    fitted[i] <- b[2] * i
  }
  for (j in 1:3) { u[j] ~ dnorm(m, 1) }
  for (k in 1:25) { b[k] ~ dnorm(0, 1) }
  total <- sum(u)
  m ~ dnorm(0, 1)
  tau ~ dgamma(2, 2)
  sigma <- pow(tau, -0.5)
}"""
MONITORS = ["z", "fitted", "u", "total", "b", "m", "sigma"]


def compute_exact_hdi(distribution, probability):
    def compute_interval(lower_tail):
        return distribution.ppf([lower_tail, lower_tail + probability])

    result = optimize.minimize_scalar(
        lambda p: np.ptp(compute_interval(p)), bounds=(0, 1 - probability), options={"xatol": 1e-9}
    )
    return compute_interval(result.x)


def compute_z_scores(estimates, expected):
    """Return the errors of the means of independent `estimates`, in standard errors."""
    return np.abs(np.mean(estimates, axis=0) - expected) / stats.sem(estimates)


@pytest.mark.parametrize("distribution", [stats.gamma(3), stats.beta(8, 2), stats.lognorm(0.5)])
def test_hdi_and_exceedance_match_closed_forms(build_fit_from_arrays, distribution):
    fit = build_fit_from_arrays(x=distribution.rvs((4, 2500, 20), random_state=1))
    table = fit.summary(quantiles=[0.05, 0.95], hdi=0.9, threshold=[0.75, 2])
    expected = compute_exact_hdi(distribution, 0.9)
    assert compute_z_scores(table[["hdi_lower", "hdi_upper"]].to_numpy(), expected).max() < 4
    assert compute_z_scores(table["P(>0.75)"], distribution.sf(0.75)) < 4
    # The test tells these from the equal-tailed interval and from the other tail.
    assert compute_z_scores(table[["5%", "95%"]].to_numpy(), expected).min() > 10
    assert compute_z_scores(table["P(>0.75)"], distribution.cdf(0.75)) > 10


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(-5, 5), min_size=1, max_size=30), st.floats(0.01, 0.99))
def test_hdi_holds_its_probability_and_exceedance_is_strict(
    build_fit_from_arrays, values, probability
):
    row = build_fit_from_arrays(x=[values]).summary(hdi=probability, threshold=0).loc["x"]
    assert np.mean([row["hdi_lower"] <= x <= row["hdi_upper"] for x in values]) >= probability
    assert row["P(>0)"] == np.mean([x > 0 for x in values])


def test_nan_draws_and_moments_have_no_interval_or_probability(build_fit_from_arrays):
    columns = ["hdi_lower", "hdi_upper", "P(>-1)"]
    with_nan = build_fit_from_arrays(x=[[1, 2, np.nan, 4, 5]])
    with_moments = jagslite.sample("model { x ~ dnorm(0, 1) }", moments="x", seed=1)
    for fit in with_nan, with_moments:
        assert fit.summary(hdi=0.5, threshold=-1)[columns].isna().all(axis=None)


@pytest.mark.parametrize(
    ("name", "value"),
    [("hdi", x) for x in (95, 0, 1, True, "0.9", [0.9], np.nan)]
    + [("threshold", x) for x in ("0", np.nan, True, [[0, 1]], [0, [1]], {"x": 0})],
)
def test_invalid_arguments_are_named(build_fit_from_arrays, name, value):
    with pytest.raises(jagslite.UsageError, match=f"`{name}`"):
        build_fit_from_arrays(x=[[1, 2, 3]]).summary(**{name: value})


@pytest.fixture(scope="module")
def hierarchy():
    return jagslite.Model(HIERARCHY, {"N": 3000}, seed=1).sample(30, MONITORS, check=False)


def test_top_level_parameters_come_first_also_after_loading(hierarchy, tmp_path):
    hierarchy.save(tmp_path / "run.fit")
    for fit in hierarchy, jagslite.load(tmp_path / "run.fit"):
        assert fit.order_names() == ["m", "sigma", "b", "u", "total", "z", "fitted"]
        assert [line.split()[0] for line in str(fit).splitlines()[1:4]] == ["m", "sigma", "b[1]"]


def test_printing_abridges_latent_states_without_their_diagnostics(hierarchy, monkeypatch):
    element_counts = []

    def count_and_compute(draws):
        element_counts.append(len(draws))
        return diagnostics.compute_diagnostics(draws)

    monkeypatch.setattr(summary, "compute_diagnostics", count_and_compute)
    text = str(hierarchy)
    assert "b[25]" in text and "z[5]" in text and "z[6]" not in text
    assert 'z: the first 5 of 3,000 elements; summary("z")' in text
    assert sum(element_counts) == 31 + 2 * 5
    assert list(hierarchy.summary().index[[0, -1]]) == ["z[1]", "sigma"]


def test_printing_keeps_labels_beside_unlabelled_nodes(build_fit_from_arrays):
    fit = build_fit_from_arrays({"b": [["x", "y"]]}, a=np.ones((2, 5)), b=np.ones((2, 5, 2)))
    assert str(fit) == summary.format_summary_text(fit.summary())


def test_threads_give_the_same_table(hierarchy, monkeypatch):
    expected = hierarchy.summary("z")
    monkeypatch.setattr(trace, "_MIN_THREADED_VALUES", 0)
    monkeypatch.setattr(trace, "_MAX_CONCURRENT_VALUES", 1 << 18)
    pd.testing.assert_frame_equal(hierarchy.summary("z"), expected)


def test_direct_autocovariances_give_the_ess_of_the_fft(autoregressive, monkeypatch):
    draws = np.stack([autoregressive(rho) for rho in np.linspace(-0.9, 0.99, 40)])
    draws[::3] = draws[::3].round()
    direct = diagnostics.compute_diagnostics(draws)
    monkeypatch.setattr(diagnostics, "_MIN_DIRECT_VALUES", np.inf)
    np.testing.assert_allclose(direct, diagnostics.compute_diagnostics(draws), rtol=1e-9)
