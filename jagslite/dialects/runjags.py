"""Reads the model files of runjags, which may also hold data, initial values and monitors.

Each block is replaced by comments with the same number of lines. What remains is a JAGS model
that still lists its monitors, so a saved fit needs only that text.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from jagslite import data as data_files
from jagslite.data import Dataset
from jagslite.data.r_text import read_r_text
from jagslite.errors import DataError, Error, ModelWarning
from jagslite.language.parser import parse_text, read_model_text
from jagslite.language.tree import ModelTree
from jagslite.warning_context import emit_warning

_BLOCK_MARKER = "#runjags block#"
_TOKEN = r"""\#.*|/\*[\s\S]*?\*/|"[^"\n]*"|'[^'\n]*'|(?:\b(data|inits|monitor)\s*)?(\{)|\}"""
_MONITOR = r"[A-Za-z][\w.]*(?:\[[^\]]*\])?"
_RUNJAGS_STATISTICS = ("dic", "ped", "pd", "popt", "full.pd")  # monitors that are not nodes


class ModelFile(NamedTuple):
    """A parsed model, with the caller's data added to the file's."""

    tree: ModelTree
    data: Dataset
    inits: Sequence[Dataset]  # one for each `inits` block

    def select_inits(self, inits: Any, chain_count: int) -> Any:
        """Return the caller's `inits` or, if that is None, the file's blocks in rotation."""
        if inits is not None or not self.inits:
            return inits
        return [self.inits[chain % len(self.inits)] for chain in range(chain_count)]


class _Block(NamedTuple):
    kind: str | None  # None for the model
    start: int  # of the keyword
    body_start: int
    end: int  # after the closing brace


def load_model_file(model: str | os.PathLike[str], data: Any = None) -> ModelFile:
    """Return the contents of `model`, a path or the text, merged with the source `data`."""
    text, file = read_model_text(model)
    if not re.search(r"(?:data|inits|monitor)\s*\{", text):
        return ModelFile(parse_text(text, file), data_files.load(data), ())
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    model_text, offset, is_after_model = "", 0, False
    datasets: dict[str, list[Dataset]] = {"data": [], "inits": []}
    for block in _iterate_blocks(text):
        is_after_model |= block.kind is None
        body, comment = text[block.body_start : block.end - 1], _BLOCK_MARKER
        if block.kind == "monitor":
            comment += " #monitor# " + ", ".join(re.findall(_MONITOR, re.sub("#.*", "", body)))
        elif block.kind == "inits":
            datasets["inits"].append(_read_values(text, block, file))
        elif block.kind and is_after_model and (values := _read_data_block(text, block, file)):
            datasets["data"].append(values)
        else:
            continue
        line_ends = "\n" * text.count("\n", block.start, block.end)
        if not line_ends and text[block.end :].partition("\n")[0].strip():
            line_ends = "\n"  # the comment must not extend over the rest of the line
        model_text += text[offset : block.start] + comment.replace("\n", " ") + line_ends
        offset = block.end
    tree = parse_text(model_text + text[offset:], file)
    dataset = data_files.load([*datasets["data"], data] if datasets["data"] else data)
    return ModelFile(tree, dataset, datasets["inits"])


def _iterate_blocks(text: str) -> Iterator[_Block]:
    """Yield the outermost blocks. The parser reports braces that do not match."""
    depth, header = 0, None
    for match in re.finditer(_TOKEN, text):
        if match[2]:
            header = header if depth else match
            depth += 1
        elif match[0] == "}" and header and depth:
            depth -= 1
            if not depth:
                is_model_name = re.search(r"\bmodel\s+$", text[: header.start()][-80:])
                kind = None if is_model_name and "\n" not in is_model_name[0] else header[1]
                yield _Block(kind, header.start(), header.end(), match.end())


def _read_values(text: str, block: _Block, file: str | None) -> Dataset:
    """Return the R assignments or the `list(...)` in `block`. As in runjags, a list is by row."""
    body = text[block.body_start : block.end - 1]
    is_list = bool(re.match(r"\s*list\s*\(", re.sub("#.*", "", body)))
    by_row = "#BUGSdata#" in body or (is_list and "#Rdata#" not in body)
    if not is_list:
        body = _remove_trailing_commas(body)
    padding = re.sub(r"[^\n]", " ", text[: block.body_start])  # errors keep their positions
    dataset = read_r_text(padding + body, file or "the model", by_row)
    return replace(dataset, winbugs_formats=[])  # the model is JAGS, however the data are written


def _remove_trailing_commas(body: str) -> str:
    """Return `body` without the commas that runjags allows between assignments."""
    return re.sub(r",(?=[ \t]*\n\s*(?:[\"`]?[\w.]+[\"`]?\s*<-|$))", " ", body)


def _read_data_block(text: str, block: _Block, file: str | None) -> Dataset | None:
    """Return the values in a `data` block after the model, or None if it holds BUGS relations."""
    body = text[block.body_start : block.end - 1]
    if "#modeldata#" in body:
        return None
    try:
        dataset = _read_values(text, block, file)
    except DataError:
        if _is_bugs_block(body):
            return None
        raise
    return None if dataset.unreadable and _is_bugs_block(body) else dataset


def _is_bugs_block(body: str) -> bool:
    try:
        return parse_text(f"model {{{body}\n}}").is_jags_syntax
    except Error:
        return False


def select_monitors(text: str, defaults: list[str], node_names: Collection[str]) -> list[str]:
    """Return the monitors that the model `text` lists, in place of `defaults` or added to them.

    A file without runjags's blocks is an ordinary JAGS model, which keeps its `defaults`.
    """
    if "#monitor" not in text:
        return defaults
    selected = [] if _BLOCK_MARKER in text else defaults.copy()
    for listing in re.findall(r"#monitors?#([^#\n]*)", text):
        for monitor in re.findall(_MONITOR, listing):
            name = monitor.partition("[")[0]
            if name in node_names or name == "deviance":
                selected += [monitor] * (name not in selected)
            elif name.lower() not in _RUNJAGS_STATISTICS:
                message = f"The model file lists the monitor `{monitor}`, but has no such node."
                emit_warning(message, ModelWarning)
    return list(dict.fromkeys(selected)) or defaults
