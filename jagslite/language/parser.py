"""Reads a model, from a file or from text, into a syntax tree."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any

import lark

from jagslite import resources
from jagslite.errors import (
    Error,
    LimitError,
    ModelSyntaxError,
    Position,
    UsageError,
    format_suggestion,
)
from jagslite.language.automaton import Automaton
from jagslite.language.builder import Section, TreeBuilder
from jagslite.language.diagnosis import diagnose_syntax_error
from jagslite.language.extensions import EXTENDED_OPERATORS
from jagslite.language.lexer import Lexer, Token
from jagslite.language.tree import (
    Call,
    Conditional,
    Deterministic,
    Expression,
    FunctionDefinition,
    Loop,
    ModelTree,
    Number,
    Reference,
    Statement,
    Stochastic,
)
from jagslite.language.typography import normalize_typography

MAX_NESTING_DEPTH = 150
"""The maximum depth of loops, calls, operators and indices. A chain of + and - is one level."""

_NIMBLE_HEADER = r"(library \( nimble \) )?(\S+ (<-|=) )?(nimble : : )?nimbleCode \("


def parse(model: str | os.PathLike[str], *, colon_binds_loosest: bool = False) -> ModelTree:
    """Return the syntax tree of `model`, which is a path or the text itself.

    With `colon_binds_loosest`, `a+1:b` is `(a+1):b`, as in OpenBUGS, instead of `a+(1:b)`.
    Raises `ModelSyntaxError` for invalid text, `LimitError` if it nests too deeply, and
    `UsageError` if the file cannot be read.
    """
    return parse_text(*read_model_text(model), colon_binds_loosest=colon_binds_loosest)


def read_model_text(model: str | os.PathLike[str]) -> tuple[str, str | None]:
    """Return the text of `model`, and the name of its file unless it is the text itself."""
    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"a model is a path or the model's text, not {type(model).__name__}")
    if isinstance(model, str) and _is_model_text(model):
        return model, None
    path = Path(os.path.expanduser(model))
    try:
        text = path.read_text(encoding="utf-8", errors="replace").removeprefix("\ufeff")
    except FileNotFoundError:
        fix = format_suggestion(path.name, (other.name for other in path.parent.glob("*")))
        raise UsageError(f"there is no model file `{path}`", fix=fix) from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the model file `{path}`: {error}") from None
    return text, os.fspath(model)


def parse_text(
    text: str, file: str | None = None, *, colon_binds_loosest: bool = False
) -> ModelTree:
    """Return the syntax tree of `text`. Error messages name `file` as its source."""
    text = normalize_typography(
        text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), file
    )
    parser, lexer = _load_parser_and_lexer()
    tokens = lexer.tokenize_text(text, file)
    if not tokens:
        raise ModelSyntaxError("the model is empty", Position(text, 1, 1, file))
    if colon_binds_loosest:
        for token in tokens:
            if token.type == "COLON":
                token.type = "LOOSE_COLON"
    tokens, nimble_wrapper = _unwrap_model(tokens)
    sections, repairs = _parse_tokens(parser, tokens)

    def collect_items(kind: str) -> tuple[Any, ...]:
        return tuple(item for section in sections if section.kind == kind for item in section.items)

    tree = ModelTree(text, collect_items("var"), collect_items("data"), collect_items("model"))
    tree.repairs, tree.nimble_wrapper = repairs, nimble_wrapper
    tree.is_jags_syntax = not _inspect_tree(tree)
    return tree


def _unwrap_model(tokens: list[Token]) -> tuple[list[Token], Position | None]:
    """Rewrite a bare `{ }` or `name <- nimbleCode({ })` as `model { }`.

    Returns the tokens, and the position of the `nimbleCode` if there is one.
    """
    start = next((index for index, token in enumerate(tokens) if token.value == "{"), -1)
    if start == 0:
        return [Token("MODEL", "model", tokens[0].position), *tokens], None
    if start < 2 or not re.fullmatch(_NIMBLE_HEADER, " ".join(t.value for t in tokens[:start])):
        return tokens, None
    position = tokens[start - 2].position
    end = len(tokens) - (tokens[-1].value == ";")
    end -= [token.value for token in tokens[end - 2 : end]] == ["}", ")"]
    return [Token("MODEL", "model", position), *tokens[start:end]], position


def _parse_tokens(parser: Automaton, tokens: list[Token]) -> tuple[list[Section], tuple[str, ...]]:
    """Return the sections of a model, and the phrases for `ModelTree.repairs`.

    Irregular text is examined only once the parser rejects it, so a valid model pays nothing.
    """
    end_token = Token("$END", "", tokens[-1].position)
    stack, index = parser.create_stack(), 0
    repairs: list[str] = []
    while True:
        try:
            return parser.feed_tokens(stack, [*tokens[index:], end_token]), tuple(repairs)
        except lark.UnexpectedToken as unexpected:
            token: Any = unexpected.token
            index = [*tokens, end_token].index(token)
            values = [other.value for other in tokens[index:]]
            if values[:2] == ["<", "-"] and "_ARROW" in unexpected.expected:
                repairs.append(f"`< -` on line {token.position.line}")
                tokens[index : index + 2] = [Token("_ARROW", "<-", token.position)]
            elif values and set(values) <= set("})]") and "$END" in unexpected.expected:
                repairs.append(f"the surplus `{token.value}` on line {token.position.line}")
                del tokens[index:]
            else:
                raise diagnose_syntax_error(
                    tokens[:index], tokens[index:], unexpected.expected
                ) from None


def parse_reference(text: str) -> Reference:
    """Return the reference that a monitor name such as `b` or `b[2,]` denotes."""
    try:
        tree = parse_text(f"model {{\n{text}\n<- 0 }}")
        match tree.model:
            case [Deterministic(target, Number())] if tree.is_jags_syntax and not tree.repairs:
                return target
    except Error:
        pass
    raise UsageError(
        f"`{text}` does not name a node", fix="Write a name, or a part such as `b[2,]` or `b[1:3]`."
    )


def _is_model_text(model: str) -> bool:
    return bool(re.search(r"[\n{]|<-|~\s*\w+\(|^\s*$", model)) and not os.path.isfile(model)


@functools.cache
def _load_parser_and_lexer() -> tuple[Automaton, Lexer]:
    grammar = (resources.folder("grammar") / "bugs.lark").read_text(encoding="utf-8")
    with contextlib.suppress(OSError):
        resources.get_cache_directory().mkdir(parents=True, exist_ok=True)
    # Lark rebuilds a file that is stale or damaged, and ignores one that it cannot write.
    cache_file = str(resources.get_cache_directory() / "parser.lark-cache")
    parser = lark.Lark(
        grammar, parser="lalr", lexer="basic", transformer=TreeBuilder(), cache=cache_file
    )
    return Automaton(parser), Lexer(parser.lexer_conf)


def _inspect_tree(tree: ModelTree) -> bool:
    """Return whether `tree` has a construct that JAGS lacks.

    Raises `LimitError` if `tree` is too deep for the recursive passes of the compiler.
    """
    has_extension = False
    level: list[Statement | Expression | None] = [*tree.declarations, *tree.data, *tree.model]
    for depth in range(MAX_NESTING_DEPTH + 1):
        next_level: list[Statement | Expression | None] = []
        for node in level:  # nodes of the same depth are appended during iteration
            if isinstance(node, Reference):
                next_level += node.indices or ()
            elif isinstance(node, Call):
                if len(node.arguments) == 2 and node.name in "+-":
                    level.append(node.arguments[0])
                    next_level.append(node.arguments[1])
                else:
                    next_level += node.arguments
                    if node.argument_names or node.name in EXTENDED_OPERATORS:
                        has_extension = True
            elif isinstance(node, Deterministic):
                level += node.target, node.value
            elif isinstance(node, Stochastic):
                level += node.target, node.distribution
                has_extension |= node.link is not None
                level += (node.bounds.lower, node.bounds.upper) if node.bounds else ()
            elif isinstance(node, Loop):
                next_level += node.values, *node.body
            elif isinstance(node, Conditional):
                next_level += node.condition, *node.body, *node.alternative
                has_extension = True
            elif isinstance(node, FunctionDefinition):
                level += node.head, node.value
                has_extension = True
            else:
                continue
            if (
                next_level
                and depth == MAX_NESTING_DEPTH
                and isinstance(node, Reference | Call | Loop | Conditional)
            ):
                raise LimitError(
                    f"loops and expressions nest more than {MAX_NESTING_DEPTH} deep",
                    node.position,
                    "Give the inner parts names of their own, or use `sum`, `prod` or an index.",
                )
        if not next_level:
            break
        level = next_level
    return has_extension
