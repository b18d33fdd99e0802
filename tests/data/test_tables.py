import pytest
from numpy import nan
from numpy.testing import assert_array_equal, assert_equal

from jagslite.errors import DataError, DataWarning

CLEAN = "site,age,y\nsouth,18,1250.5\nnorth,20,NA\nsouth,22,-0.125\n"
SEMICOLONS = CLEAN.replace(",", ";")
TABLE_VARIANTS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r").strip(),
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": SEMICOLONS.replace(".", ",").replace("1250", "1.250"),
    "quoted thousands": CLEAN.replace("1250.5", '"1,250.5"'),
    "separator line": "sep=;\n" + SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t").replace("NA", ""),
    "spaces": CLEAN.replace(",", "   "),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "padded cells": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n,,\n",
    "title": "Survey, 2024\n\n" + CLEAN,
    "padded title": "Survey of 2024,,\n,,\n" + CLEAN,
    "title over spaces": "Survey data, as collected in 2024\n" + CLEAN.replace(",", " "),
    "comments": '# a "note\n' + CLEAN + "# the end\n",
    "commented header": "# " + CLEAN,
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("y,", "y"),
    "write.csv": '"","site","age","y"\n'
    '"1","south",18,1250.5\n"2","north",20,NA\n"3","south",22,-0.125',
    "write.table": '"site" "age" "y"\n'
    '"1" "south" 18 1250.5\n"2" "north" 20 NA\n"3" "south" 22 -0.125',
    "printed in R": "  site age y\n1 south 18 1250.5\n2 north 20 NA\n3 south 22 -0.125\n",
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["data.csv", "data.txt"])
@pytest.mark.parametrize("text", TABLE_VARIANTS.values(), ids=TABLE_VARIANTS)
def test_table_variants_give_same_data(load_text, text, name):
    dataset = load_text(text, name)
    assert_equal(
        dataset.values, {"site": [2, 1, 2], "age": [18, 20, 22], "y": [1250.5, nan, -0.125]}
    )
    assert dataset.labels == {"site": ("north", "south")}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y\n1,5\n2,5\n", [1.5, 2.5]),
        ("y\n1,5\n2\n3\n", [1.5, 2, 3]),
        ('y\n1\n""\n3\n\n', [1, nan, 3]),
        ("x;y\n1;1,234\n2;3\n", [1.234, 3]),
        ("x;y\n1,5;1.234\n2;3\n", [1234, 3]),
        ('x,y\n1.5,"1,234"\n2,3\n', [1234, 3]),
        ("x,y\n1,TRUE\n2,false\n", [1, 0]),
        ("x,y\n#N/A,1\n2,.\n", [1, nan]),
        ("x,y\na,None\nb,Low\nc,\n", [2, 1, nan]),
        ('x,y\n"a,\nb",1st\nc,2nd\n', [1, 2]),
        ("y\nNew York\nLos Angeles\n", [2, 1]),
        ("x y z\n1675 1144,4 a\n1562 546,7 b\n", [1144.4, 546.7]),
        ('"x" "y"\n"a" "521,6"\n"b" "1379,8"\n', [521.6, 1379.8]),
        ("Birds\nx\ty\na\t1\nb\t2\n", [1, 2]),
        ("y,x\nAa,1\naa,2\nAA,3\n", [2, 3, 1]),
        ("y,x\n18-25,1\n26-35,2\n36+,3\n", [1, 2, 3]),
        ("y,x\ncaf\xe9,1\ncafe\u0301,2\n", [1, 1]),
    ],
)
def test_column_is_parsed_to_expected_values(load_text, text, expected):
    assert_array_equal(load_text(text).values["y"], expected)


def test_header_names_become_valid_identifiers(load_text):
    assert list(load_text("body mass,y\n1,2\n").values) == ["body.mass", "y"]


@pytest.mark.parametrize(
    ("cells", "pattern"),
    [
        (["1.5", "<0.1", "3"], "line 3.*'<0.1', among numbers"),
        (["1", "#DIV/0!"], "line 3.*among numbers"),
        (["1.5", '"2,5"'], "among numbers"),
        (['"1,234"', "5"], "line 2.*decimals or thousands"),
        (["2024-01-02", "2024-02-03"], "date"),
        (["2 Jan 2024", "3 Feb 2024"], "date"),
        (["12%", "15%"], "unit"),
        (["$5", "$7.50"], "unit"),
        (["5 kg", "7 kg"], "unit"),
        (["North", "South", "north"], "line 4.*both 'North' and 'north'"),
    ],
)
def test_ambiguous_column_is_unreadable(load_text, cells, pattern):
    dataset = load_text("x,y\n" + "".join(f"1,{cell}\n" for cell in cells))
    assert list(dataset.values) == ["x"]
    with pytest.raises(DataError, match=pattern):
        raise dataset.unreadable["y"]


def test_ambiguous_duplicate_and_undecodable_columns_are_unreadable(load_text):
    assert "decimals or thousands" in str(load_text("x;y\n1;1.234\n").unreadable["y"])
    assert "twice" in str(load_text("y,y\n1,2\n").unreadable["y"])
    assert "UTF-8" in str(load_text("x,y\n1,Zürich\n".encode("latin-1")).unreadable["y"])


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("18\t510\n20\t590\n", "line 1.*no header"),
        ("0.5\n0.7\n", "no header"),
        ("a,1\nb,2\n", "no header"),
        ("Road signs in Iowa\n18 510\n20 590\n", "no header"),
        ("x,y\n", "no rows"),
        ("x y\n1 2\n3\n4 5\n", "line 3.*names 2 columns, but this row has 1"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3.*has 3"),
        ("x,y\n1,2,5\n3,4,5\n6,7,5\n", "line 2.*names 2 columns, but this row has 3"),
        ("x,y\n1,2\n3,4\n5", "line 4.*has 1"),
        ("y\n1\n\n3\n", "line 3.*missing value"),
        ("Road data\nx y\n1 2\n3 4\n", "line 2.*both line 1"),
        ("x,y\nkg,cm\n1,2\n3,4\n", "units"),
        ("g,y\na,1\nb,2\nTotal,3\n", "line 4.*total"),
        ("g,y\na,1\nb,2\n,\nFrom the census,\n", "line 5.*note"),
        ('y,g\n1,a\n2,"b\n3,c\n', "line 3.*quotation mark"),
        ("x,y\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
@pytest.mark.filterwarnings("ignore::jagslite.errors.DataWarning")
def test_invalid_file_error_names_cause(load_text, text, pattern):
    with pytest.raises(DataError, match=pattern):
        load_text(text)


def test_empty_row_is_skipped_with_warning(load_text):
    with pytest.warns(DataWarning, match="line 3"):
        assert_array_equal(load_text("x,y\n1,2\n,\n3,4\n").values["y"], [2, 4])


def test_column_type_is_inferred_from_all_rows(load_text):
    rows = [f"{k},{k / 8},{'ab'[k % 2]}" for k in range(20_000)]
    rows[15_000] = "15000,NA,c"
    data = load_text("\n".join(["k,y,group", *rows]))
    assert_array_equal(data.values["k"], range(20_000))
    assert_array_equal(data.values["y"][14_999:15_002], [14_999 / 8, nan, 15_001 / 8])
    assert data.labels["group"] == ("a", "b", "c")

    rows[19_000] = "19000,<0.1,a"
    assert load_text("\n".join(["k,y,group", *rows])).unreadable["y"].position.line == 19_002


@pytest.mark.parametrize("separator", [",", "\t", " ", "|"])
@pytest.mark.parametrize("cell", ["1.5", "-2e3", "+.5", "nan", "inf", "1_0", "1.234", "0x1", "1d2"])
def test_numeric_fast_path_matches_general_path(load_text, separator, cell):
    rows = [["x", "y", "site"], ["1", "2", "a"], ["3", "4", "b"], ["5", cell, "a"]]
    numbers, mixed = (load_text("\n".join(separator.join(r[:n]) for r in rows)) for n in (2, 3))
    assert_equal(numbers.values | {"site": [1, 2, 1]}, mixed.values)
    assert numbers.unreadable.keys() == mixed.unreadable.keys()


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("site,2019,2020\nA,3,4\nB,5,6", "site X2019 X2020"),
        ("Counts\n\nsite,2020,2015\nA,3,2004\nB,5,6", "site X2020 X2015"),
        ("site,2019\nA,3\nB,5", "site X2019"),
        ("site,2019,2020\nA,yes,no\nB,no,NA", "site X2019 X2020"),
        ("2019,2020,total\n1,2,3\n4,5,9", "X2019 X2020 total"),
        ("2019,2020\n1,2\n4,5", "X2019 X2020"),
        ("site,1,2,3\nA,0,1,1\nB,1,0,0", "site X1 X2 X3"),
        ("id,10,50\n1,3,4\n2,5,6", "id X10 X50"),
        ("site,first,last\nA,2019,2020\nB,1,2", "site first last"),
    ],
)
def test_numbers_in_header_become_names(load_text, text, names, separator):
    dataset = load_text(text.replace(",", separator))
    assert list(dataset.values) == names.split()
    assert {len(column) for column in dataset.values.values()} == {2}


@pytest.mark.parametrize(
    "text", ["a,1,2\nb,3,4", "1,2,3\n4,5,6", "Ann,1990,2001\nBob,1985,1999", "1850 1990\n12 14"]
)
def test_first_observation_is_not_taken_for_header(load_text, text):
    with pytest.raises(DataError, match="no header"):
        load_text(text)
