"""The methods of a fit that check its model and its priors."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jagslite.results.draws import Names, convert_to_name_list
from jagslite.results.methods.base import FitBase

if TYPE_CHECKING:
    import pandas as pd

    from jagslite.results.predictive_check import PredictiveCheck


class CheckMethods(FitBase):
    def check_predictive(
        self,
        statistic: str | Callable[..., Any] | None = None,
        group_by: str | None = None,
        *,
        names: Names = None,
        resample: Any = None,
    ) -> PredictiveCheck:
        """Compare a statistic of the data with that of replicates, as a Bayesian p-value.

        Each replicate draws again the latent nodes of each unit: discrete states, and the random
        effects of one observation or one group. Expected values have those integrated out.
        Censored observations are completed by their posterior draws.

        Parameters
        ----------
        statistic : str or callable, optional
            "freeman_tukey", "chi_square", "mean", "sd", "min", "max", "zero_count", or a function
            `f(y)` or `f(y, expected)` that returns a number. Its arrays have the variable's shape,
            and NaN where the data are missing. The default is Freeman-Tukey for counts, and
            chi-square for binary or continuous data.
        group_by : str, optional
            A data column or a loop counter. The statistic is then computed from the groups' totals.
            Without it, Freeman-Tukey and chi-square total the binary observations that share a
            discrete latent state. The default statistic totals other binary observations within
            the deciles of their expected values.
        names : str or iterable of str, optional
            The observed variables to check. By default, those that no other one depends on. Only
            Freeman-Tukey and chi-square take several.
        resample : str, iterable of str or mapping of str to bool, optional
            Overrides which latent variables are drawn again. A name or True redraws a variable with
            its descendants; False keeps its posterior draws.

        Returns
        -------
        PredictiveCheck
            It has `p_value`, `mcse` and `plot()`.

        Raises
        ------
        UsageError
            If an argument is invalid, nothing can be replicated, or the fit holds only draws.
        """
        from jagslite.results.predictive_check import check_predictive

        selected = None if names is None else convert_to_name_list(names)
        run = self._require_run("a predictive check")
        return check_predictive(run, statistic, group_by, selected, resample)

    def compute_prior_sensitivity(self, names: Names = None, priors: Names = None) -> pd.DataFrame:
        """Measure how the posterior changes when the prior or likelihood is raised to a power.

        The draws are reweighted, so nothing is refitted. A uniform prior is unchanged by a power,
        so its sensitivity is 0 whatever its bounds.

        Parameters
        ----------
        names : str or iterable of str, optional
            The monitored nodes to report. By default, those with at most 50 elements.
        priors : str or iterable of str, optional
            The variables whose priors are scaled. By default, the top level of the hierarchy.

        Returns
        -------
        pandas.DataFrame
            A row for each element. `prior` and `likelihood` are its sensitivities, which are
            notable from 0.05. `mean_shift` is the rate at which its mean moves as the power of the
            prior doubles, in posterior standard deviations. `diagnosis` interprets the two
            sensitivities, and is empty if the prior has little effect.

        Raises
        ------
        UsageError
            If an argument is invalid, or the fit holds only draws.
        """
        from jagslite.results import sensitivity

        elements = sensitivity.select_parameters(self, names)
        return sensitivity.tabulate_sensitivity(
            elements, sensitivity.compute_log_factors(self, priors)
        )
