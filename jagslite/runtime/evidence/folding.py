"""Folding of a density onto one labelling, so that it does not matter which ones a sampler visits.

Let a finite group G of signed permutations leave the likelihood unchanged. The points that are
nearer to a reference point than all their images form a domain D, whose images tile the space. So

    ∫ p(x) dx = ∫_D Σ_σ p(σx) dx,    with    Σ_σ p(σx) = p(x) · Σ_σ prior(σx)/prior(x).

The last sum is |G| if the prior is symmetric too, such as K! for K exchangeable components.
"""

import contextlib
import math

import numpy as np

from jagslite.jit.pointers import Floats, Ints, Mask
from jagslite.planner.state import PlannerState
from jagslite.runtime.evidence.batch_evaluation import BatchProgram
from jagslite.runtime.evidence.symmetry_search import (
    SignedPermutation,
    SymmetrySearch,
    find_centers,
)

_MAX_GROUP_SIZE = 5040
_MAX_SCORE_COUNT = 2_000_000  # rows times elements of a group, at once
# Chains that cross between a point and its image this often need no folding, unless the two are
# this many standard deviations from the boundary.
_MIN_CROSSING_RATE = 0.1
_MIN_SEPARATION = 2.0
_MIN_MIXTURE_SIZE = 4  # variables in two components
_REFINEMENT_COUNT = 3
_REFERENCE_DRAW_COUNT = 500


class GroupTooLargeError(Exception):
    """The symmetries are too many to enumerate."""


class _Group:
    """All products of `generators`, as rows of `indices` and `signs` for the moved `columns`."""

    def __init__(self, generators: list[SignedPermutation]) -> None:
        self.generators = generators
        self.columns = np.flatnonzero(np.any([g.mark_moved() for g in generators], axis=0))
        # An element is stored as signs · (indices + 1), so that applying a generator composes them.
        moves = [
            SignedPermutation(
                self.columns.searchsorted(g.indices[self.columns]), g.signs[self.columns]
            )
            for g in generators
        ]
        elements = [np.arange(1.0, len(self.columns) + 1)]
        seen = {elements[0].tobytes()}
        for element in elements:
            for product in (move.apply(element) for move in moves):
                if product.tobytes() not in seen:
                    seen.add(product.tobytes())
                    elements.append(product)
            if len(elements) > _MAX_GROUP_SIZE:
                raise GroupTooLargeError
        self.indices, self.signs = np.abs(elements).astype(int) - 1, np.sign(elements)
        self._directions = np.zeros(self.signs.shape)

    def fit_reference(self, centered: Floats) -> None:
        """Take as the reference the mean of the folded draws, in units that the group preserves."""
        rows = centered[:: max(len(centered) // _REFERENCE_DRAW_COUNT, 1)]
        folded, reference = rows[:, self.columns], rows[0, self.columns]
        variances = np.square(folded).mean(axis=0)
        for _ in range(_REFINEMENT_COUNT):
            weighted = reference / (variances[self.indices].mean(axis=0) + np.finfo(float).tiny)
            np.put_along_axis(self._directions, self.indices, self.signs * weighted, axis=1)
            folded = self.fold(rows)
            reference, variances = folded.mean(axis=0), folded.var(axis=0)

    def find_nearest(self, centered: Floats) -> Ints:
        """Return the element that takes each row nearest to the reference; 0 is the identity."""
        chunk_count = 1 + len(centered) * len(self.signs) // _MAX_SCORE_COUNT
        chunks = np.array_split(centered[:, self.columns], chunk_count)
        return np.concatenate([(chunk @ self._directions.T).argmax(axis=1) for chunk in chunks])

    def fold(self, centered: Floats) -> Floats:
        nearest = self.find_nearest(centered)
        values = np.take_along_axis(centered[:, self.columns], self.indices[nearest], axis=1)
        return np.asarray(values * self.signs[nearest])


class Folding:
    """The folding of the density of `state`, fitted to `draws` (chain, draw, chain variable).

    Points have an integer k as a real number in [k, k + 1), so that ties have no mass.
    """

    def __init__(self, state: PlannerState, draws: Floats) -> None:
        self._is_integer = state.dag.is_integer[state.chain_variables] != 0
        self._centers = find_centers(state) + 0.5 * self._is_integer
        self._bounds = state.dag.get_bounds(state.chain_variables)
        rows = draws.reshape(-1, draws.shape[2])
        search = SymmetrySearch(state, self._round_integers(rows))
        self._prior: BatchProgram = search.root_prior
        centered = rows - self._centers
        self._groups = []
        for generators in _split_by_support(list(search.find_generators())):
            is_required = any(_needs_folding(generator, centered) for generator in generators)
            # The labellings of a mixture are worth folding even if the chains visit them all.
            if is_required or all(g.mark_moved().sum() >= _MIN_MIXTURE_SIZE for g in generators):
                with contextlib.suppress(*() if is_required else (GroupTooLargeError,)):
                    self._groups.append(_Group(generators))
        for group in self._groups:
            group.fit_reference(centered)
        sample = centered[:: max(len(rows) // 8, 1)]
        log_prior = self._compute_log_prior(sample)
        self._is_exact = [
            all(
                np.allclose(self._compute_log_prior(generator.apply(sample)), log_prior, 0, 1e-6)
                for generator in group.generators
            )
            for group in self._groups
        ]

    @property
    def is_trivial(self) -> bool:
        return not self._groups

    def fold(self, points: Floats) -> Floats:
        """Return the image in the domain of each row of `points`."""
        folded, centered = points.copy(), points - self._centers
        for group in self._groups:
            is_moved = group.find_nearest(centered) != 0
            values = group.fold(centered[is_moved]) + self._centers[group.columns]
            folded[np.ix_(is_moved, group.columns)] = values
        return folded

    def compute_log_multiplicity(self, points: Floats) -> Floats:
        """Return log Σ_σ p(σx)/p(x) at each row x of `points`, or -inf outside the domain."""
        centered, total = points - self._centers, np.zeros(len(points))
        for group, is_exact in zip(self._groups, self._is_exact, strict=True):
            total[group.find_nearest(centered) != 0] = -np.inf
            if is_exact:
                total += math.log(len(group.signs))
                continue
            image, values = centered.copy(), centered[:, group.columns]
            log_sum = np.full(len(points), -np.inf)
            for indices, signs in zip(group.indices, group.signs, strict=True):
                image[:, group.columns] = values[:, indices] * signs
                log_sum = np.logaddexp(log_sum, self._compute_log_prior(image))
            total += log_sum - self._compute_log_prior(centered)
        return total

    def _compute_log_prior(self, centered: Floats) -> Floats:
        points = self._round_integers(centered + self._centers)
        values = self._prior.evaluate(points.clip(*self._bounds))[:, 0]
        return np.where(np.isnan(values), -np.inf, values)

    def _round_integers(self, points: Floats) -> Floats:
        return np.where(self._is_integer, np.floor(points), points)


def _needs_folding(generator: SignedPermutation, centered: Floats) -> bool:
    """Return whether `generator` maps the draws to another mode, and not within their own."""
    differences = (centered - generator.apply(centered))[:, generator.mark_moved()]
    crossing_rates = np.mean(differences[1:] * differences[:-1] < 0, axis=0)
    is_separated = abs(differences).mean(axis=0) > _MIN_SEPARATION * abs(differences).std(axis=0)
    return bool((crossing_rates < _MIN_CROSSING_RATE).any() or is_separated.any())


def _split_by_support(generators: list[SignedPermutation]) -> list[list[SignedPermutation]]:
    """Return `generators` in sets that move disjoint variables, and so fold independently."""
    sets: list[tuple[Mask, list[SignedPermutation]]] = []
    for generator in generators:
        support, members = generator.mark_moved(), [generator]
        overlapping = [each for each in sets if (each[0] & support).any()]
        sets = [each for each in sets if not (each[0] & support).any()]
        for other_support, other_members in overlapping:
            support, members = support | other_support, members + other_members
        sets.append((support, members))
    return [members for _, members in sets]
