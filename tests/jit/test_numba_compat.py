"""The public-API fallback, forced in fresh processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jagslite
from jagslite.jit import numba_compat

# Hides a private class only while jagslite is imported, since Numba itself needs it.
REMOVE_PRIVATE_API = """
from numba.core import codegen
library_class = vars(codegen).pop("JITCodeLibrary")
import jagslite.jit.numba_compat
codegen.JITCodeLibrary = library_class
"""
BREAK_PRIVATE_API = """
from jagslite.jit import numba_compat
numba_compat._UnoptimizedLibrary._finalize_final_module = lambda self, new_parameter: None
"""
RUN_FUNCTIONS = """
from jagslite.jit.compilation import jit_function, jit_helper, native_function
from jagslite.jit.pointers import Ints
from jagslite.jit.random_streams import derive_rng
from tests.jit.test_compilation import create_context_buffer

@jit_helper
def increment(x):
    return x + 1

@native_function
def draw_integer(context: Ints) -> int:
    return increment(int(1e15 * derive_rng(context, 3).standard_normal()))

print(draw_integer(create_context_buffer(7)), jit_function(lambda x: increment(x))(1))
"""
SAMPLE_MODEL = """
import warnings
import jagslite

warnings.simplefilter("ignore", jagslite.ConvergenceWarning)
model = '''model {
  p ~ ddirch(c(1, 2, 3))
  for (i in 1:3) { y[i] ~ dcat(p) }
  total <- sum(sort(p) * c(1, 10, 100))
}'''
fit = jagslite.sample(model, {"y": [1, 3, 3]}, ["total"], draws=20, seed=1, progress=False)
print(fit["total"].tolist())
"""


def run_program(source, **variables):
    command = [sys.executable, "-c", source]
    root, environment = Path(__file__).parents[2], os.environ | variables
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_installed_numba_passes_self_test():
    assert numba_compat.can_use_private_apis()


@pytest.mark.parametrize(
    ("setup", "program"),
    [(BREAK_PRIVATE_API, RUN_FUNCTIONS), (REMOVE_PRIVATE_API, RUN_FUNCTIONS + SAMPLE_MODEL)],
    ids=["failing", "missing"],
)
def test_fallback_gives_identical_draws(setup, program, tmp_path):
    expected = run_program(program)
    actual = run_program(setup + program, JAGSLITE_CACHE=str(tmp_path))
    assert actual.stdout == expected.stdout
    assert numba_compat.FALLBACK_NOTICE not in expected.stderr
    assert actual.stderr.strip() == numba_compat.FALLBACK_NOTICE
    assert not list(tmp_path.glob("*.kernel"))


def test_cached_kernels_load_without_numba_registries():
    run_program(SAMPLE_MODEL)
    loaded_modules = run_program(f"{SAMPLE_MODEL}import sys; print(*sys.modules)").stdout.split()
    assert "jagslite.jit.numba_compat" in loaded_modules
    assert "numba.np.arraymath" not in loaded_modules


def test_only_numba_compat_imports_private_modules():
    pattern = re.compile(r"numba\.(core|np|cpython|misc)\b|from numba import .*\bcore\b")
    paths = Path(jagslite.__file__).parent.rglob("*.py")
    assert [p.name for p in paths if pattern.search(p.read_text("utf-8"))] == ["numba_compat.py"]
