"""Prediction, cross-validation, saving, and credible sets from the draws of a `Fit`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal
from scipy import sparse

import jagslite
from jagslite import load
from jagslite.errors import DataError, UsageError
from jagslite.results.trace import Trace
from jagslite.selection import credible_sets, spike_slab, variational
from tests.selection.reference import simulate_regression

values, y, covariates = simulate_regression("gaussian", n=80, p=5, covariates=1)
X = pd.DataFrame(values, columns=list("abcde")).assign(b=lambda X: X.a + X.b / 20)
Z = pd.DataFrame({"age": covariates[:, 0], "site": ["north", "south"] * 40})
MODEL = """model {
  for (j in 1:5) { g[j] ~ dbern(share); b[j] ~ dnorm(0, 1); beta[j] <- g[j] * b[j] }
  for (i in 1:80) { y[i] ~ dnorm(u + v * age[i] + inprod(X[i, ], beta), 0.5) }
  u ~ dnorm(0, 0.1); v ~ dnorm(0, 0.1); share ~ dbeta(1, 9)
}"""
DATA = {"X": X, "y": y, "age": Z.age}
METHODS = ["mcmc", "mean_field"]


@pytest.fixture(scope="module", params=METHODS)
def array_fit(request):
    return spike_slab(X, y, Z, "gaussian", [-1, -0.5], method=request.param, seed=1)


@pytest.fixture(scope="module", params=METHODS)
def model_fit(request):
    return variational(MODEL, DATA, method=request.param, seed=1)


def assert_loads_equal(fit, path, *new_rows):
    fit.save(path)
    loaded = load(path)
    assert (type(loaded), loaded.method) == (type(fit), fit.method)
    assert_frame_equal(loaded.to_pandas(), fit.to_pandas())
    assert_frame_equal(loaded.intervals(), fit.intervals())
    assert [s.names for s in loaded.credible_sets()] == [s.names for s in fit.credible_sets()]
    assert_allclose(loaded.predict(*new_rows), fit.predict(*new_rows))
    assert_allclose(loaded.log_evidence, fit.log_evidence)
    for name, draws in fit.draws(5).items():
        assert_allclose(loaded.draws(5)[name], draws)


def test_saved_array_fit_loads_equal(array_fit, tmp_path):
    assert_loads_equal(array_fit, tmp_path / "fit", X[:3], Z[:3])


def test_saved_model_fit_loads_equal(model_fit, tmp_path):
    assert_loads_equal(model_fit, tmp_path / "fit", X.assign(age=Z.age))


def test_saved_sparse_fit_loads_equal(tmp_path):
    matrix = sparse.csr_array(values * (values > 1))
    assert_loads_equal(spike_slab(matrix, y > 0, log10odds=-1, seed=1), tmp_path / "fit", matrix)


@pytest.mark.parametrize("name", ["array_mcmc", "model_mean_field"])
def test_format_version_1_stays_readable(name):
    """The files hold fits to `X` and `y`, as in `array_fit` and `model_fit`."""
    fit = load(Path(__file__).with_name(f"version1_{name}.npz"))
    assert name.endswith(fit.method)
    assert_allclose(fit.problem.y, y)
    assert sorted(sorted(each.variables) for each in fit.credible_sets()) == [[0, 1], [3]]
    assert np.corrcoef(fit.predict(), y)[0, 1] > 0.7
    assert fit.draws(5)["beta" if name.startswith("array") else "b"].shape == (5, 5)


def test_invalid_files_raise_data_error(tmp_path):
    path = tmp_path / "fit.npz"
    spike_slab(X, y, family="gaussian", seed=1).save(path)
    arrays = dict(np.load(path))
    manifest = json.loads(arrays["selection"].tobytes())
    variables = manifest["posterior"]["plan"]["variables"]["$array"]
    newer = np.frombuffer(json.dumps(manifest | {"version": 2}).encode(), np.uint8)
    for change, message in [
        ({"selection": newer}, "format version 2"),
        ({variables: arrays[variables] + 1}, "invalid variable index"),
        ({variables: arrays[variables].astype(object)}, "damaged"),
    ]:
        np.savez(path, **arrays | change)
        with pytest.raises(DataError, match=message):
            load(path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(DataError, match="truncated"):
        load(path)


def test_intervals_accept_covariate_names(array_fit):
    table = array_fit.intervals(["age", "d"])
    assert_allclose(table.loc["age"], array_fit.covariates().loc["age", ["lower", "upper"]])
    assert_allclose(table.loc["d"], array_fit.intervals().loc["d"])


def test_intervals_accept_any_collection_and_reject_nested_ones(array_fit):
    assert_frame_equal(array_fit.intervals({"d"}), array_fit.intervals("d"))
    with pytest.raises(UsageError, match="no column"):
        array_fit.intervals([["d"]])


def test_cross_validation_matches_closed_form_ridge_regression():
    folds, design = np.arange(80) % 4, np.column_stack([np.ones(80), X.a])
    fit = spike_slab(X[["a"]], y, None, "gaussian", np.inf, 0.1, sigma=2, seed=1)
    expected = np.empty(80)
    for fold in range(4):
        rows = design[folds != fold]
        mean = np.linalg.solve(rows.T @ rows + np.diag([0, 10]), rows.T @ y[folds != fold])
        expected[folds == fold] = design[folds == fold] @ mean
    assert_allclose(fit.cross_validate(folds), expected, atol=0.05)
    assert np.abs(fit.predict() - expected).max() > 0.15


def test_cross_validation_is_repeatable_and_validates_its_folds(model_fit):
    assert_array_equal(model_fit.cross_validate(2), model_fit.cross_validate(2))
    for folds in (1, 81, 2.5, [0] * 80):
        with pytest.raises(UsageError, match="`folds` must"):
            model_fit.cross_validate(folds)


def test_fold_that_removes_a_category_raises_data_error(array_fit):
    with pytest.raises(DataError, match=r"without the fold of row 0.*singular"):
        array_fit.cross_validate(Z.site)


def test_model_predicts_from_data_frames_by_name(model_fit):
    expected = model_fit.predict()
    assert_allclose(model_fit.predict(X, Z.age), expected)
    assert_allclose(model_fit.predict(X.iloc[:, ::-1].join(Z)), expected)
    assert_allclose(model_fit.predict(X.to_numpy(), covariates), expected)
    with pytest.raises(DataError, match="no column `c`"):
        model_fit.predict(X.drop(columns="c"), Z)


def test_model_that_transforms_its_variables_rejects_the_original_frame():
    fit = variational(MODEL.replace("X[i, ]", "2 * X[i, ]"), DATA, seed=1)
    with pytest.raises(UsageError, match="transforms `X`"):
        fit.predict(X, Z.age)


def test_draws_are_labeled_approximate_and_never_have_an_error_of_zero(model_fit):
    draws = model_fit.sample(100, "g")
    table = draws.summary()
    assert "approximate" in str(draws)
    assert "approximate" in str(table)
    assert (table["sd"] == 0).any()
    is_unknown = (table["sd"] == 0) | (model_fit.method == "mean_field")
    assert_array_equal(table["mcse"].isna(), is_unknown)


def test_sets_from_exact_draws_match_the_default_method():
    exact = jagslite.sample(MODEL, DATA, monitor=["g", "b"], chains=2, draws=2000, seed=1)
    expected = [sorted(each.variables) for each in variational(MODEL, DATA, seed=1).credible_sets()]
    assert [0, 1] in expected
    for matrix in (X, None, X.mask(np.eye(80, 5, dtype=bool)), sparse.csr_array(X.to_numpy() + 9)):
        assert [sorted(each.variables) for each in credible_sets(exact, "g", matrix)] == expected
    with pytest.raises(UsageError, match="never 0"):
        credible_sets(exact, "b")
    with pytest.raises(DataError, match="4 columns"):
        credible_sets(exact, "g", values[:, :4])


def test_independent_indicators_do_not_complete_a_weak_set():
    rng = np.random.default_rng(0)
    draws = rng.random((1, 2000, 500)) < 0.01
    source = rng.choice(3, 2000, p=[0.5, 0.3, 0.2])
    draws[0, :, 0], draws[0, :, 1] = source == 0, source == 1
    fit = jagslite.Fit({"g": Trace.from_array(draws.astype(float), "g")})
    assert credible_sets(fit, "g") == []
    (weak,) = credible_sets(fit, "g", weak=True)
    assert weak.names == ["g[1]", "g[2]"]
    assert weak.coverage == pytest.approx(np.mean(source < 2))
