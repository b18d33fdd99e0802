"""Draws as pandas, CSV, xarray and ArviZ objects."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jagslite.extras import import_optional_module
from jagslite.results.draw_storage import concatenate_columns
from jagslite.results.draws import Draws, Names
from jagslite.results.trace import Floats, Indices, Trace

if TYPE_CHECKING:
    import xarray as xr

_AXES = ("chain", "draw")
_PARAMETER_GROUPS = ("posterior", "prior")
_PREDICTIVE_GROUPS = ("posterior_predictive", "prior_predictive")
_DENSITY_GROUPS = ("log_likelihood", "log_prior")
_ARVIZ_STATISTIC_NAMES = {"log_density": "lp"}  # the other names are the same
_ARVIZ_STATISTIC_TYPES = {
    "diverging": np.bool_,
    "tree_depth": np.int64,
    "transition_count": np.int64,
}


def to_pandas(fit: Draws, names: Names) -> pd.DataFrame:
    headings, sources = fit.select_columns(names)
    index = pd.MultiIndex.from_product(
        [_build_one_based_range(fit.chains), _build_one_based_range(fit.draws)], names=_AXES
    )
    values = concatenate_columns(sources).reshape(len(index), len(headings))
    return pd.DataFrame(values, index, pd.Index(headings), copy=False)


def to_xarray(fit: Draws, names: Names) -> xr.Dataset:
    return _build_dataset(
        fit,
        {key: _convert_trace(fit, key, trace) for key, trace in fit.select_traces(names).items()},
    )


def to_arviz(
    arviz: ModuleType,
    draws_by_group: Mapping[str, Draws],
    statistics: Mapping[str, Floats],
    observed: Mapping[str, Floats],
    integer_names: Collection[str],
) -> Any:
    """Return the ArviZ groups. The variables in `integer_names` get an integer type."""
    fit = next(iter(draws_by_group.values()))
    data = {name: Trace.from_array(np.asarray(x)[None, None], name) for name, x in observed.items()}
    groups = {}
    for group, draws in {**draws_by_group, "observed_data": Draws(data)}.items():
        arrays = {}
        for key, trace in draws.traces.items():
            if group in _PARAMETER_GROUPS:
                array = _convert_trace(fit, key, trace)
            else:
                is_replicate = group in _PREDICTIVE_GROUPS and key in data
                array = _convert_elements(fit, (data[key] if is_replicate else trace), trace)
            if (
                group not in _DENSITY_GROUPS
                and trace.name in integer_names
                and not trace.is_on_disk
            ):
                array = _convert_to_integer(array)
            if array.size or group in _PARAMETER_GROUPS:
                arrays[key] = array
        if arrays or draws is fit:
            groups[group] = _build_dataset(draws, arrays)
    if data:
        groups["observed_data"] = groups["observed_data"].squeeze(_AXES, drop=True)
    if sample_stats := _convert_statistics(statistics):
        groups["sample_stats"] = _build_dataset(fit, sample_stats)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**groups)
    return import_optional_module("xarray", "arviz").DataTree.from_dict(groups)


def _convert_to_integer(array: xr.DataArray) -> xr.DataArray:
    """Return `array` as int64, unless it has NaN or a value that int64 cannot hold."""
    is_representable = not array.size or np.abs(array.values).max() < 2.0**63
    return array.astype(np.int64) if is_representable else array


def _convert_statistics(statistics: Mapping[str, Floats]) -> dict[str, xr.DataArray]:
    """Return the statistics that some sampler reports, with ArviZ's names and types."""
    arrays = {}
    for name, values in statistics.items():
        if np.isnan(values).all():
            continue
        if dtype := _ARVIZ_STATISTIC_TYPES.get(name):
            values = np.nan_to_num(values).astype(dtype)
        arrays[_ARVIZ_STATISTIC_NAMES.get(name, name)] = _build_data_array(values, {})
    return arrays


def _build_one_based_range(size: int) -> Indices:
    return np.arange(1, size + 1)


def _build_dataset(fit: Draws, arrays: Mapping[str, xr.DataArray]) -> xr.Dataset:
    renamed = {f"{key}_" if key in _AXES else key: array for key, array in arrays.items()}
    coordinates = {
        "chain": _build_one_based_range(fit.chains),
        "draw": _build_one_based_range(fit.draws),
    }
    dataset: xr.Dataset = import_optional_module("xarray", "xarray").Dataset(renamed, coordinates)
    return dataset


def _convert_trace(fit: Draws, key: str, trace: Trace) -> xr.DataArray:
    coordinates: dict[str, list[Any]] = {}
    for dimension in range(len(trace.indices)):
        indices = trace.get_labeled_indices(dimension, fit.labels.get(trace.name, ()))
        has_labels = any(isinstance(index, str) for index in indices)
        coordinates[f"{key}_dim_{dimension}"] = list(map(str, indices)) if has_labels else indices
    return _build_data_array(
        trace.values.reshape(*trace.values.shape[:2], *trace.extents), coordinates
    )


def _convert_elements(fit: Draws, template: Trace, trace: Trace) -> xr.DataArray:
    """Return the elements of `trace` that `template` defines, flattened unless they are all.

    ArviZ cannot skip NaN, so undefined elements must be left out.
    """
    positions = template.defined_indices
    if len(positions) == trace.columns.shape[2]:
        return _convert_trace(fit, trace.name, trace)
    subscripts = trace.format_subscripts(positions, fit.labels.get(trace.name, ()))
    return _build_data_array(trace.read_elements(positions), {f"{trace.name}_element": subscripts})


def _build_data_array(values: Floats, coordinates: Mapping[str, list[Any]]) -> xr.DataArray:
    array: xr.DataArray = import_optional_module("xarray", "xarray").DataArray(
        values, coordinates, (*_AXES, *coordinates)
    )
    return array
