"""Storage in two bits per entry, for columns such as genotypes that take at most four values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jagslite.jit.simd import LANE_COUNT
from jagslite.selection import packed_kernels
from jagslite.selection.kernels import Conditionals, Floats, Matrix, Moments, SweepState
from jagslite.selection.storage import (
    Columns,
    Sweep,
    allocate_array,
    compute_variance_weights,
    iterate_tiles,
)


def encode_columns(X: Any) -> tuple[Matrix, Floats] | None:
    """Return the `codes` and `levels` of `X`, or None if a column has more than four values.

    `X` is read by tiles, and has no infinite value. NaN counts as a value. Unused levels are 0.
    """
    n, p = X.shape
    group_count = (p + 3) // 4
    codes = allocate_array((group_count, n), np.dtype(np.uint8), isinstance(X, np.memmap))
    levels = np.full((p, 4), np.inf)
    for rows, variables in iterate_tiles(X.shape):
        tile = np.array(X[rows, variables].T, float, order="C")
        if not packed_kernels.encode_tile(tile, codes, levels, rows.start, variables.start):
            return None
    return codes, np.where(levels == np.inf, 0.0, levels)


class PackedColumns(Columns):
    """Entry (i, j) of X is `levels[j, codes[j // 4, i] >> 2 * (j % 4) & 3]`."""

    batch_size = LANE_COUNT

    def __init__(self, codes: Matrix, levels: Floats) -> None:
        self.p, self.n, self.levels = len(levels), codes.shape[1], levels
        *occurring, level_counts = packed_kernels.count_patterns(codes)
        self.level_counts = level_counts[: self.p]
        mean = (levels * (self.level_counts / self.n)).sum(axis=1)
        self.center = np.where((levels == levels.round()).all(axis=1), mean.round(), mean)
        centered = np.zeros(level_counts.shape)
        centered[: self.p] = levels - self.center[:, None]
        self._patterns = packed_kernels.Patterns(codes, centered, *occurring)

    def replace_levels(self, levels: Floats) -> "PackedColumns":
        return PackedColumns(self._patterns.codes, levels)

    def extract(self, indices: Matrix) -> Floats:
        indices = np.arange(self.p)[indices]  # the kernel does not check bounds
        return packed_kernels.extract_columns(*self._patterns[:2], indices)

    def multiply(self, beta: Floats) -> Floats:
        linear = np.array(beta, float, ndmin=2)
        product: Floats = packed_kernels.sum_columns(self._patterns, linear, 0 * linear)[0]
        return product

    def multiply_transposed(self, vectors: Floats) -> Floats:
        products = np.empty((self.p, len(vectors)))
        for first in range(0, len(vectors), LANE_COUNT):
            lanes = np.array(vectors[first : first + LANE_COUNT], float, order="C")
            sums, _, _ = packed_kernels.compute_moments(self._patterns, lanes, 1)
            products[:, first : first + LANE_COUNT] = sums[: self.p, : len(lanes)]
        return products

    def compute_moments(self, d: Floats, vectors: Floats) -> tuple[Floats, Floats]:
        lanes = np.vstack([d, d * vectors[: LANE_COUNT - 1]])
        sums, squares, _ = packed_kernels.compute_moments(self._patterns, lanes, 2)
        others = self.multiply_transposed(d * vectors[LANE_COUNT - 1 :])
        return squares[: self.p, 0].copy(), np.hstack([sums[: self.p, 1 : len(lanes)], others])

    def compute_sweep_moments(self, weights: Sequence[Floats], basis: Floats) -> list[Moments]:
        d = np.array(weights)
        sums, squares, couplings = packed_kernels.compute_moments(self._patterns, d, 2)
        cross = np.empty((len(d), self.p, len(basis)))
        cross[:, :, 0] = sums[: self.p, : len(d)].T
        if len(basis) > 1:
            others = self.multiply_transposed((d[:, None] * basis[1:]).reshape(-1, self.n))
            cross[:, :, 1:] = others.reshape(self.p, len(d), -1).swapaxes(0, 1)
        return [Moments(squares[: self.p, k], cross[k], couplings[:, k]) for k in range(len(d))]

    def run_sweeps(
        self, sweeps: Sequence[Sweep], basis: Floats, step: int, computes_variance: bool
    ) -> Floats:
        conditionals, states = zip(*sweeps, strict=True)
        joined = SweepState(*map(np.concatenate, zip(*states, strict=True)))
        joined_conditionals = Conditionals(*map(np.concatenate, zip(*conditionals, strict=True)))
        packed_kernels.run_sweeps(self._patterns, joined_conditionals, joined, step)
        for lane, state in enumerate(states):
            for target, source in zip(state, joined, strict=True):
                target[:] = source[lane * len(target) : (lane + 1) * len(target)]
        if not computes_variance:
            return np.empty((0, self.n))
        variances, weights = map(np.array, zip(*map(compute_variance_weights, sweeps), strict=True))
        terms = packed_kernels.sum_columns(self._patterns, weights[:, 0].copy(), variances)
        if len(basis) > 1:
            rows = np.ascontiguousarray(weights[:, 1:]).reshape(-1, self.p)
            batches = np.split(rows, range(LANE_COUNT, len(rows), LANE_COUNT))
            sums = [packed_kernels.sum_columns(self._patterns, a, 0 * a) for a in batches]
            terms += (np.vstack(sums).reshape(len(sweeps), -1, self.n) * basis[1:]).sum(axis=1)
        return terms

    def select_rows(self, rows: Matrix) -> Columns:
        return PackedColumns(self._patterns.codes.take(rows, axis=1), self.levels)

    def to_arrays(self) -> dict[str, Matrix]:
        return {"codes": self._patterns.codes, "levels": self.levels}
