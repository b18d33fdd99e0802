"""Choose the latent nodes to integrate out when a set of observations is held out.

A *unit* is a connected set of latent nodes, with every term that reads them. Any choice of units
gives the same leave-one-out score in the limit of many draws, provided that the held-out data do
not rule out values of the other nodes. Larger units give less variable importance weights, and
cost more.

A node is *owned* by a held-out set if no other observation descends from it, and *local* if it is
owned or few sets read it. A unit is a whole connected component of local nodes if that is
tractable, and otherwise the local nodes that are nearest to the held-out set.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jagslite.ir.refs import find_unique
from jagslite.jit.pointers import Ints, Mask
from jagslite.runtime.evaluation.predictive.elimination import Scopes, plan_elimination
from jagslite.runtime.evaluation.predictive.terms import NO_TERM, ModelTerms, NodeKind

NO_SET = -1
_MULTIPLE_SETS = -2
# With more readers, one of them moves a continuous node by little, so its draws serve as they are.
# They add Monte Carlo error, however, so a small model has a higher limit.
_MAX_CONTINUOUS_READERS, _MAX_SMALL_MODEL_READERS = 8, 32
# One detection can determine a location, however many traps read it. The cost of its integrals
# grows with the square of their number.
_MAX_LOCATION_READERS, _MIN_LOCATION_COUNT = 36, 8
_READER_BUDGET = 4000  # readers times held-out sets
_MAX_DISCRETE_READERS = 200  # one of many observations can still rule out a discrete value
_MAX_OWNED_DIMENSION, _MAX_SHARED_DIMENSION = 24, 3
_MAX_COMPONENT_COST = 1000  # nodes times held-out sets
_MAX_OWNED_NODES, _MAX_WINDOW_NODES, _MAX_WINDOW_TERMS = 2000, 5, 60


class Unit(NamedTuple):
    nodes: tuple[int, ...]
    terms: tuple[int, ...]
    scopes: Scopes  # for each term, the positions of its nodes among the unit's discrete nodes


def find_local_nodes(terms: ModelTerms, term_sets: Ints) -> tuple[Mask, Ints]:
    """Return which nodes are local, and the set that owns each node, or a negative number.

    `term_sets` holds the held-out set of each term, or `NO_SET`.
    """
    set_count, node_count = int(term_sets.max()) + 1, len(terms.kinds)
    is_reader = terms.prior_terms[terms.edge_nodes] != terms.edge_terms
    readers, nodes = terms.edge_terms[is_reader], terms.edge_nodes[is_reader]
    with_prior = np.flatnonzero(terms.prior_terms != NO_TERM)
    # Each term gets the lowest and the highest set among the observations that descend from it.
    low = np.where(term_sets == NO_SET, _MULTIPLE_SETS, term_sets)
    high = np.where(term_sets == NO_SET, set_count, term_sets)
    integrable = with_prior[terms.kinds[with_prior] != NodeKind.FIXED]
    priors = terms.prior_terms[integrable]
    low[priors], high[priors] = set_count, _MULTIPLE_SETS
    while True:
        node_low, node_high = np.full(node_count, set_count), np.full(node_count, _MULTIPLE_SETS)
        np.minimum.at(node_low, nodes, low[readers])
        np.maximum.at(node_high, nodes, high[readers])
        is_shared = node_low < node_high
        node_low[is_shared], node_high[is_shared] = _MULTIPLE_SETS, set_count
        if (low[priors] == node_low[integrable]).all():
            break
        low[priors], high[priors] = node_low[integrable], node_high[integrable]
    owners = np.where(node_low == node_high, node_low, _MULTIPLE_SETS)
    labels = np.where(low == high, low, set_count + np.arange(len(low)))[readers]
    distinct_pairs = find_unique((labels * node_count + nodes)[readers < terms.first_field_term])
    reader_counts = np.bincount(distinct_pairs % max(node_count, 1), minlength=node_count)
    is_owned = (owners >= 0) & ~(terms.is_whole_array & (set_count == 1))

    is_location = _mark_locations(terms, nodes, readers)

    def mark_local(max_continuous_readers: int) -> Mask:
        limits = np.where(is_location, _MAX_LOCATION_READERS, max_continuous_readers)
        max_readers = np.where(
            terms.kinds == NodeKind.DISCRETE,
            min(_MAX_DISCRETE_READERS, max(set_count // 2, 2)),
            np.minimum(limits, set_count // 3),
        )
        is_shared_by_few = (reader_counts <= max_readers) & (terms.prior_terms != NO_TERM)
        is_shared_by_few &= ~terms.is_whole_array
        return np.asarray((terms.kinds != NodeKind.FIXED) & (is_owned | is_shared_by_few))

    is_local = mark_local(_MAX_CONTINUOUS_READERS)
    if not is_local.any():  # otherwise more nodes could make the existing units intractable
        is_local = mark_local(min(_READER_BUDGET // set_count, _MAX_SMALL_MODEL_READERS))
    return is_local, owners


def _mark_locations(terms: ModelTerms, nodes: Ints, readers: Ints) -> Mask:
    """Mark the nodes of long uniform arrays that a term reads in pairs, as activity centres."""
    sizes = np.array([len(factor) for factor in terms.latent], np.int64)
    is_uniform = np.array([f.distribution.spec.name == "dunif" for f in terms.latent], bool)
    is_location = np.repeat(is_uniform & (sizes >= _MIN_LOCATION_COUNT), sizes)
    is_paired = np.bincount(readers, is_location[nodes])[readers] == 2
    return np.asarray(is_location & (np.bincount(nodes, is_paired, len(is_location)) > 0))


class UnitSelector:
    """`sizes` holds the number of values of each discrete node, and 0 for any other node."""

    def __init__(
        self,
        terms: ModelTerms,
        term_sets: Ints,
        is_local: Mask,
        owners: Ints,
        sizes: Ints,
        is_unbounded: Mask,
    ) -> None:
        self.term_nodes: dict[int, list[int]] = {}
        self._node_terms: dict[int, list[int]] = {}
        is_kept = is_local[terms.edge_nodes]
        edges = terms.edge_terms[is_kept].tolist(), terms.edge_nodes[is_kept].tolist()
        for term, node in zip(*edges, strict=True):
            self.term_nodes.setdefault(term, []).append(node)
            self._node_terms.setdefault(node, []).append(term)
        self._term_sets, self._owners = term_sets.tolist(), owners.tolist()
        self._sizes, self._is_unbounded = sizes.tolist(), is_unbounded.tolist()
        self._dimensions, self._prior_terms = terms.dimensions.tolist(), terms.prior_terms.tolist()
        self._kinds = terms.kinds
        self._components: dict[int, Unit | None] = {}  # by node; None if it is not tractable

    def select_units(self, set_index: int, set_terms: Iterable[int]) -> list[Unit]:
        """Return the disjoint units of a held-out set. No term belongs to two of them."""
        parents = dict.fromkeys(n for term in set_terms for n in self.term_nodes.get(term, ()))
        components = {node: self._find_component(node) for node in parents}
        units = {unit.nodes[0]: unit for unit in components.values() if unit}
        remaining = [node for node, unit in components.items() if unit is None]
        return [*units.values(), *(self._grow_units(set_index, remaining) if remaining else ())]

    def _has_field(self, nodes: list[int]) -> bool:
        return NodeKind.FIELD in self._kinds[nodes]

    def _find_neighbors(self, node: int) -> list[int]:
        return [other for term in self._node_terms[node] for other in self.term_nodes[term]]

    def _is_isolated(self, node: int) -> bool:
        """Return whether `node` is an owned continuous scalar, and by itself a tractable unit."""
        is_owned_scalar = self._dimensions[node] == 1 and self._owners[node] >= 0
        return is_owned_scalar and len(self._find_neighbors(node)) == len(self._node_terms[node])

    def _find_component(self, start: int) -> Unit | None:
        if start not in self._components and self._is_isolated(start):
            terms = tuple(self._node_terms[start])
            self._components[start] = Unit((start,), terms, ((),) * len(terms))
        elif start not in self._components:
            nodes, stack = {start}, [start]
            while stack:
                unvisited = set(self._find_neighbors(stack.pop())) - nodes
                nodes |= unvisited
                stack += unvisited
            self._components.update(dict.fromkeys(nodes, self._build_unit(nodes, is_whole=True)))
        return self._components[start]

    def _grow_units(self, set_index: int, parents: list[int]) -> list[Unit]:
        """Add nodes in breadth-first order from `parents`, while each unit stays tractable."""
        queue = deque(sorted(parents, key=lambda node: len(self._node_terms[node])))
        visited, units = set(parents), dict[int, Unit]()
        while queue:
            node = queue.popleft()
            neighbors = self._find_neighbors(node)
            merged = {node}.union(*(units[other].nodes for other in neighbors if other in units))
            if (unit := self._build_unit(merged, is_whole=False)) is None:
                continue
            units.update(dict.fromkeys(merged, unit))
            for other in neighbors:
                is_cheap = self._sizes[other] or self._owners[other] == set_index
                if is_cheap and other not in visited:
                    visited.add(other)
                    queue.append(other)
        return list({unit.nodes[0]: unit for unit in units.values()}.values())

    def _build_unit(self, node_set: set[int], is_whole: bool) -> Unit | None:
        """Return the unit of `node_set`, or None if its integral is too costly."""
        nodes = sorted(node_set)
        terms = sorted({term for node in nodes for term in self._node_terms[node]})
        owners = {self._owners[node] for node in nodes}
        dimensions = [self._dimensions[node] for node in nodes if self._dimensions[node]]
        if len(owners) == 1 and min(owners) >= 0:
            is_tractable = sum(dimensions) <= _MAX_OWNED_DIMENSION
            is_tractable &= len(nodes) <= (_MAX_OWNED_NODES if is_whole else _MAX_OWNED_DIMENSION)
        else:
            set_count = len({self._term_sets[term] for term in terms} - {NO_SET})
            is_tractable = (
                sum(dimensions) <= _MAX_SHARED_DIMENSION
                and all(self._prior_terms[node] != NO_TERM for node in nodes)
                and (
                    len(nodes) * set_count <= _MAX_COMPONENT_COST
                    if is_whole
                    else len(nodes) <= _MAX_WINDOW_NODES
                    and len(dimensions) <= (2 if set_count == 1 and self._has_field(nodes) else 1)
                    and len(terms) <= _MAX_WINDOW_TERMS
                )
            )
        if not is_tractable or sum(self._is_unbounded[node] for node in nodes) > 1:
            return None
        discrete = [node for node in nodes if self._sizes[node]]
        positions = {node: position for position, node in enumerate(discrete)}
        scopes = tuple(
            tuple(positions[node] for node in self.term_nodes[term] if node in positions)
            for term in terms
        )
        if plan_elimination(tuple(self._sizes[node] for node in discrete), scopes) is None:
            return None
        return Unit(tuple(nodes), tuple(terms), scopes)
