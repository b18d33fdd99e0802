"""`jagslite` as the JAGS executable of runjags and matjags."""

import io
import sys
from pathlib import Path

import pytest

from jagslite.cli import main

SCRIPT = """load dic
load runjags
model in <"model.txt">
data in 'the data.R'
compile, nchains(2)
initialize
adapt 10
monitor set m, thin(1)
monitor pD, type(mean) thin(1)
monitor popt, type(mean) thin(1)
update 20
coda *, stem('CODA1')
update 0
model clear
exit
"""


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.txt").write_text("model { m ~ dnorm(0, 1)  y ~ dnorm(m, 1) }")
    Path("the data.R").write_text("y <- 1")
    Path("script.cmd").write_text(SCRIPT)


@pytest.mark.parametrize("arguments", [["script.cmd"], []], ids=["file", "standard input"])
def test_output_has_lines_that_runjags_reads(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jagslite", *arguments])
    monkeypatch.setattr(sys, "stdin", io.StringIO(SCRIPT))
    assert main() == 0
    banner, *lines = capsys.readouterr().out.splitlines()
    assert banner.startswith("Welcome") and banner.split()[3] == "4.3.2"
    assert lines == ["Adapting 10", "Updating 20", "Updating 0", "Deleting model"]
    assert Path("CODA1index.txt").read_text() == "m 1 20\n"


def test_failed_run_deletes_model_without_final_update(capsys):
    Path("the data.R").write_text("y <- c(1, 2)")
    assert main(["script.cmd"]) == 1
    output = capsys.readouterr()
    assert output.out.splitlines()[1:] == ["Deleting model"] and "error" in output.err


def test_command_name_takes_precedence_over_file(capsys):
    Path("example").write_text(SCRIPT)
    assert main(["example"]) == 0
    assert "Welcome" not in capsys.readouterr().out
