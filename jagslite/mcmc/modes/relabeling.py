"""The choice of one labelling for a mixture whose components are exchangeable."""

import numpy as np

from jagslite.jit.pointers import Floats, Mask
from jagslite.mcmc.modes.search import Modes

_VALUE_TOLERANCE = 0.02
_TIED_DISTANCE_RATIO = 1.05


def mark_relabeled_modes(
    modes: Modes, values: Floats, initial_values: Floats, tolerance: float
) -> tuple[Mask, bool]:
    """Mark all but one of each set of modes that permute each other's `values` (mode, variable).

    Log densities within `tolerance` count as equal, and so do a probability and its complement.
    The largest mode keeps the labelling nearest to `initial_values`, or else the one whose values
    increase. Each other mode keeps the labelling nearest to that. Also returns whether the largest
    has several labellings, of which `initial_values` favour none.
    """
    log_densities, log_masses = modes.log_densities[:, 0], modes.log_masses[:, 0]
    keys = np.sort(np.where((values > 0.5) & (values < 1), 1 - values, values), axis=1)
    is_close = np.isclose(keys[:, None], keys, rtol=_VALUE_TOLERANCE, atol=_VALUE_TOLERANCE)
    is_copy = is_close.all(axis=2) & (np.abs(log_densities[:, None] - log_densities) < tolerance)
    is_relabeled, is_visited = np.zeros((2, len(values)), bool)
    scales = np.abs(values).max(axis=0) + np.abs(initial_values)
    reference, is_undecided = initial_values, False
    for rank, mode in enumerate(np.argsort(-log_masses)):
        if is_visited[mode]:
            continue
        copies = np.flatnonzero(is_copy[mode] & ~is_visited)
        differences = values[copies] - reference
        distances = np.square(differences / scales if rank else differences).sum(axis=1)
        nearest = copies[~(distances > _TIED_DISTANCE_RATIO * distances.min())]
        # The variable that differs most decides, and the first of two that are swapped.
        spread = np.ptp(values[nearest], axis=0)
        decisive = int(np.argmax(spread > spread.max() / _TIED_DISTANCE_RATIO))
        kept = nearest[values[nearest, decisive].argmin()]
        is_visited[copies], is_relabeled[copies] = True, copies != kept
        if not rank:
            reference, is_undecided = values[kept], len(nearest) == len(copies) > 1
    return is_relabeled, is_undecided
