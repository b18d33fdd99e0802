"""Observations of `dpois` and `dbin` that are not integers, which OpenBUGS accepts.

Their likelihood is the usual formula, with the gamma function in place of each factorial.
"""

from dataclasses import replace

import numpy as np

from jagslite.graph.arrays import Extension, Factor
from jagslite.library import Distribution
from jagslite.library.discrete import BINOMIAL, POISSON
from jagslite.library.specs import NONNEGATIVE

_ROUNDING_TOLERANCE = 1e-8
# The names differ from the originals', so that no sampler takes these values to be counts.
_FRACTIONAL_SPECS = {
    POISSON: replace(POISSON, name="fractional dpois", discrete=False),
    BINOMIAL: replace(
        BINOMIAL,
        name="fractional dbin",
        discrete=False,
        parameters=(BINOMIAL.parameters[0], BINOMIAL.parameters[1]._replace(domain=NONNEGATIVE)),
    ),
}


def convert_fractional_counts(factors: list[Factor], valid: list[Factor]) -> list[Extension]:
    """In `factors`, give each observed count with a fractional value or size a real support.

    The factors in `valid` are known to have none.
    """
    extensions = []
    for index, factor in enumerate(factors.copy()):
        distribution = factor.distribution
        if distribution.spec not in _FRACTIONAL_SPECS or factor in valid:
            continue
        is_fractional = _are_fractional(factor.x.values)
        if distribution.spec is BINOMIAL:
            is_fractional |= _are_fractional(distribution.arguments[1].values)
        if not is_fractional.any() or distribution.lower or distribution.upper:
            continue
        is_observed = ~factor.x.is_symbolic
        if not (is_fractional & is_observed).any():
            continue
        observed = factor.take(np.flatnonzero(is_observed))
        spec, parameters = _FRACTIONAL_SPECS[distribution.spec], observed.distribution.parameters
        factors[index] = replace(observed, distribution=Distribution(spec, parameters))
        if not is_observed.all():
            factors.append(factor.take(np.flatnonzero(~is_observed)))
        description = f"a fractional count on line {factor.relation.position.line}"
        extensions.append(Extension(description, is_evidence=False, invalid_factor=observed))
    return extensions


def _are_fractional(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(values - np.rint(values)) > _ROUNDING_TOLERANCE)
