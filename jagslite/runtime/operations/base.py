"""The state that every operation on a run reads."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.replay import PosteriorDraws
from jagslite.runtime.shared_model import SharedModel
from jagslite.runtime.storage.run_record import RunRecord

T = TypeVar("T")


class RunBase:
    def __init__(self, record: RunRecord, model: SharedModel | None = None) -> None:
        self.record, self.model = record, model or SharedModel(record.spec)
        self._posterior = PosteriorDraws(self.model, record)

    def _evaluate_model(
        self, monitors: Iterable[str], function: Callable[..., T], *arguments: Any
    ) -> T:
        """Return `function(model, posterior, *arguments)`, for a private copy of the model.

        That copy has the derived nodes if `monitors` name any.
        """
        from jagslite.runtime.evaluation.extended_model import build_fitted_model

        def evaluate(compiled: CompiledModel, posterior: PosteriorDraws) -> T:
            with np.errstate(all="ignore"):
                model, draws = build_fitted_model(compiled, posterior, self.record, monitors)
                return function(model, draws, *arguments)

        return self._posterior.evaluate_consistently(evaluate)
