"""The variational solver for a model written in BUGS, with results named after its nodes."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from jagslite.dialects.detection import read_model
from jagslite.dialects.runjags import load_model_file
from jagslite.errors import DataError, ModelError
from jagslite.graph import violations
from jagslite.graph.build import check_unused_data
from jagslite.graph.graph import Graph
from jagslite.graph.joint import Joint
from jagslite.initialization.initial_values import derive_chain_keys
from jagslite.library.matrix_products import keep_matrices_intact
from jagslite.planner.analysis.spike_slab import recognize_regression
from jagslite.planner.analysis.spike_slab_effects import NotSpikeSlabError
from jagslite.runtime import arguments
from jagslite.runtime.compiled_model import ModelSpec
from jagslite.selection import inputs
from jagslite.selection.model_result import ModelSelection
from jagslite.selection.options import FitOptions, Method, resolve_seed, validate_method
from jagslite.selection.priors import Priors
from jagslite.selection.problem import Settings

_MAX_COVARIATES = 1000
_USE_SAMPLE = "The variational method cannot fit this model. `jagslite.sample()` can."


def variational(
    model: str | os.PathLike[str],
    data: Any = None,
    *,
    dialect: str = "auto",
    method: Method | None = None,
    seed: int | None = None,
    cores: int | None = None,
    progress: bool | None = None,
    tol: float = Settings.tol,
    maxiter: int = Settings.maxiter,
) -> ModelSelection:
    """Fit a spike-and-slab regression written in BUGS, by the methods of `spike_slab`.

    The model's priors are used as written. They may have up to four hyperparameters.

    Parameters
    ----------
    model : str or path-like
        The model's text, or the path of its file.
    data : dict, DataFrame, path-like or a list of these, optional
        The data, as for `jagslite.sample`.
    dialect : {"auto", "jags", "openbugs", "nimble"}, default "auto"
        The dialect of BUGS in which the model is written, as in `jagslite.sample`.
    method : str, optional
        How the posterior is computed, as in `jagslite.spike_slab`.
    seed : int, optional
        Seed of the random numbers. The same seed gives the same result.
    cores : int, optional
        Number of threads over which grid points are distributed. It does not change the result.
    progress : bool, optional
        Whether to show a progress bar. By default it appears on a terminal after two seconds.
    tol : float, default 1e-4
        Stop when no `alpha` changes by `tol` and the bound increases by less than 10 × `tol`.
    maxiter : int, default 10000
        Maximum number of iterations in a run of the chain, or at each grid point.

    Returns
    -------
    ModelSelection
        A `Selection` that can also draw any node of the model.

    Raises
    ------
    ModelError
        If the model is invalid or is not a supported regression. The message gives the line.
    DataError
        If the data do not fit the model, or make the posterior improper.
    UsageError
        If another argument is invalid.

    Warns
    -----
    ConvergenceWarning
        If the fit has not converged within `maxiter` iterations.
    """
    seed = arguments.validate_seed(seed)
    cores = None if cores is None else arguments.validate_count("cores", cores, 1)
    progress = arguments.validate_optional_flag("progress", progress)
    inputs.require_between(tol, "tol", 0, 1)
    settings = Settings(tol=tol, maxiter=arguments.validate_count("maxiter", maxiter, 1))
    options = FitOptions(validate_method(method), settings, resolve_seed(seed), cores, progress)

    with np.errstate(all="ignore"), keep_matrices_intact():
        key = derive_chain_keys(seed, [])[0]
        reading = read_model(*load_model_file(model, data)[:2], dialect, key)
        graph = reading.graph
        check_unused_data(graph)
        if violation := violations.find_first_violation(graph.factors):
            raise violation
        priors = build_priors(graph)
        _validate_proper_posterior(priors)
        spec = ModelSpec(reading.tree.text, reading.data, "auto", key, reading.dialect, None)
        return ModelSelection(graph, priors, spec, options)


def build_priors(graph: Graph) -> Priors:
    """Return the regression and the priors in `graph`, or raise `ModelError` if it has none."""
    joint = Joint(graph)
    try:
        return Priors(joint, recognize_regression(joint, _MAX_COVARIATES))
    except NotSpikeSlabError as rejection:
        raise ModelError(rejection.cause, rejection.position, _USE_SAMPLE) from None


def _validate_proper_posterior(priors: Priors) -> None:
    problem, response = priors.problem, priors.regression.likelihood[0]
    if problem.m and problem.flat.all():
        if np.ptp(problem.y) == 0:
            cause = f"every `{response.array.name}` is the same, so there is nothing to explain"
            raise DataError(cause, response.relation.position)
        inputs.check_covariates_against_response(problem)
