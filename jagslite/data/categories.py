"""Labels of categories, and conversions between labels, codes and Boolean values."""

import numbers
from collections.abc import Iterable, Sequence

import numpy as np

from jagslite.data.dataset import Array, AxisLabels, Entry

_BOOLEAN_SPELLINGS = (("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"))


def format_label(category: object) -> str:
    """Return the label of `category`. The numbers 309 and 309.0 both have the label "309"."""
    if isinstance(category, str | int):  # the abstract classes below are slow to test
        return str(category)
    if isinstance(category, numbers.Real) and not isinstance(category, numbers.Integral):
        return str(int(float(category))) if float(category).is_integer() else str(category)
    return str(category)


def select_axis_labels(axes: Iterable[Sequence[str] | None]) -> AxisLabels | None:
    """Return the labels of `axes`, without those that repeat or that only count from 0 or 1."""

    def is_informative(labels: Sequence[str]) -> bool:
        is_counter = labels[0] in ("0", "1") and all(
            label == str(number) for number, label in enumerate(labels, int(labels[0]))
        )
        return not is_counter and len(set(labels)) == len(labels)

    selected = tuple(tuple(x) if x and is_informative(x) else None for x in axes)
    return selected if any(selected) else None


def get_boolean_labels(entry: Entry) -> tuple[str, str] | None:
    """Return the labels for false and true if `entry` is Boolean (yes/no, T/F), else None."""
    if entry.is_boolean:
        return "FALSE", "TRUE"
    by_lowercase = {label.lower(): label for label in entry.labels or ()}
    if not entry.labels or len(by_lowercase) < len(entry.labels):
        return None
    for false, true in _BOOLEAN_SPELLINGS:
        if by_lowercase.keys() <= {false, true}:
            example = entry.labels[0]
            match_case = str.upper if example.isupper() else str.title
            match_case = str.lower if example.islower() else match_case
            return (
                by_lowercase.get(false, match_case(false)),
                by_lowercase.get(true, match_case(true)),
            )
    return None


def decode_booleans(entry: Entry) -> Array | None:
    """Return `entry` as 0 for false and 1 for true, or None if it is not Boolean."""
    boolean_labels = get_boolean_labels(entry)
    if boolean_labels is None:
        return None
    if entry.labels is None:
        return entry.values
    return _map_codes(entry.values, [boolean_labels.index(label) for label in entry.labels])


def recode_entry(entry: Entry, labels: Sequence[str]) -> Entry:
    """Return `entry`, which has labels or is Boolean, with the codes that `labels` defines.

    Categories that occur in `entry` but not in `labels` are appended to the labels of the result.
    Boolean categories match by truth value, so "T", "yes" and True are one category.
    """
    reference_labels = get_boolean_labels(Entry(entry.values, tuple(labels)))
    boolean_labels = reference_labels or get_boolean_labels(entry)
    if boolean_labels and (truth_values := decode_booleans(entry)) is not None:
        entry = Entry(np.asarray(truth_values + 1), boolean_labels)
    assert entry.labels is not None
    used_codes = np.unique(entry.values[~np.isnan(entry.values)])
    merged = tuple(dict.fromkeys([*labels, *(entry.labels[int(code) - 1] for code in used_codes)]))
    codes = {label: code for code, label in enumerate(merged, start=1)}
    new_codes = [codes.get(label, np.nan) for label in entry.labels]
    return Entry(_map_codes(entry.values, new_codes), merged)


def _map_codes(codes: Array, new_values: Sequence[float]) -> Array:
    """Return `new_values[code - 1]` for each of the `codes`. NaN stays NaN."""
    lookup = np.array([np.nan, *new_values])
    return np.asarray(lookup[np.nan_to_num(codes).astype(np.int64)])
