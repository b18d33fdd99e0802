"""Checkpoints during warm-up. test_storage.py covers those that hold draws."""

import json
import zipfile

import numpy as np
import pytest

import jagslite
from jagslite import resources
from jagslite.cli import main
from jagslite.runtime.storage import saving

pytestmark = pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")


@pytest.fixture
def sample_with_checkpoints(tmp_path, monkeypatch):
    """Return the fit of an uninterrupted run, and a path for each of its warm-up checkpoints."""
    save_warmup, paths = saving.save_warmup, []

    def save_separately(record, _):
        paths.append(tmp_path / f"{record.states.last_iteration}.fit")
        save_warmup(record, paths[-1])

    def sample(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(saving, "save_warmup", save_separately)
            path = tmp_path / "run.fit"
            fit = jagslite.sample(*arguments, checkpoint=path, checkpoint_seconds=1e-9, **options)
        return fit, paths

    return sample


@pytest.mark.parametrize("name", ["road", "logistic", "growth", "occupancy"])
def test_resume_from_warmup_equals_the_uninterrupted_run(
    name, sample_with_checkpoints, assert_same
):
    directory = resources.folder("models") / name
    source = directory / "model.bug", directory / "data.R"
    options = {"chains": 2, "warmup": 450, "draws": 20, "thin": 2, "seed": 1}
    expected = jagslite.sample(*source, **options)
    fit, paths = sample_with_checkpoints(*source, **options)
    assert_same(fit, expected)
    assert len(paths) >= 4
    for path in [*paths[:3], paths[-1]]:
        assert_same(jagslite.resume(path), expected)


def test_warmup_checkpoint_is_resumed_but_not_loaded(line, sample_with_checkpoints, assert_same):
    fit, (path, *_) = sample_with_checkpoints(*line, "a", moments="mu", seed=1)
    with pytest.raises(jagslite.DataError, match=r"(?s)iteration 1 of 1,000 of warm-up.*resume"):
        jagslite.load(path)
    assert jagslite.resume(path, 30).iterations == range(1001, 1031)
    assert main(["resume", str(path), "--save", str(path)]) == 0
    assert_same(jagslite.load(path), fit)


def test_other_build_restarts_warmup_from_the_saved_values(sample_with_checkpoints, tmp_path):
    text = "model { m ~ dnorm(0, 0.01); y ~ dnorm(m * m, 1.0E4) }"
    inits = [{"m": 10}, {"m": -10}] * 4  # two modes, between which no chain moves
    _, paths = sample_with_checkpoints(text, {"y": 100}, "m", inits, 8, seed=1, samplers="gibbs")
    with zipfile.ZipFile(paths[2]) as old, zipfile.ZipFile(tmp_path / "other", "w") as new:
        manifest = json.loads(old.read("fit.json"))
        del manifest["memory"]
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "fit.json" else old.read(name))
    fit = jagslite.resume(tmp_path / "other")
    assert fit.iterations == range(1001, 2001)
    np.testing.assert_allclose(fit["m"][:, -1], [10, -10] * 4, atol=0.01)
