"""Excel workbooks."""

import datetime
import re
import sys

import openpyxl
import pytest
from numpy import nan
from numpy.testing import assert_equal

from jagslite.data import load
from jagslite.errors import DataError, DataWarning
from jagslite.extras import MissingExtraError

ROWS = [["site", "body mass", 2019], ["New York", 1.234, 3], ["Oslo", None, 1 / 3]]
EXPECTED = {"site": [1, 2], "body.mass": [1.234, nan], "X2019": [3, 1 / 3]}


def write_workbook(directory, *sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for number, rows in enumerate(sheets, start=1):
        sheet = workbook.create_sheet(f"part {number}")
        for row in rows:
            sheet.append(row)
    workbook.save(directory / "book.xlsx")
    return directory / "book.xlsx"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "sheets",
    [
        [ROWS],
        [[], ROWS],
        [[["Survey of 2019"], [], *ROWS]],
        [[[], *([None, *row] for row in ROWS)]],
    ],
    ids=["table only", "empty first sheet", "title", "offset"],
)
def test_workbook_gives_columns_of_its_table(tmp_path, sheets):
    dataset = load(write_workbook(tmp_path, *sheets))
    assert_equal(dataset.values, EXPECTED)
    assert dataset.labels == {"site": ("New York", "Oslo")}


def test_workbook_cell_types_are_preserved(tmp_path):
    day = datetime.date(2024, 1, 2)
    rows = [
        ["flag", "day", "ratio", "lookup", "text", "x"],
        [True, day, 1, "#N/A", "1,5", 1.234],
        [False, day, "#DIV/0!", 2, "2,5", 5.678],
    ]
    dataset = load(write_workbook(tmp_path, rows))
    assert_equal(
        dataset.values,
        {"flag": [1, 0], "lookup": [nan, 2], "text": [1.5, 2.5], "x": [1.234, 5.678]},
    )
    assert "date" in str(dataset.unreadable["day"])
    assert re.search("line 3.*#DIV/0!", str(dataset.unreadable["ratio"]))


def test_second_sheet_is_reported(tmp_path):
    with pytest.warns(DataWarning, match="only the sheet 'part 1'.*'part 2'"):
        assert_equal(load(write_workbook(tmp_path, ROWS, [["z"], [1]])).values, EXPECTED)


def test_invalid_workbook_raises(tmp_path):
    with pytest.raises(DataError, match="is empty"):
        load(write_workbook(tmp_path, []))
    (tmp_path / "book.xlsx").write_text("x,y\n1,2\n")
    with pytest.raises(DataError, match="damaged"):
        load(tmp_path / "book.xlsx")


def test_missing_openpyxl_names_the_extra(tmp_path, monkeypatch):
    path = write_workbook(tmp_path, ROWS)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(MissingExtraError, match=re.escape("[excel]")):
        load(path)
