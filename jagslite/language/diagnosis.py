"""Converts a parser failure to a syntax error with its probable cause and a fix."""

import itertools
import re
import unicodedata
from collections.abc import Collection

from jagslite.errors import ModelSyntaxError
from jagslite.language.extensions import IFELSE_HINT
from jagslite.language.lexer import UNKNOWN, Token

_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_MODEL_BLOCK_HINT = "Put the relations inside `model { ... }`."
_SEPARATE_DATA_HINT = "Keep only `model { ... }` in the model, and pass the data separately."

# Patterns for the text at the rejected token: (pattern, cause, fix).
_ERROR_PATTERNS = [
    (r"[\x00\ufffd]", "the file is not UTF-8 text", "Save it again as UTF-8."),
    (r"/\*", "this comment is never closed", "End it with `*/`."),
    (r"%_%", "`%_%` belongs to R2jags, not to the model", "Delete it."),
    (r"%", "`%` is not an operator", "Write `%%` for a remainder, or `#` for a comment."),
    (r"\$", "`$` does not select a column here", "Pass each column as data, and use its name."),
    (
        r"[\"'“”‘’`]",
        "a model cannot contain quoted text",
        "Code categories as 1, 2, ... in the data.",
    ),
    (r"[0-9.]+L\b", "a number takes no `L`", "Delete it."),
    (r"[0-9.]+[dD][+-]?[0-9]", "an exponent is written with `e`", "Write 1e-3, not 1d-3."),
    (r"[0-9.]+[A-Za-z]", "this is neither a number nor a name", "To multiply, write `*`."),
    (r"[0-9]*\.[0-9]*\.", "this number has two decimal points", "Is a comma missing?"),
    (r"[._]+[A-Za-z]", "a name must start with a letter", "Rename it."),
    (r"in\b(?!\s*[\w(])", "`in` is a reserved word", "Rename the node."),
]


def diagnose_syntax_error(
    consumed: list[Token], remaining: list[Token], expected: Collection[str]
) -> ModelSyntaxError:
    """Return the error for a parser that accepted `consumed` and rejected `remaining[0]`."""
    tokens = consumed + remaining
    if ("parameters", "{") in itertools.pairwise(token.value for token in tokens):
        fix = "jagslite reads the BUGS language of JAGS."
        return ModelSyntaxError("this looks like a Stan program", tokens[0].position, fix)
    open_brackets = _find_open_brackets(consumed)
    if not remaining:
        if open_brackets:
            return _build_unclosed_error(open_brackets[-1], consumed)
        return ModelSyntaxError(
            "there is no `model { ... }` block", consumed[-1].position, _MODEL_BLOCK_HINT
        )
    if not open_brackets and "\0" not in remaining[0].position.text:
        return _diagnose_outside_blocks(consumed, remaining)
    return (
        _diagnose_foreign_construct(consumed, remaining, open_brackets)
        or _match_error_patterns(remaining[0])
        or _diagnose_brackets(consumed, remaining, open_brackets)
        or _diagnose_unexpected_token(consumed, remaining[0], open_brackets, expected)
    )


def _find_open_brackets(tokens: list[Token]) -> list[Token]:
    open_brackets = []
    for token in tokens:
        if token.value in _CLOSING_BRACKETS:
            open_brackets.append(token)
        elif token.value in _CLOSING_BRACKETS.values() and open_brackets:
            open_brackets.pop()
    return open_brackets


def _count_unclosed(open_bracket: str, tokens: list[Token]) -> int:
    """Return the count of `open_bracket` in `tokens` minus the count of its closing bracket."""
    return sum(
        (token.value == open_bracket) - (token.value == _CLOSING_BRACKETS[open_bracket])
        for token in tokens
    )


def _get_indentation(token: Token, lines: list[str]) -> int:
    line = lines[token.position.line - 1].expandtabs()
    return len(line) - len(line.lstrip())


def _build_unclosed_error(open_bracket: Token, tokens: list[Token]) -> ModelSyntaxError:
    if open_bracket.value == "{":
        # An inner block without its `}` consumes the outer one; indentation identifies it.
        lines, open_brackets = open_bracket.position.text.split("\n"), []
        for token in tokens:
            if token.value == "{":
                open_brackets.append(token)
            elif token.value == "}" and open_brackets:
                inner = open_brackets.pop()
                if _get_indentation(token, lines) < _get_indentation(inner, lines):
                    open_bracket = inner
                    break
    return ModelSyntaxError(
        f"this `{open_bracket.value}` is never closed",
        open_bracket.position,
        f"Add the missing `{_CLOSING_BRACKETS[open_bracket.value]}`.",
    )


def _diagnose_outside_blocks(consumed: list[Token], remaining: list[Token]) -> ModelSyntaxError:
    unexpected, tokens = remaining[0], consumed + remaining
    token_values = {token.value for token in tokens}
    if unexpected.value in ("inits", "monitor") and _count_unclosed("{", remaining) > 0:
        return _build_unclosed_error(next(t for t in remaining if t.value == "{"), remaining)
    if unexpected.value == ")" and "nimbleCode" in unexpected.position.text and remaining[1:]:
        fix = "Keep only `nimbleCode({ ... })`, and pass the constants and data as `data`."
        return ModelSyntaxError("there is R code around the model", remaining[1].position, fix)
    if (
        any(token.value == "list" and token.position.column == 1 for token in remaining)
        or unexpected.value == "list"
    ):
        cause, fix = "a `list(...)` of data or initial values is in the model", _SEPARATE_DATA_HINT
    elif unexpected.value in ("const", "inits") or (
        consumed and consumed[-1].type == "DATA" and "in" in token_values
    ):
        cause = "this is a header of BUGS 0.5, which names constants and data files"
        fix = "Delete the `const`, `data` and `inits` lines, and pass their values as data."
    elif unexpected.value == "}":
        cause, fix = "this `}` closes nothing", "Delete it, or add the `{` that it belongs to."
    elif consumed and _count_unclosed("{", tokens) < 0:
        last_token = consumed[-1]
        if last_token.value == "}":
            cause, fix = "this `}` ends the model early", "Delete a `}`, or add a missing `{`."
            return ModelSyntaxError(cause, last_token.position, fix)
        cause, fix = f"a `{{` is missing before `{unexpected.value}`", _MODEL_BLOCK_HINT
    elif not token_values & {"model", "function", "nimbleCode"}:
        cause, fix = "the text does not start with `model {`", _MODEL_BLOCK_HINT
    elif unexpected.type == "MODEL":
        cause, fix = "there is a second model", "Keep one `model { ... }` in a file."
    elif token_values & {'"', "'", "function", "library", "nimbleCode"}:
        cause, fix = "there is R code around the model", _SEPARATE_DATA_HINT
    else:
        cause = f"`{unexpected.value}` is outside `model {{ ... }}`"
        fix = "Move it inside the braces, or start the line with `#` to make it a comment."
    return ModelSyntaxError(cause, unexpected.position, fix)


def _diagnose_foreign_construct(
    consumed: list[Token], remaining: list[Token], open_brackets: list[Token]
) -> ModelSyntaxError | None:
    """Return the error for syntax from R or another language, or None if there is none."""
    if len(consumed) < 2:
        return None
    unexpected, last_token = remaining[0], consumed[-1]
    next_value = remaining[1].value if len(remaining) > 1 else ""
    is_in_expression = bool(open_brackets) and open_brackets[-1].value != "{"
    for token in [*consumed, unexpected]:
        is_keyword = token.type in ("IF", "_ELSE") and token is not unexpected
        if (
            token.value in ("if", "else", "while")
            and token.position.line == last_token.position.line
            and not is_keyword
        ):
            cause = f"`{token.value}` is not allowed here"
            return ModelSyntaxError(cause, token.position, IFELSE_HINT)

    pair = (last_token.value, unexpected.value)
    if (
        last_token.value == "for"
        or (unexpected.type == "IN" and consumed[-2].value == "(")
        or (len(consumed) > 2 and consumed[-3].type == "FOR" and unexpected.type != "IN")
    ):
        cause, fix = "this loop is misspelt", "Write it as `for (i in 1:N) { ... }`."
    elif (
        unexpected.value in ("<-", "=")
        and is_in_expression
        and _count_unclosed(open_brackets[-1].value, consumed + remaining) <= 0
    ):
        cause = f"`{unexpected.value}` is not allowed inside an expression"
        fix = "To compare, write `==`." if unexpected.value == "=" else "To compare, write `< -`."
    elif unexpected.value == "<" and next_value in ("-", "<-") and not is_in_expression:
        cause, fix = "the arrow is broken", "Write `<-`, with nothing in between."
    elif pair == ("-", ">") or (unexpected.value, next_value) == ("-", ">"):
        cause, fix = "there is no `->`", "Write `name <- value`."
    elif pair == ("/", "/") or (unexpected.value, next_value) == ("/", "/"):
        cause, fix = "`//` does not start a comment", "Use `#`."
    elif pair == ("]", "[") or pair == ("[", "["):
        cause, fix = "an element takes one pair of square brackets", "Write `x[i, j]`."
    elif pair == ("data", "{") and _count_unclosed("{", consumed + remaining) <= 0:
        cause, fix = "the data block is inside another block", "Move it above `model`."
    elif unexpected.value == "!":
        cause, fix = "`!` needs parentheses here", "Write `(!x)`. For a factorial, see `logfact`."
    elif unexpected.type == "BOUNDS":
        cause = f"`{unexpected.value}(` can only follow a distribution, once"
        fix = "Write `x ~ dnorm(0, 1) T(lower, upper)`. Indices take square brackets."
    elif unexpected.type == "COMPARISON" and _is_after_operator("COMPARISON", consumed):
        cause, fix = "comparisons cannot be chained", "Write `a < b && b < c`."
    elif unexpected.value == ":" and _is_after_operator(unexpected.type, consumed):
        cause, fix = "a range has only two ends", "For a step, compute the index from a counter."
    elif (
        is_in_expression
        and unexpected.value in ",)"
        and _get_callee(consumed, open_brackets[-1]).type == "BOUNDS"
    ):
        cause, fix = "bounds take exactly one comma", "Write `T(lower, upper)`, `T(0,)` or `T(,1)`."
    else:
        return None
    return ModelSyntaxError(cause, unexpected.position, fix)


def _get_callee(consumed: list[Token], open_bracket: Token) -> Token:
    return consumed[consumed.index(open_bracket) - 1]


def _is_after_operator(kind: str, consumed: list[Token]) -> bool:
    """Return whether an operator of this `kind` precedes, at this depth of the expression."""
    depth = 0
    for token in reversed(consumed if consumed[-1].type != kind else []):
        depth += (token.value in ")]") - (token.value in "([")
        if token.value in ("<-", "=", "{", "}", "~"):
            break
        if token.type == kind and depth <= 0:
            return True
    return False


def _match_error_patterns(unexpected: Token) -> ModelSyntaxError | None:
    position = unexpected.position
    rest_of_line = position.text.split("\n")[position.line - 1][position.column - 1 :]
    for pattern, cause, fix in _ERROR_PATTERNS:
        if re.match(pattern, rest_of_line):
            return ModelSyntaxError(cause, position, fix)
    if unexpected.type != UNKNOWN:
        return None
    name = unicodedata.name(unexpected.value, "a control character").lower()
    return ModelSyntaxError(
        f"the character {unexpected.value!r} ({name}) cannot be used outside a comment",
        position,
        "Names are made of the letters A to Z, digits, `.` and `_`.",
    )


def _diagnose_brackets(
    consumed: list[Token], remaining: list[Token], open_brackets: list[Token]
) -> ModelSyntaxError | None:
    if not open_brackets:
        return None
    unexpected, open_bracket, tokens = remaining[0], open_brackets[-1], consumed + remaining
    if open_bracket.value == "{" and unexpected.value in ")]":
        return ModelSyntaxError(
            f"this `{unexpected.value}` closes nothing",
            unexpected.position,
            "Delete it, or add the opening bracket.",
        )
    if unexpected.value in ")]" and unexpected.value != _CLOSING_BRACKETS[open_bracket.value]:
        return _build_unclosed_error(open_bracket, tokens)
    if _count_unclosed(open_bracket.value, tokens[consumed.index(open_bracket) :]) > 0 and (
        open_bracket.value != "{" or consumed[-1].value in ("model", "data")
    ):
        return _build_unclosed_error(open_bracket, tokens)
    return None


def _diagnose_unexpected_token(
    consumed: list[Token], unexpected: Token, open_brackets: list[Token], expected: Collection[str]
) -> ModelSyntaxError:
    if not consumed or not open_brackets:
        return _diagnose_outside_blocks(consumed, [unexpected])
    last_token, error_token = consumed[-1], unexpected
    if last_token.value == "~" or (consumed[-2].value == "~" and last_token.type == "NAME"):
        cause = "a distribution must follow `~`"
        fix = "Write `x ~ dnorm(0, 1)`, or use `<-` for a computed value."
    elif "NUMBER" in expected:
        cause = f"a value is missing between `{last_token.value}` and `{unexpected.value}`"
        fix = f"Add it, or delete the `{last_token.value}`."
    elif open_brackets[-1].value != "{":
        cause = f"`{unexpected.value}` cannot follow `{last_token.value}`"
        fix = "Is a comma or an operator missing?"
    elif unexpected.value in ("<-", "=", "~"):
        cause = f"`{unexpected.value}` needs a node of its own on its left"
        fix = "Is the relation before it unfinished? Each relation has one `<-` or `~`."
    elif _is_after_left_side(consumed):
        cause = f"`<-` or `~` must follow `{last_token.value}`"
        fix = "Only a node is allowed on the left of a relation. Is an operator or a `#` missing?"
        error_token = (
            unexpected if unexpected.position.line == last_token.position.line else last_token
        )
    else:
        cause = f"`{unexpected.value}` cannot follow `{last_token.value}`"
        fix = "Is an operator missing? A new relation starts with the name of a node."
    return ModelSyntaxError(cause, error_token.position, fix)


def _is_after_left_side(consumed: list[Token]) -> bool:
    """Return whether `consumed` ends with the left side of a relation."""
    name_index = len(consumed) - 1
    if consumed[-1].value in ")]":
        name_index = consumed.index(_find_open_brackets(consumed[:-1])[-1]) - 1
    previous = consumed[name_index - 1]
    return consumed[name_index].type == "NAME" and (
        previous.type in ("NAME", "NUMBER") or previous.value in "{};)]"
    )
