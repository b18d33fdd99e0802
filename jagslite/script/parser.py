"""The parser of JAGS command scripts."""

import functools
from typing import Any, NamedTuple

import lark

from jagslite import resources
from jagslite.errors import Error, Position, format_suggestion

_OPTIONS = {
    "compile": {"nchains"},
    "parameters_in": {"chain"},
    "parameters_to": {"chain"},
    "adapt": {"by"},
    "update": {"by"},
    "monitor": {"thin", "type"},
    "monitor_clear": {"type"},
    "coda": {"stem"},
    "monitors_to": {"type"},
    "list_factories": {"type"},
    "set_factory": {"type"},
}
_INTEGER_OPTIONS = {"nchains", "chain", "by", "thin"}
_TERMINALS = {
    "COUNT": "an integer",
    "NODE": "a node",
    "WORD": "a name",
    "QUOTED": "a name in quotes",
    "_NEWLINE": "the end of the line",
}


class ScriptError(Error):
    """A command script cannot be parsed, or one of its commands fails."""


class Command(NamedTuple):
    name: str  # of its rule in the grammar
    arguments: list[str | int]
    options: dict[str, str | int]
    position: Position


def parse_script(text: str, file: str | None = None) -> list[Command]:
    """Return all commands of `text`, so that a syntax error is raised before any command runs."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n") + "\n"
    try:
        rules: list[Any] = _load_parser().parse(text).children
    except (lark.UnexpectedToken, lark.UnexpectedCharacters) as error:
        raise _build_syntax_error(error, Position(text, error.line, error.column, file)) from None
    return [
        _build_command(rule, Position(text, rule.meta.line, rule.meta.column, file))
        for rule in rules
    ]


@functools.cache
def _load_parser() -> lark.Lark:
    grammar = (resources.folder("grammar") / "script.lark").read_text(encoding="utf-8")
    return lark.Lark(grammar, parser="lalr", propagate_positions=True)


def _unquote(token: lark.Token) -> str:
    return token.strip("<>")[1:-1] if token.type == "QUOTED" else str(token)


def _build_command(rule: Any, position: Position) -> Command:
    name = str(rule.data)
    if name == "system":
        raise ScriptError(
            "`system` is not supported: a script may not run other programs", position
        )
    tokens = [part for part in rule.children if isinstance(part, lark.Token)]
    arguments = [int(token) if token.type == "COUNT" else _unquote(token) for token in tokens]
    options: dict[str, str | int] = {}
    for option in rule.find_data("option"):
        key, value = map(_unquote, option.children)
        if key not in _OPTIONS[name]:
            fix = f"It takes {' and '.join(sorted(_OPTIONS[name]))}."
            raise ScriptError(f"this command has no option `{key}`", position, fix)
        if key in _INTEGER_OPTIONS and not (value.isdecimal() and len(value) < 16 and int(value)):
            raise ScriptError(f"`{key}` must be an integer of at least 1", position)
        options[key] = int(value) if key in _INTEGER_OPTIONS else value
    return Command(name, arguments, options, position)


def _build_syntax_error(error: Any, position: Position) -> ScriptError:
    names = getattr(error, "expected", None) or error.allowed or ()
    patterns = {terminal.name: terminal.pattern for terminal in _load_parser().terminals}
    keywords = sorted(
        patterns[n].value for n in names if n in patterns and patterns[n].type == "str"
    )
    keywords = [word for word in keywords if word != "\n"]
    remaining_words = position.text.split("\n")[position.line - 1][position.column - 1 :].split()
    if remaining_words and remaining_words[0].startswith("/*"):
        return ScriptError("this comment is never closed with `*/`", position)
    if remaining_words and "initialize" in keywords:
        return ScriptError(
            f"`{remaining_words[0]}` is not a command",
            position,
            format_suggestion(remaining_words[0], keywords),
        )
    alternatives = [f"`{word}`" for word in keywords] + [
        v for k, v in _TERMINALS.items() if k in names
    ]
    return ScriptError(f"expected {' or '.join(alternatives) or 'something else'} here", position)
