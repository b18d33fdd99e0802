"""Spike-and-slab variable selection.

`spike_slab` takes arrays. `solve` takes a `Problem` and a grid of `Point`s, with any priors.
"""

from jagslite.results.credible_sets import CredibleSet
from jagslite.selection.arrays import solve, spike_slab
from jagslite.selection.from_draws import credible_sets
from jagslite.selection.from_model import variational
from jagslite.selection.loading import load
from jagslite.selection.model_result import ModelSelection
from jagslite.selection.problem import Point, Problem, Settings, Start
from jagslite.selection.result import Selection

__all__ = [
    "CredibleSet",
    "ModelSelection",
    "Point",
    "Problem",
    "Selection",
    "Settings",
    "Start",
    "credible_sets",
    "load",
    "solve",
    "spike_slab",
    "variational",
]
