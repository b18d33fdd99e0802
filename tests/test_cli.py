import pandas as pd
import pytest

import jagslite
from jagslite import resources
from jagslite.cli import main

ROAD = [resources.folder("models") / "road" / name for name in ("model.bug", "data.R")]


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_main(*arguments):
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run_main


def test_run_prints_the_summary_and_writes_the_draws(run_command, tmp_path):
    (tmp_path / "m.bug").write_text("model { for (j in 1:2) { b[1, j] ~ dnorm(m, 1) }\n s <- m }")
    (tmp_path / "d.json").write_text('{"m": 5}')
    arguments = "run m.bug --data d.json --monitor b[1,2],s --seed 1 --draws 5e2 --output o.csv"
    status, out, _ = run_command(*arguments.split())
    assert status == 0 and "b[1,2]" in out and "r_hat" in out
    fit = jagslite.sample("m.bug", "d.json", "b", draws=500, seed=1)
    assert pd.read_csv("o.csv")["b[1,2]"].to_numpy() == pytest.approx(fit["b[1,2]"].ravel())


def test_example_is_saved_resumed_and_reported(run_command, tmp_path):
    assert "road" in run_command("example")[1]
    assert "y_new" in run_command("example", "road", "--save", "r.fit", "--report", "r.html")[1]
    assert "Posterior predictive check" in (tmp_path / "r.html").read_text()
    assert run_command("resume", "r.fit", "--draws", 50, "--save", "r.fit")[0] == 0
    assert jagslite.load("r.fit").draws == 1050


def test_check_shows_counts_and_the_plan(run_command):
    status, out, _ = run_command("check", ROAD[0], "--data", ROAD[1])
    assert status == 0 and "30 observed" in out and "forward" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", ROAD[0]], "line 3"),
        (["run", "absent.bug"], "no model file"),
        (["example", "raod"], "Did you mean `road`"),
        (["example", "road", "--monitor", "beta2"], "Did you mean"),
        (["example", "road", "--output", "no/where.csv"], "no directory"),
        (["example", "road", "--method", "variational", "--thin", "2"], "--thin does not go"),
        (["script", "absent.cmd"], "cannot read"),
        (["resume", ROAD[0]], "not a saved fit"),
    ],
)
def test_error_prints_a_message_and_exits_with_status_1(run_command, arguments, message):
    status, _, err = run_command(*arguments)
    assert status == 1 and "jagslite: error: " in err and message in err


def test_warning_is_printed_without_a_source_location(run_command):
    status, _, err = run_command("example", "road", "--draws", "5")
    assert status == 0 and "jagslite: warning: Too few draws" in err and ".py" not in err


def test_variational_method_prints_the_hyperparameters(run_command, tmp_path):
    directory = resources.folder("models") / "selection"
    text = (directory / "model.bug").read_text().replace("dbern(0.1)", "dbern(rarity)")
    (tmp_path / "m.bug").write_text(text.replace("model {", "model { rarity ~ dbeta(1, 9)"))
    status, out, _ = run_command(
        "run", "m.bug", "--data", directory / "data.R", "--method", "variational"
    )
    assert status == 0 and "included[8]" in out and "intercept" in out and "rarity" in out


def test_variational_method_prints_its_summary(run_command):
    status, out, _ = run_command("example", "selection", "--method", "variational")
    assert status == 0 and "pip" in out and "included[8]" in out
