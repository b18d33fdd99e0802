import enum
import math
import multiprocessing
import sys
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import jagslite

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
START_METHODS = sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))
TEXT = "model { x ~ dworker(1); y <- worker_shift(x) }"
OPTIONS = {"monitor": ["x", "y"], "chains": 1, "warmup": 0, "draws": 20, "seed": 1}


def define_library(offset, monkeypatch):
    """Define `worker_shift(x)` as x + 3 * `offset`, and `dworker` as uniform above `offset`."""
    settings = types.ModuleType("worker_settings")
    settings.OFFSET = offset
    settings.Level = Level = enum.IntEnum("Level", {"OFFSET": offset}, module=settings.__name__)
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    offsets = np.array([float(offset)])

    @jagslite.function
    def worker_inner(x):
        return x + offsets[0]

    @jagslite.function
    def worker_shift(x):
        return worker_inner(x) + settings.OFFSET + Level.OFFSET.value

    def draw_uniform(generator, width):
        return offset + width * generator.random()

    @jagslite.distribution(support=(offset, offset + 1), draw=draw_uniform)
    def dworker(x, width):
        return -math.log(width)

    offsets[0] = settings.OFFSET = -100  # later assignments do not change a definition


@pytest.mark.parametrize("method", START_METHODS)
def test_workers_use_the_current_definitions(method, monkeypatch, assert_same):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        for offset in (1, 5):
            define_library(offset, monkeypatch)
            fit = jagslite.sample(TEXT, executor=pool, **OPTIONS)
            assert (np.floor(fit["x"]) == offset).all()
            np.testing.assert_allclose(fit["y"], fit["x"] + 3 * offset)
            assert_same(fit, jagslite.sample(TEXT, **OPTIONS))
        define_library(1, monkeypatch)
        (latest,) = jagslite.sample_each(TEXT, [{}], executor=pool, **OPTIONS)
        np.testing.assert_allclose(latest["y"], latest["x"] + 3)
        # An earlier fit continues under the definitions that it was built with.
        assert_same(jagslite.resume(fit, 5, executor=pool), jagslite.resume(fit, 5))


def test_thread_pool_never_replaces_the_users_definition(monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        define_library(1, monkeypatch)
        model = jagslite.Model(TEXT, chains=1, executor=pool)
        model.update(1)
        define_library(5, monkeypatch)
        with pytest.raises(jagslite.Error, match="`dworker` was redefined after the model"):
            model.update(1)
        assert jagslite.sample(TEXT, executor=pool, **OPTIONS)["x"].min() >= 5
