"""The methods of a fit that convert it for other libraries."""

from __future__ import annotations

from os import PathLike
from typing import TYPE_CHECKING, Any

from jagslite.errors import ModelError
from jagslite.results.draws import Draws, Names
from jagslite.results.methods.base import FitBase
from jagslite.warning_context import emit_warning

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


class ExportMethods(FitBase):
    def to_pandas(self, names: Names = None) -> pd.DataFrame:
        """Return the draws as a table.

        Parameters
        ----------
        names : str or iterable of str, optional
            The nodes to include. By default, all.

        Returns
        -------
        pandas.DataFrame
            A column for each element, indexed by (chain, draw), both counted from 1.

        Raises
        ------
        UsageError
            If a name was not monitored.
        """
        from jagslite.results.export import to_pandas

        return to_pandas(self, names)

    def to_csv(self, path: str | PathLike[str], names: Names = None) -> None:
        """Write the table of `to_pandas` as CSV, at full precision.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced only once the new one is complete.
        names : str or iterable of str, optional
            The nodes to include. By default, all.

        Raises
        ------
        UsageError
            If the file cannot be written, or a name was not monitored.
        """
        from jagslite.results.csv_export import to_csv

        to_csv(self, path, names)

    def to_xarray(self, names: Names = None) -> xr.Dataset:
        """Return the draws as an xarray data set.

        Parameters
        ----------
        names : str or iterable of str, optional
            The nodes to include. By default, all.

        Returns
        -------
        xarray.Dataset
            A variable for each monitor. Coordinates are category labels, or count from 1.

        Raises
        ------
        Error
            If the `xarray` extra is not installed, or a name was not monitored.
        """
        from jagslite.results.export import to_xarray

        return to_xarray(self, names)

    def to_arviz(
        self, *, log_likelihood: bool = True, predictive: bool = False, prior: bool = True
    ) -> Any:
        """Return the fit for ArviZ, with `posterior`, `sample_stats` and `observed_data`.

        The result of `sample_prior` gives `prior`, `prior_predictive` and `observed_data` instead.
        Discrete variables have an integer type.

        Parameters
        ----------
        log_likelihood : bool, default True
            Whether to add the group `log_likelihood`.
        predictive : bool, default False
            Whether to add the group `posterior_predictive` and, with `prior`, `prior_predictive`.
        prior : bool, default True
            Whether to add `prior`, with draws of the monitored nodes whose priors are proper, and
            `log_prior`, with the log densities of the top-level priors, for power-scaling.

        Returns
        -------
        arviz.InferenceData or xarray.DataTree
            The first under ArviZ 0.x, and the second under ArviZ 1.x. `sample_stats` holds those of
            `lp`, `energy`, `diverging`, `tree_depth` and `transition_count` that are reported.

        Raises
        ------
        Error
            If the `arviz` extra is not installed.
        """
        from jagslite.extras import import_optional_module
        from jagslite.results.export import to_arviz

        arviz = import_optional_module("arviz", "arviz")
        observed = self.run.get_observed_values() if self.run else {}
        groups: dict[str, Draws] = {"posterior": self}
        if observed and log_likelihood:
            groups["log_likelihood"] = self.log_likelihood()
        if predictive:
            groups["posterior_predictive"] = self.predict()
        if self.run and prior:
            groups["log_prior"] = Draws(self.run.compute_log_prior(None))
            names = [key for key, trace in self.traces.items() if not trace.is_on_disk]
            names += observed if predictive else ()
            try:
                groups |= self.run.sample_prior(names, self.draws).split_into_groups()
            except ModelError as error:  # the model is valid only with the data of its responses
                emit_warning(f"The group `prior` is omitted, as it cannot be drawn: {error.cause}")
        integer_names = self.run.find_integer_names() if self.run else frozenset()
        return to_arviz(arviz, groups, self.sample_statistics, observed, integer_names)
