"""Reads CSV and white-space tables, including the variants that spreadsheets and R write."""

import csv
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jagslite.data.cells import DecimalMark, infer_decimal_mark, is_value, read_cells
from jagslite.data.dataset import Dataset, Entry, UnreadableValueError
from jagslite.errors import DataError, DataWarning, Position
from jagslite.warning_context import emit_warning

_SEPARATORS = "\t;|, "  # in order of priority; a space means any white space
_SAMPLE_ROW_COUNT = 200  # rows from which the layout is detected
_BATCH_CELL_COUNT = 20_000
_YEARS = range(1800, 2201)  # the numbers in a header that are treated as years
_FOOTER_PATTERN = r"(?i)(grand |sub)?(totals?|sum|mean|average):?$|(source|notes?):"


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Layout(NamedTuple):
    separator: str
    header: _Row


class _Columns:
    """Cells joined into long strings. One object per cell would take ten times the file's size."""

    def __init__(self, column_count: int) -> None:
        self._packed: list[list[str]] = [[] for _ in range(column_count)]

    def extend(self, cells: list[str]) -> None:
        """Append complete rows, given as one flat list of `cells`."""
        for column, packed in enumerate(self._packed):
            packed.append("\0".join(cells[column :: len(self._packed)]))  # no text holds a NUL

    def __iter__(self) -> Iterator[list[str]]:
        return ("\0".join(packed).split("\0") for packed in self._packed)

    def iterate_samples(self) -> Iterator[list[str]]:
        for packed in self._packed:
            cells = (cell for part in packed for cell in part.split("\0"))
            yield list(itertools.islice(cells, _SAMPLE_ROW_COUNT))

    def is_repeated(self, cell: str) -> bool:
        return sum(column.count(cell) for column in self) > 1


def read_table(text: str, file: str) -> Dataset:
    """Return one vector for each column of the table `text`, named by its header."""
    return _TableReader(text, file, text.split("\n")).read_dataset()


@dataclass
class _TableReader:
    text: str
    file: str
    lines: list[str]

    def get_position(self, line: int) -> Position:
        return Position(self.text, line, 1, self.file)

    def iterate_rows(
        self, separator: str, skipped_line_count: int = 0
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of each row. A comment line has no cells."""
        lines: Iterator[str] = itertools.islice(self.lines, skipped_line_count, None)
        if "#" in self.text or self.text.startswith("sep="):
            lines = ("" if _is_comment(line) else line for line in lines)
        if separator == " ":
            lines = (line.replace("\t", " ").strip() for line in lines)
        if '"' in self.text:  # a quoted cell keeps its line ends
            lines = (f"{line}\n" for line in lines)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        line = skipped_line_count + 1
        for cells in reader:
            yield line, cells
            line = skipped_line_count + reader.line_num + 1

    def read_dataset(self) -> Dataset:
        try:
            separator, header = self.detect_layout()
            if (numeric_dataset := self.read_numeric_table(separator, header)) is not None:
                return numeric_dataset
            lines, columns = self.read_body(separator, header)
        except csv.Error as error:
            fix = "Is a quotation mark left open?"
            raise DataError(f"{self.file} cannot be read as a table: {error}", fix=fix) from None

        default_mark: DecimalMark = "," if separator == ";" else "."
        marks = set(map(infer_decimal_mark, columns.iterate_samples())) - {None}
        inferred_mark = marks.pop() if len(marks) == 1 else None
        dataset = Dataset()
        for title, column in zip(header.cells, columns, strict=True):
            if name := self.format_name(title, header):
                try:
                    dataset.add(
                        name,
                        read_cells(column, default_mark, inferred_mark),
                        self.get_position(header.line),
                    )
                except UnreadableValueError as error:
                    dataset.add(
                        name,
                        error.to_data_error(
                            name, self.get_position(lines[error.element_index or 0])
                        ),
                    )
        return dataset

    def format_name(self, title: str, header: _Row) -> str:
        if "\ufffd" in title:
            fix = "Save the file again as UTF-8."
            raise DataError("the header is not UTF-8 text", self.get_position(header.line), fix)
        # As in R's read.csv, so that a model can refer to `body mass` and `2019`.
        prefix = "X" if re.match(r"[\d_]|[^\w.]", title.strip()) else ""
        return prefix + re.sub(r"[^\w.]", ".", title.strip())

    def read_numeric_table(self, separator: str, header: _Row) -> Dataset | None:
        """Return the dataset if `numpy.loadtxt` can parse every row (the fast path), else None."""
        rows, column_count = self.lines[header.line :], len(header.cells)
        if column_count == 1 or separator == ";" or not any(map(str.strip, rows)):
            return None
        try:
            table = np.loadtxt(rows, delimiter=separator.strip(" ") or None, comments=None, ndmin=2)
        except ValueError:
            return None
        if table.shape[1] != column_count:
            return None
        dataset = Dataset()
        for title, column in zip(header.cells, table.T, strict=True):
            if name := self.format_name(title, header):
                dataset.add(name, Entry(column.copy()), self.get_position(header.line))
        return dataset

    def detect_layout(self) -> _Layout:
        """Return the first separator that gives most rows and a header the same column count."""
        error: DataError | None = None
        for separator in _SEPARATORS:
            nonempty_rows = (
                _Row(*row) for row in self.iterate_rows(separator) if "".join(row[1]).strip()
            )
            sample = list(itertools.islice(nonempty_rows, _SAMPLE_ROW_COUNT))
            if not sample:
                raise DataError(f"{self.file} holds no data")
            value_rows = [row for row in sample if _has_value(row)]
            column_counts = Counter(len(row.cells) for row in reversed(value_rows or sample))
            column_count = column_counts.most_common(1)[0][0]
            if column_count == 1 and separator != " ":
                continue
            has_numbers = any(_is_number(cell) for row in value_rows for cell in row.cells)
            if separator == " " and not (error or has_numbers) and len(sample[0].cells) == 1:
                return _Layout(",", sample[0])  # one column of labels, which may hold spaces
            header = self.find_header(sample, column_count, separator)
            if header and not (error and re.search("[,;|]", "".join(header.cells))):
                return _Layout(separator, header)
            error = error or self.build_missing_header_error(sample, (value_rows or sample)[0])
            if value_rows and separator != ",":  # only a comma may be a decimal mark instead
                break
        assert error
        raise error

    def build_missing_header_error(self, sample: list[_Row], first_row: _Row) -> DataError:
        cause = "the table has no header"
        previous_row = sample[sample.index(first_row) - 1]
        if previous_row.line < first_row.line and len(previous_row.cells) != len(first_row.cells):
            cause += (
                f" that fits: line {previous_row.line} names {len(previous_row.cells)} columns, "
                f"but this row has {len(first_row.cells)}"
            )
        return DataError(
            cause,
            self.get_position(first_row.line),
            "Start it with one name for each column, such as `x y`, or pass arrays: "
            '`x, y = numpy.loadtxt(path, unpack=True)` and `data={"x": x, "y": y}`.',
        )

    def find_header(self, sample: list[_Row], column_count: int, separator: str) -> _Row | None:
        """Return the row that names the columns, or None. Title rows may precede it."""
        used_column_count = len(
            {i for row in sample for i, cell in enumerate(row.cells) if cell.strip()}
        )
        value_rows = [row for row in sample if len(row.cells) == column_count and _has_value(row)]
        candidates: list[_Row] = []
        for index, row in enumerate(sample):
            if len(value_rows) > 2 and row.line > value_rows[2].line:
                break
            has_numeric_names = (
                not candidates
                and (not value_rows or row.line <= value_rows[0].line)
                and _is_numeric_header(row, sample[index + 1 :])
            )
            has_decimal_comma = re.search(r"[0-9],[0-9]", self.lines[row.line - 1])
            if separator == "," and has_decimal_comma and not has_numeric_names:
                continue  # a row of a white-space table with decimal commas
            names = row.cells
            if len(names) == column_count - 1 and self.has_row_names(sample[index:], separator):
                names = ["", *names]
            while len(names) > column_count and not names[-1].strip():
                names = names[:-1]
            if len(names) == column_count - 1 and not any(
                r.cells[-1].strip() for r in value_rows or [row]
            ):
                names = [*names, ""]  # every row but the header ends with a separator
            name_count = sum(bool(name.strip()) for name in names)
            has_enough_names = 2 * name_count > min(used_column_count, column_count) or (
                name_count == column_count - 1 and not names[0].strip()
            )
            if (
                len(names) == column_count
                and has_enough_names
                and (has_numeric_names or not _has_value(row))
            ):
                candidates.append(_Row(row.line, names))
        if not candidates:
            return self.find_commented_header(sample[0].line, column_count, separator)

        header = candidates[0]
        if any(all(map(is_value, row.cells)) for row in value_rows if row.line < header.line):
            return None
        rows_below = [row for row in sample if row.line > header.line]
        if len(candidates) > 1 and rows_below[0].line == candidates[1].line:
            for column, cell in enumerate(candidates[1].cells):
                cells_below = [
                    row.cells[column].strip()
                    for row in rows_below[1:]
                    if len(row.cells) == column_count
                ]
                if cell.strip() and sum(map(_is_number, cells_below)) > sum(
                    not is_value(x) for x in cells_below if x
                ):
                    raise DataError(
                        f"both line {header.line} and this line could name the columns",
                        self.get_position(candidates[1].line),
                        "Delete the title or the row of units, or start it with `#`.",
                    )
        return header

    def find_commented_header(
        self, first_line: int, column_count: int, separator: str
    ) -> _Row | None:
        """Return a header such as `# x y` directly above `first_line`, as numpy.savetxt writes."""
        comment = self.lines[first_line - 2].strip() if first_line > 1 else ""
        names = [name.strip() for name in comment[1:].split(separator.strip() or None)]
        if len(names) == column_count and all(
            re.fullmatch(r"[A-Za-z][\w.]*", name) for name in names
        ):
            return _Row(first_line - 1, names) if _is_comment(comment) else None
        return None

    def has_row_names(self, rows: list[_Row], separator: str) -> bool:
        """Return whether the `rows` after the first start with a row name, as R writes them."""
        names = [row.cells[0] for row in rows[1:]]
        if not names or len(set(names)) < len(names):
            return False
        if self.lines[rows[0].line - 1].startswith('"'):
            starts = (self.lines[row.line - 1].replace('""', '"') for row in rows[1:])
            return all(
                x.startswith(f'"{name}"{separator}') for x, name in zip(starts, names, strict=True)
            )
        are_row_numbers = names == [str(number) for number in range(1, len(names) + 1)]
        are_labels = not any(map(is_value, names))
        return separator != "," and (are_row_numbers or are_labels) and _has_value(rows[1])

    def read_body(self, separator: str, header: _Row) -> tuple[Sequence[int], _Columns]:
        """Return the line number of each row, and the cells of each column."""
        column_count = len(header.cells)
        batch_size = max(_BATCH_CELL_COUNT, 20 * column_count)
        lines, columns = array("q"), _Columns(column_count)
        cells: list[str] = []
        empty_line = None
        rows = self.iterate_rows(separator, header.line - 1)
        next(rows)
        for line, row in rows:
            if not row or (not row[0].strip() and column_count > 1 and not "".join(row).strip()):
                if (row or column_count == 1) and not _is_comment(self.lines[line - 1]):
                    empty_line = empty_line or line
                continue
            if empty_line:
                self.check_empty_row(empty_line, column_count, bool(lines))
                empty_line = None
            if len(row) != column_count:
                row = self.fit_row_width(row, header, line)
            if len(cells) >= batch_size:
                columns.extend(cells)
                cells = []
            lines.append(line)
            cells += row
        if not lines:
            raise DataError("the table has a header but no rows", self.get_position(header.line))
        columns.extend(cells)
        if self.text.count('"') % 2 and "\n" in cells[-1]:
            raise DataError("a quotation mark is never closed", self.get_position(lines[-1]))
        first, *others = [cell.strip() for cell in cells[-column_count:] if cell.strip()] or [""]
        is_separated = (
            len(lines) > 1 and lines[-1] > lines[-2] + 1 and not others and not is_value(first)
        )
        if is_separated or (re.match(_FOOTER_PATTERN, first) and not columns.is_repeated(first)):
            raise DataError(
                "the last row looks like a total or a note, not an observation",
                self.get_position(lines[-1]),
                "Delete it, or start it with `#`.",
            )
        return lines, columns

    def check_empty_row(self, line: int, column_count: int, is_between_rows: bool) -> None:
        """Report an empty row between others, which may be padding or a missing observation."""
        fix = "Write NA if it is a missing observation; otherwise delete it."
        if is_between_rows and column_count == 1:
            raise DataError("this blank line may be a missing value", self.get_position(line), fix)
        if is_between_rows:
            emit_warning(f"{self.get_position(line)}: an empty row was skipped. {fix}", DataWarning)

    def fit_row_width(self, row: list[str], header: _Row, line: int) -> list[str]:
        """Return `row` at the header's width. Raise unless only unnamed, empty cells differ."""
        column_count = len(header.cells)
        if "".join(row[column_count:] + header.cells[len(row) :]).strip():
            fix = (
                "Write NA where a value is missing, and start a note with `#`."
                if len(row) < column_count
                else "Put quotation marks around text or decimals that hold the separator."
            )
            cause = f"line {header.line} names {column_count} columns, but this row has {len(row)}"
            raise DataError(cause, self.get_position(line), fix)
        return (row + [""] * column_count)[:column_count]


def _is_numeric_header(row: _Row, rows_below: list[_Row]) -> bool:
    """Return whether `row` is a header although it holds numbers, as `site,2019,2020` is."""
    cells = [cell.strip() for cell in row.cells]
    numbers = [cell for cell in cells if is_value(cell)]
    if not (numbers and rows_below and all(map(_is_number, numbers))):
        return False
    name_columns = [k for k, cell in enumerate(cells) if cell[:1].isalpha()]
    if len(set(numbers)) < len(numbers) or len(name_columns) + len(numbers) < sum(map(bool, cells)):
        return False
    if len(numbers) == 1 and not _has_value(rows_below[0]):
        return False  # a title such as `Survey,2024` above the header
    if _is_column_sequence(row):
        return not all(map(_is_column_sequence, rows_below))
    rows = [other.cells for other in rows_below if len(other.cells) == len(cells)]
    return any(rows and all(_is_number(other[k].strip()) for other in rows) for k in name_columns)


def _is_column_sequence(row: _Row) -> bool:
    """Return whether the numbers of `row` are monotonic years, or 1, 2, 3, ... after a name."""
    cells = [cell.strip() for cell in row.cells if is_value(cell.strip())]
    if not cells or not all(re.fullmatch("[0-9]{1,4}", cell) for cell in cells):
        return False
    numbers = list(map(int, cells))
    steps = {second - first for first, second in itertools.pairwise(numbers)}
    has_name = not is_value(row.cells[0].strip()) or any(x.strip()[:1].isalpha() for x in row.cells)
    if all(number in _YEARS for number in numbers):
        return steps == {1} or (has_name and numbers in (sorted(numbers), sorted(numbers)[::-1]))
    return has_name and len(numbers) > 2 and numbers[0] <= 1 and steps == {1}


def _has_value(row: _Row) -> bool:
    return any(is_value(cell.strip()) for cell in row.cells)


def _is_number(cell: str) -> bool:
    return is_value(cell) and any(map(str.isdigit, cell))


def _is_comment(line: str) -> bool:
    """Return whether `line` is `# note` or Excel's `sep=;`, and not a cell like #N/A or #12."""
    return line.startswith(("#", "sep=")) and not re.match(
        r"#(\s*[,;]|\t|\d|[A-Z/0]+[!?]|N/A)", line
    )
