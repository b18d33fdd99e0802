"""Writes the subset of R's dump format that JAGS also reads."""

import itertools
import json
import os
from collections.abc import Iterable

from jagslite.data.categories import decode_booleans
from jagslite.data.dataset import Array, Dataset, TextLabels
from jagslite.data.sources import Source, load
from jagslite.errors import DataWarning
from jagslite.output_files import write_atomically
from jagslite.warning_context import emit_warning

_NUMBERS_PER_LINE = 10
# JAGS has no `Inf` literal, but 1e+999 overflows to infinity in both JAGS and R.
_SPECIAL_LITERALS = {"nan": "NA", "inf": "1e+999", "-inf": "-1e+999"}


def write_dump(values: Source, path: str | os.PathLike[str]) -> None:
    """Write data in the dump format that JAGS, R and jagslite read, at full precision.

    Yes/no and T/F text is written as 1 and 0, and other text and categories as their codes.

    Parameters
    ----------
    values : mapping, data frame, path or list of these
        Any source that `load` accepts.
    path : str or path-like
        The file to create or replace.

    Raises
    ------
    DataError
        If `values` cannot be read, or one of its entries cannot be converted to numbers.
    UsageError
        If `path` cannot be written.
    """
    dataset = load(values)
    if dataset.unreadable:
        raise next(iter(dataset.unreadable.values()))
    literals = {}
    for name, array in _convert_text_columns(dataset).items():
        literals[name] = _format_vector(array.ravel(order="F").tolist())
        if array.ndim > 1:
            literals[name] = f"structure({literals[name]}, .Dim = {_format_vector(array.shape)})"
    for name, setting in dataset.settings.items():
        literals[name] = (
            _format_vector(setting) if isinstance(setting, tuple) else json.dumps(setting)
        )
    text = "".join(f"{json.dumps(name)} <- {value}\n" for name, value in literals.items())
    with write_atomically(path) as output_path:
        output_path.write_text(text or "# no values\n", encoding="utf-8")


def _convert_text_columns(dataset: Dataset) -> dict[str, Array]:
    """Return the arrays to write: yes/no text as 1 and 0, and other text as its codes."""
    arrays, codes_by_column = dict(dataset.values), {}
    for name, labels in dataset.labels.items():
        if isinstance(labels, TextLabels):
            if (booleans := decode_booleans(dataset.get_entry(name))) is not None:
                arrays[name] = booleans
            else:
                codes_by_column[name] = {label: code for code, label in enumerate(labels)}
    for (first, codes), (second, other_codes) in itertools.combinations(codes_by_column.items(), 2):
        if label := next((x for x in codes if other_codes.get(x, codes[x]) != codes[x]), None):
            emit_warning(
                f"{label!r} has different codes in `{first}` and `{second}`. If they index one "
                "array, pass both as Categoricals with the same categories.",
                DataWarning,
            )
    return arrays


def _format_vector(numbers: Iterable[float]) -> str:
    tokens = [
        _SPECIAL_LITERALS.get(token, token).removesuffix(".0") for token in map(repr, numbers)
    ]
    if len(tokens) <= 1:
        return tokens[0] if tokens else "numeric(0)"
    lines = (
        ", ".join(tokens[i : i + _NUMBERS_PER_LINE])
        for i in range(0, len(tokens), _NUMBERS_PER_LINE)
    )
    return "c(" + ",\n".join(lines) + ")"
