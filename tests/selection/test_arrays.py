import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jagslite.errors import DataError, DataWarning, UsageError
from jagslite.selection import spike_slab
from jagslite.selection.storage import store_by_column
from tests.selection.reference import simulate_regression

X, y, Z = simulate_regression("binomial")
COUNTS = np.clip(X.round(), 0, 2)
FAST_OPTIONS = dict(log10odds=[-1, -0.5], seed=1)


def test_seeded_result_is_independent_of_core_count():
    one, three = (spike_slab(X, y, Z, seed=3, cores=cores, method="mean_field") for cores in (1, 3))
    assert_array_equal(one.alpha, three.alpha)
    assert np.flatnonzero(one.pip > 0.9).tolist() == [0, 3]


def test_second_stage_starts_from_best_first_stage_solution():
    first = spike_slab(X, y, seed=1, two_stage=False)
    best = first.logw.argmax()
    start = {name: getattr(first, name)[..., best] for name in ("alpha", "mu", "eta", "sa")}
    second = spike_slab(X, y, **start, update_sa=True, optimize_eta=True)
    both = spike_slab(X, y, seed=1)
    assert_array_equal(both.iterations, [first.iterations[0], second.iterations[0]])
    assert_allclose(both.logw, second.logw)


def test_default_grid_spans_a_range_for_any_variable_count():
    for p in (1, 2, 10, 11):
        assert np.ptp(spike_slab(X[:, :p], y, seed=1, method="mean_field").log10odds) >= 1
    wide = spike_slab(*simulate_regression("binomial", p=100)[:2], seed=1)
    assert_allclose(wide.log10odds, np.linspace(-2, -1, 20))


def test_grids_are_paired_and_given_values_are_not_estimated():
    fit = spike_slab(X, X[:, 0] + y, family="gaussian", log10odds=-1, sa=[1, 2], sigma=[3, 4])
    assert (fit.sa.tolist(), fit.sigma.tolist()) == ([1, 2], [3, 4])


@pytest.mark.parametrize(
    "store",
    [
        lambda a: a.astype(np.int8),
        lambda a: a.astype(np.uint8),
        lambda a: np.asfortranarray(a, np.float32),
        lambda a: a.astype(">f8"),
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a.tolist(),
        lambda a: pd.DataFrame(a).astype({0: "Int64", 1: "int8", 2: object}),
        np.ma.masked_invalid,
        sparse.csc_matrix,
    ],
)
def test_result_is_independent_of_x_storage(store):
    assert_array_equal(
        spike_slab(store(COUNTS), y, **FAST_OPTIONS).pip, spike_slab(COUNTS, y, **FAST_OPTIONS).pip
    )


@pytest.mark.parametrize(
    ("shift", "dtype"),
    [(-2, np.int8), (0.25, np.float32), (-(10**9), np.int32), (1e9 + 0.5, float)],
)
def test_column_shift_changes_only_the_intercept(shift, dtype):
    expected = spike_slab(COUNTS, y, Z, **FAST_OPTIONS)
    shifted = spike_slab((COUNTS + shift).astype(dtype), y, Z + 1e6, **FAST_OPTIONS)
    assert_allclose(shifted.pip, expected.pip, atol=1e-7)
    assert_allclose(shifted.predict(COUNTS + shift, Z + 1e6), expected.predict(), atol=1e-5)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_memory_map_is_not_loaded_into_memory(tmp_path, order, dtype):
    values = np.random.default_rng(0).normal(0, 9, (2000, 3000)).astype(dtype, order=order)
    np.save(tmp_path / "X.npy", values)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    columns = store_by_column(mapped)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 4
    assert columns.dtype == dtype
    assert_array_equal(columns, values.T)
    assert values.flags.writeable


@pytest.mark.parametrize("value", [0, 1, 0.1, 1e9 / 3])
def test_constant_column_keeps_its_prior_probability(value):
    options = dict(log10odds=-1, sa=1, seed=1, tol=1e-9)
    options["method"] = "mean_field"
    fit = spike_slab(np.column_stack([X, np.full(len(y), value)]), y, Z, **options)
    assert_allclose(fit.pip, [*spike_slab(X, y, Z, **options).pip, 1 / 11], atol=1e-6)
    assert all(11 not in credible_set.variables for credible_set in fit.credible_sets(weak=True))


def test_large_scale_columns_converge_quickly():
    fit = spike_slab(X * 1e6, y, log10odds=-1, seed=1)
    assert fit.iterations.max() < 50
    assert_allclose(fit.beta * 1e6, spike_slab(X, y, log10odds=-1, sa=1e12, seed=1).beta, atol=0.01)


def replace_entry(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(y=y + 1), "coded 0 and 1, not 1 and 2.\n.*y == 2"),
        (dict(y=X[:, 0]), 'family="gaussian"'),
        (dict(y=0 * y), "Every y is 0"),
        (dict(y=y[1:]), "each of the 120 rows"),
        (dict(y=np.where(y, "case", "control")), "y must contain real numbers"),
        (dict(y=pd.Series(y).astype("category")), "category"),
        (dict(y=replace_entry(y, 4, np.nan)), r"y has a missing \(NaN\) value in row 4 \("),
        (dict(X=replace_entry(X, (5, 2), np.nan)), "X has a missing .* row 5, column 2"),
        (dict(X=replace_entry(X, (5, 2), np.inf)), "an infinite"),
        (dict(X=np.ma.masked_equal(COUNTS.astype(int), 2)), "missing"),
        (dict(X=pd.DataFrame({"a": y, "b": [None] + [1] * 119}, dtype="Int8")), "column `b`"),
        (dict(X=pd.DataFrame({"a": y, "sex": "f"})), "Column `sex` of X"),
        (dict(X=[[1, 2], [3]]), "not a rectangular"),
        (dict(X=X[:, :0]), "no columns"),
        (dict(X=X[None]), "shape"),
        (dict(X=X * 1e200), "overflow"),
        (dict(X=pd.DataFrame(X), y=pd.Series(y)[::-1]), "different orders"),
        (dict(Z=y + Z[:, 0] / 100), "predicts y perfectly"),
        (dict(Z=Z[1:]), "Z has 119"),
        (dict(Z=np.ones(120)), "singular"),
        (dict(Z=np.full(120, 0.1)), "singular"),
        (dict(Z=pd.DataFrame({"a": Z[:, 0], "b": 1 - 2 * Z[:, 0]})), "singular: covariate `b`"),
        (dict(Z=np.random.default_rng(0).normal(size=(120, 130))), "singular"),
        (dict(y=Z[:, 0] + 1, Z=Z, family="gaussian"), "explains y exactly"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_invalid_data_raises_data_error(change, message):
    with pytest.raises(DataError, match=message):
        spike_slab(**dict(X=X, y=y) | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(family="poisson"), "family"),
        (dict(sa=0), "positive"),
        (dict(sa=[1, 2]), "needs `log10odds`"),
        (dict(sa=[1, 2], log10odds=[-3, -2, -1]), "`log10odds` has 3 and `sa` has 2"),
        (dict(sa=np.ones((11, 1)), update_sa=True), "one `sa`"),
        (dict(log10odds=np.full(11, -1)), r"shape \(11, 1\)"),
        (dict(log10odds=[]), "shape"),
        (dict(log10odds=np.nan), "NaN"),
        (dict(alpha=np.ones(5)), "shape"),
        (dict(alpha=2), "between 0 and 1"),
        (dict(sigma=1), "gaussian"),
        (dict(maxiter=0), "maxiter"),
        (dict(cores=0), "cores"),
        (dict(seed=-1), "seed"),
        (dict(tol="small"), "tol"),
        (dict(n0=-1), "n0"),
    ],
)
def test_invalid_option_raises_usage_error(options, message):
    with pytest.raises(UsageError, match=message):
        spike_slab(X, y, **options)


def test_separating_covariate_warns_without_changing_the_selection():
    with pytest.warns(DataWarning, match="predicts y perfectly"):
        fit = spike_slab(X, y, y * (np.arange(120) < 8), **FAST_OPTIONS)
    assert np.flatnonzero(fit.pip > 0.9).tolist() == [0, 3]


def test_progress_bar_follows_the_progress_argument(capsys):
    spike_slab(X, y, **FAST_OPTIONS, progress=False)
    assert "fit" not in capsys.readouterr().err
    spike_slab(X, y, **FAST_OPTIONS, method="mean_field", progress=True)
    assert "0/4" in capsys.readouterr().err


@pytest.mark.parametrize(("module", "constructor"), [("polars", "DataFrame"), ("pyarrow", "table")])
def test_polars_and_arrow_tables_are_read_by_column(module, constructor):
    build_table = getattr(pytest.importorskip(module), constructor)
    columns = dict(zip("abcdefghijk", COUNTS.T.astype(np.int8), strict=True))
    outcome = build_table({"y": y == 1})["y"]
    fit = spike_slab(build_table(columns), outcome, build_table({"age": Z[:, 0]}), **FAST_OPTIONS)
    assert_array_equal(fit.pip, spike_slab(COUNTS, y, Z[:, 0], **FAST_OPTIONS).pip)
    assert (fit.names, fit.covariate_names) == (list(columns), ["intercept", "age"])
    reordered = build_table(dict(reversed(columns.items())))
    assert_allclose(fit.predict(reordered, Z[:, 0]), fit.predict())
    for column in (["1", "2"] * 60, np.arange(120).astype("datetime64[D]"), [None] + [1] * 119):
        with pytest.raises(DataError, match="olumn `extra`"):
            spike_slab(build_table(columns | {"extra": column}), y)


def test_polars_categories_are_not_used_as_codes():
    polars = pytest.importorskip("polars")
    for dtype in (polars.Categorical, polars.Enum(["low", "high"])):
        dose = polars.Series("dose", ["low", "high"] * 60, dtype)
        names = spike_slab(X, y, dose, **FAST_OPTIONS).covariate_names
        assert names == ["intercept", "dose[low]"]


def test_prediction_repeats_imputation_and_category_coding():
    missing = replace_entry(COUNTS, (slice(0, 9), 0), np.nan)
    sites = np.array(["a", "b", "c"] * 40)
    fit = spike_slab(missing, y, sites, impute="mean", **FAST_OPTIONS)
    assert_allclose(fit.predict(missing[:2], sites[:2]), fit.predict()[:2])
