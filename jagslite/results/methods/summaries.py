"""The methods of a fit that summarise its draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jagslite.errors import ModelError
from jagslite.results.draws import Names
from jagslite.results.methods.base import DEFAULT_QUANTILES, FitBase

if TYPE_CHECKING:
    import pandas as pd


class SummaryMethods(FitBase):
    def __str__(self) -> str:
        from jagslite.results.summary import format_abridged_summary

        return format_abridged_summary(self, DEFAULT_QUANTILES)

    def order_names(self) -> list[str]:
        """Return the names of the monitors and moments, with top-level parameters first."""
        from jagslite.results.display_order import order_monitors

        try:
            tree = self.run.tree if self.run else None
        except ModelError:  # a loaded fit whose user-defined functions are not defined
            tree = None
        return order_monitors(self.count_elements(), tree)

    def summary(
        self,
        names: Names = None,
        quantiles: Sequence[float] = DEFAULT_QUANTILES,
        *,
        hdi: float | None = None,
        threshold: float | Sequence[float] | None = None,
    ) -> pd.DataFrame:
        """Return a table of posterior summaries and convergence diagnostics.

        Parameters
        ----------
        names : str or iterable of str, optional
            The nodes to summarise. By default, all that were monitored.
        quantiles : sequence of float, default (0.025, 0.5, 0.975)
            Probabilities from 0 to 1.
        hdi : float, optional
            A probability between 0 and 1, such as 0.95. Adds the columns `hdi_lower` and
            `hdi_upper`: the highest-density interval, which is the shortest interval that holds
            this fraction of the draws.
        threshold : float or sequence of float, optional
            Adds a column such as `P(>0)` for each: the posterior probability of a value strictly
            above it.

        Returns
        -------
        pandas.DataFrame
            A row for each element, with `mean`, `sd`, the quantiles, the optional columns, `mcse`
            (the Monte Carlo standard error of the mean), `ess_bulk`, `ess_tail` and `r_hat`.

        Raises
        ------
        UsageError
            If the model has no node of one of the names, or another argument is invalid.

        Examples
        --------
        >>> fit = jagslite.sample("model { m ~ dnorm(1, 1) }", seed=1)
        >>> table = fit.summary(hdi=0.9, threshold=0)
        >>> round(float(table.loc["m", "P(>0)"]), 1)
        0.8
        """
        from jagslite.results.summary import build_summary

        return build_summary(self, names, quantiles, hdi=hdi, threshold=threshold)
