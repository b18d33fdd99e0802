"""Run BUGS and JAGS models from Python."""

import importlib
from typing import TYPE_CHECKING, Any

from jagslite.errors import (
    ConvergenceWarning,
    DataError,
    DataWarning,
    Error,
    JagsliteWarning,
    LimitError,
    ModelError,
    ModelSyntaxError,
    ModelWarning,
    UsageError,
)

if TYPE_CHECKING:
    from jagslite.batch import sample_each
    from jagslite.library import distribution, function
    from jagslite.model import Model, resume, sample
    from jagslite.results.comparison import compare
    from jagslite.results.evidence import compute_bayes_factor
    from jagslite.results.fit import Fit
    from jagslite.runtime.evaluation.prediction import sample_prior
    from jagslite.selection import load, spike_slab, variational

# Each is imported on first use, so that a program loads only what it calls.
_MODULES = {
    "Fit": "results.fit",
    "Model": "model",
    "compare": "results.comparison",
    "compute_bayes_factor": "results.evidence",
    "distribution": "library",
    "function": "library",
    "load": "selection",
    "resume": "model",
    "sample": "model",
    "sample_each": "batch",
    "sample_prior": "runtime.evaluation.prediction",
    "spike_slab": "selection",
    "variational": "selection",
}

__all__ = [
    "ConvergenceWarning",
    "DataError",
    "DataWarning",
    "Error",
    "Fit",
    "JagsliteWarning",
    "LimitError",
    "Model",
    "ModelError",
    "ModelSyntaxError",
    "ModelWarning",
    "UsageError",
    "compare",
    "compute_bayes_factor",
    "distribution",
    "function",
    "load",
    "resume",
    "sample",
    "sample_each",
    "sample_prior",
    "spike_slab",
    "variational",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("jagslite")
    if name not in _MODULES:
        raise AttributeError(f"module 'jagslite' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"jagslite.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
