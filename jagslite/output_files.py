"""Atomic writing of output files."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from jagslite.errors import UsageError

_STANDARD_OUTPUT_DESCRIPTORS = (1, 2)


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, and rename it to `path` on success.

    If the block raises, an existing file at `path` is unchanged. A symbolic link is followed, and
    an existing file keeps its permissions. A device, pipe or open descriptor such as /dev/stdout
    cannot be replaced, so its own path is yielded. An `OSError` is raised as a `UsageError`.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a file to write, not {path!r}")
    target = Path(os.path.expanduser(path))
    try:
        status = _get_file_status(target)
        if status and _is_stream(target, status):
            yield target
        else:
            with _replace_file(target, status) as temporary_path:
                yield temporary_path
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}") from None


def _get_file_status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None
    except ValueError as error:  # a null byte in the path
        raise OSError(errno.EINVAL, str(error)) from None


def _is_stream(path: Path, status: os.stat_result) -> bool:
    """Return whether `path` is a special file, or a file that its reader already has open."""
    if not stat.S_ISREG(status.st_mode) or path.parent.resolve() == Path("/dev/fd").resolve():
        return True
    for descriptor in _STANDARD_OUTPUT_DESCRIPTORS:
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(descriptor)):
                return True
    return False


@contextlib.contextmanager
def _replace_file(path: Path, status: os.stat_result | None) -> Iterator[Path]:
    """Yield a new file next to `path` that replaces it. `status` is that of the existing file."""
    final_path = path.resolve()
    if status and not os.access(final_path, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    temporary_path = final_path.with_name(f".partial-{secrets.token_hex(8)}{path.suffix}")
    temporary_path.touch(0o600 if status else 0o666, exist_ok=False)
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        if status:
            _copy_permissions(status, temporary_path)
        os.replace(temporary_path, final_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    """Copy the group, owner and mode, as far as the user's rights and the file system allow."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))
