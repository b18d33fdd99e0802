"""Reads WinBUGS's rectangular format: `x[] Y[,1] Y[,2]`, rows of numbers, then `END`."""

import math
import re

import numpy as np

from jagslite.data.dataset import Array, Dataset, Entry
from jagslite.data.number_lists import parse_number_list
from jagslite.errors import DataError, LimitError, Position

_COLUMN_PATTERN = r"([A-Za-z][\w.]*)\[ *((?:, *[1-9][0-9]{0,8} *){0,8})\]"
RECTANGULAR_HEADER = re.compile(rf"(?:{_COLUMN_PATTERN}[ \t]*)+(?:#.*)?$", re.MULTILINE)
MAX_OMITTED_ELEMENTS = 100_000_000
"""The maximum number of elements of an array that its columns may omit."""

_Column = tuple[str, tuple[int, ...]]


def read_rectangular(text: str, file: str, offset: int = 0) -> Dataset:
    """Return the dataset of the blocks from `offset` on. An array may span several blocks."""
    blocks: list[tuple[Position, list[_Column], list[Array]]] = []
    is_outside_block = True
    for line_number, raw_line in enumerate(
        text[offset:].split("\n"), text.count("\n", 0, offset) + 1
    ):
        line, position = raw_line.partition("#")[0].strip(), Position(text, line_number, 1, file)
        if line == "END":
            is_outside_block = True
        elif RECTANGULAR_HEADER.match(line):
            blocks.append((position, _parse_header(line), []))
            is_outside_block = False
        elif line and is_outside_block:
            raise DataError(
                "this line is outside the table",
                position,
                "Start it with `#`, or move it to a file of its own.",
            )
        elif line:
            blocks[-1][2].append(_parse_row(line, len(blocks[-1][1]), position))

    arrays: dict[str, dict[tuple[int, ...], Array]] = {}
    for position, columns, rows in blocks:
        table = np.reshape(rows, (len(rows), len(columns)))
        for (name, index), values in zip(columns, table.T, strict=True):
            columns_by_index = arrays.setdefault(name, {})
            first_index, first_values = next(iter(columns_by_index.items()), (index, values))
            if index in columns_by_index:
                raise DataError(f"a column of `{name}` is given twice", position)
            if len(index) != len(first_index) or len(values) != len(first_values):
                raise DataError(f"the columns of `{name}` differ in length or in indices", position)
            columns_by_index[index] = values

    dataset = Dataset(winbugs_formats=["in WinBUGS's rectangular format"])
    for name, parts in arrays.items():
        dataset.add(name, Entry(_assemble_array(name, parts)))
    return dataset


def _parse_header(header: str) -> list[_Column]:
    return [
        (name, tuple(map(int, indices.split(",")[1:])))
        for name, indices in re.findall(_COLUMN_PATTERN, header)
    ]


def _parse_row(line: str, column_count: int, position: Position) -> Array:
    cells = line.split()
    row = None if "," in line else parse_number_list(",".join(cells))
    if row is None:
        fix = "Write numbers with decimal points, or NA, with only spaces between them."
        raise DataError("this row holds something that is not a number", position, fix)
    if len(row) != column_count:
        cause = f"the header names {column_count} columns, but this row has {len(row)}"
        raise DataError(cause, position, "Write NA where a value is missing.")
    return row


def _assemble_array(name: str, columns: dict[tuple[int, ...], Array]) -> Array:
    length = len(next(iter(columns.values())))
    extents = [max(indices) for indices in zip(*columns, strict=True)]
    if max(length, 1) * (math.prod(extents) - len(columns)) > MAX_OMITTED_ELEMENTS:
        raise LimitError(
            f"the columns of `{name}` omit more than {MAX_OMITTED_ELEMENTS:,} elements"
        )
    array = np.full((length, *extents), np.nan)
    for index, values in columns.items():
        array.T[tuple(i - 1 for i in reversed(index))] = values
    return array
