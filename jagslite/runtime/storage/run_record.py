"""The data that describe a run, from which it can be saved, continued or replayed."""

from collections.abc import Mapping
from typing import NamedTuple

from jagslite.jit.pointers import Floats
from jagslite.results.trace import Trace
from jagslite.runtime.compiled_model import ModelSpec
from jagslite.runtime.storage.chain_states import ChainStates
from jagslite.runtime.storage.recording import DerivedRelations, Request


class RunRecord(NamedTuple):
    """A run that has made at least one draw."""

    spec: ModelSpec
    request: Request
    states: ChainStates
    iterations: range  # of the draws
    traces: Mapping[str, Trace]
    moments: Mapping[str, tuple[Floats, Floats]]
    saved_version: str | None = None  # None unless read from a file; empty if the file has none
    derivations: tuple[DerivedRelations, ...] = ()
    derived_traces: Mapping[str, Trace] = {}

    @property
    def seed(self) -> int | None:
        """The argument `seed`, or None if none was given or saved."""
        return self.request.seed

    @property
    def warmup(self) -> int:
        """The number of iterations that each chain discarded before recording began."""
        return self.iterations.start - self.request.thin

    @property
    def version(self) -> str | None:
        """The version of jagslite that made the last draw, or None if it was not saved."""
        if self.saved_version is not None:
            return self.saved_version or None
        from importlib.metadata import version  # too slow to import for every run

        return version("jagslite")

    @property
    def sweep_count(self) -> int:
        """The iterations since recording began, which can end between two draws."""
        return self.states.last_iteration - self.warmup


class WarmupRecord(NamedTuple):
    """A run that is still in warm-up, which ends at iteration `warmup`."""

    spec: ModelSpec
    request: Request
    states: ChainStates
    warmup: int
