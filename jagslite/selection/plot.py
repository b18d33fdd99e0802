"""The plot of a selection: inclusion probabilities, and the credible set of each signal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from jagslite.extras import import_optional_module
from jagslite.results.credible_sets import CredibleSet
from jagslite.selection.kernels import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_SETS = 20
_MAX_NAMED_TICKS = 30
_COLORS = ["C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9"]  # C7 is the background's grey
_AXES_WIDTH_CHARACTERS = 110


def plot_selection(
    pip: Floats, names: Sequence[object], sets: Sequence[CredibleSet], level: float
) -> Figure:
    pyplot = import_optional_module("matplotlib.pyplot", "plot")
    heights = [3, 0.5 + 0.3 * min(len(sets), _MAX_SETS)]
    figure, (upper_axes, lower_axes) = pyplot.subplots(
        2, figsize=(9, sum(heights) + 1.2), height_ratios=heights, layout="constrained"
    )
    _plot_inclusion_probabilities(upper_axes, pip, names, sets)
    _plot_credible_sets(lower_axes, sets, level)
    return cast("Figure", figure)


def _plot_inclusion_probabilities(
    axes: Axes, pip: Floats, names: Sequence[object], sets: Sequence[CredibleSet]
) -> None:
    axes.plot(pip, ".", color="0.55", markersize=4, label="inclusion probability")
    for number, credible_set in enumerate(sets):
        color = _COLORS[number % len(_COLORS)]
        axes.vlines(credible_set.variables, 0, credible_set.shares, colors=color, linewidth=1)
        label = None if number else "share of a signal"
        axes.plot(
            credible_set.variables,
            credible_set.shares,
            "o",
            color=color,
            fillstyle="none",
            label=label,
        )
    if len(pip) <= _MAX_NAMED_TICKS:
        labels = [str(name) for name in names]
        is_vertical = max(map(len, labels)) * len(labels) > _AXES_WIDTH_CHARACTERS * 0.7
        axes.set_xticks(range(len(pip)), labels, rotation=90 * is_vertical, parse_math=False)
    axes.set(xlabel="column of X", ylabel="probability", ylim=(-0.03, 1.05))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    axes.spines[["top", "right"]].set_visible(False)


def _plot_credible_sets(axes: Axes, sets: Sequence[CredibleSet], level: float) -> None:
    if not sets:
        axes.text(0.5, 0.5, "No signal is more likely real than not.", ha="center", va="center")
        axes.set_axis_off()
        return
    shown = sets[:_MAX_SETS]
    for row, credible_set in enumerate(shown):
        lefts = np.cumsum(credible_set.shares) - credible_set.shares
        color = _COLORS[row % len(_COLORS)]
        axes.barh(row, credible_set.shares, left=lefts, color=color, alpha=0.45, edgecolor="white")
        for name, left, probability in zip(
            credible_set.names, lefts, credible_set.shares, strict=True
        ):
            for text in (f"{name}: {probability:.0%}", str(name)):
                if len(text) <= probability * _AXES_WIDTH_CHARACTERS:
                    axes.text(
                        left + probability / 2,
                        row,
                        text,
                        ha="center",
                        va="center",
                        size=8,
                        parse_math=False,
                    )
                    break
    labels = [
        f"{'weak ' * (credible_set.coverage < level)}signal {number} ({len(credible_set.names)})"
        for number, credible_set in enumerate(shown, 1)
    ]
    axes.set_yticks(range(len(shown)), labels)
    title = f"{100 * level:g}% credible sets (and their sizes)"
    if len(shown) < len(sets):
        title += f": the first {len(shown)} of {len(sets)}"
    axes.set_title(title, loc="left", size=10)
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5), xlabel="share of the signal")
    axes.spines[["top", "right"]].set_visible(False)
