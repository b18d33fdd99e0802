"""Missing entries, categories, PLINK files and sparse matrices as inputs of a selection."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from jagslite.errors import DataError, UsageError
from jagslite.selection.tables import build_problem, read_new_rows

rng = np.random.default_rng(0)
COMPLETE = rng.binomial(2, 0.3, (90, 7)).astype(float)
X = np.where(rng.random(COMPLETE.shape) < 0.1, np.nan, COMPLETE)
IMPUTED = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
INT8 = np.nan_to_num(X, nan=-127).astype(np.int8)
y = rng.integers(2, size=90)
Z = pd.DataFrame({"age": rng.normal(size=90), "site": rng.choice(["b", "a", "c"], 90)})
NAMES = [f"rs{j}" for j in range(7)]


def decode_columns(columns):
    return columns.compute_predictors(np.eye(columns.p))


def write_bed(path, counts, sid=NAMES, **properties):
    alleles = {"allele_1": ["A"] * len(sid), "allele_2": ["G"] * len(sid)}
    to_bed = pytest.importorskip("bed_reader").to_bed
    to_bed(path, np.array(counts, order="C"), properties={"sid": sid} | alleles | properties)
    return path


@pytest.mark.parametrize(
    "values",
    [
        X,
        INT8,
        np.ma.masked_equal(INT8, -127),
        pd.DataFrame(X).astype("Int8"),
        pd.DataFrame(X).astype(pd.SparseDtype(float, 0)),
        pd.DataFrame(X).astype(pd.SparseDtype(float)),
        sparse.csr_array(X),
    ],
)
def test_missing_entries_are_imputed_only_on_request(values):
    assert_allclose(decode_columns(build_problem(values, y, None, "binomial", "mean").X), IMPUTED)
    with pytest.raises(DataError, match=r"X has a missing(.|\n)*impute="):
        build_problem(values, y, None, "binomial")


def test_new_rows_get_the_fitted_fill_values():
    problem = build_problem(COMPLETE, y, None, "binomial", "mean")
    columns, _ = read_new_rows(problem, np.full(7, np.nan), None)
    assert_allclose(decode_columns(columns), [COMPLETE.mean(axis=0)])
    with pytest.raises(DataError, match="impute="):
        read_new_rows(build_problem(COMPLETE, y, None, "binomial"), X, None)


@pytest.mark.parametrize("impute", [0, np.arange(7)])
def test_given_fill_values_are_used(impute):
    problem = build_problem(X, y, None, "binomial", impute)
    assert_allclose(decode_columns(problem.X), np.where(np.isnan(X), impute, X))


@pytest.mark.parametrize("impute", ["average", True, np.nan, [1, 2], {}, [[1], [1, 2]]])
def test_invalid_imputation_raises_usage_error(impute):
    with pytest.raises(UsageError, match="`impute` must be"):
        build_problem(X, y, None, "binomial", impute)


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_infinite_entry_is_never_imputed(convert):
    with pytest.raises(DataError, match="an infinite value in row"):
        build_problem(convert(np.where(X == 2, np.inf, X)), y, None, "binomial", "mean")


def test_categories_become_indicators():
    expected = np.column_stack([np.ones(90), Z["age"], Z["site"] == "b", Z["site"] == "c"])
    problem = build_problem(COMPLETE, y, Z, "binomial")
    assert problem.covariate_names == ["intercept", "age", "site[b]", "site[c]"]
    assert_array_equal(problem.Z, expected)
    for unnamed in (Z.to_numpy(), Z.to_numpy().tolist()):
        assert_array_equal(build_problem(COMPLETE, y, unnamed, "binomial").Z, expected)
    for new in (Z[["site", "age"]][:1], Z.iloc[0], Z.iloc[0].tolist(), Z[:1].assign(other="x")):
        assert_array_equal(read_new_rows(problem, COMPLETE[:1], new)[1], expected[:1])


def test_first_occurring_category_is_the_reference():
    site = Z["site"].astype(pd.CategoricalDtype(["unused", "c", "b", "a"]))
    problem = build_problem(COMPLETE, y, site, "binomial")
    assert problem.covariate_names == ["intercept", "site[b]", "site[a]"]
    assert_array_equal(read_new_rows(problem, COMPLETE, Z["site"].tolist())[1], problem.Z)


def test_invalid_categories_raise_data_error():
    with pytest.raises(DataError, match="missing value in row 0 of column `site`"):
        build_problem(COMPLETE, y, Z.assign(site=Z["site"].shift()), "binomial")
    with pytest.raises(DataError, match="`id` of Z has 90 categories"):
        build_problem(COMPLETE, y, Z.assign(id=list(map(str, range(90)))), "binomial")
    with pytest.raises(DataError, match="Z is not a table"):
        read_new_rows(build_problem(COMPLETE, y, Z, "binomial"), COMPLETE, np.zeros((2, 2, 2)))
    with pytest.raises(DataError, match="category `d`, which the fit did not have"):
        read_new_rows(build_problem(COMPLETE, y, Z, "binomial"), COMPLETE, Z.assign(site="d"))


def test_plink_file_is_read_with_its_names(tmp_path):
    path = write_bed(tmp_path / "study.bed", INT8)
    for source in (path, str(tmp_path / "study"), pytest.importorskip("bed_reader").open_bed(path)):
        problem = build_problem(source, y, None, "binomial", "mean")
        assert problem.names == NAMES
        assert_allclose(decode_columns(problem.X), IMPUTED)
    with pytest.raises(DataError, match=r"of column `rs\d`(.|\n)*impute="):
        build_problem(path, y, None, "binomial")


def test_new_plink_file_is_matched_by_variant_and_allele(tmp_path):
    problem = build_problem(write_bed(tmp_path / "a.bed", X), y, None, "binomial", "mean")
    alleles = {"allele_1": ["G"] * 7, "allele_2": ["A"] * 7}
    flipped = write_bed(tmp_path / "b.bed", 2 - X[:, ::-1], NAMES[::-1], **alleles)
    assert_allclose(decode_columns(read_new_rows(problem, flipped, None)[0]), IMPUTED)
    with pytest.raises(DataError, match="`rs0` has the alleles T and G"):
        read_new_rows(problem, write_bed(tmp_path / "c.bed", X, allele_1=["T"] * 7), None)
    with pytest.raises(DataError, match="no variant `rs0`"):
        read_new_rows(problem, write_bed(tmp_path / "d.bed", X[:, 1:], NAMES[1:]), None)


def test_unnamed_variants_are_named_by_position(tmp_path):
    location = {"chromosome": ["3"] * 3, "bp_position": [5, 6, 7]}
    path = write_bed(tmp_path / "a.bed", COMPLETE[:, :3], [".", "rs1", "."], **location)
    assert build_problem(path, y, None, "binomial").names == ["3:5:A:G", "rs1", "3:7:A:G"]


def test_invalid_plink_input_raises_data_error(tmp_path):
    labels = [f"person{i}" for i in range(90)]
    path = write_bed(tmp_path / "a.bed", COMPLETE, iid=labels)
    with pytest.raises(DataError, match="different orders"):
        build_problem(path, pd.Series(y, labels[::-1]), None, "binomial")
    with pytest.raises(DataError, match="no PLINK file"):
        build_problem(tmp_path / "b.bed", y, None, "binomial")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(DataError, match="could not be read"):
        build_problem(path, y, None, "binomial")
    path.with_suffix(".fam").unlink()
    with pytest.raises(DataError, match="could not be read"):
        build_problem(path, y, None, "binomial")


def measure_peak_memory(values, outcomes):
    tracemalloc.start()
    build_problem(values, outcomes, None, "binomial", "mean")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def test_plink_file_and_sparse_matrix_are_not_widened(tmp_path):
    n, p = 8000, 4000
    build_problem(X, y, None, "binomial", "mean")  # compiles the kernels
    counts = np.tile(INT8[:80, :4], (n // 80, p // 4))
    path = write_bed(tmp_path / "a.bed", counts, [f"rs{j}" for j in range(p)])
    assert measure_peak_memory(path, np.arange(n) % 2) < n * p * 0.6
    matrix = sparse.random_array((n, p), density=0.001, rng=1)
    assert measure_peak_memory(matrix, np.arange(n) % 2) < n * p * 0.6
