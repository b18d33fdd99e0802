"""R vectors, lists and attributes, and their conversion to a dataset."""

import math
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from jagslite.data.categories import select_axis_labels
from jagslite.data.cells import read_cells
from jagslite.data.dataset import Array, Dataset, Entry, UnreadableValueError
from jagslite.data.objects import DATE_ERROR_ARGUMENTS, RNG_SETTING_NAMES, read_setting
from jagslite.errors import DataError, Error

_MAX_DIMENSIONS = 32
MEANINGFUL_ATTRIBUTES = ("dim", "dimnames", "names", "levels", "class")
STORAGE_MODE = "storage mode"  # the pseudo-attribute that marks a logical vector


@dataclass(slots=True)
class RObject:
    """An R value: numbers (an array), strings (a tuple), a list of objects, or an error."""

    content: "Array | tuple[str, ...] | list[RObject] | UnreadableValueError | Error"
    attributes: "dict[str, RObject]" = field(default_factory=dict)
    by_row: bool = False

    def get_strings(self, attribute: str) -> tuple[str, ...]:
        attribute_value = self.attributes.get(attribute)
        return (
            attribute_value.content
            if attribute_value and isinstance(attribute_value.content, tuple)
            else ()
        )


Variables: TypeAlias = dict[str, RObject]


def read_variables(variables: Variables, file: str) -> Dataset:
    """Return the dataset of `variables`. A named list or a data frame contributes its entries."""
    list_names = [name for name, value in variables.items() if _is_named_list(value)]
    if len(list_names) > 1:
        raise DataError(
            f"{file} holds more than one list ({', '.join(list_names)})",
            fix="Keep the data, and each chain's initial values, in files of their own.",
        )
    dataset = Dataset()
    for name, value in variables.items():
        entries = [(name, value)]
        if isinstance(value.content, list) and len(value.get_strings("names")) == len(
            value.content
        ):
            entries = list(zip(value.get_strings("names"), value.content, strict=True))
        elif not name:
            raise DataError(
                f"{file} holds values with no names",
                fix="Save one named list or a data frame, such as `list(y = y, N = 10)`.",
            )
        for key, entry in entries:
            _add_variable(dataset, key, entry, file)
    return dataset


def _is_named_list(value: RObject) -> bool:
    has_names = isinstance(value.content, list) and "names" in value.attributes
    return has_names and "class" not in value.attributes


def _add_variable(dataset: Dataset, name: str, value: RObject, file: str) -> None:
    if not name:
        raise DataError(f"{file}: an entry of the list has no name", fix="Write `name = value`.")
    if name in RNG_SETTING_NAMES:
        dataset.settings[name] = read_setting(name, value.content)
    elif name != ".Random.seed":
        try:
            dataset.add(name, _convert_to_entry(value))
        except UnreadableValueError as error:
            dataset.add(name, DataError(f"{file}: `{name}` {error.cause}", fix=error.fix))
        except Error as error:
            dataset.add(name, error)


def _convert_to_entry(value: RObject) -> Entry:
    content, classes = value.content, set(value.get_strings("class"))
    if isinstance(content, Exception):
        raise content
    if classes & {"Date", "POSIXt"}:
        raise UnreadableValueError(*DATE_ERROR_ARGUMENTS)
    if "integer64" in classes:
        raise UnreadableValueError(
            "is of the class integer64", "Convert it with `as.numeric` in R."
        )
    if isinstance(content, list):
        raise UnreadableValueError("is a list", "Make it a vector, or a matrix padded with NA.")
    if isinstance(content, tuple):
        entry = read_cells(content)
    else:
        entry = Entry(content, value.get_strings("levels") or None)
        entry = entry._replace(is_boolean=value.get_strings(STORAGE_MODE) == ("logical",))
        codes = np.arange(1, len(entry.labels or ()) + 1)
        if entry.labels and not np.isin(content[~np.isnan(content)], codes).all():
            raise UnreadableValueError("is a factor with a code that has no level")
    values, labels = entry.values, entry.labels

    if "dim" not in value.attributes:
        if len(values) == 1 and isinstance(content, tuple) and labels:
            raise UnreadableValueError(f"is the text {labels[0][:60]!r}, not a number")
        if len(values) == 1:
            return entry._replace(values=values.reshape(()))
        names = value.get_strings("names")
        axes = [names] if len(names) == len(values) else []
        return entry._replace(axis_labels=select_axis_labels(axes))
    shape = parse_dimensions(value.attributes["dim"])
    if math.prod(shape) != len(values):
        raise UnreadableValueError(
            f"has {len(values)} values, but its dimensions {' x '.join(map(str, shape))} "
            f"need {math.prod(shape)}"
        )
    shaped = values.reshape(shape, order="C" if value.by_row else "F")
    dimension_names = _get_dimension_names(value, shape)
    return entry._replace(
        values=np.ascontiguousarray(shaped),
        column_names=dimension_names[1] if len(dimension_names) == 2 else None,
        axis_labels=select_axis_labels(dimension_names),
    )


def _get_dimension_names(value: RObject, shape: tuple[int, ...]) -> list[tuple[str, ...] | None]:
    match value.attributes.get("dimnames"):
        case RObject(list(axes)) if len(axes) == len(shape):
            return [
                x.content if isinstance(x.content, tuple) and len(x.content) == extent else None
                for x, extent in zip(axes, shape, strict=True)
            ]
    return []


def parse_dimensions(extents: RObject) -> tuple[int, ...]:
    """Return the shape that the `dim` attribute `extents` defines."""
    if isinstance(extents.content, np.ndarray) and 0 < len(extents.content) <= _MAX_DIMENSIONS:
        sizes = extents.content.tolist()
        if all(size >= 0 and size.is_integer() for size in sizes):
            shape = tuple(map(int, sizes))
            if math.prod(filter(None, shape)) < 2**48:
                return shape
    raise UnreadableValueError("has dimensions that are not possible sizes")
