import contextlib
import json
import os
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jagslite

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
VERSION_1 = Path(__file__).parent / "version1.fit"
fuzz_settings = settings(
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)


def rewrite_manifest(source, target, mutate):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        manifest = json.loads(old.read("fit.json"))
        mutate(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "fit.json" else old.read(name))
    return target


def test_save_load_and_resume_equal_the_uninterrupted_run(groups, tmp_path, assert_same):
    options = {"monitor": ["m", "a[2:3]"], "moments": "d", "thin": 2, "seed": 1}
    expected, path = jagslite.sample(*groups, draws=300, **options), tmp_path / "run.fit"
    part = jagslite.sample(*groups, draws=100, **options)
    part.save(path)
    jagslite.load(path).save(path)
    assert_same(jagslite.load(path), part)
    assert jagslite.load(path).summary().equals(part.summary())
    resumed = jagslite.resume(path, 200)
    assert_same(resumed, expected)
    assert_same(resumed.log_likelihood(), expected.log_likelihood())
    assert_same(resumed.predict({"site": ["west"]}), expected.predict({"site": ["west"]}))


def test_coded_data_and_column_names_survive_saving(tmp_path):
    text = """model {
      for (i in 1:3) { y[i] ~ dbern(ilogit(a[g[i]] + inprod(X[i,], b[]))) }
      for (j in 1:2) { a[j] ~ dnorm(0, 1); b[j] ~ dnorm(0, 1) }
    }"""
    X = pd.DataFrame({"width": [1.0, 2, 3], "height": [0.0, 1, 0]})
    data = {"y": ["yes", "no", "yes"], "g": ["p", "q", "p"], "X": X}
    jagslite.sample(text, data, draws=5, seed=1).save(tmp_path / "run.fit")
    loaded = jagslite.load(tmp_path / "run.fit").run.record.spec.data
    assert loaded.values["y"].tolist() == [1, 0, 1] and loaded.labels == {"g": ("p", "q")}
    assert loaded.column_names == {"X": ("width", "height")}


def test_version_1_file_loads_completely():
    fit = jagslite.load(VERSION_1)
    assert fit["a"].shape == (2, 50, 3) and fit.iterations == range(1002, 1101, 2)
    assert fit["a[west]"][1, -1] == 5.052917662887583 and fit.mean("d").shape == (3,)
    assert "a[site[i]]" in fit.run.tree.text and fit.run.get_observed_values()["y"].shape == (24,)
    assert fit.log_likelihood()["y"].shape == (2, 50, 24)
    longer = jagslite.resume(fit, 1000)
    np.testing.assert_array_equal(longer["a"][:, :50], fit["a"])
    assert not fit.sample_statistics and np.isnan(longer.sample_statistics["energy"][:, :50]).all()
    row = longer.summary("a[west]").iloc[0]
    assert (
        abs(row["mean"] - fit.run.get_observed_values()["y"][2::3].mean()) < 0.01 + 5 * row["mcse"]
    )


def test_other_build_resumes_from_the_saved_values(tmp_path):
    text = "model { m ~ dnorm(0, 0.01); y ~ dnorm(m * m, 1.0E4); e ~ dnorm(0, 1); z ~ dnorm(e, 1) }"
    inits = [{"m": 10}, {"m": -10}]  # two modes, between which no chain moves
    fit = jagslite.sample(text, {"y": 100, "z": 0}, "m", inits, 2, seed=1, samplers="gibbs")
    fit.save(tmp_path / "new")
    old = rewrite_manifest(
        tmp_path / "new", tmp_path / "old", lambda m: m["memory"].update(fingerprint="")
    )
    longer = jagslite.resume(old, 100)
    assert longer.iterations == range(1001, 2101)
    np.testing.assert_allclose(longer["m"][:, -1], [10, -10], atol=0.01)
    with pytest.warns(jagslite.JagsliteWarning, match="cannot be replayed"):
        assert longer.log_likelihood()["z"].shape == (2, 1100)


def test_other_build_resumes_an_array_with_computed_elements(tmp_path):
    text = "model { m[1] ~ dnorm(0, 1); m[2] <- m[1] + 3; y ~ dt(m[2], 1, 4) }"
    jagslite.sample(text, {"y": 2}, "m", seed=1).save(tmp_path / "new")
    old = rewrite_manifest(
        tmp_path / "new", tmp_path / "old", lambda m: m["memory"].update(fingerprint="")
    )
    np.testing.assert_allclose(np.diff(jagslite.resume(old, 100)["m"]), np.full((4, 1100, 1), 3))


def test_newer_truncated_or_missing_file_raises_data_error(tmp_path):
    with pytest.raises(jagslite.DataError, match="format version 3"):
        jagslite.load(
            rewrite_manifest(VERSION_1, tmp_path / "newer", lambda m: m.update(version=3))
        )
    (tmp_path / "short").write_bytes(VERSION_1.read_bytes()[:-100])
    with pytest.raises(jagslite.DataError, match="truncated"):
        jagslite.load(tmp_path / "short")
    with pytest.raises(jagslite.DataError, match="cannot read"):
        jagslite.load(tmp_path / "absent")


def test_failed_save_keeps_the_previous_file(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    fit, path = jagslite.load(VERSION_1), tmp_path / "run.fit"
    path.write_bytes(b"old")
    monkeypatch.setattr(np.lib.format, "write_array", raise_disk_full)
    with pytest.raises(jagslite.UsageError, match="No space"):
        fit.save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_checkpoint_survives_a_killed_process(tmp_path, assert_same):
    text, path = "model { m ~ dt(0, 1, 3); y ~ dt(m, 1, 3) }", tmp_path / "run.fit"
    program = f"""import jagslite
jagslite.sample({text!r}, dict(y=1), chains=1, seed=1, draws=10**7, thin=1000,
                checkpoint={str(path)!r}, checkpoint_seconds=0.01)"""
    with subprocess.Popen([sys.executable, "-c", program]) as child:
        while not path.exists() and child.poll() is None:
            time.sleep(0.02)
        child.kill()
    fit = jagslite.resume(path, 10)  # the file may be from warm-up or from sampling
    assert_same(fit, jagslite.sample(text, {"y": 1}, chains=1, seed=1, draws=fit.draws, thin=1000))


@fuzz_settings
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.binary(max_size=4)), min_size=1))
def test_damaged_bytes_raise_or_load_the_same_draws(tmp_path, edits):
    content = bytearray(VERSION_1.read_bytes())
    for fraction, replacement in edits[:3]:
        offset = int(fraction * len(content))
        content[offset : offset + max(len(replacement), 1)] = replacement
    (tmp_path / "damaged").write_bytes(content)
    with contextlib.suppress(jagslite.Error):
        loaded = jagslite.load(tmp_path / "damaged")
        np.testing.assert_array_equal(loaded["a"], jagslite.load(VERSION_1)["a"])


@pytest.mark.filterwarnings("ignore::jagslite.JagsliteWarning")
@fuzz_settings
@given(st.data())
def test_edited_manifest_raises_or_loads_a_usable_fit(tmp_path, data):
    with zipfile.ZipFile(VERSION_1) as archive:
        values = [None, -1, 0, 1, 3, 2**70, 0.5, "", "m", [], [1], [[1]], {}, *archive.namelist()]

    def mutate_entry(part):
        key = data.draw(st.sampled_from(list(part) if isinstance(part, dict) else range(len(part))))
        if isinstance(part[key], dict | list) and part[key] and data.draw(st.integers(0, 3)):
            mutate_entry(part[key])
        elif data.draw(st.integers(0, 4)):
            part[key] = data.draw(st.sampled_from(values))
        else:
            del part[key]

    with contextlib.suppress(jagslite.Error):
        fit = jagslite.load(rewrite_manifest(VERSION_1, tmp_path / "edited", mutate_entry))
        assert len(fit.summary()) and jagslite.resume(fit, 2).draws == fit.draws + 2
        assert fit.log_likelihood().draws == fit.draws
