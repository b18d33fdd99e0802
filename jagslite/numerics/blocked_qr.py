"""The triangular factor in the QR factorisation of a matrix with many more rows than columns."""

import numpy as np

from jagslite.jit.pointers import Floats

_CHUNK_ROW_COUNT = 256  # rows that are factorised at a time, to stay in the cache


def compute_triangular_factors(designs: Floats) -> Floats:
    """Return the R of each design, by the tall-skinny QR algorithm (Demmel et al. 2012)."""
    count, row_count, width = designs.shape
    chunk_count = row_count // max(_CHUNK_ROW_COUNT, 4 * width)
    if chunk_count <= 1:
        return np.asarray(np.linalg.qr(designs, mode="r"))
    end = row_count - row_count % chunk_count
    factors = compute_triangular_factors(designs[:, :end].reshape(count * chunk_count, -1, width))
    stacked = np.concatenate([factors.reshape(count, -1, width), designs[:, end:]], axis=1)
    return compute_triangular_factors(stacked)
