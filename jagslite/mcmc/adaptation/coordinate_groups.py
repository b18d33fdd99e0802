"""Small groups of correlated coordinates, such as the parameters of each item of a test.

Each such group needs directions of its own, so many groups exceed the rank of any correction. The
covariance G of the gradients estimates the posterior's precision, so it shows which coordinates are
directly coupled. In each group, let D = diag(G)^(−1/2), and let V hold the eigenvectors of DGD.
With P = DVD⁻¹, the coordinates P⁻¹u of a group then have a diagonal precision.
"""

import math
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats, Ints
from jagslite.mcmc.metric import MAX_GROUP_SIZE, MAX_GROUPED_COUNT

_MIN_VARIANCE_INFLATION = 1.25  # of a coordinate: its variance over its conditional variance
_MIN_CORRELATION, _MIN_Z_SCORE = 0.45, 3.5  # of two gradients


class GroupBatch(NamedTuple):
    """Groups of one size."""

    indices: Ints  # (group, member)
    matrices: Floats  # the blocks of P


class GroupRotation(NamedTuple):
    """P. Its methods take and return vectors along the last axis."""

    batches: tuple[GroupBatch, ...] = ()

    def apply(self, x: Floats) -> Floats:
        """Return Px."""
        for indices, matrices in self.batches:
            x = _multiply_groups(matrices, x, indices)
        return x

    def apply_inverse(self, x: Floats) -> Floats:
        """Return P⁻¹x."""
        for indices, matrices in self.batches:
            x = _multiply_groups(np.asarray(np.linalg.inv(matrices), np.float64), x, indices)
        return x

    def apply_transpose(self, x: Floats) -> Floats:
        """Return Pᵀx."""
        for indices, matrices in self.batches:
            x = _multiply_groups(matrices.swapaxes(1, 2), x, indices)
        return x

    def list_entries(self) -> tuple[Ints, Floats]:
        """Return the row and column, and the value, of each entry of P − I within a group."""
        positions, values = [np.zeros((0, 2), np.int64)], [np.zeros(0)]
        for indices, matrices in self.batches:
            pairs = np.broadcast_arrays(indices[:, :, None], indices[:, None])
            positions.append(np.stack(pairs, axis=-1).reshape(-1, 2))
            values.append((matrices - np.eye(indices.shape[1])).ravel())
        return np.concatenate(positions), np.concatenate(values)


def estimate_group_rotation(draws: Floats, gradients: Floats) -> GroupRotation:
    gradient_scales = gradients.std(axis=0)
    scores = (gradients - gradients.mean(axis=0)) / gradient_scales
    # Cov(u, g) = −1, so this is Var(u)·Var(g), with less noise.
    inflations = draws.var(axis=0) / np.square((draws * scores).mean(axis=0))
    candidates = np.argsort(-inflations, kind="stable")[:MAX_GROUPED_COUNT]
    candidates = candidates[inflations[candidates] > _MIN_VARIANCE_INFLATION]
    # Draws are autocorrelated, so a correlation counts only if both halves of them show it.
    first, second = (
        _compute_correlations(half) for half in np.array_split(scores[:, candidates], 2)
    )
    strengths = np.minimum(np.abs(first), np.abs(second)) * (first * second > 0)
    threshold = max(_MIN_CORRELATION, math.tanh(_MIN_Z_SCORE / math.sqrt(len(scores) / 2)))
    groups, correlations, batches = _merge_correlated(strengths, threshold), first + second, []
    for size in sorted({len(group) for group in groups}):
        members = np.array([group for group in groups if len(group) == size])
        vectors = np.linalg.eigh(correlations[members[:, :, None], members[:, None]])[1]
        scales = gradient_scales[candidates[members]]
        matrices = vectors * scales[:, None] / scales[:, :, None]
        batches.append(GroupBatch(candidates[members], matrices))
    return GroupRotation(tuple(batches))


def _compute_correlations(x: Floats) -> Floats:
    standardized = (x - x.mean(axis=0)) / x.std(axis=0)
    return np.asarray(np.nan_to_num(standardized.T @ standardized / len(x)))


def _merge_correlated(strengths: Floats, threshold: float) -> list[tuple[int, ...]]:
    """Join the pairs above `threshold`, strongest first, into groups of up to `MAX_GROUP_SIZE`."""
    rows, columns = np.nonzero(np.triu(strengths > threshold, 1))
    order = np.argsort(-strengths[rows, columns], kind="stable")[: MAX_GROUP_SIZE * len(strengths)]
    group_of = [(index,) for index in range(len(strengths))]
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        merged = group_of[row] + group_of[column]
        if row not in group_of[column] and len(merged) <= MAX_GROUP_SIZE:
            for index in merged:
                group_of[index] = merged
    return [group for group in dict.fromkeys(group_of) if len(group) > 1]


def _multiply_groups(matrices: Floats, x: Floats, indices: Ints) -> Floats:
    result = x.copy()
    result[..., indices] = (matrices @ x[..., indices, None])[..., 0]
    return result
