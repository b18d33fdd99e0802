"""Vectorised parsing of a comma-separated list of R numbers."""

import numpy as np

from jagslite.data.dataset import Array

_WHITESPACE = b" \t\n"
_REPLACEMENTS = [
    (b"L", b"L,", b","),
    (b"_", b"NA_real_", b"NA"),
    (b"_", b"NA_integer_", b"NA"),
    (b"N", b"NA", b"nan"),
    (b"T", b"TRUE", b" 1 "),
    (b"F", b"FALSE", b" 0 "),
]
_MIN_VECTORIZED_LENGTH = 400  # characters; below this, setting up arrays costs more than it saves
_MAX_EXACT_DIGITS = 15
_POWERS_OF_TEN = np.array([float(10**power) for power in range(_MAX_EXACT_DIGITS + 1)])


def parse_number_list(text: str) -> Array | None:
    """Return the numbers of `text` such as `1, 2.5, NA, 3L`, or None if it has other tokens."""
    encoded = text.encode(errors="replace") + b","
    for marker, literal, replacement in _REPLACEMENTS:
        if marker in encoded:
            encoded = encoded.replace(literal, replacement)
    if b"_" in encoded:  # Python would read 1_0 as 10
        return None
    try:
        values = _parse_short_decimals(encoded) if len(encoded) > _MIN_VECTORIZED_LENGTH else None
        return np.array(encoded[:-1].split(b","), np.float64) if values is None else values
    except (ValueError, DeprecationWarning):
        return None


def _parse_short_decimals(encoded: bytes) -> Array | None:
    """Parse 12.5 as 125 / 10, which is several times faster than the general conversion.

    The result is exact: both integers fit in a float, and division rounds correctly. Returns None
    unless every number is a decimal of at most `_MAX_EXACT_DIGITS` digits.
    """
    if (
        encoded.count(b",", 0, _MIN_VECTORIZED_LENGTH) * (_MAX_EXACT_DIGITS + 2)
        < _MIN_VECTORIZED_LENGTH
    ):
        return None
    compact = encoded.translate(None, _WHITESPACE)
    if compact.translate(None, b"0123456789,.-"):
        return None
    characters = np.frombuffer(b"," + compact, np.uint8)
    commas = np.flatnonzero(characters == ord(","))
    ends = commas[1:]
    if (ends - commas[:-1]).max() > _MAX_EXACT_DIGITS + 1 or characters[ends - 1].min() < ord("0"):
        return None
    raw_characters = np.frombuffer(encoded, np.uint8)
    if (
        ((raw_characters[:-1] == ord(".")) | (raw_characters[:-1] == ord("-")))
        & (raw_characters[1:] < ord("0"))
    ).any():
        return None

    # The appended 0 detects a silent stop at invalid input, as in older versions of NumPy.
    integers = np.fromstring(encoded.replace(b".", b"") + b"0", np.int64, sep=",")
    if len(integers) != len(commas):
        return None
    values = integers[:-1].astype(np.float64)
    if b"." in compact:
        marks = np.flatnonzero((characters == ord(",")) | (characters == ord(".")))
        ranks = np.flatnonzero(characters[marks] == ord("."))
        points, next_marks = marks[ranks], marks[ranks + 1]
        if characters[next_marks].max() != ord(","):
            return None
        value_indices = ranks - np.arange(
            1, len(ranks) + 1
        )  # the commas that come before each point
        values[value_indices] /= _POWERS_OF_TEN[next_marks - points - 1]
    return values
