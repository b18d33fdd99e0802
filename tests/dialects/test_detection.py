"""The choice of a dialect, and its use by everything that builds a model."""

import json
import pickle
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jagslite
from jagslite import cli
from jagslite.dialects import detection
from jagslite.graph import long_tables

# JAGS sums w[2:3], and OpenBUGS w[2:2].
AMBIGUOUS = "model {{ s <- sum(w[r + 1 : n])\n m ~ dnorm(s, 1)\n y ~ dnorm(m, 1) {} }}"
DATA = {"w": [1, 10, 100], "r": 1, "n": 2, "y": 3}
SUMS = {"jags": 110, "openbugs": 10}


def read_dialect(text, data=None, inits=None, **options):
    """Return the plan's dialect, after checking that `s` has that dialect's value."""
    with warnings.catch_warnings(action="error"):
        model = jagslite.Model(text, data, inits, chains=1, seed=1, **options)
    assert model.values("s")["s"][0] == SUMS[model.plan.dialect.name]
    assert f"Dialect: {model.plan.dialect.name}, as {model.plan.dialect.reason}" in str(model.plan)
    return model.plan.dialect


@pytest.mark.parametrize(
    ("addition", "expected_name", "phrase"),
    [
        ("z ~ dnorm(0, 1) C(0,)", "openbugs", "`C(,)` on line 3"),
        ("z ~ dnorm(m, 1) I(0,)", "openbugs", "`I(,)`"),
        ("z <- ranked(w[], 1)", "openbugs", "`ranked` on line 3"),
        ("z <- rank(w[], 1)", "openbugs", "`rank` on line 3"),
        ("z ~ df(3, 4, 0, 1)", "openbugs", "`df` on line 3"),
        ("z < - 1", "openbugs", "`< -`"),
        ("z <- 0; z ~ dnorm(m, 1)", "openbugs", "an observation"),
        ("z <- ifelse(m, 1, 2)", "jags", "`ifelse` on line 3"),
    ],
)
def test_model_text_shows_the_dialect(addition, expected_name, phrase):
    dialect = read_dialect(AMBIGUOUS.format(addition), DATA)
    assert dialect.name == expected_name and phrase in dialect.reason


@pytest.mark.parametrize(
    "text",
    [
        "list(w = c(1, 10, 100), r = 1, n = 2, y = 3)",
        "r <- 1; n <- 2; y <- 3\nw[]\n1\n10\n100\nEND",
    ],
)
def test_winbugs_data_file_shows_the_dialect(tmp_path, text):
    (tmp_path / "data.txt").write_text(text)
    assert read_dialect(AMBIGUOUS.format(""), [tmp_path / "data.txt", {}]).name == "openbugs"
    assert read_dialect(AMBIGUOUS.format("z <- m > 0"), tmp_path / "data.txt").name == "jags"


def test_winbugs_initial_values_show_the_dialect(tmp_path):
    (tmp_path / "inits.txt").write_text("list(m = 0)")
    dialect = read_dialect(AMBIGUOUS.format(""), DATA, tmp_path / "inits.txt")
    assert dialect.name == "openbugs" and "initial values" in dialect.reason


@pytest.mark.parametrize("addition", ["", "z ~ dnorm(0, 1) I(0,)", "z <- rank(w)"])
@pytest.mark.parametrize("text", ["w <- c(1, 10, 100)", "list(w = c(1L, 10L, 100L))"])
def test_model_that_jags_runs_keeps_its_meaning_with_a_warning(tmp_path, addition, text):
    (tmp_path / "data.R").write_text(text)
    with pytest.warns(jagslite.ModelWarning) as caught:
        model = jagslite.Model(AMBIGUOUS.format(addition), [tmp_path / "data.R", DATA], chains=1)
    assert model.values("s")["s"][0] == SUMS["jags"]
    assert "`r + (1:n)`" in str(caught[0].message) and "`(r + 1):n`" in str(caught[0].message)


def test_only_reading_that_builds_is_taken():
    data = {"w": [1, 10, 100], "n": 3}
    assert read_dialect("model { s <- sum(w[1:n-1]) - 1 }", data).name == "openbugs"
    assert read_dialect("model { s <- inprod(w[n:4-1], c(1, 1)) }", data).name == "jags"


def test_jags_reading_replaces_one_that_the_data_file_suggests_and_fails(tmp_path):
    (tmp_path / "data.txt").write_text("list(w = c(1, 10, 100))")
    with pytest.warns(jagslite.ModelWarning, match="read as JAGS although the data are"):
        model = jagslite.Model("model { s <- inprod(w[3:4-1], c(1, 1)) }", tmp_path / "data.txt")
    assert model.plan.dialect.name == "jags"


def test_error_shows_both_readings_if_neither_builds():
    with pytest.raises(jagslite.Error, match=r"(?s)\(1:n\) - 1.*As OpenBUGS.*`typo`"):
        jagslite.Model("model { s <- sum(w[1:n-1]) + typo }", {"w": [1, 2], "n": 2})


def test_requested_dialect_overrides_the_evidence():
    assert read_dialect(AMBIGUOUS.format(""), DATA, dialect="openbugs").name == "openbugs"
    text = AMBIGUOUS.format("z ~ dnorm(m, 1) C(0,)")
    assert read_dialect(text, DATA, dialect="jags") == ("jags", "it was requested")
    with pytest.raises(jagslite.Error, match=r"`i` is 0, but(?s:.*)`\(1:n\) - 1`"):
        jagslite.Model("model { for (i in 1:2-1) { a[i] <- 1 } }", dialect="jags")
    with pytest.raises(jagslite.UsageError, match="`dialect` is"):
        jagslite.Model(text, DATA, dialect="stan")


@pytest.mark.parametrize(
    "body", ["s <- sum(w[(1:2) + 1])", "s <- w[1:2] + 1; z ~ dnorm(m, 1) I(0,); m ~ dexp(1)"]
)
def test_graph_is_built_once_if_the_readings_agree(monkeypatch, body):
    calls, build_graph = [], long_tables.build_graph
    monkeypatch.setattr(
        long_tables, "build_graph", lambda *x, **k: calls.append(x) or build_graph(*x, **k)
    )
    with warnings.catch_warnings(action="error"):
        jagslite.Model(f"model {{ {body} }}", {"w": [1, 2, 3]}, chains=1)
    assert len(calls) == 1


def test_jags_model_loads_no_translator(monkeypatch):
    monkeypatch.setattr(detection, "iterate_translators", None)
    model = jagslite.Model("model { for (i in 1:2) { a[i] ~ dnorm(0, exp(i)) T(0,) } }", chains=1)
    assert model.plan.dialect.name == "jags"


@pytest.mark.filterwarnings("ignore::jagslite.ConvergenceWarning")
def test_dialect_survives_saving_pickling_prediction_and_remote_execution(tmp_path):
    text = AMBIGUOUS.format("")
    options = {"monitor": ["s", "m"], "chains": 2, "warmup": 10, "draws": 10, "seed": 1}
    fit = jagslite.sample(text, DATA, dialect="openbugs", **options)
    fit.save(tmp_path / "run.fit")
    with ThreadPoolExecutor(1) as executor:
        fits = [
            jagslite.sample(text, DATA, dialect="openbugs", executor=executor, **options),
            *jagslite.sample_each(text, [DATA], dialect="openbugs", executor=executor, **options),
        ]
    fits += [
        jagslite.resume(tmp_path / "run.fit", 5),
        jagslite.resume(pickle.loads(pickle.dumps(fit)), 5),
        jagslite.load(tmp_path / "run.fit").predict({"w": [1, 10, 0]}, "s"),
        jagslite.sample_prior(text, DATA, "s", draws=2, dialect="openbugs"),
    ]
    assert all(np.all(each["s"] == SUMS["openbugs"]) for each in fits)

    # A file from before dialects has no such field, and was read as JAGS.
    with zipfile.ZipFile(tmp_path / "run.fit") as source:
        members = {name: source.read(name) for name in source.namelist()}
    manifest = json.loads(members["fit.json"])
    assert manifest["version"] == 2
    del manifest["dialect"], manifest["dialect_reason"]
    with zipfile.ZipFile(tmp_path / "old.fit", "w") as target:
        for name, content in (
            members | {"fit.json": json.dumps(manifest | {"version": 1})}
        ).items():
            target.writestr(name, content)
    assert np.all(jagslite.load(tmp_path / "old.fit").predict(monitor="s")["s"] == SUMS["jags"])


def test_command_line_takes_a_dialect(tmp_path, capsys):
    (tmp_path / "model.bug").write_text("model { s <- sum(2 * 1:3) }")
    assert cli.main(["check", str(tmp_path / "model.bug"), "--dialect", "openbugs"]) == 0
    assert "Dialect: openbugs, as it was requested." in capsys.readouterr().out


def test_command_script_reads_the_dialect_of_its_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.bug").write_text("model { s ~ dnorm(rank(w[1:n-1], 2), 1.0E12) }")
    (tmp_path / "data.txt").write_text("list(w = c(1, 10, 5), n = 3)")
    commands = ["model in model.bug", "data in data.txt", "compile", "initialize", "update 1"]
    (tmp_path / "run.cmd").write_text("\n".join([*commands, "monitor s", "update 1", "coda *"]))
    assert cli.main(["script", "run.cmd"]) == 0
    assert np.loadtxt("CODAchain1.txt")[1] == pytest.approx(2, abs=1e-4)
