"""Implements `CriteriaRun`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.results.run_protocols.criteria import ObservationSelection
from jagslite.runtime import arguments
from jagslite.runtime.operations.base import RunBase

if TYPE_CHECKING:
    from jagslite.results.criteria import Elpd


class CriteriaOperations(RunBase):
    def compute_waic(self, selection: ObservationSelection) -> Elpd:
        from jagslite.runtime.evaluation.predictive.scores import compute_waic

        return self._evaluate_score(compute_waic, selection)

    def compute_loo(
        self, selection: ObservationSelection, max_refits: int | None, executor: Executor | None
    ) -> Elpd:
        from jagslite.runtime.evaluation.predictive.scores import compute_loo

        if max_refits is not None:
            max_refits = arguments.validate_count("max_refits", max_refits, 0)
        executor = arguments.validate_executor(executor)
        return self._evaluate_score(compute_loo, selection, max_refits, executor)

    def cross_validate(
        self, selection: ObservationSelection, fold_count: int, seed: int, executor: Executor | None
    ) -> Elpd:
        from jagslite.runtime.evaluation.predictive.scores import cross_validate

        fold_count = arguments.validate_count("fold_count", fold_count, 2)
        seed, executor = arguments.validate_seed(seed) or 0, arguments.validate_executor(executor)
        return self._evaluate_score(cross_validate, selection, fold_count, seed, executor)

    def score_data(self, selection: ObservationSelection, new_data: Any, resample: Any) -> Elpd:
        from jagslite.runtime.evaluation.predictive.held_out import score_data

        if isinstance(resample, Iterator):  # the evaluation may run twice
            resample = list(resample)
        return self._evaluate_score(score_data, selection, new_data, resample)

    def _evaluate_score(self, compute_score: Callable[..., Elpd], *options: Any) -> Elpd:
        with np.errstate(all="ignore"):
            return self._posterior.evaluate_consistently(
                lambda compiled, posterior: compute_score(compiled, posterior, *options)
            )
