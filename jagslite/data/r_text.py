"""Parses R's dump and dput output and WinBUGS lists, without evaluating them."""

import math
import re

import numpy as np

from jagslite.data.dataset import Dataset, UnreadableValueError, get_position_at_offset
from jagslite.data.number_lists import parse_number_list
from jagslite.data.r_calls import LITERAL_CONSTRUCTORS, Arguments, is_meaningful_attribute
from jagslite.data.r_objects import STORAGE_MODE, RObject, Variables, read_variables
from jagslite.data.rectangular import RECTANGULAR_HEADER, read_rectangular
from jagslite.errors import DataError, DataWarning, LimitError
from jagslite.warning_context import emit_warning

MAX_NESTING_DEPTH = 50
MAX_RANGE_VALUES = 100_000_000
"""The maximum total length of the `from:to` ranges in one file."""

_CHUNK_SIZE = 1 << 18  # characters converted at once, which bounds the memory for a long vector
_TOKEN = re.compile(
    r"""(?:\s+|\#.*)*+
    (?: (?P<number> 0[xX][0-9a-fA-F]+(?:\.[0-9a-fA-F]*)?(?:[pP][-+]?[0-9]+)?+
                 | (?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?+ )L?(?![\w.])
      | (?P<name> \.\s+(?:Dim|Data)\b | (?:[^\W\d]|\.)[\w.]* )
      | (?P<quoted> "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' | `[^`]*` )
      | (?P<mark> <-|\S|\Z ) )""",
    re.VERBOSE,
)
_CONSTANTS = {"TRUE": 1.0, "T": 1.0, "FALSE": 0.0, "F": 0.0, "Inf": math.inf} | dict.fromkeys(
    ["NA", "NaN", "NA_real_", "NA_integer_", "NA_character_"], math.nan
)
# How `dump` starts an object that is not data, such as a function or an S4 object.
_OPAQUE_CALLS = ("function", "quote", "expression", "pairlist", "new", "as.raw", "as.pairlist")
_OPAQUE_VALUE = re.compile(  # an environment, a pointer or a complex number
    r"<[a-z][^<>\n]*>|-?[0-9][\w.+-]*(?: [-+] [0-9][\w.+-]*)?(?<=[0-9])i\b|NA_complex_"
)
_FORMULA_START = re.compile(r"[\w.]*+ *~")
_NOT_DATA = "is an R object that is not a vector or an array of real numbers"
_LOGICAL_VECTOR = re.compile(r"c\([\s,]*+(?:NA[\s,]*+)*+(?:(?:TRUE|FALSE|T|F|NA)[\s,]*+)++\)")
_COMMENT = re.compile("#.*")
# What R's `dput` writes in a list, and WinBUGS cannot read.
_R_ONLY_SYNTAX = re.compile(r"""[:"'`]|L(?<=[0-9]L)(?=\s*[,)])|structure\((?=c\(|list\()""")
_LITERALS_ONLY = "A data file is read, never run. Write the result out, or pass it from Python."


def read_r_text(text: str, file: str, by_row: bool | None = None) -> Dataset:
    """Return the dataset of `name <- value` lines, or of one `list(...)`.

    `by_row` sets the fill order of every `structure(...)`, which otherwise follows its spelling.
    """
    parser = _Parser(text, file)
    parser.by_row = by_row
    return parser.parse_file()


def read_r_lists(text: str, file: str) -> list[Dataset]:
    """Return a dataset for each of several bare lists, or for each list in an unnamed list."""
    parser = _Parser(text, file, allows_several_lists=True)
    last = parser.parse_file()
    return [*parser.earlier_datasets, last]


class _Parser:
    """A recursive-descent parser. `kind`, `token` and `start` describe the lookahead token."""

    def __init__(self, text: str, file: str, allows_several_lists: bool = False) -> None:
        self.allows_several_lists = allows_several_lists
        self.earlier_datasets: list[Dataset] = []
        self.text, self.file = text, file
        self.kind, self.token, self.start, self.end = "", "", 0, 0
        self.call_stack: list[str] = []
        self.range_value_count = 0.0
        self.is_assignment = False
        self.by_row: bool | None = None
        self.advance_token()

    def advance_token(self) -> str:
        """Consume the lookahead token and return it."""
        consumed_token = self.token
        match = _TOKEN.match(self.text, self.end)
        assert match and match.lastgroup
        self.kind, self.end = match.lastgroup, match.end()
        self.token, self.start = match[self.kind], match.start(self.kind)
        return consumed_token

    def build_error(self, cause: str, fix: str = "", offset: int | None = None) -> DataError:
        offset = self.start if offset is None else offset
        return DataError(cause, get_position_at_offset(self.text, offset, self.file), fix)

    def emit_warning_at(self, message: str, offset: int) -> None:
        position = get_position_at_offset(self.text, offset, self.file)
        emit_warning(f"{position}: {message}", DataWarning)

    def parse_file(self) -> Dataset:
        variables: Variables = {}
        while self.token:
            if self.token == ";" or ("" in variables and self.token in ")]}"):
                self.advance_token()  # WinBUGS reads no further than the end of a list
            elif self.allows_several_lists and "" in variables and self.token in (",", "list"):
                if self.token == "list":
                    self.earlier_datasets.append(self.build_dataset(variables))
                    variables = {}
                else:
                    self.advance_token()
            elif self.text.startswith("[", self.end) and RECTANGULAR_HEADER.match(
                self.text, self.start
            ):
                dataset = read_variables(variables, self.file)
                dataset.merge(read_rectangular(self.text, self.file, self.start))
                return dataset
            else:
                self.parse_statement(variables)
        if self.allows_several_lists and len(variables) == 1:
            (value,) = variables.values()
            entries = value.content if isinstance(value.content, list) else []
            if (
                entries
                and not any(value.get_strings("names"))
                and all(isinstance(entry.content, list) for entry in entries)
            ):
                self.earlier_datasets += [read_variables({"": x}, self.file) for x in entries[:-1]]
                return read_variables({"": entries[-1]}, self.file)
        return self.build_dataset(variables)

    def build_dataset(self, variables: Variables) -> Dataset:
        dataset = read_variables(variables, self.file)
        if "" in variables and not _R_ONLY_SYNTAX.search(_COMMENT.sub("", self.text)):
            dataset.winbugs_formats.append("a bare WinBUGS `list(...)`")
        return dataset

    def parse_statement(self, variables: Variables) -> None:
        start, kind = self.start, self.kind
        if kind not in ("name", "quoted"):
            raise self.build_unexpected_token_error("`name <- value`")
        name = _unquote_token(self.advance_token())
        self.is_assignment = self.token != "("
        if self.token == "(":
            name, value = "", self.parse_call(name, start)
            if name in variables or (variables and isinstance(value.content, list)):
                fix = "Keep the data, and each chain's initial values, in files of their own."
                raise self.build_error("this list follows other values", fix, start)
            variables[name] = value
        elif self.token == "$" and name in variables:
            self.advance_token()
            self.parse_list_assignment(variables[name], start)
        elif self.token in ("<-", "="):
            self.advance_token()
            value = self.parse_value()
            if name in variables:
                self.emit_warning_at(
                    f"`{name}` is given again, and this later value is used", start
                )
            variables[name] = value
        elif self.token in ("[", "$"):
            raise self.build_error(f"this line changes a part of `{name}`", _LITERALS_ONLY, start)
        else:
            fix = "Write `name <- value`, or start the line with `#` if it is a title or a note."
            raise self.build_error(f"`{name}` is not followed by `<-`", fix, start)

    def parse_list_assignment(self, list_object: RObject, start: int) -> None:
        """Parse `data$N <- 3`. A value that one line computes makes only that entry unreadable."""
        name, names = _unquote_token(self.advance_token()), list_object.get_strings("names")
        entries = list_object.content
        if self.advance_token() not in ("<-", "=") or not isinstance(entries, list) or not names:
            raise self.build_error("this line changes a part of a value", _LITERALS_ONLY, start)
        value_start = self.start
        try:
            value = self.parse_value()
        except DataError as error:
            line = self.text[value_start:].partition("\n")[0]
            if not re.fullmatch(r"[\w.]+\([^()#;]*\)\s*(#.*)?", line):
                raise
            value = RObject(error)
            self.end = value_start + len(line)
            self.call_stack.clear()
            self.advance_token()
        entries_by_name = dict(zip(names, entries, strict=False)) | {name: value}
        list_object.content, list_object.attributes["names"] = (
            list(entries_by_name.values()),
            RObject(tuple(entries_by_name)),
        )

    def parse_value(self) -> RObject:
        start = self.start
        value = self.parse_operand()
        if self.token == ":":
            self.advance_token()
            value = self.build_range(value, self.parse_operand(), start)
        if self.token in ("+", "-", "*", "/", "^", "%", "[", "$", "<", ">", "|", "&"):
            raise self.build_error(
                f"this line computes a value with `{self.token}`", _LITERALS_ONLY
            )
        return value

    def parse_operand(self) -> RObject:
        if opaque := _OPAQUE_VALUE.match(self.text, self.start):
            self.end = opaque.end()
            self.advance_token()
            return RObject(UnreadableValueError(_NOT_DATA))
        if _FORMULA_START.match(self.text, self.start):
            return self.skip_expression(self.start)
        sign = self.advance_token() if self.token in ("-", "+", "−") else ""
        kind, start = self.kind, self.start
        if kind == "number" or self.token in _CONSTANTS:
            token = self.advance_token()
            number = _parse_number(token) if kind == "number" else _CONSTANTS[token]
            return RObject(np.array([-number if sign in ("-", "−") else number]))
        if kind == "mark" or (sign and kind == "quoted"):
            raise self.build_unexpected_token_error("a value")
        token = self.advance_token()
        if kind == "quoted" and token[0] != "`":
            return RObject((_unquote_token(token),))
        if self.token == "(" and token in _OPAQUE_CALLS:
            return self.skip_expression(start)
        if self.token == "(" and not sign:
            return self.parse_call(token, start)
        if token == "NULL":
            return RObject(np.empty(0))
        raise self.build_error(f"this line computes a value from `{token}`", _LITERALS_ONLY, start)

    def build_range(self, first: RObject, last: RObject, start: int) -> RObject:
        low, high = _get_finite_scalar(first), _get_finite_scalar(last)
        if low is None or high is None:
            raise self.build_error("a range needs a number at each end", offset=start)
        self.range_value_count += abs(high - low)
        if self.range_value_count > MAX_RANGE_VALUES:
            cause = f"the ranges of this file expand to more than {MAX_RANGE_VALUES:,} values"
            raise LimitError(cause, get_position_at_offset(self.text, start, self.file))
        steps = np.arange(int(abs(high - low) + 1e-10) + 1, dtype=np.float64)
        return RObject(low + steps if high >= low else low - steps)

    def parse_call(self, function: str, start: int) -> RObject:
        if function not in LITERAL_CONSTRUCTORS:
            raise self.build_error(
                f"this line computes with `{function}(...)`", _LITERALS_ONLY, start
            )
        if len(self.call_stack) >= MAX_NESTING_DEPTH:
            cause = f"values nest more than {MAX_NESTING_DEPTH} deep"
            raise LimitError(cause, get_position_at_offset(self.text, start, self.file))
        self.call_stack.append(function)
        arguments = self.parse_arguments(try_bulk_parsing=function == "c")
        self.call_stack.pop()
        try:
            value = LITERAL_CONSTRUCTORS[function](arguments)
        except UnreadableValueError as error:
            raise self.build_error(f"`{function}(...)` {error.cause}", error.fix, start) from None
        if function == "c" and _LOGICAL_VECTOR.match(self.text, start):
            value.attributes[STORAGE_MODE] = RObject(("logical",))
        if function == "structure" and self.by_row is not None:
            value.by_row |= self.by_row
        elif function == "structure" and any(name == ".Data" for name, _ in arguments):
            self.resolve_fill_order(value, start)
        return value

    def resolve_fill_order(self, value: RObject, start: int) -> None:
        """Set `value.by_row`: WinBUGS fills `.Data =` by row, and R and JAGS by column."""
        value.by_row = "list" in self.call_stack
        extents = value.attributes.get("dim", RObject(())).content
        if self.is_assignment and isinstance(extents, np.ndarray) and (extents > 1).sum() > 1:
            order = "by row, as WinBUGS does" if value.by_row else "by column, as JAGS and R do"
            self.emit_warning_at(
                f"`.Data =` is WinBUGS's spelling, but `<-` is R's. The array was filled {order}. "
                "To state the order, write `matrix(c(...), nrow = ..., byrow = TRUE)` or FALSE.",
                start,
            )

    def parse_arguments(self, try_bulk_parsing: bool) -> Arguments:
        """Parse the arguments from the lookahead `(` to its matching `)`."""
        opening_offset, arguments = self.start, []
        bulk_offset = 0 if try_bulk_parsing else len(self.text)
        while True:
            # The next token is the `(` or a comma, and self.end lies just past it.
            numbers = None
            if self.end > bulk_offset:
                bulk_offset = self.find_chunk_end()
                numbers = parse_number_list(self.text[self.end : bulk_offset])
            if numbers is not None:
                arguments.append(("", RObject(numbers)))
                self.end = bulk_offset
                self.advance_token()
            else:
                self.advance_token()
                if self.token != ")" or arguments:
                    arguments.append(self.parse_argument(opening_offset))
            if self.token == ")":
                self.advance_token()
                return arguments
            if self.token != ",":
                if self.kind == "mark" and self.token:
                    raise self.build_unexpected_token_error("a comma or `)`")
                if self.token and not re.match(r"\s*<-", self.text[self.end : self.end + 20]):
                    raise self.build_error(f"a comma is missing before `{self.token}`")
                raise self.build_error(
                    "this `(` is never closed", "Is the file truncated?", opening_offset
                )

    def find_chunk_end(self) -> int:
        limit = self.end + _CHUNK_SIZE
        closing_offset = self.text.find(")", self.end, limit)
        return (
            closing_offset
            if closing_offset >= 0
            else max(self.text.rfind(",", self.end, limit), self.end)
        )

    def parse_argument(self, opening_offset: int) -> tuple[str, RObject]:
        if not self.token:
            raise self.build_error(
                "this `(` is never closed", "Is the file truncated?", opening_offset
            )
        if self.token in (",", ")"):
            raise self.build_error(
                "a value is missing here", "Write NA, or delete the extra comma."
            )
        if self.kind in ("name", "quoted"):
            next_match = _TOKEN.match(self.text, self.end)
            if next_match and next_match["mark"] == "=":
                name = _unquote_token(self.advance_token())
                self.advance_token()
                if self.call_stack[-1] == "structure" and not is_meaningful_attribute(name):
                    return name, self.skip_expression(self.start)
                return name, self.parse_value()
        return "", self.parse_value()

    def skip_expression(self, start: int) -> RObject:
        """Skip an R expression that is not data, and return an unreadable object in its place.

        The expression ends at a comma or a closing bracket that is not nested. Outside a call it
        also ends with a line, unless an operator or the parameters of a function end that line.
        """
        depth, is_complete = 0, False
        awaits_body = self.text.startswith("function", start)
        while self.token and (depth or self.token not in (",", ";", ")", "]", "}")):
            depth += (self.token in ("(", "[", "{")) - (self.token in (")", "]", "}"))
            is_complete = not depth and (self.kind != "mark" or self.token in (")", "]", "}"))
            if is_complete and awaits_body:
                is_complete = awaits_body = False
            previous_end = self.end
            self.advance_token()
            if is_complete and not self.call_stack and "\n" in self.text[previous_end : self.start]:
                break
        if depth:
            raise self.build_error("a bracket is never closed", "Is the file truncated?", start)
        return RObject(UnreadableValueError(_NOT_DATA))

    def build_unexpected_token_error(self, expected: str) -> DataError:
        if not self.token:
            offset = len(self.text.rstrip())
            return self.build_error(f"the file ends where {expected} should be", offset=offset)
        fix = {
            ",": "Decimals take a point, and several values go inside `c(...)`.",
            "\ufffd": "Save the file again as UTF-8.",
            **dict.fromkeys("“”‘’", "Use ASCII quotation marks."),
            **dict.fromkeys("\"'`", "This quotation mark is never closed."),
        }.get(self.token, "")
        return self.build_error(f"{self.token[:40]!r} was found where {expected} should be", fix)


def _parse_number(token: str) -> float:
    if token[:2] not in ("0x", "0X"):
        return float(token)
    try:
        return float.fromhex(token)
    except OverflowError:
        return math.inf


def _get_finite_scalar(value: RObject) -> float | None:
    content = value.content
    if isinstance(content, np.ndarray) and len(content) == 1 and math.isfinite(content[0]):
        return float(content[0])
    return None


def _unquote_token(token: str) -> str:
    if not token.startswith(('"', "'", "`")):
        return "".join(token.split())  # WinBUGS allows white space in `. Dim`
    if "\\" not in token:
        return token[1:-1]
    return re.sub(r"\\(u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|.)", _decode_escape, token[1:-1])


def _decode_escape(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(int(code[1:], 16)) if len(code) > 1 else {"n": "\n", "t": "\t"}.get(code, code)
