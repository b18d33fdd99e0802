"""Tracing the ridge of a density with Laplace approximations (Tierney and Kadane 1986).

The coordinate along the ridge is t = w·x, the first principal component of the correlation matrix
at the mode, scaled to unit variance there. At each of a sequence of values of t, Newton's method
finds the conditional mode and Hessian of x. They give a normal approximation to x given t.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagslite.jit.pointers import Floats
from jagslite.numerics.optimization import ValueAndGradient, maximize_lbfgs, maximize_newton

_DIFFERENCE_STEP = 1e-5  # of finite differences of the gradient
_MIN_EIGENVALUE = 1e-4  # of a Hessian, so that no standard deviation exceeds 100
# A ridge is straight if, this far from the mode, the log density is within 1 of the normal one.
_PROBE_DISTANCE = 2.5
_LOG_DROP = 7.0  # the ridge ends where the marginal log density of t has fallen by this
_INITIAL_STEP, _MAX_KNOTS_PER_SIDE = 0.75, 20
_STEP_GROWTH = 1.2  # where the marginal log density changes by less than 1 between knots


class Ridge(NamedTuple):
    """Given t = `knots[k]`, x is about N(`centers[k]`, FFᵀ) for F = `basis` @ `factors[k]`."""

    weights: Floats  # w
    basis: Floats  # (coordinate, coordinate − 1), of the directions in which t is constant
    knots: Floats  # increasing
    centers: Floats
    factors: Floats  # lower triangular


class _Section(NamedTuple):
    center: Floats
    factor: Floats
    log_marginal: float


def trace_curved_ridge(evaluate: ValueAndGradient, size: int) -> Ridge | None:
    """Return the ridge through the mode that is found from 0.

    Returns None if the density is nearly normal along it, or if Newton's method fails.
    """
    if not np.isfinite(evaluate(np.zeros(size))[0]):
        return None
    if not (peak := _fit_section(evaluate, maximize_lbfgs(evaluate, np.zeros(size)), np.eye(size))):
        return None
    mode, covariance = peak.center, peak.factor @ peak.factor.T
    weights, basis = _find_principal_component(covariance)
    direction = covariance @ weights
    probes = [evaluate(mode + t * direction)[0] for t in (-_PROBE_DISTANCE, _PROBE_DISTANCE)]
    if (np.abs(evaluate(mode)[0] - np.array(probes) - _PROBE_DISTANCE**2 / 2) < 1).all():
        return None
    if not (first := _fit_section(evaluate, mode, basis)):
        return None

    sections = [first]
    for step in (_INITIAL_STEP * direction, -_INITIAL_STEP * direction):
        last = first
        for _ in range(_MAX_KNOTS_PER_SIDE):
            if not (section := _fit_section(evaluate, last.center + step, basis)):
                return None
            sections.append(section)
            if section.log_marginal < max(each.log_marginal for each in sections) - _LOG_DROP:
                break
            growth = _STEP_GROWTH if abs(section.log_marginal - last.log_marginal) < 1 else 1.0
            step, last = growth * (section.center - last.center), section
    sections.sort(key=lambda section: section.center @ weights)
    centers, factors, _ = map(np.array, zip(*sections, strict=True))
    return Ridge(weights, basis, centers @ weights, centers, factors)


def _find_principal_component(covariance: Floats) -> tuple[Floats, Floats]:
    """Return w, and a basis of its null space that is the identity matrix with one more row."""
    scales = np.sqrt(covariance.diagonal())
    values, vectors = np.linalg.eigh(covariance / np.outer(scales, scales))
    pivot = np.abs(vectors[:, -1]).argmax()
    weights = np.sign(vectors[pivot, -1]) * vectors[:, -1] / (scales * np.sqrt(values[-1]))
    basis = np.eye(len(weights))
    basis[pivot] = -weights / weights[pivot]
    return weights, np.delete(basis, pivot, axis=1)


def _fit_section(evaluate: ValueAndGradient, start: Floats, basis: Floats) -> _Section | None:
    """Return the Laplace approximation over the points `start` + `basis` @ y."""

    def expand(y: Floats) -> tuple[float, Callable[[], tuple[Floats, Floats]]]:
        position = start + basis @ y
        value, gradient = evaluate(position)

        def compute_derivatives() -> tuple[Floats, Floats]:
            shifted = np.array([evaluate(position + _DIFFERENCE_STEP * b)[1] for b in basis.T])
            hessian = (gradient - shifted) @ basis / _DIFFERENCE_STEP
            values, vectors = np.linalg.eigh(0.5 * (hessian + hessian.T))
            values = np.maximum(np.abs(values), _MIN_EIGENVALUE)
            return gradient @ basis, (vectors * values) @ vectors.T

        return value, compute_derivatives

    try:
        if not (optimum := maximize_newton(expand, np.zeros(basis.shape[1]))):
            return None
        center, factor = start + basis @ optimum[0], np.linalg.cholesky(np.linalg.inv(optimum[1]))
    except np.linalg.LinAlgError:
        return None
    return _Section(center, factor, evaluate(center)[0] + float(np.log(factor.diagonal()).sum()))
