"""Detects a name of the model that has no data because the data spell it in another case."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jagslite.data import Dataset
from jagslite.errors import DataError
from jagslite.graph.arrays import find_references
from jagslite.graph.graph import Graph
from jagslite.language.traversal import get_expressions, iterate_statements
from jagslite.language.tree import Deterministic, ModelTree, Reference, Stochastic


class CaseMismatch(NamedTuple):
    reference: Reference  # the first occurrence of the name in the model
    data_name: str
    is_suspicious: bool  # the model does not define its name, or does not use `data_name`


def find_mismatches(tree: ModelTree, data: Dataset) -> Iterator[CaseMismatch]:
    """Yield each name that could take data, has none, and equals a data name except for case."""
    references: dict[str, Reference] = {}
    stochastic_names, deterministic_names = set(), set()
    for declaration in tree.declarations:
        references |= {size.name: size for size in list(find_references(declaration))[1:]}
    for statement, scope in iterate_statements((*tree.data, *tree.model), {}):
        if isinstance(statement, Stochastic):
            stochastic_names.add(statement.target.name)
        elif isinstance(statement, Deterministic):
            deterministic_names.add(statement.target.name)
        for expression in get_expressions(statement):
            for reference in find_references(expression):
                if reference.name not in scope:
                    references.setdefault(reference.name, reference)

    data_names = [*data.values, *data.unreadable]
    by_folded_name = {name.casefold(): name for name in data_names}
    excluded_names = {*data_names, *(deterministic_names - stochastic_names)}
    for name, reference in references.items():
        if name not in excluded_names and (data_name := by_folded_name.get(name.casefold())):
            is_suspicious = name not in stochastic_names or data_name not in references
            yield CaseMismatch(reference, data_name, is_suspicious)


def copy_under_model_name(data: Dataset, mismatch: CaseMismatch) -> Dataset:
    """Return a copy of `data` that also has the mismatched entry under the model's spelling."""
    corrected = data.copy()
    entry = data.unreadable.get(mismatch.data_name) or data.get_entry(mismatch.data_name)
    corrected.add(mismatch.reference.name, entry)
    return corrected


def build_error(reference: Reference, data_name: str) -> DataError:
    return DataError(
        f"`{reference.name}` has no data, but the data have `{data_name}`, "
        "which differs only in case",
        reference.position,
        f"Did you mean `{data_name}`? Names are case-sensitive, so use one spelling in both.",
    )


def check_responses(graph: Graph) -> None:
    """Raise `DataError` if unused data differ only in case from an unobserved response.

    A response is a stochastic array on which no observed node depends. A scalar counts only if
    nothing in the model is observed, since `n` beside an unused `N` is usually a prediction.
    """
    unused_names = {name.casefold(): name for name in graph.unused_names}
    observed_names = {
        factor.array.name for factor in graph.factors if not factor.x.is_symbolic.all()
    }
    for factor in graph.factors:
        array = factor.array
        if (
            (data_name := unused_names.get(array.name.casefold()))
            and array.data is None
            and (array.refs.size > 1 or not observed_names)
            and array.name not in _find_ancestor_names(graph, observed_names)
        ):
            raise build_error(factor.relation.statement.target, data_name)


def _find_ancestor_names(graph: Graph, names: set[str]) -> set[str]:
    """Return `names` and the names of all arrays on which they depend."""
    parents: dict[str, set[str]] = defaultdict(set)
    for relation in graph.relations:
        for expression in relation.get_right_side():
            parents[relation.name] |= {reference.name for reference in find_references(expression)}
    ancestors, pending = set(names), list(names)
    while pending:
        new_names = parents[pending.pop()] - ancestors
        ancestors |= new_names
        pending += new_names
    return ancestors
