import cmath
import ctypes
import enum
import functools
import math
import types
from collections import namedtuple

import numba
import numpy as np
import pytest
from numba.extending import register_jitable
from scipy import special

from jagslite.jit.compilation import jit_helper
from jagslite.jit.digest import compute_digest, describe_type


def define_function(source="lambda x: value", **variables):
    return eval(source, {"__name__": "user_module", **variables})


def define_helper(source):
    return jit_helper(define_function(source))


def create_distinct_values():
    matrix = np.arange(6).reshape(2, 3)
    return [
        *(None, True, 1, 1.0, 0.0, -0.0, 1j, 2j, "1", b"1", b"2", np.float32(1), np.int64(1)),
        *(matrix, matrix.reshape(3, 2), matrix.view(np.float64), np.asfortranarray(matrix)),
        *(matrix.T, np.zeros(1), np.zeros(()), np.zeros(1, "i4,i4"), np.zeros(1, "i4,f4")),
        *(np.zeros(2000), np.eye(1, 2000, 1000)[0], np.datetime64(1, "s"), np.datetime64(1, "D")),
        *((1, 2), (2, 1), ((1,), 2), namedtuple("P", "a b")(1, 2), namedtuple("P", "b a")(1, 2)),
        *(frozenset("ab"), frozenset("ac"), math, cmath, np, math.exp, cmath.exp, np.exp, np.sum),
        *(np.float32, np.float64, float, ValueError),
        *map(define_helper, ["lambda a, b: a", "lambda b, a: b", "lambda a, b=1: a"]),
        *map(define_helper, ["lambda a, b=2: a", "lambda a, *, b=1: a", "lambda a, *, b=2: a"]),
    ]


@pytest.mark.parametrize(
    "define",
    [
        lambda value: define_function(value=value),
        lambda value: define_function("lambda x: (lambda: value)()", value=value),
        lambda value: define_function("lambda value: lambda x: value")(value),
        lambda value: define_function("lambda x, y=value: y", value=value),
        lambda value: define_function(value=jit_helper(define_function(value=value))),
    ],
    ids=["global", "nested function", "closure", "default", "callee"],
)
def test_digests_are_equal_only_for_equal_values(define):
    first, second = ([compute_digest(define(v)) for v in create_distinct_values()] for _ in "12")
    assert None not in first
    assert first == second
    assert len(set(first)) == len(first)


@pytest.mark.parametrize(
    "value",
    [
        numba.njit(lambda x: x),
        numba.vectorize(lambda x: x),
        numba.guvectorize("(n)->(n)")(lambda x, result: None),
        register_jitable(lambda x: x),
        lambda x: x,  # possibly the target of an overload
        functools.wraps(math.exp)(lambda x: x),
        functools.wraps(define_helper("lambda x: x"))(lambda x: x),
        ctypes.CFUNCTYPE(ctypes.c_double)(lambda: 1.0),
        ctypes.c_void_p(8),
        special.erf,
        enum.IntEnum("Level", "LOW"),
        enum.IntEnum("Level", "LOW").LOW,
        type("Settings", (), {"scale": 1}),
        namedtuple("P", "a", defaults=[1]),
        types.ModuleType("settings"),
        types.SimpleNamespace(scale=1),
        {"scale": 1},
        [1],
        np.array([None]),
        np.ma.array([1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_value_without_exact_description_has_no_digest(value):
    assert compute_digest(define_function(value=value)) is None
    assert compute_digest(define_function(value=(1, value))) is None
    assert compute_digest(define_function(value=jit_helper(define_function(value=value)))) is None


def test_attribute_added_to_library_module_changes_digest(monkeypatch):
    digests = set()
    for scale in (1, 2):
        monkeypatch.setattr(math, "scale", scale, raising=False)
        digests.add(compute_digest(define_function("lambda x: math.scale", math=math)))
    assert len(digests) == 2


def test_exception_table_changes_digest():
    function = define_function()
    changed = define_function()
    changed.__code__ = function.__code__.replace(co_exceptiontable=b"\x80\x01\x01\x00")
    assert compute_digest(function) != compute_digest(changed)


def test_record_type_description_includes_field_order():
    first, second = (numba.typeof((namedtuple("P", names)(1, 2),)) for names in ("a b", "b a"))
    assert describe_type(first) != describe_type(second)
