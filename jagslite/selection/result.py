"""The result of spike-and-slab selection."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jagslite.errors import UsageError
from jagslite.results.credible_sets import CredibleSet, order_credible_sets
from jagslite.selection import inputs, prediction, saving, summaries
from jagslite.selection.cross_validation import predict_held_out_rows
from jagslite.selection.fitters import Fitter, fit_posterior
from jagslite.selection.grid_attributes import GridAttributes
from jagslite.selection.kernels import Floats, Matrix
from jagslite.selection.mean_field import MeanField
from jagslite.selection.plot import plot_selection
from jagslite.selection.posterior import JointDraws, Posterior
from jagslite.selection.problem import Problem
from jagslite.selection.storage import Columns
from jagslite.selection.tables import read_new_rows

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_INTERVAL_DRAW_COUNT = 2000


class Selection(GridAttributes):
    """The result of `spike_slab` or `solve`.

    The attributes from `logw` on describe the mean-field fit at G grid points. If `method` is
    "mcmc", that fit is computed when one of them is first used, and no other result depends on it.

    Attributes
    ----------
    method : {"mcmc", "mean_field"}
        How the posterior was computed.
    pip, beta : ndarray, shape (p,)
        Posterior inclusion probabilities, and posterior means of β.
    pip_error : ndarray of shape (p,) or None
        Monte Carlo standard errors of `pip`, if `method` is "mcmc".
    converged : ndarray of bool
        Whether the chain (one value), or each grid point of "mean_field", has converged.
    beta_cov : ndarray, shape (m,)
        Posterior means of the intercept and the coefficients of Z.
    names, covariate_names : sequence
        Names of the p variables and of the m covariates.
    logw, w : ndarray, shape (G,)
        The bound on the log marginal likelihood at each grid point, and its posterior weight.
    alpha, mu, s : ndarray, shape (p, G)
        Inclusion probabilities, and the means and variances of β given inclusion.
    mu_cov : ndarray, shape (m, G)
        Means of the intercept and the coefficients of Z.
    log10odds, sa : ndarray, shape (G,) or (p, G)
        Prior log-odds and slab variance, after any estimation.
    sigma : ndarray of shape (G,) or None
        Residual variance, for the gaussian family.
    eta : ndarray of shape (n, G) or None
        Parameters of the logistic bound, for the binomial family.
    iterations : ndarray, shape (stages, G)
        Iteration counts.
    solutions : sequence of Solution
        Each grid point's results, with its `logw` and `err` at every iteration.
    """

    def __init__(
        self, problem: Problem, fitter: Fitter, posterior: Posterior | None = None
    ) -> None:
        super().__init__(problem, partial(fitter.fit_mean_field, problem))
        self.fitter, self.method = fitter, fitter.options.method
        self.posterior = posterior = posterior or fit_posterior(fitter, problem)
        self.names, self.covariate_names = problem.names, problem.covariate_names
        self.pip, self.beta, self.beta_cov = posterior.pip, posterior.beta, posterior.beta_cov
        self.pip_error, self.converged = posterior.pip_error, posterior.converged
        if isinstance(posterior, MeanField):
            self._mean_field = posterior

    def __repr__(self) -> str:
        problem = self.problem
        return (
            f"<Selection by {self.method}: {problem.family}, {problem.n} observations, "
            f"{problem.p} variables; {self.pip.sum():.1f} variables expected in the model>"
        )

    def __str__(self) -> str:
        sizes = self.model_size()
        lower, upper = sizes.index[np.searchsorted(sizes.cumsum(), summaries.compute_tails(0.95))]
        approximate = " (mean-field approximation)" * (self.method == "mean_field")
        return (
            f"{self.pip.sum():.1f} of {self.problem.p} variables are expected in the model "
            f"(95% interval {lower} to {upper}), and at least one has probability "
            f"{1 - sizes.get(0, 0):.2f}{approximate}.\n\n"
        ) + self.summary().astype(float).to_string(na_rep="", float_format="{:.4g}".format)

    @cached_property
    def _interval_draws(self) -> JointDraws:
        return self._draw_jointly(_INTERVAL_DRAW_COUNT, None)

    def _draw_jointly(self, size: int, seed: int | None) -> JointDraws:
        inputs.require_integer(size, "size", 1)
        inputs.require_integer(0 if seed is None else seed, "seed", 0)
        with np.errstate(all="ignore"):
            return self.posterior.draw(size, self.fitter.options.seed + 1 if seed is None else seed)

    def credible_sets(self, level: float = 0.95, weak: bool = False) -> list[CredibleSet]:
        """Return, for each signal, the smallest set that contains its true variable.

        Parameters
        ----------
        level : float, default 0.95
            Probability with which a set contains the true variable.
        weak : bool, default False
            Whether to include signals whose probability of being real is between 0.5 and `level`.

        Returns
        -------
        list of CredibleSet
            The strongest signal first, and weak signals last.

        Raises
        ------
        UsageError
            If `level` is not between 0 and 1.
        """
        inputs.require_between(level, "level", 0, 1)
        return order_credible_sets(self.posterior.find_credible_sets(level), level, weak)

    def intervals(
        self, variables: Any = None, level: float = 0.95, conditional: bool = True
    ) -> pd.DataFrame:
        """Return equal-tailed posterior intervals of coefficients.

        Parameters
        ----------
        variables : name, index or sequence of these, optional
            Columns of X, or covariates by name. All columns of X by default.
        level : float, default 0.95
            Probability of the intervals.
        conditional : bool, default True
            Whether to condition on the coefficient being non-zero.

        Returns
        -------
        pandas.DataFrame
            The lower and upper limit for each variable.

        Raises
        ------
        UsageError
            If X has no such column, or `level` is not between 0 and 1.
        """
        import pandas as pd

        inputs.require_between(level, "level", 0, 1)
        rows, p = self._find_indices(variables), self.problem.p
        limits = summaries.compute_intervals(self.posterior, rows % p, level, conditional)
        table = pd.DataFrame(
            limits, summaries.build_index([*self.names, *self.covariate_names], rows)
        )
        if (rows >= p).any():
            table.loc[rows >= p] = self.covariates(level).to_numpy()[rows[rows >= p] - p, 1:]
        return table

    def _find_indices(self, variables: Any) -> Matrix:
        """Return the indices of `variables` among the columns of X and then the covariates."""
        p = self.problem.p
        if variables is None:
            return np.arange(p)
        index_by_name = {
            name: p + k for k, name in enumerate(self.covariate_names) if isinstance(name, str)
        } | dict[object, int](zip([*range(p), *self.names], [*range(p)] * 2, strict=True))
        is_collection = isinstance(variables, Iterable) and not isinstance(variables, str)
        requested = list(variables) if is_collection else [variables]
        for variable in requested:
            is_key = isinstance(variable, Hashable) and not isinstance(variable, bool | np.bool_)
            is_known = is_key and variable in index_by_name
            inputs.require_argument(is_known, f"X has no column `{variable}`.")
        return np.array([index_by_name[variable] for variable in requested], int)

    def covariates(self, level: float = 0.95) -> pd.DataFrame:
        """Return the posterior mean and an equal-tailed interval of each covariate's coefficient.

        Parameters
        ----------
        level : float, default 0.95
            Probability of the intervals.

        Returns
        -------
        pandas.DataFrame
            Columns `mean`, `lower` and `upper`, for the intercept and each column of Z.

        Raises
        ------
        UsageError
            If `level` is not between 0 and 1.
        """
        inputs.require_between(level, "level", 0, 1)
        table = summaries.summarize_draws(self._interval_draws.u, self.covariate_names, level)
        return table.assign(mean=self.beta_cov)

    def model_size(self) -> pd.Series[float]:
        """Return the posterior distribution of the number of included variables.

        Returns
        -------
        pandas.Series
            Probabilities, indexed by that number.
        """
        import pandas as pd

        sizes = pd.Series(map(len, self._interval_draws.included), name="size")
        return sizes.value_counts(normalize=True).sort_index().rename("probability")

    def summary(self, level: float = 0.95, top: int = 5) -> pd.DataFrame:
        """Return a table of the credible sets, and of the variables with the highest `pip`.

        Parameters
        ----------
        level : float, default 0.95
            Probability of each credible set or interval.
        top : int, default 5
            Also list this many variables with the highest `pip`, and any with `pip` above 0.5.
            It also limits the number of weak sets, and the rows of each.

        Returns
        -------
        pandas.DataFrame
            One row per variable, and at most 50 per set. `signal` numbers its credible set, which
            has `set_size` variables. `share` is the probability that the variable is the signal's
            source, and `coverage` is the sum of `share` over the set.

        Raises
        ------
        UsageError
            If an argument is invalid.
        """
        inputs.require_integer(top, "top", 0)
        sets = self.credible_sets(level, weak=True)
        return summaries.build_summary(self.posterior, self.names, sets, level, top)

    def to_pandas(self) -> pd.DataFrame:
        """Return the inclusion probability and posterior mean of every variable.

        Returns
        -------
        pandas.DataFrame
            Columns `pip` and `beta`, indexed by variable.
        """
        import pandas as pd

        index = summaries.build_index(self.names, np.arange(self.problem.p))
        return pd.DataFrame({"pip": self.pip, "beta": self.beta}, index)

    def hyperparameters(self, level: float = 0.95) -> pd.DataFrame:
        """Return the mean and an interval of each hyperparameter common to all variables.

        Parameters
        ----------
        level : float, default 0.95
            Probability of the intervals. On a grid, it is a minimum.

        Returns
        -------
        pandas.DataFrame
            Columns `mean`, `lower` and `upper`, for `log10odds`, `sa` and `sigma`.

        Raises
        ------
        UsageError
            If `level` is not between 0 and 1.
        """
        inputs.require_between(level, "level", 0, 1)
        return summaries.summarize_hyperparameters(self.posterior, self.problem, level)

    def plot(self, level: float = 0.95) -> Figure:
        """Plot the inclusion probabilities and the credible sets. Needs the `plot` extra.

        Parameters
        ----------
        level : float, default 0.95
            Probability of the credible sets.

        Returns
        -------
        matplotlib.figure.Figure
            A new pyplot figure.

        Raises
        ------
        UsageError
            If `level` is not between 0 and 1.
        """
        return plot_selection(self.pip, self.names, self.credible_sets(level, weak=True), level)

    def predict(self, X: Any = None, Z: Any = None, kind: prediction.Kind = "response") -> Floats:
        """Predict outcomes, averaged over the posterior.

        Parameters
        ----------
        X : array_like, optional
            New rows. A data frame's columns are matched by name. The default is the fitted rows.
        Z : array_like, optional
            Covariates of the new rows, required with `X` if the fit has covariates.
        kind : {"response", "link", "class"}, default "response"
            The mean outcome, the linear predictor, or (for "binomial") the more probable of 0 and
            1.

        Returns
        -------
        ndarray
            One prediction per row.

        Raises
        ------
        DataError
            If `X` or `Z` lacks a fitted column or has invalid values.
        UsageError
            If `kind` is invalid, `Z` is missing, or new rows are given for a fit with an offset.
        """
        problem = self.problem
        prediction.validate_kind(problem, kind)
        inputs.require_argument(X is not None or Z is None, "A new Z needs a new X.")
        predict_rows = partial(prediction.predict_rows, self.posterior, problem.family)
        if X is None:
            return predict_rows(problem.X, problem.Z, problem.offset, kind)
        inputs.require_argument(
            not np.any(problem.offset), "A model with an offset cannot predict new rows."
        )
        return predict_rows(*self._read_new_rows(X, Z), 0.0, kind)

    def _read_new_rows(self, X: Any, Z: Any) -> tuple[Columns, Floats]:
        return read_new_rows(self.problem, X, Z)

    def cross_validate(self, folds: Any = 5, kind: prediction.Kind = "response") -> Floats:
        """Predict each fitted row from a new fit, with the same arguments, to the other folds.

        Parameters
        ----------
        folds : int or array_like of shape (n,), default 5
            The number of random folds, which are stratified by a binary y, or each row's fold.
        kind : {"response", "link", "class"}, default "response"
            As for `predict`.

        Returns
        -------
        ndarray, shape (n,)
            One prediction per row.

        Raises
        ------
        DataError
            If the data cannot be fitted without one of the folds.
        UsageError
            If an argument is invalid.
        """
        prediction.validate_kind(self.problem, kind)
        return predict_held_out_rows(self.problem, self.fitter, folds, kind)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result and its data to a file, for `jagslite.load`.

        Parameters
        ----------
        path : str or path-like
            The file to write. An existing file is replaced only once the new one is complete.

        Raises
        ------
        UsageError
            If the file cannot be written.
        """
        posterior = saving.describe_posterior(self.posterior)
        content = {"options": self.fitter.options, "posterior": posterior}
        saving.save_selection(content | self._describe_inputs(), path)

    def _describe_inputs(self) -> dict[str, Any]:
        grid = {name: getattr(self.fitter, name) for name in ("points", "starts", "two_stage")}
        return {"problem": saving.describe_problem(self.problem), "grid": grid}

    def draws(self, size: int = 1000, seed: int | None = None) -> dict[str, Matrix]:
        """Return posterior draws: a continuation of the chain, or independent mean-field draws.

        Parameters
        ----------
        size : int, default 1000
            Number of draws.
        seed : int, optional
            By default, a seed that is fixed for this fit.

        Returns
        -------
        dict of str to ndarray
            With one row per draw: `point` is the grid index, `included` the indicators, `beta` the
            coefficients of X, and `beta_cov` those of the intercept and Z.

        Raises
        ------
        UsageError
            If an argument is invalid.
        """
        draws = self._draw_jointly(size, seed)
        beta = draws.build_beta(np.arange(self.problem.p))
        points = draws.positions[:, 0].astype(int)
        return {"point": points, "included": beta != 0, "beta": beta, "beta_cov": draws.u}

    def variance_explained(self, size: int = 100, seed: int | None = None) -> Floats:
        """Return posterior draws of var(Xβ) / (var(Xβ) + sigma).

        Parameters
        ----------
        size : int, default 100
            Number of draws.
        seed : int, optional
            By default, a seed that is fixed for this fit.

        Returns
        -------
        ndarray, shape (size,)
            The fraction of variance that X explains.

        Raises
        ------
        UsageError
            If the family is not "gaussian", or the fit has covariates.
        """
        if self.problem.family != "gaussian" or not self.problem.ones.all():
            raise UsageError('Variance explained needs family="gaussian" and no covariates.')
        draws, columns = self._draw_jointly(size, seed), self.problem.columns
        explained = np.array(
            [
                (effects @ columns.extract(included)).var()
                for included, effects in zip(draws.included, draws.effects, strict=True)
            ]
        )
        fractions: Floats = explained / (explained + draws.sigma)
        return fractions
