import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  # its BLAS would otherwise be loaded in the middle of a test
from threadpoolctl import threadpool_info, threadpool_limits

import jagslite
from jagslite.jit import blas

THREAD_COUNT = 3


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def use_multithreaded_blas():
    """Start above one thread, whatever the core count and environment, so that a limit shows."""
    # While a thread that set a limit is alive, threadpoolctl ignores limits from other threads.
    with ThreadPoolExecutor(1) as pool:
        limiter = pool.submit(threadpool_limits, THREAD_COUNT, "blas").result()
    try:
        if get_thread_counts() != {THREAD_COUNT}:
            pytest.skip("the number of BLAS threads cannot be set for the process")
        yield
    finally:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(limiter.restore_original_limits).result()


def test_limit_lasts_until_last_overlapping_context_exits():
    first, second = blas.limit_to_one_thread(), blas.limit_to_one_thread()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    thread_counts = get_thread_counts()
    second.__exit__(None, None, None)
    assert thread_counts == {1}
    assert get_thread_counts() == {THREAD_COUNT}


def test_limit_applies_in_successive_threads():
    def get_limited_thread_counts():
        with blas.limit_to_one_thread():
            return get_thread_counts()

    with ThreadPoolExecutor(1) as pool:
        assert get_limited_thread_counts() == pool.submit(get_limited_thread_counts).result() == {1}
    assert get_thread_counts() == {THREAD_COUNT}


def test_parallel_adaptation_calls_lapack_with_one_thread(monkeypatch):
    text = """model { sd ~ dexp(1)
      for (i in 1:3000) { x[i] ~ dnorm(0, 1 / sd^2) y[i] ~ dpois(exp(x[i])) } }"""
    model = jagslite.Model(text, {"y": np.arange(3000) % 4}, chains=6, seed=1, cores=3)
    observed_counts, calling_threads = set(), set()

    def record_thread_counts(function):
        def call_function(*arguments, **keywords):
            observed_counts.update(get_thread_counts())
            calling_threads.add(threading.current_thread())
            return function(*arguments, **keywords)

        return call_function

    for name in ("cholesky", "eigh", "qr", "solve", "svd"):
        monkeypatch.setattr(np.linalg, name, record_thread_counts(getattr(np.linalg, name)))
    model.update(110)
    assert calling_threads - {threading.main_thread()}
    assert observed_counts == {1}
    assert get_thread_counts() == {THREAD_COUNT}
