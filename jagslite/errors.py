"""The errors and warnings that jagslite raises, and the source positions they point at."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

_MAX_EXCERPT_WIDTH = 100


class Position(NamedTuple):
    """A location in the source `text` of `file`. `line` and `column` count from 1."""

    text: str
    line: int
    column: int
    file: str | None = None

    def __repr__(self) -> str:
        return f"Position(line={self.line}, column={self.column})"

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"line {self.line}"

    def format_excerpt(self) -> str:
        """Return the source line, with a caret under the column."""
        lines = self.text.split("\n")
        line = lines[min(self.line, len(lines)) - 1].replace("\t", " ").rstrip()
        start = max(len(line) - len(line.lstrip()), self.column - _MAX_EXCERPT_WIDTH + 20)
        caret = " " * max(self.column - 1 - start, 0) + "^"
        return f"    {line[start : start + _MAX_EXCERPT_WIDTH]}\n    {caret}"


class Error(Exception):
    """The base class of the errors in a model, its data or a call.

    Parameters
    ----------
    cause : str
        What is wrong.
    position : Position, optional
        Where it is in the source text. The message then shows the line.
    fix : str, optional
        A suggested correction.

    Attributes
    ----------
    cause, position, fix
        The parameters, as given.
    """

    def __init__(self, cause: str, position: Position | None = None, fix: str = "") -> None:
        super().__init__(cause, position, fix)
        self.cause, self.position, self.fix = cause, position, fix

    def __str__(self) -> str:
        message = (
            self.position and f"{self.position}: {self.cause}\n{self.position.format_excerpt()}"
        )
        return "\n".join(filter(None, [message or self.cause, self.fix]))


class ModelSyntaxError(Error):
    """The text is not in the BUGS language."""


class ModelError(Error):
    """The model, with its data, does not define a distribution that can be sampled."""


class DataError(Error):
    """Data or initial values cannot be read, or are impossible under the model."""


class LimitError(Error):
    """The model or the request exceeds a documented limit."""


class UsageError(Error):
    """An argument of a call is invalid."""


class JagsliteWarning(UserWarning):
    """The base class of every warning that jagslite emits."""


class ConvergenceWarning(JagsliteWarning):
    """The draws may not represent the posterior."""


class DataWarning(JagsliteWarning):
    """Data or initial values were not used, or look mistaken."""


class ModelWarning(JagsliteWarning):
    """The model runs as written, but may not say what was meant."""


def find_nearest_name(name: str, known_names: Iterable[str]) -> str | None:
    """Return the one of `known_names` that `name` most likely misspells, or None."""
    by_lowercase = {other.lower(): other for other in known_names}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.7)
    return by_lowercase[matches[0]] if matches else None


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a "Did you mean" sentence, or "" if none of `known_names` is close to `name`."""
    match = find_nearest_name(name, known_names)
    return f"Did you mean `{match}`?" if match else ""
