"""Finds the relabellings and changes of sign that leave the likelihood unchanged.

Candidates come from the shapes of the arrays: two indices of an axis are swapped, scalars with like
ranges are swapped, and variables are negated or, for probabilities, complemented. Each is tested by
evaluating the density, so it does not matter how the model is written.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jagslite.density.log_density import build_log_densities
from jagslite.ir.algebra import Terms
from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.planner.analysis.sign_symmetry import find_sign_groups
from jagslite.planner.analysis.unimodality import find_mode_suspects
from jagslite.planner.planner import DEFAULT_CONFIG
from jagslite.planner.state import PlannerState
from jagslite.runtime.evidence.batch_evaluation import BatchProgram

_MAX_COMPONENT_COUNT = 32
_MAX_ALL_PAIRS_COUNT = 6  # with more components, only consecutive ones are swapped
_MAX_SWAPPED_SCALAR_COUNT = 8
_MAX_SEARCH_COST = 3e7  # operands, for one pair of components
_MAX_CANDIDATE_COUNT = 20_000
_TEST_DRAW_COUNT = 6
_TOLERANCE = 1e-9


class SignedPermutation(NamedTuple):
    """The map from x to `signs` · x[`indices`], where x is measured from `find_centers`."""

    indices: Ints
    signs: Floats

    def apply(self, centered: Floats) -> Floats:
        return centered[..., self.indices] * self.signs

    def mark_moved(self) -> Mask:
        return np.asarray((self.indices != np.arange(len(self.indices))) | (self.signs < 0))


def find_centers(state: PlannerState) -> Floats:
    """Return the point about which each variable is reflected: 1/2 for a probability, or 0."""
    low, high = state.dag.get_bounds(state.chain_variables)
    return np.where((low >= 0) & (high <= 1), 0.5, 0.0)


def build_root_prior(state: PlannerState) -> Terms:
    """Return the log prior of the remaining nodes whose parameters are all constant."""
    factors = []
    for factor in state.latent.select_factors(state.chain_variables):
        is_remaining = np.isin(factor.x.refs, state.chain_variables) | ~factor.x.is_symbolic
        is_root = np.asarray(is_remaining.reshape(len(factor), -1).all(axis=1))
        for parent in factor.get_parents():
            is_root &= ~parent.is_symbolic.reshape(parent.shape[0], -1).any(axis=1)
        if is_root.any() and not factor.distribution.spec.latent_conditions:
            factors.append(factor.take(np.flatnonzero(is_root)))
    return Terms.from_expressions(state.dag, list(build_log_densities(factors)))


class SymmetrySearch:
    """Tests candidates at some of the posterior `draws`, which are (draw, chain variable)."""

    def __init__(self, state: PlannerState, draws: Floats) -> None:
        self._state, variables = state, state.chain_variables
        self._centers = find_centers(state)
        self._low, self._high = (x - self._centers for x in state.dag.get_bounds(variables))
        self._is_integer = state.dag.is_integer[variables] != 0
        self._extremes = np.array([draws.min(axis=0), draws.max(axis=0)]) - self._centers
        is_scalar = ~np.isin(variables, state.latent.find_jointly_constrained(variables))
        self._is_reflectable = is_scalar & self._mark_in_range(-self._extremes)
        self._identity = SignedPermutation(np.arange(len(variables)), np.ones(len(variables)))
        self._density = BatchProgram.from_terms(state.terms, variables)
        self.root_prior = BatchProgram.from_terms(build_root_prior(state), variables)
        cost = state.terms.count_operands() + 10 * len(variables)
        self._max_count = int(np.clip(_MAX_SEARCH_COST / cost, 64, _MAX_CANDIDATE_COUNT))
        indices = np.linspace(0, len(draws) - 1, _TEST_DRAW_COUNT).astype(int)
        self._points = draws[indices] - self._centers
        self._values = self._compute_log_likelihood(self._points)

    def find_generators(self) -> Iterator[SignedPermutation]:
        """Yield maps that are their own inverses, and that generate the symmetries."""
        state = self._state
        signs = [np.isin(state.chain_variables, g.variables) for g in find_sign_groups(state.joint)]
        yield from filter(self._is_symmetry, (self._reflect(self._identity, m) for m in signs))
        for index in np.flatnonzero(self._is_reflectable)[: self._max_count]:
            reflection = self._reflect(self._identity, self._identity.indices == index)
            if self._is_symmetry(reflection):
                yield reflection
        arrays = self._collect_arrays()
        swaps = list(self._search_swaps(arrays, 1))
        yield from swaps
        suspects = find_mode_suspects(state, DEFAULT_CONFIG.modes.min_prior_conflict)
        if not swaps and len(suspects.variables):  # as for two lines in b[1:4]
            yield from self._search_swaps(arrays, _MAX_SWAPPED_SCALAR_COUNT)

    def _search_swaps(self, arrays: list[Ints], max_split_size: int) -> Iterator[SignedPermutation]:
        """Yield swaps of components. Arrays of up to `max_split_size` variables are split."""
        scalars: dict[object, list[int]] = {}
        for array in (a for a in arrays if (a >= 0).sum() <= max_split_size):
            for index in np.unique(array[array >= 0]).tolist():
                key = self._centers[index], self._low[index] >= 0, self._is_integer[index]
                scalars.setdefault(key, []).append(index)
        arrays = [array for array in arrays if (array >= 0).sum() > max_split_size]
        lengths = {2, *(length for array in arrays for length in array.shape)}
        for length in sorted(n for n in lengths if 2 <= n <= _MAX_COMPONENT_COUNT):
            scalar_swaps = [
                list(self._list_scalar_swaps(np.array(group), length)) for group in scalars.values()
            ]
            for pair in itertools.combinations(range(length), 2):
                if length <= _MAX_ALL_PAIRS_COUNT or pair[1] == pair[0] + 1:
                    choices = [list(self._list_array_swaps(a, length, pair)) for a in arrays]
                    yield from self._search_combinations(choices + scalar_swaps)

    def _compute_log_likelihood(self, centered: Floats) -> Floats:
        points = centered + self._centers
        return (self._density.evaluate(points) - self.root_prior.evaluate(points))[:, 0]

    def _mark_equal(self, values: Floats, expected: Floats) -> Mask:
        return np.asarray(abs(values - expected) < _TOLERANCE * (1 + abs(expected)))

    def _mark_in_range(self, centered: Floats) -> Mask:
        return np.asarray(((centered >= self._low) & (centered <= self._high)).all(axis=0))

    def _preserves_ranges(self, move: SignedPermutation) -> bool:
        """Return whether the images of all the draws are within the bounds of the variables."""
        return bool(
            self._mark_in_range(move.apply(self._extremes)).all()
            and np.array_equal(self._centers[move.indices], self._centers)
            and np.array_equal(self._is_integer[move.indices], self._is_integer)
            and self._is_reflectable[move.signs < 0].all()
        )

    def _is_symmetry(self, move: SignedPermutation) -> bool:
        if not move.mark_moved().any() or not self._preserves_ranges(move):
            return False
        values = self._compute_log_likelihood(move.apply(self._points))
        return bool(self._mark_equal(values, self._values).all())

    def _reflect(self, move: SignedPermutation, mask: Mask) -> SignedPermutation:
        return move._replace(signs=np.where(mask, -1.0, 1.0))

    def _collect_arrays(self) -> list[Ints]:
        """Return the arrays as indices of chain variables, with -1 for any other element."""
        variables = self._state.chain_variables
        order = np.argsort(variables)
        arrays: dict[str, Ints] = {}
        for factor in self._state.latent.select_factors(variables):
            is_present = np.isin(factor.x.refs, variables)
            indices = order[variables.searchsorted(factor.x.refs[is_present], sorter=order)]
            array = arrays.setdefault(factor.array.name, np.full(factor.array.refs.shape, -1))
            array.flat[factor.elements[is_present]] = indices
        return list(arrays.values())

    def _list_array_swaps(
        self, array: Ints, length: int, pair: tuple[int, int]
    ) -> Iterator[SignedPermutation]:
        """Yield the identity, and the swap of `pair` on each set of axes of `length`."""
        axes = [axis for axis, extent in enumerate(array.shape) if extent == length]
        order, is_present = np.arange(length), array >= 0
        order[list(pair)] = pair[::-1]
        for count in range(len(axes) + 1):
            for selected in itertools.combinations(axes, count):
                swapped = array
                for axis in selected:
                    swapped = swapped.take(order, axis)
                if np.array_equal(swapped >= 0, is_present):
                    move = self._permute(array[is_present], swapped[is_present])
                    yield move
                    if length == 2:
                        yield self._reflect(move, np.isin(self._identity.indices, array))

    def _list_scalar_swaps(self, group: Ints, length: int) -> Iterator[SignedPermutation]:
        """Yield each set of disjoint swaps, and for two components also with some reflections."""
        is_small = len(group) <= _MAX_SWAPPED_SCALAR_COUNT
        for order in _list_involutions(group.tolist()) if is_small else [{}]:
            move = self._permute(np.array([*order], int), np.array([*order.values()], int))
            yield move
            for index in group[self._is_reflectable[group]] if length == 2 else ():
                if index <= move.indices[index]:
                    reflected = [index, move.indices[index]]
                    yield self._reflect(move, np.isin(self._identity.indices, reflected))

    def _permute(self, targets: Ints, sources: Ints) -> SignedPermutation:
        indices = self._identity.indices.copy()
        indices[targets] = sources
        return self._identity._replace(indices=indices)

    def _search_combinations(
        self, choices: list[list[SignedPermutation]]
    ) -> Iterator[SignedPermutation]:
        """Yield the smallest symmetries that combine one map from each list in `choices`."""
        choices = [list(filter(self._preserves_ranges, moves)) for moves in choices]
        point = self._points[0]
        points, selections = point[None], np.zeros((1, 0), int)
        for moves in choices:
            changes = np.array([move.apply(point) - point for move in moves])
            # Beyond the limit, combinations with fewer reflections come first.
            rows, columns = np.divmod(np.arange(len(points) * len(moves)), len(moves))
            selections = np.column_stack([selections[rows], columns])
            reflection_counts = sum(
                np.array([(move.signs < 0).any() for move in each])[column]
                for each, column in zip(choices, selections.T, strict=False)
            )
            kept = np.argsort(reflection_counts, kind="stable")[: self._max_count]
            points, selections = points[rows[kept]] + changes[columns[kept]], selections[kept]
        points = np.clip(points, self._low, self._high)  # against rounding
        is_match = self._mark_equal(self._compute_log_likelihood(points), self._values[0])
        candidates = [self._combine(choices, selection) for selection in selections[is_match]]
        supports: list[Mask] = []
        for move in sorted(candidates, key=lambda move: move.mark_moved().sum()):
            is_moved = move.mark_moved()
            is_new = not any(
                (support < is_moved).any() and is_moved[support].all() for support in supports
            )
            if is_new and self._is_symmetry(move):
                supports.append(is_moved)
                yield move

    def _combine(
        self, choices: list[list[SignedPermutation]], selection: Ints
    ) -> SignedPermutation:
        indices, signs = self._identity
        for moves, index in zip(choices, selection, strict=True):
            indices, signs = indices[moves[index].indices], signs * moves[index].signs
        return SignedPermutation(indices, signs)


def _list_involutions(items: list[int]) -> Iterator[dict[int, int]]:
    """Yield each set of disjoint swaps of `items`, the empty one first."""
    if not items:
        yield {}
        return
    first, *others = items
    yield from _list_involutions(others)
    for other in others:
        for swaps in _list_involutions([item for item in others if item != other]):
            yield {first: other, other: first, **swaps}
