"""What a record states about its run."""

from pathlib import Path

import jagslite


def test_warmup_and_version_survive_saving(line, tmp_path):
    fit = jagslite.sample(*line, warmup=321, thin=3, seed=1)
    fit.save(tmp_path / "run.fit")
    for record in fit.run.record, jagslite.load(tmp_path / "run.fit").run.record:
        assert (record.warmup, record.version) == (321, jagslite.__version__)


def test_version_and_seed_of_an_older_file_stay_unknown(tmp_path):
    jagslite.load(Path(__file__).with_name("version1.fit")).save(tmp_path / "copy.fit")
    record = jagslite.load(tmp_path / "copy.fit").run.record
    assert (record.seed, record.version) == (None, None)
