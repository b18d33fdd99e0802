import contextlib
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jagslite
from jagslite import data
from jagslite.script.parser import ScriptError, parse_script
from jagslite.script.session import Session

MODEL = """model {
  for (i in 1:3) { y[i] ~ dnorm(m, 1) }
  m ~ dnorm(0, 1)
  B[1, 1] <- m; B[2, 1] <- 2 * m; B[1, 2] <- exp(1000 + m)
}"""
PREAMBLE = """/* A comment
   over two lines */
load glm
set seed 3
model in "model.bug"  # and one after a command
data in data.R
compile, nchains(2)
initialize
update 1000
"""
WORDS = [*PREAMBLE.split(), "\n", "\n", "\n", "monitor", "coda", "*", "thin(2)", "type(mean)", "m"]
WORDS += ["B[1:2,1]", "to", "clear", "parameters", "chain(9)", "(", ")", ",", '"', "run", "\0", "²"]
LINES = ["model in model.bug", "model clear", "data in data.R", "data clear", "data to out.R"]
LINES += ["compile", "compile, nchains(2)", "initialize", "update 3", "update 0", "adapt 2"]
LINES += ["monitor m, thin(2)", "monitor B, type(variance)", "monitor pD", "monitor y[9]"]
LINES += ["monitor deviance, type(mean)", "monitor clear m", "coda *", "coda m, stem(no/where)"]
LINES += ["parameters to out.R, chain(2)", "inits in out.R", "monitors to out.R", "samplers to s"]
fuzz_settings = settings(
    derandomize=True,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "model.bug").write_text(MODEL)
    (tmp_path / "data.R").write_text("y <- c(1, 2, 3)")
    return tmp_path


def read_coda(directory, stem="CODA", chain=1):
    rows = np.loadtxt(directory / f"{stem}chain{chain}.txt")
    index = (directory / f"{stem}index{'' if chain else 0}.txt").read_text().splitlines()
    return {name: rows[int(a) - 1 : int(b)] for name, a, b in map(str.split, index)}


def test_monitors_record_their_own_iterations(directory):
    script = "monitor m, thin(4)\nupdate 5\nmonitor set B, thin(6)\nupdate 7\nupdate 9\ncoda *"
    Session(directory).run_text(PREAMBLE + script)
    m = jagslite.sample(MODEL, {"y": [1, 2, 3]}, chains=2, seed=3)["m"][1]
    coda = read_coda(directory, chain=2)
    assert list(coda) == ["m", "B[1,1]", "B[2,1]", "B[1,2]"]
    assert coda["m"][:, 0].tolist() == list(range(1001, 1022, 4))
    assert coda["B[2,1]"][:, 0].tolist() == [1006, 1012, 1018]
    np.testing.assert_allclose(coda["m"][:, 1], m[0:21:4], rtol=1e-5)
    np.testing.assert_allclose(coda["B[2,1]"][:, 1], 2 * m[5:21:6], rtol=1e-5)
    assert (directory / "CODAchain1.txt").read_text().endswith("1018  Inf\n")


def test_means_variances_and_dic_are_written_to_separate_files(directory):
    monitors = ["m", "m, type(variance)", "deviance, type(mean)", "pD"]
    script = "".join(f"monitor {each}\n" for each in monitors) + "update 900\nupdate 3100\n"
    Session(directory).run_text(PREAMBLE + script + 'coda *, stem("out")')
    name, variance = (directory / "outtable1.txt").read_text().split()
    assert name == "m"
    assert float(variance) == pytest.approx(
        read_coda(directory, "out")["m"][:, 1].var(ddof=1), 1e-4
    )
    assert (directory / "outtable0.txt").read_text().split()[::2] == ["y[1]", "y[2]", "y[3]"]
    penalty = read_coda(directory, "out", 0)["pD"][:, 1]
    assert abs(penalty.mean() - 0.75) < 5 * penalty.std() / np.sqrt(len(penalty))


def test_written_parameters_and_data_round_trip(directory):
    Session(directory).run_text(
        PREAMBLE + "parameters to p.R, chain(2)\ndata to d.R\nexit\ncd nowhere"
    )
    model = jagslite.Model(MODEL, directory / "d.R", chains=2, seed=3)
    model.update(1000)
    assert data.load(directory / "p.R").values["m"] == model.values()["m"][1]


def test_parser_ignores_crlf_and_byte_order_mark():
    def parse_commands(text):
        return [command[:3] for command in parse_script(text)]

    assert parse_commands("\ufeff" + PREAMBLE.replace("\n", "\r\n")) == parse_commands(PREAMBLE)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("pwd\nsystem touch made", "line 2: `system` is not supported"),
        ("updat 10", "line 1"),
        ("update ten", "expected an integer"),
        ("compile, chains(2)", "no option `chains`"),
        ("monitor m, thin(0)", "at least 1"),
        ("/* open\nupdate 1", "never closed"),
        ("\nupdate 10", "line 2: the model is not compiled"),
        ("load unknown", "no module"),
        ("model in absent.bug", "no model file"),
        ("run loop.cmd", "20 deep"),
    ],
)
def test_script_error_reports_its_line(directory, script, message):
    (directory / "loop.cmd").write_text("run loop.cmd")
    with pytest.raises(ScriptError, match=message):
        Session(directory).run_text(script)


@fuzz_settings
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=12))
def test_arbitrary_text_parses_or_raises_script_error(words):
    try:
        assert all(hasattr(Session, f"_execute_{c.name}") for c in parse_script(" ".join(words)))
    except ScriptError as error:
        assert "line" in str(error)


@pytest.mark.filterwarnings("ignore::jagslite.JagsliteWarning")
@fuzz_settings
@given(st.lists(st.sampled_from(LINES), max_size=12))
def test_arbitrary_command_order_raises_only_jagslite_errors(directory, lines):
    session = Session(directory)
    session.run_text("model in model.bug\ndata in data.R\ncompile, nchains(2)")
    for line in lines:
        with contextlib.suppress(jagslite.Error):
            session.run_text(line)
    assert (directory / "model.bug").read_text() == MODEL


def test_text_data_are_coded_by_their_use(directory):
    model = "model { for (i in 1:3) { y[i] ~ dbern(p[g[i]]) }; p[1] ~ dunif(0, 1); p[2] <- 0.5 }"
    (directory / "text.bug").write_text(model)
    (directory / "y.csv").write_text("y\nyes\nno\nyes\n")
    (directory / "g.csv").write_text("g\nTRUE\nFALSE\nFALSE\n")
    script = "model in text.bug\ndata in y.csv\ndata in g.csv\ncompile\nupdate 1\ndata to d.R"
    Session(directory).run_text(script)
    values = data.load(directory / "d.R").values
    assert (values["y"].tolist(), values["g"].tolist()) == ([1, 0, 1], [2, 1, 1])


def test_interrupted_coda_keeps_the_previous_files(directory, monkeypatch):
    session = Session(directory)
    session.run_text(PREAMBLE + "monitor m\nupdate 5\ncoda *\nupdate 5")
    expected = {path.name: path.read_bytes() for path in directory.iterdir()}

    def interrupt(numbers):
        raise KeyboardInterrupt

    monkeypatch.setattr("jagslite.script.coda._format_nonfinite", interrupt)
    with pytest.raises(KeyboardInterrupt):
        session.run_text("coda *")
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == expected
