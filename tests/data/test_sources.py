import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy import nan
from numpy.testing import assert_equal

from jagslite.data import Dataset, load
from jagslite.data.sources import read_text
from jagslite.errors import DataError, Error, UsageError

R_FILE_DIRECTORY = Path(__file__).parent / "files"
FRAME = {"y": [1.5, nan], "g": [1, 2], "s": [1, nan], "ok": [1, nan], "i": [1, 2]}
MATRIX = [[1, 3, 5], [2, 4, nan]]


def test_sources_are_merged(tmp_path):
    (tmp_path / "n.R").write_text("N <- 2\ny <- c(1, NA)")
    first = load({"N": [2], "day": [[1], [2, 3]]})
    dataset = load([first, str(tmp_path / "n.R"), None, pd.DataFrame({"y": [1, None]}), {"day": 4}])
    assert_equal(dataset.values, {"N": 2, "y": [1, nan], "day": 4})
    assert not dataset.unreadable
    assert list(first.values) == ["N"]
    assert load(None) == Dataset()


@pytest.mark.parametrize(
    "sources",
    [
        [{"x": 1}, {"x": 2}],
        [{"x": [1, 1]}, {"x": 1}],
        [{"x": ["a", "b"]}, {"x": ["a", "c"]}],
        [{".RNG.seed": 1}, {".RNG.seed": 2}],
    ],
)
def test_conflicting_sources_raise(sources):
    with pytest.raises(DataError, match="given twice"):
        load(sources)


def test_invalid_source_raises(tmp_path, load_text):
    with pytest.raises(UsageError, match="ndarray"):
        load(np.ones(2))
    with pytest.raises(DataError, match="Save it as CSV"):
        load_text("", "book.ods")
    load_text("x <- 1", "road.R")
    with pytest.raises(DataError, match=r"no data file[\s\S]*Did you mean `road.R`"):
        load(tmp_path / "roads.R")
    with pytest.raises(DataError, match="cannot read"):
        load(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"x": [1, 2], "y": [0.5, null]}',
        '{"x": [1, 2], "y": [0.5, "NA"]}',
        '[{"x": 1, "y": 0.5}, {"x": 2}]',
        '{"x": {"0": 1, "1": 2}, "y": {"0": 0.5, "1": NaN}}',
    ],
)
def test_json_layouts_give_same_data(load_text, text):
    assert_equal(load_text(text).values, {"x": [1, 2], "y": [0.5, nan]})


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ('{"x": 1,\n "y": }', "line 2.*not valid JSON"),
        ('{"x": 1, "x": 2}', "twice"),
        ("[1, 2]", "no names"),
        ("[" * 100_000, "too deeply"),
    ],
    ids=["syntax", "repeat", "no names", "deep"],
)
def test_invalid_json_raises(load_text, text, pattern):
    with pytest.raises(Error, match=pattern):
        load_text(text, "data.json")


def test_npz_is_read_without_unpickling(tmp_path):
    np.savez(tmp_path / "a.npz", M=np.asfortranarray(MATRIX), N=2, things=np.array([{}, 1]))
    dataset = load(tmp_path / "a.npz")
    assert_equal(dataset.values, {"M": MATRIX, "N": 2})
    assert list(dataset.unreadable) == ["things"]


@pytest.mark.parametrize(
    ("name", "values", "unreadable"),
    [
        ("workspace.RData", FRAME | {"N": 2, "M": MATRIX}, ["day", "f"]),
        ("frame.rds", FRAME, ["day"]),
        ("M.rds", {"M": MATRIX}, []),
    ],
)
@pytest.mark.filterwarnings("error")
def test_binary_r_file_is_read(name, values, unreadable):
    dataset = load(R_FILE_DIRECTORY / name)
    assert_equal(dataset.values, values)
    assert list(dataset.unreadable) == unreadable
    assert dataset.labels == ({"g": ("low", "high"), "s": ("b",)} if "g" in values else {})


def test_missing_rdata_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rdata", None)
    with pytest.raises(UsageError, match=re.escape("pip install 'jagslite[rdata]'")):
        load(R_FILE_DIRECTORY / "M.rds")


@pytest.mark.parametrize("name", ["cut.rds", "cut.npz"])
def test_truncated_binary_file_raises(load_text, name):
    with pytest.raises(DataError, match="damaged"):
        load_text((R_FILE_DIRECTORY / "frame.rds").read_bytes()[:60], name)


def test_reading_files_does_not_import_pandas(tmp_path):
    (tmp_path / "a.R").write_text("x <- c(1, 2)")
    (tmp_path / "b.csv").write_text("y,g\n1,a\n")
    program = (
        "import sys; from jagslite.data import load; "
        "print(*load(['a.R', 'b.csv', {'z': [None]}]).values, 'pandas' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert run.stdout.split() == b"x y g z False".split()


@pytest.mark.filterwarnings("ignore::jagslite.errors.DataWarning")
@pytest.mark.parametrize(
    "text",
    [
        'M <- structure(c(1, NA, -2.5, 4L), .Dim = as.integer(c(2, 2))) # a\n".RNG.seed" <- 1:1\n',
        'd = list(g = structure(1:2, levels = c("a", "b")), M = matrix(1:4, 2))\nd$N = length(g)\n',
        "list(Y = structure(.Data = c(1, 2), .Dim = c(1, 2)), e = numeric(0))\nx[]\n1\nEND\n",
        'data.frame(a = array(c(T, F), 2), b = as.numeric(c("1", NA)))',
        "x[] Y[,1] Y[,2]\n1 2.5 NA\n4 5 6\nEND\n",
        'Title\n\n"g",x,y\na,1,"2,5"\nb,NA,3\n,,\n',
        "# note\nx;y\n1,5;2\n3;1.234\n",
        "x y\n1 0.5 a\n2 7 b\n",
        '{"N": 2, "y": [[1, null], [2.5, "NA"]], "g": {"0": "a"}, ".RNG.state": [1, 2]}',
    ],
    ids=range(9),
)
def test_mutated_file_loads_or_raises_jagslite_error(text, mutation_count=500):
    tokens = re.findall(r"[\w.]+|<-|\s+|.", text)
    insertions = [
        *tokens,
        *"\t\n;,|\"'`#-:$\\{[(\ufffd²",
        "NULL",
        "Inf",
        "0",
        "1e999",
        "list()",
        "c()",
    ]
    rng, outcomes = random.Random(1), set()
    for _ in range(mutation_count):
        mutant = list(tokens)
        for _ in range(rng.randint(1, 4)):
            start = rng.randint(0, len(mutant))
            end = start + rng.choice([0, 0, 1, 1, 1, 2, 5, 100])
            mutant[start:end] = rng.choices(insertions, k=rng.randint(0, 2))
        try:
            dataset = read_text("".join(mutant), "data.txt", ".txt")
        except Error as error:
            outcomes.add("error" if "data.txt" in str(error) or "`" in error.cause else str(error))
        else:
            outcomes.add("read")
            assert all(a.dtype == float and a.flags.c_contiguous for a in dataset.values.values())
            assert all(str(error) for error in dataset.unreadable.values())
    assert outcomes == {"read", "error"}
