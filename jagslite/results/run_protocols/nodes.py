"""What `NodeMethods` needs from the model and the chains."""

from collections.abc import Sequence
from typing import Protocol, Self

from jagslite.data import Dataset
from jagslite.results.draws import Draws
from jagslite.results.trace import Labels, Trace


class NodeDeriver(Protocol):
    def derive_traces(
        self, fit: Draws, relations: str, data: Dataset
    ) -> tuple[dict[str, Trace], dict[str, Labels]]:
        """Return the draws and the labels of the variables that `relations` define."""


class NodeRun(NodeDeriver, Protocol):
    def compute_trace(self, fit: Draws, name: str) -> Trace:
        """Return the draws of the node or part `name`, whose subscripts may be labels of `fit`."""

    def add_derivation(self, relations: str, data: Dataset, traces: dict[str, Trace]) -> Self:
        """Return a copy that also has the derived nodes `traces`, which `relations` define."""

    def get_derivations(self) -> Sequence[tuple[str, Dataset]]:
        """Return the arguments of each call of `derive_nodes`, in order."""
