"""Parsing of model text to a syntax tree, and formatting of expressions as text."""

from jagslite.language.parser import parse, parse_reference, parse_text
from jagslite.language.unparser import format_expression

__all__ = ["format_expression", "parse", "parse_reference", "parse_text"]
