"""What `CheckMethods` needs from the model and the chains."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from jagslite.results.trace import Floats, Trace

if TYPE_CHECKING:
    from jagslite.results.prior_draws import PriorDraws
    from jagslite.results.replicates import Replicates


class CheckRun(Protocol):
    def simulate_replicates(
        self, names: Sequence[str] | None, group_by: str | None, resample: Any, with_expected: bool
    ) -> Replicates:
        """Return replicates of the responses `names`, with each unit's latent nodes redrawn."""

    def sample_prior(self, names: Sequence[str], draw_count: int) -> PriorDraws:
        """Return `draw_count` prior draws per chain of those of `names` that can be drawn."""

    def compute_log_prior(self, names: Sequence[str] | None) -> dict[str, Trace]:
        """Return the log prior density of each node of `names`; by default, of the top level."""

    def compute_total_log_likelihood(self) -> Floats:
        """Return the log-likelihood of all the data, as (chain, draw)."""

    def compute_prior_densities(self, grids: Mapping[str, Floats]) -> dict[str, Floats]:
        """Return the density on its grid of each scalar whose prior has constant parameters."""

    def find_integer_names(self) -> frozenset[str]:
        """Return the variables that can take only integer values."""
