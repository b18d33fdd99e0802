"""Observations with their replicates, as predictive checks and their plots read them."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from jagslite.results.trace import Floats, Indices


class Response(NamedTuple):
    """One observed variable. Each array has a row per draw and a column per element in `mask`.

    `observed` has a single row, unless it holds posterior draws of censored values. `expected` is
    None if it was not requested.
    """

    name: str
    mask: NDArray[np.bool_]
    is_discrete: bool
    observed: Floats
    replicated: Floats
    expected: Floats | None
    unit_indices: Indices  # elements that share a discrete latent state are in one unit
    group_indices: Indices | None

    @property
    def is_count(self) -> bool:
        return self.is_discrete and bool(self.observed.min() >= 0 <= self.replicated.min())

    @property
    def is_binary(self) -> bool:
        return self.is_count and bool(self.observed.max() <= 1 >= self.replicated.max())

    def sum_by(self, indices: Indices | None) -> "Response":
        """Return the total of each class of equal `indices`, in order, or `self` for None."""
        if indices is None:
            return self
        classes, inverse = np.unique(indices, return_inverse=True)
        incidence = sparse.csr_array((np.ones(len(inverse)), (np.arange(len(inverse)), inverse)))
        return self._replace(
            mask=np.ones(len(classes), bool),
            observed=np.asarray(self.observed @ incidence),
            replicated=np.asarray(self.replicated @ incidence),
            expected=None if self.expected is None else np.asarray(self.expected @ incidence),
            unit_indices=classes,
            group_indices=None if self.group_indices is None else classes,
        )


class Replicates(NamedTuple):
    """The `responses`, whose rows are ordered by chain, and the latent variables drawn again."""

    responses: list[Response]
    chain_count: int
    redrawn_names: tuple[str, ...]
    group_labels: tuple[str, ...]
