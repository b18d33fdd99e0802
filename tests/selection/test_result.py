import matplotlib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from jagslite.errors import DataError, UsageError
from jagslite.selection.intervals import compute_grid_interval
from tests.selection.reference import fit_mean_field, simulate_regression

matplotlib.use("agg")

values, y, covariates = simulate_regression("binomial", n=200)
X = pd.DataFrame(values, columns=[*"abcdefghij", "$\\cost$"]).assign(b=lambda X: X.a + X.b / 20)
Z = pd.DataFrame(covariates, columns=["age", "dose"])


@pytest.fixture(scope="module")
def fit():
    return fit_mean_field(X, y, Z, seed=1)


def test_summary_lists_proxies_of_each_signal(fit):
    table = fit.summary()
    assert sorted(sorted(rows.index) for _, rows in table.groupby("signal")) == [["a", "b"], ["d"]]
    assert table["share"][["a", "b"]].min() > 0.2
    assert_allclose(table["pip"], fit.to_pandas()["pip"][table.index])
    assert list(table)[-2:] == ["2.5% if included", "97.5% if included"]
    assert fit.covariate_names == ["intercept", "age", "dose"]


def test_plot_bar_widths_equal_set_probabilities(fit):
    figure = fit.plot()
    figure.canvas.draw()
    widths = [bar.get_width() for bar in figure.axes[1].patches]
    assert_allclose(widths, fit.summary()["share"].dropna())
    matplotlib.pyplot.close(figure)


def test_draws_match_fitted_means_and_intervals(fit):
    size = 20_000
    draws = fit.draws(size, seed=1)
    for name, mean in dict(included=fit.pip, beta=fit.beta, beta_cov=fit.beta_cov).items():
        error = np.abs(draws[name].mean(axis=0) - mean)
        assert (error < 4.5 * draws[name].std(axis=0) / np.sqrt(size) + 1 / size).all()
    tolerance = 4.5 * np.sqrt(0.01 * 0.99 / size)
    bounds = fit.intervals(level=0.98, conditional=False)
    for label, tail in {"1%": 0.01, "99%": 0.99}.items():
        assert ((draws["beta"] < bounds[label].to_numpy()).mean(axis=0) < tail + tolerance).all()
        assert ((draws["beta"] <= bounds[label].to_numpy()).mean(axis=0) > tail - tolerance).all()


def test_joint_draws_match_exact_normal_covariance():
    X, y, Z = simulate_regression("gaussian")
    design = np.column_stack([np.ones(len(y)), Z, X[:, 0]])
    exact = 2 * np.linalg.inv(design.T @ design + np.diag([0, 0, 0, 1]))
    draws = fit_mean_field(X[:, 0], y, Z, "gaussian", np.inf, 1, sigma=2).draws(10_000, seed=1)
    covariance = np.cov(np.column_stack([draws["beta_cov"], draws["beta"]]).T)
    error = np.sqrt((np.outer(np.diag(exact), np.diag(exact)) + exact**2) / 10_000)
    assert (np.abs(covariance - exact) < 4.5 * error).all()


def test_conditional_interval_at_one_point_is_normal():
    fit = fit_mean_field(X, y, log10odds=-1, seed=1)
    expected = fit.mu[5] + np.sqrt(fit.s[5]) * [-1.959964, 1.959964]
    assert_allclose(fit.intervals("f").iloc[0], expected, atol=1e-6)
    with pytest.raises(UsageError, match="no column `z`"):
        fit.intervals(["z"])


def test_predict_matches_columns_by_name(fit):
    link = fit.mu_cov[0] + covariates @ fit.mu_cov[1:] + X.to_numpy() @ (fit.alpha * fit.mu)
    shuffled = X.iloc[:, ::-1].assign(note="text"), Z[["dose", "age"]]
    assert_allclose(fit.predict(*shuffled, kind="link"), link @ fit.w)
    assert_allclose(fit.predict(), expit(link) @ fit.w)
    assert_allclose(fit.predict(X.to_numpy()[0], covariates[0]), fit.predict()[:1])
    assert_allclose(fit.predict(X.iloc[0][::-1], Z.iloc[0]), fit.predict()[:1])
    assert (fit.predict(kind="class") == (fit.predict() > 0.5)).mean() > 0.98
    with pytest.raises(UsageError, match="needs Z"):
        fit.predict(X)
    with pytest.raises(DataError, match="no column `c`"):
        fit.predict(X.drop(columns="c"), Z)


def test_bayes_factor_is_ratio_of_grid_averages(fit):
    null = fit_mean_field(X, y, Z, log10odds=-np.inf)
    assert_allclose(fit.bayes_factor(null), np.exp(fit.logw).mean() / np.exp(null.logw[0]))
    assert fit.bayes_factor(null) > 1e6
    with pytest.raises(UsageError, match="same Z"):
        fit.bayes_factor(fit_mean_field(X, y, log10odds=-1))
    with pytest.raises(UsageError, match="same y"):
        fit.bayes_factor(fit_mean_field(X, 1 - y, Z, log10odds=-1))


def test_one_at_a_time_equals_separate_fits():
    X, y, Z = simulate_regression("gaussian")
    options = dict(Z=Z, family="gaussian", log10odds=-1, sa=1, sigma=9)
    expected = [fit_mean_field(column, y, **options).pip for column in X.T]
    assert_allclose(fit_mean_field(X, y, **options).one_at_a_time(), expected)


def test_variance_explained_recovers_generating_fraction():
    X, y, _ = simulate_regression("gaussian", n=4000, covariates=0)
    fractions = fit_mean_field(X, y, family="gaussian", seed=1).variance_explained(seed=1)
    assert abs(fractions.mean() - 0.5) < 0.04


def test_hyperparameter_interval_is_shortest_containing_the_mean(fit):
    values, w = np.array([3.0, 0, 1, 2, 10]), np.array([0.02, 0.01, 0.6, 0.3, 0.07])
    assert_allclose(compute_grid_interval(values, w, 0.85), (1.96, 1, 2))
    assert_allclose(compute_grid_interval(values, w, 0.5), (1.96, 1, 2))
    assert_allclose(compute_grid_interval(values, w, 0.95), (1.96, 1, 10))
    assert_allclose(fit.hyperparameters()["mean"], [fit.log10odds @ fit.w, fit.sa @ fit.w])
