"""The files of the on-disk cache of compiled functions.

Numba's own cache detects edits only in a function's own source file, and its index files race when
processes start together. Here each entry is one checksummed file that is written atomically. Its
name contains a digest of all the code that the function reaches (see `digest`).
"""

import contextlib
import os
import sys
import tempfile
import zlib
from pathlib import Path

from jagslite.resources import get_cache_directory

COMPILATION_NOTICE = "jagslite: compiling kernels for this machine; they are kept for later runs"
_MISS_COUNT_FOR_NOTICE = 4  # fewer functions compile too quickly to need an explanation
missed_entries: list[str] = []


def _get_path(entry_name: str) -> Path:
    return get_cache_directory() / f"{entry_name}.kernel"


def read_entry(entry_name: str) -> bytes | None:
    """Return the content of an entry, or None if it is missing, unreadable or corrupt."""
    with contextlib.suppress(OSError):
        stored = _get_path(entry_name).read_bytes()
        checksum, content = stored[:4], stored[4:]
        if content and checksum == zlib.crc32(content).to_bytes(4):
            return content
    return None


def write_entry(entry_name: str, content: bytes) -> None:
    """Store an entry, unless the cache directory is unwritable."""
    path = _get_path(entry_name)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(zlib.crc32(content).to_bytes(4) + content)
        os.replace(file.name, path)


def report_miss(entry_name: str) -> None:
    """Record a cache miss, and explain the delay once there have been several."""
    missed_entries.append(entry_name)
    if len(missed_entries) == _MISS_COUNT_FOR_NOTICE:
        print(COMPILATION_NOTICE, file=sys.stderr, flush=True)
