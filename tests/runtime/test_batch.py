import contextlib
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor

import pytest

import jagslite


@pytest.mark.parametrize("uses_threads", [False, True])
def test_bad_datasets_do_not_lose_the_other_fits(line, assert_same, uses_threads):
    text, data = line
    datasets = [data | {"N": 21}, data, "absent.csv", data]
    with (
        ThreadPoolExecutor(2) if uses_threads else contextlib.nullcontext() as pool,
        pytest.warns(jagslite.JagsliteWarning, match="Entry [02] ") as warnings,
    ):
        results = jagslite.sample_each(text, datasets, seed=1, executor=pool)
    assert len(warnings) == 2
    assert isinstance(results[0], jagslite.ModelError) and "data set 0" in str(results[0])
    assert isinstance(results[2], jagslite.DataError) and "data set 2" in str(results[2])
    assert_same(results[3], jagslite.sample(text, data, seed=4))


def test_interrupt_returns_the_finished_fits(line, assert_same):
    def generate_datasets():
        yield line[1]
        raise KeyboardInterrupt

    with pytest.warns(jagslite.JagsliteWarning, match="Only 1 .* interrupted"):
        (fit,) = jagslite.sample_each(line[0], generate_datasets(), seed=1)
    assert_same(fit, jagslite.sample(*line, seed=1))


@pytest.mark.parametrize("failure", [KeyboardInterrupt, BrokenExecutor])
def test_stopped_executor_returns_the_fits_that_finished_later(line, failure):
    futures = []

    class FailingExecutor(Executor):
        def submit(self, task, *arguments):
            futures.append(Future())
            if len(futures) == 1:
                futures[-1].set_exception(failure())
            elif len(futures) == 2:
                futures[-1].set_result(task(*arguments))
            return futures[-1]

    with pytest.warns(jagslite.JagsliteWarning, match="Only 1 "):
        first, second = jagslite.sample_each(line[0], [line[1]] * 3, executor=FailingExecutor())
    assert isinstance(first, jagslite.Error) and second.draws == 1000
    assert futures[2].cancelled()
