"""Implements `PlotRun`."""

from collections.abc import Sequence

from jagslite.results.draws import Draws
from jagslite.results.run_protocols.plots import CurveRequest, CurveSet, RunSettings
from jagslite.runtime.operations.base import RunBase


class PlotOperations(RunBase):
    def get_settings(self) -> RunSettings:
        return RunSettings(self.record.seed, self.record.version, self.record.warmup)

    def compute_curves(self, request: CurveRequest) -> CurveSet:
        from jagslite.runtime.curves.response import compute_curves

        return self._evaluate_model([request.name], compute_curves, request)

    def replicate_observations(self, names: Sequence[str], draw_count: int) -> Draws:
        from jagslite.runtime.evaluation.prediction import predict
        from jagslite.runtime.evaluation.resampling import ThinnedPosterior

        dialect_name = self.record.spec.dialect.name
        return self._evaluate_model(
            (),
            lambda model, posterior: predict(
                model, ThinnedPosterior(posterior, draw_count), dialect_name, None, names, None
            ),
        )
