"""Evaluation of fits whose replay differs from the original run, as on another processor."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jagslite

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
# Only u + v is identified, so draws of u and v from different runs give an absurd likelihood.
RIDGE = """model {
  for (i in 1:N) { y[i] ~ dnorm(u + v, 1) }
  u ~ dnorm(0, 0.01)
  v ~ dnorm(0, 0.01)
  total <- u + v
}"""
Y = np.random.default_rng(1).normal(3, 1, 20)
RIDGE_DATA = {"N": len(Y), "y": Y}
MEAN_VARIANCE = 1 / (len(Y) + 1 / 200)  # the posterior of u + v is normal
MEAN = Y.sum() * MEAN_VARIANCE
DEVIANCE = len(Y) * (np.log(2 * np.pi) + MEAN_VARIANCE) + np.sum((Y - MEAN) ** 2)


def expect_mismatch():
    return pytest.warns(jagslite.JagsliteWarning, match="cannot be replayed")


def change_start_keys(fit):
    """Leave the start states valid, but make them lead to other draws than `fit` holds."""
    states = fit.run.record.states
    states.starts = [state._replace(key=~state.key) for state in states.starts]


def sample_irreproducibly(**options):
    fit = jagslite.sample(RIDGE, RIDGE_DATA, seed=1, **options)
    change_start_keys(fit)
    return fit


def assert_mean_matches(draws, expected):
    """The draws of this model are independent."""
    assert abs(draws.mean() - expected) < 4.5 * draws.std() / np.sqrt(draws.size)


def assert_deviance_matches(fit):
    with expect_mismatch():
        assert_mean_matches(-2 * fit.log_likelihood()["y"].sum(axis=2), DEVIANCE)


@pytest.mark.parametrize("options", [{"monitor": "u"}, {"monitor": [], "moments": "u"}], ids=str)
def test_differing_replay_is_never_mixed_with_saved_draws(options):
    fit = sample_irreproducibly(**options)
    assert_deviance_matches(fit)
    with expect_mismatch():
        assert_mean_matches((fit.predict(monitor="total")["total"] - MEAN) ** 2, MEAN_VARIANCE)
    with expect_mismatch():
        assert fit.dic().penalty == pytest.approx(1, abs=0.2)
    with expect_mismatch():
        assert fit.loo().elpd == pytest.approx(-DEVIANCE / 2 - 0.5, abs=0.5)


def test_difference_in_one_saved_draw_is_detected():
    """Chains can diverge and coalesce again, so equal end states do not verify a replay."""
    fit = jagslite.sample(RIDGE, RIDGE_DATA, "u", seed=1)
    expected = jagslite.sample(RIDGE, RIDGE_DATA, seed=1).log_likelihood()["y"]
    fit["u"][2, 500] += 5
    with expect_mismatch():
        np.testing.assert_array_equal(fit.log_likelihood()["y"], expected)


def test_difference_that_monitors_hide_is_detected_in_the_end_state():
    text = "model { m ~ dt(0, 1, 3); y ~ dt(m, 1, 3); constant <- step(m + 1.0E9) }"
    fit = jagslite.sample(text, {"y": 1}, "constant", seed=1)
    change_start_keys(fit)
    with expect_mismatch():
        fit.log_likelihood()


def test_saved_draws_are_used_when_they_suffice():
    fit = sample_irreproducibly(monitor=["u", "v"])
    with warnings.catch_warnings(action="error"):
        total = fit.predict(monitor="total")["total"]
    np.testing.assert_allclose(total, fit["u"] + fit["v"])


def test_prediction_compares_parents_within_one_set_of_draws():
    """Setting `w` to 1 removes `s` from the parents of `r[1]`, and leaves `r[2]` as it was."""
    text = """model {
      for (i in 1:2) { r[i] ~ dnorm(m + s * (1 - w[i]), 0.01) }
      for (k in 1:3) { y[k] ~ dnorm(r[g[k]], 1.0E4) }
      m ~ dnorm(0, 1)
      s ~ dnorm(0, 1)
    }"""
    fit = jagslite.sample(text, {"w": [0, 1], "g": [1, 2, 2], "y": [5, -5, -5]}, "m", seed=1)
    change_start_keys(fit)
    with expect_mismatch():
        r = fit.predict({"w": [1, 1]}, "r")["r"]
    assert r[..., 0].std() > 5 and np.abs(r[..., 1] + 5).max() < 0.1


def test_continued_fit_is_consistent_after_a_differing_replay():
    fit = sample_irreproducibly(monitor="u")
    assert_deviance_matches(jagslite.resume(fit, 500))
    continued = jagslite.Model.from_fit(fit).sample(1000, ["u", "total"])
    with warnings.catch_warnings(action="error"):
        total = continued.predict(monitor="total")["total"]
    np.testing.assert_allclose(total, continued["total"])


@pytest.mark.filterwarnings("ignore:LOO may be unreliable")
def test_concurrent_evaluations_equal_sequential_ones(line):
    def evaluate_fit(fit):
        return fit.loo().elpd, fit.dic().dic, fit.predict()["y"].sum()

    def sample_fits():
        model = jagslite.Model(*line, seed=1)
        model.update(100)
        first, second = (model.sample(300, monitor) for monitor in ("a", "b"))
        return [first, second, pickle.loads(pickle.dumps(first))]

    expected = [evaluate_fit(fit) for fit in sample_fits()]
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(evaluate_fit, sample_fits() * 6)) == expected * 6
