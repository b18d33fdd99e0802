"""The link from a fit to the model and the chains that made it."""

import functools
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

import numpy as np

from jagslite.jit.pointers import Floats
from jagslite.language.tree import ModelTree
from jagslite.planner.plan import Plan
from jagslite.results.fit import Fit
from jagslite.results.trace import Trace
from jagslite.runtime.operations.checks import CheckOperations
from jagslite.runtime.operations.criteria import CriteriaOperations
from jagslite.runtime.operations.evidence import EvidenceOperations
from jagslite.runtime.operations.nodes import NodeOperations
from jagslite.runtime.operations.plots import PlotOperations


class Run(CheckOperations, CriteriaOperations, EvidenceOperations, NodeOperations, PlotOperations):
    """Implements the `Run` protocol, by calling the evaluation modules under the lock of the model.

    Those modules are imported on first use, so that sampling does not load them.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the record, since a compiled model holds addresses of this process."""
        self._ensure_checkpoint()
        return Run, (self.record,)

    @functools.cached_property
    def tree(self) -> ModelTree:
        return self.record.spec.build_tree()

    @property
    def plan(self) -> Plan:
        with self.model.lock:
            return self.model.compiled.describe_plan()

    def get_observed_values(self) -> dict[str, Floats]:
        from jagslite.runtime.evaluation.log_likelihood import get_observed_values

        with self.model.lock:
            values = get_observed_values(self.model.compiled.graph)
        return {name: x.reshape(()) if x.shape == (1,) else x for name, x in values.items()}

    def compute_log_likelihood(self) -> dict[str, Trace]:
        from jagslite.runtime.evaluation.log_likelihood import compute_log_likelihood

        return self._posterior.evaluate_consistently(compute_log_likelihood)

    def compute_penalties(self) -> dict[str, Trace]:
        """Return each observed node's contribution to pD, at each draw."""
        from jagslite.runtime.evaluation.log_likelihood import compute_penalties

        return self._posterior.evaluate_consistently(compute_penalties)

    def compute_penalty(self) -> float:
        traces = self.compute_penalties().values()
        return float(sum(np.nansum(trace.values.mean(axis=(0, 1))) for trace in traces))

    def predict(self, new_data: Any, monitor: Sequence[str] | None, resample: Any) -> Fit:
        from jagslite.runtime.evaluation.prediction import predict

        if isinstance(resample, Iterator):  # the evaluation may run twice
            resample = list(resample)
        dialect_name = self.record.spec.dialect.name
        return self._evaluate_model(
            monitor or (), predict, dialect_name, new_data, monitor, resample
        )

    def save(self, fit: Fit, path: str | PathLike[str]) -> None:
        from jagslite.runtime.storage.saving import save_fit

        self._ensure_checkpoint()
        save_fit(fit, self.record, path)

    def _ensure_checkpoint(self) -> None:
        with self.model.lock:
            if not self.record.states.has_checkpoint:
                self.record.states.create_checkpoint(self.model.compiled)
