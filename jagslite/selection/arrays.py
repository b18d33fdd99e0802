"""Spike-and-slab regression from arrays, with the defaults of varbvs."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from jagslite.selection import inputs
from jagslite.selection.fitters import GridFitter
from jagslite.selection.inputs import require_argument
from jagslite.selection.kernels import Floats
from jagslite.selection.options import FitOptions, Method, resolve_seed, validate_method
from jagslite.selection.problem import Family, Point, Problem, Settings, Start
from jagslite.selection.result import Selection
from jagslite.selection.tables import build_problem

_GRID_SIZE = 20
_MIN_VARIABLES_FOR_SPARSE_GRID = 20


def spike_slab(
    X: Any,
    y: Any,
    Z: Any = None,
    family: Family = "binomial",
    log10odds: Any = None,
    sa: Any = None,
    alpha: Any = None,
    mu: Any = None,
    two_stage: bool | None = None,
    seed: int | None = None,
    cores: int | None = None,
    progress: bool | None = None,
    *,
    method: Method | None = None,
    impute: Any = None,
    sigma: Any = None,
    eta: Any = None,
    update_sa: bool | None = None,
    update_sigma: bool | None = None,
    optimize_eta: bool | None = None,
    n0: float = Settings.n0,
    sa0: float = Settings.sa0,
    tol: float = Settings.tol,
    maxiter: int = Settings.maxiter,
    alternate: bool = False,
) -> Selection:
    """Select the columns of `X` that explain `y`, by spike-and-slab regression.

    The predictor is an intercept + Zu + Xβ. The intercept and u have flat priors, and each βⱼ is
    zero or drawn from a normal distribution, the slab. The prior odds of inclusion have a uniform
    prior over a grid of G points. `X` is not standardised.

    Parameters
    ----------
    X : array_like of shape (n, p), or path-like
        Candidate variables: a numeric array, a memory map, a SciPy sparse matrix, a pandas, polars
        or Arrow table, or a PLINK `.bed` file, which needs the `plink` extra.
    y : array_like, shape (n,)
        Outcomes: 0 or 1 for the "binomial" family, any numbers for "gaussian".
    Z : array_like, shape (n, m), optional
        Covariates that are always included, without a column of ones. A column of text or
        categories becomes an indicator for each category but the first.
    family : {"binomial", "gaussian"}, default "binomial"
        Logistic or linear regression.
    log10odds : float or array_like of shape (G,) or (p, G), optional
        Base-10 prior log-odds of inclusion. The default is a grid of 20 values.
    sa : float or array_like of shape (G,) or (p, G), optional
        Slab variance, as a multiple of `sigma` for "gaussian". Estimated by default. The grids of
        `log10odds`, `sa` and `sigma` are paired element by element.
    alpha, mu : array_like of shape (p,) or (p, G), optional
        Starting inclusion probabilities, and means given inclusion. Random by default.
    two_stage : bool, optional
        Whether to solve every point again from the best solution. True unless `alpha` or `mu` is
        given.
    seed : int, optional
        Seed of the random numbers. The same seed gives the same result.
    cores : int, optional
        Number of threads over which grid points are distributed. It does not change the result.
    progress : bool, optional
        Whether to show a progress bar. By default it appears on a terminal after two seconds.
    method : {"mcmc", "mean_field"}, optional
        "mcmc" estimates the exact posterior with a short Markov chain. "mean_field" is the
        variational method of varbvs, which is overconfident if columns are correlated. It is the
        default only if `alpha` or `mu` is given. `alpha`, `mu`, `two_stage`, `cores`, `eta`,
        `optimize_eta`, `tol` and `alternate` apply only to the mean-field fit.
    impute : {"mean", "median", "mode"}, float or array_like of shape (p,), optional
        What replaces a missing entry of `X`: that statistic of its column, or a given value.
        `predict` uses the same values. By default a missing entry is an error.
    sigma : float or array_like of shape (G,), optional
        Residual variance, for "gaussian" only. Estimated by default.
    eta : array_like of shape (n,) or (n, G), optional
        Starting parameters of the logistic bound, for "binomial" only. 1 by default.
    update_sa, update_sigma, optimize_eta : bool, optional
        Whether to estimate that quantity. True unless its value is given.
    n0, sa0 : float, default 10 and 1
        The prior of an estimated `sa`, which shrinks it towards `sa0` with weight `n0`.
    tol : float, default 1e-4
        Stop when no `alpha` changes by `tol` and the bound increases by less than 10 × `tol`.
    maxiter : int, default 10000
        Maximum number of iterations in a run of the chain, or at each grid point.
    alternate : bool, default False
        Whether to update the variables in reverse order in every second iteration.

    Returns
    -------
    Selection
        Inclusion probabilities, coefficients and credible sets. Start with its `summary()`.

    Raises
    ------
    DataError
        If the data are missing, not numeric or of mismatched shapes, if a binomial `y` is not 0 or
        1, or if `Z` is singular or predicts `y` perfectly.
    UsageError
        If another argument is invalid.

    Warns
    -----
    ConvergenceWarning
        If the fit has not converged within `maxiter` iterations.
    DataWarning
        If `Z` predicts a binary `y` perfectly in some rows.
    """
    require_argument(
        family in ("binomial", "gaussian"),
        f'`family` must be "binomial" or "gaussian", not {family!r}.',
    )
    require_argument(family == "gaussian" or sigma is None, 'Only family="gaussian" has a `sigma`.')
    require_argument(family == "binomial" or eta is None, 'Only family="binomial" has an `eta`.')
    require_argument(
        isinstance(n0, Real) and 0 <= n0 < np.inf, f"`n0` must be 0 or more, not {n0!r}."
    )
    has_start = alpha is not None or mu is not None
    method = validate_method(method, "mean_field" if has_start else "mcmc")
    inputs.require_between(sa0, "sa0", 0, np.inf)
    inputs.require_between(tol, "tol", 0, 1)
    inputs.require_integer(maxiter, "maxiter", 1)
    inputs.require_integer(1 if cores is None else cores, "cores", 1)
    inputs.require_integer(0 if seed is None else seed, "seed", 0)
    settings = Settings(
        optimize_eta=eta is None if optimize_eta is None else optimize_eta,
        update_sa=sa is None if update_sa is None else update_sa,
        update_sigma=sigma is None if update_sigma is None else update_sigma,
        n0=n0,
        sa0=sa0,
        tol=tol,
        maxiter=maxiter,
        alternate=alternate,
    )
    problem = build_problem(X, y, Z, family, impute)
    inputs.check_covariates_against_response(problem)
    grid_arguments = dict(log10odds=log10odds, sa=sa, sigma=sigma, alpha=alpha, mu=mu, eta=eta)
    points, starts = _build_grid(
        problem, {k: v for k, v in grid_arguments.items() if v is not None}
    )
    require_argument(
        not (settings.update_sa and np.ndim(points[0].sa)),
        "`update_sa` needs one `sa` for all variables.",
    )
    options = FitOptions(method, settings, resolve_seed(seed), cores, progress)
    two_stage = not has_start if two_stage is None else two_stage
    return Selection(problem, GridFitter(options, points, starts, two_stage))


def solve(
    problem: Problem,
    points: Sequence[Point],
    settings: Settings | None = None,
    *,
    starts: Sequence[Start] | None = None,
    two_stage: bool = True,
    seed: int | None = None,
    cores: int | None = None,
    progress: bool | None = None,
) -> Selection:
    """Fit `problem` by the mean-field method at `points`, weighted by prior mass times bound.

    Parameters
    ----------
    problem : Problem
        The data, and the priors of the covariates.
    points : sequence of Point
        The grid of hyperparameters.
    settings : Settings, optional
        What the solver estimates, and when it stops.
    starts : sequence of Start, optional
        Starting values for each point. Random by default.
    two_stage : bool, default True
        Whether to solve every point again from the best solution, so that all describe the same
        mode and their bounds are comparable.
    seed : int, optional
        Seed of the random starting values. The same seed gives the same result.
    cores : int, optional
        Number of threads over which grid points are distributed. It does not change the result.
    progress : bool, optional
        Whether to show a progress bar. By default it appears on a terminal after two seconds.

    Returns
    -------
    Selection
        The solutions, averaged over the grid.

    Raises
    ------
    DataError
        If the bound overflows.

    Warns
    -----
    ConvergenceWarning
        If a grid point reaches `maxiter`.
    """
    options = FitOptions("mean_field", settings or Settings(), resolve_seed(seed), cores, progress)
    starts = starts or [Start()] * len(points)
    return Selection(problem, GridFitter(options, points, starts, two_stage))


def build_default_log10odds(p: int) -> Floats:
    """Return log-odds from one expected variable of `p` to 1:10, or to 1:1 if `p` is small."""
    max_log10odds = -1 if p >= _MIN_VARIABLES_FOR_SPARSE_GRID else 0
    return np.linspace(-np.log10(max(p, 10)), max_log10odds, _GRID_SIZE)


def _build_grid(
    problem: Problem, grid_arguments: dict[str, Any]
) -> tuple[list[Point], list[Start]]:
    """Pair `grid_arguments` element by element. A single column applies to every grid point."""
    row_counts = {"sigma": 1, "eta": problem.n}
    tables = {
        name: inputs.read_grid_argument(
            value, name, row_counts.get(name, problem.p), name in ("log10odds", "sa", "sigma")
        )
        for name, value in grid_arguments.items()
    }
    for name, table in tables.items():
        require_argument(
            name == "log10odds" or np.isfinite(table).all(), f"`{name}` must be finite."
        )
        if name in ("sa", "sigma"):
            require_argument((table > 0).all(), f"`{name}` is a variance, and must be positive.")
            require_argument(
                table.shape[1] == 1 or "log10odds" in tables,
                f"A grid of `{name}` needs `log10odds` too: one value, or one for each point.",
            )
        if name == "alpha":
            require_argument(
                ((table >= 0) & (table <= 1)).all(), "`alpha` must lie between 0 and 1."
            )
    tables.setdefault("log10odds", build_default_log10odds(problem.p)[None])
    tables.setdefault("sa", np.ones((1, 1)))
    tables.setdefault("sigma", np.full((1, 1), problem.y.var(ddof=1)))
    sizes = {name: table.shape[1] for name, table in tables.items() if table.shape[1] > 1}
    require_argument(
        len(set(sizes.values())) <= 1,
        "Grids are paired element by element, so their lengths must agree, but "
        + " and ".join(f"`{name}` has {size}" for name, size in sizes.items())
        + ".",
    )

    def get_value(name: str, k: int) -> Any:
        column = tables[name][:, k if name in sizes else 0]
        return float(column[0]) if len(column) == 1 else column

    def get_start(name: str, k: int) -> Floats | None:
        return (
            np.full(row_counts.get(name, problem.p), get_value(name, k)) if name in tables else None
        )

    grid = range(max(sizes.values(), default=1))
    return (
        [
            Point(get_value("log10odds", k) * np.log(10), get_value("sa", k), get_value("sigma", k))
            for k in grid
        ],
        [Start(get_start("alpha", k), get_start("mu", k), get_start("eta", k)) for k in grid],
    )
