"""The target of a plot: a blank figure, or axes that the caller supplies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_INSET_GAP = 0.2  # as a fraction of a cell


@dataclass(frozen=True)
class Canvas:
    """Provides the axes of a plot.

    If `supplied_axes` is not empty, a plot must leave the rest of `figure` unchanged.
    """

    figure: Figure
    supplied_axes: Sequence[Axes] = ()

    def create_grid(
        self, row_count: int, column_count: int, size: tuple[float, float], **options: Any
    ) -> Any:
        """Return a (row, column) array of axes.

        `size`, in inches, and the `options` of `Figure.subplots` apply only to a blank figure.
        """
        if self.supplied_axes:
            axes = self._select_supplied_axes(row_count * column_count, column_count)
            return np.array(axes, dtype=object).reshape(row_count, column_count)
        self.figure.set_size_inches(size)
        grid = self.figure.subplots(row_count, column_count, squeeze=False, **options)
        for panel in grid.flat:
            _apply_style(panel)
        return grid

    def create_panels(
        self, count: int, max_columns: int = 2, height: float = 3.4, **options: Any
    ) -> list[Axes]:
        """Return `count` axes in row-major order, in rows of `height` inches."""
        row_count = -(-count // max_columns)
        column_count = -(-count // row_count)
        if self.supplied_axes:
            return self._select_supplied_axes(count, column_count)
        size = min(9, 1.8 * height * column_count + 1), height * row_count + 0.5
        panels = list(self.create_grid(row_count, column_count, size, **options).flat)
        for unused_axes in panels[count:]:
            unused_axes.set_visible(False)
        return panels[:count]

    def add_note(self, text: str) -> None:
        """Write `text` in small type above the plot."""
        if self.supplied_axes:
            self.supplied_axes[0].set_title(text, loc="right", fontsize=8, color="0.4")
        else:
            self.figure.suptitle(text, x=0.01, ha="left", fontsize=9, color="0.4")

    def _select_supplied_axes(self, count: int, column_count: int) -> list[Axes]:
        """Return the first `count` supplied axes, or `count` insets of a single one."""
        if len(self.supplied_axes) >= count:
            return list(self.supplied_axes[:count])
        if len(self.supplied_axes) > 1:
            raise UsageError(
                f"this plot has {count} panels, but `axes` holds {len(self.supplied_axes)}",
                fix="Pass one Axes for each panel, or a single Axes to be subdivided.",
            )
        parent = self.supplied_axes[0]
        parent.set_axis_off()
        width, height = (
            1 / (column_count - _INSET_GAP),
            1 / (-(-count // column_count) - _INSET_GAP),
        )
        size = (1 - _INSET_GAP) * width, (1 - _INSET_GAP) * height
        cells = (divmod(index, column_count) for index in range(count))
        insets = [
            parent.inset_axes((column * width, 1 - row * height - size[1], *size))
            for row, column in cells
        ]
        for inset in insets:
            _apply_style(inset)
        return insets


def _apply_style(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
