"""Reads Excel workbooks through pandas, with the rules for titles and cells that tables have."""

import csv
import io
import math
import re
import warnings
from pathlib import Path
from typing import Any

from jagslite.data.dataset import Dataset
from jagslite.data.tables import read_table
from jagslite.errors import DataError, DataWarning
from jagslite.extras import import_optional_module
from jagslite.warning_context import emit_warning


def read_workbook(path: Path) -> Dataset:
    """Return the columns of the first worksheet that is not empty."""
    import_optional_module("openpyxl", "excel")
    with path.open("rb") as stream:
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions
                sheet_names, rows = _read_first_sheet(stream)
        except Exception as error:  # zipfile, the XML parser and openpyxl have no common class
            raise DataError(f"{path} is damaged, or is not an .xlsx workbook: {error}") from None
    if not sheet_names:
        raise DataError(f"{path} is empty")
    if len(sheet_names) > 1:
        emit_warning(
            f"{path}: only the sheet {sheet_names[0]!r} was read. For another, pass "
            f"`pandas.read_excel(path, sheet_name={sheet_names[1]!r})`.",
            DataWarning,
        )
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerows(map(_format_cell, row) for row in rows)
    return read_table(text.getvalue(), str(path))


def _read_first_sheet(stream: Any) -> tuple[list[str], list[list[Any]]]:
    """Return the names of the visible sheets that are not empty, and the rows of the first."""
    import pandas

    with pandas.ExcelFile(stream, engine="openpyxl") as workbook:
        book: Any = workbook.book
        visible = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        frames = pandas.read_excel(workbook, visible, header=None, dtype=object, na_filter=False)
        sheet_names = [str(name) for name, frame in frames.items() if not frame.empty]
        if not sheet_names:
            return [], []
        frame = frames[sheet_names[0]]
        rows = frame.to_numpy().tolist()
        if frame.isna().any(axis=None):  # pandas reads #DIV/0! as NaN, which would mean missing
            for row, raw_row in zip(rows, book[sheet_names[0]].values, strict=False):
                for column, (cell, raw_cell) in enumerate(zip(row, raw_row, strict=False)):
                    if isinstance(cell, float) and math.isnan(cell):
                        row[column] = raw_cell
    return sheet_names, rows


def _format_cell(cell: object) -> str:
    text = " ".join(str(cell).split())
    if isinstance(cell, float) and re.search(r"\.\d{3}$", text):
        return text + "0"  # so that the point of 1.234 cannot be read as a thousands separator
    return text
