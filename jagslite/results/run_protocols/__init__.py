"""What a fit needs from the model and the chains that made it."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol

from jagslite.results.run_protocols.checks import CheckRun
from jagslite.results.run_protocols.criteria import CriteriaRun
from jagslite.results.run_protocols.evidence import EvidenceRun
from jagslite.results.run_protocols.nodes import NodeRun
from jagslite.results.run_protocols.plots import PlotRun
from jagslite.results.trace import Floats, Trace

if TYPE_CHECKING:
    from jagslite.language.tree import ModelTree
    from jagslite.results.fit import Fit


class Run(CheckRun, CriteriaRun, EvidenceRun, NodeRun, PlotRun, Protocol):
    @property
    def tree(self) -> ModelTree: ...

    @property
    def plan(self) -> object:
        """Prints as the table of which sampler updated which nodes."""

    def get_observed_values(self) -> dict[str, Floats]:
        """Return each variable with an observed `~` node, with NaN where it is unobserved."""

    def compute_log_likelihood(self) -> dict[str, Trace]:
        """Return the log density of each observed node at each draw, and NaN for other nodes."""

    def compute_penalty(self) -> float:
        """Return Plummer's pD: the mean Kullback-Leibler divergence between pairs of chains."""

    def predict(self, new_data: Any, monitor: Sequence[str] | None, resample: Any) -> Fit:
        """Return predictions for `new_data`, or replicates of the observations if it is None."""

    def save(self, fit: Fit, path: str | PathLike[str]) -> None: ...
