"""The on-disk cache, observed from fresh processes that each compile a few small functions."""

import os
import subprocess
import sys

import pytest

from jagslite.jit import cache

HELPER = """from jagslite.jit.compilation import jit_helper

@jit_helper
def add_shift(x):
    return x + {shift}
"""
PROGRAM = """from helper import add_shift
from jagslite.jit import cache
from jagslite.jit.compilation import native_function

@native_function
def double(x: int) -> int:
    return 2 * add_shift(x)

print(double(20), "compiled" if cache.missed_entries else "loaded")
"""
# Every function returns VERSION, which each reads in a way that no bytecode reveals.
USER_PROGRAM = """import enum, os, types
from collections import namedtuple
import numba, numpy as np
from numba.extending import overload, register_jitable
import jagslite
from jagslite.jit import cache
from jagslite.ir.operation import OPERATIONS

VERSION = int(os.environ["VERSION"])
Level = enum.IntEnum("Level", {"HIGH": VERSION})
MATRIX = np.zeros((VERSION, 2 // VERSION))
PAIR = namedtuple("Pair", ["a b", "b a"][VERSION - 1])(1.0, 2.0)
settings = types.ModuleType("settings")
settings.version = VERSION
ufunc = numba.vectorize(["f8(f8)"])(lambda x: x * VERSION)
callback = numba.cfunc("f8(f8)")(lambda x: x * VERSION)
pointer = callback.ctypes
jittable = register_jitable(lambda x: x * VERSION)
def stub(x): ...

def evaluate(function):
    jagslite.function(name="f")(function)
    return int(list(OPERATIONS.values())[-1].apply(np.ones(1))[0])

print(*map(evaluate, [lambda x: MATRIX.shape[0], lambda x: PAIR.a]), len(cache.missed_entries))
print(*map(evaluate, [
    lambda x: Level.HIGH.value, lambda x: settings.version, lambda x: ufunc(x),
    lambda x: callback(x), lambda x: pointer(x), lambda x: jittable(x),
]), end=" ")
overload(stub)(lambda x: lambda x: x * VERSION)
overload(np.fix)(lambda x: lambda x: x * VERSION)
print(*map(evaluate, [lambda x: stub(x), lambda x: np.fix(x)]))
"""


@pytest.fixture
def start_process(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER.format(shift=1))
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"JAGSLITE_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-B", str(tmp_path / "program.py")]
    return lambda **variables: subprocess.Popen(
        command, env=environment | variables, stdout=subprocess.PIPE, text=True
    )


def read_output(process):
    return process.communicate()[0].strip()


def test_concurrent_processes_write_one_complete_entry(start_process, tmp_path):
    processes = [start_process() for _ in range(3)]
    assert [read_output(process)[:2] for process in processes] == ["42"] * 3
    names = sorted(path.name.partition("_")[0] for path in (tmp_path / "cache").iterdir())
    assert names == ["double", "selftest"]
    assert read_output(start_process()) == "42 loaded"


def test_edit_to_callee_invalidates_entry(start_process, tmp_path):
    assert read_output(start_process()) == "42 compiled"
    (tmp_path / "helper.py").write_text(HELPER.format(shift=2))
    assert read_output(start_process()) == "44 compiled"


def test_truncated_or_unloadable_entry_is_replaced(start_process, tmp_path, monkeypatch):
    read_output(start_process())
    (path,) = (tmp_path / "cache").glob("double_*")
    path.write_bytes(path.read_bytes()[:-50])
    assert read_output(start_process()) == "42 compiled"
    monkeypatch.setenv("JAGSLITE_CACHE", str(tmp_path / "cache"))
    cache.write_entry(path.stem, b"cremoved_module\nfunction\n.")  # a valid pickle and checksum
    assert read_output(start_process()) == "42 compiled"
    assert read_output(start_process()) == "42 loaded"


def test_unwritable_cache_directory_is_ignored(start_process, tmp_path):
    (tmp_path / "cache").write_text("a file at this path blocks even the root user")
    assert read_output(start_process()) == "42 compiled"


def test_changed_user_code_is_never_loaded_from_cache(start_process, tmp_path):
    (tmp_path / "program.py").write_text(USER_PROGRAM)
    for version, miss_count in [("1", 3), ("2", 2), ("2", 0)]:
        cacheable, uncacheable = read_output(start_process(VERSION=version)).splitlines()
        assert cacheable == f"{version} {version} {miss_count}"
        assert uncacheable.split() == [version] * 8
