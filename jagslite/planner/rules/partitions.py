"""Gibbs updates of the cluster labels of a Chinese restaurant process.

Given the other labels, which form k clusters of sizes nⱼ, label i takes the value j in 1, …, m with
probability proportional to Lᵢⱼ·nⱼ if nⱼ > 0, and to Lᵢⱼ·conc/(m − k) otherwise. Lᵢⱼ is the product
of the other terms in that label. This is algorithm 8 of Neal (2000), in which the parameters of
the unused labels are the auxiliary ones.
"""

import math

import numpy as np

from jagslite.ir import operation as op
from jagslite.ir.algebra import Terms
from jagslite.ir.expr import Expr, primitive
from jagslite.jit.pointers import Floats
from jagslite.library.nimble_partitions import EXCHANGEABLE_LABELS, summarize_partition
from jagslite.mcmc.assignment import build_assignment_kernel
from jagslite.mcmc.categorical import build_log_weights, draw_categorical
from jagslite.planner.config import PlannerConfig
from jagslite.planner.rule import Phase, define_rule
from jagslite.planner.state import PlannerState, SamplerAssignment, SamplerKind


@define_rule("cluster labels", Phase.ASSIGN, "a `dCRP` node with exchangeable clusters")
def assign_cluster_updates(state: PlannerState, config: PlannerConfig) -> PlannerState:
    """Assign a sweep over each vector of labels. The terms must not have been marginalised."""
    for factor in state.joint.latent:
        if factor.distribution.spec is EXCHANGEABLE_LABELS:
            for row in range(len(factor)):
                arguments = factor.distribution.take([row]).arguments
                state = _assign_sweep(state, factor.x[row].reshape(-1), *arguments)
    return state


def _assign_sweep(
    state: PlannerState, labels: Expr, concentration: Expr, largest_labels: Expr
) -> PlannerState:
    variables = labels.refs
    if len(variables) == 1 or not np.isin(variables, state.unassigned_variables).all():
        reason = "some of the labels are known, or have a sampler already"
        return state.reject_variables(variables[labels.is_symbolic], reason)
    low, high = state.dag.get_bounds(variables)
    if (low != 1).any() or (high != largest_labels.values).any():
        return state.reject_variables(variables, "some of the labels have a restricted range")
    likelihood = _drop_prior(state.terms.select_dependent(variables), labels)
    if (likelihood.group_by_dependency(variables)[1] < 0).any():
        return state.reject_variables(variables, "a term of the likelihood has several labels")
    draws = _draw_labels(
        state.dag.allocate_stream_ids(1),
        labels[None].pack_vector(),
        build_log_weights(likelihood, variables).reshape(1, -1).pack_vector(),
        concentration,
        shape=labels.shape,
    )
    reason = "each label is drawn given the sizes of the clusters"
    return state.assign_kernels(
        SamplerAssignment(SamplerKind.ENUMERATION, variables, reason),
        build_assignment_kernel(variables, draws.reshape(-1)),
    )


def _drop_prior(terms: Terms, labels: Expr) -> Terms:
    summary = summarize_partition(labels[None].pack_vector(), shape=(2,))
    return terms.drop(terms.intersect_mask(terms.dag.mark_descendants(summary.refs.ravel())))


@primitive(op.ARRAY | op.RANDOM | op.INTEGER)
def _draw_labels(
    rng: np.random.Generator,
    result: Floats,
    labels: Floats,
    log_likelihoods: Floats,
    concentration: Floats,
) -> None:
    """Write `labels` after one sweep. `log_likelihoods` has a row for each element."""
    label_count = len(log_likelihoods) // len(labels)
    sizes, log_weights = np.zeros(label_count), np.empty(label_count)
    for label in labels:
        sizes[int(label) - 1] += 1.0
    for i in range(len(labels)):
        index = int(labels[i]) - 1
        sizes[index] -= 1.0
        unused_count = 0
        for size in sizes:
            unused_count += size == 0.0
        unused_weight = math.log(concentration[0] / max(unused_count, 1))
        for j in range(label_count):
            prior_weight = math.log(sizes[j]) if sizes[j] > 0.0 else unused_weight
            log_weights[j] = prior_weight + log_likelihoods[i * label_count + j]
        drawn_index = draw_categorical(rng, log_weights, label_count)
        index = drawn_index if drawn_index >= 0 else index
        sizes[index] += 1.0
        result[i] = index + 1.0
