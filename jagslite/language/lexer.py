"""Tokenises a model into the grammar's terminals, several times faster than Lark's lexer."""

import re
from dataclasses import dataclass

from lark.common import LexerConf

from jagslite.errors import Position

UNKNOWN = "UNKNOWN"
_SECTION_KEYWORDS = {"var": "VAR", "data": "DATA", "model": "MODEL"}


@dataclass(slots=True, eq=False)
class Token:
    type: str
    value: str
    position: Position


class Lexer:
    """One regular expression made of the grammar's terminals. Other characters are UNKNOWN."""

    def __init__(self, configuration: LexerConf) -> None:
        terminals = sorted(configuration.terminals, key=lambda terminal: -terminal.priority)
        alternatives = "|".join(f"(?P<{t.name}>{t.pattern.to_regexp()})" for t in terminals)
        self._pattern = re.compile(f" ?(?:{alternatives}|(?P<{UNKNOWN}>.))")
        self._ignored = frozenset(configuration.ignore)

    def tokenize_text(self, text: str, file: str | None) -> list[Token]:
        tokens: list[Token] = []
        ignored = self._ignored
        line, last_line_end, brace_depth = 1, -1, 0
        for match in self._pattern.finditer(text):
            kind = match.lastgroup or UNKNOWN
            value, start = match[kind], match.start(kind)
            if kind in ignored:
                if "\n" in value:
                    line += value.count("\n")
                    last_line_end = start + value.rindex("\n")
                continue
            if kind == "NAME":
                if value == "in":
                    kind = "IN"
                elif value == "else" and any(token.type == "IF" for token in reversed(tokens)):
                    kind = "_ELSE"
                elif not brace_depth:
                    kind = _SECTION_KEYWORDS.get(value, kind)
            elif value in "{}":
                brace_depth += 1 if value == "{" else -1
            tokens.append(Token(kind, value, Position(text, line, start - last_line_end, file)))
        return tokens
