"""Integrating out the normal effects of subjects that each belong to a latent class.

Given its effects, a subject's class is nearly certain, and so a chain cannot refill an empty class
or move a subject to another. Given its class z, the terms in the d effects x of a subject are
−xᵀQx/2 + hᵀx + constant. Their integral is the terms at x = Q⁻¹h, plus
(d·log 2π − log det Q)/2. The sum over z is then a finite mixture of multivariate normal
distributions (Verbeke and Lesaffre 1996), which has only the shared parameters and a gradient.
"""

import math
from dataclasses import replace

import numpy as np

from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, concatenate, reciprocal
from jagslite.ir.expression_graph import NO_NODES
from jagslite.ir.functions import log
from jagslite.ir.refs import ZERO
from jagslite.jit.pointers import Ints
from jagslite.mcmc.effect_groups import split_into_groups
from jagslite.planner.analysis.gaussian_blocks import GaussianBlock, find_gaussian_blocks
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.rules.discrete import eliminate_discrete
from jagslite.planner.rules.enumeration import count_values
from jagslite.planner.state import PlannerState, Rejection, SamplerAssignment, SamplerKind

_NORMAL_FAMILIES = frozenset({"dnorm", "dlnorm", "dmnorm", "dmnorm.vcov"})
_REASON = "given its class, the effects of each subject are jointly normal"


@define_rule(
    "effects within latent classes",
    Phase.MARGINALIZE,
    "a normal effect of a subject with normal data and one discrete node",
)
def integrate_out_class_effects(
    state: PlannerState, config: PlannerConfig
) -> PlannerState | Rejection:
    dag, limits, variables = state.dag, config.modes, state.unassigned_variables
    labels = variables[dag.is_integer[variables] != 0]
    if not limits.max_shared_array_size < len(labels) <= len(variables) // 2 or not any(
        factor.distribution.spec.name in _NORMAL_FAMILIES for factor in state.joint.observed
    ):
        return state
    arrays = state.latent.split_by_relation(state.select_scalars(is_integer=False))
    effects = np.concatenate([NO_NODES, *(each for each in arrays if 2 * len(each) > len(labels))])
    if (
        not len(effects)
        or len(variables) - len(labels) - len(effects) > limits.max_joint_size
        or count_values(dag, labels).max() > config.max_summed_value_count
    ):
        return state
    members = np.concatenate([labels, effects])
    batches = split_into_groups(state.terms, members, limits.max_subject_effect_count + 1)
    # The stable order of `members` puts the label of a subject before its effects.
    if not batches or any(dag.is_integer[batch[:, 1:]].any() for batch in batches):
        return Rejection("the subjects are not independent, each with one discrete node")
    blocks = find_gaussian_blocks(state, effects, config)
    if not blocks or len(blocks[0].variables) < len(effects) or blocks[0].shear:
        return Rejection("the effects are not jointly normal given the classes")
    subjects = split_into_groups(state.terms, effects, limits.max_subject_effect_count + 1)
    integrated = state.eliminate_variables(
        SamplerAssignment(SamplerKind.GAUSSIAN, np.sort(effects), _REASON, ", integrated out"),
        _integrate_effects(state.terms, blocks[0], subjects),
        [(blocks[0].variables, blocks[0].build_draw().refs)],
    )
    return eliminate_discrete(integrated, labels, config)


def _integrate_effects(terms: Terms, block: GaussianBlock, batches: list[Ints]) -> Terms:
    """Return the log integral over the `batches`, which are (subject, effect), as scalar nodes."""
    dag, means, log_pivots = terms.dag, [], []
    for batch in batches:
        system = _gather_systems(block, batch)
        for k in range(batch.shape[1]):  # Gauss-Jordan elimination, whose pivots are positive
            log_pivots.append(log(system[:, k, k]))
            row = system[:, k] * reciprocal(system[:, k, k, None])
            system = system - system[:, :, k, None] * row[:, None]
            system.refs[:, k] = row.refs
        means.append(system.refs[:, :, -1].ravel())
    effects = np.concatenate([batch.ravel() for batch in batches])
    log_volume = Terms.from_expressions(dag, [-0.5 * concatenate(log_pivots)])
    offset = log_volume.offset + 0.5 * len(effects) * math.log(2 * math.pi)
    return terms.substitute(effects, np.concatenate(means)) + replace(log_volume, offset=offset)


def _gather_systems(block: GaussianBlock, batch: Ints) -> Expr:
    """Return Q with h as a last column, for each row of `batch`."""
    pattern, entries, order = block.pattern, block.entries.refs, np.argsort(block.variables)
    ranks = order[block.variables.searchsorted(batch, sorter=order)]
    rows, columns = (
        function(ranks[:, :, None], ranks[:, None]) for function in (np.maximum, np.minimum)
    )
    indices = np.minimum(pattern.find_entries(rows, columns), pattern.entry_count - 1)
    stored_rows, stored_columns = pattern.get_coordinates()
    is_stored = (stored_rows[indices] == rows) & (stored_columns[indices] == columns)
    precisions = np.where(is_stored, entries[indices], ZERO)
    shifts = entries[pattern.entry_count + ranks[:, :, None]]
    return Expr(block.entries.dag, np.concatenate([precisions, shifts], axis=2))
