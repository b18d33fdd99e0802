"""Execution of iterations in chunks, between which progress, Ctrl-C and timeouts are handled."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

ChunkCallback = Callable[[int], None]
"""Receives the number of iterations that every chain has completed."""

cancellation_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)
"""Called before each chunk. An executor's task sets it to a function that raises if cancelled."""

_CHUNK_SECONDS = 0.25
_MAX_CHUNK_GROWTH = 16
_MIN_THREADED_CHUNK_SECONDS = 0.002
_PROGRESS_DELAY_SECONDS = 2.0


def count_usable_cores() -> int:
    get_affinity = getattr(os, "sched_getaffinity", None)
    return len(get_affinity(0)) if get_affinity else os.cpu_count() or 1


def compute_chunk_size(previous_size: int, previous_seconds: float, target_seconds: float) -> int:
    """Return the number of iterations expected to take `target_seconds`, with bounded growth."""
    estimate = int(previous_size * target_seconds / max(previous_seconds, 1e-9))
    return max(1, min(_MAX_CHUNK_GROWTH * previous_size, estimate))


class ChainScheduler:
    """Runs chains in chunks. Chunk sizes depend on timings, and no draw depends on chunk sizes.

    `deadline` is a value of `time.monotonic`. `interrupted` is set by Ctrl-C.
    """

    def __init__(
        self, cores: int | None, progress: bool | None, deadline: float = math.inf
    ) -> None:
        self._core_count = cores or count_usable_cores()
        self._progress = progress
        self.deadline = deadline
        self.interrupted = False

    @property
    def is_stopped(self) -> bool:
        return self.interrupted or time.monotonic() > self.deadline

    def run_chains(
        self,
        label: str,
        chain_count: int,
        iteration_count: int,
        advance_chain: Callable[[int, int, int], None],
        on_chunk: ChunkCallback | None = None,
        start_threaded: bool = False,
    ) -> int:
        """Call `advance_chain(chain_index, start, count)` on threads, as `run_chunks` directs.

        Threads start once a chunk is long enough to repay them, or at once if `start_threaded`.
        """
        thread_count = min(self._core_count, chain_count)
        pool, use_threads = None, start_threaded

        def run_chunk(start: int, count: int) -> int:
            nonlocal pool, use_threads
            if not pool and thread_count > 1 and use_threads:
                pool = stack.enter_context(ThreadPoolExecutor(thread_count - 1))
            start_time = time.monotonic()
            _distribute_chains(
                lambda index: advance_chain(index, start, count), chain_count, pool, thread_count
            )
            seconds = time.monotonic() - start_time
            next_size = compute_chunk_size(count, seconds, _CHUNK_SECONDS)
            next_seconds = seconds / count * min(next_size, iteration_count - start - count)
            use_threads = next_seconds >= _MIN_THREADED_CHUNK_SECONDS
            return next_size

        with contextlib.ExitStack() as stack:
            return self.run_chunks(label, iteration_count, run_chunk, on_chunk)

    def run_chunks(
        self,
        label: str,
        iteration_count: int,
        run_chunk: Callable[[int, int], int | None],
        on_chunk: ChunkCallback | None = None,
    ) -> int:
        """Run up to `iteration_count` iterations, and return the number that were completed.

        `run_chunk(start, count)` advances every chain and returns the size of the next chunk, or
        None if it discarded the chunk after an interrupt. `label` is the progress bar's caption.
        """
        completed, chunk_size, start_time = 0, 1, time.monotonic()
        progress_bar, check_cancellation = None, cancellation_check.get()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._defer_interrupts())
            while completed < iteration_count and not self.interrupted:
                if completed and self.is_stopped:
                    break
                if check_cancellation:
                    check_cancellation()
                count = min(chunk_size, iteration_count - completed)
                if (next_size := run_chunk(completed, count)) is None:
                    break
                if progress_bar is None and self._is_progress_shown(time.monotonic() - start_time):
                    progress_bar = _create_progress_bar(label, iteration_count, completed)
                    stack.enter_context(progress_bar)
                if progress_bar is not None:
                    progress_bar.update(count)
                completed, chunk_size = completed + count, next_size
                if on_chunk:
                    on_chunk(completed)
        return completed

    def raise_if_interrupted(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt

    def _is_progress_shown(self, elapsed_seconds: float) -> bool:
        if self._progress is None:
            return elapsed_seconds > _PROGRESS_DELAY_SECONDS
        return self._progress

    @contextlib.contextmanager
    def _defer_interrupts(self) -> Iterator[None]:
        """Make Ctrl-C set `interrupted`, so that all chains stop at the same iteration."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield  # the application handles the signal itself
            return
        previous = signal.signal(signal.SIGINT, lambda *_: setattr(self, "interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


def _distribute_chains(
    advance_chain: Callable[[int], None],
    chain_count: int,
    pool: ThreadPoolExecutor | None,
    thread_count: int,
) -> None:
    """Call `advance_chain` for each chain. The calling thread takes part, so it keeps its core."""
    pending_indices = iter(range(chain_count))

    def advance_pending_chains() -> None:
        for chain_index in pending_indices:
            advance_chain(chain_index)

    futures = [pool.submit(advance_pending_chains) for _ in range(thread_count - 1)] if pool else []
    advance_pending_chains()
    for future in futures:
        future.result()


def _create_progress_bar(label: str, total: int, initial: int) -> Any:
    from tqdm.auto import tqdm

    refresh_seconds = 0.1 if sys.stderr.isatty() else 2.0  # a log file keeps every refresh
    return tqdm(desc=label, total=total, initial=initial, leave=False, mininterval=refresh_seconds)
