"""Finding groups of random effects that are independent given a few shared coordinates."""

from typing import NamedTuple

import numpy as np

from jagslite.codegen import strip_mining
from jagslite.codegen.program import Program
from jagslite.density.transform import Transform
from jagslite.ir.algebra import Terms
from jagslite.ir.expression_graph import NO_NODES
from jagslite.jit.pointers import Ints

_MIN_GROUP_COUNT = 16  # fewer groups are served as well by one joint proposal
_MAX_GROUP_SIZE, _MAX_SHARED_COUNT = 4, 64  # fitting takes gradients in proportion to both
_MAX_CANDIDATE_ARRAYS = 6  # each costs a pass over the terms


class EffectGroups(NamedTuple):
    """A partition of a block's coordinates, and the programs that evaluate it."""

    shared_indices: Ints
    member_indices: Ints  # (group, coordinate)
    log_densities: Program  # the terms of the shared coordinates alone, then those of each group
    constrained_values: Program  # computes and stores the variables, without the density


def find_effect_groups(transform: Transform, arrays: list[Ints]) -> EffectGroups | None:
    """Return groups of equal size from as many of the largest `arrays` of variables as possible."""
    u, terms, members = transform.u, transform.terms, NO_NODES[:, None]
    arrays = sorted((a for a in arrays if len(a) >= _MIN_GROUP_COUNT), key=len, reverse=True)
    for array in arrays[:_MAX_CANDIDATE_ARRAYS]:
        indices = np.append(members, np.flatnonzero(np.isin(transform.source_variables, array)))
        if (components := find_connected_components(terms, u[indices])) is not None:
            members = indices[components]
    if len(members) < _MIN_GROUP_COUNT or len(u) - members.size > _MAX_SHARED_COUNT:
        return None
    labels = np.arange(members.size) // members.shape[1]
    group_of_term = terms.dag.find_unique_dependencies(
        u[members.ravel()], terms.left, terms.right, labels=labels
    )
    assert group_of_term.min() >= -1  # -1 marks a term that depends on no group
    sums, parts = strip_mining.split_into_strips(terms, u, group_of_term + 1, len(members) + 1)
    return EffectGroups(
        shared_indices=np.delete(np.arange(len(u)), members.ravel()),
        member_indices=members,
        log_densities=Program(sums, u, parts=parts),
        constrained_values=transform.build_program(u, terms.take(NO_NODES)),
    )


def find_connected_components(terms: Terms, u: Ints) -> Ints | None:
    """Return a row of indices into `u` for each set of coordinates that `terms` connect.

    Returns None unless there are several sets of one size, up to `_MAX_GROUP_SIZE`.
    """
    batches = split_into_groups(terms, u, _MAX_GROUP_SIZE)
    if len(batches) != 1:
        return None
    order = np.argsort(u)
    return np.asarray(order[u.searchsorted(batches[0], sorter=order)])


def split_into_groups(terms: Terms, variables: Ints, max_size: int) -> list[Ints]:
    """Return the sets of `variables` that `terms` connect, as a batch of rows for each size.

    A row keeps the order of `variables`. Returns no batch unless there are several sets, and none
    exceeds `max_size`.
    """
    labels = np.arange(1, len(variables) + 1)
    for _ in range(max_size if len(variables) else 0):
        previous = labels
        labels = np.maximum(labels, terms.find_max_neighbor_priority(variables, labels))
        sizes = np.bincount(labels)[labels]
        if sizes.max() > min(max_size, len(variables) - 1):
            break
        if (labels == previous).all():
            order = np.argsort(labels, kind="stable")
            variables, sizes = variables[order], sizes[order]
            if (sizes == sizes[0]).all():
                return [variables.reshape(-1, sizes[0])]
            return [variables[sizes == size].reshape(-1, size) for size in np.unique(sizes)]
    return []
