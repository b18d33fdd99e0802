"""Limit BLAS to one thread while a model is planned and its chains adapt.

Chains already occupy the cores, and BLAS threads would compete with them, as they busy-wait for
tens of milliseconds after each call. Rounding would also depend on the number of BLAS threads.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

_lock = threading.Lock()
_active_limit, _reference_count = contextlib.ExitStack(), 0


@contextlib.contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit BLAS to one thread, process-wide, until the last overlapping context exits.

    Only the thread that set the limit can restore it, so enter this context around any threads
    whose own contexts may overlap.
    """
    global _reference_count
    with _lock:
        if not _reference_count:
            _active_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if not _reference_count:
                _active_limit.close()


@functools.cache
def _get_controller() -> Any:
    """Return a controller of the BLAS libraries of NumPy and SciPy."""
    import scipy.linalg  # noqa: F401  # the controller finds only libraries that are loaded
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
