import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jagslite.errors import UsageError
from jagslite.output_files import write_atomically
from jagslite.results.fit import Fit
from jagslite.results.trace import Trace

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file semantics")


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize("name", ["draws.csv", "draws", "x" * 250 + ".png"])
def test_destination_keeps_the_suffix_and_replaces_on_success(tmp_path, name):
    path = tmp_path / name
    path.write_text("old")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        assert temporary_path.suffix == path.suffix and path.read_text() == "old"
    assert path.read_text() == "new" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
@pytest.mark.parametrize("method", ["to_csv", "report", "plot"])
def test_failed_export_keeps_the_previous_file(tmp_path, monkeypatch, method, error):
    def fail_to_sync(descriptor):
        raise error

    fit = Fit({"x": Trace(np.random.default_rng(1).normal(size=(2, 20)), "x")})
    path = tmp_path / "output.png"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail_to_sync)
    with pytest.raises(UsageError if isinstance(error, OSError) else KeyboardInterrupt):
        getattr(fit, method)(path=path)
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_failed_write_creates_no_file(tmp_path):
    with pytest.raises(ZeroDivisionError), write_atomically(tmp_path / "new") as temporary_path:
        temporary_path.write_text("partial")
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [".", "absent/file", "null\0byte"])
def test_invalid_path_raises_usage_error(tmp_path, name):
    with pytest.raises(UsageError, match="cannot write"):
        write_text(tmp_path / name, "text")


@posix_only
def test_symbolic_link_and_permissions_are_preserved(tmp_path):
    target, link, reference = tmp_path / "target", tmp_path / "link.csv", tmp_path / "reference"
    link.symlink_to(target)
    reference.touch()
    write_text(link, "first")
    assert target.stat().st_mode == reference.stat().st_mode
    target.chmod(0o640)
    write_text(link, "second")
    assert link.is_symlink() and target.read_text() == "second"
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


@posix_only
def test_named_pipe_is_written_directly(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as pool:
        content = pool.submit(path.read_text)
        write_text(path, "text")
    assert content.result() == "text" and path.is_fifo()


@posix_only
def test_redirected_standard_output_is_not_replaced(tmp_path):
    program = """from jagslite.output_files import write_atomically
with write_atomically("/dev/stdout") as path:
    path.write_text("draws ")
print("summary")"""
    with (tmp_path / "log").open("a") as log:
        subprocess.run([sys.executable, "-c", program], stdout=log, check=True)
    assert (tmp_path / "log").read_text() == "draws summary\n"
