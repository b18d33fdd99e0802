"""Reads NumPy's .npz and R's .RData and .rds files."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from jagslite.data.dataset import Dataset, UnreadableValueError
from jagslite.data.objects import read_items
from jagslite.data.r_objects import (
    MEANINGFUL_ATTRIBUTES,
    STORAGE_MODE,
    RObject,
    Variables,
    read_variables,
)
from jagslite.errors import DataError, UsageError

_LATIN_1 = 1 << 2  # the flag that R sets on a string in that encoding


def read_npz(path: Path) -> Dataset:
    """Return the arrays of an .npz file. Object arrays are unreadable, as unpickling runs code."""
    arrays, errors = {}, {}
    with path.open("rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
                for name in archive:
                    try:
                        arrays[name] = archive[name]
                    except ValueError as error:
                        errors[name] = DataError(
                            f"{path}: `{name}` cannot be read: {error}",
                            fix="Save it as an array of floats, with NaN for what is missing.",
                        )
        except Exception as error:  # zipfile, zlib and NumPy have no common exception class
            raise DataError(f"{path} is damaged, or is not an .npz file: {error}") from None
    dataset = read_items(arrays.items())
    dataset.unreadable.update(errors)
    return dataset


def read_rdata(path: Path) -> Dataset:
    """Return the variables of R's `save(...)`, or the one object of `saveRDS(...)`."""
    try:
        import rdata
    except ImportError:
        fix = "Install it with: pip install 'jagslite[rdata]'"
        raise UsageError(f"reading {path.name} needs the rdata package", fix=fix) from None

    content = path.read_bytes()
    try:
        with warnings.catch_warnings(action="ignore"):  # rdata warns about the file extension
            root = rdata.parser.parse_data(content).object
        if root.info.type.name == "LIST":
            variables: Variables = {
                name: _convert_object(value) for name, value in _read_pairlist(root)
            }
        else:
            value = _convert_object(root)
            variables = {"" if isinstance(value.content, list) else path.stem: value}
    except Exception as error:  # rdata defines no exception class
        raise DataError(
            f"{path} is damaged, or holds something other than data ({error!r})",
            fix='In R, write just the data with `dump(c("y", "N"), "data.R")`.',
        ) from None
    return read_variables(variables, str(path))


def _read_pairlist(cell: Any) -> list[tuple[str, Any]]:
    """Return the (name, value) pairs of the R pairlist that starts at `cell`."""
    pairs = []
    while cell is not None and cell.info.type.name == "LIST":
        symbol = cell.tag.referenced_object or cell.tag
        value, cell = cell.value
        pairs.append((_decode_string(symbol.value), value))
    return pairs


def _decode_string(item: Any) -> str:
    if item.value is None:
        return "NA"
    return str(item.value, "latin-1" if item.info.gp & _LATIN_1 else "utf-8", "replace")


def _convert_object(item: Any) -> RObject:
    kind = item.info.type.name
    if kind in ("LGL", "INT", "REAL"):
        numbers = np.ma.filled(item.value.astype(np.float64), np.nan)
        # R's NA is a signalling NaN, on which NumPy's arithmetic would warn.
        value = RObject(np.where(np.isnan(numbers), np.nan, numbers))
        if kind == "LGL":
            value.attributes[STORAGE_MODE] = RObject(("logical",))
    elif kind == "STR":
        value = RObject(tuple(map(_decode_string, item.value)))
    elif kind == "VEC":
        value = RObject([_convert_object(entry) for entry in item.value])
    else:
        return RObject(
            UnreadableValueError("is an R object that is not a vector or an array of real numbers")
        )
    for name, attribute in _read_pairlist(item.attributes):
        if name in MEANINGFUL_ATTRIBUTES:
            value.attributes[name] = _convert_object(attribute)
    return value
