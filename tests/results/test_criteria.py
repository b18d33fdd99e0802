import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import special, stats

from jagslite import sample
from jagslite.errors import DataWarning, JagsliteWarning, UsageError
from jagslite.results import criteria, psis
from jagslite.results.comparison import compare

pytestmark = pytest.mark.filterwarnings("error")


def compute_exact_loo(y):
    n = len(y)
    return stats.norm.logpdf(y, (y.sum() - y) / (n - 1), np.sqrt(1 + 1 / (n - 1))).sum()


def assert_mean_near(values, expected):
    assert abs(np.mean(values) - expected) < 4 * stats.sem(values)


def test_loo_matches_exact_refits(normal_mean, y):
    assert_mean_near(
        [normal_mean(y, seed=seed).loo().elpd for seed in range(12)], compute_exact_loo(y)
    )


def test_waic_matches_its_closed_form(normal_mean, y):
    n, residual = len(y), y - y.mean()
    penalty = np.sum(residual**2 / n + 0.5 / n**2)
    expected = stats.norm.logpdf(residual, 0, np.sqrt(1 + 1 / n)).sum() - penalty
    assert_mean_near([normal_mean(y, seed=seed).waic().elpd for seed in range(12)], expected)


def test_dic_matches_its_closed_form(normal_mean, y):
    expected = -2 * stats.norm.logpdf(y, y.mean()).sum() + 2
    assert_mean_near([normal_mean(y, seed=seed).dic().dic for seed in range(12)], expected)


@pytest.mark.parametrize("draws", [100, 4000])
@pytest.mark.parametrize("efficiency", [0.3, 1.0])
def test_psis_matches_arviz(draws, efficiency):
    terms = -(np.random.default_rng(1).normal(1, np.linspace(0.1, 3, 8)[:, None], (8, draws)) ** 2)
    elpd, k = psis.compute_loo(terms, efficiency)
    log_weights, expected_k = array_stats.psislw(terms, efficiency)
    np.testing.assert_allclose(k, expected_k, atol=1e-8)
    np.testing.assert_allclose(elpd, special.logsumexp(log_weights + terms, axis=1))


def test_loo_is_exact_for_tied_weights():
    likelihood = np.full((4, 500, 2), 0.5)
    likelihood[:, ::2, 1] = 0.25
    columns = criteria.compute_loo_columns(np.moveaxis(np.log(likelihood), -1, 0))
    np.testing.assert_allclose(columns["elpd"], np.log([1 / 2, 1 / 3]))


@pytest.mark.parametrize("criterion", ["loo", "waic", "dic"])
def test_compare_ranks_the_true_model_first(normal_mean, y, criterion):
    fits = {"off": normal_mean(y, shift=0.5), "right": normal_mean(y)}
    assert list(compare(fits, criterion=criterion).index) == ["right", "off"]
    assert list(compare(**fits, criterion=criterion).index) == ["right", "off"]
    assert list(compare(*fits.values(), criterion=criterion).index) == ["model 2", "model 1"]


def test_compare_gives_paired_errors_and_stacking_weights(normal_mean, y):
    low, high = normal_mean(y, shift=-0.3), normal_mean(y, shift=0.5)
    table = compare(low=low, high=high)
    a, b = (fit.loo().pointwise["elpd"].to_numpy() for fit in (low, high))
    assert table.loc["high", "elpd_diff"] == pytest.approx((b - a).sum())
    assert table.loc["high", "se_diff"] == pytest.approx(5 * (b - a).std(ddof=1))
    assert table.loc["low", "se"] == pytest.approx(5 * a.std(ddof=1))
    w = np.linspace(0, 1, 1001)[:, None]
    best = w[np.log(w * np.exp(a) + (1 - w) * np.exp(b)).sum(axis=1).argmax(), 0]
    assert table.loc["low", "weight"] == pytest.approx(best, abs=2e-3)


def test_compare_detects_different_data(normal_mean, y):
    with pytest.raises(UsageError, match="a has 25, b has 24"):
        compare(a=normal_mean(y), b=normal_mean(y[1:]))
    with pytest.warns(DataWarning, match="same values"):
        compare(normal_mean(y), normal_mean(np.log(y)))


def test_compare_prefixes_warnings_with_the_model_name(y):
    text = "model { for (i in 1:25) { y[i] ~ dnorm(mu, 1) }  mu ~ dflat() }"
    a, b = (sample(text, {"y": np.append(y[:-1], 40)}, seed=seed) for seed in (1, 2))
    with pytest.warns(JagsliteWarning, match=r"for `y\[25\]`") as caught:
        compare(a=a, b=b, criterion="waic")
    assert [str(each.message)[:12] for each in caught] == ["In `a`: WAIC", "In `b`: WAIC"]
    assert {each.filename for each in caught} == {__file__}
