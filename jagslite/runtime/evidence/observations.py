"""The data whose probability a marginal likelihood is."""

import numpy as np

from jagslite.graph.graph import Graph
from jagslite.graph.joint import has_data
from jagslite.jit.pointers import Floats
from jagslite.results.run_protocols.evidence import Observations
from jagslite.runtime.evaluation.likelihood_tricks import find_trick_offset
from jagslite.runtime.evidence.priors import find_prior_constraints


def collect_observations(graph: Graph) -> Observations:
    """Return the observed values of each variable, without those that constrain the prior."""
    constraints = find_prior_constraints(graph)
    parts: dict[str, list[Floats]] = {}
    for factor in sorted(graph.factors, key=lambda factor: factor.relation.index):
        if factor not in constraints and (is_observed := has_data(factor)).any():
            values = factor.x.values[is_observed]
            parts.setdefault(factor.array.name, []).append(values[~np.isnan(values)])
    return Observations(
        {name: np.concatenate(arrays) for name, arrays in parts.items()},
        {name: array.data for name, array in graph.arrays.items() if array.data is not None},
        any(
            f.distribution.spec.name == "dloglik" or find_trick_offset(graph, f)
            for f in graph.factors
            if f not in constraints
        ),
    )


def compute_trick_offset(graph: Graph) -> float:
    """Return the amount by which the constants of the tricks lower the log likelihood."""
    constraints = find_prior_constraints(graph)  # whose constants cancel in the normalised prior
    return sum(len(f) * find_trick_offset(graph, f) for f in graph.factors if f not in constraints)
