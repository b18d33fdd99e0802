"""The plot of a model's directed graph, with a plate for each loop."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jagslite.errors import LimitError
from jagslite.language.tree import ModelTree
from jagslite.results.plotting.canvas import Canvas
from jagslite.results.plotting.plates import Node, Plate, build_diagram, iterate_items, list_nodes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.patches import Patch

_MAX_VARIABLES = 250
_ARC_CURVATURES = (0, 0.15, -0.15, 0.3, -0.3, 0.45, -0.45)
_LINE_COLOR = "0.3"
_FILL_COLORS = {
    "stochastic": "white",
    "observed": "#b9d3ea",
    "deterministic": "white",
    "data": "0.92",
}


def plot_graph(canvas: Canvas, tree: ModelTree, observed: Collection[str]) -> None:
    """Plot the graph of `tree` on `canvas`.

    Stochastic nodes are ellipses, shaded if in `observed`. Deterministic nodes are boxes, and data
    are grey boxes.
    """
    root = build_diagram(tree, observed)
    nodes = list_nodes(root)
    if len(nodes) > _MAX_VARIABLES:
        raise LimitError(f"a graph of {len(nodes)} variables is too large to draw")
    if canvas.supplied_axes:
        axes = canvas.supplied_axes[0]
    else:
        canvas.figure.set_layout_engine("none")
        canvas.figure.set_size_inches(root.width + 0.4, root.height)
        axes = canvas.figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-0.2, root.width + 0.2), ylim=(root.height, 0))
    axes.set_axis_off()
    for plate in iterate_items(root):
        if isinstance(plate, Plate) and plate is not root:
            _plot_plate(axes, plate)
    outlines = {node: _plot_node(axes, node) for node in nodes}
    for child in nodes:
        for parent in child.parents:
            _plot_edge(axes, parent, child, outlines)


def _plot_plate(axes: Axes, plate: Plate) -> None:
    from matplotlib.patches import Rectangle

    axes.add_patch(Rectangle((plate.x, plate.y), plate.width, plate.height, fill=False, ec="0.6"))
    right, bottom = plate.x + plate.width - 0.06, plate.y + plate.height - 0.04
    background = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 0.5}
    axes.text(
        right, bottom, plate.label, ha="right", va="bottom", size=8, c=_LINE_COLOR, bbox=background
    )


def _plot_node(axes: Axes, node: Node) -> Patch:
    from matplotlib.patches import Ellipse, Rectangle

    x, y = node.center.real, node.center.imag
    outline: Patch
    if node.distribution:
        outline = Ellipse((x, y), node.width, node.height)
        axes.text(x, y + 0.12, node.distribution, ha="center", va="center", size=7, c=_LINE_COLOR)
        y -= 0.05
    else:
        outline = Rectangle((node.x, node.y), node.width, node.height)
    edge = "none" if node.kind == "data" else _LINE_COLOR
    outline.set(facecolor=_FILL_COLORS[node.kind], edgecolor=edge, zorder=2.5)
    axes.text(x, y, node.label, ha="center", va="center", fontsize=10)
    return axes.add_patch(outline)


def _plot_edge(axes: Axes, parent: Node, child: Node, outlines: dict[Node, Patch]) -> None:
    from matplotlib.patches import FancyArrowPatch

    start, end = parent.center, child.center
    if parent is child:  # a recurrence
        side = start + child.width / 2 - 0.04
        start, end, curvature = side - 0.09j, side + 0.09j, -1.8
    else:
        curvature = _select_arc_curvature(parent, child, list(outlines))
    arrow = FancyArrowPatch(
        (start.real, start.imag),
        (end.real, end.imag),
        connectionstyle=f"arc3,rad={curvature}",
        patchA=None if parent is child else outlines[parent],
        patchB=None if parent is child else outlines[child],
        arrowstyle="-|>",
        mutation_scale=10,
        shrinkA=0,
        shrinkB=1,
        color=_LINE_COLOR,
        linewidth=0.8,
    )
    axes.add_patch(arrow)


def _select_arc_curvature(parent: Node, child: Node, nodes: Sequence[Node]) -> float:
    """Return the smallest curvature that minimises the number of `nodes` the edge crosses."""
    others = [node for node in nodes if node is not parent and node is not child]
    centers = np.array([node.center for node in others]).reshape(-1, 1)
    half_sizes = np.array([(node.width, node.height) for node in others]).reshape(-1, 2) / 2 + 0.05
    start, end, t = parent.center, child.center, np.linspace(0, 1, 60)

    def count_collisions(curvature: float) -> int:
        control = (start + end) / 2 + 1j * curvature * (end - start)
        offsets = (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end - centers
        inside = (abs(offsets.real) < half_sizes[:, :1]) & (abs(offsets.imag) < half_sizes[:, 1:])
        return int(inside.any(axis=1).sum())

    is_bidirectional = child in parent.parents  # the two arrows must not overlap
    return min(_ARC_CURVATURES[1::2] if is_bidirectional else _ARC_CURVATURES, key=count_collisions)
