from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import jagslite

MEAN = "model { for (i in 1:length(y)) { y[i] ~ dnorm(m, 1) }\n m ~ dnorm(0, 1) }"
SURVIVAL = """model {
  for (i in 1:length(t)) { late[i] ~ dinterval(t[i], 2); t[i] ~ dexp(rate) }
  rate ~ dgamma(1, 1)
}"""


def test_log_likelihood_does_not_depend_on_what_was_monitored(line):
    text, data = line
    data["y"][3] = np.nan
    fit = jagslite.sample(text, data, ["mu", "tau"], thin=2, seed=1)
    expected = stats.norm.logpdf(data["y"], fit["mu"], fit["tau"][..., None] ** -0.5)
    data["y"] += 100  # the fit has its own copy
    np.testing.assert_allclose(fit.log_likelihood()["y"], expected)
    assert np.isnan(expected[..., 3]).all()


def test_log_likelihood_of_censored_values_is_the_interval_mass():
    fit = jagslite.sample(SURVIVAL, {"t": [0.5, None], "late": [0, 1]}, "rate", seed=1)
    rate, terms = fit["rate"], fit.log_likelihood()
    assert list(terms) == ["t"]
    np.testing.assert_allclose(terms["t"], np.stack([np.log(rate) - rate / 2, -2 * rate], -1))


def test_loo_matches_exact_leave_one_out():
    y = np.random.default_rng(3).normal(1, 1, 12)
    exact = stats.norm.logpdf(y, (y.sum() - y) / 12, np.sqrt(1 + 1 / 12))
    actual = jagslite.sample(MEAN, {"y": y}, draws=5000, seed=1).loo().pointwise["elpd"]
    error = np.abs(y - y.mean()).max() / np.sqrt(12 * 20_000)
    assert np.abs(actual - exact).max() < 6 * error


def test_dic_penalty_of_a_normal_mean_is_its_information_fraction():
    fit = jagslite.sample(MEAN, {"y": [0.3, 1.0, 2.0]}, draws=5000, seed=1)
    draws = np.nansum(fit.run.compute_penalties()["y"].values, axis=2)
    assert abs(fit.dic().penalty - 3 / 4) < 5 * draws.std() / np.sqrt(draws.size)


def test_dic_penalty_of_censored_data_counts_the_parameters():
    text = SURVIVAL.replace("dexp(rate)", "dweib(shape, rate)").replace(
        "rate ~", "shape ~ dexp(0.1); rate ~"
    )
    t = 2 * stats.weibull_min.ppf((np.arange(200) + 0.5) / 200, 3)
    fit = jagslite.sample(text, {"t": np.where(t > 2, np.nan, t), "late": t > 2}, seed=1)
    draws = fit.run.compute_penalties()["t"].values.sum(axis=2)
    assert abs(draws.mean() - 2) < 0.05 + 8 * draws.std() / np.sqrt(draws.size)


def test_dic_raises_where_it_is_undefined():
    with pytest.raises(jagslite.UsageError, match="at least two"):
        jagslite.sample(MEAN, {"y": [1, 2]}, chains=1, seed=1).dic()
    with pytest.raises(jagslite.UsageError, match="`y` can take"):
        jagslite.sample("model { y ~ dunif(0, top); top ~ dexp(1) }", {"y": 1}, seed=1).dic()


@pytest.mark.parametrize(
    ("likelihood", "constant"),
    [
        ("dpois(1000 - logdensity.norm(y[i], m, 1))", 0),
        ("dpois(0.5 * pow(y[i] - m, 2) + 10)", 0),
        ("dbern(exp(-0.5 * pow(y[i] - m, 2)) / 100)", 1),
        ("dbin(dnorm(y[i], m, 1), 1)", 1),
    ],
)
def test_dic_penalty_is_exact_under_the_zeros_and_ones_tricks(likelihood, constant):
    text = f"model {{ for (i in 1:3) {{ z[i] ~ {likelihood} }}; m ~ dnorm(0, 1) }}"
    fit = jagslite.sample(text, {"y": [-2, 1, 3], "z": [constant] * 3}, draws=3000, seed=1)
    draws = fit.run.compute_penalties()["z"].values.sum(axis=2)
    assert abs(fit.dic().penalty - 3 / 4) < 8 * draws.std() / np.sqrt(draws.size)


def test_dic_penalty_of_real_zero_counts_is_the_poisson_divergence():
    text = "model { for (i in 1:3) { z[i] ~ dpois(rate) }; rate ~ dgamma(2, 1) }"
    fit = jagslite.sample(text, {"z": [0, 0, 0]}, draws=3000, seed=1)
    draws = fit.run.compute_penalties()["z"].values.sum(axis=2)
    # 3 cov(rate, log rate), which is 3 / 4 under the Gamma(2, 4) posterior.
    assert abs(draws.mean() - 3 / 4) < 8 * draws.std() / np.sqrt(draws.size)


@pytest.mark.filterwarnings("ignore:LOO may be unreliable")
def test_concurrent_evaluations_equal_sequential_ones(line):
    fit = jagslite.sample(*line, draws=100, seed=1)
    calls = [lambda: fit.loo().elpd, lambda: fit.dic().dic, lambda: fit.predict()["y"].sum()] * 4
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(call) for call in calls]
    assert [future.result() for future in futures] == [call() for call in calls[:3]] * 4
