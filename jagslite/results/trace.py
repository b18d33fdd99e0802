"""The draws of one monitor, and the names of its elements."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from jagslite.errors import LimitError
from jagslite.results import draw_storage

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Labels: TypeAlias = Sequence[Sequence[str] | None]
"""For each dimension of a variable, its category labels if it has any."""

_BLOCK_VALUES = 1 << 17  # a block and its temporaries stay in the processor's cache
_MIN_THREADED_VALUES = 1 << 24
_MAX_CONCURRENT_VALUES = (
    1 << 22
)  # in the blocks that threads share; temporaries take ten times more
_SUBSCRIPT = re.compile(r"\s*('.*?'|[^,]*?)\s*,")
_RANGE = re.compile(r"([0-9]{1,18})\s*:\s*([0-9]{1,18})")
_LOOKS_LIKE_SYNTAX = re.compile(r"[\d\s]*|.*[,:].*|\s.*|.*\s", re.DOTALL)


@dataclass(frozen=True, eq=False)
class Trace:
    """Draws of a variable, or of a rectangular part of one.

    `values` is (chain, draw, *shape), with NaN where an element is undefined. `indices` holds,
    for each dimension of the variable, the 1-based indices that are covered: `b[2,]` has
    `([2], range(1, 4))`. A dimension with one index may be left out of `values`.

    `values` may be mapped from a file (see `draw_storage`). The methods here then read it in
    bounded memory.
    """

    values: Floats
    name: str
    indices: Sequence[Sequence[int] | Indices] = ()

    @classmethod
    def from_array(cls, values: Floats, name: str) -> Self:
        """Return the trace that covers every element of the variable `name`."""
        return cls(values, name, tuple(range(1, size + 1) for size in values.shape[2:]))

    def __reduce__(self) -> tuple[Any, ...]:
        restore = _restore_on_disk if self.is_on_disk else Trace
        return restore, (self.values, self.name, self.indices)

    @property
    def is_on_disk(self) -> bool:
        return draw_storage.is_on_disk(self.values)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple(len(indices) for indices in self.indices)

    @property
    def columns(self) -> Floats:
        """The values as (chain, draw, element), the last index varying fastest."""
        chains, draws, *shape = self.values.shape
        return self.values.reshape(chains, draws, -1 if shape else 1)

    @cached_property
    def defined_indices(self) -> Indices:
        """The indices in `columns` of the elements that have a value."""
        columns = self.columns
        undefined = np.isnan(columns[0, 0])
        if undefined.any():
            undefined = draw_storage.count_nans(columns) == columns.shape[0] * columns.shape[1]
        return np.flatnonzero(~undefined)

    def read_elements(self, element_indices: Indices) -> Floats:
        """Return a copy of the elements at `element_indices`, as (chain, draw, element)."""
        return draw_storage.read_columns(self.columns, element_indices)

    def iterate_blocks(self, element_indices: Indices) -> Iterator[Floats]:
        """Yield copies of the elements at `element_indices`, in (element, chain, draw) blocks."""
        if not self.is_on_disk:
            yield from _iterate_element_blocks(self.columns, element_indices)
            return
        for group in draw_storage.iterate_column_groups(self.columns, element_indices):
            yield from _iterate_element_blocks(group, np.arange(group.shape[2]))

    def map_blocks(
        self, function: Callable[[Floats], Floats], element_indices: Indices
    ) -> list[Floats]:
        """Return `function` of each of `iterate_blocks`, computed on threads if they are many."""
        blocks, draw_count = self.iterate_blocks(element_indices), self.columns[:, :, 0].size
        if draw_count * len(element_indices) < _MIN_THREADED_VALUES:
            return list(map(function, blocks))
        group_size = max(_MAX_CONCURRENT_VALUES // max(draw_count, _BLOCK_VALUES), 1)
        results: list[Floats] = []
        with ThreadPoolExecutor(min(os.cpu_count() or 1, group_size)) as executor:
            while group := list(itertools.islice(blocks, group_size)):
                results += executor.map(function, group)
        return results

    def get_labeled_indices(
        self, dimension: int, labels: Labels, offsets: Iterable[int] | None = None
    ) -> list[str | int]:
        """Return the indices of `dimension`, or those at `offsets`, as labels where available."""
        axis_labels = (labels[dimension] if dimension < len(labels) else None) or ()
        indices = self.indices[dimension]
        selected = indices if offsets is None else (indices[offset] for offset in offsets)
        return [str(axis_labels[i - 1]) if i <= len(axis_labels) else int(i) for i in selected]

    def format_subscripts(self, element_indices: Indices, labels: Labels = ()) -> list[str]:
        """Return the subscript of each of `element_indices`, such as `2,1` or `control,1`."""
        if not self.indices:
            return [""] * len(element_indices)
        parts = []
        for dimension, offsets in enumerate(np.unravel_index(element_indices, self.extents)):
            used, inverse = np.unique(offsets, return_inverse=True)
            formatted = list(
                map(_format_index, self.get_labeled_indices(dimension, labels, used.tolist()))
            )
            parts.append([formatted[k] for k in inverse.tolist()])
        return [",".join(subscript) for subscript in zip(*parts, strict=True)]

    def format_element_names(self, element_indices: Indices, labels: Labels = ()) -> list[str]:
        """Return the name of each of `element_indices`, using `labels` where given."""
        subscripts = self.format_subscripts(element_indices, labels)
        return [f"{self.name}[{text}]" if text else self.name for text in subscripts]

    def select_subset(self, subscripts: str, labels: Labels = ()) -> "Trace | None":
        """Return the part that `subscripts` (`2,`, `1:3`, `control`) selects, or None if absent."""
        if not self.indices:
            return self if subscripts.strip() in ("", "1") else None
        parts = _SUBSCRIPT.findall(subscripts + ",")
        if parts == [""]:
            parts *= len(self.indices)
        if len(parts) != len(self.indices):
            return None
        indices, shape, grid = [], [], []
        for dimension, part in enumerate(parts):
            offsets = self._find_offsets(dimension, part, labels)
            if not offsets:
                return None
            grid.append(offsets)
            indices.append([int(self.indices[dimension][offset]) for offset in offsets])
            if not part or _RANGE.fullmatch(part):
                shape.append(len(offsets))
        values = self.read_elements(np.ravel_multi_index(np.ix_(*grid), self.extents).ravel())
        return Trace(values.reshape(*values.shape[:2], *shape), self.name, tuple(indices))

    def _find_offsets(self, dimension: int, part: str, labels: Labels) -> list[int]:
        indices = self.indices[dimension]
        if not part:
            return list(range(len(indices)))
        if re.fullmatch("[1-9][0-9]{0,17}", part) and isinstance(indices, range):
            return [indices.index(int(part))] if int(part) in indices else []  # without a search
        offset_by_text = {str(index): offset for offset, index in enumerate(indices)}
        for offset, label in enumerate(self.get_labeled_indices(dimension, labels)):
            offset_by_text[_format_index(label)] = offset_by_text[f"'{label}'"] = offset
        requested = [part]
        if range_match := _RANGE.fullmatch(part):
            numbers = range(int(range_match[1]), int(range_match[2]) + 1)
            requested = list(map(str, itertools.islice(numbers, len(indices) + 1)))
        return (
            [offset_by_text[text] for text in requested]
            if offset_by_text.keys() >= set(requested)
            else []
        )


def _iterate_element_blocks(columns: Floats, element_indices: Indices) -> Iterator[Floats]:
    by_element = np.moveaxis(columns, 2, 0)
    step = max(_BLOCK_VALUES // by_element[0].size, 1)
    for start in range(0, len(element_indices), step):
        yield np.ascontiguousarray(by_element[element_indices[start : start + step]], dtype=float)
        draw_storage.release_pages(columns)


def _restore_on_disk(
    values: Floats, name: str, indices: Sequence[Sequence[int] | Indices]
) -> Trace:
    """Move unpickled `values` back to disk, unless they are few or the disk is full."""
    if values.nbytes >= draw_storage.COLUMN_BLOCK_BYTES:
        with contextlib.suppress(LimitError):
            stored = draw_storage.allocate_on_disk(values.shape)
            draw_storage.copy_draws(values, stored)
            values = stored
    return Trace(values, name, indices)


def _format_index(index: str | int) -> str:
    """Quote a label that could be read as a number or as several subscripts."""
    if isinstance(index, str) and _LOOKS_LIKE_SYNTAX.fullmatch(index):
        return f"'{index}'"
    return str(index)
