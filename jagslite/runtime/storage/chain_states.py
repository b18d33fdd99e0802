"""Stored states of chains, and the check that this build of jagslite can restore them."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from jagslite.data import Dataset
from jagslite.graph.graph import Graph
from jagslite.initialization import initial_values
from jagslite.ir.operation import VARIABLE
from jagslite.jit.pointers import Floats
from jagslite.runtime.chain import Chain, ChainState
from jagslite.runtime.chain_runner import ChainRunner
from jagslite.runtime.compiled_model import CompiledModel, compute_package_digest
from jagslite.runtime.monitors import get_unknown_names
from jagslite.runtime.scheduler import ChainScheduler

_READAPTATION_ITERATIONS = 1000


class ChainCheckpoint(NamedTuple):
    """What any build of jagslite needs in order to continue the chains."""

    fingerprint: str  # of the build, the model and the kernel states
    values: dict[str, Floats]  # the unknown variables at the last iteration, (chain, *shape)


class ChainStates:
    """The state of each chain before the first draw (`starts`) and at the last iteration (`ends`).

    `starts` is None if the draws cannot be replayed. `checkpoint` is given if the states come from
    a file or a pickle, and then decides whether they can be restored.
    """

    def __init__(
        self,
        starts: list[ChainState] | None,
        ends: list[ChainState],
        checkpoint: ChainCheckpoint | None = None,
    ) -> None:
        self.starts, self.ends, self._checkpoint = starts, ends, checkpoint
        self._is_restorable = True if checkpoint is None else None

    def __reduce__(self) -> tuple[Any, ...]:
        """Drop the cached result of `is_restorable`, which holds only in this process."""
        return ChainStates, (self.starts, self.ends, self.checkpoint)

    @property
    def keys(self) -> list[int]:
        return [state.key for state in self.ends]

    @property
    def last_iteration(self) -> int:
        return self.ends[0].iteration

    @property
    def checkpoint(self) -> ChainCheckpoint:
        assert self._checkpoint is not None, "`create_checkpoint` must be called first"
        return self._checkpoint

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint is not None

    def create_checkpoint(self, compiled: CompiledModel) -> None:
        """Compute `checkpoint` for states that were made in this process."""
        runner = ChainRunner(compiled, [Chain.from_state(compiled, state) for state in self.ends])
        values = runner.compute_values(get_unknown_names(compiled.joint))
        self._checkpoint = ChainCheckpoint(self._compute_fingerprint(compiled), values)

    def is_restorable(self, compiled: CompiledModel) -> bool:
        """Return whether the states were made by this build for the same model, data and plan."""
        if self._is_restorable is None:
            self._is_restorable = self.checkpoint.fingerprint == self._compute_fingerprint(compiled)
        return self._is_restorable

    def get_replay_states(self, compiled: CompiledModel) -> list[ChainState] | None:
        return self.starts if self.starts and self.is_restorable(compiled) else None

    def restore_or_restart_chains(self, compiled: CompiledModel) -> list[Chain]:
        """Return the chains at `ends` or, in another build, at iteration 0 with the last values."""
        if self.is_restorable(compiled):
            return [Chain.from_state(compiled, state) for state in self.ends]
        chains, saved_values = [], self.checkpoint.values.items()
        for index, key in enumerate(self.keys):
            values = {
                name: _mask_computed_elements(compiled.graph, name, array[index])
                for name, array in saved_values
            }
            inits = initial_values.map_initial_values(compiled.graph, Dataset(values))
            chains.append(Chain.from_initial_values(compiled, ~key, inits))
        return chains

    def restore_adapted_chains(self, compiled: CompiledModel) -> list[Chain]:
        """Return the chains at `last_iteration`. Another build first adapts them again."""
        chains = self.restore_or_restart_chains(compiled)
        if not self.is_restorable(compiled):
            runner, scheduler = ChainRunner(compiled, chains), ChainScheduler(None, None)
            runner.update(_READAPTATION_ITERATIONS, scheduler)
            scheduler.raise_if_interrupted()
            runner.end_adaptation()
            for chain in chains:
                chain.context.iteration = self.last_iteration
        return chains

    def _compute_fingerprint(self, compiled: CompiledModel) -> str:
        """Return a digest of the states and of all that their meaning depends on.

        Kernels do not validate their state, so a state must never reach other code or another plan.
        """
        spec, plan = compiled.spec, compiled.describe_plan()
        layout = [(x.dtype.str, x.shape) for x in Chain(compiled.planner_state, 0).sampling_arrays]
        description = compute_package_digest(), spec.text, spec.key, repr(plan), layout
        digest = hashlib.sha256(repr(description).encode())
        arrays = [spec.data.values[name] for name in sorted(spec.data.values)]
        arrays += [array for state in (*(self.starts or ()), *self.ends) for array in state.arrays]
        for array in arrays:
            digest.update(repr((array.dtype.str, array.shape)).encode())
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()


def _mask_computed_elements(graph: Graph, name: str, values: Floats) -> Floats:
    """Return `values` with NaN for the elements that `<-` defines, which take no initial value."""
    if name not in graph.arrays or graph.arrays[name].refs.size != values.size:
        return values  # reported when they are used as initial values
    is_variable = graph.dag.get_codes(graph.arrays[name].refs) == VARIABLE
    return np.where(is_variable.reshape(values.shape), values, np.nan)
