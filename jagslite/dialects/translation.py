"""Translates a syntax tree from a known dialect to JAGS. Equal inputs give equal trees."""

import importlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from jagslite.data import Dataset
from jagslite.dialects import differences
from jagslite.dialects.survey import Survey, survey_tree
from jagslite.errors import UsageError
from jagslite.language.tree import ModelTree

DIALECT_NAMES = "jags", "openbugs", "nimble"
_TRANSLATORS = (
    # The modules of this package with their dialects, in the order in which they are applied.
    # They are imported on first use, so that a JAGS model loads none.
    ("nimble", "nimble"),
    ("functionals", "openbugs"),
    ("openbugs", "openbugs"),
    ("geobugs", "openbugs"),
    ("openbugs_nodes", "openbugs"),
)


class Translator(Protocol):
    """The functions of a module in `_TRANSLATORS`.

    A node that `translate` generates has a name that starts with a character other than a letter,
    so that it cannot collide with the model's names and is not monitored by default.
    """

    def find_evidence(self, tree: ModelTree) -> str | None:
        """Return a phrase such as "`expit` on line 3" if `tree` uses the module's features."""

    def translate(self, tree: ModelTree, data: Dataset) -> ModelTree:
        """Return `tree` without the module's features. `tree` itself is not modified."""


class Dialect(NamedTuple):
    """The dialect in which a model is read.

    Attributes
    ----------
    name : {"jags", "openbugs", "nimble"}
    reason : str
        Why it was chosen, as a clause that can follow "as".
    """

    name: str
    reason: str


DEFAULT_DIALECT = Dialect("jags", "nothing shows another dialect")


def validate_dialect_name(name: object) -> str:
    if not isinstance(name, str) or name not in ("auto", *DIALECT_NAMES):
        raise UsageError(f'`dialect` is "auto", "jags", "openbugs" or "nimble", not {name!r}')
    return name


def iterate_translators() -> Iterator[tuple[Translator, str]]:
    """Yield each translator with the name of its dialect."""
    for module_name, dialect_name in _TRANSLATORS:
        yield importlib.import_module(f"{__package__}.{module_name}"), dialect_name


def translate_tree(
    tree: ModelTree, data: Dataset, dialect_name: str, survey: Survey | None = None
) -> ModelTree:
    """Return the JAGS tree that means what `tree`, as `parse` returns it, does in `dialect_name`.

    NIMBLE and OpenBUGS may use each other's features, where these do not conflict.
    """
    if dialect_name == "jags":
        return tree
    if dialect_name == "openbugs" and (survey or survey_tree(tree)).has_range_operand:
        tree = differences.parse_with_loose_colon(tree)
    for translator, own_dialect_name in iterate_translators():
        if own_dialect_name == dialect_name or translator.find_evidence(tree):
            tree = translator.translate(tree, data)
    return tree
