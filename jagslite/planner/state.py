"""The immutable state that the planner passes from one rule to the next."""

import enum
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from jagslite.density.latent_nodes import LatentNodes
from jagslite.density.log_density import LogDensity
from jagslite.graph.joint import Joint
from jagslite.ir.algebra import Terms
from jagslite.ir.expression_graph import NO_NODES, ExpressionGraph
from jagslite.ir.refs import find_unique
from jagslite.jit.pointers import Ints
from jagslite.mcmc.kernel import TransitionKernel

Result = TypeVar("Result")
ConditionalDraw = tuple[Ints, Ints]  # variables, and the refs that draw them given the others


class SamplerKind(enum.Enum):
    """How some variables are sampled. The value is the name in the printed plan."""

    SOLVED = "solved"
    SUMMED_OUT = "summed out"
    INTEGRATED_OUT = "integrated out"
    SPIKE_SLAB = "spike and slab"
    SUBSAMPLING = "subsampling"
    GAUSSIAN = "Gaussian block"
    CONJUGATE = "conjugate"
    ENUMERATION = "enumeration"
    COUNT_MOVES = "count moves"
    NUTS = "NUTS"
    BLOCK_SLICE = "slice on learned axes"
    SLICE = "slice"


@dataclass(frozen=True)
class SamplerAssignment:
    """One row of the plan."""

    kind: SamplerKind
    variables: Ints
    reason: str
    label_suffix: str = ""  # printed after the name of `kind`, such as " gamma"

    @property
    def label(self) -> str:
        return self.kind.value + self.label_suffix


@dataclass(frozen=True)
class Rejection:
    """The reason why a rule does not apply to `variables` or, if that is None, to any variable."""

    reason: str
    variables: Ints | None = None


class RuleOutcome(NamedTuple):
    """What one rule did, for `Plan.explain`."""

    rule_name: str
    assignments: tuple[SamplerAssignment, ...]
    rejections: tuple[Rejection, ...]


@dataclass(frozen=True)
class PlannerState:
    """A plan under construction.

    A rule either assigns a kernel to some variables, or eliminates them from `terms` and says how
    to draw them afterwards. That draw is made only when a monitor needs it.
    """

    joint: Joint
    latent: LatentNodes
    log_density: LogDensity  # of the model as written
    # The log density of `chain_variables`, with its exact constant: it has the same integral as
    # `log_density`.
    terms: Terms
    chain_variables: Ints  # those that a chain keeps between iterations
    unassigned_variables: Ints  # the chain variables that have no kernel yet
    conditional_draws: tuple[ConditionalDraw, ...]  # of the eliminated and forward variables
    kernels: tuple[TransitionKernel, ...] = ()  # in the order in which an iteration runs them
    assignments: tuple[SamplerAssignment, ...] = ()
    rejections: tuple[Rejection, ...] = ()  # by the rule that is running
    outcomes: tuple[RuleOutcome, ...] = ()
    _analyses: dict[object, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    def from_joint(joint: Joint) -> "PlannerState":
        """Return the state before any rule: every latent variable is unassigned."""
        log_density = LogDensity.from_joint(joint)
        terms = log_density.terms
        unknown = [factor.x.refs[factor.x.is_symbolic] for factor in joint.latent]
        variables = find_unique(np.concatenate([NO_NODES, *unknown]))
        return PlannerState(
            joint=joint,
            latent=LatentNodes(joint.dag, joint.latent),
            log_density=log_density,
            terms=terms,
            chain_variables=variables,
            unassigned_variables=variables,
            conditional_draws=tuple(joint.build_forward_draws()),
        )

    @property
    def dag(self) -> ExpressionGraph:
        return self.joint.dag

    @property
    def is_exact(self) -> bool:
        """Whether every node is drawn exactly, so that draws are independent and need no chain."""
        has_chain = self.kernels or len(self.chain_variables) or len(self.terms)
        return not has_chain and math.isfinite(self.terms.offset)

    def replace_fields(self, **changes: Any) -> "PlannerState":
        """Return `dataclasses.replace(self, **changes)`, at a tenth of its cost."""
        state = object.__new__(PlannerState)
        vars(state).update(vars(self), **changes)
        return state

    def select_scalars(self, is_integer: bool | None = None) -> Ints:
        """Return the unassigned variables that are not part of a simplex or a matrix.

        With `is_integer`, return only the discrete ones or only the continuous ones.
        """
        variables = self.unassigned_variables
        if is_integer is not None:
            variables = variables[(self.dag.is_integer[variables] != 0) == is_integer]
        jointly_constrained = self.latent.find_jointly_constrained(variables)
        return self.dag.exclude_nodes(variables, jointly_constrained)

    def run_analysis(self, analysis: Callable[..., Result], *arguments: object) -> Result:
        """Return `analysis(self, *arguments)`, cached while the density and variables stay."""
        key = analysis, *arguments
        if key not in self._analyses:
            self._analyses[key] = analysis(self, *arguments)
        return cast(Result, self._analyses[key])

    def replace_terms(self, terms: Terms) -> "PlannerState":
        return self.replace_fields(terms=terms, _analyses={})

    def add_auxiliary_variables(self, variables: Ints) -> "PlannerState":
        """Add `variables`, which are not nodes of the model, to those that a chain keeps."""
        return self.replace_fields(
            chain_variables=np.concatenate([self.chain_variables, variables])
        )

    def append_kernels(self, *kernels: TransitionKernel) -> "PlannerState":
        return self.replace_fields(kernels=(*self.kernels, *kernels))

    def assign_kernels(
        self, assignment: SamplerAssignment, *kernels: TransitionKernel
    ) -> "PlannerState":
        """Record that `kernels` update the variables of `assignment`."""
        unassigned = self.dag.exclude_nodes(self.unassigned_variables, assignment.variables)
        return self.replace_fields(
            unassigned_variables=unassigned,
            kernels=(*self.kernels, *kernels),
            assignments=(*self.assignments, assignment),
            _analyses={},
        )

    def eliminate_variables(
        self, assignment: SamplerAssignment, terms: Terms, draws: Iterable[ConditionalDraw]
    ) -> "PlannerState":
        """Remove the variables of `assignment`. `terms` is the marginal density of the others."""
        return self.assign_kernels(assignment).replace_fields(
            terms=terms,
            chain_variables=self.dag.exclude_nodes(self.chain_variables, assignment.variables),
            conditional_draws=(*self.conditional_draws, *draws),
        )

    def reject_variables(self, variables: Ints, reason: str) -> "PlannerState":
        """Record why the running rule leaves `variables` to later rules."""
        if not len(variables):
            return self
        return self.replace_fields(rejections=(*self.rejections, Rejection(reason, variables)))
