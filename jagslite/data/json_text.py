"""Reads JSON: an object of names and values, or an array of records."""

import json
from typing import Any

from jagslite.data.dataset import Dataset
from jagslite.data.objects import read_items
from jagslite.errors import DataError, LimitError, Position


def read_json(text: str, file: str) -> Dataset:
    """Return the dataset of the JSON `text`. The first index is outermost, and null is missing."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for name, value in pairs:
            if members.setdefault(name, value) is not value and members[name] != value:
                raise DataError(f"{file}: `{name}` is given twice, with different values")
        return members

    try:
        content = json.loads(text, object_pairs_hook=build_object)
    except json.JSONDecodeError as error:
        position = Position(text, error.lineno, error.colno, file)
        raise DataError(f"this is not valid JSON: {error.msg}", position) from None
    except (RecursionError, ValueError):
        raise LimitError(
            f"{file} nests too deeply, or has a number thousands of digits long"
        ) from None

    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        names = dict.fromkeys(name for row in content for name in row)
        return read_items((name, [row.get(name) for row in content]) for name in names)
    if not isinstance(content, dict):
        fix = 'Write an object, such as {"y": [1, 2, 3], "N": 3}.'
        raise DataError(f"{file} holds values with no names", fix=fix)
    return read_items((name, _convert_indexed_column(value)) for name, value in content.items())


def _convert_indexed_column(value: Any) -> Any:
    """Return a column that pandas wrote as {"0": 1.5, "1": 2.5} as a list, else `value`."""
    if isinstance(value, dict) and value and all(key.isdecimal() for key in value):
        return (
            list(value.values())
            if list(value) == sorted(value, key=_get_numeric_sort_key)
            else value
        )
    return value


def _get_numeric_sort_key(digits: str) -> tuple[int, str]:
    return len(digits), digits
