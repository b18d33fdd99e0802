"""Models in threads, in other processes and on a cluster."""

import gc
import multiprocessing
import os
import signal
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait

import numpy as np
import pytest

import jagslite

START_METHODS = sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods()))


def get_recorded_sweeps(call):
    """Return the sweeps that were recorded before the task that `call` submits."""
    _, _, task, *arguments = call
    return arguments[3] if task.__name__ == "_record_chain" else 0


def test_concurrent_models_equal_sequential_ones(line, assert_same):
    def sample_line(seed):
        return jagslite.sample(*line, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        for seed, fit in enumerate(pool.map(sample_line, range(8))):
            assert_same(fit, sample_line(seed))


@pytest.mark.parametrize("method", START_METHODS)
def test_process_pool_draws_equal_local_draws(method, line, assert_same):
    text, data = line
    options = {"chains": 2, "thin": 3, "seed": 1, "moments": "mu"}
    local = jagslite.sample(text, data, **options)
    datasets = [data, data | {"y": -data["y"]}]
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        remote = jagslite.sample(text, data, executor=pool, max_seconds=1e6, **options)
        longer = jagslite.resume(remote, 50, executor=pool)
        fits = jagslite.sample_each(text, datasets, executor=pool, **options)
    assert_same(remote, local)
    assert_same(remote.log_likelihood(), local.log_likelihood())
    assert_same(longer, jagslite.resume(local, 50))
    assert_same(fits[0], local)
    assert_same(fits[1], jagslite.sample(text, datasets[1], **options | {"seed": 2}))
    assert fits[0].dic() == local.dic()


def test_stepwise_model_on_an_executor_equals_a_local_one(line, assert_same):
    def run_steps(executor):
        model = jagslite.Model(*line, chains=2, seed=1, executor=executor)
        model.update(300)
        value = model.values()["tau"].tolist()
        model.update(300)
        model.sample(500)
        model.update(7)
        return value, model.sample(500)

    with ThreadPoolExecutor(2) as pool:
        (local_values, local), (remote_values, remote) = run_steps(None), run_steps(pool)
    assert local_values == remote_values
    assert_same(local, remote)


def test_errors_and_warnings_name_their_dataset(line):
    text, data = line
    with ThreadPoolExecutor(2) as pool:
        with pytest.raises(jagslite.ModelError, match="in data set 0"):
            jagslite.sample_each(text, [data | {"N": 21}] * 2, executor=pool, seed=1)
        with pytest.warns(jagslite.ConvergenceWarning, match="Data set 0: Too few"):
            jagslite.sample_each(text, [data], executor=pool, draws=5)


def test_unseeded_batch_respects_seeds_in_initial_values(line):
    text, data = line
    inits = [{".RNG.seed": 1}, {}]
    first, second = jagslite.sample_each(text, [data] * 2, inits=inits, chains=2)
    np.testing.assert_array_equal(first["a"][0], second["a"][0])
    assert not np.isin(first["a"][1], second["a"]).any()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from distributed import Client, LocalCluster

    directory = str(tmp_path_factory.mktemp("dask"))
    layout = {"n_workers": 2, "threads_per_worker": 1, "local_directory": directory}
    addresses = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**layout, **addresses) as cluster, Client(cluster) as client:
        yield client


def wait_until(predicate, timeout=120):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def count_running_tasks(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executing_count).values())


def test_unseeded_batches_on_dask_differ(line, client):
    submitted = []

    class RecordingExecutor:
        def submit(self, *call):
            submitted.append(call)
            return client.get_executor().submit(*call)

    text, data = line
    executor = RecordingExecutor()
    (first,), (second,) = (jagslite.sample_each(text, [data], executor=executor) for _ in range(2))
    assert not np.isin(first["a"], second["a"]).any()
    task, *arguments = submitted[0]
    repeated = task(*arguments).result  # the seeds are in the task, so it gives the same fit
    np.testing.assert_array_equal(repeated["a"], first["a"])


@pytest.mark.usefixtures("default_interrupt_handler")
@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_interrupt_on_dask_returns_the_completed_draws(line, client, assert_same):
    class InterruptingExecutor:
        def submit(self, *call):
            future = client.get_executor().submit(*call)
            if get_recorded_sweeps(call) >= 100:
                signal.raise_signal(signal.SIGINT)
            return future

    options = {"chains": 2, "thin": 100, "seed": 1}
    with pytest.warns(jagslite.JagsliteWarning, match="Interrupted"):
        fit = jagslite.sample(*line, draws=10**7, executor=InterruptingExecutor(), **options)
    wait_until(lambda: not count_running_tasks(client))
    assert_same(fit, jagslite.sample(*line, draws=fit.draws, **options))
    assert_same(jagslite.resume(fit, 3), jagslite.sample(*line, draws=fit.draws + 3, **options))


@pytest.mark.parametrize("kind", ["dask", "threads"])
def test_interrupted_batch_stops_its_running_tasks(kind, line, request):
    def generate_datasets():
        yield line[1]
        wait_until(is_running)
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as pool:
        if kind == "dask":
            client = request.getfixturevalue("client")
            executor, is_running = client.get_executor(), lambda: count_running_tasks(client)
        else:
            executor, is_running = pool, lambda: not wait([pool.submit(int)], 0.5).done
        with pytest.raises(KeyboardInterrupt):
            jagslite.sample_each(line[0], generate_datasets(), warmup=10**13, executor=executor)
        wait_until(lambda: not is_running())


def test_dask_cluster_survives_the_loss_of_a_worker(line, client, assert_same, tmp_path):
    marker = str(tmp_path / "killed")

    def run_and_exit_once(task, *arguments):
        result = task(*arguments)
        try:
            os.mkdir(marker)
        except FileExistsError:
            return result
        os._exit(1)

    class FailingExecutor:
        def submit(self, *call):
            wrapper = [run_and_exit_once] if get_recorded_sweeps(call) else []
            return client.get_executor().submit(*wrapper, *call)

    options = {"chains": 2, "seed": 1}
    remote = jagslite.sample(*line, executor=FailingExecutor(), **options)
    (batched,) = jagslite.sample_each(line[0], [line[1]], executor=client.get_executor(), **options)
    assert os.path.exists(marker)
    assert_same(remote, jagslite.sample(*line, **options))
    assert_same(batched, remote)


def test_repeated_models_leak_no_objects():
    def run_model(k):
        text = f"model {{ m ~ dnorm({k}, 1); y ~ dt(m, 1, 4) }}"
        model = jagslite.Model(text, {"y": k}, chains=1, seed=k)
        model.sample(1, check=False)
        return weakref.ref(model.graph.dag)

    def count_objects():
        gc.collect()
        return len(gc.get_objects())

    run_model(1)
    before = count_objects()
    graph_references = [run_model(k) for k in range(1, 1001)]
    gc.collect()
    assert not any(dag() for dag in graph_references)
    del graph_references
    assert count_objects() - before < 500
