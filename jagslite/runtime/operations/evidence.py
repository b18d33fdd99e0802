"""Implements `EvidenceRun`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np

from jagslite.runtime.operations.base import RunBase

if TYPE_CHECKING:
    from jagslite.jit.pointers import Floats
    from jagslite.results.run_protocols.evidence import Observations
    from jagslite.runtime.evidence.chains import ModelVariant, PosteriorSampler

_KEY_SALT = 0x4D41_5247  # separates these random numbers from others that a fit's keys seed


class EvidenceOperations(RunBase):
    @functools.cached_property
    def _marginal_likelihoods(self) -> dict[tuple[str, float], tuple[float, float, str]]:
        return {}

    def estimate_marginal_likelihood(self, method: str, mcse: float) -> tuple[float, float, str]:
        from jagslite.runtime.evidence.marginal_likelihood import estimate_marginal_likelihood

        with self.model.lock, np.errstate(all="ignore"):
            if (method, mcse) not in self._marginal_likelihoods:
                rng = self._create_evidence_rng()
                self._marginal_likelihoods[method, mcse] = estimate_marginal_likelihood(
                    self._build_variant(), lambda: self._create_sampler(rng), method, mcse, rng
                )
            return self._marginal_likelihoods[method, mcse]

    def estimate_log_savage_dickey_ratio(
        self, name: str, value: Floats, mcse: float
    ) -> tuple[float, float]:
        from jagslite.runtime.evidence.marginal_likelihood import estimate_log_savage_dickey_ratio

        with self.model.lock, np.errstate(all="ignore"):
            rng = self._create_evidence_rng()
            return estimate_log_savage_dickey_ratio(
                self._build_variant(), lambda: self._create_sampler(rng), name, value, mcse, rng
            )

    def collect_evidence_data(self) -> Observations:
        from jagslite.runtime.evidence.observations import collect_observations

        with self.model.lock, np.errstate(all="ignore"):
            return collect_observations(self._build_variant().build_graph())

    def _create_evidence_rng(self) -> np.random.Generator:
        return np.random.default_rng([_KEY_SALT, *(key % 2**64 for key in self._posterior.keys)])

    def _build_variant(self) -> ModelVariant:
        from jagslite.runtime.evidence.chains import ModelVariant

        return ModelVariant(self.model.compiled.tree, self.model.compiled.spec)

    def _create_sampler(self, rng: np.random.Generator) -> PosteriorSampler:
        from jagslite.runtime.evidence.chains import create_fit_sampler

        compiled = self.model.compiled
        return create_fit_sampler(
            self._build_variant(), compiled, self.record, self._posterior, rng
        )
