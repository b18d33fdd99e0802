"""Chooses the dialect of a model, and builds its graph in that dialect.

The dialect is the one that the files show, or else the only one in which the model builds, or else
JAGS. A graph is built twice only if OpenBUGS and JAGS read some expression differently.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jagslite.data import Dataset
from jagslite.dialects.differences import Difference, find_differences
from jagslite.dialects.survey import Survey, survey_tree
from jagslite.dialects.translation import (
    DEFAULT_DIALECT,
    Dialect,
    iterate_translators,
    translate_tree,
    validate_dialect_name,
)
from jagslite.errors import Error, ModelError, ModelWarning
from jagslite.graph.graph import Graph
from jagslite.graph.long_tables import build_reduced_graph
from jagslite.graph.text_coding import resolve_text_coding
from jagslite.graph.violations import find_first_violation
from jagslite.language.extensions import validate_jags_syntax
from jagslite.language.tree import ModelTree
from jagslite.warning_context import CollectedWarnings, collect_warnings, emit_warning

_JAGS_ONLY_NAMES = frozenset(
    ["ifelse", "dinterval", "dround", "dsum", "dmnorm.vcov", "dscaled.gamma", "dscaled.wishart"]
) | {"%*%", "==", "!=", "<", "<=", ">", ">=", "&&", "||", "!"}
"""Common names that OpenBUGS lacks. Where NIMBLE has one, it reads it as JAGS does."""

_MAX_SHOWN_DIFFERENCES = 5
_CHOOSE_DIALECT = 'Pass `dialect="jags"` or `dialect="openbugs"` (`--dialect`) to say which it is.'


class Reading(NamedTuple):
    """A model in one dialect: its tree in JAGS, its data with text coded, and its graph."""

    dialect: Dialect
    tree: ModelTree
    data: Dataset
    graph: Graph


def read_model(
    tree: ModelTree, data: Dataset, dialect_name: str, key: int, inits: Sequence[Dataset] = ()
) -> Reading:
    """Return the reading of the parsed `tree` in `dialect_name`, which may be "auto".

    `key` seeds the data block. `inits` are used only as evidence of the dialect.
    """
    reader = _Reader(tree, data, key)
    with np.errstate(all="ignore"):
        if validate_dialect_name(dialect_name) != "auto":
            return reader.read_as(Dialect(dialect_name, "it was requested"))
        return reader.read_by_evidence(inits)


class _Attempt(NamedTuple):
    result: Reading | Error
    warnings: CollectedWarnings

    def accept(self, dialect: Dialect) -> Reading:
        """Emit the warnings, and return the reading with `dialect` or raise its error."""
        for message, category in self.warnings:
            emit_warning(message, category)
        if isinstance(self.result, Error):
            raise self.result
        return self.result._replace(dialect=dialect)


class _Reader:
    def __init__(self, tree: ModelTree, data: Dataset, key: int) -> None:
        self._tree, self._data, self._key = tree, data, key
        self._survey = survey_tree(tree)

    def read_as(self, dialect: Dialect) -> Reading:
        reading = self._build_reading(dialect)
        if dialect.name != "openbugs" and (error := _find_extension_error(reading.graph)):
            raise error
        return reading

    def read_by_evidence(self, inits: Sequence[Dataset]) -> Reading:
        survey = self._survey
        shown = _find_model_evidence(self._tree, survey)
        if shown and shown.name == "nimble":
            return self.read_as(shown)
        shown = shown or _find_jags_evidence(self._tree, survey)
        shown = shown or _find_file_evidence(self._data, inits)
        may_differ = survey.has_range_operand or "dhyper" in survey.calls
        if may_differ and (differences := find_differences(self._tree)):
            return self._choose_reading(shown, differences)
        if shown and shown.name == "openbugs":
            return self.read_as(shown)
        reading = self._build_reading(shown or DEFAULT_DIALECT)
        if not (dialect := _find_graph_evidence(reading.graph)):
            return reading
        if translate_tree(self._tree, self._data, dialect.name, survey) is self._tree:
            return reading._replace(dialect=dialect)
        return self._build_reading(dialect)

    def _choose_reading(self, shown: Dialect | None, differences: list[Difference]) -> Reading:
        """Return the reading in the dialect `shown`, or in the other if only that one builds."""
        preferred = shown or DEFAULT_DIALECT
        first = self._try_reading(preferred.name)
        if isinstance(first.result, Reading):
            if preferred.name == "jags" and (dialect := _find_graph_evidence(first.result.graph)):
                return self._choose_reading(dialect, differences)
            if shown:
                return first.accept(shown)
        other_name = "openbugs" if preferred.name == "jags" else "jags"
        second = self._try_reading(other_name)
        if isinstance(second.result, Error):
            if isinstance(first.result, Reading):
                return first.accept(Dialect("jags", "only that reading builds"))
            if not shown and first.result.cause != second.result.cause:
                note = f"On {differences[0].position}, {differences[0]}. As OpenBUGS, the error is:"
                fix = f"{first.result.fix}\n{note}\n{second.result}".strip()
                raise type(first.result)(first.result.cause, first.result.position, fix)
            return first.accept(preferred)
        if isinstance(first.result, Reading):
            _warn_of_differences(differences, "The model builds in both, and is read as JAGS.")
            return first.accept(Dialect("jags", "both readings build, and nothing shows which"))
        if other_name == "jags":
            if _find_extension_error(second.result.graph):
                return first.accept(preferred)
            note = f"It is read as JAGS although {preferred.reason}, since as OpenBUGS "
            _warn_of_differences(differences, f"{note}{first.result.cause}.")
        reason = f"only that reading builds: on line {differences[0].position.line}, "
        return second.accept(Dialect(other_name, reason + str(differences[0])))

    def _try_reading(self, dialect_name: str) -> _Attempt:
        with collect_warnings() as warnings:
            try:
                reading = self._build_reading(Dialect(dialect_name, ""))
                return _Attempt(find_first_violation(reading.graph.factors) or reading, warnings)
            except Error as error:
                return _Attempt(error, warnings)

    def _build_reading(self, dialect: Dialect) -> Reading:
        tree = translate_tree(self._tree, self._data, dialect.name, self._survey)
        validate_jags_syntax(tree)  # before the text coding reads the tree
        data = resolve_text_coding(tree, self._data)
        return Reading(dialect, *build_reduced_graph(tree, data, self._key))


def _find_model_evidence(tree: ModelTree, survey: Survey) -> Dialect | None:
    """Return NIMBLE or OpenBUGS if the text of the model has something that only it has."""
    for translator, dialect_name in () if survey.is_neutral else iterate_translators():
        if phrase := translator.find_evidence(tree):
            return Dialect(dialect_name, f"the model has {phrase}")
    for position in survey.censoring:
        if position.text.split("\n")[position.line - 1][position.column - 1] == "C":
            return Dialect("openbugs", f"the model has `C(,)` on line {position.line}")
    return Dialect("openbugs", f"the model has {tree.repairs[0]}") if tree.repairs else None


def _find_jags_evidence(tree: ModelTree, survey: Survey) -> Dialect | None:
    if tree.data:
        return Dialect("jags", "the model has a `data` block")
    if names := _JAGS_ONLY_NAMES.intersection(survey.calls):
        line, name = min((survey.calls[name].line, name) for name in names)
        return Dialect("jags", f"the model has `{name}` on line {line}")
    return None


def _find_file_evidence(data: Dataset, inits: Sequence[Dataset]) -> Dialect | None:
    for subject, dataset in ("data", data), *(("initial values", x) for x in inits):
        if dataset.winbugs_formats:
            return Dialect("openbugs", f"the {subject} are {dataset.winbugs_formats[0]}")
    return None


def _find_graph_evidence(graph: Graph) -> Dialect | None:
    """Return OpenBUGS if `graph` has an extension of JAGS. Raise if one is likelier a mistake."""
    for extension in graph.extensions:
        if extension.is_evidence:
            return Dialect("openbugs", f"the model has {extension.description}")
    if error := _find_extension_error(graph):
        raise error
    return None


def _find_extension_error(graph: Graph) -> Error | None:
    """Return the error for the first construct in `graph` that only OpenBUGS accepts."""
    for extension in graph.extensions:
        factor = extension.invalid_factor
        if error := find_first_violation([factor]) if factor else extension.error:
            fix = (
                'OpenBUGS accepts this: if the model is written for it, pass `dialect="openbugs"`.'
            )
            return type(error)(error.cause, error.position, f"{error.fix} {fix}".strip())
    return None


def _warn_of_differences(differences: list[Difference], decision: str) -> None:
    first, *others = differences[:_MAX_SHOWN_DIFFERENCES]
    lines = [f"On line {other.position.line}, {other}." for other in others]
    fix = "\n".join([*lines, f"{decision} {_CHOOSE_DIALECT}"])
    emit_warning(str(ModelError(str(first), first.position, fix)), ModelWarning)
