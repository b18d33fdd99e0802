"""Warnings that are attributed to the user's call, or collected to be emitted elsewhere."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

from jagslite.errors import JagsliteWarning

CollectedWarnings = list[tuple[str, type[Warning]]]
_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_collected_warnings: ContextVar[CollectedWarnings | None] = ContextVar("warnings", default=None)


def emit_warning(message: str, category: type[Warning] = JagsliteWarning) -> None:
    """Warn at the first stack frame outside jagslite, unless `collect_warnings` is active."""
    if (collected := _collected_warnings.get()) is not None:
        collected.append((message, category))
        return
    stack_level, stack_frame = 1, sys._getframe()
    while stack_frame.f_back and stack_frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        stack_level, stack_frame = stack_level + 1, stack_frame.f_back
    warnings.warn(message, category, stacklevel=stack_level)


@contextlib.contextmanager
def collect_warnings() -> Iterator[CollectedWarnings]:
    """Yield a list that receives the `(message, category)` of each `emit_warning` in the block.

    Unlike `warnings.catch_warnings`, this is thread-safe.
    """
    collected: CollectedWarnings = []
    token = _collected_warnings.set(collected)
    try:
        yield collected
    finally:
        _collected_warnings.reset(token)
