"""ArviZ's data, summary and cross-validation for dicts of draws."""

from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from jagslite.extras import import_optional_module
from jagslite.pyjags.chain_utilities import Samples, select_variables

LogLikelihoodNames = str | Sequence[str] | Mapping[str, str]


def _import_arviz() -> ModuleType:
    return import_optional_module("arviz", "arviz")


def _convert_to_arviz_layout(samples: Samples, draw_indices: slice = slice(None)) -> Samples:
    """Return arrays of shape (chains, draws, *node dimensions); a scalar has no node dimension."""
    converted = {}
    for name, values in samples.items():
        draws = np.moveaxis(np.ma.filled(values, np.nan), (-1, -2), (0, 1))[:, draw_indices]
        converted[name] = draws[..., 0] if draws.shape[2:] == (1,) else draws
    return converted


def from_pyjags(
    posterior: Samples | None = None,
    *,
    prior: Samples | None = None,
    log_likelihood: LogLikelihoodNames | None = None,
    observed_data: Mapping[str, Any] | None = None,
    constant_data: Mapping[str, Any] | None = None,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Any] | None = None,
    save_warmup: bool | None = None,
    warmup_iterations: int = 0,
) -> Any:
    """Return draws for ArviZ.

    Parameters
    ----------
    posterior, prior : dict of str to ndarray, optional
        Results of `Model.sample`.
    log_likelihood : str, sequence of str or dict, optional
        The variables of `posterior` that are pointwise log likelihoods. A dict maps the name of an
        observed variable to such a variable.
    observed_data, constant_data, coords, dims : dict, optional
        As for `arviz.from_dict`.
    save_warmup : bool, optional
        Whether to keep the warm-up draws, in groups of their own.
    warmup_iterations : int, default 0
        The number of draws at the start of `posterior` that are warm-up.

    Returns
    -------
    arviz.InferenceData or xarray.DataTree
        The first under ArviZ 0.x, and the second under ArviZ 1.x.

    Raises
    ------
    JagsError
        If the `arviz` extra is not installed, or `posterior` lacks a variable of `log_likelihood`.
    """
    arviz, posterior = _import_arviz(), posterior or {}
    names = [log_likelihood] if isinstance(log_likelihood, str) else log_likelihood or []
    sources = names if isinstance(names, Mapping) else {name: name for name in names}
    pointwise = select_variables(posterior, sources.values())
    groups: dict[str, Any] = {
        "prior": _convert_to_arviz_layout(prior or {}),
        "observed_data": observed_data,
        "constant_data": constant_data,
    }
    for group, samples in (
        ("posterior", {name: x for name, x in posterior.items() if name not in pointwise}),
        ("log_likelihood", {name: pointwise[source] for name, source in sources.items()}),
    ):
        groups[group] = _convert_to_arviz_layout(samples, slice(warmup_iterations, None))
        if save_warmup and warmup_iterations:
            groups[f"warmup_{group}"] = _convert_to_arviz_layout(samples, slice(warmup_iterations))
    groups = {group: arrays for group, arrays in groups.items() if arrays}
    options = {"coords": coords, "dims": dims, "save_warmup": save_warmup}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, **options)
    return arviz.from_dict(groups, **options)


def summary(samples: Samples, var_names: Sequence[str] | None = None, **kwargs: Any) -> Any:
    """Return `arviz.summary` of draws.

    Parameters
    ----------
    samples : dict of str to ndarray
        A result of `Model.sample`.
    var_names : sequence of str, optional
        The variables to summarise. All by default.
    **kwargs
        Passed to `arviz.summary`.

    Returns
    -------
    pandas.DataFrame
    """
    return _import_arviz().summary(from_pyjags(samples), var_names=var_names, **kwargs)


def loo(posterior: Samples, *, log_likelihood: LogLikelihoodNames, **kwargs: Any) -> Any:
    """Return `arviz.loo` of draws.

    Parameters
    ----------
    posterior, log_likelihood
        As for `from_pyjags`.
    **kwargs
        Passed to `arviz.loo`.

    Returns
    -------
    arviz.ELPDData
    """
    return _import_arviz().loo(from_pyjags(posterior, log_likelihood=log_likelihood), **kwargs)


def compare(
    model_dict: Mapping[str, Samples], *, log_likelihood: LogLikelihoodNames, **kwargs: Any
) -> Any:
    """Return `arviz.compare` of several models.

    Parameters
    ----------
    model_dict : dict
        A result of `Model.sample` for each model's name.
    log_likelihood : str, sequence of str or dict
        As for `from_pyjags`.
    **kwargs
        Passed to `arviz.compare`.

    Returns
    -------
    pandas.DataFrame
    """
    fits = {name: from_pyjags(x, log_likelihood=log_likelihood) for name, x in model_dict.items()}
    return _import_arviz().compare(fits, **kwargs)
