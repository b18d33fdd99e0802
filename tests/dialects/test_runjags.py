import numpy as np
import pytest

import jagslite
from jagslite import cli
from jagslite.dialects.runjags import load_model_file, select_monitors
from jagslite.errors import DataError, ModelSyntaxError, ModelWarning

MODEL = """model {
  for (i in 1:N) { y[i] ~ dnorm(mu, 1) }  #data# y, N
  mu ~ dnorm(0, 1); other ~ dnorm(0, 1)
  twice <- 2 * mu  #monitor# twice, dic
}
"""
BLOCKS = """data {
  "N" <- 4,
  y <- c(1, 2,
    NA, -1)  # }
}
inits { mu <- 3 } inits { list(mu = -3, .RNG.name = "base::Super-Duper") }
monitor { mu
  y[3] }
"""


def test_blocks_supply_data_initial_values_and_monitors(tmp_path):
    model = jagslite.Model(MODEL + BLOCKS, chains=3, seed=1, cores=1, samplers="gibbs")
    assert model.values("mu")["mu"].ravel().tolist() == [3, -3, 3]
    assert model.plan.dialect.name == "jags"
    fit = model.sample(10, check=False)
    assert list(fit.summary().index) == ["twice", "mu", "y[3]"]
    fit.save(tmp_path / "fit.npz")
    continued = jagslite.Model.from_fit(jagslite.load(tmp_path / "fit.npz")).sample(10, check=False)
    assert list(continued.summary().index) == ["twice", "mu", "y[3]"]


def test_command_line_runs_file(tmp_path, capsys):
    (tmp_path / "model.txt").write_text(MODEL + BLOCKS)
    assert cli.main(["run", str(tmp_path / "model.txt"), "--seed", "1", "--cores", "1"]) == 0
    assert "twice" in capsys.readouterr().out


def test_comment_without_blocks_adds_to_default_monitors():
    text = "#monitor# b[1, 2], a[1]; c\n #monitors# deviance #inits# d"
    assert select_monitors(text, ["a"], "abcd") == ["a", "b[1, 2]", "c", "deviance"]
    with pytest.warns(ModelWarning, match="`absent`"):
        assert select_monitors("#monitor# absent", ["a"], "a") == ["a"]


def test_arguments_add_to_data_and_replace_initial_values():
    model_file = load_model_file(MODEL + BLOCKS, {"x": 1})
    assert model_file.data.values.keys() == {"N", "y", "x"}
    assert model_file.select_inits({"mu": 0}, 2) == {"mu": 0}
    with pytest.raises(DataError, match="`N` is given twice"):
        load_model_file(MODEL + BLOCKS, {"N": 5})


@pytest.mark.parametrize(
    ("body", "expected_row"),
    [
        ("A <- structure(c(1, 2, 3, 4), .Dim = c(2, 2))", [1, 3]),
        ("#BUGSdata#\nA <- structure(c(1, 2, 3, 4), .Dim = c(2, 2))", [1, 2]),
        ("list(A = structure(.Data = c(1, 2, 3, 4), .Dim = c(2, 2)))", [1, 2]),
        ("#Rdata#\nlist(A = structure(.Data = c(1, 2, 3, 4), .Dim = c(2, 2)))", [1, 3]),
    ],
)
def test_arrays_are_filled_in_runjags_order(body, expected_row):
    dataset = load_model_file(f"{MODEL}data {{ {body} }}").data
    np.testing.assert_array_equal(dataset.values["A"][0], expected_row)
    assert not dataset.winbugs_formats


@pytest.mark.parametrize(
    "text",
    [
        "data { N <- 4 }\n" + MODEL,
        MODEL + "data { N <- length(y) }",
        MODEL + "data { N <- 2 * 2 }",
        MODEL + "data { for (i in 1:2) { y[i] ~ dnorm(0, 1) } }",
        MODEL + "data { #modeldata#\n N <- 4 }",
    ],
)
def test_data_block_of_relations_stays_in_model(text):
    model_file = load_model_file(text)
    assert (len(model_file.tree.data), model_file.data.values) == (1, {})


def test_errors_keep_their_line_numbers():
    with pytest.raises(DataError, match="line 8"):
        load_model_file(MODEL + "inits {\n mu <- 1\n other <- c(1 2)\n}")
    with pytest.raises(ModelSyntaxError, match="line 9"):
        load_model_file(MODEL + "inits {\n mu <- 1\n}\nstray")
