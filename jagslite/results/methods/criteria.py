"""The methods of a fit that score its predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jagslite.results.draws import Names, convert_to_name_list
from jagslite.results.methods.base import FitBase
from jagslite.results.run_protocols.criteria import ObservationSelection

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from jagslite.results.criteria import Dic, Elpd


class CriteriaMethods(FitBase):
    def dic(self) -> Dic:
        """Return the deviance information criterion, as JAGS defines it. Smaller is better.

        Returns
        -------
        Dic
            `dic` is the sum of the mean `deviance` and the `penalty`, Plummer's pD.

        Raises
        ------
        UsageError
            If there is one chain, nothing is observed, or the support of an observed node differs
            between draws.
        """
        from jagslite.results.criteria import compute_dic

        return compute_dic(self.log_likelihood(), self._require_run("DIC").compute_penalty())

    def waic(self, names: Names = None, *, group_by: str | None = None) -> Elpd:
        """Return the widely applicable information criterion.

        Latent nodes that belong to one observation or to a few are integrated out, as in `loo`.

        Parameters
        ----------
        names : str or iterable of str, optional
            The observed variables to include. By default, all.
        group_by : str, optional
            A data column or a loop counter. Each of its groups then counts as one observation.

        Returns
        -------
        Elpd
            `elpd` is the expected log predictive density (larger is better) and `se` its standard
            error. `p` is the effective number of parameters, `ic` is -2 `elpd`, and `pointwise`
            has a row for each observation or group.

        Raises
        ------
        UsageError
            As `log_likelihood` does, or if `group_by` defines no groups of observations.
        """
        return self._require_run("WAIC").compute_waic(self._select_observations(names, group_by))

    def loo(
        self,
        names: Names = None,
        *,
        group_by: str | None = None,
        max_refits: int | None = None,
        executor: Executor | None = None,
    ) -> Elpd:
        """Return the leave-one-out score: how well the other data predict each observation.

        Latent nodes that belong to one observation or to a few are summed or integrated out. The
        rest is Pareto-smoothed importance sampling, and where that is unreliable the model is
        fitted again without the observation.

        Parameters
        ----------
        names : str or iterable of str, optional
            The observed variables to include. By default, all.
        group_by : str, optional
            A data column or a loop counter, each of whose groups is left out as a whole.
        max_refits : int, optional
            The most observations or groups to refit for. The default is 100 for a model with up
            to 2,000 stochastic nodes, and falls to 10 for a large one.
        executor : concurrent.futures.Executor, optional
            Runs the refits.

        Returns
        -------
        Elpd
            As `waic` does. `pointwise["is_refitted"]` marks the refitted rows, whose `pareto_k`
            is 0. Any unreliable row that remains gives a warning.

        Raises
        ------
        UsageError
            As `waic` does, or if an argument is invalid.
        """
        selection = self._select_observations(names, group_by)
        return self._require_run("LOO").compute_loo(selection, max_refits, executor)

    def cross_validate(
        self,
        fold_count: int = 10,
        group_by: str | None = None,
        *,
        names: Names = None,
        seed: int = 0,
        executor: Executor | None = None,
    ) -> Elpd:
        """Fit the model again without each of `fold_count` folds, and score the omitted data.

        Parameters
        ----------
        fold_count : int
            The number of folds, at least 2. If there are fewer observations or groups, each is a
            fold.
        group_by : str, optional
            A data column or a loop counter. Each group lies in one fold, and is scored as a whole.
        names : str or iterable of str, optional
            The observed variables to leave out and score. By default, all.
        seed : int
            Seeds the random assignment to folds. Models of the same data get the same folds.
        executor : concurrent.futures.Executor, optional
            Runs each refit as one task.

        Returns
        -------
        Elpd
            As `waic` does, with each row's fold in `pointwise["fold"]`. `compare` takes it.

        Raises
        ------
        UsageError
            As `waic` does, or if an argument is invalid.
        ModelError
            If the model cannot be fitted without a fold, as when an improper prior has no data.
        """
        selection = self._select_observations(names, group_by)
        run = self._require_run("cross-validation")
        return run.cross_validate(selection, fold_count, seed, executor)

    def score_data(self, new_data: Any, names: Names = None, *, resample: Any = None) -> Elpd:
        """Return the log posterior predictive density of each observation in held-out data.

        Parameters
        ----------
        new_data : mapping, DataFrame, path or list of these
            The held-out responses with their covariates, as `predict` takes them. The latent nodes
            of new units are integrated out, and those of fitted units keep their posterior.
        names : str or iterable of str, optional
            The responses to score. By default, all that `new_data` holds.
        resample : str, iterable of str or mapping of str to bool, optional
            Overrides which latent variables belong to new units, as in `predict`.

        Returns
        -------
        Elpd
            `elpd` is the sum of the log densities, and `p` is NaN. `compare` takes it.

        Raises
        ------
        DataError, UsageError
            As `predict` does, or if `new_data` holds no response.
        """
        selection = self._select_observations(names, None)
        return self._require_run("scoring").score_data(selection, new_data, resample)

    def _select_observations(self, names: Names, group_by: str | None) -> ObservationSelection:
        name_list = None if names is None else convert_to_name_list(names)
        return ObservationSelection(name_list, group_by, self.labels)
