"""A model with its data, compiled from text to a plan, from which chains are created."""

import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jagslite.data import Dataset
from jagslite.dialects.survey import survey_tree
from jagslite.dialects.translation import DEFAULT_DIALECT, Dialect, translate_tree
from jagslite.errors import LimitError, ModelError, UsageError, format_suggestion
from jagslite.graph.build import build_graph
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.graph.long_tables import rewrite_row_references
from jagslite.initialization.initializer import Initializer, validate_constants
from jagslite.ir.algebra import gather_mask
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Ints
from jagslite.language import parse_text
from jagslite.language.tree import ModelTree
from jagslite.library import registry
from jagslite.planner.plan import Plan
from jagslite.planner.planner import build_plan, build_tempering_plan
from jagslite.planner.rules.overrides import SAMPLERS

Samplers = str | Mapping[str, str] | None
PLAN_NAMES = "auto", "gibbs", "tempering"


class ModelSpec(NamedTuple):
    """The inputs of a `CompiledModel`, in a form that can be saved or sent to a worker."""

    text: str
    data: Dataset
    samplers: Samplers
    key: int  # seeds the data block
    dialect: Dialect = DEFAULT_DIALECT
    # The user's definitions that the model calls. None means all calls that are not reserved.
    user_names: tuple[str, ...] | None = ()

    def build_tree(self) -> ModelTree:
        """Return the model's syntax tree, translated to JAGS."""
        tree = parse_text(self.text)
        for name, position in survey_tree(tree).calls.items():
            is_required = (
                name[0].isalpha() and name not in registry.RESERVED
                if self.user_names is None
                else name in self.user_names
            )
            if is_required and not registry.is_user_defined(name):  # a built-in one may differ
                fix = "Define it again, with `jagslite.function` or `jagslite.distribution`."
                raise ModelError(f"the fit used your own definition of `{name}`", position, fix)
        return rewrite_row_references(translate_tree(tree, self.data, self.dialect.name), self.data)

    def build(self) -> "CompiledModel":
        return CompiledModel(self.build_tree(), self.data, self.samplers, self.key, self.dialect)


def _find_user_names(tree: ModelTree) -> tuple[str, ...]:
    if not (registry.USER_FUNCTION_NAMES or registry.USER_DISTRIBUTION_NAMES):
        return ()
    return tuple(filter(registry.is_user_defined, survey_tree(tree).calls))


@functools.cache
def compute_package_digest() -> str:
    """Return a digest of the package's source, any of which may affect a chain's saved state."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for path in sorted(package.rglob("*.py"), key=Path.as_posix):
        digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


class CompiledModel:
    """Compilation is deterministic: equal arguments give equal kernels and equal draws.

    `tree` is already translated from `dialect`. `graph` is its graph, if that is already built.
    """

    def __init__(
        self,
        tree: ModelTree,
        data: Dataset,
        samplers: Samplers,
        key: int,
        dialect: Dialect = DEFAULT_DIALECT,
        graph: Graph | None = None,
    ) -> None:
        samplers = _validate_samplers(samplers)
        self.tree = tree
        self.spec = ModelSpec(tree.text, data, samplers, key, dialect, _find_user_names(tree))
        with np.errstate(all="ignore"):
            self.graph = graph or build_graph(tree, data, key, defers_rows=True)
            try:
                state = None
                if self.graph.regressions and samplers in (None, "auto"):
                    from jagslite.planner.large_regressions import plan_large_regressions

                    state = plan_large_regressions(self.graph)
                self.joint = state.joint if state else Joint(self.graph)
                overrides = self._resolve_overrides(samplers)
                self.planner_state = state or (
                    build_tempering_plan(self.joint)
                    if samplers == "tempering"
                    else build_plan(self.joint, overrides, samplers == "gibbs")
                )
                validate_constants(self.graph, self.planner_state)
                self.initializer = None
                if not self.planner_state.is_exact:
                    self.initializer = Initializer(self.graph, self.joint, self.planner_state)
            except MemoryError:
                raise LimitError("there is not enough memory to plan this model") from None

    def describe_plan(self) -> Plan:
        return Plan(self.joint, self.planner_state, self.spec.dialect)

    def _resolve_overrides(self, samplers: Samplers) -> dict[str, Ints]:
        """Return the variables for which the user requested each sampler."""
        overrides: dict[str, Ints] = {}
        for name, sampler in samplers.items() if isinstance(samplers, Mapping) else ():
            if sampler not in SAMPLERS:
                fix = format_suggestion(sampler, SAMPLERS) or f"Choose from {', '.join(SAMPLERS)}."
                raise UsageError(f"there is no sampler {sampler!r}", fix=fix)
            variables = self._find_latent_variables(name)
            overrides[sampler] = np.concatenate([overrides.get(sampler, NO_NODES), variables])
        return overrides

    def _find_latent_variables(self, name: str) -> Ints:
        array, subset = self.graph.select_elements(name)
        refs = array.refs[subset.grid].ravel()
        latent = [factor.x.refs[factor.x.is_symbolic] for factor in self.joint.latent]
        is_latent = gather_mask(
            self.graph.dag.build_mask(np.concatenate([NO_NODES, *latent])), refs
        )
        if not is_latent.any():
            cause = f"`{name}` needs no sampler: it is observed, computed or drawn forward"
            raise UsageError(cause)
        return refs[is_latent]


def _validate_samplers(samplers: object) -> Samplers:
    if samplers is None or (isinstance(samplers, str) and samplers in PLAN_NAMES):
        return samplers
    if isinstance(samplers, Mapping) and all(
        isinstance(text, str) for pair in samplers.items() for text in pair
    ):
        return dict(samplers)
    raise UsageError(
        '`samplers` is "auto", "gibbs", "tempering", or a mapping from nodes to samplers, '
        f"not {samplers!r}"
    )
