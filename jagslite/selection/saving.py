"""Writes a selection as a NumPy `.npz` archive with a JSON manifest."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from jagslite.output_files import write_atomically
from jagslite.selection.kernels import Matrix
from jagslite.selection.mcmc.chain import Draw
from jagslite.selection.mcmc.posterior import SampledPosterior
from jagslite.selection.posterior import Posterior
from jagslite.selection.problem import Problem

FORMAT, FORMAT_VERSION = "jagslite selection", 1
MANIFEST_NAME = "selection"


def save_selection(content: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write `content` atomically. Arrays become members, and all else the manifest."""
    arrays: dict[str, Any] = {}

    def convert_value(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name := f"array{len(arrays)}"] = value
            return {"$array": name}
        if is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in fields(value)}
        elif hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, Mapping):
            return {key: convert_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(convert_value, value))
        return value.item() if isinstance(value, np.number | np.bool_) else value

    manifest = {"format": FORMAT, "version": FORMAT_VERSION, **convert_value(content)}
    arrays[MANIFEST_NAME] = np.frombuffer(json.dumps(manifest, default=str).encode(), np.uint8)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def describe_problem(problem: Problem) -> dict[str, Any]:
    """Return the arguments of `Problem` that give `problem`."""
    attributes = "y", "Z", "family", "u_mean", "u_precision", "offset", "scaled_slab", "scaled_flat"
    return {
        "X": problem.X.to_arrays(),
        "names": _describe_names(problem.names),
        "covariate_names": _describe_names(problem.covariate_names),
        "encoding": problem.encoding,
    } | {name: getattr(problem, name) for name in attributes}


def _describe_names(names: Sequence[object]) -> list[object] | None:
    return None if isinstance(names, range) else list(names)


def describe_posterior(posterior: Posterior) -> dict[str, Any]:
    """Return the run of a chain, or the solutions of a mean-field fit."""
    if isinstance(posterior, SampledPosterior):
        columns = zip(*posterior.run.draws, strict=True)
        draws = dict(zip(Draw._fields, map(_concatenate_ragged, columns), strict=True))
        return posterior.run._asdict() | {"draws": draws}
    names = "solutions", "iterations", "lattice", "indices"
    return {name: getattr(posterior, name) for name in names if hasattr(posterior, name)}


def _concatenate_ragged(vectors: Sequence[Matrix]) -> dict[str, Matrix]:
    return {"values": np.concatenate(vectors), "ends": np.cumsum(list(map(len, vectors)))}
