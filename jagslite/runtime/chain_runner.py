"""The independent chains of one model, which are always at the same iteration."""

import contextlib
from collections.abc import Iterable

import numpy as np

from jagslite.jit import blas
from jagslite.jit.pointers import Floats
from jagslite.runtime.chain import Chain, ChainState
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.draw_loop import BoundMonitors
from jagslite.runtime.monitors import Monitors, split_by_monitor
from jagslite.runtime.scheduler import ChainScheduler, ChunkCallback
from jagslite.runtime.storage.recording import Recording


class ChainRunner:
    """Runs the chains in this process."""

    def __init__(self, compiled: CompiledModel, chains: list[Chain]) -> None:
        self.compiled, self.chains = compiled, chains

    @property
    def iteration(self) -> int:
        return self.chains[0].context.iteration

    @property
    def is_adapting(self) -> bool:
        return self.chains[0].is_adapting

    def copy_states(self) -> list[ChainState]:
        return [chain.copy_state() for chain in self.chains]

    def compute_values(self, names: Iterable[str]) -> dict[str, Floats]:
        """Return the current values of the nodes `names`, each of shape (chain, *shape)."""
        monitors = Monitors.from_names(self.compiled, names)
        values = np.array([monitors.compute_current_values(chain.context) for chain in self.chains])
        return split_by_monitor(monitors.traced, values)

    def update(
        self, iteration_count: int, scheduler: ChainScheduler, on_chunk: ChunkCallback | None = None
    ) -> int:
        """Advance the chains without recording, and return the number of completed iterations."""
        label = "warm-up" if self.is_adapting else "updating"
        return self._advance_chains(label, iteration_count, scheduler, on_chunk)

    def end_adaptation(self) -> None:
        for chain in self.chains:
            chain.end_adaptation()

    def record(
        self, recording: Recording, scheduler: ChainScheduler, on_chunk: ChunkCallback | None = None
    ) -> None:
        """Fill `recording`, unless `scheduler` stops first."""
        first_sweep = recording.sweep_count
        divergence_offsets = recording.divergences - self._count_divergences()

        def commit_chunk(completed: int) -> None:
            recording.sweep_count = first_sweep + completed
            recording.divergences = divergence_offsets + self._count_divergences()
            if on_chunk:
                on_chunk(completed)

        self._record_chains(recording, scheduler, commit_chunk)

    def _count_divergences(self) -> list[int]:
        return [chain.get_divergence_count() for chain in self.chains]

    def _advance_chains(
        self,
        label: str,
        iteration_count: int,
        scheduler: ChainScheduler,
        on_chunk: ChunkCallback | None,
    ) -> int:
        def advance_chain(chain_index: int, _: int, count: int) -> None:
            self.chains[chain_index].run_iterations(count)

        adapts_in_parallel = self.chains[0].releases_gil and self.is_adapting
        start_threaded = adapts_in_parallel and not self.iteration
        with blas.limit_to_one_thread() if adapts_in_parallel else contextlib.nullcontext():
            return scheduler.run_chains(
                label, len(self.chains), iteration_count, advance_chain, on_chunk, start_threaded
            )

    def _record_chains(
        self, recording: Recording, scheduler: ChainScheduler, on_chunk: ChunkCallback
    ) -> None:
        bound_monitors = [
            BoundMonitors(recording.monitors.program, chain.context) for chain in self.chains
        ]
        thin, is_on_disk = recording.request.thin, recording.is_on_disk
        block_length = recording.count_block_sweeps()

        def record_chain(chain_index: int, _: int, count: int) -> None:
            chain, end = self.chains[chain_index], recording.sweep_count + count
            for start in range(recording.sweep_count, end, block_length):
                buffers = recording.get_buffers(chain_index, start)
                length = min(block_length, end - start)
                chain.record_draws(bound_monitors[chain_index], start, length, thin, *buffers)
                if is_on_disk:
                    recording.release_pages()

        sweep_count = recording.remaining_sweep_count
        scheduler.run_chains("sampling", len(self.chains), sweep_count, record_chain, on_chunk)
