"""The in-memory representation of data and initial values."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jagslite.errors import DataError, Error, Position

Array: TypeAlias = NDArray[np.float64]
AxisLabels: TypeAlias = tuple[tuple[str, ...] | None, ...]  # for each dimension of an array
Setting: TypeAlias = str | int | tuple[int, ...]


class TextLabels(tuple[str, ...]):
    """Labels that are in alphabetical order only because the source had plain text.

    `graph.text_coding.resolve_text_coding` may change their codes. Labels in an ordinary tuple
    are explicit or already resolved, and keep their codes.
    """

    __slots__ = ()


class Entry(NamedTuple):
    """The array of one name, with its metadata. The fields are as in `Dataset`."""

    values: Array
    labels: tuple[str, ...] | None = None
    column_names: tuple[str, ...] | None = None
    is_boolean: bool = False
    axis_labels: AxisLabels | None = None


class UnreadableValueError(Exception):
    """A value cannot be converted to numbers. The reader that catches this adds its name."""

    def __init__(self, cause: str, fix: str = "", element_index: int | None = None) -> None:
        self.cause, self.fix, self.element_index = cause, fix, element_index

    def to_data_error(self, name: str, position: Position | None = None) -> DataError:
        return DataError(f"`{name}` {self.cause}", position, self.fix)


@dataclass
class Dataset:
    """Data or initial values, as `load` returns them.

    Attributes
    ----------
    values : dict of str to ndarray
        A C-contiguous float64 array for each name, with the first index outermost. NaN is missing
        and a scalar is 0-d. An array may be the caller's own, so copy it before writing to it.
    labels : dict of str to tuple of str
        For text and categories, `labels[name][k - 1]` is the label of code k. The numeric category
        309 or 309.0 has the label "309".
    settings : dict
        `.RNG.name`, `.RNG.seed` and `.RNG.state`.
    unreadable : dict of str to Error
        For each name that could not be converted to numbers, the error to raise if a model uses it.
    column_names : dict of str to tuple of str
        The column names of each matrix that came from a data frame or has R `dimnames`.
    boolean_names : set of str
        The names whose 1 and 0 were read from True and False, or from the text TRUE and FALSE.
    winbugs_formats : list of str
        The format of each file that was WinBUGS's own, which is evidence of the model's dialect.
    axis_labels : dict of str to tuple
        For each dimension of an array, the labels of its elements or None. They come from a pandas
        index or columns, xarray coordinates, R `dimnames`, or the argument `labels` of `sample`.
    group_columns : dict of str to str
        For each column of a long table that a model reduced to one value for each group, the
        column that identifies the groups.

    Notes
    -----
    A fit stores the dataset that `resolve_text_coding` returns. Its `values` and `labels` determine
    how new data are coded. For `entry = new.get_entry(name)` with labels or `is_boolean`:

    - If the fitted name has labels, use `categories.recode_entry(entry, fitted.labels[name])`.
    - If it has none, it was fitted as numbers, as a yes/no column is unless it is an index. Use
      `categories.decode_booleans(entry)`, which returns None for text that is not Boolean.
    """

    values: dict[str, Array] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    settings: dict[str, Setting] = field(default_factory=dict)
    unreadable: dict[str, Error] = field(default_factory=dict)
    column_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    boolean_names: set[str] = field(default_factory=set)
    winbugs_formats: list[str] = field(default_factory=list, compare=False)
    axis_labels: dict[str, AxisLabels] = field(default_factory=dict)
    group_columns: dict[str, str] = field(default_factory=dict)

    def copy(self) -> "Dataset":
        """Return a copy with new containers that share the arrays."""
        return Dataset(**{name: container.copy() for name, container in vars(self).items()})

    def get_entry(self, name: str) -> Entry:
        """Return the array of `name` with its metadata."""
        return Entry(
            self.values[name],
            self.labels.get(name),
            self.column_names.get(name),
            name in self.boolean_names,
            self.axis_labels.get(name),
        )

    def set_entry(self, name: str, entry: Entry) -> None:
        """Replace the array of `name` and all its metadata by `entry`."""
        self._clear_metadata(name)
        self.values[name] = entry.values
        if entry.labels is not None:
            self.labels[name] = entry.labels
        if entry.column_names is not None:
            self.column_names[name] = entry.column_names
        if entry.is_boolean:
            self.boolean_names.add(name)
        if entry.axis_labels is not None:
            self.axis_labels[name] = entry.axis_labels

    def _clear_metadata(self, name: str) -> None:
        self.labels.pop(name, None)
        self.unreadable.pop(name, None)
        self.column_names.pop(name, None)
        self.boolean_names.discard(name)
        self.axis_labels.pop(name, None)

    def add(self, name: str, entry: Entry | Error, position: Position | None = None) -> None:
        """Add `entry` under `name`. A name with two different values becomes unreadable."""
        if name in self.unreadable:
            return
        if isinstance(entry, Entry) and self._has_conflict(name, entry):
            entry = _build_conflict_error(name, position)
        if isinstance(entry, Error):
            self._clear_metadata(name)
            self.values.pop(name, None)
            self.unreadable[name] = entry
            return
        labels = self.labels.get(name) if entry.labels is None else entry.labels
        column_names = entry.column_names or self.column_names.get(name)
        axis_labels = entry.axis_labels or self.axis_labels.get(name)
        self.set_entry(
            name, Entry(entry.values, labels, column_names, entry.is_boolean, axis_labels)
        )

    def merge(self, other: "Dataset") -> None:
        """Add the names of `other`. A value in one dataset replaces an error in the other."""
        for name in other.values:
            entry = other.get_entry(name)
            if self._has_conflict(name, entry):
                raise _build_conflict_error(name)
            self.unreadable.pop(name, None)
            self.add(name, entry)
        self.winbugs_formats += other.winbugs_formats
        for name, setting in other.settings.items():
            if self.settings.setdefault(name, setting) != setting:
                raise _build_conflict_error(name)
        for name, error in other.unreadable.items():
            if name not in self.values:
                self.unreadable.setdefault(name, error)

    def _has_conflict(self, name: str, entry: Entry) -> bool:
        if name not in self.values:
            return False
        existing_values, labels = self.values[name], self.labels.get(name)
        is_equal = np.array_equal(
            np.atleast_1d(existing_values), np.atleast_1d(entry.values), equal_nan=True
        )
        return not is_equal or bool(labels and entry.labels and labels != entry.labels)


def _build_conflict_error(name: str, position: Position | None = None) -> DataError:
    return DataError(
        f"`{name}` is given twice, with different values", position, "Rename or remove one of them."
    )


def get_position_at_offset(text: str, offset: int, file: str | None) -> Position:
    """Return the line and column of the character `offset` in `text`."""
    line = text.count("\n", 0, offset) + 1
    return Position(text, line, offset - text.rfind("\n", 0, offset), file)
