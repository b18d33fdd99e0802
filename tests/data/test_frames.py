"""Data frames and columns of pandas, polars and Arrow."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jagslite.data import load

FRAME_CONSTRUCTORS = [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch]
LEVELS = ["low", "medium", "high"]
DOSES = ["high", None, "low"]
DICTIONARY = pa.DictionaryArray.from_arrays(pa.array([2, None, 0], pa.uint8()), LEVELS)


@pytest.mark.parametrize("construct", FRAME_CONSTRUCTORS)
def test_frame_as_source_gives_one_name_per_column(construct):
    columns = {
        "count": [3, None, 5],
        "site": ["south", "north", None],
        "flag": [True, None, False],
        "day": [datetime.date(2020, 1, day) for day in (1, 2, 3)],
    }
    dataset = load([construct(columns), {"N": 3}])
    np.testing.assert_equal(
        dataset.values,
        {"count": [3, np.nan, 5], "site": [2, 1, np.nan], "flag": [1, np.nan, 0], "N": 3},
    )
    assert dataset.labels == {"site": ("north", "south")}
    assert dataset.boolean_names == {"flag"}
    assert "dates" in str(dataset.unreadable["day"])


@pytest.mark.parametrize("construct", FRAME_CONSTRUCTORS)
def test_frame_as_value_is_matrix_with_column_names(construct):
    dataset = load([{"X": construct({"b": [1, None], "a": [0.5, 2.0], "c": ["yes", "no"]})}, {}])
    np.testing.assert_equal(dataset.values["X"], [[1, 0.5, 1], [np.nan, 2, 0]])
    assert dataset.values["X"].flags.c_contiguous
    assert dataset.column_names == {"X": ("b", "a", "c")}


@pytest.mark.parametrize(
    "column",
    [
        pd.Categorical(DOSES, categories=LEVELS),
        pl.Series(DOSES, dtype=pl.Enum(LEVELS)),
        pl.Series(DOSES, dtype=pl.Enum(LEVELS)).to_arrow(),
        DICTIONARY,
        pa.chunked_array([DICTIONARY[:1], DICTIONARY[1:]]),
        pd.Series(pd.arrays.ArrowExtensionArray(DICTIONARY)),
    ],
)
def test_explicit_categories_keep_their_order(column):
    dataset = load({"dose": column})
    np.testing.assert_equal(dataset.values["dose"], [3, np.nan, 1])
    assert dataset.labels["dose"] == tuple(LEVELS)


def test_arrow_chunks_with_different_dictionaries_are_unified():
    chunks = [pa.array(labels).dictionary_encode() for labels in (["b", "a"], ["c", "b"])]
    dataset = load({"g": pa.chunked_array(chunks)})
    assert dataset.values["g"].tolist() == [1, 2, 3, 1]
    assert dataset.labels["g"] == ("b", "a", "c")


def test_polars_categorical_is_coded_alphabetically():
    pl.Series(["unrelated", "south"], dtype=pl.Categorical)
    dataset = load({"site": pl.Series(["south", None, "north"], dtype=pl.Categorical)})
    np.testing.assert_equal(dataset.values["site"], [2, np.nan, 1])
    assert dataset.labels["site"] == ("north", "south")


@pytest.mark.parametrize("dtype", [int, float, np.float32])
def test_numeric_category_label_is_independent_of_dtype(dtype):
    column = pd.Categorical(np.array([310, 309], dtype))
    assert load({"subject": column}).labels["subject"] == ("309", "310")
