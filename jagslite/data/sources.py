"""Selects the reader for each source of data, and merges the results."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from jagslite.data.binary import read_npz, read_rdata
from jagslite.data.dataset import Dataset
from jagslite.data.excel import read_workbook
from jagslite.data.frames import get_columns
from jagslite.data.json_text import read_json
from jagslite.data.objects import read_items
from jagslite.data.r_text import read_r_lists, read_r_text
from jagslite.data.rectangular import RECTANGULAR_HEADER, read_rectangular
from jagslite.data.tables import read_table
from jagslite.errors import DataError, UsageError, format_suggestion


class SupportsItems(Protocol):
    """A mapping or a pandas DataFrame."""

    def items(self) -> Iterable[tuple[Any, Any]]: ...


class SupportsColumns(Protocol):
    """A polars frame or an Arrow table."""

    @property
    def columns(self) -> Any: ...


_FilePath: TypeAlias = str | os.PathLike[str]
Source: TypeAlias = (
    "SupportsItems | SupportsColumns | Dataset | _FilePath | Sequence[Source] | None"
)

_BINARY_READERS = {".npz": read_npz, ".rdata": read_rdata, ".rda": read_rdata, ".rds": read_rdata}
_BINARY_READERS |= {".xlsx": read_workbook, ".xlsm": read_workbook}
_UNSUPPORTED_SUFFIXES = {".xls", ".ods", ".parquet", ".feather", ".sav", ".dta", ".mat", ".odc"}
_UNSUPPORTED_SUFFIXES |= {".npy", ".pkl", ".gz", ".zip"}
_INITIAL_LIST = re.compile(r"(?:\s|#.*)*+(?:[\w.]+\s*(?:<-|=)\s*)?list\s*\(")
_PREFIX_LENGTH = 10_000  # characters from which the format of a text is detected


def load(source: Source) -> Dataset:
    """Read data or initial values into named float64 arrays.

    Text is coded alphabetically here, one column at a time. A model that is built from the result
    recodes each text column according to how it uses that column.

    Parameters
    ----------
    source : mapping, data frame, path, Dataset, None or list of these
        A data frame (pandas, polars or Arrow) gives one name for each column. A file is an R dump,
        WinBUGS data, a CSV or other table, JSON, .npz, .xlsx, .RData or .rds. The items of a list
        are merged.

    Returns
    -------
    Dataset
        The arrays with their labels. An entry that cannot be converted to numbers is recorded in
        `Dataset.unreadable`, and raises only if a model uses it.

    Raises
    ------
    DataError
        If a file is missing or malformed, or two sources give one name different values.
    LimitError
        If a file exceeds a limit on nesting or size.
    UsageError
        If `source` has an unsupported type.
    """
    if source is None:
        return Dataset()
    if isinstance(source, Dataset):
        return source
    if isinstance(source, str | os.PathLike):
        (dataset,) = _read_file(os.fspath(source))
        return dataset
    if (columns := get_columns(source)) is not None:
        return read_items(columns)
    if hasattr(source, "items"):
        return read_items(source.items())
    if not isinstance(source, list | tuple):
        raise UsageError(
            f"cannot read data from a value of type {type(source).__name__}",
            fix='Pass a mapping such as {"y": y}, a data frame, a path, or a list of these.',
        )
    merged = Dataset()
    for item in source:
        merged.merge(load(item))
    return merged


def load_chains(source: Source) -> list[Dataset]:
    """Return the initial values in `source`: one dataset, or one for each list in a text file."""
    if isinstance(source, str | os.PathLike):
        return _read_file(os.fspath(source), allows_several_lists=True)
    return [load(source)]


def _read_file(file: str, allows_several_lists: bool = False) -> list[Dataset]:
    path = Path(os.path.expanduser(file))
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        fix = "Save it as CSV, or read it with pandas or NumPy and pass the result."
        raise DataError(f"{file}: jagslite does not read {suffix} files", fix=fix)
    try:
        if suffix in _BINARY_READERS:
            return [_BINARY_READERS[suffix](path)]
        text = path.read_text(encoding="utf-8", errors="replace").removeprefix("\ufeff")
    except FileNotFoundError:
        fix = format_suggestion(path.name, (other.name for other in path.parent.glob("*")))
        raise DataError(f"there is no data file `{file}`", fix=fix) from None
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read the data file `{file}`: {error}") from None
    if allows_several_lists and _INITIAL_LIST.match(text):
        return read_r_lists(text, file)
    return [read_text(text, file, suffix)]


def read_text(text: str, file: str, suffix: str) -> Dataset:
    """Return the dataset of `text`, whose format follows from `suffix` or else from its prefix."""
    if "\0" in text:
        raise DataError(f"{file} is not UTF-8 text", fix="Save it again as UTF-8.")
    if not text or text.isspace():
        raise DataError(f"{file} is empty")
    if suffix == ".r":
        return read_r_text(text, file)
    prefix = re.sub(r"#.*", "", text[:_PREFIX_LENGTH]).lstrip()
    if suffix == ".json" or re.match(r"\{|\[\s*[\[{]", prefix):
        return read_json(text, file)
    if suffix not in (".csv", ".tsv"):
        if re.search(
            r"(?m)\b(list|structure)\s*\(|^\s*[\"'`]?[\w.]+[\"'`]?\s*(<-|=(?![,;\t]))", prefix
        ):
            return read_r_text(text, file)
        if any(RECTANGULAR_HEADER.match(line.strip()) for line in prefix.split("\n")[:10]):
            return read_rectangular(text, file)
    return read_table(text, file)
