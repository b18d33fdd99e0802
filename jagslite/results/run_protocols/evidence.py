"""What `EvidenceMethods` needs from the model and the chains."""

from typing import NamedTuple, Protocol

from jagslite.results.trace import Floats


class Observations(NamedTuple):
    observed: dict[str, Floats]  # flat, for each variable that the marginal likelihood covers
    supplied: dict[str, Floats]  # all the data that the model reads, covariates too
    has_custom_likelihood: bool  # as with the zeros trick, whose real data are not `observed`


class EvidenceRun(Protocol):
    def estimate_marginal_likelihood(self, method: str, mcse: float) -> tuple[float, float, str]:
        """Return the log marginal likelihood, its Monte Carlo error and the estimator's name."""

    def estimate_log_savage_dickey_ratio(
        self, name: str, value: Floats, mcse: float
    ) -> tuple[float, float]:
        """Return the log Bayes factor for `name` = `value`, and its Monte Carlo error."""

    def collect_evidence_data(self) -> Observations:
        """Return the data, to check that two marginal likelihoods are comparable."""
