"""Draws on disk give the results of draws in memory. The tests lower the size thresholds."""

import errno
import gc
import os
import pickle
import signal
import tempfile
import tracemalloc
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jagslite
from jagslite.errors import JagsliteWarning, ModelWarning
from jagslite.results import convergence, draw_storage
from jagslite.results.convergence import check_convergence
from jagslite.results.trace import Trace
from jagslite.runtime import sampling
from jagslite.runtime.storage.recording import Recording

MODEL = """model {
  for (i in 1:6) {
    for (j in 2:4) { u[i, j] ~ dnorm(m, 1) }
    y[i] ~ dt(u[i, 2], 1, 5)
  }
  m ~ dnorm(0, 1)
}"""
DATA = {"y": [0.3, -1.0, 2.0, 0.5, 1.1, 0.0]}
OPTIONS = {"monitor": ["u", "m"], "draws": 300, "thin": 3, "seed": 1}
WIDE_MODEL = "model { for (i in 1:2000) { x[i] ~ dnorm(0, 1) } }"
STATUS_PATH = Path("/proc/self/status")


def set_thresholds(monkeypatch, memory=1000, row_block=5000, column_block=30_000):
    monkeypatch.setattr(draw_storage, "MAX_MEMORY_BYTES", memory)
    monkeypatch.setattr(draw_storage, "ROW_BLOCK_BYTES", row_block)
    monkeypatch.setattr(draw_storage, "COLUMN_BLOCK_BYTES", column_block)


def fill_disk(monkeypatch):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(draw_storage, "_reserve_space", raise_no_space)


def is_on_disk(fit):
    return any(trace.is_on_disk for trace in fit.traces.values())


@pytest.fixture(scope="module")
def expected():
    fit = jagslite.sample(MODEL, DATA, **OPTIONS)
    assert not is_on_disk(fit)
    return fit


@pytest.fixture
def fit(expected, monkeypatch):
    set_thresholds(monkeypatch)
    fit = jagslite.sample(MODEL, DATA, **OPTIONS)
    assert is_on_disk(fit)
    return fit


def test_draws_and_summaries_equal_those_in_memory(fit, expected, assert_same):
    assert_same(fit, expected)
    pd.testing.assert_frame_equal(fit.summary(), expected.summary())
    assert str(fit) == str(expected) and fit._repr_html_() == expected._repr_html_()
    for name in "m", "u", "u[2,3]", "u[,2:4]", "u[5,]":
        np.testing.assert_array_equal(fit[name], expected[name])
        np.testing.assert_allclose(fit.mean(name), expected.mean(name), rtol=1e-12)
        np.testing.assert_allclose(fit.sd(name), expected.sd(name), rtol=1e-12)
    np.testing.assert_equal(fit.select_elements(limit=5), expected.select_elements(limit=5))


def test_small_monitors_are_in_memory(fit):
    assert fit.traces["u"].is_on_disk and not fit.traces["m"].is_on_disk


def test_summary_needs_no_disk_space(fit, expected, monkeypatch):
    fill_disk(monkeypatch)
    pd.testing.assert_frame_equal(fit.summary(), expected.summary())


def test_exports_equal_those_in_memory(fit, expected, tmp_path):
    names = ["u[2,]", "m", "u"]
    fit.to_csv(tmp_path / "draws.csv", names)
    table = pd.read_csv(tmp_path / "draws.csv", index_col=[0, 1])
    pd.testing.assert_frame_equal(table, expected.to_pandas(names), rtol=1e-12)
    pd.testing.assert_frame_equal(fit.to_pandas(), expected.to_pandas())
    assert fit.to_xarray().equals(expected.to_xarray())


def test_saving_loading_and_pickling_keep_draws_on_disk(fit, expected, assert_same, tmp_path):
    fit.save(tmp_path / "disk.fit")
    expected.save(tmp_path / "memory.fit")
    with (
        zipfile.ZipFile(tmp_path / "disk.fit") as a,
        zipfile.ZipFile(tmp_path / "memory.fit") as b,
    ):
        for name in a.namelist():
            assert not name.startswith(("traces", "statistics")) or a.read(name) == b.read(name)
    loaded = jagslite.load(tmp_path / "disk.fit")
    (tmp_path / "disk.fit").write_bytes(b"overwritten")
    for copy in loaded, pickle.loads(pickle.dumps(fit)):
        assert copy.traces["u"].is_on_disk
        assert_same(copy, expected)


def test_version_1_file_loads_to_disk(monkeypatch, assert_same):
    path = Path(__file__).with_name("version1.fit")
    in_memory = jagslite.load(path)
    set_thresholds(monkeypatch, memory=0)
    loaded = jagslite.load(path)
    assert is_on_disk(loaded)
    assert_same(loaded, in_memory)


def test_damaged_draws_are_detected(fit, tmp_path):
    fit.save(path := tmp_path / "run.fit")
    content = bytearray(path.read_bytes())
    content[content.index(fit["m"][2, 100:102].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(jagslite.DataError, match="damaged"):
        jagslite.load(path)


@pytest.mark.filterwarnings("ignore::jagslite.errors.ConvergenceWarning")
def test_resuming_moves_draws_to_disk(expected, monkeypatch, assert_same, tmp_path):
    set_thresholds(monkeypatch, memory=100_000)
    first = jagslite.sample(MODEL, DATA, **OPTIONS | {"draws": 50})
    second = jagslite.resume(first, 150, checkpoint=tmp_path / "run.fit", checkpoint_seconds=1e-9)
    assert not is_on_disk(first) and is_on_disk(second)
    assert_same(jagslite.resume(tmp_path / "run.fit", 100), expected)


def test_executor_gives_the_same_draws(expected, monkeypatch, assert_same):
    set_thresholds(monkeypatch, row_block=20_000)
    with ThreadPoolExecutor(1) as executor:
        fit = jagslite.sample(MODEL, DATA, **OPTIONS, executor=executor)
    assert is_on_disk(fit)
    assert_same(fit, expected)


def test_sampling_to_a_target_ess_moves_draws_to_disk(monkeypatch, assert_same):
    in_memory = jagslite.sample(MODEL, DATA, **OPTIONS, ess=3000)
    set_thresholds(monkeypatch, memory=400_000)
    fit = jagslite.sample(MODEL, DATA, **OPTIONS, ess=3000)
    assert is_on_disk(fit) and fit.draws > OPTIONS["draws"]
    assert_same(fit, in_memory)


def test_replay_on_disk_reproduces_the_run(expected, monkeypatch):
    set_thresholds(monkeypatch)
    fit = jagslite.sample(MODEL, DATA, **OPTIONS | {"monitor": "m"})
    np.testing.assert_array_equal(fit.log_likelihood()["y"], expected.log_likelihood()["y"])


def test_warnings_come_from_every_block(monkeypatch, build_drifting_fit):
    messages = check_convergence(build_drifting_fit(np.array))
    set_thresholds(monkeypatch)
    monkeypatch.setattr(convergence, "_SCREEN_DISK_ELEMENTS", 6)
    assert "`x[197]`" in messages[0] and check_convergence(build_drifting_fit(store)) == messages
    with pytest.warns(ModelWarning, match=r"`r` is NaN in 2\.\d+%"):
        jagslite.sample("model { x ~ dnorm(2, 1)  r <- sqrt(x) }", monitor="r", seed=1)


@pytest.fixture
def build_drifting_fit():
    values = np.random.default_rng(1).normal(size=(4, 300, 200))
    values[0, :, 196] += 3
    return lambda convert: jagslite.Fit({"x": Trace.from_array(convert(values), "x")})


def store(values):
    stored = draw_storage.allocate_on_disk(values.shape)
    draw_storage.copy_draws(values, stored)
    return stored


def test_interrupt_keeps_the_draws(expected, monkeypatch, default_interrupt_handler):
    def interrupt_later(recording):
        if recording.draw_count:
            signal.raise_signal(signal.SIGINT)

    set_thresholds(monkeypatch, column_block=0)
    monkeypatch.setattr(Recording, "release_pages", interrupt_later)
    with pytest.warns(JagsliteWarning, match="Interrupted"):
        fit = jagslite.sample(MODEL, DATA, **OPTIONS, cores=1)
    assert is_on_disk(fit) and 0 < fit.draws < expected.draws
    np.testing.assert_array_equal(fit["u"], expected["u"][:, : fit.draws])


@pytest.mark.parametrize(("owner", "name"), [(sampling, "check_run"), (jagslite.Fit, "save")])
def test_interrupt_after_sampling_keeps_the_draws(
    expected, monkeypatch, assert_same, tmp_path, owner, name
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, raise_interrupt)
    with pytest.warns(JagsliteWarning) as caught:
        fit = jagslite.sample(MODEL, DATA, **OPTIONS, checkpoint=tmp_path / "run.fit")
    assert str(caught[-1].message).startswith("Interrupted.")
    assert_same(fit, expected)


def test_full_disk_is_reported_before_sampling(fit, expected, monkeypatch, assert_same):
    fill_disk(monkeypatch)
    model = jagslite.Model(MODEL, DATA, seed=1)
    with pytest.raises(jagslite.LimitError, match=r"(?s)No space.*`u`.*thin.*TMPDIR"):
        model.sample()
    with pytest.raises(jagslite.LimitError, match="No space"):
        jagslite.resume(fit, 10)
    assert model.iteration == 0
    assert_same(pickle.loads(pickle.dumps(fit)), expected)


def test_full_disk_ends_a_run_to_a_target_ess_with_its_draws(expected, monkeypatch, assert_same):
    set_thresholds(monkeypatch, memory=400_000)
    fill_disk(monkeypatch)
    with pytest.warns(JagsliteWarning) as caught:
        fit = jagslite.sample(MODEL, DATA, **OPTIONS, ess=3000)
    assert "No space" in str(caught[0].message) and "not met" in str(caught[1].message)
    assert_same(fit, expected)


def test_space_is_reserved_without_fallocate(monkeypatch):
    set_thresholds(monkeypatch)
    monkeypatch.delattr(os, "posix_fallocate", raising=False)
    values = np.arange(2400.0).reshape(2, 100, 12)
    np.testing.assert_array_equal(store(values), values)


def test_file_goes_with_the_last_view_of_the_draws(monkeypatch, tmp_path):
    set_thresholds(monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.disable()  # a reference cycle would delay the removal
    try:
        fit = jagslite.sample(MODEL, DATA, **OPTIONS)
        view, mean = fit["u"][..., 1], fit.mean("u")[:, 1].mean()
        mapping = weakref.ref(draw_storage._find_mapping(view))
        del fit
        assert view.mean() == pytest.approx(mean) and mapping() is not None
        del view
        assert mapping() is None and not list(tmp_path.iterdir())
    finally:
        gc.enable()


def get_mapped_bytes():
    lines = STATUS_PATH.read_text().splitlines()
    return sum(1024 * int(x.split()[1]) for x in lines if x.startswith(("RssFile", "RssShmem")))


@pytest.mark.skipif(not STATUS_PATH.exists(), reason="reads the resident set from Linux")
def test_memory_does_not_grow_with_the_draws(monkeypatch, tmp_path):
    set_thresholds(monkeypatch, row_block=1 << 20, column_block=1 << 21)
    model = jagslite.Model(WIDE_MODEL, seed=1)
    model.sample(30, check=False).summary("x[1]")  # loads the code
    release_pages, mapped = draw_storage.release_pages, [get_mapped_bytes()]

    def measure_and_release(*arrays):
        mapped.append(get_mapped_bytes())
        release_pages(*arrays)

    monkeypatch.setattr(draw_storage, "release_pages", measure_and_release)
    tracemalloc.start()
    model.sample(1000).save(tmp_path / "run.fit")
    fit = jagslite.load(tmp_path / "run.fit")
    assert np.allclose(fit.sd("x"), 1, atol=0.1) and len(fit.summary("x[1:50]")) == 50
    allocated = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(allocated, max(mapped) - mapped[0]) < fit["x"].nbytes / 3
    # The measurement does detect a read that is not in blocks.
    assert fit["x"].any(axis=0).all() and get_mapped_bytes() - mapped[0] > fit["x"].nbytes / 2


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.tuples(*[st.integers(1, 6)] * 3), st.integers(1, 200), st.randoms())
def test_blocks_agree_with_numpy_for_any_size(shape, block_bytes, random):
    values = np.random.default_rng(1).normal(size=shape)
    values[values > 1] = np.nan
    indices = np.array([random.randrange(shape[2]) for _ in range(random.randrange(1, 8))])
    with pytest.MonkeyPatch.context() as monkeypatch:
        set_thresholds(monkeypatch, 0, block_bytes, block_bytes)
        trace = Trace.from_array(store(values), "x")
        blocks = np.concatenate(list(trace.iterate_blocks(indices)))
        np.testing.assert_array_equal(blocks, np.moveaxis(values[:, :, indices], 2, 0))
        defined = np.flatnonzero(~np.isnan(values).all(axis=(0, 1)))
        np.testing.assert_array_equal(trace.defined_indices, defined)
