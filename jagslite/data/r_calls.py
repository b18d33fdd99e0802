"""The R functions that construct literal values, such as `c`, `list` and `structure`."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jagslite.data.dataset import UnreadableValueError
from jagslite.data.r_objects import MEANINGFUL_ATTRIBUTES, RObject, parse_dimensions

Arguments: TypeAlias = list[tuple[str, RObject]]

_LEGACY_ATTRIBUTES = {".Dim": "dim", ".Dimnames": "dimnames", ".Names": "names", ".Label": "levels"}


def is_meaningful_attribute(name: str) -> bool:
    """Return whether the argument `name` of `structure` affects the values that are read."""
    return name == ".Data" or name in _LEGACY_ATTRIBUTES or name in MEANINGFUL_ATTRIBUTES


def _combine_values(arguments: Arguments) -> RObject:
    """Return the result of `c(...)`."""
    if unreadable := [
        part for _, part in arguments if isinstance(part.content, UnreadableValueError)
    ]:
        return RObject(unreadable[0].content)
    numbers = [part.content for _, part in arguments if isinstance(part.content, np.ndarray)]
    if any(part.by_row or "class" in part.attributes for _, part in arguments):
        raise UnreadableValueError("combines values that are not atomic vectors")
    if len(numbers) == len(arguments):
        values = numbers[0] if len(numbers) == 1 else np.concatenate([[], *numbers])
        names = tuple(name for name, _ in arguments)
        return RObject(values, {"names": RObject(names)} if names and all(names) else {})
    strings: list[str] = []
    for _, part in arguments:
        if isinstance(part.content, np.ndarray):
            strings += ["NA" if np.isnan(item) else f"{item:.15g}" for item in part.content]
        elif isinstance(part.content, tuple):
            strings += part.content
        else:
            raise UnreadableValueError("combines values that are not atomic vectors")
    return RObject(tuple(strings))


def _build_list(arguments: Arguments) -> RObject:
    names = tuple(name for name, _ in arguments)
    attributes = {"names": RObject(names)} if any(names) else {}
    return RObject([value for _, value in arguments], attributes)


def _build_data_frame(arguments: Arguments) -> RObject:
    options = ("stringsAsFactors", "check.names", "row.names")
    columns = [(name, value) for name, value in arguments if name not in options]
    lengths = {0 if isinstance(v.content, Exception) else len(v.content) for _, v in columns}
    if len(lengths) > 1:
        raise UnreadableValueError("has columns of different lengths")
    data_frame = _build_list(columns)
    data_frame.attributes["class"] = RObject(("data.frame",))
    return data_frame


def _build_structure(arguments: Arguments) -> RObject:
    attributes = {_LEGACY_ATTRIBUTES.get(name, name or ".Data"): value for name, value in arguments}
    if len(attributes) < len(arguments) or ".Data" not in attributes:
        raise UnreadableValueError(
            "takes one vector and named attributes", "Write `.Dim = c(rows, columns)`."
        )
    for name in attributes:
        if name != "dim" and name.lower().strip(".") in ("dim", "dims"):
            raise UnreadableValueError(f"has an attribute `{name}`", "Write `.Dim` or `dim`.")
    value = attributes.pop(".Data")
    return RObject(value.content, value.attributes | attributes, value.by_row)


def _match_arguments(arguments: Arguments, *parameters: str) -> dict[str, RObject]:
    """Return `arguments` by parameter name, matching by name first and then by position."""
    matched = {name: value for name, value in arguments if name}
    unmatched_parameters = [name for name in parameters if name not in matched]
    matched |= zip(
        unmatched_parameters, [value for name, value in arguments if not name], strict=False
    )
    if len(matched) < len(arguments) or matched.keys() - parameters or parameters[0] not in matched:
        raise UnreadableValueError(f"is read only with the arguments {', '.join(parameters)}")
    return matched


def _build_matrix(arguments: Arguments) -> RObject:
    matched = _match_arguments(arguments, "data", "nrow", "ncol", "byrow", "dimnames")
    content = _combine_values([("", matched["data"])]).content
    size = 0 if isinstance(content, Exception) else len(content)
    row_count, column_count, by_row = (
        parse_dimensions(matched[name])[0] if name in matched else 0
        for name in ("nrow", "ncol", "byrow")
    )
    row_count = row_count or size // (column_count or 1)
    column_count = column_count or size // (row_count or 1)
    attributes = {"dim": RObject(np.array([row_count, column_count], np.float64))}
    attributes |= {name: matched[name] for name in ("dimnames",) if name in matched}
    return RObject(content, attributes, bool(by_row))


def _build_array(arguments: Arguments) -> RObject:
    matched = _match_arguments(arguments, "data", "dim", "dimnames")
    content = _combine_values([("", matched["data"])]).content
    return RObject(
        content, {name: matched[name] for name in ("dim", "dimnames") if name in matched}
    )


def _convert_to_numeric(arguments: Arguments) -> RObject:
    return _combine_values([("", _match_arguments(arguments, "x")["x"])])


def _convert_to_integer(arguments: Arguments) -> RObject:
    content = _convert_to_numeric(arguments).content
    if not isinstance(content, np.ndarray):
        raise UnreadableValueError("is read only when it holds numbers")
    return RObject(np.trunc(content))


def _build_empty_vector(arguments: Arguments) -> RObject:
    if arguments and parse_dimensions(_match_arguments(arguments, "length")["length"]) != (0,):
        raise UnreadableValueError("is read only with the length 0", "Write the values out.")
    return RObject(np.empty(0))


LITERAL_CONSTRUCTORS: dict[str, Callable[[Arguments], RObject]] = {
    "c": _combine_values,
    "list": _build_list,
    "data.frame": _build_data_frame,
    "structure": _build_structure,
    "matrix": _build_matrix,
    "array": _build_array,
    "as.integer": _convert_to_integer,
    **dict.fromkeys(["as.numeric", "as.double"], _convert_to_numeric),
    **dict.fromkeys(["numeric", "double", "integer", "logical", "character"], _build_empty_vector),
}
