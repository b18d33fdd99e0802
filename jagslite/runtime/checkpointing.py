"""Periodic checkpoints of a run."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jagslite.errors import Error
from jagslite.runtime import arguments
from jagslite.warning_context import emit_warning

DEFAULT_CHECKPOINT_SECONDS = 60.0


class CheckpointWriter:
    """Holds the `checkpoint` and `checkpoint_seconds` arguments. Without a path it does nothing."""

    def __init__(self, path: Any, interval_seconds: Any) -> None:
        self._path = arguments.validate_output_path("checkpoint", path)
        interval_seconds = arguments.validate_positive_number(
            "checkpoint_seconds", interval_seconds
        )
        self._interval_seconds = interval_seconds or DEFAULT_CHECKPOINT_SECONDS
        self._last_write_time = time.monotonic()

    def write_if_due(self, save: Callable[[Path], None]) -> None:
        if self._path and time.monotonic() - self._last_write_time >= self._interval_seconds:
            self.write_checkpoint(save)

    def write_checkpoint(self, save: Callable[[Path], None]) -> None:
        """Call `save(path)`. A failure only warns, so that a full disk does not end the run."""
        if not self._path:
            return
        try:
            save(self._path)
        except Error as error:
            emit_warning(f"The checkpoint was not saved: {error}")
        self._last_write_time = time.monotonic()
