"""Runs the LALR(1) table that Lark builds, about twice as fast as Lark's interactive parser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import lark

from jagslite.language.lexer import Token


class _Reduction(NamedTuple):
    length: int  # the number of symbols on the right side of the rule
    symbol: str  # the left side
    build_value: Callable[[list[Any]], Any]


class Stack(NamedTuple):
    states: list[int]
    values: list[Any]  # one for each state but the first


class Automaton:
    """The actions of each state, by symbol: the state to shift to, or a reduction."""

    def __init__(self, parser: lark.Lark) -> None:
        table: Any = parser.parse_interactive("").parser_state.parse_conf
        reductions = {
            rule: _Reduction(len(rule.expansion), str(rule.origin.name), table.callbacks[rule])
            for rule in parser.rules
        }
        self._start_state, self._end_state = table.start_state, table.end_state
        self._actions: dict[int, dict[str, Any]] = {
            state: {str(symbol): reductions.get(x, x) for symbol, (_, x) in actions.items()}
            for state, actions in table.states.items()
        }

    def create_stack(self) -> Stack:
        return Stack([self._start_state], [])

    def feed_tokens(self, stack: Stack, tokens: list[Token]) -> Any:
        """Advance `stack` by `tokens`, which end with `$END`, and return the start rule's value.

        Raises `lark.UnexpectedToken`, after which `stack` can be fed other tokens.
        """
        actions, (states, values) = self._actions, stack
        for token in tokens:
            while type(action := actions[states[-1]].get(token.type)) is _Reduction:
                length, symbol, build_value = action
                start = len(values) - length
                values[start:] = [build_value(values[start:])]
                states[start + 1 :] = [actions[states[start]][symbol]]
                if token.type == "$END" and states[-1] == self._end_state:
                    return values[-1]
            if action is None:
                expected = {symbol for symbol in actions[states[-1]] if symbol.isupper()}
                raise lark.UnexpectedToken(token, expected)  # type: ignore[no-untyped-call]
            states.append(action)
            values.append(token)
        raise AssertionError("`tokens` must end with `$END`")
