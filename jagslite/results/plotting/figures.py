"""Rendering of a plot to pyplot, to an image file or to a data URL."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jagslite.errors import UsageError
from jagslite.extras import import_optional_module
from jagslite.output_files import write_atomically
from jagslite.results.plotting.canvas import Canvas

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PlotFunction: TypeAlias = Callable[[Canvas], None]

DOTS_PER_INCH = 130


def render_plot(
    plot_function: PlotFunction, path: str | PathLike[str] | None = None, axes: Any = None
) -> Figure:
    """Apply `plot_function` to `axes` or to a new figure, and write the figure to any `path`.

    A new figure belongs to pyplot only if `path` is None.
    """
    if axes is not None:
        canvas = _wrap_axes(axes)
        plot_function(canvas)
        figure = canvas.figure
    elif path is not None:
        figure = _build_figure(plot_function)
    else:
        pyplot = import_optional_module("matplotlib.pyplot", "plot")
        figure = pyplot.figure(layout="constrained")
        try:
            plot_function(Canvas(figure))
        except BaseException:
            pyplot.close(figure)
            raise
    if path is not None:
        _save_figure(figure, path)
    return figure


def _wrap_axes(axes: Any) -> Canvas:
    axes_type = import_optional_module("matplotlib.axes", "plot").Axes
    items = list(np.array(axes, dtype=object).flat)
    if not items or not all(isinstance(item, axes_type) for item in items):
        raise UsageError(f"`axes` must be a Matplotlib Axes or a sequence of them, not {axes!r}")
    return Canvas(items[0].figure.figure, items)  # a subfigure's `figure` is the root figure


def _save_figure(figure: Figure, path: str | PathLike[str]) -> None:
    with write_atomically(path) as file:
        formats = figure.canvas.get_supported_filetypes()
        if file.suffix[1:].lower() not in formats:
            raise UsageError(f"the name of {path} must end in one of: {', '.join(formats)}")
        figure.savefig(file, dpi=DOTS_PER_INCH)


def render_data_url(plot_function: PlotFunction) -> str:
    """Return the plot as a base64 PNG data URL, for embedding in HTML."""
    image = io.BytesIO()
    _build_figure(plot_function).savefig(image, format="png", dpi=DOTS_PER_INCH)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def escape_mathtext(text: str) -> str:
    """Return `text` escaped so that Matplotlib does not parse it as mathematics."""
    return text.replace("$", r"\$")


def _build_figure(plot_function: PlotFunction) -> Figure:
    figure: Figure = import_optional_module("matplotlib.figure", "plot").Figure(
        layout="constrained"
    )
    plot_function(Canvas(figure))
    return figure
