"""Replaces typographic characters, as in a model pasted from a PDF, by ASCII equivalents."""

import re

from jagslite.errors import ModelWarning, Position
from jagslite.warning_context import emit_warning

# Only characters with one possible meaning: `x²` must not become the name `x2`.
_ASCII_EQUIVALENTS = {
    **dict.fromkeys("∼˜～⁓", "~"),
    **dict.fromkeys("−–‐‑‒—", "-"),
    **dict.fromkeys("←⟵", "<-"),
    **dict.fromkeys("∗⁎×", "*"),
    **dict.fromkeys("ˆ＾", "^"),
    **dict.fromkeys("⁄∕", "/"),
    **dict.fromkeys("\xa0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", " "),
    **dict.fromkeys("\u200b\u2060\ufeff", ""),
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
    "ﬀ": "ff",
    "ﬁ": "fi",
    "ﬂ": "fl",
    "ﬃ": "ffi",
    "ﬄ": "ffl",
}


def normalize_typography(text: str, file: str | None) -> str:
    """Return `text` with typographic characters outside comments replaced, and warn if any were."""
    if text.isascii():
        return text
    first_offsets: dict[str, int] = {}

    def replace_character(match: re.Match[str]) -> str:
        if match[0] in _ASCII_EQUIVALENTS:
            first_offsets.setdefault(match[0], match.start())
        return _ASCII_EQUIVALENTS.get(match[0], match[0])

    normalized_text = re.sub(r"#.*|/\*[\s\S]*?\*/|[^\x00-\x7f]", replace_character, text)
    if first_offsets:
        line = text.count("\n", 0, min(first_offsets.values())) + 1
        changes = ", ".join(
            f"{character!r} as {_ASCII_EQUIVALENTS[character]!r}" for character in first_offsets
        )
        emit_warning(
            f"{Position(text, line, 1, file)}: the model has typeset characters, as text pasted "
            f"from a PDF does. Read {changes}.",
            ModelWarning,
        )
    return normalized_text
