import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy import nan
from numpy.testing import assert_array_equal, assert_equal

from jagslite.data import load
from jagslite.errors import DataError

MASKED = np.ma.array([1, 2], mask=[False, True])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (3, 3),
        (np.True_, 1),
        (None, nan),
        (range(1, 3), [1, 2]),
        ([[1, None], (3, 4)], [[1, nan], [3, 4]]),
        (np.arange(6, dtype=np.int8).reshape(3, 2).T, [[0, 2, 4], [1, 3, 5]]),
        (MASKED, [1, nan]),
        ([MASKED, MASKED], [[1, nan], [1, nan]]),
        ([1, np.ma.masked], [1, nan]),
        ([Decimal("0.1"), pd.NA], [0.1, nan]),
        (["10", "2", "NA"], [10, 2, nan]),
        ([True, None], [1, nan]),
        (pd.Series([1, None], dtype="Int64"), [1, nan]),
        (pd.Series([True, None], dtype="boolean"), [1, nan]),
        (pd.DataFrame({"a": [1, 2], "b": [0.5, None]}), [[1, 0.5], [2, nan]]),
        (pd.DataFrame({"a": pd.array([1, None]), "b": [3, 4]}), [[1, 3], [nan, 4]]),
        (scipy.sparse.eye_array(2), [[1, 0], [0, 1]]),
    ],
)
def test_python_value_converts_to_array(value, expected):
    dataset = load({"x": value})
    assert_array_equal(dataset.values["x"], np.array(expected, float), strict=True)
    assert dataset.values["x"].flags.c_contiguous
    assert not dataset.labels


def test_contiguous_float_array_is_not_copied():
    array = np.ones((3, 2))
    assert load([{"x": array}, {"N": 3}]).values["x"] is array


def test_text_and_categories_become_codes():
    dose = pd.Categorical(["high", None, "low"], categories=["low", "mid", "high"])
    dataset = load(pd.DataFrame({"site": ["b", None, "a"], "dose": dose}))
    assert_equal(dataset.values, {"site": [2, nan, 1], "dose": [3, nan, 1]})
    assert dataset.labels == {"site": ("a", "b"), "dose": ("low", "mid", "high")}


def test_text_matrix_shares_codes():
    assert_array_equal(load({"x": [["b", "a"], ["c", None]]}).values["x"], [[2, 1], [3, nan]])


@pytest.mark.parametrize(
    ("value", "pattern"),
    [
        ([[1, 2], [3]], "ragged"),
        (pd.Series(pd.date_range("2024-01-01", periods=2)), "dates"),
        (pd.Series(pd.date_range("2024-01-01", periods=2, tz="UTC")), "dates"),
        ([datetime.date(2024, 1, 1)], "dates"),
        ([1, "two"], "among numbers"),
        ("notes", "is the text"),
        ([1j], "complex"),
        ({1, 2}, "type set"),
        (10**400, "64 bits"),
        (pd.DataFrame({"g": ["a", "b"], "x": [1, 2]}), "get_dummies"),
    ],
)
def test_non_numeric_value_is_recorded_as_unreadable(value, pattern):
    dataset = load({"x": value, "y": 1})
    assert dataset.values == {"y": 1}
    with pytest.raises(DataError, match=f"`x` [\\s\\S]*{pattern}"):
        raise dataset.unreadable["x"]


def test_large_seed_is_exact():
    assert load({".RNG.seed": 2**62 + 1}).settings == {".RNG.seed": 2**62 + 1}
