"""Submission of tasks to an executor, and their cancellation."""

import secrets
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from typing import Any, NamedTuple, TypeVar

from jagslite.errors import Error
from jagslite.runtime.compiled_model import compute_package_digest
from jagslite.runtime.scheduler import cancellation_check
from jagslite.runtime.user_definitions import UserDefinition, use_definitions

T = TypeVar("T")
_POLL_SECONDS = 0.1
_cancelled_batch_ids: set[str] = set()  # read by the workers that are threads of this process


class _TaskContext(NamedTuple):
    batch_id: str  # unique, so that Dask never reuses the result of an earlier call
    package_digest: str
    definitions: Sequence[UserDefinition]


def run_tasks(
    executor: Executor,
    task: Callable[..., T],
    argument_lists: Iterable[Sequence[Any]],
    definitions: Sequence[UserDefinition],
    is_interrupted: Callable[[], bool] = lambda: False,
    on_success: Callable[[T], None] | None = None,
) -> list[T]:
    """Return `task(*arguments)` for each of `argument_lists`, computed by `executor`.

    The workers first adopt the user's `definitions`. An error, Ctrl-C or `is_interrupted()`, which
    raises `KeyboardInterrupt`, cancels the unfinished tasks. Even then, `on_success` is called with
    the result of each task that has finished.
    """
    context = _TaskContext(secrets.token_hex(16), compute_package_digest(), definitions)
    futures: list[Future[T]] = []
    try:
        for arguments in argument_lists:
            futures.append(executor.submit(_run_task, context, task, *arguments))
        return [_wait_for_result(future, is_interrupted) for future in futures]
    except BrokenExecutor as error:
        if is_interrupted():  # a terminal sends Ctrl-C to the workers of a process pool too
            raise KeyboardInterrupt from None
        raise Error(f"the executor has failed: {error}") from None
    finally:
        if unfinished := [future for future in futures if not future.done()]:
            _cancelled_batch_ids.add(context.batch_id)
            for future in unfinished:
                future.cancel()
        for future in futures:
            if on_success and future.done() and not future.cancelled() and not future.exception():
                on_success(future.result())


def _wait_for_result(future: Future[T], is_interrupted: Callable[[], bool]) -> T:
    while not is_interrupted():
        try:
            return future.result(_POLL_SECONDS)
        except TimeoutError:
            if future.done():
                return future.result()
    raise KeyboardInterrupt


def _run_task(context: _TaskContext, task: Callable[..., T], *arguments: Any) -> T:
    """Run `task` in a worker. A cancelled task raises `CancelledError` before its next chunk."""
    if context.package_digest != compute_package_digest():
        raise Error("a worker has another version of jagslite", fix="Install one everywhere.")

    def raise_if_cancelled() -> None:
        if context.batch_id in _cancelled_batch_ids or _is_dask_task_cancelled():
            raise CancelledError

    token = cancellation_check.set(raise_if_cancelled)
    try:
        with use_definitions(context.definitions):
            return task(*arguments)
    finally:
        cancellation_check.reset(token)


def _is_dask_task_cancelled() -> bool:
    """Return whether this thread runs a cancelled Dask task, which Dask itself cannot stop."""
    if (distributed := sys.modules.get("distributed")) is None:
        return False
    try:
        worker = distributed.get_worker()
        return bool(worker.state.tasks[worker.get_current_task()].state == "cancelled")
    except (ValueError, KeyError):  # not a thread of a Dask worker
        return False
