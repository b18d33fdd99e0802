"""Arrays of draws, which are mapped from a temporary file if they are too large for memory.

Such an array is an ordinary `ndarray` with axes (chain, draw, ...). The pages that a process
touches stay in its resident set, so the functions here work in blocks of draws and release the
pages after each block. The file has no name, and the system deletes it with the array's last view.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jagslite.errors import LimitError

if TYPE_CHECKING:
    from mmap import mmap as FileMapping

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]

MAX_MEMORY_BYTES = 2_000_000_000
ROW_BLOCK_BYTES = 1 << 25  # of the file, mapped at one time by one thread
COLUMN_BLOCK_BYTES = 1 << 28  # copied to memory in one pass over the file
_MIN_STAGED_GROUPS = 4  # staging reads the values twice and writes them once
_MIN_SKIPPED_PAGES = 16  # per page that is read, for a random read to beat a sequential one
_PAGE_BYTES = 4096

# Our shared mappings by `id`. Unlike a private mapping, they can drop pages without losing values.
_mappings: weakref.WeakValueDictionary[int, FileMapping] = weakref.WeakValueDictionary()


def allocate_draws(shape: tuple[int, ...], *sources: Floats) -> Floats:
    """Return an uninitialised array for values that are computed from `sources`.

    It is on disk if it exceeds `MAX_MEMORY_BYTES`, or `COLUMN_BLOCK_BYTES` if a source is on disk.
    """
    limit = COLUMN_BLOCK_BYTES if any(map(is_on_disk, sources)) else MAX_MEMORY_BYTES
    return allocate_on_disk(shape) if 8 * math.prod(shape) > limit else np.empty(shape)


def allocate_on_disk(shape: tuple[int, ...]) -> Floats:
    """Return an array in a temporary file, or raise `LimitError` if the disk cannot hold it."""
    import mmap
    import shutil
    import tempfile

    byte_count, directory = max(8 * math.prod(shape), 1), "the temporary directory"
    try:
        directory = tempfile.gettempdir()
        if byte_count > (free_bytes := shutil.disk_usage(directory).free):
            raise OSError(errno.ENOSPC, f"only {free_bytes / 1e9:,.1f} GB are free")
        with tempfile.TemporaryFile(prefix="jagslite-", buffering=0) as file:
            _reserve_space(file, byte_count)
            mapping = mmap.mmap(file.fileno(), byte_count)
    except OSError as error:
        raise LimitError(
            f"cannot write {byte_count / 1e9:,.1f} GB of draws to {directory}: "
            f"{error.strerror or error}",
            fix="Free some disk space, or start Python with TMPDIR set to a larger disk.",
        ) from None
    _mappings[id(mapping)] = mapping
    return np.ndarray(shape, np.float64, mapping)


def _reserve_space(file: IO[bytes], byte_count: int) -> None:
    """Allocate the file's blocks, since a write to a sparse mapping crashes on a full disk."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, byte_count)
        return
    zeros = memoryview(bytes(ROW_BLOCK_BYTES))
    while byte_count:
        byte_count -= file.write(zeros[:byte_count])


def _find_mapping(array: object) -> FileMapping | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return _mappings.get(id(array))


def is_on_disk(array: Floats) -> bool:
    return _find_mapping(array) is not None


def _advise_system(array: Floats | None, advice_name: str) -> None:
    """Call `madvise` for the file behind `array`, if it has one and the system has that advice."""
    if (mapping := _find_mapping(array)) is not None:
        import mmap

        if hasattr(mmap, advice_name):
            mapping.madvise(getattr(mmap, advice_name))


def release_pages(*arrays: Floats | None) -> None:
    """Remove the files behind `arrays` from the resident set. Their values do not change."""
    for array in arrays:
        _advise_system(array, "MADV_DONTNEED")


def count_block_rows(row_bytes: int) -> int:
    """Return the number of draws in a block, if each takes `row_bytes`."""
    return max(ROW_BLOCK_BYTES // max(row_bytes, 1), 1)


def count_block_draws(*arrays: Floats) -> int:
    """Return the number of draws of one chain in a block of `arrays`."""
    # A view of a few columns spans entire rows of its file.
    return count_block_rows(sum(max(x.strides[1], x[:1, :1].nbytes) for x in arrays))


def iterate_row_blocks(*arrays: Floats) -> Iterator[tuple[int, slice]]:
    """Yield `(chain_index, draws)` for each block of `arrays`, and then release its pages.

    All `arrays` have the same numbers of chains and draws.
    """
    chain_count, draw_count = arrays[0].shape[:2]
    step = count_block_draws(*arrays)
    for chain_index in range(chain_count):
        for start in range(0, draw_count, step):
            yield chain_index, slice(start, min(start + step, draw_count))
            release_pages(*arrays)


def copy_draws(source: Floats, target: Floats) -> None:
    for block in iterate_row_blocks(source, target):
        target[block] = source[block]


def copy_columns(
    source: Floats, source_indices: Indices, target: Floats, target_indices: Indices
) -> None:
    """Copy elements between two arrays of shape (chain, draw, element)."""
    if not len(source_indices):
        return
    read, written = _convert_to_slice(source_indices), _convert_to_slice(target_indices)
    page_count = len(np.unique(8 * source_indices // _PAGE_BYTES))
    if source.strides[1] > _MIN_SKIPPED_PAGES * page_count * _PAGE_BYTES:
        _advise_system(source, "MADV_RANDOM")  # read-ahead would read the entire file
    try:
        for block in iterate_row_blocks(source, target):
            target[block][:, written] = source[block][:, read]
    finally:
        _advise_system(source, "MADV_NORMAL")


def concatenate_columns(sources: Sequence[tuple[Floats, Indices]]) -> Floats:
    """Return the elements that each `(columns, indices)` selects, as (chain, draw, element)."""
    arrays = [columns for columns, _ in sources]
    shape = (*arrays[0].shape[:2], sum(len(indices) for _, indices in sources))
    target, start = allocate_draws(shape, *arrays), 0
    for columns, indices in sources:
        copy_columns(columns, indices, target, start + np.arange(len(indices)))
        start += len(indices)
    return target


def read_columns(source: Floats, indices: Indices) -> Floats:
    """Return a copy of `source[:, :, indices]`."""
    return concatenate_columns([(source, indices)]) if is_on_disk(source) else source[:, :, indices]


def iterate_column_groups(source: Floats, indices: Indices) -> Iterator[Floats]:
    """Yield copies of `source[:, :, indices]` in consecutive groups that fit in memory.

    A group has values in every row of the file. So that the file is not read once for each, one
    pass first sorts many groups into a second file, if the disk has space for that.
    """
    step = max(COLUMN_BLOCK_BYTES // source[:, :, 0].nbytes, 1)
    groups = [indices[start : start + step] for start in range(0, len(indices), step)]
    staged = None
    if len(groups) >= _MIN_STAGED_GROUPS:
        with contextlib.suppress(LimitError):
            staged = allocate_on_disk((len(groups), *source.shape[:2], step))
    if staged is None:
        yield from (read_columns(source, group) for group in groups)
        return
    targets = [target[:, :, : len(group)] for target, group in zip(staged, groups, strict=True)]
    selections = list(map(_convert_to_slice, groups))
    for block in iterate_row_blocks(source):
        for target, selection in zip(targets, selections, strict=True):
            target[block] = source[block][:, selection]
        release_pages(staged)
    yield from (read_columns(target, np.arange(target.shape[2])) for target in targets)


def _convert_to_slice(indices: Indices) -> Indices | slice:
    """Return consecutive `indices` as a slice, which NumPy copies much faster."""
    is_consecutive = (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if is_consecutive else indices


def count_nans(columns: Floats) -> Indices:
    """Return the number of NaN draws of each element of `columns`, (chain, draw, element)."""
    counts = np.zeros(columns.shape[2], np.intp)
    for block in iterate_row_blocks(columns):
        if np.isnan(columns[block].min(initial=0.0)):
            counts += np.isnan(columns[block]).sum(axis=0)
    return counts


def compute_mean(values: Floats) -> Floats:
    """Return the mean over chains and draws."""
    if not is_on_disk(values):
        return np.asarray(values.mean(axis=(0, 1)))
    total = sum(values[block].sum(axis=0) for block in iterate_row_blocks(values))
    return np.asarray(total / math.prod(values.shape[:2]))


def compute_sd(values: Floats) -> Floats:
    """Return the sample standard deviation over chains and draws, in two passes."""
    if not is_on_disk(values):
        return np.asarray(values.std(axis=(0, 1), ddof=1))
    mean = compute_mean(values)
    total = sum(((values[block] - mean) ** 2).sum(axis=0) for block in iterate_row_blocks(values))
    return np.asarray(np.sqrt(total / (math.prod(values.shape[:2]) - 1)))
