"""The dependency graph of some variables, in which two are neighbours if they share a term.

Variables of one colour are conditionally independent, so a kernel can update them at once
(the chromatic Gibbs sampler of Gonzalez, Low, Gretton and Guestrin 2011).
"""

import numpy as np

from jagslite.density.latent_nodes import LatentNodes
from jagslite.ir.algebra import Terms
from jagslite.ir.expression_graph import MULTIPLE_DEPENDENCIES, NO_NODES
from jagslite.jit.pointers import Ints

_GOLDEN_RATIO = 0.6180339887498949
_MAX_SEARCHED_ARRAYS = 6
_MIN_LINKED_FRACTION = 0.8


def build_interleaved_priorities(count: int) -> Ints:
    """Return a fixed permutation of 1 to `count` in which adjacent entries differ widely."""
    return np.argsort(np.argsort(np.arange(count) * _GOLDEN_RATIO % 1)) + 1


def find_color_classes(
    terms: Terms, variables: Ints, max_class_count: int = 64
) -> tuple[list[Ints], Ints]:
    """Return the colour classes, and the variables that would need more than `max_class_count`."""
    dag = terms.dag
    classes: list[Ints] = []
    while len(variables):
        if len(variables) == 1 or _are_independent(terms, variables):
            return [*classes, variables], NO_NODES
        # Luby's algorithm for a maximal independent set.
        members, candidates = NO_NODES, variables
        while len(candidates):
            priorities = build_interleaved_priorities(len(candidates))
            selected = candidates[terms.find_independent_set(candidates, priorities)]
            members = np.concatenate([members, selected])
            excluded = dag.mark_ancestors(terms.select_dependent(selected).refs)
            excluded[selected] = True
            candidates = candidates[~excluded[candidates]]
        if len(members) * (max_class_count - len(classes)) < len(variables):
            break
        classes.append(np.sort(members))
        variables = np.setdiff1d(variables, members)
    return classes, variables


# Coordinates, their terms, the batch element of each term, and the batch size.
Batch = tuple[Ints, Terms, Ints | None, int]


def split_into_batches(terms: Terms, coordinates: Ints) -> list[Batch]:
    """Return a batch for each colour class, and one of size 1 for the densely dependent rest."""
    classes, coupled = find_color_classes(terms, coordinates)
    batches: list[Batch] = [(u, *terms.group_by_dependency(u), len(u)) for u in classes]
    if len(coupled):
        batches.append((coupled, terms.select_dependent(coupled), None, 1))
    return batches


def _are_independent(terms: Terms, variables: Ints) -> bool:
    return not (terms.group_by_dependency(variables)[1] == MULTIPLE_DEPENDENCIES).any()


def find_longest_sequence(terms: Terms, latent: LatentNodes, variables: Ints) -> Ints:
    """Return the largest array of `variables` in which most share a term with a later one.

    Such an array is a latent Markov sequence or field. The result is empty if there is none.
    """
    arrays = sorted(latent.split_by_relation(variables), key=len, reverse=True)
    for array in arrays[:_MAX_SEARCHED_ARRAYS]:
        ranks = np.arange(1, len(array) + 1)
        if np.mean(terms.find_max_neighbor_priority(array, ranks) > ranks) > _MIN_LINKED_FRACTION:
            return array
    return NO_NODES
