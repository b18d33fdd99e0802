"""Implements `CheckRun`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jagslite.jit.pointers import Floats
from jagslite.results.trace import Trace
from jagslite.runtime.operations.base import RunBase

if TYPE_CHECKING:
    from jagslite.results.prior_draws import PriorDraws
    from jagslite.results.replicates import Replicates


class CheckOperations(RunBase):
    def simulate_replicates(
        self, names: Sequence[str] | None, group_by: str | None, resample: Any, with_expected: bool
    ) -> Replicates:
        from jagslite.runtime.evaluation.replicates import simulate_replicates

        if isinstance(resample, Iterator):  # the evaluation may run twice
            resample = list(resample)
        return self._evaluate_model(
            (), simulate_replicates, names, group_by, resample, with_expected
        )

    def sample_prior(self, names: Sequence[str], draw_count: int) -> PriorDraws:
        from jagslite.runtime.evaluation.priors import sample_proper_priors

        return self._evaluate_model(names, sample_proper_priors, names, draw_count)

    def compute_log_prior(self, names: Sequence[str] | None) -> dict[str, Trace]:
        from jagslite.runtime.evaluation.priors import compute_log_prior

        return self._evaluate_model((), compute_log_prior, names)

    def compute_total_log_likelihood(self) -> Floats:
        from jagslite.runtime.evaluation.priors import compute_total_log_likelihood

        return self._evaluate_model((), compute_total_log_likelihood)

    def compute_prior_densities(self, grids: Mapping[str, Floats]) -> dict[str, Floats]:
        from jagslite.runtime.evaluation.priors import compute_prior_densities

        return self._evaluate_model((), lambda model, _: compute_prior_densities(model, grids))

    def find_integer_names(self) -> frozenset[str]:
        from jagslite.runtime.evaluation.prediction import find_integer_names

        with self.model.lock:
            return find_integer_names(self.model.compiled.graph)
