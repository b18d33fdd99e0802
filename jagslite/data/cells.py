"""Converts a column of text to numbers, or to 1-based codes with labels."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, TypeAlias

import numpy as np

from jagslite.data.dataset import Array, Entry, TextLabels, UnreadableValueError

DecimalMark: TypeAlias = Literal[".", ","]

# Among labels only these are missing: "None" or "-" can be a valid category.
_MISSING_LABELS = {"", "NA", "NaN", "nan", "#N/A", "<NA>"}
_MISSING_NUMBERS = {"", "na", "nan", "n/a", "#n/a", "<na>", "null", "."}
_KEYWORD_VALUES = {"true": 1.0, "false": 0.0, "inf": math.inf, "+inf": math.inf, "-inf": -math.inf}
_KEYWORD_VALUES |= {"infinity": math.inf, "-infinity": -math.inf} | dict.fromkeys(
    _MISSING_NUMBERS, math.nan
)

_MONTH_PATTERN = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_PATTERN = (
    rf"(?i)\d{{1,4}}([-/.])\d\d?\1\d{{2,4}}|\d+:\d\d|\d{{4}}-[01]\d$"
    rf"|\d+[-/. ]+{_MONTH_PATTERN}\b|{_MONTH_PATTERN}[-/. ]+\d+\b"
)
_NUMBER_WITH_UNIT_PATTERN = r"[-+−(<>~≤≥$€£¥'=\"\s]*\d[\d.,'’\s]*(?!st$|nd$|rd$|th$)([^\d]*)"
_CATEGORICAL_HINT = "If these are categories, pass the column as a pandas Categorical."


def _build_number_pattern(mark: DecimalMark) -> str:
    """Return the pattern of a number with the decimal `mark` and optional thousands separators."""
    other_mark = "," if mark == "." else "."
    integer_part = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{other_mark}'’ \xa0\u202f][0-9]{{3}})+"
    return rf"[-+−]?(?:(?:{integer_part})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"


_NUMBER_PATTERNS = {".": _build_number_pattern("."), ",": _build_number_pattern(",")}


def parse_number(cell: str, mark: DecimalMark) -> float | None:
    """Return the value of `cell` with the decimal `mark`: NaN if missing, None if not a number."""
    if re.fullmatch(_NUMBER_PATTERNS[mark], cell):
        return float(re.sub(rf"[^-+0-9eE{mark}]", "", cell.replace("−", "-")).replace(",", "."))
    return _KEYWORD_VALUES.get(cell.lower())


def is_value(cell: str) -> bool:
    """Return whether `cell` holds a number or a missing-value marker."""
    return bool(cell) and (
        parse_number(cell, ".") is not None or parse_number(cell, ",") is not None
    )


def infer_decimal_mark(cells: Iterable[str]) -> DecimalMark | None:
    """Return the decimal mark of the first of the `cells` that is unambiguous, as 1,5 is."""
    for cell in cells:
        if "." in cell or "," in cell:
            with_point, with_comma = (
                parse_number(cell.strip(), "."),
                parse_number(cell.strip(), ","),
            )
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else "."
    return None


def read_cells(
    cells: Sequence[str], default_mark: DecimalMark = ".", inferred_mark: DecimalMark | None = None
) -> Entry:
    """Return `cells` as numbers if all are numeric, and otherwise as codes with labels.

    1,234 and 1.234 are ambiguous. The decimal mark is taken from another cell of the column, else
    from `inferred_mark` (found in other columns), else `default_mark` is the only mark allowed.
    """
    simple_values = _parse_simple_numbers(cells, inferred_mark or default_mark)
    if simple_values is not None:
        return Entry(simple_values)

    stripped_cells = {cell: cell.strip() for cell in dict.fromkeys(cells)}
    mark = infer_decimal_mark(stripped_cells) or inferred_mark
    numbers = {
        cell: parse_number(stripped, mark or default_mark)
        for cell, stripped in stripped_cells.items()
    }
    labels: tuple[str, ...] | None = None
    if None in numbers.values():
        _check_malformed_numbers(cells, numbers)
        stripped_cells = {
            cell: unicodedata.normalize("NFKC", stripped)
            for cell, stripped in stripped_cells.items()
        }
        _check_near_duplicate_labels(cells, stripped_cells)
        labels = TextLabels(sorted(set(stripped_cells.values()) - _MISSING_LABELS))
        codes = {label: float(code) for code, label in enumerate(labels, 1)}
        numbers = {cell: codes.get(stripped, math.nan) for cell, stripped in stripped_cells.items()}
    elif mark is None:
        other_mark = "," if default_mark == "." else "."
        for cell, stripped in stripped_cells.items():
            if other_mark in stripped and stripped != ".":
                raise UnreadableValueError(
                    f"holds {stripped}, where `{other_mark}` may mark decimals or thousands",
                    "Save the column with no thousands separators, and as comma-separated "
                    "values with decimal points.",
                    cells.index(cell),
                )
    values = np.fromiter(map(numbers.__getitem__, cells), np.float64, len(cells))
    words = (
        stripped.lower()
        for stripped in stripped_cells.values()
        if stripped.lower() not in _MISSING_NUMBERS
    )
    is_boolean = labels is None and all(word in ("true", "false") for word in words)
    return Entry(values, labels, is_boolean=is_boolean and not np.isnan(values).all())


def _parse_simple_numbers(cells: Sequence[str], mark: DecimalMark) -> Array | None:
    """Return `cells` as numbers, or None if `float` cannot parse them. This is the fast path."""
    joined = "".join(cells)
    if "_" in joined or (mark == "," and "." in joined):  # Python would read 1_0 as 10
        return None
    normalized_cells = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
    for candidate_cells in (
        normalized_cells,
        ("nan" if cell in _MISSING_LABELS else cell for cell in normalized_cells),
    ):
        with suppress(ValueError):
            return np.fromiter(map(float, candidate_cells), np.float64, len(cells))
    return None


def _check_near_duplicate_labels(cells: Sequence[str], labels: dict[str, str]) -> None:
    """Raise if two labels differ only in case or spacing. Genotypes (Aa, aa) are exempt."""
    label_by_folded: dict[str, str] = {}
    for cell, label in labels.items():
        folded = " ".join(label.casefold().rstrip(".").split())
        if label in _MISSING_LABELS or re.fullmatch(r"(?:(\w)\1)+", folded):
            continue
        if label_by_folded.setdefault(folded, label) != label:
            raise UnreadableValueError(
                f"holds both {label_by_folded[folded]!r} and {label!r}",
                "Spell them alike or, if they do differ, pass the column as a pandas Categorical.",
                cells.index(cell),
            )


def _check_malformed_numbers(cells: Sequence[str], numbers: dict[str, float | None]) -> None:
    """Raise if text cells look like measurements or dates, which codes would misrepresent."""
    text_cells = [cell for cell, value in numbers.items() if value is None]

    def build_error(cell: str, description: str, fix: str) -> UnreadableValueError:
        return UnreadableValueError(
            f"holds {cell.strip()[:60]!r}, {description}", fix, cells.index(cell)
        )

    for cell in text_cells:
        if "\ufffd" in cell:
            raise build_error(cell, "which is not UTF-8 text", "Save the file again as UTF-8.")
    for cell, value in numbers.items():
        if value is not None and not math.isnan(value):
            fix = f"Correct it, or write NA if it is missing. {_CATEGORICAL_HINT}"
            raise build_error(text_cells[0], f"among numbers such as {cell.strip()}", fix)
    if any(re.match(_DATE_PATTERN, cell.strip()) for cell in text_cells):
        fix = f"Turn it into a number, such as days since the start. {_CATEGORICAL_HINT}"
        raise build_error(text_cells[0], "a date or a time", fix)
    unit_matches = [re.fullmatch(_NUMBER_WITH_UNIT_PATTERN, cell.strip()) for cell in text_cells]
    if (
        all(unit_matches)
        and len({unit[1].strip(" )") for unit in unit_matches if unit} - {""}) <= 1
    ):
        fix = f"Save the column as numbers without units. {_CATEGORICAL_HINT}"
        raise build_error(text_cells[0], "a number with a unit or a sign around it", fix)
