"""The seed of a run stays with its fit."""

import pytest

import jagslite


@pytest.mark.parametrize("seed", [None, 0, 2**70])
def test_seed_survives_loading_and_resuming(line, tmp_path, seed):
    jagslite.sample(*line, seed=seed).save(tmp_path / "run.fit")
    loaded = jagslite.load(tmp_path / "run.fit")
    continued = [jagslite.resume(loaded, 10), jagslite.Model.from_fit(loaded).sample()]
    assert [fit.run.record.seed for fit in [loaded, *continued]] == [seed] * 3
