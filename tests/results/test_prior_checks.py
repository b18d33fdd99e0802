"""Power-scaling, the plots of priors, and the prior groups of ArviZ, against closed forms."""

import numpy as np
import pytest
from scipy import integrate, stats

import jagslite
from jagslite.results import sensitivity

pytestmark = pytest.mark.filterwarnings(
    "ignore::jagslite.ConvergenceWarning", "ignore::FutureWarning"
)

NORMAL = "model { for (i in 1:length(y)) { y[i] ~ dnorm(mu, 1) }  mu ~ %s  twice <- 2 * mu }"
Y = np.array([1.2, 2.9, 2.0, 1.5, 2.4])
HIERARCHY = """model {
  for (i in 1:5) { %s }
  mu ~ dnorm(0, 1)
  sigma ~ dexp(1)
}"""


def sample(model, data=None, draws=500, **options):
    return jagslite.sample(model, data or {"y": Y}, draws=draws, seed=1, cores=1, **options)


@pytest.fixture(scope="module")
def conflicting_fit():
    return sample(NORMAL % "dnorm(0, 4)", draws=5000)


def get_posterior(prior_power=1.0, likelihood_power=1.0):
    precision = 4 * prior_power + len(Y) * likelihood_power
    return stats.norm(Y.sum() * likelihood_power / precision, precision**-0.5)


def test_power_scaled_moments_equal_closed_form(conflicting_fit):
    mu = conflicting_fit["mu"].ravel()
    for factor, log_density in sensitivity.compute_log_factors(conflicting_fit, None).items():
        for power in (0.8, 1.25):
            weights = sensitivity.compute_power_weights(log_density, power)
            exact = get_posterior(**{f"{factor}_power": power})
            mcse = exact.std() * np.sqrt(2 * weights @ weights)
            assert abs(weights @ mu - exact.mean()) < 4 * mcse < abs(mu.mean() - exact.mean())
            assert abs(np.sqrt(weights @ (mu - exact.mean()) ** 2) - exact.std()) < 4 * mcse


def test_sensitivity_equals_quadrature(conflicting_fit):
    row, mu = conflicting_fit.compute_prior_sensitivity().loc["mu"], conflicting_fit["mu"]
    exact, scaled = get_posterior(), get_posterior(1.01)
    x = np.linspace(mu.min(), mu.max(), 2001)  # the distance depends on the range of the draws
    distances = []
    for p, q in ((exact.cdf(x), scaled.cdf(x)), (exact.sf(x), scaled.sf(x))):
        divergence = p * np.log2(2 * p / (p + q)) + q * np.log2(2 * q / (p + q))
        distances.append(np.sqrt(integrate.simpson(divergence) / integrate.simpson(p + q)))
    assert row["prior"] == pytest.approx(max(distances) / np.log2(1.01), rel=0.05)
    mean_shift = (scaled.mean() - exact.mean()) / np.log2(1.01) / exact.std()
    assert row["mean_shift"] == pytest.approx(mean_shift, rel=0.05)
    assert row["diagnosis"] == "possible prior-data conflict"


@pytest.mark.parametrize(
    ("prior", "diagnosis"),
    [
        ("dnorm(0, 1.0E-6)", ""),
        ("dunif(-9, 9)", ""),
        ("dflat()", ""),
        ("dnorm(2, 400)", "strong prior, weak likelihood"),
    ],
)
def test_diagnosis(prior, diagnosis):
    assert sample(NORMAL % prior).compute_prior_sensitivity().loc["mu", "diagnosis"] == diagnosis


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a[i] ~ dnorm(mu, 1 / sigma^2)  y[i] ~ dnorm(a[i], 1)", {"mu", "sigma"}),
        ("a[i] ~ dnorm(0, 1)  y[i] ~ dnorm(mu + sigma * a[i], 1)", {"mu", "sigma"}),
        ("a[i] ~ dnorm(0, 1)  y[i] ~ dnorm(mu + a[i], sigma)", {"a", "mu", "sigma"}),
        ("a[i] ~ dnorm(0, 0.1 * sigma)  y[i] ~ dnorm(mu + a[i], sigma)", {"a", "mu", "sigma"}),
    ],
)
def test_only_top_level_priors_are_scaled(body, expected):
    fit = sample(HIERARCHY % body, draws=50)
    assert set(fit.run.compute_log_prior(None)) == expected
    log_prior = stats.norm.logpdf(fit["mu"]) + stats.expon.logpdf(fit["sigma"])
    factors = sensitivity.compute_log_factors(fit, ["mu", "sigma"])
    np.testing.assert_allclose(factors["prior"], log_prior)
    with pytest.raises(jagslite.UsageError, match="`priors` names `y`"):
        fit.compute_prior_sensitivity(priors="y")


def test_prior_posterior_overlap_equals_quadrature(tmp_path):
    x = np.linspace(-4, 4, 4001)
    overlap = integrate.simpson(np.minimum(stats.norm.pdf(x, 0, 0.5), get_posterior().pdf(x)), x=x)
    fit = sample(NORMAL % "dnorm(0, 4)", draws=5000, monitor=["mu", "twice"])
    for axes in fit.plot("prior_posterior", path=tmp_path / "plot.png").axes:
        percentage = float(axes.get_title("left").split()[-1].rstrip("%)"))
        assert abs(percentage - 100 * overlap) < 2


@pytest.mark.parametrize("prior", ["dnorm(0, 1.0E-6)", "dgamma(0.001, 0.001)", "dflat()"])
def test_vague_prior_is_visible_beside_posterior(prior, tmp_path):
    fit = sample(NORMAL % prior)
    (axes,) = fit.plot("prior_posterior", path=tmp_path / "plot.png").axes
    assert np.ptp(axes.get_xlim()) < 20 * fit["mu"].std()
    # A density like 1/x has a median that is a tenth of this height.
    assert 0.035 < np.quantile(axes.lines[0].get_ydata(), 0.95) / axes.get_ylim()[1] < 1


@pytest.mark.parametrize(
    ("prior", "scale"), [("dnorm(0, 1)", "linear"), ("dnorm(0, 1e-6)", "symlog")]
)
def test_prior_predictive_plot_needs_no_fit(prior, scale, tmp_path):
    for source in (sample(NORMAL % prior), jagslite.sample_prior(NORMAL % prior, {"y": Y}, seed=1)):
        (axes,) = source.plot("prior_predictive", path=tmp_path / "plot.png").axes
        assert axes.get_xscale() == scale
        np.testing.assert_array_equal(axes.lines[-1].get_xdata()[1:], np.sort(Y))


def test_improper_prior_has_no_predictive_plot(tmp_path):
    with pytest.raises(jagslite.UsageError, match="improper"):
        sample(NORMAL % "dflat()").plot("prior_predictive", path=tmp_path / "plot.png")


def test_sensitivity_plot_follows_closed_form(conflicting_fit, tmp_path):
    (axes,) = conflicting_fit.plot("sensitivity", path=tmp_path / "plot.png").axes
    powers, means = axes.lines[0].get_data()
    np.testing.assert_allclose(means[2:7], get_posterior(powers[2:7]).mean(), atol=0.03)


COUNTS = """model {
  for (i in 1:3) { n[i] ~ dpois(rate)  y[i] ~ dbin(0.5, n[i]) }
  rate ~ dgamma(6, 2)
  flat ~ dflat()
  w ~ dnorm(flat, 1)
}"""


def test_arviz_has_prior_groups_and_integer_counts():
    fit = sample(COUNTS, {"y": [1, np.nan, 3], "w": 2})
    data = fit.to_arviz(predictive=True)
    assert set(data.prior.data_vars) == {"n", "rate"}
    assert stats.kstest(data.prior["rate"].values.ravel(), stats.gamma(6, scale=0.5).cdf)[1] > 0.001
    assert set(data.log_prior.data_vars) == {"rate", "flat"}
    np.testing.assert_allclose(
        data.log_prior["rate"], stats.gamma.logpdf(fit["rate"], 6, scale=0.5)
    )
    for group in (data.observed_data, data.posterior_predictive, data.prior_predictive):
        assert (group["y"].dtype, group["y"].shape[-1]) == (np.int64, 2)
    assert data.posterior["n"].dtype == data.prior["n"].dtype == np.int64
    assert data.observed_data["w"].dtype == data.log_likelihood["y"].dtype == np.float64
    assert not hasattr(fit.to_arviz(prior=False), "prior")


def test_prior_draws_go_under_prior():
    data = jagslite.sample_prior(NORMAL % "dnorm(0, 1)", {"y": Y}, seed=1).to_arviz()
    assert not hasattr(data, "posterior")
    assert (list(data.prior.data_vars), list(data.prior_predictive.data_vars)) == (["mu"], ["y"])
    np.testing.assert_array_equal(data.observed_data["y"], Y)


def test_observed_loop_bound_stays_fixed_in_prior_draws():
    model = "model { n ~ dpois(r)  r ~ dexp(1)  for (i in 1:n) { y[i] ~ dnorm(r, 1) } }"
    data = sample(model, {"n": 5, "y": Y}, draws=50).to_arviz(predictive=True)
    assert data.prior_predictive["y"].shape == (4, 50, 5)


def test_arviz_omits_prior_that_cannot_be_drawn():
    model = "model { k ~ dcat(p)  p ~ ddirch(c(1, 1))  a[k] ~ dnorm(0, 1)  y ~ dnorm(a[1], p[1]) }"
    fit = sample(model, {"k": 1, "y": 0.5}, draws=50)
    with pytest.warns(jagslite.JagsliteWarning, match="`prior` is omitted"):
        assert not hasattr(fit.to_arviz(), "prior")


@pytest.mark.parametrize(
    ("statement", "data", "dialect"),
    [
        ("one ~ dconstraint(b[1] < b[2])", {"one": 1}, "nimble"),
        ("one ~ dbern(step(b[2] - b[1]))", {"one": 1}, "jags"),
        ("one ~ dinterval(b[2] - b[1], 0)", {"one": 1}, "jags"),
        (None, {}, "openbugs"),
    ],
)
def test_prior_draws_obey_an_order_constraint(statement, data, dialect):
    """The larger of two standard normal values has mean 1 / √π and variance 1 - 1 / π."""
    priors = "b[1] ~ dnorm(0, 1) I(, b[2]); b[2] ~ dnorm(0, 1) I(b[1], )"
    if statement:
        priors = f"for (k in 1:2) {{ b[k] ~ dnorm(0, 1) }} {statement}"
    text = f"model {{ {priors}\n for (k in 1:2) {{ y[k] ~ dnorm(b[k], 1) }} }}"
    data = data | {"y": [0.0, 1.0]}
    prior = jagslite.sample_prior(text, data, seed=1, dialect=dialect)
    assert list(prior) == ["b", "y"] and prior.draws == 1000
    assert (prior["b[1]"] < prior["b[2]"]).all()
    assert abs(prior["y[2]"].mean() - np.pi**-0.5) < 4 * np.sqrt((2 - 1 / np.pi) / 4000)
    fit = jagslite.sample(text, data, seed=1, dialect=dialect)
    x, density = fit.plot("prior_posterior", "b[2]").axes[0].lines[0].get_data()
    assert np.abs(density - 2 * stats.norm.pdf(x) * stats.norm.cdf(x)).max() < 0.08
    assert [axes.get_xlabel() for axes in fit.plot("prior_predictive").axes] == ["y"]


def test_constraint_that_almost_never_holds_is_an_error(monkeypatch):
    monkeypatch.setattr("jagslite.runtime.evaluation.prior_constraints._MAX_VALUE_COUNT", 10_000)
    text = "model { b ~ dnorm(0, 1); y ~ dnorm(b, 1); one ~ dbern(step(b - 6)) }"
    with pytest.raises(jagslite.ModelError, match=r"only 0 of .* draws satisfy it"):
        jagslite.sample_prior(text, {"y": 7, "one": 1}, seed=1)


def test_derived_node_has_its_prior_and_a_constant_has_no_panel():
    text = "model { d[1] <- 0; d[2] ~ dnorm(0, 4); y ~ dnorm(d[2], 1) }"
    fit = jagslite.sample(text, {"y": 1}, seed=1).derive_nodes("ratio <- exp(d)")
    (axes,) = fit.plot("prior_posterior", "ratio").axes
    x, density = axes.lines[0].get_data()
    assert np.abs(density - stats.lognorm.pdf(x, 0.5)).mean() < 0.03
