"""Reads saved selections. The indices that compiled code uses are validated."""

import json
import os
import zipfile
import zlib
from tokenize import TokenError
from typing import Any

import numpy as np

from jagslite.data import Dataset
from jagslite.dialects.translation import Dialect
from jagslite.errors import DataError
from jagslite.graph.build import build_graph
from jagslite.library.matrix_products import keep_matrices_intact
from jagslite.runtime.compiled_model import ModelSpec
from jagslite.runtime.storage import loading
from jagslite.selection.ascent import Solution
from jagslite.selection.encoding import Encoding
from jagslite.selection.fitters import Fitter, GridFitter
from jagslite.selection.from_model import build_priors
from jagslite.selection.lattice import Lattice
from jagslite.selection.mcmc.chain import Draw
from jagslite.selection.mcmc.posterior import SampledPosterior
from jagslite.selection.mcmc.runs import Run
from jagslite.selection.mcmc.schedule import Plan
from jagslite.selection.mcmc.single_site import Components
from jagslite.selection.mean_field import MeanField
from jagslite.selection.model_fitter import LatticeMeanField, ModelFitter
from jagslite.selection.model_result import ModelSelection
from jagslite.selection.options import FitOptions, validate_method
from jagslite.selection.posterior import Posterior
from jagslite.selection.problem import Point, Problem, Settings, Start
from jagslite.selection.result import Selection
from jagslite.selection.saving import FORMAT, FORMAT_VERSION, MANIFEST_NAME
from jagslite.selection.variables import restore_columns

# What zipfile, json and NumPy raise on corrupt bytes, and what a missing or invalid field raises.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, TokenError, SyntaxError, EOFError, OSError)
_CONTENT_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RuntimeError)


def load(path: str | os.PathLike[str]) -> Any:
    """Read a file that `Fit.save`, a checkpoint or `Selection.save` wrote.

    The file holds no pickle, and nothing in it is executed. Every release reads the files of
    earlier releases.

    Parameters
    ----------
    path : str or path-like
        The saved fit or selection.

    Returns
    -------
    Fit or Selection
        The result with its model and data, so that all its methods work.

    Raises
    ------
    DataError
        If the file cannot be read, is damaged or has a newer format, or if it is a checkpoint from
        warm-up, which has no draws and is read by `resume`.
    LimitError
        If a fit's draws exceed 2 GB, and the temporary directory has no space for a copy of them.
    UsageError
        If `path` is not a path.
    """
    if not _is_saved_selection(path):
        return loading.load(path)
    try:
        with np.load(os.path.expanduser(path), allow_pickle=False) as archive:
            manifest = json.loads(
                archive[MANIFEST_NAME].tobytes(),
                object_hook=lambda entry: archive[entry["$array"]] if "$array" in entry else entry,
            )
        _check_content(manifest["format"] == FORMAT, "unknown format")
        if manifest["version"] > FORMAT_VERSION:
            raise DataError(
                f"`{path}` has format version {manifest['version']}, and this jagslite reads up to "
                f"version {FORMAT_VERSION}",
                fix="Upgrade jagslite.",
            )
        with np.errstate(all="ignore"):
            return _restore_selection(manifest)
    except DataError:
        raise
    except _CORRUPTION_ERRORS + _CONTENT_ERRORS as error:
        raise DataError(f"`{path}` is damaged or not a saved selection ({error})") from None


def _is_saved_selection(path: Any) -> bool:
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive:
            return f"{MANIFEST_NAME}.npy" in archive.namelist()
    except _CORRUPTION_ERRORS + _CONTENT_ERRORS:
        return False  # the reader of fits reports the error


def _check_content(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _restore_selection(manifest: dict[str, Any]) -> Selection:
    entry = manifest["options"]
    settings = Settings(**entry["settings"])
    options = FitOptions(validate_method(entry["method"]), settings, int(entry["seed"]), None, None)
    fitter: Fitter
    if model := manifest.get("model"):
        data = Dataset(model["data"], column_names=model["column_names"])
        data.labels = {name: tuple(labels) for name, labels in model["labels"].items()}
        spec = ModelSpec(model["text"], data, "auto", model["key"], Dialect(model["dialect"], ""))
        with keep_matrices_intact():  # as in `variational`, so that draws are the same
            graph = build_graph(spec.build_tree(), spec.data, spec.key)
        fitter = ModelFitter(options, priors := build_priors(graph))
        posterior = _restore_posterior(manifest["posterior"], priors.problem, fitter)
        return ModelSelection(graph, priors, spec, options, posterior)
    problem, grid = _restore_problem(manifest["problem"]), manifest["grid"]
    points = [_restore_point(entry, problem) for entry in grid["points"]]
    starts = [Start(**entry) for entry in grid["starts"]]
    for start in starts:
        for values, size in (start.alpha, problem.p), (start.mu, problem.p), (start.eta, problem.n):
            _check_content(values is None or values.shape == (size,), "invalid starting values")
    fitter = GridFitter(options, points, starts, grid["two_stage"])
    return Selection(problem, fitter, _restore_posterior(manifest["posterior"], problem, fitter))


def _restore_name(name: Any) -> object:
    return tuple(map(_restore_name, name)) if isinstance(name, list) else name


def _restore_problem(entry: dict[str, Any]) -> Problem:
    X, encoding = restore_columns(entry["X"]), entry["encoding"]
    _check_content(entry["y"].shape == (X.n,) and len(entry["Z"]) == X.n, "inconsistent rows")
    covariates = [(_restore_name(name), categories) for name, categories in encoding["covariates"]]
    restored: dict[str, Any] = {
        "X": X,
        "encoding": Encoding(**encoding | {"covariates": covariates}),
    }
    for key in "names", "covariate_names":
        restored[key] = entry[key] and list(map(_restore_name, entry[key]))
    return Problem(**entry | restored)


def _restore_point(entry: dict[str, Any], problem: Problem) -> Point:
    for key in "logodds", "sa":
        _check_content(np.shape(entry[key]) in ((), (problem.p,)), f"invalid {key}")
    return Point(**entry)


def _restore_posterior(entry: dict[str, Any], problem: Problem, fitter: Fitter) -> Posterior:
    if fitter.options.method == "mcmc":
        run = _restore_run(entry, problem)
        return SampledPosterior(problem, fitter.build_hyperprior(problem), fitter.options, run)
    solutions = [
        Solution(**solution | {"point": _restore_point(solution["point"], problem)})
        for solution in entry["solutions"]
    ]
    for solution in solutions:
        shapes = solution.alpha.shape, solution.mu.shape, solution.s.shape, solution.eta.shape
        _check_content(shapes == (*[(problem.p,)] * 3, (problem.n,)), "invalid solution")
    if isinstance(fitter, ModelFitter):
        lattice = Lattice(**entry["lattice"])
        return LatticeMeanField(fitter.priors, lattice, entry["indices"], solutions)
    return MeanField(problem, solutions, entry["iterations"])


def _restore_run(entry: dict[str, Any], problem: Problem) -> Run:
    plan, ragged = Plan(**entry["plan"]), [entry["draws"][name] for name in Draw._fields]
    for indices in plan.variables, entry["draws"]["included"]["values"]:
        _check_content(((indices >= 0) & (indices < problem.p)).all(), "invalid variable index")
    _check_content(
        plan.rates.shape == entry["pip"].shape == entry["beta"].shape == (problem.p,)
        and plan.sizes.shape == plan.move_counts.shape
        and (plan.sizes > 0).all()
        and plan.sizes.sum() <= len(plan.variables) == len(np.unique(plan.variables)),
        "invalid plan",
    )
    columns = [np.split(column["values"], column["ends"][:-1]) for column in ragged]
    tracked, untracked = Components(**entry["tracked"]), Components(**entry["untracked"])
    draws = list(map(Draw, *columns))
    return Run(plan, tracked, untracked, entry["pip"], entry["beta"], entry["pip_error"], draws)
