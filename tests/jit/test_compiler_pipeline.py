"""jagslite's shortened compiler pipeline, compared with Numba's default one and with Python."""

import gc
import itertools
import math
import sys

import numba
import numpy as np
import pytest

from jagslite.jit.compilation import jit_function, jit_helper

FLOAT_VALUES = [0.0, -0.0, -2.5, 1.5, math.inf, math.nan]


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAGSLITE_CACHE", str(tmp_path))


def select_extremes(a, b):
    return min(a, b), max(a, b), min(a, b, a), max((a, b))


def convert_to_integer(value):
    return int(value)


def use_closure_and_array_expression(x):
    offset = 0.0

    def accumulate(value):
        nonlocal offset
        offset += value

    for value in x:
        accumulate(value)
    table = np.array([[i * j for i in range(3)] for j in range(2)])
    return 2.0 * x + offset + table[1] + isinstance(len(x), int)


@jit_helper
def select_array(x, y, iteration_count):
    selected = x
    for i in range(iteration_count):
        selected = y if i % 2 else x[1:]
    return selected


def test_min_and_max_of_floats_match_python():
    compiled = jit_function(select_extremes)
    for pair in itertools.product(FLOAT_VALUES, repeat=2):
        assert repr(compiled(*pair)) == repr(select_extremes(*pair))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (select_extremes, (np.uint64(2**63), np.uint64(1))),
        (select_extremes, (2, 2.5)),
        (select_extremes, (np.int32(-3), 2**40)),
        (convert_to_integer, (-2.7,)),
        (convert_to_integer, (True,)),
        (convert_to_integer, (np.uint8(200),)),
        (use_closure_and_array_expression, (np.array([1.0, 2.0, 4.0]),)),
    ],
)
def test_result_and_its_type_match_default_pipeline(function, arguments):
    actual, expected = jit_function(function), numba.njit(function)
    assert repr(actual(*arguments)) == repr(expected(*arguments))
    assert actual.nopython_signatures == expected.nopython_signatures


def test_reassigned_array_variable_is_released():
    compiled = jit_function(lambda x, y: select_array(x, y, 5).sum())
    x, y = np.ones(3), np.zeros(3)
    compiled(x, y)
    gc.collect()
    reference_counts = sys.getrefcount(x), sys.getrefcount(y)
    assert compiled(x, y) == 2
    assert (sys.getrefcount(x), sys.getrefcount(y)) == reference_counts


def test_typing_error_names_operator_and_restores_garbage_collection():
    with pytest.raises(numba.TypingError, match=r"function Function\(<built-in function lshift>\)"):
        jit_function(lambda x: x << 1)(1.5)
    assert gc.isenabled()
