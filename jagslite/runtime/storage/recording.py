"""The buffers that one sampling call fills: draws, running moments and sampler statistics."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from jagslite.data import Dataset
from jagslite.errors import DataError, LimitError
from jagslite.jit.pointers import Floats
from jagslite.results import draw_storage
from jagslite.results.fit import Fit
from jagslite.results.trace import Trace
from jagslite.runtime.chain import ChainState
from jagslite.runtime.compiled_model import CompiledModel
from jagslite.runtime.draw_loop import STATISTIC_NAMES
from jagslite.runtime.monitors import Monitors, build_traces, split_by_monitor

SHAPE_MISMATCH_MESSAGE = "the draws of this fit do not have the shapes of its model's nodes"
# An iteration of an exact plan has one transition, in which no kernel reports anything.
_EXACT_STATISTICS = np.where(np.equal(STATISTIC_NAMES, "transition_count"), 1.0, np.nan)
_SIZE_ADVICE = "Keep fewer draws with `thin`, or only means and variances with `moments`."


class Request(NamedTuple):
    """The arguments of `sample` that say what to record, and the `seed` that it was given."""

    monitor: tuple[str, ...]
    moments: tuple[str, ...]
    draws: int  # per chain
    thin: int
    seed: int | None = None


class DerivedRelations(NamedTuple):
    """The arguments of one call of `Fit.derive_nodes`."""

    relations: str
    data: Dataset


class ChainBuffers(NamedTuple):
    """The output arrays of one chain, from its next draw on."""

    rows: Floats  # (draw, element)
    moments: Floats  # (mean or variance, element)
    statistics: Floats | None  # (draw, statistic)


class Recording:
    """Draw d, counted from 0, holds the state after (d + 1) × `request.thin` sweeps."""

    def __init__(
        self, monitors: Monitors, request: Request, chain_count: int, keep_statistics: bool = True
    ) -> None:
        self.monitors, self.request, self.chain_count = monitors, request, chain_count
        self.rows: Floats = np.empty((chain_count, 0, monitors.traced_count))
        self.moments: Floats = np.zeros((chain_count, 2, monitors.averaged_count))
        self.statistics: Floats | None = None
        # Moments alone must take no memory per draw.
        self._has_statistics = keep_statistics and monitors.traced_count > 0
        if self._has_statistics and not monitors.is_exact:
            self.statistics = np.empty((chain_count, 0, len(STATISTIC_NAMES)))
        self.divergences = np.zeros(chain_count, np.int64)
        self.sweep_count = 0
        self.trailing_sweep_count = 0  # after the last draw, to replay a run that was stopped
        self.start_states: list[ChainState] | None = None  # from which the draws can be replayed
        self.derivations: tuple[DerivedRelations, ...] = ()  # of the fit that is continued
        self.resize(request.draws)

    @classmethod
    def from_request(cls, compiled: CompiledModel, request: Request, chain_count: int) -> Self:
        """Return an empty recording, or raise `LimitError` if the disk cannot hold it."""
        monitors = Monitors.from_names(compiled, request.monitor, request.moments)
        try:
            return cls(monitors, request, chain_count)
        except LimitError as error:
            largest = max(monitors.traced, key=lambda name: monitors.traced[name].refs.size)
            fix = f"The largest monitor is `{largest}`. {_SIZE_ADVICE} {error.fix}"
            raise LimitError(error.cause, fix=fix) from None

    @property
    def bytes_per_draw(self) -> int:
        """The size of one draw of one chain, with its statistics."""
        statistic_count = 0 if self.statistics is None else len(STATISTIC_NAMES)
        return 8 * (self.monitors.traced_count + statistic_count)

    @property
    def is_on_disk(self) -> bool:
        return draw_storage.is_on_disk(self.rows)

    @property
    def draw_count(self) -> int:
        return self.sweep_count // self.request.thin

    @property
    def remaining_sweep_count(self) -> int:
        total = self.request.draws * self.request.thin + self.trailing_sweep_count
        return max(total - self.sweep_count, 0)

    def resize(self, capacity: int) -> None:
        """Reallocate the buffers for `capacity` draws per chain, keeping the recorded draws.

        If the disk cannot hold them, this raises `LimitError` and changes nothing.
        """
        # The old and the new buffers exist together.
        byte_count = self.chain_count * (self.draw_count + capacity) * self.bytes_per_draw
        is_large = byte_count > draw_storage.MAX_MEMORY_BYTES

        def reallocate_buffer(buffer: Floats) -> Floats:
            shape = self.chain_count, capacity, buffer.shape[2]
            resized = draw_storage.allocate_on_disk(shape) if is_large else np.empty(shape)
            if count := self.draw_count:
                draw_storage.copy_draws(buffer[:, :count], resized[:, :count])
            return resized

        self.rows, self.statistics = (
            reallocate_buffer(self.rows),
            None if self.statistics is None else reallocate_buffer(self.statistics),
        )
        self.request = self.request._replace(draws=capacity)

    def get_buffers(self, chain_index: int, sweep_count: int) -> ChainBuffers:
        """Return the buffers of a chain that has completed `sweep_count` sweeps."""
        unfilled = chain_index, slice(sweep_count // self.request.thin, None)
        statistics = None if self.statistics is None else self.statistics[unfilled]
        return ChainBuffers(self.rows[unfilled], self.moments[chain_index], statistics)

    def count_block_sweeps(self) -> int:
        """Return the number of sweeps that a chain may record between calls of `release_pages`."""
        return draw_storage.count_block_rows(self.bytes_per_draw) * self.request.thin

    def release_pages(self) -> None:
        draw_storage.release_pages(self.rows, self.statistics)

    def read_small_traces(self) -> dict[str, Trace]:
        """Return copies in memory of the smallest monitors, which are scattered over the file."""
        specs, rows = self.monitors.traced, self.rows[:, : self.draw_count]
        texts = sorted(specs, key=lambda text: specs[text].refs.size)
        byte_counts = np.cumsum([specs[text].refs.size * rows[:, :, 0].nbytes for text in texts])
        texts = texts[: np.count_nonzero(byte_counts <= draw_storage.COLUMN_BLOCK_BYTES)]
        if not texts:
            return {}
        indices = split_by_monitor(specs, np.arange(float(rows.shape[2])))
        selected = np.concatenate([indices[text].ravel() for text in texts]).astype(np.intp)
        values = draw_storage.read_columns(rows, selected)
        return build_traces({text: specs[text] for text in texts}, values)

    def get_statistics(self) -> Mapping[str, Floats]:
        """Return a view of shape (chain, draw) of each recorded statistic."""
        if not self._has_statistics:
            return {}
        shape = self.chain_count, self.draw_count, len(STATISTIC_NAMES)
        if self.statistics is None:
            recorded = np.broadcast_to(_EXACT_STATISTICS, shape)
        else:
            recorded = self.statistics[:, : self.draw_count]
        return {name: recorded[:, :, index] for index, name in enumerate(STATISTIC_NAMES)}

    def copy_fit(self, fit: Fit, sweep_count: int) -> None:
        """Fill the start of this recording with `fit`, which took `sweep_count` sweeps."""
        self.sweep_count = sweep_count
        rows = split_by_monitor(self.monitors.traced, self.rows[:, : fit.draws])
        moments = split_by_monitor(self.monitors.averaged, self.moments)
        copies = [(view, fit[name]) for name, view in rows.items()]
        copies += [(view, np.stack(fit.moments[name], axis=1)) for name, view in moments.items()]
        copies += [
            (view, fit.sample_statistics.get(name, np.broadcast_to(np.nan, view.shape)))
            for name, view in self.get_statistics().items()
            if self.statistics is not None
        ]
        for view, values in copies:
            if view.shape != values.shape:
                raise DataError(SHAPE_MISMATCH_MESSAGE)
            draw_storage.copy_draws(values, view)
        self.divergences += fit.divergences
        self.derivations = (
            tuple(DerivedRelations(*x) for x in fit.run.get_derivations()) if fit.run else ()
        )
