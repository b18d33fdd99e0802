"""The methods of a fit that show it as figures and pages."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any

from jagslite.results.draws import Names
from jagslite.results.methods.base import FitBase

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MAX_NOTEBOOK_ROWS = 40


class PlotMethods(FitBase):
    def _repr_html_(self) -> str:
        from jagslite.results.plotting.report import render_overview

        return render_overview(self, None, _MAX_NOTEBOOK_ROWS)

    def plot(
        self,
        kind: str = "trace",
        names: Names = None,
        path: str | PathLike[str] | None = None,
        *,
        axes: Any = None,
        **options: Any,
    ) -> Figure:
        """Plot the draws or the model.

        Parameters
        ----------
        kind : str, default "trace"
            "trace", "histogram", "forest", "pairs" and "autocorrelation" show the draws. "curve"
            shows the expected value of a variable against a covariate, over the data. "predictive"
            compares the observations with replicates, and "graph" shows the model. For "check",
            "calibration", "rootogram", "prior_predictive", "prior_posterior" and "sensitivity",
            see docs/checking.md.
        names : str or iterable of str, optional
            The nodes to plot. By default, the first few.
        path : str or path-like, optional
            An image file to write, in the format of its suffix. By default, pyplot gets the figure.
        axes : matplotlib.axes.Axes or sequence of Axes, optional
            Where to plot: one Axes for each panel, or a single one, which is subdivided.
        **options
            The options of `kind`, which are listed below.

        Returns
        -------
        matplotlib.figure.Figure

        Other Parameters
        ----------------
        x : str
            Curve: the covariate on the horizontal axis. It is a data column, a column of a matrix
            such as "X[,2]", or a loop counter.
        group_by : str, optional
            Curve: a data column or loop counter, each value of which gets its own curve.
        at : mapping of str to float or str, optional
            Curve: values of other covariates. By default, a continuous covariate is at its mean, a
            categorical one at its mode, and a random effect at the mean of its distribution.
        line_count : int, optional
            Curve: plot this many posterior draws instead of a band. 0 plots only the data.
        predictive : bool, default False
            Curve: add a band for new observations.
        x_values : array-like, optional
            Curve: where to evaluate it. By default, over the range of the data.
        probability : float, default 0.95
            Curve and forest: the posterior mass of the central interval.
        reference : float, optional
            Forest and histogram: the position of a vertical line.
        log_scale : bool, default False
            Forest: use a logarithmic axis.
        sort : bool or {"ascending", "descending"}, default False
            Forest: order the elements of each panel by their medians. True is ascending.
        bin_count : int, optional
            Histogram: the number of bins. For integers, the greatest number.

        Raises
        ------
        Error
            If the `plot` extra is not installed, an argument is invalid, or `path` cannot be
            written.
        """
        from jagslite.results.plotting.dispatch import resolve_plot
        from jagslite.results.plotting.figures import render_plot

        return render_plot(resolve_plot(self, kind, names, options), path, axes)

    def report(
        self,
        path: str | PathLike[str],
        title: str = "jagslite report",
        *,
        names: Names = None,
        criteria: Names = None,
    ) -> None:
        """Write one self-contained HTML page with the settings, summary, plots and model.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced only once the new one is complete.
        title : str, default "jagslite report"
            The page's heading.
        names : str or iterable of str, optional
            The nodes to summarise and plot. By default, all. Convergence is checked for all.
        criteria : str or iterable of {"dic", "waic", "loo"}, optional
            The information criteria to state. By default, DIC and WAIC, unless the observations
            times the draws exceed 50 million. "loo" may fit the model again.

        Raises
        ------
        Error
            If the `plot` extra is not installed, an argument is invalid, or the file cannot be
            written.
        """
        from jagslite.results.plotting.report import write_report

        write_report(self, path, title, names, criteria)
