import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy import inf, nan
from numpy.testing import assert_array_equal

from jagslite.data import load, write_dump
from jagslite.data.number_lists import parse_number_list
from jagslite.data.r_text import read_r_text
from jagslite.errors import DataError, DataWarning, LimitError

BY_COLUMN, BY_ROW = [[1, 3, 5], [2, 4, 6]], [[1, 2, 3], [4, 5, 6]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x <- 3", 3),
        ('"x" <-\n-1.0E-3;', -0.001),
        ("`x` = c(1e5)", 1e5),
        (
            "'x' <- c(1.5, NA, 2L, -Inf, NaN, NA_real_, TRUE, FALSE)",
            [1.5, nan, 2, -inf, nan, nan, 1, 0],
        ),
        ("x <- c(T, F, # note (1)\n -2)", [1, 0, -2]),
        ("x <- c(a = 1, `b c` = 2)", [1, 2]),
        ("x <- c(-1:1, 3:2, c(7))", [-1, 0, 1, 3, 2, 7]),
        ("x <- as.integer(c(1.9, -1.9))", [1, -1]),
        ("x <- numeric(0)", []),
        ("x <- structure(c(1, 2, 3, 4, 5, 6), .Dim = as.integer(c(2, 3)))", BY_COLUMN),
        ('x <- structure(1:6, dim = 2:3, dimnames = list(NULL, c("a", "b", "c")))', BY_COLUMN),
        ("x <- structure(1:8, dim = c(2L, 2L, 2L))", [[[1, 5], [3, 7]], [[2, 6], [4, 8]]]),
        ("x <- structure(5, dim = c(1L, 1L))", [[5]]),
        ("x <- matrix(1:6, 2)", BY_COLUMN),
        ("x <- matrix(1:6, ncol = 3, byrow = TRUE)", BY_ROW),
        ("x <- array(1:6, c(2, 3))", BY_COLUMN),
        ("list(x = structure(1:6, .Dim = c(2, 3)))", BY_COLUMN),
        ("list(x = structure(.Data = c(1, 2, 3, 4, 5, 6), .Dim = c(2, 3)))", BY_ROW),
        ('d <- structure(list(1:2, 3), .Names = c("x", "N"))', [1, 2]),
        ("d <- list(N = 2)\nd$x <- c(4, 5)", [4, 5]),
        ("d = data.frame(x = c(4, 5), y = 1:2, stringsAsFactors = FALSE)", [4, 5]),
        ("x[,1] x[,2] x[ ,3]\n1 2 3\n\n4\t5 6\nEND\n", BY_ROW),
        ("list(N = 2)\nx[,1] y[]\n1 0\n4 NA\nEND\nx[,3] x[,2]\n3 2\n6 5\nEND", BY_ROW),
        ("x[,1,2] x[,2,1]\n1 2", [[[nan, 1], [2, nan]]]),
    ],
)
def test_r_literal_is_parsed_to_expected_array(load_text, text, expected):
    values = load_text(text).values["x"]
    assert_array_equal(values, np.array(expected, float), strict=True)
    assert values.flags.c_contiguous


@pytest.mark.parametrize(
    ("text", "expected"), [("x <- {}", BY_COLUMN), ("data <- list(x = {})", BY_ROW)]
)
def test_winbugs_array_in_r_assignment_warns(load_text, text, expected):
    with pytest.warns(DataWarning, match="line 1.*filled by"):
        dataset = load_text(text.format("structure(.Data = 1:6, .Dim = 2:3)"))
    assert_array_equal(dataset.values["x"], expected)


def test_dput_data_frame_gives_columns(load_text):
    dataset = load_text(
        """structure(list(g = structure(c(2L, NA, 1L), levels = c("low", "high"), class = "factor"),
        s = c("b", NA, "a \\"x\\""), day = structure(c(1, 2, 3), class = "Date")),
        class = "data.frame", row.names = c(NA, -3L))"""
    )
    assert_array_equal([dataset.values["g"], dataset.values["s"]], [[2, nan, 1]] * 2)
    assert dataset.labels == {"g": ("low", "high"), "s": ('a "x"', "b")}
    assert "dates" in str(dataset.unreadable["day"])


def test_rng_settings_are_separate_from_values(load_text):
    dataset = load_text(
        '".RNG.name" <- "base::Super-Duper"\n.RNG.seed <- 7\n.RNG.state <- c(1L, -2L)'
    )
    assert not dataset.values
    assert list(dataset.settings.values()) == ["base::Super-Duper", 7, (1, -2)]


def test_repeated_name_overwrites_with_warning(load_text):
    with pytest.warns(DataWarning, match="line 2"):
        assert load_text("x <- 1\nx <- 2").values == {"x": 2}


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("list(y = 1, x = structure(1:5, .Dim = 2:3))", "5 values.*2 x 3"),
        ("y <- 1\nx <- list(1:2, 1:3)", "is a list"),
        ("list(y = 1, x = 1, x = 2)", "twice"),
        ("d <- list(y = 1, x = 2)\nd$x = length(d$y)\n", "line 2.*computes"),
    ],
)
def test_unreadable_entry_does_not_affect_others(load_text, text, pattern):
    dataset = load_text(text)
    assert dataset.values == {"y": 1}
    with pytest.raises(DataError, match=pattern):
        raise dataset.unreadable["x"]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("N <- 1\nx <- rep(1, 3)", "line 2.*computes with `rep"),
        ("x <- 1\n- 2", "line 2.*computes"),
        ("x <- c(1/2, 1)", "computes"),
        ("x <- 1:3\nx[2] <- NA", "line 2.*changes a part"),
        ("x <- 1\ny <- x", "computes a value from `x`"),
        ("x <- c(1, 2\ny <- 3", "line 1.*never closed"),
        ("x <- c(1, 2,", "never closed"),
        ("x <- c(1 2)", "comma is missing"),
        ("x <- c(1, , 2)", "value is missing"),
        ("x <- 1,5", "Decimals take a point"),
        ("x <- c($1, 2)", r"'\$'"),
        ("Road data\nx <- 1", "line 1[\\s\\S]*title"),
        ("x <- structure(1:4, Dim = c(2, 2))", "`.Dim`"),
        ("list(y = 1)\nlist(mu = 0)", "line 2.*follows other values"),
        ("data <- list(y = 1)\ninits <- list(mu = 0)", "more than one list"),
        ("list(list(a = 1), list(a = 2))", "no names"),
        (".RNG.seed <- 1.5", "one integer"),
        ("x[] y[]\n1 2\n3\nEND", "line 3.*2 columns"),
        ("x[] y[]\n1,5 2\nEND", "line 2.*not a number"),
        ("x[]\n1\nEND\n2", "line 4.*outside the table"),
        ("x[,1]\n1\nEND\nx[,2]\n1\n2\nEND", "differ in length"),
        ("\n", "empty"),
    ],
)
def test_invalid_file_error_names_cause(load_text, text, pattern):
    with pytest.raises(DataError, match=pattern):
        load_text(text)


@pytest.mark.parametrize(
    "text", ["x <- 1:1e12", "x <- " + "c(" * 1000 + "1" + ")" * 1000, "x[,99999,99999]\n1\n"]
)
def test_oversized_input_raises_limit_error(load_text, text):
    with pytest.raises(LimitError):
        load_text(text)


def test_vector_longer_than_chunk_is_parsed(load_text):
    expected = np.arange(150_000) / 4
    tokens = list(map(repr, expected.tolist()))
    tokens[100_000] += " # a note, in the middle\n"
    assert_array_equal(load_text(f"x <- c({', '.join(tokens)})").values["x"], expected)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.text("0123456789.- ", max_size=18) | st.text("1.- _", max_size=4), st.integers(0, 200))
def test_number_list_parser_matches_float(token, index):
    tokens = ["-12.5", "3"] * 100
    tokens.insert(index, token)
    numbers = parse_number_list(",".join(tokens))
    try:
        expected = [float(each.replace("_", "?")) for each in tokens]
    except ValueError:
        expected = None
    assert (numbers if numbers is None else numbers.tolist()) == expected


@settings(derandomize=True, max_examples=60, deadline=None)
@given(arrays(float, array_shapes(min_dims=0, max_dims=4, min_side=2, max_side=4)))
def test_dump_round_trips_exactly(tmp_path_factory, array):
    path = tmp_path_factory.getbasetemp() / "dump.R"
    write_dump({"a.b": array, ".RNG.name": "base::Super-Duper", ".RNG.seed": 3}, path)
    dataset = load(path)
    assert_array_equal(dataset.values["a.b"], array, strict=True)
    assert dataset.settings == {".RNG.name": "base::Super-Duper", ".RNG.seed": 3}


def test_dump_uses_jags_compatible_syntax(tmp_path):
    write_dump({"N": 2, "M": [[1e20, None], [0.5, 4]]}, tmp_path / "dump.R")
    assert (tmp_path / "dump.R").read_text() == (
        '"N" <- 2\n"M" <- structure(c(1e+20, 0.5, NA, 4), .Dim = c(2, 2))\n'
    )


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=5))
def test_hexadecimal_numbers_are_exact(numbers):
    text = f"x <- c({', '.join(map(float.hex, numbers))}, 0x1FL)"
    assert read_r_text(text, "data.R").values["x"].tolist() == [*numbers, 31]


@pytest.mark.parametrize(
    "attribute",
    [
        'call = quote(f(formula = ~a, data = d[d$b > 1, c("a", ")")]))',
        "formula = distance ~ age | subject, outer = ~sex",
        "FUN = function (x) \nmax(x, na.rm = TRUE)",
        ".internal.selfref = <pointer: 0x55d0c8>",
        ".Environment = <environment>",
    ],
)
def test_attribute_that_is_not_data_is_skipped(load_text, attribute):
    assert_array_equal(
        load_text(f"x <- structure(1:6, {attribute}, dim = 2:3)").values["x"], BY_COLUMN
    )


@pytest.mark.parametrize(
    "value",
    [
        "function (a, b = 2) \n{\n    a[1] +\n b\n}",
        "function (a) \na +\n 1",
        "quote(g(1))",
        "a ~ b +\n c",
        "<environment>",
        "c(1+2i, NA_complex_)",
    ],
)
def test_object_that_is_not_data_is_unreadable(load_text, value):
    dataset = load_text(f"f <-\n{value}\ny <-\n1\n", "data.R")
    assert dataset.values == {"y": 1}
    assert "not a vector" in str(dataset.unreadable["f"])


def test_matrix_keeps_column_names(load_text):
    dataset = load_text('x <- structure(1:4, dim = c(2L, 2L), dimnames = list(NULL, c("b", "a")))')
    assert dataset.column_names == {"x": ("b", "a")}


def test_logical_vector_is_marked_boolean(load_text):
    assert load_text("x <- c(NA, TRUE, FALSE)\ny <- c(TRUE, 0)").boolean_names == {"x"}


def test_factor_code_without_level_is_unreadable(load_text):
    assert "no level" in str(load_text('x <- structure(1:3, levels = c("a", "b"))').unreadable["x"])


def test_dump_writes_boolean_text_as_zero_and_one(tmp_path):
    write_dump({"smoker": ["yes", "no"], "site": ["b", "a"]}, tmp_path / "dump.R")
    assert (tmp_path / "dump.R").read_text() == '"smoker" <- c(1, 0)\n"site" <- c(2, 1)\n'


def test_dump_reports_label_with_two_codes(tmp_path):
    with pytest.warns(DataWarning, match="'b' has different codes in `home` and `away`"):
        write_dump({"home": ["a", "b"], "away": ["b", "c"]}, tmp_path / "dump.R")
