"""Implements `NodeRun`."""

from collections.abc import Sequence
from typing import Self

from jagslite.data import Dataset
from jagslite.results.draws import Draws
from jagslite.results.trace import Labels, Trace
from jagslite.runtime.operations.base import RunBase
from jagslite.runtime.storage.recording import DerivedRelations

_MAX_CACHED_BYTES = 100_000_000


class NodeOperations(RunBase):
    # The variable that was computed last, so that a loop over its elements evaluates it once.
    _cached_trace: Trace | None = None

    def compute_trace(self, fit: Draws, name: str) -> Trace:
        from jagslite.runtime.evaluation import model_nodes

        with self.model.lock:
            entire, part = model_nodes.resolve_part(self.model.compiled, name, fit.labels)
            is_cacheable = 8 * fit.chains * fit.draws * entire.refs.size <= _MAX_CACHED_BYTES
            trace = self._cached_trace
            if trace is None or trace.name != entire.name:
                trace = self._posterior.evaluate_consistently(
                    lambda compiled, posterior: model_nodes.compute_trace(
                        compiled, posterior, self.record, entire if is_cacheable else part
                    )
                )
            if not is_cacheable:
                return trace
            self._cached_trace = trace
        return Draws({entire.name: trace}, labels=fit.labels).get_trace(name)

    def derive_traces(
        self, fit: Draws, relations: str, data: Dataset
    ) -> tuple[dict[str, Trace], dict[str, Labels]]:
        from jagslite.runtime.evaluation.derivation import derive_from_run

        return self._posterior.evaluate_consistently(
            lambda compiled, posterior: derive_from_run(
                compiled, posterior, self.record, fit, DerivedRelations(relations, data)
            )
        )

    def add_derivation(self, relations: str, data: Dataset, traces: dict[str, Trace]) -> Self:
        record = self.record._replace(
            derivations=(*self.record.derivations, DerivedRelations(relations, data)),
            derived_traces={**self.record.derived_traces, **traces},
        )
        run = type(self)(record, self.model)
        run._posterior = self._posterior  # keeps the draws of a replay
        return run

    def get_derivations(self) -> Sequence[tuple[str, Dataset]]:
        return self.record.derivations
